"""The filter over time of a quantised SVDF layer."""

from collections.abc import Callable, Iterator

import numpy as np

from nnmcu.ctext import c_type, plus, times
from nnmcu.ir.fixed import INT32_MAX, INT32_MIN, ints
from nnmcu.ir.graph import INT16, INT32, Node, Tensor
from nnmcu.kernels.costs import move_cycles
from nnmcu.kernels.kernel import Function, Kernel, Setting
from nnmcu.kernels.sweeps import SweepBuilder
from nnmcu.kernels.values import Int, stored
from nnmcu.ops import TimeFilter

_TILE = 4  # units whose sums are kept in registers
_MOVES_PER_TAP, _CYCLES_PER_OUTPUT = 1.1, 20
_MOST_UNROLLED_TAPS = 64


def filter_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    """Sums are unsigned, since only those may wrap in C."""
    op, x, y = node.op, node.inputs[0], node.output
    assert isinstance(op, TimeFilter)
    batch, taps, units = x.shape
    whole = units - units % _TILE
    # A sum beyond this saturates the output anyway, and one within it is far cheaper to rescale.
    steps = 2 * (y.limits[1] - y.limits[0])
    reach = 1 << min(int(steps / max(float(op.rescale.real), 2**-31)).bit_length(), 31)
    starts = op.bias - x.zero_point * ints(op.weights).sum(0)

    def finished(total: Int) -> Int:
        return stored(total.clamp(-reach, reach - 1), op, y, op.rescale)

    def write(f: Function) -> None:
        # Each tile's weights follow one another, so that the loop reads flash in order.
        tiles = [op.weights[:, n : n + _TILE].ravel() for n in range(0, units, _TILE)]
        weights = f.constant("weights", np.concatenate(tiles))
        bias = f.constant("bias", starts.astype(np.uint32))
        with f.loop("row", batch) as row:
            f(f"const int16_t *weight = {weights};")
            for start, stop, lanes in ((0, whole, _TILE), (whole, units, units - whole)):
                if stop > start:
                    with f.loop("unit", stop, start, lanes) as unit:
                        write_tile(f, bias, row, unit, lanes)

    def write_tile(f: Function, bias: str, row: str, unit: str, lanes: int) -> None:
        f(f"const int16_t *value = {plus('in0', times(row, taps * units), unit)};")
        f(*(f"uint32_t sum{n} = {bias}[{plus(unit, n)}];" for n in range(lanes)))
        with f.loops("tap", [taps], unroll=True):
            paired = lanes - lanes % 2 if setting.isa.unaligned_access else 0
            for n in range(0, paired, 2):  # one load for two values, which a DSP takes as they are
                f(
                    f"const int32_t v{n} = (int32_t)nn_load4({plus('value', n)});",
                    f"const int32_t w{n} = (int32_t)nn_load4({plus('weight', n)});",
                    f"sum{n} += (uint32_t)((int16_t)v{n} * (int16_t)w{n});",
                    f"sum{n + 1} += (uint32_t)((v{n} >> 16) * (w{n} >> 16));",
                )
            f(*(f"sum{n} += (uint32_t)(value[{n}] * weight[{n}]);" for n in range(paired, lanes)))
            f(f"value += {units}, weight += {lanes};")
        for n in range(lanes):
            raw = finished(Int(f"(int32_t)sum{n}", INT32_MIN, INT32_MAX))
            f(f"out0[{plus(times(row, units), unit, n)}] = ({c_type(y.dtype)}){raw.text};")

    cycles = _MOVES_PER_TAP * move_cycles(setting.isa) * x.size + _CYCLES_PER_OUTPUT * y.size
    yield Kernel("time filter", cycles, write)
    # One unit at a time, a sweep would take each weight from another line of flash.
    may_sweep = setting.isa.has_vectors and taps <= _MOST_UNROLLED_TAPS
    if may_sweep and (tuned := _sweep(x, y, finished).tuned(setting.isa)):

        def write_tuned(f: Function) -> None:
            bias = f.constant("bias", starts.astype(INT32))
            tuned.write(f, weights=f.constant("weights", op.weights), bias=bias)

        yield Kernel(
            tuned.titled("time filter"), tuned.cycles, write_tuned, code_bytes=tuned.code_bytes
        )


def _sweep(x: Tensor, y: Tensor, finished: Callable[[Int], Int]) -> SweepBuilder:
    """Along the units, with all the taps written out."""
    batch, taps, units = x.shape
    sweep = SweepBuilder("time_filter", (batch, units))
    total = sweep.read("bias", INT32, (0, 1))
    for tap in range(taps):
        value = sweep.read("in0", x.dtype, (taps * units, 1), tap * units)
        weight = sweep.read("weights", INT16, (0, 1), tap * units)
        assert isinstance(value, Int) and isinstance(weight, Int)
        total = Int.apply("nn_wrapping_add", INT32_MIN, INT32_MAX, total, value * weight)
    assert isinstance(total, Int)
    sweep.write("out0", y.dtype, (units, 1), finished(total))
    return sweep

"""The filter over time of a quantised SVDF layer."""

from collections.abc import Iterator

import numpy as np

from nnmcu.ctext import c_type, plus, times
from nnmcu.ir.fixed import INT32_MAX, INT32_MIN, ints
from nnmcu.ir.graph import Node
from nnmcu.kernels.kernel import Function, Kernel, Setting
from nnmcu.kernels.values import Int, stored
from nnmcu.ops import TimeFilter

_TILE = 4  # units whose sums are kept in registers


def filter_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    """Sums are unsigned, since only those may wrap in C."""
    op, x, y = node.op, node.inputs[0], node.output
    assert isinstance(op, TimeFilter)
    batch, taps, units = x.shape
    whole = units - units % _TILE
    # A sum beyond this saturates the output anyway, and one within it is far cheaper to rescale.
    steps = 2 * (y.limits[1] - y.limits[0])
    reach = 1 << min(int(steps / max(float(op.rescale.real), 2**-31)).bit_length(), 31)

    def write(f: Function) -> None:
        # Each tile's weights follow one another, so that the loop reads flash in order.
        tiles = [op.weights[:, n : n + _TILE].ravel() for n in range(0, units, _TILE)]
        weights = f.constant("weights", np.concatenate(tiles))
        starts = op.bias - x.zero_point * ints(op.weights).sum(0)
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
            total = Int(f"(int32_t)sum{n}", INT32_MIN, INT32_MAX).clamp(-reach, reach - 1)
            raw = stored(total, op, y, op.rescale)
            f(f"out0[{plus(times(row, units), unit, n)}] = ({c_type(y.dtype)}){raw.text};")

    yield Kernel("time filter", 4 * x.size + 20 * y.size, write)

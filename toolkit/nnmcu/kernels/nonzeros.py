"""Staging for a dense layer that skips its zero inputs: the list that `isa.sparse` describes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from nnmcu.ctext import plus
from nnmcu.ir.graph import INT8, UINT8, Node, Quant
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.routine import Routine
from nnmcu.isa.sparse import ENTRIES_AT_ONCE, MOST_INPUTS, ROW_BYTES
from nnmcu.kernels.geometry import Geometry
from nnmcu.kernels.kernel import Function, Setting, aligned
from nnmcu.kernels.staging import Staging
from nnmcu.ops import Depthwise, Weighted

_CYCLES_PER_INPUT, _CYCLES_PER_LIST = 9, 40
_MOST_PADDING = 1 / 16  # of the weights, to fill the rows of the last group


def can_skip_zeros(node: Node) -> bool:
    """Whether it is a dense layer on one row of int8 inputs that cannot be negative."""
    if not isinstance(node.op, Weighted) or isinstance(node.op, Depthwise):
        return False
    source, channels, geometry = node.inputs[0], node.output.shape[-1], Geometry.of(node)
    starts_at_zero = source.dtype == INT8 and source.zero_point == source.limits[0]
    one_row = geometry.is_flat and geometry.height == 1 and geometry.depth <= MOST_INPUTS
    return starts_at_zero and one_row and -channels % ROW_BYTES <= _MOST_PADDING * channels


def as_steps(node: Node, setting: Setting) -> WeightedLayer | None:
    """The layer as it is for inputs that count up from zero, if skipping zeros may be worth it."""
    if setting.input_density == 1 or setting.is_band or not can_skip_zeros(node):
        return None
    source = node.inputs[0]
    steps = replace(source, dtype=UINT8, quant=Quant(source.scale))
    return WeightedLayer(replace(node, inputs=(steps,)))


@dataclass(frozen=True, eq=False)
class NonzeroStaging(Staging):
    """The band is the list."""

    lister: Routine | None  # without it, a loop in C makes the list

    @property
    def overread_bytes(self) -> int:
        return -self.geometry.depth % 4 if self.lister else 0

    def nbytes(self, output_rows: int) -> int:
        return aligned(4 * (2 + self.geometry.depth + ENTRIES_AT_ONCE))

    def cycles(self, output_rows: int) -> float:
        if self.lister:
            return self.lister.cycles(1)
        return _CYCLES_PER_LIST + _CYCLES_PER_INPUT * self.geometry.depth

    def write(self, f: Function, source: str, row: str, rows: str, most_rows: int) -> str:
        if self.lister:
            f.call(self.lister, source, "band", 1)
            return "band"
        depth, step = self.geometry.depth, ROW_BYTES << 16
        f(f"const int8_t *const x = {source};")
        f(f"int32_t *entry = band + 1, pending = {-step}, total = 0;")
        with f.loops("i", [depth], unroll=True) as (i,):
            f(f"const int32_t steps = x[{i}] + 128;", f"pending += {step};", "total += steps;")
            f("if (steps) *entry++ = pending, pending = steps;")
        f("band[0] = 128 * total;", f"*entry++ = {plus('pending', -(depth - 1) * step)};")
        f(*(f"((volatile int32_t *)entry)[{n}] = 0;" for n in range(ENTRIES_AT_ONCE)))
        return "band"

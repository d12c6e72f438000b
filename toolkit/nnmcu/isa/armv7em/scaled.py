"""A matrix microkernel whose sums come out already shifted left, as the epilogue wants them.

Inputs are staged as 256 times their value, and weights are widened to RAM with the rest of the
shift. That spares each output a shift, and the subtraction that packed weights need. It pays
where the reduction is short, or a load costs no more than widening does.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from nnmcu.ir.graph import INT8, INT16, Array
from nnmcu.isa.armv7em.matrix import INTERLEAVED, Dual, Wide, WideWriter, widen
from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import Location, Move
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import InputLayout, Tile
from nnmcu.isa.tile import TileWriter

_INPUT_SHIFT = 8
_ODD_BYTES = 0xFF00FF00


@functools.cache
def _widening(bits: int) -> Move:
    """As `INTERLEAVE`, and shifted left by up to 8."""

    def write(asm: Assembler, source: Location, target: Location) -> None:
        word = asm.load(*source)
        for odd in (False, True):
            if bits == 8:
                value = asm.new("and", word if odd else asm.new("lsl", word, 8), _ODD_BYTES)
            else:
                value = widen(asm, word, odd)
            if 0 < bits < 8:  # the bottom half's sign must not spill into the top half
                asm.update("bic", asm.update("lsl", value, bits), (1 << bits) - 1 << 16)
            asm.store(value, target[0], target[1] + (4 if odd else 0))

    what = f"Widens each four int8 values a, b, c, d to int16 a, c, b, d, times {1 << bits}."
    return Move(f"times_{1 << bits}", what, 4, 8, write)


@dataclass(frozen=True)
class Scaled(Wide):
    """See the top of this file."""

    weight_shift: int = 0

    name = "scaled SMLAD"
    shapes = ((2, 4), (4, 2))
    channel_multiple = 2

    @property
    def unpack(self) -> Move:
        return _widening(self.weight_shift)

    def pack(self, weights: Array) -> Array:
        return Dual(self.layout, self.cpu).pack(weights)

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return DspStage.epilogue(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _ScaledWriter(self, asm, tile)


class _ScaledWriter(WideWriter):
    kernel: Scaled

    def settle(self) -> dict[int, int]:
        return dict.fromkeys(range(self.tile.channels), _INPUT_SHIFT + self.kernel.weight_shift)


def scaled_microkernels(layer: WeightedLayer, depth: int, cpu: Cpu) -> list[Scaled]:
    solved = layer.high_word() if layer.input_type == INT8 and depth % 4 == 0 else None
    if solved is None or (solved[0].left or 0) < _INPUT_SHIFT:
        return []
    move = _widening(_INPUT_SHIFT)
    layout = InputLayout(INT16, 2, move=move, order=INTERLEAVED, shift=_INPUT_SHIFT)
    return [Scaled(layout, cpu, (solved[0].left or 0) - _INPUT_SHIFT)]

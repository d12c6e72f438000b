"""A matrix microkernel whose sums come out already shifted left, as the epilogue wants them.

Inputs are staged as 256 times their value, and weights are widened to RAM with the rest of the
shift. That spares each output a shift, and the subtraction that packed weights need. It pays
where the reduction is short, or a load costs no more than widening does.
"""

from __future__ import annotations

from dataclasses import dataclass

from nnmcu.ir.graph import INT8, INT16, Array
from nnmcu.isa.armv7em.matrix import INTERLEAVED, Dual, Wide, WideWriter, shifted_widening
from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import Move
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import InputLayout, Tile
from nnmcu.isa.tile import TileWriter

_INPUT_SHIFT = 8


@dataclass(frozen=True)
class Scaled(Wide):
    """See the top of this file."""

    weight_shift: int = 0

    name = "scaled SMLAD"
    shapes = ((2, 4), (4, 2))
    channel_multiple = 2

    @property
    def unpack(self) -> Move:
        return shifted_widening(self.weight_shift)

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
    move = shifted_widening(_INPUT_SHIFT)
    layout = InputLayout(INT16, 2, move=move, order=INTERLEAVED, shift=_INPUT_SHIFT)
    return [Scaled(layout, cpu, (solved[0].left or 0) - _INPUT_SHIFT)]

"""The matrix tile on the FPU."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32
from nnmcu.isa.assembler import Assembler, Residency
from nnmcu.isa.copies import WORD
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.fpu.output import float_epilogue
from nnmcu.isa.fpu.products import add_product
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import InputLayout, Tile
from nnmcu.isa.portable.matrix import PortableMicrokernel, tile_in_c
from nnmcu.isa.routine import Routine
from nnmcu.isa.tile import AssembledMicrokernel, TileWriter

STAGED = InputLayout(FLOAT32, move=WORD)
IN_PLACE = InputLayout(FLOAT32, in_place=True)


@dataclass(frozen=True)
class Single(AssembledMicrokernel):
    """A multiply and an add take a cycle each when kept apart. Fused they take three, or one
    on a core that pipelines that."""

    name = "FPU"
    shapes = ((2, 8), (2, 4), (1, 8))

    @property
    def weight_bytes(self) -> int:
        return 4

    @property
    def in_c(self) -> PortableMicrokernel:
        """Its twin, for a build that leaves the FPU out."""
        return PortableMicrokernel(self.layout, np.dtype(f"f{self.weight_bytes}"), FLOAT32)

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return float_epilogue(layer)

    def most_residency(self, tile: Tile) -> Residency:
        return Residency.ALL

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return SingleWriter(self, asm, tile)

    def routine(self, tile: Tile, most_units: int, code_bytes: int) -> Routine | None:
        routine = super().routine(tile, most_units, code_bytes)
        twin = tile_in_c(tile, self.in_c, self.unit_bytes(tile.channels))
        return routine and replace(routine, without_fpu=twin)


@dataclass(frozen=True)
class Half(Single):
    """The same, with weights stored as halves."""

    name = "FPU with half weights"
    channel_multiple = 2

    @property
    def weight_bytes(self) -> int:
        return 2

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _HalfWriter(self, asm, tile)


class SingleWriter(TileWriter):
    """A subclass may load its weights in another way."""

    load = "vldr"

    def zero(self) -> Register:
        return self.asm.new("vmov", self.asm.constant(0), bank="float")

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        for channel, weight in enumerate(self._weights(weights_at)):
            for pixel, x in enumerate(xs):
                total = self.sums.get((pixel, channel))
                self.sums[pixel, channel] = add_product(self.asm, total, x, weight)

    def _weights(self, at: int) -> list[Register]:
        return [self.asm.load(self.weights, at + 4 * n, "vldr") for n in range(self.tile.channels)]


class _HalfWriter(SingleWriter):
    def _weights(self, at: int) -> list[Register]:
        channels = range(self.tile.channels)
        words = [self.asm.load(self.weights, at + 2 * n, "vldr") for n in channels[::2]]
        return [self.asm.new(f"vcvt{'bt'[n % 2]}.f32.f16", words[n // 2]) for n in channels]


def float_microkernels(layer: WeightedLayer, cpu: Cpu) -> list[Single]:
    kind = Half if layer.op.weights.itemsize == 2 else Single
    return [kind(layout, cpu) for layout in (STAGED, IN_PLACE)]

"""The matrix tile on the FPU, for float weights that flash holds as int8 steps.

A half whose exponent is zero is its sign and magnitude, times 2**-24. So one mask makes two halves
from a word of four weights, and another the other two, once the word is rotated. For that, each
byte has the magnitude of its own weight, and the sign of the weight before it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT8, Array
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.fpu.matrix import Single, SingleWriter
from nnmcu.isa.fpu.output import FloatStage
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import Epilogue, Fetch, WeightedLayer
from nnmcu.isa.microkernels import Tile
from nnmcu.isa.portable.matrix import PortableMicrokernel
from nnmcu.isa.tile import TileWriter

_TWO_HALVES = 0x807F807F
_STEPS_IN_ONE = 2.0**24


@dataclass(frozen=True)
class _ScaledStage(FloatStage):
    """Multiplies each sum by its channel's scale first."""

    def bias(
        self, asm: Assembler, fetch: Fetch, sums: Sequence[Register], raised: int
    ) -> list[Register]:
        scale = fetch("scale")
        return super().bias(asm, fetch, [asm.new("vmul.f32", n, scale) for n in sums], raised)


@dataclass(frozen=True)
class _BytesInC(PortableMicrokernel):
    """Reads the same weights, for a build that leaves the FPU out."""

    def weight_in_c(self, channel: int) -> str:
        sign = f"w[{channel // 4 * 4 + (channel + 1) % 4}] < 0 ? -0x1p-24f : 0x1p-24f"
        return f"(float)(w[{channel}] & 127) * ({sign})"


@dataclass(frozen=True)
class Bytes(Single):
    """See the top of this file."""

    name = "FPU with int8 weights"
    channel_multiple = 4

    @property
    def weight_bytes(self) -> int:
        return 1

    @property
    def in_c(self) -> PortableMicrokernel:
        return _BytesInC(self.layout, INT8, FLOAT32)

    def pack(self, weights: Array) -> Array:
        words = weights.reshape(-1, 4)
        return np.asarray(np.abs(words) + 128 * np.roll(words < 0, 1, axis=1), np.uint8)

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        plain = super().epilogue(layer)
        assert plain, "raw sums would lack the factor that the halves bring"
        return replace(plain.with_scale(layer, _STEPS_IN_ONE), stage=_ScaledStage(layer.op.clamp))

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _ByteWriter(self, asm, tile)


class _ByteWriter(SingleWriter):
    def write(self, unrolled_units: int) -> None:
        self.mask = self.asm.constant(_TWO_HALVES, "any")
        super().write(unrolled_units)

    def _weights(self, at: int) -> list[Register]:
        asm, weights = self.asm, []
        for first in range(0, self.tile.channels, 4):
            word, count = asm.load(self.weights, at + first), min(self.tile.channels - first, 4)
            words = [(word,), (word, Shift("ror", 8))][:count]
            halves = [asm.new("vmov", asm.new("and", self.mask, *n), bank="float") for n in words]
            weights += [asm.new(f"vcvt{'bt'[n // 2]}.f32.f16", halves[n % 2]) for n in range(count)]
        return weights

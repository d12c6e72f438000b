"""Matrix microkernels on Helium for weights in 4 bits, and for float weights in 8."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from nnmcu.ir.graph import INT8, Array
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.helium.matrix import DotBytes, DotHalves, DotWriter, Floats, FloatWriter
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import InputLayout, Tile
from nnmcu.isa.nibbles import ReadsNibbles, in_nibbles, spare_bits
from nnmcu.isa.tile import TileWriter


@dataclass(frozen=True)
class DotNibbles(ReadsNibbles, DotBytes):
    """A byte has an even channel's weight in its low nibble, and the next one's in its high one.

    If they are `raised`, the even weights are only shifted up, and their sum down at the end. If
    they are `packed`, each byte is 16 * w1 + w0, and serves the odd channel as it is.
    """

    raised: bool = False
    packed: bool = False

    name = "Helium int8 with int4 weights"
    channel_multiple = 2

    @classmethod
    def of(cls, layer: WeightedLayer, layout: InputLayout, cpu: Cpu) -> Self:
        has_room = spare_bits(layer) >= 4
        packed = has_room and bool(layer.op.weights.min() > -8)
        return cls(layout, cpu, raised=has_room and layout.dtype == INT8, packed=packed)

    def pack(self, weights: Array) -> Array:
        even, odd = weights[:, ::2], weights[:, 1::2]
        return np.asarray(16 * odd + even, INT8) if self.packed else in_nibbles(even, odd)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _NibbleWriter(self, asm, tile)


@dataclass(frozen=True)
class DotNibbleHalves(DotNibbles):
    """The same for int16 inputs."""

    name = "Helium int16 with int4 weights"
    depth = DotHalves.depth


class _NibbleWriter(DotWriter):
    kernel: DotNibbles

    def weight_vector(self, at: int, channel: int) -> Register:
        asm, bits = self.asm, 128 // self.kernel.depth
        if channel % 2:
            return self.both if self.kernel.packed else asm.update(f"vshr.s{bits}", self.both, 4)
        self.both: Register = super().weight_vector(at, channel // 2)
        high = asm.new(f"vshl.i{bits}", self.both, bits - 4)
        return high if self.kernel.raised else asm.update(f"vshr.s{bits}", high, bits - 4)

    def store(self) -> None:
        for (pixel, channel), total in sorted(self.sums.items()):
            if channel % 2 and self.kernel.packed:
                self.asm.update("sub", total, self.sums[pixel, channel - 1])
            if self.kernel.packed if channel % 2 else self.kernel.raised:
                self.asm.update("asr", total, 4)
        super().store()


@dataclass(frozen=True)
class ByteFloats(Floats):
    """Weights are int8 steps, which become floats as they are loaded."""

    name = "Helium float with int8 weights"

    @property
    def weight_bytes(self) -> int:
        return 1

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        plain = super().epilogue(layer)
        return plain and plain.with_scale(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _ByteWriter(self, asm, tile)


class _ByteWriter(FloatWriter):
    def start(self) -> int:
        """The sums cannot start from the bias, as they are yet to be scaled."""
        return 0

    def weight_vector(self, at: int) -> Register:
        return self.asm.new("vcvt.f32.s32", self.asm.load(self.weights, at, "vldrb.s32"))

    def store(self) -> None:
        for fetch, vectors in self.by_channels(self.sums) if self.tile.stage else ():
            self._apply("vmul.f32", vectors, fetch("scale"))
            self._apply("vadd.f32", vectors, fetch("bias"))
        super().store()

    def _apply(self, mnemonic: str, vectors: Sequence[Register], operand: Register) -> None:
        for each in vectors:
            self.asm.update(mnemonic, each, operand)

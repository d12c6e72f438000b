"""A matrix microkernel for a single row of 8-bit inputs, by Winograd's inner-product identity.

A step takes two words of inputs, x and y. A channel's weights a and b are never widened alone:
SXTAB16 adds an input as it widens, and

    (y + a) * (x + b) = a * x + b * y + x * y + a * b

is two products in one. The sum of x * y is the same for all channels, and that of a * b is stored
ahead of the weights. So eight products take six instructions rather than eight; or five if the
weights are packed, since odd channels then need no widening.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import INT8, Array
from nnmcu.isa.armv7em.matrix import ODD_BYTES, Dual, DualWriter, widen
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register
from nnmcu.isa.microkernels import Tile
from nnmcu.isa.tile import TileWriter


@dataclass(frozen=True)
class Crossed(Dual):
    """See the top of this file."""

    name = "crossed SMLAD"
    shapes = ((1, 6), (1, 4), (1, 8))
    depth = 4
    one_pixel_only = True

    @property
    def gap(self) -> int:
        """From one channel that is crossed to the next."""
        return 2 if self.packed else 1

    def header_bytes(self, channels: int) -> int:
        return 4 * (channels + channels % 2) // self.gap

    def group_bytes(self, tile: Tile) -> int:
        return self.header_bytes(tile.channels) + super().group_bytes(tile)

    def pack(self, weights: Array) -> Array:
        crossed = weights[:, :: self.gap].astype(np.int64)
        header = -(crossed[..., :2] * crossed[..., 2:]).sum((0, 2))
        words = super().pack(weights)
        return np.append(header.astype("<i4").view(words.dtype), words)

    def overhead_cycles(self, pixels: int, channels: int, units: int) -> tuple[float, float]:
        """Each tile loads its header, and each routine first sums x * y."""
        each_tile, each_routine = super().overhead_cycles(pixels, channels, units)
        return each_tile + 3 * channels, each_routine + 60 + 4 * units

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _CrossedWriter(self, asm, tile)


class _CrossedWriter(DualWriter):
    kernel: Crossed

    def write(self, unrolled_units: int) -> None:
        asm, ((count, stride),) = self.asm, self.tile.reduction
        self.common, total = asm.slot(), self.zero()
        body = next(n for n in (4, 3, 2, 1) if count % n == 0)
        with asm.loop(count // body, {self.x: body * stride}):
            for n in range(body):
                asm.emit("smlad", (total,), *self._words(n * stride), total)
        asm.emit("str", (), total, address=self.common)
        self.x.move_to(0)
        super().write(unrolled_units)

    def start(self) -> int:
        asm, gap, common = self.asm, self.kernel.gap, self.asm.reload(self.common)
        for channel in range(self.tile.channels):
            if channel % gap:
                self.sums[0, channel] = self.zero()
            else:
                stored = asm.load(self.weights, 4 * channel // gap)
                self.sums[0, channel] = asm.new("sub", stored, common)
        return self.kernel.header_bytes(self.tile.channels)

    def step(self, x_at: int, weights_at: int) -> None:
        asm, channels, xs = self.asm, self.tile.channels, self._words(x_at)
        for even in range(0, channels, 2):
            factors: dict[int, list[Register]] = {}
            for n in (0, 1):
                word = asm.load(self.weights, weights_at + 4 * (even + n))
                for channel in reversed(range(even, min(even + 2, channels))):
                    if channel % self.kernel.gap:
                        self.accumulate([xs[n]], word, channel)
                        continue
                    pair = (word, ODD_BYTES) if channel % 2 else (word,)
                    factor = asm.new("sxtab16", xs[1 - n], *pair, bank="low")
                    factors.setdefault(channel, []).append(factor)
            for channel, (a, b) in factors.items():
                self.accumulate([a], b, channel)

    def _words(self, at: int) -> list[Register]:
        """Four inputs, as two words of int16 values."""
        if self.kernel.layout.dtype != INT8:
            return [self.asm.load(self.x, at + n) for n in (0, 4)]
        word = self.asm.load(self.x, at)
        return [widen(self.asm, word, odd) for odd in (False, True)]

"""The microkernels of `armv6m.matrix`, for weights that flash holds in 4 bits."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.ir.graph import Array
from nnmcu.isa.armv6m.matrix import Paired, Plain, PlainWriter
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import Location, Move
from nnmcu.isa.instructions import Register
from nnmcu.isa.microkernels import Tile
from nnmcu.isa.nibbles import ReadsNibbles, in_order
from nnmcu.isa.tile import TileWriter


def _nibble(asm: Assembler, word: Register, index: int) -> Register:
    if asm.thumb2:
        return asm.new("sbfx", word, 4 * index, 4)
    if index == 7:
        return asm.new("asrs", word, 28)
    return asm.update("asrs", asm.new("lsls", word, 28 - 4 * index), 28)


def _pair(asm: Assembler, source: Location, target: Location) -> None:
    byte = asm.load(*source, "ldrb")
    a, b = (_nibble(asm, byte, index) for index in (0, 1))
    asm.store(asm.update("adds", a, asm.update("lsls", b, 16)), *target)


_PAIR = Move("nibble_pairs", "Makes the word a + b * 2**16 of each two int4 values.", 1, 4, _pair)


@dataclass(frozen=True)
class PairedNibbles(Paired):
    """Only the way to RAM differs."""

    name = "paired MUL with int4 weights"

    @property
    def unpack(self) -> Move:
        return _PAIR

    def pack(self, weights: Array) -> Array:
        return in_order(super().pack(weights))


@dataclass(frozen=True)
class PlainNibbles(ReadsNibbles, Plain):
    """A word holds eight weights."""

    name = "MUL with int4 weights"

    def pack(self, weights: Array) -> Array:
        return in_order(super().pack(weights))

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _NibbleWriter(self, asm, tile)


class _NibbleWriter(PlainWriter):
    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        asm, channels = self.asm, self.tile.channels
        word = functools.cache(lambda n: asm.load(self.weights, weights_at + 4 * n))
        for half in (0, 1):
            values = [asm.new("asrs", x, 16) if half else asm.new("sxth", x) for x in xs]
            for channel in range(channels):
                n, index = divmod(half * self.kernel.unit_bytes(channels) + channel, 8)
                self._add(values, _nibble(asm, word(n), index), channel)

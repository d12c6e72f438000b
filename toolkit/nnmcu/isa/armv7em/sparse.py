"""Skipping zero inputs, on cores that multiply and add 64 bits in one cycle."""

from dataclasses import dataclass

import numpy as np

from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import Tile
from nnmcu.isa.sparse import SparseMicrokernel, SparseWriter
from nnmcu.isa.tile import TileWriter

_Long = tuple[Register, Register]  # the low word and the high word
_FIELD_BITS = 24
_OUTER_BYTES, _EVERY_BYTE = 0xFF0000FF, 0x01010101


def suits_long_sums(layer: WeightedLayer) -> bool:
    """Each sum must fit the field below the next one."""
    return bool(255 * np.abs(layer.op.matrix.astype(np.int32)).sum(1).max() < 1 << _FIELD_BITS - 1)


@dataclass(frozen=True)
class SparseLong(SparseMicrokernel):
    """Four products in three instructions, from a word of the weights a, b, c and d.

    One UMLAL multiplies the word as it is, and so sums up A + 2**8 B + 2**16 C + 2**24 D. Another
    takes only its middle bytes, rotated to the ends, and sums up C + 2**24 B. Those two lie far
    enough apart to be told from each other, and without them so do A and D.
    """

    name = "zero-skipping UMLAL"

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return DspStage.epilogue(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return LongWriter(self, asm, tile)


class LongWriter(SparseWriter):
    """Keeps each two sums in the fields of a 64-bit one."""

    span = 8

    def begin(self, excess: Register) -> None:
        asm, less = self.asm, self.asm.new("rsb", excess, 0)
        starts = []
        for pattern in (_EVERY_BYTE, _EVERY_BYTE & _OUTER_BYTES):
            starts.append((Register(), Register()))
            asm.emit("smull", starts[-1], less, asm.constant(pattern))
        copies = [(asm.new("mov", low), asm.new("mov", high)) for low, high in starts]
        self.words = [starts, copies]  # for each, the sum of all its bytes and of the middle ones
        self.mask = asm.constant(_OUTER_BYTES, "any")

    def add_products(self, x: Register, words: list[Register]) -> None:
        asm = self.asm
        for word, (whole, middle) in zip(words, self.words, strict=True):
            asm.emit("umlal", whole, word, x)
            asm.emit("and", (word,), self.mask, word, Shift("ror", 16))
            asm.emit("umlal", middle, word, x)

    def end(self) -> list[Register]:
        asm, sums = self.asm, []
        minus_byte, minus_half = asm.new("mvn", 0xFF), asm.constant(-0x10000)
        for whole, middle in self.words:
            c, b = self._fields(middle)
            asm.emit("smlal", whole, b, minus_byte)
            asm.emit("smlal", whole, c, minus_half)
            a, d = self._fields(whole)
            sums += [a, b, c, d]
        return sums

    def _fields(self, total: _Long) -> tuple[Register, Register]:
        """The two signed numbers in low + 2**24 * high."""
        asm, (bottom, top) = self.asm, total
        high = asm.update("lsl", top, 32 - _FIELD_BITS)
        asm.update("add", high, bottom, Shift("lsr", _FIELD_BITS))
        low = asm.update("sbfx", bottom, 0, _FIELD_BITS)
        return low, asm.update("sub", high, low, Shift("asr", 31))

"""Skipping zero inputs, with a 32-bit multiply."""

from dataclasses import dataclass

from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.microkernels import Tile
from nnmcu.isa.sparse import SparseMicrokernel, SparseWriter
from nnmcu.isa.tile import TileWriter

_EVEN_BYTES = 0x00FF00FF


@dataclass(frozen=True)
class SparseHalves(SparseMicrokernel):
    """A product of bytes fits 16 bits, so one multiply makes two: one in each half of a word.

    One sum takes the whole words, and another their top halves. The bottom halves' sum follows.
    """

    name = "zero-skipping MUL"

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return (_Thumb2Writer if asm.thumb2 else _Thumb1Writer)(self, asm, tile)


class _Thumb1Writer(SparseWriter):
    span = 4

    def begin(self, excess: Register) -> None:
        """So that both halves start at minus the excess."""
        asm = self.asm
        top = asm.new("negs", excess, bank="low")
        whole = asm.update("adds", asm.new("lsls", top, 16), top)
        pairs = range(self.span // 2)
        self.pairs = [[asm.new("mov", n, bank="high") for n in (whole, top)] for _ in pairs]
        self.mask = asm.constant(_EVEN_BYTES)

    def add_products(self, x: Register, words: list[Register]) -> None:
        asm, (word,) = self.asm, words
        halves = asm.new("lsrs", word, 8), word
        for product, (whole, top) in zip(halves, reversed(self.pairs), strict=True):
            asm.update("ands", product, self.mask)
            asm.emit("muls", (product,), x, product)
            asm.update("add", whole, product)
            asm.update("add", top, asm.update("lsrs", product, 16))

    def end(self) -> list[Register]:
        asm, sums = self.asm, {}
        for n, (whole, top) in enumerate(self.pairs):
            channel, top = n // 2 * 4 + n % 2, asm.new("mov", top)
            sums[channel] = asm.update("subs", asm.new("mov", whole), asm.new("lsls", top, 16))
            sums[channel + 2] = top
        return [sums[channel] for channel in range(self.span)]


class _Thumb2Writer(_Thumb1Writer):
    span = 8

    def begin(self, excess: Register) -> None:
        asm = self.asm
        top = asm.new("rsb", excess, 0)
        whole = asm.new("add", top, top, Shift("lsl", 16))
        self.pairs = [[asm.new("mov", n) for n in (whole, top)] for _ in range(self.span // 2)]

    def add_products(self, x: Register, words: list[Register]) -> None:
        asm = self.asm
        for n, word in enumerate(words):
            even = asm.new("and", word, _EVEN_BYTES)
            odd = asm.update("and", asm.update("lsr", word, 8), _EVEN_BYTES)
            for product, (whole, top) in zip((even, odd), self.pairs[2 * n :], strict=False):
                asm.update("add", whole, asm.update("mul", product, x))
                asm.update("add", top, product, Shift("lsr", 16))

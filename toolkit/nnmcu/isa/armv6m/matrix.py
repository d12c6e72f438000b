"""Matrix microkernels for cores whose only multiply takes two words and gives one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nnmcu.ir.graph import INT8, INT16, Array
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import WIDEN, Location, Move
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import InputLayout, Tile
from nnmcu.isa.tile import AssembledMicrokernel, TileWriter


def _pair(asm: Assembler, source: Location, target: Location) -> None:
    a, b = (asm.load(source[0], source[1] + n, "ldrsb") for n in (0, 1))
    shifted = (b, Shift("lsl", 16)) if asm.thumb2 else (asm.update("lsls", b, 16),)
    asm.store(asm.update("adds", a, *shifted), *target)


PAIR = Move("pairs", "Makes the word a + b * 2**16 of each two int8 values.", 2, 4, _pair)


def suits_pairs(layer: WeightedLayer) -> bool:
    """Two products of -128 and -128 would not fit the half of a word."""
    return bool(layer.input_type == INT8 and layer.op.weights.min() > -128)


@dataclass(frozen=True)
class Paired(AssembledMicrokernel):
    """The top half of (x0 + x1 * 2**16) * (w1 + w0 * 2**16) is x0 * w0 + x1 * w1, less a borrow
    that bit 15 gives back: two products for one multiply. Inputs and weights are both brought to
    that form in RAM."""

    name = "paired MUL"
    shapes = ((2, 4), (2, 3), (1, 4))
    depth = 2

    @classmethod
    def staged(cls, depth: int, cpu: Cpu) -> Self:
        """With an odd depth, pairs straddle pixels, and can be made only once a band is whole."""
        if depth % 2:
            layout = InputLayout(INT16, 2, move=WIDEN, word_aligned=True, pairs="after the move")
        else:
            layout = InputLayout(INT16, 2, move=PAIR, word_aligned=True, pairs="by the move")
        return cls(layout, cpu)

    @property
    def unpack(self) -> Move:
        return PAIR

    @property
    def weight_bytes(self) -> int:
        return 2

    def pack(self, weights: Array) -> Array:
        return weights[..., ::-1]

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _PairedWriter(self, asm, tile)


@dataclass(frozen=True)
class Plain(AssembledMicrokernel):
    """For weights that are used once, straight from flash: a word holds those of four channels."""

    name = "MUL"
    shapes = ((2, 4), (1, 8), (1, 4))
    depth = 2
    channel_multiple = 4

    @classmethod
    def staged(cls, move: Move | None, cpu: Cpu) -> Self:
        return cls(InputLayout(INT16, 2, move=move, word_aligned=True), cpu)

    def pack(self, weights: Array) -> Array:
        return weights.transpose(0, 2, 1)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return PlainWriter(self, asm, tile)


def _product(asm: Assembler, a: Register, b: Register, last_use_of_a: bool) -> Register:
    if asm.thumb2:
        return asm.new("mul", a, b)
    product = a if last_use_of_a else asm.new("movs", a)
    asm.emit("muls", (product,), b, product)
    return product


class _PairedWriter(TileWriter):
    def zero(self) -> Register:
        return self.asm.constant(0)

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        asm = self.asm
        for channel in range(self.tile.channels):
            word = asm.load(self.weights, weights_at + 4 * channel)
            for pixel, x in enumerate(xs):
                product = _product(asm, word, x, pixel == len(xs) - 1)
                if (pixel, channel) not in self.sums:
                    self.sums[pixel, channel] = self.zero()
                asm.update("asrs", product, 16)
                asm.update("adc" if asm.thumb2 else "adcs", self.sums[pixel, channel], product)


class PlainWriter(TileWriter):
    """On Thumb-1 the sums are in the high registers, which can add but not multiply."""

    def zero(self) -> Register:
        zero = super().zero()
        return zero if self.asm.thumb2 else self.asm.new("mov", zero, bank="high")

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        asm, channels = self.asm, self.tile.channels
        for half in (0, 1):
            values = [asm.new("asrs", x, 16) if half else asm.new("sxth", x) for x in xs]
            start = weights_at + half * self.kernel.unit_bytes(channels) // 2
            for first in range(0, channels, 4):
                word = asm.load(self.weights, start + first)
                for byte in (0, 3, 1, 2):
                    if byte == 1 and not asm.thumb2:
                        word = asm.new("rev16", word)  # brings the middle bytes to the ends
                    if first + byte < channels:
                        self._add(values, self._byte(word, byte), first + byte)

    def _byte(self, word: Register, byte: int) -> Register:
        if self.asm.thumb2:
            return self.asm.new("sbfx", word, 8 * byte, 8)
        return self.asm.new("sxtb", word) if byte < 2 else self.asm.new("asrs", word, 24)

    def _add(self, xs: Sequence[Register], weight: Register, channel: int) -> None:
        asm = self.asm
        for pixel, x in enumerate(xs):
            total = self.sums.get((pixel, channel))
            if total and asm.thumb2:
                asm.emit("mla", (total,), weight, x, total)
                continue
            product = _product(asm, weight, x, pixel == len(xs) - 1)
            if total:
                asm.update("add", total, product)
            elif asm.thumb2:
                self.sums[pixel, channel] = product
            else:
                self.sums[pixel, channel] = asm.new("mov", product, bank="high")

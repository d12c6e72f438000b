"""Matrix microkernels built on SMLAD, which multiplies two pairs of int16 values and adds both."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import INT8, Array
from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import Location, Move
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import Tile, TileShapes
from nnmcu.isa.tile import AssembledMicrokernel, TileWriter

ODD_BYTES = Shift("ror", 8)
TOP_BYTES = 0xFF00FF00  # of each half of a word
INTERLEAVED = (0, 2, 1, 3)  # the order in which SXTB16 leaves the bytes of a word


def widen(asm: Assembler, word: Register, odd: bool) -> Register:
    """Bytes 0 and 2 of the word as two int16 values, or bytes 1 and 3."""
    return asm.new("sxtb16", *((word, ODD_BYTES) if odd else (word,)), bank="low")


def _interleave(asm: Assembler, source: Location, target: Location) -> None:
    word = asm.load(*source)
    asm.store(widen(asm, word, odd=False), *target)
    asm.store(widen(asm, word, odd=True), target[0], target[1] + 4)


INTERLEAVE = Move(
    "interleaved", "Widens each four int8 values a, b, c, d to int16 a, c, b, d.", 4, 8, _interleave
)


@functools.cache
def shifted_widening(bits: int, values: int = 4) -> Move:
    """As `INTERLEAVE`, or for single values as `WIDEN`, and shifted left by up to 8."""
    if not bits:
        return INTERLEAVE
    mask = (0xFFFF << bits & 0xFFFF) * 0x10001  # keeps the bottom half's sign out of the top half

    def one(asm: Assembler, source: Location, target: Location) -> None:
        asm.store(asm.update("lsl", asm.load(*source, "ldrsb"), bits), *target, "strh")

    def four(asm: Assembler, source: Location, target: Location) -> None:
        word = asm.load(*source)
        for odd in (False, True):
            pair = word if bits == 8 else widen(asm, word, odd)
            shift = () if bits == 8 and odd else (Shift("lsl", bits),)
            value = asm.new("and", asm.kept[mask], pair, *shift, bank="low")
            asm.store(value, target[0], target[1] + (4 if odd else 0))

    name = f"times_{1 << bits}"
    if values == 1:
        return Move(name, f"Widens int8 values to int16, times {1 << bits}.", 1, 2, one)
    what = f"Widens each four int8 values a, b, c, d to int16 a, c, b, d, times {1 << bits}."
    return Move(name, what, 4, 8, four, (mask,))


def suits_packing(layer: WeightedLayer, input_shift: int = 0) -> bool:
    """A sum must have 8 bits to spare, and 256 * w1 + w0 must fit an int16."""
    weights = layer.op.matrix
    largest_sum = (128 << input_shift) * np.abs(weights.astype(np.int32)).sum(1).max()
    return bool(layer.input_type == INT8 and largest_sum < 1 << 23 and weights.min() > -128)


@dataclass(frozen=True)
class Dual(AssembledMicrokernel):
    """A word of weights holds two of each of two channels, and SXTB16 widens either pair.

    If they are `packed`, each halfword is 256 * w1 + w0, and is also multiplied as it is. That
    gives 256 * S1 + S0, from which S0 is taken at the end: one instruction less for each word.
    """

    packed: bool = False

    name: ClassVar[str] = "SMLAD"
    shapes: ClassVar[TileShapes] = ((2, 4), (1, 8), (1, 6), (1, 4))
    depth = 2
    channel_multiple = 2

    @property
    def title(self) -> str:
        return f"packed {self.name}" if self.packed else self.name

    def pack(self, weights: Array) -> Array:
        if self.packed:
            return (256 * weights[:, 1::2].astype(np.int16) + weights[:, ::2]).astype("<i2")
        return weights.reshape(len(weights), -1, 2, weights.shape[2]).transpose(0, 1, 3, 2)

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return DspStage.epilogue(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return DualWriter(self, asm, tile)


class _SmladWriter(TileWriter):
    def accumulate(self, xs: Sequence[Register], weights: Register, channel: int) -> None:
        for pixel, x in enumerate(xs):
            self.add_product(pixel, channel, x, weights)

    def add_product(self, pixel: int, channel: int, x: Register, weights: Register) -> None:
        if total := self.sums.get((pixel, channel)):
            self.asm.emit("smlad", (total,), x, weights, total)
        else:
            self.sums[pixel, channel] = self.asm.new("smuad", x, weights)


class DualWriter(_SmladWriter):
    """Inputs are staged as int16, or are int8 as they lie in their tensor and widened here."""

    kernel: Dual
    shares_inputs = True

    def step(self, x_at: int, weights_at: int) -> None:
        xs = self.inputs(x_at)
        if self.kernel.layout.dtype == INT8:
            self.multiply([widen(self.asm, x, odd=False) for x in xs], weights_at)
            if self.tile.pixels > 1:  # there are no registers to keep them in
                xs = self.inputs(x_at)
            xs = [widen(self.asm, x, odd=True) for x in xs]
            weights_at += self.kernel.unit_bytes(self.tile.channels) // 2
        self.multiply(xs, weights_at)

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        for channel in range(0, self.tile.channels, 2):
            word = self.asm.load(self.weights, weights_at + 2 * channel)
            if channel + 1 < self.tile.channels:
                odd = word if self.kernel.packed else widen(self.asm, word, odd=True)
                self.accumulate(xs, odd, channel + 1)
            self.accumulate(xs, widen(self.asm, word, odd=False), channel)

    def settle(self) -> dict[int, int]:
        odd = [key for key in self.sums if key[1] % 2 and self.kernel.packed]
        for pixel, channel in odd:
            self.asm.update("sub", self.sums[pixel, channel], self.sums[pixel, channel - 1])
        return {channel: 8 for _, channel in odd}


@dataclass(frozen=True)
class DualLong(Dual):
    """The same with 64-bit sums, for long rows of int16 inputs."""

    name = "SMLALD"
    shapes = ((2, 2), (1, 4))

    def epilogue(self, layer: WeightedLayer) -> None:
        return None

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _DualLongWriter(self, asm, tile)


class _LongSums(_SmladWriter):
    """Each sum is a low and a high word."""

    sum_words = 2

    def add_product(self, pixel: int, channel: int, x: Register, weights: Register) -> None:
        if not self.sums:
            self.clear()
        total = self.sums[pixel, 2 * channel], self.sums[pixel, 2 * channel + 1]
        self.asm.emit("smlald", total, x, weights)


class _DualLongWriter(_LongSums, DualWriter):
    """Widens weights as `Dual` does."""


@dataclass(frozen=True)
class Dot(AssembledMicrokernel):
    """For one channel or three, where `Dual` would store and load the zeros of one more. A word
    holds four weights of one channel, and the inputs are in the order in which they widen."""

    name = "dot SMLAD"
    shapes = ((2, 3), (1, 3))
    depth = 4

    def pack(self, weights: Array) -> Array:
        return weights[..., list(INTERLEAVED)]

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return DspStage.epilogue(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _DotWriter(self, asm, tile)


class _DotWriter(_SmladWriter):
    def step(self, x_at: int, weights_at: int) -> None:
        asm, is_narrow = self.asm, self.kernel.layout.dtype == INT8
        xs = self.inputs(x_at)
        channels = range(self.tile.channels)
        words = [asm.load(self.weights, weights_at + 4 * channel) for channel in channels]
        for odd in (False, True):
            if odd and not is_narrow:
                xs = self.inputs(x_at + 4)
            halves = [widen(asm, x, odd) for x in xs] if is_narrow else xs
            for channel, word in enumerate(words):
                self.accumulate(halves, widen(asm, word, odd), channel)


@dataclass(frozen=True)
class Wide(AssembledMicrokernel):
    """For weights that are int16 already, because they are made at run time."""

    name: ClassVar[str] = "wide SMLAD"
    shapes: ClassVar[TileShapes] = ((2, 4),)
    depth = 2

    @property
    def weight_bytes(self) -> int:
        return 2

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return WideWriter(self, asm, tile)


class WideWriter(_SmladWriter):
    """The shorter side of the tile stays in registers, while the longer one goes by."""

    def step(self, x_at: int, weights_at: int) -> None:
        asm, tile = self.asm, self.tile
        load_x = functools.cache(lambda n: asm.load(self.x, x_at + n * tile.x_pixel_stride))
        load_weights = functools.cache(lambda n: asm.load(self.weights, weights_at + 4 * n))
        grid = itertools.product(range(tile.pixels), range(tile.channels))
        for pixel, channel in (
            grid if tile.pixels > tile.channels else sorted(grid, key=itemgetter(1))
        ):
            self.add_product(pixel, channel, load_x(pixel), load_weights(channel))


@dataclass(frozen=True)
class Long(Wide):
    """The same with 64-bit sums."""

    name = "wide SMLALD"
    shapes = ((2, 2),)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _WideLongWriter(self, asm, tile)


class _WideLongWriter(_LongSums, WideWriter):
    """Loads weights as `Wide` does."""

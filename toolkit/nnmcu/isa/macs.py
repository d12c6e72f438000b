"""How each instruction set multiplies and accumulates: one step of a tile, and its packing.

A step takes one word of inputs for each pixel (two int16 values, or one float) and the weights
that go with it, for all of the tile's channels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa.assembler import Assembler, Pointer
from nnmcu.isa.instructions import Register
from nnmcu.machine import Machine

Shapes = tuple[tuple[int, int], ...]  # the tiles to try, as pixels and channels
Sums = dict[tuple[int, int], Register]  # by pixel and channel; empty before the first step


@dataclass(frozen=True)
class Mac:
    thumb2: bool = True

    name: ClassVar[str]
    shapes: ClassVar[Shapes]
    depth = 2  # inputs in a step
    channel_multiple = 1
    weight_bytes = 1  # as the tile reads them

    def suits(self, weights: Array, input_bytes: int) -> bool:
        return True

    def pack(self, weights: Array) -> Array:
        """The stored weights, from an array [steps, channels, depth]."""
        return weights

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        raise NotImplementedError

    def settle(self, asm: Assembler, sums: Sums) -> dict[int, int]:
        """Makes each sum its own channel's. Returns the channels that lie some bits up."""
        return {}

    def header_bytes(self, channels: int) -> int:
        return 0

    def step_bytes(self, channels: int) -> int:
        return (channels + -channels % self.channel_multiple) * self.depth * self.weight_bytes


def _dual(asm: Assembler, sums: Sums, xs: Sequence[Register], w: Register, channel: int) -> None:
    for pixel, x in enumerate(xs):
        if (pixel, channel) in sums:
            asm.emit("smlad", (sums[pixel, channel],), x, w, sums[pixel, channel])
        else:
            sums[pixel, channel] = asm.new("smuad", x, w)


class Unpacked(Mac):
    """ARMv7E-M. A word holds two weights of each of two channels, and each is widened."""

    name = "SMLAD"
    shapes: ClassVar[Shapes] = ((2, 4), (1, 8), (1, 6), (1, 4))
    channel_multiple = 2

    def pack(self, weights: Array) -> Array:
        return weights.reshape(len(weights), -1, 2, weights.shape[2]).transpose(0, 1, 3, 2)

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        for channel in range(0, channels, 2):
            word = asm.load(w, at + 2 * channel)
            if channel + 1 < channels:
                _dual(asm, sums, xs, self.odd(asm, word), channel + 1)
            _dual(asm, sums, xs, asm.new("sxtb16", word, bank="low"), channel)

    def odd(self, asm: Assembler, word: Register) -> Register:
        return asm.new("sxtb16", word, "ror #8", bank="low")


class Packed(Unpacked):
    """ARMv7E-M. Each halfword is 256 * w1 + w0, and is multiplied as it is. That gives
    256 * S1 + S0, from which S0 is taken at the end: one instruction less for each word."""

    name = "packed SMLAD"

    def suits(self, weights: Array, input_bytes: int) -> bool:
        largest_sum = np.abs(weights.astype(np.int64)).sum(1).max() << 8 * input_bytes - 1
        return bool(input_bytes == 1 and largest_sum < 1 << 23 and weights.min() > -128)

    def pack(self, weights: Array) -> Array:
        return (256 * weights[:, 1::2].astype(np.int16) + weights[:, ::2]).astype("<i2")

    def odd(self, asm: Assembler, word: Register) -> Register:
        return word

    def settle(self, asm: Assembler, sums: Sums) -> dict[int, int]:
        odd = [(pixel, channel) for pixel, channel in sums if channel % 2]
        for pixel, channel in odd:
            asm.update("sub", sums[pixel, channel], sums[pixel, channel - 1])
        return {channel: 8 for _, channel in odd}


@dataclass(frozen=True)
class Crossed(Mac):
    """ARMv7E-M, for a single pixel of 8-bit inputs. A step takes two words of inputs, x and y, and
    a channel's weights a and b are never widened alone: SXTAB16 adds an input as it widens, and

        (y + a) * (x + b) = a * x + b * y + x * y + a * b

    is two products in one. The sum of x * y is the same for all channels, and that of a * b is
    stored ahead of the weights. So eight products take six instructions rather than eight; or five,
    if the words are packed, since odd channels then need no widening.
    """

    words: Unpacked = field(kw_only=True)

    name = "crossed SMLAD"
    shapes = ((1, 6), (1, 4), (1, 8))
    depth = 4
    channel_multiple = 2

    @property
    def _every(self) -> int:
        """From one channel that is crossed to the next."""
        return 2 if isinstance(self.words, Packed) else 1

    def header_bytes(self, channels: int) -> int:
        return 4 * (channels + channels % 2) // self._every

    def pack(self, weights: Array) -> Array:
        crossed = weights[:, :: self._every].astype(np.int64)
        header = -(crossed[..., :2] * crossed[..., 2:]).sum((0, 2))
        words = self.words.pack(weights)
        return np.append(header.astype("<i4").view(words.dtype), words)

    def start(self, asm: Assembler, shared: Register, w: Pointer, channels: int) -> Sums:
        return {
            (0, n): asm.new("movw", 0)
            if n % self._every
            else asm.new("sub", asm.load(w, 4 * n // self._every), shared)
            for n in range(channels)
        }

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        for even in range(0, channels, 2):
            factors: dict[int, list[Register]] = {}
            for n in (0, 1):
                word = asm.load(w, at + 4 * (even + n))
                for channel in reversed(range(even, min(even + 2, channels))):
                    if channel % self._every:
                        _dual(asm, sums, [xs[n]], word, channel)
                        continue
                    turn = ["ror #8"] * (channel % 2)
                    widened = asm.new("sxtab16", xs[1 - n], word, *turn, bank="low")
                    factors.setdefault(channel, []).append(widened)
            for channel, (a, b) in factors.items():
                _dual(asm, sums, [a], b, channel)

    def settle(self, asm: Assembler, sums: Sums) -> dict[int, int]:
        return self.words.settle(asm, sums)


class Wide(Mac):
    """ARMv7E-M, with weights that are already int16."""

    name = "SMLAD"
    shapes = ((2, 4),)
    weight_bytes = 2

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        for channel in range(channels):
            _dual(asm, sums, xs, asm.load(w, at + 4 * channel), channel)


class Long(Mac):
    """ARMv7E-M, with int16 weights and 64-bit sums. Each sum takes two of the tile's channels."""

    name = "SMLALD"

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        for low in range(0, channels, 2):
            word = asm.load(w, at + 2 * low)
            for pixel, x in enumerate(xs):
                if (pixel, low) not in sums:
                    sums[pixel, low], sums[pixel, low + 1] = asm.constant(0), asm.constant(0)
                asm.emit("smlald", (sums[pixel, low], sums[pixel, low + 1]), x, word)


class Paired(Mac):
    """ARMv6-M and ARMv7-M. The top half of (x0 + x1 * 2**16) * (w1 + w0 * 2**16) is
    x0 * w0 + x1 * w1, less a borrow that bit 15 gives back: two products for one multiply.
    Both inputs and weights are brought to that form in RAM."""

    name = "paired MUL"
    shapes = ((2, 4), (2, 3), (1, 4))
    weight_bytes = 2

    def suits(self, weights: Array, input_bytes: int) -> bool:
        return bool(input_bytes == 1 and weights.min() > -128)

    def pack(self, weights: Array) -> Array:
        return weights[..., ::-1]

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        for channel in range(channels):
            word = asm.load(w, at + 4 * channel)
            for pixel, x in enumerate(xs):
                product = _multiply(asm, word, x, pixel == len(xs) - 1)
                if (pixel, channel) not in sums:
                    sums[pixel, channel] = asm.constant(0)
                asm.update("asrs", product, 16)
                asm.update("adc" if asm.thumb2 else "adcs", sums[pixel, channel], product)


def _multiply(asm: Assembler, a: Register, b: Register, last_use_of_a: bool) -> Register:
    if asm.thumb2:
        return asm.new("mul", a, b)
    product = a if last_use_of_a else asm.new("movs", a)
    asm.emit("muls", (product,), b, product)
    return product


class Plain(Mac):
    """ARMv6-M and ARMv7-M, for weights that are used once: a word holds four channels."""

    name = "MUL"
    shapes = ((2, 4), (1, 8), (1, 4))
    channel_multiple = 4

    def pack(self, weights: Array) -> Array:
        return weights.transpose(0, 2, 1)

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        for half in (0, 1):
            values = [asm.new("asrs", x, 16) if half else asm.new("sxth", x) for x in xs]
            for first in range(0, channels, 4):
                word = asm.load(w, at + half * self.step_bytes(channels) // 2 + first)
                for byte in (0, 3, 1, 2):
                    if byte == 1 and not asm.thumb2:
                        word = asm.new("rev16", word)  # brings the middle bytes to the ends
                    if first + byte < channels:
                        self._add(asm, sums, values, self._byte(asm, word, byte), first + byte)

    def _byte(self, asm: Assembler, word: Register, byte: int) -> Register:
        if asm.thumb2:
            return asm.new("sbfx", word, 8 * byte, 8)
        return asm.new("sxtb", word) if byte < 2 else asm.new("asrs", word, 24)

    def _add(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], weight: Register, channel: int
    ) -> None:
        for pixel, x in enumerate(xs):
            total = sums.get((pixel, channel))
            if total and asm.thumb2:
                asm.emit("mla", (total,), weight, x, total)
                continue
            product = _multiply(asm, weight, x, pixel == len(xs) - 1)
            if total:
                asm.update("add", total, product)
            else:
                sums[pixel, channel] = (
                    product if asm.thumb2 else asm.new("mov", product, bank="high")
                )


class Single(Mac):
    """The FPU. A multiply and an add take a cycle each when kept apart; fused they take three."""

    name = "FPU"
    shapes = ((2, 8), (2, 4), (1, 8))
    depth = 1
    weight_bytes = 4

    def step(
        self, asm: Assembler, sums: Sums, xs: Sequence[Register], w: Pointer, at: int, channels: int
    ) -> None:
        weights = self.weights(asm, w, at, channels)
        places = [(pixel, channel) for channel in range(channels) for pixel in range(len(xs))]
        for start in range(0, len(places), 4):
            batch = places[start : start + 4]
            products = [asm.new("vmul.f32", xs[pixel], weights[n]) for pixel, n in batch]
            for place, product in zip(batch, products, strict=True):
                sums[place] = (
                    asm.update("vadd.f32", sums[place], product) if place in sums else product
                )

    def weights(self, asm: Assembler, w: Pointer, at: int, channels: int) -> list[Register]:
        return [asm.load(w, at + 4 * channel, "vldr") for channel in range(channels)]


class Half(Single):
    """The FPU, with weights stored as halves."""

    channel_multiple = 2
    weight_bytes = 2

    def weights(self, asm: Assembler, w: Pointer, at: int, channels: int) -> list[Register]:
        words = [asm.load(w, at + 2 * channel, "vldr") for channel in range(0, channels, 2)]
        return [asm.new(f"vcvt{'bt'[n % 2]}.f32.f16", words[n // 2]) for n in range(channels)]


def macs_for(machine: Machine, weights: Array, input_bytes: int) -> list[Mac]:
    """The ways in which this core can multiply by these weights [channels, inputs]."""
    if machine.instruction_set == "portable":
        return []
    if weights.dtype.kind == "f":
        return [Half() if weights.itemsize == 2 else Single()] * machine.has_fpu
    if machine.instruction_set == "v7em":
        words = Packed() if Packed().suits(weights, input_bytes) else Unpacked()
        return [words, Crossed(words=words)] if input_bytes == 1 else [words]
    thumb2 = machine.instruction_set == "v7m"
    return [mac for mac in (Paired(thumb2), Plain(thumb2)) if mac.suits(weights, input_bytes)]

"""Matrix microkernels with the DSP extension, for weights that flash holds in 4 bits."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import INT8, Array
from nnmcu.isa.armv7em.chained import ChainedNibbles
from nnmcu.isa.armv7em.matrix import Dual, DualWriter, suits_packing, widen
from nnmcu.isa.armv7em.sparse import LongMicrokernel, LongWriter
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import Move
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import InputLayout, MatrixMicrokernel, Tile
from nnmcu.isa.nibbles import EXCESS, TO_BYTES, ReadsNibbles, for_widening, in_order, spare_bits
from nnmcu.isa.sparse import LIST, ROW_BYTES
from nnmcu.isa.tile import TileWriter

_LOW_NIBBLES = 0x000F000F
_FIELD_BITS = 24
_MOST_PADDING = 1 / 16  # of the weights, to fill the rows of a last group that skips zeros


@dataclass(frozen=True)
class UnpackedDual(Dual):
    """For weights that many pixels of int16 share: each group's are widened to bytes in RAM."""

    name = "SMLAD with unpacked int4 weights"
    shapes = ((2, 4), (1, 8))
    channel_multiple = 4

    @property
    def unpack(self) -> Move:
        return TO_BYTES

    def pack(self, weights: Array) -> Array:
        return for_widening(super().pack(weights))


@dataclass(frozen=True)
class Masked(ReadsNibbles, Dual):
    """For a single row of inputs. Each half of a word has one input's weights for four channels.

    A mask picks out a channel's, where they lie, so that its sum lies as far up in its word. After
    `fields` channels the word is shifted down, lest sums overflow. If it never is, the last channel
    needs no mask: it multiplies the whole word, and the other sums are taken away at the end.
    """

    fields: int = 4

    name = "SMLAD with int4 weights"
    shapes = ((1, 8), (1, 4))
    channel_multiple = 4
    one_pixel_only = True

    def is_whole(self, channel: int) -> bool:
        return channel % self.fields == 3

    def pack(self, weights: Array) -> Array:
        excess = [0 if self.is_whole(n) else EXCESS for n in range(4)]
        return in_order(weights.reshape(len(weights), -1, 4, 2).transpose(0, 1, 3, 2) + excess)

    def overhead_cycles(self, pixels: int, channels: int, units: int) -> tuple[float, float]:
        """Each routine first sums the inputs."""
        each_tile, each_routine = super().overhead_cycles(pixels, channels, units)
        return each_tile + 2 * channels, each_routine + 20 + 3 * units

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _MaskedWriter(self, asm, tile)


class _MaskedWriter(DualWriter):
    kernel: Masked

    def write(self, unrolled_units: int) -> None:
        """First finds what the excess in the weights adds to a sum, negated."""
        asm, ((count, stride),) = self.asm, self.tile.reduction
        self.less_excess, total = asm.slot(), self.zero()
        factors = asm.constant((-EXCESS & 0xFFFF) * 0x10001)
        body = next(n for n in (4, 3, 2, 1) if count % n == 0)
        with asm.loop(count // body, {self.x: body * stride}):
            for word in [asm.load(self.x, n * stride) for n in range(body)]:
                is_narrow = self.kernel.layout.dtype == INT8
                for x in [widen(asm, word, odd) for odd in (False, True)] if is_narrow else [word]:
                    asm.emit("smlad", (total,), x, factors, total)
        asm.emit("str", (), total, address=self.less_excess)
        self.x.move_to(0)
        super().write(unrolled_units)

    def _raised(self, channel: int) -> int:
        return 4 * (channel % self.kernel.fields)

    def start(self) -> int:
        asm, less = self.asm, self.asm.reload(self.less_excess)
        for channel in range(self.tile.channels):
            if self.kernel.is_whole(channel):
                self.sums[0, channel] = asm.new("mul", less, asm.constant(0x111))
            elif bits := self._raised(channel):
                self.sums[0, channel] = asm.new("lsl", less, bits)
            else:
                self.sums[0, channel] = asm.new("mov", less)
        return 0

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        asm = self.asm
        for channel in range(self.tile.channels):
            if channel % 4 == 0:
                word = asm.load(self.weights, weights_at + channel)
            elif not self._raised(channel):
                asm.update("lsr", word, 4 * self.kernel.fields)
            if self.kernel.is_whole(channel):
                self.accumulate(xs, word, channel)
            else:
                mask = _LOW_NIBBLES << self._raised(channel)
                self.accumulate(xs, asm.new("and", word, mask), channel)

    def settle(self) -> dict[int, int]:
        channels = range(self.tile.channels)
        for channel in filter(self.kernel.is_whole, channels):
            for other in range(channel - 3, channel):
                self.asm.update("sub", self.sums[0, channel], self.sums[0, other])
        return {channel: bits for channel in channels if (bits := self._raised(channel))}


def nibble_microkernels(
    layer: WeightedLayer, layouts: Sequence[InputLayout], cpu: Cpu
) -> list[MatrixMicrokernel]:
    unpacking = ChainedNibbles if suits_packing(layer) else UnpackedDual
    fields = next(n for n in (4, 2, 1) if 4 * (n - 1) <= max(spare_bits(layer), 0))
    return [
        *(unpacking(each, cpu) for each in layouts),
        *(Masked(replace(each, zero_tail=True), cpu, fields=fields) for each in layouts),
    ]


@dataclass(frozen=True)
class SparseNibbles(ReadsNibbles, LongMicrokernel):
    """Eight products in seven instructions, in the way of `SparseLong`: one UMLAL multiplies the
    word as it is, and three more each take two of its nibbles, rotated to 24 bits apart."""

    name = "zero-skipping UMLAL with int4 weights"
    shapes = ((1, 2 * ROW_BYTES),)
    channel_multiple = 2 * ROW_BYTES

    @classmethod
    def offer(cls, layer: WeightedLayer, cpu: Cpu) -> SparseNibbles | None:
        """Each sum must fit the field below the next one."""
        padding = -layer.op.channels % cls.channel_multiple
        fits = 255 * np.abs(layer.op.matrix.astype(np.int32)).sum(1).max() < 1 << _FIELD_BITS - 1
        return cls(LIST, cpu) if fits and padding <= _MOST_PADDING * layer.op.channels else None

    def pack(self, weights: Array) -> Array:
        return in_order(weights + EXCESS)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _SparseWriter(self, asm, tile)


class _SparseWriter(LongWriter):
    """It has the sum of the whole word, and then that of each pair."""

    _PAIRS = ((1, 7), (4, 2), (5, 3))  # of nibbles; the whole word's sum then gives 0 and 6
    mask_bits = 0x0F00000F

    def starts(self, excess: Register) -> list[tuple[Register, Register]]:
        asm = self.asm
        less = asm.update("asr", asm.new("rsb", excess, 0), 4)  # the list's is for 128, not 8
        whole, pair = (Register(), Register()), (Register(), Register())
        asm.emit("smull", whole, less, asm.constant(0x11111111))
        asm.emit("smull", pair, less, asm.constant(0x01000001))
        return [whole, pair, pair, pair]

    def add_products(self, x: Register, words: list[Register]) -> None:
        asm, (word,), (whole, *pairs) = self.asm, words, self.longs
        for (low, _), total in zip(self._PAIRS, pairs, strict=True):
            asm.emit("umlal", total, asm.new("and", self.mask, word, Shift("ror", 4 * low)), x)
        asm.emit("umlal", whole, word, x)

    def end(self) -> list[Register]:
        sums: dict[int, Register] = {}
        whole, *pairs = self.longs
        for nibbles, total in zip(self._PAIRS, pairs, strict=True):
            for nibble, each in zip(nibbles, self._fields(total), strict=True):
                self.asm.emit("smlal", whole, each, self.asm.constant(-(16**nibble)))
                sums[nibble] = each
        sums[0], sums[6] = self._fields(whole)
        return [sums[channel] for channel in range(self.span)]

    def _fields(self, total: tuple[Register, Register]) -> tuple[Register, Register]:
        """The two signed numbers in low + 2**24 * high."""
        asm, (bottom, top) = self.asm, total
        high = asm.update("lsl", top, 32 - _FIELD_BITS)
        asm.update("add", high, bottom, Shift("lsr", _FIELD_BITS))
        low = asm.update("sbfx", bottom, 0, _FIELD_BITS)
        return low, asm.update("sub", high, low, Shift("asr", 31))

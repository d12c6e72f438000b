"""What the matrix microkernels that skip zero inputs share.

Their input is a list of words. Each entry has an input that is not zero in its bottom half, and in
its top half the bytes from that input's row of weights to the next entry's. The last one leads back
to row 0, and zeros follow it. Two words come before the entries: 128 times the sum of all inputs,
and in a top half the bytes to the first entry's row.

A row has one input's weights for a group of channels, each plus 128, so that all products are of
unsigned bytes. The list's first word takes the 128s out again.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import INT32, Array
from nnmcu.isa.assembler import Pointer, Residency
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.microkernels import ConstantLayout, InputLayout, Tile, TileLoop, TileShapes, UnitCost
from nnmcu.isa.requantize import Constants
from nnmcu.isa.routine import Routine
from nnmcu.isa.tile import AssembledMicrokernel, TileWriter, build_tile

LIST = InputLayout(INT32)
ROW_BYTES = 16  # whole lines of most flash memories, so that a skipped row is never read
MOST_INPUTS = (1 << 15) // ROW_BYTES
ENTRIES_AT_ONCE = 4  # the list must end with this many zeros
HEADER_BYTES = 8
_LONGEST_SPAN = 8


@dataclass(frozen=True)
class SparseMicrokernel(AssembledMicrokernel):
    """Its costs are for its density. A unit is one input, whether or not it is zero."""

    density: float = field(default=0.5, kw_only=True)  # the share of the inputs that are not zero

    shapes: ClassVar[TileShapes] = ((1, ROW_BYTES),)
    channel_multiple = ROW_BYTES
    one_pixel_only = True

    def constant_layout(self, constants: Constants, channels: int) -> ConstantLayout:
        return ConstantLayout.of(constants, _LONGEST_SPAN)

    def lister(self, depth: int) -> Routine | None:
        """`(x, list, 1)`, which reads whole words of inputs. Without it, C makes the list."""
        return None

    def pack(self, weights: Array) -> Array:
        return (weights.astype(np.int16) + 128).astype(np.uint8)

    def unit_cost(self, pixels: int, channels: int) -> UnitCost | None:
        few, many = (
            self.routine(Tile(1, channels, ((units, 4),), 0, 0, (TileLoop(None),)), 0, 0)
            for units in (64, 128)
        )
        return UnitCost((many.pass_cycles - few.pass_cycles) / 64, 1) if few and many else None

    def routine(self, tile: Tile, most_units: int, code_bytes: int) -> Routine | None:
        return self.built(tile, ENTRIES_AT_ONCE)

    def built(self, tile: Tile, entries: int) -> Routine | None:
        """With so many entries in a pass of its loop."""
        return _routine(self, tile, entries)


@functools.lru_cache(maxsize=256)
def _routine(kernel: SparseMicrokernel, tile: Tile, entries: int) -> Routine | None:
    return build_tile(kernel, tile, entries, Residency.LEAST)


class SparseWriter(TileWriter):
    """Goes through the list once for each `span` channels, as many as the registers hold."""

    span: ClassVar[int]

    def arguments(self) -> list[Pointer]:
        return self.asm.arguments(True, False, True, True)

    def begin(self, excess: Register) -> None:
        """Starts a span's sums. `excess` is what the 128s in the weights will add to each."""
        raise NotImplementedError

    def add_products(self, x: Register, words: list[Register]) -> None:
        """Of one input, and the words of its weights for the span."""
        raise NotImplementedError

    def end(self) -> list[Register]:
        """The span's sums, one for each channel."""
        raise NotImplementedError

    def tile_body(self, unrolled_units: int) -> None:
        tile = self.tile
        whole, rest = divmod(tile.channels, self.span)
        size = tile.stage.output_bytes if tile.stage else 4
        steps = {self.weights: self._bytes(self.span), self.out: self.span * size}
        if whole:
            with self.asm.loop(whole, steps | {self.constants: tile.constants.nbytes(self.span)}):
                self._span(range(self.span))
        if rest:
            self._span(range(tile.channels - rest, tile.channels))

    def _bytes(self, channels: int) -> int:
        """Of a row."""
        return channels * ROW_BYTES // self.kernel.channel_multiple

    def word_offsets(self, first: int) -> range:
        """Within a row, for the span that starts at this channel."""
        return range(self._bytes(first), self._bytes(first + self.span), 4)

    def _span(self, channels: range) -> None:
        self.add_entries(channels.start)
        self.sums = dict(zip([(0, n) for n in channels], self.end(), strict=False))
        self.store_channels(channels, self.settle())

    def add_entries(self, first: int) -> None:
        """Starts the sums of the span from this channel on, and goes through the list."""
        asm = self.asm
        entries = Pointer(asm, asm.new("movs", self.x.held(), bank="low"), spilled=False)
        self.begin(asm.load(entries, 0))
        self.next_row(asm.load(entries, 4))
        entries.move_to(HEADER_BYTES)
        assert isinstance(self.kernel, SparseMicrokernel)
        expected = round(self.tile.units * self.kernel.density / ENTRIES_AT_ONCE) + 1
        with asm.loop_while_nonzero(expected) as test:
            for n in range(ENTRIES_AT_ONCE):
                x = self._add_entry(entries, n, first)
            entries.move_to(HEADER_BYTES + 4 * ENTRIES_AT_ONCE)
            test(x)

    def _add_entry(self, entries: Pointer, n: int, first: int) -> Register:
        """The `n`th of a pass of the loop, whose first load also moves on. Returns the input."""
        asm, entry = self.asm, Register("low")
        if n == 0 and asm.thumb2 and not asm.cpu.timing.flash_word_cycles:  # or keep loads short
            address = entries.advancing(HEADER_BYTES, "ldr", 4 * ENTRIES_AT_ONCE)
        else:
            address = entries.at(HEADER_BYTES + 4 * n, "ldr")
        asm.emit("ldr", (entry,), address=address)
        words = [asm.load(self.weights, at) for at in self.word_offsets(first)]
        self.next_row(entry)
        x = asm.update("uxth", entry)
        self.add_products(x, words)
        return x

    def next_row(self, entry: Register) -> None:
        row = self.weights.held()
        if self.asm.thumb2:
            self.asm.update("add", row, entry, Shift("asr", 16))
        else:
            self.asm.update("adds", row, self.asm.new("asrs", entry, 16))

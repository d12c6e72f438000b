"""Skipping zero inputs, on cores that multiply and add 64 bits in one cycle.

Here a routine makes the list of `isa.sparse`, and puts the count of its entries in the bottom half
of its second word. The loop over the entries is unrolled, and its first pass starts part-way.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Address, Register, Shift
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import Tile, TileLoop, UnitCost
from nnmcu.isa.routine import Routine, Signature
from nnmcu.isa.sparse import HEADER_BYTES, LIST, ROW_BYTES, SparseMicrokernel, SparseWriter
from nnmcu.isa.tile import TileWriter

_SPAN, _INPUT_SHIFT = 8, 8
_LIFT_BIT = 30  # a low word starts with this bit set, so that it never borrows from the high one
_INPUTS_AT_ONCE = 8
_FEW_ENTRIES, _MANY_ENTRIES = 8, 16  # in a pass of the loop; each is a power of two
_MANY_INPUTS = 128  # from which the longer pass repays its code
_LOOP_CYCLES = 5
_FIRST_STEP, _NEXT_STEP = "90", "91"  # labels, beyond those that the assembler gives its loops
_LISTING = Signature(
    "list_nonzeros", "Lists the inputs that are not zero.", ("const void *x", "void *list")
)


@functools.lru_cache(maxsize=64)
def _lister(depth: int, shift: int, cpu: Cpu) -> Routine | None:
    """An entry is pending until the next is found, since it holds the distance to that one."""

    def write(asm: Assembler) -> None:
        x, header = asm.arguments(False, False)
        end, step = asm.new("addw", header.held(), 4), asm.new("mov", ROW_BYTES << 16, bank="low")
        pending, mask = asm.new("rsb", step, 0), asm.constant(0xFF << shift)
        total, zero, following = asm.constant(0), asm.constant(0), Address(end, 4, advances=True)

        def append(inputs: range) -> None:
            for at in inputs[::4]:
                count, word = min(inputs.stop - at, 4), asm.load(x, at)
                asm.update("eor", word, 0x80808080)
                if count < 4:
                    asm.update("ubfx", word, 0, 8 * count)
                asm.emit("usada8", (total,), word, zero, total)
                for bits in ((8 * byte - shift) % 32 for byte in range(count)):
                    value = asm.new("ands", mask, word, *([Shift("ror", bits)] if bits else []))
                    asm.update("add.n", pending, step)
                    asm.emit("strne", (), pending, address=following)
                    asm.emit("movne", (pending,), value)

        whole, rest = divmod(depth, _INPUTS_AT_ONCE)
        if whole:
            with asm.loop(whole, {x: _INPUTS_AT_ONCE}):
                append(range(_INPUTS_AT_ONCE))
        append(range(depth - rest, depth))
        asm.emit("mls", (pending,), step, asm.constant(depth - 1), pending)
        asm.emit("str", (), pending, address=Address(end))
        asm.emit("str", (), zero, address=Address(end, 4))
        asm.store(asm.update("lsl", total, 7), header, 0)
        words = asm.update("lsr", asm.update("sub", end, header.held()), 2)
        asm.store(asm.update("sub", words, 1), header, 4, "strh")

    return assemble(_LISTING, write, cpu)


@dataclass(frozen=True)
class LongMicrokernel(SparseMicrokernel):
    """A subclass says how the weights in a word make products, in a `LongWriter` of its own."""

    def lister(self, depth: int) -> Routine | None:
        return _lister(depth, self.layout.shift, self.cpu)

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return DspStage.epilogue(layer)

    def unit_cost(self, pixels: int, channels: int) -> UnitCost | None:
        tile = Tile(1, channels, ((1, 4),), 0, 0, (TileLoop(None),))
        few, many = (self.built(tile, entries) for entries in (_FEW_ENTRIES, _MANY_ENTRIES))
        if few is None or many is None:
            return None
        entry_cycles = (many.pass_cycles - few.pass_cycles) / (_MANY_ENTRIES - _FEW_ENTRIES)
        return UnitCost(self.density * entry_cycles, 1)

    def routine(self, tile: Tile, most_units: int, code_bytes: int) -> Routine | None:
        longer = self.built(tile, _MANY_ENTRIES) if tile.units >= _MANY_INPUTS else None
        unrolled = _MANY_ENTRIES if longer and longer.loop_bytes <= code_bytes else _FEW_ENTRIES
        found, cost = self.built(tile, unrolled), self.unit_cost(1, tile.channels)
        if found is None or cost is None:
            return None
        more = tile.units * self.density - unrolled  # entries, than the one pass that it counts
        # Neither where the loop starts nor when it ends can be predicted.
        loop = _LOOP_CYCLES * (more / unrolled + 0.5) + 2 * self.cpu.timing.misprediction_cycles
        cycles = more * cost.cycles / self.density + loop * -(-tile.channels // _SPAN)
        return replace(found, pass_cycles=found.pass_cycles + cycles)


class LongWriter(SparseWriter):
    """Keeps a span's sums in four 64-bit ones."""

    span = _SPAN
    mask_bits: ClassVar[int]

    def starts(self, excess: Register) -> list[tuple[Register, Register]]:
        """The low and the high word of each of `longs`. Those that start alike may share them."""
        raise NotImplementedError

    def write(self, unrolled_units: int) -> None:
        """First puts on the stack what every span starts from."""
        asm, self._unrolled = self.asm, unrolled_units
        starts = self.starts(asm.load(self.x, 0))
        slots = {word: self._keep(word) for word in dict.fromkeys(sum(starts, ()))}
        self._starts = [(slots[low], slots[high]) for low, high in starts]
        # An empty list counts as one entry, which is zero.
        last = asm.new("usat", 15, asm.update("sub", asm.load(self.x, 4, "ldrh"), 1))
        skipped = asm.update("bic", asm.constant(unrolled_units - 1), last)
        step_bytes = asm.new("movw", f"#:lower16:({_NEXT_STEP}f - {_FIRST_STEP}f)")
        self._skipped_bytes = self._keep(asm.update("mul", step_bytes, skipped))
        self._entries = self._keep(asm.new("sub", self.x.held(), skipped, Shift("lsl", 2)))
        self._header = self._keep(asm.load(self.x, 4))
        self._mask = self._keep(asm.constant(self.mask_bits))
        super().write(unrolled_units)

    def _keep(self, value: Register) -> Address:
        slot = self.asm.slot()
        self.asm.emit("str", (), value, address=slot)
        return slot

    def add_entries(self, first: int) -> None:
        """The steps must be of one size, so all use the same registers, and load in one order."""
        asm, unrolled = self.asm, self._unrolled
        self.next_row(asm.reload(self._header))
        self.longs = [
            (asm.reload(low, "any"), asm.reload(high, "any")) for low, high in self._starts
        ]
        self.mask, entries = asm.reload(self._mask, "any"), asm.reload(self._entries)
        asm.emit("skip", (), asm.reload(self._skipped_bytes))
        entry, words = Register("low"), [Register("low") for _ in self.word_offsets(first)]
        asm.emit("label", (), _FIRST_STEP)
        for n in range(unrolled):
            asm.emit("ldr", (entry,), address=Address(entries, HEADER_BYTES + 4 * n))
            for word, at in zip(words, self.word_offsets(first), strict=True):
                asm.barrier()
                asm.emit("ldr", (word,), address=self.weights.at(at, "ldr"))
            asm.barrier()
            self.next_row(entry)
            if n == unrolled - 1:  # only the last entry does not lead forwards
                asm.emit("cmp", (), entry, 1 << 16)
                asm.add_constant(entries, 4 * unrolled)
            self.add_products(asm.update("uxth", entry), words)
            asm.emit("label", (), _NEXT_STEP)
        asm.emit("bge", (), _FIRST_STEP)


@dataclass(frozen=True)
class SparseLong(LongMicrokernel):
    """Four products in three instructions, from a word of the weights a, b, c and d.

    The inputs are listed times 256. One UMLAL multiplies the word as it is, and so sums up
    2**8 A + 2**16 B + 2**24 C + 2**32 D. Another takes only its middle bytes, rotated to the ends,
    and sums up 2**8 C + 2**32 B. So B and C each have a register to themselves, and once they are
    taken out of the first sum, so have A and D.
    """

    name = "zero-skipping UMLAL"

    @classmethod
    def offer(cls, layer: WeightedLayer, cpu: Cpu) -> SparseLong | None:
        """2**8 C + B must stay below the lift."""
        wanted = layer.requantization
        largest = np.abs([wanted.low - wanted.bias, wanted.high - wanted.bias]).max()
        fits = largest * ((1 << _INPUT_SHIFT) + 1) < 1 << _LIFT_BIT
        return cls(replace(LIST, shift=_INPUT_SHIFT), cpu) if fits else None

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _ByteWriter(self, asm, tile)


class _ByteWriter(LongWriter):
    """For each word, it has the sum of the whole and then that of the middle."""

    mask_bits = 0xFF0000FF

    def starts(self, excess: Register) -> list[tuple[Register, Register]]:
        asm, less = self.asm, self.asm.new("rsb", excess, 0)
        asm.update("lsl", less, _INPUT_SHIFT - 6)  # and the factors hold the other 6 bits
        starts = []
        # The middle's lift will be taken out of the whole with it, 16 bits further up.
        for factor, high in ((0x40404040, 1 << _LIFT_BIT - 16), (0x40000040, 0)):
            starts.append((asm.constant(1 << _LIFT_BIT), asm.constant(high)))
            asm.emit("smlal", starts[-1], less, asm.constant(factor))
        return 2 * starts

    def add_products(self, x: Register, words: list[Register]) -> None:
        asm = self.asm
        for word, whole in zip(words, self.longs[::2], strict=True):
            asm.emit("umlal", whole, word, x)
            asm.emit("and", (word,), self.mask, word, Shift("ror", 16))
        for word, middle in zip(words, self.longs[1::2], strict=True):
            asm.emit("umlal", middle, word, x)

    def end(self) -> list[Register]:
        asm, stage, sums = self.asm, self.tile.stage, []
        minus_half = asm.constant(-0x10000)
        for (a, d), (c, b) in zip(self.longs[::2], self.longs[1::2], strict=True):
            asm.emit("smlal", (a, d), asm.new("add", b, c), minus_half)
            sums += [a, b, c, d]
        left = (stage.formula.left or 0) if isinstance(stage, DspStage) else 0
        if _LIFT_BIT + left - _INPUT_SHIFT < 32:  # or else the epilogue shifts the lift out
            for low in sums[::2]:
                asm.update("sub", low, 1 << _LIFT_BIT)
        return sums

    def settle(self) -> dict[int, int]:
        return dict.fromkeys(range(0, self.tile.channels, 2), _INPUT_SHIFT)

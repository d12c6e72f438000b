"""Keeps the scheduler from running out of registers.

An instruction may be taken ahead of its turn only if the rest still fits in its written order. So
the scheduler keeps a profile: how many registers of each file would be in use before each of the
instructions that wait. It tries many orders, and so a profile is one integer, with a byte for each
count. One addition then changes a whole stretch of it, and another checks all of it.
"""

import itertools
from collections.abc import Hashable, Sequence

from nnmcu.isa.allocate import OutOfRegisters, lifetimes, pool
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import STACK, Instruction, Register
from nnmcu.isa.timing.traits import shifts_constant

WINDOW = 48  # how far ahead of its turn an instruction may be taken
_PLACE_BYTES = 4
_PLACE_BITS = 8 * _PLACE_BYTES
_ONE = {"core": 1, "float": 1 << 8, "vector": 1 << 16}
# Times the counts for one place, `_FIRST[n]` gives them for the first n places.
_FIRST = [sum(1 << _PLACE_BITS * place for place in range(n)) for n in range(WINDOW + 2)]
_TOP_BITS = 0x80 * sum(_ONE.values()) * _FIRST[WINDOW]
_CORE_COUNTS = 0xFF * _FIRST[WINDOW]
_WINDOW_COUNTS = 0xFFFFFF * _FIRST[WINDOW]


class Pressure:
    """The registers that a routine uses in its written order. Raises OutOfRegisters."""

    def __init__(self, code: Sequence[Instruction], cpu: Cpu, hoists_core_registers: bool) -> None:
        self.code, self.spans = code, lifetimes(code)
        self.hoists_core_registers = hoists_core_registers
        changes = [0] * (len(code) + 2)
        for register, (first, last) in self.spans.items():
            changes[first + 1] += _ONE[register.file]
            changes[last + 1] -= _ONE[register.file]
        self.counts = list(itertools.accumulate(changes))  # before each instruction
        capacity = len(pool("any", cpu)) * _ONE["core"]
        capacity += len(pool("float", cpu)) * _ONE["float"]
        capacity += len(pool("vector", cpu)) * _ONE["vector"]
        self.limit = capacity * _FIRST[WINDOW]
        if not all(_fits(count, self.limit) for count in set(self.counts)):
            raise OutOfRegisters

    def pattern(self, block: range) -> Hashable:
        """Equal for two blocks that are scheduled alike.

        Registers are numbered as they first appear. Of an offset, timing sees only the low bits.
        """
        numbers: dict[Register, int] = {}
        parts: list[Hashable] = []
        for each in self.code[block.start : block.stop]:
            parts += each.mnemonic, each.predicated, len(each.results)
            parts += map(type, each.results + each.operands)
            for register in each.uses + each.defines:
                parts.append(numbers.setdefault(register, len(numbers)))
            if at := each.address:
                parts += (
                    at.offset if at.base is STACK else at.offset % 16,
                    at.advances,
                    not at.index,
                )
            elif each.operands and isinstance(each.operands[-1], int):
                parts.append(shifts_constant(each))
        for register in numbers:
            first, last = self.spans.get(register, (-1, block.stop))
            parts += register.file, register is STACK, first < block.start, last < block.stop
        counts = self.counts[block.start : block.stop + 1]
        return self.limit, self.hoists_core_registers, *counts, None, *parts


def _fits(profile: int, limit: int) -> bool:
    """A count over its limit borrows the top bit of its byte."""
    return (limit | _TOP_BITS) - (profile & _WINDOW_COUNTS) & _TOP_BITS == _TOP_BITS


class BlockPressure:
    """For one block. Places count from its start, and a set of them is a bit for each."""

    def __init__(self, routine: Pressure, block: range) -> None:
        self._limit, self._hoists_core_registers = routine.limit, routine.hoists_core_registers
        counts = routine.counts[block.start : block.stop + 1]
        packed = b"".join([count.to_bytes(_PLACE_BYTES, "little") for count in counts])
        self.profile = int.from_bytes(packed, "little")
        self.born = [0] * len(block)  # the counts of the registers whose lifetimes each starts
        users: dict[Register, list[int]] = {}
        for place, index in enumerate(block):
            instruction = routine.code[index]
            for register in {*instruction.uses, *instruction.defines}:
                users.setdefault(register, []).append(place)
        # For each register that an instruction touches and that does not outlast the block: its
        # count, its users, and those of them whose results cannot take its place.
        self._dying: list[list[tuple[int, int, int]]] = [[] for _ in block]
        for register, places in users.items():
            if register not in routine.spans:
                continue
            (first, last), one = routine.spans[register], _ONE[register.file]
            if first >= block.start:
                self.born[first - block.start] += one
            if last < block.stop:
                all_users = keepers = 0
                for place in places:
                    all_users |= 1 << place
                    instruction = routine.code[block.start + place]
                    if instruction.is_vector and register in instruction.kept_apart:
                        keepers |= 1 << place
                if register in routine.code[block.start + places[-1]].defines:
                    keepers |= 1 << places[-1]
                for place in places:
                    self._dying[place].append((one, all_users, keepers))
        self._known: dict[tuple[int, int], int | None] = {}

    def hoisted(self, profile: int, first: int, place: int, done: int) -> int | None:
        """The profile, which starts at the `first` waiting place, if this later one goes next.

        While those that it passes run, its results are alive, and its operands may not be. None if
        there would be too few registers.
        """
        # A profile follows from what is done, in whatever order, and a search does that in many.
        if (done, place) not in self._known:
            self._known[done, place] = self._hoisted(profile, first, place, done)
        return self._known[done, place]

    def _hoisted(self, profile: int, first: int, place: int, done: int) -> int | None:
        passed, bit = _FIRST[place - first + 1], 1 << place
        born = self.born[place]
        change, afterwards = born * passed, 0
        for one, users, keepers in self._dying[place]:
            others = users & ~done ^ bit
            if others < bit:
                end = others.bit_length()
                kept = end and keepers >> end - 1 & 1
                change -= one * (passed - _FIRST[end + kept - first if end else 0])
                if not end and keepers & bit:
                    afterwards += one
        if born:
            limit = self._limit
            if not self._hoists_core_registers:
                limit = limit & ~_CORE_COUNTS | profile & _CORE_COUNTS
            if not _fits(profile + change + afterwards, limit):
                return None
        return profile + change

    @staticmethod
    def advanced(profile: int, places: int) -> int:
        """The profile from so many places further on."""
        return profile >> _PLACE_BITS * places

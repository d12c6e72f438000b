"""A block of code, and where its loads and stores go.

The emulators stop only between blocks. So each address is traced back, through moves, additions,
loads and spills, to a value that can be read as the block starts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nnmcu.isa.instructions import STACK, Instruction, Register
from nnmcu.isa.opcodes import Kind
from nnmcu.targets.estimate.disassembly import CORE_REGISTERS, PROGRAM_COUNTER, Decoded


class Place(NamedTuple):
    """An address, as so many bytes on from an origin."""

    origin: Register | Place
    offset: int
    is_exact: bool = True  # otherwise an index was added, which leaves it in the same memory

    def plus(self, nbytes: int) -> Place:
        return Place(self.origin, self.offset + nbytes, self.is_exact)

    def indexed(self) -> Place:
        return Place(self.origin, 0, is_exact=False)


# A value as the block starts: that of a register, or of the word at a place. The program counter
# stands for zero, since what is relative to it is known outright.
Origin = Register | Place


class Block:
    """Instructions that always run in a row. Only the last can branch."""

    def __init__(self, address: int, code: Sequence[Decoded]) -> None:
        self.instructions = [each.instruction for each in code]
        self.addresses = [address]  # of each instruction, and then of the end
        self.places: list[Place | None] = []  # of each one's data, where that is known
        known = {each: Place(each, 0) for each in CORE_REGISTERS}
        spilled: dict[Place, Place | None] = {}
        for each in code:
            instruction, access = each.instruction, each.instruction.address
            place = None
            if access:
                known[PROGRAM_COUNTER] = Place(PROGRAM_COUNTER, self.addresses[-1] + 4 & ~3)
                base = known.get(access.base)
                if base:
                    place = base.indexed() if access.index else base.plus(each.data_offset)
                if base and access.advances:
                    known[access.base] = base.plus(access.offset)
            _follow(instruction, place, known, spilled)
            self.places.append(place)
            self.addresses.append(self.addresses[-1] + instruction.size)
        self.start, self.end = address, self.addresses[-1]


def _follow(
    instruction: Instruction,
    place: Place | None,
    known: dict[Register, Place],
    spilled: dict[Place, Place | None],
) -> None:
    """Updates what is known of the registers and of the stack."""
    name, sources = instruction.opcode.name, instruction.sources
    value = None
    if place and place.is_exact and name == "ldr":
        value = spilled.get(place, Place(place, 0))
    elif place and place.origin is STACK and instruction.kind is Kind.STORE:
        spilled.update((place.plus(4 * n), known.get(each)) for n, each in enumerate(sources))
    elif instruction.kind is Kind.ALU and len(sources) == 1 and sources[0] in known:
        last = instruction.operands[-1]
        if name in ("mov", "movs"):
            value = known[sources[0]]
        elif isinstance(last, int) and name.startswith(("add", "sub")):
            value = known[sources[0]].plus(last if name.startswith("add") else -last)
    elif name in ("add", "adds") and sources and sources[0] in known:
        value = known[sources[0]].indexed()
    for register in instruction.writes:
        known.pop(register, None)
    if value and instruction.writes:
        known[instruction.writes[0]] = value

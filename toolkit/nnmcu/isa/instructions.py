"""Thumb instructions over virtual registers, and what they cost."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Bank = Literal["low", "any", "high", "float"]


@dataclass(eq=False)
class Register:
    """A virtual register. On Thumb-2, "low" and "high" are wishes; on Thumb-1 they are rules."""

    bank: Bank = "any"
    number: int | None = None  # set beforehand for an argument, otherwise by the allocator

    def __str__(self) -> str:
        if self.bank == "float":
            return f"s{self.number}"
        return {13: "sp", 14: "lr"}.get(self.number or 0, f"r{self.number}")


STACK = Register("high", 13)
Operand = Register | int | str


@dataclass(frozen=True)
class Address:
    base: Register
    offset: int

    def __str__(self) -> str:
        return f"[{self.base}, #{self.offset}]"


@dataclass(eq=False)
class Instruction:
    """`name`, then the registers that it sets, then its other operands, then an address.

    A register that is changed in place is in both `sets` and `operands`. Labels ("1:") and
    `BARRIER` end a stretch within which loads may move.
    """

    name: str
    sets: tuple[Register, ...] = ()
    operands: tuple[Operand, ...] = ()
    address: Address | None = None
    repeats: int = 1  # by the loops around it whose counts are known
    in_passes: bool = False  # it is within the loop whose count is given at run time
    reads: tuple[Register, ...] = field(init=False)

    def __post_init__(self) -> None:
        base = (self.address.base,) if self.address else ()
        self.reads = (*(each for each in self.operands if isinstance(each, Register)), *base)

    @property
    def is_load(self) -> bool:
        return self.name.startswith(("ldr", "vldr"))

    @property
    def is_label(self) -> bool:
        return self.name.endswith(":")

    @property
    def is_branch(self) -> bool:
        return self.name == "bne"

    def text(self, suffix: str = "") -> str:
        operands = (f"#{each}" if isinstance(each, int) else each for each in self.operands)
        parts = [*self.sets, *operands, *([self.address] if self.address else [])]
        return f"{self.name}{suffix} {', '.join(map(str, parts))}".rstrip()


BARRIER = ""
# The largest offset of a 16-bit load or store; a signed load has no such form.
NARROW_REACH = {"ldr": 124, "str": 124, "ldrh": 62, "strh": 62, "ldrb": 31, "strb": 31}


def cycles(instruction: Instruction, previous: Instruction, thumb2: bool) -> int:
    """From Arm's reference manuals, for memory without wait states and branches that are taken."""
    if instruction.is_label or instruction.name == BARRIER:
        return 0
    if instruction.is_branch:
        return 3
    if instruction.address is None:
        return {"mla": 2, "smull": 4}.get(instruction.name, 1)
    if not thumb2:
        return 2
    pipelined = previous.is_load and instruction.address.base not in previous.sets
    return 1 if pipelined or instruction.name.startswith("str") else 2

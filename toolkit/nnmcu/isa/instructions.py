"""Thumb instructions over virtual registers, each knowing all that it depends on."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nnmcu.isa.opcodes import Kind, Opcode, opcode

# Which physical registers a virtual one may get; `isa.allocate` has the lists. On Thumb-2, "low"
# and "high" are only wishes, for short encodings; on Thumb-1 only "high" is. The rest are rules:
# "even" and "odd" for Helium's sums, "base" for the address of its widening loads, and "loop" for
# the count of a low-overhead loop.
Bank = Literal["low", "any", "high", "even", "odd", "base", "loop", "float", "vector"]
RegisterFile = Literal["core", "float", "vector"]
_FILES: dict[Bank, RegisterFile] = {"float": "float", "vector": "vector"}
_NAMES: dict[int | None, str] = {13: "sp", 14: "lr", 15: "pc"}

# The largest offset of a 16-bit load or store; a signed load has no such form.
NARROW_REACH = {"ldr": 124, "str": 124, "ldrh": 62, "strh": 62, "ldrb": 31, "strb": 31}
_BRANCHES = (Kind.BRANCH, Kind.LOOP_END)


@dataclass(eq=False, slots=True)
class Register:
    """A virtual register. It is compared by identity, and the allocator gives it its number."""

    bank: Bank = "any"
    number: int | None = None
    fixed: bool = False  # its number is given, as an argument's is
    file: RegisterFile = field(init=False)

    def __post_init__(self) -> None:
        self.file = _FILES.get(self.bank, "core")

    def __str__(self) -> str:
        if self.file == "core":
            return _NAMES.get(self.number) or f"r{self.number}"
        return f"{'s' if self.file == 'float' else 'q'}{self.number}"


STACK = Register("high", 13, fixed=True)
FLAGS = Register("high", fixed=True)  # the condition flags, and Helium's predicate


@dataclass(frozen=True)
class Shift:
    """Applies to the operand before it, as in `add r0, r1, r2, lsl #3`."""

    kind: str
    bits: int

    def __str__(self) -> str:
        return f"{self.kind} #{self.bits}"


@dataclass(frozen=True)
class Lane:
    """One word of a vector register. Writing it keeps the other three."""

    register: Register
    index: int

    def __str__(self) -> str:
        return f"{self.register}[{self.index}]"


Operand = Register | Lane | Shift | int | str  # a string is a label, or a float constant


@dataclass(frozen=True)
class Address:
    """A base plus an offset, or plus an index register: a vector of offsets makes a gather."""

    base: Register
    offset: int = 0
    index: Register | None = None
    index_shift: int = 0
    advances: bool = False  # the access is at the base, and the offset is added to it afterwards

    @property
    def registers(self) -> tuple[Register, ...]:
        return (self.base, self.index) if self.index else (self.base,)

    def __str__(self) -> str:
        if self.index:
            how = "uxtw" if self.index.file == "vector" else "lsl"
            shift = f", {how} #{self.index_shift}" if self.index_shift else ""
            return f"[{self.base}, {self.index}{shift}]"
        if self.advances:
            return f"[{self.base}], #{self.offset}"
        return f"[{self.base}, #{self.offset}]" if self.offset else f"[{self.base}]"


def _registers(operands: tuple[Operand, ...]) -> tuple[Register, ...]:
    found: tuple[Register, ...] = ()
    for each in operands:
        if isinstance(each, Register):
            found += (each,)
        elif isinstance(each, Lane):
            found += (each.register,)
    return found


@dataclass(eq=False, slots=True)
class Instruction:
    """In assembly's order: the mnemonic, its results, its other operands, then an address."""

    mnemonic: str
    results: tuple[Register | Lane, ...] = ()
    operands: tuple[Operand, ...] = ()
    address: Address | None = None
    predicated: bool = False  # a vector instruction that acts only on the predicate's lanes
    repeats: int = 1  # by the loops around it whose counts are known
    in_passes: bool = False  # it is within the loop whose count is given at run time
    size: int = 4  # in bytes, once it has been laid out
    straddles: bool = False  # it lies across two words of code

    opcode: Opcode = field(init=False)
    kind: Kind = field(init=False)
    is_label: bool = field(init=False)
    is_branch: bool = field(init=False)
    is_vector: bool = field(init=False)
    writes: tuple[Register, ...] = field(init=False)  # the results
    sources: tuple[Register, ...] = field(init=False)  # the operands that it needs as it starts
    accumulators: tuple[Register, ...] = field(init=False)  # those that it needs only at its end
    uses: tuple[Register, ...] = field(init=False)  # all that it reads, with addresses and flags
    defines: tuple[Register, ...] = field(init=False)  # all that it changes, likewise

    def __post_init__(self) -> None:
        self.writes, self.sources = _registers(self.results), _registers(self.operands)
        self.is_vector = "vector" in [each.file for each in self.writes + self.sources]
        self.opcode = opcode(self.mnemonic, self.is_vector)
        self.kind, self.is_label = self.opcode.kind, self.mnemonic == "label"
        self.is_branch = self.kind in _BRANCHES
        self.accumulators = ()
        if self.opcode.accumulates:
            self.sources, self.accumulators = self.sources[:-1], self.sources[-1:]
        elif self.opcode.merges or self.results != self.writes:  # or it writes a lane
            widens = self.mnemonic.endswith(".f32.f16")  # and so fills every lane
            self.accumulators = () if widens else self.writes
        self.uses, self.defines = self.sources + self.accumulators, self.writes
        if self.address:
            self.uses += self.address.registers
        if self.address and self.address.advances:
            self.defines += (self.address.base,)
        if self.opcode.reads_flags or self.predicated:
            self.uses += (FLAGS,)
        if self.opcode.sets_flags:
            self.defines += (FLAGS,)

    @property
    def kept_apart(self) -> tuple[Register, ...]:
        """The vector operands whose registers its result must not take."""
        if not self.is_vector:
            return ()
        if self.address and self.address.index and self.writes:
            return (self.address.index,)
        name, _, data_type = self.mnemonic.partition(".")
        crosses_lanes = name in ("vmullb", "vmullt", "vcmul", "vcmla", "vcadd", "vhcadd")
        if name == "vrev64" or (crosses_lanes and data_type.endswith("32")):
            return tuple(each for each in self.sources if each.file == "vector")
        return ()

    @property
    def is_shifted(self) -> bool:
        return Shift in map(type, self.operands)

    def text(self, suffix: str = "") -> str:
        if self.is_label:
            return f"{self.operands[0]}:"
        if self.mnemonic == "skip":  # so many bytes of the code after it, where the PC points
            return f"add pc, {self.operands[0]}; nop"
        operands = [f"#{each}" if isinstance(each, int) else each for each in self.operands]
        parts = [*self.results, *operands, *([self.address] if self.address else [])]
        if self.is_branch:  # labels are numbers, and loops branch back to them
            parts[-1] = f"{parts[-1]}b"
        name, dot, data_type = self.mnemonic.partition(".")
        if self.predicated:
            name = f"vpst; {name}t"
        if self.opcode.condition:  # a core may fold the IT into a 16-bit instruction
            name = f"it {name[-2:]}; {name}"
        return f"{name}{dot}{data_type}{suffix} {', '.join(map(str, parts))}".rstrip()

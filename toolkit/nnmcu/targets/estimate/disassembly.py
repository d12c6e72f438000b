"""Reads an image's code back into the instructions that the timing models understand.

objdump does the decoding, since it comes with the compiler and knows Helium.
"""

import bisect
import functools
import re
from dataclasses import dataclass

from nnmcu.isa.instructions import STACK, Address, Instruction, Lane, Operand, Register, Shift
from nnmcu.isa.opcodes import OPCODES, Kind, Opcode
from nnmcu.toolchain import Image
from nnmcu.toolchain.objdump import disassemble

CORE_REGISTERS = [STACK if n == 13 else Register("any", n, fixed=True) for n in range(16)]
PROGRAM_COUNTER = CORE_REGISTERS[15]
_FLOATS = [Register("float", n, fixed=True) for n in range(32)]
_VECTORS = [Register("vector", n, fixed=True) for n in range(8)]

_LINE = re.compile(r"^ *([0-9a-f]+):\t[0-9a-f]{4}( [0-9a-f]{4})? *\t([a-z][^@;<\n]*)", re.M)
_REGISTERS = re.compile(r"([rsdq])(\d+)(?:-[rsdq](\d+)|\[(\d+)\])?")
_SHIFT = re.compile(r"(lsl|lsr|asr|ror|uxtw) #(\d+)")
_CONSTANT = re.compile(r"#(-?\d+)")
_ALIASES = {"sp": "r13", "lr": "r14", "pc": "r15"}
_ONE_OPERAND = ("mov", "mvn", "neg", "adr", "mrs", "dls", "cset", "rrx")
_UPDATED_VECTORS = ("vorr", "vbic", "vshl", "vrshl", "vqshl", "vqrshl")


@dataclass(frozen=True, eq=False)
class Decoded:
    """An instruction, wherever it lies."""

    instruction: Instruction
    data_offset: int = 0  # from the base register to the first byte that it loads or stores


class Disassembly:
    """An image's instructions, each parsed when it is first asked for."""

    def __init__(self, image: Image) -> None:
        self._lines = _LINE.findall(disassemble(image.elf, image.symbols["nnmcu_code_end"]))
        self._addresses = [int(line[0], 16) for line in self._lines]

    def replace(self, address: int, text: str) -> None:
        """Notes a 16-bit instruction that the emulator has put in place of the image's."""
        self._lines[self._addresses.index(address)] = (address, "", text)

    def count(self, start: int, end: int) -> int:
        """The instructions between two addresses."""
        return bisect.bisect_left(self._addresses, end) - bisect.bisect_left(self._addresses, start)

    def read(self, start: int, count: int) -> list[Decoded]:
        first = bisect.bisect_left(self._addresses, start)
        return [
            decode(text, 4 if wide else 2, bool(wide) and self._addresses[index] % 4 != 0)
            for index, (_, wide, text) in enumerate(self._lines[first : first + count], first)
        ]


@functools.lru_cache(maxsize=1 << 14)
def decode(text: str, size: int = 4, straddles: bool = False) -> Decoded:
    """From objdump's text. An opcode that the table lacks is timed as a plain one."""
    spelled, _, rest = text.strip().partition("\t")
    name, dot, data_type = spelled.removesuffix(".w").removesuffix(".n").partition(".")
    opcode = _opcode(name, vector=name.startswith("v") and "q" in rest)
    if opcode is None:
        return Decoded(Instruction("nop", size=size))
    mnemonic, address, data_offset = opcode.name + dot + data_type, None, 0
    if opcode.kind in (Kind.LOAD, Kind.STORE, Kind.PRELOAD) or opcode.name in ("tbb", "tbh"):
        operands, address, data_offset = _access(opcode, rest)
        count = len(operands) if opcode.kind is Kind.LOAD else 0
    else:
        operands, count = _computation(opcode, rest)
    if opcode.name in ("mov", "movs") and isinstance(operands[-1], Shift):  # a wide shift
        mnemonic = operands[-1].kind + opcode.name.removeprefix("mov")
        operands[-1] = operands[-1].bits
    results = tuple(each for each in operands[:count] if isinstance(each, Register | Lane))
    instruction = Instruction(
        mnemonic, results, tuple(operands[count:]), address, size=size, straddles=straddles
    )
    return Decoded(instruction, data_offset)


def _opcode(name: str, vector: bool) -> Opcode | None:
    """Within an IT block a name ends in its condition, and within a VPT block in T or E."""
    if block := re.fullmatch(r"(it|vpst|vpt)[te]*", name):
        name = block[1]
    for candidate in (name, name[:-1] if vector or name.startswith("vctp") else name[:-2]):
        if (candidate, vector) in OPCODES:
            return OPCODES[candidate, vector]
    return None


def _computation(opcode: Opcode, text: str) -> tuple[list[Operand], int]:
    """All the operands, and how many of them are results."""
    parts = [_operand(part) for part in text.split(", ")]
    results = opcode.results
    if opcode.name == "vmov" and len(parts) > 2 and not text.startswith("d"):
        results = 2
    updates = opcode.kind in (Kind.ALU, Kind.SHIFT, Kind.MULTIPLY) and results == 1
    updates = updates and not opcode.name.startswith(_ONE_OPERAND)
    if len(parts) == 2 and (updates or opcode.name in _UPDATED_VECTORS):
        parts.insert(0, parts[0])  # `adds r0, #1` is short for `adds r0, r0, #1`
    return [each for part in parts for each in part], sum(map(len, parts[:results]))


def _access(opcode: Opcode, text: str) -> tuple[list[Operand], Address, int]:
    """The registers that it loads or stores, its address, and its `data_offset`."""
    if "[" not in text:
        base, _, listed = text.partition("{")
        data = _operands(listed)
        (register,) = _registers(base or "r13")
        downwards = opcode.name.endswith(("db", "push"))
        step = -4 * len(data) if downwards else 4 * len(data)
        advances = not base or "!" in base
        return data, Address(register, step * advances, advances=advances), min(step, 0)
    before, inside, after = re.split(r"[][]", text)
    register, *index = _registers(inside)
    if index:
        return _operands(before), Address(register, index=index[0]), 0
    offset = int(found[1]) if (found := _CONSTANT.search(inside + after)) else 0
    address = Address(register, offset, advances=bool(after.strip()))
    return _operands(before), address, 0 if "#" in after else offset


def _operands(text: str) -> list[Operand]:
    return [each for part in text.split(", ") for each in _operand(part.strip("{} "))]


def _registers(text: str) -> list[Register]:
    return [each for each in _operands(text.replace("!", "")) if isinstance(each, Register)]


@functools.lru_cache(maxsize=1 << 12)
def _operand(text: str) -> tuple[Operand, ...]:
    """A D register is its two S registers. Labels and special registers are left out."""
    if shift := _SHIFT.fullmatch(text):
        return (Shift(shift[1], int(shift[2])),)
    if constant := _CONSTANT.match(text):
        return (int(constant[1]),)
    found = _REGISTERS.fullmatch(_ALIASES.get(text) or re.sub(r"^(lsl|lsr|asr|ror) ", "", text))
    if found is None:
        return ()
    file, first, last, lane = found[1], int(found[2]), int(found[3] or found[2]), found[4]
    if file == "q" and lane:
        return (Lane(_VECTORS[first], int(lane)),)
    if file == "d":
        return tuple(_FLOATS[2 * first : 2 * last + 2])
    return tuple({"r": CORE_REGISTERS, "s": _FLOATS, "q": _VECTORS}[file][first : last + 1])

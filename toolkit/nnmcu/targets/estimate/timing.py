"""What a block of instructions costs when memory has no wait states.

The figures are those of Arm's technical reference manuals for Cortex-M0, M0+, M3 and M4.
Cortex-M7 and M33 are costed as Cortex-M4.
"""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

_CONDITION = "(?:eq|ne|hs|lo|mi|pl|vs|vc|hi|ls|ge|lt|gt|le)?"
_KINDS = re.compile(
    rf"""(?:
    (?P<branch>b|bl|bx|blx|cbz|cbnz) | (?P<table>tb[bh]) | (?P<it>it[te]*)
    | (?P<multiple>v?(?:push|pop|(?:ldm|stm)(?:ia|db)?)) | (?P<pair>ldrd|strd)
    | (?P<load>ldrs?[bh]?|vldr) | (?P<store>str[bh]?) | (?P<float_store>vstr)
    | (?P<divide>[su]div) | (?P<float_divide>vdiv|vsqrt) | (?P<float_mac>vn?ml[as]|vfn?m[as])
    | (?P<float>vadd|vsub|vn?mul|vcvt) | (?P<float_move>vmov)
    | (?P<mac>ml[as]) | (?P<long_multiply>[su]mull) | (?P<long_mac>[su]mlal)
    ){_CONDITION}(?:\..*)?""",
    re.VERBOSE,
)
_REGISTER = re.compile(r"\b(?:[rsd]\d+|sb|sl|fp|ip|sp|lr|pc)\b")
_LITERAL = re.compile(r"\[pc(?:, #(\S+))?\]")

_M4 = {"load": 2, "float_store": 2, "pair": 3, "table": 2, "divide": 7}
_M4 |= {"float_divide": 14, "float_mac": 3}
_V6M = {"load": 2, "store": 2}
_CYCLES = {  # every other kind takes 1
    "cortex-m0": _V6M,
    "cortex-m0plus": _V6M,
    "cortex-m3": _M4 | {"mac": 2, "long_multiply": 4, "long_mac": 5},
}


@dataclass(frozen=True)
class Instruction:
    address: int
    size: int
    cycles: int
    literal: int | None  # the address of the constant that it loads from beside the code


@dataclass(frozen=True)
class _Form:
    """What the timing depends on. Many instructions of an unrolled loop share one."""

    mnemonic: str = ""
    kind: str = ""
    cycles: int = 1
    result: str = ""
    sources: frozenset[str] = frozenset()
    address_registers: frozenset[str] = frozenset()
    branches: bool = False


def time_block(
    listing: Iterable[tuple[int, int, str, str]], core: str
) -> tuple[list[Instruction], int]:
    """The instructions of a disassembled block, and the extra cycles if its branch is taken."""
    overlaps = _CYCLES.get(core) is not _V6M
    instructions: list[Instruction] = []
    previous, previous_size = _Form(), 0
    for address, size, mnemonic, operands in listing:
        form = _form(mnemonic, operands, core)
        cycles = form.cycles
        if overlaps and previous.kind == "load" and form.kind in ("load", "store", "float_store"):
            straddles_words = size == 4 and address % 4
            if not straddles_words and previous.result not in form.address_registers:
                cycles = 1
        elif form.kind == "it" and previous_size == 2:
            cycles = 0
        if previous.kind == "float" and previous.result in form.sources:
            cycles += 1
        literal = _LITERAL.search(operands) if "pc" in form.address_registers else None
        target = (address + 4 & ~3) + int(literal[1] or "0", 0) if literal else None
        instructions.append(Instruction(address, size, cycles, target))
        previous, previous_size = form, size
    if not previous.branches:
        return instructions, 0
    short_refill = core == "cortex-m0plus" and previous.mnemonic not in ("bl", "pop")
    return instructions, 1 if short_refill else 2


@functools.lru_cache(maxsize=1 << 14)
def _form(mnemonic: str, operands: str, core: str) -> _Form:
    match = _KINDS.fullmatch(mnemonic)
    kind = (match and match.lastgroup) or ""
    registers = _REGISTER.findall(operands)
    address_registers = _REGISTER.findall(operands.partition("[")[2])
    listed = _REGISTER.findall(operands.partition("{")[2])
    result = registers[0] if registers else ""
    cycles = _CYCLES.get(core, _M4).get(kind, 1)
    if kind == "multiple":
        cycles = 1 + sum(2 if register[0] == "d" else 1 for register in listed)
    elif kind in ("load", "float_store") and result[0] == "d":
        kind, cycles = "pair", 3
    elif (kind == "store" and len(address_registers) > 1) or (
        kind == "float_move" and len(registers) > 2
    ):
        cycles = 2
    reads_first = kind in ("store", "float_store", "float_mac") or mnemonic.startswith("vcmp")
    return _Form(
        mnemonic,
        kind,
        cycles,
        result,
        frozenset(registers if reads_first else registers[1:]),
        frozenset(address_registers),
        branches=kind in ("branch", "table") or result == "pc" or "pc" in listed,
    )

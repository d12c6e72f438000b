"""Register allocation. Nothing is ever spilled here: a routine that needs more registers than the
core has is written again with less in registers, or is not a candidate."""

from collections import defaultdict
from collections.abc import Sequence

from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import FLAGS, STACK, Bank, Instruction, Register, RegisterFile

Lifetime = tuple[int, int]  # from the instruction that first sets it, up to its last reader
_LOW, _HIGH = [0, 1, 2, 3, 4, 5, 6, 7], [14, 12, 11, 10, 9, 8]
_STRICT_BANKS: dict[Bank, list[int]] = {  # allocated first, and in this order
    "loop": [14],
    "even": [12, 10, 8, 6, 4, 14, 2, 0],
    "odd": [11, 9, 7, 5, 3, 1],
    "base": [1, 3, 5, 7, 0, 2, 4, 6],
}
_OTHER_FILES: dict[Bank, list[int]] = {"float": list(range(32)), "vector": list(range(8))}


class OutOfRegisters(Exception):
    """More values are alive at once than the core has registers for."""


def pool(bank: Bank, cpu: Cpu) -> list[int]:
    """The physical registers for a bank, best first."""
    if bank in _OTHER_FILES:
        return _OTHER_FILES[bank]
    if bank in _STRICT_BANKS:
        numbers = _STRICT_BANKS[bank]
    elif not cpu.thumb2:
        numbers = _HIGH + _LOW[-1:] if bank == "high" else _LOW
    else:
        numbers = _LOW + _HIGH[::-1] if bank == "low" else _HIGH + _LOW[::-1]
    return [number for number in numbers if not (cpu.reserves_r9 and number == 9)]


def lifetimes(code: Sequence[Instruction]) -> dict[Register, Lifetime]:
    """An argument's starts at -1."""
    spans: dict[Register, Lifetime] = {}
    labels = {}
    for index, instruction in enumerate(code):
        for register in instruction.defines:  # a part of a fresh register may be "kept"
            if register not in spans and not register.fixed:
                spans[register] = (index, index)
        for register in instruction.uses:
            spans[register] = (spans.get(register, (-1, 0))[0], index)
        for register in instruction.defines:
            spans[register] = (spans.get(register, (-1, 0))[0], index + 1)
        for register in instruction.kept_apart:
            spans[register] = (spans[register][0], index + 1)
        if instruction.is_label:
            labels[instruction.operands[0]] = index
        if instruction.is_branch:  # what enters a loop must outlast it
            top = labels[instruction.operands[0]]
            spans |= {each: (a, max(b, index)) for each, (a, b) in spans.items() if a < top < b}
    spans.pop(STACK, None)
    spans.pop(FLAGS, None)
    return spans


def allocate(code: Sequence[Instruction], cpu: Cpu) -> set[Register]:
    """Numbers every register: those with least choice first, and otherwise by a linear scan."""
    spans = lifetimes(code)
    strict = list(_STRICT_BANKS)

    def turn(register: Register) -> tuple[int, int]:
        choice = strict.index(register.bank) if register.bank in strict else len(strict)
        return -1 if register.fixed else choice, spans[register][0]

    # For each physical register, a bit for each instruction after which it is in use.
    taken: dict[tuple[RegisterFile, int | None], int] = defaultdict(int)
    for register in sorted(spans, key=turn):
        first, last = spans[register]
        bits = (1 << last + 1) - (1 << first + 1)
        if not register.fixed:
            free = (n for n in pool(register.bank, cpu) if not taken[register.file, n] & bits)
            register.number = next(free, None)
        if register.number is None:
            raise OutOfRegisters
        taken[register.file, register.number] |= bits
    return set(spans)

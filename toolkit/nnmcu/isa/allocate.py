"""Register allocation. Nothing is ever spilled here: a routine that needs more registers than the
core has is written again with less in registers, or is not a candidate."""

import functools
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
_LONG_LIFETIME = 24  # instructions
_MOST_IN_A_FILE = 32
_OTHER_FILES: dict[Bank, list[int]] = {"float": list(range(32)), "vector": list(range(8))}


class OutOfRegisters(Exception):
    """More values are alive at once than the core has registers for."""


@functools.cache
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
    firsts: dict[Register, int] = {}
    lasts: dict[Register, int] = {}
    labels = {}
    for index, instruction in enumerate(code):
        for register in instruction.defines:  # a part of a fresh register may be "kept"
            if register not in lasts and not register.fixed:
                firsts[register] = lasts[register] = index
        for register in instruction.uses:
            lasts[register] = index
        for register in instruction.defines + instruction.kept_apart:
            lasts[register] = index + 1
        if instruction.is_label:
            labels[instruction.operands[0]] = index
        if instruction.is_branch:  # what enters a loop must outlast it
            top = labels[instruction.operands[0]]
            for register, last in lasts.items():
                if top < last < index and firsts.get(register, -1) < top:
                    lasts[register] = index
    lasts.pop(STACK, None)
    lasts.pop(FLAGS, None)
    return {register: (firsts.get(register, -1), last) for register, last in lasts.items()}


def allocate(code: Sequence[Instruction], cpu: Cpu) -> set[Register]:
    """Numbers every register, those with least choice first.

    It first tries to put the longest-lived values in high registers, which leaves the low ones to
    the loads. That may fail where a linear scan cannot. A scan from the end comes next, since a
    routine tends to start with a burst of loads that would push its sums into low registers.
    """
    spans, strict = lifetimes(code), list(_STRICT_BANKS)

    def by_length(register: Register) -> tuple[int, int]:
        first, last = spans[register]
        is_long = register.bank == "any" and last - first > _LONG_LIFETIME
        return (0, first - last) if is_long else (1, first)

    def backwards(register: Register) -> tuple[int, int]:
        return 0, -spans[register][1]

    def forwards(register: Register) -> tuple[int, int]:
        return 0, spans[register][0]

    fixed = [each for each in spans if each.fixed]
    bound = [each for each in spans if each.bank in strict and not each.fixed]
    bound.sort(key=lambda each: (strict.index(each.bank), spans[each][0]))
    free = [each for each in spans if each.bank not in strict and not each.fixed]
    for order in (by_length, backwards, forwards) if cpu.thumb2 else (forwards,):
        if _number([*fixed, *bound, *sorted(free, key=order)], spans, cpu):
            return set(spans)
    raise OutOfRegisters


def _number(order: Sequence[Register], spans: dict[Register, Lifetime], cpu: Cpu) -> bool:
    """Gives each register the best number that is free. Returns whether all got one."""
    # For each physical register, a bit for each instruction after which it is in use.
    taken: dict[RegisterFile, list[int]] = defaultdict(lambda: [0] * _MOST_IN_A_FILE)
    pools = {bank: pool(bank, cpu) for bank in {register.bank for register in order}}
    for register in order:
        (first, last), in_use = spans[register], taken[register.file]
        bits = (1 << last + 1) - (1 << first + 1)
        for number in [register.number or 0] if register.fixed else pools[register.bank]:
            if register.fixed or not in_use[number] & bits:
                register.number = number
                in_use[number] |= bits
                break
        else:
            return False
    return True

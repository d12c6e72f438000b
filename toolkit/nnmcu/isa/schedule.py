"""From instructions over virtual registers to a scheduled, allocated sequence.

A load costs two cycles alone, and one straight after another. So loads are written where they are
needed, and `gather_loads` moves each up to the one before it, for as long as a register is free
all the way. Nothing is ever spilled: a tile that needs too many registers is not a candidate.
"""

from collections.abc import Sequence

from nnmcu.isa.instructions import BARRIER, STACK, Bank, Instruction, Register

Lifetime = tuple[int, int]  # from the instruction that first sets it, up to its last reader
_LOW, _HIGH = list(range(8)), [14, 12, 11, 10, 9, 8]


class OutOfRegisters(Exception):
    pass


def pool(bank: Bank, thumb2: bool) -> list[int]:
    """The physical registers for a bank, best first."""
    if bank == "float":
        return list(range(32))
    if not thumb2:
        return _HIGH if bank == "high" else _LOW
    return _LOW + _HIGH[::-1] if bank == "low" else _HIGH + _LOW[::-1]


def lifetimes(code: Sequence[Instruction]) -> dict[Register, Lifetime]:
    spans: dict[Register, Lifetime] = {}
    labels = {}
    for index, instruction in enumerate(code):
        for register in instruction.reads:
            spans[register] = (spans.get(register, (-1, 0))[0], index)
        for register in instruction.sets:
            spans[register] = (spans.get(register, (index, 0))[0], index + 1)
        if instruction.is_label:
            labels[instruction.name[:-1] + "b"] = index
        if instruction.is_branch:  # what enters a loop must outlast it
            top = labels[str(instruction.operands[0])]
            spans |= {each: (a, index) for each, (a, b) in spans.items() if a < top < b}
    spans.pop(STACK, None)
    return spans


def gather_loads(code: Sequence[Instruction]) -> list[Instruction]:
    """Thumb-2 only. Between barriers, loads must not depend on stores, except on the stack."""
    capacity = {False: len(pool("any", True)), True: len(pool("float", True))}
    # live[floats][i]: the registers in use just after instruction i.
    live = {floats: [0] * len(code) for floats in capacity}
    for register, (first, last) in lifetimes(code).items():
        counts = live[register.bank == "float"]
        for index in range(max(first, 0), last):
            counts[index] += 1
    moved: dict[int, list[Instruction]] = {}
    kept, anchor = [], None
    for index, instruction in enumerate(code):
        if instruction.is_label or instruction.is_branch or instruction.name == BARRIER:
            anchor = None
        if instruction.is_load:
            floats = instruction.sets[0].bank == "float"
            if (
                anchor is not None
                and max(live[floats][anchor:index]) < capacity[floats]
                and not any(_blocks(each, instruction) for each in code[anchor:index])
            ):
                live[floats][anchor:index] = [n + 1 for n in live[floats][anchor:index]]
                moved[anchor].append(instruction)
                continue
            anchor, moved[index] = index, []
        kept.append(index)
    return [each for index in kept for each in (code[index], *moved.get(index, ()))]


def _blocks(earlier: Instruction, load: Instruction) -> bool:
    assert load.address
    return load.address.base in earlier.sets or (
        load.address.base is STACK and earlier.address == load.address
    )


def allocate(code: Sequence[Instruction], thumb2: bool) -> set[Register]:
    """Numbers every register, by a linear scan."""
    spans = lifetimes(code)
    free_from: dict[tuple[bool, int], int] = {}
    for register, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        floats = register.bank == "float"
        choices = pool(register.bank, thumb2) if register.number is None else [register.number]
        free = [n for n in choices if free_from.get((floats, n), -1) <= first]
        if not free:
            raise OutOfRegisters
        register.number = free[0]
        free_from[floats, free[0]] = last
    return set(spans)

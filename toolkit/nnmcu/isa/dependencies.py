"""Which instructions of a block must stay in their order.

Loads may pass stores, except on the stack. Code that reads what it has stored needs a barrier.
"""

from collections.abc import Hashable, Sequence

from nnmcu.isa.instructions import STACK, Instruction
from nnmcu.isa.opcodes import Kind


def predecessors(code: Sequence[Instruction]) -> list[set[int]]:
    """For each instruction, the places of the earlier ones that it must directly follow."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = {}
    accesses: list[int] = []  # beyond the stack: the last store, and the loads since
    found = []
    for place, instruction in enumerate(code):
        reads: tuple[Hashable, ...] = instruction.uses
        writes: tuple[Hashable, ...] = instruction.defines
        before: set[int] = set()
        if address := instruction.address:
            stores = instruction.kind is Kind.STORE
            if address.base is STACK and stores:
                writes += (address.offset,)
            elif address.base is STACK:
                reads += (address.offset,)
            else:
                if stores:
                    before.update(accesses)
                    accesses.clear()
                accesses.append(place)
        for each in reads:
            if each in writer:
                before.add(writer[each])
            readers.setdefault(each, []).append(place)
        for each in writes:
            if each in writer:
                before.add(writer[each])
            before.update(readers.pop(each, ()))
            writer[each] = place
        before.discard(place)
        found.append(before)
    return found

"""The list scheduler: orders a routine's instructions for one core's timing model.

Microkernels are written in the plain order, with each value made just before its use. Between two
labels, branches or barriers, the scheduler then takes again and again the instruction that can
issue soonest. It may take one ahead of its turn only if a register stays free all the way, so the
rest always still fits in its written order, and scheduling never makes a routine run out of them.

Loads may pass stores, except on the stack. Code that reads what it has stored needs a barrier.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from nnmcu.isa.allocate import Lifetime, OutOfRegisters, lifetimes, pool
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import STACK, Instruction, Register, RegisterFile
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.timing import Demand, Scoreboard

_WINDOW = 48  # how far ahead of its turn an instruction may be taken
_CHOICES = 10  # of the instructions that are ready, how many are weighed
# Stand-ins for memory. A store waits for earlier stores and loads, but a load waits for neither.
_STORED, _LOADED = "stored memory", "loaded memory"
_Counts = dict[RegisterFile, int]


@dataclass(eq=False)
class _Node:
    """An instruction that waits to be scheduled."""

    instruction: Instruction
    demand: Demand
    alive: _Counts  # the registers in use after it, if the rest keeps its order
    registers: set[Register]  # all that it reads or writes
    born: list[Register]  # those whose lifetimes it starts
    successors: list[_Node] = field(default_factory=list)
    waits_for: int = 0  # how many of its predecessors are not yet scheduled
    deadline: int = 0  # the slot by which it must issue, so as not to hold up the written order


def schedule(
    code: Sequence[Instruction], cpu: Cpu, hoists_core_registers: bool = True
) -> list[Instruction]:
    """Raises OutOfRegisters. Without hoisting, no more core registers are in use than before."""
    if not cpu.thumb2:  # there nearly every instruction sets the flags, and none waits for another
        return list(code)
    spans = lifetimes(code)
    capacity: _Counts = {
        "core": len(pool("any", cpu)),
        "float": len(pool("float", cpu)),
        "vector": len(pool("vector", cpu)),
    }
    alive = _alive_counts(spans, len(code))
    if any(count > capacity[file] for counts in alive for file, count in counts.items()):
        raise OutOfRegisters
    if not hoists_core_registers:
        capacity["core"] = 0

    def is_fence(index: int) -> bool:
        return code[index].kind is Kind.MARKER or code[index].is_branch

    ordered: list[Instruction] = []
    for fences, group in itertools.groupby(range(len(code)), is_fence):
        indices = list(group)
        if fences:
            ordered += [code[index] for index in indices]
            continue
        nodes = [
            _Node(
                code[index],
                cpu.timing.demand(code[index]),
                alive[index + 1].copy(),
                {*code[index].uses, *code[index].defines},
                [each for each in set(code[index].writes) if spans[each][0] == index],
            )
            for index in indices
        ]
        _link(nodes)
        _set_deadlines(nodes, cpu.timing.lead)
        dying = {each for each, (_, last) in spans.items() if last <= indices[-1]}
        ordered += _Block(nodes, alive[indices[0]], dying, capacity).scheduled()
    return ordered


def _alive_counts(spans: dict[Register, Lifetime], length: int) -> list[_Counts]:
    """How many registers of each file are in use before each instruction, and after the last."""
    changes: list[_Counts] = [{"core": 0, "float": 0, "vector": 0} for _ in range(length + 2)]
    for register, (first, last) in spans.items():
        changes[first + 1][register.file] += 1
        changes[last + 1][register.file] -= 1
    for earlier, later in itertools.pairwise(changes):
        for file, count in earlier.items():
            later[file] += count
    return changes


class _Block:
    """A stretch of code without branches. `dying` holds the registers that do not outlast it."""

    def __init__(
        self,
        nodes: list[_Node],
        alive: _Counts,
        dying: set[Register],
        capacity: _Counts,
    ) -> None:
        self.waiting, self.alive, self.capacity = nodes, alive, capacity
        self.scoreboard = Scoreboard()
        self.users: dict[Register, list[_Node]] = {}  # of dying registers, and not yet scheduled
        for node in nodes:
            for register in node.registers & dying:
                self.users.setdefault(register, []).append(node)
        work = Counter(node.demand.unit for node in nodes if node.demand.unit)
        self.busiest = max(work, key=work.__getitem__, default=None)

    def scheduled(self) -> list[Instruction]:
        ordered = []
        while self.waiting:
            ready = [node for node in self.waiting[:_WINDOW] if not node.waits_for][:_CHOICES]
            node = next(each for each in sorted(ready, key=self._priority) if self._hoist(each))
            self.scoreboard.issue(node.demand)
            for successor in node.successors:
                successor.waits_for -= 1
            ordered.append(node.instruction)
        return ordered

    def _priority(self, node: _Node) -> tuple[int, bool, bool, int]:
        """The soonest; then one that needs this very slot; then one that feeds the busiest unit."""
        demand = node.demand
        slot = self.scoreboard.earliest(demand)
        return slot, not demand.leads, demand.unit != self.busiest, node.deadline

    def _hoist(self, node: _Node) -> bool:
        """Takes the node off the waiting list, unless there would be too few registers."""
        place = self.waiting.index(node)
        touched = [each for each in node.registers if each in self.users]
        if place == 0:
            self.alive = node.alive
        elif not self._make_room(node, self.waiting[:place], touched):
            return False
        for register in touched:
            self.users[register].remove(node)
        del self.waiting[place]
        return True

    def _make_room(self, node: _Node, passed: list[_Node], touched: list[Register]) -> bool:
        """While the nodes that it passes run, its results are alive; its operands may not be."""
        counts = [self.alive, *(each.alive for each in passed)]
        changes = {file: [0] * len(counts) for file in {each.file for each in node.registers}}
        for register in node.born:
            changes[register.file][0] += 1
        for register in touched:
            *others, last = self.users[register]
            if last is node:
                changes[register.file][passed.index(others[-1]) + 1 if others else 0] -= 1
        extra = {file: list(itertools.accumulate(each)) for file, each in changes.items()}
        for file, more in extra.items():
            pairs = zip(counts, more, strict=True)
            if any(n > 0 and alive[file] + n > self.capacity[file] for alive, n in pairs):
                return False
        for file, more in extra.items():
            for alive, n in zip(counts, more, strict=True):
                alive[file] += n
        return True


def _link(nodes: Sequence[_Node]) -> None:
    """Gives each node its successors: those that must stay after it."""
    writer: dict[object, _Node] = {}
    readers: dict[object, list[_Node]] = defaultdict(list)
    for node in nodes:
        reads, writes = _dependencies(node.instruction)
        before = {writer[each] for each in (*reads, *writes) if each in writer}
        before.update(reader for each in writes for reader in readers.pop(each, ()))
        for earlier in before:
            earlier.successors.append(node)
        node.waits_for = len(before)
        for each in reads:
            if each not in writes:
                readers[each].append(node)
        writer.update({each: node for each in writes if each != _LOADED})


def _dependencies(instruction: Instruction) -> tuple[list[object], list[object]]:
    """What it reads and what it writes, in registers and in memory."""
    reads: list[object] = list(instruction.uses)
    writes: list[object] = list(instruction.defines)
    address, stores = instruction.address, instruction.kind is Kind.STORE
    if address and address.base is STACK:
        (writes if stores else reads).append(address)
    elif address and stores:
        writes += [_STORED, _LOADED]
    elif address:
        reads.append(_LOADED)
    return reads, writes


def _set_deadlines(nodes: Sequence[_Node], lead: int) -> None:
    """A node's place in the written order, or earlier if a successor would wait for its result:
    by `lead` places for each cycle of that wait."""
    for place, node in reversed(list(enumerate(nodes))):
        node.deadline = place
        results = dict(node.demand.holds)
        for successor in node.successors:
            waits = (results[each] - n for each, n in successor.demand.needs if each in results)
            node.deadline = min(node.deadline, successor.deadline - lead * max(waits, default=0))

"""The list scheduler: orders a routine's instructions for one core's timing model.

Microkernels are written in the plain order, with each value made just before its use. Between two
labels, branches or barriers, the scheduler then takes again and again the instruction that can
issue soonest. `isa.dependencies` and `isa.pressure` say which it may take, so scheduling never
changes what a routine does, and never makes it run out of registers.

That is quick enough for every candidate kernel. For those that are chosen, `isa.search` then looks
for a better order.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

from nnmcu.isa.block import Block
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Instruction
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.pressure import BlockPressure, Pressure
from nnmcu.isa.search import best_order
from nnmcu.isa.timing import Timing

_LEAST_SHARE = 0.02  # of the instructions that a routine runs, for a block to be worth a search
_MOST_KNOWN = 2048
_known: dict[Hashable, list[int]] = {}  # the orders of blocks


def schedule(
    code: Sequence[Instruction],
    cpu: Cpu,
    hoists_core_registers: bool = True,
    thorough: bool = False,
) -> list[Instruction]:
    """Raises OutOfRegisters. Without hoisting, no more core registers are in use than before."""
    if not cpu.thumb2:  # there nearly every instruction sets the flags, and none waits for another
        return list(code)
    pressure = Pressure(code, cpu, hoists_core_registers)
    least_runs = _LEAST_SHARE * sum(each.repeats for each in code)

    def is_fence(index: int) -> bool:
        return code[index].kind is Kind.MARKER or code[index].is_branch

    ordered: list[Instruction] = []
    for fences, group in itertools.groupby(range(len(code)), is_fence):
        indices = list(group)
        span = range(indices[0], indices[-1] + 1)
        written = code[span.start : span.stop]
        if fences or len(span) == 1:
            ordered += written
            continue
        searches = thorough and len(span) * written[0].repeats >= least_runs
        ordered += [written[place] for place in _order(pressure, span, cpu.timing, searches)]
    return ordered


def _order(pressure: Pressure, span: range, timing: Timing, searches: bool) -> list[int]:
    """The blocks of a model's layers often differ only in their offsets, and so share an order."""
    branch = _own_branch(pressure.code, span) if searches else None
    key = timing, searches, branch and branch.mnemonic, pressure.pattern(span)
    if (order := _known.get(key)) is None:
        block = Block(pressure.code[span.start : span.stop], BlockPressure(pressure, span), timing)
        order = best_order(block, branch) if searches else block.soonest_first()
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        _known[key] = order
    return order


def _own_branch(code: Sequence[Instruction], span: range) -> Instruction | None:
    """The branch back to the block's start, if the block is all of a loop."""
    if span.start > 0 and span.stop < len(code) and code[span.start - 1].is_label:
        return code[span.stop] if code[span.stop].is_branch else None
    return None

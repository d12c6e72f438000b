"""Checks a memory plan by acting it out. It shares no logic with the planner.

Every write stamps its bytes twice: in the shared arena, and in a private copy of its buffer. A
read that finds the two different has lost its value to another buffer.

The state is updated in place, so there each view remembers the stamps that it had when it was
defined. A read that finds others comes after an update that should have waited.
"""

import itertools

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.plan.program import Alias, Buffer, KernelCall, Loop, LoopEnd, Program, Step, View


def check_plan(program: Program) -> Program:
    """The program itself. A fault is a bug of ours, so it raises AssertionError."""
    rehearsal = _Rehearsal(program)
    for view in program.inputs:
        rehearsal.write(view)
    rehearsal.run(program.steps)
    for view in program.outputs:
        rehearsal.read(view, "the outputs")
    return program


class _Rehearsal:
    """Runs the steps on stamps in place of values. A loop runs its first, last and middle pass."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.arena = np.zeros(program.arena_bytes, np.int32)
        self.private: dict[Buffer, Array] = {}
        self.stamps = itertools.count(1)
        self.positions: dict[Loop, int] = {}
        self.state = np.zeros(program.state_bytes, np.int32)
        self.defined: dict[View, Array] = {}
        self.first_values = {view for view, _ in program.states}
        for view, _ in program.states:
            self.write(view)

    def run(self, steps: list[Step]) -> None:
        index = 0
        while index < len(steps):
            step = steps[index]
            if isinstance(step, Loop):
                end = next(
                    n for n, s in enumerate(steps) if isinstance(s, LoopEnd) and s.loop is step
                )
                self.loop(step, steps[index + 1 : end])
                index = end
            elif isinstance(step, KernelCall):
                self.call(step)
            elif isinstance(step, Alias):
                self.alias(step)
            index += 1

    def loop(self, loop: Loop, body: list[Step]) -> None:
        """Passes that are not run in full only read their sequences and write their stacks."""
        calls = [step for step in body if isinstance(step, KernelCall)]
        reads = [view for call in calls for view in call.reads if loop in dict(view.loop_strides)]
        writes = [view for call in calls for view in call.writes if loop in dict(view.loop_strides)]
        positions = range(loop.count)[::-1] if loop.reverse else range(loop.count)
        for position in positions:
            self.positions[loop] = position
            if position in (0, loop.count // 2, loop.count - 1):
                self.run(body)
                continue
            for view in writes:
                self.write(view)
            for view in reads:
                self.read(view, "a loop")

    def alias(self, step: Alias) -> None:
        for view in step.reads:
            if view in self.defined:
                self.read(view, "a view")
        for view in step.writes:
            if view.buffer.memory == "state" and not view.loop_strides:
                self.defined[view] = self.in_state(view).copy()

    def call(self, call: KernelCall) -> None:
        if call.scratch:
            self.write(call.scratch)
        inputs = call.reads + ([call.prepared] if call.prepared else [])
        for view in inputs:
            self.read(view, call.name)
        for source, output in itertools.product(inputs, call.writes):
            a, b = self.extent(source), self.extent(output)
            if a.start < b.stop and b.start < a.stop:
                allowed = call.overlap(call.kernel, source)
                fault = f"{call.name}: the output overlaps an input"
                assert allowed, fault
                if allowed.exact:
                    assert b.start == a.start, fault
                else:
                    assert b.start <= a.start - allowed.lead_bytes, fault
        for view in call.writes:
            self.write(view)
        for view in call.writes + call.working_memory:
            if view.buffer.memory == "arena":
                self.read(view, call.name)

    def extent(self, view: View) -> slice:
        if view.buffer.memory != "arena":
            return slice(0, 0)
        start = self.program.address(view) + sum(
            self.positions[loop] * n for loop, n in view.loop_strides
        )
        assert 0 <= start <= len(self.arena) - view.nbytes, f"{view.tensor.name} is outside"
        assert start % view.tensor.dtype.itemsize == 0, f"{view.tensor.name} is misaligned"
        return slice(start, start + view.nbytes)

    def own(self, view: View) -> Array:
        extent, start = self.extent(view), self.program.starts[view.buffer]
        if view.buffer not in self.private:
            self.private[view.buffer] = np.full(view.buffer.nbytes, -1, np.int32)
        return self.private[view.buffer][extent.start - start : extent.stop - start]

    def in_state(self, view: View) -> Array:
        start = self.program.address(view)
        assert 0 <= start <= len(self.state) - view.nbytes, f"{view.tensor.name} is outside"
        return self.state[start : start + view.nbytes]

    def write(self, view: View) -> None:
        if view.buffer.memory == "state":
            self.in_state(view)[:] = next(self.stamps)
            if view not in self.defined or view not in self.first_values:  # a loop defines it anew
                self.defined[view] = self.in_state(view).copy()
        if view.buffer.memory == "arena":
            self.arena[self.extent(view)] = self.own(view)[:] = next(self.stamps)

    def read(self, view: View, reader: str) -> None:
        fault = f"{reader}: {view.tensor.name} was overwritten, or never written"
        if view.buffer.memory == "arena":
            assert np.array_equal(self.arena[self.extent(view)], self.own(view)), fault
        elif view in self.defined:
            assert np.array_equal(self.in_state(view), self.defined[view]), fault

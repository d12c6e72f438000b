"""Checks a memory plan by acting it out. It shares no logic with the planner.

Every write stamps its bytes twice: in the shared arena, and in a private copy of its buffer. A
read that finds the two different has lost its value to another buffer.
"""

import itertools

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.plan.program import Buffer, Call, Loop, LoopEnd, Place, Program, Step


def check_plan(program: Program) -> Program:
    """The program itself. A fault is a bug of ours, so it raises AssertionError."""
    rehearsal = _Rehearsal(program)
    for place in program.inputs:
        rehearsal.write(place)
    rehearsal.run(program.steps)
    for place in program.outputs:
        rehearsal.read(place, "the outputs")
    return program


class _Rehearsal:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.arena = np.zeros(program.arena_bytes, np.int32)
        self.private: dict[Buffer, Array] = {}
        self.stamps = itertools.count(1)
        self.positions: dict[Loop, int] = {}

    def run(self, steps: list[Step]) -> None:
        index = 0
        while index < len(steps):
            step = steps[index]
            if isinstance(step, Loop):
                end = next(
                    n for n, s in enumerate(steps) if isinstance(s, LoopEnd) and s.loop is step
                )
                for place in step.writes:
                    self.write(place)
                for position in (0, step.count - 1, step.count // 2):
                    self.positions[step] = position
                    self.run(steps[index + 1 : end])
                index = end
            elif isinstance(step, Call):
                self.call(step)
            index += 1

    def call(self, call: Call) -> None:
        if call.scratch:
            self.write(call.scratch)
        inputs = call.reads + ([call.prepared] if call.prepared else [])
        for place in inputs:
            self.read(place, call.name)
        for source, output in itertools.product(inputs, call.writes):
            a, b = self.extent(source), self.extent(output)
            if a.start < b.stop and b.start < a.stop:
                allowed = call.overlap(call.kernel, source)
                assert allowed and (
                    a.start == b.start if allowed.exact else b.start <= a.start - allowed.lead_bytes
                ), f"{call.name}: the output overlaps an input"
        for place in call.writes:
            self.write(place)
        for place in call.writes + [each for each in (call.scratch, call.prepared) if each]:
            self.read(place, call.name)

    def extent(self, place: Place) -> slice:
        if place.buffer.memory != "arena":
            return slice(0, 0)
        start = self.program.address(place) + sum(
            self.positions[loop] * n for loop, n in place.moves
        )
        assert 0 <= start <= len(self.arena) - place.nbytes, f"{place.tensor.name} is outside"
        assert start % place.tensor.dtype.itemsize == 0, f"{place.tensor.name} is misaligned"
        return slice(start, start + place.nbytes)

    def own(self, place: Place) -> Array:
        extent, start = self.extent(place), self.program.starts[place.buffer]
        if place.buffer not in self.private:
            self.private[place.buffer] = np.full(place.buffer.nbytes, -1, np.int32)
        return self.private[place.buffer][extent.start - start : extent.stop - start]

    def write(self, place: Place) -> None:
        if place.buffer.memory == "arena":
            self.arena[self.extent(place)] = self.own(place)[:] = next(self.stamps)

    def read(self, place: Place, reader: str) -> None:
        assert place.buffer.memory != "arena" or np.array_equal(
            self.arena[self.extent(place)], self.own(place)
        ), f"{reader}: {place.tensor.name} was overwritten, or never written"

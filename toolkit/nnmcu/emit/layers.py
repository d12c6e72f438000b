"""The rows of the report: which calls make one layer, and what lies in the arena during each."""

from dataclasses import replace

from nnmcu.emit.library import Layer, Probe, Region
from nnmcu.plan.program import Call, Program


class Layers:
    """A layer's set-up and all its bands share one row."""

    def __init__(self, program: Program) -> None:
        self.program = program
        numbers: dict[object, int] = {}
        self.number = {
            call: numbers.setdefault(
                call.name if call.name in program.banded else call.row, len(numbers)
            )
            for call in program.calls
        }
        self.count = len(numbers)

    def rows(self, constant_bytes: dict[Call, int]) -> tuple[Layer, ...]:
        rows: dict[int, Layer] = {}
        for call, number in self.number.items():
            row = rows.get(number, Layer(call.name, call.kernel.title, 0, 0))
            rows[number] = replace(
                row,
                kernel=call.kernel.title if call.macs else row.kernel,
                macs=row.macs + call.macs,
                constant_bytes=row.constant_bytes + constant_bytes[call],
            )
        return tuple(rows.values())

    def probes(self) -> tuple[Probe, ...]:
        program, whole = self.program, self.program.graph.producers()
        return tuple(
            Probe(number, place.tensor, program.address(place))
            for call, number in self.number.items()
            for place in call.writes
            if place.is_planned and place.tensor in whole
            if call.repeats == 1 and call.name not in program.banded
        )

    def regions(self) -> tuple[Region, ...]:
        program, running = self.program, [0]  # for each step, the highest layer to have started
        for step in program.steps:
            running.append(max(running[-1], self.number[step] if isinstance(step, Call) else 0))
        running.append(running[-1])
        scratch = {place for call in program.calls for place in (call.scratch, call.prepared)}
        return tuple(
            Region(
                place.tensor.name,
                program.address(place),
                place.nbytes,
                running[first + 1],
                running[last + 1],
                None if place in scratch else place.tensor,
            )
            for place, (first, last) in program.lifetimes().items()
        )

"""The rows of the report: what each layer holds, and what lies in the arena during each."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from nnmcu.emit.library import Layer, Probe, Region
from nnmcu.plan.program import KernelCall, LayerId, Program


def layer_rows(program: Program, constant_bytes: Mapping[LayerId, int]) -> tuple[Layer, ...]:
    """A layer's set-up, bands and copies share one row, which names the kernel of most weight."""
    rows: dict[LayerId, Layer] = {}
    for call in program.calls:
        title = call.kernel.title
        row = rows.get(call.layer, Layer(call.name, title, 0, constant_bytes[call.layer]))
        if call.macs or (row.kernel == "copy" and call.kind != "copy"):
            row = replace(row, kernel=title, macs=row.macs + call.macs)
        rows[call.layer] = row
    varying = {call.layer for call in program.calls if call.kernel.worst_cycles is not None}
    for call in program.calls:
        if call.layer in varying:
            row, kernel = rows[call.layer], call.kernel
            cycles = round((kernel.worst_cycles or kernel.cycles) * call.repeats)
            rows[call.layer] = replace(row, worst_cycles=(row.worst_cycles or 0) + cycles)
    return tuple(rows.values())


def probes(program: Program) -> tuple[Probe, ...]:
    """The graph's own tensors that a layer writes just before the next one first starts."""
    numbers, whole = program.layer_numbers(), program.graph.producers()
    order = [numbers[call.layer] for call in program.calls] + [len(numbers)]
    started = list(itertools.accumulate(order, max))  # the highest layer so far
    return tuple(
        Probe(order[n], view.tensor, program.address(view))
        for n, call in enumerate(program.calls)
        if call.repeats == 1 and order[n] == started[n] < started[n + 1]
        for view in call.writes
        if view.is_planned and view.tensor in whole
    )


def regions(program: Program) -> tuple[Region, ...]:
    numbers, started = program.layer_numbers(), [0]  # for each step, the highest layer so far
    for step in program.steps:
        started.append(max(started[-1], numbers[step.layer] if isinstance(step, KernelCall) else 0))
    started.append(started[-1])
    scratch = {view for call in program.calls for view in call.working_memory}
    return tuple(
        Region(
            view.tensor.name,
            program.address(view),
            view.nbytes,
            started[first + 1],
            started[last + 1],
            None if view in scratch else view.tensor,
        )
        for view, (first, last) in program.lifetimes().items()
    )

"""The search for the best program that fits."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from nnmcu.choices import Optimize
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import Graph
from nnmcu.kernels.kernel import aligned
from nnmcu.machine import Machine
from nnmcu.ops import Conv, Scan, Weighted
from nnmcu.plan.bands import in_bands
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.chunks import in_chunks
from nnmcu.plan.lower import lower
from nnmcu.plan.memory import place_buffers
from nnmcu.plan.program import Call, Program

# A program's score is cycles * RAM ** weight. For speed, 10% more RAM must save 1% of the cycles.
_RAM_WEIGHT = {"speed": 0.1, "ram": 3.0}
_FIXED_RAM_BYTES = 256  # stack and such, beside which a few bytes of arena do not matter
_PLANS_PACKED = 3
_CHUNK_STEPS = (4, 8)
_BANDS = (4, 8, 16, 32)


def plan(graph: Graph, machine: Machine, optimize: Optimize = "speed") -> Program:
    whole = Chooser(lower(graph, machine))
    allowance = _interpreter_bytes(whole)
    room = machine.ram_bytes - whole.program.state_bytes

    def score(cycles: float, arena_bytes: int) -> float:
        ram = arena_bytes + whole.program.state_bytes + _FIXED_RAM_BYTES
        return float((cycles + 1) * ram ** _RAM_WEIGHT[optimize])

    def ranked(chooser: Chooser) -> list[Choice]:
        return sorted(chooser.ladder(allowance), key=lambda c: score(c.cycles, c.peak_bytes))

    def fitting(chooser: Chooser, choices: list[Choice]) -> list[Program]:
        programs = (pack(chooser, choice) for choice in choices if choice.peak_bytes <= room)
        fits = (each for each in programs if each.ram_bytes <= machine.ram_bytes)
        return list(itertools.islice(fits, _PLANS_PACKED))

    choices, choosers = ranked(whole), [whole]
    programs = fitting(whole, choices)
    for steps in _CHUNK_STEPS:
        if optimize == "speed" and (chunked := in_chunks(graph, steps)):
            chooser = Chooser(lower(chunked, machine))
            programs += fitting(chooser, [c for c in ranked(chooser) if c.peak_bytes <= allowance])
    for bands in _BANDS:
        if (optimize == "ram" or not programs) and (banded := in_bands(graph, bands)):
            names = frozenset(node.name for node in set(banded.nodes) - set(graph.nodes))
            choosers.append(Chooser(lower(banded, machine, names)))
            programs += fitting(choosers[-1], ranked(choosers[-1]))
    if not programs:
        raise _too_large(choosers, machine)
    program = min(programs, key=lambda each: score(each.cycles, each.arena_bytes))
    if optimize == "speed" and (wished := pack(whole, choices[0])).ram_bytes > machine.ram_bytes:
        how = "layers run a few rows at a time" if program.banded else "smaller kernels were chosen"
        note = (
            f"The fastest plan needs {wished.ram_bytes:,} B of RAM, which the board lacks, so "
            f"{how}. That takes about {max(program.cycles / wished.cycles - 1, 0):.0%} more cycles."
        )
        program = replace(program, notes=(note,))
    return check_plan(replace(program, graph=graph))


def _interpreter_bytes(chooser: Chooser) -> int:
    """Speed is bought with RAM only while the model needs less than it would in an interpreter:
    its tensors without overlap, two columns of a convolution, and each channel's multiplier.
    Float weights wait longer on flash, and are allowed that much more."""
    layers = list(_weighted(chooser.program.graph))
    column = max((op.weights[0].nbytes for op in layers if isinstance(op, Conv)), default=0)
    tables = (1536 + 8 * sum(op.channels for op in layers)) * max(
        (op.weights.itemsize for op in layers), default=1
    )
    return int(0.9 * (chooser.alive.max() + 4 * column + tables))


def _weighted(graph: Graph) -> Iterator[Weighted]:
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            yield from _weighted(node.op.body)
        elif isinstance(node.op, Weighted):
            yield node.op


def pack(chooser: Chooser, choice: Choice) -> Program:
    program = chooser.apply(choice)
    starts, arena_bytes = place_buffers(program)
    slack = max((call.kernel.overread_bytes for call in program.calls), default=0)
    state_bytes = program.state_bytes and aligned(program.state_bytes + slack)
    return replace(
        program, starts=starts, arena_bytes=aligned(arena_bytes + slack), state_bytes=state_bytes
    )


def _too_large(choosers: list[Chooser], machine: Machine) -> DoesNotFit:
    needed = min(pack(chooser, chooser.choose(0)).ram_bytes for chooser in choosers)
    steps = zip(choosers[0].alive.tolist(), choosers[0].program.steps, strict=False)
    calls = sorted((nbytes, step.name) for nbytes, step in steps if isinstance(step, Call))
    layers = {name: nbytes for nbytes, name in calls}
    largest = sorted(layers, key=lambda name: -layers[name])[:3]
    return DoesNotFit(
        f"the model needs {needed:,} B of RAM, {needed - machine.ram_bytes:,} B more than the "
        f"{machine.ram_bytes:,} B that are free; the layers with the most in use are "
        + ", ".join(f"{name} ({layers[name]:,} B of tensors)" for name in largest),
        hint="choose a board with more RAM, or quantise or shrink the model",
    )

"""The search for the best program that fits."""

import itertools
from dataclasses import replace

from nnmcu.choices import Optimize
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import Graph
from nnmcu.kernels.kernel import aligned
from nnmcu.machine import Machine
from nnmcu.ops import Conv, Weighted, all_nodes
from nnmcu.plan.bands import in_bands
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.chunks import in_chunks
from nnmcu.plan.lower import lower
from nnmcu.plan.memory import place_buffers
from nnmcu.plan.program import Call, Program
from nnmcu.text import largest

# A program's score is cycles * RAM ** weight. For speed, 10% more RAM must save 1% of the cycles.
_RAM_WEIGHT = {"speed": 0.1, "ram": 3.0}
_FIXED_RAM_BYTES = 256  # stack and such, beside which a few bytes of arena do not matter
_PLANS_PACKED = 3
_CHUNK_STEPS = (4, 8)
_BANDS = (4, 8, 16, 32)


def plan(graph: Graph, machine: Machine, optimize: Optimize = "speed") -> Program:
    """Raises DoesNotFit if no program fits the machine's RAM."""
    search = _Search(graph, machine, optimize)
    search.consider(search.whole)
    if optimize == "ram":
        search.consider_bands(0)
        return search.best()
    for chunked in filter(None, (in_chunks(graph, steps) for steps in _CHUNK_STEPS)):
        search.consider(Chooser(lower(chunked, machine)))
    wished = pack(search.whole, search.ranked(search.whole, search.allowance)[0])
    if wished.ram_bytes <= machine.ram_bytes:
        return search.best()
    # To fit, first band no more than it takes, with some room left for the kernels.
    search.consider_bands(int(0.8 * search.room))
    if not search.programs:
        search.consider_bands(0)
    program = search.best()
    how = "layers run a few rows at a time" if program.banded else "smaller kernels were chosen"
    note = (
        f"The fastest plan needs {wished.ram_bytes:,} B of RAM, which the board lacks, so "
        f"{how}. That takes about {max(program.cycles / wished.cycles - 1, 0):.0%} more cycles."
    )
    return replace(program, notes=(note,))


class _Search:
    def __init__(self, graph: Graph, machine: Machine, optimize: Optimize) -> None:
        self.graph, self.machine, self.ram_weight = graph, machine, _RAM_WEIGHT[optimize]
        self.whole = Chooser(lower(graph, machine))
        self.allowance = _interpreter_bytes(self.whole)
        self.room = machine.ram_bytes - self.whole.program.state_bytes
        self.choosers: list[Chooser] = []
        self.programs: list[Program] = []  # those that fit

    def score(self, cycles: float, arena_bytes: int) -> float:
        ram = arena_bytes + self.whole.program.state_bytes + _FIXED_RAM_BYTES
        return float((cycles + 1) * ram**self.ram_weight)

    def ranked(self, chooser: Chooser, most_bytes: int) -> list[Choice]:
        return sorted(chooser.ladder(most_bytes), key=lambda c: self.score(c.cycles, c.peak_bytes))

    def consider(self, chooser: Chooser) -> None:
        """Packs the best few choices, since gaps in the arena may change their order."""
        self.choosers.append(chooser)
        most = self.room if chooser is self.whole else min(self.allowance, self.room)
        choices = self.ranked(chooser, min(self.allowance, self.room))
        programs = (pack(chooser, choice) for choice in choices if choice.peak_bytes <= most)
        fitting = (each for each in programs if each.ram_bytes <= self.machine.ram_bytes)
        self.programs += itertools.islice(fitting, _PLANS_PACKED)

    def consider_bands(self, target_bytes: int) -> None:
        for banded in filter(None, (in_bands(self.graph, n, target_bytes) for n in _BANDS)):
            names = frozenset(node.name for node in set(banded.nodes) - set(self.graph.nodes))
            self.consider(Chooser(lower(banded, self.machine, names)))

    def best(self) -> Program:
        if not self.programs:
            raise _too_large(self.choosers, self.machine)
        program = min(self.programs, key=lambda each: self.score(each.cycles, each.arena_bytes))
        return check_plan(replace(program, graph=self.graph))


def _interpreter_bytes(chooser: Chooser) -> int:
    """Speed is bought with RAM only while the model needs less than it would in an interpreter:
    its tensors without overlap, two columns of a convolution, and each channel's multiplier."""
    layers = [n.op for n in all_nodes(chooser.program.graph) if isinstance(n.op, Weighted)]
    column = max((op.weights[0].nbytes for op in layers if isinstance(op, Conv)), default=0)
    tables = 1536 + 8 * sum(op.channels for op in layers)
    return int(0.9 * (chooser.alive.max() + 4 * column + tables))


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
    return DoesNotFit(
        f"the model needs {needed:,} B of RAM, {needed - machine.ram_bytes:,} B more than the "
        f"{machine.ram_bytes:,} B that are free; the most tensors are in use at "
        + largest((nbytes, name) for name, nbytes in layers.items()),
        hint="choose a board with more RAM, or quantise or shrink the model",
    )

"""The search for the best program that fits."""

import itertools
from dataclasses import replace

from nnmcu.choices import Optimize
from nnmcu.ir.graph import Graph, Op
from nnmcu.kernels.kernel import aligned
from nnmcu.machine import Machine
from nnmcu.ops import Conv, Scan, Weighted, all_nodes
from nnmcu.plan.bands import in_bands
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.chunks import Chunked, in_chunks, in_growing_chunks
from nnmcu.plan.lower import KernelCache, Origins, lower
from nnmcu.plan.memory import place_buffers
from nnmcu.plan.order import shrinking_first
from nnmcu.plan.program import KernelCall, Program
from nnmcu.plan.refusals import check_may_fit, too_little_ram

# A program's score is cycles * RAM ** weight. For speed, 10% more RAM must save 1% of the cycles.
_RAM_WEIGHT = {"speed": 0.1, "ram": 3.0}
_FIXED_RAM_BYTES = 256  # stack and such, beside which a few bytes of arena do not matter
_PLANS_PACKED = 3
_TOLERATED_GAPS = 1.04  # times the bytes that are live at once
_CHUNK_STEPS = (4, 8)
_SMALL_PARTS = 32  # products that take one such part of the arena need no chunks
_BANDS = (4, 8, 16, 32)
_SHARE_FOR_TENSORS = 0.8  # of the RAM, when banding to fit; the rest is left for the kernels
# What an interpreter keeps in RAM beside its tensors, and the share of its total that we may use.
_INTERPRETER_FIXED_BYTES, _INTERPRETER_CHANNEL_BYTES, _SHARE_OF_INTERPRETER = 1536, 8, 0.9
_MOST_RECURRENT_CHANNELS = 384  # its recurrent layers scale by gate, so their tables stop growing


def plan(
    graph: Graph,
    machine: Machine,
    optimize: Optimize = "speed",
    origins: Origins | None = None,
    *,
    shares_state: bool = False,
) -> Program:
    """Raises DoesNotFit if the weights outgrow the flash, or if no program fits the RAM.

    If a pass has cut layers into parts, `origins` gives the whole layer's node for each part.
    With `shares_state`, the state lies as it does in any other such plan of the same states.
    """
    check_may_fit(graph, machine)
    search = _Search(graph, machine, optimize, origins or {}, shares_state)
    search.consider(search.whole)
    search.consider_grown_states(search.whole, search.origins)
    search.consider_another_order()
    if optimize == "ram":
        search.consider_bands(0)
        return search.best()
    search.consider_chunks()
    fastest = pack(search.whole, search.ranked(search.whole, search.allowance)[0])
    if fastest.ram_bytes <= machine.ram_bytes:
        return search.best()
    # To fit, first band no more than it takes.
    search.consider_bands(int(_SHARE_FOR_TENSORS * search.room(search.whole)))
    if not search.programs:
        search.consider_bands(0)
    program = search.best()
    how = "layers run a few rows at a time" if program.is_banded else "smaller kernels were chosen"
    note = (
        f"The fastest plan needs {fastest.ram_bytes:,} B of RAM, more than it may take, so "
        f"{how}. That takes about {max(program.cycles / fastest.cycles - 1, 0):.0%} more cycles."
    )
    return replace(program, notes=(note,))


def score(cycles: float, ram_bytes: int, optimize: Optimize) -> float:
    """What the planner minimises."""
    return float((cycles + 1) * (ram_bytes + _FIXED_RAM_BYTES) ** _RAM_WEIGHT[optimize])


class _Search:
    """Collects the programs that fit, from several lowerings of one graph."""

    def __init__(
        self,
        graph: Graph,
        machine: Machine,
        optimize: Optimize,
        origins: Origins,
        shares_state: bool,
    ) -> None:
        self.shares_state = shares_state
        self.graph, self.machine, self.optimize, self.origins = graph, machine, optimize, origins
        self.cache: KernelCache = {}
        self.whole = Chooser(lower(graph, machine, origins, cache=self.cache))
        # The most arena to spend on speed. What the model needs in any case is free.
        self.allowance = max(_interpreter_bytes(self.whole), self.whole.choose(0).peak_bytes)
        self.choosers: list[Chooser] = []
        self.programs: list[Program] = []

    def room(self, chooser: Chooser) -> int:
        """The RAM that is left for the arena."""
        return self.machine.ram_bytes - chooser.program.state_bytes

    def ranked(self, chooser: Chooser, most_bytes: int) -> list[Choice]:
        state_bytes = chooser.program.state_bytes
        return sorted(
            chooser.trade_offs(most_bytes),
            key=lambda each: score(each.cycles, each.peak_bytes + state_bytes, self.optimize),
        )

    def consider(self, chooser: Chooser) -> None:
        """Packs the best few choices, since gaps in the arena may change their order."""
        self.choosers.append(chooser)
        budget = min(self.allowance, self.room(chooser))
        most = self.room(chooser) if chooser is self.whole else budget
        choices = self.ranked(chooser, budget)
        programs = (pack(chooser, choice) for choice in choices if choice.peak_bytes <= most)
        fitting = (each for each in programs if each.ram_bytes <= self.machine.ram_bytes)
        self.programs += itertools.islice(fitting, _PLANS_PACKED)

    def consider_grown_states(self, plain: Chooser, origins: Origins) -> None:
        """The same graph, with room in each state for the new values that are joined to it."""
        if (graph := plain.program.graph).states and not self.shares_state:
            grown = lower(graph, self.machine, origins, grow_states=True, cache=self.cache)
            if grown.state_bytes > plain.program.state_bytes:
                self.consider(Chooser(grown))

    def consider_another_order(self) -> None:
        if graph := shrinking_first(self.graph):
            self.consider(Chooser(lower(graph, self.machine, self.origins, cache=self.cache)))

    def consider_chunks(self) -> None:
        for steps in _CHUNK_STEPS:
            self._consider_chunked(in_chunks(self.graph, steps, self.allowance // _SMALL_PARTS))
        most_bytes, known = min(self.allowance, self.room(self.whole)), len(self.programs)
        self._consider_chunked(in_growing_chunks(self.graph, most_bytes, _CHUNK_STEPS[0]))
        # These fill their budget, so they have no room for gaps in the arena.
        self.programs[known:] = [n for n in self.programs[known:] if n.arena_bytes <= most_bytes]

    def _consider_chunked(self, found: Chunked | None) -> None:
        if found:
            chunked, origins = found[0], self._with_parts(found[1])
            chooser = Chooser(lower(chunked, self.machine, origins, cache=self.cache))
            self.consider(chooser)
            self.consider_grown_states(chooser, origins)

    def consider_bands(self, target_bytes: int) -> None:
        for bands in _BANDS:
            if found := in_bands(self.graph, bands, target_bytes):
                banded, origins = found[0], self._with_parts(found[1])
                program = lower(banded, self.machine, origins, cache=self.cache)
                self.consider(Chooser(replace(program, is_banded=True)))

    def _with_parts(self, parts: Origins) -> Origins:
        """The origins of a graph in which more layers have been cut into these parts."""
        wholes = {part: self.origins.get(whole, whole) for part, whole in parts.items()}
        return {**self.origins, **wholes}

    def best(self) -> Program:
        if not self.programs:
            needed = min(pack(chooser, chooser.choose(0)).ram_bytes for chooser in self.choosers)
            steps = zip(self.whole.live_bytes.tolist(), self.whole.program.steps, strict=False)
            live = [(nbytes, step.name) for nbytes, step in steps if isinstance(step, KernelCall)]
            raise too_little_ram(needed, self.machine, live)
        program = min(
            self.programs, key=lambda each: score(each.cycles, each.ram_bytes, self.optimize)
        )
        return check_plan(replace(program, graph=self.graph))


def _interpreter_bytes(chooser: Chooser) -> int:
    """Speed is bought with RAM only while the model needs less than it would in an interpreter.

    That is its tensors without overlap, two 16-bit columns of a convolution, and its tables.
    """
    layers = [n.op for n in all_nodes(chooser.program.graph) if isinstance(n.op, Weighted)]
    column = max((op.weights[0].nbytes for op in layers if isinstance(op, Conv)), default=0)
    channels = sum(_channels_with_tables(node.op) for node in chooser.program.graph.nodes)
    tables = _INTERPRETER_FIXED_BYTES + _INTERPRETER_CHANNEL_BYTES * channels
    return int(_SHARE_OF_INTERPRETER * (chooser.live_bytes.max() + 4 * column + tables))


def _channels_with_tables(op: Op) -> int:
    if isinstance(op, Scan):
        inner = (_channels_with_tables(node.op) for node in op.body.nodes)
        return min(sum(inner), _MOST_RECURRENT_CHANNELS)
    return op.channels if isinstance(op, Weighted) else 0


def pack(chooser: Chooser, choice: Choice) -> Program:
    """The program with these kernels, and a place in the arena for each buffer."""
    program = chooser.apply(choice)
    starts, arena_bytes = place_buffers(program, _TOLERATED_GAPS * choice.peak_bytes)
    slack = max((call.kernel.overread_bytes for call in program.calls), default=0)
    state_bytes = aligned(program.state_bytes + slack) if program.states else 0
    return replace(
        program, starts=starts, arena_bytes=aligned(arena_bytes + slack), state_bytes=state_bytes
    )

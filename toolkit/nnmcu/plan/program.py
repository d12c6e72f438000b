"""The second level of the compiler: steps over buffers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.kernels.kernel import Kernel, Overlap
from nnmcu.machine import Machine


@dataclass(eq=False)
class Buffer:
    """A run of bytes that is allocated as one. The planner decides where it starts."""

    nbytes: int
    memory: Literal["arena", "state", "flash"] = "arena"
    data: Array | None = None  # in flash
    alignment: int = 4


@dataclass(eq=False)
class View:
    """A tensor at an offset in a buffer.

    Each view has a lifetime of its own, so a buffer can be freed in parts.
    """

    tensor: Tensor
    buffer: Buffer
    offset: int = 0
    loop_strides: tuple[tuple[Loop, int], ...] = ()  # bytes further for each pass of these loops

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def is_planned(self) -> bool:
        """Whether it has a lifetime in the arena. One that a loop moves lies within another."""
        return self.buffer.memory == "arena" and not self.loop_strides

    def overlaps(self, other: View) -> bool:
        distance = other.offset - self.offset
        return other.buffer is self.buffer and -other.nbytes < distance < self.nbytes


def places(views: Sequence[View]) -> list[tuple[int, int]]:
    """For each view, the first that lies at a fixed distance from it, and how many values away."""
    firsts: dict[object, int] = {}
    found = []
    for n, view in enumerate(views):
        first = firsts.setdefault((view.buffer, view.loop_strides, view.tensor.dtype), n)
        found.append((first, (view.offset - views[first].offset) // view.tensor.dtype.itemsize))
    return found


@dataclass(eq=False)
class Step:
    """One entry in a program's list, with the views that it needs and those that it defines."""

    reads: list[View]
    writes: list[View]


class Alias(Step):
    """A step that runs no code: its writes are new names for bytes that its reads hold."""


@dataclass(eq=False)
class Loop(Step):
    """The top of a recurrent loop. Its writes are the stacks that the body fills, step by step."""

    count: int
    reverse: bool
    sequences: list[View]  # which the body reads, step by step

    def lead_bytes(self, stack: View, sequence: View) -> int:
        """How far a stack must start ahead of a sequence, to overwrite only steps that are done."""
        last_step_start = sequence.nbytes - sequence.nbytes // self.count
        return max(stack.nbytes // self.count, stack.nbytes - last_step_start)


@dataclass(eq=False)
class LoopEnd(Step):
    """The bottom of a loop. Its writes are the last values of the carries."""

    loop: Loop


@dataclass(eq=False)
class LayerId:
    """What users see as one layer, with one row in the report. Two may have the same name."""

    name: str


@dataclass(eq=False)
class KernelCall(Step):
    """A call of one layer function. It lists the kernels that could serve, and then gets one."""

    layer: LayerId
    kind: str  # "conv", "copy" and so on, for the function's name
    candidates: list[Kernel]
    repeats: int = 1  # in an inference
    macs: int = 0
    chosen: Kernel | None = None
    scratch: View | None = None
    prepared: View | None = None  # what the kernel's set-up call has left in the arena

    @property
    def name(self) -> str:
        return self.layer.name

    @property
    def kernel(self) -> Kernel:
        assert self.chosen, "no kernel has been chosen yet"
        return self.chosen

    @property
    def working_memory(self) -> list[View]:
        return [view for view in (self.scratch, self.prepared) if view]

    def overlap(self, kernel: Kernel, view: View) -> Overlap | None:
        """What the kernel allows between its outputs and this input."""
        allowed = [
            kernel.overlaps[n] if n < len(kernel.overlaps) else None
            for n, each in enumerate(self.reads)
            if each is view
        ]
        return allowed[0] if len(set(allowed)) == 1 else None


@dataclass(eq=False)
class Program:
    """One inference as a list of steps.

    `lower` makes it with every candidate kernel and no arena. The planner then chooses the
    kernels and fills in `starts` and `arena_bytes`.
    """

    graph: Graph
    machine: Machine
    steps: list[Step]
    inputs: list[View]
    outputs: list[View]
    states: list[tuple[View, Array]]  # with their initial values
    state_starts: dict[Buffer, int]
    state_bytes: int
    arena_bytes: int = 0
    starts: dict[Buffer, int] = field(default_factory=dict)  # in the arena
    notes: tuple[str, ...] = ()
    is_banded: bool = False  # some layers run a few rows at a time

    @property
    def calls(self) -> list[KernelCall]:
        return [step for step in self.steps if isinstance(step, KernelCall)]

    @property
    def cycles(self) -> float:
        """The planner's rough figure. The emulator's estimate is the one to report."""
        return sum(call.kernel.cycles * call.repeats for call in self.calls)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.state_bytes

    def address(self, view: View) -> int:
        """Bytes from the start of the arena, of the state, or of a constant."""
        starts = self.state_starts if view.buffer.memory == "state" else self.starts
        return starts.get(view.buffer, 0) + view.offset

    def layer_numbers(self) -> dict[LayerId, int]:
        """Each layer's row in the report, in the order in which they first run."""
        layers = dict.fromkeys(call.layer for call in self.calls)
        return {layer: number for number, layer in enumerate(layers)}

    def used_up_sequences(self, lifetimes: dict[View, tuple[int, int]]) -> dict[Loop, list[View]]:
        """For each loop, the sequences that nothing reads after it. Its stacks may replace them."""
        return {
            step.loop: [v for v in step.loop.sequences if v in lifetimes and lifetimes[v][1] == n]
            for n, step in enumerate(self.steps)
            if isinstance(step, LoopEnd)
        }

    def lifetimes(self) -> dict[View, tuple[int, int]]:
        """For each view in the arena, the first and last step that needs it."""
        spans = dict.fromkeys(self.inputs, (-1, -1))
        entered: dict[Loop, int] = {}
        for index, step in enumerate(self.steps):
            used = step.reads + step.writes
            if isinstance(step, KernelCall):
                used += step.working_memory
            spans |= {view: (spans.get(view, (index,))[0], index) for view in used}
            if isinstance(step, Loop):
                entered[step] = index
            if isinstance(step, LoopEnd):  # what comes into a loop must outlast it
                top = entered[step.loop]
                spans |= {view: (a, index) for view, (a, b) in spans.items() if a <= top < b}
        spans |= {view: (spans[view][0], len(self.steps)) for view in self.outputs}
        return {view: span for view, span in spans.items() if view.is_planned}

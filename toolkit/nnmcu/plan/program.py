"""The second level of the compiler: steps over buffers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.kernels.kernel import Kernel, Overlap
from nnmcu.machine import Machine


@dataclass(eq=False)
class Buffer:
    """Bytes that keep their order. The planner decides where an arena buffer starts."""

    nbytes: int
    memory: Literal["arena", "state", "flash"] = "arena"
    data: Array | None = None  # in flash
    alignment: int = 4


@dataclass(eq=False)
class Place:
    """Where a tensor lies. Each has a lifetime of its own, so a buffer can be freed in parts."""

    tensor: Tensor
    buffer: Buffer
    offset: int = 0
    moves: tuple[tuple[Loop, int], ...] = ()  # bytes further for each step of an enclosing loop

    @property
    def nbytes(self) -> int:
        return self.tensor.nbytes

    @property
    def is_planned(self) -> bool:
        """A place that moves lies within another, which is kept for the whole loop."""
        return self.buffer.memory == "arena" and not self.moves


@dataclass(eq=False)
class Step:
    """This base class runs no code: its writes are new names for bytes that its reads hold."""

    reads: list[Place]
    writes: list[Place]


@dataclass(eq=False)
class Loop(Step):
    count: int
    reverse: bool


@dataclass(eq=False)
class LoopEnd(Step):
    loop: Loop


@dataclass(eq=False)
class Call(Step):
    name: str
    candidates: list[Kernel]  # once they are chosen between, only one is left
    repeats: int = 1
    macs: int = 0
    scratch: Place | None = None
    prepared: Place | None = None
    row: object = field(default_factory=object)  # calls with the same one are one layer to users

    @property
    def kernel(self) -> Kernel:
        (kernel,) = self.candidates
        return kernel

    def overlap(self, kernel: Kernel, place: Place) -> Overlap | None:
        """What the kernel allows between its outputs and this input."""
        allowed = [
            kernel.overlaps[n] if n < len(kernel.overlaps) else None
            for n, each in enumerate(self.reads)
            if each is place
        ]
        return allowed[0] if len(set(allowed)) == 1 else None


@dataclass(eq=False)
class Program:
    graph: Graph
    machine: Machine
    steps: list[Step]
    inputs: list[Place]
    outputs: list[Place]
    states: list[tuple[Place, Array]]  # with their initial values
    state_bytes: int
    arena_bytes: int = 0
    starts: dict[Buffer, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    banded: frozenset[str] = frozenset()  # the layers that run a few rows at a time

    @property
    def calls(self) -> list[Call]:
        return [step for step in self.steps if isinstance(step, Call)]

    @property
    def cycles(self) -> float:
        """The planner's rough figure. The emulator's estimate is the one to report."""
        return sum(call.kernel.cycles * call.repeats for call in self.calls)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.state_bytes

    def address(self, place: Place) -> int:
        """Bytes from the start of its memory."""
        return self.starts.get(place.buffer, 0) + place.offset

    def lifetimes(self) -> dict[Place, tuple[int, int]]:
        """For each place in the arena, the first and last step that needs it."""
        spans = dict.fromkeys(self.inputs, (-1, -1))
        entered: dict[Loop, int] = {}
        for index, step in enumerate(self.steps):
            used = step.reads + step.writes
            if isinstance(step, Call):
                used += [place for place in (step.scratch, step.prepared) if place]
            spans |= {place: (spans.get(place, (index,))[0], index) for place in used}
            if isinstance(step, Loop):
                entered[step] = index
            if isinstance(step, LoopEnd):  # what comes into a loop must outlast it
                top = entered[step.loop]
                spans |= {place: (a, index) for place, (a, b) in spans.items() if a <= top < b}
        spans |= {place: (spans[place][0], len(self.steps)) for place in self.outputs}
        return {place: span for place, span in spans.items() if place.is_planned}

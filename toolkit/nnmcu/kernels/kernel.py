"""What a kernel offers the planner, and the C function that it writes once chosen."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import CText, c_type, plus
from nnmcu.ir.graph import Array, DType
from nnmcu.isa import InstructionSet, instruction_set
from nnmcu.isa.routine import Routine
from nnmcu.machine import Machine

_REFILL_SHARE = 0.7


@dataclass(frozen=True)
class Setting:
    """Where and how a node runs."""

    machine: Machine
    repeats: int = 1  # in an inference
    is_band: bool = False  # the other bands of its layer must be able to share its packed weights
    input_density: float = 1  # the share of its inputs that are not zero, if zeros may be skipped

    @property
    def isa(self) -> InstructionSet:
        return instruction_set(self.machine)


@dataclass(frozen=True)
class Overlap:
    """How the outputs may share memory with an input that nothing reads afterwards."""

    lead_bytes: int = 0  # they start at least this far before it; negative allows after
    exact: bool = False  # or, if so, they start exactly where it does


@dataclass(frozen=True, eq=False)
class Kernel:
    """One candidate way to run a node: what it would cost, and a function that writes its C."""

    title: str
    cycles: float  # rough, to choose between candidates
    write: Callable[[Function], None]
    scratch_bytes: int = 0
    overlaps: Sequence[Overlap | None] = ()  # for each input
    setup: Setup | None = None
    overread_bytes: int = 0  # past the end of an input; what is there does not matter
    code_bytes: int = 0  # rough, where candidates differ in it
    worst_cycles: float | None = None  # if it skips work for some inputs: when it can skip none


@dataclass(frozen=True, eq=False)
class Setup:
    """Fills RAM that the kernel then reads as `prepared`. It runs once, outside any loop."""

    kernel: Kernel
    nbytes: int


class Function(CText):
    """The body of a layer's function. Its parameters are `in0`..., `out0`..., then `scratch` and
    `prepared` if the kernel has them, and then its constants.

    Constants are parameters so that layers which differ in nothing else share one function.
    """

    def __init__(self, name_routine: Callable[[Routine], str]) -> None:
        super().__init__()
        self.name_routine = name_routine
        self.constants: dict[str, Array] = {}

    def constant(self, name: str, values: Array) -> str:
        """The parameter that holds these values."""
        values = np.ascontiguousarray(values).ravel()
        for known, same in self.constants.items():
            if same.dtype == values.dtype and same.tobytes() == values.tobytes():
                return known
        unique = name if name not in self.constants else f"{name}{len(self.constants)}"
        self.constants[unique] = values
        return unique

    def call(self, routine: Routine, *arguments: str | int) -> None:
        self(f"{self.name_routine(routine.final())}({', '.join(map(str, arguments))});")

    def fill(self, target: str, value: np.generic, nbytes: int, when: str = "") -> None:
        word = np.full(4 // value.itemsize, value).view(np.uint32).item()
        call = f"nn_fill({target}, {word:#x}u, {nbytes // 4});"
        self(f"if ({when}) {call}" if when else call)

    def carve(self, name: str, dtype: DType, offset_bytes: int) -> None:
        """Declares a pointer into the scratch."""
        start = f"({plus('scratch', offset_bytes)})" if offset_bytes else "scratch"
        self(f"{c_type(dtype)} *const {name} = (void *){start};")

    def carve_all(self, parts: Mapping[str, DType], sizes: Sequence[int]) -> None:
        """Declares pointers to parts of the scratch that follow one another."""
        for number, (name, dtype) in enumerate(parts.items()):
            self.carve(name, dtype, sum(sizes[:number]))


def refill_cycles_per_byte(machine: Machine) -> float:
    """For running code that has left the cache. Fetching ahead hides some of the wait."""
    return _REFILL_SHARE * min(machine.flash_wait_cycles_per_byte, 1)


def aligned(nbytes: int, alignment: int = 8) -> int:
    return nbytes + -nbytes % alignment


def collapse(counts: Sequence[int], *strides: Sequence[int]) -> list[tuple[int, ...]]:
    """Loops as (count, stride, stride, ...), less those of one pass, and merged where they can."""
    loops: list[tuple[int, ...]] = []
    for count, *steps in zip(counts, *strides, strict=True):
        if loops and all(a == count * b for a, b in zip(loops[-1][1:], steps, strict=True)):
            loops[-1] = (loops[-1][0] * count, *steps)
        elif count != 1:
            loops.append((count, *steps))
    return loops

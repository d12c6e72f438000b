"""A finished routine: its text, and what it costs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

CALL_CYCLES = 45  # for the arguments, the call, saving registers and the return
_WORST_CACHE_PENALTY = 2.5


@dataclass(frozen=True)
class Signature:
    """How a routine is declared. Its parameters are pointers, and then `int count`."""

    name: str  # says what it does; other routines may have the same
    description: str  # a sentence for the comment above it
    pointers: tuple[str, ...]  # as C declares them, such as "const void *x"


@dataclass(frozen=True)
class Routine:
    """A function that kernels call. `count` is the number of passes of its outermost loop."""

    signature: Signature
    lines: tuple[str, ...]
    call_cycles: float
    pass_cycles: float  # for each pass of the outermost loop
    code_bytes: int = 0
    language: Literal["assembly", "C"] = "assembly"
    loop_bytes: int = 0  # of the outermost loop, which is all that must stay in the cache
    stack_bytes: int = 0  # for C, 0 unless its frame is larger than a kernel's usual one
    without_fpu: Routine | None = None  # the same in C, for a build that leaves the FPU out
    # The same with its instructions in a better order, which takes too long for every candidate.
    rescheduled: Callable[[], Routine] | None = field(default=None, compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def description(self) -> str:
        return self.signature.description

    @property
    def parameters(self) -> tuple[str, ...]:
        return (*self.signature.pointers, "int count")

    def final(self) -> Routine:
        """As it is to be written, once it has been chosen."""
        if self.rescheduled is None:
            return self
        better = self.rescheduled()
        return replace(self, lines=better.lines, stack_bytes=better.stack_bytes, rescheduled=None)

    def cycles(self, count: int) -> float:
        return self.call_cycles + count * self.pass_cycles

    def cache_penalty(self, cache_bytes: int) -> float:
        """Roughly, how many times slower it runs if all of it is one loop."""
        return min(max(self.loop_bytes / cache_bytes, 1) ** 3, _WORST_CACHE_PENALTY)

"""A sweep: nested loops that compute the same expressions at every position of some tensors.

Elementwise chains, pooling, reductions and the passes of softmax are all sweeps. `kernels` states
each one's arithmetic once, and an instruction set may turn that into a microkernel.

The arithmetic is a list of steps. Integer steps are exact, and each carries its bounds.

| Operation                          | Result                                                    |
|------------------------------------|-----------------------------------------------------------|
| constant                           | `number`, which for a float is its bits                   |
| read                               | The value of the stream `number`, folded over its taps    |
| lookup(i, offset)                  | Entry `i + offset` of the stream `number`, a table        |
| add, subtract, multiply, min, max  | Of two integers                                           |
| shift_left, shift_right, and       | The right shift rounds down                               |
| clamp(x, low, high)                | Its limits are constants                                  |
| less_if_negative(x)                | x - 1 if it is negative, and otherwise x                  |
| high, high_rounded                 | The upper word of a product: rounded down, or halves up   |
| high_product                       | The product of two Q0.31 numbers, with halves rounded up  |
| <, <=, >, >=, ==, !=               | A test, of two integers or two floats                     |
| select(test, a, b)                 | a where the test holds, and b elsewhere                   |
| to_float, truncate                 | From an integer to a float, and back                      |
| quantize(x, scale, zero, low, high)| As `Tensor.to_raw`, with the limits of the raw value      |
| float_add and so on, and functions | As `kernels.expressions` writes them in C                 |

An instruction set declines a sweep with an operation that it lacks, and the sweep then runs in C.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from nnmcu.ir.fixed import INT32_MAX, INT32_MIN
from nnmcu.ir.graph import Array, DType
from nnmcu.isa.routine import Routine

Fold = Literal["sum", "prod", "max", "min"]
FLOAT_IDENTITIES = {"sum": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}  # of each fold
Taps = tuple[tuple[int, int], ...]  # nested loops, each as a count and a stride in values


@dataclass(frozen=True)
class Stream:
    """Values in memory that a sweep reads or writes.

    An input with a `fold` gives the sum, product or extreme of a window of `taps` at each position.
    An output with one gets a single value for each run of the innermost loop.
    """

    dtype: DType
    strides: tuple[int, ...]  # in values, for each loop; all 0 for a table or a single value
    fold: Fold | None = None
    taps: Taps = ()


@dataclass(frozen=True)
class Step:
    """One operation, on the results of earlier steps."""

    operation: str
    operands: tuple[int, ...]
    bounds: tuple[int, int] | None  # None for a float
    number: int = 0
    offset: int = 0  # of a read, in values: one stream can serve several parts of a tensor

    def fits(self, bits: int) -> bool:
        """Whether a signed integer of this many bits holds it. A float needs 32."""
        low, high = self.bounds or (INT32_MIN, INT32_MAX)
        return -(1 << bits - 1) <= low and high < 1 << bits - 1


@dataclass(frozen=True)
class Sweep:
    """At each position, every input is read before any output is written. Positions come in order,
    and an input may be read early, so an output may lie over an input that it does not overtake."""

    name: str  # for the routine's symbol
    counts: tuple[int, ...]  # of the loops, from the outermost
    streams: tuple[Stream, ...]
    steps: tuple[Step, ...]
    results: tuple[tuple[int, int], ...]  # each as an output stream, and the step that it stores


@dataclass(frozen=True, eq=False)
class SweepMicrokernel:
    """A routine for one sweep: `(streams, constants, count)`, where `streams` lists their starts.

    It touches no byte beyond the values of its streams, which need only their own alignment.
    """

    name: str  # what reports call the technique
    routine: Routine
    count: int
    constants: Array  # words
    needs_fpu: bool = False  # which a build for its core may leave out

    @property
    def cycles(self) -> float:
        return self.routine.cycles(self.count)


def saturation_bits(low: int, high: int) -> int | None:
    """The width of the signed integer that has just these limits, if there is one."""
    return high.bit_length() + 1 if high > 0 and low == -high - 1 and not high & high + 1 else None

"""Winograd's F(4, r) for r of 1 to 3: four outputs of r taps from r + 3 products.

Inputs and weights are transformed to their values at the points 0, 1, -1, infinity, 2 and -2, in
that order, of which fewer taps need only the first r + 3. Every r shares one transform back, so
the products of several runs of taps add up in the same sums.

The fractions of the textbook form are all left to that last step, which gives 24 times each output.
So for integers every value is an integer, and the result is exact.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from nnmcu.ir.graph import Array
from nnmcu.isa.copies import CopyLoop
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import MatrixMicrokernel
from nnmcu.isa.routine import Routine, Signature

OUTPUTS, POINTS = 4, 6
GROUP = 4  # output channels at a time
SCALE = 24

_BUFFERS = "const void *source", "void *target"
INPUTS = Signature("winograd_inputs", "Transforms inputs for Winograd's F(4, 3).", _BUFFERS)
WEIGHTS = Signature("winograd_weights", "Transforms weights for Winograd's F(4, 3).", _BUFFERS)
SUMS = Signature("winograd_sums", "Transforms sums back from Winograd's F(4, 3).", _BUFFERS)
FINISH = Signature(
    "winograd_outputs",
    "Transforms a channel's sums back from Winograd's F(4, 3), and finishes them.",
    (*_BUFFERS, "const void *constants"),
)

Value = TypeVar("Value")


@dataclass(frozen=True)
class Walk:
    """Where a transform finds its words and where it leaves them, in bytes.

    It reads all the words of one place before it writes any, so it may work in place.
    """

    loops: tuple[CopyLoop, ...]  # over the places; the count of the first is given at run time
    reads: tuple[int, ...]
    writes: tuple[int | None, ...]  # None for a result that is not wanted


class WinogradMicrokernels(Protocol):
    """The transforms, and the matrix microkernel between them. `axes` is 1, or 2 if the layer is
    transformed both across and down."""

    @property
    def products(self) -> MatrixMicrokernel: ...

    def epilogue(self, layer: WeightedLayer, axes: int) -> Epilogue | None: ...

    def pack(self, weights: Array) -> Array:
        """Words of stored weights, from an array [steps, GROUP, depth]."""

    def inputs(self, walk: Walk) -> Routine: ...

    def weights(self, walk: Walk, is_stored: bool) -> Routine:
        """A stored word may widen to several, which then lie side by side at each point."""

    def sums(self, walk: Walk) -> Routine | None:
        """The first of two transforms back. Without it, only one axis is transformed."""

    def outputs(self, walk: Walk, rest: int, epilogue: Epilogue, axes: int) -> Routine:
        """The last. It loops over rows and their whole tiles, after which come `rest` outputs."""


class Arithmetic(Protocol[Value]):
    """Writes the code for one operation, and returns what holds its result."""

    def add(self, a: Value, b: Value) -> Value: ...

    def sub(self, a: Value, b: Value) -> Value: ...

    def times(self, a: Value, factor: float) -> Value: ...

    def add_times(self, a: Value, b: Value, factor: float) -> Value:
        """a + b * factor"""


def input_points(f: Arithmetic[Value], d: Sequence[Value]) -> Iterator[Value]:
    """From the r + 3 inputs that four outputs read. Each is at most 12 times the largest input."""
    odd = f.sub(d[3], d[1])
    if len(d) == 4:
        both = f.add(d[1], d[2])
        yield f.times(f.sub(d[0], d[2]), 4)
        yield f.sub(both, f.times(both, 4))
        yield f.times(f.sub(d[1], d[2]), 3)
        yield odd
        return
    even, twice_odd = f.sub(d[4], d[2]), f.times(odd, 2)
    if len(d) == 5:
        yield f.add_times(twice_odd, f.sub(d[0], d[2]), 4)
        yield f.times(f.sub(odd, f.add(d[1], d[2])), 3)
        yield f.add_times(odd, f.sub(d[1], d[2]), 3)
        yield f.sub(even, twice_odd)
        yield f.times(twice_odd, 2)
        return
    yield f.add_times(even, f.sub(d[0], d[2]), 4)
    high, low = f.sub(d[4], f.times(d[2], 4)), f.sub(d[3], f.times(d[1], 4))
    yield f.add(high, low)
    yield f.sub(high, low)
    yield f.sub(f.sub(d[5], d[3]), f.times(twice_odd, 2))
    yield f.add(even, twice_odd)
    yield f.sub(even, twice_odd)


def weight_points(f: Arithmetic[Value], g: Sequence[Value]) -> Iterator[Value]:
    """The polynomial with these coefficients. Each value is at most 7 times the largest one."""
    if len(g) == 1:
        yield from [g[0]] * 4
        return
    yield g[0]
    near = f.add(g[0], g[2]) if len(g) == 3 else g[0]
    at_one = f.add(near, g[1])
    yield at_one
    yield f.sub(near, g[1])
    yield g[-1]
    if len(g) == 2:
        yield f.add(at_one, g[1])
        return
    far, twice = f.add_times(g[0], g[2], 4), f.times(g[1], 2)
    yield f.add(far, twice)
    yield f.sub(far, twice)


def outputs_of(
    f: Arithmetic[Value], load: Callable[[int], Value], points: int, unit: float
) -> Iterator[Value]:
    """SCALE * `unit` times each of the four outputs, from the sums at five or six points.

    To spare registers, it loads each sum only when it needs it, which is still before it gives the
    output of the same number.
    """

    def sum_and_gap(first: int, factor: float) -> tuple[Value, Value]:
        a, b = load(first), load(first + 1)
        return f.times(f.add(a, b), factor), f.times(f.sub(a, b), factor)

    near_sum, near_gap = sum_and_gap(1, -4 * unit)
    if points == POINTS:
        far_sum, far_gap = sum_and_gap(4, unit)
    else:
        far_sum = far_gap = f.times(load(4), unit)
    yield f.add(f.add_times(near_sum, load(0), 6 * unit), far_sum)
    yield f.add_times(near_gap, far_gap, 2)
    yield f.add_times(near_sum, far_sum, 4)
    yield f.add_times(f.add_times(near_gap, far_gap, 8), load(3), 24 * unit)

"""Outputs that hold several quantities, such as a speed in thousands beside a wear from 0 to 1.

One SQNR for such an output hears only the largest. So each column that is much smaller than the
whole, or that varies much less, is measured by itself.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array, Graph, Shape, Tensor
from nnmcu.ops import Concat, Convert, Reshape, Slice, Softmax, Take, Transpose, Unary
from nnmcu.quantize.decibels import LEAST_TO_VARY, sqnr_db, variation_db

_MOST_COLUMNS = 63  # a longer axis is a signal, a picture or an embedding: all one quantity
_MOST_SPARSE_COLUMNS = 8  # among more, a column that is mostly zero is an idle unit
_DWARFED = 1 / 8  # in amplitude, beside the whole output
_BY_CHANCE = 1 / 16  # over their number: of like columns, the smallest is seldom less
_FAINT = 0.05
_LEAST_PROBABILITY = 0.25  # the amplitude against which a probability's errors count


@dataclass(frozen=True)
class Quantity:
    """One column of an output against the float reference."""

    column: int
    sqnr_db: float | None  # None unless the column is much smaller than the whole
    variation_db: float | None  # about its mean; None unless it varies much less than the whole


def probabilities(graph: Graph) -> list[Array]:
    """For each output, which of its elements come from a softmax, its logarithm or a sigmoid."""
    marks: dict[Tensor, Array] = {}

    def marked(tensor: Tensor) -> Array:
        return marks[tensor] if tensor in marks else np.zeros((1, *tensor.shape), bool)

    for node in graph.nodes:
        op = node.op
        if isinstance(op, Softmax) or (isinstance(op, Unary) and "sigmoid" in op.function):
            marks[node.output] = ~marked(node.output)
        elif isinstance(op, Convert) and node.inputs[0] in marks:
            marks[node.output] = marks[node.inputs[0]]
        elif isinstance(op, Reshape | Transpose | Slice | Take | Concat) and any(
            tensor in marks for tensor in node.inputs
        ):
            marks[node.output] = op.real(*map(marked, node.inputs))
    return [marked(port.tensor)[0] for port in graph.outputs]


def are_probabilities(reference: Array, marks: Array) -> bool:
    """Whether the whole output is: by its `marks`, or as each sample's values add up to 1."""
    rows = reference.reshape(len(reference), -1)
    adds_up = rows.shape[1] > 1 and rows.min() > -0.05 and np.allclose(rows.sum(1), 1, atol=0.05)
    return bool(marks.all() or adds_up)


def is_faint(reference: Array, marks: Array) -> bool:
    """Whether the output is a detector's that stays near zero. A softmax is at most unsure."""
    rows = reference.reshape(len(reference), -1)
    near_zero = marks.all() and 0 <= rows.min() <= rows.max() < _FAINT
    return bool(near_zero and not np.allclose(rows.sum(1), 1))


def faint_db(reference: Array, values: Array, marks: Array) -> float | None:
    """A faint output has no signal, so its largest error counts against 0.05. None for others."""
    if not is_faint(reference, marks):
        return None
    error = np.abs(values.reshape(reference.shape).astype(np.float64) - reference).max()
    return sqnr_db(np.array(_FAINT), np.array(_FAINT + error))


def quantities(reference: Array, values: Array, marks: Array) -> Iterator[Quantity]:
    """The columns that need measuring by themselves. `marks` are those of `probabilities`.

    A classifier has none: a class that is always near zero is not a small quantity.
    """
    axis = _column_axis(marks.shape)
    if axis is None or are_probabilities(reference, marks):
        return

    def columns(array: Array) -> Array:
        moved = np.moveaxis(array.reshape(-1, *marks.shape), axis + 1, 0)
        return moved.reshape(len(moved), -1)

    wanted, found = columns(reference).astype(np.float64), columns(values)
    amplitudes, spreads = np.sqrt(np.mean(wanted**2, 1)), wanted.std(1)
    whole = np.sqrt(np.mean(amplitudes**2))
    steady = spreads < _DWARFED * np.sqrt(np.mean(spreads**2))
    steady &= wanted.shape[1] >= LEAST_TO_VARY
    # One that varies as much as the rest is likely their kin, such as a logit that lies near zero.
    small = amplitudes < whole * np.where(steady, _DWARFED, _BY_CHANCE / len(wanted))
    steady &= spreads > 1e-6 * amplitudes  # what varies less is a constant with rounding errors
    for n in np.flatnonzero(small | steady).tolist():
        idle = len(wanted) > _MOST_SPARSE_COLUMNS and np.mean(wanted[n] == 0) > 0.5
        if idle or not wanted[n].any():
            continue
        if columns(marks)[n].all():
            level = np.full(wanted[n].shape, max(amplitudes[n], _LEAST_PROBABILITY))
            yield Quantity(n, sqnr_db(level, level + found[n] - wanted[n]), None)
        else:
            yield Quantity(
                n,
                sqnr_db(wanted[n], found[n]) if small[n] else None,
                variation_db(wanted[n], found[n]) if steady[n] else None,
            )


def _column_axis(shape: Shape) -> int | None:
    """The only long axis or else the channels', which is the shorter of the two outer ones."""
    long = [axis for axis, length in enumerate(shape) if length > 1]
    if not long:
        return None
    outer = long if len(long) == 1 else [len(shape) - 1, 1 if shape[0] == 1 else 0]
    axis = min(outer, key=lambda each: shape[each])
    return axis if 1 < shape[axis] <= _MOST_COLUMNS else None

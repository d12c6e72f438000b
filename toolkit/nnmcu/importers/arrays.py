"""Array functions as numpy has them, built of primitives. Axes may count from the end.

Here and in every importer function, arguments that do not suit raise ValueError.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.limits import check_shape
from nnmcu.ir.graph import INT32, Array, Op, Tensor
from nnmcu.ops import ArgMax, Builder, Concat, Gather, Pad, Reduce, Take, TopK, Unary, constant
from nnmcu.ops.compose import Storage
from nnmcu.ops.movement import with_length

Axes = int | Sequence[int] | None  # None means all


def known(value: Tensor | ArrayLike, what: str) -> Array:
    """The values of something that must not depend on the model's input."""
    if not isinstance(value, Tensor):
        return np.asarray(value)
    if value.data is None:
        raise UnsupportedModel(
            f"its {what} must be constant, not computed from the model's input",
            hint="keep shapes and weights independent of the input's values, or use --fix-input",
        )
    return value.data


def loop_bound(x: Tensor) -> int:
    """A loop's condition, or its most steps."""
    if x.data is None:
        raise UnsupportedModel(
            "its number of steps depends on the data", "export the model with a fixed length"
        )
    return int(x.data.item())


def axis_of(x: Tensor, axis: int) -> int:
    return normalize_axis_index(axis, len(x.shape))


def axes_of(x: Tensor, axes: Axes) -> tuple[int, ...]:
    rank = len(x.shape)
    return tuple(sorted(range(rank) if axes is None else normalize_axis_tuple(axes, rank)))


def along(x: Tensor, axes: Axes, values: Array) -> Array:
    """Values that span these axes of `x`, in the shape that broadcasts against it."""
    spanned = axes_of(x, axes)
    return values.reshape([n if axis in spanned else 1 for axis, n in enumerate(x.shape)])


def squeeze(builder: Builder, x: Tensor, axes: Axes = None) -> Tensor:
    if axes is None:
        return builder.reshape(x, [n for n in x.shape if n != 1])
    gone = axes_of(x, axes)
    return builder.reshape(x, [n for axis, n in enumerate(x.shape) if axis not in gone])


def expand_dims(builder: Builder, x: Tensor, axes: int | Sequence[int]) -> Tensor:
    return builder.reshape(x, np.expand_dims(np.broadcast_to(0, x.shape), axes).shape)


def move_axes(builder: Builder, x: Tensor, source: Any, destination: Any) -> Tensor:
    moved = normalize_axis_tuple(source, len(x.shape))
    order = [axis for axis in range(len(x.shape)) if axis not in moved]
    for place, axis in sorted(
        zip(normalize_axis_tuple(destination, len(x.shape)), moved, strict=True)
    ):
        order.insert(place, axis)
    return builder.transpose(x, order)


def concatenate(builder: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    filled = [part for part in parts if part.size] or parts[:1]
    if len({(part.dtype, part.quant) for part in filled}) > 1:
        raise ValueError("it joins values of different types")
    if len(filled) == 1:
        return filled[0]
    return builder.add(Concat(axis_of(filled[0], axis)), *filled)


def stack(builder: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    return concatenate(builder, [expand_dims(builder, part, axis) for part in parts], axis)


def cut(builder: Builder, x: Tensor, axis: int, kept: slice) -> Tensor:
    return builder.slice(x, axis_of(x, axis), range(x.shape[axis])[kept])


def take(builder: Builder, x: Tensor, axis: int, indices: Tensor | ArrayLike) -> Tensor:
    axis = axis_of(x, axis)
    if isinstance(indices, Tensor) and indices.data is None:
        rank = len(indices.shape)
        rows = builder.add(Gather(), move_axes(builder, x, axis, 0), indices)
        return move_axes(builder, rows, range(rank), range(axis, axis + rank))
    wanted = known(indices, "indices")
    shape = (*x.shape[:axis], *wanted.shape, *x.shape[axis + 1 :])
    check_shape(builder.layer, shape)
    flat = np.where(wanted < 0, wanted + x.shape[axis], wanted).ravel().tolist()
    run = range(flat[0], flat[0] + len(flat)) if flat else range(0)
    y = builder.slice(x, axis, run) if flat == list(run) else builder.add(Take(axis, (*flat,)), x)
    return builder.reshape(y, shape)


def take_along(builder: Builder, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """numpy's take_along_axis. On the other axes, the indices may span less than `x` does."""
    axis, last = axis_of(x, axis), len(x.shape) - 1
    for other, length in enumerate(indices.shape):
        x = x if other == axis else builder.slice(x, other, range(length))
    if indices.data is not None:
        places = indices.data
        return pick(builder, [x], lambda every: np.take_along_axis(every, places, axis))
    rows = builder.add(
        Gather(last), *(move_axes(builder, each, axis, last) for each in (x, indices))
    )
    return move_axes(builder, rows, last, axis)


def top_k(
    builder: Builder, x: Tensor, axis: int, count: int, smallest: bool = False
) -> list[Tensor]:
    """The largest or smallest values along an axis, the most extreme first, and their indices."""
    rows = move_axes(builder, x, axis, -1)
    indices = builder.add(TopK(count, smallest), rows)
    values = builder.add(Gather(len(x.shape) - 1), rows, indices)
    return [move_axes(builder, each, -1, axis) for each in (values, indices)]


def take_nd(builder: Builder, x: Tensor, indices: Tensor) -> Tensor:
    """The last axis of `indices` holds an index for each of the first axes of `x`."""
    key, depth = tuple(np.moveaxis(known(indices, "indices"), -1, 0)), indices.shape[-1]
    rows = np.arange(math.prod(x.shape[:depth])).reshape(x.shape[:depth])[key]
    return take(builder, builder.reshape(x, (-1, *x.shape[depth:])), 0, rows)


def pick(builder: Builder, sources: Sequence[Tensor], choose: Callable[..., Array]) -> Tensor:
    """Any selection that is fixed at compile time: `choose` makes it, from arrays of places."""
    ends = np.cumsum([x.size for x in sources])
    places = [
        np.arange(end - x.size, end).reshape(x.shape) for x, end in zip(sources, ends, strict=True)
    ]
    joined = concatenate(builder, [builder.reshape(x, [-1]) for x in sources], 0)
    return take(builder, joined, 0, choose(*places))


def overwritten(builder: Builder, x: Tensor, block: Tensor, corner: Sequence[int]) -> Tensor:
    """`x` with a block of its values replaced, as slices of it joined around the block."""
    for axis, start in enumerate(corner):
        if block.shape[axis] < x.shape[axis]:
            end = start + block.shape[axis]
            middle = builder.slice(x, axis, range(start, end))
            parts = [overwritten(builder, middle, block, corner)]
            if start:
                parts.insert(0, builder.slice(x, axis, range(start)))
            if end < x.shape[axis]:
                parts.append(builder.slice(x, axis, range(end, x.shape[axis])))
            return concatenate(builder, parts, axis)
    return block


def index(builder: Builder, x: Tensor, key: Sequence[Any]) -> Tensor:
    """x[key], for a key of integers, slices, None and Ellipsis."""
    axis = 0
    for place, item in enumerate(key):
        if item is Ellipsis:
            axis = len(x.shape) - sum(each is not None for each in key[place + 1 :])
        elif isinstance(item, int):
            x = take(builder, x, axis, item)
        elif item is None or isinstance(item, slice):
            x = cut(builder, x, axis, item) if item else expand_dims(builder, x, axis)
            axis += 1
        else:
            raise ValueError("an index must be a whole number or a slice")
    return x


def tile(builder: Builder, x: Tensor, repeats: Sequence[int]) -> Tensor:
    x = builder.reshape(x, (1,) * (len(repeats) - len(x.shape)) + x.shape)
    check_shape(builder.layer, [x.size, *repeats])
    for axis, count in enumerate(repeats, -len(repeats)):
        x = take(builder, x, axis, np.tile(np.arange(x.shape[axis]), count))
    return x


def repeat(builder: Builder, x: Tensor, axis: int, count: int) -> Tensor:
    check_shape(builder.layer, [x.size, count])
    return take(builder, x, axis, np.repeat(np.arange(x.shape[axis]), count))


def broadcast(builder: Builder, x: Tensor, shape: Sequence[int]) -> Tensor:
    full = np.broadcast_shapes(x.shape, shape)
    own = (1,) * (len(full) - len(x.shape)) + x.shape
    return tile(builder, x, [n if old == 1 else 1 for n, old in zip(full, own, strict=True)])


def pad(
    builder: Builder, x: Tensor, amounts: Any, mode: Any = "constant", value: float = 0
) -> Tensor:
    """`amounts` holds a pair for each axis; a negative amount crops."""
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise UnsupportedModel(f"mode={mode!r} is not supported", "pad with a constant")
    sides = np.broadcast_to(np.asarray(amounts, np.int64), (len(x.shape), 2))
    check_shape(builder.layer, (x.shape + sides.clip(0).sum(1)).tolist())
    for axis, (before, after) in enumerate((-sides).clip(0).tolist()):
        if before + after > x.shape[axis]:
            raise UnsupportedModel("it crops more than its input holds", "crop after padding")
        x = builder.slice(x, axis, range(before, x.shape[axis] - after))
    added = tuple((before, after) for before, after in sides.clip(0).tolist())
    if mode == "constant" and x.dtype == INT32 and not x.quant and x.data is None:
        for axis, pair in enumerate(added):  # `Pad` is for floats and quantised values
            borders = [np.full(with_length(x.shape, axis, n), value, INT32) for n in pair]
            first, last = ([constant(each)] if each.size else [] for each in borders)
            x = concatenate(builder, [*first, x, *last], axis)
        return x
    if mode == "constant":
        return builder.add(Pad(added, float(value)), x) if np.any(added) else x
    for axis, pair in enumerate(added):
        x = take(builder, x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))
    return x


def reduce(builder: Builder, kind: Any, x: Tensor, axes: Axes, keep: bool = False) -> Tensor:
    """`kind` is one of Reduce's, or "var", "std", "l1", "l2", "sum_square" or "log_sum_exp"."""

    def apply(function: str, operand: Tensor) -> Tensor:
        return builder.add(Unary(function), operand)

    def inner(kind: str, operand: Tensor) -> Tensor:
        return reduce(builder, kind, operand, axes, keep=True)

    match kind:
        case "var":
            y = inner("mean", apply("square", builder.binary("sub", x, inner("mean", x))))
        case "std" | "l2":
            y = apply("sqrt", inner("var" if kind == "std" else "sum_square", x))
        case "l1" | "sum_square":
            y = inner("sum", apply("abs" if kind == "l1" else "square", x))
        case "log_sum_exp":
            largest = inner("max", x)
            total = inner("sum", apply("exp", builder.binary("sub", x, largest)))
            y = builder.binary("add", apply("log", total), largest)
        case _:
            long = tuple(axis for axis in axes_of(x, axes) if x.shape[axis] != 1)
            y = builder.add(Reduce(kind, long), x) if long else x
    return y if keep else squeeze(builder, y, axes_of(x, axes))


def arg_extreme(
    builder: Builder, x: Tensor, axis: int, keep: bool, smallest: bool, last: bool = False
) -> Tensor:
    y = builder.add(ArgMax(axis_of(x, axis), smallest, last), x)
    return y if keep else squeeze(builder, y, axis)


def over_rows(builder: Builder, op: Op, x: Tensor, axes: Axes, to: Storage | None = None) -> Tensor:
    """An op that works on the last axis, applied to these axes taken as one."""
    source = axes_of(x, axes)
    end = range(len(x.shape) - len(source), len(x.shape))
    moved = move_axes(builder, x, source, end)
    rows = (*moved.shape[: end.start], math.prod(moved.shape[end.start :]))
    y = builder.add(op, builder.reshape(moved, rows), to=to)
    return move_axes(builder, builder.reshape(y, moved.shape), end, source)

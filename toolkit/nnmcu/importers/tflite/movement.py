"""Operators that move values."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from nnmcu.importers.limits import check_shape
from nnmcu.importers.tflite.call import Call, axis_of, convert, operator, unsupported
from nnmcu.ir.graph import INT32, Tensor
from nnmcu.ops import Concat, Lookup, Pad, Slice, Take, constant
from nnmcu.ops.compose import split


def take(call: Call, x: Tensor, axis: int, indices: ArrayLike) -> Tensor:
    return call.builder.add(Take(axis, tuple(np.ravel(indices).tolist())), x)


def _slice(call: Call, x: Tensor, ranges: Sequence[range]) -> Tensor:
    op = Slice(tuple(ranges))
    (shape,) = op.shapes(x.shape)
    if 0 in shape:  # only a constant can be empty
        return constant(np.zeros(shape, x.dtype), x.quant)
    return call.builder.add(op, x)


def _concatenate(call: Call, parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [convert(call.builder, x, call.to) for x in parts if x.size] or parts
    return call.builder.add(Concat(axis), *parts)


def _broadcast(call: Call, x: Tensor, shape: Sequence[int]) -> Tensor:
    if np.broadcast_shapes(x.shape, shape) != tuple(shape):
        raise ValueError(f"cannot broadcast {x.shape} to {shape}")
    if x.data is not None:
        return constant(np.broadcast_to(x.data, shape).copy(), x.quant)
    x = call.builder.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
    return _tile(call, x, [wanted // n for wanted, n in zip(shape, x.shape, strict=True)])


def _tile(call: Call, x: Tensor, repeats: Sequence[int]) -> Tensor:
    check_shape("the output", [n * times for n, times in zip(x.shape, repeats, strict=True)])
    for axis, times in enumerate(repeats):
        if times != 1:
            x = take(call, x, axis, np.tile(np.arange(x.shape[axis]), times))
    return x


@operator("TRANSPOSE")
def transpose(call: Call) -> Tensor:
    return call.builder.transpose(call.x, [axis_of(n, len(call.x.shape)) for n in call.ints(1)])


@operator("CONCATENATION")
def concatenate(call: Call) -> Tensor:
    return _concatenate(call, call.given, axis_of(call.option("Axis"), len(call.x.shape)))


@operator("PACK")
def pack(call: Call) -> Tensor:
    call.ignore("ValuesCount")
    axis = axis_of(call.option("Axis"), len(call.x.shape) + 1)
    parts = [call.builder.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in call.given]
    return _concatenate(call, parts, axis)


@operator("UNPACK")
def unpack(call: Call) -> list[Tensor]:
    call.ignore("Num")
    x, axis = call.x, axis_of(call.option("Axis"), len(call.x.shape))
    parts = _split(call, x, axis, [1] * len(call.operator.outputs))
    return [call.builder.reshape(part, x.shape[:axis] + x.shape[axis + 1 :]) for part in parts]


def _split(call: Call, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    call.ignore("NumSplits")
    if sum(lengths) != x.shape[axis] or len(lengths) != len(call.operator.outputs):
        raise ValueError(f"cannot split axis {axis} of {x.shape} as asked")
    return split(call.builder, x, axis, lengths)


@operator("SPLIT")
def split_evenly(call: Call) -> list[Tensor]:
    x, count = call.input(1), len(call.operator.outputs)
    axis = axis_of(call.ints(0)[0], len(x.shape))
    return _split(call, x, axis, [x.shape[axis] // count] * count)


@operator("SPLIT_V")
def split_by_lengths(call: Call) -> list[Tensor]:
    lengths, axis = call.ints(1), axis_of(call.ints(2)[0], len(call.x.shape))
    rest = call.x.shape[axis] - sum(lengths) - 1
    return _split(call, call.x, axis, [rest if n == -1 else n for n in lengths])


@operator("SLICE")
def slice_by_size(call: Call) -> Tensor:
    bounds = zip(call.ints(1), call.ints(2), call.x.shape, strict=True)
    ranges = [range(start, n if size == -1 else start + size) for start, size, n in bounds]
    return _slice(call, call.x, ranges)


@operator("STRIDED_SLICE")
def strided_slice(call: Call) -> Tensor:
    x, relative = call.x, call.option("Offset")
    entries = list(zip(call.ints(1), call.ints(2), call.ints(3), strict=True))
    open_start, open_stop, ellipsis, new, shrunk = (
        [call.option(f"{mask}Mask") >> index & 1 for index in range(len(entries))]
        for mask in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    )
    skipped = len(x.shape) - sum(not (a or b) for a, b in zip(ellipsis, new, strict=True))
    ranges: list[range] = []
    shape: list[int] = []
    for index, (start, stop, step) in enumerate(entries):
        if ellipsis[index]:
            whole = x.shape[len(ranges) :][:skipped]
            ranges, shape = [*ranges, *map(range, whole)], [*shape, *whole]
        elif new[index]:
            shape.append(1)
        elif shrunk[index]:
            only = 0 if open_start[index] else range(x.shape[len(ranges)])[start]
            ranges.append(range(only, only + 1))
        else:
            first = None if open_start[index] else start
            end = None if open_stop[index] else stop + relative * start
            ranges.append(range(x.shape[len(ranges)])[first:end:step])
            shape.append(len(ranges[-1]))
    rest = x.shape[len(ranges) :]
    return call.builder.reshape(_slice(call, x, [*ranges, *map(range, rest)]), [*shape, *rest])


@operator("REVERSE_V2")
def reverse(call: Call) -> Tensor:
    x = call.x
    for axis in {axis_of(axis, len(x.shape)) for axis in call.ints(1)}:
        x = call.builder.slice(x, axis, range(x.shape[axis])[::-1])
    return x


@operator("DYNAMIC_UPDATE_SLICE")
def update_slice(call: Call) -> Tensor:
    x, update = call.x, call.input(1)
    axes = [axis for axis, n in enumerate(x.shape) if update.shape[axis] != n]
    if len(axes) > 1:
        raise unsupported("an update that is partial along several axes")
    axis = max(axes, default=0)
    start = int(np.clip(call.ints(2)[axis], 0, x.shape[axis] - update.shape[axis]))
    kept = range(start), range(start + update.shape[axis], x.shape[axis])
    before, after = ([call.builder.slice(x, axis, part)] if part else [] for part in kept)
    return _concatenate(call, [*before, update, *after], axis)


@operator("PAD", "PADV2")
def pad(call: Call) -> Tensor:
    value = call.input(2).to_real(call.array(2)).item() if call.optional(2) else 0.0
    amounts = tuple((before, after) for before, after in call.array(1).tolist())
    x = call.x if call.x.quant else call.real(call.x)
    return call.builder.add(Pad(amounts, float(value)), x)


@operator("MIRROR_PAD")
def mirror_pad(call: Call) -> Tensor:
    x, mode = call.x, ("reflect", "symmetric")[call.option("Mode")]
    for axis, sides in enumerate(call.array(1).tolist()):
        if max(sides) > x.shape[axis]:
            raise ValueError(f"the padding {sides} is longer than the input")
        if any(sides):
            x = take(call, x, axis, np.pad(np.arange(x.shape[axis]), sides, mode))  # type: ignore[call-overload]
    return x


@operator("TILE")
def tile(call: Call) -> Tensor:
    return _tile(call, call.x, call.ints(1))


@operator("BROADCAST_TO")
def broadcast_to(call: Call) -> Tensor:
    return _broadcast(call, call.x, call.shape(1))


@operator("FILL")
def fill(call: Call) -> Tensor:
    return _broadcast(call, call.input(1), call.shape(0))


@operator("GATHER", "EMBEDDING_LOOKUP")
def gather(call: Call) -> Tensor:
    x, indices = call.given if call.kind == "GATHER" else call.given[::-1]
    axis = axis_of(call.option("Axis"), len(x.shape))
    if indices.data is not None:
        y = take(call, x, axis, indices.data)
        return call.builder.reshape(y, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    if x.data is None or axis:
        raise unsupported("an index that depends on the data, except into a constant table's rows,")
    return call.builder.add(Lookup(), x, convert(call.builder, indices, (INT32, None)))


@operator("GATHER_ND")
def gather_nd(call: Call) -> Tensor:
    x, indices = call.x, call.array(1)
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    rows = np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), indexed)
    y = take(call, call.builder.reshape(x, (math.prod(indexed), *rest)), 0, rows)
    return call.builder.reshape(y, indices.shape[:-1] + rest)

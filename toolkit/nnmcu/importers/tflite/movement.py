"""Operators that move values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnmcu.importers import arrays
from nnmcu.importers.arrays import axes_of, axis_of
from nnmcu.importers.operators import ANY
from nnmcu.importers.tflite.call import OPERATORS, Call, convert, nearest
from nnmcu.ir.graph import INT32, Tensor
from nnmcu.ops import Gather, Slice, constant
from nnmcu.ops.compose import split


def _concatenate(call: Call, parts: Sequence[Tensor], axis: int) -> Tensor:
    parts = [nearest(call.builder, x, call.to) for x in parts]
    return arrays.concatenate(call.builder, parts, axis)


@OPERATORS.define("TRANSPOSE")
def transpose(call: Call) -> Tensor:
    return call.builder.transpose(call.x, [axis_of(call.x, axis) for axis in call.ints(1)])


@OPERATORS.define("CONCATENATION")
def concatenate(call: Call) -> Tensor:
    return _concatenate(call, call.given, call.option("Axis"))


@OPERATORS.define("PACK", ValuesCount=ANY)
def pack(call: Call) -> Tensor:
    axis = call.option("Axis")
    return _concatenate(call, [arrays.expand_dims(call.builder, x, axis) for x in call.given], axis)


def _split(call: Call, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    if sum(lengths) != x.shape[axis] or len(lengths) != len(call.operator.outputs):
        raise ValueError(f"cannot split axis {axis} of {x.shape} as asked")
    return split(call.builder, x, axis, lengths)


@OPERATORS.define("UNPACK", Num=ANY)
def unpack(call: Call) -> list[Tensor]:
    axis = call.option("Axis")
    parts = _split(call, call.x, axis, [1] * len(call.operator.outputs))
    return [arrays.squeeze(call.builder, part, axis) for part in parts]


@OPERATORS.define("SPLIT", NumSplits=ANY)
def split_evenly(call: Call) -> list[Tensor]:
    (axis,), x, count = call.ints(0), call.input(1), len(call.operator.outputs)
    return _split(call, x, axis, [x.shape[axis] // count] * count)


@OPERATORS.define("SPLIT_V", NumSplits=ANY)
def split_by_lengths(call: Call) -> list[Tensor]:
    lengths, (axis,) = call.ints(1), call.ints(2)
    rest = call.x.shape[axis] - sum(lengths) - 1
    return _split(call, call.x, axis, [rest if n == -1 else n for n in lengths])


@OPERATORS.define("SLICE")
def slice_by_size(call: Call) -> Tensor:
    x, bounds = call.x, zip(call.ints(1), call.ints(2), call.x.shape, strict=True)
    op = Slice(tuple(range(start, n if size == -1 else start + size) for start, size, n in bounds))
    (shape,) = op.shapes(x.shape)
    if 0 in shape:  # only a constant can be empty
        return constant(np.zeros(shape, x.dtype), x.quant)
    return call.builder.add(op, x)


@OPERATORS.define("STRIDED_SLICE")
def strided_slice(call: Call) -> Tensor:
    masks = {
        name: call.option(f"{name}Mask")
        for name in ("Begin", "End", "Ellipsis", "NewAxis", "ShrinkAxis")
    }
    relative, key = call.option("Offset"), list[Any]()
    for bit, (start, stop, step) in enumerate(zip(*map(call.ints, (1, 2, 3)), strict=True)):
        flags = {name for name, mask in masks.items() if mask >> bit & 1}
        first = None if "Begin" in flags else start
        end = None if "End" in flags else stop + relative * start
        if flags & {"Ellipsis", "NewAxis"}:
            key.append(... if "Ellipsis" in flags else None)
        else:
            key.append((first or 0) if "ShrinkAxis" in flags else slice(first, end, step))
    return arrays.index(call.builder, call.x, key)


@OPERATORS.define("REVERSE_V2")
def reverse(call: Call) -> Tensor:
    x = call.x
    for axis in axes_of(x, call.ints(1)):
        x = arrays.cut(call.builder, x, axis, slice(None, None, -1))
    return x


@OPERATORS.define("DYNAMIC_UPDATE_SLICE")
def update_slice(call: Call) -> Tensor:
    x, update = (nearest(call.builder, each, call.to) for each in call.given[:2])
    room = np.subtract(x.shape, update.shape)
    if len(x.shape) != len(update.shape) or (room < 0).any():
        raise ValueError(f"an update {update.shape} does not fit in {x.shape}")
    return arrays.overwritten(call.builder, x, update, np.clip(call.ints(2), 0, room).tolist())


@OPERATORS.define("PAD PADV2")
def pad(call: Call) -> Tensor:
    x, value = call.x, 0.0
    is_plain = x.dtype == INT32 and not x.quant and x.data is None
    if call.optional(2):
        value = (call.array(2) if is_plain else call.input(2).to_real(call.array(2))).item()
    x = x if x.quant or is_plain else call.real(x)
    return arrays.pad(call.builder, x, call.array(1), value=value)


@OPERATORS.define("MIRROR_PAD")
def mirror_pad(call: Call) -> Tensor:
    mode = ("reflect", "symmetric")[call.option("Mode")]
    return arrays.pad(call.builder, call.x, call.array(1), mode)


@OPERATORS.define("TILE")
def tile(call: Call) -> Tensor:
    return arrays.tile(call.builder, call.x, call.ints(1))


@OPERATORS.define("BROADCAST_TO")
def broadcast_to(call: Call) -> Tensor:
    return arrays.broadcast(call.builder, call.x, call.shape(1))


@OPERATORS.define("FILL")
def fill(call: Call) -> Tensor:
    return arrays.broadcast(call.builder, call.input(1), call.shape(0))


@OPERATORS.define("GATHER EMBEDDING_LOOKUP")
def gather(call: Call) -> Tensor:
    x, indices = call.given if call.kind == "GATHER" else call.given[::-1]
    builder, batch_axes = call.builder, call.option("BatchDims")
    if indices.data is None:
        indices = convert(builder, indices, (INT32, None))
    if not batch_axes:
        return arrays.take(builder, x, call.option("Axis"), indices)
    axis = axis_of(x, call.option("Axis"))
    if batch_axes < 0:
        batch_axes += len(indices.shape)
    rows = builder.add(Gather(batch_axes), arrays.move_axes(builder, x, axis, batch_axes), indices)
    own = range(batch_axes, len(indices.shape))
    return arrays.move_axes(builder, rows, own, range(axis, axis + len(own)))


@OPERATORS.define("TOPK_V2")
def top_k(call: Call) -> list[Tensor]:
    (count,) = call.ints(1)
    return arrays.top_k(call.builder, call.x, -1, count)


@OPERATORS.define("GATHER_ND")
def gather_nd(call: Call) -> Tensor:
    return arrays.take_nd(call.builder, call.x, call.input(1))

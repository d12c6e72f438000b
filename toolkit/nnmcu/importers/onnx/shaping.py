"""Operators that move values."""

import math
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, spatial
from nnmcu.importers.arrays import known
from nnmcu.importers.limits import check_shape
from nnmcu.importers.onnx.call import OPERATORS, Call, numbers
from nnmcu.importers.onnx.files import on_device
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import FLOAT32, INT32, Array, Tensor
from nnmcu.ops import Convert, compose


@OPERATORS.define("Identity")
def identity(call: Call, x: Tensor) -> Tensor:
    return x


@OPERATORS.define("Dropout", seed=ANY)
def dropout(
    call: Call, x: Tensor, ratio: Any = None, training_mode: Tensor | None = None
) -> Tensor:
    if any(numbers(training_mode, "mode")):
        raise UnsupportedModel("it is in training mode", "call model.eval() before the export")
    return x


@OPERATORS.define("Reshape")
def reshape(call: Call, x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    lengths = enumerate(numbers(shape, "shape"))
    return call.builder.reshape(x, [n if n or allowzero else x.shape[axis] for axis, n in lengths])


@OPERATORS.define("Flatten")
def flatten(call: Call, x: Tensor, *, axis: int = 1) -> Tensor:
    return call.builder.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@OPERATORS.define("Squeeze")
def squeeze(call: Call, x: Tensor, axes: Any = None) -> Tensor:
    return arrays.squeeze(call.builder, x, numbers(axes, "axes") or None)


@OPERATORS.define("Unsqueeze")
def unsqueeze(call: Call, x: Tensor, axes: Any) -> Tensor:
    return arrays.expand_dims(call.builder, x, numbers(axes, "axes"))


@OPERATORS.define("Transpose")
def transpose(call: Call, x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return call.builder.transpose(x, perm or range(len(x.shape))[::-1])


@OPERATORS.define("Concat")
def concat(call: Call, *parts: Tensor, axis: int) -> Tensor:
    if any(x.data is None and not x.quant and x.dtype in (FLOAT32, INT32) for x in parts):
        parts = tuple(functions.same_type(call.builder, *parts))  # constants may be int64 or bool
    return arrays.concatenate(call.builder, parts, axis)


@OPERATORS.define("Split", num_outputs=ANY)
def divide(call: Call, x: Tensor, split: Any = None, *, axis: int = 0) -> list[Tensor]:
    count, length = len(call.node.output), x.shape[axis]
    each = -(-length // count)
    lengths = numbers(split, "lengths") or [each] * (count - 1) + [length - each * (count - 1)]
    return compose.split(call.builder, x, axis, lengths)


@OPERATORS.define("Slice")
def cut(
    call: Call, x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None
) -> Tensor:
    first, last = numbers(starts, "starts"), numbers(ends, "ends")
    which = numbers(axes, "axes") or range(len(first))
    strides = numbers(steps, "steps") or [1] * len(first)
    for axis, start, end, step in zip(which, first, last, strides, strict=True):
        x = arrays.cut(call.builder, x, axis, slice(max(start, -x.shape[axis]), end, step))
    return x


@OPERATORS.define("ReverseSequence")
def reverse_sequence(
    call: Call, x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0
) -> Tensor:
    parts = []
    for index, length in enumerate(numbers(lengths, "lengths")):
        one = arrays.cut(call.builder, x, batch_axis, slice(index, index + 1))
        order = [*range(x.shape[time_axis])[:length][::-1], *range(length, x.shape[time_axis])]
        parts.append(arrays.take(call.builder, one, time_axis, order))
    return call.builder.reshape(arrays.concatenate(call.builder, parts, batch_axis), x.shape)


@OPERATORS.define("Gather")
def gather(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return arrays.take(call.builder, _table(x, indices), axis, indices)


@OPERATORS.define("GatherElements")
def gather_elements(call: Call, x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return arrays.take_along(call.builder, _table(x, indices), axis, indices)


def _table(x: Tensor, indices: Tensor) -> Tensor:
    """A constant that is read at run time must have a type that the device holds."""
    if indices.data is not None:
        return x
    if indices.dtype != INT32:
        raise ValueError(f"its indices are {indices.dtype}")
    return on_device(x)


@OPERATORS.define("TopK", sorted=ANY)
def top_k(call: Call, x: Tensor, k: Any, *, axis: int = -1, largest: int = 1) -> list[Tensor]:
    (count,) = numbers(k, "count")
    return arrays.top_k(call.builder, x, axis, count, smallest=not largest)


@OPERATORS.define("GatherND", batch_dims=0)
def gather_nd(call: Call, x: Tensor, indices: Tensor) -> Tensor:
    return arrays.take_nd(call.builder, x, indices)


@OPERATORS.define("ScatterND", reduction="none")
def scatter_nd(call: Call, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """PyTorch writes `x[a:b] = y` so, with an index for each value. Such a block needs none."""
    written = np.full(x.shape, -1)
    key = tuple(np.moveaxis(known(indices, "indices"), -1, 0))
    written[key] = np.arange(updates.size).reshape(updates.shape)
    if not updates.size:
        return x
    box = tuple(slice(int(each.min()), int(each.max()) + 1) for each in np.nonzero(written >= 0))
    if np.array_equal(written[box].ravel(), np.arange(updates.size)):
        block = call.builder.reshape(updates, written[box].shape)
        return arrays.overwritten(call.builder, x, block, [each.start for each in box])
    return arrays.pick(
        call.builder,
        [x, updates],
        lambda old, new: np.where(written < 0, old, new.ravel()[written]),
    )


@OPERATORS.define("Expand")
def expand(call: Call, x: Tensor, shape: Tensor) -> Tensor:
    y = arrays.broadcast(call.builder, x, numbers(shape, "shape"))
    call.importer.expanded[y] = x
    return y


@OPERATORS.define("Tile")
def tile(call: Call, x: Tensor, repeats: Tensor) -> Tensor:
    return arrays.tile(call.builder, x, numbers(repeats, "repeats"))


@OPERATORS.define("Pad")
def pad(
    call: Call, x: Tensor, pads: Any, value: Any = None, axes: Any = None, *, mode: str = "constant"
) -> Tensor:
    amounts = np.zeros((len(x.shape), 2), np.int64)
    amounts[numbers(axes, "axes") or slice(None)] = np.reshape(numbers(pads, "pads"), (2, -1)).T
    if mode == "constant" and x.data is None and x.dtype != FLOAT32 and not x.quant:
        raise UnsupportedModel("it pads integers at run time", "cast them to float first")
    fill = x.to_real(np.array(numbers(value, "value") or [0]))
    return arrays.pad(call.builder, x, amounts, mode, fill.item())


@OPERATORS.define("DepthToSpace")
def depth_to_space(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    builder, (batch, _, height, width), side = call.builder, x.shape, blocksize
    channels = {"DCR": (side, side, -1), "CRD": (-1, side, side)}[mode]
    order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
    y = builder.transpose(builder.reshape(x, (batch, *channels, height, width)), order)
    return builder.reshape(y, (batch, -1, height * side, width * side))


@OPERATORS.define("SpaceToDepth")
def space_to_depth(call: Call, x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    builder, (batch, channels, height, width), side = call.builder, x.shape, blocksize
    y = builder.reshape(x, (batch, channels, height // side, side, width // side, side))
    y = builder.transpose(y, {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode])
    return builder.reshape(y, (batch, -1, height // side, width // side))


@OPERATORS.define(
    "Resize Upsample",
    antialias=0,
    keep_aspect_ratio_policy="stretch",
    # These bear only on the modes that are refused.
    **dict.fromkeys(("cubic_coeff_a", "exclude_outside", "extrapolation_value"), ANY),
)
def resize(
    call: Call,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Any = None,
    sizes: Tensor | None = None,
    *,
    axes: list[int] | None = None,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    if mode != "nearest" and (mode != "linear" or not (x.dtype == FLOAT32 or x.quant)):
        raise UnsupportedModel(
            f"mode={mode!r} on {x.dtype} is not supported", "use nearest or linear"
        )
    if call.opset < 11:
        scales, coordinate_transformation_mode, nearest_mode = scales or roi, "asymmetric", "floor"
    lengths, stored = numbers(sizes, "sizes"), (x.dtype, x.quant)
    if blends_integers := mode == "linear" and x.quant:
        x = call.builder.add(Convert(), x, to=(FLOAT32, None))
    for axis, given in zip(
        axes or range(len(x.shape)), lengths or numbers(scales, "scales"), strict=True
    ):
        old = x.shape[axis]
        scale = np.float32(given / old if lengths else given)
        new = given if lengths else int(old * scale)
        check_shape(call.builder.layer, [new])
        at = _positions(coordinate_transformation_mode, old, new, scale)
        if mode == "nearest":
            at = _ROUNDINGS[nearest_mode](at)
        x = spatial.resample(call.builder, x, axis, at)
    return call.builder.add(Convert(), x, to=stored) if blends_integers else x


_ROUNDINGS = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": lambda at: np.floor(at),
    "ceil": lambda at: np.ceil(at),
}


def _positions(mode: str, old: int, new: int, scale: np.float32) -> Array:
    """Where each output lies in the input. Float32 breaks ties as ONNX Runtime does."""
    outputs = np.arange(new, dtype=np.float32)
    centres: Array = (outputs + 0.5) / scale - 0.5
    match mode:
        case "asymmetric":
            return outputs / scale
        case "half_pixel" | "pytorch_half_pixel":
            return centres if new > 1 or mode == "half_pixel" else outputs
        case "half_pixel_symmetric":
            return np.asarray(centres + old / 2 * (1 - new / (old * scale)))
        case "tf_half_pixel_for_nn":
            return (outputs + 0.5) / scale
        case "align_corners" if math.isclose(old * scale, new, rel_tol=1e-5):
            return outputs * (old - 1) / max(new - 1, 1)
    raise UnsupportedModel(  # with other scales, runtimes disagree about aligned corners
        f"coordinate_transformation_mode={mode!r} with the scale {scale:g} is not supported",
        hint="give the output's size, and use half_pixel, asymmetric or align_corners",
    )

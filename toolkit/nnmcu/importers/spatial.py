"""Convolution, pooling and resizing over one or two spatial axes, with channels first or last."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.arrays import along, move_axes, take
from nnmcu.importers.limits import check_shape
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Builder, Conv, Window
from nnmcu.ops.weighted import learned_parts
from nnmcu.ops.window import Pair


def pair(values: int | Sequence[int], rank: int, height: Any = 1) -> Pair:
    """A setting for each of `rank` spatial axes as (height, width). One axis is a width."""
    each = [values] * rank if isinstance(values, int) else list(values)
    if len(each) != rank or rank not in (1, 2):
        raise ValueError(f"it needs one or two spatial axes, and has {values} for {rank} of them")
    return [height, *each][-2], each[-1]


def window(rank: int, size: Any, stride: Any = 1, dilation: Any = 1) -> Window:
    made = Window(pair(size, rank), pair(stride, rank), pair(dilation, rank))
    if not all(type(n) is int and n >= 1 for n in made.size + made.stride + made.dilation):
        raise ValueError(
            f"a window of size {size}, stride {stride} and dilation {dilation} is void"
        )
    check_shape("a window", [made.reach(0, 2), made.reach(1, 2)])
    return made


def on_image(
    builder: Builder, x: Tensor, channels_first: bool, build: Callable[[Tensor], Tensor]
) -> Tensor:
    """Calls `build` on `x` as [batch, height, width, channels], and restores the layout of `x`."""
    if len(x.shape) not in (3, 4):
        raise UnsupportedModel(
            f"it needs one or two spatial axes, and its input has the shape {x.shape}",
            hint="fold the third axis into the channels or the batch",
        )
    if channels_first:
        y = on_image(builder, move_axes(builder, x, 1, -1), False, build)
        return move_axes(builder, y, -1, 1)
    if len(x.shape) == 4:
        return build(x)
    y = build(builder.reshape(x, (x.shape[0], 1, *x.shape[1:])))
    return builder.reshape(y, (y.shape[0], *y.shape[2:]))


def convolution(weights: Array, bias: Array | None, geometry: Window) -> Conv:
    """From weights [outputs, (height,) width, inputs]."""
    kernel = weights.reshape(len(weights), *geometry.size, weights.shape[-1])
    offsets = np.zeros(len(weights)) if bias is None else bias
    return Conv(
        weights=np.ascontiguousarray(kernel, np.float32),
        bias=offsets.astype(np.float32),
        window=geometry,
        learned=learned_parts(bias is not None),
    )


def padded(geometry: Window, before: Sequence[int], after: Sequence[int]) -> Window:
    """With this padding for (height, width)."""
    made = replace(geometry, padding=((before[0], after[0]), (before[1], after[1])))
    check_shape("a window", [sum(sides) + 1 for sides in made.padding])
    return made


def resample(builder: Builder, x: Tensor, axis: int, positions: Array) -> Tensor:
    """The values at these positions on an axis, on straight lines between whole positions."""
    inside = np.clip(positions, 0, x.shape[axis] - 1)
    below = np.floor(inside).astype(np.int64)
    low = take(builder, x, axis, below)
    if np.array_equal(inside, below):
        return low
    high = take(builder, x, axis, np.ceil(inside).astype(np.int64))
    share = along(low, axis, inside - below)
    parts = builder.binary("mul", low, 1 - share), builder.binary("mul", high, share)
    return builder.binary("add", *parts)

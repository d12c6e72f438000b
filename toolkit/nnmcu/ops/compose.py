"""Layers that several file formats have, composed of primitives. All keep integers exact."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.ir.graph import Array, DType, Quant, Tensor
from nnmcu.ops.builder import Builder
from nnmcu.ops.movement import Concat
from nnmcu.ops.weighted import Conv, Depthwise, Phases
from nnmcu.ops.window import Pair, Window

Storage = tuple[DType, Quant | None]


def grouped_convolution(builder: Builder, op: Conv, x: Tensor, to: Storage | None = None) -> Tensor:
    """A convolution whose weights may span only a group of the input's channels."""
    depth = op.weights.shape[3]
    groups = x.shape[-1] // depth
    if groups <= 1 or x.shape[-1] % depth or op.channels % groups:
        return builder.add(op, x, to=to)
    if depth == 1:
        fields = op.arguments(op.weights[..., 0])
        return builder.add(Depthwise(**fields), x, to=to)
    width = op.channels // groups
    parts = [
        builder.add(
            op.select(slice(group * width, (group + 1) * width)),
            builder.slice(x, 3, range(group * depth, (group + 1) * depth)),
            to=to,
        )
        for group in range(groups)
    ]
    return builder.add(Concat(3), *parts)


def transposed_convolution(
    builder: Builder, op: Conv, x: Tensor, size: Pair, to: Storage | None = None
) -> Tensor:
    """Input pixel i adds its products to the outputs at i * stride + tap * dilation - padding.

    `size` is the output's height and width; only the window's leading padding matters. Each
    remainder of an output position by the stride is an ordinary convolution with some of the
    taps, so all run as one with more channels, which are then interleaved.
    """
    window, channels = op.window, op.channels
    if min(*size, *window.stride, *window.dilation) < 1 or np.min(window.padding) < 0:
        raise UnsupportedModel(f"{builder.layer}: {window} cannot give an output of size {size}")
    taps = [-(-window.span(axis) // window.stride[axis]) for axis in (0, 1)]
    (tall, wide), (down, across) = taps, window.stride
    origin = np.repeat(np.arange(channels), down * across)
    order, is_grouped = np.arange(len(origin)), x.shape[-1] != op.weights.shape[3]
    if not is_grouped:  # put the phases first, and channels last
        order = np.argsort(order % (down * across), kind="stable")

    def by_phase(values: Array) -> Array:
        spread = np.zeros((channels, tall * down, wide * across, values.shape[3]), values.dtype)
        rows, columns = (slice(0, window.span(axis), window.dilation[axis]) for axis in (0, 1))
        spread[:, rows, columns] = values
        phases = spread.reshape(channels, tall, down, wide, across, -1)[:, ::-1, :, ::-1]
        return phases.transpose(0, 2, 4, 1, 3, 5).reshape(len(origin), tall, wide, -1)[order]

    padding, kept = [], []
    for axis in (0, 1):
        stride, start = window.stride[axis], window.padding[axis][0]
        skipped = min(start // stride, taps[axis] - 1)
        last = (start + size[axis] - 1) // stride
        padding.append((taps[axis] - 1 - skipped, max(last + 1 - x.shape[1 + axis], 0)))
        kept.append(range(start - skipped * stride, start - skipped * stride + size[axis]))
    plain = Window((tall, wide), padding=(padding[0], padding[1]))
    phased = replace(op.select(origin[order]), weights=by_phase(op.weights), window=plain)
    if is_grouped:
        phased = replace(phased, learned=())
    else:
        is_tap = by_phase(np.ones(op.weights.shape, bool))
        phased = replace(phased, phases=Phases(is_tap, tuple(origin[order].tolist())))
    y = grouped_convolution(builder, phased, x, to)

    batch, height, width, _ = y.shape
    if not is_grouped:
        y = builder.reshape(y, (batch, height, width, down, across, channels))
        y = builder.transpose(y, (0, 1, 3, 2, 4, 5))
    else:
        y = builder.reshape(y, (batch, height, width, channels, down, across))
        y = builder.transpose(y, (0, 1, 4, 2, 5, 3))
    y = builder.reshape(y, (batch, height * down, width * across, channels))
    return builder.slice(builder.slice(y, 1, kept[0]), 2, kept[1])


def split(builder: Builder, x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    ends = np.cumsum(lengths).tolist()
    return [
        builder.slice(x, axis, range(end - n, end)) for n, end in zip(lengths, ends, strict=True)
    ]

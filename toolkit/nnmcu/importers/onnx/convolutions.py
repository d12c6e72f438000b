"""Convolution and pooling. Each is built channels last, between two transpositions."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, spatial
from nnmcu.importers.arrays import known
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import FLOAT32, Tensor
from nnmcu.ops import Pool, Window
from nnmcu.ops.compose import grouped_convolution, transposed_convolution
from nnmcu.ops.window import NO_PADDING


def _padded(window: Window, rank: int, image: Tensor, auto_pad: str, pads: Any) -> Window:
    if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
        before, after = zip(*window.same(*image.shape[1:3]).padding, strict=True)
        return spatial.padded(
            window, *((before, after) if "UPPER" in auto_pad else (after, before))
        )
    if auto_pad not in ("NOTSET", "VALID", ""):
        raise ValueError(f"auto_pad={auto_pad!r}")
    sides = (pads[:rank], pads[rank:]) if pads and auto_pad != "VALID" else (0, 0)
    return spatial.padded(window, *(spatial.pair(each, rank, 0) for each in sides))


@OPERATORS.define("Conv", kernel_shape=ANY)
def convolution(
    call: Call,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = 1,
    group: int = 1,
    pads: Any = None,
    strides: Any = 1,
) -> Tensor:
    def build(image: Tensor) -> Tensor:
        rank = len(x.shape) - 2
        if w.shape[1] * group != x.shape[1]:
            raise ValueError(f"weights {w.shape} in {group} groups do not suit the input {x.shape}")
        window = spatial.window(rank, w.shape[2:], strides, dilations)
        window = _padded(window, rank, image, auto_pad, pads)
        weights = np.moveaxis(known(w, "weights"), 1, -1)
        op = spatial.convolution(weights, known(b, "bias") if b else None, window)
        return grouped_convolution(call.builder, op, image)

    return spatial.on_image(call.builder, x, True, build)


@OPERATORS.define("ConvTranspose", kernel_shape=ANY)
def transposed(
    call: Call,
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Any = 1,
    group: int = 1,
    output_padding: Any = 0,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = 1,
) -> Tensor:
    def build(image: Tensor) -> Tensor:
        rank = len(x.shape) - 2
        window = spatial.window(rank, w.shape[2:], strides, dilations)
        whole = np.array([window.reach(axis, image.shape[1 + axis]) for axis in (0, 1)])
        whole += spatial.pair(output_padding, rank, 0)
        if output_shape or auto_pad.startswith("SAME"):
            stretched = np.multiply(image.shape[1:3], window.stride)
            size = np.array(spatial.pair(output_shape[-rank:], rank)) if output_shape else stretched
            spare = (whole - size).clip(0)
            before = spare // 2 if auto_pad == "SAME_UPPER" else spare - spare // 2
        else:
            before, after = np.transpose(_padded(window, rank, image, auto_pad, pads).padding)
            size = whole - before - after
        grouped = known(w, "weights").reshape(group, x.shape[1] // group, *w.shape[1:])
        weights = np.moveaxis(grouped, 1, -1).reshape(-1, *window.size, grouped.shape[1])
        window = spatial.padded(window, before.tolist(), (0, 0))
        op = spatial.convolution(weights, known(b, "bias") if b else None, window)
        return transposed_convolution(call.builder, op, image, spatial.pair(size.tolist(), 2))

    return spatial.on_image(call.builder, x, True, build)


@OPERATORS.define("MaxPool AveragePool", storage_order=ANY)  # the order of indices, never given
def pool(
    call: Call,
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = 1,
    pads: Any = None,
    strides: Any = 1,
) -> Tensor:
    def build(image: Tensor) -> Tensor:
        rank = len(x.shape) - 2
        window = spatial.window(rank, kernel_shape, strides, dilations)
        window = _padded(window, rank, image, auto_pad, pads)
        counted = window.padding if count_include_pad else NO_PADDING
        op = Pool("average", _rounded_up(window, image) if ceil_mode else window, counted)
        return call.builder.add(replace(op, kind="max") if "Max" in call.kind else op, image)

    if x.dtype != FLOAT32 and not x.quant:
        raise UnsupportedModel("it pools integers that have no scale", "cast them to float first")
    return spatial.on_image(call.builder, x, True, build)


def _rounded_up(window: Window, image: Tensor) -> Window:
    """With the padding for a last, partial window, unless that would start beyond the input."""
    ends = []
    for axis, (before, after) in enumerate(window.padding):
        length, stride = before + image.shape[1 + axis], window.stride[axis]
        steps = -(-(length + after - window.span(axis)) // stride)
        outputs = steps + (steps * stride < length)
        ends.append(max(window.reach(axis, outputs) - length, 0))
    return spatial.padded(window, [sides[0] for sides in window.padding], ends)


@OPERATORS.define("LpPool", p=2)
def norm_pool(
    call: Call, x: Tensor, *, kernel_shape: list[int], pads: Any = None, strides: Any = 1
) -> Tensor:
    squares = functions.unary(call.builder, "square", x)
    mean = pool(
        call, squares, kernel_shape=kernel_shape, count_include_pad=1, pads=pads, strides=strides
    )
    total = functions.affine(call.builder, mean, float(np.prod(kernel_shape)))
    return functions.unary(call.builder, "sqrt", total)


@OPERATORS.define("GlobalAveragePool GlobalMaxPool")
def global_pool(call: Call, x: Tensor) -> Tensor:
    kind = "max" if "Max" in call.kind else "mean"
    return arrays.reduce(call.builder, kind, x, range(2, len(x.shape)), keep=True)

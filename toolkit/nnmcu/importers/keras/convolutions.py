"""Convolution and pooling layers."""

from dataclasses import replace
from typing import Any

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, spatial
from nnmcu.importers.keras.activations import activated
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Pool, Window
from nnmcu.ops.compose import grouped_convolution, transposed_convolution


def channels_first(data_format: str | None) -> bool:
    if data_format not in (None, "channels_last", "channels_first"):
        raise ValueError(f"data_format={data_format!r}")
    return data_format == "channels_first"


def spatial_axes(x: Tensor, data_format: str | None) -> range:
    return range(2, len(x.shape)) if channels_first(data_format) else range(1, len(x.shape) - 1)


def padded(window: Window, padding: str, image: Tensor) -> Window:
    match padding.lower():
        case "valid":
            return window
        case "same":
            return window.same(*image.shape[1:3])
        case "causal":
            return spatial.padded(window, (0, window.span(1) - 1), (0, 0))
    raise ValueError(f"padding={padding!r}")


@LAYERS.define(
    "Conv1D Conv2D DepthwiseConv1D DepthwiseConv2D SeparableConv1D SeparableConv2D",
    lora_rank=ANY,
    lora_alpha=ANY,
)
def convolution(
    layer: Layer,
    x: Tensor,
    *,
    kernel_size: list[int],
    strides: Any,
    padding: str,
    filters: int | None = None,
    depth_multiplier: int | None = None,
    dilation_rate: Any = 1,
    groups: int = 1,
    data_format: str | None = None,
    activation: Any = None,
    use_bias: bool = True,
) -> Tensor:
    builder = layer.builder

    def build(image: Tensor) -> Tensor:
        window = spatial.window(len(x.shape) - 2, kernel_size, strides, dilation_rate)
        window, channels = padded(window, padding, image), image.shape[-1]
        if depth_multiplier:
            kernel = layer.weight(*kernel_size, channels, depth_multiplier)
            kernel = kernel.reshape(*window.size, 1, -1)
            if filters:  # separable
                op = spatial.convolution(kernel.transpose(3, 0, 1, 2), None, window)
                image, window = grouped_convolution(builder, op, image), Window((1, 1))
                kernel = layer.weight(*[1] * len(kernel_size), op.channels, filters)
        else:
            kernel = layer.weight(*kernel_size, channels // groups, filters or 0)
        weights = kernel.reshape(*window.size, *kernel.shape[-2:]).transpose(3, 0, 1, 2)
        bias = layer.bias(use_bias, len(weights))
        return grouped_convolution(builder, spatial.convolution(weights, bias, window), image)

    y = spatial.on_image(builder, x, channels_first(data_format), build)
    return activated(layer, y, activation)


@LAYERS.define("Conv1DTranspose Conv2DTranspose", groups=1)
def transposed(
    layer: Layer,
    x: Tensor,
    *,
    filters: int,
    kernel_size: list[int],
    strides: Any,
    padding: str,
    output_padding: Any = None,
    dilation_rate: Any = 1,
    data_format: str | None = None,
    activation: Any = None,
    use_bias: bool = True,
) -> Tensor:
    def build(image: Tensor) -> Tensor:
        rank, same = len(x.shape) - 2, {"valid": False, "same": True}[padding.lower()]
        window = spatial.window(rank, kernel_size, strides, dilation_rate)
        size, cropped = [], []
        for axis, length in enumerate(image.shape[1:3]):
            span, stride = window.span(axis), window.stride[axis]
            if output_padding is None:
                last = stride if same else max(span, stride)
            else:
                last = (span % 2 if same else span) + spatial.pair(output_padding, rank, 0)[axis]
            size.append((length - 1) * stride + last)
            cropped.append(max(span - last, 0) // 2)
        kernel = layer.weight(*kernel_size, filters, image.shape[-1])
        weights = kernel.reshape(*window.size, filters, -1).transpose(2, 0, 1, 3)
        bias = layer.bias(use_bias, filters)
        op = spatial.convolution(weights, bias, spatial.padded(window, cropped, (0, 0)))
        return transposed_convolution(layer.builder, op, image, (size[0], size[1]))

    y = spatial.on_image(layer.builder, x, channels_first(data_format), build)
    return activated(layer, y, activation)


@LAYERS.define(
    "MaxPooling1D MaxPooling2D AveragePooling1D AveragePooling2D ops.MaxPool ops.AveragePool"
)
def pooling(
    layer: Layer,
    x: Tensor,
    *,
    pool_size: Any,
    strides: Any = None,
    padding: str = "valid",
    data_format: str | None = None,
) -> Tensor:
    def build(image: Tensor) -> Tensor:
        window = spatial.window(len(x.shape) - 2, pool_size, strides or pool_size)
        op = Pool("max", padded(window, padding, image))
        return layer.builder.add(
            op if "Max" in layer.spec.kind else replace(op, kind="average"), image
        )

    return spatial.on_image(layer.builder, x, channels_first(data_format), build)


@LAYERS.define(
    "AdaptiveMaxPooling1D AdaptiveMaxPooling2D AdaptiveAveragePooling1D AdaptiveAveragePooling2D"
)
def adaptive_pooling(
    layer: Layer, x: Tensor, *, output_size: Any, data_format: str | None = None
) -> Tensor:
    lengths = [x.shape[axis] for axis in spatial_axes(x, data_format)]
    wanted = spatial.pair(output_size, len(lengths))[-len(lengths) :]
    if any(length % count for length, count in zip(lengths, wanted, strict=True)):
        raise UnsupportedModel(
            f"the output size {wanted} does not divide the input's {lengths}",
            hint="use a pooling layer with a fixed window",
        )
    size = [length // count for length, count in zip(lengths, wanted, strict=True)]
    return pooling(layer, x, pool_size=size, data_format=data_format)


@LAYERS.define(
    "GlobalMaxPooling1D GlobalMaxPooling2D GlobalAveragePooling1D GlobalAveragePooling2D"
)
def global_pooling(
    layer: Layer, x: Tensor, *, data_format: str | None = None, keepdims: bool = False
) -> Tensor:
    kind = "max" if "Max" in layer.spec.kind else "mean"
    builder, axes = layer.builder, spatial_axes(x, data_format)
    if not layer.mask or kind == "max":
        return arrays.reduce(builder, kind, x, axes, keepdims)
    if data_format == "channels_first":
        raise UnsupportedModel(
            "a mask needs channels last", "pool with data_format='channels_last'"
        )
    parts = builder.binary("mul", x, layer.mask), layer.mask
    return builder.binary("div", *(arrays.reduce(builder, "sum", p, axes, keepdims) for p in parts))

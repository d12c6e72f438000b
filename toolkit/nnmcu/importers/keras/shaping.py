"""Layers that move values: reshaping, joining, padding, cropping and resizing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, spatial
from nnmcu.importers.keras.convolutions import channels_first, spatial_axes
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.limits import check_shape
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Tensor


@LAYERS.define("Flatten")
def flatten(layer: Layer, x: Tensor, *, data_format: str | None = None) -> Tensor:
    if channels_first(data_format) and len(x.shape) > 1:
        x = arrays.move_axes(layer.builder, x, 1, -1)
    return layer.builder.reshape(x, (x.shape[0], -1))


@LAYERS.define("Reshape")
def reshape(layer: Layer, x: Tensor, *, target_shape: Sequence[int]) -> Tensor:
    return layer.builder.reshape(x, (x.shape[0], *target_shape))


@LAYERS.define("Permute")
def permute(layer: Layer, x: Tensor, *, dims: Sequence[int]) -> Tensor:
    return layer.builder.transpose(x, (0, *dims))


@LAYERS.define("RepeatVector")
def repeat_vector(layer: Layer, x: Tensor, *, n: int) -> Tensor:
    return arrays.repeat(layer.builder, arrays.expand_dims(layer.builder, x, 1), 1, n)


@LAYERS.define("Concatenate ops.Concatenate tf.concat")
def concatenate(layer: Layer, inputs: Sequence[Any], *, axis: int) -> Tensor:
    return arrays.concatenate(layer.builder, [layer.real(each) for each in inputs], axis)


@LAYERS.define("ZeroPadding1D ZeroPadding2D")
def zero_padding(
    layer: Layer, x: Tensor, *, padding: Any, data_format: str | None = None
) -> Tensor:
    amounts = np.zeros((len(x.shape), 2), np.int64)
    amounts[spatial_axes(x, data_format)] = padding
    return arrays.pad(layer.builder, x, amounts)


@LAYERS.define("Cropping1D Cropping2D")
def crop(layer: Layer, x: Tensor, *, cropping: Any, data_format: str | None = None) -> Tensor:
    return zero_padding(layer, x, padding=-np.asarray(cropping), data_format=data_format)


@LAYERS.define("CenterCrop")
def center_crop(
    layer: Layer, x: Tensor, *, height: int, width: int, data_format: str | None = None
) -> Tensor:
    spare = np.subtract([x.shape[axis] for axis in spatial_axes(x, data_format)], (height, width))
    if spare.min() < 0:
        raise UnsupportedModel("the crop is larger than the image", hint="use a Resizing layer")
    sides = np.stack([spare // 2, spare - spare // 2], 1)
    return crop(layer, x, cropping=sides, data_format=data_format)


@LAYERS.define("UpSampling1D UpSampling2D")
def up_sampling(
    layer: Layer,
    x: Tensor,
    *,
    size: Any,
    interpolation: str = "nearest",
    data_format: str | None = None,
) -> Tensor:
    axes = spatial_axes(x, data_format)
    factors = spatial.pair(size, len(axes))[-len(axes) :]
    for axis, factor in zip(axes, factors, strict=True):
        x = _resized(layer, x, axis, x.shape[axis] * factor, interpolation)
    return x


@LAYERS.define(
    "Resizing",
    crop_to_aspect_ratio=False,
    pad_to_aspect_ratio=False,
    antialias=False,
    fill_mode=ANY,
    fill_value=ANY,
)
def resizing(
    layer: Layer,
    x: Tensor,
    *,
    height: int,
    width: int,
    interpolation: str = "bilinear",
    data_format: str | None = None,
) -> Tensor:
    for axis, length in zip(spatial_axes(x, data_format), (height, width), strict=True):
        x = _resized(layer, x, axis, length, interpolation)
    return x


def _resized(layer: Layer, x: Tensor, axis: int, length: int, interpolation: str) -> Tensor:
    if interpolation not in ("nearest", "bilinear"):
        raise UnsupportedModel(
            f"interpolation={interpolation!r} is not supported", hint="use nearest or bilinear"
        )
    check_shape(layer.spec.name, [length])
    centres = (np.arange(length, dtype=np.float32) + 0.5) * np.float32(x.shape[axis] / length)
    positions = np.floor(centres) if interpolation == "nearest" else centres - 0.5
    return spatial.resample(layer.builder, x, axis, positions)

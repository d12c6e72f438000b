"""Normalising layers."""

import numpy as np

from nnmcu.importers import functions
from nnmcu.importers.arrays import Axes, along, axes_of, over_rows
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Normalize


def _lengths(x: Tensor, axes: Axes) -> list[int]:
    return [x.shape[axis] for axis in axes_of(x, axes)]


def _gain_and_offset(layer: Layer, x: Tensor, axes: Axes, *present: bool) -> list[Array | None]:
    shape = _lengths(x, axes)
    return [along(x, axes, layer.weight(*shape)) if each else None for each in present]


@LAYERS.define(
    "BatchNormalization BatchNormalizationV1 SyncBatchNormalization",
    renorm=False,
    **dict.fromkeys(("momentum", "synchronized", "renorm_clipping", "renorm_momentum"), ANY),
)
def batch_normalization(
    layer: Layer, x: Tensor, *, axis: Axes, epsilon: float, center: bool, scale: bool
) -> Tensor:
    weights = _gain_and_offset(layer, x, axis, scale, center)
    weights += [layer.weight(*_lengths(x, axis)) for _ in ("mean", "variance")]
    return functions.batch_norm(layer.builder, x, axis, weights, epsilon)


@LAYERS.define("LayerNormalization", rms_scaling=False)
def layer_normalization(
    layer: Layer, x: Tensor, *, axis: Axes, epsilon: float, center: bool, scale: bool
) -> Tensor:
    y = over_rows(layer.builder, Normalize(float(epsilon)), x, axis)
    return functions.learned_affine(
        layer.builder, y, *_gain_and_offset(layer, x, axis, scale, center)
    )


@LAYERS.define("RMSNormalization")
def rms_normalization(layer: Layer, x: Tensor, *, axis: Axes, epsilon: float) -> Tensor:
    y = over_rows(layer.builder, Normalize(float(epsilon), centre=False), x, axis)
    return functions.learned_affine(layer.builder, y, layer.weight(*_lengths(x, axis)))


@LAYERS.define("GroupNormalization")
def group_normalization(
    layer: Layer, x: Tensor, *, groups: int, axis: int, epsilon: float, center: bool, scale: bool
) -> Tensor:
    count = x.shape[axis] if groups == -1 else groups
    y = functions.group_norm(layer.builder, x, axis, count, epsilon)
    return functions.learned_affine(
        layer.builder, y, *_gain_and_offset(layer, x, axis, scale, center)
    )


@LAYERS.define("UnitNormalization ops.Normalize tf.math.l2_normalize")
def unit_normalization(
    layer: Layer, x: Tensor, *, axis: Axes = None, order: int = 2, epsilon: float | None = None
) -> Tensor:
    if layer.importer.version < 3:  # its epsilon bounds the square of the norm
        least = (epsilon or 1e-12) ** 0.5
    else:
        least = epsilon or (1e-7 if layer.spec.kind == "ops.Normalize" else 1e-12)
    return functions.unit_norm(layer.builder, x, axis, least, order)


@LAYERS.define("Normalization")
def normalization(
    layer: Layer,
    x: Tensor,
    *,
    axis: Axes,
    mean: Array | None = None,
    variance: Array | None = None,
    invert: bool = False,
) -> Tensor:
    axes = () if axis is None else axis
    shape = _lengths(x, axes)
    if mean is None or variance is None:
        mean, variance = layer.weight(*shape), layer.weight(*shape)
        del layer.unread[:1]  # the count of samples seen
    centre, spread = (along(x, axes, np.ones(shape) * each) for each in (mean, variance))
    deviation = np.maximum(np.sqrt(spread), 1e-7)
    if invert:
        return functions.affine(layer.builder, x, deviation, centre)
    return layer.builder.binary("mul", layer.builder.binary("sub", x, centre), 1 / deviation)

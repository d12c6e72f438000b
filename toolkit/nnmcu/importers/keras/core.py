"""Dense layers, embeddings, merging layers, and those that do nothing at inference."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnmcu.importers import arrays, products
from nnmcu.importers.functions import affine, compare, unit_norm
from nnmcu.importers.keras.activations import activated
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import INT32, Tensor
from nnmcu.ops import Convert, Learned, constant

_LORA = {"lora_rank": ANY, "lora_alpha": ANY}  # Keras merges them into the kernel as it saves
_MERGES = {"Subtract": "sub", "Multiply": "mul", "Maximum": "max", "Minimum": "min"}
_TRAINING_OPTIONS = """rate noise_shape stddev l1 l2 data_format mode factor height_factor
    width_factor x_factor y_factor value_range fill_mode fill_value interpolation scale sigma
    kernel_size bounding_box_format rng_type"""


@LAYERS.define(
    """Identity Dropout SpatialDropout1D SpatialDropout2D AlphaDropout GaussianDropout GaussianNoise
    ActivityRegularization RandomBrightness RandomColorDegeneration RandomContrast RandomErasing
    RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective
    RandomRotation RandomSaturation RandomSharpness RandomShear RandomTranslation RandomZoom
    ops.Copy ops.StopGradient tf.identity tf.stop_gradient""",
    **dict.fromkeys(_TRAINING_OPTIONS.split(), ANY),
)
def identity(layer: Layer, x: Tensor) -> Tensor:
    layer.unread.clear()  # the state of a random generator
    return x


@LAYERS.define("Dense", **_LORA)
def dense(
    layer: Layer, x: Tensor, *, units: int, activation: Any = None, use_bias: bool = True
) -> Tensor:
    op = products.dense(layer.weight(x.shape[-1], units).T, layer.bias(use_bias, units))
    return activated(layer, layer.builder.add(op, x), activation)


@LAYERS.define("EinsumDense", output_shape=ANY, **_LORA)
def einsum_dense(
    layer: Layer, x: Tensor, *, equation: str, activation: Any = None, bias_axes: str | None = None
) -> Tensor:
    kernel = constant(layer.weight(*layer.unread[0].shape))
    y = products.einsum(layer.builder, equation, x, kernel)
    if bias_axes:
        labels = products.einsum_labels(equation, [len(x.shape), len(kernel.shape)])[1]
        shape = [n if label in bias_axes else 1 for label, n in zip(labels, y.shape, strict=True)]
        bias = layer.weight(*shape[min(map(labels.index, bias_axes)) :])
        y = layer.builder.learned("add", y, bias, Learned("bias"))
    return activated(layer, y, activation)


@LAYERS.define("Embedding", input_length=ANY, **_LORA)
def embedding(
    layer: Layer, x: Tensor, *, input_dim: int, output_dim: int, mask_zero: bool = False
) -> Tensor:
    builder = layer.builder
    indices = builder.add(Convert(), x, to=(INT32, None))
    y = arrays.take(builder, constant(layer.weight(input_dim, output_dim)), 0, indices)
    if mask_zero:
        layer.importer.masks[y] = arrays.expand_dims(builder, compare(builder, "!=", x, 0), -1)
    return y


@LAYERS.define("Masking")
def masking(layer: Layer, x: Tensor, *, mask_value: float = 0.0) -> Tensor:
    builder = layer.builder
    mask = arrays.reduce(builder, "max", compare(builder, "!=", x, mask_value), -1, keep=True)
    y = builder.binary("mul", x, mask)
    layer.importer.masks[y] = mask
    return y


@LAYERS.define("Rescaling")
def rescaling(layer: Layer, x: Tensor, *, scale: Any, offset: Any = 0) -> Tensor:
    return affine(layer.builder, x, np.asarray(scale, float), np.asarray(offset, float))


@LAYERS.define("Add Average Subtract Multiply Maximum Minimum")
def merge(layer: Layer, inputs: Sequence[Any]) -> Tensor:
    """An input of lower rank gains axes after its batch axis."""
    builder, parts = layer.builder, [layer.real(each) for each in inputs]
    rank = max(len(x.shape) for x in parts)
    parts = [
        builder.reshape(x, (*x.shape[:1], *[1] * (rank - len(x.shape)), *x.shape[1:]))
        for x in parts
    ]
    combine = functools.partial(builder.binary, _MERGES.get(layer.spec.kind, "add"))
    y = functools.reduce(combine, parts)
    return affine(builder, y, 1 / len(parts)) if layer.spec.kind == "Average" else y


@LAYERS.define("Dot")
def dot(layer: Layer, inputs: Sequence[Tensor], *, axes: Any, normalize: bool = False) -> Tensor:
    builder, sides, shape = layer.builder, [], [inputs[0].shape[0]]
    for x, axis in zip(inputs, [axes] * 2 if isinstance(axes, int) else axes, strict=True):
        x = arrays.move_axes(builder, x, axis, -1)
        x = (
            unit_norm(builder, x, -1, 1e-7 if layer.importer.version >= 3 else 1e-6)
            if normalize
            else x
        )
        shape += x.shape[1:-1]
        sides.append(builder.reshape(x, (x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])))
    y = products.einsum(builder, "bid,bjd->bij", *sides)
    return builder.reshape(y, shape if len(shape) > 1 else (*shape, 1))

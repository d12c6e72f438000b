"""Activations, as an option of a layer and as layers of their own."""

import math
from typing import Any

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.arrays import Axes, axes_of, over_rows
from nnmcu.importers.functions import SELU_ALPHA, SELU_GAMMA, unary
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.keras.specs import Spec
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Builder, Learned, Softmax
from nnmcu.ops.compose import split

# Keras's name: ours, with alpha and beta.
ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    **{name: (name,) for name in ("gelu", "hard_swish", "log_sigmoid", "mish", "relu", "sigmoid")},
    **{name: (name,) for name in ("softplus", "softsign", "swish", "tanh", "tanh_shrink")},
    "celu": ("elu", 1),
    "elu": ("elu", 1),
    "exponential": ("exp",),
    "hard_shrink": ("shrink", 0.5),
    "hard_sigmoid": ("hard_sigmoid", 1 / 6, 0.5),
    "hard_silu": ("hard_swish",),
    "hard_tanh": ("clip", -1, 1),
    "leaky_relu": ("leaky_relu", 0.2),
    "linear": ("affine", 1, 0),
    "relu6": ("clip", 0, 6),
    "selu": ("selu", SELU_ALPHA, SELU_GAMMA),
    "silu": ("swish",),
    "soft_shrink": ("shrink", 0.5, 0.5),
    "sparse_sigmoid": ("hard_sigmoid", 0.5, 0.5),
}


def activate(builder: Builder, x: Tensor, name: Any, version: int) -> Tensor:
    if name == "hard_sigmoid" and version < 3:
        return unary(builder, name, x, 0.2, 0.5)
    if name in ("softmax", "softmax_v2", "log_softmax", "log_softmax_v2"):
        return builder.add(Softmax(log=name.startswith("log")), x)
    if name == "glu":
        value, gate = split(builder, x, -1, [x.shape[-1] // 2] * 2)
        return builder.binary("mul", value, unary(builder, "sigmoid", gate))
    if (name or "linear") not in ACTIVATIONS:
        raise UnsupportedModel(
            f"the activation {getattr(name, 'kind', name)} is not supported",
            hint="use a built-in activation, or write it with keras.ops between layers",
        )
    function, *constants = ACTIVATIONS[name or "linear"]
    return unary(builder, function, x, *constants)


@LAYERS.define("Activation")
def activated(layer: Layer, x: Tensor, activation: Any) -> Tensor:
    if isinstance(activation, Spec):
        y: Tensor = layer.apply(activation, x)
        return y
    return activate(layer.builder, x, activation, layer.importer.version)


@LAYERS.define("ReLU ops.ReLU")
def relu(
    layer: Layer,
    x: Tensor,
    *,
    max_value: float | None = None,
    negative_slope: float = 0,
    threshold: float = 0,
) -> Tensor:
    builder, high = layer.builder, math.inf if max_value is None else max_value
    if threshold < 0 or high < threshold:
        raise UnsupportedModel("a threshold below 0 or above max_value is not supported")
    if threshold:
        x = unary(builder, "threshold_relu", x, threshold, negative_slope)
    elif negative_slope:
        x = unary(builder, "leaky_relu", x, negative_slope)
    else:
        return unary(builder, "clip", x, 0, high)
    return x if max_value is None else unary(builder, "clip", x, -math.inf, high)


@LAYERS.define("ThresholdedReLU")
def thresholded_relu(layer: Layer, x: Tensor, *, theta: float) -> Tensor:
    return unary(layer.builder, "threshold_relu", x, theta)


@LAYERS.define("LeakyReLU ops.LeakyRelu tf.nn.leaky_relu")
def leaky_relu(
    layer: Layer, x: Tensor, *, alpha: float = 0.2, negative_slope: float | None = None
) -> Tensor:
    return layer.builder.binary("prelu", x, alpha if negative_slope is None else negative_slope)


@LAYERS.define("PReLU")
def prelu(layer: Layer, x: Tensor, *, shared_axes: Axes = None) -> Tensor:
    shared = axes_of(x, shared_axes or ())
    shape = [1 if axis in shared else n for axis, n in enumerate(x.shape)]
    return layer.builder.learned("prelu", x, layer.weight(*shape[1:]), Learned("slopes"))


@LAYERS.define("ELU ops.Elu tf.nn.elu")
def elu(layer: Layer, x: Tensor, *, alpha: float = 1) -> Tensor:
    return unary(layer.builder, "elu", x, alpha)


@LAYERS.define("ops.Gelu tf.nn.gelu")
def gelu(layer: Layer, x: Tensor, *, approximate: bool = False) -> Tensor:
    return unary(layer.builder, "gelu_tanh" if approximate else "gelu", x)


@LAYERS.define("Softmax ops.Softmax tf.nn.softmax")
def softmax(layer: Layer, x: Tensor, *, axis: Axes = -1) -> Tensor:
    return over_rows(layer.builder, Softmax(), x, _row_axes(layer, axis))


@LAYERS.define("ops.LogSoftmax tf.nn.log_softmax")
def log_softmax(layer: Layer, x: Tensor, *, axis: Axes = -1) -> Tensor:
    return over_rows(layer.builder, Softmax(log=True), x, _row_axes(layer, axis))


def _row_axes(layer: Layer, axis: Axes) -> Axes:
    """None is the last axis to TensorFlow, and all axes to Keras."""
    return -1 if axis is None and layer.spec.kind.startswith("tf.") else axis

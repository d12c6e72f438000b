"""Comparisons and choices between layers. A condition is a float tensor of zeros and ones."""

from typing import Any

from nnmcu.importers import arrays, functions
from nnmcu.importers.arrays import Axes
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.ir.graph import Tensor

_RELATIONS = {
    "ops.Equal": "==",
    "ops.Greater": ">",
    "ops.GreaterEqual": ">=",
    "ops.Less": "<",
    "ops.LessEqual": "<=",
    "ops.NotEqual": "!=",  # early releases of Keras 3 write masks out, with this and `any`
    "tf.math.greater": ">",
    "tf.math.greater_equal": ">=",
    "tf.math.less": "<",
    "tf.math.less_equal": "<=",
}


@LAYERS.define(" ".join(_RELATIONS))
def compare(layer: Layer, x: Any, y: Any) -> Tensor:
    a, b = (layer.real(each) if isinstance(each, Tensor) else each for each in (x, y))
    return functions.compare(layer.builder, _RELATIONS[layer.spec.kind], a, b)


@LAYERS.define("ops.Any")
def any_true(layer: Layer, x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    truth = functions.compare(layer.builder, "!=", x, 0)
    return arrays.reduce(layer.builder, "max", truth, axis, keepdims)


@LAYERS.define("ops.Where tf.where")
def where(layer: Layer, condition: Any, x: Any, y: Any) -> Tensor:
    truth = functions.compare(layer.builder, "!=", layer.real(condition), 0)
    return functions.select(layer.builder, truth, layer.real(x), layer.real(y))

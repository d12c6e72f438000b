"""Functions called on tensors between layers: keras.ops, and TensorFlow's in Keras 2."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, products
from nnmcu.importers.arrays import Axes
from nnmcu.importers.keras.activations import ACTIVATIONS
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.keras.specs import leaves
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import INT32, Tensor
from nnmcu.ops import Convert, compose


def _by_name(table: dict[str, str]) -> dict[str, str]:
    return {name: ours for ours, names in table.items() for name in names.split()}


_UNARY = _by_name(
    {
        "abs": "ops.Abs ops.Absolute tf.math.abs",
        "atan": "ops.Arctan tf.math.atan",
        "ceil": "ops.Ceil tf.math.ceil",
        "cos": "ops.Cos tf.math.cos",
        "erf": "ops.Erf tf.math.erf",
        "exp": "ops.Exp tf.math.exp",
        "floor": "ops.Floor tf.math.floor",
        "hard_sigmoid": "ops.HardSigmoid",
        "hard_swish": "ops.HardSilu",
        "hard_tanh": "ops.HardTanh",
        "log": "ops.Log tf.math.log",
        "log1p": "ops.Log1p tf.math.log1p",
        "log_sigmoid": "ops.LogSigmoid tf.math.log_sigmoid",
        "mish": "ops.Mish",
        "neg": "ops.Negative tf.math.negative",
        "reciprocal": "ops.Reciprocal tf.math.reciprocal",
        "relu": "ops.Relu tf.nn.relu",
        "relu6": "ops.Relu6 tf.nn.relu6",
        "round": "ops.Round tf.math.round",
        "rsqrt": "ops.Rsqrt tf.math.rsqrt",
        "selu": "ops.Selu tf.nn.selu",
        "sigmoid": "ops.Sigmoid tf.math.sigmoid",
        "sign": "ops.Sign tf.math.sign",
        "sin": "ops.Sin tf.math.sin",
        "softplus": "ops.Softplus tf.math.softplus",
        "softsign": "ops.Softsign tf.nn.softsign",
        "sqrt": "ops.Sqrt tf.math.sqrt",
        "square": "ops.Square tf.math.square",
        "swish": "ops.Silu tf.nn.silu",
        "tan": "ops.Tan tf.math.tan",
        "tanh": "ops.Tanh tf.math.tanh",
    }
)
_BINARY = _by_name(
    {
        "add": "ops.Add tf.__operators__.add tf.math.add",
        "sub": "ops.Subtract tf.math.subtract",
        "mul": "ops.Multiply tf.math.multiply",
        "div": "ops.Divide ops.TrueDivide tf.math.divide tf.math.truediv",
        "max": "ops.Maximum tf.math.maximum",
        "min": "ops.Minimum tf.math.minimum",
        "pow": "ops.Power tf.math.pow",
        "squared_difference": "tf.math.squared_difference",
    }
)
_REDUCTIONS = _by_name(
    {
        "mean": "ops.Mean tf.math.reduce_mean",
        "sum": "ops.Sum tf.math.reduce_sum",
        "max": "ops.Max ops.Amax tf.math.reduce_max",
        "min": "ops.Min ops.Amin tf.math.reduce_min",
        "prod": "ops.Prod tf.math.reduce_prod",
        "var": "ops.Var tf.math.reduce_variance",
        "std": "ops.Std tf.math.reduce_std",
        "log_sum_exp": "ops.Logsumexp tf.math.reduce_logsumexp",
    }
)


@LAYERS.define(" ".join(_UNARY), decimals=0, beta=1.0)
def unary(layer: Layer, x: Tensor) -> Tensor:
    name = _UNARY[layer.spec.kind]
    function, *constants = ACTIVATIONS.get(name, (name,))
    return functions.unary(layer.builder, function, x, *constants)


@LAYERS.define(" ".join(_BINARY))
def binary(layer: Layer, x: Any, y: Any) -> Tensor:
    kind, operands = _BINARY[layer.spec.kind], (layer.real(x), layer.real(y))
    if kind == "pow":
        return functions.power(layer.builder, *operands)
    return layer.builder.binary(kind, *operands)


@LAYERS.define(" ".join(_REDUCTIONS))
def reduce(layer: Layer, x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
    return arrays.reduce(layer.builder, _REDUCTIONS[layer.spec.kind], x, axis, keepdims)


@LAYERS.define("ops.Norm tf.compat.v1.norm")
def norm(layer: Layer, x: Tensor, *, axis: int, ord: Any = None, keepdims: bool = False) -> Tensor:
    if not isinstance(axis, int) or ord not in (None, "euclidean", 1, 2):
        raise UnsupportedModel("only norms of order 1 or 2 along one axis are supported")
    return arrays.reduce(layer.builder, "l1" if ord == 1 else "l2", x, axis, keepdims)


@LAYERS.define("ops.Cumsum tf.math.cumsum")
def running_sum(
    layer: Layer,
    x: Tensor,
    *,
    axis: int = 0,
    exclusive: bool = False,
    reverse: bool = False,
    dtype: str | None = None,
) -> Tensor:
    ones = products.running_sum_weights(x.shape[axis], exclusive, reverse)
    return arrays.over_rows(
        layer.builder, products.fixed_dense(ones), cast(layer, x, dtype=dtype), axis
    )


@LAYERS.define("ops.Diff")
def difference(layer: Layer, x: Tensor, *, n: int = 1, axis: int = -1) -> Tensor:
    for _ in range(min(n, x.shape[axis])):
        ends = (arrays.cut(layer.builder, x, axis, kept) for kept in (slice(1, None), slice(-1)))
        x = layer.builder.binary("sub", *map(layer.real, ends))
    return x


@LAYERS.define("ops.ZerosLike ops.OnesLike tf.zeros_like tf.ones_like")
def filled_like(layer: Layer, x: Tensor) -> Tensor:
    return layer.real(np.full(x.shape, "ones" in layer.spec.kind.lower()))


@LAYERS.define("ops.Argmax ops.Argmin tf.math.argmax tf.math.argmin", output_type=ANY)
def arg_extreme(layer: Layer, x: Tensor, *, axis: int, keepdims: bool = False) -> Tensor:
    return arrays.arg_extreme(layer.builder, x, axis, keepdims, layer.spec.kind.endswith("min"))


@LAYERS.define("ops.Clip")
def clip(layer: Layer, x: Tensor, *, x_min: float, x_max: float) -> Tensor:
    return functions.unary(layer.builder, "clip", x, x_min, x_max)


@LAYERS.define("tf.clip_by_value")
def clip_by_value(
    layer: Layer, x: Tensor, *, clip_value_min: float, clip_value_max: float
) -> Tensor:
    return clip(layer, x, x_min=clip_value_min, x_max=clip_value_max)


@LAYERS.define("ops.Cast ops.ConvertToTensor tf.cast tf.convert_to_tensor", sparse=False)
def cast(layer: Layer, x: Any, *, dtype: str | None = None) -> Tensor:
    if dtype not in (None, "float32", "float64"):
        raise UnsupportedModel(f"a cast to {dtype} is not supported", "keep the model in float32")
    return layer.real(x)


@LAYERS.define("ops.Matmul tf.linalg.matmul")
def matmul(
    layer: Layer, a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    a, b = (
        products.swap_last(layer.builder, layer.real(x)) if turned else layer.real(x)
        for x, turned in ((a, transpose_a), (b, transpose_b))
    )
    return products.matmul(layer.builder, a, b)


@LAYERS.define("ops.Dot")
def dot(layer: Layer, a: Any, b: Any) -> Tensor:
    if len(layer.real(b).shape) not in (1, 2):
        raise UnsupportedModel("its second operand must be a vector or a matrix", "use einsum")
    return matmul(layer, a, b)


@LAYERS.define("ops.Einsum")
def einsum(layer: Layer, *operands: Any, subscripts: str) -> Tensor:
    return products.einsum(layer.builder, subscripts, *map(layer.real, operands))


@LAYERS.define("ops.Reshape tf.reshape")
def reshape(layer: Layer, x: Tensor, *, newshape: Any = None, shape: Any = None) -> Tensor:
    parts = leaves(shape if newshape is None else newshape, object)
    return layer.builder.reshape(
        x, [int(n) for part in parts for n in arrays.known(part, "shape").flat]
    )


@LAYERS.define("tf.shape tf.compat.v1.shape", out_type=ANY)
def shape_of(layer: Layer, x: Tensor) -> Tensor:
    return layer.real(x.shape)


@LAYERS.define("ops.Transpose tf.transpose tf.compat.v1.transpose", conjugate=ANY)
def transpose(layer: Layer, x: Tensor, *, axes: Any = None, perm: Any = None) -> Tensor:
    order = axes or perm or range(len(x.shape))[::-1]
    return layer.builder.transpose(x, [arrays.axis_of(x, axis) for axis in order])


@LAYERS.define("ops.Swapaxes")
def swap_axes(layer: Layer, x: Tensor, *, axis1: int, axis2: int) -> Tensor:
    return arrays.move_axes(layer.builder, x, (axis1, axis2), (axis2, axis1))


@LAYERS.define("ops.Moveaxis")
def move_axis(layer: Layer, x: Tensor, *, source: Any, destination: Any) -> Tensor:
    return arrays.move_axes(layer.builder, x, source, destination)


@LAYERS.define("ops.ExpandDims tf.expand_dims")
def expand_dims(layer: Layer, x: Tensor, *, axis: int) -> Tensor:
    return arrays.expand_dims(layer.builder, x, axis)


@LAYERS.define("ops.Squeeze tf.squeeze tf.compat.v1.squeeze")
def squeeze(layer: Layer, x: Tensor, *, axis: Axes = None) -> Tensor:
    """Keras does not know that an open batch has length 1, so the batch axis stays."""
    ones = [each for each, length in enumerate(x.shape) if each and length == 1]
    return arrays.squeeze(layer.builder, x, ones if axis is None else axis)


@LAYERS.define("ops.GetItem tf.__operators__.getitem")
def get_item(layer: Layer, x: Tensor, key: Any = None, *, slice_spec: Any = None) -> Tensor:
    items = key if slice_spec is None else slice_spec
    return arrays.index(layer.builder, x, items if isinstance(items, list) else [items])


@LAYERS.define("ops.Take tf.compat.v1.gather", batch_dims=0)
def take(layer: Layer, x: Tensor, indices: Any, *, axis: int) -> Tensor:
    if isinstance(indices, Tensor) and indices.data is None:
        whole = layer.builder.add(Convert(), indices, to=(INT32, None))
        return arrays.take(layer.builder, layer.real(x), axis, whole)
    return arrays.take(layer.builder, x, axis, arrays.known(indices, "indices"))


@LAYERS.define("ops.Stack tf.stack")
def stack(layer: Layer, inputs: Sequence[Any], *, axis: int = 0) -> Tensor:
    return arrays.stack(layer.builder, [layer.real(each) for each in inputs], axis)


@LAYERS.define("ops.Unstack tf.unstack", num=ANY)
def unstack(layer: Layer, x: Tensor, *, axis: int = 0) -> list[Tensor]:
    return [arrays.take(layer.builder, x, axis, each) for each in range(x.shape[axis])]


@LAYERS.define("ops.Split tf.split", num=ANY)
def split(
    layer: Layer,
    x: Tensor,
    *,
    indices_or_sections: Any = None,
    num_or_size_splits: Any = None,
    axis: int = 0,
) -> list[Tensor]:
    length = x.shape[axis]
    if isinstance(num_or_size_splits, list):
        rest = length - sum(num_or_size_splits) - 1
        lengths = [rest if each == -1 else each for each in num_or_size_splits]
    elif isinstance(indices_or_sections, list):
        lengths = np.diff(
            [0, *(range(length + 1)[at] for at in indices_or_sections), length]
        ).tolist()
    else:
        count = min(indices_or_sections or num_or_size_splits, length)
        lengths = [length // count] * count
    return compose.split(layer.builder, x, axis, lengths)


@LAYERS.define("ops.Flip tf.reverse")
def flip(layer: Layer, x: Tensor, *, axis: Axes = None) -> Tensor:
    for each in arrays.axes_of(x, axis):
        x = arrays.cut(layer.builder, x, each, slice(None, None, -1))
    return x


@LAYERS.define("ops.Roll tf.roll")
def roll(layer: Layer, x: Tensor, *, shift: Any, axis: Any) -> Tensor:
    for places, each in np.broadcast(shift, axis):
        x = arrays.take(layer.builder, x, each, np.roll(np.arange(x.shape[each]), places))
    return x


@LAYERS.define("ops.Pad tf.pad tf.compat.v1.pad")
def pad(
    layer: Layer,
    x: Tensor,
    constant_values: float | None = None,
    *,
    pad_width: Any = None,
    paddings: Any = None,
    mode: str = "constant",
) -> Tensor:
    amounts = paddings if pad_width is None else pad_width
    return arrays.pad(layer.builder, x, amounts, mode.lower(), constant_values or 0)


@LAYERS.define("ops.Tile tf.tile")
def tile(layer: Layer, x: Tensor, *, repeats: Any = None, multiples: Any = None) -> Tensor:
    return arrays.tile(layer.builder, x, np.ravel(repeats or multiples).tolist())


@LAYERS.define("ops.Repeat tf.repeat")
def repeat(layer: Layer, x: Tensor, *, repeats: int, axis: int) -> Tensor:
    return arrays.repeat(layer.builder, x, axis, repeats)

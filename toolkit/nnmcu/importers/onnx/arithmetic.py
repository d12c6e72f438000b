"""Elementwise operators, casts and reductions."""

import functools
import math
from typing import Any

import numpy as np
import onnx

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions
from nnmcu.importers.arrays import known
from nnmcu.importers.functions import SELU_ALPHA, SELU_GAMMA
from nnmcu.importers.limits import check_shape
from nnmcu.importers.onnx.call import OPERATORS, Call, numbers
from nnmcu.importers.onnx.files import held
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import FLOAT32, INT32, DType, Tensor
from nnmcu.ops import Convert

_PLAIN = """Abs Atan Ceil Cos Erf Erfc Exp Floor Log Mish Neg Reciprocal Relu Round Sigmoid Sign
    Sin Softplus Softsign Sqrt Tan Tanh"""
# ONNX's name: ours, then the defaults of as many of alpha and beta as the function takes.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    **{name: (name.lower(),) for name in _PLAIN.split()},
    "Affine": ("affine", 1.0, 0.0),
    "Celu": ("celu", 1.0),
    "Elu": ("elu", 1.0),
    "HardSigmoid": ("hard_sigmoid", 0.2, 0.5),
    "HardSwish": ("hard_swish",),
    "LeakyRelu": ("leaky_relu", 0.01),
    "ScaledTanh": ("scaled_tanh", 1.0, 1.0),
    "ThresholdedRelu": ("threshold_relu", 1.0),
}
_BINARY = {"Sum": "add", "Mean": "add"}
_REDUCTIONS = {
    **{f"Reduce{name}": name.lower() for name in ("L1", "L2", "Max", "Mean", "Min", "Prod", "Sum")},
    "ReduceLogSum": "sum",
    "ReduceLogSumExp": "log_sum_exp",
    "ReduceSumSquare": "sum_square",
}


@OPERATORS.define(" ".join(FUNCTIONS))
def unary(
    call: Call, x: Tensor, *, alpha: float | None = None, beta: float | None = None
) -> Tensor:
    name, *defaults = FUNCTIONS[call.node.op_type.removeprefix("QLinear")]
    constants = [
        old if new is None else new for old, new in zip(defaults, (alpha, beta), strict=False)
    ]
    return functions.unary(call.builder, name, x, *constants)


@OPERATORS.define("Selu")
def selu(call: Call, x: Tensor, *, alpha: float = SELU_ALPHA, gamma: float = SELU_GAMMA) -> Tensor:
    return functions.unary(call.builder, "selu", x, alpha, gamma)


@OPERATORS.define("Gelu com.microsoft.Gelu")
def gelu(call: Call, x: Tensor, *, approximate: str = "none") -> Tensor:
    return functions.unary(call.builder, {"none": "gelu", "tanh": "gelu_tanh"}[approximate], x)


@OPERATORS.define("Swish", alpha=1.0)
def swish(call: Call, x: Tensor) -> Tensor:
    return functions.unary(call.builder, "swish", x)


@OPERATORS.define("Shrink")
def shrink(call: Call, x: Tensor, *, bias: float = 0, lambd: float = 0.5) -> Tensor:
    return functions.unary(call.builder, "shrink", x, lambd, bias)


@OPERATORS.define("Clip")
def clip(call: Call, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    computed = any(isinstance(each, Tensor) and each.data is None for each in (min, max))
    if computed or (x.data is None and x.dtype == INT32):
        for kind, limit in (("max", min), ("min", max)):
            x = x if limit is None else _arithmetic(call, kind, x, limit)
        return x
    (low,), (high,) = numbers(min, "limits") or [-math.inf], numbers(max, "limits") or [math.inf]
    return functions.unary(call.builder, "clip", x, low, high)


def _arithmetic(call: Call, kind: str, a: Tensor, b: Tensor) -> Tensor:
    if (a.dtype == FLOAT32) != (b.dtype == FLOAT32):
        raise ValueError("its inputs differ in type")
    if a.dtype == FLOAT32 or (a.data is not None and b.data is not None):
        return call.builder.binary(kind, a, b)
    return functions.integer_binary(call.builder, kind, a, b)


@OPERATORS.define("Add Sub Mul Div Max Min Sum Mean PRelu")
def binary(call: Call, *inputs: Tensor) -> Tensor:
    shape = np.broadcast_shapes(*(x.shape for x in inputs))
    check_shape(call.builder.layer, shape)
    unexpanded = tuple(call.importer.expanded.get(x, x) for x in inputs)
    if np.broadcast_shapes(*(x.shape for x in unexpanded)) == shape:  # as after `expand_as`
        inputs = unexpanded
    kind = call.node.op_type.removeprefix("QLinear")
    y = functools.reduce(
        functools.partial(_arithmetic, call, _BINARY.get(kind, kind.lower())), inputs
    )
    return functions.affine(call.builder, y, 1 / len(inputs)) if kind == "Mean" else y


@OPERATORS.define("Pow")
def power(call: Call, x: Tensor, exponent: Tensor) -> Tensor:
    check_shape(call.builder.layer, np.broadcast_shapes(x.shape, exponent.shape))
    if x.dtype != FLOAT32:
        return held(np.power(known(x, "base"), known(exponent, "exponent")).astype(x.dtype))
    return functions.power(call.builder, x, _converted(call, exponent, FLOAT32))


def _converted(call: Call, x: Tensor, dtype: DType) -> Tensor:
    """Floats of every width are computed in float32, and run-time integers in int32."""
    floats = dtype.name in ("float16", "float32", "float64")
    if x.data is not None and (floats or dtype.kind in "iub"):
        with np.errstate(all="ignore"):
            return held(x.data.astype(dtype))
    if x.dtype == dtype:
        return x
    if not x.quant and dtype.kind == "b":
        return functions.compare(call.builder, "!=", x, 0)
    if x.quant or not (floats or dtype.name in ("int32", "int64")):
        raise UnsupportedModel(
            f"a cast from {x.dtype} to {dtype} is not supported", "keep the model in float32"
        )
    to = FLOAT32 if floats else INT32
    return x if x.dtype == to else call.builder.add(Convert(), x, to=(to, None))


@OPERATORS.define("Cast", saturate=ANY, round_mode=ANY)  # both concern only 8-bit floats
def cast(call: Call, x: Tensor, *, to: int) -> Tensor:
    return _converted(call, x, onnx.helper.tensor_dtype_to_np_dtype(to))


@OPERATORS.define("CastLike", saturate=ANY, round_mode=ANY)
def cast_like(call: Call, x: Tensor, like: Tensor) -> Tensor:
    return _converted(call, x, like.dtype)


@OPERATORS.define(" ".join(_REDUCTIONS))
def reduce(
    call: Call, x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Tensor:
    over = numbers(axes, "axes") or ([] if noop_with_empty_axes else None)
    y = arrays.reduce(call.builder, _REDUCTIONS[call.kind], x, over, bool(keepdims))
    return functions.unary(call.builder, "log", y) if call.kind == "ReduceLogSum" else y


@OPERATORS.define("ArgMax ArgMin")
def arg_extreme(
    call: Call, x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    smallest, last = call.kind == "ArgMin", bool(select_last_index)
    return arrays.arg_extreme(call.builder, x, axis, bool(keepdims), smallest, last)

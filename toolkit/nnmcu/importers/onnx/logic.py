"""Comparisons and choices. At run time, a condition is a float tensor of zeros and ones."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays
from nnmcu.importers.functions import unary
from nnmcu.importers.limits import check_shape
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.onnx.files import held
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Binary, Builder, Elementwise, Selecting, Softmax, Unary

_ON_CONSTANTS: dict[str, Callable[..., Any]] = {
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Or": np.logical_or,
    "Xor": np.logical_xor,
}
_UNBOUNDED = ("div", "exp", "log", "pow", "reciprocal", "rsqrt", "sqrt")


@OPERATORS.define(" ".join(_ON_CONSTANTS))
def compare(call: Call, a: Tensor, b: Tensor) -> Tensor:
    builder, kind = call.builder, call.kind
    check_shape(builder.layer, np.broadcast_shapes(a.shape, b.shape))
    if a.data is not None and b.data is not None:
        return held(_ON_CONSTANTS[kind](a.data, b.data))
    left, right = (x if x.data is None else x.data for x in (a, b))
    if kind in ("And", "Or"):
        return builder.binary("min" if kind == "And" else "max", left, right)
    if kind in ("Less", "GreaterOrEqual"):
        left, right = right, left
    sign = unary(builder, "sign", builder.binary("sub", left, right))
    holds = unary(builder, "abs" if kind in ("Equal", "Xor") else "relu", sign)
    return negate(call, holds) if kind.endswith("Equal") else holds


@OPERATORS.define("Not")
def negate(call: Call, x: Tensor) -> Tensor:
    return call.builder.binary("sub", 1, x) if x.data is None else held(np.logical_not(x.data))


@OPERATORS.define("IsNaN")
def is_nan(call: Call, x: Tensor) -> Tensor:
    """PyTorch guards attention's softmax against rows that are masked whole."""
    if any(x is node.output and isinstance(node.op, Softmax) for node in call.builder.nodes):
        return held(np.zeros(x.shape, bool))
    return held(np.isnan(arrays.known(x, "input")))


@OPERATORS.define("Where")
def where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    builder = call.builder
    check_shape(builder.layer, np.broadcast_shapes(condition.shape, a.shape, b.shape))
    if condition.data is not None:
        return _masked(builder, condition.data, a, b)
    if not (_is_finite(builder, a) and _is_finite(builder, b)):
        raise UnsupportedModel(
            "it chooses at run time between values that may be infinite or NaN",
            hint="clamp the values instead of choosing between them",
        )
    sides = (condition, a), (negate(call, condition), b)
    parts = (builder.binary("mul", share, x if x.data is None else x.data) for share, x in sides)
    return builder.binary("add", *parts)


def _is_finite(builder: Builder, x: Tensor) -> bool:
    """Whether finite inputs to the last layer that is not elementwise keep `x` finite."""
    sources = {x}
    for node in reversed(builder.nodes):
        op = node.op
        if node.output in sources and isinstance(op, Elementwise | Selecting):
            name = (
                op.function if isinstance(op, Unary) else op.kind if isinstance(op, Binary) else ""
            )
            if name in _UNBOUNDED and (name != "div" or node.inputs[1].data is None):
                return False
            sources.update(node.inputs)
    return all(np.isfinite(each.data).all() for each in sources if each.data is not None)


def _masked(builder: Builder, mask: Array, a: Tensor, b: Tensor) -> Tensor:
    if mask.all() or not mask.any():
        shape = np.broadcast_shapes(mask.shape, a.shape, b.shape)
        return arrays.broadcast(builder, a if mask.all() else b, shape)
    if a.data is not None and b.data is not None:
        return held(np.where(mask, a.data, b.data))
    for chosen, fill, x in ((mask, a, b), (~mask, b, a)):
        if fill.data is not None and (fill.data == -np.inf).all():  # attention's mask
            return builder.binary("add", x, np.where(chosen, fill.data, 0))
    return arrays.pick(builder, [a, b], lambda first, second: mask * first + ~mask * second)

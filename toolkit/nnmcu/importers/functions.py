"""Activations, comparisons and normalisations that several formats have, built of primitives."""

import math

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.arrays import Axes, along, axis_of, over_rows, reduce
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import UNARY, Binary, Builder, Clip, Elementwise, Normalize, Selecting, Unary

Operand = Tensor | Array | float
SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805
_UNBOUNDED = ("div", "exp", "log", "pow", "reciprocal", "rsqrt", "sqrt")


def unary(builder: Builder, name: str, x: Tensor, alpha: float = 0.0, beta: float = 0.0) -> Tensor:
    """A function of UNARY, or one of those below."""

    def apply(name: str, operand: Tensor, alpha: float = 0.0) -> Tensor:
        return unary(builder, name, operand, alpha)

    if name in UNARY:
        return builder.add(Unary(name, float(alpha), float(beta)), x)
    binary = builder.binary
    match name:
        case "affine":
            return affine(builder, x, alpha, beta)
        case "clip":
            return builder.add(Clip(clamp=(float(min(alpha, beta)), float(beta))), x)
        case "relu":
            return unary(builder, "clip", x, 0, math.inf)
        case "leaky_relu":
            return binary("prelu", x, alpha)
        case "selu":
            return binary("mul", apply("elu", x, alpha), beta)
        case "celu":
            return binary("mul", apply("elu", binary("div", x, alpha), 1), alpha)
        case "scaled_tanh":
            return binary("mul", apply("tanh", binary("mul", x, beta)), alpha)
        case "log_sigmoid":
            return apply("neg", apply("softplus", apply("neg", x)))
        case "tanh_shrink":
            return binary("sub", x, apply("tanh", x))
        case "shrink":  # zero within alpha, and beta nearer to zero beyond it
            kept = binary("mul", apply("threshold_relu", apply("abs", x), alpha), apply("sign", x))
            return binary("sub", kept, binary("mul", apply("sign", kept), beta)) if beta else kept
        case "tan":
            return binary("div", apply("sin", x), apply("cos", x))
        case "erfc":
            return binary("sub", 1, apply("erf", x))
        case "log1p":
            return apply("log", binary("add", x, 1))
    raise ValueError(f"the function {name!r} is not supported")


def power(builder: Builder, x: Tensor, exponent: Tensor) -> Tensor:
    """The common exponents have forms that run on integers, and with no maths library."""
    single = exponent.data.item() if exponent.data is not None and exponent.size == 1 else None
    x, exponent = builder.align(x, exponent)
    if single == 3:
        return builder.binary("mul", unary(builder, "square", x), x)
    names = {2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}
    if single in names:
        return unary(builder, names[single], x)
    return builder.binary("pow", x, exponent)


def compare(builder: Builder, relation: str, a: Operand, b: Operand) -> Tensor:
    """1 where it holds, and 0 elsewhere. `relation` is one of < <= > >= == !="""
    a, b = (b, a) if relation in ("<", ">=") else (a, b)
    if not (isinstance(a, Tensor) and isinstance(b, int | float) and b == 0):
        a = builder.binary("sub", a, b)
    sign = unary(builder, "sign", a)
    strict = unary(builder, "abs" if relation in ("==", "!=") else "relu", sign)
    return strict if relation in ("<", ">", "!=") else builder.binary("sub", 1, strict)


def choose(builder: Builder, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition is 1, and `b` where it is 0. Both must be finite."""
    other = builder.binary("mul", builder.binary("sub", 1, condition), b)
    return builder.binary("add", builder.binary("mul", condition, a), other)


def choose_finite(builder: Builder, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The same for a model's own choice, which may be there to avoid what is not finite."""
    if not (_is_finite(builder, a) and _is_finite(builder, b)):
        raise UnsupportedModel(
            "it chooses at run time between values that may be infinite or NaN",
            hint="clamp the values instead of choosing between them",
        )
    return choose(builder, condition, *(x if x.data is None else x.data for x in (a, b)))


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


def affine(builder: Builder, x: Tensor, gain: Operand, offset: Operand = 0.0) -> Tensor:
    if isinstance(gain, Tensor) or np.any(gain != 1):
        x = builder.binary("mul", x, gain)
    if isinstance(offset, Tensor) or np.any(offset != 0):
        x = builder.binary("add", x, offset)
    return x


def batch_norm(
    builder: Builder, x: Tensor, axes: Axes, weights: list[Array], epsilon: float
) -> Tensor:
    """`weights` are the gain, the offset, the mean and the variance."""
    gain, offset, mean, variance = (along(x, axes, each).astype(np.float64) for each in weights)
    factor = gain / np.sqrt(variance + epsilon)
    return affine(builder, x, factor, offset - mean * factor)


def group_norm(builder: Builder, x: Tensor, axis: int, groups: int, epsilon: float) -> Tensor:
    """Each group of the channels on `axis`, normalised over all but the batch axis."""
    axis = axis_of(x, axis)
    shape = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    others = [each for each in range(1, len(shape)) if each != axis]
    y = over_rows(builder, Normalize(float(epsilon)), builder.reshape(x, shape), others)
    return builder.reshape(y, x.shape)


def unit_norm(builder: Builder, x: Tensor, axes: Axes, least: float, order: int = 2) -> Tensor:
    """x / max(norm, least)"""
    if order not in (1, 2):
        raise UnsupportedModel(f"a norm of order {order} is not supported", "use order 1 or 2")
    norm = reduce(builder, f"l{order}", x, axes, keep=True)
    return builder.binary("div", x, unary(builder, "clip", norm, least, math.inf))

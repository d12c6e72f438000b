"""Activations, comparisons and normalisations that several formats have, built of primitives."""

import math
from collections.abc import Sequence

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.arrays import Axes, along, axis_of, over_rows, reduce
from nnmcu.ir.graph import FLOAT32, INT32, Array, Tensor
from nnmcu.ops import (
    UNARY,
    Builder,
    Clip,
    Compare,
    Convert,
    IntegerBinary,
    Learned,
    Normalize,
    Select,
    Unary,
    constant,
)

Operand = Tensor | Array | float
SELU_ALPHA, SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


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


def same_type(builder: Builder, *operands: Operand) -> list[Tensor]:
    """The operands as int32 if they are whole numbers and one is stored so, and else as float32."""

    def is_integer(x: Operand) -> bool:
        return isinstance(x, Tensor) and x.dtype.kind in "iu" and not x.quant

    def fits(x: Operand) -> bool:
        values = x.data if isinstance(x, Tensor) else np.asarray(x)
        if values is None:
            return is_integer(x)
        return bool(((np.floor(values * 1.0) == values) & (np.abs(values * 1.0) < 2**31)).all())

    dtype = INT32 if any(map(is_integer, operands)) and all(map(fits, operands)) else FLOAT32

    def converted(x: Operand) -> Tensor:
        if not isinstance(x, Tensor):
            return constant(np.asarray(x).astype(dtype))
        if x.data is not None:
            return constant(x.to_real(x.data).astype(dtype))
        return (
            x
            if (x.dtype, x.quant) == (dtype, None)
            else builder.add(Convert(), x, to=(dtype, None))
        )

    return [converted(x) for x in operands]


def integer_binary(
    builder: Builder, kind: str, a: Operand, b: Operand, may_wrap: bool = False
) -> Tensor:
    """Arithmetic on whole numbers at run time, which has 32 bits."""
    operands = same_type(builder, a, b)
    if operands[0].dtype != INT32:
        raise UnsupportedModel(
            "an integer needs more than 32 bits", "cast the values to float first"
        )
    return builder.add(IntegerBinary(kind, may_wrap), *builder.align(*operands))


def compare(builder: Builder, relation: str, a: Operand, b: Operand) -> Tensor:
    """1 where it holds, and 0 elsewhere. `relation` is one of < <= > >= == !="""
    return builder.add(Compare(relation), *builder.align(*same_type(builder, a, b)))


def select(builder: Builder, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    """`a` where the condition is 1, and `b` where it is 0."""
    return builder.add(Select(), *builder.align(condition, *same_type(builder, a, b)))


def check_branches(then: Tensor, otherwise: Tensor) -> None:
    """A choice between subgraphs at run time computes both, and selects between their results."""
    if then.shape != otherwise.shape:
        raise UnsupportedModel(
            f"its branches give the shapes {then.shape} and {otherwise.shape}, and the choice "
            "between them is made at run time",
            "give the input that decides with --fix-input, or export one branch alone",
        )


def affine(builder: Builder, x: Tensor, gain: Operand, offset: Operand = 0.0) -> Tensor:
    if isinstance(gain, Tensor) or np.any(gain != 1):
        x = builder.binary("mul", x, gain)
    if isinstance(offset, Tensor) or np.any(offset != 0):
        x = builder.binary("add", x, offset)
    return x


def learned_affine(
    builder: Builder, x: Tensor, gain: Operand | None, offset: Operand | None = None
) -> Tensor:
    """A normalising layer's own gain and offset, either of which it may lack."""
    if gain is not None:
        x = builder.learned("mul", x, gain, Learned("gain"))
    return x if offset is None else builder.learned("add", x, offset, Learned("offset"))


def batch_norm(
    builder: Builder, x: Tensor, axes: Axes, weights: Sequence[Array | None], epsilon: float
) -> Tensor:
    """`weights` are the gain and the offset, which may be None, the mean and the variance."""

    def numbers(*arrays: Array) -> list[tuple[float, ...]]:
        return [tuple(each.ravel().tolist()) for each in arrays]

    pairs = zip(weights, (1, 0, 0, 1), strict=True)
    filled = (np.full_like(weights[-1], usual) if each is None else each for each, usual in pairs)
    gain, offset, mean, variance = (along(x, axes, each).astype(np.float64) for each in filled)
    deviation = np.sqrt(variance + epsilon)
    factor = gain / deviation
    scaled = Learned("" if weights[0] is None else "gain", *numbers(gain, mean, deviation))
    shifted = Learned("" if weights[1] is None else "offset", *numbers(offset))
    x = builder.learned("mul", x, factor, scaled)
    return builder.learned("add", x, offset - mean * factor, shifted)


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

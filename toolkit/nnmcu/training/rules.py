"""The gradient of each primitive, built of primitives.

A rule gets the gradient `g` of a node's output, and adds to the tape those of its inputs. At a
kink, such as ReLU's, the slope is the one that TensorFlow takes. Equal maxima share the gradient.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nnmcu import ops
from nnmcu.errors import UnsupportedModel
from nnmcu.ir.graph import Node, Op, Tensor
from nnmcu.ops import Contract, constant
from nnmcu.ops.contract import Index
from nnmcu.ops.window import NO_PADDING
from nnmcu.training import products
from nnmcu.training.tape import Tape, Term

Rule = Callable[[Tape, Node, Any, Term], None]

STEP_FUNCTIONS = ("ceil", "floor", "round", "sign")  # flat wherever they have a slope
_ONE = constant(np.ones(1))
_LOWEST = float(np.finfo(np.float32).min)
_GELU_LINEAR, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)


def _bell(x: Term, rate: float, height: float) -> Term:
    return (x * x * -rate).unary("exp") * height


def _gelu_tanh(x: Term) -> Term:
    square = x * x
    gate = (x * (square * _GELU_CUBIC + _GELU_LINEAR)).unary("sigmoid")
    return gate + gate * (1 - gate) * x * (square * (3 * _GELU_CUBIC) + _GELU_LINEAR)


def _mish(x: Term) -> Term:
    gate = x.unary("softplus").unary("tanh")
    return gate + x * (1 - gate * gate) * x.unary("sigmoid")


def _gelu(x: Term) -> Term:
    below = (x * math.sqrt(0.5)).unary("erf") * 0.5 + 0.5
    return below + x * _bell(x, 0.5, 1 / math.sqrt(2 * math.pi))


def _hard_swish(x: Term) -> Term:
    return x.compare("<", 3).select(x.compare(">", -3).select(x * (1 / 3) + 0.5, 0), 1)


# Each takes g, the input x, the output y, alpha and beta. Where y will do, x need not be kept.
UNARY_RULES: dict[str, Callable[[Term, Term, Term, float, float], Term]] = {
    "abs": lambda g, x, y, a, b: g * x.unary("sign"),
    "atan": lambda g, x, y, a, b: g / (x * x + 1),
    "cos": lambda g, x, y, a, b: -g * x.unary("sin"),
    "elu": lambda g, x, y, a, b: x.compare(">", 0).select(g, g * (y + a)),
    "erf": lambda g, x, y, a, b: g * _bell(x, 1, 2 / math.sqrt(math.pi)),
    "exp": lambda g, x, y, a, b: g * y,
    "gelu": lambda g, x, y, a, b: g * _gelu(x),
    "gelu_tanh": lambda g, x, y, a, b: g * _gelu_tanh(x),
    "hard_sigmoid": lambda g, x, y, a, b: (g * a).inside(y, 0, 1),
    "hard_swish": lambda g, x, y, a, b: g * _hard_swish(x),
    "log": lambda g, x, y, a, b: g / x,
    "log_from_one": lambda g, x, y, a, b: (g / x).inside(x, 1, math.inf),
    "mish": lambda g, x, y, a, b: g * _mish(x),
    "neg": lambda g, x, y, a, b: -g,
    "reciprocal": lambda g, x, y, a, b: -g * y * y,
    "rsqrt": lambda g, x, y, a, b: g * y * y * y * -0.5,
    "sigmoid": lambda g, x, y, a, b: g * y * (1 - y),
    "sin": lambda g, x, y, a, b: g * x.unary("cos"),
    "softplus": lambda g, x, y, a, b: g * x.unary("sigmoid"),
    "softsign": lambda g, x, y, a, b: g * (1 - y.unary("abs")).unary("square"),
    "sqrt": lambda g, x, y, a, b: g * 0.5 / y,
    "square": lambda g, x, y, a, b: g * x * 2,
    "swish": lambda g, x, y, a, b: g * (y + x.unary("sigmoid") * (1 - y)),
    "tanh": lambda g, x, y, a, b: g * (1 - y * y),
    "threshold_relu": lambda g, x, y, a, b: x.compare(">", a).select(g, g * b),
}

_Partial = Callable[[Term, Term, Term, Term], Term]
# For each operand, a function of g, the operands a and b, and the output y.
BINARY_RULES: dict[str, tuple[_Partial, _Partial]] = {
    "add": (lambda g, a, b, y: g, lambda g, a, b, y: g),
    "sub": (lambda g, a, b, y: g, lambda g, a, b, y: -g),
    "mul": (lambda g, a, b, y: g * b, lambda g, a, b, y: g * a),
    "div": (lambda g, a, b, y: g / b, lambda g, a, b, y: -g * y / b),
    "max": (
        lambda g, a, b, y: a.compare(">=", b).select(g, 0),
        lambda g, a, b, y: a.compare(">=", b).select(0, g),
    ),
    "min": (
        lambda g, a, b, y: a.compare("<=", b).select(g, 0),
        lambda g, a, b, y: a.compare("<=", b).select(0, g),
    ),
    "pow": (
        lambda g, a, b, y: g * b * a.apply(ops.Binary("pow"), b - 1),
        lambda g, a, b, y: (g * y * a.unary("log")).inside(a, 0, math.inf),
    ),
    "prelu": (
        lambda g, a, b, y: a.compare(">", 0).select(g, g * b),
        lambda g, a, b, y: a.compare(">", 0).select(0, g * a),
    ),
    "squared_difference": (lambda g, a, b, y: g * (a - b) * 2, lambda g, a, b, y: g * (b - a) * 2),
}


def _add(tape: Tape, x: Tensor, gradient: Term) -> None:
    if x in tape.active:
        tape.add(x, gradient.fitted(x.shape).tensor)


def _unary(tape: Tape, node: Node, op: ops.Unary, g: Term) -> None:
    x, y = tape.term(node.inputs[0]), tape.term(node.output)
    _add(tape, x.tensor, UNARY_RULES[op.function](g, x, y, op.alpha, op.beta))


def _binary(tape: Tape, node: Node, op: ops.Binary, g: Term) -> None:
    a, b, y = map(tape.term, (*node.inputs, node.output))
    for x, partial in zip(node.inputs, BINARY_RULES[op.kind], strict=True):
        if x in tape.active:
            _add(tape, x, partial(g, a, b, y))


def _select(tape: Tape, node: Node, op: ops.Select, g: Term) -> None:
    condition = tape.term(node.inputs[0])
    _add(tape, node.inputs[1], condition.select(g, 0))
    _add(tape, node.inputs[2], condition.select(0, g))


def _same_values(tape: Tape, node: Node, op: Op, g: Term) -> None:
    _add(tape, node.inputs[0], g.reshape(node.inputs[0].shape))


def _transpose(tape: Tape, node: Node, op: ops.Transpose, g: Term) -> None:
    tape.add(node.inputs[0], tape.builder.transpose(g.tensor, np.argsort(op.order).tolist()))


def _slice(tape: Tape, node: Node, op: ops.Slice, g: Term) -> None:
    tape.add_part(node.inputs[0], op.ranges, g.tensor)


def _pad(tape: Tape, node: Node, op: ops.Pad, g: Term) -> None:
    x = node.inputs[0]
    kept = (range(before, before + n) for (before, _), n in zip(op.amounts, x.shape, strict=True))
    tape.add(x, tape.builder.add(ops.Slice(tuple(kept)), g.tensor))


def _concat(tape: Tape, node: Node, op: ops.Concat, g: Term) -> None:
    start = 0
    for x in node.inputs:
        kept = range(start, start + x.shape[op.axis])
        tape.add(x, tape.builder.slice(g.tensor, op.axis, kept))
        start = kept.stop


def _picked(tape: Tape, x: Tensor, axis: int, picks: Tensor, g: Term) -> None:
    """For an op that picks along an axis, as the product with `picks` [picked, length] would."""
    (picked, length), inner = picks.shape, math.prod(x.shape[axis + 1 :])
    indices = (
        Index(math.prod(x.shape[:axis]), picked * inner, 0, length * inner),
        Index(length, 0, 1, inner),
        Index(inner, 1, 0, 1),
        Index(picked, inner, length),
    )
    tape.add_product(x, Contract(x.shape, indices), g.tensor, picks)


def _take(tape: Tape, node: Node, op: ops.Take, g: Term) -> None:
    x = node.inputs[0]
    picks = np.equal.outer(op.indices, np.arange(x.shape[op.axis]))
    _picked(tape, x, op.axis, constant(picks.astype(np.float32)), g)


def _gather(tape: Tape, node: Node, op: ops.Gather, g: Term) -> None:
    table, indices = node.inputs
    if op.batch_axes:
        raise _no_gradient(node, "a gather from several tables")
    rows = table.shape[0]
    at = tape.term(tape.builder.add(ops.Convert(), indices, to=(table.dtype, None)))
    at = at.compare("<", 0).select(at + rows, at).apply(ops.Clip(clamp=(0, rows - 1)))
    _picked(tape, table, 0, at.reshape((indices.size, 1)).compare("==", np.arange(rows)).tensor, g)


def _contract(tape: Tape, node: Node, op: Contract, g: Term) -> None:
    a, b, *addend = node.inputs
    if b in tape.active:  # first, since `a` is then free to be overwritten
        tape.add_product(b, op.for_b(b.shape), a, g.tensor)
    if a in tape.active:
        tape.add_product(a, op.for_a(a.shape), g.tensor, b)
    for x in addend:
        tape.add(x, g.tensor)


def _matmul(tape: Tape, node: Node, op: ops.MatMul, g: Term) -> None:
    _contract(tape, node, products.matrix_product(*(x.shape for x in node.inputs)), g)


def _through_window(
    tape: Tape, x: Tensor, padding: tuple[tuple[int, int], ...], op: Contract, g: Term, b: Tensor
) -> None:
    """For a product of `b` and `x` with this padding around its height and width."""
    if padding == NO_PADDING:
        tape.add_product(x, op.for_a(x.shape), g.tensor, b)
        return
    pad = ops.Pad(((0, 0), *padding, (0, 0)))
    whole = tape.builder.add(op.for_a(*pad.shapes(x.shape)), g.tensor, b)
    _pad(tape, Node(tape.builder.layer, pad, (x,), (whole,)), pad, tape.term(whole))


def _weighted(tape: Tape, node: Node, op: ops.Weighted, g: Term) -> None:
    """A frozen layer, which only passes the gradient on."""
    x, window = node.inputs[0], products.window_of(op)
    image = products.padded(tape.builder, x, window)
    product = products.layer_product(op, image.shape, node.output.shape)
    _through_window(tape, x, window.padding, product, g, constant(op.weights))


def _pool(tape: Tape, node: Node, op: ops.Pool, g: Term) -> None:
    x, y, builder = node.inputs[0], node.output, tape.builder
    image = products.padded(builder, x, op.window, _LOWEST)
    if op.kind == "average":
        rows, columns = (op.counts(x.shape, axis, op.counted_padding) for axis in (0, 1))
        product = products.window_sums(op.window, image.shape, y.shape)
        shares = g * (1 / np.outer(rows, columns)[..., None])
    else:
        product = products.window_taps(op.window, image.shape, y.shape)
        is_largest = tape.term(builder.add(product, image, _ONE)).compare("==", tape.term(y))
        shares = is_largest.select(g / is_largest.sum(0), 0)
    _through_window(tape, x, op.window.padding, product, shares, _ONE)


def _reduce(tape: Tape, node: Node, op: ops.Reduce, g: Term) -> None:
    x, y = tape.term(node.inputs[0]), tape.term(node.output)
    if op.kind == "prod":
        raise _no_gradient(node, "a product along an axis")
    if op.kind == "mean":
        g = g * (node.output.size / x.tensor.size)
    elif op.kind != "sum":
        is_extreme = x.compare("==", y)
        g = is_extreme.select(g / is_extreme.sum(*op.axes), 0)
    _add(tape, x.tensor, g)


def _softmax(tape: Tape, node: Node, op: ops.Softmax, g: Term) -> None:
    y = tape.term(node.output)
    gradient = g - y.unary("exp") * g.sum(-1) if op.log else y * (g - (g * y).sum(-1))
    _add(tape, node.inputs[0], gradient * op.beta)


def _normalize(tape: Tape, node: Node, op: ops.Normalize, g: Term) -> None:
    def mean(x: Term) -> Term:
        return x.sum(-1) * (1 / x.tensor.shape[-1])

    x = tape.term(node.inputs[0])
    if op.centre:
        x, g = x - mean(x), g - mean(g)
    inverse = (mean(x * x) + op.epsilon).unary("rsqrt")
    _add(tape, node.inputs[0], (g - x * (mean(g * x) * inverse * inverse)) * inverse)


RULES: dict[type[Op], Rule] = {
    ops.Unary: _unary,
    ops.Binary: _binary,
    ops.Select: _select,
    ops.Convert: _same_values,
    ops.Clip: _same_values,
    ops.Reshape: _same_values,
    ops.Transpose: _transpose,
    ops.Slice: _slice,
    ops.Pad: _pad,
    ops.Concat: _concat,
    ops.Take: _take,
    ops.Gather: _gather,
    ops.Contract: _contract,
    ops.MatMul: _matmul,
    ops.Dense: _weighted,
    ops.Conv: _weighted,
    ops.Depthwise: _weighted,
    ops.Pool: _pool,
    ops.Reduce: _reduce,
    ops.Softmax: _softmax,
    ops.Normalize: _normalize,
}


def apply_rule(tape: Tape, node: Node, gradient: Tensor) -> None:
    """Raises UnsupportedModel for an op that has no gradient."""
    op, g = node.op, tape.term(gradient)
    if type(op) not in RULES:
        raise _no_gradient(node, f"its {type(op).__name__} operation")
    if isinstance(op, ops.Unary) and op.function in STEP_FUNCTIONS:
        return
    if isinstance(op, ops.Clamped):
        g = g.inside(tape.term(node.output), *op.clamp)
    RULES[type(op)](tape, node, op, g)


def _no_gradient(node: Node, what: str) -> UnsupportedModel:
    return UnsupportedModel(
        f"{node.name}: {what} has no gradient, so the layers before it cannot be trained",
        "name only layers after it in --trainable",
    )

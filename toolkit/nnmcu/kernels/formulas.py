"""Each elementwise op as an expression of its operands."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import FLOAT32, Node, Tensor
from nnmcu.kernels.expressions import Int, Real, Table, Value
from nnmcu.kernels.values import rescaled, shifted, stored
from nnmcu.ops import Binary, Compare, Convert, IntegerBinary, Select, Unary
from nnmcu.ops.activations import TFLITE_SIGMOID_POINTS, TfliteRsqrt

Formula = Callable[..., Value]
# The tail is exp(-x * x / 2) times a series in 1 / (1 + scale * x), fitted for an error of 1e-8.
_TAIL_SCALE, _TAIL_END = 0.28, 13.0
_TAIL_SERIES = -0.1065502, 0.3929812, -0.24216622, 0.2731878, 0.06574018, 0.11680723
_TWICE_ATANH_SERIES = [2 / n for n in range(13, 1, -2)]
_SOFTSIGN_END, _MISH_END = 2.0**30, 20.0  # from here on, their ratios round to 1
_call, _ZERO, _ONE = Real.apply, Real.of(0), Real.of(1)


def _where(x: Real, relation: str, limit: float, a: Real, b: Real) -> Real:
    return x.compare(relation, Real.of(limit)).choose_real(a, b)


def _series(x: Real, coefficients: Sequence[float]) -> Real:
    """A polynomial with no constant term, from the highest power down."""
    total = x * coefficients[0]
    for coefficient in coefficients[1:]:
        total = (total + coefficient) * x
    return total


def _softplus(x: Real) -> Real:
    """max(x, 0) + log(1 + u) for u = exp(-|x|). That logarithm is 2 * atanh(u / (2 + u))."""
    u = _call("nn_exp", _call("float_negate", _call("fabsf", x)))
    s = u * _call("nn_moderate_reciprocal", u + 2)
    return x.clamp(0, np.inf) + s * (_series(s * s, _TWICE_ATANH_SERIES) + 2)


def _mish(x: Real) -> Real:
    """tanh(log(1 + u)) is n / (n + 2), for n = u * (u + 2)."""
    u = _call("nn_exp_unlimited", x.clamp(-np.inf, _MISH_END))
    n = u * (u + 2)
    return x * (n * _call("nn_moderate_reciprocal", n + 2)).clamp(-np.inf, 1)


def _gelu(x: Real) -> Real:
    """max(x, 0), less |x| times the normal distribution's tail beyond |x|."""
    size = _call("fabsf", x).clamp(-np.inf, _TAIL_END)
    t = _call("nn_moderate_reciprocal", size * _TAIL_SCALE + 1)
    tail = _series(t, _TAIL_SERIES) * _call("nn_exp", size * size * -0.5)
    return x.clamp(0, np.inf) - size * tail


def _softsign(x: Real) -> Real:
    x = x.clamp(-_SOFTSIGN_END, _SOFTSIGN_END)
    return x * _call("nn_moderate_reciprocal", _call("fabsf", x) + 1)


def _square(x: Real) -> Real:
    return x * x


# Each takes x, alpha and beta.
FLOAT_UNARY: dict[str, Callable[[Real, float, float], Real]] = {
    "abs": lambda x, a, b: _call("fabsf", x),
    "atan": lambda x, a, b: _call("atanf", x),
    "ceil": lambda x, a, b: _call("ceilf", x),
    "cos": lambda x, a, b: _call("cosf", x),
    "elu": lambda x, a, b: _where(x, ">", 0, x, _call("nn_expm1", x) * a),
    "erf": lambda x, a, b: _call("erff", x),
    "exp": lambda x, a, b: _call("nn_exp_unlimited", x),
    "floor": lambda x, a, b: _call("floorf", x),
    "gelu": lambda x, a, b: _gelu(x),
    "gelu_tanh": lambda x, a, b: x * _call("nn_sigmoid", x * (x * 0.07135482 * x + 1.5957691)),
    "hard_sigmoid": lambda x, a, b: (x * a + b).clamp(0, 1),
    "hard_swish": lambda x, a, b: x * (x * 0.16666667 + 0.5).clamp(0, 1),
    "log": lambda x, a, b: _call("logf", x),
    "log_from_one": lambda x, a, b: _call("logf", x.clamp(1, np.inf)),
    "mish": lambda x, a, b: _mish(x),
    "neg": lambda x, a, b: _call("float_negate", x),
    "reciprocal": lambda x, a, b: _ONE / x,
    "round": lambda x, a, b: _call("rintf", x),
    "rsqrt": lambda x, a, b: _ONE / _call("sqrtf", x),
    "sigmoid": lambda x, a, b: _call("nn_sigmoid", x),
    "sign": lambda x, a, b: _where(x, ">", 0, _ONE, _where(x, "<", 0, Real.of(-1), _ZERO)),
    "sin": lambda x, a, b: _call("sinf", x),
    "softplus": lambda x, a, b: _softplus(x),
    "softsign": lambda x, a, b: _softsign(x),
    "sqrt": lambda x, a, b: _call("sqrtf", x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: x * _call("nn_sigmoid", x),
    "tanh": lambda x, a, b: _call("nn_tanh", x),
    "threshold_relu": lambda x, a, b: _where(x, ">", a, x, (x - a) * b),
}
FLOAT_BINARY: dict[str, Callable[[Real, Real], Real]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "max": lambda a, b: _call("float_max", a, b),
    "min": lambda a, b: _call("float_min", a, b),
    "pow": lambda a, b: _call("powf", a, b),
    "prelu": lambda x, slope: _where(x, ">=", 0, x, x * slope),
    "squared_difference": lambda a, b: _square(a - b),
}
_INTEGER_BINARY = {
    "add": "nn_wrapping_add",
    "sub": "nn_wrapping_subtract",
    "mul": "nn_wrapping_multiply",
    "div": "nn_wrapping_divide",
    "max": "max",
    "min": "min",
}
# TFLite's table less 32768, and mirrored so that the sign needs no branch.
_RIGHT_HALF = np.append(TFLITE_SIGMOID_POINTS, 65535) - 32768
_SIGMOID = Table("points", np.append(-_RIGHT_HALF[:0:-1], _RIGHT_HALF).astype(np.int16), 256)


def literal(tensor: Tensor) -> Value:
    """A constant whose values are all the same."""
    assert tensor.data is not None
    value = tensor.data.flat[0]
    return Real.of(value) if tensor.dtype == FLOAT32 else Int.of(int(value))


def formula(node: Node) -> Formula:
    """From the node's raw operands to its raw output."""
    op = node.op
    if isinstance(op, Compare):
        return functools.partial(_compare, node, op)
    if isinstance(op, Select):
        return functools.partial(_select, node, op)
    if isinstance(op, IntegerBinary):
        return functools.partial(Int.apply, _INTEGER_BINARY[op.kind], *node.output.limits)
    if isinstance(op, Convert):
        return functools.partial(_convert, node, op)
    if isinstance(op, Binary):
        if op.rescales is None:
            return lambda a, b: FLOAT_BINARY[op.kind](a, b).clamp(*op.clamp)
        return _linear_form(node, op) or functools.partial(_binary, node, op)
    if isinstance(op, Unary) and op.curve is None:
        return lambda x: FLOAT_UNARY[op.function](x, op.alpha, op.beta)
    return functools.partial(_curve, node, op.curve if isinstance(op, Unary) else op)


def _compare(node: Node, op: Compare, *operands: Any) -> Value:
    if op.rescales:
        triples = zip(operands, node.inputs, op.rescales, strict=True)
        operands = tuple(rescaled(raw - each.zero_point, rescale) for raw, each, rescale in triples)
    test: Int = operands[0].compare(op.relation, operands[1])
    if not node.output.quant:
        return test.choose_real(_ONE, _ZERO)
    false, true = node.output.to_raw(np.array([0.0, 1.0])).tolist()
    return test.choose(Int.of(true), Int.of(false))


def _select(node: Node, op: Select, condition: Value, *choices: Any) -> Value:
    is_raw = isinstance(condition, Int)
    limit = Int.of(int(op.highest_false(node.inputs[0]))) if is_raw else Real.of(0.5)
    test = condition.compare(">", limit)
    if op.rescales:
        choices = tuple(
            stored(raw - tensor.zero_point, op, node.output, rescale)
            for raw, tensor, rescale in zip(choices, node.inputs[1:], op.rescales, strict=True)
        )
    if node.output.dtype == FLOAT32:
        return test.choose_real(*choices).clamp(*op.clamp)
    return test.choose(*choices)


def _convert(node: Node, op: Convert, x: Value) -> Value:
    source, output = node.inputs[0], node.output
    if isinstance(x, Int):
        steps = x - source.zero_point
        plain = source.quant is None and output.quant is None and output.dtype != FLOAT32
        if op.rescale or plain:
            return stored(steps, op, output, op.rescale)
        x = Real.apply("to_float", steps) * source.scale
    if output.dtype == FLOAT32:
        return x.clamp(*op.clamp)
    if output.quant is None:
        return Int.apply("truncate", *output.limits, x.clamp(*op.clamp))
    ends = op.raw_clamp(output)
    return Int.apply("quantize", *ends, x, Real.of(output.scale), output.zero_point, *ends)


def _curve(node: Node, curve: Any, x: Int) -> Int:
    if isinstance(curve, ops.Table):
        values = curve.values.astype(node.output.dtype)
        return Table("table", values, -node.inputs[0].limits[0]).at(x)
    if isinstance(curve, ops.Interpolate):
        return interpolated(curve, x).assume(*node.output.limits)
    if isinstance(curve, TfliteRsqrt):
        return _inverse_root(node, curve, x)
    assert isinstance(curve, ops.TfliteSigmoid), curve
    x = shifted(x * curve.multiplier, curve.shift)
    if curve.tanh:
        x = x.clamp(-65536, 65535)
        base, rise = _segment(_SIGMOID, x, 8)
        return (base + shifted(rise + (x >> 31), 8)).assume(-32767, 32767)
    x = x.clamp(1 - (255 << 9), (255 << 9) - 1)
    base, rise = _segment(_SIGMOID, x, 9)
    doubled = base + ((rise + (x >> 31) + (32769 << 9)) >> 9)  # with 1 more, to round the half
    return (doubled >> 1).assume(0, 32767)


def _segment(points: Table, x: Int, step_bits: int) -> tuple[Int, Int]:
    """The point at or before x, and how far the line to the next has risen, times 2**step_bits."""
    index = x >> step_bits
    base, steepest = points.at(index), int(np.abs(np.diff(points.values.astype(int))).max())
    return base, (points.at(index, 1) - base).assume(-steepest, steepest) * x.low_bits(step_bits)


def interpolated(curve: ops.Interpolate, x: Int) -> Int:
    points = Table("points", curve.points, len(curve.points) // 2)
    base, rise = _segment(points, x, curve.step_bits)
    if curve.extra_bits:
        between = (base + (rise >> curve.step_bits)).assume(base.low, base.high)
        return shifted(between, curve.extra_bits)
    return (base + shifted(rise, curve.step_bits)).assume(base.low, base.high)


def _inverse_root(node: Node, curve: TfliteRsqrt, raw: Int) -> Int:
    x, output = raw - node.inputs[0].zero_point, node.output
    root = Int.apply("nn_inverse_root_q20", 0, 1 << 20, x)
    y = (rescaled(root, curve.rescale) + output.zero_point).clamp(*output.limits)
    return x.compare(">", Int.of(0)).choose(y, Int.of(output.limits[1]))


def _binary(node: Node, op: Binary, *raw: Int) -> Int:
    assert op.rescales
    first, second, last = op.rescales
    a, b = (value - tensor.zero_point for value, tensor in zip(raw, node.inputs, strict=True))
    if op.kind == "div":
        constants = int(last.multiplier), int(last.right - last.left)
        quotient = Int.apply("nn_quotient", -(1 << 30), 1 << 30, a, b, *constants)
        return stored(quotient, op, node.output)
    if op.kind == "prelu":
        (low, high), zero = op.raw_clamp(node.output), node.output.zero_point
        above = rescaled(a.assume(0, a.high), first, zero)
        below = rescaled(a.assume(a.low, 0) * b, last, zero, low < zero)
        if above.is_wide or below.is_wide:
            above, below = above.clamp(low, high), below.clamp(low, high)
        return a.compare(">=", Int.of(0)).choose(above, below).clamp(low, high)
    a, b = rescaled(a, first), rescaled(b, second)
    if op.kind in ("max", "min"):
        pick = max if op.kind == "max" else min
        both = Int.apply(op.kind, pick(a.low, b.low), pick(a.high, b.high), a, b)
    else:
        difference = a - b
        squared = difference * difference
        both = {"add": a + b, "sub": difference, "mul": a * b}.get(op.kind, squared)
    return stored(both, op, node.output, last)


def _linear_form(node: Node, op: Binary) -> Formula | None:
    """A sum as (x * m + y * n + addend) >> bits, of the raw operands."""
    assert op.rescales
    if op.kind not in ("add", "sub"):
        return None
    found = _fitted_sum(node, op) if op.rescales[2].twice else _plain_sum(node, op)
    if found is None:
        return None
    (m, n, addend, bits), clamp = found, op.raw_clamp(node.output)
    return lambda x, y: ((x * m + addend + y * n) >> bits).clamp(*clamp)


def _plain_sum(node: Node, op: Binary) -> tuple[int, int, int, int] | None:
    """Our own sums have this form already, once the zero points join the addend."""
    assert op.rescales
    first, second, last = op.rescales
    if any(each.twice or each.right for each in (first, second)) or last.multiplier != 1:
        return None
    m, n = int(first.multiplier), int(second.multiplier) * (-1 if op.kind == "sub" else 1)
    zeros, bits = m * node.inputs[0].zero_point + n * node.inputs[1].zero_point, int(last.right)
    return m, n, (node.output.zero_point << bits) + (1 << bits >> 1) - zeros, bits


@functools.lru_cache(maxsize=256)
def _fitted_sum(node: Node, op: Binary) -> tuple[int, int, int, int] | None:
    """TFLite rounds three times. For 8-bit operands, try for the same output for every pair."""
    assert op.rescales
    first, second, last = op.rescales
    if any(tensor.dtype.itemsize > 1 for tensor in (*node.inputs, node.output)):
        return None
    a, b = (
        np.arange(t.limits[0], t.limits[1] + 1) if t.data is None else np.unique(t.data).astype(int)
        for t in node.inputs
    )
    ratios = [(each.real * last.real).item() for each in (first, second)]
    bits = 31 - int(256 * sum(ratios) + 256).bit_length()
    if bits < 8:
        return None
    ratios[1] *= -1 if op.kind == "sub" else 1
    wanted = op.integer(node, a[:, None], b[None]).astype(np.int64)
    low, high = op.raw_clamp(node.output)
    floors = np.where(wanted > low, wanted << bits, -(1 << 40))
    ceilings = np.where(wanted < high, wanted + 1 << bits, 1 << 40)
    for nudges in itertools.product((0, 1, -1), repeat=2):
        m, n = (round(ratio * 2**bits) + nudge for ratio, nudge in zip(ratios, nudges, strict=True))
        sums = np.add.outer(a * m, b * n)
        addend = int((floors - sums).max())
        if -(1 << 32) < addend < (ceilings - sums).min():
            return m, n, addend, bits
    return None

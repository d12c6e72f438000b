"""Each elementwise op as a C expression of its operands."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from nnmcu.ctext import c_float
from nnmcu.ir.graph import FLOAT32, Array, Node, Tensor
from nnmcu.kernels.kernel import Function
from nnmcu.kernels.logic import logic_formula
from nnmcu.kernels.values import Int, clamped, rescaled, stored
from nnmcu.ops import (
    Binary,
    Compare,
    Convert,
    IntegerBinary,
    Interpolate,
    Select,
    Table,
    TfliteSigmoid,
    Unary,
)
from nnmcu.ops.activations import TFLITE_SIGMOID_POINTS, TfliteRsqrt

Value = Int | str  # a string is a float expression
Formula = Callable[..., Value]

FLOAT_UNARY = {
    "abs": "fabsf({x})",
    "atan": "atanf({x})",
    "ceil": "ceilf({x})",
    "cos": "cosf({x})",
    "elu": "({x} > 0.0f ? {x} : {a} * nn_exp_minus({x}, 1.0f))",
    "erf": "erff({x})",
    "exp": "expf({x})",
    "floor": "floorf({x})",
    "gelu": "(0.5f * {x} * erfcf({x} * -0.70710678f))",
    "gelu_tanh": "({x} * nn_sigmoid({x} * (1.5957691f + 0.07135482f * {x} * {x})))",
    "hard_sigmoid": "nn_minf(nn_maxf({a} * {x} + {b}, 0.0f), 1.0f)",
    "hard_swish": "({x} * nn_minf(nn_maxf({x} * 0.16666667f + 0.5f, 0.0f), 1.0f))",
    "log": "logf({x})",
    "log_from_one": "logf(nn_maxf({x}, 1.0f))",
    "mish": "({x} * nn_tanh(log1pf(nn_exp({x}))))",
    "neg": "(-{x})",
    "reciprocal": "(1.0f / {x})",
    "round": "rintf({x})",
    "rsqrt": "(1.0f / sqrtf({x}))",
    "sigmoid": "nn_sigmoid({x})",
    "sign": "(float)(({x} > 0.0f) - ({x} < 0.0f))",
    "sin": "sinf({x})",
    "softplus": "(nn_maxf({x}, 0.0f) + log1pf(nn_exp(-fabsf({x}))))",
    "softsign": "({x} / (1.0f + fabsf({x})))",
    "sqrt": "sqrtf({x})",
    "square": "({x} * {x})",
    "swish": "({x} * nn_sigmoid({x}))",
    "tanh": "nn_tanh({x})",
    "threshold_relu": "({x} > {a} ? {x} : {b} * ({x} - {a}))",
}
FLOAT_BINARY = {
    "add": "({0} + {1})",
    "sub": "({0} - {1})",
    "mul": "({0} * {1})",
    "div": "({0} / {1})",
    "max": "nn_maxf({0}, {1})",
    "min": "nn_minf({0}, {1})",
    "pow": "powf({0}, {1})",
    "prelu": "({0} >= 0.0f ? {0} : {0} * {1})",
    "squared_difference": "(({0} - {1}) * ({0} - {1}))",
}


def loaded(text: str, tensor: Tensor) -> Value:
    return text if tensor.dtype == FLOAT32 else Int.raw(text, tensor)


def literal(tensor: Tensor) -> Value:
    assert tensor.data is not None
    value = tensor.data.flat[0]
    return f"({c_float(value)})" if tensor.dtype == FLOAT32 else Int.of(int(value))


def formula(node: Node, f: Function) -> Formula:
    """From the node's raw operands to its raw output. Declares any table that it needs."""
    op = node.op
    if isinstance(op, Compare | Select | IntegerBinary):
        return logic_formula(node)
    if isinstance(op, Convert):
        return functools.partial(_convert, node, op)
    if isinstance(op, Binary):
        if op.rescales is None:
            return lambda a, b: clamped(FLOAT_BINARY[op.kind].format(a, b), op)
        return _linear_form(node, op) or functools.partial(_binary, node, op)
    if isinstance(op, Unary) and op.curve is None:
        a, b = (f"({c_float(each)})" for each in (op.alpha, op.beta))
        return lambda x: FLOAT_UNARY[op.function].format(x=x, a=a, b=b)
    return _curve(node, op.curve if isinstance(op, Unary) else op, f)


def _convert(node: Node, op: Convert, x: Value) -> Value:
    source, output = node.inputs[0], node.output
    if isinstance(x, Int):
        steps = x - source.zero_point
        plain = source.quant is None and output.quant is None and output.dtype != FLOAT32
        if op.rescale or plain:
            return stored(steps, op, output, op.rescale)
        x = f"((float){steps.text} * {c_float(source.scale)})"
    if output.dtype == FLOAT32:
        return clamped(x, op)
    if output.quant is None:
        return Int.raw(f"(int32_t){clamped(x, op)}", output)
    low, high = op.raw_clamp(output)
    arguments = f"{c_float(output.scale)}, {output.zero_point}, {low}, {high}"
    return Int(f"nn_quantize({x}, {arguments})", low, high)


def _curve(node: Node, curve: Any, f: Function) -> Formula:
    if isinstance(curve, Table):
        table = f.constant("table", curve.values.astype(node.output.dtype))
        first = node.inputs[0].limits[0]
        bounds = int(curve.values.min()), int(curve.values.max())
        return lambda x: Int(f"({table} + {-first})[{x.text}]", *bounds)
    if isinstance(curve, Interpolate):
        table = _centre(f, curve.points)
        bits = f"{curve.step_bits}, {curve.extra_bits}"
        return lambda x: Int.raw(f"nn_interpolate({table}, {x.text}, {bits})", node.output)
    if isinstance(curve, TfliteRsqrt):
        return functools.partial(_inverse_root, node, curve)
    assert isinstance(curve, TfliteSigmoid), curve
    half = np.append(TFLITE_SIGMOID_POINTS, 65535)  # mirrored, so that the sign needs no branch
    table = _centre(f, np.append(65536 - half[:0:-1], half).astype(np.uint16))

    def compute(x: Int) -> Int:
        x = (x * curve.multiplier + (1 << curve.shift >> 1)) >> curve.shift
        if curve.tanh:
            x = x.clamp(-65536, 65535)
            return Int(f"(nn_sigmoid_curve({table}, {x.text}, 8, 8) - 32768)", -32767, 32767)
        x = x.clamp(1 - (255 << 9), (255 << 9) - 1)
        return Int(f"nn_sigmoid_curve({table}, {x.text}, 9, 10)", 0, 32767)

    return compute


def _inverse_root(node: Node, curve: TfliteRsqrt, raw: Int) -> Int:
    x, output = raw - node.inputs[0].zero_point, node.output
    root = Int(f"nn_times(1, nn_inverse_root({x.text}), 20)", 0, 1 << 20)
    y = (rescaled(root, curve.rescale) + output.zero_point).clamp(*output.limits)
    return Int.raw(f"({x.text} > 0 ? {y.text} : {output.limits[1]})", output)


def _centre(f: Function, points: Array) -> str:
    """A pointer to the middle of a table, so that signed values index it directly."""
    known = set(f.constants)
    table = f.constant("points", points)
    if table not in known:
        f(f"{table} += {len(points) // 2};", f"NN_OPAQUE({table});")
    return table


def _binary(node: Node, op: Binary, *raw: Int) -> Int:
    assert op.rescales
    first, second, last = op.rescales
    a, b = (value - tensor.zero_point for value, tensor in zip(raw, node.inputs, strict=True))
    if op.kind == "div":
        text = f"nn_quotient({a.text}, {b.text}, {last.multiplier}, {last.right - last.left})"
        return stored(Int(text, -(1 << 30), 1 << 30), op, node.output)
    if op.kind == "prelu":
        above = stored(Int(a.text, 0, max(a.high, 0)), op, node.output, first)
        below = stored(Int(a.text, min(a.low, 0), 0) * b, op, node.output, last)
        return Int.raw(f"({a.text} >= 0 ? {above.text} : {below.text})", node.output)
    a, b = rescaled(a, first), rescaled(b, second)
    if op.kind in ("max", "min"):
        pick = max if op.kind == "max" else min
        both = Int(f"nn_{op.kind}({a.text}, {b.text})", pick(a.low, b.low), pick(a.high, b.high))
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

"""Comparisons, choices and arithmetic on plain integers, as C expressions of their operands."""

import functools
from collections.abc import Callable

import numpy as np

from nnmcu.ir.graph import Node
from nnmcu.kernels.values import Int, clamped, rescaled, stored
from nnmcu.ops import Compare, IntegerBinary, Select

Value = Int | str  # a string is a float expression

_INTEGER_BINARY = {
    "add": "nn_wrapping_add({0}, {1})",
    "sub": "(int32_t)((uint32_t){0} - (uint32_t){1})",
    "mul": "(int32_t)((uint32_t){0} * (uint32_t){1})",
    "div": "({0} / {1})",
    "max": "nn_max({0}, {1})",
    "min": "nn_min({0}, {1})",
}
# C leaves a quotient undefined where the divisor is 0, and for the lowest value over -1.
_GUARDED_QUOTIENT = "({1} == 0 ? 0 : {1} == -1 ? (int32_t)(0u - (uint32_t){0}) : {0} / {1})"


def logic_formula(node: Node) -> Callable[..., Value]:
    """From the node's raw operands to its raw output."""
    if isinstance(node.op, Compare):
        return functools.partial(_compare, node, node.op)
    if isinstance(node.op, Select):
        return functools.partial(_select, node, node.op)
    assert isinstance(node.op, IntegerBinary)
    return functools.partial(_integer_binary, node, node.op)


def _text(value: Value) -> str:
    return value.text if isinstance(value, Int) else value


def _compare(node: Node, op: Compare, *operands: Value) -> Value:
    if op.rescales:
        operands = tuple(
            rescaled(raw - tensor.zero_point, rescale)
            for raw, tensor, rescale in zip(operands, node.inputs, op.rescales, strict=True)
            if isinstance(raw, Int)
        )
    test = f" {op.relation} ".join(map(_text, operands))
    if not node.output.quant:
        return f"({test} ? 1.0f : 0.0f)"
    false, true = node.output.to_raw(np.array([0.0, 1.0])).tolist()
    return Int(f"({test} ? {true} : {false})", false, true)


def _select(node: Node, op: Select, condition: Value, *choices: Value) -> Value:
    limit = op.highest_false(node.inputs[0])
    test = f"{condition.text} > {limit}" if isinstance(condition, Int) else f"{condition} > 0.5f"
    if op.rescales:
        choices = tuple(
            stored(raw - tensor.zero_point, op, node.output, rescale)
            for raw, tensor, rescale in zip(choices, node.inputs[1:], op.rescales, strict=True)
            if isinstance(raw, Int)
        )
    a, b = choices
    text = f"({test} ? {_text(a)} : {_text(b)})"
    if isinstance(a, Int) and isinstance(b, Int):
        return Int(text, min(a.low, b.low), max(a.high, b.high))
    return clamped(text, op)


def _integer_binary(node: Node, op: IntegerBinary, a: Int, b: Int) -> Int:
    pattern = _INTEGER_BINARY[op.kind]
    if op.kind == "div" and b.low == b.high == 0:
        return Int.of(0)
    if op.kind == "div" and b.low <= 0:
        pattern = _GUARDED_QUOTIENT
    return Int.raw(pattern.format(a.text, b.text), node.output)

"""Expressions of integers and floats, and their text in C.

An expression is a leaf, which is a constant or some C text, or an operation on other expressions.
`isa.sweeps` defines the operations that instruction sets may know. One that is not in the tables
here is written as a call to the C function of its name.

Every integer carries its bounds, so that each step is written in the narrowest form that is exact.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_float
from nnmcu.ir.fixed import INT32_MAX, INT32_MIN
from nnmcu.ir.graph import Array, Tensor
from nnmcu.isa.sweeps import saturation_bits
from nnmcu.ops.logic import RELATIONS


class Expression:
    """What integers, floats and tables share. They are compared by identity."""

    name: str  # of the operation; for a leaf, C that is safe to use as an operand
    operands: tuple[Expression, ...]

    @property
    def text(self) -> str:
        """In C, and safe to use as an operand."""
        return c_operand(self, {})

    def compare(self, relation: str, other: Expression) -> Int:
        return Int(relation, 0, 1, (self, other))


@dataclass(frozen=True, eq=False)
class Int(Expression):
    """An expression of type int32_t, or of int64_t if its bounds need that."""

    name: str
    low: int
    high: int
    operands: tuple[Expression, ...] = ()

    @staticmethod
    def of(number: Int | int) -> Int:
        return number if isinstance(number, Int) else Int(str(number), int(number), int(number))

    @staticmethod
    def raw(text: str, tensor: Tensor) -> Int:
        return Int(text, *tensor.limits)

    @staticmethod
    def apply(operation: str, low: int, high: int, *operands: Expression | int) -> Int:
        """An operation whose result has these bounds. If they meet, it is a constant."""
        if low == high:
            return Int.of(low)
        given = (each if isinstance(each, Expression) else Int.of(each) for each in operands)
        return Int(operation, low, high, tuple(given))

    @property
    def is_wide(self) -> bool:
        return self.low < INT32_MIN or self.high > INT32_MAX

    @property
    def constant(self) -> int | None:
        return self.low if self.low == self.high else None

    def compare(self, relation: str, other: Expression) -> Int:
        """A constant, if the bounds decide it."""
        assert isinstance(other, Int)
        low, high = self.low - other.high, self.high - other.low
        differences = np.array([low, min(max(low, 0), high), high], object)
        answers = RELATIONS[relation](differences, np.zeros(3, object))
        return Int.apply(relation, int(answers.all()), int(answers.any()), self, other)

    def named(self, text: str) -> Int:
        """A leaf with the same bounds."""
        return Int(text, self.low, self.high)

    def __add__(self, other: Int | int) -> Int:
        other = Int.of(other)
        if self.constant is not None and other.constant is None:
            return other + self
        if other.constant is None:
            return Int.apply("add", self.low + other.low, self.high + other.high, self, other)
        x, number = self, other.constant
        if self.name in ("add", "subtract") and not self.is_wide:
            first, second = self.operands
            if isinstance(first, Int) and isinstance(second, Int) and second.constant is not None:
                x, number = first, number + (second.low if self.name == "add" else -second.low)
        name = "add" if number > 0 else "subtract"
        return Int.apply(name, x.low + number, x.high + number, x, abs(number)) if number else x

    def __sub__(self, other: Int | int) -> Int:
        other = Int.of(other)
        if other.constant is not None:
            return self + -other.constant
        return Int.apply("subtract", self.low - other.high, self.high - other.low, self, other)

    def __mul__(self, other: Int | int) -> Int:
        other = Int.of(other)
        if self.constant is not None and other.constant is None:
            return other * self
        if other.constant == 1:
            return self
        if self.name == "multiply" and other.constant is not None:
            first, second = self.operands
            if isinstance(first, Int) and isinstance(second, Int) and second.constant is not None:
                return first * (second.constant * other.constant)
        ends = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return Int.apply("multiply", min(ends), max(ends), self, other)

    def __rshift__(self, bits: Int | int) -> Int:
        bits = Int.of(min(bits, 63 if self.is_wide else 31) if isinstance(bits, int) else bits)
        ends = [end >> n for end in (self.low, self.high) for n in (bits.low, bits.high)]
        return Int.apply("shift_right", min(ends), max(ends), self, bits) if bits.high else self

    def low_bits(self, count: int) -> Int:
        return Int.apply("and", 0, (1 << count) - 1, self, (1 << count) - 1)

    def clamp(self, low: int, high: int) -> Int:
        ends = min(max(self.low, low), high), max(min(self.high, high), low)
        return self if ends == (self.low, self.high) else Int.apply("clamp", *ends, self, low, high)

    def assume(self, low: int, high: int) -> Int:
        """The same value, where it is known to lie within these bounds or else not to be used."""
        ends = min(max(self.low, low), high), max(min(self.high, high), low)
        return self if ends == (self.low, self.high) else Int.apply("assume", *ends, self)

    def choose(self, a: Int, b: Int) -> Int:
        """Of a test: `a` where it holds, and `b` elsewhere."""
        if self.constant is not None:
            return a if self.constant else b
        return Int.apply("select", min(a.low, b.low), max(a.high, b.high), self, a, b)

    def choose_real(self, a: Real, b: Real) -> Real:
        if self.constant is not None:
            return a if self.constant else b
        return Real.apply("select", self, a, b)


@dataclass(frozen=True, eq=False)
class Real(Expression):
    """An expression of type float."""

    name: str
    operands: tuple[Expression, ...] = ()
    constant: float | None = None

    @staticmethod
    def of(number: Real | float) -> Real:
        return number if isinstance(number, Real) else Real(c_float(number), (), float(number))

    @staticmethod
    def apply(operation: str, *operands: Expression | float) -> Real:
        given = (each if isinstance(each, Expression) else Real.of(each) for each in operands)
        return Real(operation, tuple(given))

    def __add__(self, other: Real | float) -> Real:
        return self if Real.of(other).constant == 0 else Real.apply("float_add", self, other)

    def __sub__(self, other: Real | float) -> Real:
        return self if Real.of(other).constant == 0 else Real.apply("float_subtract", self, other)

    def __mul__(self, other: Real | float) -> Real:
        return self if Real.of(other).constant == 1 else Real.apply("float_multiply", self, other)

    def __truediv__(self, other: Real | float) -> Real:
        return self if Real.of(other).constant == 1 else Real.apply("float_divide", self, other)

    def clamp(self, low: float, high: float) -> Real:
        """An infinite limit costs nothing."""
        raised = Real.apply("float_max", self, low) if np.isfinite(low) else self
        return Real.apply("float_min", raised, high) if np.isfinite(high) else raised


@dataclass(frozen=True, eq=False)
class Table(Expression):
    """Constants to look up. Index 0 stands for the one at `origin`."""

    name: str
    values: Array
    origin: int = 0
    operands: tuple[Expression, ...] = ()

    def at(self, index: Int, offset: int = 0) -> Int:
        ends = int(self.values.min()), int(self.values.max())
        return Int.apply("lookup", *ends, self, index, offset)


Value = Int | Real
Names = Mapping[Expression, str]  # C text to write in place of these expressions

_ATOM, _PRODUCT, _SUM, _LOOSE = range(4)  # how tightly a text binds
_INFIX = {
    "add": ("+", _SUM),
    "subtract": ("-", _SUM),
    "multiply": ("*", _PRODUCT),
    "shift_right": (">>", _LOOSE),
    "and": ("&", _LOOSE),
    "float_add": ("+", _SUM),
    "float_subtract": ("-", _SUM),
    "float_multiply": ("*", _PRODUCT),
    "float_divide": ("/", _PRODUCT),
} | {relation: (relation, _LOOSE) for relation in RELATIONS}
_PREFIX = {"to_float": "(float)", "truncate": "(int32_t)"}
_FUNCTIONS = {
    "float_max": "nn_maxf",
    "float_min": "nn_minf",
    **{name: f"nn_{name}" for name in ("min", "max", "shift_left", "less_if_negative", "quantize")},
    **{name: f"nn_{name}" for name in ("high", "high_rounded", "high_product")},
}


def c_text(value: Expression, names: Names) -> str:
    """For a place that needs no parentheses, such as an argument."""
    return _written(value, names)[0]


def c_operand(value: Expression, names: Names, loosest: int = _ATOM) -> str:
    text, binding = _written(value, names)
    return text if binding <= loosest else f"({text})"


def _is_wide(value: Expression) -> bool:
    return isinstance(value, Int) and value.is_wide


def _written(value: Expression, names: Names) -> tuple[str, int]:
    """The text, and how tightly it binds."""
    name, operands = value.name, value.operands
    if value in names or not operands:
        return names.get(value, name), _ATOM
    if name in _INFIX:
        return _infix(value, names)
    if name in _PREFIX:
        return _PREFIX[name] + c_operand(operands[0], names), _ATOM
    if name == "assume":
        return _written(operands[0], names)
    if name == "float_negate":
        text = c_operand(operands[0], names)
        return text[1:] if text.startswith("-") else f"-{text}", _SUM
    if name == "select":
        a, b = (c_operand(each, names, _SUM) for each in operands[1:])
        return f"{c_text(operands[0], names)} ? {a} : {b}", _LOOSE
    if name == "lookup":
        table, index, offset = operands
        assert isinstance(offset, Int)
        at = f"{c_operand(index, names, _SUM)} + {offset.low}" if offset.low else None
        return f"{c_text(table, names)}[{at or c_text(index, names)}]", _ATOM
    if name == "clamp":
        return _clamp(value, names), _ATOM
    if name == "high_product" and isinstance(x := operands[0], Int) and not (x * 2).is_wide:
        name, operands = "high_rounded", (x * 2, operands[1])
    arguments = ", ".join(c_text(each, names) for each in operands)
    return f"{_FUNCTIONS.get(name, name)}({arguments})", _ATOM


def _infix(value: Expression, names: Names) -> tuple[str, int]:
    operator, binding = _INFIX[value.name]
    first, second = value.operands
    # Under a shift or a mask, compilers warn of a sum that has no parentheses.
    loosest = {_SUM: (_SUM, _PRODUCT), _PRODUCT: (_PRODUCT, _ATOM)}.get(binding, (_ATOM, _ATOM))
    left, right = c_operand(first, names, loosest[0]), c_operand(second, names, loosest[1])
    has_wide_operand = _is_wide(first) or _is_wide(second)
    if _is_wide(value) and not has_wide_operand:
        left = f"(int64_t){c_operand(first, names)}"
    if has_wide_operand and not _is_wide(value) and value.name not in RELATIONS:
        return f"(int32_t)({left} {operator} {right})", _ATOM
    return f"{left} {operator} {right}", binding


def _clamp(value: Expression, names: Names) -> str:
    x, lowest, highest = value.operands
    assert isinstance(x, Int) and isinstance(lowest, Int) and isinstance(highest, Int)
    text, low, high = c_text(x, names), lowest.low, highest.high
    if x.is_wide:
        return f"nn_narrow({text}, {max(low, -INT32_MAX)}, {high})"
    if bits := saturation_bits(low, high):
        return f"NN_SATURATE({text}, {bits})"
    if x.low < low and x.high > high:
        return f"nn_clamp({text}, {low}, {high})"
    return f"nn_max({text}, {low})" if x.low < low else f"nn_min({text}, {high})"

"""Arithmetic and logic on tensors, which broadcast."""

import functools

import numpy as np

from nnmcu.importers import functions
from nnmcu.importers.operators import ANY
from nnmcu.importers.tflite.call import FLOAT, OPERATORS, Call, convert, unsupported
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT8, INT16, INT32, Quant, Tensor
from nnmcu.ops import Binary, Builder, Compare, Select, Unary
from nnmcu.ops.compose import Storage
from nnmcu.ops.logic import INTEGER_BINARY

Rescales = tuple[Rescale, Rescale, Rescale]
SAME = Rescale.exact()
_RELATIONS = {
    "LESS": "<",
    "LESS_EQUAL": "<=",
    "GREATER": ">",
    "GREATER_EQUAL": ">=",
    "EQUAL": "==",
    "NOT_EQUAL": "!=",
}
_KINDS = {"MAXIMUM": "max", "MINIMUM": "min", "LOGICAL_AND": "min", "LOGICAL_OR": "max"}


def _rescales(kind: str, a: Tensor, b: Tensor, output: Tensor) -> Rescales | None:
    """TFLite Micro's constants, where it has a right kernel."""
    if not all(x.quant and x.dtype in (INT8, INT16) for x in (a, b, output)):
        return None
    if kind in ("add", "sub", "squared_difference"):
        # Both inputs go to steps of twice the coarser scale, with more fractional bits.
        degree, narrow = 1 + (kind == "squared_difference"), a.dtype == b.dtype == INT8
        bits = (20 if narrow else 15) if degree == 1 else (7 if narrow else 0)
        common = 2 * max(a.scale, b.scale)
        first, second = (Rescale.tflite(x.scale / common).after_left_shift(bits) for x in (a, b))
        return first, second, Rescale.tflite((common / 2**bits) ** degree / output.scale)
    if kind in ("mul", "prelu"):
        first = SAME if kind == "mul" else Rescale.tflite(a.scale / output.scale)
        return first, SAME, Rescale.tflite(a.scale * b.scale / output.scale)
    if kind == "div":
        factor = a.scale / (b.scale * output.scale)
        fits = factor * np.ptp(a.limits) < 2**30
        return (SAME, SAME, Rescale.tflite(factor)) if fits else None
    return (SAME, SAME, SAME) if kind in ("max", "min") else None


def on_plain_integers(call: Call) -> bool:
    """A constant of 64 bits was cut to 32 as it was read, which only a bound or an index bears."""
    if not all(x.dtype == INT32 and not x.quant for x in (*call.given, call.output)):
        return False
    for x in call.given:
        origin = call.importer.origins.get(x)
        if (
            origin
            and x.data is not None
            and origin.data is not None
            and (origin.data != x.data).any()
        ):
            raise unsupported("a constant of more than 32 bits", "cast the values to float first")
    return True


@OPERATORS.define("ADD SUB MUL DIV POW PRELU SQUARED_DIFFERENCE", PotScaleInt16=ANY)
@OPERATORS.define(" ".join(_KINDS))
def binary(call: Call) -> Tensor:
    kind, (a, b) = _KINDS.get(call.kind, call.kind.lower()), call.builder.align(*call.given)
    if kind in ("max", "min") and a.quant and b.quant and call.output.quant:
        a, b = call.copied(a, call.to), call.copied(b, call.to)
    if kind == "pow":
        return functions.power(call.builder, call.real(a), call.real(b))
    if on_plain_integers(call) and kind in INTEGER_BINARY:
        may_wrap = call.operator.outputs[0].type != "int64"
        y = functions.integer_binary(call.builder, kind, a, b, may_wrap)
        for bound, limit in zip(("max", "min"), call.clamp(), strict=True):
            y = functions.integer_binary(call.builder, bound, y, limit) if np.isfinite(limit) else y
        return y
    op = Binary(kind, _rescales(kind, a, b, call.output), clamp=call.clamp())
    return call.add(op, a, b) if op.rescales else call.compute(op, a, b)


def sum_bits(call: Call, terms: list[Tensor], count: int) -> int:
    """The fractional bits of a sum of `count` steps: TFLite Micro's 19, where 32 bits hold them."""
    if call.x.zero_point or len({x.quant for x in terms}) > 1:
        call.note(
            f"TFLite Micro's {call.kind} is wrong at these zero points or scales; ours differs."
        )
    widest = max(x.dtype.itemsize for x in terms)
    return min(19, 31 - 8 * widest - (count - 1).bit_length())


@OPERATORS.define("ADD_N")
def add_many(call: Call) -> Tensor:
    terms, op, to = call.given, Binary("add"), FLOAT
    if all(x.quant and x.dtype in (INT8, INT16) for x in (*terms, call.output)):
        unit = max(x.scale for x in terms) / 2 ** sum_bits(call, terms, len(terms))
        op, to = Binary("add", (SAME, SAME, SAME)), (INT32, Quant(unit))
    parts = call.builder.align(*(convert(call.builder, x, to) for x in terms))
    return functools.reduce(functools.partial(call.builder.add, op), parts)


@OPERATORS.define("FLOOR_DIV FLOOR_MOD")
def floor_division(call: Call) -> Tensor:
    if on_plain_integers(call):
        quotient, remainder = _divide_down(call.builder, *call.given)
        return quotient if call.kind == "FLOOR_DIV" else remainder
    builder, (a, b) = call.builder, map(call.real, call.given)
    quotient = builder.add(Unary("floor"), builder.binary("div", a, b))
    if call.kind == "FLOOR_DIV":
        return quotient
    return builder.binary("sub", a, builder.binary("mul", quotient, b))


def _divide_down(builder: Builder, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Truncation is one too high where it leaves a remainder whose sign is not the divisor's."""

    def apply(kind: str, left: Tensor, right: Tensor | int) -> Tensor:
        return functions.integer_binary(builder, kind, left, right, may_wrap=True)

    def sign(x: Tensor) -> Tensor:
        return apply("max", apply("min", x, 1), -1)

    truncated = apply("div", a, b)
    left_over = apply("sub", a, apply("mul", truncated, b))
    quotient = apply("add", truncated, apply("min", apply("mul", sign(left_over), sign(b)), 0))
    return quotient, apply("sub", a, apply("mul", quotient, b))


@OPERATORS.define(" ".join(_RELATIONS))
def compare(call: Call) -> Tensor:
    relation, (a, b) = _RELATIONS[call.kind], call.builder.align(*call.given)
    if not (a.quant and b.quant and {a.dtype, b.dtype} <= {INT8, INT16}):
        return functions.compare(call.builder, relation, a, b)
    if a.dtype == b.dtype == INT8 and max(a.scale, b.scale) < 1:
        # TFLite Micro rounds both real values to 8 fractional bits, however fine their scales.
        first, second = (Rescale.tflite(x.scale).after_left_shift(8) for x in (a, b))
        return call.builder.add(Compare(relation, (first, second)), a, b)
    return call.builder.add(Compare(relation).quantize([a, b], call.output), a, b)


@OPERATORS.define("LOGICAL_NOT")
def negate(call: Call) -> Tensor:
    return call.builder.binary("sub", 1, call.x)


@OPERATORS.define("SELECT SELECT_V2")
def select(call: Call) -> Tensor:
    condition, a, b = call.given
    if call.kind == "SELECT" and len(condition.shape) == 1:  # one choice for each row
        condition = call.builder.reshape(condition, (-1, *[1] * (len(a.shape) - 1)))
    return chosen(call, condition, a, b, call.to)


def chosen(call: Call, condition: Tensor, a: Tensor, b: Tensor, to: Storage) -> Tensor:
    """`a` where the condition is true and `b` elsewhere, copied to the type and scale `to`."""
    operands = call.builder.align(call.real(condition), call.copied(a, to), call.copied(b, to))
    return call.builder.add(Select((SAME, SAME) if to[1] else None), *operands)

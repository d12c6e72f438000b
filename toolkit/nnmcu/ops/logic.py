"""Comparisons, choices and arithmetic on plain integers. Truth is the real value 1, and 0."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.ir.fixed import Rescale, ints, round_away
from nnmcu.ir.graph import Array, Graph, Node, Op, Tensor
from nnmcu.ops.clamp import Clamped, centred
from nnmcu.ops.elementwise import Elementwise

RELATIONS: dict[str, Callable[[Array, Array], Array]] = {
    "<": np.less,
    "<=": np.less_equal,
    ">": np.greater,
    ">=": np.greater_equal,
    "==": np.equal,
    "!=": np.not_equal,
}


@dataclass(frozen=True, eq=False)
class Compare(Elementwise):
    """1 where the relation holds between the two inputs, and 0 elsewhere.

    The inputs are both floats, both plain integers or both quantised. Quantised ones are compared
    after `rescales` has brought their steps to one unit. The output is float or quantised.
    """

    relation: str  # a key of RELATIONS
    rescales: tuple[Rescale, Rescale] | None = None
    decides: bool = False  # see `is_decision`

    def real(self, *values: Array) -> Array:
        return RELATIONS[self.relation](*values).astype(np.float32)

    def integer(self, node: Node, *values: Array) -> Array:
        assert self.rescales
        operands = zip(self.rescales, node.inputs, values, strict=True)
        steps = [rescale(centred(tensor, raw)) for rescale, tensor, raw in operands]
        return node.output.to_raw(self.real(*steps))

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Compare:
        if inputs[0].scale == inputs[1].scale:
            return replace(self, rescales=(Rescale.exact(), Rescale.exact()))
        # Whole multipliers, as large as 32 bits allow.
        unit = max(map(_magnitude, inputs)) / (1 << 30)
        first, second = (Rescale.exact(round_away(min(x.scale / unit, 1 << 30))) for x in inputs)
        return replace(self, rescales=(first, second))


def _magnitude(x: Tensor) -> float:
    """The largest real value that a quantised tensor can hold, whatever its sign."""
    raw = ints(x.limits if x.data is None else x.data)
    return float(np.abs(raw - x.zero_point).max()) * x.scale


@dataclass(frozen=True, eq=False)
class Select(Clamped, Elementwise):
    """The second input where the first is true, and the third elsewhere.

    The condition is true above one half, so that rounding cannot change it. The value that is
    not chosen may be anything, NaN included. `rescales` take quantised values to the output's
    steps.
    """

    rescales: tuple[Rescale, Rescale] | None = None

    def real(self, *values: Array) -> Array:
        return self.clamped(np.where(values[0] > 0.5, values[1], values[2]))

    def integer(self, node: Node, *values: Array) -> Array:
        choices = values[1:]
        if self.rescales:
            operands = zip(self.rescales, node.inputs[1:], choices, strict=True)
            choices = tuple(
                self.stored(node.output, rescale(centred(tensor, raw)))
                for rescale, tensor, raw in operands
            )
        return np.where(values[0] > self.highest_false(node.inputs[0]), *choices)

    @staticmethod
    def highest_false(condition: Tensor) -> float:
        """The raw value above which the condition is true."""
        if condition.quant is None:
            return 0.5
        return min(condition.zero_point + int(0.5 / condition.scale), condition.limits[1])

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        first, second = (Rescale.once(x.scale / output.scale) for x in inputs[1:])
        return replace(self, rescales=(first, second))


def _quotient(a: Array, b: Array) -> Array:
    return np.asarray(np.sign(a) * np.sign(b) * (np.abs(a) // np.maximum(np.abs(b), 1)))


INTEGER_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _quotient,
    "max": np.maximum,
    "min": np.minimum,
}


@dataclass(frozen=True)
class IntegerBinary(Elementwise):
    """Arithmetic on plain int32 values, such as indices and counts.

    Results wrap at 32 bits. A quotient is truncated toward zero, and is 0 where the divisor is.
    """

    kind: str  # a key of INTEGER_BINARY
    may_wrap: bool = True  # not if the file has 64 bits: then a sample that needs them is refused

    def run(
        self,
        node: Node,
        values: Sequence[Array],
        real: bool,
        run_graph: Callable[[Graph, Sequence[Array]], list[Array]],
    ) -> list[Array]:
        result = self.real(*values)
        if not self.may_wrap and (result != INTEGER_BINARY[self.kind](*map(ints, values))).any():
            raise UnsupportedModel(
                f"{node.name}: a result needs more than the 32 bits of the device's integers",
                "cast the values to float first, or keep them smaller",
            )
        return [result]

    def real(self, *values: Array) -> Array:
        return INTEGER_BINARY[self.kind](*map(ints, values)).astype(np.int32)

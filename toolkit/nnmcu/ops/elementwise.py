"""Ops that compute each output from the inputs at the same position."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.fixed import Rescale, round_away
from nnmcu.ir.graph import FLOAT32, Array, Node, Op, Shape, Tensor
from nnmcu.ops.clamp import Clamped, centred
from nnmcu.ops.gemmlowp import quotient


class Elementwise(Op):
    """An op whose inputs have one rank, and broadcast. Neighbouring ones share a loop."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if len({len(shape) for shape in inputs}) != 1:
            raise ValueError(f"the shapes {inputs} differ in rank")
        return (np.broadcast_shapes(*inputs),)


@dataclass(frozen=True, eq=False)
class Convert(Clamped, Elementwise):
    """The same real values in the output's type and scale. Plain integers truncate."""

    rescale: Rescale | None = None  # when both sides are quantised

    def real(self, *values: Array) -> Array:
        return self.clamped(values[0])

    def integer(self, node: Node, *values: Array) -> Array:
        source = node.inputs[0]
        if self.rescale:
            return self.stored(node.output, self.rescale(centred(source, values[0])))
        raw = node.output.to_raw(self.clamped(source.to_real(values[0])))
        # NaN passes the clamp and becomes the type's lowest value, so it must be clamped again.
        return np.clip(raw, *self.raw_clamp(node.output)) if node.output.quant else raw

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        if FLOAT32 in (inputs[0].dtype, output.dtype):
            return self
        return replace(self, rescale=Rescale.once(inputs[0].scale / output.scale))


class Clip(Convert):
    """A conversion that is there for its clamp: ReLU and its kin, where no producer takes them."""


BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
    "pow": np.power,
    "prelu": lambda x, slope: np.where(x >= 0, x, x * slope),
    "squared_difference": lambda a, b: np.square(a - b),
}


@dataclass(frozen=True)
class Learned:
    """Marks a constant operand as one of the file's own parameters, which training may change.

    Batch normalisation is imported with its statistics folded in. Its two marks then say what to
    train instead: `(x - mean) / deviation * values` for the product, and `values` for the sum.
    """

    role: str  # such as "gain"; empty if the layer was built without this parameter
    values: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()


@dataclass(frozen=True, eq=False)
class Binary(Clamped, Elementwise):
    """Two inputs of equal rank, which broadcast. Leaky ReLU is `prelu` with a single slope.

    On integers, with a and b the inputs' steps and (first, second, last) the rescales, the
    output's steps are `last(kind(first(a), second(b)))`. For `prelu` they are `first(a)` where a
    is not negative, and `last(a * b)` elsewhere. For `div` they are TFLite's `last(a / b)`.
    """

    kind: str
    rescales: tuple[Rescale, Rescale, Rescale] | None = None
    learned: Learned | None = None  # of the second input, in a graph that no pass has changed

    def real(self, *values: Array) -> Array:
        return self.clamped(BINARY[self.kind](*values))

    def integer(self, node: Node, *values: Array) -> Array:
        assert self.rescales
        first, second, last = self.rescales
        a, b = (centred(*pair) for pair in zip(node.inputs, values, strict=True))
        if self.kind == "div":
            return self.stored(node.output, quotient(a, b, last))
        if self.kind == "prelu":
            return self.stored(node.output, np.where(a >= 0, first(a), last(a * b)))
        return self.stored(node.output, last(BINARY[self.kind](first(a), second(b))))

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        a, b = (each.scale / output.scale for each in inputs)
        same = Rescale.exact()
        if self.kind in ("mul", "prelu"):
            first = Rescale.once(a) if self.kind == "prelu" else same
            return replace(self, rescales=(first, same, Rescale.once(a * inputs[1].scale)))
        if self.kind not in ("add", "sub", "max", "min"):
            return None
        # Whole multipliers, as large as a 32-bit sum allows, then one rounding.
        widest = sum(
            ratio * np.abs(np.subtract(each.limits, each.zero_point)).max()
            for ratio, each in zip((a, b), inputs, strict=True)
        )
        bits = min(30 - math.ceil(math.log2(widest)), 30)
        if bits < 0:
            return None
        whole = [int(round_away(ratio * 2**bits)) for ratio in (a, b)]
        while bits and not (whole[0] | whole[1]) & 1:
            bits, whole = bits - 1, [each >> 1 for each in whole]
        first, second = (Rescale.exact(each) for each in whole)
        return replace(self, rescales=(first, second, Rescale.exact(1, bits)))

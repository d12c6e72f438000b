"""Where gradients gather, and arithmetic on tensors with Python's operators for the rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nnmcu import ops
from nnmcu.ir.graph import Shape, Tensor
from nnmcu.ops import Builder, constant

Ranges = tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Term:
    """A float tensor, on which each operation adds a node to the builder."""

    builder: Builder
    tensor: Tensor

    def _operands(self, *values: Operand) -> list[Tensor]:
        tensors = (
            each.tensor if isinstance(each, Term) else constant(np.asarray(each, float))
            for each in values
        )
        return self.builder.align(*tensors)

    def apply(self, op: ops.Elementwise, *others: Operand) -> Term:
        return Term(self.builder, self.builder.add(op, *self._operands(self, *others)))

    def _from(self, first: Operand, kind: str) -> Term:
        return Term(self.builder, self.builder.add(ops.Binary(kind), *self._operands(first, self)))

    def __add__(self, other: Operand) -> Term:
        return self.apply(ops.Binary("add"), other)

    def __sub__(self, other: Operand) -> Term:
        return self.apply(ops.Binary("sub"), other)

    def __mul__(self, other: Operand) -> Term:
        if isinstance(other, int | float) and other == 1:
            return self
        return self.apply(ops.Binary("mul"), other)

    def __truediv__(self, other: Operand) -> Term:
        return self.apply(ops.Binary("div"), other)

    def __rsub__(self, other: float) -> Term:
        return self._from(other, "sub")

    def __neg__(self) -> Term:
        return self.unary("neg")

    def unary(self, function: str) -> Term:
        return self.apply(ops.Unary(function))

    def compare(self, relation: str, other: Operand) -> Term:
        return self.apply(ops.Compare(relation), other)

    def select(self, where_true: Operand, elsewhere: Operand) -> Term:
        return self.apply(ops.Select(), where_true, elsewhere)

    def inside(self, x: Term, low: float, high: float) -> Term:
        """Itself where `x` lies strictly between the limits, and 0 elsewhere."""
        kept = x.compare(">", low).select(self, 0) if low > -np.inf else self
        return x.compare("<", high).select(kept, 0) if high < np.inf else kept

    def sum(self, *axes: int) -> Term:
        """The axes stay, with length 1."""
        shape = self.tensor.shape
        long = tuple(axis % len(shape) for axis in axes if shape[axis] > 1)
        if not long:
            return self
        return Term(self.builder, self.builder.add(ops.Reduce("sum", long), self.tensor))

    def reshape(self, shape: Shape) -> Term:
        return Term(self.builder, self.builder.reshape(self.tensor, shape))

    def fitted(self, shape: Shape) -> Term:
        """Summed over the axes on which the shape has length 1, and repeated along any others."""
        x = self.sum(*(axis for axis, length in enumerate(shape) if length == 1)).tensor
        for axis, length in enumerate(shape):
            if x.shape[axis] < length:
                x = self.builder.add(ops.Take(axis, (0,) * length), x)
        return Term(self.builder, x)


Operand = Term | ArrayLike


class Tape:
    """The gradients found so far. Only `active` tensors, which depend on the weights, have any."""

    def __init__(self, builder: Builder, active: Collection[Tensor]) -> None:
        self.builder, self.active = builder, active
        self._sums: dict[Tensor, Tensor] = {}
        self._parts: dict[Tensor, list[tuple[Ranges, Tensor]]] = defaultdict(list)

    def term(self, x: Tensor) -> Term:
        return Term(self.builder, x)

    def add(self, x: Tensor, gradient: Tensor) -> None:
        if x in self.active:
            known = self._sums.get(x)
            self._sums[x] = self.builder.binary("add", known, gradient) if known else gradient

    def add_product(self, x: Tensor, op: ops.Contract, a: Tensor, b: Tensor) -> None:
        """Adds in place, so that the gradient of a matrix never lies in memory twice."""
        known = [self._sums[x]] if x in self._sums else []
        self._sums[x] = self.builder.add(op, a, b, *known)

    def add_part(self, x: Tensor, ranges: Ranges, gradient: Tensor) -> None:
        """The gradient of a slice. It waits, as the slices of a cell's gates make up a whole."""
        self._parts[x].append((ranges, gradient))

    def take(self, x: Tensor) -> Tensor | None:
        """The tensor's gradient, which the tape then forgets. None stands for zeros."""
        parts = self._parts.pop(x, [])
        if joined := self._joined(x.shape, parts):
            self.add(x, joined)
        else:
            for ranges, gradient in parts:
                self.add(x, self._spread(x.shape, ranges, gradient))
        return self._sums.pop(x, None)

    def take_or_zeros(self, x: Tensor) -> Tensor:
        return self.take(x) or constant(np.zeros(x.shape))

    def _joined(self, shape: Shape, parts: list[tuple[Ranges, Tensor]]) -> Tensor | None:
        """The parts one after another, if they cover the shape once along one axis."""
        for axis in range(len(shape)) if len(parts) > 1 else ():
            ordered = sorted(parts, key=lambda part: part[0][axis].start)
            covered = [position for ranges, _ in ordered for position in ranges[axis]]
            are_whole = all(
                kept == range(shape[other])
                for ranges, _ in parts
                for other, kept in enumerate(ranges)
                if other != axis
            )
            if are_whole and covered == list(range(shape[axis])):
                return self.builder.add(ops.Concat(axis), *(each for _, each in ordered))
        return None

    def _spread(self, shape: Shape, ranges: Ranges, x: Tensor) -> Tensor:
        """Zeros of the shape, with `x` at these ranges."""
        margins = [(0, 0)] * len(shape)
        for axis, (kept, length) in enumerate(zip(ranges, shape, strict=True)):
            if kept.step == 1 or len(kept) == 1:
                margins[axis] = kept[0], length - 1 - kept[-1]
                continue
            if len(kept) < length:  # one more position holds the zero that fills the gaps
                zero = tuple((0, int(each == axis)) for each in range(len(shape)))
                x = self.builder.add(ops.Pad(zero), x)
            sources = tuple(kept.index(n) if n in kept else len(kept) for n in range(length))
            x = self.builder.add(ops.Take(axis, sources), x)
        return x if x.shape == shape else self.builder.add(ops.Pad(tuple(margins)), x)

"""Ops that take or give indices at run time. An index is a plain int32."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array, Node, Op, Shape, Tensor
from nnmcu.ops.movement import check_axes, with_length


@dataclass(frozen=True)
class Gather(Op):
    """The rows of a table (input 0) that the indices (input 1) name.

    Both inputs begin with the same `batch_axes` axes, and each place on those has a table of its
    own. A negative index counts from the end. One that lies beyond the table stops at its end.
    """

    batch_axes: int = 0

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        table, indices = inputs
        check_axes(table, self.batch_axes)
        if table[: self.batch_axes] != indices[: self.batch_axes]:
            raise ValueError(f"the indices {indices} do not suit the table {table}")
        return ((*indices, *table[self.batch_axes + 1 :]),)

    def real(self, *values: Array) -> Array:
        table, indices = values[0], values[1].astype(np.int64)
        (shape,) = self.shapes(table.shape[1:], indices.shape[1:])
        tables, rows = (
            math.prod(table.shape[1:][: self.batch_axes]),
            table.shape[1:][self.batch_axes],
        )
        indices = np.where(indices < 0, indices + rows, indices).clip(0, rows - 1)
        table = table.reshape(len(table), tables, rows, -1)
        found = np.take_along_axis(table, indices.reshape(len(indices), tables, -1, 1), axis=2)
        return found.reshape(len(found), *shape)

    def integer(self, node: Node, *values: Array) -> Array:
        return self.real(*values)

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        return self if inputs[0].quant == output.quant else None


@dataclass(frozen=True)
class TopK(Op):
    """The indices of the `count` largest values on the last axis, from an input of any type.

    The largest comes first, and of equal values the one with the lower index.
    """

    count: int
    smallest: bool = False

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        shape = with_length(inputs[0], len(inputs[0]) - 1, self.count)
        if not 0 < self.count <= inputs[0][-1]:
            raise ValueError(f"cannot take {self.count} of {inputs[0][-1]} values")
        return (shape,)

    def real(self, *values: Array) -> Array:
        keys = values[0].astype(np.float64)
        return np.argsort(keys if self.smallest else -keys, kind="stable")[..., : self.count]

    def integer(self, node: Node, *values: Array) -> Array:
        return self.real(*values)

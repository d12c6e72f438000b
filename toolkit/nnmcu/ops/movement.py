"""Ops that move values without changing them. Inputs and output share one type and scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array, Node, Op, Shape, Tensor


class Selecting(Op):
    """An op whose output keeps its inputs' type and scale, so one reference serves all types."""

    def integer(self, node: Node, *values: Array) -> Array:
        return self.real(*values)

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        alike = all((each.dtype, each.quant) == (output.dtype, output.quant) for each in inputs)
        return self if alike else None


def check_axes(shape: Shape, *axes: int) -> None:
    if not all(0 <= axis < len(shape) for axis in axes) or len(set(axes)) < len(axes):
        raise ValueError(f"the axes {axes} do not suit the shape {shape}")


def with_length(shape: Shape, axis: int, length: int) -> Shape:
    check_axes(shape, axis)
    return (*shape[:axis], length, *shape[axis + 1 :])


@dataclass(frozen=True)
class Reshape(Selecting):
    """The same values in the same order, in another shape."""

    shape: Shape

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if math.prod(inputs[0]) != math.prod(self.shape) or min(self.shape, default=0) < 0:
            raise ValueError(f"cannot reshape {inputs[0]} to {self.shape}")
        return (self.shape,)

    def real(self, *values: Array) -> Array:
        return values[0].reshape(len(values[0]), *self.shape)


@dataclass(frozen=True)
class Transpose(Selecting):
    """The same values, with the axes in another order."""

    order: tuple[int, ...]  # output axis i is input axis order[i]

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if sorted(self.order) != list(range(len(inputs[0]))):
            raise ValueError(f"{self.order} is no order for the axes of {inputs[0]}")
        return (tuple(inputs[0][axis] for axis in self.order),)

    def real(self, *values: Array) -> Array:
        return values[0].transpose(0, *(axis + 1 for axis in self.order))


@dataclass(frozen=True)
class Slice(Selecting):
    """Evenly spaced values along each axis."""

    ranges: tuple[range, ...]  # for each axis, the indices kept; steps may be negative

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        for kept, length in zip(self.ranges, inputs[0], strict=True):
            if kept and not (0 <= kept[0] < length and 0 <= kept[-1] < length):
                raise ValueError(f"{kept} lies outside {inputs[0]}")
        return (tuple(map(len, self.ranges)),)

    def real(self, *values: Array) -> Array:
        slices = (
            slice(kept.start, kept.stop if kept.stop >= 0 else None, kept.step)
            if kept
            else slice(0)
            for kept in self.ranges
        )
        return np.asarray(values[0][(slice(None), *slices)])


@dataclass(frozen=True)
class Take(Selecting):
    """Constant indices along one axis: gathering, tiling, nearest resizing, mirrored padding."""

    axis: int
    indices: tuple[int, ...]

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        shape = with_length(inputs[0], self.axis, len(self.indices))
        if not all(0 <= index < inputs[0][self.axis] for index in self.indices):
            raise ValueError(f"an index lies outside axis {self.axis} of {inputs[0]}")
        return (shape,)

    def real(self, *values: Array) -> Array:
        return np.take(values[0], np.array(self.indices, np.int64), self.axis + 1)


@dataclass(frozen=True)
class Pad(Selecting):
    """The input, with a border of one value around it."""

    amounts: tuple[tuple[int, int], ...]  # before and after, for each axis
    value: float = 0.0  # real

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if np.min(self.amounts) < 0:
            raise ValueError(f"the padding {self.amounts} is negative")
        return (tuple(n + sum(sides) for n, sides in zip(inputs[0], self.amounts, strict=True)),)

    def real(self, *values: Array) -> Array:
        return np.pad(values[0], ((0, 0), *self.amounts), constant_values=self.value)

    def integer(self, node: Node, *values: Array) -> Array:
        fill = node.output.to_raw(np.array(self.value))
        return np.pad(values[0], ((0, 0), *self.amounts), constant_values=fill)


@dataclass(frozen=True)
class Concat(Selecting):
    """The inputs, one after another along an axis."""

    axis: int

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if len({with_length(shape, self.axis, 0) for shape in inputs}) != 1:
            raise ValueError(f"cannot join {inputs} along axis {self.axis}")
        return (with_length(inputs[0], self.axis, sum(shape[self.axis] for shape in inputs)),)

    def real(self, *values: Array) -> Array:
        samples = max(map(len, values))
        parts = [np.broadcast_to(part, (samples, *part.shape[1:])) for part in values]
        return np.concatenate(parts, self.axis + 1)

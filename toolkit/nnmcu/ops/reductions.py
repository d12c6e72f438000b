"""Ops that combine many values into one: pooling, reductions and matrix products."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnmcu.ir.fixed import Rescale, divide_half_away
from nnmcu.ir.graph import Array, Node, Op, Shape, Tensor
from nnmcu.ops.clamp import Clamped, centred
from nnmcu.ops.movement import Selecting, check_axes, with_length
from nnmcu.ops.window import NO_PADDING, Padding, Window


@dataclass(frozen=True, eq=False)
class Pool(Clamped, Selecting):
    """The output keeps the input's scale. An average divides by the number of real inputs in
    the window, plus those of its zeros that lie within `counted_padding`."""

    kind: Literal["max", "average"]
    window: Window
    counted_padding: Padding = NO_PADDING

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        shape = self.window.output_shape(inputs[0], inputs[0][-1])
        if not all(self.counts(inputs[0], axis, self.counted_padding).all() for axis in (0, 1)):
            raise ValueError("a pooling window holds nothing but padding")
        return (shape,)

    def counts(self, shape: Shape, axis: int, padding: Padding = NO_PADDING) -> Array:
        """For each output row (axis 0) or column (1), its taps within the input and `padding`."""
        window, outputs = self.window, self.window.output_shape(shape, 1)[1 + axis]
        starts = np.arange(outputs) * window.stride[axis] - window.padding[axis][0]
        taps = starts[:, None] + np.arange(0, window.span(axis), window.dilation[axis])
        inside = (taps >= -padding[axis][0]) & (taps < shape[1 + axis] + padding[axis][1])
        return np.asarray(inside.sum(1))

    def _divisors(self, shape: Shape) -> Array:
        rows, columns = (self.counts(shape, axis, self.counted_padding) for axis in (0, 1))
        return np.outer(rows, columns)[..., None]

    def _largest(self, values: Array, fill: float) -> Array:
        return functools.reduce(np.maximum, self.window.taps(values, fill))

    def real(self, *values: Array) -> Array:
        if self.kind == "max":
            return self.clamped(self._largest(values[0], -np.inf))
        divisors = self._divisors(values[0].shape[1:]).astype(np.float32)
        return self.clamped(sum(self.window.taps(values[0])) / divisors)

    def integer(self, node: Node, *values: Array) -> Array:
        source = node.inputs[0]
        if self.kind == "max":
            raw = self._largest(values[0], source.limits[0])
        else:  # TFLite rounds the raw sum, zero points and all
            divisors = self._divisors(source.shape)
            sums = sum(self.window.taps(centred(source, values[0])))
            raw = divide_half_away(sums + divisors * source.zero_point, divisors)
        return self.stored(node.output, centred(source, raw))


@dataclass(frozen=True, eq=False)
class Reduce(Clamped, Selecting):
    """The reduced axes stay, with length 1. Maxima and minima keep the input's scale."""

    kind: Literal["mean", "sum", "max", "min", "prod"]
    axes: tuple[int, ...]
    rescale: Rescale | None = None  # from the sum of the input's steps to the output's steps

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        check_axes(inputs[0], *self.axes)
        return (tuple(1 if axis in self.axes else n for axis, n in enumerate(inputs[0])),)

    def _apply(self, kind: str, values: Array) -> Array:
        axes = tuple(axis + 1 for axis in self.axes)
        return np.asarray(getattr(np, kind)(values, axis=axes, keepdims=True))

    def real(self, *values: Array) -> Array:
        return self.clamped(self._apply(self.kind, values[0].astype(np.float64)))

    def integer(self, node: Node, *values: Array) -> Array:
        steps = centred(node.inputs[0], values[0])
        if self.rescale is None:
            return self.stored(node.output, self._apply(self.kind, steps))
        return self.stored(node.output, self.rescale(self._apply("sum", steps)))

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        if self.kind in ("max", "min"):
            return super().quantize(inputs, output)
        count = math.prod(inputs[0].shape[axis] for axis in self.axes)
        if self.kind == "prod" or count << 8 * inputs[0].dtype.itemsize >= 1 << 31:
            return None
        factor = inputs[0].scale / output.scale / (count if self.kind == "mean" else 1)
        return replace(self, rescale=Rescale.once(factor))


@dataclass(frozen=True)
class ArgMax(Op):
    """An int32 index, from an input of any type. The axis stays, with length 1."""

    axis: int
    smallest: bool = False
    last: bool = False  # of equal values, the last rather than the first
    decides: bool = False  # see `is_decision`

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        return (with_length(inputs[0], self.axis, 1),)

    def real(self, *values: Array) -> Array:
        find, axis = np.argmin if self.smallest else np.argmax, self.axis + 1
        found = find(np.flip(values[0], axis) if self.last else values[0], axis, keepdims=True)
        return np.asarray(values[0].shape[axis] - 1 - found if self.last else found)

    def integer(self, node: Node, *values: Array) -> Array:
        return self.real(*values)


@dataclass(frozen=True, eq=False)
class MatMul(Clamped):
    """[..., rows, depth] by [..., depth, columns]. Equal ranks; leading axes broadcast."""

    rescale: Rescale | None = None

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        a, b = inputs
        if len(a) != len(b) or len(a) < 2 or a[-1] != b[-2]:
            raise ValueError(f"cannot multiply matrices of shapes {a} and {b}")
        return ((*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]),)

    def real(self, *values: Array) -> Array:
        return self.clamped(values[0] @ values[1])

    def integer(self, node: Node, *values: Array) -> Array:
        assert self.rescale
        a, b = (centred(*pair).astype(np.float64) for pair in zip(node.inputs, values, strict=True))
        return self.stored(node.output, self.rescale((a @ b).astype(np.int64)))

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        return replace(self, rescale=Rescale.once(inputs[0].scale * inputs[1].scale / output.scale))

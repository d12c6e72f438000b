"""The sum of products of two float tensors, on which trained layers and their gradients run."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nnmcu.ir.graph import Array, Op, Shape


class Index(NamedTuple):
    """One loop of a contraction, with the values by which it moves in each flattened tensor."""

    length: int
    a: int = 0
    b: int = 0
    out: int = 0  # 0 for an index that is summed over


@dataclass(frozen=True)
class Contract(Op):
    """`out[...] += a[...] * b[...]` for all values of the indices, each of which has a stride in
    each tensor. The output starts as zeros, or as a third input if there is one.

    Matrix products, convolutions and depthwise convolutions differ only in their strides. The
    gradient for an operand is the same loop nest, in which it trades places with the output.
    """

    shape: Shape
    indices: tuple[Index, ...]

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        _, *strides = zip(*self.indices, strict=True)
        for shape, steps in zip((*inputs[:2], self.shape), strides, strict=True):
            pairs = zip(self.indices, steps, strict=True)
            last = sum((index.length - 1) * step for index, step in pairs)
            if min(steps) < 0 or last >= math.prod(shape):
                raise ValueError(f"the loops {self.indices} leave a tensor of the shape {shape}")
        if inputs[2:] not in ((), (self.shape,)):
            raise ValueError(f"cannot add {inputs[2:]} to products of the shape {self.shape}")
        return (self.shape,)

    @property
    def products(self) -> int:
        return math.prod(index.length for index in self.indices)

    def for_a(self, shape: Shape) -> "Contract":
        """From the output's gradient and `b` to the gradient of `a`, which has this shape."""
        return Contract(shape, tuple(Index(n, out, b, a) for n, a, b, out in self.indices))

    def for_b(self, shape: Shape) -> "Contract":
        """From `a` and the output's gradient to the gradient of `b`, which has this shape."""
        return Contract(shape, tuple(Index(n, a, out, b) for n, a, b, out in self.indices))

    def sorted_indices(self) -> tuple[list[Index], list[Index], list[Index]]:
        """Those that name each output at most once, those that come back to outputs as the taps of
        a window do, and those that are summed over. Indices of length 1 are left out."""
        distinct: list[Index] = []
        overlapping: list[Index] = []
        summed: list[Index] = []
        for index in sorted(self.indices, key=lambda each: -each.length):
            if index.length == 1:
                continue
            if index.out == 0:
                summed.append(index)
            elif _never_meet([*distinct, index]):
                distinct.append(index)
            else:
                overlapping.append(index)
        return distinct, overlapping, summed

    def real(self, *values: Array) -> Array:
        distinct, overlapping, summed = self.sorted_indices()
        samples, inner = max(map(len, values)), distinct + summed
        a, b = (np.ascontiguousarray(each).reshape(len(each), -1) for each in values[:2])
        out = np.zeros((samples, math.prod(self.shape)), np.result_type(a, b))
        if len(values) > 2:
            out += values[2].reshape(len(values[2]), -1)
        labels = list(range(1 + len(inner)))
        for at in itertools.product(*(range(index.length) for index in overlapping)):
            operands = (
                _strided(flat, side, inner, overlapping, at) for flat, side in ((a, 1), (b, 2))
            )
            left, right = (np.broadcast_to(x, (samples, *x.shape[1:])) for x in operands)
            sums = np.einsum(left, labels, right, labels, labels[: 1 + len(distinct)])
            _strided(out, 3, distinct, overlapping, at)[...] += sums
        return out.reshape(samples, *self.shape)


def _never_meet(indices: Sequence[Index]) -> bool:
    """Whether each index's step passes over all the outputs that the finer ones reach."""
    reach = 0
    for index in sorted(indices, key=lambda each: each.out):
        if index.out <= reach:
            return False
        reach += (index.length - 1) * index.out
    return True


def _strided(
    flat: Array, side: int, indices: Sequence[Index], outer: Sequence[Index], at: Sequence[int]
) -> Array:
    """A view with an axis for each index, at a position of the outer ones. `side` is the field of
    an Index that has the strides."""
    start = sum(n * index[side] for n, index in zip(at, outer, strict=True))
    shape = (len(flat), *(index.length for index in indices))
    strides = (flat.strides[0], *(index[side] * flat.itemsize for index in indices))
    return as_strided(flat[:, start:], shape, strides)

"""The two steps of a support vector machine that other primitives cannot do. Both are float."""

import itertools
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import Array, Op, Shape


@dataclass(frozen=True, eq=False)
class Distances(Op):
    """The squared distance from the last axis to each of the constant vectors.

    It sums the squares of differences. As a matrix product, the result would be the small
    difference of large numbers, and lose most of its bits for features that are far from zero.
    """

    vectors: Array  # [vectors, features]

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if inputs[0][-1:] != self.vectors.shape[1:]:
            raise ValueError(f"vectors {self.vectors.shape} do not suit the input {inputs[0]}")
        return ((*inputs[0][:-1], len(self.vectors)),)

    def real(self, *values: Array) -> Array:
        x = values[0].astype(np.float64)
        return np.stack([np.square(x - vector).sum(-1) for vector in self.vectors], -1)


@dataclass(frozen=True)
class Coupling(Op):
    """The probability of each class, from that of the first class of each pair against the second.

    Pairs lie on the last axis, in the order (0, 1), (0, 2), ..., (1, 2), ... This is the second
    method of Wu, Lin and Weng (2004): it seeks the p with sum 1 that makes p'Qp least, one class
    at a time. It stops when LIBSVM does, so that the results are the same.
    """

    classes: int
    MOST_SWEEPS: ClassVar[int] = 100

    @property
    def tolerance(self) -> float:
        return 0.005 / self.classes

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if inputs[0][-1:] != (self.classes * (self.classes - 1) // 2,):
            raise ValueError(f"{inputs[0]} are not the pairs of {self.classes} classes")
        return ((*inputs[0][:-1], self.classes),)

    def real(self, *values: Array) -> Array:
        return np.apply_along_axis(self._couple, -1, values[0].astype(np.float64))

    def _couple(self, pairs: Array) -> Array:
        q = np.zeros((self.classes, self.classes))
        for (i, j), wins in zip(itertools.combinations(range(self.classes), 2), pairs, strict=True):
            q[i, i] += (1 - wins) ** 2
            q[j, j] += wins**2
            q[i, j] = q[j, i] = -wins * (1 - wins)
        p = np.full(self.classes, 1 / self.classes)
        for _ in range(self.MOST_SWEEPS):
            if np.abs(q @ p - p @ q @ p).max() < self.tolerance:
                break
            for i in range(self.classes):
                p[i] += (p @ q @ p - q[i] @ p) / q[i, i]
                p /= p.sum()
        return p

"""Support vector machines, as LIBSVM defines them and scikit-learn exports them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnmcu.importers import arrays, functions
from nnmcu.importers.limits import check_shape
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.onnx.scikit import best_label, class_labels, real, transformed
from nnmcu.importers.products import dense
from nnmcu.ir.graph import FLOAT32, Array, Tensor
from nnmcu.ops import Builder, Compare, Coupling, Distances, constant
from nnmcu.ops.compose import split

_LEAST_CHANCE = 1e-7  # of either class of a pair


@dataclass(frozen=True)
class _Kernel:
    """How alike an input is to each support vector."""

    kind: str
    vectors: Array  # [vectors, features]
    gamma: float = 0
    offset: float = 0
    degree: float = 0

    def __call__(self, builder: Builder, x: Tensor) -> Tensor:
        if self.kind == "RBF":
            distances = builder.add(Distances(self.vectors.astype(FLOAT32)), x)
            return functions.unary(builder, "exp", builder.binary("mul", distances, -self.gamma))
        offsets = np.full(len(self.vectors), self.offset)
        products = builder.add(dense(self.vectors * self.gamma, offsets), x)
        if self.kind == "SIGMOID":
            return functions.unary(builder, "tanh", products)
        if self.kind != "POLY":
            raise ValueError(f"there is no kernel {self.kind}")
        return functions.power(builder, products, constant(self.degree))

    def sums(self, builder: Builder, x: Tensor, coefficients: Array, bias: Array) -> Tensor:
        """For each row of coefficients, its product with the kernel's values."""
        if self.kind == "LINEAR":  # the vectors add up to one
            return builder.add(dense(coefficients @ self.vectors, bias), x)
        return builder.add(dense(coefficients, bias), self(builder, x))


def _rows(call: Call, x: Tensor) -> Tensor:
    return call.builder.reshape(real(call, x), (-1, x.shape[-1]))


@OPERATORS.define("ai.onnx.ml.SVMRegressor")
def regressor(
    call: Call,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Tensor:
    builder, x, weights = call.builder, _rows(call, x), np.array([coefficients])
    if n_supports:
        vectors = np.reshape(support_vectors, (n_supports, x.shape[-1]))
        y = _Kernel(kernel_type, vectors, *kernel_params).sums(builder, x, weights, np.array(rho))
    else:
        y = builder.add(dense(weights, np.array(rho)), x)
    if one_class:
        y = functions.select(builder, _is_positive(builder, y), 1, -1)
    return transformed(call, y, post_transform)


@OPERATORS.define("ai.onnx.ml.SVMClassifier")
def classifier(
    call: Call,
    x: Tensor,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    vectors_per_class: Sequence[int] = (),
    support_vectors: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    post_transform: str = "NONE",
) -> list[Tensor]:
    builder, x = call.builder, _rows(call, x)
    labels = class_labels(classlabels_ints, classlabels_strings)
    classes, count = labels.size, sum(vectors_per_class)
    if not count:  # one linear score for each class
        op = dense(np.reshape(coefficients, (classes, -1)), np.full(classes, rho[0]))
        scores = builder.add(op, x)
        return [best_label(call, labels, scores, True), transformed(call, scores, post_transform)]
    check_shape("the votes", (classes, classes, classes // 2))
    pairs = np.array(list(itertools.combinations(range(classes), 2)))
    if len(vectors_per_class) != classes or min(vectors_per_class) < 1 or len(rho) != len(pairs):
        raise ValueError(f"its vectors or offsets do not suit {classes} classes")
    kernel = _Kernel(kernel_type, np.reshape(support_vectors, (count, x.shape[-1])), *kernel_params)
    weights = np.reshape(coefficients, (classes - 1, count))
    margins = _margins(builder, kernel, x, weights, vectors_per_class, pairs, np.array(rho))

    # A positive margin is a vote for the pair's first class, and any other for its second.
    first, second = (np.eye(classes)[:, pairs[:, side]] for side in (0, 1))
    votes = builder.add(dense(first - second, second.sum(1)), _is_positive(builder, margins))
    if prob_a:
        logits = functions.affine(builder, margins, -np.array(prob_a), -np.array(prob_b))
        wins = functions.unary(builder, "sigmoid", logits)
        wins = functions.unary(builder, "clip", wins, _LEAST_CHANCE, 1 - _LEAST_CHANCE)
        scores = builder.add(Coupling(classes), wins)
    elif classes == 2:
        scores = arrays.concatenate(builder, [functions.unary(builder, "neg", margins), margins], 1)
    else:
        scores = margins
    return [best_label(call, labels, votes), transformed(call, scores, post_transform)]


def _is_positive(builder: Builder, margins: Tensor) -> Tensor:
    return builder.add(Compare(">", decides=True), margins, constant([[0.0]]))


def _margins(
    builder: Builder,
    kernel: _Kernel,
    x: Tensor,
    coefficients: Array,
    counts: Sequence[int],
    pairs: Array,
    offsets: Array,
) -> Tensor:
    """The margin of each pair of classes, to which only the vectors of those two contribute.

    A class's vectors have a row of coefficients for each of the other classes, in their order.
    """
    classes, (first, second) = len(counts), pairs.T
    if classes == 2:
        return kernel.sums(builder, x, coefficients, offsets)
    ends = np.cumsum(counts)[:-1]
    blocks = np.split(coefficients, ends, axis=1)
    of_first, of_second = first * (classes - 1) + second - 1, second * (classes - 1) + first
    if kernel.kind == "LINEAR":
        vectors = np.split(kernel.vectors, ends)
        rows = np.concatenate([block @ own for block, own in zip(blocks, vectors, strict=True)])
        return builder.add(dense(rows[of_first] + rows[of_second], offsets), x)
    values = split(builder, kernel(builder, x), 1, counts)
    sums = [builder.add(dense(block), own) for block, own in zip(blocks, values, strict=True)]
    shares = arrays.concatenate(builder, sums, 1)
    both = (arrays.take(builder, shares, 1, places) for places in (of_first, of_second))
    return builder.binary("add", builder.binary("add", *both), offsets)

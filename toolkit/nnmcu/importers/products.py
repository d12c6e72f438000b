"""Matrix products. One with a constant matrix becomes a Dense layer."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.importers.arrays import reduce
from nnmcu.importers.limits import check_shape
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Builder, Dense, MatMul
from nnmcu.ops.weighted import learned_parts


def dense(weights: Array, bias: Array | None = None) -> Dense:
    """From weights [outputs, inputs]."""
    offsets = np.zeros(len(weights)) if bias is None else bias.ravel()
    return Dense(
        weights=np.ascontiguousarray(weights, np.float32),
        bias=offsets.astype(np.float32),
        learned=learned_parts(bias is not None),
    )


def fixed_dense(weights: Array) -> Dense:
    """The same for a matrix that is arithmetic, and that training must leave alone."""
    return replace(dense(weights), learned=())


def running_sum_weights(length: int, exclusive: bool, reverse: bool) -> Array:
    check_shape("the sums", [length] * 2)
    ones = np.tri(length, k=-int(exclusive), dtype=np.int8)
    return ones.T.copy() if reverse else ones


def swap_last(builder: Builder, x: Tensor) -> Tensor:
    rank = len(x.shape)
    return builder.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def matmul(builder: Builder, a: Tensor, b: Tensor) -> Tensor:
    if len(b.shape) == 1:
        y = matmul(builder, a, builder.reshape(b, (b.size, 1)))
        return builder.reshape(y, y.shape[:-1])
    if len(a.shape) == 1:
        y = matmul(builder, builder.reshape(a, (1, a.size)), b)
        return builder.reshape(y, (*y.shape[:-2], y.shape[-1]))
    a, b = builder.align(a, b)
    if b.data is not None and math.prod(b.shape[:-2]) == 1:
        return builder.add(dense(b.data.reshape(b.shape[-2:]).T), a)
    if a.data is not None and math.prod(a.shape[:-2]) == 1:
        y = builder.add(dense(a.data.reshape(a.shape[-2:])), swap_last(builder, b))
        return swap_last(builder, y)
    return builder.add(MatMul(), a, b)


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with digits for the axes under `...`."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    digits = "9876543210"
    terms = [term.replace("...", digits[10 - n :]) for term, n in zip(terms, hidden, strict=True)]
    if [len(set(term)) for term in terms] != list(ranks) or list(map(len, terms)) != list(ranks):
        raise ValueError(f"the equation {equation!r} repeats an axis, or does not suit its inputs")
    return terms, result.replace("...", digits[10 - max(hidden) :])


def einsum(builder: Builder, equation: str, *operands: Tensor) -> Tensor:
    terms, result = einsum_labels(equation, [len(x.shape) for x in operands])

    def arranged(x: Tensor, labels: str, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels, and the sum taken over all other labels."""
        order = [label for group in groups for label in group]
        x = reduce(builder, "sum", x, [labels.index(c) for c in labels if c not in order])
        kept = [label for label in labels if label in order]
        lengths = dict(zip(kept, x.shape, strict=True))
        x = builder.transpose(x, [kept.index(label) for label in order])
        return builder.reshape(x, [math.prod(lengths[c] for c in group) for group in groups])

    y, labels = operands[0], terms[0]
    for place, (x, own) in enumerate(zip(operands[1:], terms[1:], strict=True)):
        needed = result + "".join(terms[place + 2 :])
        batch = [c for c in labels if c in own and c in needed]
        summed = [c for c in labels if c in own and c not in needed]
        rows = [c for c in labels if c not in own and c in needed]
        columns = [c for c in own if c not in labels and c in needed]
        shape = [y.shape[labels.index(c)] for c in rows] + [x.shape[own.index(c)] for c in columns]
        left = arranged(y, labels, *batch, rows, summed)
        y = matmul(builder, left, arranged(x, own, *batch, summed, columns))
        y, labels = builder.reshape(y, (*y.shape[:-2], *shape)), "".join(batch + rows + columns)
    return arranged(y, labels, *result)

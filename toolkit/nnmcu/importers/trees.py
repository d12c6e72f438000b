"""From decision trees as a file lists them to the form that a Forest walks."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.limits import MAX_TENSOR_ELEMENTS, MAX_TREE_NODES, check_limit, check_shape
from nnmcu.ir.graph import Array
from nnmcu.ops import Forest, Tree
from nnmcu.ops.forest import ranks

Leaf = Mapping[int, float]  # what it adds to each output


class Threshold(NamedTuple):
    """A number, as the ranks of the highest float32 below it and of the highest not above it."""

    below: int
    not_above: int


class Split(NamedTuple):
    """A decision node of the file. Its children are keys of other splits or of leaves."""

    feature: int
    relation: str  # one of < <= > >= == !=
    thresholds: Sequence[Threshold]  # several only with ==, which then holds for any of them
    missing_is_true: bool
    if_true: Hashable
    if_false: Hashable


def thresholds(values: Sequence[float] | Array) -> list[Threshold]:
    """Exact for thresholds in float64 too, which may lie between two float32 values."""
    exact = np.asarray(values, np.float64)
    if np.isnan(exact).any():
        raise ValueError("a threshold is NaN")
    with np.errstate(over="ignore"):
        nearest = exact.astype(np.float32)
    below, not_above = ranks(nearest) - (nearest >= exact), ranks(nearest) - (nearest > exact)
    return list(map(Threshold, below.tolist(), not_above.tolist()))


def forest(
    roots: Sequence[Hashable],
    splits: Mapping[Hashable, Split],
    leaves: Mapping[Hashable, Leaf],
    outputs: int,
) -> Forest:
    if not roots or outputs < 1:
        raise ValueError("it has no trees, or no outputs")
    check_shape("the outputs", [outputs])
    trees, nodes, leaf_count, width = [], 0, 0, 0
    for root in roots:
        tree = _tree(root, splits, leaves, outputs)
        nodes, leaf_count = nodes + len(tree.features), leaf_count + len(tree.leaves)
        width = max(width, tree.leaves.shape[1])
        check_limit("the number of decision nodes", nodes, MAX_TREE_NODES)
        check_limit("the number of values in the leaves", leaf_count * width, MAX_TENSOR_ELEMENTS)
        trees.append(tree)
    return Forest(tuple(trees), outputs)


def _parents_first(root: Hashable, splits: Mapping[Hashable, Split]) -> list[Hashable]:
    """The splits that can be reached. One may have several parents, as in a test for categories."""
    finished: dict[Hashable, None] = {}
    on_path, stack = set[Hashable](), [root]
    while stack:
        key = stack[-1]
        if key in on_path:
            on_path.remove(key)
            finished[stack.pop()] = None
        elif key in finished or key not in splits:
            stack.pop()
        else:
            on_path.add(key)
            children = splits[key].if_true, splits[key].if_false
            if on_path.intersection(children):
                raise UnsupportedModel(
                    "a tree has a cycle, so a walk through it may never end",
                    "export the model again",
                )
            stack += children
    return list(reversed(finished))


def _tests(split: Split, first: int, true: int, false: int) -> Iterator[tuple[int, bool, int, int]]:
    """The split as nodes (limit, whether NaN is low, low child, high child), from `first` on."""
    relation, missing_is_true = split.relation, split.missing_is_true
    if relation == "!=":  # which holds for NaN
        missing_is_true = True
    if relation in (">", ">=", "!="):
        relation = {">": "<=", ">=": "<", "!=": "=="}[relation]
        true, false, missing_is_true = false, true, not missing_is_true
    if not split.thresholds:
        raise ValueError("a node has nothing to compare with")
    if relation != "==":
        (threshold,) = split.thresholds
        limit = threshold.below if relation == "<" else threshold.not_above
        yield limit, missing_is_true, true, false
        return
    for n, threshold in enumerate(sorted(split.thresholds)):
        following = first + 2 * n + 2 if n + 1 < len(split.thresholds) else false
        yield threshold.below, not missing_is_true, false, first + 2 * n + 1
        yield threshold.not_above, True, true, following


def _tree(
    root: Hashable, splits: Mapping[Hashable, Split], leaves: Mapping[Hashable, Leaf], outputs: int
) -> Tree:
    firsts, count = {}, 0
    for key in _parents_first(root, splits):
        firsts[key] = count
        count += 2 * len(splits[key].thresholds) if splits[key].relation in ("==", "!=") else 1
    numbers: dict[Hashable, int] = {}

    def child(key: Hashable) -> int:
        if key in firsts:
            return firsts[key]
        if key not in leaves:
            raise ValueError("a node has a child that the tree lacks")
        return ~numbers.setdefault(key, len(numbers))

    rows = [
        (splits[key].feature, *test)
        for key, first in firsts.items()
        for test in _tests(
            splits[key], first, child(splits[key].if_true), child(splits[key].if_false)
        )
    ]
    table = np.array(rows or [(0, 0, False, child(root), child(root))], np.int64)
    if table[:, 0].min() < 0:
        raise ValueError(f"a node reads the feature {table[:, 0].min()}")
    values, first_output = _leaf_values([leaves[key] for key in numbers], outputs)
    return Tree(table[:, 0], table[:, 1], table[:, 2] > 0, table[:, 3:], values, first_output)


def _leaf_values(leaves: list[Leaf], outputs: int) -> tuple[Array, int]:
    """A row for each leaf, over the outputs that any of them adds to, and the first of those."""
    used = {output for leaf in leaves for output in leaf} or {0}
    first, last = min(used), max(used)
    if first < 0 or last >= outputs:
        raise ValueError(f"a leaf adds to output {first if first < 0 else last}, of {outputs}")
    check_shape("the leaves", (len(leaves), last + 1 - first))
    values = np.zeros((len(leaves), last + 1 - first), np.float32)
    for row, leaf in zip(values, leaves, strict=True):
        for output, value in leaf.items():
            row[output - first] = value
    if not np.isfinite(values).all():
        raise ValueError("a leaf holds NaN or infinity")
    return values, first

"""Ensembles of decision trees.

Trees compare the ranks of floats, which are integers in the same order. So a decision needs no
FPU, and every kind of comparison becomes `rank <= limit`.
"""

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array, Op, Shape

INFINITE_RANK = 0x7F800000


def ranks(values: Array) -> Array:
    """Each float32's place among all of them: 0 for either zero, 1 for the next, and so on."""
    bits = np.asarray(values, np.float32).view(np.int32).astype(np.int64)
    return np.asarray(np.where(bits < 0, -(bits & 0x7FFFFFFF), bits))


def of_ranks(places: Array) -> Array:
    """The floats that have these ranks."""
    bits = np.where(places < 0, -places | 1 << 31, places)
    return np.asarray(bits.astype(np.uint32).view(np.float32))


@dataclass(frozen=True, eq=False)
class Tree:
    """Arrays with an entry for each decision node, of which the first is the root.

    A node goes to its low child if its feature's rank is at most its limit, and otherwise to its
    high one. A child is the number of a later node, or `~n` for row n of `leaves`.
    """

    features: Array
    limits: Array
    nan_is_low: Array  # where a feature that is NaN goes
    children: Array  # [nodes, low and high]
    leaves: Array  # [leaves, values]: what a leaf adds to the outputs from `first_output` on
    first_output: int = 0

    def reached(self, rows: Array) -> Array:
        """The number of the leaf in which each row of features ends."""
        at = np.zeros(len(rows), np.int64)
        walking = np.arange(len(rows))
        while len(walking):
            nodes = at[walking]
            values = rows[walking, self.features[nodes]]
            high = ranks(values) > self.limits[nodes]
            high = np.where(np.isnan(values), ~self.nan_is_low[nodes], high)
            at[walking] = self.children[nodes, high.astype(int)]
            walking = walking[at[walking] >= 0]
        return ~at


@dataclass(frozen=True, eq=False)
class Forest(Op):
    """For float features on the last axis, the sums of the leaves that they reach.

    The trees are added in their order. The output has the leaves' type, float32 or int32.
    """

    trees: tuple[Tree, ...]
    outputs: int

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        needed = max(int(tree.features.max()) for tree in self.trees) + 1
        if not inputs[0] or inputs[0][-1] < needed:
            raise ValueError(f"its trees read {needed} features, and the input is {inputs[0]}")
        return ((*inputs[0][:-1], self.outputs),)

    def real(self, *values: Array) -> Array:
        rows = values[0].reshape(-1, values[0].shape[-1])
        sums = np.zeros((len(rows), self.outputs), self.trees[0].leaves.dtype)
        for tree in self.trees:
            end = tree.first_output + tree.leaves.shape[1]
            sums[:, tree.first_output : end] += tree.leaves[tree.reached(rows)]
        return sums.reshape(*values[0].shape[:-1], self.outputs)

"""Rewrites of tree ensembles. None changes a decision, or the order in which leaves are added."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT32, Array, Graph, Node, Op, Tensor
from nnmcu.ops import (
    NO_CLAMP,
    Binary,
    Concat,
    Convert,
    Forest,
    Reshape,
    Scan,
    Selecting,
    Slice,
    Take,
    Tree,
    evaluate_node,
    prune,
)
from nnmcu.ops.forest import INFINITE_RANK, of_ranks, ranks
from nnmcu.passes.rewrite import Found, Rewriter, rule

Step = Callable[[Array, Array], Array]  # of values, and the feature that each belongs to
_WIDEST_LEAF = 32


@rule(Forest)
def scaling_into_thresholds(at: Rewriter, node: Node, op: Forest) -> Tensor | None:
    """Let the trees read the features as they were before being picked and scaled.

    This must come before any other rewrite of the scaling, since it keeps its very roundings.
    """
    x = node.inputs[0]
    while earlier := _before_picking(at, op, x) or _before_scaling(at, op, x):
        op, x = earlier
    return None if x is node.inputs[0] else at.instead(node, op, x)


def _before_picking(at: Rewriter, op: Forest, x: Tensor) -> tuple[Forest, Tensor] | None:
    step = at.source(x, Selecting)
    if not (step and isinstance(step.op, Slice | Take)) or step.x.shape[:-1] != x.shape[:-1]:
        return None
    if x.size != x.shape[-1]:  # with several rows, it might reorder those
        return None
    origins = step.op.real(np.arange(step.x.size).reshape(1, *step.x.shape)).ravel()
    trees = tuple(replace(tree, features=origins[tree.features]) for tree in op.trees)
    return replace(op, trees=trees), step.x


def _before_scaling(at: Rewriter, op: Forest, x: Tensor) -> tuple[Forest, Tensor] | None:
    """Columns that are scaled in different ways come joined, and each part is undone alone."""
    joined = at.source(x, Concat)
    if joined and joined.op.axis != len(x.shape) - 1:
        return None
    parts = joined.node.inputs if joined else (x,)
    sources, first = [], 0
    for part in parts:
        step, source = _monotonic_step(at.producers.get(part)) or (None, part)
        if step:
            own = range(first, first + part.shape[-1])
            op = replace(op, trees=tuple(_before_step(op.trees, step, own)))
        sources.append(source)
        first += part.shape[-1]
    if tuple(sources) == parts:
        return None
    return op, at.instead(joined.node, joined.op, *sources) if joined else sources[0]


def _monotonic_step(node: Node | None) -> tuple[Step, Tensor] | None:
    """The node as a function of each feature that never turns round, and its computed input."""
    if node is None or any(each.dtype != FLOAT32 for each in (*node.inputs, node.output)):
        return None
    op = node.op
    if isinstance(op, Convert):
        return (lambda values, features: op.real(values)), node.inputs[0]
    if not (isinstance(op, Binary) and op.kind in ("add", "sub", "mul", "div")):
        return None
    x, other = sorted(node.inputs, key=lambda each: each.data is not None)
    if other.data is None or other.size != other.shape[-1] or x.shape != node.output.shape:
        return None
    constants, x_is_first = np.broadcast_to(other.data.ravel(), x.shape[-1]), x is node.inputs[0]
    if not np.isfinite(constants).all() or (op.kind in ("mul", "div") and not constants.all()):
        return None
    if x_is_first:
        return (lambda values, features: op.real(values, constants[features])), x
    if op.kind == "div":
        return None
    return (lambda values, features: op.real(constants[features], values)), x


def _before_step(trees: tuple[Tree, ...], step: Step, features: range) -> list[Tree]:
    """The trees that decide on these features as the given ones do on the step's results."""
    every = np.concatenate([tree.features for tree in trees])
    limits = np.concatenate([tree.limits for tree in trees])
    own = (every >= features.start) & (every < features.stop)
    columns, falls = every[own] - features.start, np.zeros(len(every), bool)

    def after(places: Array) -> Array:
        return ranks(step(of_ranks(places), columns))

    highest = np.full(len(columns), INFINITE_RANK)
    falls[own] = after(highest) < after(-highest)
    # Bisect for the last rank that still goes where the lowest values go.
    last, beyond = -highest - 1, highest + 1
    for _ in range(32):
        middle = np.maximum((last + beyond) // 2, -highest)
        stays = (after(middle) <= limits[own]) != falls[own]
        last, beyond = np.where(stays, middle, last), np.where(stays, beyond, middle)
    limits[own] = last

    ends = np.cumsum([len(tree.features) for tree in trees])[:-1]
    return [
        replace(
            tree,
            limits=new,
            nan_is_low=tree.nan_is_low != turned,
            children=np.where(turned[:, None], tree.children[:, ::-1], tree.children),
        )
        for tree, new, turned in zip(
            trees, np.split(limits, ends), np.split(falls, ends), strict=True
        )
    ]


def functions_into_leaves(graph: Graph) -> Graph:
    """What is computed from one tree's output alone is known for each of its leaves.

    An isolation forest is exported so: each tree gives its leaf's number, and thirty more nodes
    turn that into a depth. The graph stays as it is if a tree would be walked twice.
    """

    def walks(each: Graph) -> int:
        return sum(isinstance(node.op, Forest) for node in each.nodes)

    if not walks(graph):
        return graph
    folded = prune(_into_leaves(graph))
    return folded if walks(folded) <= walks(graph) else graph


@rule(Op)
def _into_leaves(at: Rewriter, node: Node, op: Op) -> Tensor | None:
    y = node.output
    if isinstance(op, Reshape | Scan) or y.dtype not in (FLOAT32, INT32) or y.size > _WIDEST_LEAF:
        return None
    walks = {x: _single_tree(at, x) for x in node.inputs if x.data is None}
    first = next(iter(walks.values()))
    if first is None or y.quant:
        return None
    values = []
    for x in node.inputs:
        walk = walks.get(x)
        if x.data is not None:
            values.append(x.data[None])
        elif walk and walk.x is first.x and walk.op.trees[0].limits is first.op.trees[0].limits:
            values.append(walk.op.trees[0].leaves.reshape(-1, *x.shape))
        else:
            return None
    leaves = evaluate_node(node, values)[0].reshape(-1, y.size)
    forest = Forest((replace(first.op.trees[0], leaves=leaves),), y.size)
    at.layer = first.node.name
    return at.reshape(at.add(forest, first.x, to=(y.dtype, None)), y.shape)


def _single_tree(at: Rewriter, x: Tensor) -> Found[Forest] | None:
    """The tree whose leaf `x` is, as a whole."""
    while view := at.source(x, Reshape):
        x = view.x
    walk = at.source(x, Forest)
    if walk and len(walk.op.trees) == 1 and walk.op.trees[0].leaves.shape[1] == x.size:
        return walk
    return None


@rule(Binary)
def sum_into_forest(at: Rewriter, node: Node, op: Binary) -> Tensor | None:
    """A forest plus one more tree on the same features is a forest."""
    forest, other = (at.sole_source(x, Forest) for x in node.inputs)
    if not (forest and other and (op.kind, op.clamp) == ("add", NO_CLAMP)):
        return None
    if forest.x is not other.x or forest.op.outputs != other.op.outputs or len(other.op.trees) > 1:
        return None
    return at.instead(
        forest.node, replace(forest.op, trees=forest.op.trees + other.op.trees), forest.x
    )

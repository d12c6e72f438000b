"""Tree ensembles, as scikit-learn, XGBoost and LightGBM export them.

The operators have some twenty attributes, nearly all of them parallel lists. So these functions
read the lists from the node, and the table only says which are known.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, trees
from nnmcu.importers.limits import MAX_TREE_NODES, check_limit
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.onnx.scikit import best_label, class_labels, extract, real, transformed
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import INT32, Tensor
from nnmcu.ops import Convert, Forest

# In the order of their numbers in TreeEnsemble.
_RELATIONS = {
    "LEQ": "<=",
    "LT": "<",
    "GTE": ">=",
    "GT": ">",
    "EQ": "==",
    "NEQ": "!=",
    "MEMBER": "==",
}
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_NODES = "treeids nodeids featureids modes values truenodeids falsenodeids"
_WEIGHTS = "treeids nodeids ids weights"
_NUMBERED_NODES = "featureids modes splits truenodeids trueleafs falsenodeids falseleafs"


def _lists(**groups: str) -> dict[str, Any]:
    """The attributes `prefix_name` of each group. A list of floats may come as a tensor."""
    names = [f"{prefix}_{name}" for prefix, each in groups.items() for name in each.split()]
    names += ["nodes_missing_value_tracks_true", "nodes_hitrates", "base_values"]
    return dict.fromkeys([*names, *(f"{name}_as_tensor" for name in names)], ANY)


def _list(call: Call, name: str) -> list[Any]:
    """Read here, a tensor of doubles keeps all its bits."""
    for each in call.node.attribute:
        if each.name in (name, f"{name}_as_tensor"):
            if each.HasField("t"):
                return list(call.importer.file.array(each.t).ravel().tolist())
            return list(onnx.helper.get_attribute_value(each))
    return []


def _rows(call: Call, prefix: str, names: str) -> list[tuple[Any, ...]]:
    columns = [_list(call, f"{prefix}_{name}") for name in names.split()]
    if len(set(map(len, columns))) > 1:
        raise ValueError(f"its lists {prefix}_... differ in length")
    return list(zip(*columns, strict=True))


def _missing_is_true(call: Call, count: int) -> list[bool]:
    check_limit("the number of nodes in the trees", count, 2 * MAX_TREE_NODES)
    return [bool(each) for each in _list(call, "nodes_missing_value_tracks_true") or [0] * count]


def _forest(call: Call, prefix: str, outputs: int, merge_outputs: bool = False) -> Forest:
    """A node goes by its tree's id and its own. The first that is listed for a tree is the root."""
    nodes = _rows(call, "nodes", _NODES)
    missing = _missing_is_true(call, len(nodes))
    limits = trees.thresholds([0 if row[3] == b"LEAF" else row[4] for row in nodes])
    roots: dict[int, Hashable] = {}
    splits: dict[Hashable, trees.Split] = {}
    leaves: dict[Hashable, dict[int, float]] = {}
    for row, limit, missing_is_true in zip(nodes, limits, missing, strict=True):
        tree, node, feature, mode, _, true, false = row
        roots.setdefault(tree, (tree, node))
        if mode == b"LEAF":
            leaves[tree, node] = defaultdict(float)
        else:
            relation = _RELATIONS[mode.decode().removeprefix("BRANCH_")]
            children = (tree, true), (tree, false)
            splits[tree, node] = trees.Split(feature, relation, [limit], missing_is_true, *children)
    if len(splits.keys() | leaves.keys()) < len(nodes):
        raise ValueError("two nodes of a tree have the same id")
    for tree, node, output, weight in _rows(call, prefix, _WEIGHTS):
        if (tree, node) in leaves:
            leaves[tree, node][0 if merge_outputs else output] += weight
        elif (tree, node) not in splits:  # old exporters gave weights to decision nodes too
            raise ValueError(f"a weight belongs to node {node}, which tree {tree} lacks")
    return trees.forest(list(roots.values()), splits, leaves, outputs)


def _scores(call: Call, op: Forest, x: Tensor, aggregate: str, base: list[float]) -> Tensor:
    if aggregate not in ("SUM", "AVERAGE"):
        raise UnsupportedModel(
            f"aggregate_function={aggregate!r} is not supported", "sum or average the trees"
        )
    if len(base) not in (0, op.outputs):
        raise ValueError(f"it has {len(base)} base values for {op.outputs} outputs")
    y = call.builder.add(op, call.builder.reshape(real(call, x), (-1, x.shape[-1])))
    if aggregate == "AVERAGE":
        y = call.builder.binary("div", y, len(op.trees))
    return functions.affine(call.builder, y, 1.0, np.array(base or [0.0]))


@OPERATORS.define("ai.onnx.ml.TreeEnsembleRegressor", **_lists(nodes=_NODES, target=_WEIGHTS))
def regressor(
    call: Call,
    x: Tensor,
    *,
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
) -> Tensor:
    op = _forest(call, "target", n_targets)
    scores = _scores(call, op, x, aggregate_function, _list(call, "base_values"))
    return transformed(call, scores, post_transform)


@OPERATORS.define(
    "ai.onnx.ml.TreeEnsembleClassifier", **_lists(nodes=_NODES, **{"class": _WEIGHTS})
)
def classifier(
    call: Call,
    x: Tensor,
    *,
    classlabels_int64s: Any = None,
    classlabels_strings: Any = None,
    post_transform: str = "NONE",
) -> list[Tensor]:
    builder, base = call.builder, _list(call, "base_values")
    labels = class_labels(classlabels_int64s, classlabels_strings)
    if labels.size != 2 or set(_list(call, "class_ids")) not in ({0}, {1}):
        scores = _scores(call, _forest(call, "class", labels.size), x, "SUM", base)
        return [best_label(call, labels, scores), transformed(call, scores, post_transform)]

    # Two classes share one score, that of the second: a probability, or else a margin.
    op = _forest(call, "class", 1, merge_outputs=True)
    score = _scores(call, op, x, "SUM", list(set(base)))
    is_probability = post_transform == "NONE" and min(_list(call, "class_weights")) >= 0
    middle = 0.5 if is_probability else 0.0
    second = builder.add(
        Convert(), functions.compare(builder, ">", score, middle), to=(INT32, None)
    )
    scores = arrays.concatenate(builder, [builder.binary("sub", 2 * middle, score), score], -1)
    label = builder.reshape(extract(call, labels, second), [-1])
    return [label, transformed(call, scores, post_transform)]


@OPERATORS.define(
    "ai.onnx.ml.TreeEnsemble",
    **_lists(nodes=_NUMBERED_NODES, leaf="targetids weights", membership="values"),
)
def ensemble(
    call: Call,
    x: Tensor,
    *,
    n_targets: int,
    tree_roots: list[int],
    aggregate_function: int = 1,
    post_transform: int = 0,
) -> Tensor:
    """The form of ai.onnx.ml 5, which numbers decision nodes and leaves apart."""
    nodes = _rows(call, "nodes", _NUMBERED_NODES)
    missing = _missing_is_true(call, len(nodes))
    modes = [list(_RELATIONS)[row[1]] for row in nodes]
    values = [0 if mode == "MEMBER" else row[2] for mode, row in zip(modes, nodes, strict=True)]
    members = np.array(_list(call, "membership_values"), float)  # each set ends with NaN
    sets = iter(np.split(members, np.flatnonzero(np.isnan(members)) + 1))
    splits: dict[Hashable, trees.Split] = {}
    for n, limit in enumerate(trees.thresholds(values)):
        feature, _, _, true, true_is_leaf, false, false_is_leaf = nodes[n]
        limits = [limit]
        if modes[n] == "MEMBER":
            own = next(sets, members[:0])
            limits = trees.thresholds(own[~np.isnan(own)])
        children = (bool(true_is_leaf), true), (bool(false_is_leaf), false)
        splits[False, n] = trees.Split(feature, _RELATIONS[modes[n]], limits, missing[n], *children)
    leaves: dict[Hashable, trees.Leaf] = {
        (True, n): {output: weight}
        for n, (output, weight) in enumerate(_rows(call, "leaf", "targetids weights"))
    }
    op = trees.forest([(False, root) for root in tree_roots], splits, leaves, n_targets)
    scores = _scores(call, op, x, _AGGREGATES[aggregate_function], [])
    return transformed(call, scores, _TRANSFORMS[post_transform])

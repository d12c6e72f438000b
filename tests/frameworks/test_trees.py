"""Tree ensembles that no library writes: every kind of node, every size, and broken ones."""

import numpy as np
import onnx
import pytest

from frameworks.onnx_writer import Model, in_runtime
from frameworks.running import on_device, on_host
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.errors import UnsupportedModel
from nnmcu.importers import load_model, trees
from nnmcu.ops import Forest
from nnmcu.passes import optimize
from nnmcu.plan import plan

MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
EDGES = np.float32([-np.inf, -1.5, -1e-45, -0.0, 0.0, 1e-45, 0.1, 3e38, np.inf])


def ensemble(rng, count, depth, features, outputs, values, modes=MODES, leaves=None):
    """The attributes of full trees, in which the children of node n are 2n + 1 and 2n + 2."""
    inner, total = 2**depth - 1, 2 ** (depth + 1) - 1
    tree, node = np.divmod(np.arange(count * total), total)
    is_leaf = node >= inner
    weights = (
        rng.normal(size=is_leaf.sum()) if leaves is None else rng.choice(leaves, is_leaf.sum())
    )
    lists = {
        "nodes_treeids": tree,
        "nodes_nodeids": node,
        "nodes_featureids": rng.integers(features, size=len(node)),
        "nodes_modes": np.where(is_leaf, "LEAF", rng.choice(modes, len(node))),
        "nodes_values": rng.choice(values, len(node)),
        "nodes_truenodeids": (2 * node + 1) * ~is_leaf,
        "nodes_falsenodeids": (2 * node + 2) * ~is_leaf,
        "nodes_missing_value_tracks_true": rng.integers(2, size=len(node)),
        "target_treeids": tree[is_leaf],
        "target_nodeids": node[is_leaf],
        "target_ids": (tree[is_leaf] + rng.integers(2, size=is_leaf.sum())) % outputs,
        "target_weights": weights,
    }
    return {name: each.tolist() for name, each in lists.items()} | {"n_targets": outputs}


def regressor(attributes, shape, before=lambda model: "x"):
    model = Model(x=shape)
    y = model.add("TreeEnsembleRegressor", before(model), domain="ai.onnx.ml", **attributes)
    proto = model.proto(y)
    proto.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    return proto


def loaded(folder, proto):
    onnx.save(proto, folder / "model.onnx")
    return load_model(folder / "model.onnx")


def check(folder, proto, x, board):
    graph, wanted = loaded(folder, proto), in_runtime(proto, x=x)
    np.testing.assert_equal(on_host(graph, [x]), wanted)
    np.testing.assert_equal(on_device(graph, [x], board), wanted)


@pytest.mark.parametrize(("outputs", "board"), [(1, "pico"), (2, "stm32"), (20, "pico")])
def test_every_relation_at_the_edges_of_float32(tmp_path, outputs, board):
    rng = np.random.default_rng(outputs)
    proto = regressor(ensemble(rng, 12, 3, 4, outputs, EDGES), [2, 4])
    check(tmp_path, proto, rng.choice(np.float32([*EDGES, np.nan, -np.nan]), (99, 2, 4)), board)


@pytest.mark.parametrize(("count", "depth"), [(1, 11), (9, 8)])
def test_trees_too_large_for_one_word_or_one_table_of_leaves(tmp_path, count, depth):
    rng = np.random.default_rng(0)
    proto = regressor(ensemble(rng, count, depth, 700, 1, EDGES[1:-2], MODES[:4]), [1, 700])
    check(tmp_path, proto, rng.normal(size=(40, 1, 700)).astype(np.float32), "mps2_an386")


def test_scaling_that_falls_or_saturates_goes_into_the_thresholds(tmp_path):
    def before(model):
        x = model.add("Sub", [1.0, 0.3, -2.0], model.add("Div", "x", [-3.0, 0.7, 1e-3]))
        return model.add("Mul", model.add("Clip", x, -1.5, 0.1), [1.0, -1.0, 1.0])

    rng = np.random.default_rng(0)
    proto = regressor(ensemble(rng, 20, 3, 3, 1, EDGES), [1, 3], before)
    assert [type(node.op) for node in optimize(loaded(tmp_path, proto)).nodes] == [Forest]
    near = np.float32([[-3, 0.21, -0.002], [-2.7, 0.14, -0.0021], [-7.5, 1.26, -0.0005]])
    x = np.repeat(near, 60, 0).view(np.int32) + rng.integers(-3, 4, (180, 3), np.int32)
    x = np.concatenate([x.view(np.float32), rng.choice(np.float32([*EDGES, np.nan]), (30, 3))])
    check(tmp_path, proto, x[:, None], "pico")


def test_a_threshold_in_float64_lies_between_two_floats():
    (exact, between) = trees.thresholds([1.0, 1.0 + 1e-12])
    assert exact == (between.below - 1, between.below) and between.below == between.not_above


def test_a_decision_node_takes_eight_bytes(tmp_path):
    attributes = ensemble(np.random.default_rng(0), 10, 8, 60, 1, EDGES, MODES[:2], [0.0, 0.1])
    graph = optimize(loaded(tmp_path, regressor(attributes, [1, 60])))
    library = emit(plan(graph, load_board("stm32").machine))
    assert 0 < sum(layer.constant_bytes for layer in library.layers) - 8 * 2550 < 200


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("nodes_truenodeids", 2, 0, "a tree has a cycle"),
        ("nodes_falsenodeids", 1, 1, "a tree has a cycle"),
        ("nodes_truenodeids", 0, 99, "a child that the tree lacks"),
        ("nodes_nodeids", 1, 2, "the same id"),
        ("nodes_featureids", 1, 4, "read 5 features"),
        ("nodes_featureids", 1, -1, "the feature -1"),
        ("nodes_values", 0, np.nan, "a threshold is NaN"),
        ("nodes_values", slice(1), [], "differ in length"),
        ("target_ids", 0, 1 << 40, "adds to output"),
        ("target_nodeids", 0, 77, "tree 0 lacks"),
        ("target_weights", 0, np.inf, "NaN or infinity"),
    ],
)
def test_a_broken_tree_is_refused(tmp_path, name, place, value, message):
    attributes = ensemble(np.random.default_rng(0), 2, 2, 4, 2, EDGES)
    attributes[name][place] = value
    with pytest.raises(UnsupportedModel, match=message):
        loaded(tmp_path, regressor(attributes, [1, 4]))


def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch):
    attributes = ensemble(np.random.default_rng(0), 2, 2, 4, 2, EDGES)
    with pytest.raises(UnsupportedModel, match="the limit is 16,777,216"):
        loaded(tmp_path, regressor(attributes | {"n_targets": 1 << 40}, [1, 4]))
    monkeypatch.setattr(trees, "MAX_TREE_NODES", 5)
    with pytest.raises(UnsupportedModel, match=r"decision nodes is \d+, and the limit is 5"):
        loaded(tmp_path, regressor(attributes, [1, 4]))

"""Trees and SVMs from scikit-learn, XGBoost and LightGBM, against ONNX Runtime."""

import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from frameworks.running import on_device, on_host, sqnr_db
from nnmcu.importers import load_model
from nnmcu.ops import Binary, Forest, all_nodes, evaluate, is_decision, takes_missing_values
from nnmcu.ops.forest import of_ranks
from nnmcu.passes import optimize

with tarfile.open(Path(__file__).parent / "exported" / "classical.tar.xz") as _archive:
    NAMES = [Path(name).stem for name in _archive.getnames() if name.endswith(".onnx")]


def forests(graph):
    return [node for node in graph.nodes if isinstance(node.op, Forest)]


def hard_samples(graph, ordinary, count):
    """Ordinary rows, and as many again and again with features on a threshold or right beside one.

    Behind a scaler, these are the thresholds in the input's own units. If one were a bit off, a
    value beside it would show that.
    """
    rng, x = np.random.default_rng(0), graph.inputs[0].tensor
    trees = [tree for node in forests(graph) if node.inputs[0] is x for tree in node.op.trees]
    if not trees:
        return ordinary
    features, limits = (
        np.concatenate(each) for each in zip(*((t.features, t.limits) for t in trees), strict=True)
    )
    rows = ordinary[rng.integers(len(ordinary), size=count)]
    for row in rows:
        chosen = rng.integers(len(features), size=4)
        row[features[chosen]] = of_ranks(limits[chosen] + rng.integers(-1, 3, 4))
    rows[-3:, :2] = [[np.nan, 0.0], [-0.0, np.nan], [np.inf, -np.inf]]
    return np.concatenate([ordinary, rows])


def in_runtime(path, rows):
    """One row at a time, as the device works. Names become indices, and maps become rows."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    runtime = onnxruntime.InferenceSession(path, options)
    results = [runtime.run(None, {runtime.get_inputs()[0].name: row[None]}) for row in rows]
    names = ["idle", "run", "sit", "walk"]

    def plain(value):
        if isinstance(value[0], dict):
            return [value[0][key] for key in sorted(value[0])]
        return names.index(value[0]) if isinstance(value[0], str) else value[0]

    return [np.array([plain(each) for each in output]) for output in zip(*results, strict=True)]


def check(folder, name, run, count):
    graph = load_model(folder / f"{name}.onnx")
    rows = hard_samples(optimize(graph), np.load(folder / f"{name}.npy"), count)
    expected = in_runtime(folder / f"{name}.onnx", rows)
    for got, wanted in zip(run(graph, [rows[:, None]]), expected, strict=True):
        got = got.reshape(wanted.shape)
        if wanted.dtype.kind == "i":
            np.testing.assert_array_equal(got, wanted)
        else:
            np.testing.assert_allclose(got, wanted, atol=3e-5 if "svm" in name else 1e-6, rtol=1e-6)
            assert sqnr_db(wanted, got) > 100


@pytest.mark.parametrize("name", NAMES)
def test_the_outputs_are_onnx_runtimes(classical, name):
    check(classical, name, on_host, 300)
    check(classical, name, evaluate, 30)


@pytest.mark.parametrize("board", ["stm32", "pico"])
@pytest.mark.parametrize(
    "name",
    [
        "forest_min_max",
        "forest_imputed",
        "forest_binary",
        "isolation_scaled",
        "xgboost",
        "lightgbm_categories",
        "svm_chances",
        "svm_polynomial",
    ],
)
def test_the_device_gives_them_too(classical, name, board):
    check(classical, name, lambda graph, inputs: on_device(graph, inputs, board), 100)


@pytest.mark.parametrize("name", ["forest_standard", "forest_min_max", "forest_columns"])
def test_a_scaler_before_trees_needs_no_arithmetic(classical, name):
    graph = optimize(load_model(classical / f"{name}.onnx"))
    assert not any(isinstance(node.op, Binary) for node in graph.nodes)


def test_an_isolation_forest_becomes_one_forest(classical):
    graph = optimize(load_model(classical / "isolation_scaled.onnx"))
    (node,) = forests(graph)
    assert len(node.op.trees) == 5 and node.inputs[0] is graph.inputs[0].tensor
    assert len(graph.nodes) < 12


def test_a_single_tree_is_walked_once_for_its_label_and_its_scores(classical):
    assert len(forests(optimize(load_model(classical / "tree.onnx")))) == 1


@pytest.mark.parametrize("name", ["forest_pca", "svm_linear", "svm_liblinear", "svm_one_class"])
def test_their_decisions_are_marked_for_the_quantiser(classical, name):
    graph = optimize(load_model(classical / f"{name}.onnx"))
    assert any(is_decision(node.op) for node in all_nodes(graph))


@pytest.mark.parametrize(
    ("name", "allowed"),
    [
        ("xgboost", True),
        ("forest_columns", True),
        ("forest_imputed", True),
        ("forest_pca", False),
        ("svm", False),
    ],
)
def test_which_models_take_missing_values(classical, name, allowed):
    graph = load_model(classical / f"{name}.onnx")
    assert takes_missing_values(graph, graph.inputs[0].tensor) == allowed

"""Every file gives a graph, or a message that names the cause."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from nnmcu.errors import BadInput, NnmcuError, UnsupportedModel
from nnmcu.importers import limits, load_model
from nnmcu.passes import optimize
from support.tflite_networks import Network
from support.tflite_writer import Subgraph, Value, const, load, single, write

X = Value((1, 4))
GOOD = single("NEG", [X], replace(X))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (GOOD[: len(GOOD) // 2], "damaged or truncated"),
        (b"<!DOCTYPE html><html>Not found</html>", "not a TFLite, ONNX or Keras model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_what_is_no_model(tmp_path, content, message):
    with pytest.raises(BadInput, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(("name", "message"), [("gone.tflite", "cannot read"), (".", "folder")])
def test_what_is_no_file(tmp_path, name, message):
    with pytest.raises(BadInput, match=message):
        load_model(tmp_path / name)


def test_the_content_decides_the_format(tmp_path):
    (tmp_path / "modèle final.bin").write_bytes(GOOD)
    assert len(load_model(tmp_path / "modèle final.bin").nodes) == 1


def test_all_refusals_come_at_once_under_the_layers_names(tmp_path):
    graph = Subgraph([X])
    y = graph.add("FlexErf", [X], replace(X, name="erf;fused"))
    y = graph.add("MyOp", [y], replace(X, name="mine"))
    y = graph.add("UNIQUE", [y], replace(X, name="best"))
    weights = const(np.eye(4), "float32")
    y = graph.add("FULLY_CONNECTED", [y, weights], replace(X, name="shuffled"), WeightsFormat=1)
    y = graph.add("ADD", [y, y], replace(X, name="signed"), FusedActivationFunction=5)
    shape = graph.add("CAST", [y], Value((1, 4), "int32"))
    graph.outputs = [graph.add("TILE", [y, shape], replace(X, name="tiled"))]
    with pytest.raises(UnsupportedModel) as caught:
        load(tmp_path, write(graph))
    lines = caught.value.message.splitlines()[1:]
    causes = "FlexErf", "MyOp", "UNIQUE", "WeightsFormat", "activation 5", "depends on the data"
    names = "erf", "mine", "best", "shuffled", "signed", "tiled"
    for line, cause, name in zip(lines, causes, names, strict=True):
        assert cause in line and line.endswith(f"(in {name})")
    assert "SELECT_TF_OPS" in lines[0] and "Keras" not in caught.value.hint


@pytest.mark.parametrize("scale", [0.0, -1.0, np.nan, np.inf])
def test_a_scale_that_means_nothing(tmp_path, scale):
    content = single("QUANTIZE", [X], Value(X.shape, "int8", scale))
    with pytest.raises(UnsupportedModel, match="has the scale"):
        load(tmp_path, content)


def test_open_dimensions(tmp_path):
    content = single("NEG", [Value((1, 1, 3), signature=(-1, -1, 3), name="imu")], X)
    with pytest.raises(UnsupportedModel, match=r"imu has the open shape \? x \? x 3"):
        load(tmp_path, content)
    with pytest.raises(BadInput, match="does not suit"):
        load(tmp_path, content, input_shapes=[(9, 4)])
    for given in (9, 3), (1, 9, 3):
        assert load(tmp_path, content, input_shapes=[given]).inputs[0].tensor.shape == (1, 9, 3)


@pytest.mark.parametrize(
    "content",
    [
        single("NEG", [Value((1 << 20, 1 << 20))], X),
        single("TILE", [X, const([1 << 30, 1])], replace(X)),
        single("PAD", [X, const([[0, 1 << 30], [0, 0]])], replace(X)),
        single("BROADCAST_TO", [X, const([1 << 30, 4])], replace(X)),
    ],
)
def test_huge_tensors_are_refused_before_they_are_made(tmp_path, content):
    with pytest.raises(UnsupportedModel, match="the limit is 16,777,216"):
        load(tmp_path, content)


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.tflite").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(UnsupportedModel, match="the limit is"):
        load_model(tmp_path / "huge.tflite")


def test_a_subgraph_that_calls_itself(tmp_path):
    graphs = [Subgraph([replace(X)]) for _ in range(2)]
    for graph in graphs:
        inputs = [const(True, "bool"), *graph.inputs]
        graph.outputs = [graph.add("IF", inputs, replace(X), ThenSubgraphIndex=1)]
    with pytest.raises(UnsupportedModel, match="nesting"):
        load(tmp_path, write(*graphs))


@pytest.mark.parametrize("seed", range(20))
def test_damaged_bytes_never_give_a_traceback(tmp_path, seed):
    rng, content, loaded = np.random.default_rng(seed), write(Network(seed)), 0
    for _ in range(30):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(8, len(content), 2)] = rng.choice([0, 1, 2, 3, 127, 255], 2)
        with contextlib.suppress(NnmcuError):
            loaded += bool(optimize(load(tmp_path, damaged.tobytes())))
    assert 0 < loaded < 30

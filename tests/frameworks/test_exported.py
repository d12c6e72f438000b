"""Files written by the real exporters give the frameworks' own outputs."""

import tarfile
from pathlib import Path

import numpy as np
import pytest

from frameworks.running import on_device, on_host, sqnr_db
from nnmcu.importers import load_model
from nnmcu.ir.graph import INT8, INT32
from nnmcu.ops import Reshape, Scan, Transpose, Weighted, evaluate
from nnmcu.passes import optimize

pytestmark = pytest.mark.usefixtures("hdf5_in_process")

with tarfile.open(Path(__file__).parent / "exported" / "models.tar.xz") as _archive:
    FILES = [name for name in _archive.getnames() if not name.endswith(".npz")]


def check(folder, name, run):
    data = np.load(folder / f"{name.partition('.')[0]}.npz")
    inputs, outputs = ([data[key] for key in data if key[0] == side] for side in "xy")
    graph = load_model(folder / name)
    floor = 38 if name.startswith("quantised") else 90  # their outputs have 8 bits
    for port, wanted, got in zip(graph.outputs, outputs, run(graph, inputs), strict=True):
        assert port.tensor.shape in (wanted.shape[1:], (1, *wanted.shape[1:])), port.name
        assert sqnr_db(wanted, got) > floor, port.name


@pytest.mark.parametrize("name", FILES)
def test_the_outputs_are_the_frameworks(exported, name):
    check(exported, name, on_host)


@pytest.mark.parametrize(
    "name",
    [
        "keras2_siamese.h5",
        "keras3_convolutional_lstm.keras",
        "keras3_embedding.keras",
        "keras3_masked_embedding.keras",
        "keras3_time_distributed.keras",
        "quantised_qoperator.onnx",
        "quantised_torch.onnx",
        "sklearn_names.onnx",
        "torch_crnn.dynamo.onnx",
        "torch_decoder.legacy.onnx",
        "torch_shuffle_net.legacy.onnx",
        "torch_unet.dynamo.onnx",
    ],
)
def test_the_device_gives_them_too(exported, name):
    check(exported, name, on_device)


@pytest.mark.parametrize("name", ["qdq", "qdq_uint8", "qoperator"])
def test_a_quantised_file_runs_on_signed_integers(exported, name):
    graph = optimize(load_model(exported / f"quantised_{name}.onnx"))
    computed = [node.output for node in graph.nodes if not isinstance(node.op, Reshape)][:-1]
    assert all(tensor.quant and tensor.dtype.kind == "i" for tensor in computed)
    layers = [node.op for node in graph.nodes if isinstance(node.op, Weighted)]
    assert [op.weights.dtype for op in layers] == [INT8] * 3


@pytest.mark.parametrize("name", ["qdq", "qoperator"])
def test_the_float_reference_has_the_relu6_that_the_quantiser_dropped(exported, name):
    data = np.load(exported / f"quantised_{name}.npz")
    (got,) = evaluate(load_model(exported / f"quantised_{name}.onnx"), [data["x_0"]], real=True)
    assert sqnr_db(data["y_0"], got) > 35


def test_an_unrolled_rnn_becomes_a_loop_again(exported):
    graphs = [load_model(exported / f"torch_recurrent.{n}.onnx") for n in ("dynamo", "legacy")]
    assert [sum(isinstance(node.op, Scan) for node in g.nodes) for g in graphs] == [10, 10]


@pytest.mark.parametrize("name", ["torch_residual.dynamo.onnx", "quantised_torch.onnx"])
def test_channels_first_leaves_a_transposition_only_at_the_input(exported, name):
    graph = optimize(load_model(exported / name))
    assert sum(isinstance(node.op, Transpose) for node in graph.nodes) == 1
    assert graph.inputs[0].tensor.shape == (1, 4, 8, 6)


def test_the_label_comes_first_and_names_become_indices(exported):
    graph = load_model(exported / "sklearn_names.onnx")
    assert [port.name for port in graph.outputs] == ["output_label", "output_probability"]
    assert graph.outputs[0].tensor.dtype == INT32
    assert "idle, run, walk" in graph.notes[0]


@pytest.mark.parametrize(
    "name", ["keras2_embedding.h5", "keras3_masked_embedding.keras", "torch_embedding.dynamo.onnx"]
)
def test_the_indices_of_an_embedding_are_integers(exported, name):
    assert load_model(exported / name).inputs[0].tensor.dtype == INT32

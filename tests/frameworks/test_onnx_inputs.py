"""Open axes, inputs that are fixed at compile time, and the names of nodes."""

import numpy as np
import onnx
import pytest

from frameworks.onnx_writer import Model
from frameworks.running import on_host
from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers import load_model

RNG = np.random.default_rng(0)
W, R = RNG.normal(size=(1, 16, 3)), RNG.normal(size=(1, 16, 4))

ALONG_TIME = {
    "sequence": lambda m: m.add("LSTM", "x", W, R, hidden_size=4),
    "last step": lambda m: m.add("LSTM", "x", W, R, hidden_size=4, outputs=2)[1],
    "label": lambda m: m.add("ArgMax", m.add("LSTM", "x", W, R, hidden_size=4), axis=-1),
    "mean": lambda m: m.add("ReduceMean", "x", [0]),
    "centred": lambda m: m.add("Sub", "x", m.add("ReduceMean", "x", [0])),
    "convolution": lambda m: m.add(
        "Conv", m.add("Transpose", "x", perm=[1, 2, 0]), np.ones((2, 3, 3)), pads=[1, 1]
    ),
}
ALONG_BATCH = {
    "elementwise": lambda m: m.add("Relu", "x"),
    "flat": lambda m: m.add("Reshape", "x", [-1]),
    "only one": lambda m: m.add("Reshape", "x", [3]),
    "state": lambda m: m.add(
        "LSTM", m.add("Transpose", "x", perm=[1, 0, 2]), W, R, hidden_size=4, outputs=2
    )[1],
}


@pytest.mark.parametrize("kind", ALONG_TIME)
@pytest.mark.parametrize("given", [None, [(1, 3)], [(3,)]])
def test_an_open_first_axis_of_time_needs_its_length(tmp_path, kind, given):
    model = Model(x=["steps", 1, 3])
    path = model.save(tmp_path, ALONG_TIME[kind](model))
    with pytest.raises(UnsupportedModel, match=r"(?s)\? x 1 x 3.*--input-shape, as in 50x1x3"):
        load_model(path, input_shapes=given)
    for shape in (20, 1, 3), (1, 1, 3):
        assert load_model(path, input_shapes=[shape]).inputs[0].tensor.shape == shape


@pytest.mark.parametrize("kind", ALONG_BATCH)
def test_an_open_batch_is_one_whatever_its_name(tmp_path, kind):
    model = Model(x=["unk__7", 1, 3])
    graph = load_model(model.save(tmp_path, ALONG_BATCH[kind](model)))
    assert graph.inputs[0].tensor.shape == (1, 1, 3)


def two_rates(folder):
    """Half the rate takes every other value, so the branches differ in shape."""
    model = Model(rate=[], x=[1, "length"])
    branches = {}
    for side, step in (("then", 1), ("else", 2)):
        inner = Model(prefix=side)
        branches[f"{side}_branch"] = inner.proto(
            inner.add("Slice", "x", [0], [99], [1], [step])
        ).graph
    proto = model.proto(model.add("If", model.add("Equal", "rate", np.int64(16000)), **branches))
    proto.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    onnx.save(proto, folder / "model.onnx")
    return folder / "model.onnx"


def test_a_fixed_input_is_no_port_and_decides_shapes(tmp_path):
    path = two_rates(tmp_path)
    with pytest.raises(UnsupportedModel, match="--fix-input"):
        load_model(path, input_shapes=[None, (4,)])
    for rate, wanted in (16000, [0, 1, 2, 3]), (8000.0, [0, 2]):
        graph = load_model(path, input_shapes=[(4,)], fixed_inputs={"rate": rate})
        assert [port.name for port in graph.inputs] == ["x"]
        assert on_host(graph, [np.float32([[[0, 1, 2, 3]]])])[0].ravel().tolist() == wanted


@pytest.mark.parametrize(
    ("fixed", "message"),
    [
        ({"sr": 1}, "no input sr to fix\nhint: its inputs are rate, x"),
        ({"rate": 1.5}, "int64, which cannot hold 1.5"),
        ({"rate": [1, 2]}, "cannot be fixed to"),
        ({"rate": "high"}, "cannot be fixed to high"),
        ({"rate": 1, "x": 0}, "every input"),
    ],
)
def test_a_value_that_an_input_cannot_have(tmp_path, fixed, message):
    with pytest.raises(BadInput, match=message):
        load_model(two_rates(tmp_path), input_shapes=[(4,)], fixed_inputs=fixed)


def test_every_node_has_a_name_of_its_own(tmp_path):
    model = Model(x=[2, 1, 3])
    y = model.add("Neg", model.add("Abs", "x", name="step"), name="step")
    _, state = model.add("LSTM", y, W, R, hidden_size=4, outputs=2)
    model.nodes[-1].output[0] = ""
    graph = load_model(model.save(tmp_path, model.add("Exp", state, name=" ")))
    assert [*dict.fromkeys(node.name for node in graph.nodes)] == [
        "step",
        "step#2",
        state,
        "exp3_0",
    ]

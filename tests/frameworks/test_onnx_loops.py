"""Loop, in the form in which Keras exports recurrent layers, and in others."""

import numpy as np
import onnx
import pytest
from onnx import helper

from frameworks.onnx_writer import Model, in_runtime
from frameworks.running import on_device, sqnr_db
from nnmcu.errors import UnsupportedModel
from nnmcu.importers import load_model
from nnmcu.ops import Scan

FLOAT, INT, BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
VARIABLES = {"step": INT, "go": BOOL, "row": INT, "state": FLOAT, "kernel": FLOAT}


def recurrence(edit=lambda body, y: y, goes_on=None, most=9):
    """Over every other row of x. The weights are a variable, and `gain` comes from outside."""
    rng, outer, body = np.random.default_rng(0), Model(x=[10, 1, 4]), Model(prefix="body_")
    gain = outer.add("ReduceMax", "x", keepdims=0)
    total = body.add("Add", body.add("MatMul", "state", "kernel"), body.add("Gather", "x", "row"))
    y = edit(body, body.add("Tanh", body.add("Mul", total, gain)))
    row = body.add("Add", "row", 2)
    go = goes_on(body, y) if goes_on else body.add("Less", row, 10)
    results = [go, row, body.add("Identity", y), body.add("Identity", "kernel"), y]
    inputs = [
        helper.make_tensor_value_info(name, kind, None if kind == FLOAT else [])
        for name, kind in VARIABLES.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph(body.nodes, "body", inputs, outputs, body.weights)
    first = 1, np.zeros((1, 4)), rng.normal(size=(4, 4)) / 4
    _, last, _, stacked = outer.add("Loop", most, True, *first, outputs=4, body=graph)
    return outer.proto(last, stacked)


def loops_in(proto, folder):
    """Their names, once the device is known to give ONNX Runtime's outputs."""
    onnx.save(proto, folder / "model.onnx")
    graph = load_model(folder / "model.onnx")
    x = np.random.default_rng(1).normal(size=(3, 10, 1, 4)).astype(np.float32)
    for wanted, got in zip(in_runtime(proto, x=x), on_device(graph, [x]), strict=True):
        assert wanted.shape == got.shape and sqnr_db(wanted, got) > 100
    return [node.name for node in graph.nodes if isinstance(node.op, Scan)]


@pytest.mark.parametrize("most", [3, 9], ids=["ended by its count", "ended by its condition"])
def test_a_loop_over_rows_stays_a_loop(tmp_path, most):
    assert loops_in(recurrence(most=most), tmp_path) == ["loop1_0"]


def test_a_loop_that_computes_with_its_counter_is_unrolled(tmp_path):
    def edit(body, y):
        return body.add("Add", y, body.add("Cast", "step", to=FLOAT))

    assert loops_in(recurrence(edit), tmp_path) == []


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"goes_on": lambda body, y: body.add("Less", body.add("ReduceMax", y), 0.5)},
            "number of steps depends on the data",
        ),
        ({"edit": lambda body, y: body.add("Hardmax", y)}, r"Hardmax.*\(in body_hardmax\w+\)"),
    ],
)
def test_what_cannot_be_compiled_is_named_once(tmp_path, options, reason):
    onnx.save(recurrence(**options), tmp_path / "model.onnx")
    with pytest.raises(UnsupportedModel, match=reason):
        load_model(tmp_path / "model.onnx")

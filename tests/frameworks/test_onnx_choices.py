"""Choices, limits, indices and loops that depend on the input, against ONNX Runtime."""

import numpy as np
import onnx
import pytest

from frameworks.onnx_writer import Model, in_runtime
from frameworks.running import on_device, on_host, sqnr_db
from nnmcu.errors import UnsupportedModel
from nnmcu.importers import load_model
from nnmcu.ops import Scan, Take
from nnmcu.passes import optimize
from nnmcu.quantize import quantize

RNG = np.random.default_rng(0)
X = np.round(RNG.normal(size=(24, 2, 5, 6)) * 4).astype(np.float32) / 4  # with ties and zeros
SQUARE = RNG.normal(size=(6, 6)) / 3


def where(model):
    return [model.add("Where", model.add("Greater", "x", 0.0), model.add("Log", "x"), 0.5)]


def clip(model):
    middle = model.add("ReduceMean", "x", keepdims=0)
    return [model.add("Clip", "x", middle), model.add("Clip", "x", -0.5, middle)]


def branch(model):
    branches = {}
    for side, kind in (("then", "Tanh"), ("else", "Relu")):
        inner = Model(prefix=side)
        y = inner.add(kind, inner.add("MatMul", "x", SQUARE))
        branches[f"{side}_branch"] = inner.proto(y, inner.add("Shape", "x")).graph
    loud = model.add("Greater", model.add("ReduceMax", "x", keepdims=0), 2.1)
    y, shape = model.add("If", loud, outputs=2, **branches)
    return [model.add("Reshape", y, shape)]


def top_k(model):
    values, indices = model.add("TopK", "x", [3], axis=1, outputs=2)
    least = model.add("TopK", "x", [6], largest=0, outputs=2)
    return [
        values,
        indices,
        *least,
        model.add("GatherElements", model.add("Neg", "x"), indices, axis=1),
    ]


def counting(model):
    index = model.add("ArgMax", "x", axis=2, keepdims=0)
    turned = model.add("Sub", model.add("Div", model.add("Mul", index, -7), 9), 1)
    kept = model.add("Where", model.add("Less", index, 3), turned, model.add("Min", index, 4))
    return [kept, model.add("Gather", "x", kept, axis=1)]


def scan(model):
    body = Model(prefix="body", state=[2, 6], step=[2, 6], other=[2, 6])
    outer = model.add("ReduceMax", "x", [1], keepdims=0)
    total = body.add("Sum", body.add("MatMul", "state", SQUARE), "step", outer)
    state = body.add("Tanh", total)
    return model.add(
        "Scan",
        np.zeros((2, 6)),
        "x",
        "x",
        outputs=2,
        body=body.proto(state, body.add("Mul", state, "other")).graph,
        num_scan_inputs=2,
        scan_input_axes=[1, -2],
        scan_input_directions=[0, 1],
        scan_output_axes=[-1],
        scan_output_directions=[1],
    )


BUILDERS = [where, clip, branch, top_k, counting, scan]


def built(folder, build):
    model = Model(x=[2, 5, 6])
    proto = model.proto(*build(model))
    onnx.save(proto, folder / "model.onnx")
    return load_model(folder / "model.onnx"), in_runtime(proto, x=X)


@pytest.mark.parametrize("build", BUILDERS)
def test_the_outputs_are_onnx_runtimes(tmp_path, build):
    graph, wanted = built(tmp_path, build)
    for results in on_host(graph, [X]), on_device(graph, [X], "pico"):
        for got, expected in zip(results, wanted, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("build", [clip, branch, top_k, scan])
@pytest.mark.parametrize(("precision", "least_db"), [("int8", 25), ("int16", 38)])
def test_they_run_on_integers(tmp_path, build, precision, least_db):
    graph, wanted = built(tmp_path, build)
    graph = quantize(optimize(graph), [X], precision).graph
    assert not any("no integer form" in note for note in graph.notes)
    results = on_host(graph, [X])
    for port, got, expected in zip(graph.outputs, results, wanted, strict=True):
        assert sqnr_db(expected, port.tensor.to_real(got)) > least_db
    np.testing.assert_equal(on_device(graph, [X]), results)


def test_a_scan_stays_a_loop(tmp_path):
    assert sum(isinstance(node.op, Scan) for node in built(tmp_path, scan)[0].nodes) == 1


def test_a_row_that_is_masked_whole_gets_the_zeros_that_pytorch_gives_it(tmp_path):
    def attention(model):
        masked = model.add("Where", model.add("Greater", "x", 0.5), "x", -np.inf)
        weights = model.add("Softmax", masked)
        return [model.add("Where", model.add("IsNaN", weights), 0.0, weights)]

    graph, (wanted,) = built(tmp_path, attention)
    assert (wanted.sum(-1) == 0).any()
    for run in on_host, on_device:
        np.testing.assert_allclose(run(graph, [X])[0], wanted, atol=1e-5)


def test_integers_that_need_their_64_bits_are_refused(tmp_path):
    graph, _ = built(tmp_path, lambda m: [m.add("Mul", m.add("ArgMax", "x", axis=2), 1 << 30)])
    with pytest.raises(UnsupportedModel, match="more than the 32 bits"):
        on_host(graph, [X])
    with pytest.raises(UnsupportedModel, match="more than 32 bits"):
        built(tmp_path, lambda m: [m.add("Add", m.add("ArgMax", "x"), 1 << 40)])


@pytest.mark.parametrize("columns", [[2, 3, 4], [4, 0, -1]])
def test_a_scattered_block_needs_no_table_of_indices(tmp_path, columns):
    def scatter(model):
        indices = np.stack(np.meshgrid([0, 1], [1, 2], columns, indexing="ij"), -1)
        updates = model.add("Neg", model.add("Slice", "x", [0, 0], [2, 3], [1, 2]))
        return [model.add("ScatterND", "x", indices, updates)]

    graph, wanted = built(tmp_path, scatter)
    np.testing.assert_equal(on_device(graph, [X]), wanted)
    assert any(isinstance(node.op, Take) for node in graph.nodes) == (columns[0] == 4)

"""Kinds of file on which we once went wrong."""

from dataclasses import replace

import numpy as np
import pytest

from frameworks.running import on_device, on_host, sqnr_db
from nnmcu.errors import UnsupportedModel
from nnmcu.ops import evaluate
from support.tflite_networks import assert_same
from support.tflite_writer import Subgraph, Value, const, load, run_tflite_micro, single, write

RNG = np.random.default_rng(0)


def raw_samples(x, count=20):
    limits = np.iinfo(x.dtype)
    return RNG.integers(limits.min, limits.max, (count, *x.shape), x.dtype, endpoint=True)


@pytest.mark.parametrize(("top", "dtype"), [(6.0, "uint8"), (6.0, "int8"), (40.0, "int8")])
@pytest.mark.parametrize("kind", ["FULLY_CONNECTED", "ADD"])
def test_a_relu_that_is_only_a_range_is_in_the_float_reference(tmp_path, kind, top, dtype):
    lowest = np.iinfo(dtype).min
    x, y = Value((1, 8), dtype, 0.08, lowest + 128), Value((1, 8), dtype, top / 255, lowest)
    shape = (8, 8) if kind == "FULLY_CONNECTED" else (8,)
    other = const(RNG.integers(-99, 99, shape) + lowest + 128, dtype, 0.005, lowest + 128)
    graph, raw = load(tmp_path, single(kind, [x, other], y)), raw_samples(x)
    (real,) = evaluate(graph, [graph.inputs[0].tensor.to_real(raw)], real=True)
    assert sqnr_db(real, graph.outputs[0].tensor.to_real(on_host(graph, [raw])[0])) > 35


def test_an_input_below_its_range_is_not_taken_for_a_relu(tmp_path):
    content = single("QUANTIZE", [Value((1, 2))], Value((1, 2), "int8", 0.1, -128))
    (real,) = evaluate(load(tmp_path, content), [np.float32([[-1, 1]])], real=True)
    assert real.ravel().tolist() == [-1, 1]


@pytest.mark.parametrize("board", ["mps2_an386", "pico"])
def test_the_sums_of_an_svdf_wrap_as_tflite_micros_do(tmp_path, board):
    units, rank, memory = 7, 2, 16
    x, y = Value((2, 6), "int8", 0.05, -3), Value((2, units), "int8", 2.0, 4)
    inputs = [
        x,
        const(RNG.integers(-127, 128, (units * rank, 6)), "int8", 0.01),
        const(RNG.integers(-32767, 32768, (units * rank, memory)), "int16", 0.001),
        const(RNG.integers(-(2**31), 2**31, units), "int32", 2e-7),
        Value((2, units * rank * memory), "int16", 0.0002, variable=True),
    ]
    content, stream = single("SVDF", inputs, y, Rank=rank), [raw_samples(x, 40)]
    graph, wanted = load(tmp_path, content), run_tflite_micro(content, stream, stream=True)
    (real,) = evaluate(graph, [graph.inputs[0].tensor.to_real(stream[0])], real=True)
    assert np.abs(real).max() > 2**31 * 2e-7
    assert_same(on_host(graph, stream), wanted)
    assert_same(on_device(graph, stream, board), wanted)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16"])
def test_parts_of_other_scales_are_joined_at_the_nearest_value(tmp_path, dtype):
    zero = {"uint8": 120, "int8": -9, "int16": 0}[dtype]
    parts = [Value((1, 64), dtype, scale, zero) for scale in (0.0371, 0.0613, 0.0117)]
    y = Value((1, 192), dtype, 0.0791, zero)
    graph = load(tmp_path, single("CONCATENATION", parts, y, Axis=1))
    raw = [raw_samples(x) for x in parts]
    steps = [
        (values - float(zero)) * x.scale / y.scale for values, x in zip(raw, parts, strict=True)
    ]
    for run in on_host, on_device:
        assert np.abs(run(graph, raw)[0] - (np.concatenate(steps, -1) + zero)).max() < 0.503


@pytest.mark.parametrize("kind", ["LESS", "GREATER_EQUAL", "EQUAL", "NOT_EQUAL"])
@pytest.mark.parametrize("scales", [(0.001, 0.001), (0.05, 0.021)])
def test_quantised_comparisons_are_tflite_micros(tmp_path, kind, scales):
    inputs = [Value((1, 200), "int8", scale, n) for n, scale in enumerate(scales)]
    content, raw = single(kind, inputs, Value((1, 200), "bool")), [raw_samples(x) for x in inputs]
    graph, (wanted,) = load(tmp_path, content), run_tflite_micro(content, raw)
    for run in on_host, on_device:
        np.testing.assert_array_equal(run(graph, raw)[0], wanted)


def test_plain_integers_keep_all_their_bits(tmp_path):
    x, graph = Value((1, 3), "int32"), Subgraph()
    y = graph.add("ADD", [x, const([1, -1, 7])], replace(x), FusedActivationFunction=1)
    graph.inputs, graph.outputs = [x], [graph.add("DIV", [y, const([1, 1, -2])], replace(x))]
    (got,) = on_device(load(tmp_path, write(graph)), [np.int32([[[2**30, -5, 2**29]]])], "pico")
    assert got.ravel().tolist() == [2**30 + 1, 0, -(2**28) - 3]


def test_plain_integers_keep_their_bits_through_signs_padding_and_reductions(tmp_path):
    values = np.int32([[[2**28 + 1, -5, 7], [-(2**29) - 3, 2**27 + 1, 1]]])
    x, graph = Value((1, 2, 3), "int32"), Subgraph()
    expected = {"NEG": -values, "ABS": np.abs(values)}
    graph.inputs, graph.outputs = [x], [graph.add(kind, [x], replace(x)) for kind in expected]
    sides = [[0, 0], [0, 0], [1, 0]]
    padded = Value((1, 2, 4), "int32")
    graph.outputs.append(graph.add("PADV2", [x, const(sides), const([2**30 + 1])], padded))
    expected["PADV2"] = np.pad(values, sides, constant_values=2**30 + 1)
    reduced = {"SUM": values.sum(), "REDUCE_MIN": values.min(), "MEAN": int(values.mean())}
    graph.outputs += [graph.add(kind, [x, const([1, 2])], Value((1,), "int32")) for kind in reduced]
    outputs = on_device(load(tmp_path, write(graph)), [values[None]], "pico")
    for got, (kind, wanted) in zip(outputs, (expected | reduced).items(), strict=True):
        assert got.ravel().tolist() == np.ravel(wanted).tolist(), kind


def test_a_branch_that_is_chosen_at_run_time(tmp_path):
    x, graphs = Value((1, 3), name="x"), [Subgraph(), Subgraph(), Subgraph()]
    for graph, kind in zip(graphs[1:], ("LOG", "NEG"), strict=True):
        graph.inputs = [replace(x)]
        graph.outputs = [graph.add(kind, graph.inputs, replace(x))]
    graphs[0].inputs = inputs = [Value((1,), "bool", name="mode"), x]
    branches = {"ThenSubgraphIndex": 1, "ElseSubgraphIndex": 2}
    graphs[0].outputs = [graphs[0].add("IF", inputs, replace(x), **branches)]
    values = np.float32([[[1, 1, 1]], [[-1, 0, 2]]])
    (got,) = on_host(load(tmp_path, write(*graphs)), [np.uint8([[1], [0]]), values])
    assert got.tolist() == [[[0, 0, 0]], [[1, 0, -2]]]
    fixed = load(tmp_path, write(*graphs), fixed_inputs={"mode": False})
    assert [port.name for port in fixed.inputs] == ["x"] and len(fixed.nodes) == 1


def test_an_open_first_axis_that_is_averaged_is_no_batch(tmp_path):
    x = Value((1, 3), signature=(-1, 3), name="window")
    content = single("MEAN", [x, const([0])], Value((3,)))
    with pytest.raises(UnsupportedModel, match=r"window has the open shape \? x 3"):
        load(tmp_path, content)
    assert load(tmp_path, content, input_shapes=[(9, 3)]).inputs[0].tensor.shape == (9, 3)


@pytest.mark.parametrize(
    ("kind", "hint"),
    [
        ("ethos-u", "the .tflite file that went into Vela"),
        ("FlexTensorListReserve", "give the Keras file"),
        ("FlexConv3D", "rewrite that part"),
        ("CONV_3D", "rewrite that part"),
    ],
)
def test_a_hint_names_another_file_only_if_that_would_help(tmp_path, kind, hint):
    with pytest.raises(UnsupportedModel) as refusal:
        load(tmp_path, single(kind, [Value((1, 4))], Value((1, 4))))
    assert refusal.value.hint.count(hint) == 1 and "original" not in refusal.value.hint


def test_layers_of_one_name_are_told_apart(tmp_path):
    graph = Subgraph([y := Value((1, 4))])
    for name in ("step", " ", "step", "step#2"):
        y = graph.add("NEG", [y], Value((1, 4), name=name))
    graph.outputs = [y]
    names = [node.name for node in load(tmp_path, write(graph)).nodes]
    assert names == ["step", "NEG", "step#2", "step#2#2"]


@pytest.mark.parametrize(
    ("kind", "function"), [("FLOOR_DIV", np.floor_divide), ("FLOOR_MOD", np.mod)]
)
def test_floor_division_of_large_integers(tmp_path, kind, function):
    inputs = [Value((1, 30), "int32") for _ in range(3)]
    a, b = raw_samples(inputs[0]), RNG.choice(np.int32([-7, -1, 2, 1000, 2**30]), (20, 1, 30))
    graph = load(tmp_path, single(kind, inputs[:2], inputs[2]))
    for run in on_host, on_device:
        np.testing.assert_array_equal(run(graph, [a, b])[0], function(a, b))


@pytest.mark.parametrize("dtype", ["int16", "uint8"])
def test_a_cast_to_fewer_bits_wraps(tmp_path, dtype):
    x = Value((1, 9), "int32")
    graph, raw = load(tmp_path, single("CAST", [x], Value((1, 9), dtype))), raw_samples(x)
    for run in on_host, on_device:
        np.testing.assert_array_equal(run(graph, [raw])[0], raw.astype(dtype))

"""How the converter really writes models, and the faults that other tools shipped."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu.ops import Conv, Dense, Table, evaluate
from nnmcu.passes import optimize
from support.tflite_networks import Network, assert_same
from support.tflite_writer import Subgraph, Value, const, load, run_tflite_micro, single, write

STRIDES = {"StrideH": 1, "StrideW": 1}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def finish(tmp_path, graph, x, *outputs, **options):
    graph.inputs, graph.outputs = [x], list(outputs)
    return optimize(load(tmp_path, write(graph), **options))


def kinds(graph):
    return [type(node.op) for node in graph.nodes]


def test_flatten_with_an_open_batch_and_wrong_stored_shapes(tmp_path, rng):
    graph, x = Subgraph(), Value((1, 1, 4), signature=(-1, -1, 4))
    shape = graph.add("SHAPE", [x], Value((3,), "int32"))
    bounds = const([0]), const([1]), const([1])
    batch = graph.add("STRIDED_SLICE", [shape, *bounds], Value((), "int32"), ShrinkAxisMask=1)
    flat = graph.add("PACK", [batch, const(-1)], Value((2,), "int32"), ValuesCount=2)
    y = graph.add("RESHAPE", [x, flat], Value((1, 1)))
    model = finish(tmp_path, graph, x, y, input_shapes=[(3, 4)])
    assert [port.tensor.shape for port in model.inputs + model.outputs] == [(1, 3, 4), (1, 12)]


def test_dilation_by_batches_pads_with_the_zero_point(tmp_path, rng):
    graph, x = Subgraph(), Value((1, 5, 7, 2), "int8", 0.1, -40)
    y, weights = replace(x, scale=0.5), const(rng.integers(-99, 99, (2, 3, 3, 2)), "int8", 0.01)
    wrong, blocks = replace(x, shape=(1, 1, 1, 2)), const([2, 3])
    dealt = graph.add("SPACE_TO_BATCH_ND", [x, blocks, const([[2, 3], [3, 5]])], wrong)
    filtered = graph.add(
        "CONV_2D", [dealt, weights], replace(wrong, scale=0.5), Padding=1, **STRIDES
    )
    graph.add("BATCH_TO_SPACE_ND", [filtered, blocks, const([[0, 1], [0, 2]])], y)
    model = finish(tmp_path, graph, x, y)
    plain = single(
        "CONV_2D", [x, weights, None], y, DilationHFactor=2, DilationWFactor=3, **STRIDES
    )
    samples = [rng.integers(-128, 128, (3, *x.shape)).astype(np.int8)]
    assert_same(evaluate(model, samples), run_tflite_micro(plain, samples))
    assert kinds(model) == [Conv]


def test_upsampling_as_a_tile(tmp_path, rng):
    graph, x = Subgraph(), Value((1, 3, 2))
    y = graph.add("EXPAND_DIMS", [x, const(2)], Value((1, 3, 1, 2)))
    y = graph.add("TILE", [y, const([1, 1, 2, 1])], Value((1, 3, 2, 2)))
    y = graph.add("RESHAPE", [y, const([1, 6, 2])], Value((1, 6, 2)))
    samples = rng.normal(size=(2, 1, 3, 2)).astype(np.float32)
    assert_same(evaluate(finish(tmp_path, graph, x, y), [samples]), [samples.repeat(2, axis=2)])


def test_limited_relu_and_batch_norm_after_it_cost_nothing(tmp_path, rng):
    graph, x = Subgraph(), Value((1, 4))
    first, second = rng.normal(size=(2, 4, 4)).astype(np.float32)
    gain, offset = rng.normal(size=(2, 4)).astype(np.float32)
    y = x
    for kind, *others in (
        ("FULLY_CONNECTED", first),
        ("MINIMUM", 1.5),
        ("RELU",),
        ("MUL", gain),
        ("ADD", offset),
        ("FULLY_CONNECTED", second),
    ):
        y = graph.add(kind, [y, *(const(each, "float32") for each in others)], replace(x))
    model, samples = finish(tmp_path, graph, x, y), rng.normal(size=(9, 1, 4)).astype(np.float32)
    expected = ((samples @ first.T).clip(0, 1.5) * gain + offset) @ second.T
    assert_same(evaluate(model, [samples]), [expected])
    assert kinds(model) == [Dense, Dense]


def test_dense_rows_whose_scales_differ_a_hundredfold(tmp_path):
    weights = const([[100], [100]], "int8", [0.0001, 0.01])
    content = single(
        "FULLY_CONNECTED", [Value((1, 1), "int8", 1.0), weights], Value((1, 2), "int8", 1.0)
    )
    assert evaluate(load(tmp_path, content), [np.int8([[100]])])[0].tolist() == [[[1, 100]]]


def test_ports_keep_the_files_order_and_the_signatures_names(tmp_path):
    graph, x = Subgraph(), Value((1,), name="serving_default_imu:0")
    first, second = graph.add("NEG", [x], Value((1,))), graph.add("SQUARE", [x], Value((1,)))
    graph.inputs, graph.outputs = [x], [second, first]
    model = load(tmp_path, write(graph, names={x: "imu", first: "a", second: "b"}))
    assert [port.name for port in model.inputs + model.outputs] == ["imu", "b", "a"]
    assert [y.item() for y in evaluate(model, [np.float32([3])])] == [9, -3]


def test_a_float_island_becomes_one_table(tmp_path):
    graph, x = Subgraph(), Value((256,), "int8", 0.02, 7)
    y = graph.add("DEQUANTIZE", [x], Value(x.shape))
    y = graph.add("MUL", [graph.add("ELU", [y], Value(x.shape)), y], Value(x.shape))
    y = graph.add("QUANTIZE", [y], replace(x, zero_point=-100))
    model, samples = finish(tmp_path, graph, x, y), [np.arange(-128, 128, dtype=np.int8)[None]]
    assert_same(evaluate(model, samples), run_tflite_micro(write(graph), samples))
    assert kinds(model) == [Table]


def test_a_bias_with_the_weights_quantized_dimension(tmp_path):
    x, scales = Value((1, 1, 1, 2), "int8", 1.0), [0.5, 0.25]
    weights, bias = (
        const([[[[4, 4]]]], "int8", scales, axis=3),
        const([2, 4], "int32", scales, axis=3),
    )
    graph = load(tmp_path, single("DEPTHWISE_CONV_2D", [x, weights, bias], replace(x), **STRIDES))
    assert evaluate(graph, [np.int8([[3, 3]])])[0].ravel().tolist() == [7, 4]


def test_16x8_sums_pass_32_bits_on_300_channels(tmp_path):
    weights, bias = const(np.full((300, 600), 127), "int8", 1.0), const([0] * 300, "int64", 1.0)
    inputs = [Value((1, 600), "int16", 1.0), weights, bias]
    graph = load(tmp_path, single("FULLY_CONNECTED", inputs, Value((1, 300), "int16", 2.0**17)))
    (found,) = evaluate(graph, [np.full((1, 600), 32767, np.int16)])
    assert (found == round(600 * 127 * 32767 / 2**17)).all()


def test_unrolled_steps_share_one_array_of_weights(tmp_path, rng):
    graph, x = Subgraph(), Value((1, 40), "int8", 0.1)
    y, weights = x, const(rng.integers(-9, 9, (40, 40)) * (np.arange(40) % 2), "int8", 0.01)
    for _ in range(3):
        y = graph.add("FULLY_CONNECTED", [y, weights], replace(x))
    assert len({id(node.op.weights) for node in finish(tmp_path, graph, x, y).nodes}) == 1


@pytest.mark.parametrize(
    ("steps", "choice", "keeps"),
    [(1, "auto", True), (4, "auto", False), (1, "reset", False), (4, "keep", True)],
)
def test_the_fused_lstm_keeps_its_state_only_for_one_step(tmp_path, steps, choice, keeps):
    def has_steps(network):
        _, (x, *_), _, options = network.operators[1]
        return x.shape[not options["TimeMajor"]] == steps

    networks = (Network(seed, "float32", ["UNIDIRECTIONAL_SEQUENCE_LSTM"]) for seed in range(99))
    network = next(filter(has_steps, networks))
    graph = load(tmp_path, write(network), lstm_state=choice)
    expected = run_tflite_micro(write(network), network.samples, stream=keeps)
    assert_same(evaluate(graph, network.samples), expected)
    assert ("keeps its state" in graph.notes[0]) == keeps == bool(graph.states)

"""Float graphs become integer graphs that stay close to them."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.errors import BadInput
from nnmcu.importers import functions
from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, Tensor
from nnmcu.ops import all_nodes
from nnmcu.passes import optimize
from nnmcu.quantize import quantize, sqnr_db, with_feedback
from nnmcu.quantize.equalize import equalize
from nnmcu.quantize.features import absorb_normalization
from nnmcu.quantize.measure import run_float, run_integer, worst_db
from nnmcu.quantize.prepare import prepare
from nnmcu.quantize.walk import all_tensors
from support.float_networks import Net, random_network

CELLS = "rnn", "gru", "gru_reset_before", "lstm", "lstm_with_options"


def closeness(graph, quantized, inputs):
    return worst_db(run_float(graph, inputs), run_integer(optimize(quantized.graph), inputs))


def types(quantized):
    return {tensor.dtype for tensor in all_tensors(quantized.graph) if tensor.data is None}


def weighted_ops(quantized):
    return [node.op for node in all_nodes(quantized.graph) if isinstance(node.op, ops.Weighted)]


def perceptron(net):
    return net.graph(net.dense(net.dense(net.input(1, 12), 16, clamp=ops.RELU), 4))


@pytest.mark.parametrize("seed", range(40))
def test_random_networks_stay_close_in_integers(seed):
    net, graph = random_network(seed)
    inputs = net.samples(32)
    rewritten = equalize(absorb_normalization(prepare(graph)), inputs)
    assert worst_db(run_float(graph, inputs), run_float(rewritten, inputs)) > 100
    for precision, least_db in (("int8", 15), ("int16", 35), ("auto", 35)):
        quantized = quantize(graph, inputs, precision)
        assert FLOAT32 not in types(quantized)
        assert closeness(graph, quantized, inputs) > least_db, precision


@pytest.mark.parametrize(("precision", "dtype"), [("int8", INT8), ("int16", INT16)])
def test_a_fixed_precision_is_used_throughout(precision, dtype):
    graph = perceptron(net := Net())
    quantized = quantize(graph, net.samples(64), precision)
    assert types(quantized) == {dtype}
    assert all(np.abs(op.weights.astype(int)).max() <= 127 for op in weighted_ops(quantized))


def test_the_same_inputs_give_the_same_numbers():
    net, graph = random_network(7)
    inputs = net.samples(32)
    first, second = (quantize(graph, inputs).graph for _ in range(2))
    assert [x.quant for x in all_tensors(first)] == [x.quant for x in all_tensors(second)]
    np.testing.assert_array_equal(run_integer(first, inputs)[0], run_integer(second, inputs)[0])


def test_rounding_of_weights_uses_correlated_inputs():
    net = Net()
    graph = net.graph(net.dense(net.input(1, 32), 8))
    mixing = net.rng.normal(size=(4, 32))
    inputs = [(net.rng.normal(size=(512, 1, 4)) @ mixing + 3).astype(np.float32)]
    op = graph.nodes[0].op
    step = np.abs(op.weights).max(1, keepdims=True) / 127
    nearest = replace(op, weights=np.round(op.weights / step) * step)
    nearest_db = sqnr_db(op.real(inputs[0]), nearest.real(inputs[0]))
    assert closeness(graph, quantize(graph, [inputs[0][:256]], "int16"), inputs) > nearest_db + 10


def test_uneven_channels_after_a_depthwise_layer_are_equalised():
    net, scales = Net(), np.geomspace(1, 300, 8)
    y = net.depthwise(net.conv(net.input(1, 6, 6, 3), 8), rows=scales, clamp=ops.RELU)
    graph = net.graph(net.conv(y, 4, columns=1 / scales))
    assert closeness(graph, quantize(graph, net.samples(64), "int8"), net.samples(64)) > 28


@pytest.mark.parametrize("layout", ["folded", "normalised", "channels first"])
def test_features_of_very_different_ranges_get_a_scale_each(layout):
    net, spread, mean = Net(), np.geomspace(0.01, 1000, 6), np.array([5, 0, 1000, 0, -50, 900])
    if layout == "folded":
        graph, mean = net.graph(net.dense(net.input(1, 6), 4, columns=1 / spread)), 3 * spread
    else:
        x = net.input(1, 1, 5, 6) if layout == "normalised" else net.input(1, 6, 1, 5)
        x = x if layout == "normalised" else net.transpose(x, (0, 2, 3, 1))
        graph = net.graph(net.conv(net.binary("div", net.binary("sub", x, mean), spread), 4))
    shape = (6, 1, 1) if layout == "channels first" else (6,)
    inputs = [(net.samples(256)[0] * spread.reshape(shape) + mean.reshape(shape)).astype("f")]
    quantized = quantize(graph, [inputs[0][:128]], "int8")
    assert quantized.graph.inputs[0].gain.size == 6
    assert closeness(graph, quantized, inputs) > 30


def test_features_of_like_ranges_share_one_scale():
    graph = perceptron(net := Net())
    assert quantize(graph, net.samples(64), "int8").graph.inputs[0].gain is None


@pytest.mark.parametrize(
    ("levels", "step", "start"), [(256, 1 / 255, 0), (17, 1, 0), (200, 2, -90)]
)
def test_evenly_spaced_inputs_are_held_exactly(levels, step, start):
    graph = perceptron(net := Net())
    pixels = (net.rng.integers(levels, size=(256, 1, 12)) * step + start).astype(np.float32)
    port = quantize(graph, [pixels], "int8").graph.inputs[0]
    np.testing.assert_allclose(port.tensor.to_real(port.to_raw(pixels)), pixels, atol=1e-6)


def test_a_sparse_map_survives_a_global_average():
    net = Net()
    graph = net.graph(net.add(ops.Pool("average", ops.Window((16, 16))), net.input(1, 16, 16, 2)))
    inputs = [np.maximum(net.samples(64)[0] - 2.5, 0)]
    assert closeness(graph, quantize(graph, inputs, "int8"), inputs) > 30


@pytest.mark.parametrize("blocked", [-1e9, -np.inf])
@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_an_attention_mask_does_not_set_the_range(blocked, precision):
    net = Net()
    scores = net.binary("add", net.input(1, 6, 6), np.triu(np.full((6, 6), blocked), 1))
    graph, inputs = net.graph(net.add(ops.Softmax(), scores)), net.samples(64)
    quantized = quantize(graph, inputs, precision)
    assert FLOAT32 not in types(quantized)
    assert closeness(graph, quantized, inputs) > 33


@pytest.mark.parametrize("precision", ["int8", "int16", "auto"])
@pytest.mark.parametrize("level", [0.0, 2.5])
def test_constant_channels_and_tensors(precision, level):
    net = Net()
    layer = net.weights(ops.Dense, 4, 3, rows=np.array([1, 0, 1e-20, 1]))
    layer = replace(layer, bias=np.array([0.5, 0, 7, -1], np.float32))
    graph = net.graph(net.dense(net.add(layer, net.input(1, 3)), 2))
    inputs = [np.full((8, 1, 3), level, np.float32)]
    quantized = quantize(graph, inputs, precision)
    assert all(np.abs(op.bias).max() < 1 << 30 for op in weighted_ops(quantized))
    assert closeness(graph, quantized, inputs) > 35


def test_one_sample_is_enough():
    graph = perceptron(net := Net())
    inputs = net.samples(1)
    quantized = quantize(graph, inputs)
    assert closeness(graph, quantized, inputs) > 40
    assert "Few samples" in quantized.graph.notes[0]


def test_long_sums_of_16_bit_inputs_do_not_overflow():
    net = Net()
    layer = ops.Dense(weights=np.ones((2, 5000), np.float32), bias=np.zeros(2, np.float32))
    graph = net.graph(net.add(layer, net.input(1, 5000)))
    inputs = [np.abs(net.samples(8)[0]) + 10]
    assert closeness(graph, quantize(graph, inputs, "int16"), inputs) > 60


@pytest.mark.parametrize("dtype", [INT32, FLOAT32])
def test_indices_stay_exact_and_unseen_rows_of_a_table_fit(dtype):
    net = Net()
    table = net.rng.normal(size=(1000, 4)) * np.linspace(1, 3, 1000)[:, None]
    x = net.input(1, 5, dtype=dtype)
    indices = x if dtype == INT32 else net.add(ops.Convert(), x, to=(INT32, None))
    graph = net.graph(net.add(ops.Gather(), ops.constant(table), indices))
    seen, unseen = ([net.rng.integers(n, n + 300, (64, 1, 5)).astype(dtype)] for n in (0, 700))
    assert closeness(graph, quantize(graph, seen, "int8"), unseen) > 30


def test_an_op_with_no_integer_form_runs_in_float_and_is_named():
    net = Net()
    y = net.dense(net.input(1, 4), 4, clamp=(0.5, 4.0))
    graph = net.graph(net.named("ratio", ops.Binary("div"), net.inputs[0], y))
    quantized = quantize(graph, inputs := net.samples(64), "int8")
    assert "ratio" in quantized.graph.notes[0]
    assert quantized.graph.outputs[0].tensor.dtype == INT8
    assert closeness(graph, quantized, inputs) > 28


def test_unrolled_steps_share_their_integer_constants():
    net = Net()
    layer = net.weights(ops.Dense, 6, 6)
    graph = net.graph(net.add(layer, net.add(ops.Unary("tanh"), net.add(layer, net.input(1, 6)))))
    first, second = weighted_ops(quantize(graph, net.samples(32), "int8"))
    assert first.weights is second.weights
    np.testing.assert_array_equal(first.bias, second.bias)


@pytest.mark.parametrize("precision", ["int8", "int16"])
def test_power_of_two_scales_make_every_layer_a_shift(precision):
    graph = perceptron(net := Net())
    quantized = quantize(graph, net.samples(64), precision, power_of_two=True)
    for tensor in all_tensors(quantized.graph):
        assert np.log2(tensor.scale).is_integer() and tensor.zero_point in (0, -128)
    assert all(np.all(op.scaling.rescale.multiplier == 1) for op in weighted_ops(quantized))
    assert closeness(graph, quantized, net.samples(64)) > 25


def test_auto_widens_nothing_when_8_bits_reach_the_goal():
    graph = perceptron(net := Net())
    quantized = quantize(graph, net.samples(64), goal_db=25)
    assert (quantized.precision, quantized.widened, types(quantized)) == ("int8", (), {INT8})
    assert quantized.held_out_db > 25


def test_auto_widens_only_the_layer_that_needs_it():
    net = Net()
    y = net.dense(net.dense(net.input(1, 16), 32, clamp=ops.RELU), 32, clamp=ops.RELU)
    offset = replace(net.weights(ops.Dense, 4, 32), bias=np.full(4, 200, np.float32))
    graph = net.graph(net.dense(net.binary("sub", net.named("offset", offset, y), 200), 4))
    quantized, inputs = quantize(graph, net.samples(128), goal_db=25), net.samples(64)
    assert (quantized.precision, quantized.widened) == ("mixed", ("offset",))
    assert closeness(graph, quantized, inputs) > 25
    assert worst_db(run_float(graph, inputs), run_integer(quantized.narrow, inputs)) < 15


@pytest.mark.parametrize("kind", CELLS)
def test_recurrent_layers_run_in_integers_with_a_wide_state(kind):
    net = Net()
    graph = net.graph(net.recurrent(kind, net.input(20, 1, 3), 12, reverse=kind == "gru"))
    quantized = quantize(graph, net.samples(64), "int8")
    loop = next(node for node in quantized.graph.nodes if isinstance(node.op, ops.Scan))
    assert [x.dtype for x in loop.inputs] == [INT16] * loop.op.carries + [INT8]
    assert FLOAT32 not in types(quantized)
    assert closeness(graph, quantized, net.samples(32)) > 33


@pytest.mark.parametrize(("precision", "dtype"), [("int8", INT8), ("int16", INT16)])
def test_a_large_cell_multiplies_a_copy_of_its_state(precision, dtype):
    net = Net()
    graph = net.graph(net.recurrent("gru", net.input(1, 1, 8), 48, stateful=True))
    quantized = quantize(graph, net.samples(64), precision)
    products = [node for node in quantized.graph.nodes if isinstance(node.op, ops.Dense)]
    assert [node.inputs[0].dtype for node in products] == [dtype, dtype]
    assert quantized.graph.states[0].before.dtype == INT16
    assert closeness(graph, quantized, net.samples(200)) > 33


@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize(("layers", "goal_db"), [("rnn", 60), ("All layers", 75)])
def test_auto_uses_finer_weights_when_nothing_else_reaches_the_goal(layers, goal_db, power_of_two):
    net = Net()
    recurs = layers == "rnn"
    graph = net.graph(net.recurrent("rnn", net.input(10, 1, 3), 12)) if recurs else perceptron(net)
    inputs, unseen = net.samples(32), net.samples(32)
    plain = quantize(graph, inputs, "int16", power_of_two=power_of_two)
    finer = quantize(graph, inputs, goal_db=goal_db, power_of_two=power_of_two)
    assert finer.graph.notes[0].startswith(f"{layers}: the weights need 16 bits")
    assert closeness(graph, finer, unseen) > closeness(graph, plain, unseen) + 10


def test_a_shared_constant_does_not_tie_two_scales():
    net, zeros = Net(), ops.constant(np.zeros((1, 2), np.float32))
    x = net.input(1, 4)
    small, large = (net.add(ops.Concat(1), net.dense(x, 4, rows=r), zeros) for r in (1, 1000))
    graph, inputs = net.graph(small, large), net.samples(64)
    assert closeness(graph, quantize(graph, inputs, "int8"), inputs) > 33


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_stream_does_not_drift_over_ten_thousand_steps(kind):
    net = Net()
    graph = net.graph(net.recurrent(kind, net.input(50, 1, 3), 8, stateful=True))
    quantized, inputs = quantize(graph, net.samples(8), "int8"), net.samples(200)
    assert all(state.before.dtype == INT16 for state in quantized.graph.states)
    (exact,), (found,) = run_float(graph, inputs), run_integer(quantized.graph, inputs)
    assert sqnr_db(exact[-40:], found[-40:]) > max(sqnr_db(exact[:40], found[:40]) - 2, 33)


def test_a_state_that_the_caller_keeps_has_one_scale_in_and_out():
    net = Net()
    x, before = net.input(1, 3), net.input(1, 8)
    (after,) = net.cell("gru", 3, 8).step(net, x, before)
    graph = with_feedback(net.graph(net.dense(after, 2), after), [])
    graph = quantize(graph, net.samples(32), "int8").graph
    given, returned = graph.inputs[1].tensor, graph.outputs[1].tensor
    assert (given.dtype, given.quant) == (INT16, returned.quant)


def test_halves_hold_the_weights_that_fit_them():
    net = Net()
    y = net.dense(net.input(1, 4), 4, "dead", rows=np.array([1, 1, 1, 1e-30]))
    graph = net.graph(net.dense(net.dense(y, 4, "huge", rows=1e6), 4, "tiny", rows=1e-6))
    quantized, inputs = quantize(graph, None, "float16"), net.samples(8)
    assert [op.weights.itemsize for op in weighted_ops(quantized)] == [2, 4, 4]
    assert "huge, tiny" in quantized.graph.notes[0]
    assert closeness(graph, quantized, inputs) > 60


def test_nothing_is_quantised_without_samples_or_twice():
    graph = perceptron(net := Net())
    assert quantize(graph, None).graph is graph
    with pytest.raises(BadInput, match="--calib"):
        quantize(graph, None, "int8")
    done = quantize(graph, net.samples(8), "int8").graph
    assert quantize(done, net.samples(8), "int16").graph is done


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_are_refused(value):
    net = Net()
    graph = net.graph(net.dense(net.input(1, 2), 2, "broken", rows=np.array([1, value])))
    with pytest.raises(BadInput, match="broken: the weights hold NaN or infinity"):
        quantize(graph, None, "float32")


def test_a_sample_that_the_model_cannot_compute_is_named():
    net = Net()
    graph = net.graph(net.named("logarithm", ops.Unary("log"), net.input(1, 2)))
    values = np.ones((20, 1, 2), np.float32)
    values[13, 0, 1] = -1
    with pytest.raises(BadInput, match=r"logarithm holds NaN .* sample 13"):
        quantize(graph, [values])


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_a_mask_value_is_still_recognised(precision):
    """Even if no calibration sample holds it."""
    builder, x = ops.Builder("masking"), Tensor("x", (1, 6))
    differs = functions.compare(builder, "!=", x, -9.7)
    graph = builder.finish([x], [builder.binary("add", differs, builder.binary("mul", x, 0.01))])
    samples = np.random.default_rng(0).normal(size=(32, 1, 6)).astype(FLOAT32)
    quantized = quantize(optimize(graph), [samples], precision).graph
    masked = np.float32([[[-9.7, 1, -9.7, -9.69, 0, -20]]])
    assert (run_integer(quantized, [masked])[0] > 0.5).ravel().tolist() == [0, 1, 0, 1, 1, 1]

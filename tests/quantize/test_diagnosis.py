"""The diagnosis finds where accuracy went."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.quantize import diagnose, find_culprit, out_of_range, quantize, sqnr_db
from support.float_networks import Net, random_network


def coarse_layer(net):
    """The layer "offset" holds a small signal on a large constant, which "centre" removes."""
    y = net.dense(net.input(1, 8), 8, "first")
    y = net.named("offset", replace(net.weights(ops.Dense, 4, 8), bias=np.full(4, 200, "f")), y)
    net.layer = "centre"
    return net.graph(net.dense(net.binary("sub", y, 200), 4, "last"))


@pytest.mark.parametrize("as_file", [False, True])
def test_the_culprit_is_the_layer_that_rounds_and_not_the_one_that_shows_it(as_file):
    graph = coarse_layer(net := Net())
    quantized = quantize(graph, inputs := net.samples(64), "int8")
    if as_file:
        quantized = quantize(quantized.graph, None)
    rows = {row.name: row for row in diagnose(quantized, inputs)}
    assert list(rows) == ["x0", "first", "offset", "centre", "last"]
    assert rows["offset"].accumulated_db > 35 and rows["centre"].accumulated_db < 20
    assert rows["last"].own_db > 30
    culprit = find_culprit(quantized, inputs)
    assert (culprit.layer, culprit.cause[:21]) == ("offset", "8 bits are too coarse")
    assert ("the float model" if as_file else "int16") in culprit.remedy


def test_samples_beyond_the_calibrated_range_are_reported_and_blamed():
    net = Net()
    graph = net.graph(net.dense(net.input(1, 8), 4))
    quantized = quantize(graph, inputs := net.samples(64), "int8")
    assert out_of_range(quantized, [inputs[0] / 2]) == []
    loud = inputs[0] / 2
    loud[:5, 0, 0] = 40
    (report,) = out_of_range(quantized, [loud])
    assert (report.name, report.samples, report.found[1]) == ("x0", 5, 40)
    assert 2 < report.covered[1] < 6
    assert diagnose(quantized, [loud])[0].saturated == 5 / loud.size
    assert "beyond the calibrated range" in find_culprit(quantized, [loud]).cause


def test_a_feature_out_of_range_is_reported_in_its_own_units():
    net, spread = Net(), np.array([0.001, 1000])
    graph = net.graph(net.dense(net.input(1, 2), 4, columns=1 / spread))
    values = (net.samples(64)[0] * spread).astype(np.float32)
    quantized = quantize(graph, [values], "int8")
    values[3, 0, 0] = 0.5
    (report,) = out_of_range(quantized, [values])
    assert report.found[1] == 0.5 and report.covered[1] < 0.02


def test_clipping_that_no_reader_can_tell_is_no_error():
    net = Net()
    y = net.dense(net.input(1, 8), 8, "steep", rows=20)
    graph = net.graph(net.named("squash", ops.Unary("tanh"), y))
    row = diagnose(quantize(graph, inputs := net.samples(64), "int8"), inputs)[1]
    assert (row.name, row.saturated) == ("steep", 0) and row.own_db > 25


@pytest.mark.parametrize("seed", range(20))
def test_any_network_can_be_diagnosed(seed):
    net, graph = random_network(seed)
    quantized = quantize(graph, inputs := net.samples(8), "int16")
    rows = diagnose(quantized, inputs)
    assert rows and all(row.accumulated_db > 25 and row.saturated == 0 for row in rows)
    assert find_culprit(quantized, inputs).cause


def test_a_stream_can_be_diagnosed():
    net = Net()
    graph = net.graph(net.recurrent("lstm", net.input(3, 1, 2), 4, stateful=True))
    rows = diagnose(quantize(graph, inputs := net.samples(16)), inputs)
    assert [row.name for row in rows] == ["x0", "lstm"] and rows[1].accumulated_db > 30


def test_a_float_model_has_no_diagnosis():
    graph = coarse_layer(net := Net())
    quantized, inputs = quantize(graph, None), net.samples(4)
    assert (diagnose(quantized, inputs), find_culprit(quantized, inputs)) == ([], None)


def test_sqnr_is_always_a_number():
    ones, zeros = np.ones(4), np.zeros(4)
    assert sqnr_db(ones, ones * 1.1) == pytest.approx(20)
    assert (sqnr_db(zeros, zeros), sqnr_db(zeros, ones)) == (200, -200)
    assert sqnr_db(ones, ones * np.nan) == -200


def test_a_harmless_layer_is_not_blamed_for_an_error_from_elsewhere():
    net = Net()
    quantized = quantize(
        net.graph(net.dense(net.input(1, 8), 4)), inputs := net.samples(64), "int16"
    )
    assert find_culprit(quantized, inputs, found_db=3.0) is None


def test_no_one_layer_is_blamed_for_what_all_lose_together():
    net = Net()
    y = net.input(1, 8)
    for n in range(16):
        turn = np.linalg.qr(net.rng.normal(size=(8, 8)))[0].astype(np.float32)
        y = net.named(f"turn{n}", ops.Dense(weights=turn, bias=np.zeros(8, np.float32)), y)
    quantized = quantize(net.graph(y), inputs := net.samples(256), "int8")
    culprit = find_culprit(quantized, inputs)
    assert (culprit.layer, culprit.cause) == (None, "8 bits are too coarse for their values")


def test_layers_of_one_name_are_told_apart():
    graph = coarse_layer(net := Net())
    graph = replace(graph, nodes=tuple(replace(node, name="x0") for node in graph.nodes))
    quantized = quantize(graph, inputs := net.samples(64), "int8")
    given, layers = diagnose(quantized, inputs)
    assert given.accumulated_db > 35 > layers.accumulated_db

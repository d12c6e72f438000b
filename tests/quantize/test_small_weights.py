"""`int4`, and the choice of the layers that sum in halves."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.ops import all_nodes
from nnmcu.passes import optimize
from nnmcu.quantize import quantize
from nnmcu.quantize.culprit import find_culprit
from nnmcu.quantize.halves import with_sums_in_halves
from nnmcu.quantize.measure import run_float, run_integer, worst_db
from nnmcu.report.agreement import Rule
from support.float_networks import Net


def names(graph, is_wanted):
    layers = [node for node in all_nodes(graph) if isinstance(node.op, ops.Weighted)]
    return [node.name for node in layers if is_wanted(node.op)]


def perceptron(net):
    x = net.dense(net.input(1, 32), 48, "first", clamp=ops.RELU)
    return net.graph(net.dense(net.dense(x, 32, "second", clamp=ops.RELU), 4, "small"))


@pytest.mark.parametrize("power_of_two", [False, True])
def test_int4_takes_the_layers_whose_flash_it_halves(power_of_two):
    graph = perceptron(net := Net())
    samples = net.samples(200)
    result = quantize(graph, samples, "int4", power_of_two=power_of_two)
    assert result.precision == "int4"
    assert names(result.graph, lambda op: op.has_nibbles) == ["first", "second"]
    assert worst_db(run_float(graph, samples), run_integer(optimize(result.graph), samples)) > 12
    culprit = find_culprit(result, samples)
    assert culprit.cause.startswith("4 bits are too coarse") and "int8" in culprit.remedy


def test_a_layer_with_its_own_precision_keeps_8_bit_weights():
    graph = perceptron(net := Net())
    result = quantize(graph, net.samples(50), "int4", layer_precisions={"first": "int8"})
    assert names(result.graph, lambda op: op.has_nibbles) == ["second"]


def in_halves(graph):
    return with_sums_in_halves(quantize(graph, None, "float16").graph, core_can=True)


def test_halves_are_left_out_where_they_are_slower_or_the_inputs_may_differ_too_much():
    net = Net()
    x = net.dense(net.input(1, 32), 32, "uneven", columns=np.geomspace(1e-4, 100, 32))
    graph = in_halves(net.graph(net.dense(net.dense(x, 256, "even"), 4, "narrow")))
    assert names(graph, lambda op: op.sums_in_halves) == ["even"]
    assert not names(with_sums_in_halves(graph, core_can=False), lambda op: op.sums_in_halves)


def test_the_device_is_held_tightly_unless_float32_arithmetic_feeds_halves():
    net = Net()
    x = net.dense(net.input(1, 32), 32)
    direct, curved = net.dense(x, 32), net.dense(net.add(ops.Unary("tanh"), x), 32)
    graph = in_halves(net.graph(direct, curved))
    assert [port.tensor in Rule.of(graph).rounded_floats for port in graph.outputs] == [False, True]


def test_a_layer_whose_storage_was_asked_for_can_still_change_its_kind():
    net = Net()
    graph = net.graph(net.depthwise(net.input(1, 6, 6, 1), multiplier=4))
    assert graph.nodes[0].op.stored_bytes == graph.nodes[0].op.weights.nbytes
    assert isinstance(optimize(graph).nodes[0].op, ops.Conv)

"""Every gradient rule against finite differences in float64, on random graphs with loops."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.errors import UnsupportedModel
from nnmcu.ir.graph import Tensor
from nnmcu.training import rules
from nnmcu.training.gradients import gradients
from support.differentiable import LAYERS, random_graph

STEP = 1e-6


def run(graph, sources):
    known = dict(zip(graph.sources, sources, strict=True))

    def value(x):
        return known[x] if x.data is None else x.data[None].astype(np.float64)

    for node in graph.nodes:
        operands = [value(x) for x in node.inputs]
        if isinstance(node.op, ops.Scan):
            known.update(zip(node.outputs, node.op.run(node, operands, True, run), strict=True))
        else:
            known[node.output] = node.op.real(*operands).astype(np.float64)
    samples = max(map(len, sources))
    return [np.broadcast_to(value(x), (samples, *x.shape)) for x in graph.results]


def check(rng, layers, recompute=False):
    builder, sources, y = random_graph(rng, layers)
    forward = builder.finish(sources, [y])
    seed = ops.constant(rng.normal(size=y.shape))
    totals = gradients(builder, [(y, seed)], sources, recompute=recompute)
    found = [
        each or ops.constant(np.zeros(x.shape)) for x, each in zip(sources, totals, strict=True)
    ]
    values = [rng.normal(size=(1, *x.shape)) for x in sources]
    slopes = run(builder.finish(sources, found), values)
    for number, slope in enumerate(slopes):
        size = slope.size
        steps = np.concatenate([np.eye(size), -np.eye(size)]).reshape(-1, *slope.shape[1:]) * STEP
        moved = [np.broadcast_to(x, (2 * size, *x.shape[1:])) for x in values]
        moved[number] = moved[number] + steps
        sums = (run(forward, moved)[0] * seed.data).reshape(2, size, -1).sum(-1)
        wanted = (sums[0] - sums[1]) / (2 * STEP)
        assert np.isfinite(wanted).all()
        tolerance = 1e-5 * max(np.abs(wanted).max(), 0.1)
        np.testing.assert_allclose(slope.ravel(), wanted, rtol=0, atol=tolerance)


@pytest.mark.parametrize("layer", LAYERS)
def test_each_rule(layer):
    for seed in range(4):
        check(np.random.default_rng(seed), [layer])


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_with_loops(seed):
    rng = np.random.default_rng(seed)
    layers = list(rng.permutation([*rng.choice(list(LAYERS), 3), "loop"]))
    check(rng, layers, recompute=seed % 2 == 1)


def test_the_random_layers_reach_every_rule():
    rng = np.random.default_rng(0)
    used = [node.op for layer in LAYERS for node in random_graph(rng, [layer])[0].nodes]
    assert {type(op) for op in used} >= {*rules.RULES, ops.Scan}
    assert {*rules.UNARY_RULES, *rules.STEP_FUNCTIONS} == set(ops.UNARY) <= set(LAYERS)
    assert set(rules.BINARY_RULES) == set(ops.BINARY) <= set(LAYERS)


def test_an_op_without_a_gradient_is_refused_by_its_layer():
    builder, x = ops.Builder("volume"), Tensor("x", (3,))
    y = builder.add(ops.Reduce("prod", (0,)), x)
    with pytest.raises(UnsupportedModel, match=r"volume: .* has no gradient"):
        gradients(builder, [(y, ops.constant([1.0]))], [x])

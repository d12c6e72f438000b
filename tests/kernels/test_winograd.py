"""Winograd's kernels, at every height of band and on shapes that leave tiles part empty."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT8, Quant
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.lower import lower
from nnmcu.plan.planner import pack
from support.layers import SEEDS, Layers, ordinary_layer
from support.running import assert_runs_exactly

BOARD = "mps2_an386"
MACHINE = load_board("nucleo_l4r5zi").machine
ACROSS, SQUARES = "F(4, 3)", "F(4x4, 3x3)"


def programs(graph, form):
    """One for each height of band, of a graph in which every layer is offered this form."""
    chooser = Chooser(lower(graph, MACHINE))
    offers = {
        step: [option.kernel for option in options if form in option.kernel.title]
        for step, options in chooser.options.items()
    }
    assert all(offers.values())
    for turn in range(max(map(len, offers.values()))):
        chosen = {step: kernels[turn % len(kernels)] for step, kernels in offers.items()}
        yield check_plan(pack(chooser, Choice(chosen, 0, 0)))


def convolution(layers, window, height, width, depth, channels):
    x = layers.input(1, height, width, depth)
    if layers.rng.random() < 0.7:
        window = window.same(height, width)
    return ordinary_layer(layers, ops.Conv, (channels, *window.size, depth), x, window=window)


@pytest.mark.parametrize("seed", SEEDS)
def test_squares_equal_the_reference(seed):
    rng = np.random.default_rng(seed)
    layers = Layers(rng, "int8", mixed=False)
    shapes = [(4, 6, 4, 3), (11, 9, 6, 6), (13, 12, 8, 4), (7, 27, 4, 9), (18, 7, 20, 8)]
    outputs = [convolution(layers, ops.Window((3, 3)), *shape) for shape in shapes]
    for program in programs(layers.builder.finish(layers.inputs, outputs), SQUARES):
        assert_runs_exactly(rng, program, BOARD)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("rows", [1, 2])
def test_runs_of_one_two_and_three_taps_equal_the_reference(rows, dtype, seed):
    rng = np.random.default_rng(seed)
    layers, outputs = Layers(rng, dtype, mixed=False), []
    for taps, stride in ((2, 1), (3, 2), (4, 1), (5, 1), (5, 3), (9, 2)):
        window = ops.Window((rows, taps), (layers.count(rows), stride))
        height, width = 1 if rows == 1 else layers.count(7, 4), taps + layers.count(24, 15)
        outputs.append(convolution(layers, window, height, width, 12, layers.pick(3, 6, 8)))
    for program in programs(layers.builder.finish(layers.inputs, outputs), ACROSS):
        assert_runs_exactly(rng, program, BOARD)


def layer_of_largest_sums(depth):
    layers = Layers(np.random.default_rng(0), "int8", mixed=False)
    x, factors = layers.input(1, 6, 6, depth), np.full(4, 2.0**-19 * 1.3)
    op = ops.Conv(
        weights=np.full((4, 3, 3, depth), 127, np.int8),
        bias=np.zeros(4, np.int64),
        scaling=ops.Scaling(x.scale, factors, Rescale.tflite(factors)),
        window=ops.Window((3, 3)),
    )
    return layers.builder.finish([x], [layers.builder.add(op, x, to=(INT8, Quant(x.scale)))])


def test_squares_are_offered_as_long_as_64_times_a_sum_fits_a_word():
    extremes = np.stack([np.full((1, 6, 6, 228), value, np.int8) for value in (-128, 127)])
    for program in programs(layer_of_largest_sums(228), SQUARES):
        assert_runs_exactly(None, program, BOARD, inputs=[extremes])
    (options,) = Chooser(lower(layer_of_largest_sums(230), MACHINE)).options.values()
    assert not any(SQUARES in option.kernel.title for option in options)

"""Dense layers that skip zero inputs: exact at any density, with a true worst case."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT8, INT16, Quant, Tensor
from nnmcu.plan import plan
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.lower import lower
from nnmcu.plan.planner import pack
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.layers import SEEDS, Layers, ordinary_layer
from support.running import assert_runs_exactly

INPUTS = 160


def rectified(layers, depth, bias=-255):
    """A ReLU of twice each input plus one, so that the inputs choose which values are zero."""
    layers.inputs.append(Tensor(f"x{len(layers.inputs)}", (1, depth), INT8, Quant(0.1, -128)))
    relu = ops.Dense(
        weights=2 * np.eye(depth, dtype=np.int8),
        bias=np.full(depth, bias, np.int64),
        scaling=ops.Scaling(0.1, np.ones(depth), Rescale.tflite(np.ones(depth))),
        clamp=ops.RELU,
    )
    return layers.builder.add(relu, layers.inputs[-1])


def network(rng, bias=-255):
    layers = Layers(rng, "int8")
    x = rectified(layers, INPUTS, bias)
    y = ordinary_layer(layers, ops.Dense, (128, INPUTS), x, variant=1)
    return layers.builder.finish(layers.inputs, [y])


def with_density(rng, density):
    values = rng.integers(0, 128, (1, INPUTS))
    return np.where(rng.random(values.shape) < density, values, -128).astype(np.int8)


@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "nucleo_u575zi", "mps2_an385", "nucleo_g071rb"])
def test_zeros_save_time_and_no_input_takes_longer_than_the_worst_case(board):
    rng = np.random.default_rng(0)
    program = plan(network(rng), load_board(board).machine)
    assert "zero-skipping" in program.calls[-1].kernel.title
    samples = [with_density(rng, density) for density in (0, 0.02, 0.5, 1)]
    extreme = np.full((1, INPUTS), 127, np.int8)
    assert_runs_exactly(rng, program, board, inputs=[np.stack([*samples, extreme])])

    library = emit(program)
    emulator = Emulator(build(library, load_board(board)), threads=1)
    half, full = (emulator.profile([each]).layer_cycles[-1] for each in samples[2:])
    assert half < 0.7 * full
    assert full <= library.layers[-1].worst_cycles <= 1.25 * full


def odd_layer(layers, depth, channels, limit):
    """Some have all weights at one limit, one scale for all channels, or int16 outputs."""
    rng, x = layers.rng, rectified(layers, depth)
    weights = rng.integers(-limit, limit, (channels, depth)).astype(np.int8)
    if depth <= 127 and layers.pick(False, True):
        weights[:] = rng.choice([-limit, limit - 1], (channels, 1))
    to = layers.pick((INT8, Quant(0.1, -128)), (INT8, Quant(0.1, 7)), (INT16, Quant(0.1)))
    factors = rng.uniform(0.2, 1, layers.pick(1, channels)) / limit / depth**0.7
    factors = np.broadcast_to(factors * (200 if to[0] == INT16 else 1), channels)
    scaling = ops.Scaling(0.1, factors, Rescale.tflite(factors))
    bias = rng.integers(-999, 999, channels) * layers.pick(0, 1)
    op = ops.Dense(weights=weights, bias=bias, scaling=scaling, clamp=layers.clamp())
    return layers.builder.add(op, x, to=to)


def with_nonzeros(rng, depth, count):
    values = np.full((1, depth), -128, np.int8)
    places = rng.permutation(depth)[:count]
    values[0, places] = rng.integers(0, 128, len(places))
    return values


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "nucleo_u575zi", "nucleo_h743zi"])
def test_odd_shapes_are_exact_for_any_count_of_zeros_and_within_their_worst_case(board, seed):
    rng = np.random.default_rng([seed, *board.encode()])
    layers, depths = Layers(rng, "int8"), (3, 30, 127, 301, 33, 130)
    shapes = zip(depths, (16, 31, 76, 46, 32, 62), (128, 128, 128, 128, 8, 8), strict=True)
    graph = layers.builder.finish(layers.inputs, [odd_layer(layers, *each) for each in shapes])
    chooser = Chooser(lower(graph, load_board(board).machine))
    kernels = {
        step: max((each.kernel for each in options), key=lambda each: each.worst_cycles or 0)
        for step, options in chooser.options.items()
    }
    program = check_plan(pack(chooser, Choice(kernels, 0, 0)))
    titles = [call.kernel.title for call in program.calls if call.kernel.worst_cycles]
    assert len(titles) == len(depths) and sum("int4" in title for title in titles) == 2

    full = [np.full((1, depth), 127, np.int8) for depth in depths]
    inputs = [np.stack([x, *(with_nonzeros(rng, x.size, n) for n in range(34))]) for x in full]
    assert_runs_exactly(rng, program, board, inputs=inputs)
    library = emit(program)
    profile = Emulator(build(library, load_board(board)), threads=1).profile(full)
    for layer, cycles in zip(library.layers, profile.layer_cycles, strict=True):
        assert layer.worst_cycles is None or cycles <= layer.worst_cycles


def test_a_relu_that_leaves_few_zeros_is_not_skipped():
    program = plan(
        network(np.random.default_rng(0), bias=-160), load_board("nucleo_l4r5zi").machine
    )
    assert "zero-skipping" not in program.calls[-1].kernel.title


def test_constant_time_skips_nothing():
    machine = replace(load_board("nucleo_l4r5zi").machine, constant_time=True)
    library = emit(plan(network(np.random.default_rng(0)), machine))
    assert [layer.worst_cycles for layer in library.layers] == [None, None]

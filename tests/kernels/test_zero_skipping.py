"""Dense layers that skip zero inputs: exact at any density, with a true worst case."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT8, Quant, Tensor
from nnmcu.plan import plan
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.layers import Layers, ordinary_layer
from support.running import assert_runs_exactly

INPUTS = 160


def network(rng, bias=-255):
    """A ReLU of twice each input plus one, so that the inputs choose which values are zero."""
    layers, x = Layers(rng, "int8"), Tensor("x", (1, INPUTS), INT8, Quant(0.1, -128))
    relu = ops.Dense(
        weights=2 * np.eye(INPUTS, dtype=np.int8),
        bias=np.full(INPUTS, bias, np.int64),
        scaling=ops.Scaling(0.1, np.ones(INPUTS), Rescale.tflite(np.ones(INPUTS))),
        clamp=ops.RELU,
    )
    y = ordinary_layer(layers, ops.Dense, (128, INPUTS), layers.builder.add(relu, x), variant=1)
    return layers.builder.finish([x], [y])


def with_density(rng, density):
    values = rng.integers(0, 128, (1, INPUTS))
    return np.where(rng.random(values.shape) < density, values, -128).astype(np.int8)


@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "mps2_an385", "nucleo_g071rb"])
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


def test_a_relu_that_leaves_few_zeros_is_not_skipped():
    program = plan(
        network(np.random.default_rng(0), bias=-160), load_board("nucleo_l4r5zi").machine
    )
    assert "zero-skipping" not in program.calls[-1].kernel.title


def test_constant_time_skips_nothing():
    machine = replace(load_board("nucleo_l4r5zi").machine, constant_time=True)
    library = emit(plan(network(np.random.default_rng(0)), machine))
    assert [layer.worst_cycles for layer in library.layers] == [None, None]

"""The tile that gets four channels' sums from three products."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT16, Quant
from nnmcu.kernels.catalogue import candidates
from nnmcu.kernels.kernel import Function, Setting
from support.layers import Layers, ordinary_layer
from support.running import assert_runs_exactly
from support.techniques import programs_with_every_technique

BOARD = "nucleo_l4r5zi"
MACHINE = load_board(BOARD).machine


def is_chained(kernel):
    return kernel.title.startswith("chained")


@pytest.mark.parametrize(("depth", "is_offered"), [(516, True), (520, False)])
def test_sums_that_fill_24_bits_come_apart_exactly(depth, is_offered):
    """Every mix of signs in a group, and an output fine enough to show an error of one."""
    rng = np.random.default_rng(0)
    layers = Layers(rng, "int8")
    signs = 1 - 2 * (np.arange(16)[:, None] >> np.arange(4) & 1).ravel()
    weights = np.repeat(127 * signs[:, None], depth, 1).astype(np.int8)
    x, factors = layers.input(4, depth), np.ones(len(weights))
    op = ops.Dense(
        weights=weights,
        bias=(128 + x.zero_point) * weights.sum(1, np.int64),
        scaling=ops.Scaling(x.scale, factors, Rescale.once(factors)),
    )
    graph = layers.builder.finish([x], [layers.builder.add(op, x, to=(INT16, Quant(x.scale)))])
    inputs = np.full((2, 4, depth), -128, np.int8)
    inputs[1, :, :2] = rng.integers(-128, 0, (4, 2))
    programs = programs_with_every_technique(rng, graph, MACHINE)
    chained = [each for each in programs if any(is_chained(call.kernel) for call in each.calls)]
    assert bool(chained) == is_offered
    for program in chained:
        assert_runs_exactly(rng, program, BOARD, inputs=[inputs])


@pytest.mark.parametrize("channels", [5, 6, 7, 8])
def test_bands_share_their_weights_whatever_kernels_they_take(channels):
    layers = Layers(np.random.default_rng(0), "int8")
    ordinary_layer(layers, ops.Dense, (channels, 32), layers.input(16, 32))
    kernels = candidates(layers.builder.nodes[-1], Setting(MACHINE, is_band=True))
    stored = set()
    for kernel in kernels:
        function = Function(lambda routine: routine.name)
        (kernel.setup.kernel if kernel.setup else kernel).write(function)
        stored.add(function.constants["weights"].tobytes())
    assert len(stored) == 1
    assert any(map(is_chained, kernels)) == (channels > 6)

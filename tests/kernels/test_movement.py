"""Strided copies by microkernel, which the random layers are mostly too small to get."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.plan import plan
from support.layers import Layers
from support.running import assert_runs_exactly, in_emulator

BOARD = "mps3_an547"


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_helium_moves_short_runs(dtype):
    rng = np.random.default_rng(0)
    layers = Layers(rng, dtype)
    x = layers.input(3, 19, 21)
    image = layers.builder.transpose(x, (1, 2, 0))
    every_other = layers.builder.slice(x, 2, range(1, 21, 2))
    outputs = [
        image,
        every_other,
        layers.builder.slice(x, 2, range(20, -1, -1)),
        layers.add(ops.Concat(2), every_other, x, every_other),
        layers.add(ops.Pad(((1, 0), (0, 2), (1, 2)), 0.5), every_other),
    ]
    program = plan(layers.builder.finish([x], outputs), load_board(BOARD).machine)
    assert sum("Helium" in call.kernel.title for call in program.calls) >= 3
    assert_runs_exactly(rng, program, BOARD, in_emulator, tolerance=0)

"""Tiles whose two pixels share inputs, and whose inputs are shifted as they are staged."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from support.layers import Layers, ordinary_layer
from support.running import assert_runs_exactly
from support.techniques import programs_with_every_technique, technique

BOARD = "nucleo_l4r5zi"


@pytest.mark.parametrize(
    ("source", "size", "stride", "channels"),
    [
        ((13, 10, 1), (10, 4), (2, 2), 7),  # the pixels lie one above the other
        ((6, 12, 3), (3, 3), (2, 2), 13),  # side by side, an odd number of words apart
        ((5, 8, 16), (3, 3), (2, 2), 32),  # in a loop over the input channels
        ((20, 1, 8), (5, 1), (1, 1), 11),
    ],
)
def test_a_convolution_with_more_outputs_than_inputs_is_exact(source, size, stride, channels):
    rng = np.random.default_rng(0)
    layers = Layers(rng, "int8", mixed=False)
    x, window = layers.input(1, *source), ops.Window(size, stride).same(*source[:2])
    shape = channels, *size, source[2]
    y = ordinary_layer(layers, ops.Conv, shape, x, rectifies=True, window=window)
    graph, shifts = layers.builder.finish([x], [y]), []
    for program in programs_with_every_technique(rng, graph, load_board(BOARD).machine):
        assert_runs_exactly(rng, program, BOARD)
        if technique(program.calls[-1].kernel) == "chained SMLAD":
            shifts.append("copy_times_" in emit(program).files["model_kernels.S"])
    assert shifts == [True]

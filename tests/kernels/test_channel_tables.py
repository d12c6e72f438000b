"""Chains of 8-bit steps with a constant for each channel, as tables, against TFLite Micro."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.passes import optimize
from nnmcu.plan import plan
from support.running import between_guards
from support.tflite_writer import Subgraph, Value, const, load, run_tflite_micro, write

RNG = np.random.default_rng(0)


def normalised_prelu(shape):
    def channels(scale, zero_point):
        return const(RNG.integers(-128, 128, shape[-1]), "int8", scale, zero_point)

    graph = Subgraph([x := Value(shape, "int8", 0.05, -3)])
    y = graph.add("MUL", [x, channels(0.01, -128)], replace(x, scale=0.09))
    y = graph.add("ADD", [y, channels(0.01, 4)], replace(x, scale=0.1, zero_point=20))
    leaked = graph.add("MUL", [y, channels(0.002, -128)], replace(y))
    graph.outputs = [graph.add("MAXIMUM", [y, leaked], replace(y))]
    return write(graph)


@pytest.mark.parametrize(
    ("shape", "board", "tabled"),
    [((1, 17, 19, 5), "stm32", True), ((1, 256, 2), "pico", True), ((1, 9, 64), "stm32", False)],
)
def test_large_maps_get_tables(tmp_path, shape, board, tabled):
    content, x = normalised_prelu(shape), [RNG.integers(-128, 128, (3, *shape), np.int8)]
    program = plan(optimize(load(tmp_path, content)), load_board(board).machine)
    assert any("table" in call.kernel.title for call in program.calls) == tabled
    np.testing.assert_equal(between_guards(program, board, x), run_tflite_micro(content, x))

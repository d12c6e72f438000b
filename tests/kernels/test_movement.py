"""Strided copies by microkernel, which the random layers are mostly too small to get."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.plan import plan
from support.layers import Layers
from support.running import assert_runs_exactly, in_emulator

BOARD, DSP_BOARD = "mps3_an547", "nucleo_l4r5zi"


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


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_single_values_move_in_assembly_and_whole_words_of_bytes_in_c(dtype):
    rng = np.random.default_rng(0)
    layers = Layers(rng, dtype)
    x = layers.input(37, 32)
    outputs = [layers.builder.transpose(x, (1, 0)), layers.builder.slice(x, 1, range(4, 12))]
    program = plan(layers.builder.finish([x], outputs), load_board(DSP_BOARD).machine)
    titles = [call.kernel.title for call in program.calls]
    assert titles == ["transpose (DSP)", "slice" if dtype == "int8" else "slice (DSP)"]
    assert_runs_exactly(rng, program, DSP_BOARD, tolerance=0)


@pytest.mark.parametrize("board", [BOARD, DSP_BOARD])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_regular_indices_need_no_table(dtype, board):
    rng = np.random.default_rng(0)
    layers = Layers(rng, dtype)
    x, steps = layers.input(21, 5, 21), np.arange(19)
    frames = np.add.outer(np.arange(3), steps).ravel()
    regular = [frames, np.repeat(steps + 1, 2), np.tile(steps[::-2], 3)]
    outputs = [
        layers.add(ops.Take(axis=axis, indices=tuple(indices.tolist())), x)
        for indices in regular
        for axis in (0, 2)
    ]
    outputs.append(layers.add(ops.Take(axis=2, indices=(*frames[:-1].tolist(), 0)), x))
    program = plan(layers.builder.finish([x], outputs), load_board(board).machine)
    *computed, listed = emit(program).layers
    assert all(layer.constant_bytes < len(frames) for layer in computed)
    assert listed.constant_bytes == len(frames)
    assert_runs_exactly(rng, program, board, in_emulator, tolerance=0)


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_a_thin_border_is_set_alone_and_a_thick_one_with_the_rest(dtype):
    rng = np.random.default_rng(0)
    layers = Layers(rng, dtype)
    x = layers.input(17, 23, 41)
    borders = [((1, 0), (0, 1), (0, 1)), ((0, 1), (1, 0), (1, 0)), ((9, 7), (3, 8), (2, 0))]
    for amounts, is_thick in zip(borders, [False, False, True], strict=True):
        graph = layers.builder.finish([x], [layers.add(ops.Pad(amounts, 0.5), x)])
        program = plan(graph, load_board(DSP_BOARD).machine)
        assert ("n *= 2" in emit(program).files["model.c"]) == is_thick
        assert_runs_exactly(rng, program, DSP_BOARD, tolerance=0)

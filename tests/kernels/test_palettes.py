"""Palettised weights stay indices in flash, and give the outputs of the weights that they name."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.passes.rewrite import map_ops
from nnmcu.plan import plan
from support.layers import Layers, ordinary_layer
from support.running import assert_runs_exactly, plan_at_random


def palettised(rng, graph, formats):
    """Each layer's weights come from tables that lack a zero, in the next of these formats."""
    formats = iter(formats)

    def from_tables(node):
        op, (bits, is_shared) = node.op, next(formats)
        values = np.delete(np.arange(-128, 128), 128)
        count = 1 if is_shared else op.channels
        tables = np.stack([rng.choice(values, 1 << bits, replace=False) for _ in range(count)])
        weights = np.take_along_axis(tables, rng.integers(0, 1 << bits, op.matrix.shape), 1)
        return replace(op, weights=np.int8(weights).reshape(op.weights.shape), is_palettised=True)

    return map_ops(graph, from_tables)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("board", ["pico", "nucleo_l4r5zi", "mps3_an547"])
def test_they_run_exactly(board, dtype):
    rng = np.random.default_rng(len(board + dtype))
    layers, same = Layers(rng, dtype, mixed=False), ops.Window((3, 3)).same(3, 4)
    outputs = [
        ordinary_layer(layers, ops.Conv, (22, 3, 3, 5), layers.input(1, 3, 4, 5), window=same),
        ordinary_layer(layers, ops.Conv, (9, 3, 3, 16), layers.input(1, 3, 4, 16), window=same),
        ordinary_layer(layers, ops.Dense, (19, 125), layers.input(1, 125)),
        ordinary_layer(layers, ops.Dense, (3, 701), layers.input(1, 701)),
        ordinary_layer(layers, ops.Dense, (50, 64), layers.input(3, 64)),
        ordinary_layer(layers, ops.Dense, (35, 90), layers.input(1, 90)),
    ]
    formats = [(2, False), (3, True), (4, False), (5, False), (7, True), (1, True)]
    graph = palettised(rng, layers.builder.finish(layers.inputs, outputs), formats)
    assert [(n.op.palette.bits, n.op.palette.is_shared) for n in graph.nodes] == formats
    assert_runs_exactly(rng, plan_at_random(rng, graph, load_board(board).machine), board)


@pytest.mark.parametrize(("bits", "is_shared"), [(2, True), (4, False)])
def test_flash_holds_only_their_indices_and_tables(bits, is_shared):
    rng = np.random.default_rng(0)
    layers = Layers(rng, "int8", mixed=False)
    y = ordinary_layer(layers, ops.Dense, (64, 512), layers.input(1, 512))
    graph = palettised(rng, layers.builder.finish(layers.inputs, [y]), [(bits, is_shared)])
    library = emit(plan(graph, load_board("nucleo_l4r5zi").machine, "speed"))
    tables = 24 * 64 + (0 if is_shared else 64 << bits)
    assert sum(layer.constant_bytes for layer in library.layers) <= 64 * 512 * bits / 8 + tables

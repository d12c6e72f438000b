"""Contractions, and whole backward passes, as generated code against the host."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.ir.graph import Tensor
from nnmcu.passes import optimize
from nnmcu.plan import plan
from nnmcu.training import products
from nnmcu.training.gradients import gradients
from support.differentiable import LAYERS, random_graph
from support.running import assert_runs_exactly, in_emulator


def random_product(rng):
    """A layer's contraction, and the shapes of its operands."""

    def pick(*options):
        return options[rng.integers(len(options))]

    kind, depth = pick(ops.Dense, ops.Dense, ops.Conv, ops.Depthwise), pick(1, 3, 4, 8, 13)
    channels, size = pick(1, 2, 7, 16, 21), (pick(1, 3), pick(1, 2, 3))
    if kind is ops.Dense:
        x = (pick(1, 1, 5), depth * pick(1, 1, 24))
        op = kind(weights=np.zeros((channels, x[1])), bias=np.zeros(channels))
    else:
        x, window = (1, 6, 7, depth), ops.Window(size, (pick(1, 2), pick(1, 3)), (1, pick(1, 2)))
        shape = (channels, *size, depth) if kind is ops.Conv else (depth * pick(1, 2), *size)
        op = kind(weights=np.zeros(shape), bias=np.zeros(shape[0]), window=window)
    return products.layer_product(op, x, *op.shapes(x)), x, op.weights.shape


@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "mps3_an547", "pico"])
@pytest.mark.parametrize("seed", range(3))
def test_each_form_of_a_contraction(board, seed):
    rng, builder, inputs, outputs = np.random.default_rng(seed), ops.Builder("product"), [], []
    for _ in range(4):
        op, a, b = random_product(rng)
        forms = (op, a, b), (op.for_a(a), op.shape, b), (op.for_b(b), a, op.shape)
        for form, *shapes in forms:
            operands = [Tensor("x", each) for each in shapes + [form.shape] * rng.integers(2)]
            inputs += operands
            outputs.append(builder.add(form, *operands))
    program = plan(builder.finish(inputs, outputs), load_board(board).machine)
    assert_runs_exactly(rng, program, board, in_emulator, tolerance=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_a_backward_pass_with_loops(seed):
    rng, board = np.random.default_rng(seed), ["nucleo_l4r5zi", "nucleo_h743zi"][seed % 2]
    builder, sources, y = random_graph(rng, ["loop", *rng.choice(list(LAYERS), 2)])
    seeds = [(y, ops.constant(rng.normal(size=y.shape)))]
    totals = filter(None, gradients(builder, seeds, sources, recompute=seed % 3 == 0))
    program = plan(optimize(builder.finish(sources, [y, *totals])), load_board(board).machine)
    inputs = [np.float32(rng.normal(size=(2, *x.shape))) for x in sources]
    assert_runs_exactly(rng, program, board, in_emulator, tolerance=1e-3, inputs=inputs)

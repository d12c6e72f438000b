"""Weights of 4 bits, and float weights on a grid of 8, stay that small in flash and run exactly."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT8, INT16, Quant
from nnmcu.machine import Machine
from nnmcu.ops.compact import byte_grid
from nnmcu.plan import plan
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.compact import EXPECTED
from support.layers import Layers
from support.running import assert_runs_exactly
from support.techniques import assert_every_technique_runs


def compact_layer(layers, kind, shape, x, values=range(-7, 8), bias=999, relu=False, **fields):
    rng = layers.rng
    if x.quant is None:
        scale = np.float32(rng.uniform(0.001, 0.01, (shape[0], *[1] * (len(shape) - 1))))
        weights = rng.integers(-127, 128, shape).astype(np.float32) * scale
        op = kind(weights=weights, bias=np.float32(rng.normal(size=shape[0])), **fields)
        return layers.builder.add(replace(op, clamp=layers.clamp()), x)
    weights = rng.choice(values, shape).astype(np.int8)
    factors = rng.uniform(0.5, 1, shape[0]) / 8 / weights[0].size ** 0.5
    derive = Rescale.tflite if x.dtype == INT8 else Rescale.tflite_wide
    scaling = ops.Scaling(x.scale, factors, derive(factors))
    op = kind(weights=weights, bias=rng.integers(-bias, bias, shape[0]), scaling=scaling, **fields)
    zero = -128 if relu else 0 if x.dtype == INT16 else 7
    op = replace(op, clamp=ops.RELU if relu else layers.clamp())
    return layers.builder.add(op, x, to=(x.dtype, Quant(x.scale, zero)))


def compact_layers(rng, dtype):
    layers, outputs = Layers(rng, dtype, mixed=False), []
    same = ops.Window((3, 3)).same(4, 6)

    def add(kind, shape, *x, **options):
        outputs.append(compact_layer(layers, kind, shape, layers.input(*x), **options))

    for values, depth in ((range(-7, 8), 4), (range(-8, 8), 3)):
        add(ops.Conv, (23 - depth % 2, 3, 3, depth), 1, 4, 6, depth, values=values, window=same)
        add(ops.Dense, (17 + depth, 29 + depth), 1, 29 + depth, values=values)
    add(ops.Dense, (19, 32), 1, 32)
    add(ops.Dense, (37, 14), 3, 14)
    add(ops.Dense, (5, 700), 1, 700, values=[-8, 7])  # its sums have few bits to spare
    if dtype == "int8":  # the second layer's inputs come from a ReLU
        x = compact_layer(layers, ops.Dense, (90, 12), layers.input(1, 12), relu=True)
        outputs.append(compact_layer(layers, ops.Dense, (62, 90), x, range(-8, 8)))
    if dtype == "int16":  # its sums need 64 bits
        add(ops.Dense, (5, 110), 1, 110, bias=1 << 33)
    return layers.builder.finish(layers.inputs, outputs)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("board", EXPECTED)
def test_every_microkernel_for_compact_weights_runs(board, dtype):
    rng = np.random.default_rng(zlib.crc32(f"{board} {dtype}".encode()))
    assert_every_technique_runs(rng, compact_layers(rng, dtype), board, EXPECTED[board][dtype])


def test_a_build_without_the_fpu_reads_the_same_float_weights():
    rng, board = np.random.default_rng(0), load_board("mps2_an386")
    program = plan(compact_layers(rng, "float32"), board.machine, "speed")

    def without_fpu(library, _, inputs):
        return Emulator(build(library, replace(board, fpu=False)), threads=1).run(inputs)

    assert_runs_exactly(rng, program, board, run=without_fpu)


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 4), ("int16", 4), ("float32", 8)])
@pytest.mark.parametrize("board", [*EXPECTED, None])
def test_flash_holds_only_the_bits_that_weights_have(board, dtype, bits):
    layers = Layers(np.random.default_rng(0), dtype, mixed=False)
    window = ops.Window((3, 3)).same(8, 8)
    x = compact_layer(layers, ops.Conv, (32, 3, 3, 32), layers.input(1, 8, 8, 32), window=window)
    y = compact_layer(layers, ops.Dense, (64, 256), layers.input(1, 256))
    machine = load_board(board).machine if board else Machine()
    library = emit(plan(layers.builder.finish(layers.inputs, [x, y]), machine, "speed"))
    weights, tables = 32 * 9 * 32 + 64 * 256, 24 * (32 + 64)
    assert sum(layer.constant_bytes for layer in library.layers) <= weights * bits / 8 + tables


def test_only_weights_on_a_grid_are_taken_for_steps():
    rng = np.random.default_rng(0)
    steps = rng.integers(-90, 91, (16, 40))
    steps[3], steps[4] = 0, 3 * rng.integers(-9, 9, 40)
    weights = np.float32(steps) * np.float32(0.0123) * np.float32(rng.uniform(0.1, 9, (16, 1)))
    grid = byte_grid(weights)
    np.testing.assert_allclose(grid.steps * grid.scale[:, None], weights, rtol=1e-6, atol=0)
    weights[-1, -1] += 1e-5 * np.abs(weights[-1]).max()
    assert byte_grid(weights) is None
    assert byte_grid(np.float32(rng.normal(size=(64, 8)))) is None

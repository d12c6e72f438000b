"""Layers that sum in halves equal their reference bit for bit, and that never overflows."""

import re
import shutil
import subprocess

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ops.half_sums import HalfSums
from nnmcu.quantize import sqnr_db
from support.compact import HALVES
from support.layers import Layers
from support.running import assert_runs_exactly, plan_at_random

BOARD = "mps3_an547"
CONVOLUTIONS = [  # the weights' shape, the input's height and width, and the window's options
    ((16, 3, 3, 3), 5, 6, {}),
    ((13, 3, 3, 16), 4, 5, {}),
    ((40, 3, 3, 24), 3, 4, {}),
    ((9, 3, 3, 70), 3, 3, {}),
    ((8, 10, 4, 1), 12, 8, {"stride": (2, 2)}),
    ((24, 5, 5, 5), 6, 6, {"dilation": (2, 2)}),
    ((18, 1, 1, 10), 6, 7, {"stride": (2, 2)}),
    ((6, 1, 7, 12), 1, 20, {}),
    ((10, 1, 3, 10), 1, 21, {}),
]


def in_halves(rng, kind, shape, **fields):
    weights = (rng.normal(size=shape) * 10 ** rng.uniform(-2, 1)).astype(np.float16)
    bias = np.float32(rng.normal(size=shape[0]))
    return kind(weights=weights, bias=bias, sums_in_halves=True, **fields)


def graph_in_halves(rng):
    layers, outputs = Layers(rng, "float32", mixed=False), []

    def add(kind, shape, x, **fields):
        clamp = layers.pick(ops.NO_CLAMP, ops.RELU, (-1.0, 6.0))
        op = in_halves(rng, kind, shape, clamp=clamp, **fields)
        outputs.append(layers.builder.add(op, layers.input(*x)))

    for shape, height, width, options in CONVOLUTIONS:
        window = ops.Window(shape[1:3], **options).same(height, width)
        add(ops.Conv, shape, (1, height, width, shape[3]), window=window)
    add(ops.Conv, (10, 3, 3, 30), (2, 3, 3, 30), window=ops.Window((3, 3)))
    for shape, rows in (((35, 257), 1), ((64, 9), 3), ((5, 128), 2)):
        add(ops.Dense, shape, (rows, shape[1]))
    return layers.builder.finish(layers.inputs, outputs)


@pytest.mark.parametrize("seed", range(2))
def test_the_device_rounds_as_the_reference_does(seed):
    rng = np.random.default_rng(seed)
    graph = graph_in_halves(rng)
    program = plan_at_random(rng, graph, load_board(BOARD).machine)
    assert all(call.kernel.title.startswith(HALVES) for call in program.calls if call.layer.name)
    for size in (1.0, 1e12, 1e-12, 0.0):
        shapes = [(2, *port.tensor.shape) for port in graph.inputs]
        inputs = [np.float32(size * rng.normal(size=shape)) for shape in shapes]
        assert_runs_exactly(rng, program, BOARD, tolerance=0, inputs=inputs)


@pytest.mark.parametrize("size", [1e-20, 1.0, 65504.0, 1e25])
def test_no_input_overflows_and_long_sums_stay_accurate(size):
    """The first input makes every product as large as it can be, and all of one sign."""
    rng = np.random.default_rng(0)
    weights = rng.uniform(0.5, 2, (8, 5000)).astype(np.float16)
    op = ops.Dense(weights=weights, bias=np.zeros(8, np.float32), sums_in_halves=True)
    for values in (np.full((1, 5000), 1.999), rng.normal(size=(32, 5000))):
        x = np.float32(size * values)
        assert sqnr_db(np.float64(x) @ np.float64(weights).T / size, op.real(x) / size) > 55


def test_the_reference_rounds_as_numpy_does():
    rng = np.random.default_rng(0)
    op = in_halves(rng, ops.Dense, (12, 50))
    x = np.float32(rng.normal(size=(1, 40, 50)) * 10.0 ** rng.integers(-10, 1, (40, 1)))
    power, sums = HalfSums.of(op.weights).powers(x), np.zeros((40, 12), np.float16)
    for column, weights in zip(np.float16(x[0] * power).T, op.weights.T, strict=True):
        sums = np.float16(np.outer(np.float64(column), weights) + sums)
    np.testing.assert_array_equal(op.real(x)[0], np.float32(sums) / power + op.bias)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_gcc_and_clang_assemble_it_alike(tmp_path):
    """Clang also gets the text of the instructions that are written as numbers for GCC's sake."""
    rng = np.random.default_rng(0)
    program = plan_at_random(rng, graph_in_halves(rng), load_board(BOARD).machine)
    text = emit(program, code_section=".text").files["model_kernels.S"]

    def code(source, *compiler):
        (tmp_path / "a.S").write_text(source)
        for command in (
            [*compiler, "-c", "a.S", "-o", "a.o"],
            ["arm-none-eabi-objdump", "-d", "-marmv8.1-m.main", "a.o"],
        ):
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        lines = (line.split("\t")[1:3] for line in done.stdout.splitlines())
        return [line[0] for line in lines if len(line) == 2 and line[1].startswith("v")]

    spelt = re.sub(r"\.inst\.w \w+ /\* (.*) \*/", r"\1", text)
    assert code(text, "arm-none-eabi-gcc") == code(spelt, "clang", "--target=arm-none-eabi") != []

"""Rounding, where random inputs seldom land: every sum and every pair of operands."""

from fractions import Fraction
from math import floor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT8, INT16, Quant
from nnmcu.plan import plan
from support.layers import SEEDS, Layers
from support.running import assert_runs_exactly, in_emulator

BOARDS = ["nucleo_l4r5zi", "mps2_an385", "pico", "mps3_an547"]
ONE_OF_EACH_KIND = ["nucleo_l4r5zi", "pico", "mps3_an547"]  # DSP, plain C and Helium
EVERY_PAIR = (np.indices((256, 256)).reshape(2, 64, 1024) - 128).astype(INT8)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(-(1 << 24), 1 << 24), st.floats(1e-9, 50))
def test_tflite_rounds_twice(value, real):
    rescale = Rescale.tflite(real)
    multiplier, left, right = int(rescale.multiplier), int(rescale.left), int(rescale.right)
    product = floor(Fraction((value << left) * multiplier, 1 << 31) + Fraction(1, 2))
    away = floor(Fraction(abs(product), 1 << right) + Fraction(1, 2)) * (1 if product > 0 else -1)
    assert rescale(value) == away
    assert rescale.real == pytest.approx(real, rel=2**-30)


@pytest.mark.parametrize("power", [-20, -1, 0, 3])
def test_a_power_of_two_needs_no_multiplication(power):
    rescale = Rescale.once(2.0**power)
    assert (rescale.multiplier, rescale.right) == (1 << max(power, 0), max(-power, 0))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("board", BOARDS)
def test_every_sum_is_requantised_exactly(board, seed):
    """The weights 127 and 1 reach every sum in their range, and so both sides of every step."""
    rng = np.random.default_rng(seed)
    layers = Layers(rng, "int8")
    x, outputs = layers.input(1024, 2), []

    def shift_only(factors):
        return Rescale.once(2 ** np.floor(np.log2(factors)))

    kinds = [(-128, Rescale.tflite), (5, Rescale.tflite), (-3, Rescale.once), (-128, shift_only)]
    for zero_point, derive in kinds:
        factors = np.append(2 ** rng.uniform(-9, -4, 3), 2.0**-6)  # a power of two has exact ties
        op = ops.Dense(
            weights=np.tile(np.int8([127, 1]), (4, 1)),
            bias=rng.integers(-5000, 5000, 4),
            scaling=ops.Scaling(x.scale, factors, derive(factors)),
        )
        outputs.append(layers.builder.add(op, x, to=(INT8, Quant(1.0, zero_point))))
    program = plan(layers.builder.finish([x], outputs), load_board(board).machine)
    assert_runs_exactly(rng, program, board, inputs=[np.stack(EVERY_PAIR, -1)])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("board", ONE_OF_EACH_KIND)
def test_every_pair_of_operands(board, seed):
    rng = np.random.default_rng(seed)
    layers = Layers(rng, "int8")
    a, b = layers.input(1024), layers.input(1024)
    outputs = [layers.arithmetic(kind, a, b) for kind in ["add"] * 5 + ["sub", "mul", "prelu"]]
    program = plan(layers.builder.finish([a, b], outputs), load_board(board).machine)
    assert_runs_exactly(rng, program, board, inputs=list(EVERY_PAIR))


@pytest.mark.parametrize("board", ONE_OF_EACH_KIND)
def test_every_int16_value_through_the_curves(board):
    rng = np.random.default_rng(0)
    layers = Layers(rng, "int16")
    x, to = layers.input(1024), (INT16, Quant(2**-15))
    outputs = [layers.add(ops.Unary("swish"), x, to=layers.storage(kind)) for kind in (INT8, INT16)]
    for multiplier, shift, tanh in [(3, 0, False), (6, 0, True), (30000, 12, False), (3, 1, True)]:
        op = ops.Unary("tanh", curve=ops.TfliteSigmoid(multiplier, shift, tanh))
        outputs.append(layers.builder.add(op, x, to=to))
    program = plan(layers.builder.finish([x], outputs), load_board(board).machine)
    every = np.arange(-32768, 32768, dtype=INT16).reshape(64, 1024)
    assert_runs_exactly(rng, program, board, inputs=[every])


@pytest.mark.parametrize("board", ONE_OF_EACH_KIND)
def test_every_sum_is_averaged_exactly(board):
    """Division by a constant is a product, which must still send halves away from zero."""
    layers, outputs, inputs = Layers(np.random.default_rng(0), "int8"), [], []
    for taps in (2, 3, 6, 10, 12):
        sums = np.arange(-128 * taps, 127 * taps + 1)
        inputs.append(((sums + np.arange(taps)[:, None]) // taps).astype(INT8)[None, None, None])
        x = layers.input(1, 1, taps, len(sums))
        outputs.append(layers.add(ops.Pool("average", ops.Window((1, taps))), x))
    program = plan(layers.builder.finish(layers.inputs, outputs), load_board(board).machine)
    assert_runs_exactly(layers.rng, program, board, inputs=inputs)


def float_results(name, board, values):
    layers = Layers(np.random.default_rng(0), "float32")
    x = layers.input(len(values))
    graph = layers.builder.finish([x], [layers.add(ops.Unary(name, 0.25, 0.5), x)])
    program = plan(graph, load_board(board).machine)
    assert ("Helium" in program.calls[0].kernel.title) == (board == "mps3_an547")
    return in_emulator(emit(program), board, [values[None]])[0][0]


@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "mps3_an547"])
@pytest.mark.parametrize(
    "name", ["tanh", "sigmoid", "exp", "elu", "gelu", "softsign", "softplus", "mish"]
)
def test_float_functions_have_float32_precision(name, board):
    limits = 1e-3, 5, 10, 200, 3e38
    values = np.float32([np.linspace(-limit, limit, 501) for limit in limits]).ravel()
    with np.errstate(over="ignore"):
        wanted = ops.Unary(name, 0.25, 0.5).real(values).astype(np.float32)
    floor = {"sigmoid": 2e-7, "gelu": 2e-7}.get(name, 1e-35)  # these take one value from another
    np.testing.assert_allclose(float_results(name, board, values), wanted, rtol=5e-7, atol=floor)


@pytest.mark.parametrize("name", ["abs", "ceil", "floor", "round", "sign", "threshold_relu"])
def test_helium_steps_where_the_reference_does(name):
    values = np.append(np.arange(-100, 101) / 4, [1e9, -1e9, 2**23 - 0.5]).astype(np.float32)
    wanted = ops.Unary(name, 0.25, 0.5).real(values).astype(np.float32)
    np.testing.assert_array_equal(float_results(name, "mps3_an547", values), wanted)

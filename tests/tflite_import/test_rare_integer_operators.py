"""Operators with arithmetic of their own: equal to TFLite Micro, and right where it is not."""

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.ops import evaluate
from nnmcu.passes import optimize
from nnmcu.plan import plan
from support.running import assert_runs_exactly
from support.tflite_writer import Value, const, load, run_tflite_micro, single


def value(rng, shape, scale, zero_point=None, dtype="int8"):
    """With a scale that is round, and so makes ties, one time in three."""
    octaves = rng.integers(-3, 4) + rng.random() * (rng.random() < 2 / 3)
    zero_point = int(rng.integers(-128, 128)) if zero_point is None else zero_point
    return Value(shape, dtype, float(np.float32(scale * 2.0**octaves)), zero_point)


def samples(rng, x, count=4):
    """Rows of any spread around the zero point."""
    limits = np.iinfo(x.dtype)
    spread = 2 ** rng.uniform(-2, limits.bits, (count, *x.shape[:-1], 1))
    raw = np.rint(rng.normal(x.zero_point, spread, (count, *x.shape)))
    return raw.clip(limits.min, limits.max).astype(x.dtype)


def log_softmax(rng, shape):
    return "LOG_SOFTMAX", [value(rng, shape, 1 / 16)], Value(shape, "int8", 1 / 16, 127), {}


def unit_length(rng, shape):
    output, options = Value(shape, "int8", 1 / 128), {"FusedActivationFunction": 0}
    return "L2_NORMALIZATION", [value(rng, shape, 1 / 16)], output, options


def add_many(rng, shape, zero_point=0):
    x = value(rng, shape, 1 / 32, zero_point)
    terms = [Value(**vars(x)) for _ in range(rng.integers(2, 7))]
    return "ADD_N", terms, value(rng, shape, 1 / 8), {}


def running_sum(rng, shape, zero_point=0):
    shape = (shape[0], min(shape[1], 16), 3)
    inputs = [value(rng, shape, 1 / 32, zero_point), const(rng.integers(1, 3))]
    options = {name: bool(rng.integers(2)) for name in ("Exclusive", "Reverse")}
    return "CUMSUM", inputs, value(rng, shape, 1 / 8), options


def inverse_root(rng, shape):
    x, y = (value(rng, shape, scale, 0, "int16") for scale in (2**-12, 2**-11))
    return "RSQRT", [x], y, {}


def divide(rng, shape):
    inputs = [value(rng, shape, 1 / 32), value(rng, shape[rng.integers(2) :], 1 / 32)]
    return "DIV", inputs, value(rng, shape, 1 / 8), {"FusedActivationFunction": rng.integers(2)}


CASES = [log_softmax, unit_length, add_many, running_sum, inverse_root]


def build(folder, case, seed, **settings):
    """The file, its graph, and inputs."""
    rng = np.random.default_rng(seed)
    kind, inputs, output, options = case(rng, (24, (10, 200, 2, 35, 1)[seed % 5]), **settings)
    content = single(kind, inputs, output, **options)
    return content, load(folder, content), [samples(rng, x) for x in inputs if x.data is None]


def assert_is_the_float_reference_rounded(graph, inputs):
    output = graph.outputs[0].tensor
    reals = [port.tensor.to_real(x) for port, x in zip(graph.inputs, inputs, strict=True)]
    wanted = output.to_raw(evaluate(graph, reals, real=True)[0])
    assert np.abs(evaluate(graph, inputs)[0].astype(int) - wanted).max() <= 1


@pytest.mark.parametrize("case", CASES)
def test_equal_to_tflite_micro_without_floats(tmp_path, case):
    for seed in range(20):
        content, graph, inputs = build(tmp_path, case, seed)
        assert all(node.output.quant for node in graph.nodes)
        inputs = [x.clip(0) for x in inputs] if case is inverse_root else inputs  # or it aborts
        (expected,) = run_tflite_micro(content, inputs)
        np.testing.assert_array_equal(evaluate(optimize(graph), inputs)[0], expected)


@pytest.mark.parametrize("board", ["nucleo_l4r5zi", "pico"])
@pytest.mark.parametrize("case", [*CASES, divide])
def test_in_the_emulator(tmp_path, case, board):
    _, graph, inputs = build(tmp_path, case, seed=int(board == "pico") * 3)
    program = plan(optimize(graph), load_board(board).machine)
    assert_runs_exactly(None, program, board, inputs=inputs)


@pytest.mark.parametrize("case", [add_many, running_sum])
def test_sums_do_not_start_at_the_zero_point_as_tflite_micros_do(tmp_path, case):
    content, graph, inputs = build(tmp_path, case, 0, zero_point=-100)
    assert_is_the_float_reference_rounded(graph, inputs)
    assert (evaluate(graph, inputs)[0] != run_tflite_micro(content, inputs)[0]).any()
    assert "wrong" in graph.notes[0]


def test_each_term_of_a_sum_has_its_own_scale(tmp_path):
    rng = np.random.default_rng(0)
    terms = [value(rng, (50, 4), 1 / 32) for _ in range(3)]
    graph = load(tmp_path, single("ADD_N", terms, Value((50, 4), "int8", 0.2)))
    assert_is_the_float_reference_rounded(graph, [samples(rng, x) for x in terms])


def test_a_long_running_sum_does_not_overflow(tmp_path):
    x, y = (Value((1, 100), "int8", scale) for scale in (0.01, 1.0))
    graph = load(tmp_path, single("CUMSUM", [x, const(1)], y, Reverse=False))
    assert_is_the_float_reference_rounded(graph, [np.full((1, 1, 100), 127, np.int8)])


def test_a_quotient_is_tflite_micros_unless_that_shifts_by_32_bits_or_more(tmp_path):
    """That happens only where the quotient is at most half a step."""
    for seed in range(30):
        content, graph, (a, b) = build(tmp_path, divide, seed)
        b[b == graph.inputs[1].tensor.zero_point] ^= 1
        assert all(node.output.quant for node in graph.nodes)
        (found,), (expected,) = evaluate(optimize(graph), [a, b]), run_tflite_micro(content, [a, b])
        assert (found[found != expected] == graph.outputs[0].tensor.zero_point).all()
        assert_is_the_float_reference_rounded(graph, [a, b])

"""Operators and forms that the random networks lack, held to numpy."""

import math

import numpy as np
import pytest

from nnmcu.ops import evaluate
from support.tflite_writer import Subgraph, Value, const, load, single, write

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0.2, 3, (2, 2, 3, 4)).astype(np.float32)
TABLE = RNG.normal(size=(5, 2)).astype(np.float32)
ROWS = np.array([[4, 0, 1]], np.int32)
ERF = np.vectorize(math.erf)

# Arrays are run-time inputs.
CASES = [
    ("EXP", [A], {}, np.exp(A)),
    ("LOG", [A], {}, np.log(A)),
    ("SQRT", [A], {}, np.sqrt(A)),
    ("CEIL", [A], {}, np.ceil(A)),
    ("FLOOR", [A], {}, np.floor(A)),
    ("ROUND", [A], {}, np.rint(A)),
    ("SIGN", [A - B], {}, np.sign(A - B)),
    ("GELU", [A - B], {}, ((A - B) / 2 * (1 + ERF((A - B) / 2**0.5))).astype(np.float32)),
    ("RELU_N1_TO_1", [A - B], {}, (A - B).clip(-1, 1)),
    ("RELU_0_TO_1", [A - B], {}, (A - B).clip(0, 1)),
    ("POW", [A, B], {}, A**B),
    ("DIV", [A, B[0]], {}, A / B[0]),
    ("FLOOR_DIV", [A, B], {}, A // B),
    ("FLOOR_MOD", [A, B], {}, A % B),
    ("ADD", [ROWS, const(3)], {}, ROWS + 3),
    ("LESS", [ROWS, const(1)], {}, ROWS < 1),
    ("LESS_EQUAL", [ROWS, const(1)], {}, ROWS <= 1),
    ("GREATER", [A, B], {}, A > B),
    ("GREATER_EQUAL", [ROWS, const(1)], {}, ROWS >= 1),
    ("EQUAL", [ROWS, const(1)], {}, ROWS == 1),
    ("NOT_EQUAL", [ROWS, const(1)], {}, ROWS != 1),
    ("LOGICAL_AND", [A > 1, B > 1], {}, (A > 1) & (B > 1)),
    ("LOGICAL_OR", [A > 1, B > 1], {}, (A > 1) | (B > 1)),
    ("LOGICAL_NOT", [A > 1], {}, A <= 1),
    ("SELECT_V2", [A > 1, A, np.where(A > 1, np.inf, B)], {}, np.where(A > 1, A, B)),
    ("SELECT", [np.array([True, False]), A, B], {}, np.stack([A[0], B[1]])),
    ("CAST", [A - B], {}, (A - B).astype(np.int32)),
    ("CAST", [ROWS], {}, ROWS.astype(bool)),
    ("REDUCE_PROD", [A, const([1])], {}, A.prod(1)),
    ("REDUCE_ANY", [A > 2, const([1])], {}, (A > 2).any(1)),
    ("REDUCE_ALL", [A > 1, const([1])], {}, (A > 1).all(1)),
    ("MEAN", [A, const([0, -1, 2])], {}, A.mean((0, 2))),
    ("ARG_MAX", [A, const(-1)], {}, A.argmax(-1)),
    ("ARG_MIN", [A, const([1])], {}, A.argmin(1)),
    ("SQUEEZE", [A[:1, :1]], {"SqueezeDims": np.int32([1])}, A[:1, 0]),
    ("EXPAND_DIMS", [A, const(-2)], {}, A[:, :, None]),
    ("RESHAPE", [A], {"NewShape": np.int32([-1, 6])}, A.reshape(4, 6)),
    ("BROADCAST_TO", [A[0, :, :1], const([2, 3, 4])], {}, np.broadcast_to(A[0, :, :1], A.shape)),
    ("GATHER", [const(TABLE, "float32"), ROWS], {}, TABLE[ROWS]),
    ("GATHER", [const(TABLE.T, "float32"), ROWS], {"Axis": 1}, TABLE.T[:, ROWS]),
    ("EMBEDDING_LOOKUP", [ROWS[0], const(TABLE, "float32")], {}, TABLE[ROWS[0]]),
    ("GATHER_ND", [A, const([[1, 2], [0, 0]])], {}, A[[1, 0], [2, 0]]),
    ("DYNAMIC_UPDATE_SLICE", [A, B[:, :1], const([0, 7, 0])], {}, np.hstack([A[:, :2], B[:, :1]])),
    ("BATCH_MATMUL", [A, B], {"AdjX": True}, A.transpose(0, 2, 1) @ B),
    (
        "FULLY_CONNECTED",
        [A, B[0], const(B[1, :, 0], "float32")],
        {},
        A.reshape(6, 4) @ B[0].T + B[1, :, 0],
    ),
    (
        "STRIDED_SLICE",
        [A, const([-1, 0, 0, 3]), const([0, 0, 0, 0]), const([1, 1, 1, -2])],
        {"ShrinkAxisMask": 1, "NewAxisMask": 2, "EllipsisMask": 4},
        A[-1, None, ..., 3:0:-2],
    ),
    (
        "RESIZE_NEAREST_NEIGHBOR",
        [A[None], const([4, 2])],
        {"HalfPixelCenters": True},
        A[None][:, [0, 0, 1, 1]][:, :, [0, 2]],
    ),
]


def like(array):
    return Value(array.shape, array.dtype.name)


@pytest.mark.parametrize(
    ("kind", "inputs", "options", "expected"), CASES, ids=[c[0] for c in CASES]
)
def test_operator(tmp_path, kind, inputs, options, expected):
    values = [x if isinstance(x, Value) else like(x) for x in inputs]
    graph = load(tmp_path, single(kind, values, like(expected), **options))
    (found,) = evaluate(graph, [x[None] for x in inputs if not isinstance(x, Value)])
    assert found.shape == (1, *expected.shape)
    np.testing.assert_allclose(found[0], expected, rtol=1e-5, atol=1e-6)


def test_arithmetic_on_shapes_leaves_no_node(tmp_path):
    x, graph = like(A), Subgraph()
    rank = graph.add("RANK", [x], Value((), "int32"))
    counts = graph.add("RANGE", [const(0), rank, const(1)], Value((3,), "int32"))
    shape = graph.add("BROADCAST_ARGS", [const([3, 1]), const([4])], Value((2,), "int32"))
    filled = graph.add("FILL", [shape, const(2, "float32")], Value((3, 4)))
    zeros = graph.add("ZEROS_LIKE", [x], like(A))
    parts = graph.add("SPLIT", [const(0), counts], [Value((1,), "int32") for _ in range(3)])
    number = graph.add("CAST", [parts[2]], Value((1,)))
    total = graph.add("ADD_N", [zeros, filled, number], like(A))
    graph.inputs, graph.outputs = [x], [graph.add("MUL", [x, total], like(A))]
    model = load(tmp_path, write(graph))
    assert len(model.nodes) == 1
    np.testing.assert_array_equal(evaluate(model, [A[None]])[0][0], 4 * A)


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_narrow_weights_in_a_float_model(tmp_path, dtype):
    raw, scales = RNG.integers(-8, 8, (3, 4)), np.float32([0.5, 0.25, 2])
    x, graph = like(A), Subgraph()
    if dtype == "float16":
        weights = graph.add("DEQUANTIZE", [const(raw * scales[:, None], dtype)], Value((3, 4)))
    elif dtype == "int8":
        weights = const(raw, dtype, scales)
    else:
        nibbles = raw.ravel() & 15
        weights = Value((3, 4), dtype, scales, data=np.uint8(nibbles[::2] | nibbles[1::2] << 4))
    y = graph.add("FULLY_CONNECTED", [x, weights, None], Value((2, 3, 3)), KeepNumDims=True)
    graph.inputs, graph.outputs = [x], [y]
    model = load(tmp_path, write(graph))
    assert model.nodes[0].op.weights.dtype == ("float16" if dtype == "float16" else "float32")
    np.testing.assert_allclose(evaluate(model, [A[None]])[0][0], A @ raw.T * scales, atol=1e-4)


def test_legacy_uint8_model_keeps_its_port_types(tmp_path):
    raw, bias = RNG.integers(0, 256, (6, 20)), RNG.integers(-900, 900, 6)
    inputs = [
        Value((1, 20), "uint8", 0.1, 30),
        const(raw, "uint8", 0.01, 90),
        const(bias, "int32", 0.001),
    ]
    graph = load(tmp_path, single("FULLY_CONNECTED", inputs, Value((1, 6), "uint8", 2.0, 60)))
    x = RNG.integers(0, 256, (30, 1, 20))
    (found,) = evaluate(graph, [x.astype(np.uint8)])
    expected = np.clip(((x - 30) @ (raw - 90).T + bias) * 0.001 / 2 + 60, 0, 255)
    assert found.dtype == np.uint8 and np.abs(found - expected).max() < 1
    assert "symmetric" in graph.notes[0]


def test_a_copy_to_a_far_other_scale_is_rescaled(tmp_path):
    x, y = Value((4,), "int8", 1.0), Value((4,), "int8", 0.1)
    graph = load(tmp_path, single("REVERSE_V2", [x, const([0])], y))
    assert evaluate(graph, [np.int8([[1, 2, 3, 4]])])[0].tolist() == [[40, 30, 20, 10]]


def coupled_lstm(rng):
    """The file of an LSTM with peepholes and no input gate, and its weights."""
    w, u, peep, bias = (rng.normal(size=(3, 2, *n)) for n in ((4,), (2,), (), ()))
    w_, u_, peep_, bias_ = (
        [None, *(const(each, "float32") for each in rows)] for rows in (w, u, peep[::2], bias)
    )
    states = [Value((1, 2), variable=True) for _ in range(2)]
    inputs = [Value((1, 5, 4)), *w_, *u_, *peep_, *bias_, None, None, *states, *[None] * 4]
    kind = "UNIDIRECTIONAL_SEQUENCE_LSTM"
    return single(kind, inputs, Value((1, 5, 2)), FusedActivationFunction=4), w, u, peep, bias


def test_an_lstm_without_an_input_gate_admits_what_it_forgets(tmp_path):
    rng = np.random.default_rng(0)
    content, w, u, peep, bias = coupled_lstm(rng)
    x, (hidden, cell) = rng.normal(size=(1, 1, 5, 4)).astype(np.float32), np.zeros((2, 2))
    (found,) = evaluate(load(tmp_path, content), [x])
    for step, y in zip(x[0, 0], found[0, 0], strict=True):
        forget, new, output = w @ step + u @ hidden + bias
        keep = 1 / (1 + np.exp(-forget - peep[0] * cell))
        cell = keep * cell + (1 - keep) * np.tanh(new)
        hidden = np.tanh(cell) / (1 + np.exp(-output - peep[2] * cell))
        np.testing.assert_allclose(y, hidden, atol=1e-5)

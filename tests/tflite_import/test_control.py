"""Loops and variables."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu.errors import UnsupportedModel
from nnmcu.ops import Reshape, Scan, evaluate
from nnmcu.passes import optimize
from support.tflite_writer import Subgraph, Value, const, load, write


def counter():
    return Value((), "int32")


def running_sums(steps, writer="DYNAMIC_UPDATE_SLICE", backwards=False, stop=None):
    """A loop as Keras writes it: a counter, a list, a state and the sequence."""
    rows, row = Value((steps, 1, 2)), Value((1, 2))

    def variables():
        return [counter(), replace(rows), replace(row), replace(rows)]

    condition = Subgraph(variables())
    compared = stop(condition) if stop else [condition.inputs[0], const(steps)]
    condition.outputs = [condition.add("LESS", compared, Value((), "bool"))]

    body = Subgraph(variables())
    step, written, state, sequence = body.inputs
    following = body.add("ADD", [step, const(1)], counter())
    place = body.add("SUB", [const(steps - 1), step], counter()) if backwards else step
    state = body.add(
        "ADD", [state, body.add("GATHER", [sequence, place], replace(row))], replace(row)
    )
    item = body.add("RESHAPE", [state, const([1, 1, 2])], Value((1, 1, 2)))

    def corner(first, rest):
        return body.add("PACK", [first, const(rest), const(rest)], Value((3,), "int32"))

    if writer == "DYNAMIC_UPDATE_SLICE":
        written = body.add(writer, [written, item, corner(place, 0)], replace(rows))
    else:
        before = body.add("SLICE", [written, const([0] * 3), corner(step, -1)], Value((1, 1, 1)))
        after = body.add("SLICE", [written, corner(following, 0), const([-1] * 3)], replace(item))
        written = body.add("CONCATENATION", [before, item, after], replace(rows))
        if writer == "irregular":  # the list is read too
            state = body.add("SUM", [written, const([0])], replace(row))
    body.outputs = [following, written, state, sequence]

    main = Subgraph([replace(rows)])
    first = [const(0), const(np.zeros(rows.shape), "float32"), const([[0, 0]], "float32")]
    last = main.add(
        "WHILE", [*first, *main.inputs], variables(), CondSubgraphIndex=1, BodySubgraphIndex=2
    )
    main.outputs = last[1:3]
    return write(main, condition, body)


def sequence(steps):
    return np.random.default_rng(0).integers(-9, 9, (3, steps, 1, 2)).astype(np.float32)


@pytest.mark.parametrize("writer", ["DYNAMIC_UPDATE_SLICE", "CONCATENATION"])
@pytest.mark.parametrize("steps", [1, 2, 60])
def test_a_loop_that_returns_sequences_is_one_scan(tmp_path, writer, steps):
    graph, x = optimize(load(tmp_path, running_sums(steps, writer))), sequence(steps)
    sums, total = evaluate(graph, [x])
    assert (sums == x.cumsum(1)).all() and (total == x.sum(1)).all()
    assert steps == 1 or [type(node.op) for node in graph.nodes] == [Scan, Reshape]


def test_a_loop_that_runs_backwards(tmp_path):
    graph, x = load(tmp_path, running_sums(5, backwards=True)), sequence(5)
    assert (evaluate(graph, [x])[0] == x[:, ::-1].cumsum(1)[:, ::-1]).all()


def test_an_irregular_loop_is_unrolled(tmp_path):
    graph, x = load(tmp_path, running_sums(4, "irregular")), sequence(4)
    expected = np.zeros_like(x)
    for step in range(4):
        expected[:, step] = expected.sum(1) + x[:, step]
    assert (evaluate(graph, [x])[0] == expected).all()


def test_a_loop_whose_length_depends_on_the_data_is_refused(tmp_path):
    content = running_sums(4, stop=lambda condition: [condition.inputs[2], const(1, "float32")])
    with pytest.raises(UnsupportedModel, match="number of steps depends on the data"):
        load(tmp_path, content)


@pytest.mark.parametrize("dtype, scale", [("float32", None), ("int8", 1.0)])
def test_a_resource_variable_is_state_with_its_first_value(tmp_path, dtype, scale):
    def handle(graph):
        return graph.add("VAR_HANDLE", [], Value((), "resource"), SharedName="total")

    start, x = Subgraph(), Value((1,), dtype, scale)
    start.add("ASSIGN_VARIABLE", [handle(start), const([10], dtype, scale)], [])
    main = Subgraph([x])
    main.add("CALL_ONCE", [], [], InitSubgraphIndex=1)
    total = main.add("ADD", [main.add("READ_VARIABLE", [handle(main)], replace(x)), x], replace(x))
    main.add("ASSIGN_VARIABLE", [handle(main), total], [])
    main.outputs = [main.add("READ_VARIABLE", [handle(main)], replace(x))]
    graph = load(tmp_path, write(main, start), lstm_state="reset")
    assert evaluate(graph, [np.array([1, 2, 3], dtype)])[0].ravel().tolist() == [11, 13, 16]


def test_a_branch_on_a_constant_is_inlined(tmp_path):
    main, branches = Subgraph([Value((1,))]), [Subgraph([Value((1,))]) for _ in range(2)]
    for branch, kind in zip(branches, ("NEG", "SQUARE"), strict=True):
        branch.outputs = [branch.add(kind, branch.inputs, Value((1,)))]
    inputs = [const(False, "bool"), *main.inputs]
    main.outputs = [main.add("IF", inputs, Value((1,)), ThenSubgraphIndex=1, ElseSubgraphIndex=2)]
    assert evaluate(load(tmp_path, write(main, *branches)), [np.float32([3])])[0].item() == 9

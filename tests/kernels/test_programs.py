"""Whole programs: loops, state, line buffers and the memory plan."""

from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import FLOAT32, State, Tensor
from nnmcu.machine import Machine
from nnmcu.plan import plan
from nnmcu.plan.bands import in_bands
from nnmcu.plan.check import check_plan
from nnmcu.plan.chunks import in_chunks, in_growing_chunks
from support.layers import SEEDS, Layers, ordinary_layer, samples
from support.running import assert_runs_exactly, plan_at_random

BOARD = "nucleo_l4r5zi"
MACHINE = load_board(BOARD).machine


def image_network(seed, dtype="int8"):
    """Wide in the middle, with a residual, so that running in bands saves RAM."""
    layers = Layers(np.random.default_rng(seed), dtype, mixed=False)
    height, width = layers.pick((41, 7), (48, 6), (1, 170))
    x = layers.input(1, height, width, 3)

    def window(x, *strides):
        size = layers.pick((3, 3), (5, 3), (1, 1), (2, 2))
        return ops.Window(size, layers.pick((1, 1), *strides)).same(*x.shape[1:3])

    def conv(x, channels, *strides):
        chosen = window(x, *strides)
        return layers.weighted(ops.Conv, (channels, *chosen.size, x.shape[3]), x, window=chosen)

    x = conv(x, 16)
    chosen = window(x)
    y = conv(layers.weighted(ops.Depthwise, (16, *chosen.size), x, window=chosen), 16)
    x = layers.add(ops.Binary("add"), x, y, to=layers.storage())
    x = layers.add(ops.Concat(3), x, layers.add(ops.Pool("max", window(x)), x))
    chosen = window(x, (2, 2))
    x = layers.add(ops.Pool("average", chosen, layers.pick(((0, 0), (0, 0)), chosen.padding)), x)
    whole = ops.Window(x.shape[1:3])
    end = layers.pick(
        lambda: conv(x, 2, (2, 2)),
        lambda: layers.add(ops.Pool(layers.pick("max", "average", "average"), whole), x),
        lambda: layers.add(ops.Reduce("mean", (1, 2)), x, to=layers.storage()),
    )
    return layers.builder.finish(layers.inputs, [end()])


def recurrent_network(seed, steps=8):
    """Two carries that may trade places, a stacked output, and state between runs."""
    rng = np.random.default_rng(seed)
    cell, outer = Layers(rng, "float32"), Layers(rng, "float32")
    h, c, x = cell.input(1, 6), cell.input(1, 6), cell.input(1, 5)
    gates = cell.add(
        ops.Binary("add"),
        cell.weighted(ops.Dense, (12, 5), x),
        cell.weighted(ops.Dense, (12, 6), h),
    )
    a, b = (
        cell.add(ops.Unary("tanh"), cell.builder.slice(gates, 1, range(n, n + 6))) for n in (0, 6)
    )
    mixed = cell.add(ops.Binary("mul"), a, c)
    carries = cell.pick((b, mixed), (c, b), (c, h), (b, b), (mixed, h))
    body = cell.builder.finish(cell.inputs, [*carries, cell.pick(a, mixed, h), b])
    before = Tensor("state", (1, 6))
    start = ops.constant(rng.normal(size=(1, 6)))
    scan = ops.Scan(body, 2, reverse=cell.pick(True, False))
    last_h, last_c, stacked, more = outer.builder.scan(
        scan, before, start, outer.input(steps, 1, 5)
    )
    after = outer.pick(last_h, outer.add(ops.Binary("sub"), before, last_c))
    state = State(before, after, rng.normal(size=(1, 6)).astype(FLOAT32))
    return outer.builder.finish(
        outer.inputs, [stacked, more, last_c, outer.pick(before, after)], [state]
    )


@pytest.mark.parametrize("seed", range(6 * len(SEEDS)))
def test_bands_change_no_output(seed):
    rng, graph = np.random.default_rng(seed), image_network(seed)
    banded, _ = in_bands(graph, (4, 8, 16, 32)[seed % 4]) or (graph, {})
    inputs = [samples(rng, graph.inputs[0].tensor, 3)]
    np.testing.assert_array_equal(ops.evaluate(banded, inputs)[0], ops.evaluate(graph, inputs)[0])
    assert_runs_exactly(rng, plan_at_random(rng, banded, MACHINE), BOARD)


def test_rows_that_no_window_reads_are_not_computed():
    rng = np.random.default_rng(0)
    layers = Layers(rng, "int8", mixed=False)
    x = layers.weighted(ops.Dense, (32, 1), layers.input(1, 12, 8, 1))
    x = layers.add(ops.Unary("tanh"), x, to=layers.storage())
    x = layers.add(ops.Pool("max", ops.Window((1, 8), (4, 8))), x)
    banded, _ = in_bands(layers.builder.finish(layers.inputs, [x]), 32)
    assert sum(isinstance(node.op, ops.Dense) for node in banded.nodes) == 3
    assert_runs_exactly(rng, plan_at_random(rng, banded, MACHINE), BOARD)


@pytest.mark.parametrize("seed", range(6 * len(SEEDS)))
def test_loops_and_state(seed):
    rng, graph = np.random.default_rng(seed), recurrent_network(seed, (8, 8, 8, 11)[seed % 4])
    chunked, _ = in_chunks(graph, 4)
    inputs = [samples(rng, graph.inputs[0].tensor, 3)]
    for got, wanted in zip(ops.evaluate(chunked, inputs), ops.evaluate(graph, inputs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)
    assert_runs_exactly(
        rng, plan_at_random(rng, (graph, chunked)[seed % 2], MACHINE), BOARD, tolerance=2e-3
    )


@pytest.mark.parametrize(("total", "reverse"), [(41, False), (50, True), (130, False), (131, True)])
def test_chunks_grow_into_the_memory_of_the_steps_that_are_done(total, reverse):
    rng = np.random.default_rng(total)
    cell, outer = Layers(rng, "int8", mixed=False), Layers(rng, "int8", mixed=False)
    h, x = cell.input(1, 8), cell.input(1, 101)
    gates = [cell.weighted(ops.Dense, (160, each.size), each) for each in (x, h)]
    gates = cell.builder.slice(cell.add(ops.Binary("add"), *gates, to=cell.storage()), 1, range(8))
    after = cell.add(ops.Unary("tanh"), gates, to=(h.dtype, h.quant))
    scan = ops.Scan(cell.builder.finish(cell.inputs, [after, after]), 1, reverse)
    start, sequence = replace(h, name="start"), replace(x, shape=(total, *x.shape))
    graph = outer.builder.finish([start, sequence], outer.builder.scan(scan, start, sequence))
    most_bytes = sequence.nbytes + 1600
    chunked, origins = in_growing_chunks(graph, most_bytes, 4)
    products = [n for n in ops.all_nodes(chunked) if n.op is scan.body.nodes[0].op]
    lengths = [node.output.shape[0] for node in products]
    assert lengths[0] == 4 and max(lengths) >= 10
    inputs = [samples(rng, port.tensor, 3) for port in graph.inputs]
    for got, wanted in zip(ops.evaluate(chunked, inputs), ops.evaluate(graph, inputs), strict=True):
        np.testing.assert_array_equal(got, wanted)
    program = plan(chunked, MACHINE, "ram", origins)
    assert program.arena_bytes <= most_bytes
    stored = sum(layer.constant_bytes for layer in emit(program).layers)
    assert stored < 2 * products[0].op.weights.nbytes  # the parts share their weights
    assert_runs_exactly(rng, program, BOARD)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("width", [2, 8, 12])
def test_a_loop_writes_its_outputs_over_the_steps_that_it_has_read(width, reverse):
    rng = np.random.default_rng(width)
    cell, outer = Layers(rng, "float32"), Layers(rng, "float32")
    h, x = cell.input(1, width), cell.input(1, 8)
    total = cell.add(ops.Binary("add"), cell.weighted(ops.Dense, (width, 8), x), h)
    h = cell.add(ops.Unary("tanh"), total)
    scan = ops.Scan(cell.builder.finish(cell.inputs, [h, h]), 1, reverse)
    sequence = outer.input(200, 1, 8)
    _, stack = outer.builder.scan(scan, ops.constant(np.zeros((1, width))), sequence)
    program = plan(outer.builder.finish([sequence], [stack]), MACHINE, "ram")
    assert program.arena_bytes < max(sequence.nbytes, stack.nbytes) + 1000  # for the cell
    assert_runs_exactly(rng, program, BOARD, tolerance=2e-3)
    if width == 8:  # a step further on, each output would overwrite the next input
        (given,), (made,) = program.inputs, program.outputs
        behind, ahead = (made, given) if reverse else (given, made)
        starts = {behind.buffer: program.arena_bytes, ahead.buffer: program.arena_bytes + x.nbytes}
        moved = replace(
            program, starts=program.starts | starts, arena_bytes=3 * program.arena_bytes
        )
        with pytest.raises(AssertionError, match="overwritten"):
            check_plan(moved)


@pytest.mark.parametrize("kept", [0, 3])
def test_state_that_holds_past_inputs(kept):
    rng = np.random.default_rng(kept)
    layers, before = Layers(rng, "float32"), Tensor("past", (kept + 1, 4))
    newest = layers.builder.reshape(layers.input(4), (1, 4))
    output = layers.add(ops.Reduce("sum", (0,)), before)
    parts = [layers.builder.slice(before, 0, range(1, kept + 1))] if kept else []
    state = State(before, layers.add(ops.Concat(0), *parts, newest), np.ones(before.shape, FLOAT32))
    graph = layers.builder.finish(layers.inputs, [output], [state])
    assert_runs_exactly(rng, plan(graph, MACHINE), BOARD)


def test_code_does_not_grow_with_the_sequence():
    short, long = (emit(plan(recurrent_network(0, steps), MACHINE)) for steps in (16, 1600))
    assert long.files["model.c"].count("\n") < 1.2 * short.files["model.c"].count("\n")


def test_optimizing_for_ram_needs_less_than_the_largest_tensor():
    graph = image_network(1)
    largest = max(node.output.nbytes for node in graph.nodes)
    assert plan(graph, MACHINE, "ram").arena_bytes < largest < plan(graph, MACHINE).arena_bytes


def test_a_shortcut_runs_early_if_that_frees_its_input():
    rng = np.random.default_rng(0)
    layers = Layers(rng, "int8", mixed=False)
    x, halving = layers.input(1, 16, 16, 16), ops.Window((1, 1), (2, 2))

    def conv(name, source, channels, window):
        layers.builder.layer = name
        return ordinary_layer(
            layers, ops.Conv, (channels, 1, 1, source.shape[3]), source, window=window
        )

    main = conv("down", x, 8, halving)
    main = conv("narrow", conv("wide", main, 96, ops.Window((1, 1))), 8, ops.Window((1, 1)))
    graph = layers.builder.finish([x], [main, conv("shortcut", x, 8, halving)])
    program = plan(graph, MACHINE)
    order = list(dict.fromkeys(call.name for call in program.calls))
    assert order == ["down", "shortcut", "wide", "narrow"]
    assert program.arena_bytes < x.nbytes + 8 * 8 * 96
    assert_runs_exactly(rng, program, BOARD)


def test_a_model_is_made_to_fit_and_says_so():
    graph = image_network(1)
    small = replace(MACHINE, ram_bytes=plan(graph, MACHINE, "ram").arena_bytes + 300)
    program = plan(graph, small)
    assert program.arena_bytes <= small.ram_bytes
    assert "a few rows at a time" in program.notes[0]
    assert plan(graph, MACHINE).notes == ()


def test_what_cannot_fit_says_by_how_much():
    with pytest.raises(DoesNotFit, match=r"B of RAM, [\d,]+ B more than the 500 B"):
        plan(image_network(1), replace(MACHINE, ram_bytes=500))
    with pytest.raises(DoesNotFit, match=r"B of flash, [\d,]+ B more than the 100 B"):
        emit(plan(image_network(1), replace(MACHINE, flash_bytes=100)))


def test_the_checker_finds_buffers_that_collide():
    program = plan(image_network(1), MACHINE)
    with pytest.raises(AssertionError, match=r"overwritten|overlaps"):
        check_plan(replace(program, starts=dict.fromkeys(program.starts, 0)))


def test_the_checker_finds_a_state_that_is_updated_too_early():
    layers, before = Layers(np.random.default_rng(0), "float32"), Tensor("past", (1, 4))
    x = layers.input(1, 4)
    y = layers.weighted(ops.Dense, (3, 4), before)
    state = State(before, x, np.zeros((1, 4), FLOAT32))
    program = plan(layers.builder.finish([x], [y], [state]), MACHINE)
    assert [call.kind for call in program.calls] == ["dense", "copy"]
    with pytest.raises(AssertionError, match="past was overwritten"):
        check_plan(replace(program, steps=program.steps[::-1]))


@pytest.mark.parametrize("machine", [MACHINE, Machine()])
def test_the_same_graph_gives_the_same_code(machine):
    first, second = (emit(plan(image_network(2), machine, "ram")).files for _ in range(2))
    assert first == second

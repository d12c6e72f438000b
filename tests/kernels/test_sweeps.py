"""The microkernels for chains, pooling, reductions and rows, each against the reference."""

import zlib
from dataclasses import replace

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, UINT8, Quant, Tensor
from nnmcu.ops.logic import INTEGER_BINARY, RELATIONS
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.lower import lower
from nnmcu.plan.planner import pack
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.layers import SEEDS, Layers
from support.running import assert_runs_exactly

HELIUM, DSP, THUMB1 = "mps3_an547", "nucleo_l4r5zi", "pico"
TECHNIQUES = {HELIUM: "(Helium)", DSP: "(DSP)", THUMB1: "in C"}


def seeded(*labels):
    return np.random.default_rng(zlib.crc32(repr(labels).encode()))


def plan_with(technique, rng, graph, machine):
    """With this technique for each step that it is offered for, however slow it is there."""
    chooser, kernels = Chooser(lower(graph, machine)), {}
    for index, options in chooser.options.items():
        offers = [option.kernel for option in options]
        wanted = [kernel for kernel in offers if kernel.title.endswith(technique)]
        kernels[index] = rng.choice(wanted or [each for each in offers if "(" not in each.title])
    return check_plan(pack(chooser, Choice(kernels, 0, 0)))


def run_layers(layers, outputs, board, machine=None, **checks):
    """Returns the titles of the kernels that ran."""
    graph = layers.builder.finish(layers.inputs, outputs)
    machine = machine or load_board(board).machine
    program = plan_with(TECHNIQUES[board], layers.rng, graph, machine)
    assert_runs_exactly(layers.rng, program, board, **checks)
    return [call.kernel.title for call in program.calls if call.kind != "copy"]


def assert_runs_only(technique, rng, graph):
    program = plan_with(technique, rng, graph, load_board(HELIUM).machine)
    assert all(call.kernel.title.endswith(technique) for call in program.calls)
    assert_runs_exactly(rng, program, HELIUM)


def share(titles, board):
    return np.mean([title.endswith(TECHNIQUES[board]) for title in titles])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("kinds", [("binary", "convert"), ("pool", "reduce")])
def test_helium_runs_every_random_layer(kinds, dtype, seed):
    layers = Layers(seeded(kinds, dtype, seed), dtype)
    outputs = [getattr(layers, kind)() for kind in kinds * 8]
    assert share(run_layers(layers, outputs, HELIUM), HELIUM) >= 0.9


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_the_dsp_extension_runs_chains_of_integers(dtype, seed):
    layers = Layers(seeded(dtype, seed), dtype)
    outputs = [getattr(layers, kind)() for kind in ("binary", "binary", "unary") * 6]
    assert share(run_layers(layers, outputs, DSP), DSP) >= 0.7


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_helium_runs_softmax_and_normalisation(dtype, seed):
    layers, outputs = Layers(seeded(dtype, seed), dtype), []
    for flag in (False, True):
        x = layers.input(layers.pick(2, 5, 36), layers.count(90, 40))
        outputs.append(layers.add(ops.Normalize(1e-3, flag), x, to=layers.output_storage()))
        to = x.dtype, ops.SOFTMAX_QUANT.get(x.dtype)
        if flag and dtype == "int8":
            to = INT8, Quant(2.0**-4, 127)
        outputs.append(layers.add(ops.Softmax(0.7, log=flag and dtype != "int16"), x, to=to))
    graph = layers.builder.finish(layers.inputs, outputs)
    for technique in (("normalize (Helium)", "softmax (Helium)"), "rows at once (Helium)"):
        assert_runs_only(technique, layers.rng, graph)


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_helium_reduces_along_rows_and_across_them(dtype):
    layers = Layers(seeded(dtype), dtype, mixed=False)
    x, kinds = layers.input(7, 37), ["sum", "mean", "max", "min"]
    graph = layers.builder.finish([x], [layers.add(ops.Reduce(kind, (1,)), x) for kind in kinds])
    for technique in ("of rows (Helium)", tuple(f"{kind} (Helium)" for kind in kinds)):
        assert_runs_only(technique, layers.rng, graph)


def recurrent_cell(layers, units):
    """An LSTM's gates, which are parts of two tensors."""
    sums, cell = [layers.input(1, 4 * units) for _ in range(2)], layers.input(1, units)
    parts = [
        [layers.add(ops.Slice((range(1), range(n * units, (n + 1) * units))), x) for x in sums]
        for n in range(4)
    ]
    gates = [
        layers.add(ops.Unary(name), layers.arithmetic("add", *pair), to=layers.storage())
        for name, pair in zip(("sigmoid", "sigmoid", "tanh", "sigmoid"), parts, strict=True)
    ]
    kept, added = layers.arithmetic("mul", gates[0], cell), layers.arithmetic("mul", *gates[1:3])
    cell = layers.arithmetic("add", kept, added)
    squashed = layers.add(ops.Unary("tanh"), cell, to=layers.storage())
    return [cell, layers.arithmetic("mul", gates[3], squashed)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("board", "dtype"), [(HELIUM, "int16"), (HELIUM, "float32"), (DSP, "int16"), (DSP, "int8")]
)
def test_a_recurrent_cell_is_one_microkernel(board, dtype, seed):
    layers = Layers(seeded(board, dtype, seed), dtype, mixed=False)
    outputs = recurrent_cell(layers, layers.count(20)) + recurrent_cell(layers, 101)
    titles = run_layers(layers, outputs, board)
    assert len(titles) == 2
    assert share(titles, board) >= 0.5  # at the odd scale, a sum needs 64 bits and stays in C


@pytest.mark.parametrize("board", [HELIUM, DSP])
def test_a_chain_may_have_more_streams_and_values_than_there_are_registers(board):
    layers = Layers(seeded(board), "int16", mixed=False)
    inputs = [layers.input(3, 11) for _ in range(16)]
    outputs = [layers.arithmetic("add", *inputs[n : n + 2]) for n in range(15)]
    assert run_layers(layers, outputs, board) == [f"add {TECHNIQUES[board]}"]


@pytest.mark.parametrize("board", TECHNIQUES)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_comparisons_and_choices(board, dtype):
    layers, outputs = Layers(seeded(board, dtype), dtype, mixed=False), []
    for length, relation in enumerate(RELATIONS, 20):
        a = layers.input(length)
        b = layers.add(ops.Clip(clamp=(-1.0, 1.0)), a)  # often equal to it
        test = layers.add(ops.Compare(relation), a, b, to=layers.storage())
        outputs.append(layers.add(ops.Select(), test, a, layers.input(length), to=layers.storage()))
    titles = run_layers(layers, outputs, board)
    assert board != HELIUM or share(titles, board) == 1


@pytest.mark.parametrize("board", TECHNIQUES)
def test_plain_integers_wrap(board):
    layers = Layers(seeded(board), "int8")
    edges = np.int32([-(2**31), -(2**31) + 1, -7, -1, 0, 1, 3, 2**31 - 1])
    pairs, outputs, inputs = np.reshape(np.meshgrid(edges, edges), (2, 1, 64)), [], []
    for length, kind in enumerate(INTEGER_BINARY, 64):
        layers.inputs += [Tensor(f"{kind}{n}", (length,), INT32) for n in range(2)]
        outputs.append(layers.builder.add(ops.IntegerBinary(kind), *layers.inputs[-2:]))
        inputs += [np.resize(each, (1, length)) for each in pairs]
    run_layers(layers, outputs, board, inputs=inputs)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("board", TECHNIQUES)
def test_quantising_rounds_as_a_division_does(board, seed):
    """Neither way divides every value, so the floats next to each tie are the ones to try."""
    layers, outputs, inputs = Layers(seeded(board, seed), "float32"), [], []
    specials = [np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, 3e38, -3e38, 1e9, -1e9]
    for length, dtype in enumerate([INT8, UINT8, INT16, INT16, INT8], 800):
        to = layers.storage(dtype) if length < 804 else (dtype, Quant(2.0**-3, 3))
        clamp = (0.9 * to[1].scale * 2**15, np.inf) if length == 803 else ops.NO_CLAMP
        x = layers.input(length)
        outputs.append(layers.builder.add(ops.Clip(clamp=clamp), x, to=to))
        low, high = outputs[-1].limits
        raw = layers.rng.integers(low - 2, high + 2, (8, length))
        ties = np.float32((raw + 0.5 - to[1].zero_point) * to[1].scale)
        nudged = (ties.view(np.int32) + layers.rng.integers(-2, 3, ties.shape, np.int32)).view(
            FLOAT32
        )
        nudged[0, : len(specials)] = specials
        inputs.append(nudged)
    titles = run_layers(layers, outputs, board, inputs=inputs)
    assert board != HELIUM or share(titles, board) == 1


def test_helium_without_an_fpu_gets_no_float_instruction():
    layers = Layers(seeded(), "int8")
    x = layers.input(40)
    real = layers.builder.add(ops.Convert(), layers.input(41), to=(FLOAT32, None))
    outputs = [layers.arithmetic("add", x, x), layers.add(ops.Softmax(), real)]
    machine = replace(load_board(HELIUM).machine, has_fpu=False)
    assert sorted(run_layers(layers, outputs, HELIUM, machine)) == [
        "add (Helium)",
        "convert",
        "softmax",
    ]
    program = plan_with(
        "(Helium)", layers.rng, layers.builder.finish(layers.inputs, outputs), machine
    )
    assert ".f32" not in emit(program).files["model_kernels.S"]


@pytest.mark.parametrize("board", TECHNIQUES)
def test_copies_of_many_lengths_and_alignments(board):
    layers = Layers(seeded(board), "int8")
    x = layers.input(4, 301)
    cuts = [range(start, start + 65 + 31 * start) for start in range(8)]
    run_layers(layers, [layers.add(ops.Slice((range(4), cut)), x) for cut in cuts], board)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("board", [HELIUM, DSP])
def test_a_stream_may_take_long_strides(board, dtype):
    layers = Layers(seeded(board, dtype), dtype)
    outputs = [layers.add(ops.Transpose((1, 0)), layers.input(5, n)) for n in (17, 128, 300)]
    assert share(run_layers(layers, outputs, board), board) == 1


def test_helium_divides_and_takes_roots_exactly():
    layers = Layers(seeded(), "float32")
    a, b, each_row = layers.input(3, 23), layers.input(3, 23), layers.input(3, 1)
    root = layers.add(ops.Unary("sqrt"), layers.add(ops.Unary("abs"), b))
    quotients = [layers.add(ops.Binary("div"), *pair) for pair in ((a, b), (root, each_row))]
    outputs = [layers.add(ops.Binary("mul"), quotients[0], a), quotients[1]]
    assert share(run_layers(layers, outputs, HELIUM, tolerance=0), HELIUM) == 1


def float_chains(layers):
    """Every operation that the FPU's sweeps have, on rows of odd lengths."""
    names = ["sigmoid", "tanh", "gelu", "elu", "softplus", "mish", "softsign", "swish"]
    names += ["hard_swish", "abs", "neg", "sign"]
    outputs = [
        layers.add(ops.Unary(name, 1.0), layers.input(length))
        for length, name in enumerate(names, 71)
    ]
    for length, kind in enumerate(["add", "sub", "mul", "div", "max", "min", "prelu"], 31):
        for other in ((3, length), (3, 1), (1, 1)):
            outputs.append(
                layers.add(ops.Binary(kind), layers.input(3, length), layers.input(*other))
            )
            length += 10
    for length, relation in enumerate(["<", "<=", ">", ">="], 45):
        a = layers.input(length)
        outputs.append(layers.add(ops.Compare(relation), a, layers.add(ops.Clip(clamp=(-1, 1)), a)))
    return outputs + recurrent_cell(layers, 13)


@pytest.mark.parametrize("board", [DSP, "nucleo_h743zi"])
def test_the_fpu_runs_chains_of_floats(board):
    layers = Layers(seeded(board), "float32")
    outputs = float_chains(layers)
    graph = layers.builder.finish(layers.inputs, outputs)
    program = plan_with("(FPU)", layers.rng, graph, load_board(board).machine)
    assert sum(call.kernel.title.endswith("(FPU)") for call in program.calls) >= len(outputs) - 2
    assert_runs_exactly(layers.rng, program, board)


def test_the_fpu_takes_exponentials_to_their_limits():
    layers, names = Layers(seeded(), "float32"), ["sigmoid", "tanh", "elu", "softplus", "gelu"]
    outputs = [
        layers.add(ops.Unary(name, 1.0), layers.input(n)) for n, name in enumerate(names, 70)
    ]
    graph = layers.builder.finish(layers.inputs, outputs)
    program = plan_with("(FPU)", layers.rng, graph, load_board(DSP).machine)
    assert all(call.kernel.title.endswith("(FPU)") for call in program.calls)
    sizes = np.float32([0, 1e-30, 1e-6, 0.3, 1, 4.5, 9, 20, 44, 87, 89, 200])
    rows = np.stack([sizes, -sizes], 1).reshape(-1, 1)
    inputs = [rows.repeat(x.size, 1) for x in layers.inputs]
    assert_runs_exactly(layers.rng, program, DSP, tolerance=1e-6, inputs=inputs)


@pytest.mark.parametrize("has_fpu", [True, False])
def test_the_fpu_folds_rows_and_a_build_without_it_takes_the_c(has_fpu):
    layers = Layers(seeded(), "float32")
    x = layers.input(3, 133)
    row_ops = [
        ops.Softmax(0.7),
        ops.Softmax(-1.0, log=True),
        ops.Normalize(1e-3),
        ops.Unary("gelu"),
    ]
    row_ops += [ops.Reduce(kind, (1,)) for kind in ("sum", "max", "min")]
    graph = layers.builder.finish([x], [layers.add(op, x) for op in row_ops])
    board = load_board("mps2_an386")
    program = plan_with("(FPU)", layers.rng, graph, board.machine)
    assert all(call.kernel.title.endswith("(FPU)") for call in program.calls)

    def run(library, _, inputs):
        return Emulator(build(library, replace(board, fpu=has_fpu)), threads=1).run(inputs)

    assert_runs_exactly(layers.rng, program, board, run=run)


@pytest.mark.parametrize(("batch", "taps", "units"), [(1, 8, 37), (2, 33, 6), (3, 1, 300)])
def test_helium_filters_over_time_with_sums_that_wrap(batch, taps, units):
    layers = Layers(rng := seeded(batch), "int16", mixed=False)
    x = layers.input(batch, taps, units)
    op = ops.TimeFilter(
        weights=rng.integers(-(2**15), 2**15, (taps, units)).astype(INT16),
        weight_scale=1.0,
        bias=rng.integers(-(2**30), 2**30, units).astype(INT32),
        bias_scale=1.0,
        rescale=Rescale.tflite(0.7 * 2.0**-23),
    )
    y = layers.builder.add(op, x, to=(INT8, Quant(1.0, -3)))
    assert_runs_only("time filter (Helium)", rng, layers.builder.finish([x], [y]))

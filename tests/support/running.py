"""Runs a graph's generated code, and holds it to the host's reference."""

from dataclasses import replace

import numpy as np

from nnmcu.boards import load_board
from nnmcu.emit.source import emit
from nnmcu.ops import evaluate
from nnmcu.plan.check import check_plan
from nnmcu.plan.choose import Choice, Chooser
from nnmcu.plan.lower import lower
from nnmcu.plan.planner import pack
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.alignment import with_alignment_checks
from support.layers import samples

GUARD_BYTES = 64


def plan_at_random(rng, graph, machine, grow_states=False):
    """With any of the candidates for each step, each kind as likely as another."""
    chooser = Chooser(lower(graph, machine, grow_states=grow_states))
    kernels = {}
    for index, options in chooser.options.items():
        title = rng.choice(sorted({option.kernel.title for option in options}))
        kernels[index] = rng.choice([each.kernel for each in options if each.kernel.title == title])
    return check_plan(pack(chooser, Choice(kernels, 0, 0)))


def in_emulator(library, board, inputs):
    return Emulator(build(with_alignment_checks(library), load_board(board)), threads=1).run(inputs)


def between_guards(program, board, inputs):
    """The arena starts with bytes that no buffer uses. Its end is that of the RAM, and faults."""
    starts = {buffer: start + GUARD_BYTES for buffer, start in program.starts.items()}
    library = emit(replace(program, starts=starts, arena_bytes=program.arena_bytes + GUARD_BYTES))
    emulator = Emulator(build(with_alignment_checks(library), load_board(board)), threads=1)
    first = [values[0] for values in inputs]
    before, after = (emulator.arena_at(first, layer) for layer in (0, len(library.layers)))
    assert before[:GUARD_BYTES] == after[:GUARD_BYTES], "a kernel wrote before the arena"
    return emulator.run(inputs)


def assert_runs_exactly(rng, program, board, run=None, tolerance=1e-4, inputs=None):
    graph = program.graph
    inputs = inputs or [samples(rng, port.tensor, 4) for port in graph.inputs]
    results = run(emit(program), board, inputs) if run else between_guards(program, board, inputs)
    makers = graph.producers()
    for port, got, wanted in zip(graph.outputs, results, evaluate(graph, inputs), strict=True):
        what = describe(program, makers.get(port.tensor))
        if wanted.dtype.kind == "f":
            most = tolerance * max(np.abs(wanted).max(), 1)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=most, err_msg=what)
        else:
            np.testing.assert_array_equal(got, wanted, what)


def describe(program, node):
    if node is None:
        return ""
    titles = [call.kernel.title for call in program.calls if call.name == node.name]
    tensors = [(t.shape, t.dtype.name, t.quant) for t in node.inputs + node.outputs]
    return f"{node.name} {titles} {getattr(node.op, 'window', '')} {tensors}"

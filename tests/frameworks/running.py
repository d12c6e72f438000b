"""Running an imported graph, with samples along the first axis."""

import numpy as np

from nnmcu.boards import load_board
from nnmcu.ops import evaluate
from nnmcu.passes import optimize
from nnmcu.plan import plan
from support.running import between_guards


def raw_inputs(graph, inputs):
    pairs = zip(graph.inputs, inputs, strict=True)
    return [x if port.tensor.dtype == x.dtype else port.to_raw(x) for port, x in pairs]


def on_host(graph, inputs):
    return evaluate(optimize(graph), raw_inputs(graph, inputs))


def on_device(graph, inputs, board="mps2_an386", mode="speed"):
    program = plan(optimize(graph), load_board(board).machine, mode)
    return between_guards(program, board, raw_inputs(graph, inputs))


def sqnr_db(reference, values):
    reference = np.asarray(reference, float)
    noise = np.sum((np.reshape(values, reference.shape) - reference) ** 2)
    return 10 * np.log10((np.sum(reference**2) + 1e-20) / (noise + 1e-40))

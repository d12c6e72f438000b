"""RNN, GRU and LSTM."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, cells, functions
from nnmcu.importers.arrays import known
from nnmcu.importers.onnx.arithmetic import FUNCTIONS
from nnmcu.importers.onnx.call import OPERATORS, Call, numbers
from nnmcu.importers.operators import ANY
from nnmcu.importers.products import dense
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Builder, constant

_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Where our cells' gates lie among ONNX's. Its LSTM has input, output, forget, candidate.
_GATE_ORDER = {"RNN": [0], "GRU": [0, 1, 2], "LSTM": [0, 2, 3, 1]}
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[cells.Activation]:
    """Each function takes the next alpha and beta only if it has a use for them."""
    supplies = iter(alphas), iter(betas)
    table = {name.lower(): entry for name, entry in FUNCTIONS.items()}

    def make(name: str) -> cells.Activation:
        ours, *defaults = table[name.lower()]
        constants = list(map(next, supplies, defaults))
        return lambda builder, x: functions.unary(builder, ours, x, *constants)

    return [make(name) for name in names]


def _clipped(activation: cells.Activation, limit: float | None) -> cells.Activation:
    def apply(builder: Builder, x: Tensor) -> Tensor:
        return activation(
            builder, functions.unary(builder, "clip", x, -limit, limit) if limit else x
        )

    return apply


@OPERATORS.define("RNN GRU LSTM", hidden_size=ANY)
def recurrent(
    call: Call,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: list[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:
    builder, kind, units = call.builder, call.kind, r.shape[-1]
    order = (1, 0, 2) if layout else (0, 1, 2)
    x = builder.transpose(x, order)
    if set(numbers(lengths, "sequence lengths")) - {x.shape[0]}:
        raise UnsupportedModel(
            "its sequences differ in length", "export it without pack_padded_sequence"
        )
    sides = _REVERSED[direction]
    chosen = iter(
        _activations(activations or _DEFAULTS[kind] * 2, activation_alpha, activation_beta)
    )
    biases = known(b, "bias") if b else np.zeros((len(sides), 2 * w.shape[1]))

    def gates(rows: Array) -> Array:
        blocks = rows.reshape(len(_GATE_ORDER[kind]), units, -1)
        return blocks[_GATE_ORDER[kind]].reshape(len(rows), -1)

    def make_cell(side: int) -> cells.Cell:
        pairs = zip((w, r), np.split(biases[side], 2), strict=True)
        products = [
            dense(gates(known(m, "weights")[side]), gates(bias) if b else None) for m, bias in pairs
        ]
        own = list(islice(chosen, len(_DEFAULTS[kind])))
        first, *others = [_clipped(each, clip) for each in own[:2]]
        if kind == "RNN":
            return cells.SimpleRnn(products[0], products[1], first)
        if kind == "GRU":
            return cells.Gru(products[0], products[1], first, others[0], bool(linear_before_reset))
        seen = (
            known(peepholes, "peepholes")[side].reshape(3, units)[[0, 2, 1]] if peepholes else None
        )
        return cells.Lstm(
            products[0], products[1], first, others[0], own[2], seen, bool(input_forget)
        )

    def start(given: Tensor | None, side: int) -> Tensor:
        if given is None:
            return constant(np.zeros((x.shape[1], units)))
        return arrays.take(builder, builder.transpose(given, order), 0, side)

    results = []
    for side, reverse in enumerate(sides):
        states = [start(each, side) for each in (hidden, cell)[: 1 + (kind == "LSTM")]]
        sequence, last = cells.recur(builder, make_cell(side), x, states, reverse)
        results.append([sequence, *last])
    sequences, *lasts = zip(*results, strict=True)
    y = builder.transpose(arrays.stack(builder, sequences, 1), (2, 0, 1, 3) if layout else range(4))
    return [y, *(builder.transpose(arrays.stack(builder, each, 0), order) for each in lasts)]

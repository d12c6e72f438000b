"""Fused layers with state: the LSTM and the SVDF."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.importers.cells import Cell, Lstm, recur
from nnmcu.importers.operators import ANY
from nnmcu.importers.tflite.activations import Q15
from nnmcu.importers.tflite.arithmetic import SAME
from nnmcu.importers.tflite.call import OPERATORS, Call, stored_as, unsupported
from nnmcu.importers.tflite.weighted import INERT_OPTIONS, parameters, real_weights, stored
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT16, INT32, Quant, State, Tensor
from nnmcu.ops import (
    NO_CLAMP,
    Binary,
    Builder,
    Clamp,
    Clip,
    Concat,
    Dense,
    Depthwise,
    Scaling,
    TfliteSigmoid,
    TimeFilter,
    Unary,
    Window,
    constant,
)
from nnmcu.ops.compose import split

# The LSTM's inputs. Each range is in the order: input gate, forget gate, candidate, output gate.
_FROM_INPUT, _FROM_STATE, _BIASES = range(1, 5), range(5, 9), range(12, 16)
_PEEPHOLES, _PROJECTION, _HIDDEN, _CELL, _LAYER_NORMS = range(9, 12), 16, 18, 19, range(20, 24)
_FLOAT_LSTM = "convert the model to float TFLite, and give that file with --calib"
_TANH = 4  # as a fused activation
_GATE = Tensor("gate", (), INT16, Quant(2.0**-12))


@dataclass(frozen=True)
class _IntegerLstm:
    """A gate's two products are each rounded to Q3.12, and then added."""

    from_input: Dense
    from_state: Dense
    cell_clamp: Clamp

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.from_state.channels // 4,) * 2

    def step(self, builder: Builder, x: Tensor, *states: Tensor) -> list[Tensor]:
        def add(a: Tensor, b: Tensor, clamp: Clamp = NO_CLAMP) -> Tensor:
            return builder.add(Binary("add", (SAME, SAME, SAME), clamp=clamp), a, b)

        def multiply(a: Tensor, b: Tensor, like: Tensor) -> Tensor:
            rescale = Rescale.tflite(a.scale * b.scale / like.scale)
            return builder.add(Binary("mul", (SAME, SAME, rescale)), a, b, to=stored_as(like))

        def squash(function: str, x: Tensor) -> Tensor:
            left = round(math.log2(x.scale)) + 12
            curve = TfliteSigmoid(3 << max(left, 0), max(-left, 0), function == "tanh")
            return builder.add(Unary(function, curve=curve), x, to=Q15)

        hidden, cell = states
        products = [
            builder.add(op, source, to=stored_as(_GATE))
            for op, source in ((self.from_input, x), (self.from_state, hidden))
        ]
        i, f, c, o = map(add, *(split(builder, each, 1, [self.widths[0]] * 4) for each in products))
        kept = multiply(squash("sigmoid", f), cell, cell)
        cell = add(kept, multiply(squash("sigmoid", i), squash("tanh", c), cell), self.cell_clamp)
        return [multiply(squash("tanh", cell), squash("sigmoid", o), hidden), cell]


def _gates(call: Call, x: Tensor, weights: range, biases: range | None) -> Dense:
    """One layer for the products of all four gates."""
    output = _GATE if x.quant else x
    parts = [
        Dense(**parameters(call, x, output, at, biases[gate] if biases else None))
        for gate, at in enumerate(weights)
        if gate or call.optional(_FROM_INPUT[0])
    ]
    learned = parts[0].learned if len(parts) == 4 else ()
    if len(parts) == 3:  # the input gate is 1 - sigmoid(forget), which is sigmoid(-forget)
        parts.insert(0, replace(parts[0], weights=-parts[0].weights, bias=-parts[0].bias))
    scalings = [part.scaling for part in parts if part.scaling]
    return Dense(
        weights=np.concatenate([part.weights for part in parts]),
        bias=np.concatenate([part.bias for part in parts]),
        scaling=_joined(scalings) if scalings else None,
        is_palettised=all(part.is_palettised for part in parts),
        learned=learned,
    )


def _joined(scalings: list[Scaling]) -> Scaling:
    rescales = [each.rescale for each in scalings]
    parts = np.concatenate([(each.multiplier, each.left, each.right) for each in rescales], axis=1)
    return Scaling(
        scalings[0].input_scale,
        np.concatenate([each.weight_scale for each in scalings]),
        Rescale(parts[0], parts[1], parts[2], rescales[0].twice),
    )


def _integer_cell(call: Call, from_input: Dense, from_state: Dense) -> Cell:
    cell, extras = call.input(_CELL), (*_PEEPHOLES, _PROJECTION)
    if any(map(call.optional, extras)) or call.option("FusedActivationFunction") != _TANH:
        raise unsupported(
            "a quantised LSTM with peepholes, a projection or another activation", _FLOAT_LSTM
        )
    if cell.dtype != INT16 or cell.zero_point or not 2**-40 < cell.scale < 1:
        raise unsupported(f"a cell of type {cell.dtype} and scale {cell.scale}")
    limit = int(min(call.option("CellClip") / cell.scale, 32767)) * cell.scale
    clamp = (-limit, limit) if call.option("CellClip") > 0 else NO_CLAMP
    return _IntegerLstm(from_input, from_state, clamp)


def _float_cell(call: Call, from_input: Dense, from_state: Dense) -> Cell:
    def activation(builder: Builder, x: Tensor) -> Tensor:
        tanh = call.option("FusedActivationFunction") == _TANH
        return builder.add(Unary("tanh") if tanh else Clip(clamp=call.clamp()), x)

    peepholes = projection = None
    if any(map(call.optional, _PEEPHOLES)):
        forget, output = (real_weights(call, at) for at in _PEEPHOLES[1:])
        admit = real_weights(call, _PEEPHOLES[0]) if call.optional(_FROM_INPUT[0]) else -forget
        peepholes = np.stack([admit, forget, output])
    limit = call.option("ProjClip")
    if call.optional(_PROJECTION):
        fields = parameters(call, call.x, call.x, _PROJECTION, _PROJECTION + 1)
        projection = Dense(**fields, clamp=(-limit, limit) if limit > 0 else NO_CLAMP)
    return Lstm(
        from_input,
        from_state,
        gate=lambda builder, x: builder.add(Unary("sigmoid"), x),
        candidate=activation,
        output=activation,
        peepholes=peepholes,
        cell_clip=call.option("CellClip") if call.option("CellClip") > 0 else None,
        projection=projection,
    )


def _zeros(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return constant(np.full(shape, like.zero_point, like.dtype), like.quant, like.name)


def _keep(call: Call, before: Tensor, after: Tensor) -> None:
    initial = np.full(before.shape, before.zero_point, before.dtype)
    call.importer.states[before] = State(before, after, initial)


@OPERATORS.define("UNIDIRECTIONAL_SEQUENCE_LSTM", ProjClip=ANY, **INERT_OPTIONS)
def lstm(call: Call) -> Tensor:
    if any(map(call.optional, _LAYER_NORMS)):
        raise unsupported("an LSTM with layer normalisation")
    if call.x.quant and not call.optional(_FROM_INPUT[0]):
        raise unsupported("a quantised LSTM without an input gate", _FLOAT_LSTM)
    order = (0, 1, 2) if call.option("TimeMajor") else (1, 0, 2)
    x = call.builder.transpose(call.x, order)
    steps, batch, _ = x.shape
    layers = (
        _gates(call, x, _FROM_INPUT, _BIASES),
        _gates(call, call.input(_HIDDEN), _FROM_STATE, None),
    )
    cell = (_integer_cell if x.quant else _float_cell)(call, *layers)
    first = [
        _zeros(call.input(at), (batch, width))
        for at, width in zip((_HIDDEN, _CELL), cell.widths, strict=True)
    ]
    choice = call.importer.lstm_state
    keep = steps == 1 if choice == "auto" else choice == "keep"
    if keep:
        first = [replace(state, data=None) for state in first]
    sequence, last = recur(call.builder, cell, x, first)
    if keep:
        for before, after in zip(first, last, strict=True):
            _keep(call, before, after)
    does, other = (
        ("keeps its state between runs", "reset") if keep else ("starts each run from zero", "keep")
    )
    call.note(f"The LSTM {call.builder.layer} {does}; --lstm-state {other} changes that.")
    return call.builder.transpose(sequence, order)


@OPERATORS.define("SVDF", **INERT_OPTIONS)
def svdf(call: Call) -> Tensor:
    """A dense layer into a memory of past steps, and then a filter over time for each unit."""
    builder, x, like, rank = call.builder, call.x, call.input(4), call.option("Rank")
    (filters, memory), batch = call.input(2).shape, x.shape[0]
    units = filters // rank
    features = Dense(**parameters(call, x, like, 1, None))
    features = features.select(np.arange(filters).reshape(units, rank).T.ravel())
    newest = builder.reshape(builder.add(features, x, to=stored_as(like)), (batch, 1, rank, units))
    past = [Tensor(like.name, (batch, memory - 1, rank, units), *stored_as(like))] * (memory > 1)
    window = builder.add(Concat(1), *past, newest)
    for before in past:
        _keep(call, before, builder.slice(window, 1, range(1, memory)))

    if call.input(2).dtype == INT16:
        return _wide_filter(call, window)
    time = parameters(call, window, call.output, 2, 3, channels=units)
    op = Depthwise(**time, window=Window((memory, rank)), clamp=call.clamp())
    op = replace(op, weights=op.weights.reshape(units, rank, memory).transpose(0, 2, 1))
    return builder.reshape(call.add(op, window), (batch, units))


def _wide_filter(call: Call, window: Tensor) -> Tensor:
    """The SVDF's filter for int16 weights, which no depthwise layer holds."""
    (batch, memory, rank, units), weight_scale = window.shape, call.input(2).scale
    if not (window.quant and window.dtype == INT16 and call.output.quant):
        raise unsupported(f"an SVDF with int16 weights and a {window.dtype} state")
    weights = call.array(2).reshape(units, rank, memory).transpose(2, 1, 0)
    bias = stored(call, 3)[0] if call.optional(3) else np.zeros(units)
    op = TimeFilter(
        weights=weights.reshape(memory * rank, units).copy(),
        weight_scale=weight_scale,
        bias=bias.astype(INT32).ravel(),
        bias_scale=window.scale * weight_scale,
        rescale=Rescale.tflite(window.scale * weight_scale / call.output.scale),
        clamp=call.clamp(),
    )
    return call.add(op, call.builder.reshape(window, (batch, memory * rank, units)))

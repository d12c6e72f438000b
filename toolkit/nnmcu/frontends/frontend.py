"""A front end in float and as the device runs it, and its joint with a model."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnmcu.choices import Precision
from nnmcu.data import Reading, Samples
from nnmcu.data.samples import errors_of, long_axes
from nnmcu.errors import BadInput
from nnmcu.frontends.calls import Calls
from nnmcu.frontends.integers import for_any_signal
from nnmcu.importers import load_model
from nnmcu.ir.graph import FLOAT32, INT32, Array, Graph, Port, Quant, Shape, Tensor
from nnmcu.ops import Builder, Convert, Gather, constant, evaluate, verify
from nnmcu.ops.movement import with_length
from nnmcu.passes import optimize
from nnmcu.quantize import quantize

_GOAL_DB = 60.0  # well above the model's, whose own errors come on top
_OVERSHOOT = 1.25  # resampled sound may pass the full scale a little, and is then clipped
_SIGNALS_AT_ONCE = 64


@dataclass(frozen=True)
class Frontend:
    """A graph from one signal to the features that a model's first input takes."""

    source: Graph  # as imported
    graph: Graph  # in its final precision, once `quantized` has chosen that
    reading: Reading  # the user's, with the signal's rate and full scale if the file tells them
    taker: Tensor | None  # the model's input
    is_calls: bool = False  # if so, its signal lies within the full scale

    def quantized(
        self, calibration: Samples | None, precision: Precision, test: Samples | None = None
    ) -> Frontend:
        """In integers if it can be, unless the precision asks for floats."""
        graph = optimize(self.source)
        has_floats = any(node.output.dtype == FLOAT32 for node in graph.nodes)
        if precision in ("float32", "float16") or not has_floats:
            return replace(self, graph=graph)
        if self.is_calls and (integers := for_any_signal(graph, self._full_scale)):
            for samples in filter(None, (calibration, test)):
                self._check_range(samples.inputs[0])
            return replace(self, graph=integers)
        signals = calibration.inputs[:1] if calibration else None
        result = quantize(graph, signals, "auto", _GOAL_DB)
        if signals is None and result.precision == "float32":
            result = result.noted(
                "The front end stays float32, as it needs --calib for its ranges."
            )
        return replace(self, graph=result.graph)

    def features(self, signals: Array) -> Array:
        """The real values of what the device computes. With a state, the signals are one stream."""
        port, output = self.graph.inputs[0], self.graph.outputs[0].tensor
        chunk = len(signals) if self.graph.states else _SIGNALS_AT_ONCE
        chunks = (signals[start : start + chunk] for start in range(0, len(signals), chunk))
        raw = [evaluate(self.graph, [port.to_raw(each)])[0] for each in chunks]
        return output.to_real(np.concatenate(raw))

    @property
    def _full_scale(self) -> float:
        return self.reading.full_scale or 1.0

    def _check_range(self, signals: Array) -> None:
        if (peak := max(-signals.min(), signals.max())) > _OVERSHOOT * self._full_scale:
            raise BadInput(
                f"the signals reach {peak:g}, and the front end takes {self._full_scale:g} at most",
                "give the largest value that the sensor can have with --full-scale, such as 32768",
            )


def read_frontend(
    path: Path, taker: Tensor | None, samples: Shape | None, reading: Reading, streams: bool = False
) -> Frontend:
    """For this input of a model or, without one, in the front end's own layout.

    `samples` is the shape of one of the user's signals, if it is known.
    """
    if path.suffix.lower() != ".toml":
        graph = load_model(path, input_shapes=None if samples is None else [samples])
        with errors_of(path):
            if len(graph.inputs) != 1 or len(graph.outputs) != 1:
                raise BadInput("a front end must have one input and one output")
            graph = graph if taker is None else _suited_to(graph, taker, streams)
        return Frontend(graph, graph, reading, taker)
    calls, axes = Calls.read(path), long_axes(samples or ())
    rate_hz = calls.transform.rate_hz or reading.sample_rate
    with errors_of(path):
        if reading.sample_rate not in (None, rate_hz):
            raise BadInput(
                f"it is for {rate_hz:,} Hz, and --sample-rate is {reading.sample_rate:,}"
            )
        graph = _of_calls(calls, taker, axes[0] if len(axes) == 1 else None, streams)
    reading = replace(reading, sample_rate=rate_hz, full_scale=reading.full_scale or 1.0)
    return Frontend(graph, graph, reading, taker, is_calls=True)


def _of_calls(calls: Calls, taker: Tensor | None, given: int | None, streams: bool) -> Graph:
    stated = calls.layout.samples
    if taker is None:
        if length := stated or given:
            return calls.graph(length, None, bool(calls.layout.frames_first))
        raise BadInput(
            "nothing says how long a signal is", "give --window, or `samples` in [nnmcu]"
        )
    frames, frames_first = calls.arrangement(taker.shape)
    length = calls.signal_length(frames, given, streams)
    graph = calls.graph(length, taker.shape, frames_first)
    if length in (given, stated) or not calls.transform.framing.center:
        return graph
    note = (
        f"The front end takes {length:,} samples for the model's {frames} frames. If training used"
        " another length, give it as `samples` in the file's [nnmcu] table."
    )
    return replace(graph, notes=(note,))


def _suited_to(graph: Graph, taker: Tensor, streams: bool) -> Graph:
    """With its output in the input's shape. A front end with a state gives the next frames on each
    run, so its output may be just the end of that."""
    (port,) = graph.outputs
    y, builder, shape = port.tensor, Builder(port.name), taker.shape
    if graph.states and y.size < taker.size and taker.size % y.size == 0:
        if streams:
            raise BadInput("it has a state, and so streams the model already", "leave --stream out")
        axis = time_axis(taker)
        shape = with_length(shape, axis, max(shape[axis] * y.size // taker.size, 1))
        note = (
            f"Each run adds the front end's {y.size} values to the model's window of {taker.size}."
        )
        graph = replace(graph, notes=(*graph.notes, note))
    own, wanted = long_axes(y.shape), long_axes(shape)
    if y.size != math.prod(shape) or (own != wanted and min(len(own), len(wanted)) > 1):
        raise BadInput(
            f"its output has the shape {y.shape}, and the model's input {taker.shape}",
            "export the front end with the model's own layout and number of frames",
        )
    if y.dtype != FLOAT32 and not y.quant and (taker.quant or taker.dtype == FLOAT32):
        are_raw = y.dtype == taker.dtype  # and so the quantised input's own
        y = _scaled(builder, y, taker.quant if taker.quant and are_raw else Quant(1.0))
    output = Port(port.name, builder.reshape(y, shape))
    return replace(graph, nodes=(*graph.nodes, *builder.nodes), outputs=(output,))


def time_axis(window: Tensor) -> int:
    """The first axis that is longer than 1."""
    return next((axis for axis, length in enumerate(window.shape) if length > 1), 0)


def _scaled(builder: Builder, y: Tensor, quant: Quant) -> Tensor:
    """The real values that plain integers stand for."""
    if y.dtype.itemsize > 1:
        raw = builder.add(Convert(), y, to=(FLOAT32, None))
        return builder.binary("mul", builder.binary("sub", raw, quant.zero_point), quant.scale)
    table = constant(np.arange(256).astype(y.dtype), quant)  # negative indices wrap
    return builder.add(Gather(), table, builder.add(Convert(), y, to=(INT32, None)))


def join(front: Graph, model: Graph) -> Graph:
    """The model with the front end's output, of the same type and scale, as its first input."""
    old, new = model.inputs[0].tensor, front.outputs[0].tensor

    def swapped(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(new if each is old else each for each in tensors)

    nodes = [replace(node, inputs=swapped(node.inputs)) for node in model.nodes]
    outputs = [replace(port, tensor=swapped([port.tensor])[0]) for port in model.outputs]
    states = [replace(state, after=swapped([state.after])[0]) for state in model.states]
    joined = replace(
        model,
        inputs=front.inputs + model.inputs[1:],
        outputs=tuple(outputs),
        nodes=(*front.nodes, *nodes),
        states=(*front.states, *states),
        notes=front.notes + model.notes,
    )
    return verify(joined)

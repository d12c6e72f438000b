"""Recurrent layers. Keras stores gates in the order that our cells take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, cells, spatial
from nnmcu.importers.keras.activations import activate
from nnmcu.importers.keras.convolutions import padded
from nnmcu.importers.keras.layer import LAYERS, Layer, flatten
from nnmcu.importers.keras.masks import HINT
from nnmcu.importers.keras.specs import Spec
from nnmcu.importers.operators import ANY, Operator
from nnmcu.importers.products import dense
from nnmcu.ir.graph import Array, Shape, State, Tensor
from nnmcu.ops import Builder, constant

_INERT = dict.fromkeys(("unit_forget_bias", "implementation", "use_cudnn", "unroll"), ANY)
_GATES = {"SimpleRNN": 1, "GRU": 3, "LSTM": 4}


def _activations(layer: Layer, *names: Any) -> list[cells.Activation]:
    return [partial(activate, name=name, version=layer.importer.version) for name in names]


def _cell(
    kind: str,
    layer: Layer,
    features: int,
    *,
    units: int,
    activation: Any,
    recurrent_activation: Any = None,
    use_bias: bool = True,
    reset_after: bool = False,
) -> cells.Cell:
    rows = _GATES[kind] * units
    kernels = layer.weight(features, rows), layer.weight(units, rows)
    biases: list[Array | None]
    if reset_after and use_bias:
        biases = list(layer.weight(2, rows))
    else:
        biases = [layer.bias(use_bias, rows), None]
    from_input, from_state = (dense(k.T, bias) for k, bias in zip(kernels, biases, strict=True))
    main, gate = _activations(layer, activation, recurrent_activation)
    if kind == "LSTM":
        return cells.Lstm(from_input, from_state, gate, main, main)
    if kind == "GRU":
        return cells.Gru(from_input, from_state, gate, main, reset_after)
    return cells.SimpleRnn(from_input, from_state, main)


@dataclass(frozen=True)
class _Stack:
    """Cells in series. The last cell's states come first, so that the output does."""

    parts: Sequence[cells.Cell]

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(width for part in self.parts[::-1] for width in part.widths)

    def step(self, builder: Builder, x: Tensor, *states: Tensor) -> list[Tensor]:
        following: list[Tensor] = []
        for part in self.parts:
            end = len(states) - len(following)
            following = part.step(builder, x, *states[end - len(part.widths) : end]) + following
            x = following[0]
        return following


@LAYERS.define("StackedRNNCells")
def stacked_cells(layer: Layer, features: int, *, cells: Sequence[Spec]) -> _Stack:
    parts = []
    for spec in cells:
        parts.append(layer.apply(spec, features))
        features = parts[-1].widths[0]
    return _Stack(parts)


@LAYERS.define("RNN", time_major=False, **_INERT)
def rnn(
    layer: Layer,
    x: Any,
    initial_state: Any = None,
    *,
    cell: Spec | cells.Cell,
    return_sequences: bool = False,
    return_state: bool = False,
    go_backwards: bool = False,
    stateful: bool = False,
    zero_output_for_mask: bool = False,
    keep_order: bool = False,
    image: Shape = (),
) -> list[Tensor]:
    """Keras gives a backward layer's outputs in the order computed, unless it is `keep_order`.

    `image` is the height and width of a convolutional cell's states.
    """
    builder, (x, *states) = layer.builder, flatten([x, initial_state])
    made = layer.apply(cell, x.shape[-1]) if isinstance(cell, Spec) else cell
    if isinstance(made, _Stack) and (states or return_state):
        raise UnsupportedModel("stacked cells cannot take or return states", "stack layers instead")
    if stateful and (states or layer.importer.calls[layer.spec] > 1):
        raise UnsupportedModel("a stateful layer cannot be shared, or take initial_state")
    if layer.mask and states:  # Keras 2 then heeds the mask, and Keras 3 may not
        raise UnsupportedModel("a layer with a mask cannot take initial_state", HINT)
    zeros = [np.zeros((x.shape[0], *image, width), np.float32) for width in made.widths]
    if stateful:
        states = [Tensor(layer.spec.name, each.shape) for each in zeros]
    steps, first = arrays.move_axes(builder, x, 1, 0), states or [*map(constant, zeros)]
    masks = [builder.transpose(layer.mask, (1, 0, 2))] if layer.mask else []
    if masks:
        made, first = cells.Masked(made, zero_output_for_mask), [constant(zeros[0]), *first]
    sequence, last = cells.recur(builder, made, steps, first, go_backwards, masks)
    y, last = last[0], last[len(masks) :]
    if stateful:
        layer.importer.states += map(State, states, last, zeros)
    if return_sequences:
        step = -1 if go_backwards and not keep_order else 1
        y = arrays.cut(
            builder, arrays.move_axes(builder, sequence, 0, 1), 1, slice(None, None, step)
        )
    return [y, *last] if return_state else [y]


def _define(kind: str) -> None:
    """Enters a kind of cell, and the layer that has the options of both RNN and that cell."""
    cell = LAYERS[f"{kind}Cell"] = Operator.of(partial(_cell, kind), _INERT)

    def build(layer: Layer, x: Any, initial_state: Any = None, **options: Any) -> Any:
        options["cell"] = Spec(f"{kind}Cell", layer.spec.name, dict(options), [])
        return LAYERS["RNN"](layer, [x, initial_state], options)

    LAYERS[kind] = replace(
        LAYERS["RNN"], build=build, parameters=LAYERS["RNN"].parameters | cell.parameters
    )


for _kind in _GATES:
    _define(_kind)


@LAYERS.define(
    "ConvLSTM1D ConvLSTM2D",
    data_format="channels_last",
    time_major=False,
    zero_output_for_mask=ANY,
    **_INERT,
)
def convolutional_lstm(
    layer: Layer,
    x: Any,
    initial_state: Any = None,
    *,
    filters: int,
    kernel_size: list[int],
    strides: Any,
    padding: str,
    activation: Any,
    recurrent_activation: Any,
    dilation_rate: Any = 1,
    use_bias: bool = True,
    return_sequences: bool = False,
    return_state: bool = False,
    go_backwards: bool = False,
    stateful: bool = False,
    keep_order: bool = False,
) -> list[Tensor]:
    builder, rank, given = layer.builder, len(kernel_size), flatten([x, initial_state])
    x, *states = (arrays.expand_dims(builder, each, [-3] * (rank == 1)) for each in given)
    frame = Tensor(x.name, x.shape[1:])
    window = padded(spatial.window(rank, kernel_size, strides, dilation_rate), padding, frame)
    image = window.output_shape(frame.shape, filters)[1:3]
    kernels = [layer.weight(*kernel_size, depth, 4 * filters) for depth in (x.shape[-1], filters)]
    biases = layer.bias(use_bias, 4 * filters), None
    windows = window, spatial.window(rank, kernel_size).same(*image)
    weights = (np.moveaxis(kernel, -1, 0) for kernel in kernels)
    from_input, from_state = map(spatial.convolution, weights, biases, windows)
    main, gate = _activations(layer, activation, recurrent_activation)
    outputs = rnn(
        layer,
        x,
        states,
        cell=cells.Lstm(from_input, from_state, gate, main, main),
        return_sequences=return_sequences,
        return_state=return_state,
        go_backwards=go_backwards,
        stateful=stateful,
        keep_order=keep_order,
        image=image,
    )
    return [arrays.squeeze(builder, y, [-3] * (rank == 1)) for y in outputs]


@LAYERS.define("Bidirectional")
def bidirectional(
    outer: Layer,
    x: Any,
    initial_state: Any = None,
    *,
    layer: Spec,
    backward_layer: Spec | None = None,
    merge_mode: str | None = "concat",
) -> list[Tensor]:
    builder, (x, *states) = outer.builder, flatten([x, initial_state])
    half = len(states) // 2
    turned = {} if backward_layer else {"go_backwards": not layer.options.get("go_backwards")}
    if layer.options.get("go_backwards"):
        raise UnsupportedModel("a forward layer with go_backwards=True is not supported")
    both = {"zero_output_for_mask": layer.options.get("return_sequences")}
    ahead, *last = outer.apply(layer, x, states[:half], **both)
    behind, *more = outer.apply(
        backward_layer or layer, x, states[half:], keep_order=True, **both, **turned
    )
    if merge_mode is None:
        return [ahead, behind, *last, *more]
    if merge_mode == "concat":
        y = arrays.concatenate(builder, [ahead, behind], -1)
    else:
        y = builder.binary({"sum": "add", "ave": "add", "mul": "mul"}[merge_mode], ahead, behind)
    return [builder.binary("mul", y, 0.5) if merge_mode == "ave" else y, *last, *more]

"""A front end joined to a model. Each of the two is quantised on its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnmcu.api.input_types import with_encodings
from nnmcu.data.samples import Encoding
from nnmcu.frontends import Frontend, join, time_axis
from nnmcu.ir.graph import Array, Graph
from nnmcu.ops import Spectrogram
from nnmcu.passes import optimize
from nnmcu.passes.streaming import stream


def attached(front: Graph, model: Graph) -> Graph:
    """One graph from the signal to the model's outputs. It may be that already."""
    if model.inputs[0].tensor is front.inputs[0].tensor:
        return model
    features = front.outputs[0].tensor
    if features.shape != model.inputs[0].tensor.shape:  # they are only the window's newest frames
        axis = time_axis(model.inputs[0].tensor)
        model = stream(optimize(model), features.shape[axis], axis).graph
    encoding = Encoding(features.dtype, features.scale, -features.zero_point * features.scale)
    return join(front, with_encodings(model, [encoding]))


def on_its_own(model: Graph, joined: Graph) -> Graph:
    """The model without the front end, but with the feedback that was found for the two."""
    return replace(model, inputs=(model.inputs[0], *joined.inputs[1:]))


def with_features(frontend: Frontend, inputs: Sequence[Array]) -> list[Array]:
    """Samples for the model on its own."""
    features, window = frontend.features(inputs[0]), frontend.taker
    if window and features[0].size < window.size:
        steps = np.concatenate([np.zeros(window.size, features.dtype), features.ravel()])
        ends = sliding_window_view(steps, window.size)[features[0].size :: features[0].size]
        features = ends.reshape(-1, *window.shape)
    return [features, *inputs[1:]]


def frames_axis(frontend: Frontend) -> int:
    """The axis of the features along which they follow time, if their shape shows it."""
    shape = frontend.graph.outputs[0].tensor.shape
    for node in frontend.graph.nodes:
        if isinstance(node.op, Spectrogram):
            frames = node.output.shape[len(node.inputs[0].shape) - 1]
            if frames in shape:
                return shape.index(frames)
    return time_axis(frontend.graph.outputs[0].tensor)

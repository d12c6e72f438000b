"""Telling an open batch axis from an open axis of time, which ONNX and TFLite files write alike.

The model is read a second time, with a longer axis. It is a batch if each place on it then gives
what it gives alone. Otherwise a length of 1 would be another model, and the user must state one.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnmcu.errors import NnmcuError, UnsupportedModel
from nnmcu.importers.inputs import Inputs, shape_text
from nnmcu.ir.graph import FLOAT32, Array, Graph, Tensor
from nnmcu.ops import Scan, evaluate

_LENGTH = 3


def check_batch(graph: Graph, inputs: Inputs, read: Callable[[Inputs], Graph]) -> None:
    """Refuse a graph whose open first axis was given the length 1, and is no batch."""
    if not inputs.assumed:
        return
    try:
        longer = read(replace(inputs, batch=_LENGTH, assumed={}))
    except NnmcuError:
        return  # the model allows no other length
    if _stays_in_front(graph, longer):
        return
    if _loops(longer) <= _loops(graph) and _places_are_apart(graph, longer):
        return
    name, shape = next(iter(inputs.assumed.items()))
    example = "x".join(map(str, [50, *shape[1:]]))
    raise UnsupportedModel(
        f"the input {name} has the open shape {shape_text(shape)}, and the model computes along "
        "its first axis, so that is no batch",
        f"give its length with --input-shape, as in {example}",
    )


def _stays_in_front(graph: Graph, longer: Graph) -> bool:
    """The usual case, which needs no run: the axis is the first of every tensor, and not the
    last, along which layers work."""
    tensors, others = ([*each.sources, *each.producers()] for each in (graph, longer))
    return len(tensors) == len(others) and all(
        len(x.shape) > 1 and x.shape[0] == 1 and other.shape == (_LENGTH, *x.shape[1:])
        for x, other in zip(tensors, others, strict=True)
    )


def _loops(graph: Graph) -> int:
    return sum(isinstance(node.op, Scan) for node in graph.nodes)


def _places_are_apart(graph: Graph, longer: Graph) -> bool:
    rng = np.random.default_rng(0)
    whole = [_random(rng, port.tensor) for port in longer.inputs]
    runs = []
    for place in range(_LENGTH):
        own = [
            values if values.shape[1:] == port.tensor.shape else values[:, place : place + 1]
            for values, port in zip(whole, graph.inputs, strict=True)
        ]
        runs.append(evaluate(graph, own, real=True))
    results = zip(longer.outputs, evaluate(longer, whole, real=True), *runs, strict=True)
    return all(
        port.tensor.data is not None or _is_joined(together, alone)
        for port, together, *alone in results
    )


def _random(rng: np.random.Generator, x: Tensor) -> Array:
    """One sample of real values. Plain integers may be indices, so they are 0 or 1."""
    shape = (1, *x.shape)
    if x.quant:
        return x.to_real(rng.integers(*x.limits, shape, endpoint=True))
    return (rng.random(shape) if x.dtype == FLOAT32 else rng.integers(0, 2, shape)).astype(x.dtype)


def _is_joined(together: Array, alone: list[Array]) -> bool:
    """Whether the results for single places, joined along some axis, are that for all of them."""
    if together.size != sum(each.size for each in alone):
        return False
    slack = 1e-3 * np.abs(np.nan_to_num(together, posinf=0, neginf=0)).max()
    for axis, length in enumerate(together.shape):
        if length % _LENGTH == 0:
            parts = np.stack(np.split(together, _LENGTH, axis))
            if np.allclose(parts, np.reshape(alone, parts.shape), 0, slack, equal_nan=True):
                return True
    return False

"""Pairs the ports of a quantised file with those of the float model that it came from."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnmcu.data.samples import long_axes
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph, Port, Shape
from nnmcu.ops import evaluate
from nnmcu.quantize import sqnr_db

_MOST_ORDERS = 24  # of the inputs, each of which costs a run
_PROBES = 4


def aligned(reference: Graph, source: Graph) -> Graph:
    """The reference with its ports in the source's order, which converters do not keep.

    Nor do they keep the names. So ports of one shape are paired by what the two models compute.
    """
    _check_shapes("inputs", reference.inputs, source.inputs)
    _check_shapes("outputs", reference.outputs, source.outputs)
    probes = _probes(source)
    wanted = evaluate(source, probes, real=True)
    pairings = []
    for inputs in itertools.islice(_orders(reference.inputs, source.inputs), _MOST_ORDERS):
        twins = (replace(a, fed_by=b.fed_by) for a, b in zip(inputs, source.inputs, strict=True))
        pairings.append(_with_outputs(replace(reference, inputs=tuple(twins)), probes, wanted))
    return max(pairings, key=lambda pairing: pairing[1])[0]


def _axes(port: Port) -> Shape:
    return long_axes(port.tensor.shape)


def _check_shapes(side: str, found: Sequence[Port], wanted: Sequence[Port]) -> None:
    if sorted(map(_axes, found)) != sorted(map(_axes, wanted)):
        raise BadInput(
            f"the reference's {side} have the shapes {[port.tensor.shape for port in found]},"
            f" and the model's {[port.tensor.shape for port in wanted]}",
            "give the float model that this file was converted from",
        )


def _probes(source: Graph) -> list[Array]:
    """Seeded real inputs: over the range of a quantised input, or else from 0 to 1."""
    rng, probes = np.random.default_rng(0), []
    for tensor in (port.tensor for port in source.inputs):
        low, high = tensor.to_real(np.array(tensor.limits)) if tensor.quant else (0, 1)
        values = rng.uniform(low, high, (_PROBES, *tensor.shape))
        probes.append(values.astype(np.float32 if tensor.quant else tensor.dtype))
    return probes


def _orders(found: Sequence[Port], wanted: Sequence[Port]) -> Iterator[list[Port]]:
    """Each order of `found` with the wanted shapes. The first is the one that names suggest."""
    if not wanted:
        yield []
        return
    alike = [port for port in found if _axes(port) == _axes(wanted[0])]
    for twin in sorted(alike, key=lambda port: port.name not in wanted[0].name):
        for rest in _orders([port for port in found if port is not twin], wanted[1:]):
            yield [twin, *rest]


def _with_outputs(graph: Graph, probes: list[Array], wanted: list[Array]) -> tuple[Graph, float]:
    """The graph with the closest output for each wanted one, and the sum of their SQNRs."""
    unused = dict(zip(graph.outputs, evaluate(graph, probes, real=True), strict=True))
    twins, total_db = [], 0.0
    for values in wanted:
        alike = [port for port in unused if _axes(port) == long_axes(values.shape[1:])]
        decibels = {port: sqnr_db(values, unused[port]) for port in alike}
        twins.append(twin := max(alike, key=decibels.__getitem__))
        total_db += decibels[twin]
        del unused[twin]
    return replace(graph, outputs=tuple(twins)), total_db

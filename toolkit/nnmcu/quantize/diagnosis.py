"""Where a quantised graph loses accuracy."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.ops import Softmax, evaluate_node
from nnmcu.ops.evaluate import Observer
from nnmcu.quantize import bounds
from nnmcu.quantize.groups import find_groups
from nnmcu.quantize.measure import affordable, covered, run_float, run_integer, sqnr_db
from nnmcu.quantize.precision import Quantized, is_quantized
from nnmcu.quantize.walk import all_nodes, map_ops

_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class LayerError:
    """Of a layer made of several steps: the worst step's own figures, and the last one's sum."""

    name: str
    own_db: float  # against the float layer, given the same inputs
    accumulated_db: float  # against the float model
    saturated: float  # the share of values that its range cuts short


@dataclass(frozen=True)
class OutOfRange:
    name: str
    samples: int  # how many hold a value that the input cannot
    found: tuple[float, float]
    covered: tuple[float, float]


def diagnose(quantized: Quantized, inputs: Sequence[Array]) -> list[LayerError]:
    """The quantised inputs, then the layers. A large model is measured on some of the samples."""
    graph = quantized.graph
    if not is_quantized(graph):
        return []
    inputs = affordable(graph, inputs, _ELEMENTS)
    exact = _trace(run_float, unrounded(quantized), inputs)
    raw = _trace(run_integer, graph, inputs)
    groups = find_groups(graph)

    def measured(name: str, tensor: Tensor, own: Array) -> LayerError:
        """Differences that no reader can tell, as far out on a sigmoid, are no errors."""
        group = groups[tensor]
        limits = bounds.distinguished(group, lambda each: float(np.abs(exact[each]).max()))
        logits = not group.outputs and [
            (isinstance(n.op, Softmax), t) for n, t in group.readers
        ] == [(True, tensor)]

        def seen(values: Array) -> Array:
            return bounds.deciding(group.readers[0][0], values) if logits else values.clip(*limits)

        found = seen(tensor.to_real(raw[tensor]))
        cut = np.abs(seen(own.clip(*covered(tensor))) - seen(own)) > tensor.scale * 1.01
        return LayerError(
            name, sqnr_db(seen(own), found), sqnr_db(seen(exact[tensor]), found), float(cut.mean())
        )

    steps = [measured(p.name, p.tensor, exact[p.tensor]) for p in graph.inputs if p.tensor.quant]
    for node in all_nodes(graph):
        if node.output.quant and node in groups[node.output].writers:
            given = [
                each.to_real(raw[each] if each.data is None else each.data[None])
                for each in node.inputs
            ]
            original = replace(node, op=quantized.float_ops.get(node.op, node.op))
            steps.append(
                measured(node.name, node.output, evaluate_node(original, given, real=True)[0])
            )
    layers = defaultdict(list)
    for step in steps:
        layers[step.name].append(step)
    return [
        LayerError(
            name, min(s.own_db for s in own), own[-1].accumulated_db, max(s.saturated for s in own)
        )
        for name, own in layers.items()
    ]


def out_of_range(quantized: Quantized, inputs: Sequence[Array]) -> list[OutOfRange]:
    """The inputs that some samples take out of range, each told by its worst feature.

    A widened input counts by its 8-bit range, since later layers may have no room for more.
    """
    graph, found = quantized.narrow or quantized.graph, []
    for port, real in zip(graph.inputs, inputs, strict=True):
        if port.tensor.quant is None:
            continue
        values, limits = port.to_tensor(real), np.array(covered(port.tensor))
        excess = np.abs(values - values.clip(*limits))
        if count := int(np.sum((excess > 1.01 * port.tensor.scale).reshape(len(real), -1).any(1))):
            if port.gain is not None and port.offset is not None:
                gain, offset = (
                    np.broadcast_to(each, real.shape) for each in (port.gain, port.offset)
                )
                worst = excess.argmax()
                limits = np.sort((limits - offset.flat[worst]) / gain.flat[worst])
                real = real[(gain == gain.flat[worst]) & (offset == offset.flat[worst])]
            span = float(real.min()), float(real.max())
            found.append(OutOfRange(port.name, count, span, (float(limits[0]), float(limits[1]))))
    return found


def unrounded(quantized: Quantized) -> Graph:
    """The graph with the weights that it had in float, for running in float."""
    return map_ops(quantized.graph, lambda node: quantized.float_ops.get(node.op, node.op))


def _trace(
    run: Callable[[Graph, Sequence[Array], Observer], object], graph: Graph, inputs: Sequence[Array]
) -> dict[Tensor, Array]:
    """Every tensor's values, with a row for each sample and step."""
    seen: dict[Tensor, list[Array]] = defaultdict(list)
    first = graph.inputs[0].tensor

    def observe(tensor: Tensor, values: Array) -> None:
        samples = len(values if tensor is first else seen[first][-1])
        seen[tensor].append(np.broadcast_to(values, (samples, *tensor.shape)))

    run(graph, inputs, observe)
    return {tensor: np.concatenate(parts) for tensor, parts in seen.items()}

"""Where a quantised graph loses accuracy."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import INT8, Array, Graph, Port, Tensor
from nnmcu.ops import Softmax, all_nodes, evaluate_node
from nnmcu.ops.evaluate import Observer
from nnmcu.passes.rewrite import map_ops
from nnmcu.quantize import bounds
from nnmcu.quantize.decibels import sqnr_db
from nnmcu.quantize.groups import Group, find_groups
from nnmcu.quantize.measure import affordable, covered, run_float, run_integer
from nnmcu.quantize.quantized import Quantized, is_quantized

_ELEMENTS = 1 << 22
_ONE_STEP = 1.01  # by which a value may pass the end of a range, as 1.0 does that of a softmax


@dataclass(frozen=True)
class LayerError:
    """Of a layer made of several steps: the worst step's own figures, and the last one's sum."""

    name: str
    own_db: float  # against the float layer, given the same inputs
    accumulated_db: float  # against the float model
    saturated: float  # the share of values that its range cuts short


@dataclass(frozen=True)
class OutOfRange:
    """An input that some samples take beyond the values that it can hold."""

    name: str
    samples: int  # how many hold a value that the input cannot
    found: tuple[float, float]
    covered: tuple[float, float]
    raw_type: str | None  # a quantised file's input type, if the values look like raw ones


def diagnose(quantized: Quantized, inputs: Sequence[Array]) -> list[LayerError]:
    """The quantised inputs, then the layers. A large model is measured on some of the samples."""
    graph = quantized.graph
    if not is_quantized(graph):
        return []
    inputs = affordable(graph, inputs, _ELEMENTS)
    exact = _trace(run_float, map_ops(graph, quantized.unrounded), inputs)
    raw = _trace(run_integer, graph, inputs)
    groups = find_groups(graph)
    # An input and a layer may have one name, so the key says which of the two it is.
    steps: dict[tuple[bool, str], list[tuple[float, float, float]]] = defaultdict(list)

    def measure(name: str, tensor: Tensor, own: Array) -> None:
        seen = _as_read(groups[tensor], tensor, exact)
        found, wanted = seen(tensor.to_real(raw[tensor])), seen(own)
        cut = np.abs(seen(own.clip(*covered(tensor))) - wanted) > _ONE_STEP * tensor.scale
        steps[tensor in graph.sources, name].append(
            (sqnr_db(wanted, found), sqnr_db(seen(exact[tensor]), found), cut.mean())
        )

    for port in graph.inputs:
        if port.tensor.quant:
            measure(port.name, port.tensor, exact[port.tensor])
    for node in all_nodes(graph):
        if node.output.quant and node in groups[node.output].writers:
            given = [x.to_real(raw[x] if x.data is None else x.data[None]) for x in node.inputs]
            original = replace(node, op=quantized.unrounded(node))
            measure(node.name, node.output, evaluate_node(original, given, real=True)[0])
    layers = []
    for (_, name), figures in steps.items():
        own, accumulated, saturated = zip(*figures, strict=True)
        layers.append(LayerError(name, min(own), accumulated[-1], float(max(saturated))))
    return layers


def out_of_range(quantized: Quantized, inputs: Sequence[Array]) -> list[OutOfRange]:
    """The inputs that some samples take out of range, each told by its worst feature."""
    ports = _tightest_inputs(quantized)
    takes_raw = quantized.precision == "file"
    pairs = zip(ports, inputs, strict=True)
    found = [_excess(port, x, takes_raw) for port, x in pairs if port.tensor.quant]
    return [each for each in found if each.samples]


def beyond_range(quantized: Quantized, inputs: Sequence[Array]) -> Array:
    """For each sample, whether it holds a value that `out_of_range` counts."""
    beyond = np.zeros(len(inputs[0]), bool)
    for port, values in zip(_tightest_inputs(quantized), inputs, strict=True):
        if port.tensor.quant:
            beyond |= _steps_beyond(port, values) > _ONE_STEP
    return beyond


def _tightest_inputs(quantized: Quantized) -> tuple[Port, ...]:
    """A widened input counts by its 8-bit range while a later 8-bit layer has no room for more."""
    graph = quantized.graph
    some_narrow = any(node.output.dtype == INT8 for node in all_nodes(graph))
    return (quantized.narrow if quantized.narrow and some_narrow else graph).inputs


def _steps_beyond(port: Port, real: Array) -> Array:
    """How far each sample's worst value lies outside the input's range."""
    chunk = max(_ELEMENTS // port.tensor.size, 1)  # windows may be views, far larger when copied
    parts = (_excesses(port, real[n : n + chunk]).max(1) for n in range(0, len(real), chunk))
    return np.concatenate(list(parts))


def _excesses(port: Port, real: Array) -> Array:
    """In steps, with a row for each sample."""
    values = port.to_tensor(real)
    excess = np.abs(values - values.clip(*covered(port.tensor)))
    return np.asarray(excess.reshape(len(real), -1) / port.tensor.scale)


def _excess(port: Port, real: Array, takes_raw: bool) -> OutOfRange:
    steps, limits = _steps_beyond(port, real), np.array(covered(port.tensor))
    some = real[: max(_ELEMENTS // port.tensor.size, 1)]
    looks_raw = takes_raw and np.array_equal(some, some.round().clip(*port.tensor.limits))
    raw_type = port.tensor.dtype.name if looks_raw else None
    lows, highs = real.min(0), real.max(0)
    if port.gain is not None and port.offset is not None:
        gain, offset = np.broadcast_arrays(port.gain, port.offset, lows)[:2]
        worst = _excesses(port, real[steps.argmax()][None]).argmax()
        limits = np.sort((limits - offset.flat[worst]) / gain.flat[worst])
        same_feature = (gain == gain.flat[worst]) & (offset == offset.flat[worst])
        lows, highs = lows[same_feature], highs[same_feature]
    count, span = int(np.sum(steps > _ONE_STEP)), (float(lows.min()), float(highs.max()))
    return OutOfRange(port.name, count, span, (float(limits[0]), float(limits[1])), raw_type)


def _as_read(group: Group, tensor: Tensor, exact: dict[Tensor, Array]) -> Callable[[Array], Array]:
    """Removes the differences that no reader can tell, such as those far out on a sigmoid."""
    (reader, used), *others = group.uses or [(None, tensor)]
    if reader and isinstance(reader.op, Softmax) and used is tensor and not others:
        return lambda values: bounds.deciding(reader, values)
    limits = bounds.distinguished(group, lambda each: float(np.abs(exact[each]).max()))
    return lambda values: values.clip(*limits)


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

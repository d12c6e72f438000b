"""Giving each channel a gain of its own, which the weights that read it undo.

A tensor has one scale, so a channel with a small range gets few steps. A gain evens the ranges
out, but makes the readers' weights less even. It is chosen to minimise the sum of the two errors.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Tensor
from nnmcu.ops import Depthwise, Weighted
from nnmcu.passes.rewrite import map_ops
from nnmcu.quantize.measure import affordable, run_float
from nnmcu.quantize.paths import Path, find_paths
from nnmcu.quantize.walk import weighted, weighted_layers

_LEAST_SHARE = 0.5  # of the strongest channel's effect, that any channel may reach on new samples
_WORTH_IT = 1.1  # the factor by which gains must cut the error
_WORTH_IT_AT_INPUT = 16.0  # where the caller has to apply them, and each feature clips sooner


class _Channels:
    """Each sample's extremes, and the moments, of each channel of a path."""

    def __init__(self, count: int) -> None:
        self.lows: list[Array] = []
        self.highs: list[Array] = []
        self.sums, self.squares, self.rows = np.zeros(count), np.zeros(count), 0

    def add(self, values: Array) -> None:
        rows = values.reshape(len(values), -1, len(self.sums)).astype(np.float64)
        self.lows.append(rows.min(1))
        self.highs.append(rows.max(1))
        self.sums += rows.sum((0, 1))
        self.squares += np.einsum("src,src->c", rows, rows)
        self.rows += rows[..., 0].size


def equalize(graph: Graph, inputs: Sequence[Array], feature_scales: bool = True) -> Graph:
    """The same function, between the same tensors. Only `feature_scales` gives inputs gains."""
    free = [path for path in find_paths(graph) if feature_scales or not path.entry]
    paths = [(path, _Channels(path.channels)) for path in free]
    watched = {tensor: channels for path, channels in paths for tensor in path.tensors}

    def observe(tensor: Tensor, values: Array) -> None:
        if tensor in watched:
            watched[tensor].add(values)

    if paths:
        run_float(graph, affordable(graph, inputs, 1 << 25), observe)
    ops = {node: weighted(node) for nodes in weighted_layers(graph) for node in nodes}
    ports = {port: port for port in graph.inputs}
    for path, channels in paths:
        gain, centre = _choose(path, channels, {node: ops[node] for node in path.readers})
        for node in path.readers:
            own = _weight_channels(node, path.channels)
            matrix = ops[node].matrix.astype(np.float64)
            bias = ops[node].bias + (matrix * centre[own]).sum(1)
            ops[node] = _with(ops[node], matrix / gain[own], bias)
        for node in path.writers:
            rows = np.resize(gain, ops[node].channels)
            ops[node] = _with(ops[node], ops[node].matrix * rows[:, None], ops[node].bias * rows)
        if (entry := path.entry) and (centre.any() or np.any(gain != 1)):
            gain, centre = (np.resize(each, entry.tensor.shape[-1]) for each in (gain, centre))
            ports[entry.port] = entry.scaled(gain, -centre * gain)
    return replace(map_ops(graph, lambda n: ops.get(n, n.op)), inputs=tuple(ports.values()))


def _with(op: Weighted, matrix: Array, bias: Array) -> Weighted:
    weights = matrix.reshape(op.weights.shape).astype(np.float32)
    return replace(op, weights=weights, bias=bias.astype(np.float32))


def _weight_channels(node: Node, count: int) -> Array:
    """For each element of the node's matrix, the channel that it multiplies."""
    op = weighted(node)
    columns = np.arange(op.matrix.shape[1])[None]
    if isinstance(op, Depthwise):
        columns = np.arange(op.channels)[:, None] // (op.channels // node.inputs[0].shape[-1])
    return np.broadcast_to(columns % count, op.matrix.shape)


@np.errstate(all="ignore")  # a mask's minus infinity makes every gain look no better
def _choose(path: Path, seen: _Channels, readers: dict[Node, Weighted]) -> tuple[Array, Array]:
    """The gain and the centre of each channel."""
    count = path.channels
    layers = [(op.matrix.astype(float), _weight_channels(n, count)) for n, op in readers.items()]
    power = sum(np.bincount(own.ravel(), matrix.ravel() ** 2, count) for matrix, own in layers)
    lows, highs = np.concatenate(seen.lows), np.concatenate(seen.highs)
    mean = seen.sums / seen.rows
    variance = np.maximum(seen.squares / seen.rows - mean**2, 0)

    def error(gain: Array, centre: Array) -> float:
        span = np.ptp((np.stack([lows.min(0), centre, highs.max(0)]) - centre) * gain)
        total = (span / 255) ** 2 * np.sum(power / gain**2)
        for matrix, own in layers:  # careful rounding removes about half of the weights' error
            steps = np.abs(matrix / gain[own]).max(1) / 127
            total += steps**2 @ (variance * gain**2)[own].sum(1) / 2
        return float(total)

    # Typical peaks, not the highest: channels that all end at the same value would hide how far
    # new samples can go, and get no headroom.
    centre = mean * path.can_shift
    reach = np.mean(np.maximum(highs - centre, centre - lows) ** 4, 0) ** 0.25
    strength = np.maximum(np.sqrt(power), 1e-30)
    expected = np.maximum(reach, _LEAST_SHARE * np.max(reach * strength) / strength)
    even = np.maximum(reach.max() / expected, 1)
    gain = min((even**share for share in (0.25, 0.5, 0.75, 1)), key=lambda g: error(g, centre))
    plain, factor = (
        (np.ones(count), np.zeros(count)),
        _WORTH_IT_AT_INPUT if path.entry else _WORTH_IT,
    )
    return (gain, centre) if error(gain, centre) * factor < error(*plain) else plain

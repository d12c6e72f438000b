"""Which values of a tensor were already computed for an earlier window, and where they lay then."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.ops.spectra import Spectrogram
from nnmcu.passes.streaming.axes import AxisMap, Joined, axis_map

# Rough cycles, which only decide whether keeping a tensor is cheaper than computing it again.
_CYCLES_PER_MAC, _CYCLES_PER_VALUE, _MACS_PER_FFT_STEP = 1, 4, 4
CYCLES_PER_KEPT_BYTE = 1


@dataclass(frozen=True)
class Timeline:
    """How a tensor's values move along its time axis from call to call.

    The `steady` positions are those that no padding reaches, so their values depend only on the
    signal. After `period` calls, such a value is found `shift` positions earlier. The period is
    more than 1 behind a stride that does not divide the hop.
    """

    axis: int
    shift: int
    period: int
    steady: range
    cycles: float  # to compute one position from the signal, if nothing before it is kept

    @property
    def reusable(self) -> range:
        """The positions whose values an earlier call has had."""
        return range(self.steady.start, self.steady.stop - self.shift)


@dataclass
class Timelines:
    """The tensors that have a time axis, and how the nodes that make them treat it."""

    of: dict[Tensor, Timeline] = field(default_factory=dict)
    maps: dict[Node, AxisMap] = field(default_factory=dict)
    carried: dict[Node, Timeline] = field(default_factory=dict)  # loops, with that of their steps

    def along(self, tensor: Tensor, axis: int) -> Timeline | None:
        found = self.of.get(tensor)
        return found if found and found.axis == axis else None


def find_timelines(
    graph: Graph, signals: Collection[Tensor], axis: int, hop: int, longest_period: int, carry: bool
) -> Timelines:
    """Follows the time axis from the inputs that are signals. No steady position has a period
    above the longest. With `carry`, recurrent loops go on from call to call where they can."""
    found = Timelines()
    for signal in signals:
        cycles = CYCLES_PER_KEPT_BYTE * signal.nbytes / signal.shape[axis]
        found.of[signal] = Timeline(axis, hop, 1, range(signal.shape[axis]), cycles)
    for node in graph.nodes:
        if isinstance(node.op, ops.Scan):
            if carry and (steps := _carried_steps(node, node.op, found)):
                found.carried[node] = steps
                stacked = replace(steps, steady=range(steps.steady.stop), cycles=math.inf)
                found.of |= dict.fromkeys(node.outputs[node.op.carries :], stacked)
            continue
        timed = [(n, found.of[x]) for n, x in enumerate(node.inputs) if x in found.of]
        if not timed:
            continue
        index, leading = max(timed, key=lambda pair: len(pair[1].steady))
        if mapping := axis_map(node, index, leading.axis):
            timeline = _through(mapping, _common(mapping, leading, found))
            if timeline.period > longest_period:
                timeline = replace(timeline, steady=range(0))
            found.maps[node], found.of[node.output] = mapping, timeline
    return found


def _common(mapping: AxisMap, leading: Timeline, found: Timelines) -> Timeline:
    """The timeline that holds for all of a node's inputs together."""
    common = leading
    for index, tensor in enumerate(() if isinstance(mapping, Joined) else mapping.node.inputs):
        if index == mapping.index or (tensor.data is not None and not mapping.follows(index)):
            continue
        other = found.along(tensor, mapping.axis) if mapping.follows(index) else None
        if other:
            common = _both(common, other)
        elif tensor.data is None or not repeats(tensor.data, mapping.axis, common.shift):
            common = replace(common, steady=range(0))
    return common


def _both(a: Timeline, b: Timeline) -> Timeline:
    period = math.lcm(a.period, b.period)
    shift = a.shift * period // a.period
    steady = range(max(a.steady.start, b.steady.start), min(a.steady.stop, b.steady.stop))
    if shift != b.shift * period // b.period:
        steady = range(0)
    return Timeline(a.axis, shift, period, steady, a.cycles + b.cycles)


def repeats(values: np.typing.ArrayLike, axis: int, shift: int) -> bool:
    """Whether the values are the same when they are shifted along an axis."""
    along = np.moveaxis(np.asarray(values), axis, 0)
    return np.array_equal(along[shift:], along[:-shift])


def _through(mapping: AxisMap, source: Timeline) -> Timeline:
    """The timeline of a node's output."""
    axis = mapping.output_axis
    length = mapping.node.output.shape[axis]
    steady = mapping.within(source.steady) if source.steady else range(0)
    steady = range(max(steady.start, 0), min(steady.stop, length))
    shift, calls = (source.shift * mapping.ratio).as_integer_ratio()
    cycles = source.cycles / mapping.ratio + _own_cycles(mapping.node) / length
    return Timeline(axis, shift, source.period * calls, steady, float(cycles))


def _own_cycles(node: Node) -> float:
    op, values = node.op, max(tensor.size for tensor in (*node.inputs, node.output))
    if isinstance(op, ops.Reshape | ops.Slice):
        return 0
    macs = 0
    if isinstance(op, ops.Weighted):
        macs = node.output.size * op.weights[0].size
    elif isinstance(op, ops.MatMul):
        macs = node.output.size * node.inputs[0].shape[-1]
    elif isinstance(op, Spectrogram):
        frames = math.prod(node.output.shape[: len(node.inputs[0].shape)])
        macs = frames * _MACS_PER_FFT_STEP * op.fft_length * op.fft_length.bit_length()
    return _CYCLES_PER_MAC * macs + _CYCLES_PER_VALUE * values


def _carried_steps(node: Node, op: ops.Scan, found: Timelines) -> Timeline | None:
    """The timeline of a loop's steps, if each call brings it new ones that follow the last."""
    timelines = [found.along(sequence, 0) for sequence in node.inputs[op.carries :]]
    steps, *others = filter(None, timelines) if all(timelines) else (None,)
    if steps is None or op.reverse or any(x.data is None for x in node.inputs[: op.carries]):
        return None
    for other in others:
        steps = _both(steps, other)
    return steps if steps.period == 1 and len(steps.steady) >= steps.shift else None

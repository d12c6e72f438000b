"""Turning a model of a window into one that takes each hop, and gives the same outputs.

When the window moves on by a hop, most values of a convolution's output are those of the last
window, a few positions earlier. The pass has three steps:

1. `timelines` follows the time axis through the graph, and finds how far each tensor moves and
   which of its positions no padding reaches. `axes` tells it how each op treats the axis.
2. `demand` goes back from the outputs, and decides which positions each call takes from the state
   and which it computes: the newest, and those that padding reaches at both ends of the window.
3. This module writes the new graph, in which each layer runs on slices of what is kept and what
   is new. It is made of the same ops, so the planner and the kernels need know nothing of streams.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import Array, Graph, Node, Port, State, Tensor
from nnmcu.ops.movement import with_length
from nnmcu.passes.streaming.demand import schedule
from nnmcu.passes.streaming.pieces import Pieces
from nnmcu.passes.streaming.timelines import Timelines, find_timelines, repeats

LONGEST_PERIOD = 16  # a tensor with this period is kept for as many calls
_MOVES = ops.Reshape | ops.Slice | ops.Transpose | ops.Pad | ops.Concat  # they compute nothing


@dataclass(frozen=True, eq=False)
class Streamed:
    """A graph that takes hops, and how it relates to the windowed one."""

    graph: Graph
    origins: dict[Node, Node]  # for each node, the windowed graph's node that it works for
    recomputed: tuple[str, ...]  # the layers, or parts of layers, that reuse nothing
    carried: tuple[str, ...]  # the recurrent layers that go on from call to call
    reuses_nothing: bool


def stream(
    graph: Graph, hop: int, axis: int, *, longest_period: int = LONGEST_PERIOD, carry: bool = False
) -> Streamed:
    """The graph for a window that moves by `hop` along an axis of every input, from real zeros.

    With a `longest_period` of 0 it keeps only the window itself, and computes all of it again.
    With `carry`, recurrent layers go on from their last state, which does change the outputs.
    """
    signals = [port.tensor for port in graph.inputs]
    timelines = find_timelines(graph, signals, axis, hop, longest_period, carry)
    if not longest_period:
        timelines = Timelines({signal: timelines.of[signal] for signal in signals})
    return _Writer(graph, timelines).write()


class _Writer:
    """Writes the streamed graph. A tensor with no time axis stays what it is."""

    def __init__(self, graph: Graph, timelines: Timelines) -> None:
        self.graph, self.timelines, self.schedule = graph, timelines, schedule(graph, timelines)
        self.builder = ops.Builder()
        self.pieces = {tensor: Pieces(line.axis) for tensor, line in timelines.of.items()}
        self.in_silence = _in_silence(graph, set(self.schedule.kept))
        self.open_states: dict[Tensor, tuple[Tensor, Array]] = {}  # `before`, and its first value
        self.states: list[State] = []
        self.renamed: dict[Tensor, Tensor] = {}

    def write(self) -> Streamed:
        graph, builder, origins = self.graph, self.builder, dict[Node, Node]()
        inputs = [self._port(port) for port in graph.inputs]
        last_reader = {tensor: node for node in graph.nodes for tensor in node.inputs}
        for node in graph.nodes:
            builder.layer = node.name
            self._node(node)
            for tensor in list(self.open_states):
                if tensor not in graph.results and last_reader[tensor] is node:
                    self._close_state(tensor)
            origins |= dict.fromkeys(builder.nodes[len(origins) :], node)
        builder.layer = "stream"
        outputs = [replace(port, tensor=self._whole(port.tensor)) for port in graph.outputs]
        own_states = [replace(state, after=self._whole(state.after)) for state in graph.states]
        for tensor in list(self.open_states):
            self._close_state(tensor)
        streamed = builder.finish(inputs, outputs, own_states + self.states, graph.notes)
        carried = dict.fromkeys(node.name for node in self.timelines.carried)
        working = [node for node in graph.nodes if not isinstance(node.op, _MOVES)]
        whole = [node for node in working if self._runs_whole(node)]
        reusing = {node.name for node in set(working).difference(whole)}
        names = (f"part of {node.name}" if node.name in reusing else node.name for node in whole)
        recomputed = tuple(dict.fromkeys(names))
        reuses_nothing = len(whole) == len(working)
        return Streamed(streamed, origins, recomputed, tuple(carried), reuses_nothing)

    def _port(self, port: Port) -> Port:
        tensor, timeline = port.tensor, self.timelines.of[port.tensor]
        axis, newest = timeline.axis, range(timeline.reusable.stop, timeline.steady.stop)
        hop = replace(tensor, shape=with_length(tensor.shape, axis, len(newest)))
        self._open_state(tensor)
        self.pieces[tensor].add(newest, hop)
        if port.gain is None or port.offset is None:
            return replace(port, tensor=hop)
        scales = np.broadcast_arrays(port.gain, port.offset, np.empty(tensor.shape))[:2]
        assert all(repeats(each, axis, 1) for each in scales), "the scales change with time"
        gain, offset = (each.take([0], axis) for each in scales)
        return replace(port, tensor=hop, gain=gain, offset=offset)

    def _node(self, node: Node) -> None:
        for tensor in node.outputs:
            self._open_state(tensor)
        if node in self.timelines.carried:
            self._carry(node)
        elif mapping := self.timelines.maps.get(node):
            for part in self.schedule.parts[node]:
                inputs = [
                    self._whole(x) if at is None else self._some(x, mapping.axis, at)
                    for x, at in zip(node.inputs, part.reads, strict=True)
                    if at is None or len(at)
                ]
                made = self.builder.add(part.op, *inputs, to=(node.output.dtype, node.output.quant))
                self.pieces[node.output].add(part.makes, made)
        else:
            self.builder.nodes.append(replace(node, inputs=tuple(map(self._whole, node.inputs))))

    def _carry(self, node: Node) -> None:
        """The loop takes the new steps from its kept state. Any later steps, which padding reaches,
        follow on from there but leave no trace in the state."""
        op, steps = node.op, self.timelines.carried[node]
        assert isinstance(op, ops.Scan)
        firsts, sequences = node.inputs[: op.carries], node.inputs[op.carries :]
        carries = before = [replace(first, name=node.name, data=None) for first in firsts]
        newest = range(steps.reusable.stop, steps.steady.stop)
        for run in filter(None, (newest, range(newest.stop, sequences[0].shape[0]))):
            made = self.builder.scan(op, *carries, *(self._some(x, 0, run) for x in sequences))
            carries = list(made[: op.carries])
            for whole, piece in zip(node.outputs[op.carries :], made[op.carries :], strict=True):
                self.pieces[whole].add(run, piece)
            if run is newest:
                initial = (np.asarray(first.data) for first in firsts)
                self.states += map(State, before, carries, initial)
        self.renamed.update(zip(node.outputs, carries, strict=False))

    def _whole(self, tensor: Tensor) -> Tensor:
        if tensor not in self.pieces:
            return self.renamed.get(tensor, tensor)
        pieces = self.pieces[tensor]
        return pieces.gather(self.builder, range(tensor.shape[pieces.axis]))

    def _some(self, tensor: Tensor, axis: int, positions: Array | range) -> Tensor:
        if self.timelines.along(tensor, axis):
            return self.pieces[tensor].gather(self.builder, positions)
        whole = Pieces(axis)
        whole.add(range(tensor.shape[axis]), self._whole(tensor))
        return whole.gather(self.builder, positions)

    def _open_state(self, tensor: Tensor) -> None:
        """The state has a first axis for the calls of a period, with the oldest first."""
        if not (kept := self.schedule.kept.get(tensor)):
            return
        timeline = self.timelines.of[tensor]
        silent = kept.start + np.arange(len(kept)) % timeline.shift  # all its shifts are alike
        initial = self.in_silence[tensor].take(silent, timeline.axis)
        shape = initial.shape
        if timeline.period > 1:
            initial = np.stack([initial] * timeline.period)
        before = oldest = replace(tensor, shape=initial.shape)
        if timeline.period > 1:
            oldest = self.builder.reshape(self.builder.slice(before, 0, range(1)), shape)
        self.pieces[tensor].add(kept, oldest)
        self.open_states[tensor] = before, initial

    def _close_state(self, tensor: Tensor) -> None:
        """Once nothing else reads the old state, so that the new one can take its place."""
        builder, timeline, kept = (
            self.builder,
            self.timelines.of[tensor],
            self.schedule.kept[tensor],
        )
        before, initial = self.open_states.pop(tensor)
        later = range(kept.start + timeline.shift, kept.stop + timeline.shift)
        after = self.pieces[tensor].gather(builder, later)
        if timeline.period > 1:
            younger = builder.slice(before, 0, range(1, timeline.period))
            after = builder.add(ops.Concat(0), younger, builder.reshape(after, (1, *after.shape)))
        self.states.append(State(before, after, initial))

    def _runs_whole(self, node: Node) -> bool:
        if node not in self.timelines.maps:
            return node not in self.timelines.carried
        made = sum(len(part.makes) for part in self.schedule.parts[node])
        return made >= node.output.shape[self.timelines.of[node.output].axis]


def _in_silence(graph: Graph, tensors: set[Tensor]) -> dict[Tensor, Array]:
    """These tensors' raw values for a window of real zeros."""
    found: dict[Tensor, Array] = {}

    def observe(tensor: Tensor, values: Array) -> None:
        if tensor in tensors:
            found[tensor] = np.array(values[0], tensor.dtype)

    silence = [port.to_raw(np.zeros((1, *port.tensor.shape), np.float32)) for port in graph.inputs]
    if tensors.issubset(graph.sources):  # nothing need run
        for port, values in zip(graph.inputs, silence, strict=True):
            observe(port.tensor, values)
    else:
        ops.evaluate(graph, silence, observe=observe)
    return found

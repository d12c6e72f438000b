"""Paths from weights to weights through ops that commute with a positive gain on each channel."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from nnmcu.ir.graph import FLOAT32, Graph, Node, Tensor
from nnmcu.ops import (
    NO_CLAMP,
    RELU,
    Binary,
    Clamped,
    Conv,
    Convert,
    Depthwise,
    Pad,
    Pool,
    Reduce,
    Reshape,
    Scan,
    Slice,
    Take,
    Transpose,
    all_nodes,
)
from nnmcu.ops.window import NO_PADDING
from nnmcu.quantize.features import Entry
from nnmcu.quantize.walk import across_loop, all_tensors, connected, weighted, weighted_layers


@dataclass
class Path:
    """Tensors that share their gains. Element i of a last axis is in channel i % channels."""

    tensors: list[Tensor]
    writers: list[Node] = field(default_factory=list)  # with weights, as are the readers
    readers: list[Node] = field(default_factory=list)
    between: list[Node] = field(default_factory=list)
    entry: Entry | None = None  # the input of the model that writes to it

    @property
    def channels(self) -> int:
        return min(tensor.shape[-1] for tensor in self.tensors)

    @property
    def can_shift(self) -> bool:
        """Whether a constant can be taken from each channel, and given back through the biases."""
        moves = Reshape | Transpose | Slice | Take | Scan
        padded = any(
            isinstance(node.op, Conv | Depthwise) and node.op.window.padding != NO_PADDING
            for node in self.readers
        )
        return (
            bool(self.entry) and not padded and all(isinstance(n.op, moves) for n in self.between)
        )


def find_paths(graph: Graph) -> list[Path]:
    """Those whose gains are free: every use of every tensor passes them on or takes them up."""
    entries = [Entry.of(graph, port) for port in graph.inputs]
    entering = {node for entry in entries for node in entry.moves}
    links = {node: _links(node) for node in all_nodes(graph) if node not in entering}
    every = [link for each in links.values() for link in each]
    paths = [Path(tensors) for tensors in connected(all_tensors(graph), every)]
    path_of = {tensor: path for path in paths for tensor in path.tensors}
    fixed = {*graph.results, *(state.before for state in graph.states)}
    unshared = {nodes[0] for nodes in weighted_layers(graph) if len(nodes) == 1}
    for node, own in links.items():
        linked = [tensor for link in own for tensor in link]
        if node in unshared and weighted(node).clamp in (NO_CLAMP, RELU):
            path_of[node.output].writers.append(node)
            linked.append(node.output)
        if node in unshared:
            path_of[node.inputs[0]].readers.append(node)
            linked.append(node.inputs[0])
        for link in own:
            path_of[link[0]].between.append(node)
        touched = list(node.inputs + node.outputs)
        if isinstance(node.op, Scan):
            touched += node.op.body.sources + node.op.body.results
        fixed.update(each for each in touched if touched.count(each) > linked.count(each))
    for entry in entries:
        if path_of[entry.tensor].entry or entry.port.fed_by is not None:
            fixed.add(entry.tensor)
        path_of[entry.tensor].entry = entry

    def is_free(path: Path) -> bool:
        plain = all(t.shape and t.data is None and t.dtype == FLOAT32 for t in path.tensors)
        if not (plain and path.readers and fixed.isdisjoint(path.tensors)):
            return False
        lengths = np.array([tensor.shape[-1] for tensor in path.tensors])
        return bool(lengths.min() > 1 and not np.any(lengths % lengths.min()))

    return list(filter(is_free, paths))


def _links(node: Node) -> list[Sequence[Tensor]]:
    """The node's tensors that pass a gain on to each other."""
    op, source = node.op, node.inputs[0]
    last = len(source.shape) - 1
    if isinstance(op, Scan):
        return list(across_loop(node)[op.carries : len(node.inputs)])
    if (isinstance(op, Clamped) and op.clamp not in (NO_CLAMP, RELU)) or last < 0:
        return []
    if isinstance(op, Binary) and op.kind in ("add", "sub", "max", "min"):
        alike = node.inputs[1].shape[-1] == source.shape[-1]
        return [node.inputs + node.outputs] if alike else []
    passes = (
        isinstance(op, Reshape | Pool | Convert)
        or (isinstance(op, Binary) and op.kind == "prelu" and source.shape == node.output.shape)
        or (isinstance(op, Reduce) and op.kind != "prod" and last not in op.axes)
        or (isinstance(op, Transpose) and op.order[-1] == last)
        or (isinstance(op, Slice) and op.ranges[-1] == range(source.shape[-1]))
        or (isinstance(op, Take) and op.axis != last)
        or (isinstance(op, Pad) and op.value == 0 and op.amounts[-1] == (0, 0))
    )
    return [(source, node.output)] if passes else []

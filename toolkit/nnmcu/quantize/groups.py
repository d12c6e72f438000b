"""Which tensors share one type and scale, and which of them lie on a recurrence."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from nnmcu.ir.graph import FLOAT32, Graph, Node, Tensor
from nnmcu.ops import (
    NO_CLAMP,
    Compare,
    Convert,
    Gather,
    Pool,
    Reduce,
    Scan,
    Selecting,
    Weighted,
    all_nodes,
    is_decision,
)
from nnmcu.quantize.walk import across_loop, all_tensors, connected, weighted_layers


@dataclass(eq=False)
class Group:
    """Tensors between which values only move."""

    tensors: list[Tensor]
    writers: list[Node] = field(default_factory=list)  # the nodes that compute the values
    readers: list[tuple[Node, Tensor]] = field(default_factory=list)  # and that compute with them
    inputs: list[Tensor] = field(default_factory=list)  # those that are the model's inputs
    outputs: list[Tensor] = field(default_factory=list)
    exact: bool = False  # the least error could change a decision, so it stays float
    recurrent: bool = False  # its errors are fed back, so it has 16 bits or more
    chosen_bits: int | None = None  # a width that is not searched for: 8, 16, or 32 for float

    @property
    def uses(self) -> list[tuple[Node | None, Tensor]]:
        """The readers, and None for each output of the model."""
        return [*self.readers, *((None, tensor) for tensor in self.outputs)]


def find_groups(graph: Graph) -> dict[Tensor, Group]:
    tensors = all_tensors(graph)
    found = [Group(each) for each in connected(tensors, _ties(graph))]
    groups = {tensor: group for group in found for tensor in group.tensors}
    for port in graph.inputs:
        groups[port.tensor].inputs.append(port.tensor)
    for port in graph.outputs:
        groups[port.tensor].outputs.append(port.tensor)
    for node in all_nodes(graph):
        if not _keeps_scale(node):
            groups[node.output].writers.append(node)
        if not _keeps_scale(node) or (isinstance(node.op, Pool) and node.op.kind == "average"):
            for tensor in node.inputs:
                groups[tensor].readers.append((node, tensor))
        if isinstance(node.op, Gather):  # any row may be wanted, whichever the samples name
            groups[node.output].readers.append((node, node.inputs[0]))
    for node in _recurrent_nodes(graph, _fed_back(graph)):
        if not (_keeps_scale(node) or is_copy(node)):
            for tensor in node.outputs if isinstance(node.op, Weighted) else node.inputs:
                groups[tensor].recurrent = True
            groups[node.output].recurrent = True
    for tensor in _decisive(graph):
        groups[tensor].exact = True
    return groups


def _decisive(graph: Graph) -> Iterator[Tensor]:
    """Floats that are truncated to indices, that a tree or the like decides on, or that are tested
    for equality with a constant such as a mask value. Zero needs no care, as it is always exact."""
    for node in all_nodes(graph):
        op = node.op
        if isinstance(op, Convert) and node.output.dtype != FLOAT32 and not node.output.quant:
            yield node.inputs[0]
        elif is_decision(op):
            yield from node.inputs + node.outputs
        elif isinstance(op, Compare) and op.relation in ("==", "!="):
            constants = [tensor.data for tensor in node.inputs if tensor.data is not None]
            yield from node.inputs if any(map(np.any, constants)) else ()


def is_copy(node: Node) -> bool:
    floats = node.inputs[0].dtype == node.output.dtype == FLOAT32
    return isinstance(node.op, Convert) and node.op.clamp == NO_CLAMP and floats


def _keeps_scale(node: Node) -> bool:
    if isinstance(node.op, Reduce):
        return node.op.kind in ("max", "min")
    return isinstance(node.op, Selecting | Scan | Gather)


def _ties(graph: Graph) -> Iterator[Sequence[Tensor]]:
    yield from _fed_back(graph)
    for node in filter(_keeps_scale, all_nodes(graph)):
        if isinstance(node.op, Scan):
            yield from across_loop(node) + _carried(node.op)
        else:
            yield node.outputs + (node.inputs[:1] if isinstance(node.op, Gather) else node.inputs)
    for nodes in weighted_layers(graph):  # with equal scales, they can share their constants
        yield [node.inputs[0] for node in nodes]
        yield [node.output for node in nodes]


def _carried(op: Scan) -> list[tuple[Tensor, Tensor]]:
    return list(zip(op.body.sources[: op.carries], op.body.results, strict=False))


def _fed_back(graph: Graph) -> list[tuple[Tensor, Tensor]]:
    """The two ends of each state, whether the model keeps it or the caller does."""
    pairs = [(state.before, state.after) for state in graph.states]
    pairs += [(graph.inputs[n].tensor, graph.outputs[m].tensor) for n, m in graph.feedback.items()]
    return pairs


def _recurrent_nodes(graph: Graph, cycles: list[tuple[Tensor, Tensor]]) -> Iterator[Node]:
    """The nodes on a path from a value to the one that will replace it."""
    for before, after in cycles:
        reached, needed = {before}, {after}
        for node in graph.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(node.outputs)
        for node in reversed(graph.nodes):
            if not needed.isdisjoint(node.outputs) and node.output in reached:
                needed.update(node.inputs)
                yield node
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            yield from _recurrent_nodes(node.op.body, _carried(node.op))

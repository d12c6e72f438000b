"""Inputs with a scale for each feature, which the caller applies before it quantises."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Port, Tensor
from nnmcu.ops import NO_CLAMP, Binary, Reshape, Transpose


@dataclass(frozen=True)
class Entry:
    """An input, followed through the changes of layout that come before any other use of it."""

    port: Port
    moves: list[Node]
    tensor: Tensor

    @staticmethod
    def of(graph: Graph, port: Port) -> Entry:
        moves, tensor = [], port.tensor
        while (node := _sole_reader(graph, tensor)) and isinstance(node.op, Reshape | Transpose):
            moves.append(node)
            tensor = node.output
        return Entry(port, moves, tensor)

    def scaled(self, gain: Array, offset: Array) -> Port:
        """The port that puts `x * gain + offset` in place of x. Both broadcast against `tensor`."""
        port = self.port
        gain, offset = self._at_port(gain), self._at_port(offset)
        if port.gain is not None and port.offset is not None:
            gain, offset = port.gain * gain, port.offset * gain + offset
        gain, offset = (each.astype(np.float32) for each in np.broadcast_arrays(gain, offset))
        return replace(port, gain=gain, offset=offset)

    def _at_port(self, values: Array) -> Array:
        """The values in the port's layout, with length 1 on the axes along which they are equal."""
        source = self.port.tensor
        positions = np.arange(source.size).reshape(1, *source.shape)
        for node in self.moves:
            positions = node.op.real(positions)
        moved = np.empty(source.shape)
        moved.flat[positions.ravel()] = np.broadcast_to(values, self.tensor.shape).ravel()
        for axis in range(moved.ndim):
            if np.all(moved == (first := moved.take([0], axis))):
                moved = first
        return moved


def absorb_normalization(graph: Graph) -> Graph:
    """Move into its port any arithmetic with per-feature constants that an input starts with.

    It then happens before the input is rounded, so small features survive beside large ones.
    """
    for index in range(len(graph.inputs)):
        while absorbed := _absorb_one(graph, graph.inputs[index]):
            graph = absorbed
    return graph


def _absorb_one(graph: Graph, port: Port) -> Graph | None:
    entry = Entry.of(graph, port)
    node = _sole_reader(graph, entry.tensor)
    if port.fed_by is not None:  # its raw values come straight from an output
        return None
    if not (node and node.output.shape == entry.tensor.shape and (line := _affine(node))):
        return None
    view = replace(node, op=Reshape(node.output.shape), inputs=(entry.tensor,))
    inputs = tuple(entry.scaled(*line) if each is port else each for each in graph.inputs)
    nodes = tuple(view if each is node else each for each in graph.nodes)
    return replace(graph, inputs=inputs, nodes=nodes)


def _affine(node: Node) -> tuple[Array, Array] | None:
    """The node's gain and offset, if it has them and they differ between features."""
    if not isinstance(node.op, Binary) or node.op.clamp != NO_CLAMP:
        return None
    first, second = (tensor.data for tensor in node.inputs)
    constant = second if first is None else first
    if constant is None or not np.isfinite(constant).all() or np.ptp(constant) == 0:
        return None
    zero, one = np.zeros(()), np.ones(())
    lines = {
        "add": (one, constant),
        "sub": (one, -constant) if first is None else (-one, constant),
        "mul": (constant, zero),
    }
    if node.op.kind == "div" and first is None and constant.all():
        return 1 / constant, zero
    return lines.get(node.op.kind)


def _sole_reader(graph: Graph, tensor: Tensor) -> Node | None:
    readers = [node for node in graph.nodes for each in node.inputs if each is tensor]
    return readers[0] if len(readers) == 1 and tensor not in graph.results else None

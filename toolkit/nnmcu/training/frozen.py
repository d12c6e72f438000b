"""Cutting a model into its frozen start, which keeps its precision, and a rest in float32."""

from collections.abc import Collection
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import FLOAT32, Graph, Node, Op, Port, State, Tensor
from nnmcu.ops import Builder, Scan, Weighted

_INTEGER_CONSTANTS = ("rescale", "rescales", "curve", "exponentials")


@dataclass(frozen=True)
class Cut:
    """Two graphs in series. The outputs of the first are the inputs of the second."""

    frozen: Graph  # it depends on no trained layer
    rest: Graph


def cut(graph: Graph, layers: Collection[str]) -> Cut:
    varying: set[Tensor] = set()
    while True:
        rest = []
        for node in graph.nodes:
            names = (each.name for each in ops.all_nodes(Graph((), (), (node,))))
            if not varying.isdisjoint(node.inputs) or any(name in layers for name in names):
                rest.append(node)
                varying.update(node.outputs)
        states = [state for state in graph.states if state.after in varying]
        if all(state.before in varying for state in states):
            break
        varying.update(state.before for state in states)
    read = [*(x for node in rest for x in node.inputs), *(port.tensor for port in graph.outputs)]
    between = dict.fromkeys(x for x in read if x not in varying and x.data is None)
    ports = tuple(Port(x.name, x) for x in between)
    frozen = replace(
        graph,
        inputs=tuple(replace(port, fed_by=None) for port in graph.inputs),
        outputs=ports,
        nodes=tuple(node for node in graph.nodes if varying.isdisjoint(node.outputs)),
        states=tuple(state for state in graph.states if state not in states),
    )
    return Cut(frozen, Graph(ports, graph.outputs, tuple(rest), tuple(states)))


def joined(frozen: Graph, rest: Graph) -> Graph:
    """The two in series, with a conversion wherever the first gives integers for floats."""
    builder = Builder()
    builder.nodes = list(frozen.nodes)
    for given, taken in zip(frozen.outputs, rest.inputs, strict=True):
        op = ops.Convert() if given.tensor.quant else ops.Reshape(given.tensor.shape)
        builder.nodes.append(Node(taken.name, op, (given.tensor,), (taken.tensor,)))
    nodes = (*builder.nodes, *rest.nodes)
    return replace(frozen, outputs=rest.outputs, nodes=nodes, states=frozen.states + rest.states)


def in_float(graph: Graph) -> Graph:
    """The same arithmetic with new tensors, on the real values that quantised ones stand for."""
    new: dict[Tensor, Tensor] = {}

    def real(x: Tensor) -> Tensor:
        if x not in new:
            data = None if x.data is None else x.to_real(x.data)
            new[x] = Tensor(x.name, x.shape, FLOAT32 if x.quant else x.dtype, None, data)
        return new[x]

    inputs, outputs = (
        tuple(replace(port, tensor=real(port.tensor)) for port in side)
        for side in (graph.inputs, graph.outputs)
    )
    nodes = tuple(
        Node(
            node.name, _float_op(node), *(tuple(map(real, x)) for x in (node.inputs, node.outputs))
        )
        for node in graph.nodes
    )
    states = (
        State(real(s.before), real(s.after), s.before.to_real(s.initial)) for s in graph.states
    )
    return Graph(inputs, outputs, nodes, tuple(states))


def _float_op(node: Node) -> Op:
    op: Any = node.op
    if isinstance(op, Scan):
        return replace(op, body=in_float(op.body))
    if isinstance(op, ops.Table) and op.function is np.asarray:  # it only changes the scale
        op = ops.Convert()
    if isinstance(op, Weighted):
        op = op.dequantized()
        op = replace(op, weights=op.weights.astype(np.float32, copy=False))
    output = node.output
    if isinstance(op, ops.Clamped) and output.quant and output.zero_point == output.limits[0]:
        op = replace(op, clamp=(max(op.clamp[0], 0.0), op.clamp[1]))  # its range may be its ReLU
    assert is_dataclass(op) and isinstance(op, Op)
    return replace(op, **{f.name: None for f in fields(op) if f.name in _INTEGER_CONSTANTS})

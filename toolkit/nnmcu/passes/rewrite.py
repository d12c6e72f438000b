"""Turning a local rule into a pass: one sweep, in which each node sees rewritten producers."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Op, Shape, Tensor
from nnmcu.ops import Builder, Reshape, Scan, Weighted, prune

AnOp = TypeVar("AnOp", bound=Op)
Pass = Callable[[Graph], Graph]
Rule = Callable[["Rewriter", Node, Any], Tensor | Sequence[Tensor] | None]


@dataclass(frozen=True)
class Found(Generic[AnOp]):
    """A node that a rule looked for, with its op under the type that was asked for."""

    node: Node
    op: AnOp

    @property
    def x(self) -> Tensor:
        return self.node.inputs[0]


class Rewriter(Builder):
    """Builds the new graph. Rules add nodes and change none, so a producer that they replace
    stays for its other readers, if it has any."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.producers: dict[Tensor, Node] = {}
        self.positions: dict[Tensor, int] = {}
        self.uses = Counter([*graph.results, *(x for node in graph.nodes for x in node.inputs)])
        self.shared_weights = shared_weights(graph)

    def source(self, x: Tensor, kind: type[AnOp]) -> Found[AnOp] | None:
        """The producer of `x`, if it is of this kind."""
        node = self.producers.get(x)
        return Found(node, node.op) if node and isinstance(node.op, kind) else None

    def sole_source(self, x: Tensor, kind: type[AnOp]) -> Found[AnOp] | None:
        """Likewise, if nothing else reads `x`."""
        return self.source(x, kind) if self.uses[x] <= 1 else None

    def before_reshape(self, x: Tensor) -> Tensor:
        view = self.sole_source(x, Reshape)
        return view.x if view else x

    def instead(self, node: Node, op: Op, *inputs: Tensor) -> Tensor:
        """An op with the node's name, and its output's type and scale."""
        self.layer = node.name
        return self.add(op, *inputs, to=(node.output.dtype, node.output.quant))

    def keep(self, node: Node) -> tuple[Tensor, ...]:
        return self._append(node)

    def _append(self, node: Node) -> tuple[Tensor, ...]:
        self.producers.update(dict.fromkeys(node.outputs, node))
        self.positions.update(dict.fromkeys(node.outputs, len(self.nodes)))
        return super()._append(node)


def rule(*kinds: type[Op]) -> Callable[[Rule], Pass]:
    """A pass from a function that, for a node of these kinds, gives new outputs or None."""

    def as_pass(function: Rule) -> Pass:
        @functools.wraps(function)
        def sweep(graph: Graph) -> Graph:
            if not any(isinstance(node.op, kinds) for node in graph.nodes):
                return graph
            at, new = Rewriter(graph), dict[Tensor, Tensor]()
            for node in graph.nodes:
                inputs = tuple(new.get(x, x) for x in node.inputs)
                if inputs != node.inputs:
                    node = replace(node, inputs=inputs)
                at.layer = node.name
                made = function(at, node, node.op) if isinstance(node.op, kinds) else None
                outputs = [made] if isinstance(made, Tensor) else made or at.keep(node)
                for old, output in zip(node.outputs, outputs, strict=True):
                    if output is not old:
                        new[old] = output
                        at.uses[output] += at.uses[old]
            return rebuilt(graph, at.nodes, new)

        return sweep

    return as_pass


def in_loops_too(graph: Graph, *passes: Pass) -> Graph:
    """The passes in order, on the body of every loop and then on the graph itself."""

    def inside(node: Node) -> Node:
        if not isinstance(node.op, Scan):
            return node
        return replace(node, op=replace(node.op, body=in_loops_too(node.op.body, *passes)))

    graph = replace(graph, nodes=tuple(map(inside, graph.nodes)))
    for each in passes:
        graph = prune(each(graph))
    return graph


def map_ops(graph: Graph, change: Callable[[Node], Op]) -> Graph:
    """The graph with other ops between the same tensors, in the bodies of loops too."""

    def changed(node: Node) -> Node:
        if isinstance(node.op, Scan):
            return replace(node, op=replace(node.op, body=map_ops(node.op.body, change)))
        return replace(node, op=change(node))

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))


def rebuilt(graph: Graph, nodes: Sequence[Node], new: dict[Tensor, Tensor]) -> Graph:
    """The graph with these nodes, whose results are the tensors that took the old ones' place."""
    outputs = (replace(port, tensor=new.get(port.tensor, port.tensor)) for port in graph.outputs)
    states = (replace(state, after=new.get(state.after, state.after)) for state in graph.states)
    return replace(graph, nodes=tuple(nodes), outputs=tuple(outputs), states=tuple(states))


def shared_weights(graph: Graph) -> set[int]:
    """The identities of the arrays that several layers use. A changed copy would cost flash."""
    counts = Counter(id(node.op.weights) for node in graph.nodes if isinstance(node.op, Weighted))
    return {identity for identity, count in counts.items() if count > 1}


def respread(values: Array, old: Shape, new: Shape) -> Array:
    """Values that broadcast to `old`, as the smallest array that broadcasts alike to `new`."""
    if values.size == 1:
        return values.reshape([1] * len(new))
    values = np.broadcast_to(values, old).reshape(new)
    for axis in range(len(new)):
        first = values.take([0], axis)
        values = first if (values == first).all() else values
    return values

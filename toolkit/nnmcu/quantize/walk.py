"""Walking over graphs, the bodies of their loops included."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from nnmcu.ir.graph import Graph, Node, Op, Tensor
from nnmcu.ops import Builder, Scan, Weighted, all_nodes, prune

T = TypeVar("T")


def all_tensors(graph: Graph) -> list[Tensor]:
    found = list(graph.sources)
    for node in all_nodes(graph):
        inner = node.op.body.sources + node.op.body.results if isinstance(node.op, Scan) else []
        found += [*inner, *node.inputs, *node.outputs]
    return list(dict.fromkeys(found + graph.results))


def map_ops(graph: Graph, change: Callable[[Node], Op]) -> Graph:
    """The graph with other ops between the same tensors."""

    def changed(node: Node) -> Node:
        if isinstance(node.op, Scan):
            return replace(node, op=replace(node.op, body=map_ops(node.op.body, change)))
        return replace(node, op=change(node))

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))


def rewrite(graph: Graph, rule: Callable[[Builder, Node], Tensor | None]) -> Graph:
    """The rule may replace a node by adding others, the last of which gives the same result.

    Each node also gets constants of its own, so that a shared one does not tie two scales.
    """
    builder = Builder()
    for node in graph.nodes:
        builder.layer = node.name
        node = replace(node, inputs=tuple(x if x.data is None else replace(x) for x in node.inputs))
        if isinstance(node.op, Scan):
            node = replace(node, op=replace(node.op, body=rewrite(node.op.body, rule)))
        elif rule(builder, node):
            node = replace(builder.nodes.pop(), outputs=node.outputs)
        builder.nodes.append(node)
    return prune(replace(graph, nodes=tuple(builder.nodes)))


def across_loop(node: Node) -> list[tuple[Tensor, Tensor]]:
    """Each of a loop's tensors, with the one that stands for it in the body."""
    assert isinstance(node.op, Scan)
    inner = node.op.body.sources + node.op.body.results
    return list(zip(node.inputs + node.outputs, inner, strict=True))


def weighted(node: Node) -> Weighted:
    assert isinstance(node.op, Weighted)
    return node.op


def weighted_layers(graph: Graph) -> list[list[Node]]:
    """Nodes with weights. Those that have the same ones, as unrolled steps do, are together."""
    layers: dict[object, list[Node]] = {}
    for node in all_nodes(graph):
        if isinstance(op := node.op, Weighted):
            key = (type(op), op.weights.shape, op.weights.tobytes(), op.bias.tobytes())
            layers.setdefault(key, []).append(node)
    return list(layers.values())


def connected(items: Sequence[T], links: Iterable[Sequence[T]]) -> list[list[T]]:
    """The items, in sets that the links join. The order depends on nothing but the arguments."""
    sets = {item: [item] for item in items}
    for link in links:
        for item in link[1:]:
            small, large = sorted((sets[link[0]], sets[item]), key=len)
            if small is not large:
                large += small
                sets.update(dict.fromkeys(small, large))
    return list({id(each): each for each in sets.values()}.values())

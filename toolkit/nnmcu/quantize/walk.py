"""Questions about a graph's structure, the bodies of their loops included."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.ops import Scan, Weighted, all_nodes

T = TypeVar("T")


def all_tensors(graph: Graph) -> list[Tensor]:
    found = list(graph.sources)
    for node in all_nodes(graph):
        inner = node.op.body.sources + node.op.body.results if isinstance(node.op, Scan) else []
        found += [*inner, *node.inputs, *node.outputs]
    return list(dict.fromkeys(found + graph.results))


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


def ancestors(graph: Graph, tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors, and all from which they are computed within one run."""
    found = set(tensors)
    for node in reversed(graph.nodes):
        inner = all_tensors(node.op.body) if isinstance(node.op, Scan) else []
        if not found.isdisjoint([*node.outputs, *inner]):
            found.update(node.inputs, inner)
    return found

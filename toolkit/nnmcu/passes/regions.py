"""Parts of a graph that are functions of one tensor, and so can be studied by running them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from nnmcu.ir.graph import Array, Node, Tensor
from nnmcu.ops import evaluate_node
from nnmcu.passes.rewrite import Rewriter

_MOST_NODES = 24


@dataclass(frozen=True)
class Region:
    """Nodes that compute their last output from `root` and constants alone."""

    root: Tensor
    nodes: tuple[Node, ...]  # in an order in which they can run

    @property
    def constants(self) -> list[Array]:
        return [x.data for node in self.nodes for x in node.inputs if x.data is not None]

    def __call__(self, values: Array, real: bool = False) -> Array:
        """The last node's output, for values of any shape that the constants broadcast to."""
        known = {self.root: values}
        for node in self.nodes:
            inputs = [
                known[x] if x.data is None else (x.to_real(x.data) if real else x.data).ravel()
                for x in node.inputs
            ]
            known[node.output] = evaluate_node(node, inputs, real=real)[0]
        return known[self.nodes[-1].output]


def regions(at: Rewriter, last: Node, accepts: Callable[[Node], bool]) -> Iterator[Region]:
    """Ever larger regions of accepted nodes that end in `last`."""
    nodes: list[Node] = []
    entries: set[Tensor] = set()
    node: Node | None = last
    while node and accepts(node) and len(nodes) < _MOST_NODES:
        nodes.insert(0, node)
        entries = entries - {node.output} | {x for x in node.inputs if x.data is None}
        if not entries:
            return
        latest = max(entries, key=lambda x: at.positions.get(x, -1))
        if len(entries) == 1:
            yield Region(latest, tuple(nodes))
        node = at.producers.get(latest)

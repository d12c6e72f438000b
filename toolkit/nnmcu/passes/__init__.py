"""Rewrites that make a graph cheaper: exactly for integers, and within rounding for floats."""

from collections.abc import Callable
from dataclasses import replace

from nnmcu.ir.graph import Graph, Node
from nnmcu.ops import Scan, prune, verify

PASSES: list[Callable[[Graph], Graph]] = []


def optimize(graph: Graph) -> Graph:
    """Apply the passes in order, inside loops too, until none changes anything."""
    while True:
        before = graph.nodes
        for rewrite in (_optimize_loops, *PASSES):
            rewritten = rewrite(graph)
            if (rewritten.nodes, rewritten.results) != (graph.nodes, graph.results):
                graph = verify(prune(rewritten))
        if graph.nodes == before:
            return graph


def _optimize_loops(graph: Graph) -> Graph:
    def inside(node: Node) -> Node:
        if not isinstance(node.op, Scan):
            return node
        body = optimize(node.op.body)
        return node if body is node.op.body else replace(node, op=replace(node.op, body=body))

    return replace(graph, nodes=tuple(map(inside, graph.nodes)))

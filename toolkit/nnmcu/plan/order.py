"""Another order for a graph's nodes, in which large tensors are freed sooner."""

from dataclasses import replace

from nnmcu.ir.graph import Graph
from nnmcu.ops import Weighted


def shrinking_first(graph: Graph) -> Graph | None:
    """Moves each layer that is the last to read a tensor, and makes a smaller one of it, up to the
    reader before it. None if there is no such layer to move.

    The usual case is the shortcut of a residual block. Files have it after the main branch, which
    then runs with the block's whole input still in RAM.
    """
    nodes, readers = list(graph.nodes), graph.readers()
    for node in graph.nodes:
        if not isinstance(node.op, Weighted) or len(node.inputs) > 1:
            continue
        source = node.inputs[0]
        *others, last = readers[source]
        shrinks = node.output.nbytes < source.nbytes and source not in graph.results
        if others and last is node and shrinks:
            nodes.remove(node)
            nodes.insert(max(map(nodes.index, others)) + 1, node)
    return None if nodes == list(graph.nodes) else replace(graph, nodes=tuple(nodes))

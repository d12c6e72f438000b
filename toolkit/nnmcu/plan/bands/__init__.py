"""Running a chain of layers a few rows at a time, so that the tensors within it never lie whole.

This is a rewrite of the graph. Each layer becomes one node for each band of its output rows. The
rows that a later band still needs are kept by a Slice and joined to the new ones by a Concat,
which the planner turns into a line buffer. No row is computed twice, and kernels need not know.
"""

from dataclasses import replace

from nnmcu.ir.graph import Graph, Node
from nnmcu.ops import prune, verify
from nnmcu.plan.bands.chains import choose_chains
from nnmcu.plan.bands.pipeline import Pipeline
from nnmcu.plan.bands.sums import with_plain_sums


def in_bands(
    graph: Graph, bands: int, target_bytes: int = 0
) -> tuple[Graph, dict[Node, Node]] | None:
    """The graph with a peak of RAM as near the target as can be, or None if no chain lowers it.

    It comes with the original node of each new one.
    """
    graph, origins = with_plain_sums(graph)
    chains = choose_chains(graph, bands, target_bytes)
    if not chains:
        return None
    readers, results, nodes = graph.readers(), set(graph.results), list(graph.nodes)
    for chain in reversed(chains):
        members = nodes[chain.start : chain.stop]
        made = (node.output for node in members)
        shared = {t for t in made if t in results or not set(readers[t]) <= set(members)}
        parts = Pipeline(members, shared, bands).run()
        nodes[chain.start : chain.stop] = parts
        origins |= {part: origins.get(whole, whole) for part, whole in parts.items()}
    pruned = prune(replace(graph, nodes=tuple(nodes)))  # a stride may pass over whole bands
    return verify(pruned), origins

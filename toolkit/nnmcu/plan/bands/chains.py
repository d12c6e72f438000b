"""Choosing which runs of nodes to cut into bands."""

import math

from nnmcu.ir.graph import Graph
from nnmcu.plan.bands.rows import reduces_rows, row_count, row_reach

_LONGEST_CHAIN = 24
_WORTHWHILE = 0.9  # of the unbanded peak
_NEAR_ENOUGH = 1.05  # times the lowest peak, for which fewer nodes may be banded


def choose_chains(graph: Graph, bands: int, target_bytes: int) -> list[range]:
    """The fewest nodes that reach the target, or else the lowest peak that any choice reaches."""
    between = _bytes_between(graph)
    options = _options(graph, bands, between)
    lowest = _lowest_peak(options)
    if lowest >= _WORTHWHILE * max(between):
        return []
    enough = max(_NEAR_ENOUGH * lowest, target_bytes)
    best: list[tuple[float, list[range]]] = [(0, [])]
    for stop, peaks in enumerate(options, 1):
        ways = []
        for start in (start for start, peak in peaks.items() if peak <= enough):
            (nodes, chains), chain = best[start], range(start, stop)
            ways.append((nodes + len(chain), [*chains, chain]) if len(chain) > 1 else best[start])
        best.append(min(ways, key=lambda way: way[0], default=(math.inf, [])))
    return best[-1][1]


def least_peak_bytes(graph: Graph, bands: int) -> int:
    """Roughly, the RAM that the tensors need with the best choice of chains."""
    return int(_lowest_peak(_options(graph, bands, _bytes_between(graph))))


def _lowest_peak(options: list[dict[int, float]]) -> float:
    lowest = [0.0]
    for peaks in options:
        lowest.append(min(max(lowest[start], peak) for start, peak in peaks.items()))
    return lowest[-1]


def _bytes_between(graph: Graph) -> list[int]:
    """What is live just before each node, and after the last."""
    born = dict.fromkeys(graph.sources, -1)
    born |= {tensor: n for n, node in enumerate(graph.nodes) for tensor in node.outputs}
    dies = {tensor: n for n, node in enumerate(graph.nodes) for tensor in node.inputs}
    dies |= dict.fromkeys(graph.results, len(graph.nodes))
    between = [0] * (len(graph.nodes) + 1)
    for tensor, first in born.items():
        for index in range(first + 1, dies.get(tensor, first) + 1):
            between[index] += tensor.nbytes
    return between


def _options(graph: Graph, bands: int, between: list[int]) -> list[dict[int, float]]:
    """For each node, the rough peak of RAM for each start of a chain that ends with it.

    A chain's outputs take the place of its inputs as it goes, at the price of the rows that
    each layer keeps for its next band, and of the bands in flight.
    """
    nodes, reaches = graph.nodes, [row_reach(node) for node in graph.nodes]
    options = []
    for stop in range(1, len(nodes) + 1):
        peaks = {stop - 1: float(max(between[stop - 1 : stop + 1]))}
        kept = flying = 0.0
        for start in reversed(range(max(stop - _LONGEST_CHAIN, 0), stop)):
            node, rows = nodes[start], reaches[start]
            if rows is None or (reduces_rows(node) and start < stop - 1):
                break
            kept += sum(
                max(rows.span - rows.stride, 0) * t.nbytes / row_count(t) for t in node.inputs
            )
            flying = max(flying, 2 * node.output.nbytes / min(bands, row_count(node.output)))
            peaks.setdefault(start, max(between[start], between[stop]) + kept + flying)
        options.append(peaks)
    return options

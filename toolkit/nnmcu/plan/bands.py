"""Running a chain of layers a few rows at a time, so that the tensors within it never lie whole.

This is a rewrite of the graph. Each layer becomes one node for each band of its output rows. The
rows that a later band still needs are kept by a Slice and joined to the new ones by a Concat,
which the planner turns into a line buffer. No row is computed twice, and kernels need not know.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnmcu import ops
from nnmcu.ir.graph import Graph, Node, Op, Tensor
from nnmcu.ops.window import Padding

_LONGEST_CHAIN = 24
_WORTHWHILE = 0.9  # of the unbanded peak


def in_bands(graph: Graph, bands: int) -> Graph | None:
    """With the chains that lower the peak of RAM most, or None if none lowers it."""
    chains = _choose_chains(graph, bands)
    if not chains:
        return None
    readers, nodes = graph.readers(), list(graph.nodes)
    for chain in reversed(chains):
        members = nodes[chain.start : chain.stop]
        touched = {tensor for node in members for tensor in node.inputs + node.outputs}
        shared = {
            t for t in touched if t in graph.results or any(n not in members for n in readers[t])
        }
        nodes[chain.start : chain.stop] = _Pipeline(members, shared, bands).run()
    return ops.verify(replace(graph, nodes=tuple(nodes)))


def _row_axis(tensor: Tensor) -> int:
    """The first axis longer than 1, along which any range is contiguous."""
    return next((axis for axis, length in enumerate(tensor.shape) if length > 1), 0)


def _rows(tensor: Tensor) -> int:
    return tensor.shape[_row_axis(tensor)] if tensor.shape else 1


@dataclass(frozen=True)
class _Reach:
    """Output row r reads `span` input rows, from r * stride - before."""

    span: int = 1
    stride: int = 1
    before: int = 0

    def of(self, outputs: range) -> range:
        start = outputs.start * self.stride - self.before
        return range(start, start + (len(outputs) - 1) * self.stride + self.span)


def _reach(node: Node) -> _Reach | None:
    """None if the node cannot run in bands."""
    op, output, axis = node.op, node.output, _row_axis(node.output)
    if isinstance(op, ops.Reshape):
        return _Reach() if _rows(node.inputs[0]) == _rows(output) > 1 else None
    if axis >= len(output.shape) - 1 or _rows(output) == 1:
        return None
    if any(tensor.data is None and tensor not in _streams(node) for tensor in node.inputs):
        return None
    if isinstance(op, ops.Conv | ops.Depthwise | ops.Pool):
        span = op.window.span(axis - 1)
        suits = (
            axis > 0
            and _row_axis(node.inputs[0]) == axis
            and max(op.window.padding[axis - 1]) < span
        )
        return (
            _Reach(span, op.window.stride[axis - 1], op.window.padding[axis - 1][0])
            if suits
            else None
        )
    by_rows = ops.Elementwise | ops.Dense | ops.Softmax | ops.Normalize
    return (
        _Reach()
        if isinstance(op, by_rows) or (isinstance(op, ops.Concat) and op.axis > axis)
        else None
    )


def _streams(node: Node) -> list[Tensor]:
    """The inputs that are read by rows. The others are constants that broadcast along them."""
    if not isinstance(node.op, ops.Elementwise):
        return list(node.inputs)
    return [tensor for tensor in node.inputs if tensor.shape[_row_axis(node.output)] > 1]


def _choose_chains(graph: Graph, bands: int) -> list[range]:
    """Finds the lowest peak that any choice reaches, and then the fewest nodes that reach it."""
    nodes, count = graph.nodes, len(graph.nodes)
    born = dict.fromkeys(graph.sources, -1) | {
        t: n for n, node in enumerate(nodes) for t in node.outputs
    }
    dies = {t: n for n, node in enumerate(nodes) for t in node.inputs} | dict.fromkeys(
        graph.results, count
    )
    between = [0] * (count + 1)  # the bytes alive just before each node
    for tensor, first in born.items():
        for index in range(first + 1, dies.get(tensor, first) + 1):
            between[index] += tensor.nbytes
    reaches = [_reach(node) for node in nodes]

    def peak(start: int, stop: int) -> float:
        """Outputs take the place of inputs as they go, at the price of some rows of each layer."""
        halos = chunks = 0.0
        for node, reach in zip(nodes[start:stop], reaches[start:stop], strict=True):
            if reach:
                halos += sum((reach.span - reach.stride) * t.nbytes / _rows(t) for t in node.inputs)
                chunks = max(chunks, 2 * node.output.nbytes / min(bands, _rows(node.output)))
        return max(between[start], between[stop]) + (halos + chunks) * (stop - start > 1)

    options = []
    for stop in range(1, count + 1):
        start, starts = stop - 1, [stop - 1]
        while start > max(stop - _LONGEST_CHAIN, 0) and reaches[start] and reaches[start - 1]:
            starts.append(start := start - 1)
        options.append([(each, peak(each, stop)) for each in starts])
    lowest = [0.0]
    for starts_and_peaks in options:
        lowest.append(min(max(lowest[start], need) for start, need in starts_and_peaks))
    if lowest[-1] > _WORTHWHILE * max(between):
        return []
    best: list[tuple[float, list[range]]] = [(0, [])]
    for stop, starts_and_peaks in enumerate(options, 1):
        ways = [
            (
                best[start][0] + stop - start - 1,
                best[start][1] + [range(start, stop)] * (stop - start > 1),
            )
            for start, need in starts_and_peaks
            if need <= 1.05 * lowest[-1]
        ]
        best.append(min(ways, key=lambda way: way[0], default=(math.inf, [])))
    return best[-1][1]


class _Pipeline:
    """Goes round the chain. In each round, every node computes what it can, up to one band."""

    def __init__(self, chain: Sequence[Node], shared: set[Tensor], bands: int) -> None:
        self.chain, self.shared, self.bands = chain, shared, bands
        self.builder = ops.Builder()
        self.reaches = {node: _reach(node) or _Reach() for node in chain}
        self.done = {node.output: 0 for node in chain}  # the rows made so far
        self.held: dict[Tensor, tuple[Tensor, range]] = {
            tensor: (tensor, range(_rows(tensor)))
            for node in chain
            for tensor in _streams(node)
            if tensor not in self.done
        }
        self.pieces: dict[Tensor, list[Tensor]] = {tensor: [] for tensor in self.done}
        self.ops: dict[tuple[Node, Padding], Op] = {}  # bands that are alike share one op

    def run(self) -> list[Node]:
        while any(self.done[node.output] < _rows(node.output) for node in self.chain):
            for node in self.chain:
                self.builder.layer = node.name
                if rows := self._ready(node):
                    self._compute(node, rows)
        joins = [
            Node(
                node.name,
                ops.Concat(_row_axis(node.output)),
                tuple(self.pieces[node.output]),
                node.outputs,
            )
            for node in self.chain
            if node.output in self.shared
        ]
        return self.builder.nodes + joins

    def _ready(self, node: Node) -> range:
        start, total = self.done[node.output], _rows(node.output)
        rows = range(start, min(start + -(-total // self.bands), total))
        waiting = [t for t in node.inputs if self.done.get(t, _rows(t)) < _rows(t)]
        for tensor in waiting:
            while rows and self.reaches[node].of(rows).stop > self.done[tensor]:
                rows = rows[:-1]
        return rows

    def _compute(self, node: Node, rows: range) -> None:
        wanted, output, streams = self.reaches[node].of(rows), node.output, _streams(node)
        inputs = [
            self._part(t, range(max(wanted.start, 0), min(wanted.stop, _rows(t))))
            if t in streams
            else t
            for t in node.inputs
        ]
        piece = self.builder.add(
            self._op(node, rows, wanted), *inputs, to=(output.dtype, output.quant)
        )
        self.done[output] = rows.stop
        self.pieces[output].append(piece)
        if output in self.held:
            kept, had = self.held[output]
            piece, rows = (
                self.builder.add(ops.Concat(_row_axis(output)), kept, piece),
                range(had.start, rows.stop),
            )
        self.held[output] = piece, rows
        for tensor in dict.fromkeys([*streams, output]):
            self._drop_used_rows(tensor)

    def _op(self, node: Node, rows: range, wanted: range) -> Op:
        op, axis = node.op, _row_axis(node.output)
        if isinstance(op, ops.Reshape):
            return ops.Reshape((*op.shape[:axis], len(rows), *op.shape[axis + 1 :]))
        if not isinstance(op, ops.Conv | ops.Depthwise | ops.Pool):
            return op
        sides = max(-wanted.start, 0), max(wanted.stop - _rows(node.inputs[0]), 0)

        def changed(padding: Padding, pair: tuple[int, int]) -> Padding:
            return (pair, padding[1]) if axis == 1 else (padding[0], pair)

        op = replace(op, window=replace(op.window, padding=changed(op.window.padding, sides)))
        if isinstance(op, ops.Pool):
            before, after = map(min, sides, op.counted_padding[axis - 1])
            op = replace(op, counted_padding=changed(op.counted_padding, (before, after)))
        return self.ops.setdefault((node, op.window.padding), op)

    def _part(self, tensor: Tensor, rows: range) -> Tensor:
        piece, has = self.held[tensor]
        return self.builder.slice(
            piece, _row_axis(tensor), range(rows.start - has.start, rows.stop - has.start)
        )

    def _drop_used_rows(self, tensor: Tensor) -> None:
        next_rows = [
            self.reaches[node].of(range(self.done[node.output], self.done[node.output] + 1)).start
            for node in self.chain
            if tensor in _streams(node) and self.done[node.output] < _rows(node.output)
        ]
        has = self.held[tensor][1]
        if kept := range(max(min(next_rows, default=has.stop), has.start), has.stop):
            self.held[tensor] = self._part(tensor, kept), kept
        else:
            del self.held[tensor]

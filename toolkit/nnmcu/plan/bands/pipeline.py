"""Cutting one chain into bands."""

from collections.abc import Sequence
from dataclasses import replace

from nnmcu import ops
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import Node, Op, Tensor
from nnmcu.ops.window import Padding, Pair
from nnmcu.plan.bands.reach import Reach, Windowed, gathers, reach, row_axis, row_count, streams


class Pipeline:
    """Rows enter the chain a band at a time, and go as far as they can before the next do."""

    def __init__(self, chain: Sequence[Node], shared: set[Tensor], bands: int) -> None:
        self.chain, self.shared, self.bands = chain, shared, bands
        self.builder = ops.Builder()
        self.makers = {node.output: node for node in chain}
        self.reaches = {node: reach(node) or Reach() for node in chain}
        self.totals = {n: row_count(n.inputs[0] if gathers(n) else n.output) for n in chain}
        self.done = dict.fromkeys(chain, 0)
        self.pieces: dict[Node, list[Tensor]] = {node: [] for node in chain}
        # For each tensor, the rows that something still needs, and where they are.
        outside = (t for node in chain for t in streams(node) if t not in self.makers)
        self.held = {tensor: (range(row_count(tensor)), tensor) for tensor in outside}
        self.ops: dict[tuple[Node, Pair], Op] = {}  # bands that are alike share one op

    def run(self) -> list[Node]:
        while ready := [node for node in self.chain if self._ready(node)]:
            fed = [node for node in ready if any(tensor in self.makers for tensor in node.inputs)]
            node = (
                fed[-1] if fed else min(ready, key=lambda each: self.done[each] / self.totals[each])
            )
            self.builder.layer = node.name
            self._compute(node, self._ready(node))
        shared = (node for node in self.chain if node.output in self.shared)
        joins = (
            replace(n, op=ops.Concat(row_axis(n.output)), inputs=tuple(self.pieces[n]))
            for n in shared
        )
        return [*self.builder.nodes, *joins]

    def _ready(self, node: Node) -> range:
        start, total = self.done[node], self.totals[node]
        rows = range(start, min(start + -(-total // self.bands), total))
        for maker in (self.makers[tensor] for tensor in node.inputs if tensor in self.makers):
            while rows and self.done[maker] < min(
                self.reaches[node].of(rows).stop, self.totals[maker]
            ):
                rows = rows[:-1]
        return rows

    def _compute(self, node: Node, rows: range) -> None:
        wanted, output = self.reaches[node].of(rows), node.output
        inputs = [self._part(t, wanted) if t in streams(node) else t for t in node.inputs]
        op = self._op(node, rows, wanted)
        piece = self.builder.add(op, *inputs, to=(output.dtype, output.quant))
        self.done[node] = rows.stop
        self.pieces[node].append(piece)
        for tensor in dict.fromkeys(streams(node)):
            self._drop_used_rows(tensor)
        if gathers(node):
            self._gather(node)
            return
        if output in self.held:
            had, kept = self.held[output]
            rows = range(had.start, rows.stop)
            piece = self.builder.add(ops.Concat(row_axis(output)), kept, piece)
        self.held[output] = rows, piece
        self._drop_used_rows(output)

    def _gather(self, node: Node) -> None:
        assert isinstance(node.op, ops.Reduce)
        if len(self.pieces[node]) == 2:
            same = Rescale.exact()
            rescales = (same, same, same) if node.output.quant else None
            op = ops.Binary(node.op.kind.replace("sum", "add"), rescales)
            self.pieces[node] = [self.builder.add(op, *self.pieces[node])]

    def _op(self, node: Node, rows: range, wanted: range) -> Op:
        op, axis = node.op, row_axis(node.output)
        if isinstance(op, ops.Reshape):
            return ops.Reshape((*op.shape[:axis], len(rows), *op.shape[axis + 1 :]))
        if not isinstance(op, Windowed):
            return op
        sides = max(-wanted.start, 0), max(wanted.stop - row_count(node.inputs[0]), 0)

        def changed(padding: Padding, pair: Pair) -> Padding:
            return (pair, padding[1]) if axis == 1 else (padding[0], pair)

        op = replace(op, window=replace(op.window, padding=changed(op.window.padding, sides)))
        if isinstance(op, ops.Pool):
            before, after = map(min, sides, op.counted_padding[axis - 1])
            op = replace(op, counted_padding=changed(op.counted_padding, (before, after)))
        return self.ops.setdefault((node, sides), op)

    def _part(self, tensor: Tensor, rows: range) -> Tensor:
        """Those of the rows that exist; the others are padding."""
        has, piece = self.held[tensor]
        within = range(max(rows.start - has.start, 0), min(rows.stop, has.stop) - has.start)
        return self.builder.slice(piece, row_axis(tensor), within)

    def _drop_used_rows(self, tensor: Tensor) -> None:
        next_rows = [
            self.reaches[node].of(range(self.done[node], self.done[node] + 1)).start
            for node in self.chain
            if tensor in streams(node) and self.done[node] < self.totals[node]
        ]
        has = self.held[tensor][0]
        if kept := range(max(min(next_rows, default=has.stop), has.start), has.stop):
            self.held[tensor] = kept, self._part(tensor, kept)
        else:
            del self.held[tensor]

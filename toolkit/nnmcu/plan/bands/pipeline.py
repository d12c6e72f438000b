"""Cutting one chain into bands."""

from collections.abc import Sequence
from dataclasses import replace

from nnmcu import ops
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import Node, Op, Tensor
from nnmcu.ops.reach import Reach, Windowed, with_padding
from nnmcu.ops.window import Pair
from nnmcu.plan.bands.rows import banded_inputs, reduces_rows, row_axis, row_count, row_reach


class Pipeline:
    """Rows enter the chain a band at a time, and go as far as they can before the next do."""

    def __init__(self, chain: Sequence[Node], shared: set[Tensor], bands: int) -> None:
        self.chain, self.shared, self.bands = chain, shared, bands
        self.builder = ops.Builder()
        self.makers = {node.output: node for node in chain}
        self.reaches = {node: row_reach(node) or Reach() for node in chain}
        self.totals = {n: row_count(n.inputs[0] if reduces_rows(n) else n.output) for n in chain}
        self.done = dict.fromkeys(chain, 0)
        self.pieces: dict[Node, list[Tensor]] = {node: [] for node in chain}
        # For each tensor, the rows that something still needs, and where they are.
        outside = (t for node in chain for t in banded_inputs(node) if t not in self.makers)
        self.held = {tensor: (range(row_count(tensor)), tensor) for tensor in outside}
        self.ops: dict[tuple[Node, Pair], Op] = {}  # bands that are alike share one op

    def run(self) -> dict[Node, Node]:
        """The new nodes in order, each with the node of the chain that it works for."""
        origins: dict[Node, Node] = {}
        while ready := [node for node in self.chain if self._ready(node)]:
            fed = [node for node in ready if any(tensor in self.makers for tensor in node.inputs)]
            node = (
                fed[-1] if fed else min(ready, key=lambda each: self.done[each] / self.totals[each])
            )
            self.builder.layer = node.name
            self._compute(node, self._ready(node))
            origins |= dict.fromkeys(self.builder.nodes[len(origins) :], node)
        for node in self.chain:
            if node.output in self.shared:
                join = ops.Concat(row_axis(node.output))
                origins[replace(node, op=join, inputs=tuple(self.pieces[node]))] = node
        return origins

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
        inputs = [self._part(t, wanted) if t in banded_inputs(node) else t for t in node.inputs]
        op = self._op(node, rows, wanted)
        piece = self.builder.add(op, *inputs, to=(output.dtype, output.quant))
        self.done[node] = rows.stop
        self.pieces[node].append(piece)
        for tensor in dict.fromkeys(banded_inputs(node)):
            self._drop_used_rows(tensor)
        if reduces_rows(node):
            self._combine(node)
            return
        if output in self.held:
            had, kept = self.held[output]
            rows = range(had.start, rows.stop)
            piece = self.builder.add(ops.Concat(row_axis(output)), kept, piece)
        self.held[output] = rows, piece
        self._drop_used_rows(output)

    def _combine(self, node: Node) -> None:
        """Joins a reduction of the latest band to that of the bands before it."""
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
        return self.ops.setdefault((node, sides), with_padding(op, axis, sides))

    def _part(self, tensor: Tensor, rows: range) -> Tensor:
        """Those of the rows that exist; the others are padding."""
        has, piece = self.held[tensor]
        within = range(max(rows.start - has.start, 0), min(rows.stop, has.stop) - has.start)
        return self.builder.slice(piece, row_axis(tensor), within)

    def _drop_used_rows(self, tensor: Tensor) -> None:
        next_rows = [
            self.reaches[node].of(range(self.done[node], self.done[node] + 1)).start
            for node in self.chain
            if tensor in banded_inputs(node) and self.done[node] < self.totals[node]
        ]
        has = self.held[tensor][0]
        if kept := range(max(min(next_rows, default=has.stop), has.start), has.stop):
            self.held[tensor] = kept, self._part(tensor, kept)
        else:
            del self.held[tensor]

"""Removing transpositions, such as those that stand around every channels-first layer.

A transposition is not carried out, only noted: each tensor becomes a view of one that is stored
in another order. Ops that can work in the stored order do, with their axes or weights rearranged.
Values move only when an op or an output needs its own order, and the view's differs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Op, Shape, Tensor
from nnmcu.ops import (
    ArgMax,
    Builder,
    Concat,
    Dense,
    Elementwise,
    Normalize,
    Pad,
    Reduce,
    Reshape,
    Slice,
    Softmax,
    Take,
    Transpose,
    prune,
)

Run = tuple[int, int]  # (stride, length) in the stored tensor; lengths of 1 are left out
Order = tuple[int, ...]


def absorb_transpositions(graph: Graph) -> Graph:
    """The graph itself, unless that leaves fewer bytes to transpose, or the same in fewer steps."""
    if not _cost(graph)[0]:
        return graph
    rewritten = _Rewriter(graph).run()
    return rewritten if _cost(rewritten) < _cost(graph) else graph


def _cost(graph: Graph) -> tuple[int, int]:
    moved = [node.output.nbytes for node in graph.nodes if isinstance(node.op, Transpose)]
    return sum(moved), len(moved)


@dataclass(frozen=True)
class _View:
    """A tensor as a reader sees it: the values of `stored`, in another order."""

    stored: Tensor
    axes: tuple[tuple[Run, ...], ...]  # each axis is some runs, the slowest first

    @staticmethod
    def of(x: Tensor) -> _View:
        strides = (math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape)))
        pairs = zip(strides, x.shape, strict=True)
        return _View(x, tuple(((stride, n),) if n > 1 else () for stride, n in pairs))

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(n for _, n in runs) for runs in self.axes)

    @property
    def runs(self) -> list[Run]:
        """Those of all axes, joined where they are neighbours in the stored tensor too."""
        joined: list[Run] = []
        for stride, length in (run for runs in self.axes for run in runs):
            if joined and joined[-1][0] == stride * length:
                length *= joined.pop()[1]
            joined.append((stride, length))
        return joined

    @property
    def order(self) -> Order | None:
        """The axes in the stored order, if each is whole. One of length 1 follows its neighbour."""
        if any(len(runs) > 1 for runs in self.axes):
            return None
        strides = [self.stored.size]
        for runs in self.axes:
            strides.append(runs[0][0] if runs else strides[-1])
        return tuple(sorted(range(len(self.axes)), key=lambda axis: -strides[axis + 1]))

    def transposed(self, order: Sequence[int]) -> _View:
        return _View(self.stored, tuple(self.axes[axis] for axis in order))

    def reshaped(self, shape: Shape) -> _View | None:
        runs, axes = self.runs, []
        for length in shape:
            own = []
            while length > 1:
                stride, count = runs.pop(0)
                if max(count, length) % min(count, length):
                    return None
                if count > length:
                    runs.insert(0, (stride, count // length))
                    stride, count = stride * (count // length), length
                own.append((stride, count))
                length //= count
            axes.append(tuple(own))
        return _View(self.stored, tuple(axes))

    def places(self, axis: int) -> Array:
        """The stored offset of each index on an axis."""
        offsets = np.zeros(1, np.int64)
        for stride, length in self.axes[axis]:
            offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
        return offsets


def _in_order(op: Op, order: Order) -> Op | None:
    """The op for operands that are transposed to this order, if it can work in any."""
    match op:
        case Elementwise():
            return op
        case Concat() | Take() | ArgMax():
            return replace(op, axis=order.index(op.axis))
        case Reduce():
            return replace(op, axes=tuple(sorted(map(order.index, op.axes))))
        case Slice():
            return Slice(tuple(op.ranges[axis] for axis in order))
        case Pad():
            return replace(op, amounts=tuple(op.amounts[axis] for axis in order))
    return None


def _wishes(graph: Graph) -> dict[Tensor, Order]:
    """The order in which a later transposition will put each tensor. Taking it up early keeps
    padding and scaling next to the layer that can absorb them."""
    wishes: dict[Tensor, Order] = {}
    readers = graph.readers()
    for node in reversed(graph.nodes):
        only = [x for x in node.inputs if len(readers[x]) == 1 and x.dtype == node.output.dtype]
        if isinstance(node.op, Transpose):
            wishes.update(dict.fromkeys(only, node.op.order))
        elif node.output in wishes and isinstance(node.op, Pad | Elementwise):
            wishes.update(dict.fromkeys(only, wishes[node.output]))
    return wishes


class _Rewriter:
    """Builds the new graph, with a view of a stored tensor for each tensor of the old one."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.builder = Builder()
        self.wishes = _wishes(graph)
        self.views: dict[Tensor, _View] = {}
        self.built: dict[_View, Tensor] = {}

    def run(self) -> Graph:
        for node in self.graph.nodes:
            self.builder.layer = node.name
            views = [self.view(x) for x in node.inputs]
            if view := self._as_stored(node, views):
                self.views[node.output] = view
            else:
                self.builder.nodes.append(replace(node, inputs=tuple(map(self.build, views))))
        outputs = [replace(p, tensor=self.build(self.view(p.tensor))) for p in self.graph.outputs]
        states = [replace(s, after=self.build(self.view(s.after))) for s in self.graph.states]
        nodes = tuple(self.builder.nodes)
        return prune(replace(self.graph, outputs=(*outputs,), states=(*states,), nodes=nodes))

    def view(self, x: Tensor) -> _View:
        return self.views.get(x) or _View.of(x)

    def build(self, view: _View) -> Tensor:
        """A tensor that holds the view's values in the view's own order."""
        if view not in self.built:
            builder, runs, x = self.builder, view.runs, view.stored
            if len(runs) > 1:
                flat = _View(x, tuple((run,) for run in runs))
                if flat not in self.built:
                    stored = sorted(runs, reverse=True)
                    x = builder.reshape(x, [length for _, length in stored])
                    self.built[flat] = builder.transpose(x, [stored.index(run) for run in runs])
                x = self.built[flat]
            self.built[view] = builder.reshape(x, view.shape)
        return self.built[view]

    def _add(self, node: Node, op: Op, *inputs: Tensor) -> Tensor:
        return self.builder.add(op, *inputs, to=(node.output.dtype, node.output.quant))

    def _as_stored(self, node: Node, views: list[_View]) -> _View | None:
        """The node's output, computed in the order in which its input is stored."""
        op = node.op
        if isinstance(op, Transpose):
            return views[0].transposed(op.order)
        if isinstance(op, Reshape):
            return views[0].reshaped(op.shape)
        if isinstance(op, Dense | Softmax | Normalize):
            return self._on_rows(node, views[0])
        variable = [view for view in views if view.stored.data is None]
        if not variable:
            return None
        main = max(variable, key=lambda view: (view.stored.size, len(view.runs)))
        order = main.order
        if order is None:
            return self._on_pieces(node, main, views) if isinstance(op, Elementwise) else None
        if node.output.nbytes > main.stored.nbytes and node.output in self.graph.results:
            return None  # the values must move anyway, and are fewer now
        if len(main.runs) <= 1 and main.stored.dtype == node.output.dtype:
            order = self.wishes.get(node.output, order)
        if (moved := _in_order(op, order)) is None:
            return None
        y = self._add(node, moved, *(self.build(view.transposed(order)) for view in views))
        return _View.of(y).transposed(np.argsort(order).tolist())

    def _on_pieces(self, node: Node, main: _View, views: list[_View]) -> _View | None:
        """An elementwise op after a flattening: each of the main input's runs serves as an axis."""
        if main.shape != node.output.shape:
            return None
        runs = [run for axis in main.axes for run in axis]
        order = sorted(range(len(runs)), key=runs.__getitem__, reverse=True)
        inputs = []
        for view in views:
            pairs = zip(main.axes, view.shape, strict=True)
            shape = tuple(n if length > 1 else 1 for axis, length in pairs for _, n in axis)
            if (pieces := view.reshaped(shape)) is None:
                return None
            inputs.append(self.build(pieces.transposed(order)))
        return replace(main, stored=self._add(node, node.op, *inputs))

    def _on_rows(self, node: Node, view: _View) -> _View | None:
        """An op on the last axis, when each row lies in one piece, though perhaps shuffled."""
        op, length, places = node.op, view.shape[-1], view.places(-1)
        if places.max() >= length:
            return None
        rows = view.stored
        rows = rows if rows.shape[-1:] == (length,) else self.builder.reshape(rows, (-1, length))
        if not isinstance(op, Dense):
            return replace(view, stored=self._add(node, op, rows))
        weights = np.ascontiguousarray(op.weights[:, np.argsort(places)])
        y = self._add(node, replace(op, weights=weights), rows)
        outer = (tuple((s // length * op.channels, n) for s, n in axis) for axis in view.axes[:-1])
        return _View(y, (*outer, _View.of(y).axes[-1]))

"""Rewrites of ops that move values. Transpositions are in `layout`."""

import math
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import numpy as np

from nnmcu.ir.graph import Node, Shape, Tensor
from nnmcu.ops import Concat, Elementwise, Pad, Reshape, Slice, Take
from nnmcu.ops.movement import with_length
from nnmcu.passes.rewrite import Rewriter, respread, rule

T = TypeVar("T")


@rule(Reshape, Slice, Take, Pad, Concat)
def drop_idle_moves(at: Rewriter, node: Node, op: object) -> Tensor | None:
    """Drop what changes nothing, and turn evenly spaced indices into a slice."""
    x = node.inputs[0]
    if isinstance(op, Take):
        first, *rest = op.indices
        step = rest[0] - first if rest else 1
        run = range(first, first + step * len(op.indices), step or 1)
        return at.slice(x, op.axis, run) if tuple(run) == op.indices else None
    if isinstance(op, Slice) and any(len(kept) > 1 and kept.step < 0 for kept in op.ranges):
        return None
    return x if x.shape == node.output.shape else None


@rule(Reshape)
def merge_reshapes(at: Rewriter, node: Node, op: Reshape) -> Tensor | None:
    earlier = at.source(node.inputs[0], Reshape)
    return at.reshape(earlier.x, op.shape) if earlier else None


@rule(Slice)
def slice_earlier(at: Rewriter, node: Node, op: Slice) -> Tensor | None:
    """Slice a slice's source, the one part of a concatenation, or the input of a function."""
    x = node.inputs[0]
    if earlier := at.source(x, Slice):
        ranges = (
            range(outer[inner[0]], outer[inner[-1]] + step, step)
            for outer, inner in zip(earlier.op.ranges, op.ranges, strict=True)
            for step in [outer.step * inner.step]
        )
        return at.add(Slice(tuple(ranges)), earlier.x)
    if joined := at.source(x, Concat):
        axis, ranges_left = joined.op.axis, list(op.ranges)
        for part in joined.node.inputs:
            kept, length = ranges_left[axis], part.shape[axis]
            if 0 <= kept[0] < length and 0 <= kept[-1] < length:
                return at.add(Slice(tuple(ranges_left)), part)
            ranges_left[axis] = range(kept.start - length, kept.stop - length, kept.step)
    function = at.sole_source(x, Elementwise)
    if function and len(function.node.inputs) == 1 and node.output.size < x.size:
        return at.instead(function.node, function.op, at.add(op, function.x))
    return None


@rule(Slice)
def join_only_what_is_kept(at: Rewriter, node: Node, op: Slice) -> Tensor | None:
    """A slice that keeps whole parts of a concatenation, as each update of a cache does."""
    x = node.inputs[0]
    joined = at.sole_source(x, Concat)
    if not joined or any(kept.step != 1 for kept in op.ranges):
        return None
    axis, parts = joined.op.axis, joined.node.inputs
    edges, kept = [0, *accumulate(part.shape[axis] for part in parts)], op.ranges[axis]
    if node.output.shape != with_length(x.shape, axis, len(kept)):
        return None
    if kept.start not in edges or kept.stop not in edges:
        return None
    return at.add(joined.op, *parts[edges.index(kept.start) : edges.index(kept.stop)])


@rule(Concat)
def merge_concatenations(at: Rewriter, node: Node, op: Concat) -> Tensor | None:
    """Parts that interleave are copied, so one that is itself joined would be copied twice."""
    parts: list[Tensor] = []
    for x in node.inputs:
        inner = at.sole_source(x, Concat)
        parts += inner.node.inputs if inner and inner.op == op else [x]
    interleave = math.prod(node.output.shape[: op.axis]) > 1
    return at.add(op, *parts) if interleave and len(parts) > len(node.inputs) else None


@rule(Elementwise, Pad, Slice)
def sink_reshapes(at: Rewriter, node: Node, op: Elementwise | Pad | Slice) -> Tensor | None:
    """Apply an op before the reshape of its input, where it meets the real producer."""
    computed = [x for x in node.inputs if x.data is None]
    views = {x: view.x for x in computed if (view := at.source(x, Reshape))}
    shapes = {(x.shape, views[x].shape if x in views else None) for x in computed}
    outer, inner = shapes.pop() if len(shapes) == 1 else ((), None)
    if inner is None:
        return None
    if isinstance(op, Pad):
        amounts = by_axis(op.amounts, outer, inner, [(0, 0)] * len(inner), (0, 0))
        moved = at.add(replace(op, amounts=amounts), *views.values()) if amounts else None
    elif isinstance(op, Slice):
        ranges = by_axis(op.ranges, outer, inner, list(map(range, inner)), range(1))
        moved = at.add(Slice(ranges), *views.values()) if ranges else None
    else:
        inputs = [
            views.get(x) or _respread(x, outer, inner)
            for x in node.inputs
            if outer == node.output.shape
        ]
        cheap = inputs and all(
            new.size <= old.size for new, old in zip(inputs, node.inputs, strict=True)
        )
        moved = at.instead(node, op, *inputs) if cheap else None
    return at.reshape(moved, node.output.shape) if moved else None


def _respread(constant: Tensor, old: Shape, new: Shape) -> Tensor:
    data = respread(np.asarray(constant.data), old, new)
    return replace(constant, shape=data.shape, data=data)


def by_axis(
    settings: tuple[T, ...], old: Shape, new: Shape, idle: list[T], unit: T
) -> tuple[T, ...]:
    """Settings for the axes of `old` as settings for those of `new`, if the two differ only in
    axes of length 1, whose setting is `unit`. Otherwise nothing."""
    long_old, long_new = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new))
    if [old[axis] for axis in long_old] != [new[axis] for axis in long_new]:
        return ()
    if any(n == 1 and setting != unit for n, setting in zip(old, settings, strict=True)):
        return ()
    moved = {to: settings[axis] for axis, to in zip(long_old, long_new, strict=True)}
    return tuple(moved.get(axis, setting) for axis, setting in enumerate(idle))

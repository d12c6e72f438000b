"""ReLU and its kin, moved into the op that computes their input."""

import math
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, Node, Tensor
from nnmcu.ops import (
    NO_CLAMP,
    Binary,
    Clamped,
    Clip,
    Concat,
    Convert,
    Reshape,
    Selecting,
    Slice,
    Take,
    Transpose,
)
from nnmcu.passes.rewrite import Rewriter, rule


@rule(Binary)
def bound_as_clip(at: Rewriter, node: Node, op: Binary) -> Tensor | None:
    """The larger or smaller of a float and a number."""
    x, bound = sorted(node.inputs, key=lambda each: each.data is not None)
    if op.kind not in ("max", "min") or op.rescales or bound.data is None or bound.size > 1:
        return None
    value = bound.data.item()
    low, high = op.clamped(np.array((value, math.inf) if op.kind == "max" else (-math.inf, value)))
    return None if math.isnan(value) else at.add(Clip(clamp=(float(low), float(high))), x)


@rule(Convert)
def clip_into_producer(at: Rewriter, node: Node, op: Convert) -> Tensor | None:
    x, y = node.inputs[0], node.output
    if (x.dtype, x.quant) != (y.dtype, y.quant) or (op.rescale and op.rescale.real != 1):
        return None
    if op.clamp == NO_CLAMP or (y.quant and op.raw_clamp(y) == y.limits):
        return x
    moves = []  # that lie between, and do not mind a clamp
    while move := at.sole_source(x, Selecting):
        if not isinstance(move.op, Reshape | Slice | Take | Transpose):
            break
        moves.append(move)
        x = move.x
    joined = at.sole_source(x, Concat)
    parts = joined.node.inputs if joined else (x,)
    producers = [found for part in parts if (found := at.sole_source(part, Clamped))]
    if len(producers) < len(parts) or not (y.quant or y.dtype == FLOAT32):
        return None
    made = []
    for producer in producers:
        low, high = op.clamped(np.array(producer.op.clamp))
        clamped = replace(producer.op, clamp=(float(low), float(high)))
        made.append(at.instead(producer.node, clamped, *producer.node.inputs))
    x = at.instead(joined.node, joined.op, *made) if joined else made[0]
    for move in reversed(moves):
        x = at.instead(move.node, move.op, x)
    return x

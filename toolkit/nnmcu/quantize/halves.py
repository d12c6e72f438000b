"""Weights stored as float16, for arithmetic in float32."""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Graph, Node, Op
from nnmcu.ops import Weighted
from nnmcu.passes.rewrite import map_ops

_DEAD = 1e-12  # training shrinks the weights of unused channels to far less than this
_LEAST = 2.0**-17  # a half below this has fewer bits than an int8


def with_half_weights(graph: Graph) -> Graph:
    """A layer keeps float32 if the weights of any input or output do not fit halves."""
    kept: dict[str, None] = {}

    def halved(node: Node) -> Op:
        if not isinstance(op := node.op, Weighted):
            return op
        peaks = np.concatenate([np.abs(op.matrix).max(axis) for axis in (0, 1)]).astype(float)
        if np.any((peaks > np.finfo(np.float16).max) | ((peaks > _DEAD) & (peaks < _LEAST))):
            kept[node.name] = None
            return op
        return replace(op, weights=op.weights.astype(np.float16))

    graph = map_ops(graph, halved)
    note = f"These layers keep float32 weights, which float16 cannot hold: {', '.join(kept)}."
    return replace(graph, notes=(*graph.notes, note)) if kept else graph

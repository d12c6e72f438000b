"""Weights stored as float16, for arithmetic in float32."""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Graph, Node, Op
from nnmcu.ops import Weighted
from nnmcu.quantize.measure import sqnr_db
from nnmcu.quantize.walk import map_ops

_LEAST_DB = 60.0  # halves in their normal range give 66 dB or more


def with_half_weights(graph: Graph) -> Graph:
    """A layer keeps float32 if any channel's weights are too large or too small for halves."""
    kept: dict[str, None] = {}

    def halved(node: Node) -> Op:
        if not isinstance(op := node.op, Weighted):
            return op
        with np.errstate(over="ignore"):
            half = replace(op, weights=op.weights.astype(np.float16))
        if min(map(sqnr_db, op.matrix, half.matrix)) >= _LEAST_DB:
            return half
        kept[node.name] = None
        return op

    graph = map_ops(graph, halved)
    note = f"These layers keep float32 weights, which float16 cannot hold: {', '.join(kept)}."
    return replace(graph, notes=(*graph.notes, note)) if kept else graph

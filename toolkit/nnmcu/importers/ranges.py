"""Finding again the ReLUs that a quantised file keeps only as the range of a layer's output.

An output that cannot hold a negative value needs no ReLU, so converters drop it, and a ReLU6 too
if the range ends at 6. The integers stay right, but the float reference would lack the clamp.
"""

import math
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, Graph, Node, Tensor
from nnmcu.ops import Binary, Clamp, Clamped, Convert, MatMul, Scan, Weighted


def with_clamps_of_ranges(graph: Graph) -> Graph:
    """The graph with those clamps on its ops. No integer result changes."""
    producers = graph.producers()

    def is_layer(node: Node | None) -> bool:
        return node is not None and isinstance(node.op, Weighted | Binary | MatMul)

    def restored(node: Node) -> Node:
        op, y = node.op, node.output
        if isinstance(op, Scan):
            return replace(node, op=replace(op, body=with_clamps_of_ranges(op.body)))
        x = node.inputs[0]
        ends_float_layer = (
            isinstance(op, Convert) and x.dtype == FLOAT32 and is_layer(producers.get(x))
        )
        if not (y.quant and y.zero_point == y.limits[0] and (is_layer(node) or ends_float_layer)):
            return node
        assert isinstance(op, Clamped)
        low, high = op.clamped(np.array(_clamp_of(y)))
        return replace(node, op=replace(op, clamp=(float(low), float(high))))

    return replace(graph, nodes=tuple(map(restored, graph.nodes)))


def _clamp_of(y: Tensor) -> Clamp:
    top = (y.limits[1] - y.zero_point) * y.scale
    return 0.0, 6.0 if math.isclose(top, 6, abs_tol=y.scale / 2) else math.inf

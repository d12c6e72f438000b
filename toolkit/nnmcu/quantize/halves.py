"""Weights stored as float16, and the layers that can also multiply and add in halves."""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import FLOAT16, Graph, Node, Op, Tensor
from nnmcu.ops import Conv, Dense, Weighted, all_nodes
from nnmcu.passes import optimize
from nnmcu.passes.rewrite import map_ops

_DEAD = 1e-12  # training shrinks the weights of unused channels to far less than this
_LEAST = 2.0**-17  # a half below this has fewer bits than an int8
_FLOAT_LANES = 4  # so few channels are as fast in float32
_LEAST_TERMS, _LEAST_PRODUCTS = 8, 512  # with fewer, rounding the inputs costs what halves save
_WIDEST_SPREAD = 2.0**14  # of the weights of different inputs
_LEAST_EXPONENT = 4  # of the largest input, which leaves those 2**18 times smaller all their bits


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


def with_sums_in_halves(graph: Graph, core_can: bool) -> Graph:
    """On a core that can, each layer sums in halves where that is safe and faster."""
    graph = optimize(graph)  # which removes the channels whose weights have become zeros
    hidden: set[Tensor] = set()
    for node in all_nodes(graph):
        if isinstance(node.op, Weighted) or hidden.issuperset(node.inputs):
            hidden.update(node.outputs)

    def marked(node: Node) -> Op:
        if not isinstance(op := node.op, Conv | Dense):
            return op
        suits = core_can and _is_faster(node, op) and _is_safe(op, node.inputs[0] in hidden)
        return replace(op, sums_in_halves=suits)

    return map_ops(graph, marked)


def _is_faster(node: Node, op: Weighted) -> bool:
    terms, (low, high) = op.matrix.shape[1], op.clamp
    is_large = terms >= _LEAST_TERMS and terms * node.output.size >= _LEAST_PRODUCTS
    return is_large and op.channels > _FLOAT_LANES and low <= 0 <= high


def _is_safe(op: Weighted, is_hidden: bool) -> bool:
    """All inputs share one power of two. An input whose weights are far smaller than another's may
    be far larger, and would then leave the others too few bits. Between two layers, an input with
    no weights at all is only a channel that training has given up."""
    if op.weights.dtype != FLOAT16:
        return False
    peaks = np.abs(op.weights).reshape(-1, op.weights.shape[-1]).max(0).astype(float)
    least = peaks.min(where=peaks > 0, initial=np.inf) if is_hidden else peaks.min()
    is_even = peaks.max() < _WIDEST_SPREAD * least
    return is_even and op.half_sums.exponent >= _LEAST_EXPONENT

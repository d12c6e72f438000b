"""Interval analysis: for each channel of a tensor, values that no input can make it pass."""

import numpy as np

from nnmcu.ir.fixed import ints
from nnmcu.ir.graph import FLOAT32, Array, Graph, Node, Op, Tensor
from nnmcu.ops import (
    Binary,
    Conv,
    Convert,
    Depthwise,
    Elementwise,
    Reduce,
    Selecting,
    Weighted,
    evaluate_node,
)
from nnmcu.passes.affine import by_input

Intervals = dict[Tensor, Array]  # raw, [least and greatest, channel]
_HUGE = 1e150  # stands for infinity where it meets a weight of zero


def intervals(graph: Graph) -> Intervals:
    """What is known of the graph's tensors. Those left out can have any value."""
    known: Intervals = {}
    for node in graph.nodes:
        y = node.output
        if not all(x.shape and (x.quant or x.dtype == FLOAT32) for x in (*node.inputs, y)):
            continue
        if isinstance(node.op, Weighted):
            known[y] = _weighted(node, node.op, _ends(node.inputs[0], known))
        elif (_never_falls(node.op) or isinstance(node.op, Elementwise)) and (
            known.keys() & node.inputs
        ):
            known[y] = _evaluated(node, known)
    return known


def _widest(x: Tensor) -> Array:
    return np.array(x.limits if x.quant else (-np.inf, np.inf), x.dtype)[:, None]


def _ends(x: Tensor, known: Intervals) -> Array:
    return np.broadcast_to(known.get(x, _widest(x)), (2, x.shape[-1]))


def _weighted(node: Node, op: Weighted, ends: Array) -> Array:
    x = node.inputs[0]
    steps = ends.astype(np.float64).clip(-_HUGE, _HUGE) - x.zero_point
    products = [op.weights * by_input(op, end) for end in steps]
    low, high = np.minimum(*products), np.maximum(*products)
    if isinstance(op, Conv | Depthwise):  # a tap that can lie in the padding can add nothing
        taps = op.window.taps(np.ones((1, 1, *x.shape[1:3], 1), bool), False)
        outside = np.reshape(
            [not tap.all() for tap in taps], op.window.size + (1,) * (low.ndim - 3)
        )
        low, high = np.where(outside, low.clip(max=0), low), np.where(outside, high.clip(0), high)
    sums = np.stack([each.reshape(op.channels, -1).sum(1) for each in (low, high)]) + op.bias
    if op.scaling:
        return op.stored(node.output, op.scaling.rescale(ints(sums)))
    return np.asarray(op.clamped(sums), FLOAT32)


def _never_falls(op: Op) -> bool:
    """Whether no output falls when an input rises."""
    if isinstance(op, Binary | Reduce):
        return op.kind in ("add", "max", "min", "mean", "sum")
    return isinstance(op, Convert | Selecting)


def _evaluated(node: Node, known: Intervals) -> Array:
    """The op's results for the least inputs and for the greatest, where these bound the rest."""
    y = node.output
    inputs = [
        np.stack([np.broadcast_to(end, x.shape) for end in _ends(x, known)])
        if x.data is None
        else x.data[None]
        for x in node.inputs
    ]
    results = evaluate_node(node, inputs)[0].reshape(-1, y.shape[-1])
    ends = np.stack([results.min(0), results.max(0)])
    sure = ~np.isnan(ends).any(0)
    if not _never_falls(node.op):
        for x in node.inputs:
            sure &= x.data is not None or np.equal(*_ends(x, known))
    return np.where(sure, ends, _widest(y))

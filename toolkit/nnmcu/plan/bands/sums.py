"""Global averages as a plain sum and a division, since only the sum can go band by band."""

import math
from dataclasses import replace

import numpy as np

from nnmcu import ops
from nnmcu.ir.fixed import Rescale, divide_half_away
from nnmcu.ir.graph import FLOAT32, INT32, Graph, Node, Quant
from nnmcu.ops.window import NO_PADDING

_MOST_CHECKED_VALUES = 1024  # in a pool whose division is tried on every possible sum


def with_plain_sums(graph: Graph) -> tuple[Graph, dict[Node, Node]]:
    """The new graph, and the original node of each new one."""
    nodes: list[Node] = []
    origins: dict[Node, Node] = {}
    for node in graph.nodes:
        parts = _split(node) or []
        origins |= dict.fromkeys(parts, node)
        nodes += parts or [node]
    return replace(graph, nodes=tuple(nodes)), origins


def _split(node: Node) -> list[Node] | None:
    op, source, builder = node.op, node.inputs[0], ops.Builder(node.name)
    if isinstance(op, ops.Pool):
        if (op.window.size, op.window.padding) != (source.shape[1:3], NO_PADDING):
            return None
        op = ops.Reduce("max" if op.kind == "max" else "mean", (1, 2), clamp=op.clamp)
    if not isinstance(op, ops.Reduce) or source.dtype == INT32:
        return None
    if op.kind not in ("mean", "sum"):
        return None if op is node.op else [replace(node, op=op)]
    count = math.prod(source.shape[axis] for axis in op.axes)
    if source.dtype == FLOAT32:
        total = builder.add(ops.Reduce("sum", op.axes), source)
        share = ops.constant(
            np.full((1,) * len(total.shape), 1 / count if op.kind == "mean" else 1.0)
        )
        last = replace(node, op=ops.Binary("mul", clamp=op.clamp), inputs=(total, share))
        return [*builder.nodes, last]
    same, steps = Rescale.exact(), Quant(source.scale)
    total = builder.add(ops.Reduce("sum", op.axes, same), source, to=(INT32, steps))
    if op.rescale:
        return [
            *builder.nodes,
            replace(node, op=ops.Convert(op.rescale, clamp=op.clamp), inputs=(total,)),
        ]
    # A pool rounds the sum of raw values, with halves away from zero.
    if source.dtype.itemsize > 1 or count > _MOST_CHECKED_VALUES:
        return None
    spare_bits = count.bit_length() + 2
    division = Rescale.tflite(1 / count)
    division = replace(division, left=division.left + spare_bits, right=division.right + spare_bits)
    every = np.arange(source.limits[0] * count, source.limits[1] * count + 1)
    if not np.array_equal(division(every), divide_half_away(every, count)):
        return None
    zero = ops.constant(np.full((1, 1, 1, 1), source.zero_point, INT32), steps)
    raw_sum = builder.add(ops.Binary("add", (same, Rescale.exact(count), same)), total, zero)
    average = ops.Binary("sub", (division, same, same), clamp=op.clamp)
    return [*builder.nodes, replace(node, op=average, inputs=(raw_sum, zero))]

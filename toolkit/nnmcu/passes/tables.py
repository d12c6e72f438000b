"""Any function of one 8-bit tensor is a table of 256 values, however many ops spell it."""

import math
from dataclasses import replace

import numpy as np

from nnmcu.ir.fixed import Rescale, ints
from nnmcu.ir.graph import Array, Node, Tensor
from nnmcu.ops import NO_CLAMP, Clip, Convert, Elementwise, Pool, Table, Unary, Weighted
from nnmcu.passes.affine import response
from nnmcu.passes.regions import Region, regions
from nnmcu.passes.rewrite import Rewriter, rule
from nnmcu.passes.windows import is_padded

_WORTH_A_TABLE = 64  # values, for which one op's arithmetic outweighs a table's 256 bytes


def _is_byte(x: Tensor) -> bool:
    return x.quant is not None and x.dtype.itemsize == 1


def _every_value(x: Tensor) -> Array:
    return np.arange(x.limits[0], x.limits[1] + 1, dtype=x.dtype)


def _is_function(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and all(
        x.data is None or x.size == 1 for x in node.inputs
    )


def _chain(at: Rewriter, last: Node) -> Region | None:
    """The largest region from an 8-bit tensor that passes none which is needed anyway."""
    found = None
    for region in regions(at, last, _is_function):
        if _is_byte(region.root):
            found = region
            if at.uses[region.root] > sum(node.inputs.count(region.root) for node in region.nodes):
                break
    return found


@rule(Elementwise)
def tabulate(at: Rewriter, node: Node, op: Elementwise) -> Tensor | None:
    y = node.output
    chain = _chain(at, node) if _is_byte(y) else None
    if not chain:
        return None
    x, alone = chain.root, len(chain.nodes) == 1
    values = chain(_every_value(x))
    unchanged = ints(_every_value(x)) - x.zero_point + y.zero_point
    if x.scale == y.scale and (values == unchanged.clip(values[0], values[-1])).all():
        low, high = map(float, y.to_real(values[[0, -1]]))
        clamp = (
            low if values[0] > unchanged[0] else -math.inf,
            high if values[-1] < unchanged[-1] else math.inf,
        )
        done = alone and isinstance(op, Convert) and op.rescale and op.rescale.real == 1
        return None if done else at.instead(node, Clip(Rescale.exact(), clamp=clamp), x)
    if alone and (isinstance(op, Table | Unary) or y.size < _WORTH_A_TABLE):
        return None
    inputs = x.to_real(_every_value(x))
    outputs = chain(inputs, real=True)
    return at.instead(node, Table(values, lambda real: np.interp(real, inputs, outputs)), x)


@rule(Pool)
def pool_before_table(at: Rewriter, node: Node, op: Pool) -> Tensor | None:
    """A table that never falls keeps the largest value the largest, so it can see fewer."""
    seen = node.inputs[0]
    step = at.sole_source(at.before_reshape(seen), Elementwise)
    if not (step and isinstance(step.op, Table | Unary) and _is_byte(step.x)):
        return None
    if (op.kind, op.clamp) != ("max", NO_CLAMP) or node.output.size >= seen.size:
        return None
    if np.diff(ints(step.op.integer(step.node, _every_value(step.x)))).min() < 0:
        return None
    pooled = at.add(op, at.reshape(step.x, seen.shape))
    return at.instead(step.node, step.op, pooled)


@rule(Weighted)
def skip_relabelling(at: Rewriter, node: Node, op: Weighted) -> Tensor | None:
    """A table that changes only what raw values stand for, as a rescaling of pixels does, is
    nothing to a layer but another zero point."""
    seen = node.inputs[0]
    table = at.source(at.before_reshape(seen), Table)
    if not (table and op.scaling and np.array_equal(table.op.values, _every_value(table.x))):
        return None
    shift = table.x.zero_point - seen.zero_point
    if shift and is_padded(op):
        return None
    weight_scale = op.scaling.weight_scale * seen.scale / table.x.scale
    scaling = replace(op.scaling, input_scale=table.x.scale, weight_scale=weight_scale)
    bias = op.bias + response(op, ints([shift] * seen.shape[-1]))
    return at.instead(
        node, replace(op, bias=bias, scaling=scaling), at.reshape(table.x, seen.shape)
    )

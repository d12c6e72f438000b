"""Any function of one 8-bit tensor is a table of 256 values, however many ops spell it."""

import functools
import math
from dataclasses import replace

import numpy as np

from nnmcu.ir.fixed import Rescale, ints
from nnmcu.ir.graph import Array, Node, Tensor
from nnmcu.ops import Clip, Convert, Elementwise, Table, Unary, Weighted, evaluate_node
from nnmcu.passes.affine import response
from nnmcu.passes.rewrite import Rewriter, rule
from nnmcu.passes.windows import is_padded

_LONGEST_CHAIN = 32
_WORTH_A_TABLE = 64  # values, for which one op's arithmetic outweighs a table's 256 bytes


def _is_byte(x: Tensor) -> bool:
    return x.quant is not None and x.dtype.itemsize == 1


def _every_value(x: Tensor) -> Array:
    return np.arange(x.limits[0], x.limits[1] + 1, dtype=x.dtype)


def _chain(at: Rewriter, last: Node) -> tuple[Tensor, dict[Tensor, Node]] | None:
    """The one 8-bit tensor that the node is a function of, and the nodes on the way."""
    nodes, roots, waiting = {last.output: last}, set(), list(last.inputs)
    while waiting and len(nodes) <= _LONGEST_CHAIN:
        x = waiting.pop()
        step = (at.sole_source if _is_byte(x) else at.source)(x, Elementwise)
        if step and _is_function(at, step.node):
            waiting += () if x in nodes else step.node.inputs
            nodes[x] = step.node
        elif x.data is None or x.size > 1:
            roots.add(x)
    root = roots.pop() if len(roots) == 1 and not waiting else None
    return (root, nodes) if root and _is_byte(root) and root.data is None else None


def _is_function(at: Rewriter, node: Node) -> bool:
    """Whether to look behind this node. A byte that several tensors make is itself a root."""
    computed = {x for x in node.inputs if x.data is None or x.size > 1}
    return not _is_byte(node.output) or (len(computed) == 1 and _is_byte(*computed))


def _run(nodes: dict[Tensor, Node], root: Tensor, y: Tensor, real: bool) -> Array:
    @functools.cache
    def value(x: Tensor) -> Array:
        if x in nodes:
            return evaluate_node(nodes[x], list(map(value, nodes[x].inputs)), real=real)[0]
        raw = _every_value(root) if x.data is None else x.data.ravel()
        return x.to_real(raw) if real else raw

    return value(y)


@rule(Elementwise)
def tabulate(at: Rewriter, node: Node, op: Elementwise) -> Tensor | None:
    y = node.output
    chain = _chain(at, node) if _is_byte(y) else None
    if not chain:
        return None
    x, nodes = chain
    values, alone = _run(nodes, x, y, real=False), len(nodes) == 1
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
    points = x.to_real(_every_value(x)), _run(nodes, x, y, real=True)
    return at.instead(node, Table(values, lambda real: np.interp(real, *points)), x)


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

"""Float scales and offsets, such as batch normalisation, folded into a neighbour's weights."""

from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Node, Tensor
from nnmcu.ops import NO_CLAMP, Binary, Concat, Depthwise, Pool, Reduce, Softmax, Weighted
from nnmcu.ops.window import NO_PADDING
from nnmcu.passes.rewrite import Rewriter, respread, rule
from nnmcu.passes.windows import is_padded

# A layer's inputs are of the order of 1. A far larger offset, once in the bias, would have to
# cancel against the products, and take that many of their bits with it.
_LARGEST_OFFSET = 64


@dataclass(frozen=True)
class _Affine:
    """x * scale + offset, with one of each for every channel of some tensor."""

    x: Tensor
    scale: Array
    offset: Array


def _as_affine(node: Node, op: Binary, seen_as: Tensor) -> _Affine | None:
    """The node's function for each channel of `seen_as`, a reshape of its output."""
    x, other = sorted(node.inputs, key=lambda each: each.data is not None)
    if op.rescales or other.data is None or x.shape != node.output.shape or not seen_as.shape:
        return None
    spread = respread(other.data, x.shape, seen_as.shape).astype(np.float64)
    if spread.size > spread.shape[-1] or not np.isfinite(spread).all():
        return None
    values = np.broadcast_to(spread.ravel(), seen_as.shape[-1])
    ones, zeros, first = np.ones_like(values), np.zeros_like(values), x is node.inputs[0]
    if op.kind == "div" and first and values.all():
        return _Affine(x, 1 / values, zeros)
    forms = {
        "mul": (values, zeros),
        "add": (ones, values),
        "sub": (ones, -values) if first else (-ones, values),
    }
    return _Affine(x, *forms[op.kind]) if op.kind in forms else None


def _refitted(at: Rewriter, op: Weighted, scale: Array, bias: Array) -> Weighted | None:
    """With weights times `scale`, unless they would grow: halves, shared ones, or int8 steps
    that the scale would take off their grid."""
    weights = op.weights
    if (scale != 1).any():
        if weights.dtype != FLOAT32 or id(weights) in at.shared_weights:
            return None
        weights = (weights * scale).astype(FLOAT32)
        if op.byte_grid and not replace(op, weights=weights).byte_grid:
            return None
    return replace(op, weights=weights, bias=bias.astype(FLOAT32))


def _along_outputs(op: Weighted, values: Array) -> Array:
    return values.reshape(-1, *[1] * (op.weights.ndim - 1))


def _fold_back(at: Rewriter, then: _Affine, x: Tensor) -> tuple[Node, Weighted] | None:
    layer = at.sole_source(x, Weighted)
    if not layer or layer.op.clamp != NO_CLAMP or x.shape != then.x.shape:
        return None
    bias = layer.op.bias * then.scale + then.offset
    op = _refitted(at, layer.op, _along_outputs(layer.op, then.scale), bias)
    return (layer.node, op) if op else None


@rule(Binary)
def merge_affine(at: Rewriter, node: Node, op: Binary) -> Tensor | None:
    """Two scales or two offsets in a row are one, and a scale of 1 or an offset of 0 is none."""
    then = _as_affine(node, op, node.output)
    if not then or op.clamp != NO_CLAMP:
        return None
    if np.allclose(then.scale, 1, rtol=3e-7, atol=0) and not then.offset.any():
        return then.x
    step = at.sole_source(then.x, Binary)
    first = step and step.op.clamp == NO_CLAMP and _as_affine(step.node, step.op, then.x)
    if not first:
        return None
    if not (first.offset.any() or then.offset.any()):
        kind, values = "mul", first.scale * then.scale
    elif (first.scale == 1).all() and (then.scale == 1).all():
        kind, values = "add", first.offset + then.offset
    else:
        return None
    return at.binary(kind, first.x, respread(values, values.shape, values.shape))


@rule(Binary)
def affine_into_producer(at: Rewriter, node: Node, op: Binary) -> Tensor | None:
    """Into the layer before, or the groups of one; an offset also through a sum of layers, as in
    a recurrent cell."""
    affine = _as_affine(node, op, node.output)
    if not affine:
        return None
    if folded := _fold_back(at, affine, affine.x):
        return at.instead(folded[0], replace(folded[1], clamp=op.clamp), *folded[0].inputs)
    joined = at.sole_source(affine.x, Concat)
    if joined and joined.op.axis == len(affine.x.shape) - 1:
        parts = joined.node.inputs
        ends = np.cumsum([x.shape[-1] for x in parts])[:-1]
        shares = map(_Affine, parts, np.split(affine.scale, ends), np.split(affine.offset, ends))
        groups = [found for share in shares if (found := _fold_back(at, share, share.x))]
        if len(groups) == len(parts):
            made = [
                at.instead(old, replace(new, clamp=op.clamp), *old.inputs) for old, new in groups
            ]
            return at.instead(joined.node, joined.op, *made)
    total = at.sole_source(affine.x, Binary)
    if total and (total.op.kind, total.op.clamp) == ("add", NO_CLAMP) and (affine.scale == 1).all():
        for term, other in (total.node.inputs, total.node.inputs[::-1]):
            if folded := _fold_back(at, affine, term):
                term = at.instead(*folded, *folded[0].inputs)
                return at.instead(total.node, replace(total.op, clamp=op.clamp), term, other)
    return None


@rule(Softmax)
def scale_into_softmax(at: Rewriter, node: Node, op: Softmax) -> Tensor | None:
    step = at.sole_source(node.inputs[0], Binary)
    affine = step and step.op.clamp == NO_CLAMP and _as_affine(step.node, step.op, node.output)
    if not affine or affine.offset.any() or np.ptp(affine.scale) or affine.scale[0] <= 0:
        return None
    return at.add(replace(op, beta=op.beta * float(affine.scale[0])), affine.x)


@rule(Pool, Reduce)
def pool_before_affine(at: Rewriter, node: Node, op: Pool | Reduce) -> Tensor | None:
    """Scale the fewer values that pooling leaves, where the next layer may absorb it too."""
    seen = node.inputs[0]
    step = at.sole_source(at.before_reshape(seen), Binary)
    affine = step and _as_affine(step.node, step.op, seen)
    if not (step and affine) or (op.clamp, step.op.clamp) != (NO_CLAMP, NO_CLAMP):
        return None
    mixes = (
        op.counted_padding != NO_PADDING if isinstance(op, Pool) else len(seen.shape) - 1 in op.axes
    )
    if (
        mixes
        or op.kind in ("sum", "prod")
        or (op.kind in ("max", "min") and affine.scale.min() < 0)
    ):
        return None
    y = at.add(op, at.reshape(affine.x, seen.shape))
    at.layer = step.node.name
    y = at.binary("mul", y, affine.scale) if (affine.scale != 1).any() else y
    return at.binary("add", y, affine.offset) if affine.offset.any() else y


@rule(Weighted)
def affine_into_reader(at: Rewriter, node: Node, op: Weighted) -> Tensor | None:
    """Into the layer after. An offset cannot pass zero padding, which it would not reach."""
    seen = x = node.inputs[0]
    scale, offset, moved = np.ones(seen.shape[-1]), np.zeros(seen.shape[-1]), False
    while (step := at.sole_source(at.before_reshape(x), Binary)) and step.op.clamp == NO_CLAMP:
        affine = _as_affine(step.node, step.op, seen)
        if not affine or (affine.offset.any() and is_padded(op)):
            break
        x, scale, offset, moved = (
            affine.x,
            scale * affine.scale,
            offset + scale * affine.offset,
            True,
        )
    if not moved or np.abs(offset).max() > _LARGEST_OFFSET:
        return None
    bias = op.bias + response(op, offset)
    folded = _refitted(at, op, by_input(op, scale), bias)
    return at.instead(node, folded, at.reshape(x, seen.shape)) if folded else None


def by_input(op: Weighted, values: Array) -> Array:
    """A value for each input channel, in the shape that broadcasts against the weights."""
    if isinstance(op, Depthwise):
        return _along_outputs(op, np.repeat(values, op.channels // len(values)))
    return values


def response(op: Weighted, values: Array) -> Array:
    """Each output channel's sum of products, for an input that has these values everywhere."""
    return np.asarray((op.weights * by_input(op, values)).reshape(op.channels, -1).sum(1))

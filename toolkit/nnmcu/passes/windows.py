"""Rewrites that move padding, cropping and dilation into a convolution's window."""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Array, Node, Tensor
from nnmcu.ops import Conv, Depthwise, Pad, Slice, Transpose, Weighted
from nnmcu.ops.window import NO_PADDING
from nnmcu.passes.moves import by_axis
from nnmcu.passes.rewrite import Found, Rewriter, rule


def is_padded(op: Weighted) -> bool:
    return isinstance(op, Conv | Depthwise) and op.window.padding != NO_PADDING


def _sole_convolution(at: Rewriter, x: Tensor) -> Found[Conv] | Found[Depthwise] | None:
    return at.sole_source(x, Conv) or at.sole_source(x, Depthwise)


def _repadded(op: Conv | Depthwise, change: Array) -> Conv | Depthwise:
    (top, bottom), (left, right) = (op.window.padding + change).tolist()
    return replace(op, window=replace(op.window, padding=((top, bottom), (left, right))))


@rule(Conv, Depthwise)
def pad_into_window(at: Rewriter, node: Node, op: Conv | Depthwise) -> Tensor | None:
    seen = node.inputs[0]
    pad = at.source(at.before_reshape(seen), Pad)
    if not pad or pad.op.value:
        return None
    amounts = by_axis(pad.op.amounts, pad.node.output.shape, seen.shape, [(0, 0)] * 4, (0, 0))
    if not amounts or any(amounts[0] + amounts[3]):
        return None
    x = at.reshape(pad.x, seen.shape - np.sum(amounts, axis=1))
    return at.instead(node, _repadded(op, np.array(amounts[1:3])), x)


@rule(Slice)
def crop_into_window(at: Rewriter, node: Node, op: Slice) -> Tensor | None:
    """Outputs that are cropped away need not be computed, if less padding leaves them out."""
    x = node.inputs[0]
    layer = _sole_convolution(at, x)
    if (
        not layer
        or any(kept.step != 1 for kept in op.ranges)
        or node.output.shape[::3] != x.shape[::3]
    ):
        return None
    window, change = layer.op.window, []
    for axis, kept in enumerate(op.ranges[1:3]):
        before, after = window.padding[axis]
        skipped = kept.start * window.stride[axis]
        needed = skipped + window.reach(axis, len(kept)) - before - layer.x.shape[1 + axis]
        if skipped > before or needed <= -window.stride[axis]:
            return None
        change.append((-skipped, max(needed, 0) - after))
    return at.instead(layer.node, _repadded(layer.op, np.array(change)), layer.x)


@rule(Conv, Depthwise)
def transpose_only_the_taps(at: Rewriter, node: Node, op: Conv | Depthwise) -> Tensor | None:
    """A streaming layer gives one step from a cache, and if it is dilated, reads few of its rows.

    Where the cache must be transposed, a slice of those rows lets the layout pass move only them.
    """
    x, window = node.inputs[0], op.window
    if not at.sole_source(at.before_reshape(x), Transpose):
        return None
    for axis in (0, 1):
        one_step = node.output.shape[1 + axis] == 1 and window.padding[axis] == (0, 0)
        if one_step and 2 * window.size[axis] <= window.span(axis):
            taps = at.slice(x, 1 + axis, range(0, window.span(axis), window.dilation[axis]))
            dilation = (window.dilation[0], 1) if axis else (1, window.dilation[1])
            return at.instead(node, replace(op, window=replace(window, dilation=dilation)), taps)
    return None


@rule(Depthwise)
def depthwise_as_convolution(at: Rewriter, node: Node, op: Depthwise) -> Tensor | None:
    """On one input channel it is a matrix product, for which the kernels are faster."""
    if node.inputs[0].shape[3] > 1 or op.channels == 1:
        return None
    return at.instead(node, Conv(**op.arguments(op.weights[..., None])), *node.inputs)


@rule(Transpose)
def batches_into_dilation(at: Rewriter, node: Node, op: Transpose) -> Tensor | None:
    """TensorFlow dilates by dealing pixels out into batches, and collecting them afterwards.

    We recognise both moves by what they do to numbered values, however they are spelt.
    """
    layer = _sole_convolution(at, at.before_reshape(node.inputs[0]))
    dealt = layer and at.source(at.before_reshape(layer.x), Transpose)
    if not (layer and dealt) or is_padded(layer.op):
        return None
    window, (batches, height, width, channels) = layer.op.window, layer.x.shape
    if window.stride + window.dilation != (1, 1, 1, 1):
        return None
    given = np.arange(dealt.x.size).reshape(dealt.x.shape).transpose(dealt.op.order)
    taken = np.arange(node.output.size).reshape(node.output.shape).transpose(np.argsort(op.order))
    sides = [n for n in range(1, batches + 1) if batches % n == 0]
    for dilation in ((a, b) for a in sides for b in sides if batches % (a * b) == 0):
        pairs = (given, layer.x), (taken, layer.node.output)
        if all(np.array_equal(found.ravel(), _dealt(x, *dilation)) for found, x in pairs):
            x = at.reshape(dealt.x, (-1, height * dilation[0], width * dilation[1], channels))
            dilated = replace(layer.op, window=replace(window, dilation=dilation))
            return at.reshape(at.instead(layer.node, dilated, x), node.output.shape)
    return None


def _dealt(batched: Tensor, down: int, across: int) -> Array:
    """Where each value of a batched tensor lies in the whole image."""
    _, height, width, channels = batched.shape
    image = np.arange(batched.size).reshape(-1, height, down, width, across, channels)
    return image.transpose(2, 4, 0, 1, 3, 5).ravel()

"""Leaving out weights that are zero by design, in whole rows or blocks. Exact for integers too."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nnmcu.ir.graph import Array, Node, Tensor
from nnmcu.ops import Concat, Conv, Dense, Depthwise
from nnmcu.passes.rewrite import Rewriter, rule

_TILE = 8  # outputs, of which a band has a whole number
_MOST_TILES = 128
_BAND_MACS = 600  # what one more layer costs, in time and in code, counted as products


@rule(Conv, Depthwise)
def zero_taps_into_dilation(at: Rewriter, node: Node, op: Conv | Depthwise) -> Tensor | None:
    """Some exports write a dilated filter out in full, with zeros between its taps."""
    if id(op.weights) in at.shared_weights:
        return None
    used = np.count_nonzero(op.weights.reshape(op.channels, *op.window.size, -1), axis=(0, 3))
    down, across = (
        math.gcd(*np.flatnonzero(taps).tolist(), len(taps) - 1) or 1
        for taps in (used.sum(1), used.sum(0))
    )
    if down == across == 1:
        return None
    weights = np.ascontiguousarray(op.weights[:, ::down, ::across])
    dilation = op.window.dilation[0] * down, op.window.dilation[1] * across
    window = replace(op.window, size=(weights.shape[1], weights.shape[2]), dilation=dilation)
    return at.instead(node, replace(op, weights=weights, window=window), *node.inputs)


class _Band(NamedTuple):
    """Neighbouring outputs, and the inputs outside which all their weights are zero."""

    outputs: range
    inputs: range


@rule(Dense)
def split_into_bands(at: Rewriter, node: Node, op: Dense) -> Tensor | None:
    """A filter bank or a grouped layer, as a matrix, is zero but for a band on its diagonal."""
    x = node.inputs[0]
    if 2 * np.count_nonzero(op.weights) > op.weights.size or id(op.weights) in at.shared_weights:
        return None
    rows, axis = x.size // x.shape[-1], len(x.shape) - 1
    macs, bands = _cheapest_bands(op.weights, rows)
    if len(bands) < 2 or 2 * macs > rows * op.weights.size:
        return None
    parts = []
    for outputs, inputs in bands:
        own = op.select(slice(outputs.start, outputs.stop))
        own = replace(own, weights=own.weights[:, inputs.start : inputs.stop].copy())
        parts.append(at.instead(node, own, at.slice(x, axis, inputs)))
    return at.add(Concat(axis), *parts)


def _cheapest_bands(weights: Array, rows: int) -> tuple[int, list[_Band]]:
    """By dynamic programming: the best bands for the first n tiles end in some last band."""
    outputs, depth = weights.shape
    tile = _TILE * -(-outputs // (_TILE * _MOST_TILES))
    reads = [np.flatnonzero(weights[n : n + tile].any(0)) for n in range(0, outputs, tile)]
    best: list[tuple[int, list[_Band]]] = [(0, [])]
    for end in range(1, len(reads) + 1):
        low, high, choices = depth - 1, 0, []
        for start in reversed(range(end)):
            if len(reads[start]):
                low, high = min(low, int(reads[start][0])), max(high, int(reads[start][-1]))
            own = range(start * tile, min(end * tile, outputs))
            band = _Band(own, range(low, max(high, low) + 1))
            macs = rows * (len(own) + 1) * len(band.inputs) + _BAND_MACS  # with the inputs' copy
            choices.append((best[start][0] + macs, [*best[start][1], band]))
        best.append(min(choices, key=lambda choice: choice[0]))
    return best[-1]

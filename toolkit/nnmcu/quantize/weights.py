"""Rounding weights to 8 or 4 bits so that the layer's output, not each weight, stays closest.

Weights are rounded one input at a time, and each error is passed on to the weights of the inputs
that are correlated with it, as in GPTQ. The bias then takes the mean of the error that remains.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Depthwise, Weighted

# Inputs are taken to be unrelated unless they lie in one block, which bounds time and memory.
_LONGEST_BLOCK = 1024
_COVARIANCES = 1 << 22  # for one layer
_TRIAL_WORK = 1 << 26  # multiplications spent on trying scales for one layer
_CLIPPING_FACTORS = np.linspace(1, 0.4, 13)  # of the scale that holds all of a row's weights


class Moments:
    """The mean and covariance of a layer's inputs. A depthwise layer has a set for each channel."""

    def __init__(self, op: Weighted) -> None:
        self.op = op
        self.sets, depth = op.channels if isinstance(op, Depthwise) else 1, op.matrix.shape[1]
        self.length = min(depth, _LONGEST_BLOCK, max(_COVARIANCES // depth, 1))
        self.blocks = [slice(n, min(n + self.length, depth)) for n in range(0, depth, self.length)]
        self.count = 0
        self.sums = np.zeros((self.sets, depth))
        self.products = [np.zeros((self.sets, *[b.stop - b.start] * 2)) for b in self.blocks]

    def add(self, values: Array) -> None:
        rows = self.op.patches(values).reshape(-1, *self.sums.shape)
        patches = np.ascontiguousarray(rows.swapaxes(0, 1), np.float64)
        self.count += len(rows)
        self.sums += patches.sum(1)
        for block, products in zip(self.blocks, self.products, strict=True):
            products += patches[..., block].mT @ patches[..., block]

    @property
    def mean(self) -> Array:
        return self.sums / max(self.count, 1)

    def covariances(self) -> list[Array]:
        """For each block. Few samples show chance correlations, so those are trusted less."""
        found = []
        for block, products in zip(self.blocks, self.products, strict=True):
            mean, depth = self.mean[:, block], block.stop - block.start
            covariance = products / max(self.count, 1) - mean[..., None] * mean[:, None]
            variance = np.diagonal(covariance, axis1=1, axis2=2).clip(0)
            typical = variance.mean(1, keepdims=True)
            doubt = 0.01 + 0.3 * depth / max(self.count, 1)
            damping = doubt * (variance + typical) / 2 + 1e-9 * mean**2 + 1e-60
            found.append(covariance + damping[..., None] * np.eye(depth))
        return found


@dataclass(frozen=True)
class Rounded:
    """A layer's weights as integers, before the scales of its input and output are known."""

    weights: Array  # int8
    scale: Array  # for each output channel
    bias: Array  # real, and corrected

    def between(self, op: Weighted, source: Tensor, output: Tensor) -> Weighted:
        """The integer layer between these quantised tensors."""
        real = (self.weights.reshape(op.channels, -1) * self.scale[:, None]).reshape(
            op.weights.shape
        )
        layer = replace(op, weights=real, bias=self.bias).quantize([source], output, self.scale)
        return replace(layer, weights=self.weights)  # one array, which unrolled steps then share


def plain_scales(matrix: Array, least: ArrayLike, power_of_two: bool, most: int = 127) -> Array:
    """As a column: for each row, the finest scale that holds its weights in `most` steps."""
    scales = np.maximum(np.abs(matrix).max(1).astype(float) / most, least).clip(1e-30)[:, None]
    return np.asarray(2.0 ** np.ceil(np.log2(scales)) if power_of_two else scales)


def round_weights(
    moments: Moments, finest_input_scale: float, power_of_two: bool, bits: int = 8
) -> Rounded:
    op, most = moments.op, 2 ** (bits - 1) - 1
    matrix, bias = op.matrix.astype(np.float64), op.bias.astype(np.float64)
    # A bias must leave room for the products in 32 bits, however small the weights are.
    least = np.abs(bias) / finest_input_scale / (1 << 29)
    scales = plain_scales(matrix, least, power_of_two, most)
    if bits < 8:
        factors = np.array([1, 0.5]) if power_of_two else _CLIPPING_FACTORS
        scales = _clipping_scales(moments, np.maximum(scales * factors, least[:, None]), most)
    if not power_of_two:  # each scale rounds differently, and some are luckier than others
        trials = min(max(_TRIAL_WORK // (matrix.size * max(moments.length, 64)), 1), 32)
        spread = 1.05 if bits == 8 else 1.2
        scales = (scales * np.linspace(1, spread, trials)).astype(np.float32).astype(np.float64)
    steps = (matrix[:, None] / scales[..., None]).reshape(moments.sets, -1, matrix.shape[1])
    blocks = zip(moments.blocks, moments.covariances(), strict=True)
    parts, errors = zip(
        *(_round(steps[..., block], each, most) for block, each in blocks), strict=True
    )
    best = np.arange(op.channels), np.argmin(np.sum(errors, 0).reshape(scales.shape) * scales**2, 1)
    whole, scale = np.concatenate(parts, -1).reshape(*scales.shape, -1)[best], scales[best]
    bias += ((matrix - whole * scale[:, None]) * moments.mean).sum(1)
    return Rounded(whole.astype(np.int8).reshape(op.weights.shape), scale, bias)


def _clipping_scales(moments: Moments, scales: Array, most: int) -> Array:
    """As a column: the best of each row's `scales`. With few steps, it pays to clip the largest
    weights, so that the others round more finely."""
    matrix = moments.op.matrix
    variances = np.concatenate([each[0].diagonal() for each in moments.covariances()])
    errors = [
        (matrix - np.round(matrix / scale).clip(-most, most) * scale) ** 2 @ variances
        for scale in scales.T[..., None]
    ]
    return np.take_along_axis(scales, np.argmin(errors, 0)[:, None], 1)


def _round(steps: Array, covariance: Array, most: int) -> tuple[Array, Array]:
    """Whole numbers for `steps` [sets, rows, depth], and the variance of each row's error."""
    # With covariance = L L', the error of input j reaches the output through column j of L alone.
    # So go from the last input to the first, and leave for the end those that matter least.
    order = np.argsort(np.diagonal(covariance, axis1=1, axis2=2).sum(0), kind="stable")
    factor = np.linalg.cholesky(covariance[:, order][:, :, order]).mT
    exact = np.ascontiguousarray(steps[..., order].mT)
    errors = np.zeros_like(exact)
    for j in reversed(range(len(order))):
        passed = (factor[:, j : j + 1, j + 1 :] @ errors[:, j + 1 :])[:, 0] / factor[:, j, j, None]
        errors[:, j] = exact[:, j] - np.round(exact[:, j] + passed).clip(-most, most)
    whole = np.round(exact - errors).mT[..., np.argsort(order)]
    return whole, np.square(factor @ errors).sum(1)

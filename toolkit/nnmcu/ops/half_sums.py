"""The reference for a float layer that multiplies and adds in halves, which have 11 bits.

1. The inputs are multiplied by a power of two, found from the largest of them, and rounded to
   halves. That power is the highest with which no sum can pass 65,504, whatever the inputs are.
2. Up to 64 adjacent products make a partial sum, by fused multiply-adds that each round to a half.
3. The partial sums are divided by that power again, and added to the bias in float32, in order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array

FLOAT_BIAS, FRACTION_BITS = 127, 23  # of float32's exponent field
PEAK_EXPONENTS = 32, 254  # in that field, such that both the power and its inverse are normal
_MOST_TERMS = 64  # in a partial sum, which is then good to about 60 dB
_TOP_EXPONENT = 15  # sums stay under this power of two, which leaves room for their rounding
_CACHED_SUMS = 1 << 14
_EXPONENT_FIELD = 0x7FF << 52  # of a float64


@dataclass(frozen=True)
class HalfSums:
    """How one layer's products are summed: each `span` of them in partial sums of `terms`, of
    which the last may be shorter. The largest input is brought to just above 2**`exponent`."""

    span: int
    terms: int
    exponent: int

    @staticmethod
    def of(weights: Array) -> HalfSums:
        """A partial sum takes whole steps along one axis of the weights, so loops can follow it."""
        span = terms = 1
        for length in reversed(weights.shape[1:]):
            count = -(-length // (_MOST_TERMS // span))
            span, terms = span * length, span * -(-length // count)
            if count > 1:
                break
        magnitudes = _in_terms(np.abs(weights).reshape(len(weights), -1), span, terms)
        gain = max(float(magnitudes.sum(0).max()), 1.0)
        return HalfSums(span, terms, _TOP_EXPONENT - 1 - math.ceil(math.log2(gain)))

    def powers(self, values: Array) -> Array:
        """What each sample's inputs are multiplied by."""
        peaks = np.abs(values, dtype=np.float32).reshape(len(values), -1).max(1)
        exponents = (peaks.view(np.int32) >> FRACTION_BITS).clip(*PEAK_EXPONENTS) - FLOAT_BIAS
        return np.asarray(np.ldexp(np.float32(1), self.exponent - exponents))

    def outputs(self, patches: Array, powers: Array, matrix: Array, bias: Array) -> Array:
        """Before the clamp. `patches` is [samples, ..., inputs]."""
        rows = patches.reshape(-1, patches.shape[-1])
        row_powers = np.repeat(powers, len(rows) // len(powers))[:, None]
        weights = _in_terms(matrix, self.span, self.terms)
        totals = np.tile(bias.astype(np.float32), (len(rows), 1))
        step = max(_CACHED_SUMS // weights[0].size, 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            halves = (rows[some] * row_powers[some]).astype(np.float16)
            for partial in _partial_sums(_in_terms(halves, self.span, self.terms), weights):
                totals[some] += partial.astype(np.float32) / row_powers[some]
        return totals.reshape(*patches.shape[:-1], -1)


def _in_terms(rows: Array, span: int, terms: int) -> Array:
    """As float64 [terms, partial sums, rows], with zeros to fill the shorter partial sums."""
    spans = np.pad(rows.reshape(len(rows), -1, span), ((0, 0), (0, 0), (0, -span % terms)))
    return np.ascontiguousarray(spans.reshape(len(rows), -1, terms).T, np.float64)


def _partial_sums(inputs: Array, weights: Array) -> Array:
    """[partial sums, rows, channels]. Adding and taking away a large number rounds as a cast to
    float16 does, several times faster."""
    sums = np.zeros((*inputs.shape[1:], weights.shape[2]))
    for x, w in zip(inputs, weights, strict=True):
        sums += x[:, :, None] * w[:, None]
        large = (sums.view(np.int64) & _EXPONENT_FIELD).view(np.float64)
        np.maximum(large, np.finfo(np.float16).smallest_normal, out=large, dtype=np.float64)
        large *= 1.5 * 2**42
        sums += large
        sums -= large
    return sums

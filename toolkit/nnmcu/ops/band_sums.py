"""Weighted sums of a spectrum's magnitudes or powers, and their logarithms, on integers.

A quiet band may lie 100 dB under a loud one, so each band is scaled by its own largest bin, and
its sum comes with an exponent: a pair (mantissa, exponent) stands for mantissa * 2 ** exponent.
No product is wider than 32 by 16 bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.fixed import Ints, ints, round_away
from nnmcu.ir.graph import Array
from nnmcu.ops.fourier import high_16

LOG_BITS = 15  # fractional, of a logarithm
ZERO_EXPONENT = -2000  # of a sum of zero: below that of any other number
ROOT_POINTS = ints(round_away(np.sqrt(np.arange(130) * 2.0**24)))
LOG_POINTS = ints(round_away(np.log2(1 + np.arange(65) / 64) * 2**LOG_BITS))
# By the power: the most that a band's weights may add up to, for its sum to fit 32 bits.
_WEIGHT_TOTAL = {1: 1 << 17, 2: 1 << 18}


@dataclass(frozen=True, eq=False)
class BandSums:
    """Each band has int16 weights for a run of bins, and one exponent for them all."""

    power: int
    starts: tuple[int, ...]
    weights: tuple[Ints, ...]
    exponents: tuple[int, ...]
    offset: tuple[int, int]  # added to each sum: a mantissa of 31 bits, and its exponent

    @staticmethod
    def of(power: int, starts: Sequence[int], weights: Sequence[Array], offset: float) -> BandSums:
        def exponent(row: Array) -> int:
            least_step = max(row.max() / 32767, row.sum() / (_WEIGHT_TOTAL[power] - len(row)))
            return math.ceil(math.log2(least_step)) if least_step else 0

        exponents = list(map(exponent, weights))
        whole = [ints(round_away(row / 2.0**e)) for row, e in zip(weights, exponents, strict=True)]
        fraction, bits = math.frexp(offset)
        addend = (int(fraction * 2**31), bits - 31 if offset else ZERO_EXPONENT)
        return BandSums(power, tuple(starts), tuple(whole), tuple(exponents), addend)

    def __call__(self, real: Ints, imaginary: Ints) -> tuple[Ints, Ints]:
        """The mantissas and exponents of the sums, with the offset."""
        parts = [magnitude(real, imaginary)] if self.power == 1 else [real, imaginary]
        totals, exponents = [], []
        for start, weights, exponent in zip(self.starts, self.weights, self.exponents, strict=True):
            runs = [part[..., start : start + len(weights)] for part in parts]
            bits = _bits(np.max([run ^ run >> 63 for run in runs], (0, -1)) | 1)
            if self.power == 1:
                values, scaled_by = runs[0] << (31 - bits)[..., None], bits - 31
            else:
                shift = np.maximum(bits - 14, 0)
                values = np.square(np.array(runs) >> shift[..., None]).sum(0)
                scaled_by = 2 * shift
            totals.append(high_16(values, weights).sum(-1))
            exponents.append(scaled_by + 16 + exponent)
        return _plus(np.stack(totals, -1), np.stack(exponents, -1), *self.offset)


def magnitude(real: Ints, imaginary: Ints) -> Ints:
    """To 13 bits or better, however small the parts are."""
    a, b = np.abs(real), np.abs(imaginary)
    zeros = 32 - _bits(a | b | 1)
    squares = np.square(a << zeros >> 17) + np.square(b << zeros >> 17)
    return ints(_interpolated(ROOT_POINTS, squares >> 8) << 16 >> zeros - 1)


def log2(mantissa: Ints, exponent: Ints) -> Ints:
    """With LOG_BITS fractional bits."""
    bits = _bits(mantissa | 1)
    fraction = (mantissa << 32 - bits >> 9) & 0x3FFFFF
    return ints((exponent + bits - 1 << LOG_BITS) + _interpolated(LOG_POINTS, fraction))


def rounded(mantissa: Ints, exponent: Ints) -> Ints:
    """The nearest whole number, or for one beyond any output's range, another that is."""
    return ints((mantissa >> np.clip(-exponent - 1, 8, 31) >> (exponent < -32)) + 1 >> 1)


def _bits(values: Ints) -> Ints:
    return ints(np.frexp(values)[1])


def _interpolated(points: Ints, x: Ints) -> Ints:
    """Between two points, at a position with 16 fractional bits."""
    first = points[x >> 16]
    return ints(first + ((points[(x >> 16) + 1] - first) * (x & 0xFFFF) >> 16))


def _plus(total: Ints, exponent: Ints, addend: int, addend_exponent: int) -> tuple[Ints, Ints]:
    bits = _bits(total | 1)
    mantissa = total << 32 - bits >> 1
    exponent = np.where(total > 0, exponent + bits - 31, ZERO_EXPONENT)
    larger = np.maximum(exponent, addend_exponent)
    first = mantissa >> np.minimum(larger - exponent, 31)
    return ints(first + (addend >> np.minimum(larger - addend_exponent, 31))), ints(larger)

"""Weighted sums of a spectrum's magnitudes or powers, and their logarithms, on integers.

A quiet band may lie 100 dB under a loud one, so each run of bins is scaled by its own largest, and
a sum comes with an exponent: a pair (mantissa, exponent) stands for mantissa * 2 ** exponent.
No product is wider than 32 by 16 bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.fixed import Ints, ints, round_away
from nnmcu.ir.graph import Array
from nnmcu.ops.fourier import high_16

LOG_BITS = 15  # fractional, of a logarithm
ZERO_EXPONENT = -2000  # of a sum of zero: below that of any other number
LEAST_SCALE = -30  # the exponent of a run's values, which is also given to a sum of zero
ROOT_POINTS = ints(round_away(np.sqrt(np.arange(130) * 2.0**24)))
LOG_POINTS = ints(round_away(np.log2(1 + np.arange(65) / 64) * 2**LOG_BITS))
# By the power: the most that a band's weights may add up to, for its sum to fit 32 bits.
_WEIGHT_TOTAL = {1: 1 << 17, 2: 1 << 18}


@dataclass(frozen=True, eq=False)
class BandSums:
    """The bins are read in runs. Run n starts the sum of band n, and ends that of band n - 1.

    Where each band overlaps only its neighbours, as mel bands do, every bin is so read once.
    Otherwise band n is all of run n + 1.
    """

    power: int
    starts: tuple[int, ...]  # of the runs
    weights: tuple[Ints, ...]  # for each run, [bins, 2]: those of the ending band and the starting
    exponents: tuple[int, ...]  # of each band's weights
    offset: tuple[int, int]  # added to each sum: a mantissa of 31 bits, and its exponent

    @staticmethod
    def of(power: int, starts: Sequence[int], rows: Sequence[Array], offset: float) -> BandSums:
        """From each band's first bin and its weights from there on."""

        def exponent(row: Array) -> int:
            least_step = max(row.max() / 32767, row.sum() / (_WEIGHT_TOTAL[power] - len(row)))
            return math.ceil(math.log2(least_step)) if least_step else 0

        def weights(band: int, run: range) -> Ints:
            found = np.zeros(len(run), np.int64)
            if 0 <= band < len(rows):
                places = np.array(run, int) - starts[band]
                inside = (places >= 0) & (places < len(rows[band]))
                found[inside] = round_away(rows[band][places[inside]] / 2.0 ** exponents[band])
            return found

        exponents = tuple(map(exponent, rows))
        spans = [range(n, n + len(row) * row.any()) for n, row in zip(starts, rows, strict=True)]
        shared = _shared_runs(spans)
        runs = shared or [range(0), *spans]
        pairs = tuple(
            np.stack([weights(n - 1, run), weights(n if shared else -1, run)], -1)
            for n, run in enumerate(runs)
        )
        fraction, bits = math.frexp(offset)
        addend = (int(fraction * 2**31), bits - 31 if offset else ZERO_EXPONENT)
        return BandSums(power, tuple(run.start for run in runs), pairs, exponents, addend)

    def __call__(self, real: Ints, imaginary: Ints) -> tuple[Ints, Ints]:
        """The mantissas and exponents of the sums, with the offset."""
        parts = np.array([magnitude(real, imaginary)] if self.power == 1 else [real, imaginary])
        sums, scales = [], []
        for start, weights in zip(self.starts, self.weights, strict=True):
            run = parts[..., start : start + len(weights)]
            bits = _bits(np.max(run ^ run >> 63, (0, -1), initial=1))[..., None]
            if self.power == 1:
                values, scale = run[0] << 31 - bits, bits - 31
            else:
                shift = np.maximum(bits - 14, 0)
                values, scale = np.square(run >> shift).sum(0), 2 * shift
            sums.append(high_16(values[..., None], weights).sum(-2))
            scales.append(np.where(sums[-1] > 0, scale, LEAST_SCALE))
        (ends, starts), (end_scales, start_scales) = (
            np.moveaxis(np.stack(each, -1), -2, 0) for each in (sums, scales)
        )
        scale = np.maximum(start_scales[..., :-1], end_scales[..., 1:])
        total = starts[..., :-1] >> np.minimum(scale - start_scales[..., :-1], 31)
        total += ends[..., 1:] >> np.minimum(scale - end_scales[..., 1:], 31)
        return _plus(total, scale + 16 + self.exponents, *self.offset)


def _shared_runs(bands: Sequence[range]) -> list[range] | None:
    """Runs that follow one another, of which each band lies within two. If bands overlap."""
    used = [band for band in bands if band]
    if len(used) < 2 or all(a.stop <= b.start for a, b in itertools.pairwise(used)):
        return None
    cuts = [used[0].start, min(max(bands[1].start, used[0].start), used[0].stop)]
    for band in bands:
        cuts.append(max(band.stop, cuts[-1]))
    fits = all(band.start >= cut for band, cut in zip(bands, cuts, strict=False) if band)
    return [range(*pair) for pair in itertools.pairwise(cuts)] if fits else None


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

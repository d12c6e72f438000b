"""Fixed-point arithmetic, stated once. Values are int64 arrays, so that nothing wraps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Ints = NDArray[np.int64]

INT32_MIN, INT32_MAX = -(1 << 31), (1 << 31) - 1


def ints(values: ArrayLike) -> Ints:
    return np.asarray(values, np.int64)


def round_away(values: ArrayLike) -> NDArray[Any]:
    """Round to the nearest integer, and halves away from zero."""
    exact = np.asarray(values, np.float64)
    return np.asarray(np.trunc(exact + np.copysign(0.5, exact)))


def high_product(a: ArrayLike, b: ArrayLike) -> Ints:
    """The product of two Q0.31 numbers, with halves rounded up."""
    return ints(np.minimum((ints(a) * ints(b) + (1 << 30)) >> 31, INT32_MAX))


def shift_half_up(values: ArrayLike, bits: ArrayLike) -> Ints:
    return ints((ints(values) + ((1 << ints(bits)) >> 1)) >> ints(bits))


def shift_half_away(values: ArrayLike, bits: ArrayLike) -> Ints:
    values = ints(values)
    return shift_half_up(values - ((values < 0) & (ints(bits) > 0)), bits)


def divide_half_away(values: ArrayLike, divisor: ArrayLike) -> Ints:
    values = ints(values)
    return ints(np.sign(values) * ((np.abs(values) + ints(divisor) // 2) // ints(divisor)))


def saturate32(values: ArrayLike) -> Ints:
    return ints(np.clip(ints(values), INT32_MIN, INT32_MAX))


@dataclass(frozen=True, eq=False)
class Rescale:
    """Multiplication by a real number that is not negative: one, or one for each channel.

    With `twice`, it is TFLite's: shift left (saturating), take the high product with a Q0.31
    multiplier, and shift right with halves away from zero. Otherwise it is one exact product,
    shifted right with halves rounded up; `left` is then 0.
    """

    multiplier: Ints
    left: Ints
    right: Ints
    twice: bool

    @staticmethod
    def tflite(real: ArrayLike) -> Rescale:
        """The constants that TFLite derives for a 32-bit accumulator."""
        fraction, exponent = np.frexp(np.asarray(real, np.float64))
        multiplier = ints(round_away(fraction * (1 << 31)))
        carry = multiplier >> 31
        multiplier, shift = multiplier >> carry, ints(exponent) + carry
        vanishes = shift < -31
        multiplier, shift = np.where(vanishes, 0, multiplier), np.where(vanishes, 0, shift)
        return Rescale(ints(multiplier), ints(shift.clip(0, 31)), ints((-shift).clip(0)), True)

    @staticmethod
    def tflite_wide(real: ArrayLike) -> Rescale:
        """The constants that TFLite derives for a 64-bit accumulator: 15 bits, rounded once."""
        full = Rescale.tflite(real)
        multiplier = np.minimum(shift_half_up(full.multiplier, 16), 0x7FFF)
        return Rescale.exact(multiplier, 15 + full.right - full.left)

    @staticmethod
    def once(real: ArrayLike) -> Rescale:
        """The cheapest accurate form. A power of two becomes a plain shift."""
        wide = Rescale.tflite_wide(real)
        multiplier = np.maximum(wide.multiplier, 1)
        spare = np.minimum(ints(np.log2(multiplier & -multiplier)), wide.right)
        return Rescale.exact(wide.multiplier >> spare, wide.right - spare)

    @staticmethod
    def exact(multiplier: ArrayLike = 1, right: ArrayLike = 0) -> Rescale:
        """(x * multiplier) >> right, rounded. The default changes nothing."""
        multiplier, right = np.broadcast_arrays(ints(multiplier), ints(right))
        multiplier = np.minimum(multiplier << (-right).clip(0, 31), INT32_MAX)
        return Rescale(ints(multiplier), ints(np.zeros_like(right)), ints(right.clip(0)), False)

    @property
    def real(self) -> NDArray[np.float64]:
        return np.asarray(self.multiplier * 2.0 ** (self.left - self.right - 31 * self.twice))

    def __call__(self, values: ArrayLike) -> Ints:
        if self.twice:
            product = high_product(saturate32(ints(values) << self.left), self.multiplier)
            return shift_half_away(product, self.right)
        return shift_half_up(ints(values) * self.multiplier, self.right)

    def __getitem__(self, channels: Any) -> Rescale:
        """The constants of some channels. One constant for all channels stays as it is."""
        if self.multiplier.ndim == 0:
            return self
        parts = (ints(part[channels]) for part in (self.multiplier, self.left, self.right))
        return Rescale(next(parts), next(parts), next(parts), self.twice)

    def per_channel(self, count: int) -> Rescale:
        parts = (np.broadcast_to(part, count) for part in (self.multiplier, self.left, self.right))
        return Rescale(next(parts), next(parts), next(parts), self.twice)

    def after_left_shift(self, bits: int) -> Rescale:
        """TFLite's form, applied to a value that is first given `bits` more fractional bits."""
        assert self.twice
        return replace(self, left=ints(self.left + bits))

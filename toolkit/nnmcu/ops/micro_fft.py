"""The fixed-point FFT of TFLite Micro's Signal operators, rounding for rounding.

It is a complex transform of half the length, whose every stage divides by its radix, and one more
pass that separates the spectra of the even and the odd samples. The butterflies are written once,
for any `Number`: here that is a pair of arrays, and in the kernel a C expression.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, Self, TypeVar

import numpy as np

from nnmcu.ir.fixed import Ints, ints
from nnmcu.ir.graph import Array, DType, Shape
from nnmcu.ops.micro_signal import MicroSignal


class Number(Protocol):
    """A complex fixed-point number. Sums wrap, and products round halves up."""

    def __add__(self, other: Self) -> Self: ...
    def __sub__(self, other: Self) -> Self: ...
    def __mul__(self, other: Self) -> Self: ...
    def scaled(self, factor: int) -> Self: ...
    def halved(self) -> Self: ...
    def conjugate(self) -> Self: ...
    def plus_i(self, other: Self) -> Self: ...
    def minus_i(self, other: Self) -> Self: ...
    def half_sum(self, other: Self) -> Self: ...
    def half_difference(self, other: Self) -> Self: ...


N = TypeVar("N", bound=Number)


@dataclass(frozen=True)
class MicroFft(MicroSignal):
    """Between `length` real samples and length / 2 + 1 pairs of a real and an imaginary part."""

    length: int
    dtype: DType  # int16 or int32
    inverse: bool = False

    @property
    def radices(self) -> list[int]:
        """In the order in which the stages run."""
        found, rest = [], self.length // 2
        for radix in (4, 2, 3, 5):
            while rest > 1 and rest % radix == 0:
                found.append(radix)
                rest //= radix
        return found[::-1]

    @property
    def order(self) -> Ints:
        """For each position of the first stage, the pair of samples that it starts with."""
        return ints(np.arange(self.length // 2).reshape(self.radices).T.ravel())

    @property
    def one(self) -> int:
        return int(np.iinfo(self.dtype).max)

    def factors(self, turns: Array | float) -> Ints:
        """The points of the unit circle at these angles, with a last axis for the two parts."""
        angles = math.tau * np.asarray(turns) * (1 if self.inverse else -1)
        return ints(np.floor(0.5 + self.one * np.stack([np.cos(angles), np.sin(angles)], -1)))

    def twiddles(self, radix: int, span: int) -> Ints:
        """[span, radix - 1, 2]"""
        return self.factors(np.outer(np.arange(span), np.arange(1, radix)) / (radix * span))

    @property
    def split_twiddles(self) -> Ints:
        """For bins 1 to a quarter of the length."""
        return self.factors(np.arange(1, self.length // 4 + 1) / self.length + 0.25)

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if self.length < 4 or 2 * math.prod(self.radices) != self.length:
            raise ValueError(f"{self.length} is not an even length with factors of 2, 3 and 5 only")
        given, made = (self.length, self.length + 2)[:: -1 if self.inverse else 1]
        if inputs[0][-1] != given:
            raise ValueError(f"the input has {inputs[0][-1]} values, not {given}")
        return ((*inputs[0][:-1], made),)

    def butterfly(self, values: Sequence[N], twiddles: Sequence[N]) -> list[N]:
        radix = len(values)
        first, *rest = (each.scaled(self.one // radix) for each in values)
        x = [first, *(each * factor for each, factor in zip(rest, twiddles, strict=True))]
        if radix == 2:
            return [x[0] + x[1], x[0] - x[1]]
        if radix == 4:
            even, odd, near, far = x[0] + x[2], x[1] + x[3], x[0] - x[2], x[1] - x[3]
            second, fourth = (near.minus_i(far), near.plus_i(far))[:: -1 if self.inverse else 1]
            return [even + odd, second, even - odd, fourth]
        (cos, sin), (cos2, sin2) = self.factors(np.array([1, 2]) / radix).tolist()
        outer, outer_gap = x[1] + x[-1], x[1] - x[-1]
        if radix == 3:
            middle, turned = x[0] - outer.halved(), outer_gap.scaled(sin)
            return [x[0] + outer, middle.plus_i(turned), middle.minus_i(turned)]
        inner, inner_gap = x[2] + x[3], x[2] - x[3]
        a, b = (
            x[0] + outer.scaled(cos) + inner.scaled(cos2),
            x[0] + outer.scaled(cos2) + inner.scaled(cos),
        )
        c = outer_gap.scaled(sin) + inner_gap.scaled(sin2)
        d = inner_gap.scaled(sin) - outer_gap.scaled(sin2)
        return [x[0] + outer + inner, a.plus_i(c), b.minus_i(d), b.plus_i(d), a.minus_i(c)]

    def split(self, low: N, high: N, twiddle: N) -> tuple[N, N]:
        """Bins k and length / 2 - k of one side of the last pass, from those of the other."""
        low, high = low.scaled(self.one // 2), high.conjugate().scaled(self.one // 2)
        even, odd = low + high, (low - high) * twiddle
        if self.inverse:
            return even + odd, (even - odd).conjugate()
        return even.half_sum(odd), even.half_difference(odd)

    def real(self, *values: Array) -> Array:
        pairs = ints(values[0]).reshape(*values[0].shape[:-1], -1, 2)
        if self.inverse:
            first, last = pairs[..., 0, 0], pairs[..., -1, 0]
            ends = self._pairs(np.stack([first + last, first - last], -1)).scaled(self.one // 2)
            pairs = self._split_all(pairs)[..., :-1, :]
            pairs[..., 0, :] = ends.values
            result = self._stages(pairs)
        else:
            pairs = self._stages(pairs)
            ends = self._pairs(pairs[..., 0, :]).scaled(self.one // 2)
            result = self._split_all(np.concatenate([pairs, pairs[..., :1, :]], -2))
            result[..., (0, -1), 0] = ends.values @ [[1, 1], [1, -1]]
            result[..., (0, -1), 1] = 0
        return result.reshape(*values[0].shape[:-1], -1).astype(self.dtype)

    def _pairs(self, values: Ints) -> _Pairs:
        return _Pairs(ints(values.astype(self.dtype)), self.dtype)

    def _stages(self, pairs: Ints) -> Ints:
        values, span = pairs[..., self.order, :], 1
        for radix in self.radices:
            values = values.reshape(*pairs.shape[:-2], -1, radix, span, 2)
            inputs = [self._pairs(each) for each in np.moveaxis(values, -3, 0)]
            twiddles = [self._pairs(each) for each in np.moveaxis(self.twiddles(radix, span), 1, 0)]
            values = np.stack([each.values for each in self.butterfly(inputs, twiddles)], -3)
            span *= radix
        return values.reshape(pairs.shape)

    def _split_all(self, pairs: Ints) -> Ints:
        bins, result = np.arange(1, self.length // 4 + 1), pairs.copy()
        given = pairs[..., bins, :], pairs[..., -1 - bins, :], self.split_twiddles
        low, high = self.split(*map(self._pairs, given))
        result[..., bins, :] = low.values
        result[..., -1 - bins, :] = high.values
        return result


@dataclass(frozen=True)
class _Pairs:
    """A `Number` for each pair along the last axis."""

    values: Ints
    dtype: DType

    def _wrapped(self, values: Ints) -> _Pairs:
        return _Pairs(ints(values.astype(self.dtype)), self.dtype)

    def _rounded(self, products: Ints) -> _Pairs:
        bits = 8 * self.dtype.itemsize - 1
        return self._wrapped(products + (1 << bits - 1) >> bits)

    @property
    def _times_i(self) -> Ints:
        return ints(self.values[..., ::-1] * (-1, 1))

    def __add__(self, other: _Pairs) -> _Pairs:
        return self._wrapped(self.values + other.values)

    def __sub__(self, other: _Pairs) -> _Pairs:
        return self._wrapped(self.values - other.values)

    def __mul__(self, other: _Pairs) -> _Pairs:
        return self._rounded(
            self.values * other.values[..., :1] + self._times_i * other.values[..., 1:]
        )

    def scaled(self, factor: int) -> _Pairs:
        return self._rounded(self.values * factor)

    def halved(self) -> _Pairs:
        return self._wrapped(self.values >> 1)

    def conjugate(self) -> _Pairs:
        return self._wrapped(self.values * (1, -1))

    def plus_i(self, other: _Pairs) -> _Pairs:
        return self._wrapped(self.values + other._times_i)

    def minus_i(self, other: _Pairs) -> _Pairs:
        return self._wrapped(self.values - other._times_i)

    def half_sum(self, other: _Pairs) -> _Pairs:
        return self._wrapped(self.values + other.values >> 1)

    def half_difference(self, other: _Pairs) -> _Pairs:
        """Its conjugate, which is taken before the halving."""
        return self._wrapped((self.values - other.values) * (1, -1) >> 1)

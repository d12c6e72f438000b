"""C expressions for the arithmetic of `ir.fixed`.

Every integer carries its bounds, so that each step is written in the narrowest form that is exact.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_float
from nnmcu.ir.fixed import INT32_MAX, INT32_MIN, Rescale
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Clamped


@dataclass(frozen=True)
class Int:
    """An expression of type int32_t, or of int64_t if its bounds need that."""

    text: str  # safe to use as an operand
    low: int
    high: int

    @staticmethod
    def of(number: int) -> Int:
        return Int(str(number) if number >= 0 else f"({number})", number, number)

    @staticmethod
    def raw(text: str, tensor: Tensor) -> Int:
        return Int(text, *tensor.limits)

    @property
    def is_wide(self) -> bool:
        return self.low < INT32_MIN or self.high > INT32_MAX

    def _with(self, operator: str, other: Int, ends: list[int]) -> Int:
        result = Int("", min(ends), max(ends))
        if result.low == result.high:
            return Int.of(result.low)
        cast = "(int64_t)" if result.is_wide and not self.is_wide else ""
        text = f"({cast}{self.text} {operator} {other.text})"
        return result.named(text, was_wide=self.is_wide or other.is_wide)

    def named(self, text: str, was_wide: bool = False) -> Int:
        """These bounds with another text, which is narrowed if it is wider than they need."""
        cast = "(int32_t)" if was_wide and not self.is_wide else ""
        return Int(cast + text, self.low, self.high)

    def __add__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return self if other == 0 else self + Int.of(other) if other > 0 else self - -other
        return self._with("+", other, [self.low + other.low, self.high + other.high])

    def __sub__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return self - Int.of(other) if other > 0 else self + -other
        return self._with("-", other, [self.low - other.high, self.high - other.low])

    def __mul__(self, other: Int | int) -> Int:
        if isinstance(other, int):
            return self if other == 1 else self * Int.of(other)
        ends = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return self._with("*", other, ends)

    def __rshift__(self, bits: int) -> Int:
        bits = min(bits, 63 if self.is_wide else 31)
        ends = [self.low >> bits, self.high >> bits]
        return self._with(">>", Int.of(bits), ends) if bits else self

    def clamp(self, low: int, high: int) -> Int:
        result = Int("", min(max(self.low, low), high), max(min(self.high, high), low))
        if (result.low, result.high) == (self.low, self.high):
            return self
        if self.is_wide:
            return result.named(f"nn_narrow({self.text}, {max(low, -INT32_MAX)}, {high})")
        if low == -high - 1 and high & high + 1 == 0 and high:
            return result.named(f"NN_SATURATE({self.text}, {high.bit_length() + 1})")
        text = self.text if self.low >= low else f"nn_max({self.text}, {low})"
        return result.named(text if self.high <= high else f"nn_min({text}, {high})")


def rescaled(x: Int, rescale: Rescale, plus: int = 0, negatives_matter: bool = True) -> Int:
    """By one constant for all channels, and then with `plus` added. Negative products may come
    out 1 too high if they do not matter."""
    multiplier, left, right = (n.item() for n in (rescale.multiplier, rescale.left, rescale.right))
    if not rescale.twice:
        return _rescaled_once(x, multiplier, right, plus)
    bounds = Int("", rescale(x.low).item(), rescale(x.high).item())
    if multiplier == 1 << 30 and not (x * (1 << left)).is_wide:
        high = x * (1 << left - 1) if left else (x + 1) >> 1
    elif not (doubled := x * (2 << left)).is_wide:
        high = _high_word(doubled, multiplier, rounded=True)
    else:
        return bounds.named(f"nn_rescale_twice({x.text}, {multiplier}, {left}, {right})") + plus
    if right and high.low < 0 and negatives_matter:
        if right > 30:
            return bounds.named(f"nn_shift_half_away({high.text}, {right})") + plus
        high = Int(f"nn_less_if_negative({high.text})", high.low - 1, high.high)
    return _shifted(high, right, plus)


def _rescaled_once(x: Int, multiplier: int, right: int, plus: int) -> Int:
    product = x * multiplier
    if product.is_wide and not x.is_wide and right:
        # The same rounding from one high word: the shift's spare bits move into the operands.
        if right > 32:
            return _shifted(_high_word(x, multiplier, rounded=False), right - 32, plus)
        into_multiplier = min(32 - right, 31 - multiplier.bit_length())
        if not (scaled := x * (1 << 32 - right - into_multiplier)).is_wide:
            return _high_word(scaled, multiplier << into_multiplier, rounded=True) + plus
    return _shifted(product, right, plus)


def _shifted(x: Int, bits: int, plus: int) -> Int:
    """With halves rounded up. Where it fits, `plus` joins the rounding, and costs nothing."""
    half = 1 << bits >> 1
    together = x + (half + (plus << bits))
    return ((x + half) >> bits) + plus if together.is_wide else together >> bits


def _high_word(x: Int, multiplier: int, rounded: bool) -> Int:
    half = 1 << 31 if rounded else 0
    low, high = ((end * multiplier + half) >> 32 for end in (x.low, x.high))
    name = "nn_high_rounded" if rounded else "nn_high"
    return Int(f"{name}({x.text}, {multiplier})", low, high)


def stored(steps: Int, op: Clamped, output: Tensor, rescale: Rescale | None = None) -> Int:
    """The raw output, from a count of steps away from zero, or from what `rescale` makes one of."""
    low, high = op.raw_clamp(output)
    zero = output.zero_point
    return (rescaled(steps, rescale, zero, low < zero) if rescale else steps + zero).clamp(
        low, high
    )


def clamped(text: str, op: Clamped) -> str:
    """A float expression with the op's clamp."""
    low, high = op.clamp
    text = f"nn_maxf({text}, {c_float(low)})" if np.isfinite(low) else text
    return f"nn_minf({text}, {c_float(high)})" if np.isfinite(high) else text

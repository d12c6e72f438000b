"""The arithmetic of `ir.fixed` as expressions, each in the cheapest form that is exact."""

from __future__ import annotations

from nnmcu.ir.fixed import Rescale, high_product
from nnmcu.ir.graph import Tensor
from nnmcu.kernels.expressions import Int, Real
from nnmcu.ops import Clamped

__all__ = ["Int", "clamped", "rescaled", "stored"]


def rescaled(x: Int, rescale: Rescale, plus: int = 0, negatives_matter: bool = True) -> Int:
    """By one constant for all channels, and then with `plus` added. Negative products may come
    out 1 too high if they do not matter."""
    multiplier, left, right = (n.item() for n in (rescale.multiplier, rescale.left, rescale.right))
    if not rescale.twice:
        return _rescaled_once(x, multiplier, right, plus)
    ends = rescale(x.low).item(), rescale(x.high).item()
    if (x * (1 << left)).is_wide:
        return Int.apply("nn_rescale_twice", *ends, x, multiplier, left, right) + plus
    if multiplier == 1 << 30:
        high = x * (1 << left - 1) if left else (x + 1) >> 1
    else:
        high = q31_product(x * (1 << left), Int.of(multiplier))
    if right and high.low < 0 and negatives_matter:
        if right > 30:
            return Int.apply("nn_shift_half_away", *ends, high, right) + plus
        high = less_if_negative(high)
    return shifted(high, right, plus)


def _rescaled_once(x: Int, multiplier: int, right: int, plus: int) -> Int:
    product = x * multiplier
    if product.is_wide and not x.is_wide and right:
        # The same rounding from one high word: the shift's spare bits move into the operands.
        if right > 32:
            return shifted(high_word(x, Int.of(multiplier), rounded=False), right - 32, plus)
        into_multiplier = min(32 - right, 31 - multiplier.bit_length())
        if not (scaled := x * (1 << 32 - right - into_multiplier)).is_wide:
            return high_word(scaled, Int.of(multiplier << into_multiplier), rounded=True) + plus
    return shifted(product, right, plus)


def less_if_negative(x: Int) -> Int:
    """Before a shift that rounds halves up, this makes it round them away from zero."""
    return Int.apply("less_if_negative", x.low - (x.low < 0), x.high - (x.high < 0), x)


def shifted(x: Int, bits: int, plus: int = 0) -> Int:
    """With halves rounded up. Where it fits, `plus` joins the rounding, and costs nothing."""
    half = 1 << bits >> 1
    if not (together := x + (half + (plus << bits))).is_wide:
        return together >> bits
    if (x + half).is_wide and not x.is_wide and bits > 1:
        return shifted(x >> bits - 1, 1, plus)
    return ((x + half) >> bits) + plus


def high_word(a: Int, b: Int, rounded: bool) -> Int:
    product, half = a * b, 1 << 31 if rounded else 0
    low, high = ((end + half) >> 32 for end in (product.low, product.high))
    return Int.apply("high_rounded" if rounded else "high", low, high, a, b)


def q31_product(a: Int, b: Int) -> Int:
    ends = [high_product(x, y).item() for x in (a.low, a.high) for y in (b.low, b.high)]
    return Int.apply("high_product", min(ends), max(ends), a, b)


def divided(x: Int, divisor: Int) -> Int:
    """By a positive number, with halves rounded away from zero."""
    known = divisor.constant
    if known and known & known - 1 == 0:
        return shifted(less_if_negative(x), known.bit_length() - 1) if known > 1 else x
    if known and max(-x.low, x.high) * known < 1 << 30:
        # The reciprocal is a little too large: enough to push halves outwards, and nothing else.
        return q31_product(x, Int.of((1 << 31) // known + 1))
    return Int.apply("nn_divide_half_away", min(x.low, 0), max(x.high, 0), x, divisor)


def stored(steps: Int, op: Clamped, output: Tensor, rescale: Rescale | None = None) -> Int:
    """The raw output, from a count of steps away from zero, or from what `rescale` makes one of."""
    low, high = op.raw_clamp(output)
    zero = output.zero_point
    raw = rescaled(steps, rescale, zero, low < zero) if rescale else steps + zero
    return raw.clamp(low, high)


def clamped(text: str, op: Clamped) -> str:
    """A float in C, with the op's clamp."""
    return Real(text).clamp(*op.clamp).text

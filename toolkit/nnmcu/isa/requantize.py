"""Finds the cheapest constants that turn a layer's sums into exactly its outputs.

An 8-bit output has only 255 steps, and both it and any candidate only rise with the sum. So a
candidate that is right on both sides of every step is right everywhere, and the constants need not
be TFLite's own: they can share one shift across the layer, hold the bias, or suit a core with no
long multiply. Where no such constants exist, TFLite's two roundings are spelt out.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.fixed import Ints, Rescale, ints
from nnmcu.ir.graph import Array

Constants = dict[str, Array]  # by name, each with a value for each channel
_TILTS, _TILT_GROWTH = 56, 1.13  # changes to a multiplier that are tried, up to about 800
_ADDEND_BITS = 30  # for the output's own bits and the shift: the addend holds the zero point


@dataclass(frozen=True)
class HighWord:
    """saturate((high_word((sum << left) + bias, multiplier) + addend) >> right)

    A shift of None differs between channels, and is among their constants. A clamp that is not
    that of saturation is reached in two steps: the addend holds a `lift` that brings the clamp's
    top to the top of the type, and after saturating that is taken away, and the bottom applied.
    """

    bits: int
    signed: bool  # otherwise the output saturates at zero
    left: int | None
    right: int | None
    biased: bool = True
    rounds: bool = False  # the high word is rounded
    sign: str = "none"  # negative values round away from zero in "none", "all" or "some" channels
    lift: int = 0
    bottom: int | None = None  # of a clamp that takes two steps


@dataclass(frozen=True)
class Split:
    """For 8-bit outputs on a core with no long multiply.

    With t = clamp(sum + bias, 0, span), it is (t * upper + (t * lower >> bits) + addend) >> SHIFT.
    If it `dips`, the addend is less by `dip` where the layer's own sum, t + start, is negative.
    """

    bits: int
    dips: bool = False

    SHIFT = 23


@dataclass(frozen=True, eq=False)
class Requantization:
    """What a layer asks for. `low` and `high` bound each channel's sum, bias included."""

    bias: Ints
    rescale: Rescale  # per channel
    zero_point: int
    clamp: tuple[int, int]
    low: Ints
    high: Ints

    @property
    def headroom(self) -> int:
        """How far every sum can be shifted left in 32 bits."""
        return _headroom(self.low, self.high)

    def outputs(self, sums: Ints) -> Ints:
        return ints(np.clip(self.rescale(sums) + self.zero_point, *self.clamp))

    @functools.cached_property
    def varies(self) -> Array:
        """The channels that are not constant. The others may have any scale, and must not count."""
        return np.asarray(self.outputs(self.low) != self.outputs(self.high))


def _headroom(low: Ints, high: Ints) -> int:
    return 31 - int(max(-low.min(), high.max())).bit_length()


def _varying_headroom(wanted: Requantization, origin: Ints | int = 0) -> int:
    """For sums that count from `origin`. A constant channel's may wrap, as it multiplies by 0."""
    return _headroom((wanted.low - origin)[wanted.varies], (wanted.high - origin)[wanted.varies])


def solve_high_word(
    wanted: Requantization, bits: int, most_left: int
) -> tuple[HighWord, Constants] | None:
    limit = 1 << bits - 1
    blank = HighWord(bits, wanted.clamp[0] < 0, None, None)
    if wanted.clamp not in ((-limit, limit - 1), (0, limit - 1)):
        (bottom, top), lift = wanted.clamp, limit - 1 - wanted.clamp[1]
        blank = replace(blank, signed=True, lift=lift, bottom=bottom)
        lifted = bottom + lift, top + lift
        wanted = replace(wanted, zero_point=wanted.zero_point + lift, clamp=lifted)
    found: tuple[HighWord, Constants] | None
    if wanted.varies.any():
        found = _common_shifts(wanted, blank, most_left) or _two_roundings(wanted, blank, most_left)
    else:
        zeros = np.zeros_like(wanted.bias)
        found = (
            replace(blank, left=0, right=1, biased=False),
            {"multiplier": zeros, "addend": zeros},
        )
    if found is None:
        return None
    # A constant channel is its addend alone, half a step up so that no sign correction moves it.
    (formula, constants), varies = found, wanted.varies
    right = 1 if formula.right is None else formula.right
    addend = (wanted.outputs(wanted.low) << right) + (1 << right >> 1)
    steady: dict[str, Ints | int] = {"addend": addend, "right": right, "sign": 32}
    return formula, {n: np.where(varies, each, steady.get(n, 0)) for n, each in constants.items()}


def _common_shifts(
    wanted: Requantization, formula: HighWord, most_left: int
) -> tuple[HighWord, Constants] | None:
    real = wanted.rescale.real * wanted.varies

    def shifts(headroom: int) -> tuple[int, int]:
        left = min(headroom, most_left, 16)
        right = left - 1 - int(np.frexp(real.max())[1])  # keeps the multipliers below 2**31
        excess = max(right + formula.bits + bool(formula.lift) - _ADDEND_BITS, 0)
        return max(left - excess, 0), right - excess

    if formula.bits == 8:
        # One bit stays spare, since the addend may stand for a sum at the far end of the range.
        left, right = shifts(_varying_headroom(wanted, wanted.bias) - 1)
        multipliers = ints(np.rint(real * 2.0 ** (32 + right - left)))

        def high_word(sums: Ints, multiplier: Ints, fraction: int) -> Ints:
            return ints(((sums << left) + fraction) * multiplier >> 32)

        fractions = [n * 37 % (1 << left) for n in range(1, min(1 << left, 24))]
        steps = _Steps.of(wanted, wanted.bias)
        if right > 0 and (constants := steps.fit(high_word, multipliers, right, fractions)):
            return replace(formula, left=left, right=right, biased="bias" in constants), constants
    left, right = shifts(_varying_headroom(wanted))
    scaled = real * 2.0 ** (32 + right - left)
    if wanted.rescale.twice or right < 1 or np.any(scaled % 1):
        return None
    addend = np.full_like(wanted.bias, 2 * wanted.zero_point + 1 << right - 1)
    constants = {"bias": wanted.bias << left, "multiplier": ints(scaled), "addend": addend}
    return replace(formula, left=left, right=right), constants


def _two_roundings(
    wanted: Requantization, formula: HighWord, most_left: int
) -> tuple[HighWord, Constants] | None:
    rescale = wanted.rescale
    lefts, rights = rescale.left[wanted.varies] + 1, rescale.right[wanted.varies]
    if (
        not rescale.twice
        or lefts.max() > min(_varying_headroom(wanted), most_left)
        or rights.max() + abs(wanted.zero_point).bit_length() > _ADDEND_BITS
    ):
        return None
    sign = "all" if rights.all() else "some"
    if wanted.clamp[0] >= wanted.zero_point or not rights.any():
        sign = "none"
    left = int(lefts[0]) if np.ptp(lefts) == 0 else None
    right = (
        int(rights[0]) if np.ptp(rights) == 0 and rights[0] + formula.bits < _ADDEND_BITS else None
    )
    constants = {"bias": wanted.bias << (left or 0)}
    if left is None:
        constants["left"] = rescale.left + 1
    constants["multiplier"] = rescale.multiplier
    constants["addend"] = (wanted.zero_point << rescale.right) + (1 << rescale.right >> 1)
    if sign == "some":
        constants["sign"] = ints(np.where(rescale.right > 0, 31, 32))
    if right is None:
        constants["right"] = rescale.right
    return replace(formula, left=left, right=right, rounds=True, sign=sign), constants


def solve_split(wanted: Requantization) -> tuple[Split, Constants] | None:
    varies, real = wanted.varies, wanted.rescale.real
    if wanted.clamp[1] - wanted.clamp[0] > 255 or not varies.any() or real[varies].max() > 0.9:
        return None
    steps = _Steps.of(wanted, np.zeros_like(wanted.bias))
    start, span = wanted.bias.copy(), np.zeros_like(wanted.bias)
    start[varies] = steps.short[:, 0]
    span[varies] = steps.reaching[:, -1] - steps.short[:, 0]
    bits = 32 - int(span.max()).bit_length()
    multipliers = ints(np.rint(real * varies * 2.0 ** (Split.SHIFT + bits)))
    steps, dips = _Steps.of(wanted, start), np.zeros_like(start)
    fitted = steps.fit(lambda t, m, _: t * m >> bits, multipliers, Split.SHIFT, [])
    if fitted is None and wanted.rescale.twice:
        # TFLite rounds negative products as if they were one less, before its right shift.
        right = wanted.rescale.right
        dips = ints(np.where(varies & (right > 0), (1 << Split.SHIFT) >> right, 0))
        steps = replace(steps, dip=dips[varies, None], dip_below=-start[varies, None])
        fitted = steps.fit(lambda t, m, _: t * m >> bits, multipliers, Split.SHIFT, [])
    if fitted is None:
        return None
    upper, lower = np.divmod(fitted["multiplier"], 1 << bits)
    addend = np.where(varies, fitted["addend"], wanted.outputs(wanted.low) << Split.SHIFT)
    constants = {"bias": wanted.bias - start, "span": span, "upper": upper, "lower": lower}
    constants["addend"] = addend
    if dips.any():
        constants |= {"start": np.where(varies, start, 0), "dip": dips}
    return Split(bits, bool(dips.any())), constants


@dataclass(frozen=True)
class _Steps:
    """For each channel that varies and each output level: the sums on either side of the step."""

    varies: Array
    levels: Ints
    reaching: Ints
    short: Ints
    can_reach: Array
    can_miss: Array
    dip: Ints | int = 0  # what is taken off the product of a sum that is less than `dip_below`
    dip_below: Ints | int = 0

    @staticmethod
    def of(wanted: Requantization, origin: Ints) -> _Steps:
        """With sums that count from `origin`."""
        levels = np.arange(wanted.clamp[0] + 1, wanted.clamp[1] + 1)
        rows = np.flatnonzero(wanted.varies)[:, None]
        rescale, steps = wanted.rescale[rows], levels - wanted.zero_point
        low, high = wanted.low[rows], wanted.high[rows]
        # The least sum that reaches each level lies within 3 of where the real product does.
        guess = ints(np.clip(np.ceil((steps - 0.5) / rescale.real), low - 8, high + 8)) - 3
        first = guess + sum(rescale(guess + n) < steps for n in range(6))
        reaching, short = np.clip(first, low, high), np.clip(first - 1, low, high)
        sides = rescale(reaching) >= steps, rescale(short) < steps
        return _Steps(wanted.varies, levels, reaching - origin[rows], short - origin[rows], *sides)

    def fit(
        self,
        product: Callable[[Ints, Ints, int], Ints],
        multipliers: Ints,
        right: int,
        fractions: list[int],
    ) -> Constants | None:
        """Constants for (product(sum, multiplier, bias) + addend) >> right, near `multipliers`."""
        floors = np.where(self.can_reach, self.levels << right, -(1 << 40))
        ceilings = np.where(self.can_miss, self.levels << right, 1 << 40)
        floors = floors + self.dip * (self.reaching < self.dip_below)
        ceilings = ceilings + self.dip * (self.short < self.dip_below)
        sides = np.stack([self.reaching, self.short, floors, ceilings])
        rows, found = np.flatnonzero(self.varies), np.zeros((3, len(multipliers)), np.int64)
        for attempt, (tilt, fraction) in enumerate(_nudges(fractions)):
            multiplier = np.maximum(multipliers[rows] + tilt, 0)
            at, before = sides[2:] - product(sides[:2], multiplier[:, None], fraction)
            addend, slack = at.max(1), before.min(1) - at.max(1)
            fits = (slack > 0) & ((multiplier >> 31 == 0) | (multipliers[rows] >> 31 > 0))
            found[:, rows[fits]] = np.stack([np.full_like(addend, fraction), multiplier, addend])[
                :, fits
            ]
            rows, sides = rows[~fits], sides[:, ~fits]
            if not len(rows):
                constants = dict(zip(("bias", "multiplier", "addend"), found, strict=True))
                return {
                    name: each for name, each in constants.items() if name != "bias" or each.any()
                }
            if attempt == 0 and slack.min() < -64:
                break  # a step is out by far more than rounding: the function is not linear
        return None


def _nudges(fractions: list[int]) -> Iterator[tuple[int, int]]:
    """Changes to the multiplier, and biases of less than one unit of the sum."""
    for tilt in sorted({int(_TILT_GROWTH**n) - 1 for n in range(_TILTS)}):
        yield from ((tilt, 0), (-tilt - 1, 0))
    for fraction in fractions:
        yield from ((tilt, fraction) for tilt in (0, 1, -1, 2, -2))

"""From accumulators to stored outputs on ARMv7E-M, in as few instructions as stay exact.

Every form computes `saturate((high_word((sum + bias << left) * multiplier) + addend) >> right)`.
The cheapest has one `left` and one `right` for the layer, so that both shifts are free, and is
found by solving for constants that give the same output for every sum that can occur. Otherwise
the constants are TFLite's own, with its two roundings spelt out.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.fixed import Ints, Rescale, ints
from nnmcu.ir.graph import Array
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register

Columns = dict[str, Ints]  # for each named constant, its value for each channel
_LONGEST_SHIFT = 30  # less the output's bits: the addend holds the zero point, shifted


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


def _headroom(low: Ints, high: Ints) -> int:
    return 31 - int(max(-low.min(), high.max())).bit_length()


@dataclass(frozen=True)
class Form:
    """The instructions. A shift of None is a column, and differs between channels."""

    saturate: tuple[str, int]
    left: int | None
    right: int | None
    biased: bool = True
    rounds: bool = False  # the high word is rounded
    sign: str = "none"  # negative values round away from zero in "none", "all" or "some" channels

    @property
    def store(self) -> str:
        return "strb" if self.saturate[1] <= 8 else "strh"


def solve(wanted: Requantization, bits: int, most_left: int = 31) -> tuple[Form, Columns] | None:
    """The cheapest exact form for an output of this many bits, if there is one."""
    limit = 1 << bits - 1
    saturate = {(-limit, limit - 1): ("ssat", bits), (0, limit - 1): ("usat", bits - 1)}
    if wanted.clamp not in saturate or wanted.headroom < 0:
        return None
    how = saturate[wanted.clamp]
    ends = [
        np.clip(wanted.rescale(end) + wanted.zero_point, *wanted.clamp)
        for end in (wanted.low, wanted.high)
    ]
    varies = ends[0] != ends[1]  # the others may have any scale at all, and must not count
    if not varies.any():
        return None
    found = _common_shifts(wanted, how, varies, most_left)
    found = found or _two_roundings(wanted, how, varies, most_left)
    if found is None:
        return None
    form, columns = found
    # A constant channel is its addend alone, half a step up so that no sign correction moves it.
    right = 1 if form.right is None else form.right
    steady = {"addend": (ends[0] << right) + (1 << right >> 1), "right": right, "sign": 32}
    return form, {
        name: np.where(varies, column, steady.get(name, 0)) for name, column in columns.items()
    }


def _common_shifts(
    wanted: Requantization, saturate: tuple[str, int], varies: Array, most_left: int
) -> tuple[Form, Columns] | None:
    real = wanted.rescale.real * varies

    def shifts(headroom: int) -> tuple[int, int]:
        left = min(headroom, most_left, 16)
        right = left - 1 - int(np.frexp(real.max())[1])  # keeps the multipliers below 2**31
        excess = max(right - (_LONGEST_SHIFT - saturate[1] - (saturate[0] == "usat")), 0)
        return max(left - excess, 0), right - excess

    if saturate[1] <= 8:  # few enough steps to fit each, and then the addend can hold the bias
        left, right = shifts(_headroom(wanted.low - wanted.bias, wanted.high - wanted.bias + 1))
        multiplier = ints(np.rint(real * 2.0 ** (32 + right - left)))
        if right > 0 and (columns := _fit_steps(wanted, multiplier, left, right, varies)):
            return Form(saturate, left, right, biased="bias" in columns), columns
    left, right = shifts(wanted.headroom)
    scaled = real * 2.0 ** (32 + right - left)
    if wanted.rescale.twice or right < 1 or np.any(scaled % 1):
        return None
    addend = np.full_like(wanted.bias, 2 * wanted.zero_point + 1 << right - 1)
    columns = {"bias": wanted.bias << left, "multiplier": ints(scaled), "addend": addend}
    return Form(saturate, left, right), columns


def _fit_steps(
    wanted: Requantization, multipliers: Ints, left: int, right: int, varies: Array
) -> Columns | None:
    """Nudges each channel's constants until both sides of every step of its output are right.

    Both functions only rise, so agreement at the steps is agreement everywhere.
    """
    levels = np.arange(wanted.clamp[0] + 1, wanted.clamp[1] + 1)
    rows = np.flatnonzero(varies)
    rescale, steps = wanted.rescale[rows[:, None]], levels - wanted.zero_point
    low, high, bias = (each[rows, None] for each in (wanted.low, wanted.high, wanted.bias))
    # The least sum that reaches each level lies within 3 of where the real product does.
    guess = ints(np.clip(np.ceil((steps - 0.5) / rescale.real), low - 8, high + 8)) - 3
    first = guess + sum(rescale(guess + n) < steps for n in range(6))
    reaching, short = np.clip(first, low, high), np.clip(first - 1, low, high)
    floors = np.where(rescale(reaching) >= steps, levels << right, -(1 << 40))
    ceilings = np.where(rescale(short) < steps, levels << right, 1 << 40)
    sides = np.stack([reaching - bias << left, short - bias << left, floors, ceilings])
    found = np.zeros((3, len(multipliers)), np.int64)
    for attempt, (tilt, fraction) in enumerate(_nudges(left)):
        multiplier = np.clip(multipliers[rows] + tilt, 0, (1 << 31) - 1)
        at, before = sides[2:] - ((sides[:2] + fraction) * multiplier[:, None] >> 32)
        addend, fits = at.max(1), at.max(1) < before.min(1)
        found[:, rows[fits]] = np.stack([np.full_like(addend, fraction), multiplier, addend])[
            :, fits
        ]
        rows, sides = rows[~fits], sides[:, ~fits]
        if not len(rows):
            columns = dict(zip(("bias", "multiplier", "addend"), found, strict=True))
            return {name: each for name, each in columns.items() if name != "bias" or each.any()}
        if attempt == 0 and (at.max(1) - before.min(1)).max() > 64:
            return None  # a step is out by far more than rounding: the function is not linear
    return None


def _nudges(left: int) -> Iterator[tuple[int, int]]:
    """Changes to the multiplier, and biases of less than one unit of the sum."""
    for tilt in range(24):
        yield from ((tilt, 0), (-tilt - 1, 0))
    for fraction in range(1, min(1 << left, 24)):
        for tilt in (0, 1, -1, 2, -2):
            yield tilt, fraction * 37 % (1 << left)


def _two_roundings(
    wanted: Requantization, saturate: tuple[str, int], varies: Array, most_left: int
) -> tuple[Form, Columns] | None:
    rescale = wanted.rescale
    if not rescale.twice:
        return None
    lefts, rights = rescale.left[varies] + 1, rescale.right[varies]
    room = _LONGEST_SHIFT - abs(wanted.zero_point).bit_length()
    if lefts.max() > min(wanted.headroom, most_left) or rights.max() > room:
        return None
    sign = "all" if rights.all() else "some"
    if wanted.clamp[0] >= wanted.zero_point or not rights.any():
        sign = "none"
    left = int(lefts[0]) if np.ptp(lefts) == 0 else None
    right = int(rights[0]) if np.ptp(rights) == 0 and rights[0] + saturate[1] < 30 else None
    columns = {"bias": wanted.bias << (left or 0)}
    if left is None:
        columns["left"] = rescale.left + 1
    columns["multiplier"] = rescale.multiplier
    columns["addend"] = (wanted.zero_point << rescale.right) + (1 << rescale.right >> 1)
    if sign == "some":  # shifting right by 31 gives the sign, and by 32 nothing
        columns["sign"] = ints(np.where(rescale.right > 0, 31, 32))
    if right is None:
        columns["right"] = rescale.right
    return Form(saturate, left, right, rounds=True, sign=sign), columns


def add_bias(
    asm: Assembler,
    form: Form,
    column: Callable[[str], Register],
    sums: Sequence[Register],
    low: int,
) -> list[Register]:
    """One channel's biased and shifted sums, from sums that lie `low` bits up in their words."""
    shift = (form.left or 0) - low
    direction = "lsl" if shift > 0 else "asr"
    if not form.biased:
        return [asm.new(direction, each, abs(shift)) if shift else each for each in sums]
    bias, how = column("bias"), [f"{direction} #{abs(shift)}"] * (shift != 0)
    return [asm.new("add", bias, each, *how) for each in sums]


def finish(
    asm: Assembler, form: Form, column: Callable[[str], Register], sums: Sequence[Register]
) -> list[Register]:
    """One channel's outputs, from its biased sums. `column` loads a constant by name."""
    if form.left is None:
        left = column("left")
        sums = [asm.new("lsl", each, left) for each in sums]
    multiplier, addend = column("multiplier"), column("addend")
    values = []
    for each in sums:
        value = asm.new("smmlar" if form.rounds else "smmla", each, multiplier, addend)
        if form.sign == "all":
            value = asm.new("add", value, each, "asr #31")
        elif form.sign == "some":
            value = asm.new("sub", value, asm.new("lsr", each, column("sign")))
        values.append(value)
    if form.right is None:
        right = column("right")
        values = [asm.new("asr", each, right) for each in values]
    how = [f"asr #{form.right}"] if form.right else []
    return [asm.new(*form.saturate, each, *how, bank="low") for each in values]

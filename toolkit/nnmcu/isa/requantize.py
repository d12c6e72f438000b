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
        return 31 - int(max(-self.low.min(), self.high.max())).bit_length()


@dataclass(frozen=True)
class Form:
    """The instructions. A shift of None is a column, and differs between channels."""

    saturate: tuple[str, int]
    left: int | None
    right: int | None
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
    left = min(wanted.headroom, most_left, 16)
    right = left - 1 - int(np.frexp(real.max())[1])  # keeps the multipliers below 2**31
    excess = max(right - (_LONGEST_SHIFT - saturate[1] - (saturate[0] == "usat")), 0)
    left, right = max(left - excess, 0), right - excess
    if right < 1:
        return None
    scaled = real * 2.0 ** (32 + right - left)
    columns = {"bias": wanted.bias << left, "multiplier": ints(np.rint(scaled))}
    if not wanted.rescale.twice and np.array_equal(scaled, columns["multiplier"]):
        columns["addend"] = np.full_like(wanted.bias, 2 * wanted.zero_point + 1 << right - 1)
    elif saturate[1] > 8 or not _fit_thresholds(wanted, columns, left, right, varies):
        return None
    return Form(saturate, left, right), columns


def _fit_thresholds(
    wanted: Requantization, columns: Columns, left: int, right: int, varies: Array
) -> bool:
    """Adds the addends, nudging the other columns until both sides of every step come out right.

    Both functions only rise, so agreement at the steps is agreement everywhere.
    """
    levels = np.arange(wanted.clamp[0] + 1, wanted.clamp[1] + 1)
    rows = np.flatnonzero(varies)
    rescale, steps = wanted.rescale[rows[:, None]], levels - wanted.zero_point
    low, high = wanted.low[rows, None], wanted.high[rows, None]
    # The least sum that reaches each level lies within 3 of where the real product does.
    guess = ints(np.clip(np.ceil((steps - 0.5) / rescale.real), low - 8, high + 8)) - 3
    first = guess + sum(rescale(guess + n) < steps for n in range(6))
    reaching, short = np.clip(first, low, high), np.clip(first - 1, low, high)
    can_reach, can_miss = rescale(reaching) >= steps, rescale(short) < steps
    columns["addend"] = np.zeros_like(wanted.bias)
    for tilt, fraction in _nudges(left):
        multiplier = np.clip(columns["multiplier"][rows, None] + tilt, 0, (1 << 31) - 1)
        at, before = (((sums << left) + fraction) * multiplier >> 32 for sums in (reaching, short))
        least = np.where(can_reach, (levels << right) - at, -(1 << 40)).max(1)
        fits = least < np.where(can_miss, (levels << right) - before, 1 << 40).min(1)
        columns["multiplier"][rows[fits]] = multiplier[fits, 0]
        columns["addend"][rows[fits]] = least[fits]
        columns["bias"][rows[fits]] += fraction
        if fits.all():
            return True
        if fits.mean() < 0.25 and (tilt, fraction) == (0, 0) and len(rows) > 3:
            break
        rows, reaching, short, can_reach, can_miss = (
            each[~fits] for each in (rows, reaching, short, can_reach, can_miss)
        )
    return False


def _nudges(left: int) -> Iterator[tuple[int, int]]:
    for fraction in range(min(1 << left, 12)):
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
    return Form(saturate, left, right, True, sign), columns


def add_bias(
    asm: Assembler,
    form: Form,
    column: Callable[[str], Register],
    sums: Sequence[Register],
    low: int,
) -> list[Register]:
    """One channel's biased and shifted sums, from sums that lie `low` bits up in their words."""
    bias, shift = column("bias"), (form.left or 0) - low
    how = [f"lsl #{shift}" if shift > 0 else f"asr #{-shift}"] if shift else []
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

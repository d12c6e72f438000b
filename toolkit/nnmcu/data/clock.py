"""The time column of a log, and the gaps in it."""

import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import numpy as np

from nnmcu.ir.graph import Array

_GAP_STEPS = 3  # a pause this many times as long as the usual ones ends a recording
_DAY_SECONDS = 24 * 3600
_TIME_OF_DAY = re.compile(r"(.*?)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(am|pm)?(.*)", re.I)

Clock = Callable[[str], float]  # from a cell to a time in some one unit; raises ValueError


def find_clock(cells: Sequence[str]) -> Clock | None:
    """The way of writing times that most of these cells follow, if there is one."""
    for clock in (_number, _iso_date, _TimeOfDay()):
        if 2 * len(times_of(clock, cells)) > len(cells):
            return clock
    return None


def times_of(clock: Clock, cells: Sequence[str]) -> list[float]:
    """Of those cells that hold one."""
    times = []
    for cell in cells:
        try:
            times.append(clock(cell))
        except ValueError:
            continue
    return times


def runs_backwards(pauses: Array) -> bool:
    return bool(np.sum(pauses < 0) > np.sum(pauses > 0))


def rows_after_gaps(pauses: Array) -> list[int]:
    """Where the time jumps back, or pauses for much longer than it usually does."""
    if not np.any(pauses > 0):
        return []
    # Not the median, since a logger may get its rows in bursts.
    usual = np.percentile(pauses[pauses > 0], 95, method="lower", overwrite_input=True)
    return [int(row) for row in np.flatnonzero((pauses < 0) | (pauses > _GAP_STEPS * usual))]


def _number(cell: str) -> float:
    value = float(cell.replace(",", "."))
    if not math.isfinite(value):
        raise ValueError(cell)
    return value


def _iso_date(cell: str) -> float:
    date = datetime.fromisoformat(cell.strip())
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


class _TimeOfDay:
    """Hours and minutes beside a date in any form, which could have its day or its month first.

    The date is not read. Each new one counts as the next day, which is enough to show a gap.
    """

    def __init__(self) -> None:
        self._days: dict[tuple[str, str], int] = {}

    def __call__(self, cell: str) -> float:
        match = _TIME_OF_DAY.fullmatch(cell.strip())
        if not match:
            raise ValueError(cell)
        before, hours, minutes, seconds, half, after = match.groups()
        hour = int(hours)
        if half:
            hour = hour % 12 + (12 if half.lower() == "pm" else 0)
        day = self._days.setdefault((before.strip(), after.strip()), len(self._days))
        return day * _DAY_SECONDS + hour * 3600 + int(minutes) * 60 + _number(seconds or "0")

"""A stretch of code without branches, while it is being scheduled.

Instructions are known by their places in the written order, and a set of them is a bit for each.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nnmcu.isa.dependencies import predecessors
from nnmcu.isa.instructions import Instruction
from nnmcu.isa.pressure import WINDOW, BlockPressure
from nnmcu.isa.timing import Demand, Scoreboard, Timing

_CHOICES = 10  # of the instructions that are ready, how many are weighed
_STRETCH = 16  # instructions that share a busiest unit, which is judged over twice as many
# Among instructions that can issue in the same slot, these fractions of a slot decide.
_FOR_LEADING, _FOR_BUSIEST_UNIT, _FOR_EACH_PLACE = 0.5, 0.2, 0.005

Choice = tuple[int, int, int]  # a place, the profile that it leaves, and the slot of its issue


@dataclass(slots=True)
class Partial:
    """The start of a schedule."""

    order: list[int]
    done: int  # the set of those places
    ready: list[int]  # the places whose predecessors are all done, in order
    profile: int  # of the registers in use
    scoreboard: Scoreboard

    def copy(self) -> Partial:
        order, ready = self.order.copy(), self.ready.copy()
        return Partial(order, self.done, ready, self.profile, self.scoreboard.copy())


class Block:
    """Says which instructions can come next in a partial schedule, and adds them to it."""

    def __init__(
        self, code: Sequence[Instruction], pressure: BlockPressure, timing: Timing
    ) -> None:
        self.timing, self._pressure = timing, pressure
        self.demands = [timing.demand(each) for each in code]
        self._predecessors = predecessors(code)
        self._successors: list[list[int]] = [[] for _ in code]
        self._waits_for = [0] * len(code)  # the predecessors again, as bits
        for place, before in enumerate(self._predecessors):
            for earlier in before:
                self._successors[earlier].append(place)
                self._waits_for[place] |= 1 << earlier
        self._bonuses = [
            _FOR_LEADING * demand.leads + _FOR_BUSIEST_UNIT * (demand.unit == unit)
            for demand, unit in zip(self.demands, _busiest_units(self.demands), strict=False)
        ]
        self.aim_at(self._places_without_waits())

    def aim_at(self, deadlines: list[int]) -> None:
        """Sets the place by which each instruction should come, which says how urgent it is."""
        self.deadlines = deadlines
        pairs = zip(deadlines, self._bonuses, strict=True)
        self._ranks = [_FOR_EACH_PLACE * deadline - bonus for deadline, bonus in pairs]

    def _places_without_waits(self) -> list[int]:
        """Each one's written place, or an earlier one if a successor would wait for its result."""
        demands, places = self.demands, list(range(len(self.demands)))
        for place in reversed(range(len(demands))):
            results = dict(demands[place].holds)
            for successor in self._successors[place]:
                wait = 0
                for each, delay in demands[successor].needs:
                    if each in results and results[each] - delay > wait:
                        wait = results[each] - delay
                places[place] = min(places[place], places[successor] - self.timing.lead * wait)
        return places

    def latest_places(self) -> list[int]:
        """Each one's place if the block is scheduled from its end, with registers to spare."""
        demands = [each.mirrored() for each in self.demands]
        unplaced = [len(each) for each in self._successors]
        ready = [place for place, count in enumerate(unplaced) if not count]
        scoreboard, places = Scoreboard(), [0] * len(demands)
        for position in reversed(range(len(demands))):
            near = [n for n in ready[-_CHOICES // 2 - 1 :] if n > ready[-1] - WINDOW]
            place = min(reversed(near), key=lambda n: scoreboard.earliest(demands[n]))
            scoreboard.issue(demands[place])
            ready.remove(place)
            places[place] = position
            for earlier in self._predecessors[place]:
                unplaced[earlier] -= 1
                if not unplaced[earlier]:
                    insort(ready, earlier)
        return places

    def start(self, scoreboard: Scoreboard) -> Partial:
        ready = [place for place, before in enumerate(self._waits_for) if not before]
        return Partial([], 0, ready, self._pressure.profile, scoreboard)

    def soonest_first(self) -> list[int]:
        partial = self.start(Scoreboard())
        while partial.ready:
            self.take(partial, next(self.choices(partial)))
        return partial.order

    def choices(self, partial: Partial) -> Iterator[Choice]:
        """What can come next. There is always the first in the written order.

        First the soonest; then one that needs this very slot; then one that feeds the busiest
        unit; then the most urgent. Last come those that take a register from a more urgent one.
        """
        earliest, demands, ranks = partial.scoreboard.earliest, self.demands, self._ranks
        first, hoisted = partial.ready[0], self._pressure.hoisted
        places = partial.ready[: min(_CHOICES, bisect_left(partial.ready, first + WINDOW - 1))]
        ranked = sorted([((slot := earliest(demands[n])) + ranks[n], n, slot) for n in places])
        robbers = []
        for _, place, slot in ranked:
            if place == first:
                yield place, partial.profile, slot
            elif (profile := hoisted(partial.profile, first, place, partial.done)) is None:
                continue
            elif self.timing.repays_search and self._robs(partial, place, profile, places):
                robbers.append((place, profile, slot))
            else:
                yield place, profile, slot
        yield from robbers

    def _robs(self, partial: Partial, place: int, profile: int, places: list[int]) -> bool:
        """Whether one of the other places is more urgent, and fits now but would not then."""
        pressure, first, done = self._pressure, places[0], partial.done
        for other in places[1:] if pressure.born[place] else ():
            if (
                self.deadlines[other] < self.deadlines[place]
                and pressure.born[other]
                and pressure.hoisted(partial.profile, first, other, done) is not None
                and pressure.hoisted(profile, first, other, done | 1 << place) is None
            ):
                return True
        return False

    def take(self, partial: Partial, choice: Choice) -> None:
        (place, profile, slot), ready, first = choice, partial.ready, partial.ready[0]
        partial.order.append(place)
        partial.done |= 1 << place
        partial.scoreboard.issue_in(slot, self.demands[place])
        ready.remove(place)
        for successor in self._successors[place]:
            if not self._waits_for[successor] & ~partial.done:
                insort(ready, successor)
        partial.profile = self._pressure.advanced(profile, ready[0] - first if ready else 0)


def _busiest_units(demands: Sequence[Demand]) -> Iterator[str | None]:
    """For each instruction, the unit that is used most around it."""
    for start in range(0, len(demands), _STRETCH):
        near = demands[max(0, start - _STRETCH // 2) : start + _STRETCH + _STRETCH // 2]
        work = Counter(each.unit for each in near if each.unit)
        yield from [max(work, key=work.__getitem__, default=None)] * _STRETCH

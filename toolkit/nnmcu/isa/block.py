"""A stretch of code without branches, while it is being scheduled.

Instructions are known by their places in the written order, and a set of them is a bit for each.
"""

from __future__ import annotations

import math
from bisect import insort
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nnmcu.isa.dependencies import predecessors
from nnmcu.isa.instructions import Instruction
from nnmcu.isa.pressure import WINDOW, BlockPressure
from nnmcu.isa.timing import Demand, Scoreboard, Timing

_CHOICES = 10  # of the instructions that are ready, how many are weighed
_STRETCH = 16  # instructions that share a bottleneck, which is judged over twice as many
# Among instructions that can issue in the same slot, these fractions of a slot decide.
_FOR_LEADING, _FOR_BUSIEST_UNIT, _FOR_EACH_PLACE = 0.5, 0.2, 0.005


class Bottleneck(NamedTuple):
    """The unit that is used most around an instruction."""

    unit: str
    limits: bool  # it has more work than the issue slots have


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
        self, code: Sequence[Instruction], pressure: BlockPressure, timing: Timing, lead: int
    ) -> None:
        self.timing, self._pressure = timing, pressure
        self.demands = [timing.demand(each) for each in code]
        self.bottlenecks = _bottlenecks(self.demands)
        self._successors: list[list[int]] = [[] for _ in code]
        self._predecessors = [0] * len(code)
        for place, before in enumerate(predecessors(code)):
            for earlier in before:
                self._successors[earlier].append(place)
                self._predecessors[place] |= 1 << earlier
        self._deadlines = _deadlines(self.demands, self._successors, lead)
        self._ranks = [
            _FOR_EACH_PLACE * deadline
            - _FOR_LEADING * demand.leads
            - _FOR_BUSIEST_UNIT * (demand.unit == bottleneck.unit != "")
            for demand, deadline, bottleneck in zip(
                self.demands, self._deadlines, self.bottlenecks, strict=True
            )
        ]

    def start(self, scoreboard: Scoreboard) -> Partial:
        ready = [place for place, before in enumerate(self._predecessors) if not before]
        return Partial([], 0, ready, self._pressure.profile, scoreboard)

    def soonest_first(self) -> list[int]:
        partial = self.start(Scoreboard())
        while partial.ready:
            self.take(partial, *next(self.choices(partial)))
        return partial.order

    def choices(self, partial: Partial, by_slot: float = math.inf) -> Iterator[tuple[int, int]]:
        """The places that can come next by a slot, best first, with the profiles that they leave.

        First the soonest; then one that needs this very slot; then one that feeds the busiest
        unit; then the most urgent. Last come those that take a register from a more urgent one.
        """
        earliest, demands, ranks = partial.scoreboard.earliest, self.demands, self._ranks
        first, hoisted = partial.ready[0], self._pressure.hoisted
        places = [n for n in partial.ready[:_CHOICES] if n < first + WINDOW - 1]
        starts = [(earliest(demands[n]), n) for n in places]
        robbers = []
        for _, place in sorted([(slot + ranks[n], n) for slot, n in starts if slot <= by_slot]):
            if place == first:
                yield place, partial.profile
            elif (profile := hoisted(partial.profile, first, place, partial.done)) is None:
                continue
            elif self.timing.repays_search and self._robs(partial, place, profile, places):
                robbers.append((place, profile))
            else:
                yield place, profile
        yield from robbers

    def _robs(self, partial: Partial, place: int, profile: int, places: list[int]) -> bool:
        """Whether one of the other places is more urgent, and fits now but would not then."""
        pressure, first, done = self._pressure, places[0], partial.done
        return bool(pressure.born[place]) and any(
            self._deadlines[other] < self._deadlines[place]
            and pressure.born[other]
            and pressure.hoisted(profile, first, other, done | 1 << place) is None
            and pressure.hoisted(partial.profile, first, other, done) is not None
            for other in places[1:]
        )

    def take(self, partial: Partial, place: int, profile: int) -> None:
        """Adds one of the choices."""
        ready, first = partial.ready, partial.ready[0]
        partial.profile = profile
        partial.order.append(place)
        partial.done |= 1 << place
        partial.scoreboard.issue(self.demands[place])
        ready.remove(place)
        for successor in self._successors[place]:
            if not self._predecessors[successor] & ~partial.done:
                insort(ready, successor)
        if place == first and ready:
            partial.profile = self._pressure.advanced(partial.profile, ready[0] - first)


def _deadlines(demands: Sequence[Demand], successors: Sequence[list[int]], lead: int) -> list[int]:
    """Each one's place in the written order, or earlier if a successor would wait for its result:
    by `lead` places for each cycle of that wait."""
    deadlines = list(range(len(demands)))
    for place in reversed(range(len(demands))):
        results = dict(demands[place].holds)
        for successor in successors[place]:
            wait = 0
            for each, delay in demands[successor].needs:
                if each in results and results[each] - delay > wait:
                    wait = results[each] - delay
            deadlines[place] = min(deadlines[place], deadlines[successor] - lead * wait)
    return deadlines


def _bottlenecks(demands: Sequence[Demand]) -> list[Bottleneck]:
    found: list[Bottleneck] = []
    for start in range(0, len(demands), _STRETCH):
        near = demands[max(0, start - _STRETCH // 2) : start + _STRETCH + _STRETCH // 2]
        work = Counter[str]()
        for each in near:
            if each.unit:
                work[each.unit] += each.unit_slots
        unit = max(work, key=work.__getitem__, default="")
        found += [Bottleneck(unit, work[unit] > sum(each.slots for each in near))] * _STRETCH
    return found[: len(demands)]

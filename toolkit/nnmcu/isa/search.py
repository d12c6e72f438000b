"""A beam search for a better order of a block than the one that takes the soonest instruction.

Soonest first is short-sighted: it may use up all that could fill a later stall, or leave a chain
of slow results for the end. So this keeps the few best partial schedules of each length.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from nnmcu.isa.block import Block, Partial
from nnmcu.isa.instructions import Instruction
from nnmcu.isa.timing import Scoreboard

_SHORT_BLOCK = 160  # instructions
_WIDTH, _SHORT_WIDTH = 5, 8  # the partial schedules that are kept
_BRANCHING = 4  # the choices that are tried after each
_SLOTS_FOR_EACH_PLACE = 0.03  # the price of taking an instruction ahead of its deadline
_NEAR_ENOUGH = 1.02  # times the lower bound, for an order that is not worth a search


def best_order(block: Block, branch: Instruction | None) -> list[int]:
    """With a `branch`, the block is the body of that loop."""
    order = block.soonest_first()
    search, is_short = _Search(block, branch), len(order) <= _SHORT_BLOCK
    order = search.best(order, _SHORT_WIDTH if is_short else _WIDTH)
    if is_short:  # where its end matters
        block.aim_at(block.latest_places())
        order = search.best(order, _SHORT_WIDTH)
    return order


class _Search:
    """The search through one block."""

    def __init__(self, block: Block, branch: Instruction | None) -> None:
        self._block, self._branch = block, branch
        work = Counter({"issue": sum(each.slots for each in block.demands)})
        for each in block.demands:
            work[each.unit] += each.unit_slots if each.unit else 0
        self._fewest_slots = max(work.values())

    def best(self, order: list[int], width: int) -> list[int]:
        if self._slots(order) <= _NEAR_ENOUGH * self._fewest_slots:
            return order
        scoreboard = Scoreboard()
        if self._branch:  # a pass starts with what the last one left in the pipeline
            self._play(scoreboard, order)
        beam = [(0.0, self._block.start(scoreboard))]
        for _ in order:
            beam = self._longer(beam, width)
        return min(order, *(partial.order for _, partial in beam), key=self._slots)

    def _longer(self, beam: list[tuple[float, Partial]], width: int) -> list[tuple[float, Partial]]:
        """The best partial schedules with one more instruction.

        Each comes with its credit: the slots that its instructions take without any stall, less
        the price of their deadlines. The best is the one whose time exceeds its credit least.
        """
        block, options = self._block, []
        for number, (credit, partial) in enumerate(beam):
            for choice in islice(block.choices(partial), _BRANCHING):
                place, _, slot = choice
                slots = block.demands[place].slots
                gained = credit + slots - _SLOTS_FOR_EACH_PLACE * block.deadlines[place]
                options.append((slot + slots - gained, number, place, choice, gained))
        kept: dict[tuple[int, int], tuple[float, Partial]] = {}
        for _, number, place, choice, credit in sorted(options):
            partial = beam[number][1]
            if (partial.done, place) not in kept:
                kept[partial.done, place] = credit, (longer := partial.copy())
                block.take(longer, choice)
                if len(kept) == width:
                    break
        return list(kept.values())

    def _play(self, scoreboard: Scoreboard, order: Iterable[int]) -> None:
        for place in order:
            scoreboard.issue(self._block.demands[place])
        if self._branch:
            scoreboard.issue(self._block.timing.demand(self._branch))
            scoreboard.stall(self._block.timing.taken_cycles(self._branch))

    def _slots(self, order: list[int]) -> float:
        """What the block takes. In a loop, the mean of two later passes, which may pair unlike."""
        scoreboard = Scoreboard()
        self._play(scoreboard, order)
        if not self._branch:
            return scoreboard.slot
        start = scoreboard.slot
        self._play(scoreboard, order)
        self._play(scoreboard, order)
        return (scoreboard.slot - start) / 2

"""Searches for an order of a block in which the core never waits.

Taking the soonest instruction can be short-sighted: a load that fills an idle slot may take the
last free register from a more urgent one. So this is a depth-first search that keeps to a pace, at
which the nearby bottleneck is always busy. When no next instruction keeps up, it tries others for
the last few. If that fails too, it allows one more cycle and starts again a little way back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nnmcu.isa.block import Block, Partial
from nnmcu.isa.instructions import Instruction
from nnmcu.isa.timing import Scoreboard

_TRIES = 100  # without getting further, before a cycle is given up
_FEWEST_TRIES = 8  # the same, once the block has had its share of them
_TRIES_FOR_EACH_INSTRUCTION = 3
_NEAR_ENOUGH = 1.02  # times the pace, for an order that is not worth a search
_STEPS_BACK = 16
_MOST_ENDINGS = 8
_SEAM = 4  # the instructions at the top of a loop that its end can still delay


class _Step(NamedTuple):
    """A partial schedule that has kept the pace."""

    partial: Partial
    due_slot: int  # in which the next instruction should issue


def improved(block: Block, order: list[int], branch: Instruction | None) -> list[int]:
    """The given order, or a faster one. With a `branch`, the block is the body of that loop."""
    search = _Search(block, branch)
    if search.slots(order) <= _NEAR_ENOUGH * search.fewest_slots:
        return order
    scoreboard = Scoreboard()
    if branch:
        search.play(scoreboard, order)
    return min(order, *search.orders(scoreboard), key=search.slots)


class _Search:
    """The search through one block."""

    def __init__(self, block: Block, branch: Instruction | None) -> None:
        self._block, self._branch = block, branch
        self._tries_left = _TRIES_FOR_EACH_INSTRUCTION * len(block.demands) + _TRIES
        self._paces = [  # the slots that each adds at best; none if the bottleneck hides it
            (demand.unit_slots if demand.unit == unit else 0) if limits else demand.slots
            for demand, (unit, limits) in zip(block.demands, block.bottlenecks, strict=True)
        ]
        self.fewest_slots = sum(self._paces)

    def play(self, scoreboard: Scoreboard, order: Iterable[int]) -> None:
        """With the branch, if there is one."""
        for place in order:
            scoreboard.issue(self._block.demands[place])
        if self._branch:
            scoreboard.issue(self._block.timing.demand(self._branch))
            scoreboard.stall(self._block.timing.taken_cycles(self._branch))

    def slots(self, order: list[int]) -> float:
        """What the block takes. In a loop, the mean of two later passes, which may pair unlike."""
        scoreboard = Scoreboard()
        self.play(scoreboard, order)
        if not self._branch:
            return scoreboard.slot
        start = scoreboard.slot
        self.play(scoreboard, order)
        self.play(scoreboard, order)
        return (scoreboard.slot - start) / 2

    def orders(self, scoreboard: Scoreboard) -> list[list[int]]:
        """Whole schedules, which differ only in their ends."""
        path = [_Step(self._block.start(scoreboard), scoreboard.slot + scoreboard.slot % 2)]
        orders: list[list[int]] = []
        while not orders:
            path = self._explore(path, orders)
            path = [_Step(partial, due_slot + 2) for partial, due_slot in path]
        return orders

    def _explore(self, path: list[_Step], orders: list[list[int]]) -> list[_Step]:
        """Goes on from the end of the path, and adds the whole schedules that it finds to `orders`.
        Returns the last steps of the path that got furthest."""
        stuck_at, reached = len(path[-1].partial.order), dict[int, int]()
        stack = [(step, self._next_steps(step, stuck_at, reached)) for step in path]
        failures = 0
        while stack and failures < (_TRIES if self._tries_left > 0 else _FEWEST_TRIES):
            step = next(stack[-1][1], None)
            if step is None:
                stack.pop()
                continue
            failures, self._tries_left = failures + 1, self._tries_left - 1
            if not step.partial.ready:
                orders.append(step.partial.order)
                if len(orders) == _MOST_ENDINGS or self._is_seamless(step.partial):
                    break
                continue
            stack.append((step, self._next_steps(step, stuck_at, reached)))
            if len(step.partial.order) > len(path[-1].partial.order):
                path, failures = [each for each, _ in stack[-_STEPS_BACK:]], 0
        return path

    def _next_steps(self, step: _Step, stuck_at: int, reached: dict[int, int]) -> Iterator[_Step]:
        """`reached` has the best slot for each set of instructions that has been tried. Past
        `stuck_at` instructions, time that was allowed and not needed is taken back."""
        partial, due_slot = step
        for place, profile in self._block.choices(partial, due_slot + 1):
            demand, pace = self._block.demands[place], self._paces[place]
            start = partial.scoreboard.earliest(demand)
            end, done = start + demand.slots, partial.done | 1 << place
            if (not pace and end > due_slot + 1) or reached.get(done, end + 1) <= end:
                continue
            longer = partial.copy()
            self._block.take(longer, place, profile)
            if longer.ready:
                reached[done] = end
            next_due = due_slot + pace
            if len(longer.order) > stuck_at:
                next_due = min(next_due, end + 2 if demand.slots > 1 else end + end % 2)
            yield _Step(longer, next_due)

    def _is_seamless(self, whole: Partial) -> bool:
        """Whether the loop's next pass keeps the pace as it starts."""
        scoreboard, top = whole.scoreboard, whole.order[:_SEAM] if self._branch else []
        self.play(scoreboard, [])
        due_slot = scoreboard.slot + sum(self._paces[place] for place in top)
        for place in top:
            scoreboard.issue(self._block.demands[place])
        return scoreboard.slot <= due_slot + 1

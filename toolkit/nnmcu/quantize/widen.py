"""Choosing the width of each group, by measuring what it costs the output when it is narrower."""

import bisect
import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from nnmcu.ops import MatMul, Weighted
from nnmcu.quantize.convert import Widths
from nnmcu.quantize.groups import Group
from nnmcu.quantize.trials import Trials

Batch = frozenset[Group]

_MOST_BATCHES = 24  # neighbouring groups are tried together, so that time grows only with depth
# Of the cost of widening everything. The last 8-bit tensors are the only ones without headroom.
_WORTH_SPARING = 0.5
_WORTH_HAVING_DB = 1.0  # from 16 bits throughout, when even that misses the goal
_NEARLY_DB = 3.0  # below the best that can be had, when that misses the goal
_MOST_ATTEMPTS = 12  # at fitting a budget, each of which plans the whole model


def choose_wide(trials: Trials, goal_db: float, floats: Batch = frozenset()) -> Widths:
    """The fewest 16-bit groups that reach the goal, in order of error saved for each cycle."""
    none = Widths(floats=floats)
    every = Widths(trials.widest.wide - floats, floats)
    if trials.score_db(none) >= goal_db:
        return none
    if (best_db := trials.score_db(every)) < goal_db:
        return every if best_db > trials.score_db(none) + _WORTH_HAVING_DB else none
    wide = _enough(
        _ranked_for_width(trials, every),
        lambda each: trials.score_db(Widths(each, floats)) >= goal_db,
    )
    worth_it = extra_cycles(every.wide - wide) >= _WORTH_SPARING * extra_cycles(every.wide)
    return Widths(wide, floats) if worth_it else every


def choose_floats(trials: Trials, goal_db: float, groups: Sequence[Group]) -> Batch:
    """The fewest of the groups that must be float to reach the goal, if the rest have 16 bits."""

    def score_db(floats: Batch) -> float:
        return trials.score_db(replace(trials.widest, floats=floats))

    every = frozenset(groups)
    goal_db = min(goal_db, score_db(every) - _NEARLY_DB)
    if score_db(frozenset()) >= goal_db:
        return frozenset()
    batches = _ranked(groups, lambda batch: score_db(every - batch))
    return _enough(batches, lambda floats: score_db(floats) >= goal_db)


def choose_within(
    trials: Trials, goal_db: float, floats: Batch, fits: Callable[[Widths], bool]
) -> Widths | None:
    """The most accurate widths that fit, or None if even the narrowest do not.

    Batches are added in order of error saved for each cycle: many at once while they fit, and
    fewer where they do not. So one that is too large does not hold back those after it.
    """
    best = current = Widths(floats=floats)
    if not fits(best):
        return None
    waiting = [_ranked_for_width(trials, Widths(trials.widest.wide - floats, floats))]
    for _ in range(_MOST_ATTEMPTS):
        if not waiting or trials.score_db(best) >= goal_db:
            break
        batches = waiting.pop()
        if fits(wider := Widths(current.wide.union(*batches), floats)):
            current, best = wider, max(best, wider, key=trials.score_db)
        elif half := len(batches) // 2:
            waiting += [batches[half:], batches[:half]]
    return best


def extra_cycles(groups: Collection[Group]) -> int:
    """Roughly what 16 bits add: to each value stored or read, and to each product."""
    cycles = 0
    for group in groups:
        cycles += 3 * sum(node.output.size for node in group.writers) + group.tensors[0].size
        for node, _ in group.readers:
            if isinstance(node.op, Weighted):
                cycles += node.output.size * node.op.matrix.shape[1] // 4
            elif isinstance(node.op, MatMul):
                cycles += node.output.size * node.inputs[0].shape[-1] // 4
            else:
                cycles += 3 * node.output.size
    return cycles


def _ranked_for_width(trials: Trials, every: Widths) -> list[Batch]:
    return _ranked(
        [group for group in trials.candidates if group in every.wide],
        lambda batch: trials.score_db(replace(every, wide=every.wide - batch), against=every),
    )


def _ranked(groups: Sequence[Group], narrow_db: Callable[[Batch], float]) -> list[Batch]:
    """The groups in batches, the most harmful for its cost first. `narrow_db` is the score when
    only that batch is narrow."""
    size = len(groups) // _MOST_BATCHES + 1
    batches = [frozenset(groups[n : n + size]) for n in range(0, len(groups), size)]
    return sorted(
        batches, key=lambda batch: -(10 ** (-narrow_db(batch) / 10)) / extra_cycles(batch)
    )


def _enough(batches: Sequence[Batch], suffices: Callable[[Batch], bool]) -> Batch:
    """The shortest run of the first batches that suffices, or else all of them."""
    choices = list(itertools.accumulate(batches, frozenset.union, initial=frozenset[Group]()))
    return choices[bisect.bisect(choices[:-1], False, key=suffices)]

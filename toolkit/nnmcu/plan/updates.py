"""Giving a model's states, or a loop's carries, their next values with as few copies as can be.

All of them change at once: no old value may be overwritten while a step or another update still
needs it. At best the step that makes a new value writes it over the old one. Otherwise it is
copied there. Only values that trade places must be copied aside first.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nnmcu.kernels.kernel import Overlap
from nnmcu.plan.program import KernelCall, LayerId, Loop, LoopEnd, Step, View
from nnmcu.plan.steps import StepList


class Update(NamedTuple):
    """The next value of `target` lies in `source`. A copy would count towards `layer`."""

    target: View
    source: View
    layer: LayerId


def apply_updates(code: StepList, updates: Sequence[Update], early: bool) -> None:
    """With `early`, each copy runs as soon as it may, which frees its source."""
    sources = [update.source for update in updates]
    pending = [
        update
        for update in updates
        if not _is_in_place(update) and not _make_in_place(code, update, sources)
    ]
    while pending:
        ready = next((each for each in pending if _is_safe(each, pending)), None)
        if ready is None:
            n = next(n for n, each in enumerate(pending) if _is_in_the_way(each, pending))
            target, source, layer = pending[n]
            pending[n] = Update(target, code.copy(layer, source, code.new(source.tensor)), layer)
            continue
        pending.remove(ready)
        at = _earliest(code.steps, ready) if early else None
        code.copy(ready.layer, ready.source, ready.target, at)


def _is_in_place(update: Update) -> bool:
    target, source, _ = update
    return target.buffer is source.buffer and target.offset == source.offset


def _is_in_the_way(update: Update, pending: Sequence[Update]) -> bool:
    return any(each.target.overlaps(update.source) for each in pending)


def _is_safe(update: Update, pending: Sequence[Update]) -> bool:
    """A copy runs upwards, so it may overlap its own source from below."""
    target, source, _ = update
    if target.overlaps(source) and target.offset > source.offset:
        return False
    return not any(target.overlaps(each.source) for each in pending if each is not update)


def _earliest(steps: Sequence[Step], update: Update) -> int:
    """The first position outside all loops at which the source is whole and the target free."""
    earliest, depth, waits = 0, 0, False
    for index, step in enumerate(steps):
        if isinstance(step, Loop):
            depth += 1
        elif isinstance(step, LoopEnd):
            depth -= 1
        waits = (
            waits
            or any(map(update.target.overlaps, step.reads + step.writes))
            or any(map(update.source.overlaps, step.writes))
        )
        if waits and depth == 0:
            earliest, waits = index + 1, False
    return earliest


def _make_in_place(code: StepList, update: Update, sources: Sequence[View]) -> bool:
    """Has the steps that make the source write over the target, if that harms no reader."""
    target, source, _ = update
    if source.buffer.memory != "arena" or not code.can_move(source):
        return False
    if any(map(target.overlaps, sources)):
        return False
    overwritten: list[View] = []
    for step in code.steps:
        if any(view.overlaps(lost) for view in step.reads for lost in overwritten):
            return False
        made = [view for view in step.writes if view.buffer is source.buffer]
        if isinstance(step, KernelCall):
            moved = [View(view.tensor, target.buffer, target.offset + view.offset) for view in made]
            if not all(_may_write(step, view) for view in moved):
                return False
            overwritten += moved
    code.move(source, target)
    return True


def _may_write(call: KernelCall, output: View) -> bool:
    """Whether each of the call's kernels allows its output to lie there."""
    return all(
        output.offset <= view.offset
        and view.nbytes == output.nbytes
        and all(call.overlap(kernel, view) == Overlap() for kernel in call.candidates)
        for view in call.reads
        if view.overlaps(output)
    )

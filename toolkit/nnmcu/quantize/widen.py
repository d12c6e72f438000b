"""Choosing what to make 16 bits wide, by measuring what each part costs the output in 8 bits."""

import bisect
import itertools
from collections.abc import Sequence

from nnmcu.ir.graph import Array
from nnmcu.ops import MatMul, Weighted
from nnmcu.quantize.calibrate import Calibration, calibrate
from nnmcu.quantize.groups import Group, find_groups
from nnmcu.quantize.products import split_weights
from nnmcu.quantize.trials import Trials

_MOST_BATCHES = 24  # neighbouring groups are tried together, so that time grows only with depth
# Of the cost of widening everything. The last 8-bit tensors are the only ones without headroom.
_WORTH_SPARING = 0.5
_WORTH_HAVING_DB = 1.0  # from 16 bits throughout, when even that misses the goal
_WORTH_DOUBLING_DB = 3.0  # from 16-bit weights, which double a layer's cycles and flash
_FAR_SHORT_DB = 15.0  # of the goal, before layers outside recurrences get such weights


def choose_weights(
    plain: Calibration, inputs: Sequence[Array], goal_db: float, power_of_two: bool
) -> Trials:
    """Trials of the graph as it is or, if 16-bit values alone miss the goal, with finer weights."""
    trials = Trials(plain, inputs, power_of_two)
    if trials.score_db(frozenset()) >= goal_db:
        return trials
    for everywhere, short_db in ((False, _WORTH_DOUBLING_DB), (True, _FAR_SHORT_DB)):
        if trials.best_db >= goal_db - short_db:
            break
        if (graph := split_weights(plain.graph, everywhere, power_of_two)) is not plain.graph:
            whole = calibrate(graph, find_groups(graph), inputs, power_of_two)
            finer = Trials(whole, inputs, power_of_two)
            trials = finer if finer.best_db > trials.best_db + _WORTH_DOUBLING_DB else trials
    return trials


def choose_wide(trials: Trials, goal_db: float) -> frozenset[Group]:
    """The fewest groups that reach the goal, taken in order of error saved for each cycle."""
    none, candidates, every = frozenset[Group](), trials.candidates, frozenset(trials.candidates)
    if trials.score_db(none) >= goal_db:
        return none
    if trials.best_db < goal_db:
        return every if trials.best_db > trials.score_db(none) + _WORTH_HAVING_DB else none

    def worth(batch: list[Group]) -> float:
        error = 10 ** (-trials.score_db(every - set(batch), against=every) / 10)
        return error / sum(map(_extra_cycles, batch))

    size = len(candidates) // _MOST_BATCHES + 1
    batches = [candidates[n : n + size] for n in range(0, len(candidates), size)]
    batches.sort(key=worth, reverse=True)
    choices = list(itertools.accumulate(batches, frozenset.union, initial=none))
    enough = bisect.bisect(choices[:-1], False, key=lambda each: trials.score_db(each) >= goal_db)
    spared, total = (sum(map(_extra_cycles, each)) for each in (every - choices[enough], every))
    return every if spared < _WORTH_SPARING * total else choices[enough]


def _extra_cycles(group: Group) -> int:
    """Roughly what 16 bits add: to each value stored or read, and to each product."""
    cycles = 3 * sum(node.output.size for node in group.writers) + group.tensors[0].size
    for node, _ in group.readers:
        if isinstance(node.op, Weighted):
            cycles += node.output.size * node.op.matrix.shape[1] // 4
        elif isinstance(node.op, MatMul):
            cycles += node.output.size * node.inputs[0].shape[-1] // 4
        else:
            cycles += 3 * node.output.size
    return cycles

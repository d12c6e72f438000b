"""Choosing the groups to make 16 bits wide, by measuring what each costs the output in 8 bits."""

from collections.abc import Collection, Sequence

import numpy as np

from nnmcu.data import Samples
from nnmcu.ir.graph import Array
from nnmcu.ops import Conv, Depthwise, MatMul
from nnmcu.quantize.calibrate import Calibration
from nnmcu.quantize.convert import Conversion
from nnmcu.quantize.groups import Group
from nnmcu.quantize.measure import affordable, run_float, run_integer, worst_db

_MOST_TRIALS = 24  # neighbouring groups are tried together, so that time grows only with depth
_TRIAL_ELEMENTS = 1 << 21
_NEAR_ENOUGH_DB = 1.0  # to 16 bits throughout, when even that misses the goal


def choose_wide(
    calibration: Calibration, used: Samples, held_out: Samples, goal_db: float
) -> tuple[set[Group], float]:
    """The groups to widen, and the SQNR that they give on samples that did not calibrate."""
    graph = calibration.graph
    parts = [affordable(graph, each.inputs, _TRIAL_ELEMENTS) for each in (used, held_out)]
    inputs = [np.concatenate(each) for each in zip(*parts, strict=True)]
    reference, unseen = run_float(graph, inputs), slice(len(parts[0][0]), None)

    def run(wide: Collection[Group]) -> list[Array]:
        return run_integer(Conversion(calibration, wide).graph(), inputs)

    def held_out_db(outputs: Sequence[Array]) -> float:
        return worst_db([each[unseen] for each in reference], [each[unseen] for each in outputs])

    def score(outputs: Sequence[Array]) -> float:
        """A few samples can all be easy ones, so the goal must hold on all of them too."""
        return min(held_out_db(outputs), worst_db(reference, outputs))

    if score(narrow := run(())) >= goal_db:
        return set(), held_out_db(narrow)
    candidates = [each for each in calibration.narrow if not each.recurrent]
    widest = run(candidates)
    target = min(goal_db, score(widest) - _NEAR_ENOUGH_DB)
    if score(narrow) >= target:
        return set(), held_out_db(narrow)

    def worth(batch: list[Group]) -> float:
        error = 10 ** (-worst_db(widest, run(set(candidates) - set(batch))) / 10)
        return error / sum(map(_extra_cycles, batch))

    size = -(-len(candidates) // _MOST_TRIALS)
    batches = [candidates[n : n + size] for n in range(0, len(candidates), size)]
    batches.sort(key=worth, reverse=True)
    too_few, enough, outputs = 0, len(batches), widest
    while enough - too_few > 1:
        count = (too_few + enough) // 2
        tried = run({group for batch in batches[:count] for group in batch})
        if score(tried) >= target:
            enough, outputs = count, tried
        else:
            too_few = count
    return {group for batch in batches[:enough] for group in batch}, held_out_db(outputs)


def _extra_cycles(group: Group) -> float:
    """Roughly what 16 bits add: to each value stored, and to each product in a convolution."""
    cycles = 3.0 * sum(node.output.size for node in group.writers) + group.tensors[0].size
    for node, _ in group.readers:
        if isinstance(node.op, Conv | Depthwise):
            cycles += 0.2 * node.output.size * node.op.matrix.shape[1]
        elif isinstance(node.op, MatMul):
            cycles += 0.2 * node.output.size * node.inputs[0].shape[-1]
        else:
            cycles += 3 * node.output.size
    return cycles

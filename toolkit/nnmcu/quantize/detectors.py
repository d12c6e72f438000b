"""Telling from its outputs that a model has been calibrated on healthy samples alone.

An anomaly detector is trained on what is normal, and faults are hard to come by. Yet it is the
faults that go beyond the ranges seen, and the faults that matter.
"""

from collections.abc import Sequence

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Graph
from nnmcu.quantize.decibels import sqnr_db
from nnmcu.quantize.measure import affordable, run_float
from nnmcu.quantize.quantities import are_probabilities, is_faint, probabilities

_RECONSTRUCTS_DB = 3.0
_MOST_CLASSES = 16  # of more, some may be missing from any small set
_ELEMENTS = 1 << 22


def awaits_faults(graph: Graph, inputs: Sequence[Array]) -> bool:
    """Whether an output rebuilds the input, gives a lone score, or has a class that never wins."""
    inputs = affordable(graph, inputs, _ELEMENTS)
    outputs = zip(run_float(graph, inputs), probabilities(graph), strict=True)
    return any(
        reconstructs(inputs[0], values) or _is_one_sided(values, marks)
        for n, (values, marks) in enumerate(outputs)
        if values.dtype == FLOAT32 and n not in graph.feedback.values()
    )


def faint_outputs(graph: Graph, inputs: Sequence[Array]) -> list[int]:
    """The numbers of the outputs whose probabilities stay near zero on all these samples."""
    marks = probabilities(graph)
    if not any(each.all() for each in marks):
        return []
    outputs = run_float(graph, affordable(graph, inputs, _ELEMENTS))
    return [n for n, values in enumerate(outputs) if is_faint(values, marks[n])]


def reconstructs(given: Array, returned: Array) -> bool:
    """Whether most samples come back much as they went in, as from an autoencoder."""
    if given.size != returned.size or given[0].size == 1:
        return False
    return bool(np.median(list(map(sqnr_db, given, returned))) >= _RECONSTRUCTS_DB)


def _is_one_sided(values: Array, marks: Array) -> bool:
    rows = values.reshape(len(values), -1)
    if marks.size == 1:
        above = rows > (0.5 if are_probabilities(values, marks) else 0)
        return bool(above.all() or not above.any())
    return marks.size <= _MOST_CLASSES and len(np.unique(rows.argmax(1))) < marks.size

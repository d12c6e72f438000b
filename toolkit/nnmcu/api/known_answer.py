"""Chooses the samples that the generated self-test stores, and computes their right outputs."""

import math
from collections.abc import Sequence

import numpy as np

from nnmcu.api.model import Model
from nnmcu.ir.graph import Array, Graph
from nnmcu.ops import evaluate
from nnmcu.projects import KnownAnswer
from nnmcu.report.agreement import Rule

_STORED_STEPS = 4
_LEAST_ROUNDS, _MOST_ROUNDS = 2, 32


def known_answer(model: Model) -> KnownAnswer:
    """One sample or, for a stateful model, a short stream whose outputs depend on the state."""
    graph = model.graph
    if not graph.states:
        return _answer(graph, model.typical_sample(), rounds=1)

    # A state that holds past inputs is only full after as many values as it has room for.
    state_size = sum(state.before.size for state in graph.states)
    round_size = _STORED_STEPS * sum(port.tensor.size for port in graph.inputs)
    rounds = min(max(math.ceil(state_size / round_size), _LEAST_ROUNDS), _MOST_ROUNDS)
    if samples := model.data or model.calibration:
        spread = np.linspace(0, len(samples) - 1, _STORED_STEPS).astype(int)
        answer = _answer(graph, model.to_raw(samples[spread]), rounds)
        if _shows_the_state(graph, answer):  # silence, for one, does not
            return answer
    return _answer(graph, model.random_inputs(_STORED_STEPS), rounds)


def _answer(graph: Graph, inputs: Sequence[Array], rounds: int) -> KnownAnswer:
    stream = [np.concatenate([values] * rounds) for values in inputs]
    outputs = [values[-len(inputs[0]) :] for values in evaluate(graph, stream)]
    rule = Rule.of(graph)
    pairs = zip(graph.outputs, outputs, strict=True)
    return KnownAnswer(inputs, outputs, [rule.tolerance(p.tensor, y) for p, y in pairs], rounds)


def _shows_the_state(graph: Graph, answer: KnownAnswer) -> bool:
    """Whether code that forgot the state after each run would fail the test."""
    for step in range(len(answer.inputs[0])):
        forgetful = evaluate(graph, [values[step : step + 1] for values in answer.inputs])
        for found, right, limit in zip(forgetful, answer.outputs, answer.tolerances, strict=True):
            if np.abs(found[0].astype(float) - right[step]).max() > limit:
                return True
    return False

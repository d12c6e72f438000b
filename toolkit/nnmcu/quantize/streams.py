"""Models that take their state as an input and return it as an output.

Firmware feeds such a model its own last state, so its errors build up. Given the exact state from
a file at each step, it would look far better than it is. So these models are calibrated, tuned
and judged in closed loop.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph, Port
from nnmcu.ops import Scan, evaluate
from nnmcu.quantize.decibels import sqnr_db
from nnmcu.quantize.measure import computed_values, run_float
from nnmcu.quantize.walk import ancestors
from nnmcu.settings import suggest

_EVIDENCE_STEPS = 32
_FOLLOWS_DB = 40.0  # between a file's states and those that the float model reaches from them
_MOST_GROWTH = 4.0  # of a guessed state in closed loop, over the values that the file gives it
# What names add to tell a state's two ends apart: h0 and hn, state_in and state_out, and so on.
_END_MARKS = re.compile(
    r"^(in|out|new|next|prev|past|present|initial)_|(?<=.)_?(in|out|new|next|prev|n|0)$"
)
_FORGOTTEN_DB = 50.0
_MOST_STEPS = 8192
_MOST_NODE_RUNS = 1 << 16  # these two hold a long run to a few seconds
_MOST_VALUES = 1 << 26


def with_feedback(
    graph: Graph, datasets: Sequence[Sequence[Array]], named: Mapping[str, str] | None = None
) -> Graph:
    """The graph with `Port.fed_by` set, and a note that says so.

    `named` maps inputs to outputs. Without it, the pairs are those that the samples in `datasets`
    show, and then those that the names or the order of the ports suggest.
    """
    pairs = _found_pairs(graph, datasets) if named is None else _named_pairs(graph, named)
    if not pairs:
        return graph
    listed = ", ".join(
        f"{graph.outputs[output].name} into {graph.inputs[n].name}" for n, output in pairs.items()
    )
    note = f"Firmware feeds the state back ({listed}), so the model is judged in closed loop."
    if named is None:
        note += " If that is no state, give --feedback none."
    return replace(_fed(graph, pairs), notes=(*graph.notes, note))


def as_stream(graph: Graph, inputs: Sequence[Array]) -> Sequence[Array]:
    """The samples with the states that the float model really reaches.

    If they hold those already, it is the same object. Otherwise only the first state is kept.
    """
    if not graph.feedback or len(inputs[0]) < 2 or _is_stream(graph, inputs):
        return inputs
    return _own_states(graph, inputs)


def lengthened(graph: Graph, stream: Sequence[Array]) -> Sequence[Array]:
    """The stream over and over, if the model remembers for longer than the stream lasts.

    The errors of such a model, or its state, may still be growing when a short recording ends.
    """
    nodes, count = _node_runs(graph), len(stream[0])
    steps = min(
        _MOST_STEPS, _MOST_NODE_RUNS // max(nodes, 1), _MOST_VALUES // computed_values(graph)
    )
    if not graph.is_stream or steps < 2 * count:
        return stream

    def repeated(times: int) -> Sequence[Array]:
        return _own_states(graph, [np.concatenate([values] * times) for values in stream])

    tail = max(count // 4, 1)
    ends = [(y[count - tail : count], y[-tail:]) for y in run_float(graph, repeated(2))]
    if all(sqnr_db(first, second) >= _FORGOTTEN_DB for first, second in ends):
        return stream
    return repeated(steps // count)


def _node_runs(graph: Graph) -> int:
    return sum(
        node.inputs[-1].shape[0] * _node_runs(node.op.body) if isinstance(node.op, Scan) else 1
        for node in graph.nodes
    )


def _fed(graph: Graph, pairs: Mapping[int, int]) -> Graph:
    inputs = (replace(port, fed_by=pairs.get(n)) for n, port in enumerate(graph.inputs))
    return replace(graph, inputs=tuple(inputs))


def _own_states(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    stream = [np.array(values) for values in inputs]
    if graph.feedback:
        for n in graph.feedback:
            stream[n][1:] = 1  # zeros would start a new recording
        outputs = evaluate(graph, stream, real=True, closed_loop=True)
        for n, output in graph.feedback.items():
            stream[n][1:] = outputs[output][:-1].reshape(stream[n][1:].shape)
    return stream


def _is_stream(graph: Graph, inputs: Sequence[Array]) -> bool:
    """Whether each state follows from the sample before, but for a few that start again at zero."""
    outputs = evaluate(graph, inputs, real=True)
    given = {n: inputs[n][1:].reshape(len(inputs[n]) - 1, -1) for n in graph.feedback}
    continues = np.any([values.any(1) for values in given.values()], axis=0)
    return bool(continues.mean() >= 0.5) and all(
        sqnr_db(given[n][continues], outputs[output][:-1][continues]) >= _FOLLOWS_DB
        for n, output in graph.feedback.items()
    )


def _named_pairs(graph: Graph, named: Mapping[str, str]) -> dict[int, int]:
    def number(side: str, ports: Sequence[Port], name: str) -> int:
        names = [port.name for port in ports]
        if name not in names:
            raise BadInput(f"the model has no {side} {name!r} to feed back", suggest(name, names))
        return names.index(name)

    pairs = {
        number("input", graph.inputs, given): number("output", graph.outputs, returned)
        for given, returned in named.items()
    }
    for n, output in pairs.items():
        before, after = graph.inputs[n], graph.outputs[output]
        if not _alike(before, after):
            raise BadInput(
                f"{after.name} of the shape {after.tensor.shape} cannot be fed back into"
                f" {before.name} of the shape {before.tensor.shape}",
                "name an input and an output of one shape and kind",
            )
    return pairs


def _found_pairs(graph: Graph, datasets: Sequence[Sequence[Array]]) -> dict[int, int]:
    inputs, outputs = graph.inputs, graph.outputs
    possible = [
        (n, output)
        for n, before in enumerate(inputs)
        for output, after in enumerate(outputs)
        if len(inputs) > 1
        and _alike(before, after)
        and before.tensor in ancestors(graph, [after.tensor])
    ]
    if not possible:
        return {}
    starts = [[values[:_EVIDENCE_STEPS] for values in each] for each in datasets]
    shown = [pair for each in starts for pair in _shown_pairs(graph, each, possible)]
    by_name = [(n, m) for n, m in possible if _stems(inputs[n]) & _stems(outputs[m])]
    last = zip(range(len(inputs))[:0:-1], range(len(outputs))[:0:-1], strict=False)
    by_order = [pair for pair in last if pair in possible]
    by_order = [pair for pair in by_order if all(_plausible(graph, x, *pair) for x in starts)]
    pairs: dict[int, int] = {}
    for n, output in shown + by_name + by_order:
        if n not in pairs and output not in pairs.values() and len(pairs) + 1 < len(inputs):
            pairs[n] = output
    return dict(sorted(pairs.items()))


def _shown_pairs(
    graph: Graph, inputs: Sequence[Array], possible: Sequence[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Those whose output foretells the next input far better than the input itself does."""
    if len(inputs[0]) < 3:
        return []
    outputs = evaluate(graph, inputs, real=True)

    def miss(guess: Array, given: Array) -> float:
        error = guess[:-1].reshape(given[1:].shape).astype(np.float64) - given[1:]
        return float(np.median(np.abs(error).reshape(len(error), -1).max(1)))

    return [
        (n, output)
        for n, output in possible
        if miss(outputs[output], inputs[n]) < 0.1 * miss(inputs[n], inputs[n])
    ]


def _plausible(graph: Graph, inputs: Sequence[Array], n: int, output: int) -> bool:
    """Whether an input may be a state, although the samples do not show it.

    Users fill a state with zeros, with noise or with shuffled values. But a lone value that varies
    is more likely a sensor's, and so is anything that runs away when it is fed back.
    """
    given = inputs[n]
    if (given == given[0]).all():
        return True
    reached = _own_states(_fed(graph, {n: output}), inputs)[n]
    return given[0].size > 1 and bool(np.abs(reached).max() <= _MOST_GROWTH * np.abs(given).max())


def _stems(port: Port) -> set[str]:
    name = port.name.lower().removeprefix("serving_default_").removesuffix(":0")
    return {name, _END_MARKS.sub("", name)}


def _alike(before: Port, after: Port) -> bool:
    def kind(port: Port) -> tuple[list[int], bool]:
        tensor = port.tensor
        return [n for n in tensor.shape if n != 1], bool(tensor.quant) or tensor.dtype.kind == "f"

    return kind(before) == kind(after)

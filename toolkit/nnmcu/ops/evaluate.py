"""The host's references: a graph run in numpy, as compiled or in float."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Tensor

Observer = Callable[[Tensor, Array], None]
_CHUNK_ELEMENTS = 1 << 19  # of the largest tensor; bounds memory whatever the number of samples


def evaluate(
    graph: Graph,
    inputs: Sequence[Array],
    *,
    real: bool = False,
    observe: Observer | None = None,
    closed_loop: bool = False,
) -> list[Array]:
    """Raw outputs for raw inputs. A stateful graph takes its samples as one stream.

    With `real`, every quantised tensor holds float32 real values instead, inputs and outputs too.
    `observe` sees each computed tensor, in chunks of samples, and in a loop once for each step.
    With `closed_loop`, outputs are fed back into the inputs that take them: see `run_closed_loop`.
    """
    runner = _Runner(real, observe)
    tensors = [*graph.sources, *(tensor for node in graph.nodes for tensor in node.outputs)]
    largest = max(tensor.size for tensor in tensors)
    chunk = 1 if graph.states else max(_CHUNK_ELEMENTS // largest, 1)
    state = [runner.constant(each.before, each.initial) for each in graph.states]

    def run(samples: list[Array]) -> list[Array]:
        given = [
            np.asarray(values).reshape(-1, *port.tensor.shape)
            for port, values in zip(graph.inputs, samples, strict=True)
        ]
        results = runner.graph(graph, given + state)
        state[:] = results[len(graph.outputs) :]
        return results[: len(graph.outputs)]

    if closed_loop and graph.feedback:
        return run_closed_loop(graph, inputs, run, real=real)[1]
    starts = range(0, len(inputs[0]), chunk)
    chunks = [run([values[start : start + chunk] for values in inputs]) for start in starts]
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def run_closed_loop(
    graph: Graph,
    inputs: Sequence[Array],
    run: Callable[[list[Array]], list[Array]],
    *,
    real: bool = False,
) -> tuple[list[Array], list[Array]]:
    """Give `run` one sample at a time, with its own outputs fed back as firmware feeds them.

    The first sample starts from the state that `inputs` gives it. So does any sample whose given
    state is all zeros, which marks the start of another recording. Returns the inputs that were
    really run, and the outputs.
    """
    used, feedback = [np.array(values) for values in inputs], graph.feedback
    continues = np.zeros(len(used[0]), bool)
    for n in feedback:
        zero = 0 if real else graph.inputs[n].tensor.zero_point
        continues[1:] |= (used[n] != zero).reshape(len(continues), -1).any(1)[1:]
    steps: list[list[Array]] = []
    for sample in range(len(continues)):
        for n, output in feedback.items() if continues[sample] else ():
            state = steps[-1][output]
            before, after = graph.inputs[n].tensor, graph.outputs[output].tensor
            if not real and (before.dtype, before.quant) != (after.dtype, after.quant):
                state = before.to_raw(after.to_real(state))
            used[n][sample] = state.reshape(used[n].shape[1:])
        steps.append(run([values[sample : sample + 1] for values in used]))
    return used, [np.concatenate(parts) for parts in zip(*steps, strict=True)]


def evaluate_node(node: Node, values: Sequence[Array], *, real: bool = False) -> list[Array]:
    """One node's outputs. A value that is the same for all samples may have just one."""
    return _Runner(real, None).node(node, values)


@dataclass(frozen=True)
class _Runner:
    """Runs graphs, nodes and loops, on real values or on raw ones."""

    real: bool
    observe: Observer | None

    def constant(self, tensor: Tensor, raw: Array) -> Array:
        return np.asarray(tensor.to_real(raw) if self.real else raw)[None]

    def graph(self, graph: Graph, sources: Sequence[Array]) -> list[Array]:
        known: dict[Tensor, Array] = {}

        def record(tensors: Sequence[Tensor], arrays: Sequence[Array]) -> None:
            for tensor, array in zip(tensors, arrays, strict=True):
                known[tensor] = array
                if self.observe:
                    self.observe(tensor, array)

        def value(tensor: Tensor) -> Array:
            return known[tensor] if tensor.data is None else self.constant(tensor, tensor.data)

        record(graph.sources, sources)
        last_reader = {tensor: node for node in graph.nodes for tensor in node.inputs}
        kept = set(graph.results)
        for node in graph.nodes:
            record(node.outputs, self.node(node, [value(tensor) for tensor in node.inputs]))
            for tensor in node.inputs:
                if last_reader[tensor] is node and tensor not in kept:
                    known.pop(tensor, None)
        samples = max(map(len, sources))
        return [np.broadcast_to(value(each), (samples, *each.shape)) for each in graph.results]

    def node(self, node: Node, values: Sequence[Array]) -> list[Array]:
        return node.op.run(node, values, self.real, self.graph)

"""The host's reference for training: the same graphs, run in numpy on a state of arrays."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Port
from nnmcu.ops import evaluate
from nnmcu.training.step import TrainingGraphs


class HostTrainer:
    """`state` has an array for each of the graphs' states. By default it is the initial one."""

    def __init__(self, graphs: TrainingGraphs, state: Sequence[Array] | None = None) -> None:
        self.graphs = graphs
        self.state = list(state or (each.initial for each in graphs.inference.states))
        self._is_stream = len(self.state) > graphs.optimizer_states.stop

    @property
    def weights(self) -> Array:
        """All the parameters, one after another."""
        return np.concatenate([x.ravel() for x in self.state[: len(self.graphs.parameters)]])

    def infer(self, inputs: Sequence[Array]) -> list[Array]:
        return self._run(self.graphs.inference, inputs)

    def train_batch(self, inputs: Sequence[Array], targets: Sequence[Array], rate: float) -> Array:
        """Each sample's loss. The batch must start a new one."""
        (losses,) = self._run(self.graphs.accumulate, [*inputs, *targets])
        (factor,) = self._run(self.graphs.check, [])
        if factor.item():
            self._run(self.graphs.update, [np.full((1, 1), rate, np.float32), factor])
        for number in self.graphs.batch_states:
            self.state[number] = np.zeros_like(self.state[number])
        return losses.ravel()

    def _run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        """Samples that do not depend on one another run at once, and their gradients are added."""
        count, outputs = len(inputs[0]) if inputs else 1, len(graph.outputs)
        if self._is_stream and count > 1:
            each = [self._run(graph, [x[n : n + 1] for x in inputs]) for n in range(count)]
            return [np.concatenate(parts) for parts in zip(*each, strict=True)]
        changing = [n for n, each in enumerate(graph.states) if each.after is not each.before]
        stateless = replace(
            graph,
            inputs=graph.inputs + tuple(Port("", each.before) for each in graph.states),
            outputs=graph.outputs + tuple(Port("", graph.states[n].after) for n in changing),
            states=(),
        )
        state = [np.broadcast_to(x, (count, *x.shape)) for x in self.state]
        with np.errstate(all="ignore"):
            results = evaluate(stateless, [*inputs, *state])
            for number, values in zip(changing, results[outputs:], strict=True):
                self.state[number] = values.sum(0, values.dtype)
        return results[:outputs]

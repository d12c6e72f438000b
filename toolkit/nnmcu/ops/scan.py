"""The one recurrence."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Op, Shape

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs `body` once for each step along axis 0 of the sequences.

    The node's inputs are the first values of the carries, then one or more sequences; the body's
    are the carries, then one step of each sequence. The body's outputs are the next values of the
    carries, then any others; the node's are the last values of the carries, then those others
    stacked along a new axis 0. With `reverse`, steps run from last to first, and each stacked
    output still lies at the position of its input. Types and scales match across the boundary.

    The last `captured` inputs of both are outer tensors, such as trained weights, which every step
    reads whole.
    """

    body: Graph
    carries: int
    reverse: bool = False
    captured: int = 0

    def grouped(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """The node's or the body's inputs as the carries, the sequences and the captured."""
        end = len(inputs) - self.captured
        return list(inputs[: self.carries]), list(inputs[self.carries : end]), list(inputs[end:])

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        carried, sequences, captured = self.grouped(inputs)
        takes = tuple(port.tensor.shape for port in self.body.inputs)
        gives = tuple(port.tensor.shape for port in self.body.outputs)
        lengths = {shape[:1] for shape in sequences}
        if (
            len(lengths) != 1
            or takes != (*carried, *(shape[1:] for shape in sequences), *captured)
            or gives[: self.carries] != tuple(carried)
        ):
            raise ValueError(f"a loop from {takes} to {gives} does not suit the inputs {inputs}")
        return (*carried, *((sequences[0][0], *shape) for shape in gives[self.carries :]))

    def run(
        self,
        node: Node,
        values: Sequence[Array],
        real: bool,
        run_graph: Callable[[Graph, Sequence[Array]], list[Array]],
    ) -> list[Array]:
        carries, sequences, captured = self.grouped(values)
        order = slice(None, None, -1 if self.reverse else 1)
        steps = []
        for step in range(sequences[0].shape[1])[order]:
            results = run_graph(self.body, carries + [x[:, step] for x in sequences] + captured)
            carries = results[: self.carries]
            steps.append(results[self.carries :])
        return carries + [np.stack(parts[order], 1) for parts in zip(*steps, strict=True)]


def all_nodes(graph: Graph) -> Iterator[Node]:
    """In the order in which they finish: a loop's body comes before the loop."""
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            yield from all_nodes(node.op.body)
        yield node

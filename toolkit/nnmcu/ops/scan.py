"""The one recurrence."""

from collections.abc import Iterator
from dataclasses import dataclass

from nnmcu.ir.graph import Graph, Node, Op, Shape


@dataclass(frozen=True, eq=False)
class Scan(Op):
    """Runs `body` once for each step along axis 0 of the sequences.

    The node's inputs are the first values of the carries, then one or more sequences; the body's
    are the carries, then one step of each sequence. The body's outputs are the next values of the
    carries, then any others; the node's are the last values of the carries, then those others
    stacked along a new axis 0. With `reverse`, steps run from last to first, and each stacked
    output still lies at the position of its input. Types and scales match across the boundary.
    """

    body: Graph
    carries: int
    reverse: bool = False

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        carried, sequences = inputs[: self.carries], inputs[self.carries :]
        takes = tuple(port.tensor.shape for port in self.body.inputs)
        gives = tuple(port.tensor.shape for port in self.body.outputs)
        lengths = {shape[:1] for shape in sequences}
        if (
            len(lengths) != 1
            or takes != (*carried, *(shape[1:] for shape in sequences))
            or gives[: self.carries] != carried
        ):
            raise ValueError(f"a loop from {takes} to {gives} does not suit the inputs {inputs}")
        return (*carried, *((sequences[0][0], *shape) for shape in gives[self.carries :]))


def all_nodes(graph: Graph) -> Iterator[Node]:
    """In the order in which they finish: a loop's body comes before the loop."""
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            yield from all_nodes(node.op.body)
        yield node

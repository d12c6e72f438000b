"""Building graphs one op at a time."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from nnmcu.errors import UnsupportedModel
from nnmcu.ir.graph import FLOAT32, INT32, DType, Graph, Node, Op, Port, Quant, Shape, State, Tensor
from nnmcu.ops.elementwise import Binary, Learned
from nnmcu.ops.evaluate import evaluate_node
from nnmcu.ops.indexing import TopK
from nnmcu.ops.logic import Compare, Select
from nnmcu.ops.movement import Reshape, Slice, Transpose
from nnmcu.ops.reductions import ArgMax
from nnmcu.ops.scan import Scan
from nnmcu.ops.verify import verify


def constant(values: ArrayLike, quant: Quant | None = None, name: str = "constant") -> Tensor:
    """Raw values with `quant`. Otherwise arrays of integers stay so, and the rest is float32."""
    data = np.asarray(values)
    if quant is None and not (isinstance(values, np.ndarray) and data.dtype.kind in "iub"):
        data = data.astype(np.float32)
    return Tensor(name, data.shape, data.dtype, quant, data)


def _usual_type(op: Op, inputs: Sequence[Tensor]) -> tuple[DType, Quant | None]:
    if isinstance(op, ArgMax | TopK):
        return INT32, None
    if isinstance(op, Compare):
        return FLOAT32, None
    operand = inputs[1] if isinstance(op, Select) else inputs[0]
    return operand.dtype, operand.quant


class FrozenNode(Node):
    """A node of a layer that its file says not to train. It is trained only if it is named."""


class Builder:
    """Collects nodes. An op whose inputs are all constant is computed at once, and adds none."""

    def __init__(self, layer: str = "") -> None:
        self.layer = layer  # the user's name for the layer being built, given to new nodes
        self.nodes: list[Node] = []

    def add(self, op: Op, *inputs: Tensor, to: tuple[DType, Quant | None] | None = None) -> Tensor:
        """The op's output, of the type and scale `to`: by default, those of its first operand."""
        output = Tensor(self.layer, self._shapes(op, inputs)[0], *(to or _usual_type(op, inputs)))
        return self._append(Node(self.layer, op, inputs, (output,)))[0]

    def scan(self, op: Scan, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = tuple(
            Tensor(self.layer, shape, inner.dtype, inner.quant)
            for shape, inner in zip(self._shapes(op, inputs), op.body.results, strict=True)
        )
        return self._append(Node(self.layer, op, inputs, outputs))

    def reshape(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        """One length may be -1."""
        known = int(np.prod([length for length in shape if length != -1]))
        full = tuple(x.size // max(known, 1) if n == -1 else int(n) for n in shape)
        return x if full == x.shape else self.add(Reshape(full), x)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        axes = tuple(map(int, order))
        return x if axes == tuple(range(len(x.shape))) else self.add(Transpose(axes), x)

    def slice(self, x: Tensor, axis: int, kept: range) -> Tensor:
        ranges = [range(length) for length in x.shape]
        if ranges[axis] == kept:
            return x
        ranges[axis] = kept
        return self.add(Slice(tuple(ranges)), x)

    def align(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors at one rank, with axes of length 1 put in front, as numpy broadcasts."""
        rank = max(len(x.shape) for x in tensors)
        return [self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) for x in tensors]

    def binary(self, kind: str, a: Tensor | ArrayLike, b: Tensor | ArrayLike) -> Tensor:
        """Float arithmetic on tensors, arrays or numbers of any ranks."""
        operands = (x if isinstance(x, Tensor) else constant(np.asarray(x, float)) for x in (a, b))
        return self.add(Binary(kind), *self.align(*operands))

    def learned(self, kind: str, x: Tensor, operand: Tensor | ArrayLike, mark: Learned) -> Tensor:
        """Arithmetic with one of the file's parameters."""
        other = operand if isinstance(operand, Tensor) else constant(np.asarray(operand, float))
        op = Binary(kind, learned=None if other.data is None else mark)
        return self.add(op, *self.align(x, other))

    def freeze(self, start: int) -> None:
        """Marks the nodes from this position on."""
        nodes = self.nodes[start:]
        self.nodes[start:] = (FrozenNode(n.name, n.op, n.inputs, n.outputs) for n in nodes)

    def finish(
        self,
        inputs: Sequence[Port | Tensor],
        outputs: Sequence[Port | Tensor],
        states: Sequence[State] = (),
        notes: Sequence[str] = (),
    ) -> Graph:
        """The verified graph, less the nodes that nothing needs."""
        given, wanted = (
            tuple(each if isinstance(each, Port) else Port(each.name, each) for each in side)
            for side in (inputs, outputs)
        )
        return verify(prune(Graph(given, wanted, tuple(self.nodes), tuple(states), tuple(notes))))

    def _shapes(self, op: Op, inputs: Sequence[Tensor]) -> tuple[Shape, ...]:
        try:
            return op.shapes(*(tensor.shape for tensor in inputs))
        except ValueError as error:
            raise UnsupportedModel(
                f"{self.layer}: {error}", hint="check the model's input shape, and export it again"
            ) from error

    def _append(self, node: Node) -> tuple[Tensor, ...]:
        data = [tensor.data[None] for tensor in node.inputs if tensor.data is not None]
        if len(data) < len(node.inputs):
            self.nodes.append(node)
            return node.outputs
        results = zip(node.outputs, evaluate_node(node, data), strict=True)
        return tuple(replace(tensor, data=np.asarray(value[0])) for tensor, value in results)


def prune(graph: Graph) -> Graph:
    """The graph without the nodes that no result depends on."""
    needed, kept = set(graph.results), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))

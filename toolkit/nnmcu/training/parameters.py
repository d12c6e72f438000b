"""Finding a file's own parameters, and turning those of the trained layers into tensors."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu import ops
from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.ir.graph import FLOAT32, Array, Graph, Node, Port, Tensor
from nnmcu.ops import Binary, Builder, Scan, Weighted, constant
from nnmcu.ops.builder import FrozenNode
from nnmcu.text import some
from nnmcu.training import products


@dataclass(frozen=True, eq=False)
class Parameter:
    """An array that training changes."""

    layer: str
    role: str  # such as "weights" or "bias"
    tensor: Tensor
    initial: Array  # as in the file


def has_parameters(node: Node) -> bool:
    op = node.op
    if isinstance(op, Weighted):
        return bool(op.learned)
    if isinstance(op, ops.Gather):  # an embedding
        table = node.inputs[0]
        is_real = table.dtype == FLOAT32 or table.quant is not None
        return table.data is not None and is_real and len(table.shape) == 2 and not op.batch_axes
    return isinstance(op, Binary) and op.learned is not None and bool(op.learned.role)


def trainable_layers(nodes: Sequence[Node]) -> list[str]:
    """The names of the layers that have parameters, in the order in which they first run."""
    return list(dict.fromkeys(node.name for node in nodes if has_parameters(node)))


def chosen_layers(nodes: Sequence[Node], wishes: Sequence[str]) -> list[str]:
    """A wish is a layer's name, a part of it between slashes, "all" or "last".

    "all" leaves out the layers that the file has frozen.
    """
    known = trainable_layers(nodes)
    if not known:
        raise UnsupportedModel("the model has no weights to train", "train a neural network")
    frozen = {node.name for node in nodes if isinstance(node, FrozenNode)}
    chosen: set[str] = set()
    for wish in wishes:
        if wish in ("all", "last") and wish not in known:
            chosen.update(set(known) - frozen if wish == "all" else known[-1:])
        elif wish in known:
            chosen.add(wish)
        elif found := [name for name in known if wish in re.split(r"[/;]", name)]:
            chosen.update(found)
        else:
            hint = f"give `last`, `all` or a layer with weights; the last are {some(known[::-1])}"
            if any(node.name == wish for node in nodes):
                raise BadInput(f"the layer {wish!r} has no weights that can be trained", hint)
            raise BadInput(f"the model has no layer {wish!r}", hint)
    if not chosen:
        raise BadInput("the file has frozen every layer", f"name some: {some(known[::-1])}")
    return [name for name in known if name in chosen]


def with_parameters(graph: Graph, layers: Collection[str]) -> tuple[Graph, list[Parameter]]:
    """The float graph with these layers reading their parameters from tensors that it does not
    define. Layers that share weights share the tensors."""
    lifter = _Lifter(layers)
    return lifter.graph(graph), list(lifter.found.values())


class _Lifter:
    """Rebuilds graphs, and collects the parameters that it meets."""

    def __init__(self, layers: Collection[str]) -> None:
        self.layers = layers
        self.found: dict[object, Parameter] = {}
        self.runs_backwards = False  # within the second direction of a layer

    def graph(self, graph: Graph) -> Graph:
        builder = Builder()
        unbiased: dict[Tensor, Node] = {}  # products that an Add may give their bias, as in ONNX
        for node in graph.nodes:
            builder.layer, op, x = node.name, node.op, node.inputs[0]
            if isinstance(op, Scan):
                builder.nodes.append(self._loop(node, op))
                continue
            is_chosen = node.name in self.layers
            if isinstance(op, Weighted) and is_chosen and op.learned:
                y = self._weighted(builder, node, op)
                if "bias" not in op.learned and not op.phases and op.clamp == ops.NO_CLAMP:
                    unbiased[node.output] = node
            elif isinstance(op, Binary) and is_chosen and op.learned:
                y = self._marked(builder, node, op, op.learned)
            elif isinstance(op, ops.Gather) and is_chosen and has_parameters(node):
                y = builder.add(op, self._parameter(node.name, "table", x.data), node.inputs[1])
            elif bias := _bias_of(node, unbiased):
                tensor = self._parameter(bias[0].name, "bias", bias[1].data, owner=bias[0])
                y = builder.add(op, *(tensor if each is bias[1] else each for each in node.inputs))
            else:
                builder.nodes.append(node)
                if isinstance(op, ops.Reshape) and x in unbiased:
                    unbiased[node.output] = unbiased[x]
                continue
            assert builder.nodes[-1].output is y
            builder.nodes[-1] = replace(builder.nodes[-1], outputs=node.outputs)
        return replace(graph, nodes=tuple(builder.nodes))

    def _parameter(
        self, layer: str, role: str, values: Array | None, owner: object = None
    ) -> Tensor:
        """Parameters with the same role, values and owner are one. The usual owner is the layer."""
        initial = np.ascontiguousarray(values, np.float32)
        key = owner or (layer, self.runs_backwards), role, initial.shape, initial.tobytes()
        tensor = Tensor(f"{layer} {role}", initial.shape)
        return self.found.setdefault(key, Parameter(layer, role, tensor, initial)).tensor

    def _loop(self, node: Node, op: Scan) -> Node:
        outer, self.runs_backwards = self.runs_backwards, op.reverse
        body = self.graph(op.body)
        self.runs_backwards = outer
        read = {x for each in body.nodes for x in each.inputs}
        captured = [each.tensor for each in self.found.values() if each.tensor in read]
        body = replace(body, inputs=(*body.inputs, *(Port(x.name, x) for x in captured)))
        op = replace(op, body=body, captured=len(captured))
        return replace(node, op=op, inputs=(*node.inputs, *captured))

    def _weighted(self, builder: Builder, node: Node, op: Weighted) -> Tensor:
        # Unrolled steps have names of their own, so equal weights are shared whatever their layer.
        owner = op.weights.tobytes() if np.ptp(op.weights) else None
        weights = op.weights.astype(np.float32) / np.float32(op.folded_gain)
        x = products.padded(builder, node.inputs[0], products.window_of(op))
        product, bias = products.layer_product(op, x.shape, node.output.shape), None
        if isinstance(op, ops.Dense) and op.channels > x.shape[-1]:  # vectors want the longer rows
            weights = weights.T
            rows = x.size // x.shape[-1], x.shape[-1]
            product = replace(products.matrix_product(rows, weights.shape), shape=product.shape)
        matrix = self._parameter(node.name, "weights", weights, owner)
        if "bias" in op.learned:
            bias = self._bias(builder, node.name, op, matrix)
        if op.phases and not op.phases.is_tap.all():
            matrix = builder.binary("mul", matrix, op.phases.is_tap)
        if bias and bias.size == node.output.size:
            y = builder.add(product, x, matrix, builder.reshape(bias, product.shape))
        else:
            y = builder.add(product, x, matrix)
            y = builder.binary("add", y, bias) if bias else y
        y = y if op.folded_gain == 1 else builder.binary("mul", y, op.folded_gain)
        return y if op.clamp == ops.NO_CLAMP else builder.add(ops.Clip(clamp=op.clamp), y)

    def _bias(self, builder: Builder, layer: str, op: Weighted, matrix: Tensor) -> Tensor:
        """With a value for each of the op's channels."""
        if op.phases is None:
            return self._parameter(layer, "bias", op.bias / op.folded_gain, matrix)
        firsts = np.unique(op.phases.channels, return_index=True)[1]
        bias = self._parameter(layer, "bias", op.bias[firsts], matrix)
        return builder.add(ops.Take(0, op.phases.channels), bias)

    def _marked(self, builder: Builder, node: Node, op: Binary, mark: ops.Learned) -> Tensor:
        x, operand = node.inputs
        if mark.deviation:
            x = builder.binary("sub", x, np.reshape(mark.mean, operand.shape))
            x = builder.binary("mul", x, 1 / np.reshape(mark.deviation, operand.shape))
        values = np.reshape(mark.values, operand.shape) if mark.values else operand.data
        assert values is not None
        other = self._parameter(node.name, mark.role, values) if mark.role else constant(values)
        return builder.add(replace(op, learned=None), x, other)


def _bias_of(node: Node, unbiased: dict[Tensor, Node]) -> tuple[Node, Tensor] | None:
    """If the node adds a constant for each channel to one of these products, the product's node and
    the constant."""
    if not isinstance(node.op, Binary) or node.op.kind != "add" or node.op.learned:
        return None
    x, other = sorted(node.inputs, key=lambda each: each.data is not None)
    if x in unbiased and other.data is not None and other.size == unbiased[x].output.shape[-1]:
        return unbiased[x], other
    return None

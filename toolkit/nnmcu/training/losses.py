"""Losses, as Keras defines them: the mean over a sample's values or rows, summed over outputs."""

from dataclasses import replace

from nnmcu import ops
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.ops import Builder
from nnmcu.training.tape import Term
from nnmcu.training_options import Loss


def last_step(graph: Graph, output: Tensor) -> Node | None:
    """The node that gives the output its values, which later ones only reshape or convert."""
    producers = graph.producers()
    node = producers.get(output)
    while node and _keeps_values(node):
        node = producers.get(node.inputs[0])
    return node


def _keeps_values(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.Convert):  # a quantised probability is clamped at zero, to no effect
        return op.clamp == ops.NO_CLAMP or (op.clamp == ops.RELU and type(op) is ops.Convert)
    return isinstance(op, ops.Reshape)


def _is_sigmoid(node: Node | None) -> bool:
    return node is not None and isinstance(node.op, ops.Unary) and node.op.function == "sigmoid"


def gives_probabilities(graph: Graph, output: Tensor) -> bool:
    node = last_step(graph, output)
    return _is_sigmoid(node) or (node is not None and isinstance(node.op, ops.Softmax))


def usual_loss(graph: Graph) -> Loss:
    steps = (last_step(graph, port.tensor) for port in graph.outputs)
    return "crossentropy" if any(n and isinstance(n.op, ops.Softmax) for n in steps) else "mse"


def add_loss(builder: Builder, graph: Graph, kind: Loss, output: Tensor, target: Tensor) -> Term:
    """One output's loss, of the shape (1,). Cross-entropy starts from the logits, where the model
    ends in a softmax or a sigmoid. It takes any other output for logits."""
    node = last_step(graph, output)
    if kind == "mse":
        errors = Term(builder, builder.binary("squared_difference", output, target))
        return _total(errors, output.size)
    if node and isinstance(node.op, ops.Softmax):
        logs = Term(builder, builder.add(replace(node.op, log=True), node.inputs[0]))
    elif _is_sigmoid(node) or output.size == 1:
        logits = Term(builder, node.inputs[0] if node and _is_sigmoid(node) else output)
        wanted = Term(builder, target).reshape(logits.tensor.shape)
        return _total(logits.unary("softplus") - logits * wanted, output.size)
    else:
        _check_is_logits(graph, output)
        rows = builder.reshape(output, [length for length in output.shape if length > 1])
        logs = Term(builder, builder.add(ops.Softmax(log=True), rows))
    shape = logs.tensor.shape
    return _total(logs * Term(builder, target).reshape(shape), -output.size // shape[-1])


def _total(values: Term, divisor: int) -> Term:
    return values.reshape((values.tensor.size,)).sum(0) * (1 / divisor)


def _check_is_logits(graph: Graph, output: Tensor) -> None:
    """Probabilities that were moved or averaged after their softmax must not pass for logits."""
    producers, node = graph.producers(), last_step(graph, output)
    while node and isinstance(node.op, ops.Selecting | ops.Convert):
        node = producers.get(node.inputs[0])
    if node and (isinstance(node.op, ops.Softmax) or _is_sigmoid(node)):
        raise BadInput(
            f"cross-entropy needs the last layer's logits, and more follows {node.name}",
            "end the model with its softmax over the last axis, or use --loss mse",
        )

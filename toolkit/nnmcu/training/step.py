"""A training step as three graphs over the state that they share with inference.

`accumulate` runs one sample forwards and backwards, and adds its gradients to their sums. At the
end of a batch, `check` tells whether those are finite, and if so `update` moves the weights.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu import ops
from nnmcu.errors import UnsupportedModel
from nnmcu.ir.graph import FLOAT32, Graph, Node, Port, State, Tensor
from nnmcu.ops import Builder, constant
from nnmcu.passes import optimize
from nnmcu.training.gradients import gradients
from nnmcu.training.losses import add_loss, usual_loss
from nnmcu.training.optimizer import Optimizer
from nnmcu.training.parameters import Parameter
from nnmcu.training.recipe import Training


@dataclass(frozen=True, eq=False)
class TrainingGraphs:
    """All four graphs list the same states: the parameters, then the optimiser's, which all start
    as zeros, and then the model's own."""

    training: Training  # with its loss decided
    parameters: tuple[Parameter, ...]
    inference: Graph
    accumulate: Graph  # from the inputs and the targets to the loss
    check: Graph  # to the factor on the gradients' sums, which is 0 if the batch must be dropped
    update: Graph  # from the learning rate and that factor
    optimizer_states: range  # their numbers
    batch_states: range  # those of them that each batch starts as zeros; the first counts samples
    identity: bytes  # 8, which stand for the model's file and for the parameters

    @property
    def targets(self) -> tuple[Port, ...]:
        return self.accumulate.inputs[len(self.inference.inputs) :]

    @property
    def parameter_count(self) -> int:
        return sum(each.tensor.size for each in self.parameters)


def training_graphs(
    model: Graph,
    parameters: Sequence[Parameter],
    training: Training,
    file_sha256: str,
    recompute: bool = False,
) -> TrainingGraphs:
    """`model` reads the parameters' tensors. Raises UnsupportedModel if a layer has no gradient."""
    training = replace(training, loss=training.loss or usual_loss(model))
    optimizer = Optimizer(parameters, training)
    states = [State(each.tensor, each.tensor, each.initial) for each in parameters]
    states += [
        State(x, x, np.zeros(x.shape, np.float32)) for x in optimizer.of_batch + optimizer.lasting
    ]
    own = range(len(parameters), len(states))

    def with_states(graph: Graph, after: dict[Tensor, Tensor], others: Sequence[State]) -> Graph:
        changed = (replace(each, after=after.get(each.before, each.before)) for each in states)
        return optimize(ops.verify(ops.prune(replace(graph, states=(*changed, *others)))))

    accumulate, summed = _accumulation(model, parameters, optimizer, recompute)
    builder = Builder("check")
    checked = optimizer.factor(builder)
    check = Graph((), (Port("factor", checked),), tuple(builder.nodes))
    builder, rate, factor = Builder("update"), Tensor("learning rate", (1,)), Tensor("factor", (1,))
    updated = optimizer.update(builder, rate, factor)
    ports = Port(rate.name, rate), Port(factor.name, factor)
    update = Graph(ports, (), tuple(builder.nodes))
    untouched = [replace(each, after=each.before) for each in model.states]
    digest = hashlib.sha256(file_sha256.encode())
    for each in parameters:
        digest.update(each.initial.astype("<f4").tobytes())
    return TrainingGraphs(
        training,
        tuple(parameters),
        with_states(model, {}, model.states),
        with_states(accumulate, summed, model.states),
        with_states(check, {}, untouched),
        with_states(update, updated, untouched),
        own,
        own[: len(optimizer.of_batch)],
        digest.digest()[:8],
    )


def _accumulation(
    model: Graph, parameters: Sequence[Parameter], optimizer: Optimizer, recompute: bool
) -> tuple[Graph, dict[Tensor, Tensor]]:
    builder, kind = Builder("loss"), optimizer.training.loss
    assert kind
    builder.nodes = list(model.nodes)
    outputs = scored_outputs(model)
    if not outputs:
        raise UnsupportedModel(
            "the model gives only labels, which have no gradient", "export it with its scores"
        )
    targets = [
        Port(port.name, Tensor(f"{port.name} target", port.tensor.shape)) for port in outputs
    ]
    pairs = zip(outputs, targets, strict=True)
    first, *others = (add_loss(builder, model, kind, y.tensor, t.tensor) for y, t in pairs)
    loss = sum(others, first)
    after = {
        optimizer.count: builder.binary("add", optimizer.count, 1),
        optimizer.loss: builder.binary("add", optimizer.loss, loss.tensor),
    }
    forward, weights = len(builder.nodes), [each.tensor for each in parameters]
    seed = loss.tensor, constant(np.ones(1))
    totals = gradients(builder, [seed], weights, optimizer.sums, recompute)
    builder.nodes[forward:] = map(_as_backward, builder.nodes[forward:])
    after |= {optimizer.sums[x]: total for x, total in zip(weights, totals, strict=True) if total}
    reached = {each.layer for each, total in zip(parameters, totals, strict=True) if total}
    for each in parameters:
        if each.layer not in reached:
            raise UnsupportedModel(
                f"{each.layer}: no gradient reaches it, since a step, a comparison or a choice of"
                " index lies between it and the outputs",
                "leave it out of --trainable",
            )
    ports = (*model.inputs, *targets), (Port("loss", loss.tensor),)
    return Graph(*ports, tuple(builder.nodes)), after


def _as_backward(node: Node) -> Node:
    """Under a name that tells it from the forward pass in a profile."""
    op = node.op
    if isinstance(op, ops.Scan):
        op = replace(op, body=replace(op.body, nodes=tuple(map(_as_backward, op.body.nodes))))
    return replace(node, name=f"{node.name}, backward", op=op)


def scored_outputs(graph: Graph) -> list[Port]:
    """The outputs that have a target: all but labels, and states that the caller feeds back."""
    fed_back = graph.feedback.values()
    return [
        port
        for number, port in enumerate(graph.outputs)
        if port.tensor.dtype == FLOAT32 and number not in fed_back
    ]

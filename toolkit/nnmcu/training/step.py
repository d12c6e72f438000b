"""A training step as two graphs over the state that they share with inference.

`accumulate` runs one sample forwards and backwards, and adds its gradients to their sums. `update`
ends a batch: it moves the weights, unless something is not finite, and clears the sums.
"""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu import ops
from nnmcu.errors import UnsupportedModel
from nnmcu.ir.graph import FLOAT32, Graph, Node, Port, State, Tensor
from nnmcu.ops import Builder, constant
from nnmcu.ops.contract import Index
from nnmcu.passes import optimize
from nnmcu.training.gradients import gradients
from nnmcu.training.losses import add_loss, usual_loss
from nnmcu.training.parameters import Parameter
from nnmcu.training.recipe import Training
from nnmcu.training.tape import Term

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7  # Adam's


@dataclass(frozen=True, eq=False)
class TrainingGraphs:
    """The three graphs list the same states: the parameters, then the optimiser's, which all start
    as zeros, and then the model's own."""

    training: Training  # with its loss decided
    parameters: tuple[Parameter, ...]
    inference: Graph
    accumulate: Graph  # from the inputs and the targets to the loss
    update: Graph  # from the learning rate to 1 if the weights moved, and otherwise 0
    optimizer_states: range  # their numbers; the first counts the samples of this batch
    identity: bytes  # 8, which stand for the model's file and for the parameters

    @property
    def targets(self) -> tuple[Port, ...]:
        return self.accumulate.inputs[len(self.inference.inputs) :]

    @property
    def parameter_count(self) -> int:
        return sum(each.tensor.size for each in self.parameters)


class _Optimizer:
    """The tensors that the optimiser keeps in the state, and its update."""

    def __init__(self, parameters: Sequence[Parameter], training: Training) -> None:
        def like_parameters(role: str) -> dict[Tensor, Tensor]:
            return {p.tensor: Tensor(f"{p.tensor.name} {role}", p.tensor.shape) for p in parameters}

        self.training, is_adam = training, training.optimizer == "adam"
        self.count, self.loss = Tensor("samples", (1,)), Tensor("loss", (1,))
        self.sums = like_parameters("gradient")
        self.momenta = like_parameters("momentum") if is_adam or training.momentum else {}
        self.squares = like_parameters("mean square") if is_adam else {}
        # 1 - beta ** steps, by which Adam makes up for moments that started as zeros
        self.warmed = [Tensor("correction", (1,)), Tensor("correction", (1,))] if is_adam else []
        groups = (self.sums, self.momenta, self.squares)
        self.tensors = [
            self.count,
            self.loss,
            *self.warmed,
            *(x for g in groups for x in g.values()),
        ]

    def update(self, builder: Builder, rate: Tensor) -> tuple[Tensor, dict[Tensor, Tensor]]:
        """Whether the step is taken, and the next value of each state that changes."""

        def term(x: Tensor) -> Term:
            return Term(builder, x)

        share = term(self.count).unary("reciprocal")
        norm = term(self._sum_of_squares(builder)).unary("sqrt") * share
        is_sound = (norm + term(self.loss).unary("abs")).compare("<", math.inf)
        if limit := self.training.clip_norm:
            share = norm.compare(">", limit).select(share * limit / norm, share)
        step, after = term(rate), dict[Tensor, Term]()

        def change(x: Tensor, value: Term) -> None:
            after[x] = is_sound.select(value, term(x))

        if self.warmed:
            pairs = zip(self.warmed, (_BETA_1, _BETA_2), strict=True)
            first, second = (term(x) * beta + (1 - beta) for x, beta in pairs)
            step = step * second.unary("sqrt") / first
            change(self.warmed[0], first)
            change(self.warmed[1], second)
        for weights, total in self.sums.items():
            builder.layer = f"{weights.name}, update"
            gradient = term(total) * share
            if limit := self.training.clip_value:
                gradient = gradient.apply(ops.Clip(clamp=(-limit, limit)))
            if self.squares:
                mean, square = term(self.momenta[weights]), term(self.squares[weights])
                mean = mean + (gradient - mean) * (1 - _BETA_1)
                square = square + (gradient * gradient - square) * (1 - _BETA_2)
                change(weights, term(weights) - mean * step / (square.unary("sqrt") + _EPSILON))
                change(self.momenta[weights], mean)
                change(self.squares[weights], square)
            elif self.momenta:
                velocity = term(self.momenta[weights]) * self.training.momentum - gradient * step
                change(weights, term(weights) + velocity)
                change(self.momenta[weights], velocity)
            else:
                change(weights, term(weights) - gradient * step)
            after[total] = _cleared(term(total))
        builder.layer = "update"
        after |= {x: _cleared(term(x)) for x in (self.count, self.loss)}
        return is_sound.tensor, {x: value.tensor for x, value in after.items()}

    def _sum_of_squares(self, builder: Builder) -> Tensor:
        total: list[Tensor] = []
        for x in self.sums.values():
            total = [builder.add(ops.Contract((1,), (Index(x.size, 1, 1),)), x, x, *total)]
        return total[0]


def _cleared(x: Term) -> Term:
    """Zeros, even for NaN. Unlike a constant they take no flash, and share the update's loop."""
    return x.compare("<", x)


def training_graphs(
    model: Graph,
    parameters: Sequence[Parameter],
    training: Training,
    file_sha256: str,
    recompute: bool = False,
) -> TrainingGraphs:
    """`model` reads the parameters' tensors. Raises UnsupportedModel if a layer has no gradient."""
    training = replace(training, loss=training.loss or usual_loss(model))
    optimizer = _Optimizer(parameters, training)
    states = [State(each.tensor, each.tensor, each.initial) for each in parameters]
    states += [State(x, x, np.zeros(x.shape, np.float32)) for x in optimizer.tensors]
    own = range(len(parameters), len(states))

    def with_states(graph: Graph, after: dict[Tensor, Tensor], others: Sequence[State]) -> Graph:
        changed = (replace(each, after=after.get(each.before, each.before)) for each in states)
        return optimize(ops.verify(ops.prune(replace(graph, states=(*changed, *others)))))

    accumulate, summed = _accumulation(model, parameters, optimizer, recompute)
    builder, rate = Builder("update"), Tensor("learning rate", (1,))
    is_taken, updated = optimizer.update(builder, rate)
    update = Graph((Port(rate.name, rate),), (Port("taken", is_taken),), tuple(builder.nodes))
    digest = hashlib.sha256(file_sha256.encode())
    for each in parameters:
        digest.update(each.initial.astype("<f4").tobytes())
    return TrainingGraphs(
        training,
        tuple(parameters),
        with_states(model, {}, model.states),
        with_states(accumulate, summed, model.states),
        with_states(update, updated, [replace(each, after=each.before) for each in model.states]),
        own,
        digest.digest()[:8],
    )


def _accumulation(
    model: Graph, parameters: Sequence[Parameter], optimizer: _Optimizer, recompute: bool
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

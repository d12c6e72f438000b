"""SGD and Adam as Keras defines them, built of primitives."""

import math
from collections.abc import Sequence

from nnmcu import ops
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Builder
from nnmcu.ops.contract import Index
from nnmcu.training.parameters import Parameter
from nnmcu.training.recipe import Training
from nnmcu.training.tape import Term

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-7  # Adam's


class Optimizer:
    """The tensors that the optimiser keeps in the state, and its arithmetic. All start as zeros."""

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
        self.of_batch = [self.count, self.loss, *self.sums.values()]
        self.lasting = [*self.warmed, *self.momenta.values(), *self.squares.values()]

    def factor(self, builder: Builder) -> Tensor:
        """What turns the sums into the batch's mean gradient, within the limit on its norm. It is 0
        if a loss or a gradient is not finite, or if the squares of the gradients would not be."""
        squares: list[Tensor] = []
        for x in self.sums.values():
            squares = [builder.add(ops.Contract((1,), (Index(x.size, 1, 1),)), x, x, *squares)]
        factor = Term(builder, self.count).unary("reciprocal")
        norm = Term(builder, squares[0]).unary("sqrt") * factor
        if limit := self.training.clip_norm:
            factor = norm.compare(">", limit).select(factor * limit / norm, factor)
        is_finite = (norm + Term(builder, self.loss).unary("abs")).compare("<", math.inf)
        return is_finite.select(factor, 0).tensor

    def update(self, builder: Builder, rate: Tensor, factor: Tensor) -> dict[Tensor, Tensor]:
        """The next value of each state that changes."""

        def term(x: Tensor) -> Term:
            return Term(builder, x)

        step, after = term(rate), dict[Tensor, Term]()
        if self.warmed:
            for x, beta in zip(self.warmed, (_BETA_1, _BETA_2), strict=True):
                after[x] = term(x) * beta + (1 - beta)
            step = step * after[self.warmed[1]].unary("sqrt") / after[self.warmed[0]]
        for weights, total in self.sums.items():
            builder.layer = f"{weights.name}, update"
            gradient = term(total) * term(factor)
            if limit := self.training.clip_value:
                gradient = gradient.apply(ops.Clip(clamp=(-limit, limit)))
            if self.squares:
                mean, square = term(self.momenta[weights]), term(self.squares[weights])
                mean = mean + (gradient - mean) * (1 - _BETA_1)
                square = square + (gradient * gradient - square) * (1 - _BETA_2)
                after[weights] = term(weights) - mean * step / (square.unary("sqrt") + _EPSILON)
                after |= {self.momenta[weights]: mean, self.squares[weights]: square}
            elif self.momenta:
                velocity = term(self.momenta[weights]) * self.training.momentum - gradient * step
                after |= {weights: term(weights) + velocity, self.momenta[weights]: velocity}
            else:
                after[weights] = term(weights) - gradient * step
        return {x: value.tensor for x, value in after.items()}

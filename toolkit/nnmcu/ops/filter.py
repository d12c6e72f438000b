"""The filter over time of a quantised SVDF layer."""

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.fixed import Rescale, ints
from nnmcu.ir.graph import Array, Node, Shape
from nnmcu.ops.clamp import Clamped, centred


@dataclass(frozen=True, eq=False, kw_only=True)
class TimeFilter(Clamped):
    """For an input [batch, taps, units], each unit's weighted sum of its taps, plus its bias.

    It is a depthwise layer but for its weights, which have 16 bits. So its sums can pass 32 bits,
    and then they wrap, as TFLite Micro's do.
    """

    weights: Array  # int16 [taps, units]
    weight_scale: float
    bias: Array  # int32 [units], in steps of the input's scale times the weights'
    bias_scale: float
    rescale: Rescale  # from those steps to the output's

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if inputs[0][1:] != self.weights.shape or self.bias.shape != self.weights.shape[1:]:
            raise ValueError(f"weights {self.weights.shape} do not suit the input {inputs[0]}")
        return ((inputs[0][0], len(self.bias)),)

    def real(self, *values: Array) -> Array:
        sums = (values[0] * (self.weights * self.weight_scale)).sum(-2)
        return self.clamped(sums + self.bias * self.bias_scale)

    def integer(self, node: Node, *values: Array) -> Array:
        sums = (centred(node.inputs[0], values[0]) * ints(self.weights)).sum(-2) + self.bias
        return self.stored(node.output, self.rescale(sums.astype(np.int32)))

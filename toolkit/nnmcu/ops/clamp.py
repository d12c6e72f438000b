"""The clamp that an op may apply to its own output: ReLU, ReLU6 and their kin."""

import math
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array, Op, Tensor

Clamp = tuple[float, float]
NO_CLAMP: Clamp = (-math.inf, math.inf)
RELU: Clamp = (0.0, math.inf)


@dataclass(frozen=True, eq=False, kw_only=True)
class Clamped(Op):
    """An op that limits its results to a range as it stores them."""

    clamp: Clamp = NO_CLAMP  # in real values

    def raw_clamp(self, output: Tensor) -> tuple[int, int]:
        ends = np.array(self.clamp)
        low, high = output.to_raw(ends if output.quant else ends.clip(*output.limits))
        return int(low), int(high)

    def clamped(self, real: Array) -> Array:
        return real if self.clamp == NO_CLAMP else np.clip(real, *self.clamp)

    def stored(self, output: Tensor, steps: Array) -> Array:
        """Raw values, from a count of the output's steps away from zero."""
        return np.asarray(np.clip(steps + output.zero_point, *self.raw_clamp(output)), output.dtype)


def centred(tensor: Tensor, raw: Array) -> Array:
    """Raw values as a count of steps away from zero."""
    return raw.astype(np.int64) - tensor.zero_point

"""Ops that normalise each row, the last axis: softmax, layer normalisation, unit length."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.fixed import (
    INT32_MAX,
    Rescale,
    high_product,
    ints,
    round_away,
    shift_half_away,
    shift_half_up,
)
from nnmcu.ir.graph import INT8, INT16, Array, Node, Op, Quant, Shape, Tensor
from nnmcu.ops import gemmlowp
from nnmcu.ops.activations import Interpolate
from nnmcu.ops.clamp import Clamped, centred
from nnmcu.ops.movement import check_axes

# The only output scales of an integer softmax, by the output's type.
SOFTMAX_QUANT = {INT8: Quant(2.0**-8, -128), INT16: Quant(2.0**-15, 0)}
_LOG_QUANT = Quant(2.0**-4, 127)
_LONGEST_ROW = 4095  # the sum of exponentials has 12 integer bits


def _tflite_curve(function: Callable[[Array], Array], span: float, zero_point: int) -> Interpolate:
    """513 points, derived in float32 step by step as TFLite Micro derives them."""
    scale, unit = np.float32(span) / np.float32(65535), np.float32(2) / np.float32(65535)
    low, high = (scale * np.float32(limit - zero_point) for limit in (-32768, 32767))
    step = (high - low) / np.float32(512)
    gain = np.float32(65536) / (unit * np.float32(32767) + unit * np.float32(32768))
    knots = low + np.arange(513, dtype=np.float32) * step
    at_knots, between = function(knots) * gain, function(knots[:-1] + step / 2) * gain
    rounded = round_away(at_knots[:-1]).astype(np.float32)
    error = round_away((at_knots[1:] + rounded) / 2) - round_away(between)
    points = np.append(rounded - round_away(error / 2), round_away(function(np.array(high)) * gain))
    return Interpolate(np.clip(points, -32768, 32767).astype(np.int16))


EXP_CURVE = _tflite_curve(lambda x: np.exp(x.astype(np.float64)).astype(np.float32), 10, 32767)
RECIPROCAL_CURVE = _tflite_curve(lambda x: 1 / (1 + x), 1, -32768)


@dataclass(frozen=True, eq=False)
class Softmax(Op):
    """On integers it is TFLite's, with `exponentials` for int8 inputs and without for int16."""

    beta: float = 1.0
    log: bool = False
    exponentials: Array | None = None  # Q0.31, for 0 to 255 steps below the row's largest
    rescale: Rescale | None = None  # from steps below the largest to Q5.26, or EXP_CURVE's input

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        check_axes(inputs[0], 0)
        return (inputs[0],)

    def real(self, *values: Array) -> Array:
        x = values[0].astype(np.float64) * self.beta
        x -= x.max(-1, keepdims=True)
        x -= np.log(np.exp(x).sum(-1, keepdims=True))
        return x if self.log else np.asarray(np.exp(x))

    def integer(self, node: Node, *values: Array) -> Array:
        assert self.rescale
        below, output = ints(values[0].max(-1, keepdims=True)) - values[0], node.output
        if self.exponentials is None:
            powers = EXP_CURVE(np.maximum(self.rescale(-below) + 32767, -32768))
            total = powers.sum(-1, keepdims=True)
            bits = gemmlowp.bit_length(total)
            fraction = shift_half_up(total << (31 - bits), 14) - (3 << 15)
            scaled = powers * RECIPROCAL_CURVE(np.minimum(fraction, 32767))
            return np.asarray(np.minimum(shift_half_up(scaled, bits - 1), 32767))
        powers = self.exponentials[below]
        total = shift_half_away(powers, 12).sum(-1, keepdims=True)
        if self.log:
            steps = shift_half_away(self.rescale(-below) - gemmlowp.log(total), 22)
            return np.where(powers, np.maximum(steps + 127, -128), -128)
        bits = gemmlowp.bit_length(total)
        scaled = high_product(gemmlowp.reciprocal((total << (32 - bits)) - (1 << 31)), powers)
        steps = shift_half_away(scaled, bits + 11 + round(math.log2(output.scale)))
        return np.asarray(np.minimum(steps + output.zero_point, output.limits[1]))

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        source = inputs[0]
        factor = self.beta * source.scale
        if factor <= 0 or source.shape[-1] > _LONGEST_ROW:
            return None
        if source.dtype == INT16:
            suits = (output.dtype, output.quant) == (INT16, SOFTMAX_QUANT[INT16]) and not self.log
            return replace(self, rescale=Rescale.tflite(factor / (10 / 65535))) if suits else None
        shares = (*SOFTMAX_QUANT.values(), Quant(2.0**-16, -32768))
        if output.quant not in ([_LOG_QUANT] if self.log else shares):
            return None
        rescale, below = Rescale.tflite(min(factor * 2**26, INT32_MAX)), np.arange(256)
        powers = gemmlowp.exp_of_negative(rescale(-below), 5)
        powers *= below <= (31 << 26) >> rescale.left
        return replace(self, exponentials=powers, rescale=rescale)


@dataclass(frozen=True, eq=False)
class Normalize(Clamped):
    """(x - mean) / sqrt(variance + epsilon). Without `centre`, the mean is taken to be zero."""

    epsilon: float
    centre: bool = True
    rescale: Rescale | None = None  # from Q.12 to the output's steps

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        check_axes(inputs[0], 0)
        return (inputs[0],)

    def real(self, *values: Array) -> Array:
        x = values[0].astype(np.float64)
        x -= x.mean(-1, keepdims=True) * self.centre
        return self.clamped(x / np.sqrt(np.mean(x * x, -1, keepdims=True) + self.epsilon))

    def raw_epsilon(self, source: Tensor) -> int:
        """Epsilon in the unit of the integer variance: squared steps, times the squared length."""
        return max(round(self.epsilon * (source.shape[-1] / source.scale) ** 2), 1)

    def integer(self, node: Node, *values: Array) -> Array:
        assert self.rescale
        x, length = centred(node.inputs[0], values[0]), node.output.shape[-1]
        total = x.sum(-1, keepdims=True) * self.centre
        variance = length * (x * x).sum(-1, keepdims=True) - total * total
        variance += self.raw_epsilon(node.inputs[0])
        half = (gemmlowp.bit_length(variance) - 30) >> 1  # brings the variance to 30 or 31 bits
        root = ints(np.sqrt(variance << (-2 * half).clip(0) >> (2 * half).clip(0)))
        # The two factors share the shift, so that the result is their product's high word.
        gain = (1 << 31) // root << 14 >> (half + 1).clip(0)
        normal = shift_half_up((length * x - total << (-1 - half).clip(0)) * gain, 32)
        return self.stored(node.output, self.rescale(normal))

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        if inputs[0].shape[-1] > 1 << 14 or self.raw_epsilon(inputs[0]) > 1 << 60:
            return None
        return replace(self, rescale=Rescale.once(2**-12 / output.scale))


class UnitLength(Normalize):
    """x / sqrt(sum of squares), as TFLite computes it from int8 to Q0.7. Epsilon plays no part."""

    LONGEST_ROW = 1 << 13  # its sum of squares has 29 bits

    def real(self, *values: Array) -> Array:
        length = np.linalg.norm(values[0].astype(np.float64), axis=-1, keepdims=True)
        return self.clamped(values[0] / np.maximum(length, 1e-6))

    def integer(self, node: Node, *values: Array) -> Array:
        x = centred(node.inputs[0], values[0])
        return self.stored(node.output, gemmlowp.over_root(x, (x * x).sum(-1, keepdims=True), 7))

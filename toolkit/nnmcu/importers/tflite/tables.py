"""TFLite Micro's int8 activations, computed for all 256 inputs at compile time.

Each takes the inputs' steps away from zero and both scales, and gives the output's steps.
"""

import numpy as np

from nnmcu.ir.fixed import (
    INT32_MAX,
    Ints,
    Rescale,
    ints,
    round_away,
    saturate32,
    shift_half_away,
    shift_half_up,
)
from nnmcu.ops import gemmlowp


def _in_q4(steps: Ints, scale: float) -> tuple[Ints, Ints]:
    """Minus the magnitudes in Q4.27, and whether each is too large for that."""
    rescale = Rescale.tflite(scale * 2**27)
    return -np.abs(rescale(steps)), ints(np.abs(steps) >= (15 << 27) >> rescale.left)


def sigmoid(steps: Ints, scale: float, output_scale: float) -> Ints:
    x, saturated = _in_q4(steps, scale)
    upper = gemmlowp.reciprocal(gemmlowp.exp_of_negative(x, 4))
    y = np.where(x == 0, 1 << 30, np.where(steps > 0, upper, INT32_MAX - upper))
    return ints(np.where(saturated, 256 * (steps > 0), shift_half_away(y, 23)))


def tanh(steps: Ints, scale: float, output_scale: float) -> Ints:
    x, saturated = _in_q4(steps, scale)
    y = saturate32(gemmlowp.twice_reciprocal(gemmlowp.exp_of_negative(x, 5)) - (1 << 29) << 2)
    magnitude = np.where(saturated, 128, shift_half_away(y, 24) * (x != 0))
    return ints(np.where(steps > 0, magnitude, -magnitude))


def elu(steps: Ints, scale: float, output_scale: float) -> Ints:
    x = steps.astype(np.float32) * np.float32(scale)
    y = np.where(x < 0, np.exp(x.astype(np.float64)).astype(np.float32) - 1, x)
    return ints(round_away(y * (1 / np.float32(output_scale))).clip(-256, 256))


def hard_swish(steps: Ints, scale: float, output_scale: float) -> Ints:
    """In 16-bit fixed point: x times a ramp from 0 at -3 to 1 at 3."""

    def factor(divisor: float) -> tuple[Ints, Ints, Ints]:
        full = Rescale.tflite(scale / 128 / divisor)
        return np.minimum(shift_half_up(full.multiplier, 16), 0x7FFF), full.left, full.right

    def doubled(values: Ints, bits: Ints) -> Ints:
        return ints(np.clip(values << bits, -32768, 32767))

    x = steps << 7
    multiplier, left, right = factor(3 / 32768)
    last = np.minimum(left, 1)
    ramp = doubled(shift_half_up(doubled(x, left - last) * multiplier, 15), last)
    ramp = (shift_half_away(ramp, right) + 32768) >> 1
    multiplier, left, right = factor(output_scale)
    product = ramp * shift_half_up(x * multiplier, 15)
    return shift_half_away(np.sign(product) * (np.abs(product) >> 15) << left, right)

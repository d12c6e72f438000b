"""The fixed-point exponential and reciprocal that TFLite's int8 kernels are defined by."""

import math

import numpy as np

from nnmcu.ir.fixed import INT32_MAX, Ints, high_product, ints, saturate32, shift_half_away


def fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * (1 << 31 - integer_bits))


# Newton's method for a reciprocal starts from the line 48/17 - 32/17 x, in Q2.29.
NEWTON_INTERCEPT, NEWTON_SLOPE = fixed(48 / 17, 2), fixed(-32 / 17, 2)


def exp_of_negative(x: Ints, integer_bits: int) -> Ints:
    """exp(x) in Q0.31, for x <= 0 with the given integer bits (at most 5)."""
    fraction_bits = 31 - integer_bits
    quarter = 1 << (fraction_bits - 2)
    near = (x & (quarter - 1)) - quarter
    # A Taylor series around -1/8 covers [-1/4, 0); each higher bit of x is one more factor.
    t = saturate32(near << integer_bits) + (1 << 28)
    t2 = high_product(t, t)
    tail = high_product(
        shift_half_away(high_product(t2, t2), 2) + high_product(t2, t), fixed(1 / 3)
    )
    centre = fixed(math.exp(-1 / 8))
    result = centre + high_product(centre, t + shift_half_away(tail + t2, 1))
    for power in range(-2, integer_bits):
        present = (near - x) >> (fraction_bits + power) & 1
        result = np.where(present, high_product(result, fixed(math.exp(-(2.0**power)))), result)
    return ints(np.where(x == 0, INT32_MAX, result))


def twice_reciprocal(x: Ints) -> Ints:
    """2 / (1 + x) in Q2.29, for x in Q0.31 that is not negative."""
    half = (x + INT32_MAX + 1) >> 1
    estimate = NEWTON_INTERCEPT + high_product(half, NEWTON_SLOPE)
    for _ in range(3):
        error = (1 << 29) - high_product(half, estimate)
        estimate = estimate + saturate32(high_product(estimate, error) << 2)
    return estimate


def reciprocal(x: Ints) -> Ints:
    """1 / (1 + x) in Q0.31."""
    return saturate32(twice_reciprocal(x) << 1)

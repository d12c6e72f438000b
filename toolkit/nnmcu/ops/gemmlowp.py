"""The fixed-point functions that TFLite's int8 kernels are defined by."""

import math

import numpy as np
from numpy.typing import ArrayLike

from nnmcu.ir.fixed import INT32_MAX, Ints, Rescale, high_product, ints, saturate32, shift_half_away


def fixed(real: float, integer_bits: int = 0) -> int:
    return round(real * (1 << 31 - integer_bits))


def bit_length(values: Ints) -> Ints:
    return ints(sum((values >> bit) > 0 for bit in range(63)))


ROOT_HALF, LOG_2 = fixed(0.5**0.5), fixed(math.log(2))
# The logarithm is a ratio of polynomials around 2**-0.25. These are that point and the weights.
LOG_CENTRE = fixed(2**-0.25)
LOG_WEIGHTS = [fixed(n * 2**0.25) for n in (11 / 240, 2**0.5 - 1, 1 / 20, 1 / 4)]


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
    estimate = fixed(48 / 17, 2) + high_product(half, fixed(-32 / 17, 2))  # for Newton's method
    for _ in range(3):
        error = (1 << 29) - high_product(half, estimate)
        estimate = estimate + saturate32(high_product(estimate, error) << 2)
    return estimate


def reciprocal(x: Ints) -> Ints:
    """1 / (1 + x) in Q0.31."""
    return saturate32(twice_reciprocal(x) << 1)


def log(x: Ints) -> Ints:
    """log(x) in Q5.26, for x >= 1 in Q12.19."""
    bits, (cubic, constant, square, linear) = bit_length(x), LOG_WEIGHTS
    upper = high_product(x, ROOT_HALF) >> (bits - 1)  # which half of its octave x lies in
    normal = x << (31 - bits)
    near = np.where(upper, normal, 2 * high_product(normal, ROOT_HALF))
    t = 2 * (near - LOG_CENTRE)
    t2 = high_product(t, t)
    above = high_product(t, near) + high_product(high_product(t, t2), cubic)
    below = high_product((near + LOG_CENTRE + 1) >> 1, constant + t + high_product(t2, square))
    ratio = high_product(shift_half_away(above, 6), reciprocal(below + high_product(t, linear)))
    return 2 * (high_product((4 * bits + 2 * upper - 79) << 23, LOG_2) + ratio)


def over_root(factor: ArrayLike, x: Ints, left: int) -> Ints:
    """factor * 2**left / sqrt(x), for whole x below 2**29. An x of 0 counts as 1."""
    pairs = (29 - bit_length(np.maximum(x, 2))) >> 1  # brings x between 1/4 and 1
    half, root = ((x << 2 * pairs) + 2) >> 2, ints(1 << 28)
    for _ in range(5):  # Newton's method, in Q3.28
        cube = saturate32(high_product(high_product(root, root), root) << 6)
        root = saturate32(high_product(3 << 27, root) - high_product(half, cube) << 3)
    root = high_product(root, ROOT_HALF) << (pairs - 11).clip(0)
    shift = left - (11 - pairs).clip(0)
    rescale = Rescale(np.where(x > 1, root, INT32_MAX), shift.clip(0), (-shift).clip(0), True)
    return rescale(factor)


def quotient(a: Ints, b: Ints, rescale: Rescale) -> Ints:
    """rescale(a / b), for 16-bit operands. A divisor of 0 gives 2**16 with the sign of `a`."""
    above, below = np.where(b < 0, -a, a), np.maximum(np.abs(b), 1)
    spare, bits = 31 - bit_length(above ^ (above >> 31)), bit_length(below)
    ratio = high_product(above << spare, reciprocal((below << (32 - bits)) - (1 << 31)))
    shift = np.minimum(rescale.right - rescale.left + spare + bits - 1, 32)
    steps = shift_half_away(high_product(ratio, rescale.multiplier), shift)
    return ints(np.where(b == 0, np.sign(a) << 16, steps))

"""The constants that split exp(x) into 2**n * (1 + rest), for the FPU and for Helium."""

LIMIT = 87.0  # within it, exp(x) and its reciprocal are normal floats
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
EXPONENT_BIAS, FRACTION_BITS = 127, 23
LOG_2_PARTS = 0.693359375, -2.1219444e-4  # any exponent times the first is exact
# (exp(r) - 1) / r for |r| up to log(2) / 2, from the highest power down
SERIES = 0.0013934, 0.008363, 0.041666467, 0.16666576, 0.5, 1.0

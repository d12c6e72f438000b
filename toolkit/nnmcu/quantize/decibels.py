"""Signal to quantisation noise ratios (SQNR)."""

import numpy as np

from nnmcu.ir.graph import Array

EXACT_DB = 200.0
LEAST_TO_VARY = 16  # fewer values may lie close together by chance


def sqnr_db(reference: Array, values: Array) -> float:
    """Signal over error power, held within 200 dB either way so that it is always a number."""
    exact = np.asarray(reference, np.float64)
    signal, error = np.sum(exact**2), np.sum((np.reshape(values, exact.shape) - exact) ** 2)
    if error == 0:
        return EXACT_DB
    with np.errstate(all="ignore"):
        decibels = np.nan_to_num(10 * np.log10(signal / error), nan=-EXACT_DB)
    return float(np.clip(decibels, -EXACT_DB, EXACT_DB))


def variation_db(reference: Array, values: Array) -> float:
    """The SQNR about the reference's mean, since an output of 1000 +/- 1 hides any error in 60 dB.

    A constant has nothing to lose, nor has a sigmoid or a tanh that stays at its limit.
    """
    saturated = np.allclose(np.abs(reference), 1, atol=0.05) and np.abs(reference).max() <= 1
    if reference.size < LEAST_TO_VARY or reference.min() == reference.max() or saturated:
        return EXACT_DB
    mean = reference.mean(dtype=np.float64)
    return sqnr_db(reference - mean, values - mean)

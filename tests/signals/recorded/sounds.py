"""The signals that the other scripts feed to the libraries."""

import numpy as np


def sounds(*shape):
    """A loud chirp that fades in noise, and the same 40 dB quieter, on the steps of 16-bit PCM."""
    times = np.linspace(0, 1, np.prod(shape))
    chirp = 0.6 * np.sin(len(times) * times**2) * np.exp(-3 * times)
    loud = chirp + np.random.default_rng(0).normal(0, 0.003, len(times))
    return (
        np.rint(np.array([loud * 32768, loud[::-1] * 328])).astype("f4").reshape(2, *shape) / 32768
    )

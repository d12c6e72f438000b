"""Weights whose values show that they can be stored in fewer bits than their type has."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT8, Array

LEAST_WEIGHTS = 512  # with fewer, the code that unpacks them takes as much flash as it saves
_LEAST_ROW = 8  # a scale for each shorter row would save little
_MOST_STEPS = 127
_TOLERANCE = 4e-7  # of a row's largest weight: a few roundings of a float32


@dataclass(frozen=True, eq=False)
class ByteGrid:
    """Float weights as int8 times a scale for each output channel, as in a dynamic-range file."""

    steps: Array  # from -127 to 127, in the shape of the weights
    scale: Array


def fits_nibbles(weights: Array) -> bool:
    """Whether they are integers of 4 bits, and enough of them to be worth storing so."""
    is_large = weights.dtype == INT8 and weights.size >= LEAST_WEIGHTS
    return bool(is_large and weights.min() >= -8 and weights.max() <= 7)


def byte_grid(weights: Array) -> ByteGrid | None:
    """None for ordinary float weights, which their first row already shows."""
    rows = weights.reshape(len(weights), -1)
    if weights.dtype != FLOAT32 or weights.size < LEAST_WEIGHTS or rows.shape[1] < _LEAST_ROW:
        return None
    scales: list[float] = []
    for row in rows:
        if (step := _step(row, scales[-1] if scales else 1.0)) is None:
            return None
        scales.append(step)
    steps = np.rint(rows / np.array(scales)[:, None]).astype(INT8)
    return ByteGrid(steps.reshape(weights.shape), np.array(scales, FLOAT32))


def _step(row: Array, likely: float) -> float | None:
    """One of which all the weights are multiples. Many files have one scale for all rows."""
    values = np.unique(np.abs(row)).astype(np.float64)
    peak = float(values[-1])
    if peak == 0:
        return likely
    if len(values) > _MOST_STEPS + 1 or not 1e-30 < peak < 1e30:
        return None
    guess = min(max(round(peak / likely), 1), _MOST_STEPS)
    for counts in (np.array([guess]), np.arange(1, _MOST_STEPS + 1)):
        steps = peak / counts[:, None]
        errors = np.abs(values - np.rint(values / steps) * steps).max(1)
        if errors.min() <= _TOLERANCE * peak:
            return float(steps[errors.argmin(), 0])
    return None

"""Calibration, conversion to integers, the choice of precision, and where accuracy was lost."""

from nnmcu.quantize.culprit import Culprit, find_culprit
from nnmcu.quantize.diagnosis import LayerError, OutOfRange, diagnose, out_of_range
from nnmcu.quantize.measure import sqnr_db
from nnmcu.quantize.precision import (
    DEFAULT_GOAL_DB,
    PRECISIONS,
    Precision,
    Quantized,
    is_quantized,
    quantize,
)

__all__ = [
    "DEFAULT_GOAL_DB",
    "PRECISIONS",
    "Culprit",
    "LayerError",
    "OutOfRange",
    "Precision",
    "Quantized",
    "diagnose",
    "find_culprit",
    "is_quantized",
    "out_of_range",
    "quantize",
    "sqnr_db",
]

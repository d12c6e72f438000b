"""Calibration, conversion to integers, the choice of precision, and where accuracy was lost.

`precision.quantize` is the way in, and `search` runs the steps: float rewrites (`prepare`,
`features`, `equalize`), `groups` of tensors with one scale, `calibrate` (`ranges`, `weights`),
`widen` for `auto`, which measures its choices by `trials`, and `convert`.
"""

from nnmcu.quantize.culprit import Culprit, find_culprit
from nnmcu.quantize.decibels import sqnr_db, variation_db
from nnmcu.quantize.diagnosis import LayerError, OutOfRange, diagnose, out_of_range
from nnmcu.quantize.precision import quantize
from nnmcu.quantize.quantized import Quantized, is_quantized
from nnmcu.quantize.streams import with_feedback

__all__ = [
    "Culprit",
    "LayerError",
    "OutOfRange",
    "Quantized",
    "diagnose",
    "find_culprit",
    "is_quantized",
    "out_of_range",
    "quantize",
    "sqnr_db",
    "variation_db",
    "with_feedback",
]

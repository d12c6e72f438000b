"""Calibration, conversion to integers, the choice of precision, and where accuracy was lost.

`precision.quantize` runs the steps: float rewrites (`prepare`, `features`, `equalize`), `groups`
of tensors with one scale, `calibrate` (`ranges`, `weights`), `widen` for `auto`, and `convert`.
"""

from nnmcu.quantize.culprit import Culprit, find_culprit
from nnmcu.quantize.diagnosis import LayerError, OutOfRange, diagnose, out_of_range
from nnmcu.quantize.measure import sqnr_db, variation_db
from nnmcu.quantize.precision import Quantized, is_quantized, quantize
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

"""The C writer lives in `nnmcu.ctext`."""

from nnmcu.ctext import CText, c_float, c_type, offset, plus, times

__all__ = ["CText", "c_float", "c_type", "offset", "plus", "times"]

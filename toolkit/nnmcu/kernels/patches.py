"""Staging for windows whose rows are much shorter than a microkernel's unit of inputs.

After the band, each output's inputs are gathered into one run, a patch, which is known as im2col.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa.microkernels import ReductionLoop
from nnmcu.isa.routine import Routine
from nnmcu.kernels.kernel import Function, aligned
from nnmcu.kernels.staging import Staging


@dataclass(frozen=True, eq=False)
class PatchStaging(Staging):
    """The patches follow the band in the scratch. Each starts on a word."""

    @property
    def is_useful(self) -> bool:
        units = math.prod(count for count, _ in super().reduction)
        misaligned = any(stride % 4 for stride in super().strides)
        return self.reduction[0][0] < units or (misaligned and len(self.runs) > 1)

    @property
    def _values(self) -> int:
        """In a patch."""
        return math.prod(count for count, _ in self.runs)

    @property
    def strides(self) -> tuple[int, int]:
        patch = aligned(self._values * self.dtype.itemsize, 4)
        return self.geometry.output[1] * patch, patch

    def nbytes(self, output_rows: int) -> int:
        slack = self.layout.unit * self.dtype.itemsize
        return super().nbytes(output_rows) + aligned(output_rows * self.strides[0] + slack)

    @property
    def reduction(self) -> tuple[ReductionLoop, ...]:
        unit = self.layout.unit
        return ((-(-self._values // unit), unit * self.dtype.itemsize),)

    def arrange(self, matrix: Array) -> Array:
        return self.in_staged_order(np.pad(matrix, ((0, 0), (0, -self._values % self.layout.unit))))

    def cycles(self, output_rows: int) -> float:
        return super().cycles(output_rows) + self._gather.cycles(output_rows)

    def write(self, f: Function, source: str, row: str, rows: str, most_rows: int) -> str:
        band = super().write(f, source, row, rows, most_rows)
        f.carve("patches", self.dtype, super().nbytes(most_rows))
        f.call(self._gather, band, "patches", rows)
        return "patches"

    @functools.cached_property
    def _gather(self) -> Routine:
        assert self.layout.patch_move
        size, step, window = self.dtype.itemsize, self._values, []
        for count, stride in self.runs:
            step //= count
            window.append((count, stride * size, step * size))
        (down, across), (row, patch) = super().strides, self.strides
        loops = (0, down, row), (self.geometry.output[1], across, patch), *window
        return self.layout.patch_move.routine(loops, size, self.isa.cpu)

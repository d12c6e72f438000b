"""Staging for a layer that sums in halves: step 1 of `ops.half_sums`."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from nnmcu.isa.microkernels import POWERS_BYTES, HalfInputs
from nnmcu.isa.routine import Routine
from nnmcu.kernels.kernel import Function
from nnmcu.kernels.staging import Staging
from nnmcu.ops.half_sums import FLOAT_BIAS, FRACTION_BITS, PEAK_EXPONENTS


@dataclass(frozen=True, eq=False)
class HalfStaging(Staging):
    """Two floats come before the band: the inverse of the inputs' power of two, and that power."""

    exponent: int  # as in `HalfSums`

    @property
    def _routines(self) -> HalfInputs:
        assert self.isa.half_inputs
        return self.isa.half_inputs

    def nbytes(self, output_rows: int) -> int:
        return POWERS_BYTES + super().nbytes(output_rows)

    def cycles(self, output_rows: int) -> float:
        share = output_rows / self.geometry.output[0] / self.geometry.batch
        return super().cycles(output_rows) + share * self._routines.peak(self.source.size).cycles(1)

    def declare(self, f: Function, offset_bytes: int = 0) -> None:
        super().declare(f, offset_bytes + POWERS_BYTES)
        f(f"nn_word *const powers = (void *)(scratch + {offset_bytes});")
        f.call(self._routines.peak(self.source.size), "in0", "powers", 1)
        (least, most), peak = PEAK_EXPONENTS, f"(int32_t)(powers[0] >> {FRACTION_BITS})"
        f(f"const int32_t inverse = nn_min(nn_max({peak}, {least}), {most}) - {self.exponent};")
        f(f"powers[0] = (uint32_t)inverse << {FRACTION_BITS};")
        f(f"powers[1] = (uint32_t)({2 * FLOAT_BIAS} - inverse) << {FRACTION_BITS};")

    @functools.cached_property
    def _routine(self) -> Routine:
        return self._routines.narrow(tuple((n, 4 * a, 2 * b) for n, a, b in self._copy_loops))

    def _write_copy(self, f: Function, source: str, target: str, rows: str) -> None:
        f.call(self._routine, source, target, "powers + 1", rows)

"""Depthwise convolution with the DSP extension."""

from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.armv7m.depthwise import IntegerPlaneWriter
from nnmcu.isa.instructions import Register
from nnmcu.isa.plane import Taps


class DualPlaneWriter(IntegerPlaneWriter):
    """A word of the plane holds two neighbours, and SMLAD does two taps."""

    name = "SMLAD"
    lanes = 2
    stage = DspStage

    def multiply(
        self, total: Register | None, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> Register:
        first, further = "smuad", "smlad"
        if None in taps:  # one tap, from the bottom or the top half of each word
            halves = ("t" if taps[0] is None else "b") + ("b" if held[0] in taps else "t")
            first, further = f"smul{halves}", f"smla{halves}"
        return self.asm.new(further, x, w, total) if total else self.asm.new(first, x, w)

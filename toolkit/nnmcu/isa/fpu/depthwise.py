"""Depthwise convolution on the FPU."""

import math
from dataclasses import replace

import numpy as np

from nnmcu.ctext import CText, offset, plus
from nnmcu.ir.graph import FLOAT32
from nnmcu.isa.fpu.output import FloatStage
from nnmcu.isa.instructions import Register
from nnmcu.isa.plane import Plane, RowWriter, Taps
from nnmcu.isa.routine import Routine


class FloatPlaneWriter(RowWriter):
    """Its sums start from the bias, which a float layer always has."""

    name = "FPU"
    dtype = FLOAT32

    @classmethod
    def completed(cls, routine: Routine, plane: Plane) -> Routine:
        return replace(routine, without_fpu=_in_c(plane))

    def multiply(
        self, total: Register | None, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> Register:
        assert total
        return self.asm.new("vadd.f32", total, self.asm.new("vmul.f32", x, w))


def _in_c(plane: Plane) -> Routine:
    assert isinstance(plane.stage, FloatStage)
    window, pitch, c = plane.window, plane.pitch_bytes // 4, CText()
    multiplier, taps = plane.output[2] // plane.source[2], math.prod(window.size)
    c("float *const x = (float *)plane;")
    with c.loop("channel", "count"):
        with c.loops("i", plane.source[:2]) as at:
            to = plus(offset(at, (pitch, 1)), window.padding[0][0] * pitch + window.padding[1][0])
            start = plus(offset(at, plane.steps(plane.source, 1)), "channel")
            c(f"x[{to}] = ((const float *)input)[{start}];")
        with c.loop("m", multiplier) as m, c.loops("i", plane.output[:2]) as at:
            c(f"const int n = {plus(offset(['channel'], [multiplier]), m)};")
            c(f"const float *w = (const float *)constants + n * {taps + 1};")
            c(f"float sum = w[{taps}];")
            with c.loops("k", window.size) as tap:
                steps = np.multiply([*window.stride, *window.dilation], [pitch, 1, pitch, 1])
                c(f"sum += x[{offset(at + tap, steps.tolist())}] * *w++;")
            to = plus(offset(at, plane.steps(plane.output, 1)), "n")
            c(f"((float *)out)[{to}] = {plane.stage.in_c('sum')};")
    return Routine(plane.signature, tuple(c.lines), 0, 0, language="C")

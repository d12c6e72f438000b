"""Depthwise convolution on the FPU."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.ctext import CText, offset, plus
from nnmcu.ir.graph import FLOAT32
from nnmcu.isa.direct import GROUP, DirectShape, DirectWriter
from nnmcu.isa.fpu.output import FloatStage
from nnmcu.isa.fpu.products import add_product
from nnmcu.isa.instructions import Register
from nnmcu.isa.plane import Plane, RowWriter, Taps
from nnmcu.isa.routine import Routine


class FloatPlaneWriter(RowWriter):
    """Its sums start from the bias, which a float layer always has."""

    name = "FPU"
    dtype = FLOAT32

    @classmethod
    def completed(cls, routine: Routine, plane: Plane) -> Routine:
        return replace(routine, without_fpu=_plane_in_c(plane))

    def multiply(
        self, total: Register | None, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> Register:
        assert total
        if total in self._sums:  # and not the bias, which all of a block's sums start from
            return add_product(self.asm, total, x, w)
        total = self.asm.new("vadd.f32", total, self.asm.new("vmul.f32", x, w))
        if self.asm.cpu.timing.pipelines_fused:
            self._sums.add(total)
        return total

    @functools.cached_property
    def _sums(self) -> set[Register]:
        """Those that further products are fused into."""
        return set()


def _plane_in_c(plane: Plane) -> Routine:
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


class FloatDirectWriter(DirectWriter):
    """A multiply and an add for each weight."""

    name = "direct FPU"
    weight_type = FLOAT32

    @classmethod
    def completed(cls, routine: Routine, shape: DirectShape) -> Routine:
        return replace(routine, without_fpu=_direct_in_c(shape))

    def accumulate(self, taps: Sequence[int], weights_at: int) -> None:
        asm = self.asm
        for n, tap in enumerate(taps):
            for channel in range(GROUP):
                x = asm.load(self.x, tap + 4 * channel, "vldr")
                weight = asm.load(self.constants, weights_at + 4 * (GROUP * n + channel), "vldr")
                self.sums[channel] = add_product(asm, self.sums.get(channel), x, weight)


def _direct_in_c(shape: DirectShape) -> Routine:
    assert isinstance(shape.stage, FloatStage)
    c, window, channels = CText(), shape.window, shape.channels
    row = shape.width * channels
    c("(void)plane, (void)count;")
    with c.loop("channel", channels), c.loops("i", shape.output) as at:
        group = f"channel / {GROUP} * {shape.group_bytes // 4}"
        c(f"const float *w = (const float *)constants + {group};")
        lane = f"channel % {GROUP}"
        bias = plus(len(shape.taps) * GROUP, lane if shape.constants.own else 0)
        c("float sum = 0.0f;")
        with c.loops("k", window.size) as tap:
            steps = np.multiply([*window.stride, *window.dilation], [row, channels] * 2).tolist()
            weight = plus(offset(tap, (window.size[1] * GROUP, GROUP)), lane)
            x = plus(offset(at + tap, steps), "channel")
            c(f"sum += ((const float *)input)[{x}] * w[{weight}];")
        to = plus(offset(at, (shape.output[1] * channels, channels)), "channel")
        c(f"((float *)out)[{to}] = {shape.stage.in_c(f'sum + w[{bias}]')};")
    return Routine(shape.signature, tuple(c.lines), 0, 0, language="C")

"""Routines in plain C: the instruction set that every core has."""

import functools
import itertools
import math
from dataclasses import dataclass, field, replace

import numpy as np

from nnmcu.ctext import CText, c_type, offset, plus
from nnmcu.ir.graph import FLOAT32, DType
from nnmcu.isa.encode import Routine
from nnmcu.isa.forms import FloatBias
from nnmcu.isa.macs import Mac, Single
from nnmcu.isa.plane import Plane
from nnmcu.isa.tile import Tile, tile_routine


@dataclass(frozen=True)
class Portable(Mac):
    x_type: DType = field(kw_only=True)
    weight_type: DType = field(kw_only=True)
    sum_type: DType = field(kw_only=True)
    channel_multiple: int = 1

    name = "portable C"
    shapes = ((2, 4), (1, 4))
    depth = 1

    def step_bytes(self, channels: int) -> int:
        return super().step_bytes(channels) * self.weight_type.itemsize


def routine_for(tile: Tile, mac: Mac, most_units: int, code_bytes: int) -> Routine | None:
    """In C or in assembly. One that uses the FPU comes with a twin for builds without it."""
    if isinstance(mac, Portable):
        return _in_c(tile, mac)
    routine = tile_routine(tile, mac, most_units, code_bytes)
    if routine is None or not isinstance(mac, Single):
        return routine
    weight_type = np.dtype(f"f{mac.weight_bytes}")
    twin = Portable(
        x_type=FLOAT32,
        weight_type=weight_type,
        sum_type=FLOAT32,
        channel_multiple=mac.channel_multiple,
    )
    return replace(routine, without_fpu=_in_c(tile, twin))


@functools.lru_cache(maxsize=1024)
def _in_c(tile: Tile, mac: Portable) -> Routine:
    """Of the forms, it knows only that of floats."""
    x_type, w_type, sum_type = map(c_type, (mac.x_type, mac.weight_type, mac.sum_type))
    x_size, w_size, sum_size = (t.itemsize for t in (mac.x_type, mac.weight_type, mac.sum_type))
    pixels, channels = range(tile.pixels), range(tile.channels)
    grid = list(itertools.product(pixels, channels))
    factor_type = "int32_t" if sum_size == 8 and max(x_size, w_size) <= 2 else sum_type
    c = CText()
    c("(void)p3;")
    with c.loops("i", [walk.count or "count" for walk in tile.walks]) as walked:
        x_at = offset(walked, [walk.x // x_size for walk in tile.walks])
        w_at = offset(walked, [walk.w // w_size for walk in tile.walks])
        out_at = offset(walked, [walk.out // sum_size for walk in tile.walks])
        c(f"const {w_type} *w = {plus(f'(const {w_type} *)p1', w_at)};")
        c(f"{sum_type} *out = {plus(f'({sum_type} *)p2', out_at)};")
        c(f"{sum_type} {', '.join(f's{p}{n} = 0' for p, n in grid)};")
        with c.loops("k", [count for count, _ in tile.reduction]) as reduced:
            k_at = offset(reduced, [stride // x_size for _, stride in tile.reduction])
            c(f"const {x_type} *x = {plus(f'(const {x_type} *)p0', x_at, k_at)};")
            for p in pixels:
                c(f"const {factor_type} x{p} = x[{p * tile.partner[0] // x_size}];")
            for n in channels:
                weight = f"nn_from_half(w[{n}])" if w_type == "uint16_t" else f"w[{n}]"
                c(f"const {factor_type} w{n} = {weight};")
                c(*(f"s{p}{n} += x{p} * w{n};" for p in pixels))
            c(f"w += {mac.step_bytes(tile.channels) // w_size};")
        group = offset(walked, [walk.constants // 4 for walk in tile.walks])
        for p, n in grid:
            value = f"s{p}{n}"
            if isinstance(tile.form, FloatBias):
                bias = plus(group, tile.layout.offset("bias", n) // 4)
                value = tile.form.in_c(f"{value} + ((const float *)p3)[{bias}]")
            c(f"out[{p * tile.partner[1] // sum_size + n}] = {value};")
    tiles = math.prod(walk.count or 1 for walk in tile.walks)
    per_step = (3 * len(grid) + 2 * (tile.pixels + tile.channels) + 6) * sum_size // 4
    return Routine(tuple(c.lines), 4, 45, tiles * (tile.units * per_step + 30), language="C")


def float_plane_in_c(plane: Plane) -> Routine:
    """The twin of a depthwise routine that uses the FPU."""
    assert isinstance(plane.form, FloatBias)
    window, pitch, c = plane.window, plane.pitch_bytes // 4, CText()
    multiplier, taps = plane.output[2] // plane.source[2], math.prod(window.size)
    c("float *const x = (float *)p1;")
    with c.loop("channel", "count"):
        with c.loops("i", plane.source[:2]) as at:
            to = plus(offset(at, (pitch, 1)), window.padding[0][0] * pitch + window.padding[1][0])
            start = plus(offset(at, plane.steps(plane.source, 1)), "channel")
            c(f"x[{to}] = ((const float *)p0)[{start}];")
        with c.loop("m", multiplier) as m, c.loops("i", plane.output[:2]) as at:
            c(f"const int n = channel * {multiplier} + {m};")
            c(f"const float *w = (const float *)p3 + n * {taps + 1};", f"float sum = w[{taps}];")
            with c.loops("k", window.size) as tap:
                steps = np.multiply([*window.stride, *window.dilation], [pitch, 1, pitch, 1])
                c(f"sum += x[{offset(at + tap, steps.tolist())}] * *w++;")
            to = plus(offset(at, plane.steps(plane.output, 1)), "n")
            c(f"((float *)p2)[{to}] = {plane.form.in_c('sum')};")
    return Routine(tuple(c.lines), 4, 0, 0, language="C")

"""The matrix tile in plain C."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from nnmcu.ctext import CText, c_type, offset, plus
from nnmcu.ir.graph import FLOAT16, DType
from nnmcu.isa.microkernels import MatrixMicrokernel, Tile, UnitCost
from nnmcu.isa.routine import CALL_CYCLES, Routine

_TILE_CYCLES = 30


@runtime_checkable
class StageInC(Protocol):
    """An output stage for floats that can also be written in C."""

    def in_c(self, biased: str) -> str: ...


@dataclass(frozen=True)
class PortableMicrokernel(MatrixMicrokernel):
    """For any types, with one value at each step. Its costs are guesses at a compiler's code."""

    weight_type: DType
    sum_type: DType

    name = "portable C"
    shapes = ((2, 4), (1, 4))

    @property
    def weight_bytes(self) -> int:
        return self.weight_type.itemsize

    def weight_in_c(self, channel: int) -> str:
        """Of one input, whose weights start at `w`."""
        return f"nn_from_half(w[{channel}])" if self.weight_type == FLOAT16 else f"w[{channel}]"

    def unit_cost(self, pixels: int, channels: int) -> UnitCost:
        return UnitCost(channels * (3 * pixels + 2) + 8, 12 * channels * pixels)

    def routine(self, tile: Tile, most_units: int, code_bytes: int) -> Routine:
        return tile_in_c(tile, self, self.unit_bytes(tile.channels))


@functools.lru_cache(maxsize=1024)
def tile_in_c(tile: Tile, kernel: PortableMicrokernel, step_bytes: int) -> Routine:
    """`step_bytes` of weights belong to each input."""
    types = kernel.layout.dtype, kernel.weight_type, kernel.sum_type
    x_type, w_type, sum_type = map(c_type, types)
    x_size, w_size, sum_size = (each.itemsize for each in types)
    pixels, channels = range(tile.pixels), range(tile.channels)
    grid = list(itertools.product(pixels, channels))
    factor_type = "int32_t" if sum_size == 8 and max(x_size, w_size) <= 2 else sum_type
    c = CText()
    if not tile.stage:
        c("(void)constants;")
    with c.loops("i", [each.count or "count" for each in tile.loops]) as at:
        x_at = offset(at, [each.x // x_size for each in tile.loops])
        w_at = offset(at, [each.weights // w_size for each in tile.loops])
        out_at = offset(at, [each.out // sum_size for each in tile.loops])
        c(f"const {w_type} *w = {plus(f'(const {w_type} *)weights', w_at)};")
        c(f"{sum_type} *y = {plus(f'({sum_type} *)out', out_at)};")
        c(f"{sum_type} {', '.join(f's{p}{n} = 0' for p, n in grid)};")
        with c.loops("k", [count for count, _ in tile.reduction]) as reduced:
            k_at = offset(reduced, [stride // x_size for _, stride in tile.reduction])
            c(f"const {x_type} *in = {plus(f'(const {x_type} *)x', x_at, k_at)};")
            for p in pixels:
                c(f"const {factor_type} x{p} = in[{p * tile.x_pixel_stride // x_size}];")
            for n in channels:
                c(f"const {factor_type} w{n} = {kernel.weight_in_c(n)};")
                c(*(f"s{p}{n} += x{p} * w{n};" for p in pixels))
            c(f"w += {step_bytes // w_size};")
        group = offset(at, [each.constants // 4 for each in tile.loops])
        for p, n in grid:
            value = f"s{p}{n}"
            if tile.stage:
                assert isinstance(tile.stage, StageInC)
                if "scale" in tile.constants.shared + tile.constants.own:
                    scale = plus(group, tile.constants.offset("scale", n) // 4)
                    value += f" * ((const float *)constants)[{scale}]"
                bias = plus(group, tile.constants.offset("bias", n) // 4)
                value = tile.stage.in_c(f"{value} + ((const float *)constants)[{bias}]")
            c(f"y[{p * tile.out_pixel_stride // sum_size + n}] = {value};")
    tiles = math.prod(each.count or 1 for each in tile.loops)
    per_step = (3 * len(grid) + 2 * (tile.pixels + tile.channels) + 6) * sum_size // 4
    cycles = tiles * (tile.units * per_step + _TILE_CYCLES)
    return Routine(tile.signature(kernel.name), tuple(c.lines), CALL_CYCLES, cycles, language="C")

"""How a convolution or dense layer is cut into tiles, and its weights packed for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnmcu.ir.graph import INT32, Array
from nnmcu.isa.encode import CODE_CACHE_BYTES, Routine
from nnmcu.isa.forms import Columns, Form
from nnmcu.isa.macs import Crossed, Mac, Paired
from nnmcu.isa.portable import Portable, routine_for
from nnmcu.isa.tile import ConstantLayout, Tile, UnitCost, Walk, unit_cost
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Setting
from nnmcu.kernels.staging import Staging

Home = Literal["flash", "group", "layer"]  # where the tile reads its weights
DRIVER_BYTES = 170  # the code that runs between two calls of a tile, and shares its cache
_LOOP_CYCLES = 8


def best_tilings(stagings: list[Staging], finishing: Finishing, setting: Setting) -> list[Tiling]:
    """The fastest; and the next, if it can do without RAM or with less, for copies of weights."""
    every = [
        Tiling(s, finishing, *shape, setting.repeats) for s in stagings for shape in s.mac.shapes
    ]
    if setting.is_band:
        every = [t for t in every if (t.mac, t.channels) == (every[0].mac, every[0].channels)]
    best: dict[tuple[bool, bool], Tiling] = {}
    for tiling in sorted((each for each in every if each.suits), key=Tiling.rough_cycles):
        kind = "flash" in tiling.homes(), tiling.pixels * tiling.channels > 8
        if kind not in best and tiling.parts:
            best[kind] = tiling
    return list(best.values())


@dataclass(frozen=True, eq=False)
class Part:
    """Groups of channels that one routine serves: the whole groups, or the smaller last one."""

    channels: range  # its step is the tile's width
    tile: Tile
    routine: Routine
    weights_at: int  # bytes into the packed weights
    constants_at: int


@dataclass(frozen=True, eq=False)
class Tiling:
    staging: Staging
    finishing: Finishing
    pixels: int
    channels: int
    repeats: int

    @property
    def mac(self) -> Mac:
        return self.staging.mac

    @property
    def single_pixel(self) -> bool:
        return self.staging.geometry.output == (1, 1)

    @property
    def pairs_rows(self) -> bool:
        """Whether a tile's two pixels lie one above the other."""
        return self.pixels == 2 and self.staging.geometry.output[1] % 2 == 1

    @property
    def solved(self) -> tuple[Form, Columns] | None:
        return None if isinstance(self.mac, Portable) else self.finishing.in_assembly

    @property
    def suits(self) -> bool:
        geometry, (height, width) = self.staging.geometry, self.staging.geometry.output
        if isinstance(self.mac, Crossed):  # what it reads past the inputs must not change
            steady = self.staging.copied or geometry.depth % 4 == 0
            return steady and geometry.is_flat and self.single_pixel
        return (self.pixels == 1 or height > 1 or width % 2 == 0) and bool(self.homes())

    @property
    def _units(self) -> int:
        return math.prod(count for count, _ in self.staging.reduction)

    def _unit_cost(self, channels: int) -> UnitCost | None:
        if isinstance(self.mac, Portable):
            return UnitCost(channels * (3 * self.pixels + 2) + 8, 12 * channels * self.pixels)
        return unit_cost(self.mac, self.pixels, channels, self.staging.narrow)

    @property
    def _spans(self) -> list[range]:
        """The channels of the whole groups, and those of a smaller last one."""
        total = self.finishing.op.channels
        whole = total - total % self.channels
        return [
            span
            for span in (range(0, whole, self.channels), range(whole, total, total - whole or 1))
            if span
        ]

    def rough_cycles(self) -> float:
        """Enough to tell which tilings are worth writing out."""
        crossed, cycles = isinstance(self.mac, Crossed), 0.0
        wait = self.staging.machine.flash_wait_cycles_per_byte * self.single_pixel
        for span in self._spans:
            if (cost := self._unit_cost(span.step)) is None:
                return math.inf
            per_tile = self._units * cost.cycles + (16 if span.step * self.pixels > 4 else 7)
            per_tile += self._layout.nbytes(span.step) * (0.3 + wait) + crossed * 3 * span.step
            tiles = len(span) * -(-math.prod(self.staging.geometry.output) // self.pixels)
            start = 150 + crossed * (60 + 4 * self._units)  # each routine is fetched and called
            cycles += tiles * per_tile + start
        return cycles

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Empty if the core has too few registers."""
        parts, weights_at, constants_at = [], 0, 0
        code_bytes = CODE_CACHE_BYTES - DRIVER_BYTES * (not self.single_pixel)
        for span in self._spans:
            tile = self._tile(span.step)
            routine = routine_for(tile, self.mac, self._worthwhile_units(span), code_bytes)
            if routine is None:
                return []
            parts.append(Part(span, tile, routine, weights_at, constants_at))
            weights_at += len(span) * self.stored_bytes(tile)
            constants_at += len(span) * tile.layout.nbytes(span.step)
        return parts

    def group_bytes(self, tile: Tile) -> int:
        return tile.weight_bytes(self.mac)

    def stored_bytes(self, tile: Tile) -> int:
        return self.group_bytes(tile) // (2 if isinstance(self.mac, Paired) else 1)

    @functools.cached_property
    def _layout(self) -> ConstantLayout:
        return ConstantLayout.of(self.solved[1], self.channels) if self.solved else ConstantLayout()

    @property
    def output_bytes(self) -> int:
        """Of each value that the tile stores."""
        return (
            self.finishing.node.output.dtype if self.solved else self.finishing.sum_type
        ).itemsize

    def _tile(self, channels: int) -> Tile:
        staging, form = self.staging, self.solved[0] if self.solved else None
        tile = Tile(
            self.pixels, channels, staging.reduction, (0, 0), (), staging.narrow, form, self._layout
        )
        if self.single_pixel:
            steps = (
                channels * self.output_bytes,
                self.group_bytes(tile),
                self._layout.nbytes(channels),
            )
            return replace(tile, walks=(Walk(None, 0, *steps),))
        width, stride = staging.geometry.output[1], staging.geometry.window.stride
        out_pixel = self.output_bytes * (self.finishing.op.channels if self.solved else channels)
        # The bytes to the next row and to the next pixel, in the band and in the output.
        row = stride[0] * staging.pitch * staging.dtype.itemsize, width * out_pixel
        pixel = stride[1] * staging.depth * staging.dtype.itemsize, out_pixel
        down, across = (2, 1) if self.pairs_rows else (1, self.pixels)
        rows = Walk(None, down * row[0], down * row[1])
        pixels = Walk(width // across, across * pixel[0], across * pixel[1])
        return replace(tile, walks=(rows, pixels), partner=row if self.pairs_rows else pixel)

    def _worthwhile_units(self, span: range) -> int:
        """Unrolling saves the loop's cycles, and costs flash and the time to fetch it."""
        cost = self._unit_cost(span.step)
        tiles = len(span) * math.prod(self.staging.geometry.output) / self.pixels
        price = (cost.code_bytes if cost else 1) * (0.5 + 0.5 / self.repeats)
        best = math.sqrt(_LOOP_CYCLES * self._units * tiles / price)
        return self._units if self._units <= 2 * best else math.ceil(best)

    def band_heights(self) -> list[int]:
        height, width = self.staging.geometry.output
        if not self.staging.copied and self.solved:
            return [height]
        bands = {-(-height // n) for n in (1, 2, 3, 4, 6, 8)} | {1, 2, 4, 8, 16, 32}
        if self.pairs_rows:  # an odd last row is paired with the one above it, within its band
            bands = {rows + rows % 2 for rows in bands} | {3, height}
            bands = {rows for rows in bands if rows > 1 and height % rows != 1}
        fitting = sorted(rows for rows in bands if rows <= height)
        return [rows for rows in fitting if rows * width <= 256] or fitting[:1]

    def homes(self) -> list[Home]:
        if isinstance(self.mac, Paired):
            return ["layer"] * (self.repeats > 1) if self.single_pixel else ["group", "layer"]
        if not self.staging.machine.flash_wait_cycles_per_byte:
            return ["flash"]
        if self.single_pixel:
            return ["flash", "layer"] if self.repeats > 1 else ["flash"]
        return ["flash", "group", "layer"]

    def groups(self) -> Iterator[range]:
        for part in self.parts:
            yield from (range(first, first + part.channels.step) for first in part.channels)

    def packed_weights(self) -> Array:
        matrix, mac = self.staging.arrange(self.finishing.op.matrix), self.mac
        blocks = []
        for group in self.groups():
            weights = np.pad(matrix[group], ((0, -len(group) % mac.channel_multiple), (0, 0)))
            steps = weights.reshape(len(weights), -1, mac.depth).transpose(1, 0, 2)
            blocks.append(np.frombuffer(mac.pack(steps).tobytes(), np.uint8))
        packed = np.concatenate(blocks)
        packed = np.pad(packed, (0, -len(packed) % 4))
        return packed.view(matrix.dtype if matrix.dtype.kind == "f" else np.uint32)

    def packed_constants(self) -> Array:
        assert self.solved
        words = [n for group in self.groups() for n in self._layout.pack(self.solved[1], group)]
        return np.array(words).astype(INT32).view(self.finishing.sum_type)

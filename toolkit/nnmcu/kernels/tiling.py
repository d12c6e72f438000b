"""How a convolution or dense layer is cut into tiles, and its weights packed for them."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnmcu.ir.graph import FLOAT16, INT32, Array
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import ConstantLayout, MatrixMicrokernel, Tile, TileLoop
from nnmcu.isa.routine import Routine
from nnmcu.kernels.kernel import Setting, aligned
from nnmcu.kernels.palettes import Decoder
from nnmcu.kernels.staging import Staging

# Where tiles read their weights: in flash, or in RAM, to which one group or all are copied.
Placement = Literal["flash", "group", "layer"]
DRIVER_BYTES = 170  # the code that runs between two calls of a tile, and shares its cache
_CALL_BYTES = 96  # of those, all but a copy of weights
_UNPACKING_BYTES = 180  # of a copy that changes the weights
_ALIGNMENT_BYTES = 28  # what a loop may lose of the cache by starting within a line
_LONG_CALL_TILES = 48
_CYCLES_PER_CONSTANT_BYTE = 0.3
_MOST_BAND_PIXELS = 256


def best_tilings(
    layer: WeightedLayer, offers: Sequence[tuple[MatrixMicrokernel, Staging]], setting: Setting
) -> list[Tiling]:
    """The fastest; and the next, if it can do without RAM or with less, for copies of weights."""
    every = [
        Tiling(layer, microkernel, staging, *shape, setting)
        for microkernel, staging in offers
        for shape in microkernel.shapes
    ]
    if setting.is_band:
        every = [each for each in every if each.packing == every[0].packing]
    best: dict[tuple[bool, ...], Tiling] = {}
    for tiling in sorted((each for each in every if each.suits), key=Tiling.rough_cycles):
        in_flash, patches = "flash" in tiling.placements(), bool(tiling.staging.layout.patch_move)
        kind = in_flash, patches, tiling.pixels * tiling.channels > 8
        if kind not in best and tiling.parts:
            best[kind] = tiling
            if setting.machine.is_draft and not tiling.single_pixel:
                break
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
    """A layer covered by tiles of one microkernel and one shape."""

    layer: WeightedLayer
    microkernel: MatrixMicrokernel
    staging: Staging
    pixels: int
    channels: int
    setting: Setting
    spare_bytes: int = DRIVER_BYTES  # of the code cache, which a tile's loop leaves to other code

    def for_calls(self, rows: int, placement: Placement) -> Tiling:
        """Leaves only the room that is needed. In a long call, the loop is worth the whole cache,
        though each call must then refill it."""
        if self.setting.machine.is_draft:
            return self
        if rows * self.staging.geometry.output[1] // self.pixels >= _LONG_CALL_TILES:
            return self._leaving(_ALIGNMENT_BYTES)
        if placement != "group":
            return self._leaving(_CALL_BYTES)
        return self._leaving(_CALL_BYTES + _UNPACKING_BYTES) if self.microkernel.unpack else self

    def _leaving(self, spare_bytes: int) -> Tiling:
        cache_bytes = self.setting.isa.cpu.timing.code_cache_bytes
        if self.single_pixel or all(2 * n.routine.loop_bytes < cache_bytes for n in self.parts):
            return self
        other = replace(self, spare_bytes=spare_bytes)
        return other if other.parts else self

    @property
    def single_pixel(self) -> bool:
        return self.staging.geometry.output == (1, 1)

    @property
    def packing(self) -> Hashable:
        """Equal for tilings that can share their packed weights."""
        return self.microkernel.packing(self.layer.op.channels), self.channels

    @property
    def stacks_rows(self) -> bool:
        """Whether a tile's pixels lie one above the other. Otherwise they lie side by side."""
        return self.staging.geometry.output[1] % self.pixels != 0

    @functools.cached_property
    def epilogue(self) -> Epilogue | None:
        """The one that the tiles end with. Without it, they store raw sums."""
        return self.microkernel.epilogue(self.layer)

    @property
    def suits(self) -> bool:
        geometry, layout = self.staging.geometry, self.staging.layout
        if layout.zero_tail and layout.in_place and geometry.depth % layout.unit:
            return False
        if layout.dtype == FLOAT16 and self.stacks_rows and geometry.output[0] % 2:
            return False  # a call for an odd last row would not find the float before the band
        if self.microkernel.one_pixel_only and not (geometry.is_flat and self.single_pixel):
            return False
        height = geometry.output[0]
        fits = height >= self.pixels and (self.pixels == 2 or height % self.pixels == 0)
        return (fits or not self.stacks_rows) and bool(self.placements())

    @property
    def _units(self) -> int:
        return math.prod(count for count, _ in self.staging.reduction)

    @property
    def _spans(self) -> list[range]:
        """The channels of the whole groups, and those of a smaller last one."""
        total = self.layer.op.channels
        whole = total - total % self.channels
        spans = range(0, whole, self.channels), range(whole, total, total - whole or 1)
        return [span for span in spans if span]

    def rough_cycles(self) -> float:
        """Enough to tell which tilings are worth writing out."""
        cycles = 0.0
        wait = self.setting.machine.flash_wait_cycles_per_byte if self.single_pixel else 0
        for span in self._spans:
            if (cost := self.microkernel.unit_cost(self.pixels, span.step)) is None:
                return math.inf
            per_tile, start = self.microkernel.overhead_cycles(self.pixels, span.step, self._units)
            per_tile += self._units * cost.cycles
            per_tile += self._constants.nbytes(span.step) * (_CYCLES_PER_CONSTANT_BYTE + wait)
            tiles = len(span) * -(-math.prod(self.staging.geometry.output) // self.pixels)
            cycles += tiles * per_tile + start
        return cycles

    @functools.cached_property
    def parts(self) -> list[Part]:
        """Empty if the core has too few registers."""
        parts, weights_at, constants_at = [], 0, 0
        code_bytes = self.setting.isa.cpu.timing.code_cache_bytes
        if not self.single_pixel:
            code_bytes -= self.spare_bytes
        for span in self._spans:
            tile = self._tile(span.step)
            routine = self.microkernel.routine(tile, self._worthwhile_units(span), code_bytes)
            if routine is None:
                return []
            parts.append(Part(span, tile, routine, weights_at, constants_at))
            weights_at += len(span) * self.stored_bytes(tile)
            constants_at += len(span) * tile.constants.nbytes(span.step)
        return parts

    @functools.cached_property
    def decoders(self) -> dict[int, Decoder]:
        """If the weights are palettised, for each number of channels that a group has."""
        if not (palette := self.layer.op.palette):
            return {}
        is_weight = self.staging.arrange(np.ones_like(self.layer.op.matrix[:1]))[0] != 0
        return {n.step: Decoder(palette, self.microkernel, n.step, is_weight) for n in self._spans}

    def stored_bytes(self, tile: Tile) -> int:
        """Of a group's weights in flash."""
        if decoder := self.decoders.get(tile.channels):
            return decoder.stored_bytes
        nbytes, unpack = self.microkernel.group_bytes(tile), self.microkernel.unpack
        return nbytes * unpack.source_bytes // unpack.target_bytes if unpack else nbytes

    @functools.cached_property
    def _constants(self) -> ConstantLayout:
        if self.epilogue is None:
            return ConstantLayout()
        return self.microkernel.constant_layout(self.epilogue.constants, self.channels)

    @property
    def output_bytes(self) -> int:
        """Of each value that the tile stores."""
        return (self.layer.output_type if self.epilogue else self.layer.sum_type).itemsize

    def _tile(self, channels: int) -> Tile:
        stage = self.epilogue.stage if self.epilogue else None
        tile = Tile(self.pixels, channels, self.staging.reduction, 0, 0, (), stage, self._constants)
        if self.single_pixel:
            groups = TileLoop(
                None,
                out=channels * self.output_bytes,
                weights=self.microkernel.group_bytes(tile),
                constants=self._constants.nbytes(channels),
            )
            streams = self.setting.machine.flash_wait_cycles_per_byte > 0
            return replace(tile, loops=(groups,), streams_weights=streams)
        width, (x_row, x_pixel) = self.staging.geometry.output[1], self.staging.strides
        out_pixel = self.output_bytes * (self.layer.op.channels if self.epilogue else channels)
        out_row = width * out_pixel
        down, across = (self.pixels, 1) if self.stacks_rows else (1, self.pixels)
        rows = TileLoop(None, down * x_row, down * out_row)
        pixels = TileLoop(width // across, across * x_pixel, across * out_pixel)
        x_step, out_step = (x_row, out_row) if self.stacks_rows else (x_pixel, out_pixel)
        return replace(tile, loops=(rows, pixels), x_pixel_stride=x_step, out_pixel_stride=out_step)

    def _worthwhile_units(self, span: range) -> int:
        """Unrolling saves the loop's cycles, and costs flash and the time to fetch it."""
        cost = self.microkernel.unit_cost(self.pixels, span.step)
        tiles = len(span) * math.prod(self.staging.geometry.output) / self.pixels
        price = (cost.code_bytes if cost else 1) * (0.5 + 0.5 / self.setting.repeats)
        best = math.sqrt(self.microkernel.loop_cycles * self._units * tiles / price)
        return self._units if self._units <= 2 * best else math.ceil(best)

    def band_heights(self) -> list[int]:
        height, width = self.staging.geometry.output
        if self.staging.layout.in_place and self.epilogue:
            return [height]
        bands = {-(-height // n) for n in (1, 2, 3, 4, 6, 8)} | {1, 2, 4, 8, 16, 32, 64, 128}
        if self.stacks_rows:  # an odd last row is paired with the one above it, within its band
            bands = {aligned(rows, self.pixels) for rows in bands} | {height}
            bands |= {3} if self.pixels == 2 and self.staging.dtype != FLOAT16 else set()
            bands = {rows for rows in bands if rows > 1 and height % rows != 1}
        fitting = sorted(rows for rows in bands if rows <= height)
        return [rows for rows in fitting if rows * width <= _MOST_BAND_PIXELS] or fitting[:1]

    def placements(self) -> list[Placement]:
        """A copy in RAM is of use only if the weights in it are read more than once."""
        if self.layer.op.palette:
            return ["group"]
        in_ram: list[Placement] = ["group", "layer"]
        if self.single_pixel:
            in_ram = ["layer"] if self.setting.repeats > 1 else []
        if self.microkernel.unpack:
            return in_ram
        return ["flash", *in_ram] if self.setting.machine.flash_wait_cycles_per_byte else ["flash"]

    def groups(self) -> Iterator[range]:
        for part in self.parts:
            yield from (range(first, first + part.channels.step) for first in part.channels)

    def packed_weights(self) -> Array:
        matrix, microkernel = self.staging.arrange(self.layer.stored_weights), self.microkernel
        blocks = []
        for group in self.groups():
            if decoder := self.decoders.get(len(group)):
                blocks.append(decoder.encoded(group, matrix[group]))
                continue
            missing = -len(group) % microkernel.channel_multiple
            weights = np.pad(matrix[group], ((0, missing), (0, 0))) if missing else matrix[group]
            steps = weights.reshape(len(weights), -1, microkernel.depth).transpose(1, 0, 2)
            blocks.append(np.frombuffer(microkernel.pack(steps).tobytes(), np.uint8))
        packed = np.concatenate(blocks)
        packed = np.pad(packed, (0, -len(packed) % 4))
        return packed.view(matrix.dtype if matrix.dtype.kind == "f" else np.uint32)

    def packed_constants(self) -> Array:
        assert self.epilogue
        constants = self.epilogue.constants
        words = [word for group in self.groups() for word in self._constants.pack(constants, group)]
        return np.array(words).astype(INT32).view(self.layer.sum_type)

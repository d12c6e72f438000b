"""Winograd's transform along both axes of a 3x3 window: 36 products for a tile of 4x4 outputs,
where the plain convolution takes 144.

    for each band of tiles:
        transform their inputs across and then down, into [point across, point down, tile, channel]
        for each group of channels:
            transform the group's weights across and then down
            run the matrix tile at each of the 36 points, for two tiles at a time
            transform the sums back down and then across, and finish them

Each transform down works in place. The sums take the place of weights that have been used.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from nnmcu.ctext import offset, plus, times
from nnmcu.isa.microkernels import Tile, TileLoop
from nnmcu.isa.routine import Routine
from nnmcu.isa.winograd import GROUP, OUTPUTS, POINTS, Walk
from nnmcu.kernels.kernel import Function, Kernel, aligned
from nnmcu.kernels.winograd.layer import MOST_BAND_PIXELS, SUMS_BYTES, Layer

_ALL_POINTS = POINTS * POINTS
_TAP_SLOTS = (0, 1, 3)  # the first and the last tap are their own values at 0 and at infinity
_FILL_CYCLES_PER_BYTE = 0.35


def kernels_in_squares(layer: Layer) -> Iterator[Kernel]:
    tile_rows = -(-layer.rows // OUTPUTS)
    for height in sorted({1, 2, *(-(-tile_rows // n) for n in (1, 2, 3))}):
        pixels = height * OUTPUTS * layer.width
        fits = height <= tile_rows and (height == 1 or pixels <= MOST_BAND_PIXELS)
        if fits and (nest := _Nest.of(layer, height)):
            yield nest.kernel()


def _in_place(slot_bytes: int, reads: range | tuple[int, ...], writes: int) -> Walk:
    """Over every word of a slot, where six slots lie side by side for each point across."""
    loops = (0, POINTS * slot_bytes, POINTS * slot_bytes), (slot_bytes // 4, 4, 4)
    offsets = [n * slot_bytes for n in range(POINTS)]
    return Walk(loops, tuple(offsets[n] for n in reads), tuple(offsets[:writes]))


@dataclass(frozen=True, eq=False)
class _Nest:
    """The loop nest at the top of this file, for one height of band."""

    layer: Layer
    height: int  # in tiles
    inputs_across: Routine
    inputs_down: Routine
    weights_across: Routine
    weights_down: Routine
    products: Routine
    sums_down: Routine
    outputs: Routine

    @staticmethod
    def of(layer: Layer, height: int) -> _Nest | None:
        microkernels, pixel, (run,) = layer.microkernels, layer.pixel_bytes, layer.runs
        tiles = aligned(height * layer.tiles, 2)
        x_slot, w_slot, sums_slot = tiles * pixel, GROUP * pixel, tiles * SUMS_BYTES
        loops = (
            TileLoop(None, x=x_slot, out=sums_slot, weights=w_slot),
            TileLoop(tiles // 2, x=2 * pixel, out=2 * SUMS_BYTES),
        )
        tile = Tile(2, GROUP, ((pixel // 4, 4),), pixel, SUMS_BYTES, loops)
        sums_down = microkernels.sums(_in_place(sums_slot, range(POINTS), OUTPUTS))
        if not (sums_down and (products := layer.product_routine(tile))):
            return None
        taps = _in_place(w_slot, _TAP_SLOTS, POINTS)
        changed = tuple(None if n in (0, 3) else at for n, at in enumerate(taps.writes))
        return _Nest(
            layer,
            height,
            layer.input_routine(run, POINTS * x_slot, pixel),
            microkernels.inputs(_in_place(x_slot, range(POINTS), POINTS)),
            layer.weight_routine(run, POINTS * w_slot),
            microkernels.weights(Walk(taps.loops, taps.reads, changed), is_stored=False),
            products,
            sums_down,
            layer.output_routine(layer.width, (sums_slot, SUMS_BYTES, POINTS * sums_slot)),
        )

    @property
    def _tiles(self) -> int:
        """In a band. If there is an odd number, one more is computed in vain."""
        return aligned(self.height * self.layer.tiles, 2)

    @property
    def _scratch(self) -> list[int]:
        """The bytes of the transformed inputs, of the sums' lead over the weights, of the
        transformed weights, and of those that are widened."""
        layer, sums = self.layer, self._tiles * SUMS_BYTES
        weights = GROUP * layer.pixel_bytes
        return [
            _ALL_POINTS * self._tiles * layer.pixel_bytes,
            sums + (_ALL_POINTS - 1) * max(sums - weights, 0),
            _ALL_POINTS * weights,
            layer.widened_bytes,
        ]

    def kernel(self) -> Kernel:
        layer, node = self.layer, self.layer.weighted.node
        for_groups = self.weights_across, self.weights_down, self.products, self.sums_down
        code_bytes = sum(each.code_bytes for each in (*for_groups, self.outputs))
        each_group = (
            layer.fetch_cycles(code_bytes)
            + len(_TAP_SLOTS) * self.weights_across.cycles(1)
            + self.weights_down.cycles(POINTS)
            + self.products.cycles(_ALL_POINTS)
            + self.sums_down.cycles(POINTS)
        )
        each_band = self.inputs_down.cycles(POINTS) + layer.groups * each_group
        each_band += _FILL_CYCLES_PER_BYTE * layer.staging.nbytes(1)
        each_row = POINTS * (layer.staging.cycles(1) + self.inputs_across.cycles(layer.tiles))
        each_row += layer.weighted.op.channels * self.outputs.cycles(OUTPUTS)
        tile_rows = -(-layer.rows // OUTPUTS)
        return Kernel(
            f"Winograd F(4x4, 3x3), {layer.microkernels.products.title}",
            -(-tile_rows // self.height) * each_band + tile_rows * each_row,
            self._write,
            max(sum(self._scratch), self._scratch[0] + layer.staging.nbytes(1)),
            [layer.geometry.overlap(node.inputs[0], node.output, self.height * OUTPUTS)],
            code_bytes=code_bytes + self.inputs_across.code_bytes + self.inputs_down.code_bytes,
        )

    def _write(self, f: Function) -> None:
        layer, value, total = self.layer, self.layer.staging.dtype, self.layer.weighted.sum_type
        parts = {"x": value, "sums": total, "w": value}
        f.carve_all(parts | ({"widened": total} if layer.widened_bytes else {}), self._scratch)
        layer.staging.declare(f, self._scratch[0])
        with f.loop("row", layer.rows, step=self.height * OUTPUTS) as row:
            tile_rows = -(-layer.rows // OUTPUTS)
            height: int | str = self.height
            if tile_rows % self.height:
                f(f"const int height = nn_min({tile_rows} - row / {OUTPUTS}, {self.height});")
                height = "height"
            self._write_inputs(f, row, height)
            with f.loop("group", layer.groups) as group:
                self._write_products(f, group)
                self._write_outputs(f, row, height, group)

    def _write_inputs(self, f: Function, row: str, height: int | str) -> None:
        layer, depth = self.layer, self.layer.staging.depth
        if layer.staging.geometry.window.padding[1] != (0, 0):  # sums have taken the sides' place
            f.fill("band", layer.staging.padding, layer.staging.nbytes(1))
        with f.loops("y", [height, POINTS]) as (tile_row, y):
            source_row = plus(row, times(tile_row, OUTPUTS), y)
            layer.staging.write(f, "in0", f"({source_row})", "1", 1)
            x = plus("x", offset((y, tile_row), (self._tiles * depth, layer.tiles * depth)))
            f.call(self.inputs_across, "band", x, layer.tiles)
        f.call(self.inputs_down, "x", "x", POINTS)

    def _write_products(self, f: Function, group: str) -> None:
        layer = self.layer
        stored = layer.write_fetch(f, group, "widened")
        for tap, slot in enumerate(_TAP_SLOTS):
            source = plus(stored, tap * len(_TAP_SLOTS) * layer.tap_words)
            f.call(self.weights_across, source, plus("w", slot * GROUP * layer.staging.depth), 1)
        f.call(self.weights_down, "w", "w", POINTS)
        f.call(self.products, "x", "w", "sums", 0, _ALL_POINTS)
        f.call(self.sums_down, "sums", "sums", POINTS)

    def _write_outputs(self, f: Function, row: str, height: int | str, group: str) -> None:
        layer = self.layer
        with f.loops("j", [height, layer.channels_of(group)]) as (tile_row, c):
            top = plus(row, times(tile_row, OUTPUTS))
            top = f"({top})" if " " in top else top
            rows = f"nn_min({layer.rows} - {top}, {OUTPUTS})" if layer.rows % OUTPUTS else OUTPUTS
            strides = layer.width * layer.weighted.op.channels, GROUP, 1
            out = plus("out0", offset((top, group, c), strides))
            sums = plus("sums", times(tile_row, layer.tiles * GROUP), c)
            f.call(self.outputs, sums, out, layer.constants(f, group, c), rows)

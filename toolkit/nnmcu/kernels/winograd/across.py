"""Winograd's transform along rows, which takes as few as half the multiplications.

for each band of output rows:
    transform the inputs that it needs, into [tile, lane, row, channel]
    for each group of channels:
        transform the group's weights, into [lane, row of the window, channel, group]
        run the matrix tile at each point, for two rows at a time
        transform the sums back from [row, tile, point, group], and finish them
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from nnmcu.ctext import offset, plus, times
from nnmcu.isa.microkernels import Tile, TileLoop
from nnmcu.isa.routine import Routine
from nnmcu.isa.winograd import GROUP, OUTPUTS
from nnmcu.kernels.kernel import Function, Kernel, collapse
from nnmcu.kernels.winograd.layer import MOST_BAND_PIXELS, SUMS_BYTES, Layer


def kernels_across(layer: Layer) -> Iterator[Kernel]:
    heights = {-(-layer.rows // 2 // n) * 2 for n in (1, 2, 3, 4)} | {2, 4, 6}
    for rows in sorted(heights | {8, 16, 32} if layer.is_line else heights):
        fits = rows <= layer.rows + 1 and (rows == 2 or rows * layer.width <= MOST_BAND_PIXELS)
        if fits and (nest := _Nest.of(layer, rows)):
            yield nest.kernel()


def _down(layer: Layer) -> int:
    """The transformed rows from one output row to the next."""
    return 1 if layer.is_line else layer.window.stride[0]


def _input_rows(layer: Layer, rows: int) -> int:
    return (rows - 1) * _down(layer) + layer.window.size[0]


def _tiles(layer: Layer, rows: int) -> Iterator[tuple[int, Tile]]:
    """One for each stretch of points that have equally many lanes, with the first of them."""
    pixel, lane = layer.pixel_bytes, _input_rows(layer, rows) * layer.pixel_bytes
    x_row, tile_sums = _down(layer) * pixel, len(layer.lanes_at) * SUMS_BYTES
    steps, sums_row, first = layer.window.size[0] * pixel // 4, layer.tiles * tile_sums, 0
    for lanes, alike in itertools.groupby(layer.lanes_at):
        points = len(list(alike))
        loops = (
            TileLoop(None, x=2 * x_row, out=2 * sums_row),
            TileLoop(layer.tiles, x=layer.lanes * lane, out=tile_sums),
            TileLoop(points, x=lanes * lane, out=SUMS_BYTES, weights=lanes * steps * 4 * GROUP),
        )
        reduction = tuple((n, step) for n, step in collapse((lanes, steps), (lane, 4)))
        yield first, Tile(2, GROUP, reduction or ((1, 4),), x_row, sums_row, loops)
        first += points


@dataclass(frozen=True, eq=False)
class _Nest:
    """The loop nest at the top of this file, for one height of band."""

    layer: Layer
    rows: int  # of output in a band; even, so the last band may compute one row in vain
    inputs: list[Routine]  # for each run
    weights: list[Routine]
    products: dict[int, Routine]  # by their first point
    outputs: Routine
    last_outputs: Routine  # for the last tile of a line, which may be short

    @staticmethod
    def of(layer: Layer, rows: int) -> _Nest | None:
        x_lane = _input_rows(layer, rows) * layer.pixel_bytes
        w_lane = layer.window.size[0] * GROUP * layer.pixel_bytes
        onward = layer.pixel_bytes if layer.is_line else layer.lanes * x_lane
        tile_sums = len(layer.lanes_at) * SUMS_BYTES
        steps = layer.tiles * tile_sums, tile_sums, SUMS_BYTES
        last_width = (layer.is_line and layer.length % OUTPUTS) or layer.width
        products = {}
        for first, tile in _tiles(layer, rows):
            if not (routine := layer.product_routine(tile)):
                return None
            products[first] = routine
        return _Nest(
            layer,
            rows,
            [layer.input_routine(run, x_lane, onward) for run in layer.runs],
            [layer.weight_routine(run, w_lane) for run in layer.runs],
            products,
            layer.output_routine(layer.width, steps),
            layer.output_routine(last_width, steps),
        )

    @property
    def _x_lane(self) -> int:
        """The values in a lane of transformed inputs."""
        return _input_rows(self.layer, self.rows) * self.layer.staging.depth

    @property
    def _w_lane(self) -> int:
        return self.layer.window.size[0] * GROUP * self.layer.staging.depth

    @property
    def _scratch(self) -> list[int]:
        """The bytes of the transformed inputs and weights, and of the sums."""
        layer, size = self.layer, self.layer.staging.dtype.itemsize
        sums = self.rows * layer.tiles * len(layer.lanes_at) * SUMS_BYTES
        return [
            layer.tiles * layer.lanes * self._x_lane * size,
            layer.lanes * self._w_lane * size,
            max(sums, layer.widened_bytes),
        ]

    @property
    def _staged(self) -> range:
        """Where in the scratch inputs wait to be transformed. Rows keep their padding from one
        band to the next; a line has none at its sides, so it borrows the room of the weights."""
        is_line = self.layer.is_line
        start = self._scratch[0] if is_line else sum(self._scratch)
        return range(start, start + self.layer.staging.nbytes(self.rows if is_line else 1))

    @property
    def _group_code_bytes(self) -> int:
        routines = {*self.weights, *self.products.values(), self.outputs}
        return sum(each.code_bytes for each in routines)

    def _band_cycles(self, rows: int) -> float:
        layer = self.layer
        stagings, staged, tiles = _input_rows(layer, rows), 1, layer.tiles
        if layer.is_line:
            stagings, staged, tiles = 1, rows, rows
        inputs = layer.staging.cycles(staged) + sum(each.cycles(tiles) for each in self.inputs)
        return stagings * inputs + layer.groups * (
            layer.fetch_cycles(self._group_code_bytes)
            + sum(each.cycles(layer.window.size[0]) for each in self.weights)
            + sum(each.cycles(-(-rows // 2)) for each in self.products.values())
            + GROUP * self.outputs.cycles(rows)
        )

    def kernel(self) -> Kernel:
        layer, node = self.layer, self.layer.weighted.node
        whole, rest = divmod(layer.rows, self.rows)
        band = self.rows * (OUTPUTS if layer.is_line else 1)
        return Kernel(
            f"Winograd F(4, 3), {layer.microkernels.products.title}",
            whole * self._band_cycles(self.rows) + (rest and self._band_cycles(rest)),
            self._write,
            max(sum(self._scratch), self._staged.stop),
            [layer.geometry.overlap(node.inputs[0], node.output, band)],
            code_bytes=self._group_code_bytes + sum(each.code_bytes for each in set(self.inputs)),
        )

    def _write(self, f: Function) -> None:
        layer, value = self.layer, self.layer.staging.dtype
        f.carve_all({"x": value, "w": value, "sums": layer.weighted.sum_type}, self._scratch)
        layer.staging.declare(f, self._staged.start)
        with f.loop("row", layer.rows, step=self.rows) as row:
            rows = str(min(self.rows, layer.rows))
            if layer.rows % int(rows):
                f(f"const int rows = nn_min({layer.rows} - row, {self.rows});")
                rows = "rows"
            self._write_inputs(f, row, rows)
            with f.loop("group", layer.groups) as group:
                self._write_products(f, group, rows)
                with f.loop("c", layer.channels_of(group)) as c:
                    strides = layer.width * layer.weighted.op.channels, GROUP, 1
                    out = plus("out0", offset((row, group, c), strides))
                    constants = layer.constants(f, group, c)
                    self._write_outputs(f, row, rows, plus("sums", c), out, constants)

    def _write_inputs(self, f: Function, row: str, rows: str) -> None:
        layer, depth, down = self.layer, self.layer.staging.depth, _down(self.layer)

        def transform(x: str, tiles: str | int) -> None:
            for n, (run, routine) in enumerate(zip(layer.runs, self.inputs, strict=True)):
                f.call(routine, plus("band", run.start * depth), plus(x, n * self._x_lane), tiles)

        if layer.is_line:
            layer.staging.write(f, "in0", row, rows, self.rows)
            transform("x", rows)
            return
        with f.loop("y", plus(times(rows, down), _input_rows(layer, 0))):
            layer.staging.write(f, "in0", f"({plus(times(row, down), 'y')})", "1", 1)
            transform(f"x + y * {depth}", layer.tiles)

    def _write_products(self, f: Function, group: str, rows: str) -> None:
        layer, height = self.layer, self.layer.window.size[0]
        stored, words = layer.write_fetch(f, group, "sums"), 0
        for n, (run, routine) in enumerate(zip(layer.runs, self.weights, strict=True)):
            f.call(routine, plus(stored, words), plus("w", n * self._w_lane), height)
            words += len(run) * height * layer.tap_words
        pairs = (int(rows) + 1) // 2 if rows.isdigit() else "(rows + 1) / 2"
        for point, routine in self.products.items():
            lane = sum(layer.lanes_at[:point])
            x, w = plus("x", lane * self._x_lane), plus("w", lane * self._w_lane)
            f.call(routine, x, w, plus("sums", point * GROUP), 0, pairs)

    def _write_outputs(
        self, f: Function, row: str, rows: str, sums: str, out: str, constants: str
    ) -> None:
        if self.last_outputs == self.outputs:
            f.call(self.outputs, sums, out, constants, rows)
            return
        whole, some_whole, one_short = str(self.layer.rows - 1), "", ""
        if row != "0":
            f(f"const int whole = nn_min({whole} - {row}, {rows});")
            whole, some_whole, one_short = "whole", "if (whole)", f"if (whole < {rows})"
        with f.block(some_whole):
            f.call(self.outputs, sums, out, constants, whole)
        with f.block(one_short):
            out = plus(out, times(whole, OUTPUTS * self.layer.weighted.op.channels))
            sums = plus(sums, times(whole, len(self.layer.lanes_at) * GROUP))
            f.call(self.last_outputs, sums, out, constants, 1)

"""Convolutions with as few as half the multiplications. Integer results stay exact.

A row of the window is cut into triples of taps that lie one stride apart, and the triples count as
further input channels. The loop nest is:

    for each band of output rows:
        transform the inputs that it needs, into [tile, point, row, triple, channel]
        for each group of channels:
            transform the group's weights in RAM, so that flash does not grow
            run the matrix tile at each of the six points, for two rows at a time
            transform the sums back, and finish them

A 1-D convolution is folded into rows of one tile each.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ctext import offset, plus, times
from nnmcu.ir.graph import Array, Node
from nnmcu.isa import InstructionSet
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import Tile, TileLoop, Winograd, WinogradMicrokernels, WinogradRuns
from nnmcu.isa.nibbles import TO_BYTES, for_widening
from nnmcu.isa.routine import Routine
from nnmcu.kernels.epilogue import table_name
from nnmcu.kernels.geometry import Geometry
from nnmcu.kernels.kernel import Function, Kernel, Setting, refill_cycles_per_byte
from nnmcu.kernels.staging import Staging
from nnmcu.ops import Window

GROUP, OUTPUTS, POINTS = Winograd.GROUP, Winograd.OUTPUTS, Winograd.POINTS
_LEAST_WEIGHTS = 24  # for each output; with fewer, the transforms cost more than they save
_MOST_PRODUCTS = 0.8  # of those that the plain convolution takes
_MOST_PIXELS = 256  # in a band
_WIDENED_WORDS = 2


def winograd_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    weighted, geometry = WeightedLayer(node), Geometry.of(node)
    microkernels = setting.isa.winograd_microkernels(weighted, geometry.depth)
    if microkernels is None or setting.is_band or weighted.op.palette or weighted.op.byte_grid:
        return
    layer = _Layer(weighted, geometry, microkernels, setting.isa)
    if not layer.suits:
        return
    heights = {-(-layer.rows // 2 // n) * 2 for n in (1, 2, 3, 4)} | {2, 4, 6}
    for rows in sorted(heights | {8, 16, 32} if layer.is_line else heights):
        fits = rows <= layer.rows + 1 and (rows == 2 or rows * layer.width <= _MOST_PIXELS)
        if fits and (nest := _Nest.of(layer, rows)):
            yield nest.kernel()


@dataclass(frozen=True, eq=False)
class _Layer:
    """A convolution in the terms of the transforms, whatever the height of its bands."""

    weighted: WeightedLayer
    geometry: Geometry
    microkernels: WinogradMicrokernels
    isa: InstructionSet

    @functools.cached_property
    def epilogue(self) -> Epilogue | None:
        return self.microkernels.epilogue(self.weighted)

    @functools.cached_property
    def is_line(self) -> bool:
        return self.geometry.width == self.geometry.output[1] == self.geometry.window.size[1] == 1

    @functools.cached_property
    def window(self) -> Window:
        """With the tiles along its width."""
        return self.geometry.window.transposed() if self.is_line else self.geometry.window

    @functools.cached_property
    def length(self) -> int:
        """The outputs along the tiles' axis."""
        return self.geometry.output[0 if self.is_line else 1]

    @property
    def rows(self) -> int:
        return -(-self.length // OUTPUTS) if self.is_line else self.geometry.output[0]

    @property
    def width(self) -> int:
        return OUTPUTS if self.is_line else self.length

    @property
    def tiles(self) -> int:
        return -(-self.width // OUTPUTS)

    @property
    def down(self) -> int:
        """The transformed rows from one output row to the next."""
        return 1 if self.is_line else self.window.stride[0]

    def input_rows(self, rows: int) -> int:
        return (rows - 1) * self.down + self.window.size[0]

    @functools.cached_property
    def triples(self) -> list[range]:
        """The taps of each, the whole ones first. One that is short has zeros for the rest."""
        stride = self.window.stride[1]
        phases = (range(first, self.window.size[1], stride) for first in range(stride))
        found = (phase[n : n + 3] for phase in phases for n in range(0, len(phase), 3))
        return sorted(found, key=len, reverse=True)

    @property
    def suits(self) -> bool:
        products = len(self.triples) * POINTS / OUTPUTS
        return (
            products <= _MOST_PRODUCTS * self.window.size[1]
            and _LEAST_WEIGHTS <= self.weighted.op.matrix.shape[1] <= Winograd.MOST_TAPS
            and self.window.dilation == (1, 1)
            and self.geometry.batch == 1
            and self.rows > 1
            and self.length >= OUTPUTS
            and self.epilogue is not None
        )

    @functools.cached_property
    def staging(self) -> Staging:
        """Of one input row or of a stretch of the line, padded at its end to whole tiles."""
        g, stride, (vertical, (before, _)) = (
            self.geometry,
            self.window.stride[1],
            self.window.padding,
        )
        span = max(triple.start for triple in self.triples) + (POINTS - 1) * stride + 1
        tile = Window((1, span), (1, OUTPUTS * stride))
        reach = tile.reach(1, -(-self.length // OUTPUTS))
        after = max(reach - before - (g.height if self.is_line else g.width), 0)
        tile = replace(tile, padding=(vertical, (before, after)))
        layout = self.microkernels.products.layout
        geometry = replace(g, window=tile.transposed() if self.is_line else tile)
        return Staging(geometry, self.weighted.node.inputs[0], layout, self.isa)

    @property
    def pixel_bytes(self) -> int:
        return self.staging.depth * self.staging.dtype.itemsize

    @property
    def steps(self) -> int:
        """Of the matrix tile, at each point."""
        return self.window.size[0] * len(self.triples) * self.pixel_bytes // 4

    @property
    def runs(self) -> WinogradRuns:
        words = self.staging.depth * GROUP * self.weighted.op.weights.itemsize // 4
        alike = itertools.groupby(self.triples, len)
        return tuple((len(list(triples)) * words, taps) for taps, triples in alike)

    @property
    def group_words(self) -> int:
        """Of stored weights."""
        return self.window.size[0] * sum(count * taps for count, taps in self.runs)

    @functools.cached_property
    def widening(self) -> Routine | None:
        """`(stored, widened, passes)`, for weights of 4 bits. A pass makes `_WIDENED_WORDS`."""
        if not self.weighted.op.has_nibbles:
            return None
        nbytes = 4 * _WIDENED_WORDS
        return TO_BYTES.routine(((0, nbytes // 2, nbytes), (nbytes // 2, 1, 2)), 1, self.isa.cpu)

    def stored_weights(self) -> Array:
        """[group, row, triple, step, channel, tap]. An int8 word is two steps of two channels."""
        matrix = self.staging.in_staged_order(self.weighted.op.matrix)
        weights = np.pad(matrix, ((0, -len(matrix) % GROUP), (0, 0)))
        depth, unit = self.staging.depth, self.microkernels.products.depth
        steps = weights.reshape(-1, GROUP, self.window.size[0], self.window.size[1] * depth)
        steps = steps.reshape(*steps.shape[:3], -1, unit).transpose(0, 2, 3, 1, 4)
        words = self.microkernels.pack(steps.reshape(-1, GROUP, unit))
        by_tap = words.reshape(-1, self.window.size[1], depth * GROUP * weights.itemsize // 4)
        return np.hstack([by_tap[:, taps].mT.reshape(len(by_tap), -1) for taps in self.triples])


@dataclass(frozen=True, eq=False)
class _Nest:
    """The loop nest at the top of this file, for one height of band."""

    layer: _Layer
    rows: int  # of output in a band; even, so the last band may compute one row in vain
    products: Routine
    inputs: Routine
    weights: Routine
    outputs: Routine
    last_outputs: Routine  # for the last tile of a line, which may be short

    @staticmethod
    def of(layer: _Layer, rows: int) -> _Nest | None:
        epilogue, microkernels = layer.epilogue, layer.microkernels
        assert epilogue
        row, point = len(layer.triples) * layer.pixel_bytes, 4 * GROUP
        plane, sums_row = row * layer.input_rows(rows), layer.tiles * POINTS * point
        loops = (
            TileLoop(None, x=2 * layer.down * row, out=2 * sums_row),
            TileLoop(layer.tiles, x=POINTS * plane, out=POINTS * point),
            TileLoop(POINTS, x=plane, out=point, weights=layer.steps * point),
        )
        tile = Tile(2, GROUP, ((layer.steps, 4),), layer.down * row, sums_row, loops)
        gap, onward = layer.window.stride[1], row if layer.is_line else POINTS * plane
        out_pixel = layer.weighted.op.channels * epilogue.stage.output_bytes
        last_width = (layer.is_line and layer.length % OUTPUTS) or layer.width
        routines = [
            microkernels.products.routine(tile, layer.steps, layer.isa.cpu.timing.code_cache_bytes),
            microkernels.inputs(layer.pixel_bytes, gap, plane, onward),
            microkernels.weights(layer.runs, layer.steps * point),
            microkernels.outputs(layer.width, out_pixel, epilogue),
            microkernels.outputs(last_width, out_pixel, epilogue),
        ]
        found = [routine for routine in routines if routine]
        return _Nest(layer, rows, *found) if found == routines else None

    @property
    def _scratch(self) -> list[int]:
        """The bytes of the transformed inputs and weights, and of the sums."""
        layer = self.layer
        widened_bytes = 4 * layer.group_words if layer.widening else 0  # they borrow the sums' room
        transformed_row = layer.tiles * POINTS * len(layer.triples) * layer.pixel_bytes
        return [
            layer.input_rows(self.rows) * transformed_row,
            layer.steps * POINTS * GROUP * 4,
            max(self.rows * layer.tiles * POINTS * GROUP * 4, widened_bytes),
        ]

    @property
    def _staged(self) -> range:
        """Where in the scratch inputs wait to be transformed. Rows keep their padding from one
        band to the next; a line has none at its sides, so it borrows the room of the weights."""
        is_line = self.layer.is_line
        start = self._scratch[0] if is_line else sum(self._scratch)
        return range(start, start + self.layer.staging.nbytes(self.rows if is_line else 1))

    @property
    def _code_bytes(self) -> int:
        return sum(each.code_bytes for each in (self.weights, self.products, self.outputs))

    def _band_cycles(self, rows: int) -> float:
        layer, machine = self.layer, self.layer.isa.machine
        stagings, staged, tiles = layer.input_rows(rows), 1, layer.tiles
        if layer.is_line:
            stagings, staged, tiles = 1, rows, rows
        inputs = layer.staging.cycles(staged) + len(layer.triples) * self.inputs.cycles(tiles)
        fetch = 4 * layer.group_words * machine.flash_wait_cycles_per_byte
        if layer.widening:
            fetch = fetch / 2 + layer.widening.cycles(layer.group_words // _WIDENED_WORDS)
        return stagings * inputs + -(-layer.weighted.op.channels // GROUP) * (
            self.weights.cycles(layer.window.size[0])
            + fetch
            + self.products.cycles(-(-rows // 2))
            + GROUP * self.outputs.cycles(rows)
            + self._code_bytes * refill_cycles_per_byte(machine)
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
            code_bytes=self._code_bytes + self.inputs.code_bytes,
        )

    def _write(self, f: Function) -> None:
        layer, channels = self.layer, self.layer.weighted.op.channels
        assert layer.epilogue
        words = layer.epilogue.by_channel
        value, total = layer.staging.dtype, layer.weighted.sum_type
        f.carve_all({"x": value, "w": value, "sums": total}, self._scratch)
        layer.staging.declare(f, self._staged.start)
        packed, group_words = layer.stored_weights(), layer.group_words
        if layer.widening:
            packed, group_words = for_widening(packed).view(np.uint32), group_words // 2
        stored = f.constant("weights", packed)
        constants = f.constant(table_name(layer.weighted), words.view(total))
        with f.loop("row", layer.rows, step=self.rows) as row:
            rows = str(min(self.rows, layer.rows))
            if layer.rows % int(rows):
                f(f"const int rows = nn_min({layer.rows} - row, {self.rows});")
                rows = "rows"
            pairs = (int(rows) + 1) // 2 if rows.isdigit() else "(rows + 1) / 2"
            self._write_inputs(f, row, rows)
            with f.loop("group", -(-channels // GROUP)) as group:
                start, first = plus(stored, times(group, group_words)), times(group, GROUP)
                if layer.widening:
                    f.call(layer.widening, start, "sums", layer.group_words // _WIDENED_WORDS)
                    start = "sums"
                f.call(self.weights, start, "w", layer.window.size[0])
                f.call(self.products, "x", "w", "sums", 0, pairs)
                some = min(channels, GROUP)
                count = f"nn_min({channels} - {first}, {GROUP})" if channels % some else some
                with f.loop("c", count) as c:
                    out = plus("out0", times(row, layer.width * channels), first, c)
                    own = plus(
                        constants, offset((group, c), (GROUP * words.shape[1], words.shape[1]))
                    )
                    self._write_outputs(f, row, rows, plus("sums", c), out, own)

    def _write_inputs(self, f: Function, row: str, rows: str) -> None:
        layer, depth = self.layer, self.layer.staging.depth

        def transform(x: str, tiles: str | int) -> None:
            for n, triple in enumerate(layer.triples):
                f.call(self.inputs, plus("band", triple.start * depth), plus(x, n * depth), tiles)

        if layer.is_line:
            layer.staging.write(f, "in0", row, rows, self.rows)
            transform("x", rows)
            return
        with f.loop("y", plus(times(rows, layer.down), layer.input_rows(0))):
            layer.staging.write(f, "in0", f"({plus(times(row, layer.down), 'y')})", "1", 1)
            transform(f"x + y * {len(layer.triples) * depth}", layer.tiles)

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
            f.call(self.last_outputs, plus(sums, times(whole, POINTS * GROUP)), out, constants, 1)

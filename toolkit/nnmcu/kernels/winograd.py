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

from nnmcu.ctext import plus, times
from nnmcu.ir.graph import FLOAT32, INT8, INT32, Array, Node
from nnmcu.isa import float_winograd, winograd
from nnmcu.isa.encode import CODE_CACHE_BYTES, Routine
from nnmcu.isa.forms import FloatBias
from nnmcu.isa.macs import Single, Unpacked, Wide
from nnmcu.isa.portable import routine_for
from nnmcu.isa.tile import Tile, Walk
from nnmcu.isa.winograd import GROUP, OUTPUTS, POINTS
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Function, Kernel, Setting, refill_cycles_per_byte
from nnmcu.kernels.staging import Geometry, Staging
from nnmcu.ops import Conv, Window

_LEAST_WEIGHTS = 24  # for each output; with fewer, the transforms cost more than they save
_MOST_PRODUCTS = 0.8  # of those that the plain convolution takes
_MOST_PIXELS = 256  # in a band


def winograd_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, source, machine = node.op, node.inputs[0], setting.machine
    assert isinstance(op, Conv)
    in_pairs = (machine.instruction_set, source.dtype, source.shape[3] % 2) == ("v7em", INT8, 0)
    if not (in_pairs or op.weights.dtype == FLOAT32) or op.window.dilation != (1, 1):
        return
    layer = _Layer(Finishing(node, op, machine), Geometry.of(node))
    if setting.is_band or not layer.suits:
        return
    heights = {-(-layer.rows // 2 // n) * 2 for n in (1, 2, 3, 4)} | {2, 4, 6}
    for rows in sorted(heights | {8, 16, 32} if layer.is_line else heights):
        fits = rows <= layer.rows + 1 and (rows == 2 or rows * layer.width <= _MOST_PIXELS)
        if fits and (schedule := _Schedule.of(layer, rows)):
            yield schedule.kernel()


@dataclass(frozen=True, eq=False)
class _Layer:
    finishing: Finishing
    geometry: Geometry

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
        return self.geometry.output[not self.is_line]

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
            and _LEAST_WEIGHTS <= self.finishing.op.matrix.shape[1] <= winograd.MOST_TAPS
            and self.geometry.batch == 1
            and self.rows > 1
            and self.length >= OUTPUTS
            and self.finishing.in_assembly is not None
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
        mac = Single() if self.finishing.op.weights.dtype == FLOAT32 else Wide()
        geometry = replace(g, window=tile.transposed() if self.is_line else tile)
        return Staging(geometry, self.finishing.node.inputs[0], mac, self.finishing.machine)

    @property
    def pixel_bytes(self) -> int:
        return self.staging.depth * self.staging.dtype.itemsize

    @property
    def steps(self) -> int:
        """Of the matrix tile, at each point."""
        return self.window.size[0] * len(self.triples) * self.pixel_bytes // 4

    @property
    def runs(self) -> winograd.Runs:
        words = self.staging.depth * GROUP * self.finishing.op.weights.itemsize // 4
        alike = itertools.groupby(self.triples, len)
        return tuple((len(list(triples)) * words, taps) for taps, triples in alike)

    @property
    def group_words(self) -> int:
        """Of stored weights."""
        return self.window.size[0] * sum(count * taps for count, taps in self.runs)

    def stored_weights(self) -> Array:
        """[group, row, triple, step, channel, tap]. An int8 word is two steps of two channels."""
        matrix = self.staging.in_staged_order(self.finishing.op.matrix)
        weights = np.pad(matrix, ((0, -len(matrix) % GROUP), (0, 0)))
        depth, unit = self.staging.depth, self.staging.mac.depth
        steps = weights.reshape(-1, GROUP, self.window.size[0], self.window.size[1] * depth)
        steps = steps.reshape(*steps.shape[:3], -1, unit).transpose(0, 2, 3, 1, 4)
        if weights.dtype != FLOAT32:
            packed = Unpacked().pack(steps.reshape(-1, GROUP, unit))
            steps = np.frombuffer(packed.tobytes(), np.uint32)
        by_tap = steps.reshape(-1, self.window.size[1], depth * GROUP * weights.itemsize // 4)
        return np.hstack([by_tap[:, taps].mT.reshape(len(by_tap), -1) for taps in self.triples])


@dataclass(frozen=True, eq=False)
class _Schedule:
    layer: _Layer
    rows: int  # of output in a band; even, so the last band may compute one row in vain
    products: Routine
    inputs: Routine
    weights: Routine
    outputs: Routine
    last_outputs: Routine  # for the last tile of a line, which may be short

    @staticmethod
    def of(layer: _Layer, rows: int) -> _Schedule | None:
        assert layer.finishing.in_assembly
        form, columns = layer.finishing.in_assembly
        row, point = len(layer.triples) * layer.pixel_bytes, 4 * GROUP
        plane, sums_row = row * layer.input_rows(rows), layer.tiles * POINTS * point
        walks = (
            Walk(None, x=2 * layer.down * row, out=2 * sums_row),
            Walk(layer.tiles, x=POINTS * plane, out=POINTS * point),
            Walk(POINTS, x=plane, out=point, w=layer.steps * point),
        )
        tile = Tile(2, GROUP, ((layer.steps, 4),), (layer.down * row, sums_row), walks)
        transforms = float_winograd if isinstance(form, FloatBias) else winograd
        gap, onward = layer.window.stride[1], row if layer.is_line else POINTS * plane
        out_pixel = layer.finishing.op.channels * form.store[1]
        last_width = (layer.is_line and layer.length % OUTPUTS) or layer.width
        routines = [
            routine_for(tile, layer.staging.mac, layer.steps, CODE_CACHE_BYTES),
            transforms.input_routine(layer.pixel_bytes, gap, plane, onward),
            transforms.weight_routine(layer.runs, layer.steps * point),
            transforms.output_routine(layer.width, out_pixel, form, tuple(columns)),
            transforms.output_routine(last_width, out_pixel, form, tuple(columns)),
        ]
        found = [routine for routine in routines if routine]
        return _Schedule(layer, rows, *found) if found == routines else None

    @property
    def _scratch(self) -> list[int]:
        """The bytes of the transformed inputs and weights, and of the sums."""
        layer = self.layer
        transformed_row = layer.tiles * POINTS * len(layer.triples) * layer.pixel_bytes
        return [
            layer.input_rows(self.rows) * transformed_row,
            layer.steps * POINTS * GROUP * 4,
            self.rows * layer.tiles * POINTS * GROUP * 4,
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
        layer, machine = self.layer, self.layer.staging.machine
        stagings, staged, tiles = layer.input_rows(rows), 1, layer.tiles
        if layer.is_line:
            stagings, staged, tiles = 1, rows, rows
        inputs = layer.staging.cycles(staged) + len(layer.triples) * self.inputs.cycles(tiles)
        return stagings * inputs + -(-layer.finishing.op.channels // GROUP) * (
            self.weights.cycles(layer.window.size[0])
            + 4 * layer.group_words * machine.flash_wait_cycles_per_byte
            + self.products.cycles(-(-rows // 2))
            + GROUP * self.outputs.cycles(rows)
            + self._code_bytes * refill_cycles_per_byte(machine)
        )

    def kernel(self) -> Kernel:
        layer, node = self.layer, self.layer.finishing.node
        whole, rest = divmod(layer.rows, self.rows)
        band = self.rows * (OUTPUTS if layer.is_line else 1)
        return Kernel(
            f"Winograd F(4, 3), {layer.staging.mac.name}",
            whole * self._band_cycles(self.rows) + (rest and self._band_cycles(rest)),
            self._write,
            max(sum(self._scratch), self._staged.stop),
            [layer.geometry.overlap(node.inputs[0], node.output, band)],
            code_bytes=self._code_bytes + self.inputs.code_bytes,
        )

    def _write(self, f: Function) -> None:
        layer, channels = self.layer, self.layer.finishing.op.channels
        assert layer.finishing.in_assembly
        columns = layer.finishing.in_assembly[1]
        value, total = layer.staging.dtype, layer.finishing.sum_type
        f.carve_all({"x": value, "w": value, "sums": total}, self._scratch)
        f.carve("band", value, self._staged.start)
        stored = f.constant("weights", layer.stored_weights())
        words = np.column_stack(list(columns.values())).astype(INT32)
        constants = f.constant("constants", words.view(total))
        with f.loop("row", layer.rows, step=self.rows) as row:
            f(f"const int rows = nn_min({layer.rows} - {row}, {self.rows});")
            self._write_inputs(f, row)
            with f.loop("group", -(-channels // GROUP)) as group:
                start, first = plus(stored, times(group, layer.group_words)), times(group, GROUP)
                f.call(self.weights, start, "w", layer.window.size[0])
                f.call(self.products, "x", "w", "sums", 0, "(rows + 1) / 2")
                with f.loop("c", f"nn_min({channels} - {first}, {GROUP})"):
                    out = plus("out0", times(row, layer.width * channels), first, "c")
                    own = f"{constants} + ({plus(first, 'c')}) * {len(columns)}"
                    self._write_outputs(f, row, out, own)

    def _write_inputs(self, f: Function, row: str) -> None:
        layer, depth = self.layer, self.layer.staging.depth

        def transform(x: str, tiles: str | int) -> None:
            for n, triple in enumerate(layer.triples):
                f.call(self.inputs, plus("band", triple.start * depth), plus(x, n * depth), tiles)

        if layer.is_line:
            layer.staging.write(f, "in0", row, "rows", self.rows)
            transform("x", "rows")
            return
        with f.loop("y", plus(times("rows", layer.down), layer.input_rows(0))):
            layer.staging.write(f, "in0", f"({plus(times(row, layer.down), 'y')})", "1", 1)
            transform(f"x + y * {len(layer.triples) * depth}", layer.tiles)

    def _write_outputs(self, f: Function, row: str, out: str, constants: str) -> None:
        if self.last_outputs == self.outputs:
            f.call(self.outputs, "sums + c", out, constants, "rows")
            return
        f(f"const int whole = nn_min({self.layer.rows - 1} - {row}, rows);")
        with f.block("if (whole)"):
            f.call(self.outputs, "sums + c", out, constants, "whole")
        with f.block("if (whole < rows)"):
            out = plus(out, times("whole", OUTPUTS * self.layer.finishing.op.channels))
            f.call(self.last_outputs, f"sums + whole * {POINTS * GROUP} + c", out, constants, 1)

"""A convolution in the terms of Winograd's transforms: what its loop nests share.

A row of the window is cut into *runs* of up to three taps that lie one stride apart. Each run has
a *lane* of transformed values for each of its points. The lanes of one point lie side by side, and
count as further input channels.

A 1-D convolution, or *line*, is folded into rows of one tile each.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ctext import offset, plus, times
from nnmcu.ir.graph import Array
from nnmcu.isa import InstructionSet
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import Tile
from nnmcu.isa.nibbles import TO_BYTES, for_widening
from nnmcu.isa.routine import Routine
from nnmcu.isa.winograd import GROUP, OUTPUTS, Walk, WinogradMicrokernels
from nnmcu.kernels.epilogue import table_name
from nnmcu.kernels.geometry import Geometry
from nnmcu.kernels.kernel import Function, refill_cycles_per_byte
from nnmcu.kernels.staging import Staging
from nnmcu.ops import Window

SUMS_BYTES = 4 * GROUP  # of one tile at one point
MOST_BAND_PIXELS = 256
_LEAST_WEIGHTS = 24  # for each output; with fewer, the transforms cost more than they save
_MOST_PRODUCTS = 0.8  # of those that the plain convolution takes
_WIDENED_WORDS = 2


@dataclass(frozen=True, eq=False)
class Layer:
    """All that does not depend on the height of a band."""

    weighted: WeightedLayer
    geometry: Geometry
    microkernels: WinogradMicrokernels
    isa: InstructionSet
    axes: int

    @property
    def suits(self) -> bool:
        return (
            self.lanes <= _MOST_PRODUCTS * OUTPUTS * self.window.size[1]
            and (self.axes == 1 or (self.window.size, self.window.stride) == ((3, 3), (1, 1)))
            and self.weighted.op.matrix.shape[1] >= _LEAST_WEIGHTS
            and self.window.dilation == (1, 1)
            and self.geometry.batch == 1
            and self.rows > 1
            and self.length >= OUTPUTS
            and self.epilogue is not None
        )

    @functools.cached_property
    def epilogue(self) -> Epilogue | None:
        return self.microkernels.epilogue(self.weighted, self.axes)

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
        """In a row."""
        return -(-self.width // OUTPUTS)

    @property
    def groups(self) -> int:
        return -(-self.weighted.op.channels // GROUP)

    @functools.cached_property
    def runs(self) -> list[range]:
        """The taps of each, the longest first."""
        stride = self.window.stride[1]
        phases = (range(first, self.window.size[1], stride) for first in range(stride))
        found = (phase[n : n + 3] for phase in phases for n in range(0, len(phase), 3))
        return sorted(found, key=len, reverse=True)

    @functools.cached_property
    def lanes_at(self) -> list[int]:
        """For each point, how many runs have it."""
        points = [len(run) + OUTPUTS - 1 for run in self.runs]
        return [sum(point < count for count in points) for point in range(points[0])]

    @property
    def lanes(self) -> int:
        return sum(self.lanes_at)

    def lane_offsets(self, run: range, lane_bytes: int) -> tuple[int, ...]:
        """From a run's lane at the first point, to each of its lanes."""
        points = range(len(run) + OUTPUTS - 1)
        return tuple(sum(self.lanes_at[:point]) * lane_bytes for point in points)

    @functools.cached_property
    def staging(self) -> Staging:
        """Of one input row or of a stretch of the line, padded at the ends to whole tiles."""
        g, ((above, below), (before, _)) = self.geometry, self.window.padding
        tile = Window((1, self.window.reach(1, OUTPUTS)), (1, OUTPUTS * self.window.stride[1]))
        reach = tile.reach(1, -(-self.length // OUTPUTS))
        after = max(reach - before - (g.height if self.is_line else g.width), 0)
        if self.axes == 2:
            below += -self.rows % OUTPUTS
        tile = replace(tile, padding=((above, below), (before, after)))
        layout = self.microkernels.products.layout
        geometry = replace(g, window=tile.transposed() if self.is_line else tile)
        return Staging(geometry, self.weighted.node.inputs[0], layout, self.isa)

    @property
    def pixel_bytes(self) -> int:
        """Of staged and of transformed inputs. A group's weights for them take GROUP times that."""
        return self.staging.depth * self.staging.dtype.itemsize

    def input_routine(self, run: range, lane_bytes: int, tile_bytes: int) -> Routine:
        """`(band, x, tiles)`: from a staged row, to one pixel in each of the run's lanes."""
        gap, writes = self.window.stride[1] * self.pixel_bytes, self.lane_offsets(run, lane_bytes)
        loops = (0, OUTPUTS * gap, tile_bytes), (self.pixel_bytes // 4, 4, 4)
        reads = tuple(n * gap for n in range(len(writes)))
        return self.microkernels.inputs(Walk(loops, reads, writes))

    @property
    def tap_words(self) -> int:
        """Of a group's stored weights for one pixel of the window."""
        return self.staging.depth * GROUP * self.weighted.op.weights.itemsize // 4

    @property
    def group_words(self) -> int:
        return math.prod(self.window.size) * self.tap_words

    def weight_routine(self, run: range, lane_bytes: int) -> Routine:
        """`(stored, w, rows)`: from the run's stored taps, to a pixel in its lanes for each row."""
        taps, row_bytes = len(run), GROUP * self.pixel_bytes
        words = self.tap_words, 4 * taps, row_bytes // self.tap_words
        loops = (0, 4 * taps * self.tap_words, row_bytes), words
        walk = Walk(loops, tuple(range(0, 4 * taps, 4)), self.lane_offsets(run, lane_bytes))
        return self.microkernels.weights(walk, is_stored=True)

    def product_routine(self, tile: Tile) -> Routine | None:
        code_bytes = self.isa.cpu.timing.code_cache_bytes
        return self.microkernels.products.routine(tile, tile.units, code_bytes)

    def output_routine(self, width: int, steps: tuple[int, int, int]) -> Routine:
        """`(sums, out, constants, rows)`, where `steps` are the bytes between the sums of two
        rows, of two tiles and of two points."""
        assert self.epilogue
        (row, tile, point), (whole, rest) = steps, divmod(width, OUTPUTS)
        pixel = self.weighted.op.channels * self.epilogue.stage.output_bytes
        walk = Walk(
            ((0, row, width * pixel), (whole, tile, OUTPUTS * pixel)),
            tuple(n * point for n in range(len(self.lanes_at))),
            tuple(n * pixel for n in range(OUTPUTS)),
        )
        return self.microkernels.outputs(walk, rest, self.epilogue, self.axes)

    @functools.cached_property
    def _widening(self) -> Routine | None:
        """`(stored, widened, passes)`, for weights of 4 bits. A pass makes `_WIDENED_WORDS`."""
        if not self.weighted.op.has_nibbles:
            return None
        nbytes = 4 * _WIDENED_WORDS
        return TO_BYTES.routine(((0, nbytes // 2, nbytes), (nbytes // 2, 1, 2)), 1, self.isa.cpu)

    @property
    def widened_bytes(self) -> int:
        """The room that `write_fetch` needs."""
        return 4 * self.group_words if self._widening else 0

    def fetch_cycles(self, code_bytes: int) -> float:
        """For a group's weights, and for the code that runs on them."""
        cycles = 4 * self.group_words * self.isa.machine.flash_wait_cycles_per_byte
        if self._widening:
            cycles = cycles / 2 + self._widening.cycles(self.group_words // _WIDENED_WORDS)
        return cycles + code_bytes * refill_cycles_per_byte(self.isa.machine)

    def write_fetch(self, f: Function, group: str, room: str) -> str:
        """Where a group's stored weights are. Those of 4 bits are first widened, into `room`."""
        if not self._widening:
            return plus(f.constant("weights", self._stored()), times(group, self.group_words))
        nibbles = f.constant("weights", for_widening(self._stored()).view(np.uint32))
        start = plus(nibbles, times(group, self.group_words // 2))
        f.call(self._widening, start, room, self.group_words // _WIDENED_WORDS)
        return room

    def _stored(self) -> Array:
        """[group, run, row, word, tap]"""
        matrix = self.staging.in_staged_order(self.weighted.op.matrix)
        weights = np.pad(matrix, ((0, -len(matrix) % GROUP), (0, 0)))
        unit = self.microkernels.products.depth
        steps = weights.reshape(self.groups, GROUP, -1, unit).transpose(0, 2, 1, 3)
        words = self.microkernels.pack(steps.reshape(-1, GROUP, unit))
        by_tap = words.reshape(self.groups, *self.window.size, self.tap_words)
        return np.hstack([by_tap[:, :, run].mT.reshape(self.groups, -1) for run in self.runs])

    def channels_of(self, group: str) -> int | str:
        """How many the group has, in C."""
        channels = self.weighted.op.channels
        if channels < GROUP or channels % GROUP == 0:
            return min(channels, GROUP)
        return f"nn_min({channels} - {times(group, GROUP)}, {GROUP})"

    def constants(self, f: Function, group: str, channel: str) -> str:
        """Where the epilogue's constants are, for one channel of a group."""
        assert self.epilogue
        words = self.epilogue.by_channel
        table = f.constant(table_name(self.weighted), words.view(self.weighted.sum_type))
        return plus(table, offset((group, channel), (GROUP * words.shape[1], words.shape[1])))

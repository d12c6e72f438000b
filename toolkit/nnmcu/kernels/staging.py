"""A band of a convolution's input, copied to scratch in the form that a tile reads.

The copy is widened and padded, so tiles never meet a border, and it frees the rows that it has
read, so the output can take their place.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ctext import c_type, offset, plus, times
from nnmcu.ir.graph import FLOAT32, INT16, Array, DType, Node, Tensor
from nnmcu.isa.copies import Move, copy_routine
from nnmcu.isa.macs import Crossed, Mac, Paired
from nnmcu.isa.tile import Level
from nnmcu.kernels.kernel import Function, Overlap, aligned, collapse
from nnmcu.machine import Machine
from nnmcu.ops import Conv, Window
from nnmcu.ops.window import NO_PADDING

_POINT = Window((1, 1))


@dataclass(frozen=True)
class Geometry:
    """A convolution or a dense layer, in the terms that make its rows many and short."""

    batch: int
    height: int
    width: int
    depth: int
    window: Window
    row_step: int  # elements between the rows, and between the pixels, that are read
    pixel_step: int

    @staticmethod
    def of(node: Node) -> Geometry:
        op, source = node.op, node.inputs[0]
        if not isinstance(op, Conv):
            return Geometry.flat(source.size, source.shape[-1])
        (batch, height, width, depth), window = source.shape, op.window
        if window.padding == NO_PADDING and window.size == (height, width):
            return Geometry.flat(source.size, height * width * depth)
        if window == _POINT:
            return Geometry.flat(source.size, depth)
        if height == window.size[0] == 1 and window.padding[0] == (0, 0):
            height, width, window = width, height, window.transposed()
        # Along an axis where the window is a point, what its stride passes over is never read.
        down, across = (
            window.stride[axis] if (window.size[axis], window.padding[axis]) == (1, (0, 0)) else 1
            for axis in (0, 1)
        )
        window = replace(window, stride=(window.stride[0] // down, window.stride[1] // across))
        rows, columns = -(-height // down), -(-width // across)
        return Geometry(batch, rows, columns, depth, window, down * width * depth, across * depth)

    @staticmethod
    def flat(size: int, depth: int) -> Geometry:
        return Geometry(1, size // depth, 1, depth, _POINT, depth, depth)

    @property
    def is_flat(self) -> bool:
        return self == Geometry.flat(self.height * self.depth, self.depth)

    @functools.cached_property
    def output(self) -> tuple[int, int]:
        _, height, width, _ = self.window.output_shape((1, self.height, self.width, 1), 1)
        return height, width

    def overlap(self, source: Tensor, output: Tensor, band_rows: int) -> Overlap | None:
        """When each band is staged before it is written, it must only stay clear of later ones."""
        if self.batch > 1:
            return None
        out_row, in_row = output.nbytes // self.output[0], self.row_step * source.dtype.itemsize
        stride, top = self.window.stride[0], self.window.padding[0][0]
        starts = range(band_rows, self.output[0], band_rows)
        leads = (row * out_row - max(row * stride - top, 0) * in_row for row in starts)
        return Overlap(max(leads, default=-source.nbytes))


@dataclass(frozen=True, eq=False)
class Staging:
    geometry: Geometry
    source: Tensor
    mac: Mac
    machine: Machine
    copied: bool = True  # otherwise the tile reads a flat input where it lies

    @property
    def dtype(self) -> DType:
        return INT16 if self.copied and self.source.dtype.itemsize == 1 else self.source.dtype

    @property
    def narrow(self) -> bool:
        return self.mac.depth > 1 and self.dtype.itemsize == 1

    @property
    def unit(self) -> int:
        """The elements that the tile reads at once."""
        return 4 if self.narrow else self.mac.depth

    @property
    def interleaved(self) -> bool:
        """Whether each four values come in the order 0, 2, 1, 3, in which SXTB16 leaves them."""
        dual = self.machine.instruction_set == "v7em" and self.mac.depth > 1
        whole_words = self.source.dtype.itemsize == 1 and self.geometry.depth % 4 == 0
        return self.narrow or (dual and whole_words)

    @property
    def _pairs_later(self) -> bool:
        """Whether pairs may straddle pixels, and so are made only once the band is whole."""
        return isinstance(self.mac, Paired) and self.geometry.depth % 2 == 1

    @property
    def _must_align(self) -> bool:
        return self.mac.depth > 1 and self.machine.instruction_set != "v7em"

    @functools.cached_property
    def depth(self) -> int:
        """The elements from one pixel to the next."""
        g = self.geometry
        odd_step = g.window.stride[1] % 2 and g.output[1] > 1
        odd_taps = g.window.dilation[1] > 1 and g.window.size[1] > 1
        return g.depth + bool(g.depth % 2 and self._must_align and (odd_step or odd_taps))

    @functools.cached_property
    def pitch(self) -> int:
        width = self.geometry.width + sum(self.geometry.window.padding[1])
        return aligned(width * self.depth, 2 if self._must_align or width > 1 else 1)

    def nbytes(self, output_rows: int) -> int:
        elements = self.geometry.window.reach(0, output_rows) * self.pitch + self.unit - 1
        return aligned(elements * self.dtype.itemsize) * self.copied

    @functools.cached_property
    def _runs(self) -> list[tuple[int, ...]]:
        """The loops over a window, in elements. The last is contiguous."""
        window = self.geometry.window
        steps = window.dilation[0] * self.pitch, window.dilation[1] * self.depth, 1
        loops = collapse((*window.size, self.depth), steps)
        return loops if loops and loops[-1][1] == 1 else [*loops, (1, 1)]

    @property
    def reduction(self) -> tuple[Level, ...]:
        size = self.dtype.itemsize
        outer = ((count, step * size) for count, step in self._runs[:-1])
        return (*outer, (-(-self._runs[-1][0] // self.unit), self.unit * size))

    def arrange(self, matrix: Array) -> Array:
        """Weights [channels, inputs] in the order of `reduction`, with zeros for its gaps."""
        channels, run = len(matrix), self._runs[-1][0]
        weights = matrix.reshape(channels, -1, self.geometry.depth)
        weights = np.pad(weights, ((0, 0), (0, 0), (0, self.depth - self.geometry.depth)))
        runs = weights.reshape(channels, -1, run)
        weights = np.pad(runs, ((0, 0), (0, 0), (0, -run % self.unit)))
        return self.in_staged_order(weights.reshape(channels, -1))

    def in_staged_order(self, matrix: Array) -> Array:
        """Each row's weights in the order in which the copy leaves their inputs."""
        if not self.interleaved:
            return matrix
        return matrix.reshape(-1, 4)[:, [0, 2, 1, 3]].reshape(matrix.shape)

    def cycles(self, output_rows: int) -> float:
        g = self.geometry
        each = 1.7 if self.interleaved else 2.5 if self.machine.has_thumb2 else 6
        each += 4 * self._pairs_later
        return self.copied * (60 + g.window.reach(0, output_rows) * (g.width * g.depth * each + 8))

    def write(self, f: Function, source: str, row: str, rows: str, most_rows: int) -> None:
        """Fills `band` for `rows` rows of output, from `row` on."""
        g, window = self.geometry, self.geometry.window
        (top, _), (left, _) = window.padding
        first = plus(times(row, window.stride[0]), -top)
        count = plus(times(rows, window.stride[0]), window.span(0) - window.stride[0])
        f(f"const int top = {first}, bottom = top + {count};")
        start, stop = "top", "bottom"
        if window.padding != NO_PADDING:
            start, stop = "nn_max(top, 0)", f"nn_min(bottom, {g.height})"
            # The sides stay as the first band leaves them, unless the pairs are rewritten.
            when = "" if self._pairs_later else f"top <= 0 || bottom > {g.height}"
            zero = self.dtype.type(self.source.zero_point)
            if isinstance(self.mac, Paired) and not self._pairs_later:
                zero = np.int32(self.source.zero_point * 0x10001)
            f.fill("band", zero, self.nbytes(most_rows), when)
        if isinstance(self.mac, Crossed):  # it adds to what lies past the inputs: keep that small
            f(*(f"band[{n}] = 0;" for n in range(g.depth, aligned(g.depth, 4))))
        f(f"const int start = {start}, count = {stop} - start;")
        with f.block("if (count > 0)"):
            f(f"const {c_type(self.source.dtype)} *from = {source} + start * {g.row_step};")
            to = plus("band", f"(start - top) * {self.pitch}", left * self.depth)
            f(f"{c_type(self.dtype)} *to = {to};")
            self._write_copy(f)
        if self._pairs_later:
            with f.loop("i", f"(bottom - top) * {self.pitch // 2}"):
                f("nn_word *pair = (nn_word *)(void *)band + i;")
                f("*pair -= (*pair & 0x8000u) << 1;")

    def _write_copy(self, f: Function) -> None:
        g = self.geometry
        loops = collapse((g.width, g.depth), (g.pixel_step, 1), (self.depth, 1))
        if self.machine.instruction_set == "portable" or self.source.dtype.kind == "u":
            loops = [(0, g.row_step, self.pitch), *loops]
            counts: list[int | str] = ["count", *(loop[0] for loop in loops[1:])]
            with f.loops("i", counts, unroll=len(loops) > 1) as at:
                to, source = (offset(at, [loop[side] for loop in loops]) for side in (2, 1))
                f(f"to[{to}] = from[{source}];")
            return
        source_size, size = self.source.dtype.itemsize, self.dtype.itemsize
        move: Move = "word" if self.dtype == FLOAT32 else "half" if source_size == 2 else "widen"
        group = 1
        if self.interleaved:
            move, group = "interleave", 4
        elif isinstance(self.mac, Paired) and not self._pairs_later:
            move, group = "pair", 2
        elif move == "half" and g.depth % 2 == 0 and self.machine.has_thumb2:  # at any alignment
            move, group = "word", 2
        if group > 1:
            loops[-1] = (loops[-1][0] // group, group, group)
        levels = [(0, g.row_step, self.pitch), *loops]
        in_bytes = tuple((n, a * source_size, b * size) for n, a, b in levels)
        f.call(copy_routine(move, in_bytes, self.machine.has_thumb2), "from", "to", "count")

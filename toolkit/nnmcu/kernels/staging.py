"""Staging: a band of a convolution's input is copied to scratch, laid out as a microkernel wants.

The copy is padded, so tiles never meet a border, and it frees the rows that it has read, so the
output can take their place.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from nnmcu.ctext import c_type, offset, plus, times
from nnmcu.ir.graph import INT16, Array, DType, Tensor
from nnmcu.isa import InstructionSet
from nnmcu.isa.microkernels import InputLayout, ReductionLoop
from nnmcu.isa.routine import Routine
from nnmcu.kernels.geometry import Geometry
from nnmcu.kernels.kernel import Function, aligned, collapse
from nnmcu.ops.window import NO_PADDING

_BAND_CYCLES = 15  # in C, around the copy
_CYCLES_IN_C, _CYCLES_TO_PAIR = 6, 4  # for each value


@dataclass(frozen=True, eq=False)
class Staging:
    """Where a layer's inputs lie for its tiles, and the code that puts them there.

    With a layout that is in place there is no copy, and the band is a part of the input itself.
    """

    geometry: Geometry
    source: Tensor
    layout: InputLayout
    isa: InstructionSet

    # The share of the inputs that the tiles are expected to multiply.
    density: float = field(default=1, kw_only=True)

    @property
    def is_useful(self) -> bool:
        """Whether it can beat plain staging for this layer."""
        return True

    @property
    def dtype(self) -> DType:
        return self.layout.dtype

    @functools.cached_property
    def depth(self) -> int:
        """The elements from one pixel of the band to the next."""
        g = self.geometry
        odd_step = g.window.stride[1] % 2 and g.output[1] > 1
        odd_taps = g.window.dilation[1] > 1 and g.window.size[1] > 1
        return aligned(g.depth, 2 if self.layout.word_aligned and (odd_step or odd_taps) else 1)

    @functools.cached_property
    def pitch(self) -> int:
        """The elements from one row of the band to the next."""
        width = self.geometry.width + sum(self.geometry.window.padding[1])
        has_own_rows = self.geometry.window.size[0] == 1 and not self.layout.in_place
        if self.layout.word_aligned or width > 1 or (has_own_rows and self.dtype == INT16):
            return aligned(width * self.depth, max(2, 4 // self.dtype.itemsize))
        return self.depth

    @property
    def strides(self) -> tuple[int, int]:
        """The bytes from one output's inputs to those of the output below, and to its right."""
        (down, across), size = self.geometry.window.stride, self.dtype.itemsize
        return down * self.pitch * size, across * self.depth * size

    def nbytes(self, output_rows: int) -> int:
        if self.layout.in_place:
            return 0
        elements = self.geometry.window.reach(0, output_rows) * self.pitch + self.layout.unit - 1
        return aligned(elements * self.dtype.itemsize)

    @property
    def overread_bytes(self) -> int:
        """Past the end of the input."""
        if not self.layout.in_place:
            return 0
        return aligned(-self.geometry.depth % self.layout.unit * self.dtype.itemsize, 4)

    @functools.cached_property
    def runs(self) -> list[tuple[int, ...]]:
        """The loops over a window, each as a count and a step in elements. The last is dense."""
        window = self.geometry.window
        steps = window.dilation[0] * self.pitch, window.dilation[1] * self.depth, 1
        loops = collapse((*window.size, self.depth), steps)
        return loops if loops and loops[-1][1] == 1 else [*loops, (1, 1)]

    @property
    def reduction(self) -> tuple[ReductionLoop, ...]:
        size, unit = self.dtype.itemsize, self.layout.unit
        outer = ((count, step * size) for count, step in self.runs[:-1])
        return (*outer, (-(-self.runs[-1][0] // unit), unit * size))

    def arrange(self, matrix: Array) -> Array:
        """Weights [channels, inputs] in the order of `reduction`, with zeros for its gaps."""
        channels, run = len(matrix), self.runs[-1][0]
        weights = matrix.reshape(channels, -1, self.geometry.depth)
        weights = np.pad(weights, ((0, 0), (0, 0), (0, self.depth - self.geometry.depth)))
        runs = weights.reshape(channels, -1, run)
        weights = np.pad(runs, ((0, 0), (0, 0), (0, -run % self.layout.unit)))
        return self.in_staged_order(weights.reshape(channels, -1))

    def in_staged_order(self, matrix: Array) -> Array:
        """Each row's weights in the order in which the microkernel meets their inputs."""
        order = list(self.layout.order)
        return matrix.reshape(-1, len(order))[:, order].reshape(matrix.shape)

    def cycles(self, output_rows: int) -> float:
        if self.layout.in_place:
            return 0
        rows = self.geometry.window.reach(0, output_rows)
        values = rows * self.geometry.width * self.geometry.depth
        copying = self._routine.cycles(rows) if self._routine else _CYCLES_IN_C * values
        pairing = _CYCLES_TO_PAIR * values if self.layout.pairs == "after the move" else 0
        return _BAND_CYCLES + copying + pairing

    def declare(self, f: Function, offset_bytes: int = 0) -> None:
        """Declares `band`, unless that is a part of the input."""
        if not self.layout.in_place:
            f.carve("band", self.dtype, offset_bytes)

    def write(self, f: Function, source: str, row: str, rows: str, most_rows: int) -> str:
        """Stages the inputs for `rows` rows of output, from `row` on. Returns where they start."""
        g, window = self.geometry, self.geometry.window
        if self.layout.in_place:
            return plus(source, times(row, g.depth))
        (above, below), (left, _) = window.padding
        top = plus(times(row, window.stride[0]), -above)  # in the input's rows
        height = plus(times(rows, window.stride[0]), window.span(0) - window.stride[0])
        start, count, skipped, when = top, height, "0", ""
        if row.isdigit() and rows.isdigit():
            start, skipped = str(max(int(top), 0)), str(max(-int(top), 0))
            count = str(min(int(top) + int(height), g.height) - int(start))
        elif window.padding != NO_PADDING:
            f(f"const int top = {top};")
            # The sides stay as the first band leaves them, unless the pairs are rewritten.
            start, when = "top", f"top <= 0 || {plus('top', height)} > {g.height}"
            if above or below:
                f("const int start = nn_max(top, 0);")
                f(f"const int count = nn_min({plus('top', height)}, {g.height}) - start;")
                start, count, skipped = "start", "count", "(start - top)"
        if window.padding != NO_PADDING:
            when = "" if self.layout.pairs == "after the move" else when
            f.fill("band", self.padding, Staging.nbytes(self, most_rows), when)
        if self.layout.zero_tail:
            f(*(f"band[{n}] = 0;" for n in range(g.depth, aligned(g.depth, self.layout.unit))))
        reads = plus(source, times(f"({start})" if " " in start else start, g.row_step))
        writes = plus("band", times(skipped, self.pitch), left * self.depth)
        if count == "count":
            with f.block("if (count > 0)"):
                self._write_copy(f, reads, writes, count)
        elif not count.startswith(("0", "-")):
            self._write_copy(f, reads, writes, count)
        if self.layout.pairs == "after the move":
            with f.loop("i", times(f"({height})" if " " in height else height, self.pitch // 2)):
                f("nn_word *pair = (nn_word *)(void *)band + i;")
                f("*pair -= (*pair & 0x8000u) << 1;")
        return "band"

    @property
    def padding(self) -> np.generic:
        if self.layout.pairs == "by the move":
            return np.int32(self.source.zero_point * 0x10001)
        padding: np.generic = self.dtype.type(self.source.zero_point << self.layout.shift)
        return padding

    @property
    def _copy_loops(self) -> list[tuple[int, ...]]:
        """Counts, and steps in elements of the input and the band. The first is over the rows."""
        g = self.geometry
        within_row = collapse((g.width, g.depth), (g.pixel_step, 1), (self.depth, 1))
        return [(g.height, g.row_step, self.pitch), *within_row]

    @functools.cached_property
    def _routine(self) -> Routine | None:
        sizes = self.source.dtype.itemsize, self.dtype.itemsize
        loops = tuple((n, a * sizes[0], b * sizes[1]) for n, a, b in self._copy_loops)
        move = self.layout.move
        return move.routine(loops, sizes[0], self.isa.cpu) if move else None

    def _write_copy(self, f: Function, source: str, target: str, rows: str) -> None:
        if self._routine:
            f.call(self._routine, source, target, rows)
            return
        loops = self._copy_loops
        counts: list[int | str] = [rows, *(loop[0] for loop in loops[1:])]
        with f.block():
            f(f"const {c_type(self.source.dtype)} *from = {source};")
            f(f"{c_type(self.dtype)} *to = {target};")
            with f.loops("i", counts, unroll=len(loops) > 1) as at:
                to, start = (offset(at, [loop[side] for loop in loops]) for side in (2, 1))
                f(f"to[{to}] = from[{start}];")

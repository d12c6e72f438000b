"""Depthwise convolution, one channel at a time.

A channel is copied to a padded plane. Borders then need no code of their own, and the output may
replace the input. On ARMv7E-M a word of the plane holds two neighbours, and SMLAD does two taps.
On Thumb-1, whose signed loads are slow, the plane holds unsigned bytes.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT16, INT32, UINT8, Array, DType
from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.copies import Move, write_copy
from nnmcu.isa.encode import CODE_CACHE_BYTES, Routine
from nnmcu.isa.forms import Columns, FloatBias, Form, HighWord, Split
from nnmcu.isa.instructions import Register
from nnmcu.ops.window import Pair, Window

Taps = list[int | None]  # of the low and the high half of a word; or of a value on its own
_MOVES: dict[int, Move] = {1: "widen", 2: "half", 4: "word"}


@dataclass(frozen=True)
class Plane:
    """`void plane(input, plane, out, constants, channels)`. The plane's padding is already set."""

    window: Window
    source: tuple[int, int, int]  # height, width and channels
    output: tuple[int, int, int]
    input_bytes: int
    form: Form | Split
    columns: tuple[str, ...]
    turned: bool  # the plane's rows are the tensors' columns; window and shapes are the plane's

    @property
    def dtype(self) -> DType:
        return {FloatBias: FLOAT32, HighWord: INT16, Split: UINT8}[type(self.form)]

    @property
    def value_bytes(self) -> int:
        """Of a value in the plane, and of a stored weight."""
        return self.dtype.itemsize

    @property
    def offset(self) -> int:
        """What the plane adds to each input."""
        return 128 * (self.dtype == UINT8)

    @property
    def lanes(self) -> int:
        """The values that one load takes from the plane."""
        return 2 if isinstance(self.form, HighWord) and self.form.dsp else 1

    @property
    def pitch_bytes(self) -> int:
        width = self.source[1] + sum(self.window.padding[1])
        return (width + width % self.lanes) * self.value_bytes

    @property
    def nbytes(self) -> int:
        return self.pitch_bytes * (self.source[0] + sum(self.window.padding[0]))

    def steps(self, shape: tuple[int, int, int], item_bytes: int) -> Pair:
        """The bytes in a tensor from one row of the plane to the next, and from one column."""
        pixel = shape[2] * item_bytes
        return (pixel, shape[0] * pixel) if self.turned else (shape[1] * pixel, pixel)

    def taps(self, column: int) -> dict[int, Taps]:
        """For each load along a row that this output column needs, the taps that it holds."""
        loads: dict[int, Taps] = {}
        for tap in range(self.window.size[1]):
            position = column * self.window.stride[1] + tap * self.window.dilation[1]
            loads.setdefault(position // self.lanes, [None, None])[position % self.lanes] = tap
        return loads

    @functools.cached_property
    def weight_words(self) -> list[tuple[int, ...]]:
        """The taps in each stored word: every pair that SMLAD needs, and each tap at least once."""
        if self.lanes == 1:
            return [(tap,) for tap in range(self.window.size[1])]
        columns = range(min(self.output[1], 2))
        halves = [pair for column in columns for pair in self.taps(column).values()]
        pairs = sorted({(a, b) for a, b in halves if a is not None and b is not None})
        rest = [tap for tap in range(self.window.size[1]) if all(tap not in p for p in pairs)]
        return [*pairs, *zip(rest[::2], rest[1::2] + rest[:1], strict=False)]

    @property
    def constant_bytes(self) -> int:
        weights = self.window.size[0] * len(self.weight_words) * self.lanes * self.value_bytes
        return 4 * len(self.columns) + weights + -weights % 4

    def pack(self, weights: Array, columns: Columns) -> Array:
        """For each channel: its weights, shifted left as the form asks, then its columns."""
        stored = weights.astype(self.dtype)
        if isinstance(self.form, HighWord):
            stored <<= self.form.left or 0
        if self.offset:
            columns = columns | {"bias": columns["bias"] - self.offset * weights.sum((1, 2))}
        rows = stored[:, :, np.ravel(self.weight_words)].reshape(len(stored), -1).copy().view(UINT8)
        words = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))).view(INT32)
        return np.column_stack([words, *columns.values()]).astype(INT32)


@functools.lru_cache(maxsize=1024)
def plane_routine(plane: Plane) -> Routine | None:
    """With the fastest block of outputs that the registers hold."""
    height, width, _ = plane.output
    columns = [n for n in (8, 6, 4, 2) if n < width] + [width] * (width <= 8)
    blocks = {(min(max(most // n, 1), height), n) for n in columns for most in (9, 6, 4)}

    def overhead(block: Pair) -> float:
        """Each block has some fixed work, and each of its rows a few more loads."""
        return -(-width // block[1]) * (-(-height // block[0]) * 6 + height)

    def write(block: Pair, asm: Assembler) -> None:
        _PlaneWriter(asm, plane).write(block)

    thumb2 = not isinstance(plane.form, Split)
    routines: list[Routine] = []
    for block in [*sorted(blocks, key=lambda block: (overhead(block), block)), (1, min(width, 2))]:
        comfort = int(block[0] * block[1] < 7 or plane.input_bytes == 4)
        if routine := assemble(functools.partial(write, block), thumb2, comfort):
            routines.append(routine)
        if sum(each.loop_bytes <= CODE_CACHE_BYTES for each in routines) == 2:
            break
    return min(
        routines, key=lambda routine: routine.pass_cycles * routine.cache_penalty, default=None
    )


class _PlaneWriter:
    def __init__(self, asm: Assembler, plane: Plane) -> None:
        self.asm, self.plane = asm, plane
        parked = True, not asm.thumb2, True, False
        self.source, self.x, self.out, self.constants = asm.arguments(*parked)
        self.sums: dict[Pair, Register] = {}
        self.products: list[tuple[Pair, Register]] = []  # floats that wait to be added

    def write(self, block: Pair) -> None:
        asm, plane = self.asm, self.plane
        multiplier = plane.output[2] // plane.source[2]
        one = {self.out: plane.form.store[1], self.constants: plane.constant_bytes}
        steps = {pointer: multiplier * step for pointer, step in one.items()}
        with asm.loop(None, steps | {self.source: plane.input_bytes}):
            self._stage()
            with asm.loop(multiplier, one):
                self._cover(0, (0, 0), block)

    def _stage(self) -> None:
        plane = self.plane
        (height, width, _), ((top, _), (left, _)) = plane.source, plane.window.padding
        down, across = plane.steps(plane.source, plane.input_bytes)
        levels = [(height, down, plane.pitch_bytes), (width, across, plane.value_bytes)]
        levels.sort(key=lambda level: -level[1])  # read in order, so that offsets stay in reach
        target = self.x, top * plane.pitch_bytes + left * plane.value_bytes
        move = "unsign" if plane.offset else _MOVES[plane.input_bytes]
        write_copy(self.asm, move, levels, (self.source, 0), target, 16)
        self.x.move_to(0)
        self.asm.barrier()

    def _offsets(self, row: int, column: int) -> Pair:
        """The bytes to an output's window in the plane, and to its place in the output."""
        plane, stride = self.plane, self.plane.window.stride
        x = row * stride[0] * plane.pitch_bytes + column * stride[1] * plane.value_bytes
        down, across = plane.steps(plane.output, plane.form.store[1])
        return x, row * down + column * across

    def _cover(self, axis: int, corner: Pair, block: Pair) -> None:
        """Whole blocks along an axis in a loop, and then a smaller one for what is left."""
        if axis == 2:
            rows, columns = (
                range(start, start + n) for start, n in zip(corner, block, strict=True)
            )
            (self._block if self.asm.thumb2 else self._thumb1_block)(rows, columns)
            return

        def changed(pair: Pair, value: int) -> Pair:
            return (value, pair[1]) if axis == 0 else (pair[0], value)

        whole, rest = divmod(self.plane.output[axis], block[axis])
        x_step, out_step = self._offsets(*changed((0, 0), block[axis]))
        with self.asm.loop(whole, {self.x: x_step, self.out: out_step}):
            self._cover(axis + 1, corner, block)
        if rest:
            self._cover(axis + 1, changed(corner, whole * block[axis]), changed(block, rest))

    def _thumb1_block(self, rows: range, columns: range) -> None:
        """One tap at a time, with the sums in the registers that cannot multiply."""
        asm, plane, bias = self.asm, self.plane, self._column("bias")
        assert isinstance(plane.form, Split)
        sums = {
            self._offsets(r, c): asm.new("mov", bias, bank="high") for r in rows for c in columns
        }
        steps = np.multiply(plane.window.dilation, (plane.pitch_bytes, 1))
        for tap in np.ndindex(plane.window.size):
            weight = self._weight(*tap)
            for (start, _), total in sums.items():
                product = asm.load(self.x, start + int(np.dot(tap, steps)), "ldrb")
                asm.emit("muls", (product,), weight, product)
                asm.update("add", total, product)
        asm.barrier()
        column_of = functools.cache(self._column)
        for (_, place), total in sums.items():
            value = plane.form.finish(asm, column_of, asm.new("mov", total))
            asm.store(value, self.out, place, "strb")

    def _block(self, rows: range, columns: range) -> None:
        asm, plane, form = self.asm, self.plane, self.plane.form
        assert not isinstance(form, Split)
        self.sums = {}
        if form.biased:
            self.sums = dict.fromkeys([(r, c) for r in rows for c in columns], self._column("bias"))
        uses = sorted(
            (at, column, taps) for column in columns for at, taps in plane.taps(column).items()
        )
        for window_row in range(plane.window.size[0]):
            weight = functools.cache(functools.partial(self._weight, window_row))
            for row in rows:
                start = (
                    self._offsets(row, 0)[0]
                    + window_row * plane.window.dilation[0] * plane.pitch_bytes
                )
                loaded: dict[int, Register] = {}
                for at, column, taps in uses:
                    if at not in loaded:
                        loaded[at] = self._load(self.x, start, at)
                    word = next(n for n, w in enumerate(plane.weight_words) if _holds(w, taps))
                    self._multiply(
                        (row, column), loaded[at], weight(word), taps, plane.weight_words[word]
                    )
        self._add_products(0)
        column_of = functools.cache(self._column)
        for place, total in self.sums.items():
            (value,) = form.finish(asm, column_of, [total])
            asm.store(value, self.out, self._offsets(*place)[1], form.store[0])

    def _multiply(
        self, place: Pair, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> None:
        if isinstance(self.plane.form, FloatBias):
            self.products.append((place, self.asm.new("vmul.f32", x, w)))
            self._add_products(2)  # an addition straight after its multiplication would stall
            return
        names = "mul", "mla"
        if None not in taps:
            names = "smuad", "smlad"
        elif self.plane.lanes == 2:
            halves = "bt"[taps[0] is None] + "bt"[held[0] not in taps]
            names = f"smul{halves}", f"smla{halves}"
        total = [self.sums[place]] if place in self.sums else []
        self.sums[place] = self.asm.new(names[len(total)], x, w, *total)

    def _add_products(self, left: int) -> None:
        while len(self.products) > left:
            place, product = self.products.pop(0)
            self.sums[place] = self.asm.new("vadd.f32", self.sums[place], product)

    def _weight(self, window_row: int, index: int) -> Register:
        return self._load(self.constants, 0, window_row * len(self.plane.weight_words) + index)

    def _load(self, pointer: Pointer, start: int, index: int) -> Register:
        """Signed values, as many as one load takes."""
        size = self.plane.lanes * self.plane.value_bytes
        name = "vldr" if self.plane.dtype == FLOAT32 else {1: "ldrsb", 2: "ldrsh", 4: "ldr"}[size]
        return self.asm.load(pointer, start + index * size, name)

    def _column(self, name: str) -> Register:
        later = len(self.plane.columns) - self.plane.columns.index(name)
        name = "vldr" if self.plane.dtype == FLOAT32 else "ldr"
        return self.asm.load(self.constants, self.plane.constant_bytes - 4 * later, name)


def _holds(word: tuple[int, ...], taps: Taps) -> bool:
    return any(tap in word for tap in taps) if None in taps else list(word) == taps

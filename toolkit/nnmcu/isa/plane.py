"""Depthwise convolution on ARMv7E-M, one channel at a time.

A channel is copied to a padded plane of int16, where a word holds two neighbours and one SMLAD
does two taps. Borders then need no code of their own, and the output may replace the input.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

from nnmcu.isa import requantize
from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.copies import Move, write_copy
from nnmcu.isa.encode import CODE_CACHE_BYTES, Routine
from nnmcu.isa.instructions import Register
from nnmcu.isa.requantize import Form
from nnmcu.ops.window import Pair, Window


@dataclass(frozen=True)
class Plane:
    """`void plane(input, plane, out, constants, channels)`. The plane's padding is already set.

    Each output channel's constants are its `weight_words` for each row of the window, and then
    its columns. Bias and weights are already shifted left as the form asks.
    """

    window: Window
    source: tuple[int, int, int]  # height, width and channels
    output: tuple[int, int, int]
    input_bytes: int
    output_bytes: int
    form: Form
    columns: tuple[str, ...]
    turned: bool  # the plane's rows are the tensors' columns; window and shapes are the plane's

    def steps(self, shape: tuple[int, int, int], item_bytes: int) -> Pair:
        """The bytes in a tensor from one row of the plane to the next, and from one column."""
        pixel = shape[2] * item_bytes
        return (pixel, shape[0] * pixel) if self.turned else (shape[1] * pixel, pixel)

    @property
    def pitch(self) -> int:
        """The values in a row of the plane."""
        width = self.source[1] + sum(self.window.padding[1])
        return width + width % 2

    @property
    def plane_values(self) -> int:
        return self.pitch * (self.source[0] + sum(self.window.padding[0]))

    def taps(self, column: int) -> dict[int, list[int | None]]:
        """For each word of a row that this output column reads, the taps of its two halves."""
        words: dict[int, list[int | None]] = {}
        for tap in range(self.window.size[1]):
            word, half = divmod(column * self.window.stride[1] + tap * self.window.dilation[1], 2)
            words.setdefault(word, [None, None])[half] = tap
        return words

    @functools.cached_property
    def weight_words(self) -> list[tuple[int, int]]:
        """The pairs of taps that are stored: all that SMLAD needs, and each tap at least once."""
        columns = range(min(self.output[1], 2))
        halves = [pair for column in columns for pair in self.taps(column).values()]
        pairs = sorted({(a, b) for a, b in halves if a is not None and b is not None})
        rest = [tap for tap in range(self.window.size[1]) if all(tap not in p for p in pairs)]
        return pairs + list(zip(rest[::2], rest[1::2] + rest[:1], strict=False))

    @property
    def constant_bytes(self) -> int:
        return 4 * (len(self.columns) + self.window.size[0] * len(self.weight_words))


@functools.lru_cache(maxsize=1024)
def plane_routine(plane: Plane) -> Routine | None:
    """With the fastest block of outputs that the registers hold."""
    height, width, _ = plane.output
    columns = [n for n in (8, 6, 4, 2) if n < width] + [width] * (width <= 8)
    blocks = {(min(max(most // n, 1), height), n) for n in columns for most in (9, 6)}

    def overhead(block: Pair) -> float:
        """Each block has some fixed work, and each of its rows a few more loads."""
        blocks_across = -(-width // block[1])
        return blocks_across * (-(-height // block[0]) * 6 + height)

    routines: list[Routine] = []
    for block in [*sorted(blocks, key=lambda block: (overhead(block), block)), (1, min(width, 2))]:
        write = functools.partial(lambda block, asm: _PlaneWriter(asm, plane).write(block), block)
        if routine := assemble(write, thumb2=True, most_comfort=int(block[0] * block[1] < 7)):
            routines.append(routine)
        if sum(each.code_bytes <= CODE_CACHE_BYTES for each in routines) == 2:
            break
    return min(
        routines,
        key=lambda each: each.pass_cycles * max(each.code_bytes / CODE_CACHE_BYTES, 1) ** 3,
        default=None,
    )


class _PlaneWriter:
    def __init__(self, asm: Assembler, plane: Plane) -> None:
        self.asm, self.plane = asm, plane
        self.source, self.x, self.out, self.constants = asm.arguments(True, False, True, False)

    def write(self, block: Pair) -> None:
        asm, plane = self.asm, self.plane
        multiplier = plane.output[2] // plane.source[2]
        one = {self.out: plane.output_bytes, self.constants: plane.constant_bytes}
        steps = {pointer: multiplier * step for pointer, step in one.items()}
        with asm.loop(None, steps | {self.source: plane.input_bytes}):
            self._stage()
            with asm.loop(multiplier, one):
                self._cover(0, (0, 0), block)

    def _stage(self) -> None:
        plane = self.plane
        (height, width, _), ((top, _), (left, _)) = plane.source, plane.window.padding
        down, across = plane.steps(plane.source, plane.input_bytes)
        levels = [(height, down, 2 * plane.pitch), (width, across, 2)]
        levels.sort(key=lambda level: -level[1])  # read in order, so that offsets stay in reach
        target = self.x, 2 * (top * plane.pitch + left)
        move: Move = "widen" if plane.input_bytes == 1 else "half"
        write_copy(self.asm, move, levels, (self.source, 0), target, 16)
        self.x.move_to(0)
        self.asm.barrier()

    def _offsets(self, row: int, column: int) -> Pair:
        """The bytes to an output's window in the plane, and to its place in the output."""
        plane = self.plane
        x = 2 * (row * plane.window.stride[0] * plane.pitch + column * plane.window.stride[1])
        down, across = plane.steps(plane.output, plane.output_bytes)
        return x, row * down + column * across

    def _cover(self, axis: int, corner: Pair, block: Pair) -> None:
        """Whole blocks along an axis in a loop, and then a smaller one for what is left."""
        if axis == 2:
            self._block(corner, block)
            return

        def changed(pair: Pair, value: int) -> Pair:
            return (value, pair[1]) if axis == 0 else (pair[0], value)

        whole, rest = divmod(self.plane.output[axis], block[axis])
        x_step, out_step = self._offsets(*changed((0, 0), block[axis]))
        with self.asm.loop(whole, {self.x: x_step, self.out: out_step}):
            self._cover(axis + 1, corner, block)
        if rest:
            self._cover(axis + 1, changed(corner, whole * block[axis]), changed(block, rest))

    def _block(self, corner: Pair, block: Pair) -> None:
        asm, plane = self.asm, self.plane
        start_with = [self._column("bias")] if plane.form.biased else []
        sums: dict[Pair, Register] = {}
        columns = range(corner[1], corner[1] + block[1])
        uses = sorted(
            (word, column, taps) for column in columns for word, taps in plane.taps(column).items()
        )
        for window_row in range(plane.window.size[0]):
            weight = functools.cache(functools.partial(self._weight, window_row))
            for row in range(corner[0], corner[0] + block[0]):
                below = 2 * window_row * plane.window.dilation[0] * plane.pitch
                start = self._offsets(row, 0)[0] + below
                loaded: dict[int, Register] = {}
                for word, column, taps in uses:
                    if word not in loaded:
                        loaded[word] = asm.load(self.x, start + 4 * word)
                    name, index = self._product(taps)
                    total = [sums[row, column]] if (row, column) in sums else start_with
                    name = name if total else name.replace("smlad", "smuad").replace("smla", "smul")
                    sums[row, column] = asm.new(name, loaded[word], weight(index), *total)
        column_of = functools.cache(self._column)
        for place, total in sums.items():
            (value,) = requantize.finish(asm, plane.form, column_of, [total])
            asm.store(value, self.out, self._offsets(*place)[1], plane.form.store)

    def _product(self, taps: list[int | None]) -> tuple[str, int]:
        """The instruction for a word with these taps, and the word of weights that it takes."""
        words = self.plane.weight_words
        low, high = taps
        if low is not None and high is not None:
            return "smlad", words.index((low, high))
        tap = high if low is None else low
        index = next(n for n, pair in enumerate(words) if tap in pair)
        return f"smla{'bt'[low is None]}{'bt'[words[index][0] != tap]}", index

    def _weight(self, window_row: int, index: int) -> Register:
        words = window_row * len(self.plane.weight_words) + index
        return self.asm.load(self.constants, 4 * words)

    def _column(self, name: str) -> Register:
        later = len(self.plane.columns) - self.plane.columns.index(name)
        return self.asm.load(self.constants, self.plane.constant_bytes - 4 * later)

"""Depthwise convolution with a small window, whose weights stay in registers.

The window slides along a row of the plane. Each column of words is loaded once: it finishes the
sums that end there, and starts the next ones. So few sums are open at a time, which leaves the
registers to a channel's weights and constants. Those that still do not fit wait on the stack.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator

from nnmcu.isa.armv7em.depthwise import DualPlaneWriter
from nnmcu.isa.assembler import Assembler, Pointer, Residency, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.plane import Plane
from nnmcu.isa.routine import Routine
from nnmcu.ops.window import Pair

_Key = str | Pair  # the name of a constant, or a row of the window and one of its words
_MOST_HELD, _MOST_SPILLED = 9, 3
_BLOCK_OUTPUTS = (16, 12, 8)
_SMALL_LAYER_OUTPUTS = 4000  # with fewer, a large block is not worth its flash


class SlidingWriter(DualPlaneWriter):
    """See the top of this file."""

    name = "sliding SMLAD"

    @classmethod
    def routines(cls, plane: Plane, cpu: Cpu) -> Iterator[Routine]:
        def write(block: Pair, spilled: int, asm: Assembler) -> None:
            cls(asm, plane, spilled).write(block)

        least = max(len(_keys(plane)) - _MOST_HELD, 0)
        for block in _blocks(plane):
            for spilled in range(least, _MOST_SPILLED + 1):
                attempt = functools.partial(write, block, spilled)
                if routine := assemble(plane.signature, attempt, cpu, Residency.LEAST):
                    break
            else:
                return
            yield routine
            if routine.loop_bytes <= cpu.timing.code_cache_bytes:
                return

    def __init__(self, asm: Assembler, plane: Plane, spilled: int) -> None:
        super().__init__(asm, plane)
        self._slots = {key: asm.slot() for key in _keys(plane)[:spilled]}
        self._held: dict[_Key, Register] = {}

    def arguments(self) -> list[Pointer]:
        return self.asm.arguments(True, False, False, True)

    def channel(self, block: Pair) -> None:
        for key in _keys(self.plane):
            value = self.constant(key) if isinstance(key, str) else self.weight(*key)
            if key in self._slots:
                self.asm.emit("str", (), value, address=self._slots[key])
            else:
                self._held[key] = value
        self.constants.spill()
        super().channel(block)

    def block(self, rows: range, columns: range) -> None:
        for row in rows:
            self._slide(row, columns)

    def _fetch(self, key: _Key) -> Register:
        return self._held.get(key) or self.asm.reload(self._slots[key])

    def _slide(self, row: int, columns: range) -> None:
        plane, sums = self.plane, dict[int, Register]()
        taps = {column: plane.taps(column) for column in columns}
        row_bytes = plane.window.dilation[0] * plane.pitch_bytes
        starts = [self.offsets(row, 0)[0] + n * row_bytes for n in range(plane.window.size[0])]

        def add(columns: list[int], at: int, xs: list[Register]) -> None:
            fetch: Callable[[_Key], Register] = functools.cache(self._fetch)
            for window_row, x in enumerate(xs):
                for column in columns:
                    if column not in sums and "bias" in plane.constant_names:
                        sums[column] = fetch("bias")
                    word = plane.word_of(taps[column][at])
                    factors = x, fetch((window_row, word))
                    sums[column] = self.multiply(
                        sums.get(column), *factors, taps[column][at], plane.weight_words[word]
                    )

        for at in sorted({at for each in taps.values() for at in each}):
            xs = [self.input(start, at) for start in starts]
            ending = [column for column in columns if at == max(taps[column])]
            add(ending, at, xs)
            for column in ending:
                (value,) = plane.stage.finish(self.asm, self._fetch, [sums.pop(column)])
                self.asm.store(value, self.out, self.offsets(row, column)[1], plane.stage.store)
            add([n for n in columns if at in taps[n] and n not in ending], at, xs)


def _keys(plane: Plane) -> list[_Key]:
    """What a channel needs. First comes what is best spilled, as it is used when registers are
    free: the bias, and the weights that start a sum."""
    rows, words = range(plane.window.size[0]), range(len(plane.weight_words))
    weights = [(row, word) for word in words for row in reversed(rows)]
    bias = [name for name in plane.constant_names if name == "bias"]
    return [*bias, *weights, *(name for name in plane.constant_names if name != "bias")]


def _blocks(plane: Plane) -> list[Pair]:
    """The largest first. Each is whole rows, or an even part of one, and leaves little over."""
    (height, width, _), blocks = plane.output, []
    is_small = math.prod(plane.output) < _SMALL_LAYER_OUTPUTS
    for most in _BLOCK_OUTPUTS[-1:] if is_small else _BLOCK_OUTPUTS:
        if width <= most:
            rows = min(most // width, height)
            blocks.append((next(n for n in range(rows, 0, -1) if height % n == 0), width))
        else:
            sizes = range(most, 0, -2)
            blocks.append((1, next(n for n in sizes if n + width % n <= most)))
    return list(dict.fromkeys(blocks))

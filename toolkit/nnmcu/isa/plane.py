"""Depthwise convolution one channel at a time: what the scalar instruction sets share.

A channel is copied to a padded plane. Borders then need no code of their own, and the output may
replace the input. A subclass of `PlaneWriter` says how a block of outputs is computed from it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import INT32, UINT8, Array, DType, Tensor
from nnmcu.isa.assembler import Assembler, Pointer, Residency, assemble
from nnmcu.isa.copies import HALF, WIDEN, WORD, Location, Move, write_copy
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, OutputStage, WeightedLayer
from nnmcu.isa.microkernels import DepthwiseMicrokernel
from nnmcu.isa.routine import Routine, Signature
from nnmcu.ops import Depthwise
from nnmcu.ops.window import Pair, Window

Taps = list[int | None]  # of the low and the high half of a word; or of a value on its own
Extent = tuple[int, int, int]  # height, width and channels
DEPTHWISE_POINTERS = ("const void *input", "void *plane", "void *out", "const void *constants")
RAISED_BITS = 8
_MOST_TAPS = 256
_LEAST_UNROLLED, _MOST_UNROLLED = 16, 48  # moves into the plane
_BLOCK_CYCLES = 6  # roughly, the fixed work of a block


def _raise(asm: Assembler, source: Location, target: Location) -> None:
    asm.store(asm.load(*source, "ldrb"), target[0], target[1] + 1, "strb")


_RAISE = Move("raised", "Multiplies int8 values by 256.", 1, 2, _raise)


@dataclass(frozen=True)
class Plane:
    """A depthwise layer's shapes, as they are in the plane, and the code that is to compute it."""

    writer: type[PlaneWriter]
    window: Window
    source: Extent
    output: Extent
    input_bytes: int
    stage: OutputStage
    constant_names: tuple[str, ...]
    transposed: bool  # the plane's rows are the tensors' columns
    input_shift: int = 0  # the bits by which the plane holds each input shifted left

    @property
    def value_bytes(self) -> int:
        """Of a value in the plane, and of a stored weight."""
        return self.writer.dtype.itemsize

    @property
    def pitch_bytes(self) -> int:
        width = self.source[1] + sum(self.window.padding[1])
        return (width + width % self.writer.lanes) * self.value_bytes

    @property
    def nbytes(self) -> int:
        return self.pitch_bytes * (self.source[0] + sum(self.window.padding[0]))

    def steps(self, shape: Extent, item_bytes: int) -> Pair:
        """The bytes in a tensor from one row of the plane to the next, and from one column."""
        pixel = shape[2] * item_bytes
        return (pixel, shape[0] * pixel) if self.transposed else (shape[1] * pixel, pixel)

    def taps(self, column: int) -> dict[int, Taps]:
        """For each load along a row that this output column needs, the taps that it holds."""
        loads: dict[int, Taps] = {}
        for tap in range(self.window.size[1]):
            position = column * self.window.stride[1] + tap * self.window.dilation[1]
            load, lane = divmod(position, self.writer.lanes)
            loads.setdefault(load, [None, None])[lane] = tap
        return loads

    @functools.cached_property
    def weight_words(self) -> list[tuple[int, ...]]:
        """The taps in each stored word: every pair that a load holds, and every tap."""
        if self.writer.lanes == 1:
            return [(tap,) for tap in range(self.window.size[1])]
        columns = range(min(self.output[1], 2))
        halves = [pair for column in columns for pair in self.taps(column).values()]
        pairs = sorted({(a, b) for a, b in halves if a is not None and b is not None})
        rest = [tap for tap in range(self.window.size[1]) if all(tap not in p for p in pairs)]
        return [*pairs, *zip(rest[::2], rest[1::2] + rest[:1], strict=False)]

    def word_of(self, taps: Taps) -> int:
        """Which of a row's stored words holds these taps."""
        return next(n for n, word in enumerate(self.weight_words) if _holds(word, taps))

    @property
    def constant_bytes(self) -> int:
        """For each channel."""
        words = self.window.size[0] * len(self.weight_words)
        weights = words * self.writer.lanes * self.value_bytes
        return 4 * len(self.constant_names) + weights + -weights % 4

    def pack(self, weights: Array, epilogue: Epilogue) -> Array:
        """For each channel: its weights, then the constants of its epilogue."""
        stored = weights.astype(self.writer.dtype)
        rows = stored[:, :, np.ravel(self.weight_words)].reshape(len(stored), -1).copy().view(UINT8)
        words = np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4))).view(INT32)
        return np.column_stack([words, epilogue.by_channel])

    @property
    def signature(self) -> Signature:
        size = "x".join(map(str, self.window.size))
        description = f"Filters each channel with {size} taps ({self.writer.name}), in a plane."
        return Signature(f"depthwise_{size}", description, DEPTHWISE_POINTERS)


def _plane_of(
    writer: type[PlaneWriter], layer: WeightedLayer, epilogue: Epilogue, transposed: bool
) -> Plane:
    assert isinstance(layer.op, Depthwise)

    def extent(tensor: Tensor) -> Extent:
        _, height, width, channels = tensor.shape
        return (width, height, channels) if transposed else (height, width, channels)

    return Plane(
        writer,
        layer.op.window.transposed() if transposed else layer.op.window,
        extent(layer.node.inputs[0]),
        extent(layer.node.output),
        layer.input_type.itemsize,
        epilogue.stage,
        tuple(epilogue.constants),
        transposed,
    )


def plane_microkernels(
    writer: type[PlaneWriter],
    cpu: Cpu,
    layer: WeightedLayer,
    epilogue: Epilogue,
    is_band: bool,
    raised: bool = False,
) -> list[DepthwiseMicrokernel]:
    """Blocks of outputs lie along rows, so it is worth trying the plane both ways round. The
    bands of one layer must all lie the same way, to share their packed weights.

    If int8 inputs are `raised`, each is stored as the top byte of an int16: a shift for nothing.
    """
    if layer.op.matrix.shape[1] > _MOST_TAPS:
        return []
    source, found = layer.node.inputs[0], []
    _, rows, columns, _ = layer.node.output.shape
    for transposed in [columns == 1] if is_band or rows == columns else [False, True]:
        plane = _plane_of(writer, layer, epilogue, transposed)
        if raised:
            plane = replace(plane, input_shift=RAISED_BITS)
        if routine := _routine(plane, cpu):
            weights = layer.op.weights.mT if transposed else layer.op.weights
            constants = plane.pack(*writer.prepare(plane, weights, epilogue)).view(layer.sum_type)
            padding = writer.dtype.type(source.zero_point + writer.offset << plane.input_shift)
            microkernel = DepthwiseMicrokernel(
                writer.name, routine, source.shape[3], constants, plane.nbytes, padding
            )
            found.append(replace(microkernel, fills_plane=raised))
    return found


@functools.lru_cache(maxsize=1024)
def _routine(plane: Plane, cpu: Cpu) -> Routine | None:
    """The fastest of those that its writer offers."""
    routines, cache_bytes = plane.writer.routines(plane, cpu), cpu.timing.code_cache_bytes
    best = min(routines, key=lambda r: r.pass_cycles * r.cache_penalty(cache_bytes), default=None)
    return best and plane.writer.completed(best, plane)


def _blocks(output: Extent) -> list[Pair]:
    """The blocks of outputs whose sums the registers may hold, the most promising first."""
    height, width, _ = output
    columns = [n for n in (8, 6, 4, 2) if n < width] + ([width] if width <= 8 else [])
    blocks = {(min(max(most // n, 1), height), n) for n in columns for most in (9, 6, 4)}

    def overhead(block: Pair) -> float:
        """Each block has some fixed work, and each of its rows a few more loads."""
        return -(-width // block[1]) * (-(-height // block[0]) * _BLOCK_CYCLES + height)

    return [*sorted(blocks, key=lambda block: (overhead(block), block)), (1, min(width, 2))]


class PlaneWriter:
    """Writes the loops over channels and blocks. A subclass writes one `block` of outputs."""

    name: ClassVar[str]
    dtype: ClassVar[DType]  # of the plane, and of the stored weights
    lanes: ClassVar[int] = 1  # the values that one load takes from the plane
    offset: ClassVar[int] = 0  # what the plane adds to each input
    moves: ClassVar[dict[int, Move]] = {1: WIDEN, 2: HALF, 4: WORD}  # by the bytes of an input

    @classmethod
    def prepare(cls, plane: Plane, weights: Array, epilogue: Epilogue) -> tuple[Array, Epilogue]:
        """The weights [channels, height, width] and the epilogue, as they are to be stored."""
        return weights, epilogue

    @classmethod
    def completed(cls, routine: Routine, plane: Plane) -> Routine:
        return routine

    @classmethod
    def routines(cls, plane: Plane, cpu: Cpu) -> Iterator[Routine]:
        """For the best blocks of outputs that the registers hold, until two fit the cache."""

        def write(block: Pair, asm: Assembler) -> None:
            cls(asm, plane).write(block)

        cached = 0
        for block in _blocks(plane.output):
            roomy = block[0] * block[1] < 7 or plane.input_bytes == 4
            most = Residency.COUNTERS if roomy else Residency.LEAST
            if routine := assemble(plane.signature, functools.partial(write, block), cpu, most):
                yield routine
                cached += routine.loop_bytes <= cpu.timing.code_cache_bytes
            if cached == (1 if cpu.is_draft else 2):
                return

    def __init__(self, asm: Assembler, plane: Plane) -> None:
        self.asm, self.plane = asm, plane
        self.source, self.x, self.out, self.constants = self.arguments()

    def arguments(self) -> list[Pointer]:
        return self.asm.arguments(True, not self.asm.thumb2, True, False)

    def write(self, block: Pair) -> None:
        asm, plane = self.asm, self.plane
        multiplier = plane.output[2] // plane.source[2]
        one = {self.out: plane.stage.output_bytes, self.constants: plane.constant_bytes}
        steps = {pointer: multiplier * step for pointer, step in one.items()}
        with asm.loop(None, steps | {self.source: plane.input_bytes}):
            self._fill_plane()
            with asm.loop(multiplier, one):
                self.channel(block)

    def channel(self, block: Pair) -> None:
        self._cover(0, (0, 0), block)

    def block(self, rows: range, columns: range) -> None:
        raise NotImplementedError

    def offsets(self, row: int, column: int) -> Pair:
        """The bytes to an output's window in the plane, and to its place in the output."""
        plane, stride = self.plane, self.plane.window.stride
        x = row * stride[0] * plane.pitch_bytes + column * stride[1] * plane.value_bytes
        down, across = plane.steps(plane.output, plane.stage.output_bytes)
        return x, row * down + column * across

    def input(self, start: int, index: int) -> Register:
        """The `index`th load along the row that starts this many bytes into the plane."""
        return self.asm.load(self.x, start + index * self._load_bytes, self._load)

    def weight(self, window_row: int, word: int) -> Register:
        index = window_row * len(self.plane.weight_words) + word
        return self.asm.load(self.constants, index * self._load_bytes, self._load)

    def constant(self, name: str) -> Register:
        later = len(self.plane.constant_names) - self.plane.constant_names.index(name)
        offset = self.plane.constant_bytes - 4 * later
        return self.asm.load(self.constants, offset, self.plane.stage.load)

    @property
    def _load_bytes(self) -> int:
        return self.lanes * self.dtype.itemsize

    @property
    def _load(self) -> str:
        if self.dtype.kind == "f":
            return "vldr"
        return {1: "ldrsb", 2: "ldrsh", 4: "ldr"}[self._load_bytes]

    def _fill_plane(self) -> None:
        plane = self.plane
        (height, width, _), ((top, _), (left, _)) = plane.source, plane.window.padding
        down, across = plane.steps(plane.source, plane.input_bytes)
        loops = [(height, down, plane.pitch_bytes), (width, across, plane.value_bytes)]
        loops.sort(key=lambda loop: -loop[1])  # read in order, so that offsets stay in reach
        target = self.x, top * plane.pitch_bytes + left * plane.value_bytes
        move = _RAISE if plane.input_shift else self.moves[plane.input_bytes]
        unroll = min(max(math.isqrt(height * width), _LEAST_UNROLLED), _MOST_UNROLLED)
        with self.asm.resident(self.source):
            write_copy(self.asm, move, loops, (self.source, 0), target, unroll)
        self.x.move_to(0)
        self.asm.barrier()

    def _cover(self, axis: int, corner: Pair, block: Pair) -> None:
        """Whole blocks along an axis in a loop, and then a smaller one for what is left."""
        if axis == 2:
            self.block(*(range(start, start + n) for start, n in zip(corner, block, strict=True)))
            return

        def changed(pair: Pair, value: int) -> Pair:
            return (value, pair[1]) if axis == 0 else (pair[0], value)

        whole, rest = divmod(self.plane.output[axis], block[axis])
        x_step, out_step = self.offsets(*changed((0, 0), block[axis]))
        with self.asm.loop(whole, {self.x: x_step, self.out: out_step}):
            self._cover(axis + 1, corner, block)
        if rest:
            self._cover(axis + 1, changed(corner, whole * block[axis]), changed(block, rest))


class RowWriter(PlaneWriter):
    """For Thumb-2: a block's sums stay in registers, and each load serves every output it can."""

    def multiply(
        self, total: Register | None, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> Register:
        """`total` plus the products of these taps, where the word `w` holds the taps `held`."""
        raise NotImplementedError

    def block(self, rows: range, columns: range) -> None:
        plane = self.plane
        sums: dict[Pair, Register] = {}
        if "bias" in plane.constant_names:
            sums = dict.fromkeys([(r, c) for r in rows for c in columns], self.constant("bias"))
        uses = sorted(
            (at, column, taps) for column in columns for at, taps in plane.taps(column).items()
        )
        row_bytes = plane.window.dilation[0] * plane.pitch_bytes
        for window_row in range(plane.window.size[0]):
            weight = functools.cache(functools.partial(self.weight, window_row))
            for row in rows:
                start = self.offsets(row, 0)[0] + window_row * row_bytes
                loaded = functools.cache(functools.partial(self.input, start))
                for at, column, taps in uses:
                    x = loaded(at)
                    word = plane.word_of(taps)
                    sums[row, column] = self.multiply(
                        sums.get((row, column)), x, weight(word), taps, plane.weight_words[word]
                    )
        fetch = functools.cache(self.constant)
        for place, total in sums.items():
            (value,) = plane.stage.finish(self.asm, fetch, [total])
            self.asm.store(value, self.out, self.offsets(*place)[1], plane.stage.store)


def _holds(word: tuple[int, ...], taps: Taps) -> bool:
    return any(tap in word for tap in taps) if None in taps else list(word) == taps

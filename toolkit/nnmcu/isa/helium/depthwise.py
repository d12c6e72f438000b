"""Depthwise convolution on Helium, with a vector across the channels.

A group of eight integer or four float channels is copied to a padded plane, and filtered from
there a few pixels at a time. A layer without padding is filtered straight from its input.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from nnmcu.isa.assembler import Assembler, Residency, assemble
from nnmcu.isa.copies import Location, Move, write_copy
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.helium.output import VectorStage, float_vector_epilogue, integer_epilogue
from nnmcu.isa.instructions import Address, Register
from nnmcu.isa.layer import Epilogue, OutputStage, WeightedLayer
from nnmcu.isa.microkernels import DepthwiseMicrokernel
from nnmcu.isa.plane import DEPTHWISE_POINTERS, Extent
from nnmcu.isa.routine import Routine, Signature
from nnmcu.ops import Depthwise
from nnmcu.ops.window import NO_PADDING, Window

_Tap = tuple[int, int]  # the bytes to its input from the window's corner, and to its weights
_MOST_UNROLLED_TAPS = 32  # beyond which the window's rows are a loop
_MOST_ROW_TAPS = 64
_MOST_OFFSET = 0x7FFF  # channels whose offsets a 16-bit lane holds
_VECTOR_BYTES = 16


@dataclass(frozen=True)
class _Shape:
    """All that a routine depends on."""

    writer: type[VectorWriter]
    window: Window
    source: Extent
    output: Extent
    dtype: DType
    stage: OutputStage
    constant_names: tuple[str, ...]

    @property
    def group_bytes(self) -> int:
        """Of one pixel of a group's inputs."""
        return self.writer.channels * self.dtype.itemsize

    @property
    def multiplier(self) -> int:
        return self.output[2] // self.source[2]

    @property
    def has_plane(self) -> bool:
        return self.window.padding != NO_PADDING or self.multiplier > 1

    @property
    def padded(self) -> tuple[int, int]:
        height, width = (self.source[n] + sum(self.window.padding[n]) for n in (0, 1))
        return height, width

    @property
    def steps(self) -> tuple[int, int]:
        """The bytes from one row of inputs to the next where they are read, and from one pixel."""
        pixel = self.group_bytes if self.has_plane else self.source[2] * self.dtype.itemsize
        return self.padded[1] * pixel, pixel

    @property
    def tap_bytes(self) -> int:
        """Of a group's weights for one tap."""
        return self.writer.channels * self.writer.weight_type.itemsize

    @property
    def weight_bytes(self) -> int:
        return math.prod(self.window.size) * self.tap_bytes

    @property
    def constant_bytes(self) -> int:
        """For each group: its weights, then each constant of the epilogue, with the even channels'
        in a vector of their own. With a multiplier, the offsets of the group's inputs follow."""
        constants = 4 * self.writer.channels * len(self.constant_names)
        return self.weight_bytes + constants + (_VECTOR_BYTES if self.multiplier > 1 else 0)


def vector_depthwise(layer: WeightedLayer, cpu: Cpu) -> DepthwiseMicrokernel | None:
    op, source = layer.op, layer.node.inputs[0]
    assert isinstance(op, Depthwise)
    writer: type[VectorWriter] = _FloatWriter
    epilogue = float_vector_epilogue(layer) if layer.sum_type == FLOAT32 else None
    if layer.is_integer:
        pairs = source.dtype == INT8 and op.weights.min() > -128
        writer, epilogue = _PairWriter if pairs else _LongWriter, integer_epilogue(layer)
    window, weights = op.window, op.weights
    (_, height, width, depth), (_, rows, columns, channels) = source.shape, layer.node.output.shape
    if width == columns == window.size[1] == 1 and window.size[0] <= _MOST_ROW_TAPS:
        window, weights = window.transposed(), weights.mT  # a column lies in memory as a row does
        height, width, rows, columns = width, height, columns, rows
    if epilogue is None or window.size[1] > _MOST_ROW_TAPS or depth > _MOST_OFFSET:
        return None
    extents = (height, width, depth), (rows, columns, channels)
    names = tuple(epilogue.constants)
    shape = _Shape(writer, window, *extents, source.dtype, epilogue.stage, names)
    routine = _routine(shape, cpu)
    if routine is None:
        return None
    return DepthwiseMicrokernel(
        writer.name,
        routine,
        -(-op.channels // writer.channels),
        _pack(weights, epilogue, shape).view(layer.sum_type),
        math.prod(shape.padded) * shape.group_bytes if shape.has_plane else 0,
        source.dtype.type(source.zero_point),
        overread_bytes=-op.channels % writer.channels * source.dtype.itemsize,
    )


def _pack(weights: Array, epilogue: Epilogue, shape: _Shape) -> Array:
    """The bytes of each group, as `_Shape.constant_bytes` describes them."""
    writer = shape.writer
    group, missing = writer.channels, -len(weights) % writer.channels

    def in_groups(values: Array) -> Array:
        padded = np.pad(values.reshape(len(weights), -1), ((0, missing), (0, 0)))
        return padded.reshape(-1, group, padded.shape[1])

    blocks = [in_groups(weights.astype(writer.weight_type)).mT]
    for values in epilogue.constants.values():
        blocks.append(in_groups(values.astype(INT32)).reshape(-1, 4, group // 4).mT)
    if shape.multiplier > 1:
        offsets = np.arange(len(weights)) // shape.multiplier * shape.dtype.itemsize
        blocks.append(in_groups(offsets.astype(f"u{_VECTOR_BYTES // group}")))
    return np.hstack([each.reshape(len(each), -1).copy().view(UINT8) for each in blocks])


@functools.lru_cache(maxsize=1024)
def _routine(shape: _Shape, cpu: Cpu) -> Routine | None:
    size = "x".join(map(str, shape.window.size))
    what = f"Filters {shape.writer.channels} channels at a time with {size} taps."
    signature = Signature(f"depthwise_{size}", what, DEPTHWISE_POINTERS)

    def written(by_columns: bool) -> Routine | None:
        length = shape.output[0 if by_columns else 1]
        for pixels in range(min(shape.writer.most_pixels, length), 0, -1):
            write = functools.partial(_write, shape, pixels, by_columns)
            if routine := assemble(signature, write, cpu, Residency.COUNTERS):
                return routine
        return None

    # Straight from the input, only row by row do outputs replace no input that is still needed.
    is_tall = shape.has_plane and shape.output[0] > shape.output[1]
    routines = filter(None, [written(False), written(True) if is_tall else None])
    return min(routines, key=lambda routine: routine.pass_cycles, default=None)


def _write(shape: _Shape, pixels: int, by_columns: bool, asm: Assembler) -> None:
    shape.writer(asm, shape).write(pixels, by_columns)


class VectorWriter:
    """Writes the loops over groups and pixels. A subclass does the arithmetic."""

    name: ClassVar[str]
    channels: ClassVar[int]  # in a group
    most_pixels: ClassVar[int]  # at a time; they share each load of weights
    weight_type: ClassVar[DType]

    def __init__(self, asm: Assembler, shape: _Shape) -> None:
        self.asm, self.shape = asm, shape
        self.source, plane, self.out, self.constants = asm.arguments(
            *[False] * 4, banks=["base"] * 4
        )
        self.x = plane if shape.has_plane else self.source
        self.is_short = shape.output[2] % self.channels != 0  # the last group has fewer channels
        self.sums: dict[int, list[Register]] = {}  # by the bytes to the pixel's window
        lanes = 128 // self.channels
        kinds = {INT8: f"b.s{lanes}", INT16: "h.u16", FLOAT32: "w.u32"}
        self.load_input = f"vldr{kinds[shape.dtype]}"

    def start(self, corners: Sequence[int], cleared: bool) -> None:
        """Before the first taps. If those are in a loop, the sums must be `cleared`."""
        raise NotImplementedError

    def accumulate(self, corners: Sequence[int], taps: Sequence[_Tap]) -> None:
        raise NotImplementedError

    def finish(self) -> tuple[list[Register], str]:
        """Each pixel's outputs, and the mnemonic that stores them."""
        raise NotImplementedError

    def constant(self, half: int, name: str) -> Register:
        index = self.shape.constant_names.index(name) * self.channels + 4 * half
        return self.asm.load(self.constants, self.shape.weight_bytes + 4 * index, "vldrw.32")

    def write(self, pixels: int, by_columns: bool) -> None:
        """Blocks of `pixels` outputs lie along the rows, or else down the columns."""
        asm, shape = self.asm, self.shape
        (rows, columns, channels), (down, across) = shape.output, shape.window.stride
        out_pixel = channels * shape.stage.output_bytes
        steps = {self.out: self.channels * shape.stage.output_bytes}
        steps[self.constants] = shape.constant_bytes
        steps[self.source] = shape.group_bytes if shape.multiplier == 1 else 0
        outer = rows, down * shape.steps[0], columns * out_pixel
        inner = columns, across * shape.steps[1], out_pixel
        if by_columns:
            outer, inner = inner, outer
        (lines, x_line, out_line), (length, x_step, out_step) = outer, inner
        left = asm.constant(channels) if self.is_short else None
        with asm.loop(None, steps):
            if left:
                asm.emit(f"vctp.{128 // self.channels}", (), left)
                asm.add_constant(left, -self.channels)
            if shape.has_plane:
                self._fill_plane()
            with asm.loop(lines, {self.x: x_line, self.out: out_line}):
                along = {self.x: pixels * x_step, self.out: pixels * out_step}
                with asm.loop(length // pixels, along, low_overhead=not self._loops_over_taps):
                    self._block(range(pixels), x_step, out_step)
                if length % pixels:
                    self._block(range(length - length % pixels, length), x_step, out_step)

    @property
    def _loops_over_taps(self) -> bool:
        size = self.shape.window.size
        return size[0] > 1 and math.prod(size) > _MOST_UNROLLED_TAPS

    def _block(self, places: range, x_step: int, out_step: int) -> None:
        shape, window = self.shape, self.shape.window
        down, across = (window.dilation[n] * shape.steps[n] for n in (0, 1))
        taps = [
            (row * down + column * across, n * shape.tap_bytes)
            for n, (row, column) in enumerate(np.ndindex(window.size))
        ]
        corners, self.sums = [place * x_step for place in places], {}
        self.start(corners, self._loops_over_taps)
        if self._loops_over_taps:
            steps = {self.x: down, self.constants: window.size[1] * shape.tap_bytes}
            with self.asm.loop(window.size[0], steps, low_overhead=True):
                self.accumulate(corners, taps[: window.size[1]])
        else:
            self.accumulate(corners, taps)
        values, store = self.finish()
        for place, value in zip(places, values, strict=True):
            self.asm.store(value, self.out, place * out_step, store, self.is_short)

    def _fill_plane(self) -> None:
        asm, shape, size = self.asm, self.shape, self.shape.dtype.itemsize
        (height, width, depth), ((top, _), (left, _)) = shape.source, shape.window.padding
        store = f"vstr{self.load_input[4]}.{128 // self.channels}"
        offsets = None
        if shape.multiplier > 1:
            offsets = asm.load(self.constants, shape.constant_bytes - _VECTOR_BYTES, "vldrw.32")

        def move(asm: Assembler, source: Location, target: Location) -> None:
            if offsets:
                source[0].move_to(source[1])
                value, address = Register("vector"), Address(source[0].held(), index=offsets)
                asm.emit(self.load_input, (value,), address=address)
            else:
                value = asm.load(*source, self.load_input)
            asm.store(value, *target, store)

        row, pixel = shape.steps
        loops = [(height, width * depth * size, row), (width, depth * size, pixel)]
        target = self.x, top * row + left * pixel
        write_copy(asm, Move("", "", pixel, pixel, move), loops, (self.source, 0), target, 8)
        self.x.move_to(0)
        asm.barrier()


class _LongWriter(VectorWriter):
    """Integers in 16-bit lanes. The even and the odd channels' products each fill a vector."""

    name = "Helium int16"
    channels = 8
    most_pixels = 2
    weight_type = INT8

    def start(self, corners: Sequence[int], cleared: bool) -> None:
        for corner in corners if cleared else ():
            self.sums[corner] = [self.asm.new("vmov.i32", 0, bank="vector") for _ in "bt"]

    def accumulate(self, corners: Sequence[int], taps: Sequence[_Tap]) -> None:
        asm = self.asm
        for x_at, weights_at in taps:
            weights = asm.load(self.constants, weights_at, "vldrb.s16")
            for corner in corners:
                x, totals = asm.load(self.x, corner + x_at, self.load_input), []
                for n, half in enumerate("bt"):
                    totals.append(asm.new(f"vmull{half}.s16", x, weights))
                    if corner in self.sums:
                        asm.update("vadd.i32", self.sums[corner][n], totals[n])
                self.sums.setdefault(corner, totals)

    def finish(self) -> tuple[list[Register], str]:
        asm, stage = self.asm, self.shape.stage
        assert isinstance(stage, VectorStage)
        for half in (0, 1):
            fetch = functools.partial(self.constant, half)
            sums = [totals[half] for totals in self.sums.values()]
            stage.scale(asm, fetch, stage.bias(asm, fetch, sums, 0))
        limits = functools.cache(functools.partial(self.constant, 0))
        return [stage.narrow(asm, limits, each) for each in self.sums.values()], stage.store_of(2)


class _PairWriter(_LongWriter):
    """Two products of int8 values fit 16 bits together, so only each pair of taps is widened."""

    name = "Helium int8"

    def write(self, pixels: int, by_columns: bool) -> None:
        # A doubling multiply by this takes the top half of each word, and adds it in one go.
        self.top_half = self.asm.constant(1 << 15, "any")
        super().write(pixels, by_columns)

    def accumulate(self, corners: Sequence[int], taps: Sequence[_Tap]) -> None:
        asm = self.asm
        for first in range(0, len(taps), 2):
            pairs: dict[int, Register] = {}
            for x_at, weights_at in taps[first : first + 2]:
                weights = asm.load(self.constants, weights_at, "vldrb.s16")
                for corner in corners:
                    x = asm.load(self.x, corner + x_at, self.load_input)
                    asm.update("vmul.i16", x, weights)
                    if pairs.setdefault(corner, x) is not x:
                        asm.update("vadd.i16", pairs[corner], x)
            for corner, pair in pairs.items():
                if corner not in self.sums:
                    self.sums[corner] = [asm.new(f"vmovl{half}.s16", pair) for half in "bt"]
                    continue
                even, odd = self.sums[corner]
                asm.emit("vqdmlah.s32", (odd,), pair, self.top_half)
                asm.update("vadd.i32", even, asm.new("vmovlb.s16", pair))


class _FloatWriter(VectorWriter):
    """Sums start from the bias."""

    name = "Helium float"
    channels = 4
    most_pixels = 4
    weight_type = FLOAT32

    def start(self, corners: Sequence[int], cleared: bool) -> None:
        self.sums = {corner: [self.constant(0, "bias")] for corner in corners}

    def accumulate(self, corners: Sequence[int], taps: Sequence[_Tap]) -> None:
        for x_at, weights_at in taps:
            weights = self.asm.load(self.constants, weights_at, "vldrw.32")
            for corner in corners:
                x = self.asm.load(self.x, corner + x_at, self.load_input)
                self.asm.emit("vfma.f32", (self.sums[corner][0],), x, weights)

    def finish(self) -> tuple[list[Register], str]:
        sums, stage = [each[0] for each in self.sums.values()], self.shape.stage
        return stage.finish(self.asm, functools.partial(self.constant, 0), sums), stage.store

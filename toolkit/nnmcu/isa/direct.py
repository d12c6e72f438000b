"""Depthwise convolution straight from the input, four adjacent channels at a time.

A layer with very few outputs, as in a streamed model, uses each input about once. Copying it to a
plane first would cost more than the multiplications.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import INT8, INT32, UINT8, Array, DType
from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, OutputStage, WeightedLayer
from nnmcu.isa.microkernels import ConstantLayout, DepthwiseMicrokernel
from nnmcu.isa.plane import DEPTHWISE_POINTERS
from nnmcu.isa.routine import Routine, Signature
from nnmcu.ops import Depthwise
from nnmcu.ops.window import NO_PADDING, Pair, Window

GROUP = 4  # channels
_MOST_PIXELS = 8
_UNROLLED_TAPS = 16


@dataclass(frozen=True)
class DirectShape:
    """All that a routine depends on."""

    writer: type[DirectWriter]
    window: Window
    width: int  # of the input
    channels: int
    output: Pair
    input_bytes: int
    stage: OutputStage
    constants: ConstantLayout

    @property
    def taps(self) -> list[int]:
        """The bytes to each tap's inputs, from the window's corner."""
        (down, across), pixel = self.window.dilation, self.channels * self.input_bytes
        places = np.ndindex(self.window.size)
        return [(row * down * self.width + column * across) * pixel for row, column in places]

    @property
    def tap_bytes(self) -> int:
        """Of a group's weights for one tap."""
        return GROUP * self.writer.weight_type.itemsize

    @property
    def group_bytes(self) -> int:
        """Of a group's weights, and the constants that follow them."""
        return len(self.taps) * self.tap_bytes + self.constants.nbytes(GROUP)

    @property
    def signature(self) -> Signature:
        size = "x".join(map(str, self.window.size))
        what = f"Filters four channels at a time with {size} taps, straight from the input."
        return Signature(f"depthwise_{size}", what, DEPTHWISE_POINTERS)


def direct_microkernels(
    writer: type[DirectWriter], cpu: Cpu, layer: WeightedLayer, epilogue: Epilogue | None
) -> list[DepthwiseMicrokernel]:
    op, (_, _, width, depth) = layer.op, layer.node.inputs[0].shape
    _, rows, columns, channels = layer.node.output.shape
    assert isinstance(op, Depthwise)
    suits = op.window.padding == NO_PADDING and rows * columns <= _MOST_PIXELS
    if not (epilogue and suits and GROUP <= channels == depth):
        return []
    layout, size = ConstantLayout.of(epilogue.constants, GROUP), layer.input_type.itemsize
    sizes = op.window, width, depth, (rows, columns), size
    if (routine := _routine(DirectShape(writer, *sizes, epilogue.stage, layout), cpu)) is None:
        return []
    blocks = []
    for first in range(0, channels, GROUP):
        group = range(first, min(first + GROUP, channels))
        weights = np.pad(op.matrix[group], ((0, GROUP - len(group)), (0, 0))).T
        stored = writer.pack(weights.astype(writer.weight_type), size)
        words = np.array(layout.pack(epilogue.constants, group)).astype(INT32)
        blocks += [stored.ravel().view(UINT8), words.view(UINT8)]
    constants, spare = np.concatenate(blocks).view(layer.sum_type), -channels % GROUP * size
    count, nothing = channels // GROUP, INT8.type(0)
    return [DepthwiseMicrokernel(writer.name, routine, count, constants, 0, nothing, spare)]


class DirectWriter:
    """Writes one routine, with a load of each input and each weight. A subclass may do better."""

    name: ClassVar[str] = "direct MUL"
    weight_type: ClassVar[DType] = INT8

    @classmethod
    def pack(cls, weights: Array, input_bytes: int) -> Array:
        """A group's weights as they are stored, from an array [taps, channels]."""
        return weights

    @classmethod
    def completed(cls, routine: Routine, shape: DirectShape) -> Routine:
        return routine

    def __init__(self, asm: Assembler, shape: DirectShape) -> None:
        self.asm, self.shape = asm, shape
        self.x, _, self.out, self.constants = asm.arguments(False, False, not asm.thumb2, False)
        self.sums: dict[int, Register] = {}

    def accumulate(self, taps: Sequence[int], weights_at: int) -> None:
        """Adds the products of these taps, each given by the bytes to its inputs, to `sums`."""
        asm, size = self.asm, self.shape.input_bytes
        for n, tap in enumerate(taps):
            for channel in range(GROUP):
                x = asm.load(self.x, tap + channel * size, "ldrsb" if size == 1 else "ldrsh")
                weight = asm.load(self.constants, weights_at + GROUP * n + channel, "ldrsb")
                self.add_product(channel, ("mul", "mla"), x, weight)

    def add_product(
        self, channel: int, mnemonics: tuple[str, str], x: Register, weight: Register
    ) -> None:
        """With the first mnemonic if the sum is not yet started, and otherwise the second."""
        if total := self.sums.get(channel):
            self.asm.emit(mnemonics[1], (total,), x, weight, total)
        else:
            self.sums[channel] = self.asm.new(mnemonics[0], x, weight)

    def write(self) -> None:
        shape = self.shape
        steps = {
            self.x: GROUP * shape.input_bytes,
            self.out: GROUP * shape.stage.output_bytes,
            self.constants: shape.group_bytes,
        }
        with self.asm.loop(None, steps):
            self._group(GROUP)
        if shape.channels % GROUP:
            self._group(shape.channels % GROUP)

    def _group(self, channels: int) -> None:
        asm, shape, stage = self.asm, self.shape, self.shape.stage
        (rows, columns), (down, across) = shape.output, shape.window.stride
        x_pixel, out_pixel = (shape.channels * n for n in (shape.input_bytes, stage.output_bytes))
        with (
            asm.loop(rows, {self.x: down * shape.width * x_pixel, self.out: columns * out_pixel}),
            asm.loop(columns, {self.x: across * x_pixel, self.out: out_pixel}),
        ):
            self._reduce()
            load = functools.partial(asm.load, self.constants, mnemonic=stage.load)
            loaded = functools.cache(load) if asm.thumb2 else load
            for channel in range(channels):

                def fetch(name: str, channel: int = channel) -> Register:
                    weights = len(shape.taps) * shape.tap_bytes
                    return loaded(weights + shape.constants.offset(name, channel))

                total = self.sums[channel]
                total = asm.new("mov", total) if total.bank == "high" else total
                (value,) = stage.finish(asm, fetch, stage.bias(asm, fetch, [total], 0))
                asm.store(value, self.out, channel * stage.output_bytes, stage.store)

    def _reduce(self) -> None:
        """Many taps that are evenly spaced run in a loop, after those that are left over."""
        taps, tap_bytes, self.sums = self.shape.taps, self.shape.tap_bytes, {}
        body = _UNROLLED_TAPS // 2
        passes = (len(taps) - 2) // body
        if len(taps) <= _UNROLLED_TAPS or len(set(np.diff(taps))) > 1:
            self.accumulate(taps, 0)
            return
        # The loop takes whole pairs of taps from the start; the rest come first, to start the sums.
        self.accumulate(taps[passes * body :], tap_bytes * passes * body)
        with self.asm.loop(passes, {self.x: taps[body], self.constants: tap_bytes * body}):
            self.accumulate(taps[:body], 0)


@functools.lru_cache(maxsize=256)
def _routine(shape: DirectShape, cpu: Cpu) -> Routine | None:
    routine = assemble(shape.signature, lambda asm: shape.writer(asm, shape).write(), cpu)
    return routine and shape.writer.completed(routine, shape)

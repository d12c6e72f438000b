"""Depthwise convolution on Thumb-1, whose signed loads are slow: the plane holds unsigned bytes."""

import functools
from dataclasses import replace
from typing import ClassVar

import numpy as np

from nnmcu.ir.graph import UINT8, Array
from nnmcu.isa.allocate import OutOfRegisters, pool
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import Location, Move
from nnmcu.isa.direct import DirectWriter
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue
from nnmcu.isa.plane import Plane, PlaneWriter


def _unsign(asm: Assembler, source: Location, target: Location) -> None:
    asm.store(asm.update("adds", asm.load(*source, "ldrb"), 128), *target, "strb")


class UnsignedPlaneWriter(PlaneWriter):
    """One tap at a time, with the sums in the registers that cannot multiply."""

    name = "MUL"
    dtype = UINT8
    offset = 128
    moves: ClassVar = {1: Move("unsigned", "Adds 128 to int8 values.", 1, 1, _unsign)}

    @classmethod
    def prepare(cls, plane: Plane, weights: Array, epilogue: Epilogue) -> tuple[Array, Epilogue]:
        bias = epilogue.constants["bias"] - cls.offset * weights.sum((1, 2))
        return weights, replace(epilogue, constants=epilogue.constants | {"bias": bias})

    def block(self, rows: range, columns: range) -> None:
        asm, plane, bias = self.asm, self.plane, self.constant("bias")
        places = [self.offsets(row, column) for row in rows for column in columns]
        if len(places) > len(pool("high", asm.cpu)):
            raise OutOfRegisters
        # If the high registers run out, the sum that is finished first gets a low one.
        started = [asm.new("mov", bias, bank="high") for _ in places]
        sums = dict(zip(places, reversed(started), strict=True))
        steps = np.multiply(plane.window.dilation, (plane.pitch_bytes, 1))
        for tap in np.ndindex(plane.window.size):
            weight = self.weight(*tap)
            for (start, _), total in sums.items():
                product = asm.load(self.x, start + int(np.dot(tap, steps)), "ldrb")
                asm.emit("muls", (product,), weight, product)
                asm.update("add", total, product)
        asm.barrier()
        fetch = self.constant if "dip" in plane.constant_names else functools.cache(self.constant)
        for (_, place), total in sums.items():
            (value,) = plane.stage.finish(asm, fetch, [asm.new("mov", total)])
            asm.store(value, self.out, place, plane.stage.store)


class Thumb1DirectWriter(DirectWriter):
    """With the sums in the registers that cannot multiply."""

    def add_product(
        self, channel: int, mnemonics: tuple[str, str], x: Register, weight: Register
    ) -> None:
        self.asm.emit("muls", (x,), weight, x)
        if total := self.sums.get(channel):
            self.asm.update("add", total, x)
        else:
            self.sums[channel] = self.asm.new("mov", x, bank="high")

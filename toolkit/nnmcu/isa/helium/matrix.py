"""Matrix microkernels on Helium.

Integers take dot products: VMLADAVA adds a vector of products to an even core register, so a tile
has eight sums. Floats have no such instruction, and multiply a vector of four channels' weights by
one input at a time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from nnmcu.ir.graph import INT8
from nnmcu.isa.assembler import Assembler, Pointer, Residency
from nnmcu.isa.helium.output import VectorStage, float_vector_epilogue, integer_epilogue
from nnmcu.isa.instructions import Bank, Lane, Register
from nnmcu.isa.layer import Epilogue, Fetch, WeightedLayer
from nnmcu.isa.microkernels import ConstantLayout, Tile, TileShapes
from nnmcu.isa.requantize import Constants
from nnmcu.isa.tile import AssembledMicrokernel, TileWriter

LANES = 4  # 32-bit values in a vector
_RESIDENT_CONSTANTS = ("multiplier", "addend")
_Vectors = dict[tuple[int, int], Register]  # by pixel, and by the first of four channels


@dataclass(frozen=True)
class VectorMicrokernel(AssembledMicrokernel):
    """What the integer and the float microkernels share."""

    loop_cycles = 24  # the sums must be cleared, and the pipes run dry at every pass

    def constant_layout(self, constants: Constants, channels: int) -> ConstantLayout:
        return ConstantLayout.of(constants, channels, LANES)

    def most_residency(self, tile: Tile) -> Residency:
        return Residency.ALL

    def overhead_cycles(self, pixels: int, channels: int, units: int) -> tuple[float, float]:
        return 6 + 8 * pixels * -(-channels // LANES), 100


@dataclass(frozen=True)
class DotBytes(VectorMicrokernel):
    """Sixteen int8 products at a time."""

    name: ClassVar[str] = "Helium int8"
    shapes: ClassVar[TileShapes] = ((2, 4), (1, 8))
    depth = 16

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return integer_epilogue(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return DotWriter(self, asm, tile)


@dataclass(frozen=True)
class DotHalves(DotBytes):
    """Eight products of int16 inputs at a time. Weights that are int8 widen as they are loaded."""

    wide_weights: bool = False

    name: ClassVar[str] = "Helium int16"
    depth = 8

    @property
    def weight_bytes(self) -> int:
        return 2 if self.wide_weights else 1


@dataclass(frozen=True)
class DotLong(DotHalves):
    """The same with 64-bit sums, each in an even and an odd register."""

    name = "Helium int16 with long sums"
    shapes = ((2, 2), (1, 4))

    def epilogue(self, layer: WeightedLayer) -> None:
        return None

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _LongWriter(self, asm, tile)


@dataclass(frozen=True)
class Floats(VectorMicrokernel):
    """Four fused multiply-adds at a time. Weights that are halves widen as they are loaded."""

    half_weights: bool = False

    name = "Helium float"
    shapes = ((2, 8), (2, 12), (2, 4), (1, 16), (1, 24), (1, 8))
    channel_multiple = LANES

    @property
    def weight_bytes(self) -> int:
        return 2 if self.half_weights else 4

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return float_vector_epilogue(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return FloatWriter(self, asm, tile)


@dataclass(frozen=True)
class FloatDots(VectorMicrokernel):
    """For fewer channels than a vector has lanes: each sum is a vector along the inputs, whose
    lanes are added at the end. The depth must be whole vectors, as garbage times 0 may be NaN."""

    name = "Helium float dot"
    shapes = ((1, 3),)
    depth = LANES

    @property
    def weight_bytes(self) -> int:
        return 4

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _FloatDotWriter(self, asm, tile)


class VectorChannelWriter(TileWriter):
    """Finishes and stores vectors of four channels."""

    def __init__(self, kernel: AssembledMicrokernel, asm: Assembler, tile: Tile) -> None:
        super().__init__(kernel, asm, tile)
        self.firsts = range(0, tile.channels, LANES)
        self.resident: dict[tuple[int, str], Register] = {}
        if tile.channels % LANES:
            asm.emit("vctp.32", (), asm.constant(tile.channels % LANES))

    def constant(self, first: int, name: str) -> Register:
        """For four channels."""
        if (first, name) in self.resident:
            return self.resident[first, name]
        offset = self.tile.constants.offset(name, first)
        if name not in self.tile.constants.shared:
            return self.asm.load(self.constants, offset, "vldrw.32")
        return self.asm.new("vdup.32", self.asm.load(self.constants, offset), bank="vector")

    def store_vectors(self, vectors: _Vectors, out: Pointer) -> None:
        tile, stage = self.tile, self.tile.stage
        mnemonic, size = (stage.store, stage.output_bytes) if stage else ("vstrw.32", 4)
        for (pixel, first), vector in vectors.items():
            offset = pixel * tile.out_pixel_stride + first * size
            self.asm.store(vector, out, offset, mnemonic, first + LANES > tile.channels)

    def by_channels(self, vectors: _Vectors) -> Iterator[tuple[Fetch, list[Register]]]:
        """For each four channels: their constants, and their vector for each pixel."""
        for first in self.firsts:
            fetch = functools.cache(functools.partial(self.constant, first))
            yield fetch, [vectors[pixel, first] for pixel in range(self.tile.pixels)]


class DotWriter(VectorChannelWriter):
    """An epilogue is a chain of slow steps that hardly need the multiplier. So each tile's is put
    off, to run among the multiplies of the next: all of it if the next has the same constants,
    and otherwise the narrowing and the stores."""

    def arguments(self) -> list[Pointer]:
        self.constants_move = any(loop.constants for loop in self.tile.loops)
        # Every even register holds a sum. Only a widening or narrowing access needs a low one.
        banks: list[Bank] = ["odd", "base", "any", "any"]
        return self.asm.arguments(False, False, True, not self.constants_move, banks=banks)

    @functools.cached_property
    def load(self) -> str:  # type: ignore[override]
        """Words reach four times as far as bytes, but must be aligned."""
        tile, layout = self.tile, self.kernel.layout
        strides = [tile.x_pixel_stride, *(loop.x for loop in tile.loops)]
        strides += [stride for _, stride in tile.reduction]
        if not layout.in_place and all(stride % 4 == 0 for stride in strides):
            return "vldrw.32"
        return "vldrb.8" if layout.dtype == INT8 else "vldrh.16"

    def write(self, unrolled_units: int) -> None:
        asm, tile = self.asm, self.tile
        if not tile.stage:
            super().write(unrolled_units)
            return
        if (
            asm.residency >= Residency.COUNTERS
            and len(self.firsts) == 1
            and not self.constants_move
        ):
            self.resident = {(0, name): self.constant(0, name) for name in _RESIDENT_CONSTANTS}
        # The first pass stores nonsense, where the second then stores the first tile.
        places = itertools.product(range(tile.pixels), self.firsts)
        self.vectors = {place: asm.new("vmov.i32", 0, bank="vector") for place in places}
        self.last_out = Pointer(asm, asm.new("mov", self.out.held(), bank="base"), spilled=False)
        super().write(unrolled_units)
        self.constants.position += tile.loops[0].constants  # it has gone past the last group's
        self.start()

    def start(self) -> int:
        """Finishes the tile before."""
        if isinstance(stage := self.tile.stage, VectorStage):
            for fetch, vectors in self.by_channels(self.vectors):
                if not self.constants_move:
                    stage.scale(self.asm, fetch, stage.bias(self.asm, fetch, vectors, 0))
                for vector in vectors:
                    stage.narrow(self.asm, fetch, [vector])
            self.store_vectors(self.vectors, self.last_out)
        return 0

    def zero(self) -> Register:
        return self.asm.constant(0, "even")

    def weight_vector(self, at: int, channel: int) -> Register:
        size = self.kernel.depth * self.kernel.weight_bytes
        return self.asm.load(
            self.weights, at + channel * size, "vldrw.32" if size == 16 else "vldrb.s16"
        )

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        kind = f"s{128 // self.kernel.depth}"
        for channel in range(self.tile.channels):
            weights = self.weight_vector(weights_at, channel)
            for pixel, x in enumerate(xs):
                if total := self.sums.get((pixel, channel)):
                    self.asm.emit(f"vmladava.{kind}", (total,), x, weights)
                else:
                    total = self.asm.new(f"vmladav.{kind}", x, weights, bank="even")
                    self.sums[pixel, channel] = total

    def store(self) -> None:
        asm, stage = self.asm, self.tile.stage
        if not isinstance(stage, VectorStage):
            super().store()
            return
        for (pixel, first), vector in self.vectors.items():
            for lane in (0, 1):
                low, high = (self.sums.get((pixel, first + lane + n)) for n in (0, 2))
                if low and high:
                    asm.emit("vmov", (Lane(vector, lane + 2), Lane(vector, lane)), low, high)
                elif low:
                    asm.emit("vmov.32", (Lane(vector, lane),), low)
        if self.constants_move:
            for fetch, vectors in self.by_channels(self.vectors):
                stage.scale(asm, fetch, stage.bias(asm, fetch, vectors, 0))
        asm.emit("mov", (self.last_out.held(),), self.out.held())
        self.last_out.position = self.out.position


class _LongWriter(DotWriter):
    sum_words = 2

    def arguments(self) -> list[Pointer]:
        return self.asm.arguments(False, False, True, True, banks=["any", "base", "any", "any"])

    def clear(self) -> None:
        for pixel in range(self.tile.pixels):
            for word in range(2 * self.tile.channels):
                self.sums[pixel, word] = self.asm.constant(0, "odd" if word % 2 else "even")

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        for channel in range(self.tile.channels):
            weights = self.weight_vector(weights_at, channel)
            for pixel, x in enumerate(xs):
                low, high = (pixel, 2 * channel), (pixel, 2 * channel + 1)
                mnemonic = "vmlaldava.s16" if low in self.sums else "vmlaldav.s16"
                if low not in self.sums:
                    self.sums[low], self.sums[high] = Register("even"), Register("odd")
                self.asm.emit(mnemonic, (self.sums[low], self.sums[high]), x, weights)


class FloatWriter(VectorChannelWriter):
    """Its `sums` are vectors, each under the first of its four channels."""

    kernel: Floats

    def arguments(self) -> list[Pointer]:
        return self.asm.arguments(False, False, False, False, banks=["low", "base", "low", "low"])

    def start(self) -> int:
        if self.tile.stage:
            for pixel in range(self.tile.pixels):
                self.sums |= {(pixel, first): self.constant(first, "bias") for first in self.firsts}
        return 0

    def clear(self) -> None:
        for pixel in range(self.tile.pixels):
            for first in self.firsts:
                self.sums[pixel, first] = self.asm.new("vmov.i32", 0, bank="vector")

    def weight_vector(self, at: int) -> Register:
        if self.kernel.half_weights:
            return self.asm.update("vcvtb.f32.f16", self.asm.load(self.weights, at, "vldrh.u32"))
        return self.asm.load(self.weights, at, "vldrw.32")

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        asm = self.asm
        for first in self.firsts:
            weights = self.weight_vector(weights_at + first * self.kernel.weight_bytes)
            for pixel, x in enumerate(xs):
                if total := self.sums.get((pixel, first)):
                    asm.emit("vfma.f32", (total,), weights, x)
                else:
                    self.sums[pixel, first] = asm.new("vmul.f32", weights, x)

    def store(self) -> None:
        if stage := self.tile.stage:
            for fetch, vectors in self.by_channels(self.sums):
                stage.finish(self.asm, fetch, vectors)
        self.store_vectors(self.sums, self.out)


class _FloatDotWriter(TileWriter):
    load = "vldrw.32"

    def zero(self) -> Register:
        return self.asm.new("vmov.i32", 0, bank="vector")

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        for channel in range(self.tile.channels):
            weights = self.asm.load(self.weights, weights_at + 4 * LANES * channel, self.load)
            if total := self.sums.get((0, channel)):
                self.asm.emit("vfma.f32", (total,), weights, xs[0])
            else:
                self.sums[0, channel] = self.asm.new("vmul.f32", weights, xs[0])

    def settle(self) -> dict[int, int]:
        asm = self.asm
        for place, total in self.sums.items():
            asm.update("vadd.f32", total, asm.new("vrev64.32", total))
            asm.update("vadd.f32", total, asm.new("vmov.32", Lane(total, 2), bank="any"))
            self.sums[place] = asm.new("vmov.32", Lane(total, 0), bank="any")
        return {}

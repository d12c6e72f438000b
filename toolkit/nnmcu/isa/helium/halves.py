"""Convolutions and dense layers in halves, with the arithmetic that `ops.half_sums` describes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnmcu.ir.graph import FLOAT16, Array
from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.copies import CopyLoop, Location, Move, write_copy
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.helium.matrix import LANES, VectorChannelWriter, VectorMicrokernel
from nnmcu.isa.helium.output import float_vector_epilogue
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import POWERS_BYTES, InputLayout, ReductionLoop, Tile
from nnmcu.isa.routine import Routine, Signature
from nnmcu.isa.tile import TileWriter

_HALF_LANES = 8
_UNROLLED_VECTORS = 8
_PEAK = Signature(
    "largest_magnitude",
    "Finds the largest magnitude of some floats.",
    ("const void *source", "void *largest"),
)
_NARROW = Signature(
    "copy_to_halves",
    "Multiplies floats by a power of two, and rounds them to halves.",
    ("const void *source", "void *target", "const void *power"),
)


@dataclass(frozen=True)
class HalfStagingRoutines:
    """See `isa.microkernels.HalfInputs`."""

    cpu: Cpu

    def peak(self, values: int) -> Routine:
        return _peak(values, self.cpu)

    def narrow(self, loops: tuple[CopyLoop, ...]) -> Routine:
        return _narrow(loops, self.cpu)


@functools.lru_cache(maxsize=256)
def _peak(values: int, cpu: Cpu) -> Routine:
    def write(asm: Assembler) -> None:
        source, target = asm.arguments(False, False)
        largest = asm.new("vmov.i32", 0, bank="vector")

        def take(offset: int) -> None:
            asm.emit("vmaxnma.f32", (largest,), asm.load(source, offset, "vldrw.32"))

        passes, rest = divmod(values, LANES * _UNROLLED_VECTORS)
        if passes:
            with asm.loop(passes, {source: 16 * _UNROLLED_VECTORS}, low_overhead=True):
                for n in range(_UNROLLED_VECTORS):
                    take(16 * n)
        for first in range(values - rest, values, LANES):
            take(4 * min(first, values - LANES))  # the last vector overlaps the one before it
        bits = asm.constant(0)
        asm.emit("vmaxv.u32", (bits,), largest)
        asm.store(bits, target, 0)

    routine = assemble(_PEAK, write, cpu)
    assert routine
    return routine


@functools.lru_cache(maxsize=256)
def _narrow(loops: tuple[CopyLoop, ...], cpu: Cpu) -> Routine:
    run = 1
    if len(loops) > 1 and loops[-1][1:] == (4, 2):
        loops, run = loops[:-1], loops[-1][0]
    whole, rest = divmod(run, LANES)

    def write(asm: Assembler) -> None:
        source, target, given = asm.arguments(False, False, False)
        power = asm.load(given, 0)

        def vector(asm: Assembler, start: Location, end: Location, partly: bool = False) -> None:
            value = Register("vector")
            address = start[0].at(start[1], "vldrw.32")
            asm.emit("vldrw.32", (value,), address=address, predicated=partly)
            asm.emit("vcvtb.f16.f32", (value,), asm.update("vmul.f32", value, power))
            asm.store(value, *end, "vstrh.32", partly)

        def write_run(asm: Assembler, start: Location, end: Location) -> None:
            if whole:
                move = Move("vector", "", 16, 8, vector)
                write_copy(asm, move, [(whole, 16, 8)], start, end, _UNROLLED_VECTORS)
            if rest:
                vector(asm, (start[0], start[1] + 16 * whole), (end[0], end[1] + 8 * whole), True)

        if rest:
            asm.emit("vctp.32", (), asm.constant(rest))
        move = Move("run", "", 4 * run, 2 * run, write_run)
        unroll = max(_UNROLLED_VECTORS // (whole + 1), 1)
        with asm.loop(None, {source: loops[0][1], target: loops[0][2]}):
            write_copy(asm, move, loops[1:], (source, 0), (target, 0), unroll)

    routine = assemble(_NARROW, write, cpu)
    assert routine
    return routine


@dataclass(frozen=True)
class Halves(VectorMicrokernel):
    """Eight fused multiply-adds at a time. `span` and `terms` are those of `HalfSums`."""

    span: int
    terms: int

    name = "Helium float16"
    shapes = ((2, 16), (2, 8), (2, 24), (1, 32), (1, 16), (1, 24), (1, 8))
    channel_multiple = _HALF_LANES

    @classmethod
    def of(cls, layer: WeightedLayer, cpu: Cpu) -> Halves:
        sums = layer.op.half_sums
        return cls(InputLayout(FLOAT16), cpu, sums.span, sums.terms)

    @property
    def weight_bytes(self) -> int:
        return 2

    def pack(self, weights: Array) -> Array:
        """Even lanes widen together, and so do odd ones, so each get four adjacent channels."""
        return weights.reshape(-1, 2, LANES).transpose(0, 2, 1)

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return float_vector_epilogue(layer)

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _HalfWriter(self, asm, tile)


class _HalfWriter(VectorChannelWriter):
    """Its `sums` are the partial ones, each under the first of its eight channels. There are no
    registers left for the totals, so those are kept where the outputs go."""

    kernel: Halves
    load = "ldrh"

    def arguments(self) -> list[Pointer]:
        return self.asm.arguments(False, False, False, False)

    def write(self, unrolled_units: int) -> None:
        self.inverse_power = self.asm.load(self.x, -POWERS_BYTES)
        self.places = list(itertools.product(self.firsts, range(self.tile.pixels)))
        super().write(unrolled_units)

    def tile_body(self, unrolled_units: int) -> None:
        self.limit = functools.cache(functools.partial(self.constant, 0))
        if self.tile.units <= self.kernel.terms:
            self._partial_sums(self.tile.reduction, 0, 0, unrolled_units)
            self._each_total(self._bias, self._add_partial, self._clamp)
            return
        self._each_total(self._bias)
        self._spans(_cut(self.tile.reduction, self.kernel.span), unrolled_units)
        if self.tile.stage and len(self.tile.constants.shared + self.tile.constants.own) > 1:
            self.asm.barrier()
            self._each_total(self._stored, self._clamp)

    def clear(self) -> None:
        for first, pixel in self.places:
            if first % _HALF_LANES == 0:
                self.sums[pixel, first] = self.asm.new("vmov.i32", 0, bank="vector")

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        for first in range(0, self.tile.channels, _HALF_LANES):
            weights = self.asm.load(self.weights, weights_at + 2 * first, "vldrw.32")
            for pixel, x in enumerate(xs):
                if total := self.sums.get((pixel, first)):
                    self.asm.emit("vfma.f16", (total,), weights, x)
                else:
                    self.sums[pixel, first] = self.asm.new("vmul.f16", weights, x)

    def _spans(self, loops: Sequence[ReductionLoop], room: int) -> None:
        """Loops over the spans, and within each over its partial sums."""
        (count, stride), inner = loops[0], loops[1:]
        inner_units = math.prod(n for n, _ in inner)
        w_stride = inner_units * self.kernel.unit_bytes(self.tile.channels)
        if count * inner_units > self.kernel.span:
            with self.asm.loop(count, {self.x: stride, self.weights: w_stride}):
                self._spans(inner, room)
            return
        steps = self.kernel.terms // inner_units
        whole, rest = divmod(count, steps)
        with self.asm.loop(whole, {self.x: steps * stride, self.weights: steps * w_stride}):
            self._flushed(((steps, stride), *inner), 0, 0, room)
        if rest:
            done = count - rest
            self._flushed(((rest, stride), *inner), done * stride, done * w_stride, room)

    def _flushed(self, loops: Sequence[ReductionLoop], x_at: int, w_at: int, room: int) -> None:
        self.asm.barrier()  # the totals that were stored last are read again
        self._partial_sums(loops, x_at, w_at, room)
        self._each_total(self._stored, self._add_partial)

    def _partial_sums(
        self, loops: Sequence[ReductionLoop], x_at: int, w_at: int, room: int
    ) -> None:
        self.sums, self._preloaded = {}, w_at
        self._reduce(loops, x_at, w_at, room)

    def _each_total(
        self,
        origin: Callable[[int, int], Register],
        *changes: Callable[[int, int, Register], None],
    ) -> None:
        """Takes each vector of totals from `origin`, changes it, and stores it."""
        for first, pixel in self.places:
            total = origin(pixel, first)
            for change in changes:
                change(pixel, first, total)
            offset = pixel * self.tile.out_pixel_stride + 4 * first
            self.asm.store(total, self.out, offset, "vstrw.32", first + LANES > self.tile.channels)

    def _bias(self, pixel: int, first: int) -> Register:
        if self.tile.stage:
            return self.constant(first, "bias")
        return self.asm.new("vmov.i32", 0, bank="vector")

    def _stored(self, pixel: int, first: int) -> Register:
        total, partly = Register("vector"), first + LANES > self.tile.channels
        address = self.out.at(pixel * self.tile.out_pixel_stride + 4 * first, "vldrw.32")
        self.asm.emit("vldrw.32", (total,), address=address, predicated=partly)
        return total

    def _add_partial(self, pixel: int, first: int, total: Register) -> None:
        lanes = "t" if first % _HALF_LANES else "b"
        partial = self.asm.new(
            f"vcvt{lanes}.f32.f16", self.sums[pixel, first - first % _HALF_LANES]
        )
        self.asm.emit("vfma.f32", (total,), partial, self.inverse_power)

    def _clamp(self, pixel: int, first: int, total: Register) -> None:
        if self.tile.stage:
            self.tile.stage.finish(self.asm, self.limit, [total])


def _cut(loops: Sequence[ReductionLoop], units: int) -> list[ReductionLoop]:
    """The same loops, with one cut in two if need be, so that some inner ones make `units`."""
    inner_units = 1
    for index in reversed(range(len(loops))):
        count, stride = loops[index]
        if inner_units < units < inner_units * count:
            within = units // inner_units
            both = (count // within, stride * within), (within, stride)
            return [*loops[:index], *both, *loops[index + 1 :]]
        inner_units *= count
    return list(loops)

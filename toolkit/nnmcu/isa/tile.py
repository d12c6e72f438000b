"""Matrix microkernels in assembly: the loops and the unrolling that all of them share."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from nnmcu.isa.assembler import Assembler, Pointer, Residency, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import NARROW_REACH, Register
from nnmcu.isa.microkernels import MatrixMicrokernel, ReductionLoop, Tile, TileLoop, UnitCost
from nnmcu.isa.routine import Routine

Sums = dict[tuple[int, int], Register]  # by pixel and channel; empty before the first step
_Loop = tuple[int, int, int]  # a count, and the bytes of inputs and of weights from pass to pass
_Taps = list[tuple[int, int]]  # units in their order, as offsets into the inputs and the weights
_LOOP_BYTES, _EPILOGUE_BYTES, _STORE_BYTES = 25, 20, 4  # roughly, the last two for each output
_PROBE_UNITS = 4
_PRELOAD_LINES = 3


@dataclass(frozen=True)
class AssembledMicrokernel(MatrixMicrokernel):
    """A subclass says what one step does, in a `TileWriter` of its own."""

    cpu: Cpu

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        raise NotImplementedError

    def most_residency(self, tile: Tile) -> Residency:
        """Where the sums take nearly all the registers, it is no use to try for more."""
        return Residency.ALL if tile.pixels * tile.channels < 8 else Residency.LEAST

    def unit_cost(self, pixels: int, channels: int) -> UnitCost | None:
        return _unit_cost(self, pixels, channels)

    def routine(self, tile: Tile, most_units: int, code_bytes: int) -> Routine | None:
        return _routine(self, tile, most_units, code_bytes)


@functools.cache
def _unit_cost(kernel: AssembledMicrokernel, pixels: int, channels: int) -> UnitCost | None:
    """Measured on two short tiles."""
    stride = kernel.layout.unit * kernel.layout.dtype.itemsize

    def probe(units: int) -> Routine | None:
        tile = Tile(pixels, channels, ((units, stride),), 32, 32, (TileLoop(None),))
        return build_tile(kernel, tile, units, Residency.LEAST)

    short, long = probe(1), probe(1 + _PROBE_UNITS)
    if short is None or long is None:
        return None
    cycles, code_bytes = long.pass_cycles - short.pass_cycles, long.code_bytes - short.code_bytes
    return UnitCost(cycles / _PROBE_UNITS, code_bytes / _PROBE_UNITS)


@functools.lru_cache(maxsize=4096)
def _routine(
    kernel: AssembledMicrokernel, tile: Tile, most_units: int, code_bytes: int
) -> Routine | None:
    cost = kernel.unit_cost(tile.pixels, tile.channels)
    if cost is None:
        return None
    each_output = _EPILOGUE_BYTES if tile.stage else _STORE_BYTES
    fixed_bytes = _LOOP_BYTES * len(tile.loops) + tile.pixels * tile.channels * each_output
    units = max(min(int((code_bytes - fixed_bytes) / cost.code_bytes), most_units), 2)
    while routine := build_tile(kernel, tile, units, kernel.most_residency(tile)):
        if routine.loop_bytes <= code_bytes or units <= 2:
            break
        units = max(units - math.ceil((routine.loop_bytes - code_bytes) / cost.code_bytes), 2)
    return routine


@functools.lru_cache(maxsize=64)  # two limits on its code often give the same unrolling
def build_tile(
    kernel: AssembledMicrokernel, tile: Tile, units: int, most: Residency
) -> Routine | None:
    """With up to `units` of its reduction unrolled."""

    def write(asm: Assembler) -> None:
        kernel.writer(asm, tile).write(units)

    return assemble(tile.signature(kernel.title), write, kernel.cpu, most)


class TileWriter:
    """Writes one routine: for each tile, `start`, then `step` for each unit, then `store`."""

    load = "ldr"  # the mnemonic for a word of inputs
    shares_inputs = False  # `multiply` leaves its inputs as they are, for another step to use
    sum_words = 1  # a longer sum takes the place of this many channels in `sums`

    def __init__(self, kernel: AssembledMicrokernel, asm: Assembler, tile: Tile) -> None:
        self.kernel, self.asm, self.tile = kernel, asm, tile
        self.x, self.weights, self.out, self.constants = self.arguments()
        self.sums: Sums = {}
        self._fetched: dict[int, Register] = {}
        self._shares = self.shares_inputs and tile.pixels == 2
        self._loaded: dict[int, Register] = {}  # the second pixel's last inputs, by their offset
        self._preloaded = 0  # the offset into the weights for which the next preload is due

    def arguments(self) -> list[Pointer]:
        return self.asm.arguments(False, False, True, True)

    def write(self, unrolled_units: int) -> None:
        with ExitStack() as loops:
            for each in self.tile.loops:
                steps = {self.x: each.x, self.weights: each.weights, self.out: each.out}
                steps[self.constants] = each.constants
                loops.enter_context(self.asm.loop(each.count, steps))
            self.tile_body(unrolled_units)

    def tile_body(self, unrolled_units: int) -> None:
        first_weight = self.start()
        self._reduce(self.tile.reduction, 0, first_weight, unrolled_units)
        self.store()

    def start(self) -> int:
        """Returns the bytes of stored weights that come before those of the first step."""
        return 0

    def step(self, x_at: int, weights_at: int) -> None:
        """Adds the products of one unit of inputs to `sums`, or starts the sums with them."""
        self.multiply(self.inputs(x_at), weights_at)

    def inputs(self, at: int) -> list[Register]:
        """One load for each pixel, unless the last step has made it for another pixel."""
        stride, xs = self.tile.x_pixel_stride, [self._loaded[at]] if at in self._loaded else []
        for n in range(len(xs), self.tile.pixels):
            xs.append(self.asm.load(self.x, at + n * stride, self.load))
        if self._shares:
            self._loaded = {at + stride: xs[1]}
        return xs

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        raise NotImplementedError

    def zero(self) -> Register:
        """A sum before any product, in the bank that a step would give it."""
        return self.asm.constant(0, "any")

    def clear(self) -> None:
        """Needed only where the reduction starts with a loop, so that no step comes first."""
        for channel in range(self.tile.channels * self.sum_words):
            for pixel in range(self.tile.pixels):
                self.sums[pixel, channel] = self.zero()

    def settle(self) -> dict[int, int]:
        """Makes each sum its own channel's. Returns how many bits up some channels' sums lie."""
        return {}

    def store(self) -> None:
        self.store_channels(range(self.tile.channels * self.sum_words), self.settle())

    def store_channels(self, channels: range, raised: dict[int, int]) -> None:
        asm, tile, stage = self.asm, self.tile, self.tile.stage
        self._fetched = {}
        for channel in channels:
            values = [self.sums[pixel, channel] for pixel in range(tile.pixels)]
            mnemonic, size = "vstr" if values[0].file == "float" else "str", 4
            if stage:
                fetch = functools.partial(self._constant, stage.load, channel, channels.stop)
                values = stage.bias(asm, fetch, values, raised.get(channel, 0))
                values = stage.finish(asm, fetch, values)
                mnemonic, size = stage.store, stage.output_bytes
            elif channel in raised:
                values = [asm.new("asr", value, raised[channel]) for value in values]
            for pixel, value in enumerate(values):
                if value.bank == "high":
                    value = asm.new("mov", value)
                asm.store(value, self.out, pixel * tile.out_pixel_stride + channel * size, mnemonic)

    def _constant(self, load: str, channel: int, stop: int, name: str) -> Register:
        layout = self.tile.constants
        offset = layout.offset(name, channel)
        # Each channel that is stored frees registers, which can then keep what channels share.
        waiting = (stop - channel) * self.tile.pixels
        if offset not in self._fetched or waiting + len(layout.shared) > 8:
            self._fetched[offset] = self.asm.load(self.constants, offset, load)
        return self._fetched[offset]

    def _preload(self, at: int) -> None:
        """Has the cache fetch each line of weights in the background, some lines before its use."""
        line_bytes = self.asm.cpu.timing.cache_line_bytes
        if not (line_bytes and self.tile.streams_weights):
            return
        while self._preloaded < at + self.kernel.unit_bytes(self.tile.channels):
            address = self.weights.at(self._preloaded + _PRELOAD_LINES * line_bytes, "pld")
            self.asm.emit("pld", address=address)
            self._preloaded += line_bytes

    def _keep_loads_short(self, at: int) -> None:
        """Where weights and code share a bus, 16-bit loads are worth moving the pointer for."""
        if self.tile.streams_weights and self.asm.cpu.timing.flash_word_cycles:
            last_word = at + self.kernel.unit_bytes(self.tile.channels) - 4
            if last_word - self.weights.position > NARROW_REACH["ldr"]:
                self.weights.move_to(at)

    def _reduce(self, loops: Sequence[ReductionLoop], x_at: int, w_at: int, room: int) -> None:
        """Unrolls up to `room` units, and loops over the rest."""
        nest: list[_Loop] = []
        w_stride = self.kernel.unit_bytes(self.tile.channels)
        for count, stride in reversed(loops):
            nest.insert(0, (count, stride, w_stride))
            w_stride *= count
        taps = [(0, 0)]
        if self._shares:
            nest, taps = _overlapping(nest, self.tile.x_pixel_stride, room)
        self._repeat(nest, taps, x_at, w_at, room // len(taps))

    def _repeat(self, loops: Sequence[_Loop], taps: _Taps, x_at: int, w_at: int, room: int) -> None:
        """The same for a few units, the `taps`, at each place, which is what `room` counts."""
        if not loops:
            self._loaded = {}
            for x_offset, w_offset in taps:
                self._preload(w_at + w_offset)
                self._keep_loads_short(w_at + w_offset)
                self.step(x_at + x_offset, w_at + w_offset)
            return
        (count, stride, w_stride), inner = loops[0], loops[1:]
        head, body = _split(count, room // math.prod(loop[0] for loop in inner), not self.sums)
        if head == 0 and not self.sums:
            self.clear()
        for index in range(head):
            self._repeat(inner, taps, x_at + index * stride, w_at + index * w_stride, room)
        if head < count:
            x_at, w_at = x_at + head * stride, w_at + head * w_stride
            steps = {self.x: body * stride, self.weights: body * w_stride}
            with self.asm.loop((count - head) // body, steps):
                self._preloaded = w_at
                for index in range(body):
                    self._repeat(inner, taps, x_at + index * stride, w_at + index * w_stride, room)


def _overlapping(loops: list[_Loop], pixel_stride: int, room: int) -> tuple[list[_Loop], _Taps]:
    """Where the windows of two pixels overlap, a later unit of the first is a unit of the second.

    Such units are taken out of their loop to follow one another, so that one load serves both.
    """
    for n, (count, stride, w_stride) in enumerate(loops):
        lag, rest = divmod(pixel_stride, stride)
        places = math.gcd(lag, count)
        if not rest and 0 < lag < count <= room * places:
            units = sorted(range(0, count, places), key=lambda unit: unit % lag)
            taps = [(unit * stride, unit * w_stride) for unit in units]
            return [*loops[:n], (places, stride, w_stride), *loops[n + 1 :]], taps
    return loops, [(0, 0)]


def _split(count: int, room: int, starts: bool) -> tuple[int, int]:
    """How many to unroll before a loop, and how many in each of its passes, within `room`."""
    if count <= room:
        return count, 0
    if room <= 1:
        return 0, 1
    choices = [(count % body, body) for body in range(1, room + 1) if count % body + body <= room]
    if starts:  # a step before the loop starts the sums, which saves clearing them
        choices += [(body, body) for body in range(1, room // 2 + 1) if count % body == 0]

    def overhead(choice: tuple[int, int]) -> int:
        head, body = choice
        passes = (count - head) // body
        return passes + 1 if starts and head == 0 else passes

    return min(choices, key=overhead)

"""The matrix tile: a few pixels by a few channels, held in registers while the inputs go by."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.encode import Routine
from nnmcu.isa.forms import Columns, Form
from nnmcu.isa.instructions import Address, Register
from nnmcu.isa.macs import Crossed, Mac, Sums

Level = tuple[int, int]  # a count, and the bytes from each to the next


@dataclass(frozen=True)
class Walk:
    """A loop over tiles, with the bytes by which each pointer moves."""

    count: int | None  # None: given at run time
    x: int = 0
    out: int = 0
    w: int = 0
    constants: int = 0


@dataclass(frozen=True)
class ConstantLayout:
    """For each group of channels: the columns that its channels share, then each one's own."""

    shared: tuple[str, ...] = ()
    own: tuple[str, ...] = ()

    @staticmethod
    def of(columns: Columns, channels: int) -> ConstantLayout:
        def is_shared(values: Array) -> bool:
            return np.array_equal(values, values[np.arange(len(values)) // channels * channels])

        shared = tuple(name for name, values in columns.items() if is_shared(values))
        return ConstantLayout(shared, tuple(name for name in columns if name not in shared))

    def offset(self, name: str, channel: int) -> int:
        if name in self.shared:
            return 4 * self.shared.index(name)
        return self.nbytes(channel) + 4 * self.own.index(name)

    def nbytes(self, channels: int) -> int:
        return 4 * (len(self.shared) + channels * len(self.own))

    def pack(self, columns: Columns, group: range) -> list[int]:
        shared = [columns[name][group.start] for name in self.shared]
        return shared + [columns[name][channel] for channel in group for name in self.own]


@dataclass(frozen=True)
class Tile:
    """`void tile(x, weights, out, constants, count)`. Without a form, it stores raw sums."""

    pixels: int
    channels: int
    reduction: tuple[Level, ...]  # where a pixel's units of input lie; the last level is dense
    partner: tuple[int, int]  # the bytes from one pixel to the next, in x and in out
    walks: tuple[Walk, ...]
    narrow_input: bool = False  # x is int8 as it lies in its tensor
    form: Form | None = None
    layout: ConstantLayout = ConstantLayout()

    def weight_bytes(self, mac: Mac) -> int:
        """For one group of channels."""
        return mac.header_bytes(self.channels) + self.units * self.unit_weight_bytes(mac)

    def unit_weight_bytes(self, mac: Mac) -> int:
        return mac.step_bytes(self.channels) * (4 // mac.depth if self.narrow_input else 1)

    @property
    def units(self) -> int:
        """How many times it reads its inputs: a word of them, or two for a step that takes four."""
        return math.prod(count for count, _ in self.reduction)


@dataclass(frozen=True)
class UnitCost:
    """Of one unit of a tile's inputs."""

    cycles: float
    code_bytes: float


@functools.cache
def unit_cost(mac: Mac, pixels: int, channels: int, narrow_input: bool) -> UnitCost | None:
    """Measured on two short tiles. None if the core lacks the registers."""
    stride = 8 if mac.depth == 4 and not narrow_input else 4

    def probe(units: int) -> Routine | None:
        tile = Tile(pixels, channels, ((units, stride),), (32, 32), (Walk(None),), narrow_input)
        return _build(tile, mac, units, 0)

    short, long = probe(1), probe(5)
    if short is None or long is None:
        return None
    return UnitCost(
        (long.pass_cycles - short.pass_cycles) / 4, (long.code_bytes - short.code_bytes) / 4
    )


@functools.lru_cache(maxsize=4096)
def tile_routine(tile: Tile, mac: Mac, most_units: int, code_bytes: int) -> Routine | None:
    """Unrolled up to `most_units`, as far as fits `code_bytes`."""
    cost = unit_cost(mac, tile.pixels, tile.channels, tile.narrow_input)
    if cost is None:
        return None
    outputs = tile.pixels * tile.channels
    fixed_bytes = 25 * len(tile.walks) + outputs * (20 if tile.form else 4)
    units = max(min(int((code_bytes - fixed_bytes) / cost.code_bytes), most_units), 2)
    comfort = 2 if outputs < 8 or mac.depth == 1 else 0
    while routine := _build(tile, mac, units, comfort):
        if routine.loop_bytes <= code_bytes or units <= 2:
            break
        units = max(units - math.ceil((routine.loop_bytes - code_bytes) / cost.code_bytes), 2)
    return routine


def _build(tile: Tile, mac: Mac, units: int, most_comfort: int) -> Routine | None:
    return assemble(
        lambda asm: _TileWriter(asm, tile, mac, units).write(), mac.thumb2, most_comfort
    )


class _TileWriter:
    def __init__(self, asm: Assembler, tile: Tile, mac: Mac, unrolled_units: int) -> None:
        self.asm, self.tile, self.mac, self.unrolled_units = asm, tile, mac, unrolled_units
        self.x, self.w, self.out, self.constants = asm.arguments(False, False, True, True)
        self.weights_per_unit = tile.unit_weight_bytes(mac)
        self.sums: Sums = {}
        self.loaded: dict[int, Register] = {}

    def write(self) -> None:
        shared = self.asm.slot()
        if isinstance(self.mac, Crossed):
            self._sum_crossed_inputs(shared)
        with ExitStack() as loops:
            for walk in self.tile.walks:
                steps = {self.x: walk.x, self.w: walk.w, self.out: walk.out}
                loops.enter_context(
                    self.asm.loop(walk.count, steps | {self.constants: walk.constants})
                )
            self._start(shared)
            self._reduce(self.tile.reduction, 0, self.mac.header_bytes(self.tile.channels))
            self._store()

    def _sum_crossed_inputs(self, slot: Address) -> None:
        ((count, stride),), total = self.tile.reduction, self.asm.new("movw", 0)
        body = next(n for n in (4, 3, 2, 1) if count % n == 0)
        with self.asm.loop(count // body, {self.x: body * stride}):
            for n in range(body):
                self.asm.emit("smlad", (total,), *self._inputs(n * stride), total)
        self.asm.emit("str", (), total, address=slot)
        self.x.move_to(0)

    def _start(self, shared: Address) -> None:
        if isinstance(self.mac, Crossed):
            self.sums = self.mac.start(self.asm, self.asm.fetch(shared), self.w, self.tile.channels)

    def _inputs(self, at: int) -> list[Register]:
        """Four inputs of the one pixel, as two words."""
        if not self.tile.narrow_input:
            return [self.asm.load(self.x, at + n) for n in (0, 4)]
        word = self.asm.load(self.x, at)
        return [self.asm.new("sxtb16", word, *turn, bank="low") for turn in ((), ("ror #8",))]

    def _reduce(self, levels: Sequence[Level], x_at: int, w_at: int) -> None:
        """Unrolls what fits, and loops over the rest."""
        if not levels:
            self._unit(x_at, w_at)
            return
        (count, stride), inner = levels[0], levels[1:]
        inner_units = math.prod(n for n, _ in inner)
        head, body = _split(count, self.unrolled_units // inner_units, not self.sums)
        if head == 0 and not self.sums:
            self._clear()
        w_stride = inner_units * self.weights_per_unit
        for index in range(head):
            self._reduce(inner, x_at + index * stride, w_at + index * w_stride)
        if head < count:
            x_at, w_at = x_at + head * stride, w_at + head * w_stride
            steps = {self.x: body * stride, self.w: body * w_stride}
            with self.asm.loop((count - head) // body, steps):
                for index in range(body):
                    self._reduce(inner, x_at + index * stride, w_at + index * w_stride)

    def _clear(self) -> None:
        """Zeroes the sums, in registers of the kind that the first step would have made."""
        probe = _TileWriter(Assembler(self.asm.thumb2), self.tile, self.mac, 1)
        probe._unit(0, 0)
        for key, register in probe.sums.items():
            zero = self.asm.constant(0)
            moves = {"float": "vmov", "high": "mov"}
            if register.bank in moves:
                zero = self.asm.new(moves[register.bank], zero, bank=register.bank)
            zero.bank = register.bank
            self.sums[key] = zero

    def _unit(self, x_at: int, w_at: int) -> None:
        asm, tile = self.asm, self.tile
        if self.mac.depth == 4:
            self.mac.step(asm, self.sums, self._inputs(x_at), self.w, w_at, tile.channels)
            return
        load = "vldr" if self.mac.depth == 1 else "ldr"
        xs = [asm.load(self.x, x_at + n * tile.partner[0], load) for n in range(tile.pixels)]
        if tile.narrow_input:
            evens = [asm.new("sxtb16", x, bank="low") for x in xs]
            self.mac.step(asm, self.sums, evens, self.w, w_at, tile.channels)
            xs = [asm.new("sxtb16", x, "ror #8", bank="low") for x in xs]
            w_at += self.weights_per_unit // 2
        self.mac.step(asm, self.sums, xs, self.w, w_at, tile.channels)

    def _store(self) -> None:
        asm, tile, form = self.asm, self.tile, self.tile.form
        raised = self.mac.settle(asm, self.sums)
        for channel in range(tile.channels):
            values = [self.sums[pixel, channel] for pixel in range(tile.pixels)]
            if form:
                column = functools.partial(self._constant, form.load, channel)
                values = form.bias(asm, column, values, raised.get(channel, 0))
                values = form.finish(asm, column, values)
            elif channel in raised:
                values = [asm.new("asr", value, raised[channel]) for value in values]
            for pixel, value in enumerate(values):
                name, size = form.store if form else ("vstr" if value.bank == "float" else "str", 4)
                if value.bank == "high":
                    value = asm.new("mov", value)
                asm.store(value, self.out, pixel * tile.partner[1] + channel * size, name)

    def _constant(self, load: str, channel: int, name: str) -> Register:
        offset = self.tile.layout.offset(name, channel)
        # Each channel that is stored frees registers, which can then keep what channels share.
        waiting = (self.tile.channels - channel) * self.tile.pixels
        if offset not in self.loaded or waiting + len(self.tile.layout.shared) > 8:
            self.loaded[offset] = self.asm.load(self.constants, offset, load)
        return self.loaded[offset]


def _split(count: int, room: int, starts: bool) -> tuple[int, int]:
    """How many to unroll before a loop, and how many in each of its passes, within `room`."""
    if count <= room:
        return count, 0
    if room <= 1:
        return 0, 1
    choices = [(count % body, body) for body in range(1, room + 1) if count % body + body <= room]
    if starts:  # a step before the loop starts the sums, which saves clearing them
        choices += [(body, body) for body in range(1, room // 2 + 1) if count % body == 0]
    return min(choices, key=lambda c: (count - c[0]) // c[1] + (starts and c[0] == 0))

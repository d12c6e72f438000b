"""Convolution and dense layers, for every core and number type.

    for each band of output rows:
        stage the input rows that it needs
        for each group of channels:
            bring the group's weights to RAM, unless they are as fast where they are
            run the tile over the band's pixels
            finish the sums in C, unless the tile has done so

A layer with a single pixel runs the tile over the groups instead.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_type, plus, times
from nnmcu.ir.graph import INT32, Node
from nnmcu.isa.copies import copy_routine
from nnmcu.isa.finish import finish_routine
from nnmcu.isa.macs import Mac, Paired, macs_for
from nnmcu.isa.portable import Portable
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Function, Kernel, Setting, Setup, aligned, refill_cycles_per_byte
from nnmcu.kernels.staging import Geometry, Staging
from nnmcu.kernels.tiling import DRIVER_BYTES, Home, Part, Tiling, best_tilings
from nnmcu.ops import Weighted

_Finish = Callable[[str, int], None]  # writes the code for a first channel, and a count of them
_SUMS_AT_ONCE = 32
_CYCLES_TO_FINISH_IN_C = 20


def matrix_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, source = node.op, node.inputs[0]
    assert isinstance(op, Weighted)
    geometry, finishing = Geometry.of(node), Finishing(node, op, setting.machine)
    macs: list[Mac] = []
    if finishing.sum_type.itemsize == 4 and source.dtype.kind != "u":
        macs = macs_for(setting.machine, op.matrix, source.dtype.itemsize)
    for copied in (True, False)[: 1 + (geometry.is_flat and not setting.is_band)]:
        x_type = Staging(geometry, source, Mac(), setting.machine, copied).dtype
        plain = Portable(x_type=x_type, weight_type=op.weights.dtype, sum_type=finishing.sum_type)
        tuned = macs if copied or setting.machine.instruction_set == "v7em" else []
        for usable in (tuned, [plain]):
            stagings = [Staging(geometry, source, mac, setting.machine, copied) for mac in usable]
            if tilings := best_tilings(stagings, finishing, setting):
                break
        for tiling in tilings:
            for rows, home in itertools.product(tiling.band_heights(), tiling.homes()):
                yield _Schedule(tiling, tiling.staging, finishing, rows, home).kernel()


@dataclass(frozen=True, eq=False)
class _Schedule:
    tiling: Tiling
    staging: Staging
    finishing: Finishing
    rows: int  # of output in a band
    home: Home

    def kernel(self) -> Kernel:
        tiling, staging, geometry = self.tiling, self.staging, self.staging.geometry
        overlap = geometry.overlap(staging.source, self.finishing.node.output, self.rows)
        return Kernel(
            f"{tiling.mac.name}, {tiling.pixels}x{tiling.parts[0].channels.step} tiles",
            geometry.batch * sum(n * self._band_cycles(rows) for rows, n in self._bands.items()),
            self._write,
            sum(self._scratch),
            [overlap] * staging.copied,
            self._setup() if self.home == "layer" else None,
            overread_bytes=4 * (not staging.copied and geometry.depth % staging.unit != 0),
            code_bytes=self._code_bytes,
        )

    @property
    def _bands(self) -> dict[int, int]:
        """How many there are of each height."""
        whole, rest = divmod(self.staging.geometry.output[0], self.rows)
        return {self.rows: whole, rest: 1} if rest else {self.rows: whole}

    @property
    def _code_bytes(self) -> int:
        return sum(part.routine.code_bytes for part in self.tiling.parts)

    def _groups_at_once(self, part: Part) -> int:
        if not self.tiling.single_pixel:
            return 1
        most = len(part.channels) if self.tiling.solved else _SUMS_AT_ONCE // part.channels.step
        return max(n for n in range(1, most + 1) if len(part.channels) % n == 0)

    @functools.cached_property
    def _scratch(self) -> tuple[int, int, int]:
        """The bytes of the band, of a group's weights, and of raw sums."""
        tiling, pixels = self.tiling, self.rows * self.staging.geometry.output[1]
        channels = max(self._groups_at_once(part) * part.channels.step for part in tiling.parts)
        return (
            self.staging.nbytes(self.rows),
            aligned(tiling.group_bytes(tiling.parts[0].tile), 16) * (self.home == "group"),
            0 if tiling.solved else pixels * channels * self.finishing.sum_type.itemsize,
        )

    def _setup(self) -> Setup:
        tiling = self.tiling
        nbytes = sum(len(part.channels) * tiling.group_bytes(part.tile) for part in tiling.parts)

        def write(f: Function) -> None:
            self._write_fetch(f, "out0", f.constant("weights", tiling.packed_weights()), nbytes)

        return Setup(Kernel("weights to RAM", self._fetch_cycles(nbytes), write), nbytes)

    def _fetch_cycles(self, nbytes: int) -> float:
        wait = self.staging.machine.flash_wait_cycles_per_byte
        return 40 + nbytes * (
            2.5 + wait / 2 if isinstance(self.tiling.mac, Paired) else 0.65 + wait
        )

    def _band_cycles(self, rows: int) -> float:
        refill = (DRIVER_BYTES + self._code_bytes) * refill_cycles_per_byte(self.staging.machine)
        groups = (len(part.channels) * self._group_cycles(part, rows) for part in self.tiling.parts)
        return self.staging.cycles(rows) + refill + sum(groups)

    def _group_cycles(self, part: Part, rows: int) -> float:
        tiling, machine, width = self.tiling, self.staging.machine, self.staging.geometry.output[1]
        passes, calls = (-(-rows // 2), 1 + rows % 2) if tiling.pairs_rows else (rows, 1)
        cycles = part.routine.pass_cycles * passes
        cycles += part.routine.call_cycles * calls / self._groups_at_once(part)
        if not tiling.solved:
            cycles += _CYCLES_TO_FINISH_IN_C * rows * width * part.tile.channels
        weights, from_flash = (
            tiling.group_bytes(part.tile),
            part.tile.layout.nbytes(part.tile.channels),
        )
        if self.home == "group":
            cycles += self._fetch_cycles(weights)
        elif self.home == "flash":
            cached = weights + from_flash + 16 <= machine.data_cache_bytes
            from_flash += weights * (1 if cached else -(-rows * width // tiling.pixels))
        return cycles + from_flash * machine.flash_wait_cycles_per_byte

    def _write_fetch(self, f: Function, target: str, source: str, nbytes: int) -> None:
        if isinstance(self.tiling.mac, Paired):
            pairs = math.gcd(nbytes // 4, 4)
            levels = (0, 2 * pairs, 4 * pairs), (pairs, 2, 4)
            routine = copy_routine("pair", levels, self.staging.machine.has_thumb2)
            f.call(routine, source, target, nbytes // 4 // pairs)
        elif self.staging.machine.has_thumb2 and nbytes % 32 == 0 and self.home == "group":
            f.call(copy_routine("word", ((0, 32, 32), (8, 4, 4))), source, target, nbytes // 32)
        else:
            f(f"nn_copy({target}, {source}, {nbytes});")

    def _write(self, f: Function) -> None:
        tiling, staging, output = self.tiling, self.staging, self.finishing.node.output
        geometry, height = staging.geometry, staging.geometry.output[0]
        if self.home != "layer":
            weights = f.constant("weights", tiling.packed_weights())
            f(f"const uint8_t *const stored = (const void *){weights};")
        finish = None
        if tiling.solved:
            table = f.constant("table", tiling.packed_constants())
            f(f"const {c_type(self.finishing.sum_type)} *const constants = {table};")
        else:
            f.carve("sums", self.finishing.sum_type, sum(self._scratch[:2]))
            finish = self._finisher(f)
        with (
            f.loops("image", [geometry.batch]) as (image,),
            f.loop("row", height, step=self.rows) as row,
        ):
            last = f"nn_min({height} - row, {self.rows})"
            f(f"NN_VALUE int rows = {last if height % self.rows else self.rows};")
            source = plus("in0", times(image, staging.source.size // geometry.batch))
            if staging.copied:
                f.carve("band", staging.dtype, 0)
                staging.write(f, source, row, "rows", self.rows)
            else:
                start = plus(source, times(row, geometry.depth))
                f(f"const {c_type(staging.dtype)} *band = {start};")
            per_image = output.size // geometry.batch
            at = plus("out0", times(image, per_image), times(row, per_image // height))
            f(f"{c_type(output.dtype)} *const out = {at};")
            for part in tiling.parts:
                with f.loop("group", len(part.channels), step=self._groups_at_once(part)) as group:
                    self._write_groups(f, part, group, finish)

    def _write_weights(self, f: Function, part: Part, group: str) -> str:
        """Where the tile finds a group's weights."""
        ready, stored = self.tiling.group_bytes(part.tile), self.tiling.stored_bytes(part.tile)
        if self.home == "layer":
            return plus("prepared", times(group, ready), part.weights_at * ready // stored)
        source, copy = (
            plus("stored", times(group, stored), part.weights_at),
            plus("scratch", self._scratch[0]),
        )
        if self.home == "flash":
            return source
        self._write_fetch(f, copy, source, ready)
        return copy

    def _write_groups(self, f: Function, part: Part, group: str, finish: _Finish | None) -> None:
        tiling, tile, at_once = self.tiling, part.tile, self._groups_at_once(part)
        weights, channel = (
            self._write_weights(f, part, group),
            plus(times(group, tile.channels), part.channels.start),
        )
        out, constants = "sums", "0"
        if tiling.solved:
            words = times(group, tile.layout.nbytes(tile.channels) // 4)
            out, constants = plus("out", channel), plus("constants", words, part.constants_at // 4)
        count = at_once if tiling.single_pixel else "rows / 2" if tiling.pairs_rows else "rows"
        f.call(part.routine, "band", weights, out, constants, count)
        if tiling.pairs_rows and any(rows % 2 for rows in self._bands):
            with f.block("if (rows % 2)"):
                x = f"band + (rows - 2) * {tile.partner[0] // self.staging.dtype.itemsize}"
                y = f"{out} + (rows - 2) * {tile.partner[1] // tiling.output_bytes}"
                f.call(part.routine, x, weights, y, constants, 1)
        if finish:
            finish(channel, at_once * tile.channels)

    def _finisher(self, f: Function) -> _Finish:
        """Declares the constants that turn the band's raw `sums` into outputs."""
        finishing, stride = self.finishing, self.finishing.op.channels
        pixels = 1 if self.tiling.single_pixel else times("rows", self.staging.geometry.output[1])
        if finishing.split and not (self.tiling.single_pixel or finishing.is_shift):
            form, columns = finishing.split
            table = f.constant("finish", np.column_stack([*columns.values()]).astype(INT32))

            def in_assembly(first: str, channels: int) -> None:
                routine = finish_routine(form, tuple(columns), 4 * channels, stride)
                with f.loop("c", channels) as c:
                    own = f"{table} + ({plus(first, c)}) * {len(columns)}"
                    f.call(routine, plus("sums", c), plus("out", first, c), own, pixels)

            return in_assembly
        load = finishing.in_c(f)

        def in_c(first: str, channels: int) -> None:
            with f.loop("c", channels) as c:
                value = load(plus(first, c))
                with f.loop("pixel", pixels) as pixel:
                    total = f"sums[{plus(times(pixel, channels), c)}]"
                    f(f"const {c_type(finishing.sum_type)} sum = {total};")
                    f(f"out[{plus(times(pixel, stride), first, c)}] = {value};")

        return in_c

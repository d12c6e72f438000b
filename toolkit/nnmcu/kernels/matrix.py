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
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import INT32, Node
from nnmcu.isa.copies import copy_routine
from nnmcu.isa.ctext import c_type, plus, times
from nnmcu.isa.macs import Mac, Paired, macs_for
from nnmcu.isa.portable import Portable
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Function, Kernel, Setup, aligned, refill_cycles_per_byte
from nnmcu.kernels.staging import Geometry, Staging
from nnmcu.kernels.tiling import DRIVER_BYTES, Home, Part, Tiling, best_tilings
from nnmcu.machine import Machine
from nnmcu.ops import Weighted

_SUMS_AT_ONCE = 32


def matrix_kernels(node: Node, machine: Machine, repeats: int) -> Iterator[Kernel]:
    op, source = node.op, node.inputs[0]
    assert isinstance(op, Weighted)
    geometry, finishing = Geometry.of(node), Finishing(node, op, machine)
    macs: list[Mac] = []
    if finishing.sum_type.itemsize == 4 and source.dtype.kind != "u":
        macs = macs_for(machine, op.matrix, source.dtype.itemsize)
    for copied in (True, False)[: 1 + geometry.is_flat]:
        x_type = Staging(geometry, source, Mac(), machine, copied).dtype
        portable = Portable(
            x_type=x_type, weight_type=op.weights.dtype, sum_type=finishing.sum_type
        )
        tuned = macs if copied or machine.instruction_set == "v7em" else []
        for usable in (tuned, [portable]):
            stagings = [Staging(geometry, source, mac, machine, copied) for mac in usable]
            if tilings := best_tilings(stagings, finishing, repeats):
                break
        for tiling in tilings:
            for rows, home in itertools.product(tiling.band_heights(), tiling.homes()):
                yield _Schedule(tiling, rows, home).kernel()


@dataclass(frozen=True, eq=False)
class _Schedule:
    tiling: Tiling
    rows: int  # of output in a band
    home: Home

    @property
    def bands(self) -> list[range]:
        height = self.tiling.staging.geometry.output[0]
        return [range(row, min(row + self.rows, height)) for row in range(0, height, self.rows)]

    def _groups_at_once(self, part: Part) -> int:
        if not self.tiling.single_pixel:
            return 1
        most = len(part.channels) if self.tiling.solved else _SUMS_AT_ONCE // part.channels.step
        return max(n for n in range(1, most + 1) if len(part.channels) % n == 0)

    @property
    def _scratch(self) -> tuple[int, int, int]:
        """The bytes of the band, of a group's weights, and of raw sums."""
        tiling, first = self.tiling, self.tiling.parts[0]
        pixels = self.rows * tiling.staging.geometry.output[1]
        sums = (
            max(self._groups_at_once(part) * part.channels.step for part in tiling.parts) * pixels
        )
        return (
            tiling.staging.nbytes(self.rows),
            aligned(tiling.group_bytes(first.tile), 16) * (self.home == "group"),
            0 if tiling.solved else sums * tiling.finishing.sum_type.itemsize,
        )

    def kernel(self) -> Kernel:
        tiling, staging = self.tiling, self.tiling.staging
        output, setup = tiling.finishing.node.output, None
        if self.home == "layer":
            nbytes = sum(len(p.channels) * tiling.group_bytes(p.tile) for p in tiling.parts)
            fill = functools.partial(self._write_setup, nbytes)
            setup = Setup(
                Kernel("weights to RAM", self._fetch_cycles(nbytes), fill), aligned(nbytes, 16)
            )
        return Kernel(
            f"{tiling.mac.name}, {tiling.pixels}x{tiling.parts[0].channels.step} tiles",
            self._cycles(),
            self._write,
            sum(self._scratch),
            [staging.geometry.overlap(staging.source, output, self.rows)] * staging.copied,
            setup,
            overread_bytes=4 * (not staging.copied and staging.geometry.depth % staging.unit != 0),
            code_bytes=sum(part.routine.code_bytes for part in tiling.parts),
        )

    def _fetch_cycles(self, nbytes: int) -> float:
        wait = self.tiling.staging.machine.flash_wait_cycles_per_byte
        return 40 + nbytes * (2.5 if isinstance(self.tiling.mac, Paired) else 0.65 + wait)

    def _cycles(self) -> float:
        tiling, staging = self.tiling, self.tiling.staging
        machine, width = staging.machine, staging.geometry.output[1]
        wait = machine.flash_wait_cycles_per_byte

        @functools.cache
        def band_cycles(rows: int) -> float:
            code_bytes = DRIVER_BYTES + sum(part.routine.code_bytes for part in tiling.parts)
            total = staging.cycles(rows) + code_bytes * refill_cycles_per_byte(machine)
            lines = -(-rows // 2) if tiling.pairs_rows else rows
            tiles = lines * (width if tiling.pairs_rows else width // tiling.pixels)
            for part in tiling.parts:
                nbytes, groups = tiling.group_bytes(part.tile), len(part.channels)
                each = part.routine.pass_cycles * lines + wait * part.tile.layout.nbytes(
                    part.tile.channels
                )
                each += (
                    part.routine.call_cycles
                    * (1 + (tiling.pairs_rows and rows % 2))
                    / self._groups_at_once(part)
                )
                if self.home == "group":
                    each += self._fetch_cycles(nbytes)
                elif self.home == "flash":
                    cached = (
                        nbytes + part.tile.layout.nbytes(part.tile.channels) + 16
                        <= machine.data_cache_bytes
                    )
                    each += wait * nbytes * (1 if cached else tiles)
                total += groups * (
                    each + (not tiling.solved) * 18 * rows * width * part.tile.channels
                )
            return total

        return staging.geometry.batch * sum(band_cycles(len(band)) for band in self.bands)

    def _write_setup(self, nbytes: int, f: Function) -> None:
        self._write_fetch(f, "out0", f.constant("weights", self.tiling.packed_weights()), nbytes)

    def _write_fetch(self, f: Function, target: str, source: str, nbytes: int) -> None:
        if isinstance(self.tiling.mac, Paired):
            f(f"nn_pair_weights({target}, {source}, {nbytes // 4});")
        elif self.tiling.staging.machine.has_thumb2 and nbytes % 32 == 0 and self.home == "group":
            f.call(copy_routine("word", ((0, 32, 32), (8, 4, 4))), source, target, nbytes // 32)
        else:
            f(f"nn_copy({target}, {source}, {nbytes});")

    def _write(self, f: Function) -> None:
        tiling, staging = self.tiling, self.tiling.staging
        g, output = staging.geometry, tiling.finishing.node.output
        (height, _), (band_bytes, weight_bytes, _) = g.output, self._scratch
        if staging.copied:
            f.carve("band", staging.dtype, 0)
        if self.home != "layer":
            f(
                f"const uint8_t *const stored = (const void *){f.constant('weights', tiling.packed_weights())};"
            )
        load_finish = None
        if tiling.solved:
            layout, columns = tiling.parts[0].tile.layout, tiling.solved[1]
            values = [n for group in tiling.groups() for n in layout.pack(columns, group)]
            table = f.constant(
                "table", np.array(values).astype(INT32).view(tiling.finishing.sum_type)
            )
            f(f"const {c_type(tiling.finishing.sum_type)} *const constants = {table};")
        else:
            f.carve("sums", tiling.finishing.sum_type, band_bytes + weight_bytes)
            load_finish = tiling.finishing.in_c(f)
        with f.loops("image", [g.batch]) as (image,), f.loop("row", height, step=self.rows) as row:
            last = f"nn_min({height} - row, {self.rows})"
            f(f"NN_VALUE int rows = {last if height % self.rows else self.rows};")
            source = plus("in0", times(image, staging.source.size // g.batch))
            if staging.copied:
                staging.write(f, source, row, "rows", self.rows)
            else:
                f(f"const {c_type(staging.dtype)} *band = {plus(source, times(row, g.depth))};")
            per_image = output.size // g.batch
            at = plus("out0", times(image, per_image), times(row, per_image // height))
            f(f"{c_type(output.dtype)} *const out = {at};")
            for part in tiling.parts:
                self._write_part(f, part, load_finish)

    def _write_part(
        self, f: Function, part: Part, load_finish: Callable[[str], str] | None
    ) -> None:
        tiling, tile, at_once = self.tiling, part.tile, self._groups_at_once(part)
        with f.loop("group", len(part.channels), step=at_once) as group:
            channel = plus(times(group, tile.channels), part.channels.start)
            weights = plus("stored", times(group, tiling.stored_bytes(tile)), part.weights_at)
            if self.home == "group":
                self._write_fetch(
                    f, f"scratch + {self._scratch[0]}", weights, tiling.group_bytes(tile)
                )
                weights = f"scratch + {self._scratch[0]}"
            elif self.home == "layer":
                start = part.weights_at * tiling.group_bytes(tile) // tiling.stored_bytes(tile)
                weights = plus("prepared", times(group, tiling.group_bytes(tile)), start)
            out, constants, out_size = "sums", "0", tiling.finishing.sum_type.itemsize
            if tiling.solved:
                words = times(group, tile.layout.nbytes(tile.channels) // 4)
                out, constants = (
                    plus("out", channel),
                    plus("constants", words, part.constants_at // 4),
                )
                out_size = tiling.finishing.node.output.dtype.itemsize
            count = at_once if tiling.single_pixel else "rows / 2" if tiling.pairs_rows else "rows"
            f.call(part.routine, "band", weights, out, constants, count)
            if tiling.pairs_rows and any(len(band) % 2 for band in self.bands):
                x = f"band + (rows - 2) * {tile.partner[0] // tiling.staging.dtype.itemsize}"
                with f.block("if (rows % 2)"):
                    y = f"{out} + (rows - 2) * {tile.partner[1] // out_size}"
                    f.call(part.routine, x, weights, y, constants, 1)
            if load_finish:
                self._write_finish(f, load_finish, channel, at_once * tile.channels)

    def _write_finish(
        self, f: Function, load: Callable[[str], str], first: str, channels: int
    ) -> None:
        finishing, width = self.tiling.finishing, self.tiling.staging.geometry.output[1]
        with f.loop("c", channels) as c:
            value = load(plus(first, c))
            with f.loop("pixel", 1 if self.tiling.single_pixel else times("rows", width)) as pixel:
                f(
                    f"const {c_type(finishing.sum_type)} sum = sums[{plus(times(pixel, channels), c)}];"
                )
                f(f"out[{plus(times(pixel, finishing.op.channels), first, c)}] = {value};")

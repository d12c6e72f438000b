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
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from nnmcu.ir.graph import INT32, Array, Node
from nnmcu.isa.copies import copy_routine
from nnmcu.isa.ctext import c_type, plus, times
from nnmcu.isa.encode import CODE_CACHE_BYTES, Routine
from nnmcu.isa.macs import Mac, Paired, Single, macs_for
from nnmcu.isa.portable import Portable, portable_routine
from nnmcu.isa.requantize import Columns, Form
from nnmcu.isa.tile import ConstantLayout, Tile, Walk, tile_routine
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setup, aligned
from nnmcu.kernels.staging import Geometry, Staging
from nnmcu.machine import Machine
from nnmcu.ops import Weighted

Home = Literal["flash", "group", "layer"]  # where the tile reads its weights
_DRIVER_BYTES = 200  # the code that runs between two calls of a tile, and shares its cache
_SUMS_AT_ONCE = 32


def matrix_kernels(node: Node, machine: Machine, repeats: int) -> Iterator[Kernel]:
    op, source = node.op, node.inputs[0]
    assert isinstance(op, Weighted)
    geometry, finishing = Geometry.of(node), Finishing(node, op)
    height, width = geometry.output
    macs: list[Mac] = []
    if finishing.sum_type.itemsize == 4 and source.dtype.kind != "u":
        macs = macs_for(machine, op.matrix, source.dtype.itemsize)
    for copied in (True, False)[: 1 + geometry.is_flat]:
        usable = [mac for mac in macs if copied or machine.instruction_set == "v7em"]
        if not usable:
            x_type = Staging(geometry, source, Mac(), machine, copied).dtype
            usable = [
                Portable(x_type=x_type, weight_type=op.weights.dtype, sum_type=finishing.sum_type)
            ]
        for mac in usable:
            staging = Staging(geometry, source, mac, machine, copied)
            tilings = [_Tiling(staging, finishing, *shape) for shape in mac.shapes]
            tilings = [each for each in tilings if each.pixels == 1 or height > 1 or width % 2 == 0]
            paired = [each for each in tilings if each.pixels == 2 and each.parts]
            if not paired or height * width < 6:
                paired += [each for each in tilings if each.pixels == 1 and each.parts]
            for tiling in paired:
                for rows, home in itertools.product(tiling.band_heights(), tiling.homes(repeats)):
                    yield _Schedule(tiling, rows, home).kernel()


@dataclass(frozen=True, eq=False)
class _Part:
    """Groups of channels that one routine serves: the whole groups, or the smaller last one."""

    channels: range  # its step is the tile's width
    tile: Tile
    routine: Routine
    weights_at: int  # bytes into the packed weights
    constants_at: int


@dataclass(frozen=True, eq=False)
class _Tiling:
    staging: Staging
    finishing: Finishing
    pixels: int
    channels: int

    @property
    def mac(self) -> Mac:
        return self.staging.mac

    @property
    def single_pixel(self) -> bool:
        return self.staging.geometry.output == (1, 1)

    @property
    def pairs_rows(self) -> bool:
        """Whether a tile's two pixels lie one above the other."""
        return self.pixels == 2 and self.staging.geometry.output[1] % 2 == 1

    @property
    def solved(self) -> tuple[Form, Columns] | None:
        dsp = self.staging.machine.instruction_set == "v7em" and not isinstance(self.mac, Portable)
        return self.finishing.solved if dsp else None

    @functools.cached_property
    def parts(self) -> list[_Part]:
        """Empty if the core has too few registers."""
        total = self.finishing.op.channels
        whole = total - total % self.channels
        parts, weights_at, constants_at = [], 0, 0
        for channels in (range(0, whole, self.channels), range(whole, total, total - whole or 1)):
            if channels:
                tile = self._tile(channels.step)
                routine = self._routine(tile)
                if routine is None:
                    return []
                parts.append(_Part(channels, tile, routine, weights_at, constants_at))
                weights_at += len(channels) * self.stored_bytes(tile)
                constants_at += len(channels) * tile.layout.nbytes(channels.step)
        return parts

    def group_bytes(self, tile: Tile) -> int:
        return tile.steps * self.mac.step_bytes(tile.channels)

    def stored_bytes(self, tile: Tile) -> int:
        return self.group_bytes(tile) // (2 if isinstance(self.mac, Paired) else 1)

    @functools.cached_property
    def _layout(self) -> ConstantLayout:
        return ConstantLayout.of(self.solved[1], self.channels) if self.solved else ConstantLayout()

    def _tile(self, channels: int) -> Tile:
        staging, op = self.staging, self.finishing.op
        width, window, size = (
            staging.geometry.output[1],
            staging.geometry.window,
            staging.dtype.itemsize,
        )
        x_row, x_pixel = (
            window.stride[0] * staging.pitch * size,
            window.stride[1] * staging.depth * size,
        )
        out_size = (
            self.finishing.node.output.dtype if self.solved else self.finishing.sum_type
        ).itemsize
        out_pixel = out_size * (op.channels if self.solved else channels)
        out_row = width * out_pixel
        form = self.solved[0] if self.solved else None
        tile = Tile(
            self.pixels, channels, staging.reduction, (0, 0), (), staging.narrow, form, self._layout
        )
        if self.single_pixel:
            constants = self._layout.nbytes(channels)
            return replace(
                tile, walks=(Walk(None, 0, channels * out_size, self.group_bytes(tile), constants),)
            )
        down, across = (2, 1) if self.pairs_rows else (1, self.pixels)
        walks = (
            Walk(None, down * x_row, down * out_row),
            Walk(width // across, across * x_pixel, across * out_pixel),
        )
        partner = (x_row, out_row) if self.pairs_rows else (x_pixel, out_pixel)
        return replace(tile, walks=walks, partner=partner)

    def _routine(self, tile: Tile) -> Routine | None:
        if isinstance(self.mac, Portable):
            return portable_routine(tile, self.mac)
        height, width = self.staging.geometry.output
        work = height * width * self.finishing.op.weights.size
        # Unrolling costs flash, which a small layer does not repay.
        code_bytes = CODE_CACHE_BYTES - _DRIVER_BYTES * (not self.single_pixel)
        routine = tile_routine(tile, self.mac, code_bytes if work > 2000 else code_bytes // 2)
        if routine and isinstance(self.mac, Single):
            twin = Portable(
                x_type=self.staging.dtype,
                weight_type=self.finishing.op.weights.dtype,
                sum_type=self.finishing.sum_type,
                channel_multiple=self.mac.channel_multiple,
            )
            return replace(routine, without_fpu=portable_routine(tile, twin))
        return routine

    def band_heights(self) -> list[int]:
        height, width = self.staging.geometry.output
        if not self.staging.copied and self.solved:
            return [height]
        bands = {-(-height // n) for n in (1, 2, 3, 4, 6, 8)} | {1, 2, 4, 8, 16, 32}
        if self.pairs_rows:  # an odd last row is paired with the one above it, within its band
            bands = {rows + rows % 2 for rows in bands} | {3, height}
            bands = {rows for rows in bands if rows > 1 and height % rows != 1}
        fitting = sorted(rows for rows in bands if rows <= height)
        return [rows for rows in fitting if rows * width <= 256] or fitting[:1]

    def homes(self, repeats: int) -> list[Home]:
        if isinstance(self.mac, Paired):
            return ["layer"] * (repeats > 1) if self.single_pixel else ["group", "layer"]
        if not self.staging.machine.flash_wait_cycles_per_byte:
            return ["flash"]
        if self.single_pixel:
            return ["flash", "layer"] if repeats > 1 else ["flash"]
        return ["flash", "group", "layer"]

    def groups(self) -> Iterator[range]:
        for part in self.parts:
            yield from (range(first, first + part.channels.step) for first in part.channels)

    def packed_weights(self) -> Array:
        matrix, mac = self.staging.arrange(self.finishing.op.matrix), self.mac
        blocks = []
        for group in self.groups():
            weights = np.pad(matrix[group], ((0, -len(group) % mac.channel_multiple), (0, 0)))
            steps = weights.reshape(len(weights), -1, mac.depth).transpose(1, 0, 2)
            blocks.append(np.frombuffer(mac.pack(steps).tobytes(), np.uint8))
        packed = np.concatenate(blocks)
        packed = np.pad(packed, (0, -len(packed) % 4))
        return packed.view(matrix.dtype if matrix.dtype.kind == "f" else np.uint32)


@dataclass(frozen=True, eq=False)
class _Schedule:
    tiling: _Tiling
    rows: int  # of output in a band
    home: Home

    @property
    def bands(self) -> list[range]:
        height = self.tiling.staging.geometry.output[0]
        return [range(row, min(row + self.rows, height)) for row in range(0, height, self.rows)]

    def _groups_at_once(self, part: _Part) -> int:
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
        setup = None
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
            [self._overlap()],
            setup,
            overread_bytes=4 * (not staging.copied and staging.geometry.depth % staging.unit != 0),
            code_bytes=sum(part.routine.code_bytes for part in tiling.parts),
        )

    def _overlap(self) -> Overlap | None:
        staging, output = self.tiling.staging, self.tiling.finishing.node.output
        g = staging.geometry
        if not staging.copied or g.batch > 1:
            return None
        out_row, in_row = output.nbytes // g.output[0], g.row_step * staging.source.dtype.itemsize
        leads = (
            band.start * out_row
            - max(band.start * g.window.stride[0] - g.window.padding[0][0], 0) * in_row
            for band in self.bands[1:]
        )
        return Overlap(max(leads, default=-staging.source.nbytes))

    def _fetch_cycles(self, nbytes: int) -> float:
        wait = self.tiling.staging.machine.flash_wait_cycles_per_byte
        return 40 + nbytes * (2.5 if isinstance(self.tiling.mac, Paired) else 0.65 + wait)

    def _cycles(self) -> float:
        tiling, staging = self.tiling, self.tiling.staging
        machine, width = staging.machine, staging.geometry.output[1]
        wait = machine.flash_wait_cycles_per_byte

        @functools.cache
        def band_cycles(rows: int) -> float:
            total = staging.cycles(rows) + 250 * bool(wait)  # the band's code leaves the cache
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
            f.constant("constants", np.array(values).astype(INT32))
        else:
            f.carve("sums", tiling.finishing.sum_type, band_bytes + weight_bytes)
            load_finish = tiling.finishing.in_c(f)
        with f.loops("image", [g.batch]) as (image,), f.loop("row", height, step=self.rows) as row:
            last = f"nn_min({height} - row, {self.rows})"
            f(f"const int rows = {last if height % self.rows else self.rows};", "(void)rows;")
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
        self, f: Function, part: _Part, load_finish: Callable[[str], str] | None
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

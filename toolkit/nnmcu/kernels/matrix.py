"""Convolution and dense layers, for every core and number type.

    for each band of output rows:
        stage the input rows that it needs
        for each group of channels:
            bring the group's weights to RAM, unless they are as fast where they are
            run the microkernel over the band's pixels
            run the epilogue on the sums, unless the microkernel has done so

A layer with a single pixel runs the microkernel over the groups instead.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ctext import c_type, plus, times
from nnmcu.ir.graph import FLOAT16, INT16, INT32, Node
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import InputLayout, MatrixMicrokernel
from nnmcu.isa.portable.compact import PortableNibbles
from nnmcu.isa.portable.matrix import PortableMicrokernel
from nnmcu.isa.routine import CALL_CYCLES, Routine
from nnmcu.kernels.epilogue import epilogue_in_c, is_shift, table_name
from nnmcu.kernels.geometry import Geometry
from nnmcu.kernels.half_staging import HalfStaging
from nnmcu.kernels.kernel import Function, Kernel, Setting, Setup, aligned, refill_cycles_per_byte
from nnmcu.kernels.nonzeros import NonzeroStaging, as_steps
from nnmcu.kernels.palettes import reads_plain_bytes
from nnmcu.kernels.patches import PatchStaging
from nnmcu.kernels.staging import Staging
from nnmcu.kernels.tiling import DRIVER_BYTES, Part, Placement, Tiling, best_tilings

_Finish = Callable[[str, int], None]  # writes the code for a first channel, and a count of them
_SUMS_AT_ONCE = 32
_CYCLES_TO_FINISH_IN_C = 20
_CYCLES_TO_COPY = 0.65  # for each byte, in C
_COPY_BLOCK_BYTES, _LEAST_BLOCK_BYTES = 64, 16  # in a pass of a routine that copies weights
_OTHER_CACHED_BYTES = 16
_WORST_CASE_MARGIN = 1.15  # for what the costs leave out, such as waiting for code


def matrix_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    layer, geometry, isa = WeightedLayer(node), Geometry.of(node), setting.isa
    tuned = isa.matrix_microkernels(layer, geometry.depth)
    if layer.op.palette:
        tuned = list(filter(reads_plain_bytes, tuned))

    def tilings(microkernels: Sequence[MatrixMicrokernel]) -> list[Tiling]:
        offers: list[tuple[MatrixMicrokernel, Staging]] = []
        for each in microkernels:
            kind = PatchStaging if each.layout.patch_move else Staging
            parts = geometry, node.inputs[0], each.layout, isa
            if each.layout.dtype == FLOAT16:
                offers.append((each, HalfStaging(*parts, layer.op.half_sums.exponent)))
            elif (staging := kind(*parts)).is_useful:
                offers.append((each, staging))
        return best_tilings(layer, offers, setting) if offers else []

    must_stage = setting.is_band or layer.op.sums_in_halves or not geometry.is_flat
    for in_place in [False] if must_stage else [False, True]:
        found = tilings([each for each in tuned if each.layout.in_place == in_place])
        for tiling in found or tilings([_fallback(layer, geometry, setting, in_place)]):
            for rows, placement in itertools.product(tiling.band_heights(), tiling.placements()):
                yield _Nest(tiling.for_calls(rows, placement), rows, placement).kernel()
    if layer.op.palette:
        return
    if (steps := as_steps(node, setting)) and (sparse := isa.sparse_microkernel(steps)):
        density = setting.input_density
        sparse = replace(sparse, density=density)
        parts = geometry, node.inputs[0], sparse.layout, isa, sparse.lister(geometry.depth)
        staging = NonzeroStaging(*parts, density=density)
        for tiling in best_tilings(steps, [(sparse, staging)], setting):
            yield from (_Nest(tiling, 1, placement).kernel() for placement in tiling.placements())


def _fallback(
    layer: WeightedLayer, geometry: Geometry, setting: Setting, in_place: bool
) -> PortableMicrokernel:
    assert not layer.op.sums_in_halves, "C has no arithmetic in halves"
    source = layer.input_type
    layout = InputLayout(source, in_place=True)
    if not in_place:
        staged = INT16 if source.itemsize == 1 else source
        layout = setting.isa.fallback_layout(source, staged, geometry.depth)
    kind = PortableNibbles if layer.op.has_nibbles else PortableMicrokernel
    return kind(layout, layer.stored_weights.dtype, layer.sum_type)


@dataclass(frozen=True, eq=False)
class _Nest:
    """The loop nest at the top of this file, for one tiling and one height of band."""

    tiling: Tiling
    rows: int  # of output in a band
    placement: Placement

    @property
    def layer(self) -> WeightedLayer:
        return self.tiling.layer

    @property
    def staging(self) -> Staging:
        return self.tiling.staging

    @property
    def microkernel(self) -> MatrixMicrokernel:
        return self.tiling.microkernel

    def kernel(self) -> Kernel:
        tiling, staging, geometry = self.tiling, self.staging, self.staging.geometry
        overlap = geometry.overlap(staging.source, self.layer.node.output, self.rows)
        title = f"{self.microkernel.title}, {tiling.pixels}x{tiling.parts[0].channels.step} tiles"
        if staging.layout.in_place or staging.layout.patch_move:
            title += " in place" if staging.layout.in_place else " on patches"
        cycles = geometry.batch * sum(n * self._band_cycles(h) for h, n in self._bands.items())
        return Kernel(
            title,
            cycles,
            self._write,
            sum(self._scratch),
            [] if staging.layout.in_place else [overlap],
            self._setup() if self.placement == "layer" else None,
            overread_bytes=staging.overread_bytes,
            code_bytes=self._code_bytes,
            worst_cycles=self._worst_cycles(cycles),
        )

    def _worst_cycles(self, cycles: float) -> float | None:
        """From the expected cycles to those if none of the inputs is zero."""
        if (density := self.staging.density) == 1:
            return None
        for part in self.tiling.parts:
            cost = self.microkernel.unit_cost(1, part.tile.channels)
            assert cost
            skipped = part.tile.units * cost.cycles * (1 - density) / density
            most, expected = (self._weight_wait_cycles(part, 1, each) for each in (1, density))
            cycles += len(part.channels) * (skipped + most - expected)
        return _WORST_CASE_MARGIN * cycles

    @property
    def _bands(self) -> dict[int, int]:
        """How many there are of each height."""
        whole, rest = divmod(self.staging.geometry.output[0], self.rows)
        return {self.rows: whole, rest: 1} if rest else {self.rows: whole}

    @property
    def _code_bytes(self) -> int:
        routines = [part.routine for part in self.tiling.parts]
        if isinstance(self.staging, NonzeroStaging) and self.staging.lister:
            routines.append(self.staging.lister)
        return sum(each.code_bytes for each in routines)

    def _groups_at_once(self, part: Part) -> int:
        if not self.tiling.single_pixel or self.placement == "group":
            return 1
        most = len(part.channels) if self.tiling.epilogue else _SUMS_AT_ONCE // part.channels.step
        return max(n for n in range(1, most + 1) if len(part.channels) % n == 0)

    @functools.cached_property
    def _scratch(self) -> tuple[int, int, int]:
        """The bytes of the band, of a group's weights, and of raw sums."""
        tiling, pixels = self.tiling, self.rows * self.staging.geometry.output[1]
        channels = max(self._groups_at_once(part) * part.channels.step for part in tiling.parts)
        group = aligned(self.microkernel.group_bytes(tiling.parts[0].tile), 16)
        return (
            self.staging.nbytes(self.rows),
            group if self.placement == "group" else 0,
            0 if tiling.epilogue else pixels * channels * self.layer.sum_type.itemsize,
        )

    def _setup(self) -> Setup:
        parts = self.tiling.parts
        nbytes = sum(len(part.channels) * self.microkernel.group_bytes(part.tile) for part in parts)

        def write(f: Function) -> None:
            weights = f.constant("weights", self.tiling.packed_weights())
            self._write_fetch(f, "out0", weights, nbytes)

        return Setup(Kernel("weights to RAM", self._fetch_cycles(nbytes), write), nbytes)

    def _fetch_cycles(self, nbytes: int) -> float:
        """To bring this many bytes of weights to RAM."""
        unpack, found = self.microkernel.unpack, self._fetch_routine(nbytes)
        stored = nbytes * unpack.source_bytes / unpack.target_bytes if unpack else nbytes
        copying = found[0].cycles(found[1]) if found else CALL_CYCLES + _CYCLES_TO_COPY * nbytes
        return copying + stored * self.tiling.setting.machine.flash_wait_cycles_per_byte

    def _band_cycles(self, rows: int) -> float:
        machine = self.tiling.setting.machine
        refill = (DRIVER_BYTES + self._code_bytes) * refill_cycles_per_byte(machine)
        groups = (len(part.channels) * self._group_cycles(part, rows) for part in self.tiling.parts)
        return self.staging.cycles(rows) + refill + sum(groups)

    def _group_cycles(self, part: Part, rows: int) -> float:
        tiling, machine = self.tiling, self.tiling.setting.machine
        pixels = rows * self.staging.geometry.output[1]
        passes, calls = rows, 1
        if tiling.stacks_rows:
            passes, calls = -(-rows // tiling.pixels), 1 + rows % 2
        cycles = part.routine.pass_cycles * passes
        cycles += part.routine.call_cycles * calls / self._groups_at_once(part)
        if not tiling.epilogue:
            cycles += _CYCLES_TO_FINISH_IN_C * pixels * part.tile.channels
        constants = part.tile.constants.nbytes(part.tile.channels)
        cycles += constants * machine.flash_wait_cycles_per_byte
        tiles = -(-pixels // tiling.pixels)
        return cycles + self._weight_wait_cycles(part, tiles, self.staging.density)

    def _weight_wait_cycles(self, part: Part, tiles: int, density: float) -> float:
        """For a group's weights, which this many tiles read, beyond the loads themselves."""
        machine, timing = self.tiling.setting.machine, self.tiling.setting.isa.cpu.timing
        nbytes = self.microkernel.group_bytes(part.tile)
        if decoder := self.tiling.decoders.get(part.tile.channels):
            return decoder.routine.cycles(1)
        if self.placement != "flash":
            return self._fetch_cycles(nbytes) if self.placement == "group" else 0
        constants = part.tile.constants.nbytes(part.tile.channels)
        misses = (
            1 if nbytes + constants + _OTHER_CACHED_BYTES <= machine.data_cache_bytes else tiles
        )
        if part.tile.streams_weights and timing.cache_line_bytes:
            # Preloads hide them. A row that is picked out has none, and costs a whole line.
            misses = 0 if self.staging.density == 1 else 2
        elif self.staging.density < 1 and self.layer.op.has_nibbles:
            # Each pass over the list reads half a line of each row, and the next the other half.
            misses = 2 if nbytes * density / 2 + constants > machine.data_cache_bytes else 1
        per_byte = (
            misses * machine.flash_wait_cycles_per_byte + tiles * timing.flash_word_cycles / 4
        )
        return nbytes * density * per_byte

    def _fetch_routine(self, nbytes: int) -> tuple[Routine, int] | None:
        """What brings this many bytes of weights to RAM, and its count; or None for `nn_copy`."""
        isa = self.tiling.setting.isa
        if (move := self.microkernel.unpack or isa.word_move) is None:
            return None
        moves = 1 << int(math.log2(_COPY_BLOCK_BYTES / move.target_bytes))
        block = math.gcd(nbytes, moves * move.target_bytes)
        if move is isa.word_move and block < _LEAST_BLOCK_BYTES:
            return None
        stored = block * move.source_bytes // move.target_bytes
        loops = (0, stored, block), (stored, 1, block // stored)
        return move.routine(loops, 1, isa.cpu), nbytes // block

    def _write_fetch(self, f: Function, target: str, source: str, nbytes: int) -> None:
        if found := self._fetch_routine(nbytes):
            f.call(found[0], source, target, found[1])
        else:
            f(f"nn_copy({target}, {source}, {nbytes});")

    def _write(self, f: Function) -> None:
        tiling, staging, output = self.tiling, self.staging, self.layer.node.output
        geometry, height = staging.geometry, staging.geometry.output[0]
        weights, constants, finish = "prepared", "0", None
        if self.placement != "layer":
            weights = f"(const uint8_t *){f.constant('weights', tiling.packed_weights())}"
        if tiling.epilogue:
            constants = f.constant(table_name(self.layer), tiling.packed_constants())
        else:
            f.carve("sums", self.layer.sum_type, sum(self._scratch[:2]))
            finish = self._finisher(f)
        staging.declare(f)
        with (
            f.loops("image", [geometry.batch]) as (image,),
            f.loop("row", height, step=self.rows) as row,
        ):
            if self._rows == "rows":
                f(f"const int rows = nn_min({height} - row, {self.rows});")
            source = plus("in0", times(image, staging.source.size // geometry.batch))
            band = staging.write(f, source, row, self._rows, self.rows)
            per_image = output.size // geometry.batch
            at = plus("out0", times(image, per_image), times(row, per_image // height))
            f(f"{c_type(output.dtype)} *const out = {at};")
            for part in tiling.parts:
                with f.loop("group", len(part.channels), step=self._groups_at_once(part)) as group:
                    channel = plus(times(group, part.tile.channels), part.channels.start)
                    located = self._write_weights(f, weights, part, group)
                    if finish:
                        self._write_calls(f, part, band, located, "sums", "0")
                        finish(channel, self._groups_at_once(part) * part.tile.channels)
                    else:
                        words = times(group, part.tile.constants.nbytes(part.tile.channels) // 4)
                        own = plus(constants, words, part.constants_at // 4)
                        self._write_calls(f, part, band, located, plus("out", channel), own)

    @property
    def _rows(self) -> str:
        """The height of a band in C: a number, or a variable if the last band is shorter."""
        return str(self.rows) if len(self._bands) == 1 else "rows"

    def _write_weights(self, f: Function, weights: str, part: Part, group: str) -> str:
        """Where the tile finds a group's weights."""
        ready, stored = self.microkernel.group_bytes(part.tile), self.tiling.stored_bytes(part.tile)
        if self.placement == "layer":
            return plus(weights, times(group, ready), part.weights_at * ready // stored)
        source = plus(weights, times(group, stored), part.weights_at)
        if self.placement == "flash":
            return source
        copy = plus("scratch", self._scratch[0])
        if decoder := self.tiling.decoders.get(part.tile.channels):
            f.call(decoder.routine, source, copy, 1)
        else:
            self._write_fetch(f, copy, source, ready)
        return copy

    def _write_calls(
        self, f: Function, part: Part, band: str, weights: str, out: str, constants: str
    ) -> None:
        tiling, tile, rows = self.tiling, part.tile, self._rows
        if not tiling.stacks_rows:
            count = self._groups_at_once(part) if tiling.single_pixel else rows
            f.call(part.routine, band, weights, out, constants, count)
            return
        tiles = self.rows // tile.pixels if rows.isdigit() else f"rows / {tile.pixels}"
        f.call(part.routine, band, weights, out, constants, tiles)
        odd = [height % 2 == 1 for height in self._bands]
        if any(odd):  # the last two rows again
            before = str(self.rows - 2) if rows.isdigit() else "(rows - 2)"
            x = plus(band, times(before, tile.x_pixel_stride // self.staging.dtype.itemsize))
            y = plus(out, times(before, tile.out_pixel_stride // tiling.output_bytes))
            with f.block("" if all(odd) else "if (rows % 2)"):
                f.call(part.routine, x, weights, y, constants, 1)

    def _finisher(self, f: Function) -> _Finish:
        """Declares the constants that turn the band's raw `sums` into outputs."""
        layer, isa, stride = self.layer, self.tiling.setting.isa, self.layer.op.channels
        pixels = times(self._rows, self.staging.geometry.output[1])
        separate = isa.separate_epilogue(layer)
        if separate and not (self.tiling.single_pixel or is_shift(layer)):
            words = np.column_stack([*separate.constants.values()]).astype(INT32)
            table = f.constant(table_name(layer), words)

            def in_assembly(first: str, channels: int) -> None:
                routine = separate.routine(4 * channels, stride)
                with f.loop("c", channels) as c:
                    own = plus(table, times(f"({plus(first, c)})", words.shape[1]))
                    f.call(routine, plus("sums", c), plus("out", first, c), own, pixels)

            return in_assembly
        load = epilogue_in_c(f, layer, isa)

        def in_c(first: str, channels: int) -> None:
            with f.loop("c", channels) as c:
                value = load(plus(first, c))
                with f.loop("pixel", int(pixels) if pixels.isdigit() else pixels) as pixel:
                    total = f"sums[{plus(times(pixel, channels), c)}]"
                    f(f"const {c_type(layer.sum_type)} sum = {total};")
                    f(f"out[{plus(times(pixel, stride), first, c)}] = {value};")

        return in_c

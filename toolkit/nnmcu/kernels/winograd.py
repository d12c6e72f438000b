"""Convolutions three taps wide, with half the multiplications. Integer results stay exact.

The loop nest is:

    for each band of output rows:
        transform the input rows that it needs, into [tile, point, row, channel]
        for each group of channels:
            transform the group's weights in RAM, so that flash does not grow
            run the matrix tile at each of the six points, for two rows at a time
            transform the sums back, and finish them
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT8, INT32, Array, Node
from nnmcu.isa import float_winograd, winograd
from nnmcu.isa.ctext import plus, times
from nnmcu.isa.encode import CODE_CACHE_BYTES, Routine
from nnmcu.isa.forms import FloatBias
from nnmcu.isa.macs import Single, Unpacked, Wide
from nnmcu.isa.portable import routine_for
from nnmcu.isa.tile import Tile, Walk
from nnmcu.isa.winograd import GROUP, OUTPUTS, POINTS
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Function, Kernel, Setting, refill_cycles_per_byte
from nnmcu.kernels.staging import Geometry, Staging
from nnmcu.ops import Conv, Window

_LEAST_DEPTH = 8  # below it, the transforms cost more than they save


def winograd_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, source, machine = node.op, node.inputs[0], setting.machine
    assert isinstance(op, Conv)
    (batch, height, width, depth), (_, rows, columns, _) = source.shape, node.output.shape
    floats = op.weights.dtype == FLOAT32
    if (
        not (floats or (machine.instruction_set, source.dtype, depth % 4) == ("v7em", INT8, 0))
        or (op.window.size[1], op.window.stride, op.window.dilation) != (3, (1, 1), (1, 1))
        or (batch > 1 or setting.is_band)
        or (depth < _LEAST_DEPTH or rows < 2 or columns < OUTPUTS)
    ):
        return
    finishing = Finishing(node, op, machine)
    if not finishing.in_assembly or op.matrix.shape[1] > winograd.MOST_TAPS:
        return
    # Rows are staged one by one, and padded on the right to whole tiles.
    vertical, (left, right) = op.window.padding
    one_row = Window((1, 3), padding=(vertical, (left, right + -columns % OUTPUTS)))
    geometry = Geometry(1, height, width, depth, one_row, width * depth, depth)
    staging = Staging(geometry, source, Single() if floats else Wide(), machine)
    heights = {-(-rows // 2 // n) * 2 for n in (1, 2, 3, 4)} | {2, 4, 6}
    for band_rows in sorted(n for n in heights if n <= rows + 1 and (n == 2 or n * columns <= 256)):
        if schedule := _Schedule.of(op, finishing, staging, band_rows):
            yield schedule.kernel()


@dataclass(frozen=True, eq=False)
class _Schedule:
    op: Conv
    finishing: Finishing
    staging: Staging
    rows: int  # of output in a band; even, so the last band may compute one row in vain
    products: Routine
    inputs: Routine
    weights: Routine
    outputs: Routine

    @staticmethod
    def of(op: Conv, finishing: Finishing, staging: Staging, rows: int) -> _Schedule | None:
        assert finishing.in_assembly
        (form, columns), output = finishing.in_assembly, finishing.node.output
        depth, width, out_pixel = staging.depth, output.shape[2], op.channels * form.store[1]
        pixel = depth * staging.dtype.itemsize
        tiles, steps = -(-width // OUTPUTS), op.window.size[0] * pixel // 4
        plane, point = pixel * (rows + op.window.size[0] - 1), 4 * GROUP
        sums_row = tiles * POINTS * point
        walks = (
            Walk(None, x=2 * pixel, out=2 * sums_row),
            Walk(tiles, x=POINTS * plane, out=POINTS * point),
            Walk(POINTS, x=plane, out=point, w=steps * point),
        )
        tile = Tile(2, GROUP, ((steps, 4),), (pixel, sums_row), walks)
        routines = [routine_for(tile, staging.mac, steps, CODE_CACHE_BYTES)]
        if isinstance(form, FloatBias):
            routines.append(float_winograd.input_routine(depth, plane))
            routines.append(float_winograd.weight_routine(steps * point))
            routines.append(float_winograd.output_routine(width, out_pixel, form))
        else:
            routines.append(winograd.input_routine(depth, plane))
            routines.append(winograd.weight_routine(steps * point))
            routines.append(winograd.output_routine(width, out_pixel, form, tuple(columns)))
        found = [routine for routine in routines if routine]
        return _Schedule(op, finishing, staging, rows, *found) if found == routines else None

    @property
    def _tiles(self) -> int:
        return -(-self.finishing.node.output.shape[2] // OUTPUTS)

    @property
    def _word_triples(self) -> int:
        """In a group's stored weights."""
        return self.op.window.size[0] * self.staging.depth * GROUP * self.op.weights.itemsize // 4

    @property
    def _scratch(self) -> list[int]:
        """The bytes of a padded row, the transformed inputs and weights, and the sums."""
        input_rows, size = self.rows + self.op.window.size[0] - 1, self.staging.dtype.itemsize
        return [
            self.staging.nbytes(1),
            self._tiles * POINTS * input_rows * self.staging.depth * size,
            self.op.window.size[0] * self.staging.depth * GROUP * POINTS * size,
            self.rows * self._tiles * POINTS * GROUP * 4,
        ]

    def kernel(self) -> Kernel:
        machine, output = self.staging.machine, self.finishing.node.output
        height, groups = output.shape[1], -(-self.op.channels // GROUP)
        code_bytes = sum(each.code_bytes for each in (self.weights, self.products, self.outputs))
        cycles = 0.0
        for start in range(0, height, self.rows):
            rows = min(self.rows, height - start)
            each_row = self.staging.cycles(1) + self.inputs.cycles(self._tiles)
            cycles += (rows + self.op.window.size[0] - 1) * each_row + groups * (
                self.weights.cycles(self._word_triples)
                + 12 * self._word_triples * machine.flash_wait_cycles_per_byte
                + self.products.cycles(-(-rows // 2))
                + GROUP * self.outputs.cycles(rows)
                + code_bytes * refill_cycles_per_byte(machine)
            )
        overlap = replace(self.staging.geometry, window=self.op.window).overlap(
            self.staging.source, output, self.rows
        )
        title = f"Winograd F(4, 3), {self.staging.mac.name}"
        return Kernel(
            title, cycles, self._write, sum(self._scratch), [overlap], code_bytes=code_bytes
        )

    def _stored_weights(self) -> Array:
        """[group, step, channel, tap]. An int8 word is two channels, as `Unpacked` packs them."""
        weights = np.pad(self.op.weights, ((0, -self.op.channels % GROUP), (0, 0), (0, 0), (0, 0)))
        if weights.dtype == FLOAT32:
            grouped = weights.reshape(-1, GROUP, *weights.shape[1:])
            return grouped.transpose(0, 2, 4, 1, 3)
        by_tap = weights.transpose(0, 2, 1, 3).reshape(len(weights) // GROUP, GROUP, 3, -1, 4)
        steps = by_tap[..., [0, 2, 1, 3]].reshape(len(by_tap), GROUP, 3, -1, 2)
        packed = Unpacked().pack(steps.transpose(0, 3, 2, 1, 4).reshape(-1, GROUP, 2))
        words = np.frombuffer(packed.tobytes(), np.uint32).reshape(-1, 3, GROUP // 2)
        return words.transpose(0, 2, 1)

    def _write(self, f: Function) -> None:
        assert self.finishing.in_assembly
        _, height, width, channels = self.finishing.node.output.shape
        columns = self.finishing.in_assembly[1]
        value, total = self.staging.dtype, self.finishing.sum_type
        f.carve_all({"band": value, "x": value, "w": value, "sums": total}, self._scratch)
        stored = f.constant("weights", self._stored_weights())
        words = np.column_stack(list(columns.values())).astype(INT32)
        constants = f.constant("constants", words.view(total))
        with f.loop("row", height, step=self.rows) as row:
            f(f"const int rows = nn_min({height} - {row}, {self.rows});")
            with f.loop("y", plus("rows", self.op.window.size[0] - 1)):
                self.staging.write(f, "in0", f"({plus(row, 'y')})", "1", 1)
                f.call(self.inputs, "band", f"x + y * {self.staging.depth}", self._tiles)
            with f.loop("first", channels, step=GROUP) as first:
                start = plus(stored, times(first, 3 * self._word_triples // GROUP))
                f.call(self.weights, start, "w", self._word_triples)
                f.call(self.products, "x", "w", "sums", 0, "(rows + 1) / 2")
                with f.loop("c", f"nn_min({channels} - {first}, {GROUP})"):
                    out = plus("out0", times(row, width * channels), first, "c")
                    own = f"{constants} + ({plus(first, 'c')}) * {len(columns)}"
                    f.call(self.outputs, "sums + c", out, own, "rows")

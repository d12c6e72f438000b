"""Depthwise convolution: each channel is copied to a padded plane, and filtered from there."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT16, INT32, Array, DType, Node, Tensor
from nnmcu.isa.ctext import c_type, offset, plus, times
from nnmcu.isa.plane import Plane, plane_routine
from nnmcu.isa.requantize import Columns
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Function, Kernel, Overlap, aligned
from nnmcu.machine import Machine
from nnmcu.ops import Depthwise, Window

_MOST_TUNED_TAPS = 256
_MOST_UNROLLED_TAPS = 32


def depthwise_kernels(node: Node, machine: Machine, repeats: int) -> Iterator[Kernel]:
    op = node.op
    assert isinstance(op, Depthwise)
    layer = _Layer(Finishing(node, op, most_left=7), turned=False)  # weights are shifted, as int16
    tuned = (
        [layer.tuned(), replace(layer, turned=True).tuned()]
        if machine.instruction_set == "v7em"
        else []
    )
    yield from [kernel for kernel in tuned if kernel] or [layer.portable()]


@dataclass(frozen=True, eq=False)
class _Layer:
    finishing: Finishing
    turned: bool  # with height and width exchanged, since taps pair up along rows

    @property
    def node(self) -> Node:
        return self.finishing.node

    @property
    def window(self) -> Window:
        assert isinstance(self.node.op, Depthwise)
        return self.node.op.window.transposed() if self.turned else self.node.op.window

    @property
    def weights(self) -> Array:
        return self.finishing.op.weights.transpose(0, 1 + self.turned, 2 - self.turned)

    @property
    def source(self) -> tuple[int, int, int]:
        return self._extent(self.node.inputs[0])

    @property
    def output(self) -> tuple[int, int, int]:
        return self._extent(self.node.output)

    def _extent(self, tensor: Tensor) -> tuple[int, int, int]:
        return tensor.shape[1 + self.turned], tensor.shape[2 - self.turned], tensor.shape[3]

    @property
    def _overlaps(self) -> list[Overlap | None]:
        """A channel's outputs take only the places of its own inputs, which are already copied."""
        source, output = self.node.inputs[0], self.node.output
        alike = (source.dtype, source.shape[0], self.source[2]) == (output.dtype, 1, self.output[2])
        return [Overlap(exact=True) if alike else None]

    def _begin(self, f: Function, dtype: DType, values: int) -> None:
        f.carve("plane", dtype, 0)
        if np.any(self.window.padding):
            pattern = (self.node.inputs[0].zero_point & 0xFFFF) * 0x10001
            f(f"nn_fill(plane, {pattern:#x}u, {aligned(values * dtype.itemsize) // 4});")

    def _image(self, index: str) -> tuple[str, str]:
        source, output = (times(index, int(np.prod(shape))) for shape in (self.source, self.output))
        return plus("in0", source), plus("out0", output)

    def tuned(self) -> Kernel | None:
        source, output = self.node.inputs[0], self.node.output
        solved = self.finishing.solved
        if (
            not solved
            or solved[0].left is None
            or source.dtype.kind != "i"
            or self.weights[0].size > _MOST_TUNED_TAPS
        ):
            return None
        form, columns = solved
        sizes = source.dtype.itemsize, output.dtype.itemsize
        plane = Plane(
            self.window, self.source, self.output, *sizes, form, tuple(columns), self.turned
        )
        routine = plane_routine(plane)
        if routine is None:
            return None

        def write(f: Function) -> None:
            self._begin(f, INT16, plane.plane_values)
            constants = f.constant("constants", self._constants(plane, columns))
            with f.loops("image", source.shape[:1]) as (image,):
                start, out = self._image(image)
                f.call(routine, start, "plane", out, constants, self.source[2])

        cycles = source.shape[0] * routine.cycles(self.source[2])
        return Kernel(
            "depthwise SMLAD", cycles, write, aligned(2 * plane.plane_values), self._overlaps
        )

    def _constants(self, plane: Plane, columns: Columns) -> Array:
        shifted = self.weights.astype(np.int16) << (plane.form.left or 0)
        pairs = np.ascontiguousarray(shifted[:, :, np.ravel(plane.weight_words)], "<i2")
        words = pairs.reshape(len(pairs), -1).view("<i4")
        return np.column_stack([words, *columns.values()]).astype(INT32)

    def portable(self) -> Kernel:
        dtype = FLOAT32 if self.finishing.op.scaling is None else INT16
        height, pitch = (self.source[axis] + sum(self.window.padding[axis]) for axis in (0, 1))

        def write(f: Function) -> None:
            self._begin(f, dtype, height * pitch)
            self._write_portable(f, dtype, pitch)

        cycles = self.node.output.size * (5 * self.weights[0].size + 25)
        scratch = aligned(height * pitch * dtype.itemsize)
        return Kernel("depthwise, portable C", cycles, write, scratch, self._overlaps)

    def _write_portable(self, f: Function, dtype: DType, pitch: int) -> None:
        finishing, window = replace(self.finishing, most_left=31), self.window
        (height, width, depth), (rows, columns, channels) = self.source, self.output
        weights, load_finish = f.constant("weights", self.weights), finishing.in_c(f)
        sum_type, taps = c_type(finishing.sum_type), self.weights[0].size
        steps = window.dilation[0] * pitch, window.dilation[1]

        def weight(index: str | int) -> str:
            return (
                f"nn_from_half(w[{index}])" if self.weights.dtype == np.float16 else f"w[{index}]"
            )

        with f.loops("i", [self.node.output.shape[0], depth]) as (image, channel):
            source, out = self._image(image)
            with f.loops("j", [height, width], unroll=True) as at:
                corner = window.padding[0][0] * pitch + window.padding[1][0]
                to, start = offset(at, (pitch, 1)), offset(at, (width * depth, depth))
                f(f"plane[{plus(to, corner)}] = ({source})[{plus(start, channel)}];")
            with f.loop("m", channels // depth) as m:
                f(f"const int c = {plus(times(channel, channels // depth), m)};")
                f(f"const {c_type(self.weights.dtype)} *w = {weights} + c * {taps};")
                value = load_finish("c")
                if taps <= _MOST_UNROLLED_TAPS:
                    f(*(f"const {sum_type} w{n} = {weight(n)};" for n in range(taps)))
                with f.loops("j", [rows, columns]) as at:
                    start = offset(at, (window.stride[0] * pitch, window.stride[1]))
                    f(f"const {c_type(dtype)} *x = {plus('plane', start)};", f"{sum_type} sum = 0;")
                    if taps <= _MOST_UNROLLED_TAPS:
                        for n, tap in enumerate(np.ndindex(window.size)):
                            f(f"sum += x[{np.dot(tap, steps)}] * w{n};")
                    else:
                        with f.loops("k", window.size) as tap_at:
                            index = offset(tap_at, (window.size[1], 1))
                            f(f"sum += ({sum_type})x[{offset(tap_at, steps)}] * {weight(index)};")
                    f(
                        f"({out})[{plus(offset(at, (columns * channels, channels)), 'c')}] = {value};"
                    )

"""Depthwise convolution: each channel is copied to a padded plane, and filtered from there."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ctext import c_type, offset, plus, times
from nnmcu.ir.graph import FLOAT32, INT8, INT16, Array, DType, Node, Tensor
from nnmcu.isa.forms import FloatBias, HighWord
from nnmcu.isa.plane import Plane, plane_routine
from nnmcu.isa.portable import float_plane_in_c
from nnmcu.kernels.finishing import Finishing
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, aligned
from nnmcu.ops import Depthwise, Window

_MOST_TUNED_TAPS = 256
_MOST_UNROLLED_TAPS = 32


def depthwise_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    assert isinstance(node.op, Depthwise)
    # Weights are stored as int16, which leaves them room for a shift of 7.
    layer = _Layer(Finishing(node, node.op, setting.machine, most_left=7), turned=False)
    turns = [node.output.shape[2] == 1] if setting.is_band else [False, True]
    tuned = [replace(layer, turned=turned).tuned() for turned in turns]
    yield from [kernel for kernel in tuned if kernel] or [layer.portable()]


@dataclass(frozen=True, eq=False)
class _Layer:
    finishing: Finishing
    turned: bool  # with height and width exchanged, since blocks of outputs lie along rows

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
    def dtype(self) -> DType:
        """Of the plane in portable C."""
        return INT16 if self.node.output.quant else FLOAT32

    def _extent(self, tensor: Tensor) -> tuple[int, int, int]:
        return tensor.shape[1 + self.turned], tensor.shape[2 - self.turned], tensor.shape[3]

    def _padded(self, axis: int) -> int:
        return self._extent(self.node.inputs[0])[axis] + sum(self.window.padding[axis])

    def _kernel(
        self,
        title: str,
        cycles: float,
        nbytes: int,
        zero: np.generic,
        body: Callable[[Function], None],
    ) -> Kernel:
        source, output = self.node.inputs[0], self.node.output

        def write(f: Function) -> None:
            f.carve("plane", zero.dtype, 0)
            if np.any(self.window.padding):
                f.fill("plane", zero, aligned(nbytes))
            with f.loop("image", source.shape[0]) as image:
                starts = (times(image, math.prod(tensor.shape[1:])) for tensor in (source, output))
                f(f"const {c_type(source.dtype)} *in = {plus('in0', next(starts))};")
                f(f"{c_type(output.dtype)} *out = {plus('out0', next(starts))};")
                body(f)

        # A channel's outputs take only the places of its own inputs, which are already copied.
        alike = (source.dtype, source.shape[::3]) == (output.dtype, (1, output.shape[3]))
        return Kernel(title, cycles, write, aligned(nbytes), [Overlap(exact=True)] * alike)

    def tuned(self) -> Kernel | None:
        source, output = self.node.inputs[0], self.node.output
        solved = self.finishing.in_assembly or (
            self.finishing.split if source.dtype == INT8 else None
        )
        if not solved or source.dtype.kind == "u" or self.weights[0].size > _MOST_TUNED_TAPS:
            return None
        form, columns = solved
        if isinstance(form, HighWord) and form.left is None:
            return None
        extents = self._extent(source), self._extent(output)
        plane = Plane(
            self.window, *extents, source.dtype.itemsize, form, tuple(columns), self.turned
        )
        routine = plane_routine(plane)
        if routine is None:
            return None
        if floats := isinstance(form, FloatBias):
            routine = replace(routine, without_fpu=float_plane_in_c(plane))

        def in_assembly(f: Function) -> None:
            constants = f.constant(
                "constants", plane.pack(self.weights, columns).view(self.finishing.sum_type)
            )
            f.call(routine, "in", "plane", "out", constants, source.shape[3])

        title = "depthwise, " + ("FPU" if floats else "SMLAD" if plane.lanes == 2 else "MUL")
        zero = plane.dtype.type(source.zero_point + plane.offset)
        cycles = source.shape[0] * routine.cycles(source.shape[3]) * routine.cache_penalty
        return self._kernel(title, cycles, plane.nbytes, zero, in_assembly)

    def portable(self) -> Kernel:
        cycles = self.node.output.size * (6 * self.weights[0].size + 30)
        nbytes = self._padded(0) * self._padded(1) * self.dtype.itemsize
        zero = self.dtype.type(self.node.inputs[0].zero_point)
        return self._kernel("depthwise, portable C", cycles, nbytes, zero, self._write_portable)

    def _write_portable(self, f: Function) -> None:
        window, pitch, weights = self.window, self._padded(1), self.weights
        (_, height, width, depth), (_, rows, columns, channels) = (
            self.node.inputs[0].shape,
            self.node.output.shape,
        )
        stored, load_finish = f.constant("weights", weights), self.finishing.in_c(f)
        sum_type, taps = c_type(self.finishing.sum_type), weights[0].size
        steps = window.dilation[0] * pitch, window.dilation[1]
        weight = "nn_from_half(w[{}])" if weights.dtype == np.float16 else "w[{}]"
        with f.loop("channel", depth) as channel:
            with f.loops("j", [height, width], unroll=True) as at:
                corner = window.padding[0][0] * pitch + window.padding[1][0]
                to, start = offset(at, (pitch, 1)), offset(at, (width * depth, depth))
                f(f"plane[{plus(to, corner)}] = in[{plus(start, channel)}];")
            with f.loop("m", channels // depth) as m:
                f(f"const int c = {plus(times(channel, channels // depth), m)};")
                f(f"const {c_type(weights.dtype)} *w = {stored} + c * {taps};")
                value = load_finish("c")
                if taps <= _MOST_UNROLLED_TAPS:
                    f(*(f"const {sum_type} w{n} = {weight.format(n)};" for n in range(taps)))
                with f.loops("j", [rows, columns]) as at:
                    start = offset(at, (window.stride[0] * pitch, window.stride[1]))
                    f(f"const {c_type(self.dtype)} *x = {plus('plane', start)};")
                    f(f"{sum_type} sum = 0;")
                    if taps <= _MOST_UNROLLED_TAPS:
                        for n, tap in enumerate(np.ndindex(window.size)):
                            f(f"sum += x[{np.dot(tap, steps)}] * w{n};")
                    else:
                        with f.loops("k", window.size) as tap_at:
                            w = weight.format(offset(tap_at, (window.size[1], 1)))
                            f(f"sum += ({sum_type})x[{offset(tap_at, steps)}] * {w};")
                    f(f"out[{plus(offset(at, (columns * channels, channels)), 'c')}] = {value};")

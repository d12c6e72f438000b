"""Pooling, reductions and argmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_float, c_type, cast, offset, plus, times
from nnmcu.ir.graph import FLOAT32, Array, Node
from nnmcu.isa import InstructionSet
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, collapse, dense_strides
from nnmcu.kernels.values import Int, clamped, stored
from nnmcu.ops import ArgMax, Pool, Reduce

_FLOAT_START = {"sum": "0.0f", "prod": "1.0f", "max": "-INFINITY", "min": "INFINITY"}


@dataclass(frozen=True)
class _Accumulation:
    """From `x`, combines a block of values for each of some adjacent channels, into `y`."""

    node: Node
    isa: InstructionSet
    kind: str  # a key of _FLOAT_START
    channels: int
    taps: Sequence[tuple[int | str, int]]  # counts and strides
    most_taps: int
    finish: Callable[[str], str]

    def write(self, f: Function) -> None:
        whole = self.channels - self.channels % 4
        if whole:
            with f.loop("c", whole, step=4) as first:
                self._lanes(f, first, 4)
        if self.channels > whole:
            with f.block():
                self._lanes(f, str(whole), self.channels - whole)

    def _lanes(self, f: Function, first: str, lanes: int) -> None:
        source, kind = self.node.inputs[0], self.kind
        packed = self.isa.packed_reduction(kind, source.dtype, self.most_taps)
        totals = [f"t{n}" for n in range(lanes)]
        if packed and lanes == len(packed.totals):
            f(packed.declaration)
            updates, totals = list(packed.updates), list(packed.totals)
        else:
            floats = source.dtype == FLOAT32
            initial: int | str = _FLOAT_START[kind]
            if not floats:
                initial = {"max": source.limits[0], "min": source.limits[1]}.get(kind, 0)
            declared = ", ".join(f"{total} = {initial}" for total in totals)
            f(f"{'float' if floats else 'int32_t'} {declared};")
            pick = f"{{0}} = nn_{kind}{'f' if floats else ''}({{0}}, p[{{1}}]);"
            update = {"sum": "{0} += p[{1}];", "prod": "{0} *= p[{1}];"}.get(kind, pick)
            updates = [update.format(total, n) for n, total in enumerate(totals)]
        counts = [count for count, _ in self.taps]
        with f.loops("k", counts, unroll=all(isinstance(n, int) for n in counts)) as at:
            start = plus("x", first, offset(at, [step for _, step in self.taps]))
            f(f"const {c_type(source.dtype)} *p = {start};", *updates)
        for n, total in enumerate(totals):
            f(f"y[{plus(first, n)}] = {cast(self.finish(total), self.node.output.dtype)};")


def _declare_ends(f: Function, node: Node, source: str, target: str) -> None:
    f(f"const {c_type(node.inputs[0].dtype)} *x = {plus('in0', source)};")
    f(f"{c_type(node.output.dtype)} *y = {plus('out0', target)};")


def pool_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    assert isinstance(node.op, Pool)
    pooling = _Pooling(node, node.op, setting.isa)
    cycles = node.output.size * (10 + 2 * math.prod(node.op.window.size))
    yield Kernel(f"{node.op.kind} pool", cycles, pooling.write, overlaps=[pooling.overlap()])


@dataclass(frozen=True)
class _Pooling:
    """A pooling layer. Windows that the border cuts short get a loop of their own."""

    node: Node
    op: Pool
    isa: InstructionSet

    def _inside(self, axis: int) -> Array:
        return self.op.counts(self.node.inputs[0].shape, axis)

    def _firsts(self, axis: int) -> Array:
        """For each output row or column, its first tap within the input."""
        window, inside = self.op.window, self._inside(axis)
        starts = np.arange(len(inside)) * window.stride[axis] - window.padding[axis][0]
        return np.asarray(
            np.where(starts < 0, starts % window.dilation[axis], starts) * (inside > 0)
        )

    def overlap(self) -> Overlap:
        """An output pixel may be written once no later window starts before it."""
        source = self.node.inputs[0]
        batch, height, width, depth = source.shape
        rows = np.add.outer(np.arange(batch) * height, self._firsts(0))
        starts = np.add.outer(rows * width, self._firsts(1)).ravel()
        earliest = np.minimum.accumulate(starts[::-1])[::-1]
        return Overlap(
            int((np.arange(len(starts)) - earliest).max()) * depth * source.dtype.itemsize
        )

    def write(self, f: Function) -> None:
        node, window = self.node, self.op.window
        shape, strides = node.inputs[0].shape, dense_strides(node.inputs[0].shape)[:3]

        def varying(name: str, values: Array, index: str) -> str:
            if np.ptp(values) == 0:
                return str(values[0])
            return f"{f.constant(name, values.astype(np.min_scalar_type(values.max())))}[{index}]"

        with f.loops("i", node.output.shape[:3]) as (image, *at):
            corner = [
                times(at[axis], window.stride[axis])
                if window.padding[axis] == (0, 0)
                else varying("first", self._firsts(axis), at[axis])
                for axis in (0, 1)
            ]
            target = offset((image, *at), dense_strides(node.output.shape)[:3])
            _declare_ends(f, node, offset((image, *corner), strides), target)
            steps = [window.dilation[axis] * strides[1 + axis] for axis in (0, 1)]
            whole = [(count, step) for count, step in collapse(window.size, steps)]
            taps = str(math.prod(window.size))
            if all((self._inside(axis) == window.size[axis]).all() for axis in (0, 1)):
                self._window(f, whole, taps, taps)
                return
            inside = [varying("inside", self._inside(axis), at[axis]) for axis in (0, 1)]
            with f.block(f"if ({inside[0]} * {inside[1]} == {taps})"):
                self._window(f, whole, taps, taps)
            with f.block("else"):
                counted = (self.op.counts(shape, axis, self.op.counted_padding) for axis in (0, 1))
                divisor = " * ".join(map(varying, ["counted"] * 2, counted, at))
                self._window(f, list(zip(inside, steps, strict=True)), " * ".join(inside), divisor)

    def _window(
        self, f: Function, loops: Sequence[tuple[int | str, int]], taps: str, divisor: str
    ) -> None:
        op, source = self.op, self.node.inputs[0]
        zeros = "0"  # what the padding adds to a sum, where the average counts it
        if divisor != taps and source.zero_point:
            zeros = f"({divisor} - {taps}) * {source.zero_point}"

        def finish(total: str) -> str:
            if source.dtype == FLOAT32:
                return clamped(total if op.kind == "max" else f"({total} * share)", op)
            if op.kind == "average":
                total = f"nn_divide_half_away({plus(total, zeros)}, {divisor})"
            return Int.raw(total, source).clamp(*op.raw_clamp(self.node.output)).text

        if op.kind == "average" and source.dtype == FLOAT32:
            f(f"const float share = 1.0f / (float)({divisor});")
        kind, most = "max" if op.kind == "max" else "sum", math.prod(op.window.size)
        _Accumulation(self.node, self.isa, kind, source.shape[3], loops, most, finish).write(f)


def reduce_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, source, output = node.op, node.inputs[0], node.output
    assert isinstance(op, Reduce)
    count, strides = source.size // output.size, dense_strides(source.shape)
    kept = collapse(output.shape, strides, dense_strides(output.shape))
    channels = kept.pop()[0] if kept and kept[-1][1] == 1 else 1
    reduced = collapse(
        [n if axis in op.axes else 1 for axis, n in enumerate(source.shape)], strides
    )

    def finish(total: str) -> str:
        if source.dtype == FLOAT32:
            return clamped(f"({total} / {c_float(count)})" if op.kind == "mean" else total, op)
        terms = count if op.rescale else 1
        value = Int(total, *(limit * terms for limit in source.limits))
        return stored(value - terms * source.zero_point, op, output, op.rescale).text

    def write(f: Function) -> None:
        with f.loops("i", [loop[0] for loop in kept]) as at:
            _declare_ends(f, node, *(offset(at, [loop[n] for loop in kept]) for n in (1, 2)))
            kind, taps = op.kind.replace("mean", "sum"), [(n, step) for n, step in reduced]
            _Accumulation(node, setting.isa, kind, channels, taps, count, finish).write(f)

    overlap = Overlap() if output.dtype.itemsize <= source.dtype.itemsize else None
    yield Kernel(op.kind, 2 * source.size + 15 * output.size, write, overlaps=[overlap])


def argmax_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, shape = node.op, node.inputs[0].shape
    assert isinstance(op, ArgMax)
    length, inner = shape[op.axis], math.prod(shape[op.axis + 1 :])

    def write(f: Function) -> None:
        with f.loops("i", [math.prod(shape[: op.axis]), inner]) as at:
            _declare_ends(f, node, offset(at, (length * inner, 1)), offset(at, (inner, 1)))
            f("int best = 0;")
            with f.loop("k", length) as k:
                beats = ("<" if op.smallest else ">") + ("=" if op.last else "")
                f(f"if (x[{times(k, inner)}] {beats} x[{times('best', inner)}]) best = {k};")
            f("*y = best;")

    yield Kernel("argmax", 8 * node.inputs[0].size, write)

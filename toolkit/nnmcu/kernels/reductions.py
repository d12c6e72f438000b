"""Pooling, reductions, argmax and products of two tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Node
from nnmcu.isa.ctext import c_float, c_type, offset, plus, times
from nnmcu.kernels.kernel import Function, Kernel, Overlap, collapse, dense_strides
from nnmcu.kernels.values import Int, clamped, stored
from nnmcu.machine import Machine
from nnmcu.ops import ArgMax, MatMul, Pool, Reduce

_FLOAT_START = {"sum": "0.0f", "prod": "1.0f", "max": "-INFINITY", "min": "INFINITY"}
_MOST_IN_16_BITS = 256  # int8 values whose sum an int16 holds


@dataclass(frozen=True)
class _Accumulation:
    """From `x`, combines a block of values for each of some adjacent channels, into `y`."""

    node: Node
    machine: Machine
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
        in_words = lanes == 4 and source.dtype == np.int8 and self.machine.instruction_set == "v7em"
        totals = [f"t{n}" for n in range(lanes)]
        if in_words and kind == "max":
            f("uint32_t most = 0x80808080u;")
            updates = ["most = nn_max4(most, nn_load4(p));"]
            totals = [f"(int8_t)(most >> {8 * n})" for n in range(4)]
        elif in_words and kind == "sum" and self.most_taps <= _MOST_IN_16_BITS:
            f("uint32_t even = 0, odd = 0;")
            updates = ["const uint32_t word = nn_load4(p);"]
            updates += ["even = nn_add_even(even, word), odd = nn_add_odd(odd, word);"]
            totals = [f"(int16_t)({('even', 'odd')[n % 2]} >> {n // 2 * 16})" for n in range(4)]
        else:
            floats = source.dtype == FLOAT32
            start = (
                _FLOAT_START[kind] if floats else {"sum": 0}.get(kind, source.limits[kind == "min"])
            )
            f(f"{'float' if floats else 'int32_t'} {', '.join(f'{t} = {start}' for t in totals)};")
            pick = f"{{0}} = nn_{kind}{'f' * floats}({{0}}, p[{{1}}]);"
            update = {"sum": "{0} += p[{1}];", "prod": "{0} *= p[{1}];"}.get(kind, pick)
            updates = [update.format(total, n) for n, total in enumerate(totals)]
        self._over_taps(f, self.taps, plus("x", first), updates)
        cast = c_type(self.node.output.dtype)
        f(*(f"y[{plus(first, n)}] = ({cast}){self.finish(t)};" for n, t in enumerate(totals)))

    def _over_taps(
        self, f: Function, taps: Sequence[tuple[int | str, int]], at: str, updates: list[str]
    ) -> None:
        if not taps:
            with f.block():
                f(f"const {c_type(self.node.inputs[0].dtype)} *p = {at};", *updates)
            return
        (count, stride), inner = taps[0], taps[1:]
        if isinstance(count, int) and (not inner or self.most_taps <= 9):
            f("NN_UNROLL")
        with f.block(f"for (int k{len(inner)} = 0; k{len(inner)} < {count}; k{len(inner)}++)"):
            self._over_taps(f, inner, plus(at, times(f"k{len(inner)}", stride)), updates)


def _declare_ends(f: Function, node: Node, source: str, target: str) -> None:
    f(f"const {c_type(node.inputs[0].dtype)} *x = {plus('in0', source)};")
    f(f"{c_type(node.output.dtype)} *y = {plus('out0', target)};")


def pool_kernels(node: Node, machine: Machine, repeats: int) -> Iterator[Kernel]:
    op, source = node.op, node.inputs[0]
    assert isinstance(op, Pool)
    (_, height, width, depth), window = source.shape, op.window
    strides = width * depth, depth
    inside = [op.counts(source.shape, axis) for axis in (0, 1)]
    counted = [op.counts(source.shape, axis, op.counted_padding) for axis in (0, 1)]
    firsts = []  # for each output row and column, its first tap within the input
    for axis, counts in enumerate(inside):
        starts = np.arange(len(counts)) * window.stride[axis] - window.padding[axis][0]
        firsts.append(np.where(starts < 0, starts % window.dilation[axis], starts) * (counts > 0))

    def write(f: Function) -> None:
        def per_position(name: str, values: Array, index: str) -> int | str:
            table = values.astype(np.min_scalar_type(values.max()))
            return int(values[0]) if np.ptp(values) == 0 else f"{f.constant(name, table)}[{index}]"

        def finish(total: str) -> str:
            if source.dtype == FLOAT32:
                return clamped(total if op.kind == "max" else f"({total} / (float)divisor)", op)
            if op.kind == "average":
                zeros = f"(divisor - taps) * {source.zero_point}"
                total = f"nn_divide_half_away({total} + {zeros}, divisor)"
            return Int.raw(total, source).clamp(*op.raw_clamp(node.output)).text

        with f.loops("i", node.output.shape[:3]) as (image, *at):
            corner = [
                times(at[axis], window.stride[axis] * strides[axis])
                if window.padding[axis] == (0, 0)
                else times(str(per_position("first", firsts[axis], at[axis])), strides[axis])
                for axis in (0, 1)
            ]
            target = offset((image, *at), dense_strides(node.output.shape)[:3])
            _declare_ends(f, node, plus(times(image, height * strides[0]), *corner), target)
            counts = [per_position("inside", inside[axis], at[axis]) for axis in (0, 1)]
            if op.kind == "average":
                rows, columns = (per_position("counted", counted[n], at[n]) for n in (0, 1))
                f(f"NN_VALUE int divisor = {rows} * {columns}, taps = {counts[0]} * {counts[1]};")
            steps = [window.dilation[axis] * strides[axis] for axis in (0, 1)]
            taps: Sequence[tuple[int | str, int]] = list(zip(counts, steps, strict=True))
            if all(isinstance(count, int) for count in counts):
                taps = [(n, step) for n, step in collapse([int(n) for n in counts], steps)]
            kind = "max" if op.kind == "max" else "sum"
            _Accumulation(node, machine, kind, depth, taps, math.prod(window.size), finish).write(f)

    # An output pixel may be written once no later window starts before it.
    starts = (
        np.add.outer(np.arange(source.shape[0]) * height, firsts[0])[..., None] * width + firsts[1]
    )
    earliest = np.minimum.accumulate(starts.ravel()[::-1])[::-1]
    lead = int((np.arange(earliest.size) - earliest).max()) * depth * source.dtype.itemsize
    cycles = node.output.size * (10 + 2 * math.prod(window.size))
    yield Kernel(f"{op.kind} pool", cycles, write, overlaps=[Overlap(lead)])


def reduce_kernels(node: Node, machine: Machine, repeats: int) -> Iterator[Kernel]:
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
            _Accumulation(node, machine, kind, channels, taps, count, finish).write(f)

    overlap = Overlap() if output.dtype.itemsize <= source.dtype.itemsize else None
    yield Kernel(op.kind, 2 * source.size + 15 * output.size, write, overlaps=[overlap])


def argmax_kernels(node: Node, machine: Machine, repeats: int) -> Iterator[Kernel]:
    op, shape = node.op, node.inputs[0].shape
    assert isinstance(op, ArgMax)
    length, inner = shape[op.axis], math.prod(shape[op.axis + 1 :])

    def write(f: Function) -> None:
        with f.loops("i", [math.prod(shape[: op.axis]), inner]) as at:
            _declare_ends(f, node, offset(at, (length * inner, 1)), offset(at, (inner, 1)))
            f("int best = 0;")
            with f.loop("k", length) as k:
                beats = "><"[op.smallest] + "=" * op.last
                f(f"if (x[{times(k, inner)}] {beats} x[{times('best', inner)}]) best = {k};")
            f("*y = best;")

    yield Kernel("argmax", 8 * node.inputs[0].size, write)


def matmul_kernels(node: Node, machine: Machine, repeats: int) -> Iterator[Kernel]:
    op, (a, b), output = node.op, node.inputs, node.output
    assert isinstance(op, MatMul)
    depth, columns = b.shape[-2:]
    lanes = next(n for n in (4, 3, 2, 1) if columns % n == 0)

    def term(text: str, side: int) -> Int:
        return Int.raw(text, node.inputs[side]) - node.inputs[side].zero_point

    def write(f: Function) -> None:
        if op.rescale:
            total = term("", 0) * term("", 1) * depth
            kind = "int64_t" if total.is_wide else "int32_t"
            x, y = term("a[k]", 0).text, term("b[{}]", 1).text
            result = stored(total.named("t{0}"), op, output, op.rescale).text
        else:
            kind, x, y, result = "float", "a[k]", "b[{}]", clamped("t{0}", op)
        with f.loops("i", output.shape[:-1]) as at, f.loop("c", columns, step=lanes) as c:
            f(
                f"const {c_type(a.dtype)} *a = {plus('in0', offset(at, dense_strides(a.shape)[:-1]))};"
            )
            start = offset(at[:-1], dense_strides(b.shape)[:-2])
            f(f"const {c_type(b.dtype)} *b = {plus('in1', start, c)};")
            f(f"{kind} {', '.join(f't{n} = 0' for n in range(lanes))};")
            with f.block(f"for (int k = 0; k < {depth}; k++)"):
                f(f"const {kind} x = {x};")
                f(*(f"t{n} += x * {y.format(plus(times('k', columns), n))};" for n in range(lanes)))
            target = plus(offset(at, dense_strides(output.shape)[:-1]), c)
            for n in range(lanes):
                f(f"out0[{plus(target, n)}] = ({c_type(output.dtype)}){result.format(n)};")

    yield Kernel("matrix product", output.size * (5 * depth + 15), write)

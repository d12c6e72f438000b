"""Pooling, reductions and argmax."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_type, cast, offset, plus, times
from nnmcu.ir.graph import FLOAT32, INT32, Array, Node, dense_strides
from nnmcu.isa import InstructionSet
from nnmcu.isa.sweeps import Fold, Taps
from nnmcu.kernels.costs import (
    LOAD_CYCLES,
    LOOP_CYCLES,
    STORE_CYCLES,
    float_cycles,
    integer_cycles,
    integer_pace,
)
from nnmcu.kernels.expressions import Int, Real, Value, c_text
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, collapse
from nnmcu.kernels.sweeps import SweepBuilder, TunedSweep, fold_start, fold_update, folded
from nnmcu.kernels.values import divided, stored
from nnmcu.ops import ArgMax, Pool, Reduce
from nnmcu.ops.window import NO_PADDING

_AXES = "row", "column"
_LANES = 4  # channels at a time, in C
_FINISH_CYCLES = 8  # for each output
_PACKED_CYCLES_PER_BYTE = 1
_ARGMAX_CYCLES_PER_VALUE = 7
_MOST_POOLING_ROUTINES = 25  # as many as a 5x5 window with padding all round needs


@dataclass(frozen=True)
class _Accumulation:
    """In C: from `x`, folds a block of values for each of some adjacent channels, into `y`."""

    node: Node
    isa: InstructionSet
    fold: Fold
    channels: int
    taps: Sequence[tuple[int | str, int]]  # counts and strides
    most_taps: int
    finish: Callable[[Value], Value]

    def cycles(self) -> float:
        """For the whole layer."""
        dtype, isa = self.node.inputs[0].dtype, self.isa
        if dtype == FLOAT32:
            each = LOAD_CYCLES + float_cycles(
                "float_add" if self.fold == "sum" else "float_max", isa
            )
        elif self.channels >= _LANES and isa.packed_reduction(self.fold, dtype, self.most_taps):
            each = _PACKED_CYCLES_PER_BYTE * dtype.itemsize
        else:
            each = LOAD_CYCLES + integer_cycles(self.fold, isa)
        loops = LOOP_CYCLES / min(self.channels, _LANES) * (1 + self.most_taps // _LANES)
        finish = _FINISH_CYCLES if self.fold == "sum" else STORE_CYCLES
        pace = 1 if dtype == FLOAT32 else integer_pace(isa, is_unrolled=True)
        return self.node.output.size * (finish + loops + each * self.most_taps) * pace

    def write(self, f: Function) -> None:
        whole = self.channels - self.channels % _LANES
        if whole:
            with f.loop("c", whole, step=_LANES) as first:
                self._lanes(f, first, _LANES)
        if self.channels > whole:
            with f.block() if whole else nullcontext():
                self._lanes(f, str(whole), self.channels - whole)

    def _lanes(self, f: Function, first: str, lanes: int) -> None:
        source, fold = self.node.inputs[0], self.fold
        packed = self.isa.packed_reduction(fold, source.dtype, self.most_taps)
        totals = [f"t{n}" for n in range(lanes)]
        if packed and lanes == len(packed.totals):
            f(packed.declaration)
            updates, totals = list(packed.updates), list(packed.totals)
        else:
            declared = ", ".join(f"{total} = {fold_start(fold, source.dtype)}" for total in totals)
            f(f"{'float' if source.dtype == FLOAT32 else 'int32_t'} {declared};")
            updates = [fold_update(fold, source.dtype, t, f"p[{n}]") for n, t in enumerate(totals)]
        counts = [count for count, _ in self.taps]
        with f.loops("k", counts, unroll=all(isinstance(n, int) for n in counts)) as at:
            start = plus("x", first, offset(at, [step for _, step in self.taps]))
            f(f"const {c_type(source.dtype)} *p = {start};", *updates)
        for n, total in enumerate(totals):
            value = self.finish(folded(total, source.dtype, fold, self.most_taps))
            f(f"y[{plus(first, n)}] = {_as_output(value, self.node)};")


def _as_output(value: Value, node: Node) -> str:
    return cast(value.text, node.output.dtype) if isinstance(value, Int) else c_text(value, {})


def _window_sweep(
    node: Node,
    name: str,
    loops: Sequence[tuple[int, ...]],
    fold: Fold,
    taps: Taps,
    finish: Callable[[Value], Value],
) -> SweepBuilder:
    """From `x` to `y`, along loops that each have a count and a stride in both."""
    counts, reads, writes = zip(*loops or [(1, 1, 1)], strict=True)
    sweep = SweepBuilder(name, counts)
    total = sweep.read_window("x", node.inputs[0].dtype, reads, fold, taps)
    sweep.write("y", node.output.dtype, writes, finish(total))
    return sweep


def _as_taps(loops: Sequence[tuple[int, ...]]) -> Taps:
    return tuple((count, stride) for count, stride in loops)


def _declare_ends(f: Function, node: Node, source: str, target: str) -> None:
    f(f"const {c_type(node.inputs[0].dtype)} *x = {plus('in0', source)};")
    f(f"{c_type(node.output.dtype)} *y = {plus('out0', target)};")


def pool_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    assert isinstance(node.op, Pool)
    pooling = _Pooling(node, node.op, setting.isa)
    title, overlaps = f"{node.op.kind} pool", [pooling.overlap()]
    yield Kernel(title, pooling.cycles_in_c(), pooling.write, overlaps=overlaps)
    if blocks := pooling.tuned_blocks():
        sweeps = [block.sweep for block in blocks]
        yield Kernel(
            sweeps[0].titled(title),
            node.output.shape[0] * sum(block.calls * block.sweep.cycles for block in blocks),
            lambda f: pooling.write_blocks(f, blocks),
            overlaps=overlaps,
            code_bytes=sum(sweep.code_bytes for sweep in sweeps[1:]),
        )


@dataclass(frozen=True)
class _Block:
    """Outputs of a pooling layer whose windows are all alike, and the microkernel for them."""

    rows: range
    columns: range
    calls: int  # one for all the rows, or one for each
    sweep: TunedSweep


@dataclass(frozen=True)
class _Pooling:
    """A pooling layer. Windows that the border cuts short get a loop of their own."""

    node: Node
    op: Pool
    isa: InstructionSet

    @property
    def _fold(self) -> Fold:
        return "max" if self.op.kind == "max" else "sum"

    def _counted(self, axis: int) -> Array:
        return self.op.counts(self.node.inputs[0].shape, axis, self.op.counted_padding)

    def _tap_strides(self) -> list[int]:
        strides = dense_strides(self.node.inputs[0].shape)
        return [self.op.window.dilation[axis] * strides[1 + axis] for axis in (0, 1)]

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

    def _finish(self, taps: Int, divisor: Int, total: Value) -> Value:
        """The output of a window with `taps` inputs. The others that it counts are zeros."""
        op, source = self.op, self.node.inputs[0]
        if isinstance(total, Real):
            share = Real.of(1 / divisor.constant) if divisor.constant else Real("share")
            return (total if op.kind == "max" else total * share).clamp(*op.clamp)
        if op.kind == "average":
            if divisor is not taps:
                total += (divisor - taps) * source.zero_point
            total = divided(total, divisor)
        return total.assume(*source.limits).clamp(*op.raw_clamp(self.node.output))

    def _accumulation(
        self, loops: Sequence[tuple[int | str, int]], taps: Int, divisor: Int
    ) -> _Accumulation:
        depth, most = self.node.output.shape[3], math.prod(self.op.window.size)
        finish = functools.partial(self._finish, taps, divisor)
        return _Accumulation(self.node, self.isa, self._fold, depth, loops, most, finish)

    def _whole_windows(self) -> _Accumulation:
        taps = Int.of(math.prod(self.op.window.size))
        loops = _as_taps(collapse(self.op.window.size, self._tap_strides()))
        return self._accumulation(loops, taps, taps)

    def cycles_in_c(self) -> float:
        return self._whole_windows().cycles()

    def write(self, f: Function) -> None:
        node, window = self.node, self.op.window

        def varying(name: str, values: Array, index: str) -> Int:
            if np.ptp(values) == 0:
                return Int.of(int(values[0]))
            table = f.constant(name, values.astype(np.min_scalar_type(values.max())))
            return Int(f"{table}[{index}]", int(values.min()), int(values.max()))

        with f.loops("i", node.output.shape[:3]) as (image, *at):
            strides = dense_strides(node.inputs[0].shape)
            corner = (
                times(at[n], window.stride[n] * strides[1 + n])
                if window.padding[n] == (0, 0)
                else times(varying(f"first_{axis}", self._firsts(n), at[n]).text, strides[1 + n])
                for n, axis in enumerate(_AXES)
            )
            source = plus(times(image, strides[0]), *corner)
            _declare_ends(
                f, node, source, offset((image, *at), dense_strides(node.output.shape)[:3])
            )
            inside = [varying(f"{_AXES[n]}s_inside", self._inside(n), at[n]) for n in (0, 1)]
            taps, most = inside[0] * inside[1], math.prod(window.size)
            if taps.low == most:
                self._whole_windows().write(f)
                return
            if taps.high == most:
                with f.block(f"if ({c_text(taps, {})} == {most})"):
                    self._whole_windows().write(f)
            with f.block("else") if taps.high == most else nullcontext():
                divisor = taps
                if self.op.kind == "average" and self.op.counted_padding != NO_PADDING:
                    rows, columns = (
                        varying(f"{_AXES[n]}s_counted", self._counted(n), at[n]) for n in (0, 1)
                    )
                    divisor = rows * columns
                is_float = node.output.dtype == FLOAT32
                if self.op.kind == "average" and is_float and divisor.constant is None:
                    f(f"const float share = 1.0f / (float){divisor.text};")
                loops = zip(
                    (each.constant or each.text for each in inside),
                    self._tap_strides(),
                    strict=True,
                )
                self._accumulation(list(loops), taps, divisor).write(f)

    def _runs(self, axis: int) -> list[range]:
        """The output rows or columns, cut wherever the border changes their windows."""
        firsts, inside, counted = self._firsts(axis), self._inside(axis), self._counted(axis)
        shifts = firsts - np.arange(len(firsts)) * self.op.window.stride[axis]
        changes = np.diff([shifts, inside, counted]).any(0)
        edges = [0, *(np.flatnonzero(changes) + 1).tolist(), len(firsts)]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def tuned_blocks(self) -> list[_Block]:
        """Empty unless there is a microkernel for each block."""
        node, stride, blocks = self.node, self.op.window.stride, []
        row_runs, column_runs = self._runs(0), self._runs(1)
        has_empty_windows = not (self._inside(0).all() and self._inside(1).all())
        if has_empty_windows or len(row_runs) * len(column_runs) > _MOST_POOLING_ROUTINES:
            return []
        reads = (np.array(dense_strides(node.inputs[0].shape)[1:]) * (*stride, 1)).tolist()
        writes = dense_strides(node.output.shape)[1:]
        for rows, columns in itertools.product(row_runs, column_runs):
            # The outputs must be written in order, since they may lie over the input.
            calls = len(rows) if len(column_runs) > 1 else 1
            loops = collapse(
                (len(rows) // calls, len(columns), node.output.shape[3]), reads, writes
            )
            corner = list(enumerate((rows[0], columns[0])))
            sizes = [int(self._inside(axis)[n]) for axis, n in corner]
            divisor = math.prod(int(self._counted(axis)[n]) for axis, n in corner)
            finish = functools.partial(self._finish, Int.of(math.prod(sizes)), Int.of(divisor))
            name, taps = f"{self.op.kind}_pool", _as_taps(collapse(sizes, self._tap_strides()))
            sweep = _window_sweep(node, name, loops, self._fold, taps, finish).tuned(self.isa)
            if sweep is None:
                return []
            blocks.append(_Block(rows, columns, calls, sweep))
        return blocks

    def write_blocks(self, f: Function, blocks: Sequence[_Block]) -> None:
        node = self.node
        reads, writes = (dense_strides(each.shape)[:3] for each in (node.inputs[0], node.output))
        steps = reads[0], self.op.window.stride[0] * reads[1]
        with f.loop("image", node.output.shape[0]) as image:
            for (rows, calls), group in itertools.groupby(blocks, lambda b: (b.rows, b.calls)):
                with f.loop("row", calls) as row:
                    for block in group:
                        corner = rows[0], block.columns[0]
                        first = sum(self._firsts(n)[corner[n]] * reads[1 + n] for n in (0, 1))
                        source = plus(offset((image, row), steps), int(first))
                        target = plus(
                            offset((image, row), writes[:2]), int(np.dot(corner, writes[1:]))
                        )
                        block.sweep.write(f, x=plus("in0", source), y=plus("out0", target))


def reduce_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, source, output, isa = node.op, node.inputs[0], node.output, setting.isa
    assert isinstance(op, Reduce)
    count, strides = source.size // output.size, dense_strides(source.shape)
    fold: Fold = "sum" if op.kind == "mean" else op.kind
    kept = collapse(output.shape, strides, dense_strides(output.shape))
    outer, channels = (kept[:-1], kept[-1][0]) if kept and kept[-1][1] == 1 else (kept, 1)
    lengths = [n if axis in op.axes else 1 for axis, n in enumerate(source.shape)]
    taps = _as_taps(collapse(lengths, strides))
    overlaps = [Overlap() if output.dtype.itemsize <= source.dtype.itemsize else None]

    def finish(total: Value) -> Value:
        if isinstance(total, Real):
            return (total * (1 / count) if op.kind == "mean" else total).clamp(*op.clamp)
        return stored(
            total - (count if op.rescale else 1) * source.zero_point, op, output, op.rescale
        )

    def for_each_block(write_block: Callable[[Function], None], f: Function) -> None:
        with f.loops("i", [loop[0] for loop in outer]) as at:
            _declare_ends(f, node, *(offset(at, [loop[n] for loop in outer]) for n in (1, 2)))
            write_block(f)

    in_c = _Accumulation(node, isa, fold, channels, taps, count, finish)
    write = functools.partial(for_each_block, in_c.write)
    yield Kernel(op.kind, in_c.cycles(), write, overlaps=overlaps)

    if across := _window_sweep(node, op.kind, kept, fold, taps, finish).tuned(isa):
        write = functools.partial(across.write, x="in0", y="out0")
        yield Kernel(across.titled(op.kind), across.cycles, write, overlaps=overlaps)

    if taps != ((count, 1),):
        return
    row = SweepBuilder(fold, [count])
    total_type = FLOAT32 if source.dtype == FLOAT32 else INT32
    row.fold("total", total_type, fold, row.read("x", source.dtype, [1]))
    if along := row.tuned(isa):

        def write_row(f: Function) -> None:
            along.write(f)
            f(f"*y = {_as_output(finish(folded('total', source.dtype, fold, count)), node)};")

        cycles = output.size * (along.cycles + _FINISH_CYCLES)
        write = functools.partial(for_each_block, write_row)
        yield Kernel(along.titled(f"{op.kind} of rows"), cycles, write, overlaps=overlaps)


def argmax_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, shape = node.op, node.inputs[0].shape
    assert isinstance(op, ArgMax)
    length, inner = shape[op.axis], math.prod(shape[op.axis + 1 :])

    def write(f: Function) -> None:
        if length == 1:
            f.fill("out0", np.int32(0), node.output.nbytes)
            return
        with f.loops("i", [math.prod(shape[: op.axis]), inner]) as at:
            _declare_ends(f, node, offset(at, (length * inner, 1)), offset(at, (inner, 1)))
            f("int32_t best = 0;", f"{c_type(node.inputs[0].dtype)} extreme = x[0];")
            with f.loop("k", length, start=1) as k:
                beats = ("<" if op.smallest else ">") + ("=" if op.last else "")
                value = f"x[{times(k, inner)}]"
                f(f"if ({value} {beats} extreme) extreme = {value}, best = {k};")
            f("*y = best;")

    yield Kernel("argmax", _ARGMAX_CYCLES_PER_VALUE * node.inputs[0].size, write)

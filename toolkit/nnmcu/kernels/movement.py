"""Kernels that only move values."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_float, offset, plus, times
from nnmcu.ir.graph import DType, Node, Tensor, dense_strides
from nnmcu.isa import InstructionSet, instruction_set
from nnmcu.kernels.costs import move_cycles
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, collapse
from nnmcu.kernels.sweeps import SweepBuilder, TunedSweep
from nnmcu.machine import Machine
from nnmcu.ops import Concat, Pad, Slice, Take, Transpose

_LONGEST_INLINE_RUN = 64  # bytes
_MOST_INLINE_VALUES = 4  # where they are copied one by one
_LEAST_VALUES_TO_UNROLL = 256
_CALL_CYCLES = 12  # of the layer's own function
_VALUES_SET_ONE_BY_ONE = 16  # at the start of a fill
# Costs count moves, each a load and a store, since what those take on a core sets the pace of all.
_LOOP_MOVES, _UNROLLED_LOOP_MOVES, _CALL_MOVES = 2.2, 0.8, 16
_BLOCK_MOVES_PER_BYTE, _UNALIGNED_MOVES_PER_BYTE, _BYTEWISE_MOVES_PER_BYTE = 0.24, 0.6, 2.7


def write_run(
    f: Function, machine: Machine, size: int, source: str, target: str, count: int
) -> None:
    """Copies `count` values of `size` bytes, upwards."""
    isa = instruction_set(machine)
    if not _is_inline(isa, size, count):
        f(f"nn_copy({target}, {source}, {count * size});")
        return
    per_word = 4 // size
    words = _inline_words(isa, size, count)
    for n in range(0, words * per_word, per_word):
        f(f"nn_store4({plus(target, n)}, nn_load4({plus(source, n)}));")
    for n in range(words * per_word, count):
        f(f"{_element(target, n)} = {_element(source, n)};")


def _is_inline(isa: InstructionSet, size: int, count: int) -> bool:
    is_short = count * size <= _LONGEST_INLINE_RUN
    return is_short and (isa.unaligned_access or count <= _MOST_INLINE_VALUES)


def _inline_words(isa: InstructionSet, size: int, count: int) -> int:
    """Those that hold several values each."""
    return count * size // 4 if isa.unaligned_access and size < 4 else 0


def _run_cycles(isa: InstructionSet, size: int, count: int, is_aligned: bool = True) -> float:
    """Of what `write_run` writes."""
    if _is_inline(isa, size, count):
        words = _inline_words(isa, size, count)
        return move_cycles(isa) * (words + count - words * 4 // size)
    per_byte = _UNALIGNED_MOVES_PER_BYTE if isa.unaligned_access else _BYTEWISE_MOVES_PER_BYTE
    if isa.has_vectors:
        per_byte = _BLOCK_MOVES_PER_BYTE / 2
    elif is_aligned:
        per_byte = _BLOCK_MOVES_PER_BYTE
    return move_cycles(isa) * (_CALL_MOVES + per_byte * count * size)


def _element(pointer: str, index: int) -> str:
    """For a pointer that is a name plus an offset."""
    name, _, start = pointer.partition(" + ")
    if name.isidentifier():
        return f"{name}[{plus(start or 0, index)}]"
    return f"({pointer})[{index}]"


def copy_kernel(tensor: Tensor, machine: Machine) -> Kernel:
    def write(f: Function) -> None:
        write_run(f, machine, tensor.dtype.itemsize, "in0", "out0", tensor.size)

    isa = instruction_set(machine)
    cycles = _CALL_CYCLES + _run_cycles(isa, tensor.dtype.itemsize, tensor.size)
    return Kernel("copy", cycles, write, overlaps=[Overlap()])


@dataclass(frozen=True)
class _StridedCopy:
    """Nested loops from an input to the output. Offsets and strides count values."""

    source: str
    source_offset: int
    target_offset: int
    loops: list[tuple[int, ...]]  # each with its count, and its strides in the source and target

    @property
    def run(self) -> int:
        """The number of values that lie next to one another on both sides."""
        return self.loops[-1][0] if self.loops and self.loops[-1][1:] == (1, 1) else 1

    @property
    def outer(self) -> list[tuple[int, ...]]:
        """The loops over the runs."""
        return self.loops[:-1] if self.run > 1 else self.loops

    def is_unrolled(self, output: Tensor) -> bool:
        return self.run == 1 and output.size >= _LEAST_VALUES_TO_UNROLL

    def cycles_in_c(self, isa: InstructionSet, output: Tensor) -> float:
        size = output.dtype.itemsize
        steps = [self.source_offset, self.target_offset]
        steps += [step for loop in self.outer for step in loop[1:]]
        each = _run_cycles(isa, size, self.run, math.gcd(*steps) * size % 4 == 0)
        loop = _UNROLLED_LOOP_MOVES if self.is_unrolled(output) else _LOOP_MOVES
        return math.prod(n for n, _, _ in self.outer) * (each + loop * move_cycles(isa))

    def write(self, f: Function, machine: Machine, output: Tensor) -> None:
        outer = self.outer
        with f.loops("i", [loop[0] for loop in outer], unroll=self.is_unrolled(output)) as at:
            start, to = (offset(at, [loop[side] for loop in outer]) for side in (1, 2))
            source = plus(self.source, start, self.source_offset)
            target = plus("out0", to, self.target_offset)
            write_run(f, machine, output.dtype.itemsize, source, target, self.run)

    def tuned(self, isa: InstructionSet, dtype: DType) -> TunedSweep | None:
        """A microkernel pays only where the runs are too short for `nn_copy`. It reads forwards."""
        if not self.loops or self.run * dtype.itemsize > _LONGEST_INLINE_RUN:
            return None
        counts, reads, writes = zip(*self.loops, strict=True)
        if min(reads) < 0:
            return None
        sweep, dtype = SweepBuilder("copy", counts), np.dtype(f"i{dtype.itemsize}")
        sweep.write("out0", dtype, writes, sweep.read("in0", dtype, reads))
        return sweep.tuned(isa)


def movement_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, output, title = node.op, node.output, type(node.op).__name__.lower()
    isa, copies = setting.isa, list(_strided_copies(node))
    if isinstance(op, Take) and not copies:
        yield _take_kernel(setting, node, op)
        return
    sweeps = [copy.tuned(isa, output.dtype) for copy in copies]
    border = _border_kernel(node, op, isa) if isinstance(op, Pad) else None

    def cycles(sweeps: Sequence[TunedSweep | None]) -> float:
        pairs = zip(copies, sweeps, strict=True)
        copying = sum(n.cycles if n else copy.cycles_in_c(isa, output) for copy, n in pairs)
        return _CALL_CYCLES + copying + (border.cycles if border else 0)

    def write(f: Function, sweeps: Sequence[TunedSweep | None]) -> None:
        if border:
            border.write(f)
        for copy, sweep in zip(copies, sweeps, strict=True):
            if sweep:
                source = plus(copy.source, copy.source_offset)
                sweep.write(f, in0=source, out0=plus("out0", copy.target_offset))
            else:
                copy.write(f, setting.machine, output)

    # A slice that runs forwards writes each value no later in its tensor than it was read.
    forwards = isinstance(op, Slice) and all(kept.step > 0 for kept in op.ranges)
    in_c = [None] * len(copies)
    overlaps = [Overlap()] if forwards else []
    yield Kernel(title, cycles(in_c), functools.partial(write, sweeps=in_c), overlaps=overlaps)
    if tuned := list(filter(None, sweeps)):
        yield Kernel(
            tuned[0].titled(title),
            cycles(sweeps),
            functools.partial(write, sweeps=sweeps),
            overlaps=overlaps,
            code_bytes=sum(sweep.code_bytes for sweep in tuned),
        )


def _strided_copies(node: Node) -> Iterator[_StridedCopy]:
    op, source, output = node.op, node.inputs[0], node.output
    reads, writes = dense_strides(source.shape), dense_strides(output.shape)
    if isinstance(op, Transpose):
        steps = [reads[axis] for axis in op.order]
        yield _StridedCopy("in0", 0, 0, collapse(output.shape, steps, writes))
    elif isinstance(op, Slice):
        start = int(np.dot([kept.start for kept in op.ranges], reads))
        steps = [kept.step * stride for kept, stride in zip(op.ranges, reads, strict=True)]
        yield _StridedCopy("in0", start, 0, collapse(output.shape, steps, writes))
    elif isinstance(op, Concat):
        start = 0
        for n, part in enumerate(node.inputs):
            loops = collapse(part.shape, dense_strides(part.shape), writes)
            yield _StridedCopy(f"in{n}", 0, start, loops)
            start += part.shape[op.axis] * writes[op.axis]
    elif isinstance(op, Take):
        if found := _as_loops(op.indices):
            axis, counts = op.axis, [count for count, _ in found]
            shape = (*output.shape[:axis], *counts, *output.shape[axis + 1 :])
            steps = [*reads[:axis], *(step * reads[axis] for _, step in found), *reads[axis + 1 :]]
            loops = collapse(shape, steps, dense_strides(shape))
            yield _StridedCopy("in0", op.indices[0] * reads[axis], 0, loops)
    else:
        assert isinstance(op, Pad)
        start = int(np.dot([before for before, _ in op.amounts], writes))
        yield _StridedCopy("in0", 0, start, collapse(source.shape, reads, writes))


def _as_loops(indices: Sequence[int]) -> list[tuple[int, int]]:
    """Two loops, each a count and a step, that give these indices. Empty if none do.

    Those of overlapping frames, of tiling and of repeating each value are all of this kind.
    """
    steps = np.diff(indices)
    inner = 1 + int(np.argmax(steps != steps[0])) if len(steps) else 1
    if inner == 1 or len(indices) % inner:
        return []
    rows = np.reshape(indices, (-1, inner))
    loops = [(len(rows), int(rows[1, 0] - rows[0, 0])), (inner, int(steps[0]))]
    down, across = (np.arange(count) * step for count, step in loops)
    return loops if np.array_equal(rows, indices[0] + np.add.outer(down, across)) else []


def _border_kernel(node: Node, op: Pad, isa: InstructionSet) -> Kernel:
    """Sets the padding value by value, or fills the whole output if that is faster."""
    source, output = node.inputs[0], node.output
    raw = str(output.to_raw(np.array(op.value))) if output.quant else c_float(op.value)
    strides, first = dense_strides(output.shape), min(_VALUES_SET_ONE_BY_ONE, output.size)

    def write_sides(f: Function) -> None:
        corner = 0
        for axis, (before, after) in enumerate(op.amounts):
            step, end = strides[axis], before + source.shape[axis]
            for start, length in ((0, before), (end, after)):
                if length:
                    with f.loops("i", [*source.shape[:axis], length * step]) as at:
                        place = offset(at, [*strides[:axis], 1])
                        f(f"out0[{plus(place, corner + start * step)}] = {raw};")
            corner += before * step

    def write_all(f: Function) -> None:
        """Sets a few values, and doubles them until all are set."""
        with f.loop("i", first) as index:
            f(f"out0[{index}] = {raw};")
        if first < output.size:
            with f.block(f"for (int n = {first}; n < {output.size}; n *= 2)"):
                count = f"nn_min(n, {output.size} - n)"
                f(f"nn_copy(out0 + n, out0, {count} * {output.dtype.itemsize});")

    each = _LOOP_MOVES * move_cycles(isa)
    calls = math.ceil(math.log2(output.size / first)) * _CALL_MOVES * move_cycles(isa)
    doubling = calls + _run_cycles(isa, output.dtype.itemsize, output.size - first)
    sides = Kernel("sides", each * (output.size - source.size), write_sides)
    return min(sides, Kernel("fill", each * first + doubling, write_all), key=lambda n: n.cycles)


def _take_kernel(setting: Setting, node: Node, op: Take) -> Kernel:
    """With a table of the indices."""
    shape, size, isa = node.inputs[0].shape, node.output.dtype.itemsize, setting.isa
    outer, run = math.prod(shape[: op.axis]), math.prod(shape[op.axis + 1 :])

    def write(f: Function) -> None:
        indices = f.constant("indices", np.array(op.indices, np.min_scalar_type(max(op.indices))))
        with f.loops("i", [outer, len(op.indices)]) as (row, index):
            start = times(row, shape[op.axis] * run), times(f"{indices}[{index}]", run)
            target = plus("out0", offset((row, index), (len(op.indices) * run, run)))
            write_run(f, setting.machine, size, plus("in0", *start), target, run)

    each = _run_cycles(isa, size, run, run * size % 4 == 0) + _LOOP_MOVES * move_cycles(isa)
    return Kernel("take", _CALL_CYCLES + outer * len(op.indices) * each, write)

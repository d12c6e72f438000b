"""Kernels that only move values."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_float, offset, plus, times
from nnmcu.ir.graph import DType, Node, Tensor, dense_strides
from nnmcu.isa import InstructionSet, instruction_set
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, collapse
from nnmcu.kernels.sweeps import SweepBuilder, TunedSweep
from nnmcu.machine import Machine
from nnmcu.ops import Concat, Pad, Slice, Take, Transpose

_LONGEST_INLINE_RUN = 64  # bytes
_MOST_INLINE_VALUES = 4  # where they are copied one by one
_LEAST_VALUES_TO_UNROLL = 256
_VALUES_SET_ONE_BY_ONE = 16  # at the start of a fill
_CALL_CYCLES, _COPY_CYCLES_PER_BYTE, _MOVE_CYCLES_PER_VALUE = 30, 1, 4


def write_run(
    f: Function, machine: Machine, size: int, source: str, target: str, count: int
) -> None:
    """Copies `count` values of `size` bytes, upwards."""
    by_words = instruction_set(machine).unaligned_access
    if count * size > _LONGEST_INLINE_RUN or (count > _MOST_INLINE_VALUES and not by_words):
        f(f"nn_copy({target}, {source}, {count * size});")
        return
    per_word = 4 // size
    words = count // per_word if by_words and per_word > 1 else 0
    for n in range(0, words * per_word, per_word):
        f(f"nn_store4({plus(target, n)}, nn_load4({plus(source, n)}));")
    for n in range(words * per_word, count):
        f(f"{_element(target, n)} = {_element(source, n)};")


def _element(pointer: str, index: int) -> str:
    """For a pointer that is a name plus an offset."""
    name, _, start = pointer.partition(" + ")
    if name.isidentifier():
        return f"{name}[{plus(start or 0, index)}]"
    return f"({pointer})[{index}]"


def copy_kernel(tensor: Tensor, machine: Machine) -> Kernel:
    def write(f: Function) -> None:
        write_run(f, machine, tensor.dtype.itemsize, "in0", "out0", tensor.size)

    cycles = _CALL_CYCLES + _COPY_CYCLES_PER_BYTE * tensor.nbytes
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

    def write(self, f: Function, machine: Machine, output: Tensor) -> None:
        outer = self.loops[:-1] if self.run > 1 else self.loops
        many = self.run == 1 and output.size >= _LEAST_VALUES_TO_UNROLL
        with f.loops("i", [loop[0] for loop in outer], unroll=many) as at:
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
        sweep = SweepBuilder("copy", counts)
        sweep.write("out0", dtype, writes, sweep.read("in0", dtype, reads))
        return sweep.tuned(isa)


def movement_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, output, title = node.op, node.output, type(node.op).__name__.lower()
    cycles = _MOVE_CYCLES_PER_VALUE * output.size
    if isinstance(op, Take):
        yield Kernel(title, cycles, lambda f: _write_take(f, setting.machine, node, op))
        return
    copies = list(_strided_copies(node))
    sweeps = [copy.tuned(setting.isa, output.dtype) for copy in copies]

    def write(f: Function, sweeps: Sequence[TunedSweep | None]) -> None:
        if isinstance(op, Pad):
            _write_fill(f, output, op.value)
        for copy, sweep in zip(copies, sweeps, strict=True):
            if sweep:
                source = plus(copy.source, copy.source_offset)
                sweep.write(f, in0=source, out0=plus("out0", copy.target_offset))
            else:
                copy.write(f, setting.machine, output)

    # A slice that runs forwards writes each value no later in its tensor than it was read.
    forwards = isinstance(op, Slice) and all(kept.step > 0 for kept in op.ranges)
    in_c = functools.partial(write, sweeps=[None] * len(copies))
    yield Kernel(title, cycles, in_c, overlaps=[Overlap()] if forwards else [])
    if tuned := [(copy, sweep) for copy, sweep in zip(copies, sweeps, strict=True) if sweep]:
        values = sum(math.prod(loop[0] for loop in copy.loops) for copy, _ in tuned)
        yield Kernel(
            tuned[0][1].titled(title),
            cycles - _MOVE_CYCLES_PER_VALUE * values + sum(sweep.cycles for _, sweep in tuned),
            functools.partial(write, sweeps=sweeps),
            code_bytes=sum(sweep.code_bytes for _, sweep in tuned),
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
    else:
        assert isinstance(op, Pad)
        start = int(np.dot([before for before, _ in op.amounts], writes))
        yield _StridedCopy("in0", 0, start, collapse(source.shape, reads, writes))


def _write_fill(f: Function, output: Tensor, value: float) -> None:
    """Sets a few values, and doubles them until all are set."""
    raw = str(output.to_raw(np.array(value))) if output.quant else c_float(value)
    first = min(_VALUES_SET_ONE_BY_ONE, output.size)
    with f.loop("i", first) as index:
        f(f"out0[{index}] = {raw};")
    if first < output.size:
        with f.block(f"for (int n = {first}; n < {output.size}; n *= 2)"):
            f(f"nn_copy(out0 + n, out0, nn_min(n, {output.size} - n) * {output.dtype.itemsize});")


def _write_take(f: Function, machine: Machine, node: Node, op: Take) -> None:
    shape = node.inputs[0].shape
    outer, run = math.prod(shape[: op.axis]), math.prod(shape[op.axis + 1 :])
    kind = np.min_scalar_type(max(op.indices))
    indices = f.constant("indices", np.array(op.indices, kind))
    with f.loops("i", [outer, len(op.indices)]) as (row, index):
        source = plus("in0", times(row, shape[op.axis] * run), times(f"{indices}[{index}]", run))
        target = plus("out0", offset((row, index), (len(op.indices) * run, run)))
        write_run(f, machine, node.output.dtype.itemsize, source, target, run)

"""Kernels that only move values."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from nnmcu.ctext import c_float, offset, plus, times
from nnmcu.ir.graph import Node, Tensor
from nnmcu.isa import instruction_set
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, collapse, dense_strides
from nnmcu.machine import Machine
from nnmcu.ops import Concat, Pad, Slice, Take, Transpose

_LONGEST_INLINE_RUN = 64  # bytes
_MOST_INLINE_VALUES = 4  # where they are copied one by one
_LEAST_VALUES_TO_UNROLL = 256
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
    f(*(f"({target})[{n}] = ({source})[{n}];" for n in range(words * per_word, count)))


def copy_kernel(tensor: Tensor, machine: Machine) -> Kernel:
    def write(f: Function) -> None:
        write_run(f, machine, tensor.dtype.itemsize, "in0", "out0", tensor.size)

    cycles = _CALL_CYCLES + _COPY_CYCLES_PER_BYTE * tensor.nbytes
    return Kernel("copy", cycles, write, overlaps=[Overlap()])


def movement_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    def write(f: Function) -> None:
        _Mover(f, node, setting.machine).write()

    # A slice that runs forwards writes each value no later in its tensor than it was read.
    forwards = isinstance(node.op, Slice) and all(kept.step > 0 for kept in node.op.ranges)
    overlaps = [Overlap()] if forwards else []
    cycles = _MOVE_CYCLES_PER_VALUE * node.output.size
    yield Kernel(type(node.op).__name__.lower(), cycles, write, overlaps=overlaps)


class _Mover:
    """Writes the loops of one node that only moves values."""

    def __init__(self, f: Function, node: Node, machine: Machine) -> None:
        self.f, self.node, self.size = f, node, node.output.dtype.itemsize
        self._run = functools.partial(write_run, f, machine, self.size)

    def write(self) -> None:
        op, source, output = self.node.op, self.node.inputs[0], self.node.output
        reads, writes = dense_strides(source.shape), dense_strides(output.shape)
        if isinstance(op, Transpose):
            self._copy("in0", "out0", output.shape, [reads[axis] for axis in op.order], writes)
        elif isinstance(op, Slice):
            start = int(np.dot([kept.start for kept in op.ranges], reads))
            steps = [kept.step * stride for kept, stride in zip(op.ranges, reads, strict=True)]
            self._copy(plus("in0", start), "out0", output.shape, steps, writes)
        elif isinstance(op, Concat):
            start = 0
            for n, part in enumerate(self.node.inputs):
                self._copy(
                    f"in{n}", plus("out0", start), part.shape, dense_strides(part.shape), writes
                )
                start += part.shape[op.axis] * writes[op.axis]
        elif isinstance(op, Pad):
            self._fill(op.value)
            start = int(np.dot([before for before, _ in op.amounts], writes))
            self._copy("in0", plus("out0", start), source.shape, reads, writes)
        else:
            assert isinstance(op, Take)
            self._take(op)

    def _copy(
        self,
        source: str,
        target: str,
        counts: Sequence[int],
        reads: Sequence[int],
        writes: Sequence[int],
    ) -> None:
        loops, run = collapse(counts, reads, writes), 1
        if loops and loops[-1][1:] == (1, 1):
            run = loops.pop()[0]
        many = run == 1 and self.node.output.size >= _LEAST_VALUES_TO_UNROLL
        with self.f.loops("i", [loop[0] for loop in loops], unroll=many) as at:
            start, to = (offset(at, [loop[side] for loop in loops]) for side in (1, 2))
            self._run(plus(source, start), plus(target, to), run)

    def _fill(self, value: float) -> None:
        """Sets a few values, and doubles them until all are set."""
        output = self.node.output
        raw = str(output.to_raw(np.array(value))) if output.quant else c_float(value)
        first = min(16, output.size)
        with self.f.loop("i", first) as index:
            self.f(f"out0[{index}] = {raw};")
        with self.f.block(f"for (int n = {first}; n < {output.size}; n *= 2)"):
            self.f(f"nn_copy(out0 + n, out0, nn_min(n, {output.size} - n) * {self.size});")

    def _take(self, op: Take) -> None:
        shape = self.node.inputs[0].shape
        outer, run = int(np.prod(shape[: op.axis])), int(np.prod(shape[op.axis + 1 :]))
        kind = np.min_scalar_type(max(op.indices))
        indices = self.f.constant("indices", np.array(op.indices, kind))
        with self.f.loops("i", [outer, len(op.indices)]) as (row, index):
            source = plus(
                "in0", times(row, shape[op.axis] * run), times(f"{indices}[{index}]", run)
            )
            self._run(source, plus("out0", offset((row, index), (len(op.indices) * run, run))), run)

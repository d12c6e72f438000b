"""How each op treats positions along one axis, so that it can compute just some of them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import Array, Node, Op
from nnmcu.ops.movement import with_length
from nnmcu.ops.reach import Reach, Windowed, window_reach, with_dilation, with_padding
from nnmcu.ops.spectra import Spectrogram

_MOST_UPSAMPLING = 16


@dataclass(frozen=True, eq=False)
class Part:
    """An op that makes some positions of a node's output, from some positions of its inputs."""

    op: Op
    makes: Array
    reads: Sequence[Array | None]  # for each input; None is all of it, and an empty one is left out


@dataclass(frozen=True, eq=False)
class AxisMap:
    """A node, seen along one axis of one of its inputs.

    This base class is for ops that treat each position on its own, and all of them alike.
    """

    node: Node
    index: int  # of the input
    axis: int

    @property
    def length(self) -> int:
        """Of the input."""
        return self.node.inputs[self.index].shape[self.axis]

    @property
    def output_axis(self) -> int:
        op = self.node.op
        return op.order.index(self.axis) if isinstance(op, ops.Transpose) else self.axis

    @property
    def ratio(self) -> Fraction:
        """How far the output moves if the input moves by one position."""
        return Fraction(1)

    def follows(self, index: int) -> bool:
        """Whether an input is read position by position. Otherwise each output reads all of it."""
        if isinstance(self.node.op, ops.Gather):
            return index == 1
        if isinstance(self.node.op, ops.MatMul) and self.axis == len(self.node.output.shape) - 2:
            return index == 0
        return self.node.inputs[index].shape[self.axis] == self.length

    def within(self, inputs: range) -> range:
        """The outputs that one and the same function makes of nothing but these inputs."""
        return inputs

    def parts(self, runs: Sequence[range]) -> list[Part]:
        """Parts that make at least these outputs. One call can make them all, with one reading of
        its weights."""
        makes = np.concatenate([_positions(run) for run in runs])
        reads = [makes if self.follows(n) else None for n in range(len(self.node.inputs))]
        return [Part(self.node.op, makes, reads)]


class _RunByRun(AxisMap):
    """For ops that relate neighbouring positions, and so need a part for each run of outputs."""

    def parts(self, runs: Sequence[range]) -> list[Part]:
        return [self.part(run) for run in runs]

    def part(self, run: range) -> Part:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class _Sliding(_RunByRun):
    """Convolution, pooling, framing, padding and slicing: each output reads a run of inputs."""

    reach: Reach

    @property
    def ratio(self) -> Fraction:
        return Fraction(1, self.reach.stride)

    def within(self, inputs: range) -> range:
        return self.reach.within(inputs)

    def part(self, run: range) -> Part:
        op, axis = self.node.op, self.axis
        if isinstance(op, Spectrogram):
            op, samples = op.part(run, self.length)
            return Part(op, _positions(run), [_positions(samples)])
        touching = self.reach.touching(range(self.length))  # a part cannot read padding alone
        run = range(min(run.start, touching.stop - 1), max(run.stop, touching.start + 1))
        padded = self.reach.of(run)
        sides = max(-padded.start, 0), max(padded.stop - self.length, 0)
        reads = np.arange(padded.start + sides[0], padded.stop - sides[1])
        if isinstance(op, ops.Pad):
            op = replace(op, amounts=(*op.amounts[:axis], sides, *op.amounts[axis + 1 :]))
        elif isinstance(op, ops.Slice):
            kept = range(0, len(reads), self.reach.stride)
            op = ops.Slice((*op.ranges[:axis], kept, *op.ranges[axis + 1 :]))
        else:
            assert isinstance(op, Windowed)
            op, dilation = with_padding(op, axis, sides), op.window.dilation[axis - 1]
            extent = (len(run) - 1) * self.reach.stride + 1  # of the inputs that one tap reads
            if extent < dilation and sides == (0, 0):  # leave out the gaps between the taps
                reads = reads[(reads - reads[0]) % dilation < extent]
                op = with_dilation(op, axis, extent)
        return Part(op, _positions(run), [reads])


@dataclass(frozen=True, eq=False)
class _Reshaped(_RunByRun):
    """A reshape that splits the axis or merges it with later ones, as in [49, 40] to [1960]."""

    new_axis: int

    @property
    def output_axis(self) -> int:
        return self.new_axis

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.node.output.shape[self.new_axis], self.length)

    def within(self, inputs: range) -> range:
        return range(math.ceil(inputs.start * self.ratio), math.floor(inputs.stop * self.ratio))

    def part(self, run: range) -> Part:
        outputs, inputs = self.ratio.as_integer_ratio()  # in the least block that both sides share
        first, last = run.start // outputs, -(-run.stop // outputs)
        shape = with_length(self.node.output.shape, self.new_axis, (last - first) * outputs)
        makes = np.arange(first * outputs, last * outputs)
        return Part(ops.Reshape(shape), makes, [np.arange(first * inputs, last * inputs)])


class _Taken(_RunByRun):
    """Constant indices. Inside mirrored padding they count upwards, and in upsampling they do so
    with each index several times."""

    @functools.cached_property
    def indices(self) -> Array:
        assert isinstance(self.node.op, ops.Take)
        return np.array(self.node.op.indices)

    @functools.cached_property
    def regular(self) -> tuple[int, range]:
        """A factor, and the outputs among which moving on by it moves the index on by one."""
        indices = self.indices
        for factor in range(1, min(_MOST_UPSAMPLING + 1, len(indices))):
            run = _longest_run(indices[factor:] == indices[:-factor] + 1)
            if 2 * len(run) >= len(indices):
                return factor, range(run.start, run.stop + factor)
        return 1, range(0)

    @property
    def ratio(self) -> Fraction:
        return Fraction(self.regular[0])

    def within(self, inputs: range) -> range:
        outputs, inside = self.regular[1], np.zeros(len(self.indices), bool)
        inside[outputs.start : outputs.stop] = True
        return _longest_run(inside & (inputs.start <= self.indices) & (self.indices < inputs.stop))

    def part(self, run: range) -> Part:
        indices = self.indices[run.start : run.stop]
        reads = np.arange(indices.min(), indices.max() + 1)
        op = ops.Take(self.axis, tuple((indices - reads[0]).tolist()))
        return Part(op, _positions(run), [reads])


class Joined(_RunByRun):
    """A concatenation along the axis itself. Each output comes from just one of the inputs."""

    @property
    def starts(self) -> list[int]:
        """Where each input lies in the output, and then where the last one ends."""
        return [0, *itertools.accumulate(x.shape[self.axis] for x in self.node.inputs)]

    def within(self, inputs: range) -> range:
        start = self.starts[self.index]
        return range(inputs.start + start, inputs.stop + start)

    def part(self, run: range) -> Part:
        reads = [
            np.arange(max(run.start, start), min(run.stop, stop)) - start
            for start, stop in itertools.pairwise(self.starts)
        ]
        return Part(self.node.op, _positions(run), reads)


def axis_map(node: Node, index: int, axis: int) -> AxisMap | None:
    """None if every output depends on the whole of this axis of this input."""
    op, source = node.op, node.inputs[index]
    if isinstance(op, ops.Reshape):
        outer, shape = math.prod(source.shape[:axis]), node.output.shape
        fitting = [n for n in range(len(shape)) if math.prod(shape[:n]) == outer and shape[n] > 1]
        if fitting and source.shape[axis] > 1:
            return _Reshaped(node, index, axis, fitting[0])
        return None
    if reach := _reach(op, axis, len(source.shape)):
        touching = reach.touching(range(source.shape[axis]))
        reads_input = max(touching.start, 0) < min(touching.stop, node.output.shape[axis])
        return _Sliding(node, index, axis, reach) if reads_input else None
    if isinstance(op, ops.Take) and op.axis == axis:
        return _Taken(node, index, axis)
    if isinstance(op, ops.Concat) and op.axis == axis:
        return Joined(node, index, axis)
    if not _is_pointwise(op, index, axis, len(source.shape)):
        return None
    found = AxisMap(node, index, axis)
    return found if node.output.shape[found.output_axis] == found.length else None


def _reach(op: Op, axis: int, rank: int) -> Reach | None:
    if isinstance(op, Spectrogram) and axis == rank - 1:
        return op.reach
    if isinstance(op, Windowed) and axis in (1, 2):
        reach = window_reach(op.window, axis)
        return None if reach == Reach() and not any(op.window.padding[axis - 1]) else reach
    if isinstance(op, ops.Pad):
        return Reach(before=op.amounts[axis][0])
    if isinstance(op, ops.Slice) and op.ranges[axis].step > 0:
        return Reach(stride=op.ranges[axis].step, before=-op.ranges[axis].start)
    return None


def _is_pointwise(op: Op, index: int, axis: int, rank: int) -> bool:
    """For an op that does not slide along the axis: whether it keeps the positions apart."""
    if isinstance(op, ops.Elementwise | ops.Transpose | ops.Concat | ops.Take):
        return True
    if isinstance(op, Windowed | Spectrogram | ops.Dense | ops.Softmax | ops.Normalize):
        return axis < rank - 1
    if isinstance(op, ops.Reduce):
        return axis not in op.axes
    if isinstance(op, ops.ArgMax):
        return axis != op.axis
    if isinstance(op, ops.Gather):
        return index == 1 and op.batch_axes == 0
    if isinstance(op, ops.MatMul):
        return axis < rank - 2 or (axis == rank - 2 and index == 0)
    return False


def _positions(run: range) -> Array:
    return np.arange(run.start, run.stop)


def _longest_run(marks: Array) -> range:
    """Of positions that are marked true."""
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False)).tolist()
    return max(map(range, edges[::2], edges[1::2]), key=len, default=range(0))

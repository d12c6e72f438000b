"""Receptive fields: which inputs a sliding window needs for a run of its outputs.

Running a layer in bands and streaming it both rest on this.
"""

from dataclasses import dataclass, replace
from typing import TypeVar

from nnmcu.ops.reductions import Pool
from nnmcu.ops.weighted import Conv, Depthwise
from nnmcu.ops.window import Pair, Window

Windowed = Conv | Depthwise | Pool
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Reach:
    """Along one axis, output r reads `span` inputs, from r * stride - before."""

    span: int = 1
    stride: int = 1
    before: int = 0

    def of(self, outputs: range) -> range:
        """The inputs that these outputs read. Those outside the tensor are padding."""
        start = outputs.start * self.stride - self.before
        return range(start, start + (len(outputs) - 1) * self.stride + self.span)

    def within(self, inputs: range) -> range:
        """The outputs that read nothing but these inputs."""
        first = -(-(inputs.start + self.before) // self.stride)
        return range(first, (inputs.stop + self.before - self.span) // self.stride + 1)

    def touching(self, inputs: range) -> range:
        """The outputs that read any of these inputs."""
        return self.within(range(inputs.start - self.span + 1, inputs.stop + self.span - 1))


def window_reach(window: Window, axis: int) -> Reach:
    """Along a tensor's axis 1, its height, or 2, its width."""
    return Reach(window.span(axis - 1), window.stride[axis - 1], window.padding[axis - 1][0])


def with_padding(op: Windowed, axis: int, sides: Pair) -> Windowed:
    """The op for a run of its outputs, which reaches this far into the padding at each end."""
    op = replace(op, window=replace(op.window, padding=_along(axis, op.window.padding, sides)))
    if isinstance(op, Pool):
        before, after = map(min, sides, op.counted_padding[axis - 1])
        return replace(op, counted_padding=_along(axis, op.counted_padding, (before, after)))
    return op


def with_dilation(op: Windowed, axis: int, dilation: int) -> Windowed:
    return replace(
        op, window=replace(op.window, dilation=_along(axis, op.window.dilation, dilation))
    )


def _along(axis: int, both: tuple[_Item, _Item], new: _Item) -> tuple[_Item, _Item]:
    return (new, both[1]) if axis == 1 else (both[0], new)

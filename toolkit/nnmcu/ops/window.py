"""The geometry that convolutions and pooling share."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import Array, Shape

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]  # (top, bottom), (left, right)
NO_PADDING: Padding = ((0, 0), (0, 0))


@dataclass(frozen=True)
class Window:
    """A window that slides over [batch, height, width, channels]. Pairs are (height, width)."""

    size: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Padding = NO_PADDING

    def span(self, axis: int) -> int:
        return (self.size[axis] - 1) * self.dilation[axis] + 1

    def reach(self, axis: int, outputs: int) -> int:
        """How many padded inputs a run of outputs covers."""
        return (outputs - 1) * self.stride[axis] + self.span(axis)

    def same(self, height: int, width: int) -> Window:
        """With TensorFlow's SAME padding, whose odd row or column goes at the end."""

        def sides(axis: int, length: int) -> Pair:
            total = max(self.reach(axis, -(-length // self.stride[axis])) - length, 0)
            return total // 2, total - total // 2

        return replace(self, padding=(sides(0, height), sides(1, width)))

    def transposed(self) -> Window:
        """With height and width exchanged."""
        return Window(self.size[::-1], self.stride[::-1], self.dilation[::-1], self.padding[::-1])

    def output_shape(self, shape: Shape, channels: int) -> Shape:
        if len(shape) != 4:
            raise ValueError(f"a window needs an input of rank 4, not {shape}")
        if min(*self.size, *self.stride, *self.dilation) < 1 or np.min(self.padding) < 0:
            raise ValueError(f"the window is not valid: {self}")
        height, width = (
            (shape[1 + axis] + sum(self.padding[axis]) - self.span(axis)) // self.stride[axis] + 1
            for axis in (0, 1)
        )
        if min(height, width) < 1:
            raise ValueError(f"the window {self.size} is larger than the input {shape}")
        return shape[0], height, width, channels

    def taps(self, values: Array, fill: float = 0) -> list[Array]:
        """For each position in the window, the value that each output sees there."""
        _, height, width, _ = self.output_shape(values.shape[1:], 1)
        padded = np.pad(values, ((0, 0), (0, 0), *self.padding, (0, 0)), constant_values=fill)
        return [
            padded[:, :, y :: self.stride[0], x :: self.stride[1]][:, :, :height, :width]
            for y in range(0, self.span(0), self.dilation[0])
            for x in range(0, self.span(1), self.dilation[1])
        ]

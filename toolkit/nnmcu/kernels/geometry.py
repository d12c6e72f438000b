"""The shape of a convolution or a dense layer, as the loop nests see it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from nnmcu.ir.graph import Node, Tensor
from nnmcu.kernels.kernel import Overlap
from nnmcu.ops import Conv, Window
from nnmcu.ops.window import NO_PADDING

_POINT = Window((1, 1))


@dataclass(frozen=True)
class Geometry:
    """A convolution or a dense layer, in the terms that make its rows many and short."""

    batch: int
    height: int
    width: int
    depth: int
    window: Window
    row_step: int  # elements between the rows, and between the pixels, that are read
    pixel_step: int

    @staticmethod
    def of(node: Node) -> Geometry:
        op, source = node.op, node.inputs[0]
        if not isinstance(op, Conv):
            return Geometry.flat(source.size, source.shape[-1])
        (batch, height, width, depth), window = source.shape, op.window
        if window.padding == NO_PADDING and window.size == (height, width):
            return Geometry.flat(source.size, height * width * depth)
        if window == _POINT:
            return Geometry.flat(source.size, depth)
        if height == window.size[0] == 1 and window.padding[0] == (0, 0):
            height, width, window = width, height, window.transposed()
        # Along an axis where the window is a point, what its stride passes over is never read.
        down, across = (
            window.stride[axis] if (window.size[axis], window.padding[axis]) == (1, (0, 0)) else 1
            for axis in (0, 1)
        )
        window = replace(window, stride=(window.stride[0] // down, window.stride[1] // across))
        rows, columns = -(-height // down), -(-width // across)
        return Geometry(batch, rows, columns, depth, window, down * width * depth, across * depth)

    @staticmethod
    def flat(size: int, depth: int) -> Geometry:
        return Geometry(1, size // depth, 1, depth, _POINT, depth, depth)

    @property
    def is_flat(self) -> bool:
        return self == Geometry.flat(self.height * self.depth, self.depth)

    @functools.cached_property
    def output(self) -> tuple[int, int]:
        _, height, width, _ = self.window.output_shape((1, self.height, self.width, 1), 1)
        return height, width

    def overlap(self, source: Tensor, output: Tensor, band_rows: int) -> Overlap | None:
        """When each band is staged before it is written, it must only stay clear of later ones."""
        if self.batch > 1:
            return None
        out_row, in_row = output.nbytes // self.output[0], self.row_step * source.dtype.itemsize
        stride, top = self.window.stride[0], self.window.padding[0][0]
        starts = range(band_rows, self.output[0], band_rows)
        leads = (row * out_row - max(row * stride - top, 0) * in_row for row in starts)
        return Overlap(max(leads, default=-source.nbytes))

"""The product of two tensors, as in attention. The second is packed at run time as weights would
be, so that the matrix tile does the work."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nnmcu.ctext import c_type, cast, offset, plus, times
from nnmcu.ir.graph import FLOAT32, INT16, INT32, DType, Node, dense_strides
from nnmcu.isa import InstructionSet
from nnmcu.isa.layer import INT64
from nnmcu.isa.microkernels import MatrixMicrokernel, Tile, TileLoop
from nnmcu.isa.routine import Routine
from nnmcu.kernels.kernel import Function, Kernel, Setting, aligned
from nnmcu.kernels.values import Int, clamped, stored
from nnmcu.ops import MatMul

_ROWS, _SUM_WORDS = 2, 4  # of the tile
_UNROLLED_UNITS, _CODE_BYTES = 8, 512
_CYCLES_PER_OUTPUT = 15  # to pack and to finish


def matmul_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    assert isinstance(node.op, MatMul)
    product = _Product(node, node.op, setting.isa)
    tiles = math.prod(node.output.shape[:-2]) * -(-node.output.shape[-2] // _ROWS)
    cycles = tiles * product.routine.cycles(product.groups) + _CYCLES_PER_OUTPUT * node.output.size
    title = f"matrix product, {product.microkernel.title}"
    yield Kernel(title, cycles, product.write, sum(product.scratch))


@dataclass(frozen=True)
class _Product:
    """Packs the whole second operand, then two rows of the first at a time."""

    node: Node
    op: MatMul
    isa: InstructionSet

    def _steps(self, text: str, side: int) -> Int:
        return Int.raw(text, self.node.inputs[side]) - self.node.inputs[side].zero_point

    @property
    def _sum(self) -> Int:
        return (self._steps("", 0) * self._steps("", 1) * self.node.inputs[0].shape[-1]).named(
            "sum"
        )

    @property
    def _types(self) -> tuple[DType, DType]:
        """Of the packed operands, and of their sums."""
        if self.op.rescale is None:
            return FLOAT32, FLOAT32
        short = all(
            self._steps("", n).high < 1 << 15 and self._steps("", n).low >= -(1 << 15)
            for n in (0, 1)
        )
        return INT16 if short else INT32, INT64 if self._sum.is_wide else INT32

    @property
    def microkernel(self) -> MatrixMicrokernel:
        return self.isa.product_microkernel(*self._types)

    @property
    def depth(self) -> int:
        return aligned(self.node.inputs[0].shape[-1], self.microkernel.depth)

    @property
    def across(self) -> int:
        """The columns of the tile."""
        return _SUM_WORDS * 4 // self._types[1].itemsize

    @property
    def groups(self) -> int:
        return -(-self.node.output.shape[-1] // self.across)

    @property
    def scratch(self) -> list[int]:
        """The bytes of the packed second operand, of two rows of the first, and of their sums."""
        operand, total = (dtype.itemsize for dtype in self._types)
        columns = self.groups * self.across
        sizes = (
            columns * self.depth * operand,
            _ROWS * self.depth * operand,
            _ROWS * columns * total,
        )
        return [aligned(size) for size in sizes]

    @property
    def routine(self) -> Routine:
        (operand, total), unit = (dtype.itemsize for dtype in self._types), self.microkernel.depth
        groups = TileLoop(None, out=self.across * total, weights=self.across * self.depth * operand)
        strides = self.depth * operand, self.groups * self.across * total
        tile = Tile(
            _ROWS, self.across, ((self.depth // unit, unit * operand),), *strides, (groups,)
        )
        routine = self.microkernel.routine(tile, _UNROLLED_UNITS, _CODE_BYTES)
        assert routine
        return routine

    def write(self, f: Function) -> None:
        operand, total = self._types
        f.carve_all({"w": operand, "x": operand, "sums": total}, self.scratch)
        f.fill("scratch", INT32.type(0), sum(self.scratch[:2]))
        tensors = (*self.node.inputs, self.node.output)
        with f.loops("i", self.node.output.shape[:-2]) as at:
            a, b, out = (offset(at, dense_strides(tensor.shape)[:-2]) for tensor in tensors)
            self._pack_columns(f, b)
            with f.loop("row", self.node.output.shape[-2], step=_ROWS) as row:
                self._multiply_rows(f, a, out, row)

    def _packed(self, side: int, index: str) -> str:
        text = f"in{side}[{index}]"
        return cast(self._steps(text, side).text, self._types[0]) if self.op.rescale else text

    def _pack_columns(self, f: Function, start: str) -> None:
        (depth, columns), unit = self.node.inputs[1].shape[-2:], self.microkernel.depth
        with f.loop("c", columns) as c, f.loops("k", [depth], unroll=True) as (k,):
            column = _blocked(c, self.across, self.across * self.depth, unit)
            step = _blocked(k if k.isdigit() else f"(unsigned){k}", unit, self.across * unit, 1)
            value = self._packed(1, plus(start, times(k, columns), c))
            f(f"({plus('w', column)})[{step}] = {value};")

    def _multiply_rows(self, f: Function, start: str, target: str, row: str) -> None:
        (rows, depth), output = self.node.inputs[0].shape[-2:], self.node.output
        some, columns = min(rows, _ROWS), output.shape[-1]
        counts: list[int | str] = [f"nn_min({rows} - row, {_ROWS})" if rows % some else some]
        with f.loops("j", [*counts, depth], unroll=True) as (r, k):
            value = self._packed(0, plus(start, offset((row, r, k), (depth, depth, 1))))
            f(f"x[{offset((r, k), (self.depth, 1))}] = {value};")
        f.call(self.routine, "x", "w", "sums", 0, self.groups)
        value = clamped("sum", self.op)
        if self.op.rescale:
            value = stored(self._sum, self.op, output, self.op.rescale).text
        with f.loops("j", [*counts, columns], unroll=output.size >= 256) as (r, c):
            at = offset((r, c), (self.groups * self.across, 1))
            f(f"NN_VALUE {c_type(self._types[1])} sum = sums[{at}];")
            at = plus(target, offset((row, r, c), (columns, columns, 1)))
            f(f"out0[{at}] = {cast(value, output.dtype)};")


def _blocked(index: str, block: int, block_stride: int, stride: int) -> str:
    """The offset of an item, where items lie in blocks."""
    if block == 1 or index == "0":
        return times(index, block_stride)
    return plus(times(f"{index} / {block}", block_stride), times(f"{index} % {block}", stride))

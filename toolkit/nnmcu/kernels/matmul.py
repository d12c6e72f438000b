"""The product of two tensors, as in attention. The second is packed at run time as weights would
be, so that the matrix tile does the work."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nnmcu.ctext import c_type, offset, plus, times
from nnmcu.ir.graph import FLOAT32, INT16, INT32, DType, Node
from nnmcu.isa.encode import CODE_CACHE_BYTES, Routine
from nnmcu.isa.macs import Long, Mac, Single, Wide
from nnmcu.isa.portable import Portable, routine_for
from nnmcu.isa.tile import Tile, Walk
from nnmcu.kernels.finishing import INT64
from nnmcu.kernels.kernel import Function, Kernel, Setting, aligned, dense_strides
from nnmcu.kernels.values import Int, clamped, stored
from nnmcu.machine import Machine
from nnmcu.ops import MatMul

_ROWS, _SUM_WORDS = 2, 4  # of the tile


def matmul_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    assert isinstance(node.op, MatMul)
    product = _Product(node, node.op, setting.machine)
    tiles = math.prod(node.output.shape[:-2]) * -(-node.output.shape[-2] // _ROWS)
    cycles = tiles * product.routine.cycles(product.groups) + 15 * node.output.size
    yield Kernel(f"matrix product, {product.mac.name}", cycles, product.write, sum(product.scratch))


@dataclass(frozen=True)
class _Product:
    node: Node
    op: MatMul
    machine: Machine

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
    def mac(self) -> Mac:
        operand, total = self._types
        if (operand, self.machine.instruction_set) == (INT16, "v7em"):
            return Wide() if total == INT32 else Long()
        if operand == FLOAT32 and self.machine.has_fpu:
            return Single()
        return Portable(x_type=operand, weight_type=operand, sum_type=total)

    @property
    def depth(self) -> int:
        return aligned(self.node.inputs[0].shape[-1], self.mac.depth)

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
        (operand, total), unit = (dtype.itemsize for dtype in self._types), self.mac.depth
        walk = Walk(None, out=self.across * total, w=self.across * self.depth * operand)
        partner = self.depth * operand, self.groups * self.across * total
        channels = _SUM_WORDS if isinstance(self.mac, Long) else self.across
        tile = Tile(_ROWS, channels, ((self.depth // unit, unit * operand),), partner, (walk,))
        routine = routine_for(tile, self.mac, 8, CODE_CACHE_BYTES // 2)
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
        return (
            f"({c_type(self._types[0])}){self._steps(text, side).text}" if self.op.rescale else text
        )

    def _pack_columns(self, f: Function, start: str) -> None:
        (depth, columns), unit = self.node.inputs[1].shape[-2:], self.mac.depth
        with f.loop("c", columns) as c, f.loops("k", [depth], unroll=True) as (k,):
            column = (
                f"{c} / {self.across} * {self.across * self.depth} + {c} % {self.across} * {unit}"
            )
            step = f"(unsigned){k} / {unit} * {self.across * unit} + (unsigned){k} % {unit}"
            f(f"(w + {column})[{step}] = {self._packed(1, plus(start, times(k, columns), c))};")

    def _multiply_rows(self, f: Function, start: str, target: str, row: str) -> None:
        (rows, depth), output = self.node.inputs[0].shape[-2:], self.node.output
        some, columns = f"nn_min({rows} - {row}, {_ROWS})", output.shape[-1]
        with f.loops("j", [some, depth], unroll=True) as (r, k):
            value = self._packed(0, plus(start, f"({row} + {r}) * {depth}", k))
            f(f"x[{offset((r, k), (self.depth, 1))}] = {value};")
        f.call(self.routine, "x", "w", "sums", 0, self.groups)
        value = clamped("sum", self.op)
        if self.op.rescale:
            value = stored(self._sum, self.op, output, self.op.rescale).text
        with f.loops("j", [some, columns], unroll=output.size >= 256) as (r, c):
            at = offset((r, c), (self.groups * self.across, 1))
            f(f"NN_VALUE {c_type(self._types[1])} sum = sums[{at}];")
            at = plus(target, f"({row} + {r}) * {columns}", c)
            f(f"out0[{at}] = ({c_type(output.dtype)}){value};")

"""Kernels that take or give indices at run time."""

import math
from collections.abc import Iterator

from nnmcu.ctext import c_type, offset, plus, times
from nnmcu.ir.graph import Node
from nnmcu.kernels.kernel import Function, Kernel, Setting
from nnmcu.kernels.movement import write_run
from nnmcu.ops import Gather, TopK


def gather_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, (table, indices) = node.op, node.inputs
    assert isinstance(op, Gather)
    tables, rows = math.prod(table.shape[: op.batch_axes]), table.shape[op.batch_axes]
    count, run = indices.size // tables, table.size // tables // rows

    def write(f: Function) -> None:
        with f.loops("i", [tables, count]) as at:
            f(
                f"const int32_t index = in1[{offset(at, (count, 1))}];",
                f"const int32_t row = nn_clamp(index < 0 ? index + {rows} : index, 0, {rows - 1});",
            )
            source = plus("in0", times(at[0], rows * run), times("row", run))
            target = plus("out0", offset(at, (count * run, run)))
            write_run(f, setting.machine, table.dtype.itemsize, source, target, run)

    yield Kernel("gather", 12 * indices.size + 4 * node.output.size, write)


def top_k_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    """Keeps the best indices in order. Most values lose to the worst of them, in one comparison."""
    op, x = node.op, node.inputs[0]
    assert isinstance(op, TopK)
    length, count, beats = x.shape[-1], op.count, "<" if op.smallest else ">"

    def write(f: Function) -> None:
        kind = c_type(x.dtype)
        with f.loop("row", x.size // length) as row:
            f(
                f"const {kind} *const values = {plus('in0', times(row, length))};",
                f"int32_t *const best = {plus('out0', times(row, count))};",
                f"{kind} worst = values[0];",
            )
            with f.block(f"for (int i = 0; i < {length}; i++)"):
                f(
                    f"const {kind} value = values[i];",
                    f"if (i >= {count} && !(value {beats} worst)) continue;",
                    f"const int last = nn_min(i, {count - 1});",
                    "int place = last;",
                )
                with f.block(
                    f"for (; place > 0 && value {beats} values[best[place - 1]]; place--)"
                ):
                    f("best[place] = best[place - 1];")
                f("best[place] = i;", "worst = values[best[last]];")

    yield Kernel("top k", x.size * (10 + count), write)

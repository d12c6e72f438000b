"""The kernels of a support vector machine."""

from collections.abc import Iterator

import numpy as np

from nnmcu.ctext import c_float, plus, times
from nnmcu.ir.graph import FLOAT32, Node
from nnmcu.kernels.kernel import Function, Kernel, Setting, aligned
from nnmcu.ops import Coupling, Distances

_TILE = 8  # vectors that share each load of a feature


def distance_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, x = node.op, node.inputs[0]
    assert isinstance(op, Distances)
    count, depth = op.vectors.shape
    tile = _TILE if setting.machine.has_fpu else 1
    whole = count - count % tile

    def write(f: Function) -> None:
        # Each tile's vectors are interleaved, so that the loop reads flash in order.
        packed = np.concatenate([op.vectors[n : n + tile].T.ravel() for n in range(0, count, tile)])
        vectors = f.constant("vectors", packed.astype(FLOAT32))
        with f.loop("row", x.size // depth) as row:
            f(f"const float *vector = {vectors};")
            for start, stop, lanes in ((0, whole, tile), (whole, count, count - whole)):
                if stop > start:
                    with f.loop("first", stop, start, lanes) as first:
                        write_tile(f, row, first, lanes)

    def write_tile(f: Function, row: str, first: str, lanes: int) -> None:
        f(*(f"float sum{n} = 0.0f;" for n in range(lanes)))
        with f.loop("k", depth) as k:
            f(f"const float x = in0[{plus(times(row, depth), k)}];")
            f(*(f"const float gap{n} = x - vector[{n}];" for n in range(lanes)))
            f(*(f"sum{n} += gap{n} * gap{n};" for n in range(lanes)), f"vector += {lanes};")
        f(*(f"out0[{plus(times(row, count), first, n)}] = sum{n};" for n in range(lanes)))

    yield Kernel("distances", 5 * node.output.size * depth, write)


def coupling_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    """Keeps Qp and p'Qp up to date as each class moves, so that a sweep takes classes**2 steps."""
    op = node.op
    assert isinstance(op, Coupling)
    classes, pairs = op.classes, node.inputs[0].shape[-1]

    def each(name: str, start: str = "0") -> str:
        return f"for (int {name} = {start}; {name} < {classes}; {name}++)"

    def write(f: Function) -> None:
        f(f"float (*const q)[{classes}] = (void *)scratch;", f"float *const qp = q[{classes}];")
        with f.loop("row", node.output.size // classes) as row:
            f(
                f"const float *pair = {plus('in0', times(row, pairs))};",
                f"float *const p = {plus('out0', times(row, classes))};",
                f"{each('i')} q[i][i] = 0.0f, p[i] = {c_float(1 / classes)};",
            )
            with f.block(each("i")), f.block(each("j", "i + 1")):
                f(
                    "const float wins = *pair++, loses = 1.0f - wins;",
                    "q[i][i] += loses * loses;",
                    "q[j][j] += wins * wins;",
                    "q[i][j] = q[j][i] = -wins * loses;",
                )
            with f.loop("sweep", op.MOST_SWEEPS):
                write_sweep(f)

    def write_sweep(f: Function) -> None:
        f("float cost = 0.0f, error = 0.0f;")
        with f.block(each("i")):
            f("qp[i] = 0.0f;", f"{each('j')} qp[i] += q[i][j] * p[j];", "cost += p[i] * qp[i];")
        f(
            f"{each('i')} error = nn_maxf(error, fabsf(qp[i] - cost));",
            f"if (error < {c_float(op.tolerance)}) break;",
        )
        with f.block(each("i")):
            f(
                "const float move = (cost - qp[i]) / q[i][i], shrink = 1.0f / (1.0f + move);",
                "p[i] += move;",
                "cost = (cost + move * (move * q[i][i] + 2.0f * qp[i])) * shrink * shrink;",
                f"{each('j')} qp[j] = (qp[j] + move * q[i][j]) * shrink, p[j] *= shrink;",
            )

    scratch_bytes = aligned(4 * classes * (classes + 1))
    yield Kernel("coupling", 100 * classes * node.output.size, write, scratch_bytes)

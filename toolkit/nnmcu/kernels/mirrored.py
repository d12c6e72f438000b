"""A float dense layer whose rows are each symmetric or antisymmetric, as those of a DCT are.

An input and its mirror image share one weight, so there are half the products and the flash.
"""

from collections.abc import Iterator

import numpy as np

from nnmcu.ctext import c_float, plus, times
from nnmcu.ir.graph import FLOAT32, Node
from nnmcu.kernels.kernel import Function, Kernel, Setting
from nnmcu.kernels.values import clamped
from nnmcu.ops import Dense

_MOST_SUMS = 14  # that stay in the FPU's registers beside their weights
_TOLERANCE = 2e-6  # of the largest weight: cosines that were computed in float32 differ that much
_CYCLES_PER_PRODUCT, _CYCLES_PER_PAIR = 3.1, 11


def mirrored_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op = node.op
    assert isinstance(op, Dense)
    weights, depth = op.weights, op.weights.shape[1]
    if weights.dtype != FLOAT32 or depth % 2 or depth < 8:
        return
    half = depth // 2
    front, back = weights[:, :half], weights[:, ::-1][:, :half]
    signs = np.where((front * back).sum(1) < 0, -1, 1)
    if not np.abs(front - signs[:, None] * back).max() <= _TOLERANCE * np.abs(weights).max():
        return
    folded, rows = (front + signs[:, None] * back) / 2, node.output.size // op.channels
    groups = np.array_split(np.arange(op.channels), -(-op.channels // _MOST_SUMS))

    def write(f: Function) -> None:
        packed = np.concatenate([folded[group].T.ravel() for group in groups])
        table = f.constant("weights", packed.astype(FLOAT32))
        with f.loop("row", rows) as row:
            f(f"const float *x = {plus('in0', times(row, depth))}, *weight = {table};")
            for group in groups:
                with f.block():
                    f(*(f"float sum{n} = {c_float(op.bias[n])};" for n in group))
                    with f.block(f"for (int i = 0; i < {half}; i++, weight += {len(group)})"):
                        f(f"const float a = x[i], b = x[{depth - 1} - i];")
                        for place, n in enumerate(group):
                            f(f"sum{n} += (a {'+' if signs[n] > 0 else '-'} b) * weight[{place}];")
                    for n in group:
                        value = clamped(f"sum{n}", op)
                        f(f"out0[{plus(times(row, op.channels), int(n))}] = {value};")

    machine = setting.machine
    cycles = rows * half * (_CYCLES_PER_PRODUCT * op.channels + _CYCLES_PER_PAIR * len(groups))
    waits = rows * folded.size * FLOAT32.itemsize * machine.flash_wait_cycles_per_byte
    yield Kernel("mirrored", cycles + waits, write, code_bytes=20 * op.channels)

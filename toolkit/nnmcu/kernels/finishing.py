"""The last step of a weighted layer: bias, rescaling and clamp."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.fixed import INT32_MAX
from nnmcu.ir.graph import FLOAT32, INT32, DType, Node
from nnmcu.isa.ctext import c_type
from nnmcu.isa.requantize import Columns, Form, Requantization, solve
from nnmcu.kernels.kernel import Function
from nnmcu.kernels.values import Int, clamped
from nnmcu.ops import Weighted

INT64: DType = np.dtype(np.int64)


@dataclass(frozen=True, eq=False)
class Finishing:
    """Kernels multiply raw inputs and pad with the zero point, which the bias then takes away."""

    node: Node
    op: Weighted
    most_left: int = 31  # the largest left shift that the kernel can apply

    @functools.cached_property
    def wanted(self) -> Requantization:
        assert self.op.scaling
        source, output = self.node.inputs[0], self.node.output
        weights = self.op.matrix.astype(np.int64)
        bias = self.op.bias - source.zero_point * weights.sum(1)
        ends = [weights * limit for limit in source.limits]
        return Requantization(
            bias,
            self.op.scaling.rescale.per_channel(self.op.channels),
            output.zero_point,
            self.op.raw_clamp(output),
            bias + np.minimum(*ends).sum(1),
            bias + np.maximum(*ends).sum(1),
        )

    @functools.cached_property
    def sum_type(self) -> DType:
        if self.op.scaling is None:
            return FLOAT32
        wanted = self.wanted
        ends = [wanted.low, wanted.high, wanted.low - wanted.bias, wanted.high - wanted.bias]
        return INT32 if np.abs([*ends, wanted.bias]).max() <= INT32_MAX else INT64

    @functools.cached_property
    def solved(self) -> tuple[Form, Columns] | None:
        output = self.node.output
        if self.sum_type != INT32 or output.dtype.kind != "i" or output.dtype == INT32:
            return None
        return solve(self.wanted, 8 * output.dtype.itemsize, self.most_left)

    def in_c(self, f: Function) -> Callable[[str], str]:
        """Declares the layer's constants. The result takes a channel's index, loads its constants,
        and gives the output as an expression of `sum`."""
        columns, expression = self._expression()
        wide = {name: column for name, column in columns.items() if np.ptp(column) != 0}
        kind = FLOAT32 if self.op.scaling is None else self.sum_type
        table = f.constant("finish", np.array(list(wide.values()), kind).T) if wide else ""

        def load(channel: str) -> str:
            for name, column in columns.items():
                value = f"{table}[({channel}) * {len(wide)} + {[*wide, name].index(name)}]"
                if name not in wide:
                    value = f"{column[0]!s}f" if kind == FLOAT32 else str(column[0])
                f(f"const {c_type(kind if name == 'bias' else INT32)} {name} = {value};")
            return f"({c_type(self.node.output.dtype)}){expression}"

        return load

    def _expression(self) -> tuple[Columns, str]:
        if self.op.scaling is None:
            return {"bias": self.op.bias}, f"({clamped('sum + bias', self.op)})"
        wanted = self.wanted
        if self.solved and not self.solved[0].rounds:
            form, columns = self.solved
            biased = f"nn_shift_left(sum, {form.left})"
            biased = f"nn_wrapping_add({biased}, bias)" if form.biased else biased
            total = f"nn_wrapping_add(nn_high({biased}, multiplier), addend)"
            steps = Int(f"({total} >> {form.right})", *_ANY)
            return {n: c.astype(np.int32) for n, c in columns.items()}, steps.clamp(
                *wanted.clamp
            ).text
        rescale = wanted.rescale
        columns = {"bias": wanted.bias, "multiplier": rescale.multiplier, "right": rescale.right}
        if not rescale.twice:
            steps = Int("nn_shift_half_up((int64_t)(sum + bias) * multiplier, right)", *_WIDE)
        elif rescale.left.max() < wanted.headroom:
            columns["left"] = rescale.left + 1
            high = "nn_high_rounded(nn_shift_left((int32_t)(sum + bias), left), multiplier)"
            steps = Int(f"nn_shift_half_away({high}, right)", -(1 << 30), 1 << 30)
        else:
            columns["left"] = rescale.left
            steps = Int("nn_rescale_twice(sum + bias, multiplier, left, right)", *_ANY)
        return columns, (steps + wanted.zero_point).clamp(*wanted.clamp).text


_ANY, _WIDE = (-INT32_MAX, INT32_MAX), (-(1 << 62), 1 << 62)

"""The last step of a weighted layer: bias, rescaling and clamp."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ctext import c_float, c_type
from nnmcu.ir.fixed import INT32_MAX
from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, DType, Node
from nnmcu.isa.forms import Columns, FloatBias, Form, HighWord, Split
from nnmcu.isa.requantize import Requantization, high_word_form, split_form
from nnmcu.kernels.kernel import Function
from nnmcu.kernels.values import Int, clamped
from nnmcu.machine import Machine
from nnmcu.ops import NO_CLAMP, RELU, Weighted

INT64: DType = np.dtype(np.int64)
_ANY, _WIDE = (-INT32_MAX, INT32_MAX), (-(1 << 62), 1 << 62)


@dataclass(frozen=True, eq=False)
class Finishing:
    """Kernels multiply raw inputs and pad with the zero point, which the bias then takes away."""

    node: Node
    op: Weighted
    machine: Machine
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
    def _high_word(self) -> tuple[HighWord, Columns] | None:
        dtype = self.node.output.dtype
        if self.sum_type != INT32 or dtype not in (INT8, INT16):
            return None
        return high_word_form(self.wanted, 8 * dtype.itemsize, self.most_left)

    @functools.cached_property
    def in_assembly(self) -> tuple[Form, Columns] | None:
        """A form that a routine can end with. Its columns hold the bits of each constant."""
        if self.op.scaling is None:
            suits = self.machine.has_fpu and self.op.clamp in (NO_CLAMP, RELU)
            bias = self.op.bias.astype(FLOAT32).view(INT32)
            return (FloatBias(self.op.clamp == RELU), {"bias": bias}) if suits else None
        if not self.machine.has_thumb2 or self._high_word is None:
            return None
        form, columns = self._high_word
        return replace(form, dsp=self.machine.instruction_set == "v7em"), columns

    @functools.cached_property
    def split(self) -> tuple[Split, Columns] | None:
        """The form for 8-bit outputs on a core without a long multiply."""
        suits = self.machine.instruction_set == "v6m" and self.node.output.dtype.itemsize == 1
        return split_form(self.wanted) if suits and self.wanted.headroom > 0 else None

    def in_c(self, f: Function) -> Callable[[str], str]:
        """Declares the layer's constants. The result takes a channel's index, loads its constants,
        and gives the output as an expression of `sum`."""
        columns, expression = self._expression()
        varying = [name for name, column in columns.items() if np.ptp(column) != 0]
        rows = np.array([columns[name] for name in varying]).T.astype(self.sum_type)
        table = f.constant("finish", rows) if varying else ""

        def load(channel: str) -> str:
            for name, column in columns.items():
                value = c_float(column[0]) if self.sum_type == FLOAT32 else str(column[0])
                if name in varying:
                    value = f"{table}[({channel}) * {len(varying)} + {varying.index(name)}]"
                f(f"const {c_type(self.sum_type if name == 'bias' else INT32)} {name} = {value};")
            return f"({c_type(self.node.output.dtype)}){expression}"

        return load

    @property
    def is_shift(self) -> bool:
        """Scales that are powers of two need a shift alone. The bias holds the rounding."""
        wanted, rescale = self.wanted, self.wanted.rescale
        addend_bits = int(rescale.right.max()) + abs(wanted.zero_point).bit_length()
        fits = wanted.headroom > 0 and addend_bits < 30 and self.sum_type == INT32
        return fits and not rescale.twice and bool((rescale.multiplier == 1).all())

    def _expression(self) -> tuple[Columns, str]:
        if self.op.scaling is None:
            return {"bias": self.op.bias}, f"({clamped('sum + bias', self.op)})"
        wanted, rescale = self.wanted, self.wanted.rescale
        if self.is_shift:
            bias = wanted.bias + (wanted.zero_point << rescale.right) + (1 << rescale.right >> 1)
            steps = Int("((sum + bias) >> right)", *_ANY)
            return {"bias": bias, "right": rescale.right}, steps.clamp(*wanted.clamp).text
        if self.split:
            words = {name: column.astype(INT32) for name, column in self.split[1].items()}
            return words, self.split[0].in_c("sum + bias")
        if self._high_word and not self._high_word[0].rounds:
            form, columns = self._high_word
            biased = f"nn_shift_left(sum, {form.left})"
            biased = f"nn_wrapping_add({biased}, bias)" if form.biased else biased
            total = f"nn_wrapping_add(nn_high({biased}, multiplier), addend)"
            words = {name: column.astype(INT32) for name, column in columns.items()}
            return words, Int(f"({total} >> {form.right})", *_ANY).clamp(*wanted.clamp).text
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

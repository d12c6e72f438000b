"""The epilogue of a weighted layer in C, for sums that a microkernel has left raw."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from nnmcu.ctext import c_float, c_type, cast, plus, times
from nnmcu.ir.fixed import INT32_MAX
from nnmcu.ir.graph import FLOAT32, INT32
from nnmcu.isa import InstructionSet
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.requantize import Constants
from nnmcu.kernels.kernel import Function
from nnmcu.kernels.values import Int, clamped

_ANY, _WIDE = (-INT32_MAX, INT32_MAX), (-(1 << 62), 1 << 62)


def epilogue_in_c(f: Function, layer: WeightedLayer, isa: InstructionSet) -> Callable[[str], str]:
    """Declares the layer's constants. The result takes a channel's index, loads its constants,
    and gives the output as an expression of `sum`."""
    constants, expression = _expression(layer, isa)
    varying = [name for name, values in constants.items() if np.ptp(values) != 0]
    rows = np.array([constants[name] for name in varying]).T.astype(layer.sum_type)
    table = f.constant(table_name(layer), rows) if varying else ""

    def load(channel: str) -> str:
        row = times(f"({channel})" if " " in channel else channel, len(varying))
        for name, values in constants.items():
            value = c_float(values[0]) if layer.sum_type == FLOAT32 else str(values[0])
            if name in varying:
                value = f"{table}[{plus(row, varying.index(name))}]"
            dtype = layer.sum_type if name in ("bias", "scale") else INT32
            f(f"const {c_type(dtype)} {name} = {value};")
        return cast(expression, layer.output_type)

    return load


def table_name(layer: WeightedLayer) -> str:
    """For the constants of its epilogue."""
    return "requantization" if layer.op.scaling else "biases"


def is_shift(layer: WeightedLayer) -> bool:
    """Scales that are powers of two need a shift alone. The bias holds the rounding."""
    wanted, rescale = layer.requantization, layer.requantization.rescale
    addend_bits = int(rescale.right.max()) + abs(wanted.zero_point).bit_length()
    fits = wanted.headroom > 0 and addend_bits < 30 and layer.sum_type == INT32
    return fits and not rescale.twice and bool((rescale.multiplier == 1).all())


def _expression(layer: WeightedLayer, isa: InstructionSet) -> tuple[Constants, str]:
    """The cheapest that is exact."""
    if grid := layer.op.byte_grid:
        return {"bias": layer.op.bias, "scale": grid.scale}, clamped("sum * scale + bias", layer.op)
    if layer.op.scaling is None:
        return {"bias": layer.op.bias}, clamped("sum + bias", layer.op)
    wanted, rescale = layer.requantization, layer.requantization.rescale
    if is_shift(layer):
        bias = wanted.bias + (wanted.zero_point << rescale.right) + (1 << rescale.right >> 1)
        steps = Int("((sum + bias) >> right)", *_ANY)
        return {"bias": bias, "right": rescale.right}, steps.clamp(*wanted.clamp).text
    if separate := isa.separate_epilogue(layer):
        return _as_words(separate.constants), separate.in_c("sum + bias")
    solved = layer.high_word()
    if solved and not solved[0].rounds:
        formula, constants = solved
        biased = f"nn_shift_left(sum, {formula.left})" if formula.left else "sum"
        biased = f"nn_wrapping_add({biased}, bias)" if formula.biased else biased
        total = f"nn_wrapping_add(nn_high({biased}, multiplier), addend)"
        steps = Int(f"({total} >> {formula.right})", -(1 << 30), 1 << 30) - formula.lift
        return _as_words(constants), steps.clamp(*wanted.clamp).text
    constants = {"bias": wanted.bias, "multiplier": rescale.multiplier, "right": rescale.right}
    if not rescale.twice:
        steps = Int("nn_shift_half_up((int64_t)(sum + bias) * multiplier, right)", *_WIDE)
    elif rescale.left.max() < wanted.headroom:
        constants["left"] = rescale.left + 1
        high = "nn_high_rounded(nn_shift_left((int32_t)(sum + bias), left), multiplier)"
        steps = Int(f"nn_shift_half_away({high}, right)", -(1 << 30), 1 << 30)
    else:
        constants["left"] = rescale.left
        steps = Int("nn_rescale_twice(sum + bias, multiplier, left, right)", *_ANY)
    return constants, (steps + wanted.zero_point).clamp(*wanted.clamp).text


def _as_words(constants: Constants) -> Constants:
    return {name: values.astype(INT32) for name, values in constants.items()}

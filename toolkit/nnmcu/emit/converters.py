"""The functions that turn real values into a model's inputs, and its outputs into real values."""

import numpy as np

from nnmcu.ctext import CText, c_float, c_type, plus, times
from nnmcu.emit.definitions import Definitions
from nnmcu.emit.header import Slot
from nnmcu.ir.graph import FLOAT32, Array, Tensor


def converter_body(slot: Slot, definitions: Definitions) -> CText:
    c, port, tensor = CText(), slot.port, slot.port.tensor
    if not slot.is_input:
        with c.loop("i", tensor.size) as i:
            c(f"real[{i}] = {_real(f'raw[{i}]', tensor)};")
    elif port.gain is None or port.offset is None:
        with c.loop("i", tensor.size) as i:
            c(f"raw[{i}] = {_raw(f'real[{i}]', tensor)};")
    else:
        scales = _feature_scales(tensor, port.gain, port.offset)
        remark = f"A gain and an offset for each feature of {slot.name}"
        table = definitions.constant(scales, f"{slot.name}_scales", remark)
        with c.loop("feature", len(scales)) as feature:
            gain, offset = (f"{table}[{plus(times(feature, 2), n)}]" for n in (0, 1))
            c(f"const float gain = {gain}, offset = {offset};")
            with c.block(f"for (int i = {feature}; i < {tensor.size}; i += {len(scales)})"):
                c(f"raw[i] = {_raw('real[i] * gain + offset', tensor)};")
    return c


def _real(raw: str, tensor: Tensor) -> str:
    if tensor.quant is None:
        return raw if tensor.dtype == FLOAT32 else f"(float){raw}"
    steps = f"({plus(raw, -tensor.zero_point)})" if tensor.zero_point else raw
    return f"(float){steps} * {c_float(tensor.scale)}"


def _raw(real: str, tensor: Tensor) -> str:
    """Integers of any kind are rounded, and saturate."""
    if tensor.dtype == FLOAT32:
        return real
    low, high = tensor.limits
    arguments = f"{real}, {c_float(tensor.scale)}, {tensor.zero_point}, {low}, {high}"
    return f"({c_type(tensor.dtype)})nn_quantize({arguments})"


def _feature_scales(tensor: Tensor, gain: Array, offset: Array) -> Array:
    """Pairs of a gain and an offset, less their repetitions along the first axes."""
    both = np.stack([np.broadcast_to(each, tensor.shape) for each in (gain, offset)], -1)
    while both.ndim > 1 and (both == both[0]).all():
        both = both[0]
    return both.reshape(-1, 2).astype(FLOAT32)

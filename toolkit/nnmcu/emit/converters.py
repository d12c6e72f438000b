"""The functions that turn real values into a model's inputs, and its outputs into real values."""

import math

import numpy as np

from nnmcu.emit.definitions import Definitions
from nnmcu.emit.header import Slot
from nnmcu.ir.graph import FLOAT32
from nnmcu.isa.ctext import CText, c_float, c_type, plus


def converter_body(slot: Slot, definitions: Definitions) -> CText:
    c, tensor = CText(), slot.port.tensor
    scale = c_float(tensor.scale)
    with c.block(f"for (int i = 0; i < {tensor.size}; i++)"):
        if slot.is_input:
            value = _scaled_feature(slot, definitions)
            if tensor.quant:
                low, high = tensor.limits
                value = f"nn_quantize({value}, {scale}, {tensor.zero_point}, {low}, {high})"
            cast = "" if tensor.dtype == FLOAT32 else f"({c_type(tensor.dtype)})"
            c(f"raw[i] = {cast}{value};")
        elif tensor.quant:
            c(f"real[i] = (float)({plus('raw[i]', -tensor.zero_point)}) * {scale};")
        else:
            c("real[i] = raw[i];" if tensor.dtype == FLOAT32 else "real[i] = (float)raw[i];")
    return c


def _scaled_feature(slot: Slot, definitions: Definitions) -> str:
    """Gains and offsets are stored from the first axis along which they vary."""
    port = slot.port
    if port.gain is None or port.offset is None:
        return "real[i]"
    shape = port.tensor.shape
    both = np.stack([np.broadcast_to(each, shape) for each in (port.gain, port.offset)], -1)
    while both.ndim > 1 and (both == both[0]).all():
        both = both[0]
    remark = f"A gain and an offset for each feature of {slot.name}"
    table = definitions.constant(both.astype(FLOAT32), f"{slot.name}_gains", remark)
    at = f"i % {math.prod(both.shape[:-1])} * 2"
    return f"(real[i] * {table}[{at}] + {table}[{at} + 1])"

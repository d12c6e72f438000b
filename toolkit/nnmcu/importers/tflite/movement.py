"""Operators that move values."""

from nnmcu.importers.tflite.call import Call, operator
from nnmcu.ir.graph import Tensor


@operator("RESHAPE")
def reshape(call: Call) -> Tensor:
    stated = call.option("NewShape", [])
    return call.builder.reshape(call.x, call.ints(1) if call.optional(1) else stated)

"""Functions of one tensor."""

from nnmcu.importers.tflite.call import Call, convert, operator
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Softmax


@operator("QUANTIZE", "DEQUANTIZE")
def quantize(call: Call) -> Tensor:
    return convert(call.builder, call.x, call.to)


@operator("SOFTMAX")
def softmax(call: Call) -> Tensor:
    return call.compute(Softmax(call.option("Beta", 1.0)), call.x)

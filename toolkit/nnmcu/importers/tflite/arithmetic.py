"""Arithmetic on two tensors, which broadcast."""

from nnmcu.importers.tflite.call import Call, operator
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT16, Tensor
from nnmcu.ops import Binary


@operator("ADD")
def add(call: Call) -> Tensor:
    call.ignore("PotScaleInt16")
    a, b = call.builder.align(*call.given)
    if not a.quant:
        return call.add(Binary("add", clamp=call.clamp()), a, b)
    bits, common = 15 if a.dtype == INT16 else 20, 2 * max(a.scale, b.scale)
    first, second = (Rescale.tflite(x.scale / common).after_left_shift(bits) for x in (a, b))
    last = Rescale.tflite(common / (2**bits * call.output.scale))
    return call.add(Binary("add", (first, second, last), clamp=call.clamp()), a, b)

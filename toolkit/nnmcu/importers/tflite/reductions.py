"""Pooling and reductions."""

from nnmcu.importers.tflite.call import Call, operator
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Pool


@operator("AVERAGE_POOL_2D", "MAX_POOL_2D")
def pool(call: Call) -> Tensor:
    window = call.window((call.option("FilterHeight"), call.option("FilterWidth")), call.x.shape)
    op = Pool("max" if call.kind == "MAX_POOL_2D" else "average", window, clamp=call.clamp())
    return call.builder.add(op, call.x)

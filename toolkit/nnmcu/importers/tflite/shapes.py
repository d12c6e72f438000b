"""Operators on shapes, which cost nothing at run time."""

import numpy as np

from nnmcu.importers import arrays
from nnmcu.importers.limits import check_shape
from nnmcu.importers.operators import ANY
from nnmcu.importers.tflite.call import OPERATORS, Call
from nnmcu.ir.graph import INT32, Tensor
from nnmcu.ops import constant


@OPERATORS.define("RESHAPE")
def reshape(call: Call) -> Tensor:
    stated = call.option("NewShape", None)
    if call.optional(1) and len(call.input(1).shape) == 1:
        stated = call.ints(1)
    return call.builder.reshape(
        call.x, call.operator.outputs[0].shape if stated is None else stated
    )


@OPERATORS.define("EXPAND_DIMS")
def expand_dims(call: Call) -> Tensor:
    return arrays.expand_dims(call.builder, call.x, call.ints(1))


@OPERATORS.define("SQUEEZE")
def squeeze(call: Call) -> Tensor:
    return arrays.squeeze(call.builder, call.x, call.option("SqueezeDims") or None)


@OPERATORS.define("SHAPE", OutType=ANY)
def shape_of(call: Call) -> Tensor:
    return constant(np.array(call.x.shape, INT32))


@OPERATORS.define("RANK")
def rank(call: Call) -> Tensor:
    return constant(np.array(len(call.x.shape), INT32))


@OPERATORS.define("BROADCAST_ARGS")
def broadcast_shapes(call: Call) -> Tensor:
    return constant(np.array(np.broadcast_shapes(call.shape(0), call.shape(1)), INT32))


@OPERATORS.define("ZEROS_LIKE")
def zeros_like(call: Call) -> Tensor:
    return constant(np.zeros(call.x.shape))


@OPERATORS.define("RANGE")
def arange(call: Call) -> Tensor:
    start, stop, step = (call.array(index).item() for index in range(3))
    check_shape("the output", [int((stop - start) / step)])
    return constant(np.arange(start, stop, step).astype(call.x.dtype))

"""Operators that run only at compile time: exporters compute shapes, pads and masks with them."""

from typing import Any

import numpy as np

from nnmcu.importers.arrays import known
from nnmcu.importers.limits import check_shape
from nnmcu.importers.onnx.call import OPERATORS, Call, numbers
from nnmcu.importers.onnx.files import held
from nnmcu.ir.graph import Tensor


@OPERATORS.define("Mod")
def modulo(call: Call, a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    check_shape(call.builder.layer, np.broadcast_shapes(a.shape, b.shape))
    with np.errstate(all="ignore"):
        return held((np.fmod if fmod else np.mod)(known(a, "inputs"), known(b, "inputs")))


@OPERATORS.define("Constant")
def literal(
    call: Call,
    *,
    value: Tensor | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Tensor:
    if value_float is not None or value_floats is not None:
        return held(np.asarray(value_floats if value_float is None else value_float, np.float32))
    return value or held(np.asarray(value_ints if value_int is None else value_int, np.int64))


@OPERATORS.define("ConstantOfShape")
def filled(call: Call, shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    check_shape(call.builder.layer, numbers(shape, "shape"))
    fill = known(value, "value").reshape(()) if value else np.float32(0)
    return held(np.full(numbers(shape, "shape"), fill))


@OPERATORS.define("Shape")
def shape_of(call: Call, x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return held(np.array(x.shape[start:end], np.int64))


@OPERATORS.define("Size")
def size_of(call: Call, x: Tensor) -> Tensor:
    return held(np.int64(x.size))


@OPERATORS.define("Range")
def arange(call: Call, *bounds: Tensor) -> Tensor:
    start, stop, step = (known(each, "bounds").item() for each in bounds)
    check_shape(call.builder.layer, [(stop - start) // step])
    return held(np.arange(start, stop, step).astype(bounds[0].dtype))


@OPERATORS.define("Trilu")
def triangle(call: Call, x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return held((np.triu if upper else np.tril)(known(x, "input"), *numbers(k, "diagonal")))

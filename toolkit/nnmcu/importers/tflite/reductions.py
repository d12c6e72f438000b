"""Pooling and reductions."""

import math
from dataclasses import replace

import numpy as np

from nnmcu.importers.arrays import arg_extreme, axis_of, concatenate, over_rows, squeeze
from nnmcu.importers.functions import integer_binary
from nnmcu.importers.operators import ANY
from nnmcu.importers.products import fixed_dense, running_sum_weights
from nnmcu.importers.tflite.arithmetic import on_plain_integers, sum_bits
from nnmcu.importers.tflite.call import OPERATORS, Call
from nnmcu.ir.fixed import Rescale, ints
from nnmcu.ir.graph import INT8, INT16, Tensor
from nnmcu.ops import Clip, Dense, Pool, Reduce, Scaling, Unary, Window

_REDUCTIONS = {
    "MEAN": Reduce("mean", ()),
    "SUM": Reduce("sum", ()),
    "REDUCE_MAX": Reduce("max", ()),
    "REDUCE_MIN": Reduce("min", ()),
    "REDUCE_PROD": Reduce("prod", ()),
    "REDUCE_ANY": Reduce("max", ()),
    "REDUCE_ALL": Reduce("min", ()),
}


def _window(call: Call) -> Window:
    return call.window((call.option("FilterHeight"), call.option("FilterWidth")), call.x.shape)


@OPERATORS.define("AVERAGE_POOL_2D MAX_POOL_2D")
def pool(call: Call) -> Tensor:
    op = Pool("max" if call.kind == "MAX_POOL_2D" else "average", _window(call), clamp=call.clamp())
    return call.builder.add(op, call.x)


@OPERATORS.define("L2_POOL_2D")
def l2_pool(call: Call) -> Tensor:
    x = call.real(call.x)
    for op in Unary("square"), Pool("average", _window(call)), Unary("sqrt"):
        x = call.builder.add(op, x)
    return call.builder.add(Clip(clamp=call.clamp()), x)


def _mean(rescale: Rescale, count: int) -> Rescale:
    """TFLite Micro divides the multiplier of the sum, and truncates."""
    shift = int(rescale.left - rescale.right)
    bits = min(count.bit_length() - 1, 31 + shift)
    multiplier = ints((int(rescale.multiplier) << bits) // count)
    return Rescale(multiplier, ints(max(shift - bits, 0)), ints(max(bits - shift, 0)), True)


def _reduce_plain_integers(call: Call, kind: str, axes: tuple[int, ...], count: int) -> Tensor:
    """Folds each axis in half until one value is left, which keeps all 32 bits."""
    builder, x, may_wrap = call.builder, call.x, call.operator.outputs[0].type != "int64"
    fold = {"sum": "add", "mean": "add", "prod": "mul"}.get(kind, kind)
    for axis in axes:
        while (length := x.shape[axis]) > 1:
            half = length // 2
            first, second = (builder.slice(x, axis, range(n, n + half)) for n in (0, half))
            parts = [integer_binary(builder, fold, first, second, may_wrap)]
            if length % 2:
                parts.append(builder.slice(x, axis, range(length - 1, length)))
            x = concatenate(builder, parts, axis)
    return integer_binary(builder, "div", x, count) if kind == "mean" else x


@OPERATORS.define(" ".join(_REDUCTIONS))
def reduce(call: Call) -> Tensor:
    x, output = call.x, call.output
    axes = tuple(sorted({axis_of(x, axis) for axis in call.ints(1)}))
    op, keep = replace(_REDUCTIONS[call.kind], axes=axes), call.option("KeepDims")
    count = math.prod(x.shape[axis] for axis in axes)
    integers = all(each.quant and each.dtype in (INT8, INT16) for each in (x, output))
    if not axes:
        return x
    if integers and op.kind in ("max", "min"):
        y = call.builder.add(op, x)
    elif integers and op.kind != "prod" and count << 8 * x.dtype.itemsize <= 1 << 31:
        rescale = Rescale.tflite(x.scale / output.scale)
        y = call.add(
            replace(op, rescale=_mean(rescale, count) if op.kind == "mean" else rescale), x
        )
    elif x.data is None and on_plain_integers(call):
        y = _reduce_plain_integers(call, op.kind, axes, count)
    else:
        y = call.compute(op, x)
    return y if keep else squeeze(call.builder, y, axes)


@OPERATORS.define("ARG_MAX ARG_MIN", OutputType=ANY)
def arg_max(call: Call) -> Tensor:
    (axis,) = call.ints(1)
    return arg_extreme(call.builder, call.x, axis, keep=False, smallest=call.kind == "ARG_MIN")


@OPERATORS.define("CUMSUM")
def running_sum(call: Call) -> Tensor:
    (axis,), x, output = call.ints(1), call.x, call.output
    length = x.shape[axis]
    ones = running_sum_weights(length, call.option("Exclusive"), call.option("Reverse"))
    if not all(each.quant and each.dtype == INT8 for each in (x, output)):
        return over_rows(call.builder, fixed_dense(ones), call.real(x), axis)
    bits = sum_bits(call, [x], length)
    rescale = Rescale.tflite([x.scale / 2**bits / output.scale] * length).after_left_shift(bits)
    scaling = Scaling(x.scale, np.ones(length), rescale)
    op = Dense(weights=ones, bias=ints([0] * length), scaling=scaling, learned=())
    return over_rows(call.builder, op, x, axis, call.to)

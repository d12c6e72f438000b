"""Convolutions and matrix products."""

from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.operators import ANY
from nnmcu.importers.products import swap_last
from nnmcu.importers.tflite.call import OPERATORS, Call, unsupported
from nnmcu.ir.fixed import Rescale, ints, round_away
from nnmcu.ir.graph import FLOAT32, INT8, INT16, Array, Tensor
from nnmcu.ops import NO_CLAMP, Binary, Clamp, Conv, Dense, Depthwise, MatMul, Scaling
from nnmcu.ops.compose import grouped_convolution, transposed_convolution
from nnmcu.ops.weighted import learned_parts

_INT32_CODE = 2  # among the types of the schema
# These say how TFLite would compute a layer in float, not what the layer stands for.
INERT_OPTIONS = {"QuantizedBiasType": ANY, "AsymmetricQuantizeInputs": ANY}


def real_weights(call: Call, index: int) -> Array:
    """Float weights, which stay halves if the file stores them so."""
    tensor, data = call.input(index), call.array(index)
    origin = call.importer.origins.get(tensor)
    if origin and origin.type == "float16" and origin.data is not None:
        return origin.data
    return tensor.to_real(data)


def stored(call: Call, index: int) -> tuple[Array, Array, Array, int]:
    """A quantised constant's raw values, scales, zero points and channel axis."""
    tensor, data = call.input(index), call.array(index)
    origin = call.importer.origins.get(tensor)
    if origin and origin.data is not None:
        return origin.data, origin.scales, origin.zero_points, origin.axis
    return data, np.array([tensor.scale], np.float32), ints([tensor.zero_point]), 0


def parameters(
    call: Call,
    x: Tensor,
    output: Tensor,
    weights_at: int,
    bias_at: int | None,
    *,
    axis: int = 0,
    channels: int = 0,
) -> dict[str, Any]:
    """The weights, bias and scaling of a layer whose output channels lie along `axis`.

    With `channels`, the weights become a matrix of that many rows.
    """

    def arranged(weights: Array) -> Array:
        moved = np.ascontiguousarray(np.moveaxis(weights, axis, 0)) if axis else weights
        return moved.reshape(channels, -1) if channels else moved

    count = channels or call.array(weights_at).shape[axis]
    if bias_at is not None and not (call.optional(bias_at) and call.input(bias_at).size):
        bias_at = None
    learned = learned_parts(bias_at is not None)
    if x.dtype == output.dtype == FLOAT32:
        bias = np.zeros(count) if bias_at is None else real_weights(call, bias_at)
        weights = arranged(real_weights(call, weights_at))
        return {"weights": weights, "bias": bias.astype(np.float32).ravel(), "learned": learned}

    raw, scales, zero_points, stored_axis = stored(call, weights_at)
    raw_bias = ints([0] * count) if bias_at is None else stored(call, bias_at)[0]
    if not (x.quant and output.quant and {x.dtype, output.dtype} <= {INT8, INT16}):
        raise unsupported(f"a layer from {x.dtype} to {output.dtype}")
    if raw.dtype.kind not in "iu" or raw_bias.dtype.kind != "i" or not scales.size:
        raise unsupported(f"a quantised layer with {raw.dtype} weights and {raw_bias.dtype} bias")
    if scales.size > 1 and stored_axis != axis:
        raise unsupported(f"a scale for each index of axis {stored_axis} of the weights")
    if not (np.isfinite(scales).all() and scales.min() >= 0):
        raise UnsupportedModel("a scale of its weights is not valid", "convert the model again")
    weights, bias = arranged(raw), ints(raw_bias).ravel()
    weight_scale = np.broadcast_to(scales, count).astype(np.float64)
    if weights.dtype != INT8 or zero_points.any():
        weights, widening = _symmetric(call, weights, zero_points)
        weight_scale, bias = weight_scale * widening, ints(round_away(bias / widening))
    factor = weight_scale * x.scale / output.scale
    narrow = call.option("QuantizedBiasType") == _INT32_CODE or raw_bias.dtype == np.int32
    rescale = (Rescale.tflite if narrow or x.dtype == INT8 else Rescale.tflite_wide)(factor)
    scaling = Scaling(x.scale, weight_scale, rescale)
    origin = call.importer.origins.get(call.input(weights_at))
    fields = {"weights": weights, "bias": bias, "scaling": scaling, "learned": learned}
    return fields | {"is_palettised": bool(origin and origin.is_palettised)}


def _symmetric(call: Call, raw: Array, zero_points: Array) -> tuple[Array, Array]:
    """Int8 weights without a zero point, and by how much each channel's scale grows."""
    steps = ints(raw).reshape(len(raw), -1) - zero_points[:, None]
    widening = np.maximum(np.maximum(steps.max(1) / 127, steps.min(1) / -128), 1)
    if widening.max() > 1:
        call.note(
            "Weights that have a zero point or more than 8 bits were rounded to symmetric int8."
        )
    return round_away(steps / widening[:, None]).astype(INT8).reshape(raw.shape), widening


@OPERATORS.define("CONV_2D", **INERT_OPTIONS)
def convolution(call: Call) -> Tensor:
    fields = parameters(call, call.x, call.output, 1, 2)
    window = call.window(fields["weights"].shape[1:], call.x.shape)
    op = Conv(**fields, window=window, clamp=call.clamp())
    return grouped_convolution(call.builder, op, call.x, call.to)


@OPERATORS.define("DEPTHWISE_CONV_2D", DepthMultiplier=ANY)  # the weights' shape says it too
def depthwise(call: Call) -> Tensor:
    fields = parameters(call, call.x, call.output, 1, 2, axis=3)
    fields["weights"] = fields["weights"].squeeze(1)
    window = call.window(fields["weights"].shape[1:], call.x.shape)
    return call.add(Depthwise(**fields, window=window, clamp=call.clamp()), call.x)


@OPERATORS.define("TRANSPOSE_CONV", **INERT_OPTIONS)
def transposed(call: Call) -> Tensor:
    shape, x = call.shape(0), call.input(2)
    fields = parameters(call, x, call.output, 1, 3)
    op = Conv(**fields, window=call.window(fields["weights"].shape[1:], shape), clamp=call.clamp())
    return transposed_convolution(call.builder, op, x, (shape[1], shape[2]), call.to)


@OPERATORS.define("FULLY_CONNECTED", **INERT_OPTIONS)
def fully_connected(call: Call) -> Tensor:
    builder, weights, bias = call.builder, call.input(1), call.optional(2)
    rows = call.x.shape[:-1] if call.option("KeepNumDims") else (-1,)
    x = builder.reshape(call.x, (*rows, weights.shape[-1]))
    if weights.data is not None:
        fields = parameters(call, x, call.output, 1, 2)
        return call.add(Dense(**fields, clamp=call.clamp()), x)
    weights = swap_last(call.builder, weights)
    if bias is None or (bias.data is not None and not bias.data.any()):
        return _product(call, x, weights, call.clamp())
    call.note_inexact()
    y = builder.add(MatMul(), *builder.align(call.real(x), call.real(weights)))
    return builder.add(Binary("add", clamp=call.clamp()), *builder.align(y, call.real(bias)))


@OPERATORS.define("BATCH_MATMUL", **INERT_OPTIONS)
def batch_matmul(call: Call) -> Tensor:
    a, b = swap_last(call.builder, call.x) if call.option("AdjX") else call.x, call.input(1)
    one_matrix = b.data is not None and b.size == b.shape[-2] * b.shape[-1]
    if not one_matrix or b.zero_point or b.dtype == INT16:
        return _product(call, a, swap_last(call.builder, b) if call.option("AdjY") else b, NO_CLAMP)
    axis = len(b.shape) - (2 if call.option("AdjY") else 1)
    fields = parameters(call, a, call.output, 1, None, axis=axis, channels=b.shape[axis])
    return call.add(Dense(**fields), call.builder.align(a, b)[0])


def _product(call: Call, a: Tensor, b: Tensor, clamp: Clamp) -> Tensor:
    a, b = call.builder.align(a, b)
    if not (a.quant and b.quant and call.output.quant):
        return call.compute(MatMul(clamp=clamp), a, b)
    factor = a.scale * b.scale / call.output.scale
    rescale = (Rescale.tflite_wide if a.dtype == INT16 else Rescale.tflite)(factor)
    return call.add(MatMul(rescale, clamp=clamp), a, b)

"""Convolutions and matrix products."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.tflite.call import Call, operator, unsupported
from nnmcu.ir.fixed import Rescale, ints, round_away
from nnmcu.ir.graph import FLOAT32, INT8, INT16, Array, Tensor
from nnmcu.ops import Conv, Dense, Depthwise, Scaling
from nnmcu.ops.compose import grouped_convolution, transposed_convolution


def real_weights(call: Call, index: int) -> Array:
    """Float weights, which stay halves if the file stores them so."""
    tensor, data = call.input(index), call.array(index)
    origin = call.reader.origins.get(tensor)
    if origin and origin.type == "float16" and origin.data is not None:
        return origin.data
    return tensor.to_real(data)


def _stored(call: Call, index: int) -> tuple[Array, Array, Array, int]:
    """A quantised constant's raw values, scales, zero points and channel axis."""
    tensor, data = call.input(index), call.array(index)
    origin = call.reader.origins.get(tensor)
    if origin and origin.data is not None:
        return origin.data, origin.scales, origin.zero_points, origin.axis
    return data, np.float32([tensor.scale]), ints([tensor.zero_point]), 0


def parameters(
    call: Call,
    x: Tensor,
    output: Tensor,
    weights_at: int,
    bias_at: int | None,
    *,
    axis: int = 0,
    dense: bool = False,
) -> dict[str, Any]:
    """The weights, bias and scaling of a layer whose output channels lie along `axis`."""
    channels = call.array(weights_at).shape[axis]
    if bias_at is not None and not (call.optional(bias_at) and call.input(bias_at).size):
        bias_at = None
    call.ignore("QuantizedBiasType", "AsymmetricQuantizeInputs")
    if x.dtype == output.dtype == FLOAT32:
        bias = np.zeros(channels) if bias_at is None else real_weights(call, bias_at)
        weights = _channels_first(real_weights(call, weights_at), axis)
        return {"weights": weights, "bias": bias.astype(np.float32).ravel()}

    raw, scales, zero_points, stored_axis = _stored(call, weights_at)
    raw_bias = np.zeros(channels, np.int32) if bias_at is None else _stored(call, bias_at)[0]
    if not (x.quant and output.quant and {x.dtype, output.dtype} <= {INT8, INT16}):
        raise unsupported(f"a layer from {x.dtype} to {output.dtype}")
    if raw.dtype.kind not in "iu" or raw_bias.dtype.kind != "i" or not scales.size:
        raise unsupported(f"a quantised layer with {raw.dtype} weights and {raw_bias.dtype} bias")
    if scales.size > 1 and stored_axis != axis:
        raise unsupported(f"a scale for each index of axis {stored_axis} of the weights")
    if not (np.isfinite(scales).all() and scales.min() >= 0):
        raise UnsupportedModel("a scale of its weights is not valid", "convert the model again")
    weights, bias = _channels_first(raw, axis), ints(raw_bias).ravel()
    weight_scale = np.broadcast_to(scales, channels).astype(np.float64)
    if weights.dtype != INT8 or zero_points.any():
        weights, widening = _symmetric(call, weights, zero_points)
        weight_scale, bias = weight_scale * widening, ints(round_away(bias / widening))
    product = weight_scale * x.scale
    if dense and scales.size == 1:  # the one case that TFLite Micro multiplies in float32
        product = product.astype(np.float32).astype(np.float64)
    wide = x.dtype == INT16 and (bias_at is None or raw_bias.dtype == np.int64)
    rescale = (Rescale.tflite_wide if wide else Rescale.tflite)(product / output.scale)
    return {"weights": weights, "bias": bias, "scaling": Scaling(x.scale, weight_scale, rescale)}


def _channels_first(weights: Array, axis: int) -> Array:
    return np.ascontiguousarray(np.moveaxis(weights, axis, 0)) if axis else weights


def _symmetric(call: Call, raw: Array, zero_points: Array) -> tuple[Array, Array]:
    """Int8 weights without a zero point, and by how much each channel's scale grows."""
    steps = ints(raw).reshape(len(raw), -1) - zero_points[:, None]
    widening = np.maximum(np.maximum(steps.max(1) / 127, steps.min(1) / -128), 1)
    if widening.max() > 1:
        call.reader.notes.append(
            "Weights that have a zero point or more than 8 bits were rounded to symmetric int8."
        )
    return round_away(steps / widening[:, None]).astype(INT8).reshape(raw.shape), widening


@operator("CONV_2D")
def convolution(call: Call) -> Tensor:
    fields = parameters(call, call.x, call.output, 1, 2)
    window = call.window(fields["weights"].shape[1:], call.x.shape)
    op = Conv(**fields, window=window, clamp=call.clamp())
    return grouped_convolution(call.builder, op, call.x, call.to)


@operator("DEPTHWISE_CONV_2D")
def depthwise(call: Call) -> Tensor:
    call.ignore("DepthMultiplier")  # the weights' shape says it too
    fields = parameters(call, call.x, call.output, 1, 2, axis=3)
    fields["weights"] = fields["weights"].squeeze(1)
    window = call.window(fields["weights"].shape[1:], call.x.shape)
    return call.add(Depthwise(**fields, window=window, clamp=call.clamp()), call.x)


@operator("TRANSPOSE_CONV")
def transposed(call: Call) -> Tensor:
    shape, x = call.shape(0), call.input(2)
    fields = parameters(call, x, call.output, 1, 3)
    op = Conv(**fields, window=call.window(fields["weights"].shape[1:], shape), clamp=call.clamp())
    return transposed_convolution(call.builder, op, x, (shape[1], shape[2]), call.to)


@operator("FULLY_CONNECTED")
def fully_connected(call: Call) -> Tensor:
    op = Dense(**parameters(call, call.x, call.output, 1, 2, dense=True))
    rows = call.x.shape[:-1] if call.option("KeepNumDims") else (-1,)
    x = call.builder.reshape(call.x, (*rows, op.weights.shape[-1]))
    return call.add(replace(op, clamp=call.clamp()), x)

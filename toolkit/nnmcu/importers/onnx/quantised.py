"""Quantised operators, each as what it means: dequantise, compute in float, quantise.

`integers.py` then moves the computing onto the integers, for QDQ and QOperator files alike.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import functions
from nnmcu.importers.arrays import along, known
from nnmcu.importers.onnx import arithmetic, convolutions, layers, shaping  # noqa: F401
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.onnx.files import held
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import FLOAT32, UINT8, Array, DType, Quant, Tensor
from nnmcu.ops import RELU, Clamp, Convert

_STATIC = "quantise it with ONNX Runtime's quantize_static, or give the float model"


def _scaling(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int) -> tuple[Array, Array]:
    """The scale and the zero point, in shapes that broadcast against `x`."""
    parts = known(scale, "scale"), known(zero, "zero point") if zero else np.zeros((), np.int64)
    if not (np.isfinite(parts[0]) & (parts[0] > 0)).all():
        raise ValueError("a scale is not a positive number")
    gain, offset = (each.reshape(()) if each.size == 1 else along(x, axis, each) for each in parts)
    return gain, offset.astype(np.int64)


@OPERATORS.define(
    "QuantizeLinear com.microsoft.QuantizeLinear", block_size=0, saturate=ANY, precision=ANY
)
def quantize(
    call: Call,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    output_dtype: int = 0,
) -> Tensor:
    gain, offset = _scaling(x, scale, zero, axis)
    stated = onnx.helper.tensor_dtype_to_np_dtype(output_dtype) if output_dtype else UINT8
    dtype = zero.dtype if zero else stated
    if dtype.name not in ("int8", "uint8", "int16", "uint16"):
        raise UnsupportedModel("only 8-bit and 16-bit integers are supported", _STATIC)
    if x.data is not None:
        limits = np.iinfo(dtype)
        return held(np.clip(np.rint(x.data / gain) + offset, limits.min, limits.max).astype(dtype))
    if gain.ndim or offset.ndim:
        raise UnsupportedModel("an activation has a scale for each channel", _STATIC)
    quant = Quant(float(gain), int(offset))
    if x not in call.importer.inputs and (clamp := _dropped_clamp(dtype, quant)):
        x = functions.unary(call.builder, "clip", x, *clamp)
    return call.builder.add(Convert(), x, to=(dtype, quant))


def _dropped_clamp(dtype: DType, quant: Quant) -> Clamp | None:
    """Quantisers drop a ReLU, ReLU6 or hard tanh whose work saturation does. The float reference
    does not saturate, so it needs them back; no integer changes."""
    limits = np.iinfo(dtype)
    low, high = ((raw - quant.zero_point) * quant.scale for raw in (limits.min, limits.max))
    for clamp in ((0, 6), (-1, 1)):
        if np.allclose((low, high), clamp, rtol=0, atol=quant.scale):
            return min(low, clamp[0]), max(high, clamp[1])
    return RELU if low == 0 else None


@OPERATORS.define("DequantizeLinear com.microsoft.DequantizeLinear", block_size=0, output_dtype=ANY)
def dequantize(
    call: Call, x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1
) -> Tensor:
    builder, (gain, offset) = call.builder, _scaling(x, scale, zero, axis)
    if x.data is not None:
        return held((x.data - offset) * gain)
    quant = None if gain.ndim or offset.ndim else Quant(float(gain), int(offset))
    inputs = call.importer.inputs
    if quant and x in inputs and x.dtype.itemsize <= 2 and _only_reader(call, x):
        inputs[x] = replace(x, quant=quant)
        x = inputs[x]
    if x.quant and x.quant != quant:
        raise UnsupportedModel(
            "it reads a tensor with another scale than it was made with", _STATIC
        )
    y = builder.add(Convert(), x, to=(FLOAT32, None))
    return y if x.quant else functions.affine(builder, y, gain, -offset * gain)


def _only_reader(call: Call, x: Tensor) -> bool:
    graph = call.importer.file.model.graph
    uses = [name for node in graph.node for name in node.input] + [y.name for y in graph.output]
    return uses.count(x.name) == 1 and x.name in call.node.input and not call.depth


def _define(
    name: str, plain: str, operands: Callable[..., tuple[Any, ...]], **assumed: Any
) -> None:
    """Enters the quantised form of an operator. `operands` takes the node's inputs, and gives the
    output's scale, its zero point, and the plain operator's inputs."""

    def build(call: Call, *inputs: Tensor | None, **attributes: Any) -> Tensor:
        scale, zero, *real = operands(call, *inputs)
        y: Tensor = OPERATORS[plain](call, real, attributes)
        return quantize(call, y, scale, zero) if scale else y

    OPERATORS[name] = replace(
        OPERATORS[plain], build=build, assumed={**OPERATORS[plain].assumed, **assumed}
    )


def _triples(call: Call, *inputs: Any) -> list[Tensor]:
    """The real values of (tensor, scale, zero point) triples. Only weights have several scales."""
    return [dequantize(call, *inputs[at : at + 3], axis=-1) for at in range(0, len(inputs), 3)]


def _elementwise(call: Call, *inputs: Any) -> tuple[Any, ...]:
    count = (len(inputs) - 1) // 3 * 3
    scale, zero = [*inputs[count:], None][:2]
    return scale, zero, *_triples(call, *inputs[:count])


def _bias(
    bias: Tensor | None, input_scale: Tensor, weight_scale: Tensor, alpha: float = 1
) -> Tensor | None:
    scale = known(input_scale, "scale") * known(weight_scale, "scale") * alpha
    return bias and held(known(bias, "bias") * scale)


def _convolution(call: Call, *inputs: Any) -> tuple[Any, ...]:
    x, w = dequantize(call, *inputs[:3]), dequantize(call, *inputs[3:6], axis=0)
    return *inputs[6:8], x, w, _bias([*inputs, None][8], inputs[1], inputs[4])


def _gemm(call: Call, *inputs: Any) -> tuple[Any, ...]:
    given = {each.name: call.importer.file.attribute(each) for each in call.node.attribute}
    bias, scale, zero = [*inputs[6:], None, None, None][:3]
    x = dequantize(call, *inputs[:3])
    w = dequantize(call, *inputs[3:6], axis=0 if given.get("transB") else 1)
    return scale, zero, x, w, _bias(bias, inputs[1], inputs[4], given.get("alpha", 1))


_define("QLinearConv", "Conv", _convolution)
_define("QLinearMatMul", "MatMul", _elementwise)
_define("com.microsoft.QGemm", "Gemm", _gemm)
_define("com.microsoft.QLinearConcat", "Concat", lambda call, *x: (*x[:2], *_triples(call, *x[2:])))
for _plain in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    _define(f"com.microsoft.QLinear{_plain}", _plain, _elementwise, channels_last=0)


@OPERATORS.define("DynamicQuantizeLinear")
def dynamic(call: Call, x: Tensor) -> list[Tensor]:
    """A scale chosen on every run. The float values themselves are closer to the original."""
    graph = call.importer.file.model.graph
    readers = {node.op_type for node in graph.node if call.node.output[0] in node.input}
    if not readers or readers - {"ConvInteger", "MatMulInteger"}:
        raise UnsupportedModel("only ConvInteger and MatMulInteger can read it", _STATIC)
    call.importer.notes.append("The file quantises activations as it runs; it is read as float.")
    return [x, held(1.0), held(0.0)]


def _centred(axis: int) -> Callable[..., tuple[Any, ...]]:
    def operands(
        call: Call, x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None
    ) -> tuple[Any, ...]:
        if x.dtype != FLOAT32:
            x = dequantize(call, x, held(1.0), x_zero, axis=0)
        return None, None, x, dequantize(call, w, held(1.0), w_zero, axis=axis)

    return operands


_define("ConvInteger", "Conv", _centred(0))
_define("MatMulInteger", "MatMul", _centred(-1))

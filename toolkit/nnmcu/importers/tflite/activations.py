"""Functions of one tensor."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nnmcu.importers.functions import compare, integer_binary
from nnmcu.importers.operators import ANY
from nnmcu.importers.tflite import tables
from nnmcu.importers.tflite.arithmetic import SAME, on_plain_integers
from nnmcu.importers.tflite.call import CLAMPS, OPERATORS, Call, convert
from nnmcu.ir.fixed import Ints, Rescale, ints
from nnmcu.ir.graph import INT8, INT16, INT32, Quant, Tensor
from nnmcu.ops import Binary, Clip, Normalize, Softmax, Table, TfliteSigmoid, Unary, constant
from nnmcu.ops.activations import TfliteRsqrt
from nnmcu.ops.compose import Storage
from nnmcu.ops.rows import UnitLength

Q7: Storage = (INT8, Quant(2.0**-7))
Q15: Storage = (INT16, Quant(2.0**-15))
_CLIPS = {"RELU": CLAMPS[1], "RELU_N1_TO_1": CLAMPS[2], "RELU6": CLAMPS[3], "RELU_0_TO_1": (0, 1)}
_TABLES = {"ELU": tables.elu, "HARD_SWISH": tables.hard_swish}
_PLAIN = ("CEIL", "COS", "EXP", "FLOOR", "LOG", "NEG", "ROUND", "SIGN", "SIN", "SQRT", "SQUARE")


def _tabulated(call: Call, op: Unary, function: Callable[[Ints, float, float], Ints]) -> Tensor:
    x, output = call.x, call.output
    if not (x.quant and output.quant and x.dtype == output.dtype == INT8):
        return call.compute(op, x)
    steps = function(ints(range(-128, 128)) - x.zero_point, x.scale, output.scale)
    values = np.clip(steps + output.zero_point, *output.limits).astype(INT8)
    return call.add(replace(op, curve=Table(values)), x)


def _is(output: Tensor, fixed: Storage) -> bool:
    """Whether the output has the one scale that TFLite Micro's kernel writes."""
    dtype, quant = fixed
    assert quant
    alike = (output.dtype, output.zero_point) == (dtype, quant.zero_point)
    return alike and math.isclose(output.scale, quant.scale, rel_tol=1e-3)


@OPERATORS.define("QUANTIZE DEQUANTIZE")
def quantize(call: Call) -> Tensor:
    return convert(call.builder, call.x, call.to)


@OPERATORS.define("CAST", InDataType=ANY, OutDataType=ANY)
def cast(call: Call) -> Tensor:
    builder, x, output = call.builder, call.x, call.output
    if call.operator.outputs[0].type == "bool":
        return compare(builder, "!=", x, 0)
    narrows = output.dtype.itemsize < 4 and not np.can_cast(x.dtype, output.dtype)
    if x.quant or output.quant or not narrows:
        return x
    # A cast keeps the low bits, where a conversion saturates. So shift the others out first.
    middle, factor = (sum(output.limits) + 1) // 2, 1 << 32 - 8 * output.dtype.itemsize
    x = convert(builder, x, (INT32, None))
    for kind, number in (("sub", middle), ("mul", factor), ("div", factor), ("add", middle)):
        x = integer_binary(builder, kind, x, number, may_wrap=True) if number else x
    return x


@OPERATORS.define(" ".join(_CLIPS))
def clip(call: Call) -> Tensor:
    op = Clip(clamp=_CLIPS[call.kind])
    if not (call.x.quant and call.output.quant):
        return call.compute(op, call.x)
    if call.kind == "RELU6":  # which TFLite Micro does not rescale
        return call.builder.add(replace(op, rescale=SAME), call.x)
    rescale = Rescale.tflite(call.x.scale / call.output.scale)
    return call.add(replace(op, rescale=rescale), call.x)


def _negated(call: Call) -> Tensor:
    return integer_binary(call.builder, "sub", 0, call.x, may_wrap=True)


@OPERATORS.define(" ".join(_PLAIN))
def plain(call: Call) -> Tensor:
    if call.kind == "NEG" and on_plain_integers(call):
        return _negated(call)
    return call.compute(Unary(call.kind.lower()), call.x)


@OPERATORS.define("GELU")
def gelu(call: Call) -> Tensor:
    return call.compute(Unary("gelu_tanh" if call.option("Approximate") else "gelu"), call.x)


@OPERATORS.define(" ".join(_TABLES))
def tabulated(call: Call) -> Tensor:
    op = Unary(call.kind.lower(), alpha=1.0 if call.kind == "ELU" else 0.0)
    return _tabulated(call, op, _TABLES[call.kind])


@OPERATORS.define("RSQRT")
def inverse_root(call: Call) -> Tensor:
    x, output = call.x, call.output
    curve = TfliteRsqrt(Rescale.tflite(2**-20 / (math.sqrt(x.scale) * output.scale)))
    if x.quant and output.quant and x.dtype == output.dtype == INT16:
        return call.add(Unary("rsqrt", curve=curve), x)
    return _tabulated(call, Unary("rsqrt"), lambda steps, *_: curve(steps))


def _two_slopes(call: Call, x: Tensor, above: Rescale, below: Rescale, slope: float) -> Tensor:
    slopes = constant(np.full([1] * len(x.shape), np.sign(slope), x.dtype), Quant(abs(slope) or 1))
    return call.add(Binary("prelu", (above, SAME, below)), x, slopes)


@OPERATORS.define("ABS")
def absolute(call: Call) -> Tensor:
    if on_plain_integers(call):
        return integer_binary(call.builder, "max", call.x, _negated(call))
    if not (call.x.quant and call.output.quant):
        return call.compute(Unary("abs"), call.x)
    rescale = Rescale.tflite(call.x.scale / call.output.scale)
    return _two_slopes(call, call.x, rescale, rescale, -1)


@OPERATORS.define("LEAKY_RELU")
def leaky_relu(call: Call) -> Tensor:
    x, output, slope = call.x, call.output, call.option("Alpha")
    if not (x.quant and output.quant):
        return call.builder.binary("prelu", call.real(x), slope)
    above, below = (Rescale.tflite(x.scale * n / output.scale) for n in (1, abs(slope)))
    if x.dtype == output.dtype == INT8:
        op, sign = Unary("threshold_relu", 0.0, slope), -1 if slope < 0 else 1
        return _tabulated(call, op, lambda n, *_: np.where(n >= 0, above(n), sign * below(n)))
    y = _two_slopes(call, x, above, below, abs(slope))
    return _two_slopes(call, y, SAME, SAME, -1) if slope < 0 else y  # rounded, then negated


@OPERATORS.define("LOGISTIC TANH")
def squash(call: Call) -> Tensor:
    x, tanh = call.x, call.kind == "TANH"
    op = Unary("tanh" if tanh else "sigmoid")
    if _is(call.output, Q7 if tanh else (INT8, Quant(2.0**-8, -128))):
        return _tabulated(call, op, tables.tanh if tanh else tables.sigmoid)
    if not (x.dtype == INT16 and x.zero_point == 0 and x.scale < 2 and _is(call.output, Q15)):
        return call.compute(op, x)
    power = math.log2(x.scale) + 12
    if abs(power - round(power)) < 1e-3 and round(power) in (0, int(tanh)):
        return call.add(replace(op, curve=TfliteSigmoid(3 << round(power), 0, tanh)), x)
    multiplier, shift = x.scale * 3 * 4096, 0
    while multiplier <= 32767 / 2 and shift <= 30:
        multiplier, shift = 2 * multiplier, shift + 1
    return call.add(replace(op, curve=TfliteSigmoid(int(multiplier), shift, tanh)), x)


@OPERATORS.define("SOFTMAX")
def softmax(call: Call) -> Tensor:
    return call.compute(Softmax(call.option("Beta", 1.0)), call.x)


@OPERATORS.define("LOG_SOFTMAX")
def log_softmax(call: Call) -> Tensor:
    return call.compute(Softmax(log=True), call.x)


@OPERATORS.define("L2_NORMALIZATION")
def l2_normalization(call: Call) -> Tensor:
    length, narrow = call.x.shape[-1], call.x.quant and call.x.dtype == INT8
    if narrow and _is(call.output, Q7) and length <= UnitLength.LONGEST_ROW:
        return call.add(UnitLength(0, centre=False, clamp=call.clamp()), call.x)
    call.note_inexact()
    y = call.builder.add(Normalize(1e-12 / length, centre=False), call.real(call.x))
    return call.builder.add(
        Binary("mul", clamp=call.clamp()), *call.builder.align(y, constant(length**-0.5))
    )

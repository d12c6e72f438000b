"""Softmax and normalisation, which mirror the references in `ops.rows` step by step."""

from collections.abc import Iterator

import numpy as np

from nnmcu.ctext import c_float, c_type, cast, plus, times
from nnmcu.ir.graph import INT32, Node
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting
from nnmcu.kernels.values import Int, clamped, rescaled, stored
from nnmcu.ops import Normalize, Softmax, gemmlowp
from nnmcu.ops.rows import EXP_CURVE, RECIPROCAL_CURVE, UnitLength

_LEAST_TO_UNROLL = 256  # values
_CYCLES_PER_VALUE = 40


def row_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, source, output = node.op, node.inputs[0], node.output
    length = source.shape[-1]

    def write(f: Function) -> None:
        with f.loop("row", source.size // length) as row:
            f(f"const {c_type(source.dtype)} *x = {plus('in0', times(row, length))};")
            f(f"{c_type(output.dtype)} *y = {plus('out0', times(row, length))};")
            each = f"for (int i = 0; i < {length}; i++)"
            if source.size >= _LEAST_TO_UNROLL:
                each = f"NN_UNROLL {each}"
            if isinstance(op, UnitLength):
                _unit_length(f, node, op, each)
                return
            if isinstance(op, Normalize):
                (_integer_normalize if op.rescale else _float_normalize)(f, node, op, each)
                return
            assert isinstance(op, Softmax)
            f(f"{'int32_t' if source.quant else 'float'} most = x[0];")
            f(f"{each} if (x[i] {'>' if op.beta >= 0 else '<'} most) most = x[i];")
            integer = _softmax16 if op.exponentials is None else _softmax8
            (integer if source.quant else _float_softmax)(f, node, op, each)

    overlap = Overlap(max(output.nbytes - source.nbytes, 0))
    yield Kernel(
        type(op).__name__.lower(), _CYCLES_PER_VALUE * source.size, write, overlaps=[overlap]
    )


def _float_softmax(f: Function, node: Node, op: Softmax, each: str) -> None:
    f("float total = 0.0f;")
    with f.block(each):
        f(f"const float below = (x[i] - most) * {c_float(op.beta)}, power = nn_exp(below);")
        f("total += power;", f"y[i] = {'below' if op.log else 'power'};")
    f(f"total = {'logf(total)' if op.log else '1.0f / total'};")
    f(f"{each} y[i] {'-' if op.log else '*'}= total;")


def _softmax8(f: Function, node: Node, op: Softmax, each: str) -> None:
    assert op.exponentials is not None
    output = node.output
    last = min(int(np.flatnonzero(op.exponentials)[-1]) + 1, 255)
    powers = f.constant("powers", op.exponentials[: last + 1].astype(INT32))
    power = f"{powers}[{Int('(most - x[i])', 0, 255).clamp(0, last).text}]"
    f("uint32_t total = 0;", f"{each} total += ((uint32_t){power} + 2048) >> 12;")
    f("const int bits = 32 - __builtin_clz(total);")
    if op.log:
        _log_of_shares(f, op, each, power)
        return
    f("const int32_t inverse = nn_reciprocal((int32_t)(total << (32 - bits) >> 1));")
    f(f"const int shift = nn_min({plus('bits', 10 + round(np.log2(output.scale)))}, 31);")
    halves = Int(f"(nn_high_product(inverse, {power}) >> shift)", -(1 << 30), 1 << 30)
    raw = ((halves + (2 * output.zero_point + 1)) >> 1).clamp(*output.limits)
    f(f"{each} y[i] = {cast(raw.text, output.dtype)};")


def _log_of_shares(f: Function, op: Softmax, each: str, power: str) -> None:
    assert op.rescale
    centre, root_half = gemmlowp.LOG_CENTRE, gemmlowp.ROOT_HALF
    cubic, constant, square, linear = gemmlowp.LOG_WEIGHTS
    f(
        f"const int32_t upper = nn_high_product((int32_t)total, {root_half}) >> (bits - 1);",
        "const int32_t normal = (int32_t)(total << (31 - bits));",
        f"const int32_t near = upper ? normal : 2 * nn_high_product(normal, {root_half});",
        f"const int32_t t = 2 * (near - {centre}), t2 = nn_high_product(t, t);",
        f"int32_t above = nn_high_product(nn_high_product(t, t2), {cubic});",
        "above = nn_shift_half_away(above + nn_high_product(t, near), 6);",
        f"int32_t below = {constant} + t + nn_high_product(t2, {square});",
        f"below = nn_high_product({centre} + ((t + 2) >> 2), below);",
    )
    f(f"below = ((below + nn_high_product(t, {linear})) >> 1) + (1 << 30);")
    f(f"int32_t log_total = nn_high_product((4 * bits + 2 * upper - 79) << 23, {gemmlowp.LOG_2});")
    f("log_total = 2 * (log_total + nn_high_product(above, nn_reciprocal(below)));")
    logit = rescaled(Int("(x[i] - most)", -255, 0), op.rescale).clamp(-1 << 30, 0)
    steps = f"nn_shift_half_away({logit.text} - log_total, 22)"
    f(f"{each} y[i] = (int8_t)({power} ? nn_max({steps} + 127, -128) : -128);")


def _softmax16(f: Function, node: Node, op: Softmax, each: str) -> None:
    assert op.rescale
    powers = f.constant("powers", EXP_CURVE.points)
    inverses = f.constant("inverses", RECIPROCAL_CURVE.points)
    f("int32_t total = 0;")
    with f.block(each):
        below = (rescaled(Int("(x[i] - most)", -65535, 0), op.rescale) + 32767).clamp(-32768, 32767)
        f(f"const int32_t power = nn_interpolate({powers} + 256, {below.text}, 7, 0);")
        f("total += power;", "y[i] = (int16_t)power;")
    f("const int bits = 32 - __builtin_clz((uint32_t)total);")
    f("const int32_t fraction = (((total << (31 - bits) >> 13) + 1) >> 1) - (3 << 15);")
    f(f"const int32_t inverse = nn_interpolate({inverses} + 256, nn_min(fraction, 32767), 7, 0);")
    f(f"{each} y[i] = (int16_t)nn_min(((y[i] * inverse >> (bits - 2)) + 1) >> 1, 32767);")


def _float_normalize(f: Function, node: Node, op: Normalize, each: str) -> None:
    length = c_float(node.output.shape[-1])
    f("float mean = 0.0f, squares = 0.0f;")
    if op.centre:
        f(f"{each} mean += x[i];", f"mean /= {length};")
    f(f"{each} squares += (x[i] - mean) * (x[i] - mean);")
    f(f"const float gain = 1.0f / sqrtf(squares / {length} + {c_float(op.epsilon)});")
    f(f"{each} y[i] = {clamped('(x[i] - mean) * gain', op)};")


def _integer_normalize(f: Function, node: Node, op: Normalize, each: str) -> None:
    source, output, length = node.inputs[0], node.output, node.output.shape[-1]
    x = Int.raw("x[i]", source) - source.zero_point
    f("int32_t total = 0;", "int64_t variance = 0;")
    with f.block(each):
        if op.centre:
            f(f"total += {x.text};")
        f(f"variance += {(x * x).text};")
    f(f"variance = variance * {length} - (int64_t)total * total + {op.raw_epsilon(source)};")
    f("const int half = (34 - __builtin_clzll((uint64_t)variance)) >> 1;")
    f("variance = half < 0 ? variance << -2 * half : variance >> 2 * half;")
    f("const uint32_t inverse = 0x80000000u / nn_root((uint32_t)variance);")
    f("const int32_t gain = (int32_t)(inverse << 14 >> nn_max(half + 1, 0));")
    with f.block(each):
        f(f"const int32_t away = nn_shift_left({x.text} * {length} - total, nn_max(-1 - half, 0));")
        f("const int32_t normal = nn_high_rounded(away, gain);")
        raw = stored(Int("normal", -(1 << 20), 1 << 20), op, output, op.rescale)
        f(f"y[i] = {cast(raw.text, output.dtype)};")


def _unit_length(f: Function, node: Node, op: UnitLength, each: str) -> None:
    x = Int.raw("x[i]", node.inputs[0]) - node.inputs[0].zero_point
    f("int32_t total = 0;", f"{each} total += {(x * x).text};")
    f("const nn_factor gain = nn_inverse_root(total);")
    steps = Int(f"nn_times({x.text}, gain, 7)", -256, 256)
    f(f"{each} y[i] = (int8_t){stored(steps, op, node.output).text};")

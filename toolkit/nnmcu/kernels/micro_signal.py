"""TFLite Micro's Signal operators, which mirror their references in `ops` step by step."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_type, plus, times
from nnmcu.ir.graph import INT16, Node
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting
from nnmcu.ops import micro_signal as micro
from nnmcu.ops.micro_fft import MicroFft
from nnmcu.ops.spectra import nonzero_runs

_CYCLES_PER_VALUE = 20


def micro_signal_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    op, source = node.op, node.inputs[0]
    title = type(op).__name__.removeprefix("Micro").lower()
    cycles = _CYCLES_PER_VALUE * source.size
    if isinstance(op, MicroFft):
        scratch_bytes = op.length * op.dtype.itemsize if op.inverse else 0
        yield Kernel(
            title, cycles * math.log2(op.length), lambda f: _fft(f, node, op), scratch_bytes
        )
        return
    in_order = not isinstance(op, micro.MicroFilterBank | micro.MicroHeadroom)
    overlaps = [Overlap() if in_order and x.size >= node.output.size else None for x in node.inputs]
    yield Kernel(title, cycles, lambda f: _write(f, node), overlaps=overlaps)


def _write(f: Function, node: Node) -> None:
    op, size = node.op, node.inputs[0].size
    each = f"for (int i = 0; i < {node.output.size}; i++)"
    match op:
        case micro.MicroWindow(weights=weights, shift=shift):
            table, length = f.constant("weights", weights), len(weights)
            with f.loop("start", size, step=length) as start:
                value = f"NN_SATURATE(in0[{start} + i] * {table}[i] >> {shift}, 16)"
                f(f"NN_UNROLL for (int i = 0; i < {length}; i++)")
                f(f"    out0[{start} + i] = (int16_t){value};")
        case micro.MicroHeadroom():
            _headroom(f, size)
        case micro.MicroShiftLeft():
            f("const int bits = in1[0];")
            f(f"NN_UNROLL {each} out0[i] = (int16_t)nn_shift_left(in0[i], bits);")
        case micro.MicroEnergy(bins=bins):
            with f.block(each):
                f("const int32_t real = in0[2 * i], imaginary = in0[2 * i + 1];")
                power = "nn_wrapping_add(real * real, imaginary * imaginary)"
                f(f"out0[i] = (uint32_t)(i - {bins.start}) < {len(bins)}u ? {power} : 0;")
        case micro.MicroFilterBank():
            _filter_bank(f, op)
        case micro.MicroRoot():
            root = "nn_micro_root((uint32_t)in0[2 * i], (uint32_t)in0[2 * i + 1])"
            f("const int bits = in1[0] & 31;", f"{each} out0[i] = (int32_t)({root} >> bits);")
        case _:
            with f.block(each):
                f("const uint32_t x = (uint32_t)in0[i];")
                f(f"out0[i] = ({c_type(node.output.dtype)})({_of_channel(f, node)});")


def _headroom(f: Function, size: int) -> None:
    """The bits of all the magnitudes tell the answer, unless one of them wraps."""
    f("int32_t bits = 0;")
    f(f"NN_UNROLL for (int i = 0; i < {size}; i++) bits |= in0[i] < 0 ? -in0[i] : in0[i];")
    with f.block("if (bits > 32767)"):
        f("bits = 0;")
        with f.loop("i", size) as i:
            f(f"if (in0[{i}] > bits) bits = in0[{i}];")
            f(f"else if (-in0[{i}] > bits) bits = (int16_t)-in0[{i}];")
    f("out0[0] = bits > 0 ? __builtin_clz((uint32_t)bits) - 17 : 0;")


def _filter_bank(f: Function, op: micro.MicroFilterBank) -> None:
    starts, rows = nonzero_runs(op.weights)
    runs = np.stack([starts, list(map(len, rows))], 1).astype(np.uint16)
    weights = f.constant("weights", np.concatenate(rows).astype(np.uint16))
    with f.loop("channel", len(rows)) as channel:
        f(f"const uint16_t *run = {f.constant('runs', runs)} + 2 * {channel};")
        f("const int32_t *x = in0 + run[0], *end = x + run[1];", "uint64_t sum = 0;")
        f(f"do sum += nn_micro_product((uint32_t)*x++, *{weights}++); while (x < end);")
        f(f"out0[2 * {channel}] = (int32_t)sum, out0[2 * {channel} + 1] = (int32_t)(sum >> 32);")


def _of_channel(f: Function, node: Node) -> str:
    """The result for the unsigned value x, of channel i."""
    op = node.op
    if isinstance(op, micro.MicroNoise):
        a, b = (f"i & 1 ? {odd} : {even}" for even, odd in (op.of_signal, op.of_estimate))
        f(f"const uint32_t signal = x << {op.extra_bits};")
        f(f"const uint64_t kept = nn_micro_product((uint32_t)in1[i], {b});")
        f(f"const uint64_t sum = nn_micro_product(signal, {a}) + kept;")
        f(f"const uint32_t noise = (uint32_t)(sum >> {op.weight_bits});")
        return "noise < signal ? noise : signal" if op.clamps else "noise"
    if isinstance(op, micro.MicroSubtraction):
        f(f"const uint32_t signal = x << {op.extra_bits}, noise = (uint32_t)in1[i];")
        f(f"const uint32_t rest = signal > noise ? (signal - noise) >> {op.extra_bits} : 0;")
        f(f"const uint64_t share = nn_micro_product(x, {op.least_share});")
        f(f"const uint32_t least = (uint32_t)(share >> {op.weight_bits});")
        return "rest > least ? rest : least"
    if isinstance(op, micro.MicroGain):
        gain = f"(uint32_t)nn_micro_gain({f.constant('curve', op.curve)}, (uint32_t)in1[i])"
        f(f"const uint32_t snr = (uint32_t)(nn_micro_product(x, {gain}) >> {op.shift});")
        bits, kept = micro.SNR_BITS, micro.GAIN_OUTPUT_BITS
        squared, linear = (
            f"snr * snr >> {2 + 2 * bits - kept}",
            f"(snr >> {bits - kept}) - {1 << kept}",
        )
        return f"snr < {2 << bits} ? {squared} : {linear}"
    assert isinstance(op, micro.MicroLog)
    table = f.constant("corrections", micro.LOG_CORRECTIONS.astype(np.uint16))
    f(f"const uint32_t shifted = x << {op.shift};")
    f(f"const uint32_t binary = nn_micro_log2({table}, shifted ? shifted : 1);")
    f(f"const uint64_t product = nn_micro_product(binary, {micro.LOG_2});")
    f("const uint32_t natural = (uint32_t)((product + 32768) >> 16);")
    return f"nn_min((int32_t)((natural * {op.scale}u + 32768) >> 16), 32767)"


@dataclass(frozen=True)
class _Variable:
    """A `Number` of `ops.micro_fft` in C. Each operation declares the variable for its result."""

    f: Function
    kind: str  # the C type, which also starts the names of its functions
    name: str = ""

    def _made(self, function: str, *operands: object) -> _Variable:
        name = f"v{len(self.f.lines)}"
        self.f(
            f"const {self.kind} {name} = {self.kind}_{function}({', '.join(map(str, operands))});"
        )
        return _Variable(self.f, self.kind, name)

    def __str__(self) -> str:
        return self.name

    def load(self, pointer: str, *pairs: str | int) -> _Variable:
        return self._made("load", f"{pointer} + 2 * ({plus(*pairs)})")

    def store(self, pointer: str, *pairs: str | int) -> None:
        self.f(f"{self.kind}_store({pointer} + 2 * ({plus(*pairs)}), {self});")

    def __add__(self, other: _Variable) -> _Variable:
        return self._made("add", self, other)

    def __sub__(self, other: _Variable) -> _Variable:
        return self._made("sub", self, other)

    def __mul__(self, other: _Variable) -> _Variable:
        return self._made("mul", self, other)

    def scaled(self, factor: int) -> _Variable:
        return self._made("scaled", self, factor)

    def halved(self) -> _Variable:
        return self._made("halved", self)

    def conjugate(self) -> _Variable:
        return self._made("conjugate", self)

    def plus_i(self, other: _Variable) -> _Variable:
        return self._made("plus_i", self, other)

    def minus_i(self, other: _Variable) -> _Variable:
        return self._made("minus_i", self, other)

    def half_sum(self, other: _Variable) -> _Variable:
        return self._made("half_sum", self, other)

    def half_difference(self, other: _Variable) -> _Variable:
        return self._made("half_difference", self, other)


def _fft(f: Function, node: Node, op: MicroFft) -> None:
    scalar, half = c_type(op.dtype), op.length // 2
    number = _Variable(f, f"nn_micro_{op.dtype.name}")
    given, made = node.inputs[0].shape[-1], node.output.shape[-1]
    with f.loop("row", node.output.size // made) as row:
        f(f"const {scalar} *x = {plus('in0', times(row, given))};")
        f(f"{scalar} *y = {plus('out0', times(row, made))};")
        if op.inverse:
            f.carve("z", op.dtype, 0)
            f(f"z[0] = ({scalar})nn_wrapping_add(x[0], x[{2 * half}]);")
            f(f"z[1] = ({scalar})((uint32_t)x[0] - (uint32_t)x[{2 * half}]);")
            number.load("z", 0).scaled(op.one // 2).store("z", 0)
            _split(number, op, "x", "z")
            _stages(number, op, "z")
        else:
            _stages(number, op, "x")
            _split(number, op, "y", "y")
            number.load("y", 0).scaled(op.one // 2).store("y", 0)
            f(f"y[{2 * half}] = ({scalar})((uint32_t)y[0] - (uint32_t)y[1]);")
            f(f"y[0] = ({scalar})nn_wrapping_add(y[0], y[1]);", f"y[1] = y[{2 * half + 1}] = 0;")


def _stages(number: _Variable, op: MicroFft, source: str) -> None:
    """The complex transform, into y. Its first stage gathers from the source."""
    f, half, span = number.f, op.length // 2, 1
    for radix in op.radices:
        table = f.constant("twiddles", op.twiddles(radix, span).astype(op.dtype))
        with f.loop("k", span) as k, f.loop("group", half // (span * radix)) as group:
            first = plus(times(group, span * radix), k)
            if span == 1:
                order = f.constant("order", op.order[::radix].astype(INT16))
                inputs = [
                    number.load(source, f"{order}[{group}]", n * half // radix)
                    for n in range(radix)
                ]
            else:
                inputs = [number.load("y", first, n * span) for n in range(radix)]
            twiddles = [number.load(table, times(k, radix - 1), n) for n in range(radix - 1)]
            for n, result in enumerate(op.butterfly(inputs, twiddles)):
                result.store("y", first, n * span)
        span *= radix


def _split(number: _Variable, op: MicroFft, source: str, target: str) -> None:
    table = number.f.constant("twiddles", op.split_twiddles.astype(op.dtype))
    with number.f.loop("k", op.length // 4 + 1, start=1) as k:
        mirror = f"{op.length // 2} - {k}"
        given = number.load(source, k), number.load(source, mirror), number.load(table, k, -1)
        low, high = op.split(*given)
        low.store(target, k)
        high.store(target, mirror)

"""TFLite Micro's Signal operators. On integers, their results are its own, bit for bit."""

import math

import numpy as np

from nnmcu.importers import arrays, signals
from nnmcu.importers.limits import check_shape
from nnmcu.importers.operators import ANY
from nnmcu.importers.tflite.call import OPERATORS, Call, unsupported
from nnmcu.ir.graph import FLOAT32, INT16, INT32, Array, DType, State, Tensor
from nnmcu.ops import Clip, Convert, IntegerBinary, Select, constant
from nnmcu.ops import micro_signal as micro
from nnmcu.ops.micro_fft import MicroFft

_GAIN_CURVE_POINTS = 125


def _plain(call: Call, index: int, *dtypes: DType) -> Tensor:
    x = call.input(index)
    if x.dtype not in dtypes or x.quant:
        raise unsupported(f"{'a quantised' if x.quant else 'an'} input of type {x.dtype}")
    return x


def _count(call: Call, name: str, least: int = 0, most: int = 65535) -> int:
    value = int(call.option(name))
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}, and must lie from {least} to {most}")
    return value


def _state(call: Call, initial: Array) -> Tensor:
    """A value that is kept between runs. `_keep` gives its next one."""
    before = Tensor(call.builder.layer, initial.shape, initial.dtype)
    call.importer.states[before] = State(before, before, initial)
    return before


def _keep(call: Call, before: Tensor, after: Tensor) -> None:
    call.importer.states[before] = State(before, after, call.importer.states[before].initial)


def _after_history(call: Call, x: Tensor, length: int) -> Tensor:
    """x, after the last `length` values of the runs before. They start as zeros."""
    if not length:
        return x
    check_shape("the state", (*x.shape[:-1], length))
    before = _state(call, np.zeros((*x.shape[:-1], length), x.dtype))
    joined = arrays.concatenate(call.builder, [before, x], -1)
    _keep(call, before, arrays.cut(call.builder, joined, -1, slice(-length, None)))
    return joined


def _zero_filled(call: Call, x: Tensor, length: int) -> Tensor:
    if length <= x.shape[-1]:
        return x
    check_shape("the frames", (*x.shape[:-1], length))
    zeros = constant(np.zeros((*x.shape[:-1], length - x.shape[-1]), x.dtype))
    return arrays.concatenate(call.builder, [x, zeros], -1)


@OPERATORS.define("custom.SignalWindow")
def window(call: Call) -> Tensor:
    op = micro.MicroWindow(call.array(1).astype(INT16), _count(call, "shift", most=31))
    return call.add(op, _plain(call, 0, INT16))


@OPERATORS.define("custom.SignalFftAutoScale")
def auto_scale(call: Call) -> list[Tensor]:
    x = _plain(call, 0, INT16)
    bits = call.builder.add(micro.MicroHeadroom(), x, to=(INT32, None))
    return [call.add(micro.MicroShiftLeft(), x, bits), bits]


@OPERATORS.define("custom.SignalRfft custom.SignalIrfft", T=ANY)
def fft(call: Call) -> Tensor:
    builder, x = call.builder, _plain(call, 0, INT16, INT32, FLOAT32)
    length, inverse = _count(call, "fft_length", 2, 32768), call.kind == "custom.SignalIrfft"
    if x.dtype != FLOAT32:
        return call.add(MicroFft(length, x.dtype, inverse), _zero_filled(call, x, length))
    if inverse:
        return signals.irfft(builder, builder.reshape(x, (*x.shape[:-1], -1, 2)), length)
    return builder.reshape(signals.rfft(builder, x, length), (*x.shape[:-1], -1))


@OPERATORS.define("custom.SignalEnergy")
def energy(call: Call) -> Tensor:
    bins = range(_count(call, "start_index"), _count(call, "end_index"))
    return call.add(micro.MicroEnergy(bins), _plain(call, 0, INT16))


@OPERATORS.define("custom.SignalFilterBank")
def filter_bank(call: Call) -> Tensor:
    """The file lists the slopes between the channels' centres, each of which feeds two."""
    x, channels = _plain(call, 0, INT32), _count(call, "num_channels", 1)
    check_shape("the filter bank", (channels, x.size))
    falling, rising = call.array(1), call.array(2)
    weights = np.zeros((channels + 2, x.size), np.int64)
    for n in range(channels + 1):
        first, start, width = (int(call.array(index)[n]) for index in (3, 4, 5))
        for row, slope in ((n, falling), (n + 1, rising)):
            values = np.trim_zeros(slope[start : start + width], "b")
            weights[row, first : first + len(values)] += values
    if weights.min() < 0:
        raise unsupported("a negative weight")
    return call.add(micro.MicroFilterBank(weights[1:-1]), x)


@OPERATORS.define("custom.SignalFilterBankSquareRoot")
def square_root(call: Call) -> Tensor:
    return call.add(micro.MicroRoot(), _plain(call, 0, INT32), _plain(call, 1, INT32))


@OPERATORS.define("custom.SignalFilterBankSpectralSubtraction", num_channels=ANY)
def spectral_subtraction(call: Call) -> list[Tensor]:
    x = _plain(call, 0, INT32)
    bits = (
        _count(call, "spectral_subtraction_bits", most=31),
        _count(call, "smoothing_bits", most=31),
    )
    of_signal, of_estimate = (
        (_count(call, name, most=1 << 30), _count(call, f"alternate_{name}", most=1 << 30))
        for name in ("smoothing", "one_minus_smoothing")
    )
    before = _state(call, np.zeros(x.shape, INT32))
    op = micro.MicroNoise(of_signal, of_estimate, *bits, clamps=bool(call.option("clamping")))
    noise = call.add(op, x, before)
    _keep(call, before, noise)
    least_share = _count(call, "min_signal_remaining", most=1 << 30)
    return [call.add(micro.MicroSubtraction(least_share, *bits), x, noise), noise]


@OPERATORS.define("custom.SignalPCAN")
def gain_control(call: Call) -> Tensor:
    curve = call.array(2).astype(INT16)
    if curve.ndim != 1 or len(curve) < _GAIN_CURVE_POINTS:
        raise ValueError(f"the table of gains has the shape {curve.shape}")
    op = micro.MicroGain(curve, _count(call, "snr_shift", most=63))
    return call.add(op, _plain(call, 0, INT32), _plain(call, 1, INT32))


@OPERATORS.define("custom.SignalFilterBankLog")
def logarithm(call: Call) -> Tensor:
    scale = _count(call, "output_scale", most=1 << 30)
    op = micro.MicroLog(scale, _count(call, "input_correction_bits", most=31))
    return call.add(op, _plain(call, 0, INT32))


@OPERATORS.define("custom.SignalDelay")
def delay(call: Call) -> Tensor:
    joined = _after_history(call, call.x, _count(call, "delay_length", most=1 << 24))
    return arrays.cut(call.builder, joined, -1, slice(call.x.shape[-1]))


@OPERATORS.define("custom.SignalFramer")
def framer(call: Call) -> list[Tensor]:
    """The frames, and whether enough samples have come for all of them to count."""
    builder, x = call.builder, call.x
    size, step = _count(call, "frame_size", 1), _count(call, "frame_step", 1)
    count, rest = divmod(x.shape[-1], step)
    if rest or size < step:
        raise ValueError(f"{x.shape[-1]} samples do not give frames of {size}, {step} apart")
    waits = 0 if call.option("prefill") else math.ceil(size / step) - 1
    joined = _after_history(call, x, waits * step or size - step)
    frames = [
        arrays.cut(builder, joined, -1, slice(n * step, n * step + size)) for n in range(count)
    ]
    arrived = _after_history(call, constant(np.ones(count)), waits)
    return [arrays.stack(builder, frames, -2), arrays.take(builder, arrived, 0, 0)]


@OPERATORS.define("custom.SignalStacker", num_channels=ANY)
def stacker(call: Call) -> list[Tensor]:
    """The latest frames, and whether they are due. The first frame also stands for earlier ones."""
    builder, x = call.builder, call.x
    left, right = _count(call, "stacker_left_context"), _count(call, "stacker_right_context")
    step = _count(call, "stacker_step", 1, left + right + 1)
    schedule = _state(call, (np.arange(right + step) == right).astype(FLOAT32))
    _keep(call, schedule, arrays.take(builder, schedule, 0, [*range(1, right + step), right]))
    due = arrays.take(builder, schedule, 0, 0)
    if not left + right:
        return [x, due]
    check_shape("the state", (left + right, x.size))
    started = arrays.take(builder, _after_history(call, constant(np.ones(1)), 1), 0, [[0]])
    before, row = (
        _state(call, np.zeros((left + right, x.size), x.dtype)),
        builder.reshape(x, (1, -1)),
    )
    history = builder.add(Select(), started, before, row, to=(x.dtype, None))
    stacked = arrays.concatenate(builder, [history, row], 0)
    _keep(call, before, arrays.cut(builder, stacked, 0, slice(1, None)))
    return [builder.reshape(stacked, (-1,)), due]


@OPERATORS.define("custom.SignalOverlapAdd", T=ANY)
def overlap_add(call: Call) -> Tensor:
    """On int16 each sum saturates, so the frames are added one by one."""
    builder, x = call.builder, _plain(call, 0, INT16, FLOAT32)
    *batch, count, size = x.shape
    step = _count(call, "frame_step", 1, size)
    if step == size:
        return builder.reshape(x, (*batch, count * step))
    pending = before = _state(call, np.zeros((*batch, size - step), x.dtype))
    finished = []
    for n in range(count):
        total = _sum(call, _zero_filled(call, pending, size), arrays.take(builder, x, -2, n))
        finished.append(arrays.cut(builder, total, -1, slice(step)))
        pending = arrays.cut(builder, total, -1, slice(step, None))
    _keep(call, before, pending)
    return arrays.concatenate(builder, finished, -1)


def _sum(call: Call, a: Tensor, b: Tensor) -> Tensor:
    builder = call.builder
    if a.dtype == FLOAT32:
        return builder.binary("add", a, b)
    a, b = (builder.add(Convert(), each, to=(INT32, None)) for each in (a, b))
    total = builder.add(IntegerBinary("add"), a, b)
    return builder.add(Clip(clamp=(-32768, 32767)), total, to=(INT16, None))

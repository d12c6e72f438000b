"""Fourier transforms, and the windows and mel bands that go with them."""

from typing import Any

import numpy as np

from nnmcu.importers import arrays, signals
from nnmcu.importers.arrays import known
from nnmcu.importers.limits import check_shape
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Tensor
from nnmcu.ops import constant

_WINDOWS = {
    "HannWindow": signals.COSINE_WINDOWS["hann"],
    "BlackmanWindow": signals.COSINE_WINDOWS["blackman"],
}


def _whole(value: Any, what: str) -> int:
    return int(known(value, what).item())


@OPERATORS.define("STFT")
def stft(
    call: Call,
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    frame_length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    builder, hop = call.builder, _whole(step, "frame step")
    if window:
        weights = known(window, "window")
    else:
        length = _whole(frame_length, "frame length") if frame_length else x.shape[1]
        check_shape("the frame", [length])
        weights = np.ones(length)
    length = len(weights)
    if frame_length and _whole(frame_length, "frame length") != length:
        raise ValueError("the window is not as long as a frame")
    if x.shape[2:] == (2,):
        if onesided:
            raise ValueError("the spectrum of a complex signal has two sides")
        starts = np.arange(0, x.shape[1] - length + 1, hop)
        frames = arrays.take(builder, x, 1, starts[:, None] + np.arange(length))
        return signals.fft(builder, builder.binary("mul", frames, weights[:, None]))
    half = signals.stft(builder, builder.reshape(x, x.shape[:2]), weights, length, hop)
    return half if onesided else signals.both_sides(builder, half, length)


@OPERATORS.define("DFT")
def dft(
    call: Call,
    x: Tensor,
    dft_length: Tensor | None = None,
    axis_input: Tensor | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    builder = call.builder
    if axis is None:
        axis = _whole(axis_input, "axis") if axis_input else -2 if call.opset >= 20 else 1
    axis = arrays.axis_of(x, axis)
    length = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = _whole(dft_length, "length") if dft_length else length

    def transform(z: Tensor) -> Tensor:
        if z.shape[-1] == 1 and not inverse:
            half = signals.rfft(builder, arrays.squeeze(builder, z, -1), length)
            return half if onesided else signals.both_sides(builder, half, length)
        z = signals.resized(builder, z, -1, 2)
        if inverse and onesided:
            return arrays.expand_dims(builder, signals.irfft(builder, z, length), -1)
        if onesided:
            raise ValueError("the spectrum of a complex signal has two sides")
        return signals.fft(builder, signals.resized(builder, z, -2, length), bool(inverse))

    return signals.along(builder, x, axis, transform)


@OPERATORS.define(" ".join(_WINDOWS), output_datatype=ANY)
def window(call: Call, size: Tensor, *, periodic: int = 1) -> Tensor:
    return _window(_WINDOWS[call.kind], size, periodic)


@OPERATORS.define("HammingWindow", output_datatype=ANY)
def hamming_window(
    call: Call, size: Tensor, *, periodic: int = 1, alpha: float = 0.54, beta: float = 0.46
) -> Tensor:
    return _window((alpha, beta) if call.opset >= 29 else (25 / 46, 21 / 46), size, periodic)


def _window(weights: tuple[float, ...], size: Tensor, periodic: int) -> Tensor:
    length = _whole(size, "size")
    return constant(signals.cosine_window(weights, length, length if periodic else length - 1))


@OPERATORS.define("MelWeightMatrix", output_datatype=ANY)
def mel_weights(
    call: Call, bands: Tensor, dft_length: Tensor, rate: Tensor, lower: Tensor, upper: Tensor
) -> Tensor:
    """Unlike other libraries' triangles, these have their corners on whole bins."""
    count, length = _whole(bands, "number of bands"), _whole(dft_length, "length")
    check_shape("the mel bands", [count, length])
    low, high = (signals.htk_mel(known(each, "frequency").item()) for each in (lower, upper))
    hertz = 700 * np.expm1((low + np.arange(count + 2) * (high - low) / (count + 2)) / 1127)
    corners = np.floor((length + 1) * hertz / _whole(rate, "sample rate"))
    bins = np.arange(length // 2 + 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights = np.nan_to_num(signals.triangles(bins, corners))
    return constant(np.where(bins == corners[1:-1, None], 1.0, weights).T)

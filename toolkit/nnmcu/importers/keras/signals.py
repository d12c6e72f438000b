"""Spectrogram layers, and the Fourier transforms of keras.ops."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers import arrays, functions, products, signals, spatial
from nnmcu.importers.keras.convolutions import channels_first, padded
from nnmcu.importers.keras.layer import LAYERS, Layer
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Array, Tensor

_EPSILON = 1e-7  # keras.config.epsilon()


def _window(window: Any, length: int, fft_length: int) -> Array:
    """As long as the FFT. Of an odd length, TensorFlow's periodic window is the symmetric one."""
    if window is None:
        return signals.centred_window(np.ones(fft_length), fft_length)
    if not isinstance(window, str):
        return signals.centred_window(arrays.known(window, "window"), fft_length)
    if window not in ("hann", "hamming"):
        raise ValueError(f"window={window!r}")
    values = signals.cosine_window(signals.COSINE_WINDOWS[window], length, length - length % 2)
    return signals.centred_window(values, fft_length)


def _stft(layer: Layer, x: Tensor, window: Array, hop: int, center: bool) -> Tensor:
    margin = len(window) // 2 if center else 0
    x = signals.pad_last(layer.builder, layer.real(x), margin, margin, "reflect")
    return signals.stft(layer.builder, x, window, len(window), hop)


def _joined(layer: Layer, pair: Sequence[Any]) -> Tensor:
    real, imaginary = map(layer.real, pair)
    return signals.as_complex(layer.builder, real, imaginary)


@LAYERS.define("MelSpectrogram")
def mel_spectrogram(
    layer: Layer,
    x: Tensor,
    *,
    fft_length: int,
    sequence_stride: int,
    sequence_length: int,
    window: Any,
    sampling_rate: float,
    num_mel_bins: int,
    min_freq: float,
    max_freq: float,
    power_to_db: bool,
    top_db: float,
    mag_exp: float,
    min_power: float,
    ref_power: float,
) -> Tensor:
    builder = layer.builder
    spectra = _stft(layer, x, _window(window, sequence_length, fft_length), sequence_stride, True)
    bins = signals.htk_mel(np.linspace(0, sampling_rate / 2, fft_length // 2 + 1))
    corners = np.linspace(signals.htk_mel(min_freq), signals.htk_mel(max_freq), num_mel_bins + 2)
    bands = products.fixed_dense(signals.triangles(bins, corners))
    y = builder.add(bands, signals.magnitude(builder, spectra, mag_exp))
    if power_to_db:
        reference_db = 10 * math.log10(max(abs(ref_power), min_power))
        y = builder.binary("sub", signals.decibels(builder, y, 10, min_power), reference_db)
        y = signals.within_top(builder, y, top_db)
    return products.swap_last(builder, y)


@LAYERS.define("STFTSpectrogram", window=ANY, periodic=ANY, scaling=ANY)
def stft_spectrogram(
    layer: Layer,
    x: Tensor,
    *,
    mode: str,
    frame_length: int,
    frame_step: int | None,
    fft_length: int | None,
    padding: str,
    data_format: str,
    expand_dims: bool,
) -> Tensor:
    """Its filters are weights, which training may have changed. So it is a convolution, until a
    pass finds that they are still a Fourier basis."""
    builder, first = layer.builder, channels_first(data_format)
    bins = (fft_length or 1 << (frame_length - 1).bit_length()) // 2 + 1
    kernels = [
        layer.weight(frame_length, 1, bins) for _ in range(1 if mode in ("real", "imag") else 2)
    ]
    x = layer.real(x) if first else products.swap_last(builder, layer.real(x))
    image = builder.reshape(x, (-1, 1, x.shape[-1], 1))
    window = spatial.window(1, frame_length, frame_step or frame_length // 2)
    filters = np.concatenate(kernels, -1).transpose(2, 0, 1)
    op = spatial.convolution(filters, None, padded(window, padding, image))
    y = builder.add(replace(op, learned=()), image)
    y = _in_mode(layer, builder.reshape(y, (*x.shape[:2], -1, len(filters))), mode, bins)
    batch, _, frames, _ = y.shape
    if first:
        return (
            y
            if expand_dims
            else builder.reshape(products.swap_last(builder, y), (batch, -1, frames))
        )
    if expand_dims:
        return builder.transpose(y, (0, 2, 3, 1))
    return builder.reshape(builder.transpose(y, (0, 2, 1, 3)), (batch, frames, -1))


def _in_mode(layer: Layer, y: Tensor, mode: str, bins: int) -> Tensor:
    """From the real parts and then the imaginary ones, along the last axis."""
    builder = layer.builder
    if mode in ("real", "imag", "stft"):
        return y
    if mode not in ("psd", "magnitude", "log"):
        raise UnsupportedModel(f"mode={mode!r} is not supported", "use another mode, such as stft")
    power = arrays.reduce(builder, "sum_square", builder.reshape(y, (*y.shape[:-1], 2, bins)), -2)
    if mode == "psd":
        return builder.binary("mul", power, np.pad(np.full(bins - 2, 2.0), 1, constant_values=1))
    y = functions.unary(
        builder, "sqrt", functions.unary(builder, "clip", power, _EPSILON, math.inf)
    )
    return y if mode == "magnitude" else functions.unary(builder, "log", y)


@LAYERS.define("ops.ExtractSequences")
def extract_sequences(
    layer: Layer, x: Tensor, *, sequence_length: int, sequence_stride: int
) -> Tensor:
    starts = np.arange(0, x.shape[-1] - sequence_length + 1, sequence_stride)
    return arrays.take(layer.builder, x, -1, starts[:, None] + np.arange(sequence_length))


@LAYERS.define("ops.RFFT")
def rfft(layer: Layer, x: Tensor, *, fft_length: int | None = None) -> list[Tensor]:
    spectrum = signals.rfft(layer.builder, layer.real(x), fft_length or x.shape[-1])
    return list(signals.parts(layer.builder, spectrum))


@LAYERS.define("ops.IRFFT")
def irfft(layer: Layer, x: Sequence[Any], *, fft_length: int | None = None) -> Tensor:
    half = _joined(layer, x)
    return signals.irfft(layer.builder, half, fft_length or 2 * (half.shape[-2] - 1))


@LAYERS.define("ops.FFT ops.FFT2 ops.IFFT2", axis=-1, axes=[-2, -1])
def fft(layer: Layer, x: Sequence[Any]) -> list[Tensor]:
    builder, kind = layer.builder, layer.spec.kind

    def transform(z: Tensor) -> Tensor:
        return signals.fft(builder, z, inverse=kind == "ops.IFFT2")

    z = transform(_joined(layer, x))
    z = z if kind == "ops.FFT" else signals.along(builder, z, -3, transform)
    return list(signals.parts(builder, z))


@LAYERS.define("ops.STFT")
def stft(
    layer: Layer,
    x: Tensor,
    *,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> list[Tensor]:
    spectra = _stft(layer, x, _window(window, sequence_length, fft_length), sequence_stride, center)
    return list(signals.parts(layer.builder, spectra))


@LAYERS.define("ops.ISTFT")
def istft(
    layer: Layer,
    x: Sequence[Any],
    *,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: int | None = None,
    window: Any = "hann",
    center: bool = True,
) -> Tensor:
    builder, hop = layer.builder, sequence_stride
    frames = signals.irfft(builder, _joined(layer, x), fft_length)
    if window is not None:  # the window that undoes the forward one, where the frames overlap
        forward = _window(window, sequence_length, fft_length)
        overlapped = np.pad(forward**2, (0, -fft_length % hop)).reshape(-1, hop).sum(0)
        frames = builder.binary("mul", frames, forward / np.resize(overlapped, fft_length))
    signal, margin = signals.overlap_add(builder, frames, hop), fft_length // 2 if center else 0
    stop = signal.shape[-1] - margin if length is None else margin + length
    return arrays.cut(builder, signal, -1, slice(margin, stop))

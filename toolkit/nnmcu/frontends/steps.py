"""What the calls of a front end share, and the arithmetic that libraries have in common."""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.importers import products, signals
from nnmcu.importers.limits import check_shape
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Builder

PadMode = Literal["constant", "reflect", "edge", "symmetric", "wrap"]
_SLANEY_KNEE_HZ, _SLANEY_KNEE_MEL, _SLANEY_LOG_STEP = 1000.0, 15.0, math.log(6.4) / 27


class Step:
    """One call of a library. A subclass's fields are the call's keywords, with their defaults.

    A signal is [1, samples], and features are [1, frames, features].
    """

    takes: ClassVar[Literal["signal", "features", "either"]] = "either"

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        raise NotImplementedError


@dataclass(frozen=True)
class Framing:
    """How a signal is cut into windowed frames, and what is kept of each one's spectrum."""

    window: Array  # as long as the FFT
    hop: int
    center: bool
    pad_mode: PadMode
    power: float
    zeros: int = 0  # put at each end of the signal, before any other padding

    @property
    def margin(self) -> int:
        return len(self.window) // 2 if self.center else 0

    def lengths(self, frames: int) -> range:
        """Those of the signals that give so many frames."""
        shortest = (frames - 1) * self.hop + len(self.window) - 2 * (self.margin + self.zeros)
        return range(max(shortest, 1), shortest + self.hop)

    def spectrogram(self, builder: Builder, x: Tensor) -> Tensor:
        x = signals.pad_last(builder, x, self.zeros, self.zeros)
        x = signals.pad_last(builder, x, self.margin, self.margin, self.pad_mode)
        spectra = signals.stft(builder, x, self.window, len(self.window), self.hop)
        return signals.magnitude(builder, spectra, self.power)


class Transform(Step):
    """The step that turns the signal into features."""

    takes = "signal"

    @property
    def rate_hz(self) -> int | None:
        raise NotImplementedError

    @property
    def framing(self) -> Framing:
        raise NotImplementedError


def check_positive(**values: float | None) -> None:
    for key, value in values.items():
        if value is not None and not 0 < value < 1 << 24:
            raise BadInput(f"{key} cannot be {value}", "give a number above 0, and of a usual size")


def check_not_negative(**values: float | None) -> None:
    check_positive(**{key: value for key, value in values.items() if value != 0})


def padded_window(name: str, length: int, fft_length: int, periodic: bool = True) -> Array:
    if length > fft_length:
        raise BadInput(f"win_length is {length}, more than n_fft, which is {fft_length}")
    period = length if periodic else length - 1
    if name == "bartlett":
        window = 1 - np.abs(2 * np.arange(length) / max(period, 1) - 1)
    else:
        window = signals.cosine_window(signals.COSINE_WINDOWS[name], length, period)
    return signals.centred_window(window, fft_length)


def mel_bands(
    hertz: Array, count: int, low_hz: float, high_hz: float, htk: bool, by_area: bool
) -> Array:
    """[bands, bins], for bins at these frequencies. Each band has a peak of 1, or else the area."""
    if not low_hz < high_hz:
        raise BadInput(f"the mel bands cannot start at {low_hz:g} Hz and end at {high_hz:g} Hz")
    if htk:
        mels = np.linspace(signals.htk_mel(low_hz), signals.htk_mel(high_hz), count + 2)
        corners = 700 * np.expm1(mels / 1127)
    else:
        above = np.linspace(_slaney_mel(low_hz), _slaney_mel(high_hz), count + 2) - _SLANEY_KNEE_MEL
        ratios = np.where(above < 0, 1 + above / _SLANEY_KNEE_MEL, np.exp(_SLANEY_LOG_STEP * above))
        corners = _SLANEY_KNEE_HZ * ratios
    bands = signals.triangles(hertz, corners)
    return np.asarray(bands * 2 / (corners[2:, None] - corners[:-2, None])) if by_area else bands


def _slaney_mel(hertz: float) -> float:
    """A scale that is linear up to its knee, and logarithmic above it."""
    ratio = hertz / _SLANEY_KNEE_HZ
    return (
        _SLANEY_KNEE_MEL * ratio
        if ratio < 1
        else _SLANEY_KNEE_MEL + math.log(ratio) / _SLANEY_LOG_STEP
    )


def cosine_transform(count: int, length: int, kind: int, orthonormal: bool) -> Array:
    """The first `count` rows of the matrix of a DCT of type 1, 2 or 3, scaled as SciPy does."""
    check_shape("the DCT", [length, length])
    k, n = np.arange(length)[:, None], np.arange(length)
    ends = np.isin(n, (0, length - 1) if kind == 1 else 0)
    if kind == 1:
        matrix, period = 2 * np.cos(np.pi * k * n / (length - 1)), 2 * (length - 1)
    else:
        matrix, period = 2 * np.cos(np.pi * k * (n + 0.5) / length), 2 * length
    if kind == 3:
        matrix = matrix.T
    if not orthonormal:
        return np.asarray(matrix if kind == 2 else matrix / (1 + ends))[:count]
    by_row = np.sqrt(1 + ends)[:, None] if kind != 3 else 1
    by_column = np.sqrt(1 + ends) if kind != 2 else 1
    return np.asarray(matrix / by_row / by_column / math.sqrt(period))[:count]


def mixed(builder: Builder, matrix: Array, x: Tensor) -> Tensor:
    """Each frame's features, times a matrix [outputs, inputs]."""
    return builder.add(products.dense(matrix), x)


def pre_emphasis(builder: Builder, x: Tensor, coefficient: float) -> Tensor:
    """Each sample less a share of the one before it, which for the first is zero."""
    earlier = signals.pad_last(builder, x, 1, -1)
    return builder.binary("sub", x, builder.binary("mul", earlier, coefficient))

"""Calls of librosa 0.11, with its keywords and defaults."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.frontends import steps
from nnmcu.frontends.steps import Framing, Step, Transform
from nnmcu.importers import arrays, functions, signals
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Builder

Window = Literal["hann", "hamming", "blackman", "blackmanharris", "nuttall", "bartlett", "boxcar"]
Largest = Literal["max", "np.max", "numpy.max"]
MelNorm = Literal["slaney"] | float | None


@dataclass(frozen=True, kw_only=True)
class _Mel(Transform):
    """What the mel spectrogram and the MFCC share."""

    sr: int = 22050
    n_fft: int = 2048
    hop_length: int | None = 512
    win_length: int | None = None
    window: Window = "hann"
    center: bool = True
    pad_mode: Literal["constant", "reflect", "edge", "symmetric"] = "constant"
    power: float = 2.0
    n_mels: int = 128
    fmin: float = 0.0
    fmax: float | None = None
    htk: bool = False

    def __post_init__(self) -> None:
        steps.check_positive(sr=self.sr, n_fft=self.n_fft, n_mels=self.n_mels, power=self.power)
        steps.check_positive(hop_length=self.hop_length, win_length=self.win_length, fmax=self.fmax)
        steps.check_not_negative(fmin=self.fmin)

    @property
    def rate_hz(self) -> int:
        return self.sr

    @property
    def framing(self) -> Framing:
        length = self.win_length or self.n_fft
        window = steps.padded_window(self.window, length, self.n_fft)
        hop = self.hop_length or max(length // 4, 1)
        return Framing(window, hop, self.center, self.pad_mode, self.power)

    def mel(self, builder: Builder, x: Tensor, norm: MelNorm) -> Tensor:
        hertz, top_hz = np.fft.rfftfreq(self.n_fft, 1 / self.sr), self.fmax or self.sr / 2
        bands = steps.mel_bands(hertz, self.n_mels, self.fmin, top_hz, self.htk, norm == "slaney")
        if isinstance(norm, float):
            if not norm > 0:
                raise BadInput(f"the norm of the mel bands cannot be {norm}")
            sizes = np.linalg.norm(bands, norm, axis=1, keepdims=True)
            bands = bands / np.where(sizes > 0, sizes, 1)
        return steps.mixed(builder, bands, self.framing.spectrogram(builder, x))


@dataclass(frozen=True, kw_only=True)
class Melspectrogram(_Mel):
    """librosa.feature.melspectrogram"""

    norm: MelNorm = "slaney"

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return self.mel(builder, x, self.norm)


@dataclass(frozen=True, kw_only=True)
class Mfcc(_Mel):
    """librosa.feature.mfcc"""

    n_mfcc: int = 20
    dct_type: Literal[1, 2, 3] = 2
    norm: Literal["ortho"] | None = "ortho"
    lifter: float = 0.0
    mel_norm: MelNorm = "slaney"

    def __post_init__(self) -> None:
        super().__post_init__()
        steps.check_positive(n_mfcc=self.n_mfcc)
        steps.check_not_negative(lifter=self.lifter)

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        decibels = PowerToDb().build(builder, self.mel(builder, x, self.mel_norm))
        matrix = steps.cosine_transform(self.n_mfcc, self.n_mels, self.dct_type, bool(self.norm))
        if self.lifter:
            angles = np.pi * np.arange(1, len(matrix) + 1)[:, None] / self.lifter
            matrix = matrix * (1 + self.lifter / 2 * np.sin(angles))
        return steps.mixed(builder, matrix, decibels)


@dataclass(frozen=True, kw_only=True)
class PowerToDb(Step):
    """librosa.power_to_db"""

    takes = "features"

    ref: float | Largest = 1.0
    amin: float = 1e-10
    top_db: float | None = 80.0

    def __post_init__(self) -> None:
        steps.check_positive(amin=self.amin)
        steps.check_not_negative(top_db=self.top_db)

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return self.decibels(builder, x, 10)

    def decibels(self, builder: Builder, x: Tensor, factor: float) -> Tensor:
        y = signals.decibels(builder, x, factor, self.amin)
        if isinstance(self.ref, str):
            y = builder.binary("sub", y, arrays.reduce(builder, "max", y, None, keep=True))
            return y if self.top_db is None else builder.binary("max", y, -self.top_db)
        y = builder.binary("sub", y, factor * math.log10(max(abs(self.ref), self.amin)))
        return y if self.top_db is None else signals.within_top(builder, y, self.top_db)


@dataclass(frozen=True, kw_only=True)
class AmplitudeToDb(PowerToDb):
    """librosa.amplitude_to_db"""

    amin: float = 1e-5

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return self.decibels(builder, functions.unary(builder, "abs", x), 20)


@dataclass(frozen=True, kw_only=True)
class Preemphasis(Step):
    """librosa.effects.preemphasis"""

    takes = "signal"

    coef: float = 0.97
    zi: Literal[0] | None = None

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        """The filter's first state, which is added to the first sample, is by default the line
        through the first two samples, one step back."""
        y = steps.pre_emphasis(builder, x, self.coef)
        if self.zi == 0:
            return y
        first, second = (builder.slice(x, 1, range(n, n + 1)) for n in (0, 1))
        start = builder.binary("sub", builder.binary("mul", first, 3), second)
        return arrays.concatenate(builder, [start, builder.slice(y, 1, range(1, x.shape[1]))], 1)


CALLS: dict[str, type[Step]] = {
    "librosa.feature.melspectrogram": Melspectrogram,
    "librosa.feature.mfcc": Mfcc,
    "librosa.power_to_db": PowerToDb,
    "librosa.amplitude_to_db": AmplitudeToDb,
    "librosa.effects.preemphasis": Preemphasis,
}

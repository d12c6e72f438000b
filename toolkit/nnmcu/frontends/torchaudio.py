"""Calls of torchaudio 2.11, with its keywords and defaults."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.frontends import steps
from nnmcu.frontends.steps import Framing, PadMode, Step, Transform
from nnmcu.importers import functions, signals
from nnmcu.ir.graph import Tensor
from nnmcu.ops import Builder

WindowFunction = Literal[
    "torch.hann_window", "torch.hamming_window", "torch.blackman_window", "torch.bartlett_window"
]
_PAD_MODES: dict[str, PadMode] = {
    "constant": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


@dataclass(frozen=True, kw_only=True)
class WindowKeywords:
    """Those that the window functions share."""

    periodic: bool = True


@dataclass(frozen=True, kw_only=True)
class Spectrogram(Transform):
    """torchaudio.transforms.Spectrogram"""

    n_fft: int = 400
    win_length: int | None = None
    hop_length: int | None = None
    pad: int = 0
    window_fn: WindowFunction = "torch.hann_window"
    power: float = 2.0
    normalized: bool | Literal["window", "frame_length"] = False
    wkwargs: WindowKeywords | None = None
    center: bool = True
    pad_mode: Literal["constant", "reflect", "replicate", "circular"] = "reflect"
    onesided: Literal[True] | None = True

    def __post_init__(self) -> None:
        steps.check_positive(n_fft=self.n_fft, power=self.power)
        steps.check_positive(hop_length=self.hop_length, win_length=self.win_length)
        steps.check_not_negative(pad=self.pad)

    @property
    def rate_hz(self) -> int | None:
        return None

    @property
    def framing(self) -> Framing:
        name = self.window_fn.removeprefix("torch.").removesuffix("_window")
        length, keywords = self.win_length or self.n_fft, self.wkwargs or WindowKeywords()
        window = steps.padded_window(name, length, self.n_fft, keywords.periodic)
        if self.normalized == "frame_length":
            window = window / math.sqrt(self.n_fft)
        elif self.normalized:
            window = window / np.linalg.norm(window)
        hop = self.hop_length or max(length // 2, 1)
        return Framing(window, hop, self.center, _PAD_MODES[self.pad_mode], self.power, self.pad)

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return self.framing.spectrogram(builder, x)


@dataclass(frozen=True, kw_only=True)
class MelKeywords(Spectrogram):
    """Those of a mel spectrogram, but for the rate."""

    f_min: float = 0.0
    f_max: float | None = None
    n_mels: int = 128
    norm: Literal["slaney"] | None = None
    mel_scale: Literal["htk", "slaney"] = "htk"

    def __post_init__(self) -> None:
        super().__post_init__()
        steps.check_positive(n_mels=self.n_mels, f_max=self.f_max)
        steps.check_not_negative(f_min=self.f_min)

    def mel(self, builder: Builder, x: Tensor, rate_hz: int) -> Tensor:
        steps.check_positive(sample_rate=rate_hz)
        hertz, top_hz = (
            np.linspace(0, rate_hz // 2, self.n_fft // 2 + 1),
            self.f_max or rate_hz // 2,
        )
        htk = self.mel_scale == "htk"
        bands = steps.mel_bands(hertz, self.n_mels, self.f_min, top_hz, htk, bool(self.norm))
        return steps.mixed(builder, bands, self.framing.spectrogram(builder, x))


@dataclass(frozen=True, kw_only=True)
class MelSpectrogram(MelKeywords):
    """torchaudio.transforms.MelSpectrogram"""

    sample_rate: int = 16000

    @property
    def rate_hz(self) -> int:
        return self.sample_rate

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return self.mel(builder, x, self.sample_rate)


@dataclass(frozen=True, kw_only=True)
class Mfcc(Transform):
    """torchaudio.transforms.MFCC"""

    sample_rate: int = 16000
    n_mfcc: int = 40
    dct_type: Literal[2] = 2
    norm: Literal["ortho"] | None = "ortho"
    log_mels: bool = False
    melkwargs: MelKeywords = field(default_factory=MelKeywords)

    def __post_init__(self) -> None:
        if not 0 < self.n_mfcc <= self.melkwargs.n_mels:
            raise BadInput(f"n_mfcc cannot be {self.n_mfcc} for {self.melkwargs.n_mels} mel bands")

    @property
    def rate_hz(self) -> int:
        return self.sample_rate

    @property
    def framing(self) -> Framing:
        return self.melkwargs.framing

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        y = self.melkwargs.mel(builder, x, self.sample_rate)
        if self.log_mels:
            y = functions.unary(builder, "log", builder.binary("add", y, 1e-6))
        else:
            y = AmplitudeToDb(top_db=80.0).build(builder, y)
        matrix = steps.cosine_transform(self.n_mfcc, y.shape[-1], 2, bool(self.norm))
        return steps.mixed(builder, matrix, y)


@dataclass(frozen=True, kw_only=True)
class AmplitudeToDb(Step):
    """torchaudio.transforms.AmplitudeToDB"""

    takes = "features"

    stype: Literal["power", "magnitude", "amplitude"] = "power"
    top_db: float | None = None

    def __post_init__(self) -> None:
        steps.check_not_negative(top_db=self.top_db)

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        y = signals.decibels(builder, x, 10 if self.stype == "power" else 20, 1e-10)
        return y if self.top_db is None else signals.within_top(builder, y, self.top_db)


@dataclass(frozen=True, kw_only=True)
class Preemphasis(Step):
    """torchaudio.transforms.Preemphasis"""

    takes = "signal"

    coeff: float = 0.97

    def build(self, builder: Builder, x: Tensor) -> Tensor:
        return steps.pre_emphasis(builder, x, self.coeff)


CALLS: dict[str, type[Step]] = {
    "torchaudio.transforms.Spectrogram": Spectrogram,
    "torchaudio.transforms.MelSpectrogram": MelSpectrogram,
    "torchaudio.transforms.MFCC": Mfcc,
    "torchaudio.transforms.AmplitudeToDB": AmplitudeToDb,
    "torchaudio.transforms.Preemphasis": Preemphasis,
    "torchaudio.functional.preemphasis": Preemphasis,
}

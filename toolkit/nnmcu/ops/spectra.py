"""The spectrogram: from a signal to its spectrum, or on to the logarithms of its mel bands.

It is one op from end to end for two reasons. Frames and spectra are far larger than the signal
and the features, and only one of each ever exists. And a spectrum spans more than 16 bits can
hold, so on integers it must keep an exponent of its own until the logarithm is taken.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT16, Array, Node, Op, Shape, Tensor
from nnmcu.ops.band_sums import LOG_BITS, BandSums, log2, rounded
from nnmcu.ops.clamp import Clamped
from nnmcu.ops.fourier import Fft, high_16, q15
from nnmcu.ops.reach import Reach
from nnmcu.ops.window import Pair

LARGEST_LOG_OFFSET = 200.0  # of bias / gain, whose exponential is folded into the weights


@dataclass(frozen=True)
class Emphasis:
    """Pre-emphasis: each sample less `coefficient` times the one before it."""

    coefficient: float  # within ±1
    first: tuple[float, float] = (1.0, 0.0)  # the first result's weights for samples 0 and 1

    LARGEST_FIRST = 4  # of the sum of those weights' sizes
    BITS = 13  # fractional, that the integer results have beyond the samples'

    def weights(self, integer: bool) -> list[Any]:
        """Those of a sample and of the one before it, and then `first`."""
        weights = [1.0, -self.coefficient, *self.first]
        return [round(each * 2**self.BITS) for each in weights] if integer else weights

    def __call__(self, signal: Array) -> Array:
        this, last, first, second = self.weights(signal.dtype.kind == "i")
        start = first * signal[..., :1] + second * signal[..., 1:2]
        return np.concatenate([start, this * signal[..., 1:] + last * signal[..., :-1]], -1)


@dataclass(frozen=True, eq=False)
class SpectrumScaling:
    """The constants of a spectrogram on integers."""

    fft: Fft
    window: Array  # Q0.15, as long as the FFT
    shift: int  # of a windowed sample, so that the spectrum fits 31 bits
    bands: BandSums | None  # unless the output is complex
    rescale: Rescale  # to the output's steps, from a complex part or a logarithm


@dataclass(frozen=True, eq=False, kw_only=True)
class Spectrogram(Clamped):
    """From [..., samples] to [..., frames, bins].

    Each frame is multiplied by the window, filled with zeros to `fft_length` and transformed.
    Without `power`, that is the output, with a last axis for the real and imaginary parts.
    With it, the output is `bands @ abs(spectrum) ** power + offset`, or with `log`
    `gain * log(that) + bias`.

    With `scaling` it computes on integers. Without, it computes in float, even from int16 samples.
    """

    window: Array
    fft_length: int
    hop: int
    padding: Pair = (0, 0)  # before and after the signal; a negative amount skips samples
    reflect: bool = False  # the padding mirrors the signal about its end sample, or else is zero
    emphasis: Emphasis | None = None  # of the signal, before it is padded
    power: Literal[1, 2] | None = None
    bands: Array | None = None  # [outputs, bins], and not negative; by default each bin is a band
    offset: float = 0.0  # not negative
    log: bool = False
    gain: float = 1.0  # positive
    bias: float = 0.0
    scaling: SpectrumScaling | None = None

    @property
    def length(self) -> int:
        """Of a frame."""
        return len(self.window)

    @property
    def bins(self) -> int:
        return self.fft_length // 2 + 1

    @property
    def channels(self) -> int:
        return self.bins if self.bands is None else len(self.bands)

    @property
    def reach(self) -> Reach:
        earlier = 1 if self.emphasis else 0
        return Reach(self.length + earlier, self.hop, self.padding[0] + earlier)

    @property
    def full_window(self) -> Array:
        return np.pad(self.window.astype(np.float64), (0, self.fft_length - self.length))

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        *batch, samples = inputs[0]
        if not 0 < self.length <= self.fft_length or self.hop < 1:
            raise ValueError(
                f"frames of {self.length} samples, {self.hop} apart, do not suit an FFT of"
                f" {self.fft_length}"
            )
        if self.reflect and max(self.padding) >= samples:
            raise ValueError(f"{samples} samples are too few to mirror {max(self.padding)} of them")
        frames = (samples + sum(self.padding) - self.length) // self.hop + 1
        if frames < 1:
            raise ValueError(f"a frame of {self.length} samples is longer than the signal")
        return ((*batch, frames, self.channels) + (() if self.power else (2,)),)

    def part(self, frames: range, samples: int) -> tuple[Spectrogram, range]:
        """The op that gives just these frames, and the samples that it needs."""
        start = frames.start * self.hop - self.padding[0]
        stop = start + (len(frames) - 1) * self.hop + self.length
        low, high = start, stop
        if self.reflect:  # a mirrored sample may lie beyond the frames' own
            low, high = min(start, 2 * samples - 1 - stop), max(stop, 1 - start)
        fewest = 2 if self.emphasis else 1
        low = low - 1 if self.emphasis else low
        needed = range(min(max(low, 0), samples - fewest), max(min(high, samples), fewest))
        return replace(self, padding=(needed.start - start, stop - needed.stop)), needed

    def frames(self, signal: Array) -> Array:
        before, after = self.padding
        signal = self.emphasis(signal) if self.emphasis else signal
        sides = [(0, 0)] * (signal.ndim - 1) + [(max(before, 0), max(after, 0))]
        padded = np.pad(signal, sides, "reflect") if self.reflect else np.pad(signal, sides)
        kept = padded[..., max(-before, 0) : padded.shape[-1] + min(after, 0)]
        every = np.lib.stride_tricks.sliding_window_view(kept, self.length, axis=-1)
        return np.asarray(every[..., :: self.hop, :])

    def real(self, *values: Array) -> Array:
        frames = self.frames(values[0].astype(np.float64)) * self.window
        spectrum = np.fft.rfft(frames, self.fft_length)
        if not self.power:
            return self.clamped(np.stack([spectrum.real, spectrum.imag], -1))
        result = np.abs(spectrum) ** self.power
        if self.bands is not None:
            result = np.einsum(
                "...k,bk->...b", result, self.bands.astype(np.float64), optimize=True
            )
        result = result + self.offset
        with np.errstate(divide="ignore"):
            return self.clamped(self.gain * np.log(result) + self.bias if self.log else result)

    def integer(self, node: Node, *values: Array) -> Array:
        scaling = self.scaling
        if scaling is None:
            return self.real(node.inputs[0].to_real(values[0]))
        frames = self.frames(values[0].astype(np.int64))
        frames = np.pad(frames, [(0, 0)] * (frames.ndim - 1) + [(0, self.fft_length - self.length)])
        windowed = high_16(frames, scaling.window) if self.emphasis else frames * scaling.window
        real, imaginary = scaling.fft.integer(windowed >> scaling.shift)
        if scaling.bands is None:
            return self.stored(node.output, scaling.rescale(np.stack([real, imaginary], -1)))
        sums = scaling.bands(real, imaginary)
        steps = scaling.rescale(log2(*sums)) if self.log else rounded(*sums)
        return self.stored(node.output, steps)

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        source, peak = inputs[0], float(np.abs(self.window).max())
        if source.dtype != INT16 or source.zero_point or not peak:
            return None
        fft = Fft.of(self.fft_length, widest_radix=4)
        shift = (self.fft_length - 1).bit_length() - fft.halvings
        dropped = 0  # bits that a windowed sample has lost before the shift
        if self.emphasis:  # its results are up to twice as large as the samples
            dropped = 16 - Emphasis.BITS
            shift = max(shift + 1 - dropped, 0)
        unit = source.scale * peak * 2.0 ** (shift + dropped + fft.halvings - 15)  # of the spectrum
        bands, rescale = None, Rescale.once(unit / output.scale)
        if self.power:
            # The sums count in a unit that leaves nothing to do but round, or scale the logarithm.
            target = math.exp(-self.bias / self.gain) if self.log else output.scale
            starts, rows = self.band_rows()
            weights = [row * (unit**self.power / target) for row in rows]
            bands = BandSums.of(self.power, starts, weights, self.offset / target)
            rescale = Rescale.once(self.gain * math.log(2) / 2**LOG_BITS / output.scale)
        window = q15(self.full_window / peak)
        return replace(self, scaling=SpectrumScaling(fft, window, shift, bands, rescale))

    def band_rows(self) -> tuple[list[int], list[Array]]:
        """Each band's first bin, and its weights from there on."""
        if self.bands is None:
            return list(range(self.bins)), [np.ones(1)] * self.bins
        return nonzero_runs(self.bands.astype(np.float64))


def nonzero_runs(matrix: Array) -> tuple[list[int], list[Array]]:
    """Each row's first column that is not zero, and its values from there to the last such."""
    starts, runs = [], []
    for row in matrix:
        used = np.flatnonzero(row) if row.any() else np.zeros(1, int)
        starts.append(int(used[0]))
        runs.append(row[used[0] : used[-1] + 1])
    return starts, runs

"""Signal processing that several formats and libraries share, composed of primitives.

A complex tensor has a last axis of 2, for the real and the imaginary part. Every transform comes
down to the real FFT of `Spectrogram`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from nnmcu.importers import arrays, functions
from nnmcu.importers.limits import check_shape
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Builder, Spectrogram

# Windows that are sums of cosines, by the weights of those.
COSINE_WINDOWS = {
    "boxcar": (1.0,),
    "hann": (0.5, 0.5),
    "hamming": (0.54, 0.46),
    "blackman": (0.42, 0.5, 0.08),
    "blackmanharris": (0.35875, 0.48829, 0.14128, 0.01168),
    "nuttall": (0.3635819, 0.4891775, 0.1365995, 0.0106411),
}


def cosine_window(weights: Sequence[float], length: int, period: int) -> Array:
    """A periodic window's period is its length, and a symmetric one's is 1 less."""
    check_shape("the window", [length])
    if length == 1:
        return np.ones(1)
    angles = math.tau * np.arange(length) / period
    return np.asarray(sum((-1) ** k * w * np.cos(k * angles) for k, w in enumerate(weights)))


def centred_window(window: Array, length: int) -> Array:
    if len(window) > length:
        raise ValueError(f"a window of {len(window)} samples is longer than the FFT of {length}")
    check_shape("the FFT", [length])
    before = (length - len(window)) // 2
    return np.pad(window, (before, length - len(window) - before))


def htk_mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(np.asarray(hertz, np.float64) / 700))


def triangles(positions: Array, corners: Array) -> Array:
    """[bands, positions]. Band n rises from corner n to 1 at the next, and ends at the third."""
    check_shape("the mel bands", [len(corners), len(positions)])
    rising = (positions - corners[:-2, None]) / np.diff(corners)[:-1, None]
    falling = (corners[2:, None] - positions) / np.diff(corners)[1:, None]
    return np.asarray(np.maximum(np.minimum(rising, falling), 0))


def stft(builder: Builder, x: Tensor, window: Array, length: int, hop: int) -> Tensor:
    """From [..., samples] to the complex [..., frames, bins]."""
    check_shape("the FFT", [length])
    return builder.add(Spectrogram(window=window.astype(np.float32), fft_length=length, hop=hop), x)


def pad_last(
    builder: Builder, x: Tensor, before: int, after: int, mode: str = "constant"
) -> Tensor:
    return arrays.pad(builder, x, [(0, 0)] * (len(x.shape) - 1) + [(before, after)], mode)


def resized(builder: Builder, x: Tensor, axis: int, length: int) -> Tensor:
    """Cut, or filled with zeros at the end."""
    amounts = [(0, 0)] * len(x.shape)
    amounts[axis] = (0, length - x.shape[axis])
    return arrays.pad(builder, x, amounts)


def parts(builder: Builder, z: Tensor) -> tuple[Tensor, Tensor]:
    return arrays.take(builder, z, -1, 0), arrays.take(builder, z, -1, 1)


def as_complex(builder: Builder, real: Tensor, imaginary: Tensor) -> Tensor:
    return arrays.stack(builder, [real, imaginary], -1)


def magnitude(builder: Builder, z: Tensor, exponent: float = 1) -> Tensor:
    power = arrays.reduce(builder, "sum_square", z, -1)
    if exponent in (1, 2):
        return power if exponent == 2 else functions.unary(builder, "sqrt", power)
    return builder.binary("pow", power, exponent / 2)


def rfft(builder: Builder, x: Tensor, length: int) -> Tensor:
    """Along the last axis: the bins from 0 to half the length."""
    x = builder.slice(x, len(x.shape) - 1, range(min(x.shape[-1], length)))
    spectra = stft(builder, x, np.ones(x.shape[-1]), length, x.shape[-1])
    return builder.reshape(spectra, (*x.shape[:-1], -1, 2))


def both_sides(builder: Builder, half: Tensor, length: int) -> Tensor:
    """All the bins of a real signal's spectrum. The upper ones are conjugates of the lower."""
    bins = np.arange(length)
    mirrored = arrays.take(builder, half, -2, np.minimum(bins, length - bins))
    signs = np.stack([np.ones(length), np.sign(length - 2 * bins) * (bins > 0)], -1)
    return builder.binary("mul", mirrored, signs)


def fft(builder: Builder, z: Tensor, inverse: bool = False) -> Tensor:
    """Of a complex tensor, along the axis before the parts. Each part has a real transform."""
    length = z.shape[-2]
    spectra = rfft(builder, arrays.move_axes(builder, z, -1, -2), length)
    whole = both_sides(builder, spectra, length)
    if inverse:
        whole = builder.binary("mul", whole, np.array([1, -1]) / length)
    (a, b), (c, d) = (parts(builder, arrays.take(builder, whole, -3, n)) for n in (0, 1))
    return as_complex(builder, builder.binary("sub", a, d), builder.binary("add", b, c))


def irfft(builder: Builder, half: Tensor, length: int) -> Tensor:
    """The real signal, by way of the Hartley transform, which is real and its own inverse."""

    def hartley(spectrum: Tensor) -> Tensor:
        return builder.binary("sub", *parts(builder, both_sides(builder, spectrum, length)))

    coefficients = hartley(resized(builder, half, -2, length // 2 + 1))
    return hartley(rfft(builder, builder.binary("div", coefficients, length), length))


def along(builder: Builder, z: Tensor, axis: int, transform: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies a transform of complex tensors to another axis than their last."""
    return arrays.move_axes(builder, transform(arrays.move_axes(builder, z, axis, -2)), -2, axis)


def overlap_add(builder: Builder, frames: Tensor, hop: int) -> Tensor:
    """From [..., frames, length] to one signal, in which the frames start `hop` apart."""
    *batch, count, length = frames.shape
    pieces, total = -(-length // hop), None
    frames = resized(builder, frames, -1, pieces * hop)
    for n in range(pieces):
        piece = arrays.cut(builder, frames, -1, slice(n * hop, (n + 1) * hop))
        piece = builder.reshape(piece, (*batch, count * hop))
        piece = pad_last(builder, piece, n * hop, (pieces - 1 - n) * hop)
        total = builder.binary("add", total, piece) if total else piece
    assert total
    return resized(builder, total, -1, (count - 1) * hop + length)


def decibels(builder: Builder, x: Tensor, factor: float, least: float) -> Tensor:
    """factor * log10(max(x, least))"""
    floored = functions.unary(builder, "clip", x, least, math.inf)
    return builder.binary("mul", functions.unary(builder, "log", floored), factor / math.log(10))


def within_top(builder: Builder, x: Tensor, top_db: float) -> Tensor:
    """Raises what lies more than `top_db` under the largest value of all."""
    largest = arrays.reduce(builder, "max", x, None, keep=True)
    return builder.binary("max", x, builder.binary("sub", largest, top_db))

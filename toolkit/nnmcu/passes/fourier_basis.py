"""A convolution whose filters are a windowed Fourier basis is a spectrogram, at a fraction of the
cycles and flash. Layers that must export to ONNX or TFLite are often written so."""

from collections.abc import Iterator

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Node, Tensor
from nnmcu.ops import Clip, Conv, Reshape, Spectrogram, Take
from nnmcu.passes.rewrite import Rewriter, rule

_FEWEST = 16  # taps and filters, below which the convolution is no slower
# Of the window's peak. Bases are often computed in float32, from angles of over a thousand radians.
_TOLERANCE = 5e-4


@rule(Conv)
def recognise_fourier_basis(at: Rewriter, node: Node, op: Conv) -> Tensor | None:
    x, taps = node.inputs[0], op.matrix.shape[1]
    axis = 0 if op.window.size[0] == taps else 1
    is_one_dimensional = x.size == x.shape[0] * x.shape[1 + axis] and op.window.size[axis] == taps
    plain = op.window.dilation[axis] == 1 and op.window.padding[1 - axis] == (0, 0)
    if not (is_one_dimensional and plain) or op.scaling or min(taps, op.channels) < _FEWEST:
        return None
    for spectrogram, made in _candidates(at, op, axis, x):
        if fit := _fit(op.matrix.astype(np.float64), spectrogram):
            made = made or at.add(spectrogram, at.reshape(x, (x.shape[0], -1)))
            parts, gains = fit
            y = at.add(Take(2, parts), at.reshape(made, (*made.shape[:2], -1)))
            y = at.binary("add", at.binary("mul", y, gains), op.bias)
            return at.reshape(at.add(Clip(clamp=op.clamp), y), node.output.shape)
    return None


def _candidates(
    at: Rewriter, op: Conv, axis: int, x: Tensor
) -> Iterator[tuple[Spectrogram, Tensor | None]]:
    """Spectrograms that might explain the filters, each with its output if it exists already.

    The cosines and the sines may be two layers, and only the first cosine shows the whole window.
    """
    taps, hop, padding = op.matrix.shape[1], op.window.stride[axis], op.window.padding[axis]
    for other in at.nodes:
        known = other.op
        if isinstance(known, Spectrogram) and not known.power and not known.reflect:
            alike = (known.length, known.hop, known.padding) == (taps, hop, padding)
            signals = other.inputs[0]
            if (
                alike
                and signals.shape[:-1] == x.shape[:1]
                and _unshaped(at, signals) is _unshaped(at, x)
            ):
                yield known, other.output
    count, window = op.channels, op.matrix[0].astype(FLOAT32)
    lengths = {taps, 2 * count - 2, 2 * count - 1, 2 * count, count - 2, count - 1, count}
    for length in sorted(each for each in lengths if each >= taps and window.any()):
        yield Spectrogram(window=window, fft_length=length, hop=hop, padding=padding), None


def _unshaped(at: Rewriter, x: Tensor) -> Tensor:
    view = at.source(x, Reshape)
    return _unshaped(at, view.x) if view else x


def _fit(filters: Array, op: Spectrogram) -> tuple[tuple[int, ...], Array] | None:
    """For each filter, the real or imaginary part of the spectrum that it gives, and its gain."""
    angles = 2 * np.pi * np.outer(np.arange(op.bins), np.arange(op.length)) / op.fft_length
    basis = (np.stack([np.cos(angles), -np.sin(angles)], 1) * op.window).reshape(-1, op.length)
    tolerance = _TOLERANCE * np.abs(op.window).max()
    energies = np.maximum(np.square(basis).sum(1), tolerance**2)
    products = filters @ basis.T
    parts = (np.square(products) / energies).argmax(1)
    gains = products[np.arange(len(filters)), parts] / energies[parts]
    gains = np.where(np.abs(np.abs(gains) - 1) < _TOLERANCE, np.sign(gains), gains)
    is_zero = np.abs(filters).max(1) <= tolerance  # as the imaginary part of bin 0 is
    parts, gains = np.where(is_zero, 1, parts), np.where(is_zero, 1, gains)
    fits = np.abs(filters - gains[:, None] * basis[parts]).max() <= tolerance
    return (tuple(parts.tolist()), gains) if fits else None

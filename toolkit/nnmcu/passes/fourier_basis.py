"""A convolution whose filters are a windowed Fourier basis is a spectrogram, at a fraction of the
cycles and flash. Layers that must export to ONNX or TFLite are often written so."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Graph, Node, Tensor
from nnmcu.ops import NO_CLAMP, Clip, Conv, Reshape, Spectrogram, Take, Transpose
from nnmcu.passes.rewrite import Rewriter, rule

_FEWEST = 16  # taps and filters, below which the convolution is no slower
# Of the window's peak. Bases are often computed in float32, from angles of over a thousand radians.
_TOLERANCE = 5e-4


def recognise_fourier_basis(graph: Graph) -> Graph:
    """The cosines and the sines may be two layers, which then share one spectrogram. Only the
    cosine of bin 0 shows the whole window, so each layer's first filter is tried for all."""
    layers = [node.op for node in graph.nodes if _time_axis(node) is not None]
    windows = [op.matrix[0] for op in layers if isinstance(op, Conv)]
    made: dict[object, Tensor] = {}

    @rule(Conv)
    def as_spectrogram(at: Rewriter, node: Node, op: Conv) -> Tensor | None:
        axis, x = _time_axis(node), node.inputs[0]
        for number, spectrogram in () if axis is None else _candidates(op, axis, windows):
            if fit := _fit(op.matrix.astype(np.float64), spectrogram):
                geometry = spectrogram.fft_length, spectrogram.hop, spectrogram.padding
                key = _unshaped(at, x), x.shape[0], number, geometry
                if key not in made:
                    made[key] = at.add(spectrogram, at.reshape(x, (x.shape[0], -1)))
                (parts, gains), spectra = fit, made[key]
                y = at.add(Take(2, parts), at.reshape(spectra, (*spectra.shape[:2], -1)))
                y = at.binary("add", at.binary("mul", y, gains), op.bias)
                y = y if op.clamp == NO_CLAMP else at.add(Clip(clamp=op.clamp), y)
                return at.reshape(y, node.output.shape)
        return None

    return as_spectrogram(graph) if windows else graph


def _time_axis(node: Node) -> int | None:
    """0 for the height or 1 for the width, if the node is a large float filter bank along it."""
    op, x = node.op, node.inputs[0]
    if not isinstance(op, Conv) or op.scaling or min(op.matrix.shape) < _FEWEST:
        return None
    axis = int(op.window.size[0] == 1)
    one_signal = x.size == x.shape[0] * x.shape[1 + axis] and op.window.size[1 - axis] == 1
    plain = op.window.dilation[axis] == 1 and op.window.padding[1 - axis] == (0, 0)
    return axis if one_signal and plain else None


def _candidates(op: Conv, axis: int, windows: list[Array]) -> Iterator[tuple[int, Spectrogram]]:
    """Spectrograms that might explain the filters, each with the number of its window."""
    (count, taps), hop, padding = op.matrix.shape, op.window.stride[axis], op.window.padding[axis]
    lengths = {taps, 2 * count - 2, 2 * count - 1, 2 * count, count - 2, count - 1, count}
    for number, window in enumerate(windows):
        if len(window) == taps and np.abs(window).max() > _TOLERANCE * np.abs(op.matrix).max():
            op_of = partial(Spectrogram, window=window.astype(FLOAT32), hop=hop, padding=padding)
            yield from ((number, op_of(fft_length=n)) for n in sorted(lengths) if n >= taps)


def _unshaped(at: Rewriter, x: Tensor) -> Tensor:
    """The tensor of which x is just another shape."""
    node = at.producers.get(x)
    views = Reshape | Transpose if x.size == max(x.shape) else Reshape
    return _unshaped(at, node.inputs[0]) if node and isinstance(node.op, views) else x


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

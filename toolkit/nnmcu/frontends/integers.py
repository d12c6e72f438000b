"""Ranges for a front end that depend on no recording, so that its features never change."""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Graph, Quant, Tensor
from nnmcu.ops import evaluate
from nnmcu.quantize.calibrate import calibrate
from nnmcu.quantize.convert import Conversion, Widths
from nnmcu.quantize.groups import find_groups
from nnmcu.quantize.prepare import prepare
from nnmcu.quantize.products import split_weights
from nnmcu.quantize.spectra import spectrograms, takes_logarithm

_HEADROOM = 1.25  # over what the loudest and the quietest test signals give


def for_any_signal(graph: Graph, full_scale: float) -> Graph | None:
    """A front end in 16 bits, with ranges for signals from silence to the full scale.

    There is none if it gives a linear spectrum, whose useful range depends on the recordings.
    """
    signal = graph.inputs[0].tensor
    if not all(map(takes_logarithm, spectrograms(graph))):
        return None
    graph = replace(split_weights(prepare(graph), True, False), notes=graph.notes)
    probes = _test_signals(signal) * np.float32(full_scale)
    finite = np.isfinite(evaluate(graph, [probes])[0]).reshape(len(probes), -1).all(1)
    if not finite.any():
        return None
    groups = find_groups(graph)
    found = calibrate(graph, groups, [probes[finite]], False, _HEADROOM)
    found = replace(found, wide=found.wide | {groups[signal]: Quant(full_scale / 32768)})
    return Conversion(found, Widths(frozenset(found.wide))).graph()


def _test_signals(signal: Tensor) -> Array:
    """Silence, noise from the least to the greatest, square waves, and tones in a quiet room."""
    times, rng = np.arange(signal.size), np.random.default_rng(0)
    signs = rng.choice([-1.0, 1.0], signal.size)
    noises = [level * signs for level in (0, 2.0**-15, 2.0**-8, 1)]
    tones = [np.cos(np.pi * times / 2**octave) for octave in range(9)]
    squares = [np.where(tone < 0, -1.0, 1.0) for tone in tones]
    every = np.array(noises + tones + squares + [np.ones(signal.size)], FLOAT32)
    return every.reshape(-1, *signal.shape)

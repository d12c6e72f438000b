"""Whatever exporters write around an FFT, gathered into the one `Spectrogram` op.

Framing, magnitudes and Fourier bases each have many spellings, so they are recognised by their
results: a part of the graph runs on values that name their own positions.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT16, Array, Node, Tensor
from nnmcu.ops import (
    NO_CLAMP,
    Binary,
    Clamp,
    Concat,
    Conv,
    Convert,
    Dense,
    Pad,
    Reduce,
    Reshape,
    Slice,
    Spectrogram,
    Take,
    Transpose,
    Unary,
    Weighted,
    Window,
    evaluate_node,
)
from nnmcu.ops.spectra import LARGEST_LOG_OFFSET, Emphasis
from nnmcu.passes.regions import Region, regions
from nnmcu.passes.rewrite import Found, Rewriter, rule

_MOVES = Reshape | Transpose | Slice | Take


@rule(Spectrogram)
def absorb_framing(at: Rewriter, node: Node, op: Spectrogram) -> Tensor | None:
    """The conversion of int16 samples to float, pre-emphasis, padding, framing and windowing."""
    x, producer = node.inputs[0], at.producers.get(node.inputs[0])
    if producer is None or x.dtype != FLOAT32:
        return None
    if conversion := at.source(at.before_reshape(x), Convert):
        samples = conversion.x
        plain = samples.dtype == INT16 and samples.quant and not samples.zero_point
        if plain and conversion.op.clamp == NO_CLAMP:
            return at.instead(node, op, at.reshape(samples, x.shape))
    if op.emphasis:
        return None
    for region in reversed(list(regions(at, producer, _is_framing))):
        if all(isinstance(each.op, Reshape) for each in region.nodes):
            break
        samples_last = tuple(n for n in region.root.shape if n > 1) or (1,)
        shape = (1,) * (len(samples_last) == 1) + samples_last
        if fitted := _fit_frames(region, op, shape[-1]):
            return at.reshape(at.add(fitted, at.reshape(region.root, shape)), node.output.shape)
    for region in regions(at, producer, _is_linear):
        if region.root.size == x.size and (fitted := _fit_emphasis(region, op, x.shape[-1])):
            return at.add(fitted, at.reshape(region.root, x.shape))
    return None


def _is_linear(node: Node) -> bool:
    op = node.op
    is_sum = isinstance(op, Binary) and op.kind in ("add", "sub")
    unclamped = isinstance(op, Binary | Weighted) and op.clamp == NO_CLAMP
    return _is_framing(node) or (unclamped and (is_sum or isinstance(op, Weighted)))


def _fit_emphasis(region: Region, op: Spectrogram, samples: int) -> Spectrogram | None:
    """The op with the pre-emphasis that the region computes, if that is what it is."""
    if samples < 4:
        return None
    impulses = np.eye(3, region.root.size)
    first, second, third = (_run(region, each).ravel().astype(float) for each in impulses)
    gain, start = third[2], np.array([first[0], second[0]])
    if not 0 < abs(third[3]) <= abs(gain) or np.abs(start / gain).sum() > Emphasis.LARGEST_FIRST:
        return None
    emphasis = Emphasis(float(-third[3] / gain), _pair(start / gain))
    probe = np.random.default_rng(0).uniform(-1, 1, region.root.size).reshape(-1, samples)
    errors = _run(region, probe).reshape(probe.shape) / gain - emphasis(probe)
    if np.abs(errors).max() > 1e-6 or _run(region, 0 * probe).any():
        return None
    return replace(op, emphasis=emphasis, window=op.window * np.float32(gain))


def _is_framing(node: Node) -> bool:
    if isinstance(node.op, Binary):
        by_constant = any(x.data is not None for x in node.inputs)
        return node.op.kind in ("mul", "div") and by_constant and node.op.clamp == NO_CLAMP
    return isinstance(node.op, _MOVES | Pad | Concat)


def _fit_frames(region: Region, op: Spectrogram, samples: int) -> Spectrogram | None:
    """The op that sees the same windowed frames in the region's root as `op` does in its result."""
    signals = region.root.size // samples

    def windowed(values: Array) -> Array:
        return (op.frames(_run(region, values)) * op.window).reshape(-1, op.length)

    weights = windowed(np.ones(region.root.size))
    count, used = len(weights) // signals, np.flatnonzero(weights.any(0))
    if len(weights) % signals or not len(used) or not np.isfinite(weights).all():
        return None
    positions = windowed(np.arange(region.root.size)) / weights - np.arange(op.length)
    middle = range(max(count // 2 - 1, 0), count // 2 + 1)
    starts = [
        Counter(np.rint(positions[n][weights[n] != 0]).tolist()).most_common(1) for n in middle
    ]
    if not all(starts):
        return None
    first, last = (int(each[0][0]) for each in (starts[0], starts[-1]))
    length = int(used[-1]) + 1
    hop = last - first if count > 1 else length
    before = middle[0] * hop - first
    after = (count - 1) * hop - before + length - samples
    window = weights[np.abs(weights).argmax(0), np.arange(op.length)][:length].astype(FLOAT32)
    probe = np.random.default_rng(0).uniform(1, 2, (signals, samples)).astype(FLOAT32)
    padding = (before, 0 if -hop < after < 0 else after)
    for reflect in (False, True) if hop > 0 else ():
        fitted = replace(op, window=window, hop=hop, padding=padding, reflect=reflect)
        if not (reflect and max(padding) >= samples):
            found = (fitted.frames(probe) * window).reshape(-1, length)
            if np.allclose(found, windowed(probe)[:, :length], rtol=1e-6, atol=0):
                return fitted
    return None


def _run(region: Region, values: Array) -> Array:
    """The region's result for one sample."""
    known = {region.root: values.astype(FLOAT32).reshape(1, *region.root.shape)}
    for node in region.nodes:
        inputs = [known[x] if x.data is None else x.data[None] for x in node.inputs]
        known[node.output] = evaluate_node(node, inputs)[0]
    return np.asarray(known[region.nodes[-1].output][0])


@rule(Binary, Reduce)
def recognise_power(at: Rewriter, node: Node, op: Binary | Reduce) -> Tensor | None:
    """The sum of the squares of a spectrum's real and imaginary parts, in any layout."""
    if op.kind not in ("add", "sum") or not any(isinstance(n.op, Spectrogram) for n in at.nodes):
        return None
    for region in regions(at, replace(node, op=replace(op, clamp=NO_CLAMP)), _is_algebra):
        found = at.source(region.root, Spectrogram)
        reads = sum(each.inputs.count(region.root) for each in region.nodes)
        if (
            not found
            or found.op.power
            or found.op.clamp != NO_CLAMP
            or at.uses[region.root] > reads
        ):
            continue
        shape, rng = region.root.shape[:-1], np.random.default_rng(0)
        powers = np.arange(1.0, math.prod(shape) + 1).reshape(shape)
        gain = float(_run(region, _spectrum(found.op, np.ones(shape), rng)).flat[0])
        if not 0 < gain < math.inf:
            continue
        positions = np.rint(_run(region, _spectrum(found.op, powers, rng)) / gain).astype(int) - 1
        if positions.min() < 0 or positions.max() >= powers.size:
            continue
        powers = 10 ** rng.uniform(-12, 6, shape)
        result = _run(region, _spectrum(found.op, powers, rng))
        if np.allclose(result, gain * powers.flat[positions], rtol=1e-5, atol=0):
            window = found.op.window * np.float32(math.sqrt(gain))
            fused = replace(found.op, window=window, power=2, clamp=op.clamp)
            return _arranged(at, at.instead(found.node, fused, found.x), positions)
    return None


def _is_algebra(node: Node) -> bool:
    """And not stepped or clamped, which probes could overlook."""
    op = node.op
    if isinstance(op, Binary | Reduce):
        return op.kind in ("add", "sub", "sum", "mul", "div", "pow") and op.clamp == NO_CLAMP
    if isinstance(op, Unary):
        return op.function in ("square", "abs", "neg")
    return isinstance(op, _MOVES | Concat)


def _spectrum(op: Spectrogram, powers: Array, rng: np.random.Generator) -> Array:
    """With these powers, and random phases but for the bins that are always real."""
    is_complex = 2 * np.arange(op.bins) % op.fft_length > 0
    phases = rng.uniform(0, math.tau, powers.shape) * is_complex
    return np.asarray(np.stack([np.cos(phases), np.sin(phases)], -1) * np.sqrt(powers)[..., None])


def _arranged(at: Rewriter, y: Tensor, positions: Array) -> Tensor | None:
    """The values at these positions of y, if a slice and a transposition give them."""
    # Flat, as numpy 2.4 unravels a long array wrongly if its last axis has the length 1.
    indices = np.unravel_index(positions.ravel(), y.shape)
    ends = [(int(each.min()), int(each.max()) + 1) for each in indices]
    box = np.arange(y.size).reshape(y.shape)[tuple(slice(*each) for each in ends)]
    for order in itertools.permutations(range(box.ndim)):
        if np.array_equal(box.transpose(order).ravel(), positions.ravel()):
            for axis, each in enumerate(ends):
                y = at.slice(y, axis, range(*each))
            return at.reshape(at.transpose(y, order), positions.shape)
    return None


def _behind_moves(at: Rewriter, node: Node) -> tuple[Found[Spectrogram], list[Node]] | None:
    """The float spectrogram whose values only this node reads, and the moves between the two."""
    computed = {x for x in node.inputs if x.data is None}
    x, moves = next(iter(computed)), list[Node]()
    if len(computed) > 1 or x.dtype != FLOAT32 or at.uses[x] > node.inputs.count(x):
        return None
    while (producer := at.producers.get(x)) and isinstance(producer.op, _MOVES):
        moves.insert(0, producer)
        x = producer.inputs[0]
        if at.uses[x] > 1:
            return None
    found = at.source(x, Spectrogram)
    return (found, moves) if found else None


@rule(Unary, Binary, Dense, Conv)
def extend_spectrogram(
    at: Rewriter, node: Node, op: Unary | Binary | Dense | Conv
) -> Tensor | None:
    """Roots, mel bands, offsets, logarithms and gains, in the order in which they come."""
    behind = _behind_moves(at, node)
    if not behind or node.output.dtype != FLOAT32:
        return None
    found, moves = behind
    if isinstance(op, Dense | Conv):
        return _with_bands(at, node, op, found, moves)
    extended = _then_unary(found.op, op) if isinstance(op, Unary) else _then_binary(found.op, node)
    if not extended:
        return None
    y = at.instead(found.node, extended, found.x)
    for move in moves:
        y = at.instead(move, move.op, y)
    return y


def _with_bands(
    at: Rewriter, node: Node, layer: Dense | Conv, found: Found[Spectrogram], moves: list[Node]
) -> Tensor | None:
    op, spectra = found.op, found.node.output
    pointwise = isinstance(layer, Dense) or layer.window == Window((1, 1))
    uniform = layer.bias.min() == layer.bias.max() >= 0
    if not (_is_bare(op) and op.clamp == NO_CLAMP and pointwise and layer.weights.min() >= 0):
        return None
    positions = np.arange(spectra.size).reshape(1, *spectra.shape)
    for move in moves:
        positions = move.op.real(positions)
    frames, bins = np.divmod(positions[0], op.bins)
    columns = bins.reshape(-1, bins.shape[-1])[0]
    if (frames != frames[..., :1]).any() or (bins != columns).any() or not uniform:
        return None
    bands = np.zeros((layer.channels, op.bins), FLOAT32)
    np.add.at(bands.T, columns, layer.matrix.T)
    fused = replace(op, bands=bands, offset=float(layer.bias[0]), clamp=layer.clamp)
    wanted = frames[..., :1] * layer.channels + np.arange(layer.channels)
    return _arranged(at, at.instead(found.node, fused, found.x), wanted)


def _is_bare(op: Spectrogram) -> bool:
    """Whether it gives the magnitude or the power of each bin."""
    return bool(op.power) and op.bands is None and not op.offset and not op.log


def _then_unary(op: Spectrogram, function: Unary) -> Spectrogram | None:
    low, high = function.real(np.maximum(op.clamp, 0))
    clamp = (float(low) if op.clamp[0] > 0 else -math.inf, float(high))
    if function.function == "log" and op.power and not op.log:
        return replace(op, log=True, clamp=clamp)
    if function.function == "abs" and op.power and not op.log:
        return op
    if _is_bare(op) and (function.function, op.power) in (("sqrt", 2), ("square", 1)):
        return replace(op, power=1 if op.power == 2 else 2, clamp=clamp)
    return None


def _then_binary(op: Spectrogram, node: Node) -> Spectrogram | None:
    step, (first, second) = node.op, node.inputs
    assert isinstance(step, Binary)
    number = second.data if first.data is None else first.data
    if number is None:
        extended = _then_unary(op, Unary("square")) if step.kind == "mul" else None
    elif number.size > 1 or not np.isfinite(number).all():
        return None
    elif step.kind == "pow" and first.data is None and number.item() == 1:
        extended = op
    elif step.kind in ("add", "mul") or (step.kind in ("sub", "div") and first.data is None):
        value = np.float64(number.item())
        lines = {"add": (1, value), "sub": (1, -value), "mul": (value, 0), "div": (1 / value, 0)}
        extended = _then_line(op, *map(float, lines[step.kind]))
    else:
        return None
    return extended and replace(extended, clamp=_pair(step.clamped(np.array(extended.clamp))))


def _then_line(op: Spectrogram, gain: float, bias: float) -> Spectrogram | None:
    """The op followed by `* gain + bias`."""
    if not 0 < gain < math.inf:
        return None
    op = replace(op, clamp=_pair(np.array(op.clamp) * gain + bias))
    if op.log:
        op = replace(op, gain=op.gain * gain, bias=op.bias * gain + bias)
        return op if abs(op.bias / op.gain) <= LARGEST_LOG_OFFSET else None
    if bias < 0 or (bias and not op.power):
        return None
    op = replace(op, offset=op.offset * gain + bias)
    if op.bands is not None:
        return replace(op, bands=op.bands * np.float32(gain))
    return replace(op, window=op.window * np.float32(gain ** (1 / (op.power or 1))))


def _pair(ends: Array) -> Clamp:
    return float(ends[0]), float(ends[1])

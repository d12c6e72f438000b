"""Float functions that exporters spell out, put together again: faster, and quantised better.

Each has many spellings, so we recognise it by its results.
"""

import itertools
import math

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Node, Shape, Tensor
from nnmcu.ops import NO_CLAMP, RELU, Binary, Convert, Elementwise, Normalize, Reduce, Unary
from nnmcu.passes.regions import Region, regions
from nnmcu.passes.rewrite import Rewriter, rule

_GATED = ("swish", "hard_swish", "gelu", "gelu_tanh", "mish")  # x times a gate that tends to 1
_MAGNITUDES = np.append(np.linspace(0.01, 12, 400), np.geomspace(12, 1e9, 40))
_POINTS = np.append(-_MAGNITUDES, _MAGNITUDES).astype(np.float32)
_ALGEBRAIC = {"add", "sub", "mul", "div", "squared_difference", "mean", "sum"}
_ALGEBRAIC |= {"square", "sqrt", "rsqrt", "reciprocal", "neg"}


def _is_scalar_function(node: Node) -> bool:
    plain = all(x.dtype == FLOAT32 and (x.data is None or x.size == 1) for x in node.inputs)
    return plain and isinstance(node.op, Elementwise)


@rule(Binary)
def recognise_activation(at: Rewriter, node: Node, op: Binary) -> Tensor | None:
    if op.kind != "mul" or any(x.data is not None for x in node.inputs):
        return None
    for region in regions(at, node, _is_scalar_function):
        found = region(_POINTS)
        gain = float(found[-1] / _POINTS[-1])
        for function in map(Unary, _GATED):
            if (
                np.abs(found - gain * function.real(_POINTS)) < 1e-6 * np.abs(gain * _POINTS)
            ).all():
                return at.binary("mul", at.add(function, region.root), gain)
    return None


def _scales_with_its_input(node: Node) -> bool:
    """Whether f(k * x) is k * f(x) for any positive k, with at most a factor for each channel."""
    op, constants = node.op, [x for x in node.inputs if x.data is not None]
    if any(x.dtype != FLOAT32 or not x.shape for x in (*node.inputs, node.output)):
        return False
    if isinstance(op, Unary):
        return op.function in ("neg", "abs")
    if not isinstance(op, Binary | Convert) or op.clamp not in (NO_CLAMP, RELU, (-math.inf, 0.0)):
        return False
    if isinstance(op, Binary) and op.kind == "mul":
        return len(constants) == 1 and constants[0].size == constants[0].shape[-1]
    return not constants and (isinstance(op, Convert) or op.kind in ("add", "sub", "max", "min"))


@rule(Binary)
def recognise_prelu(at: Rewriter, node: Node, op: Binary) -> Tensor | None:
    """As in max(x, a * x), or relu(x) - a * relu(-x). Its results at 1 and -1 tell the rest."""
    if any(x.data is not None for x in node.inputs):
        return None
    for region in regions(at, node, _scales_with_its_input):
        above, below = region(np.array([[1], [-1]], FLOAT32))
        if region.root.shape == node.output.shape and (above == 1).all():
            return at.binary("prelu", region.root, -below)
    return None


def _is_row_algebra(node: Node) -> bool:
    op, x = node.op, node.inputs[0]
    if not x.shape or any(each.dtype != FLOAT32 for each in node.inputs):
        return False
    if isinstance(op, Reduce):
        trailing = bool(op.axes) and math.prod(node.output.shape[min(op.axes) :]) == 1
        return op.kind in _ALGEBRAIC and trailing and op.clamp == NO_CLAMP
    if isinstance(op, Binary):
        by_channel = all(each.data is None or each.size == each.shape[-1] for each in node.inputs)
        clamps = (NO_CLAMP, RELU) if node.output.shape[-1] == 1 else (NO_CLAMP,)  # of a variance
        return op.kind in _ALGEBRAIC and op.clamp in clamps and by_channel
    return isinstance(op, Unary) and op.function in _ALGEBRAIC


@rule(Binary)
def recognise_normalization(at: Rewriter, node: Node, op: Binary) -> Tensor | None:
    """Layer or RMS normalisation over the last axes, with any gain and offset."""
    if any(x.data is not None for x in node.inputs):
        return None
    for region in reversed(list(regions(at, node, _is_row_algebra))):
        x, firsts = region.root, {min(n.op.axes) for n in region.nodes if isinstance(n.op, Reduce)}
        if len(firsts) != 1 or x.shape != node.output.shape:
            continue
        outer = x.shape[: firsts.pop()]
        row = (*[1] * len(outer), *x.shape[len(outer) :])
        if math.prod(row) < 3:
            continue
        epsilons = {each.item() for each in region.constants if each.size == 1 and 0 < each < 1}
        for epsilon, centre in itertools.product(sorted(epsilons), (True, False)):
            if fit := _gain_and_offset(region, row, Normalize(epsilon, centre)):
                rows = x if math.prod(row) == row[-1] else at.reshape(x, (*outer, -1))
                y = at.reshape(at.add(Normalize(epsilon, centre), rows), x.shape)
                return at.binary("add", at.binary("mul", y, fit[0]), fit[1])
    return None


def _gain_and_offset(
    region: Region, shape: Shape, normalize: Normalize
) -> tuple[Array, Array] | None:
    """With which the region equals `normalize` on such rows of all sizes, if it does."""
    sizes = np.geomspace(normalize.epsilon**0.5 / 10, 1e3, 16).reshape(-1, *[1] * len(shape))
    rows = (np.random.default_rng(0).normal(0.3, 1, (16, *shape)) * sizes).astype(np.float32)
    offset = region(np.zeros_like(rows[:1]))[0]
    found = region(rows) - offset
    normal = normalize.real(rows.reshape(len(rows), -1)).reshape(rows.shape)
    gain = (found * normal).sum(0) / np.square(normal).sum(0)
    fits = np.abs(found - gain * normal) <= 2e-5 * (np.abs(gain) + np.abs(offset))
    return (gain, offset) if fits.all() else None

"""Resizing images, and moving blocks of pixels between axes."""

import math

import numpy as np

from nnmcu.importers.arrays import along, pad, take
from nnmcu.importers.limits import check_shape
from nnmcu.importers.spatial import resample
from nnmcu.importers.tflite.arithmetic import SAME
from nnmcu.importers.tflite.call import OPERATORS, Call, stored_as
from nnmcu.ir.fixed import Rescale, ints, round_away
from nnmcu.ir.graph import INT8, INT16, INT32, Array, Quant, Tensor
from nnmcu.ops import Binary, constant

_FRACTION_BITS = 10  # of a position, in TFLite Micro's integer interpolation


def _sizes(call: Call) -> list[tuple[int, int]]:
    """For height and width, the length before and after."""
    (batch, *before, channels), after = call.x.shape, call.ints(1)
    check_shape("the output", (batch, *after, channels))
    return list(zip(before, after, strict=True))


def _ratio(call: Call, before: int, after: int) -> tuple[int, int]:
    corners = int(call.option("AlignCorners") and after > 1)
    return before - corners, after - corners


def _positions(call: Call, before: int, after: int) -> Array:
    """Where each output lies in the input, in float32 as TFLite computes it."""
    inputs, outputs = map(np.float32, _ratio(call, before, after))
    centres = np.arange(after, dtype=np.float32) + call.option("HalfPixelCenters") / 2
    return np.asarray(centres * (inputs / outputs))


@OPERATORS.define("RESIZE_NEAREST_NEIGHBOR")
def resize_nearest(call: Call) -> Tensor:
    x = call.x
    for axis, (before, after) in enumerate(_sizes(call), 1):
        nearest = round_away if call.option("AlignCorners") else np.floor
        indices = ints(nearest(_positions(call, before, after))).clip(0, before - 1)
        x = take(call.builder, x, axis, indices)
    return x


@OPERATORS.define("RESIZE_BILINEAR")
def resize_bilinear(call: Call) -> Tensor:
    if call.x.quant and call.x.dtype == INT8:
        return _resize_int8(call)
    builder, x = call.builder, call.real(call.x)
    for axis, (before, after) in enumerate(_sizes(call), 1):
        places = _positions(call, before, after) - call.option("HalfPixelCenters") / 2
        x = resample(builder, x, axis, places)
    return x


def _resize_int8(call: Call) -> Tensor:
    """Exact sums in wider integers, then TFLite Micro's one rounding of the raw value."""
    builder, x, bits = call.builder, call.x, 0
    for axis, (before, after) in enumerate(_sizes(call), 1):
        (inputs, outputs), one = _ratio(call, before, after), 1 << _FRACTION_BITS
        step = (one * inputs + outputs // 2) // outputs
        places = np.arange(after) * step + call.option("HalfPixelCenters") * (step // 2 - one // 2)
        index, fraction = np.divmod(places.clip(0, (before - 1) * one), one)
        unit = math.gcd(one, *np.unique(fraction).tolist())
        one, fraction = one // unit, fraction // unit
        bits += one.bit_length() - 1
        to = (INT16 if bits < 8 else INT32), Quant(x.scale / one)
        parts = []
        for rows, share in (index, one - fraction), (index + (fraction > 0), fraction):
            source = take(builder, x, axis, rows)
            weight = constant(along(source, axis, share.astype(INT16)), Quant(1 / one))
            parts.append(builder.add(Binary("mul", (SAME, SAME, SAME)), source, weight, to=to))
        x = builder.add(Binary("add", (SAME, SAME, SAME)), *parts)
    zero = constant(np.full((1, 1, 1, 1), call.x.zero_point, INT16), Quant(call.x.scale))
    x = builder.add(Binary("add", (SAME, Rescale.exact(1 << bits), SAME)), x, zero)
    rounded = Rescale(ints(1 << 30), ints(1), ints(bits), twice=True)
    return builder.add(Binary("sub", (rounded, SAME, SAME)), x, zero, to=stored_as(call.x))


@OPERATORS.define("DEPTH_TO_SPACE SPACE_TO_DEPTH")
def exchange_depth(call: Call) -> Tensor:
    builder, block, (batch, height, width, _) = call.builder, call.option("BlockSize"), call.x.shape
    if call.kind == "DEPTH_TO_SPACE":
        x = builder.reshape(call.x, (batch, height, width, block, block, -1))
        height, width = height * block, width * block
    else:
        height, width = height // block, width // block
        x = builder.reshape(call.x, (batch, height, block, width, block, call.x.shape[3]))
    return builder.reshape(builder.transpose(x, (0, 1, 3, 2, 4, 5)), (batch, height, width, -1))


@OPERATORS.define("SPACE_TO_BATCH_ND")
def space_to_batch(call: Call) -> Tensor:
    builder, blocks = call.builder, call.ints(1)
    unblocked = [(0, 0)] * (len(call.x.shape) - 1 - len(blocks))
    x = pad(builder, call.x, [(0, 0), *call.array(2), *unblocked])
    counts = [n // block for n, block in zip(x.shape[1:], blocks, strict=False)]
    rest, last = x.shape[1 + len(blocks) :], 2 * len(blocks) + 1
    pairs = [n for pair in zip(counts, blocks, strict=True) for n in pair]
    x = builder.reshape(x, (x.shape[0], *pairs, math.prod(rest)))
    x = builder.transpose(x, (*range(2, last, 2), 0, *range(1, last, 2), last))
    return builder.reshape(x, (-1, *counts, *rest))


@OPERATORS.define("BATCH_TO_SPACE_ND")
def batch_to_space(call: Call) -> Tensor:
    builder, blocks, shape = call.builder, call.ints(1), call.x.shape
    rank = len(blocks)
    counts, rest = shape[1 : 1 + rank], shape[1 + rank :]
    x = builder.reshape(call.x, (*blocks, -1, *counts, math.prod(rest)))
    pairs = [axis for n in range(rank) for axis in (rank + 1 + n, n)]
    x = builder.transpose(x, (rank, *pairs, 2 * rank + 1))
    x = builder.reshape(x, (-1, *np.multiply(counts, blocks), *rest))
    return pad(builder, x, [(0, 0), *-call.array(2), *[(0, 0)] * len(rest)])

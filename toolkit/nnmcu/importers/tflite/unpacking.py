"""Constants that a file stores in less room than they take: sparse, pruned or through a table.

All are unpacked at compile time. Contents that contradict themselves raise one of MALFORMED.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnmcu.ir.graph import Array, Shape


class Level(NamedTuple):
    """One axis of a sparse tensor, in the order of storage.

    A dense level has every index below `length` under each entry of the level above. A compressed
    one has, under entry n, those in `indices[segments[n] : segments[n + 1]]`.
    """

    length: int
    segments: Array | None = None
    indices: Array | None = None


def from_sparse(
    values: Array,
    shape: Shape,
    order: Sequence[int],
    blocked: Sequence[int],
    levels: Sequence[Level],
) -> Array:
    """TFLite's sparse format. Axes past the tensor's own run within blocks, of the axes `blocked`.

    `order` says which axis each level is.
    """
    if sorted(order) != list(range(len(shape) + len(blocked))):
        raise ValueError(f"{order} is no order for the axes of {shape}")
    size, count, places = math.prod(shape), 1, dict[int, Array]()
    for axis, level in zip(order, levels, strict=True):
        if level.segments is None or level.indices is None:
            if not 0 < count * level.length <= size:
                raise ValueError("a sparse tensor holds more than its shape")
            repeats, own = np.full(count, level.length), np.tile(np.arange(level.length), count)
        else:
            segments = level.segments.astype(np.int64)
            repeats, own = np.diff(segments), level.indices[segments[0] : segments[-1]]
            if len(repeats) != count or repeats.sum() != len(own) or (repeats < 0).any():
                raise ValueError("a sparse tensor's segments do not suit its indices")
        places = {other: np.repeat(each, repeats) for other, each in places.items()}
        places[axis], count = own.astype(np.int64), len(own)
        if not count:
            return np.zeros(shape, values.dtype)
    for inner, axis in enumerate(blocked, len(shape)):
        places[axis] = places[axis] * levels[order.index(inner)].length + places[inner]
    dense = np.zeros(size, values.dtype)
    dense[np.ravel_multi_index([places[axis] for axis in range(len(shape))], shape)] = values[
        :count
    ]
    return dense.reshape(shape)


def from_tables(packed: Array, bits: int, tables: Array, shape: Shape, axis: int) -> Array:
    """Indices of a few bits each, highest bit first, into tables [1 or channels, values]."""
    if not 0 < bits <= 8 or (len(tables) != 1 and len(tables) != shape[axis]):
        raise ValueError(f"{len(tables)} tables of {bits} bits do not suit the shape {shape}")
    size = math.prod(shape)
    digits = np.unpackbits(packed)[: size * bits].reshape(size, bits)
    indices = np.packbits(digits, axis=1).reshape(shape) >> 8 - bits
    along = [-1 if each == axis else 1 for each in range(len(shape))]
    channels = np.arange(len(tables)).reshape(along) if len(tables) > 1 else 0
    return np.asarray(tables[channels, indices])


def from_pruned(packed: Array, values: Array, zeros: Array) -> Array:
    """One bit for each place, which is set if it takes the next of the values."""
    kept = np.unpackbits(packed)[: zeros.size].reshape(zeros.shape) > 0
    dense = zeros.astype(values.dtype)
    dense[kept] = values[: kept.sum()]
    return dense

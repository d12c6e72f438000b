"""What the matrix microkernels for 4-bit weights share. Flash holds two weights in each byte."""

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import MatrixMicrokernel


def in_nibbles(low: Array, high: Array) -> Array:
    """Bytes, each with the bottom four bits of one value from each array."""
    return np.asarray((low & 15).astype(np.uint8) | (high & 15).astype(np.uint8) << 4)


def in_order(values: Array) -> Array:
    """Bytes with all the values, each even one in the low nibble."""
    return in_nibbles(values.ravel()[::2], values.ravel()[1::2])


def spare_bits(layer: WeightedLayer) -> int:
    """How far up in their words the sums of products may lie, whatever the inputs are."""
    weights = int(np.abs(layer.op.matrix.astype(np.int32)).sum(1).max())
    return 31 - (weights << 8 * layer.input_type.itemsize - 1).bit_length()


@dataclass(frozen=True)
class ReadsNibbles(MatrixMicrokernel):
    """One that takes its weights straight from their nibbles, with no copy in RAM."""

    def unit_bytes(self, channels: int) -> int:
        return super().unit_bytes(channels) // 2

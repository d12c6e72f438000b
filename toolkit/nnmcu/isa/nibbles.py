"""What the matrix microkernels for 4-bit weights share. Flash holds two weights in each byte."""

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import INT8, Array
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.copies import Location, Move
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import MatrixMicrokernel

EXCESS = 8  # added to a stored weight, so that a mask gives it without a sign


def in_nibbles(low: Array, high: Array) -> Array:
    """Bytes, each with the bottom four bits of one value from each array."""
    return np.asarray((low & 15).astype(np.uint8) | (high & 15).astype(np.uint8) << 4)


def in_order(values: Array) -> Array:
    """Bytes with all the values, each even one in the low nibble."""
    return in_nibbles(values.ravel()[::2], values.ravel()[1::2])


def _to_bytes(asm: Assembler, source: Location, target: Location) -> None:
    """In Thumb-2. Adding 120 and flipping the top bit takes 8 away, with no borrow."""
    word = asm.load(*source)
    for n, nibbles in enumerate((word, asm.new("lsr", word, 4))):
        value = asm.update("add", asm.new("and", nibbles, 0x0F0F0F0F, bank="low"), 0x78787878)
        asm.store(asm.update("eor", value, 0x80808080), target[0], target[1] + 4 * n)


TO_BYTES = Move("nibbles", "Widens int4 values, each stored plus 8, to int8.", 4, 8, _to_bytes)


def for_widening(values: Array) -> Array:
    """The nibbles from which `TO_BYTES` makes the bytes of this array."""
    words = np.frombuffer(values.tobytes(), INT8).reshape(-1, 2, 4) + EXCESS
    return in_nibbles(words[:, 0], words[:, 1])


def spare_bits(layer: WeightedLayer) -> int:
    """How far up in their words the sums of products may lie, whatever the inputs are."""
    weights = int(np.abs(layer.op.matrix.astype(np.int32)).sum(1).max())
    return 31 - (weights << 8 * layer.input_type.itemsize - 1).bit_length()


@dataclass(frozen=True)
class ReadsNibbles(MatrixMicrokernel):
    """One that takes its weights straight from their nibbles, with no copy in RAM."""

    def unit_bytes(self, channels: int) -> int:
        return super().unit_bytes(channels) // 2

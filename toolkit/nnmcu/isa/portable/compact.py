"""The matrix tile in plain C, for weights that flash holds in 4 bits."""

from dataclasses import dataclass

from nnmcu.ir.graph import Array
from nnmcu.isa.nibbles import ReadsNibbles, in_order
from nnmcu.isa.portable.matrix import PortableMicrokernel


@dataclass(frozen=True)
class PortableNibbles(ReadsNibbles, PortableMicrokernel):
    """Each byte has the weights of two channels."""

    name = "portable C with int4 weights"
    channel_multiple = 2

    def pack(self, weights: Array) -> Array:
        return in_order(weights)

    def weight_in_c(self, channel: int) -> str:
        byte = f"w[{channel // 2}]"
        return f"{byte} >> 4" if channel % 2 else f"(({byte} & 15) ^ 8) - 8"

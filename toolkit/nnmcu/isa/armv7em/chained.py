"""A matrix microkernel that gets the sums of four channels from three SMLADs.

An int16 has room for two int8 weights, as w0 + 256 * w1. Multiplying by it sums up S0 + 256 * S1,
which alone does not give either sum. But three such sums that overlap like the links of a chain do:

    A = S0 + 256 * S1        B = S1 + 256 * S2        C = S2 + 256 * S3

A - 256 * B + 65536 * C is S0 + 2**24 * S3, so its low 24 bits are S0, and the others follow one by
one. Flash holds the weights of A and C. Those of B are made when the weights are brought to RAM.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from nnmcu.ir.graph import Array
from nnmcu.isa.armv7em.matrix import (
    ODD_BYTES,
    TOP_BYTES,
    Dual,
    DualWriter,
    shifted_widening,
    suits_packing,
)
from nnmcu.isa.assembler import Assembler, Residency
from nnmcu.isa.copies import Location, Move
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import InputLayout, Tile
from nnmcu.isa.nibbles import EXCESS, in_nibbles
from nnmcu.isa.tile import TileWriter

_CHANNELS, _LINKS = 4, 3
_RAISED_BITS = 8
_EXCESSES = EXCESS * 0x01010101
_SETTLING_CYCLES = 7  # for each pixel, beyond what other tiles spend


def _store_links(asm: Assembler, first: Register, last: Register, target: Location) -> None:
    second = asm.new("add", first, 0x007F007F)  # with w0 lifted past zero, w1 is the top byte
    third = asm.new("and", asm.kept[TOP_BYTES], last, Shift("lsl", 8))  # 256 * w2
    middle = asm.new("sxtab16", third, second, ODD_BYTES, bank="low")
    for n, link in enumerate((first, middle, last)):
        asm.store(link, target[0], target[1] + 4 * n)


def _link_bytes(asm: Assembler, source: Location, target: Location) -> None:
    _store_links(asm, asm.load(*source), asm.load(source[0], source[1] + 4), target)


def _link_nibbles(asm: Assembler, source: Location, target: Location) -> None:
    word, excess = asm.load(*source), asm.kept[_EXCESSES]
    first, last = (
        asm.new("ssub16", asm.new("and", each, 0x0F0F0F0F), excess, bank="low")
        for each in (word, asm.new("lsr", word, 4))
    )
    _store_links(asm, first, last, target)


_LINKING = Move(
    "linked",
    "From the int16 weights w0 + 256 * w1 and w2 + 256 * w3, makes w1 + 256 * w2 between them.",
    4 * (_LINKS - 1),
    4 * _LINKS,
    _link_bytes,
    (TOP_BYTES,),
)
_LINKING_NIBBLES = Move(
    "linked_nibbles",
    "From four int4 weights, makes the int16 w0 + 256 * w1, w1 + 256 * w2 and w2 + 256 * w3.",
    4,
    4 * _LINKS,
    _link_nibbles,
    (TOP_BYTES, _EXCESSES),
)


@dataclass(frozen=True)
class Chained(Dual):
    """See the top of this file. It suits the layers that suit packing."""

    packed: bool = True

    name = "chained SMLAD"
    shapes = ((2, 4),)
    channel_multiple = _CHANNELS

    @property
    def title(self) -> str:
        return self.name

    @property
    def unpack(self) -> Move:
        return _LINKING

    def packing(self, channels: int) -> Hashable:
        plain = Dual(self.layout, self.cpu, packed=True)
        pads_alike = -channels % _CHANNELS == -channels % plain.channel_multiple
        return plain.packing(channels) if pads_alike else self

    def unit_bytes(self, channels: int) -> int:
        return super().unit_bytes(channels) * _LINKING.target_bytes // _LINKING.source_bytes

    def overhead_cycles(self, pixels: int, channels: int, units: int) -> tuple[float, float]:
        each_tile, each_routine = super().overhead_cycles(pixels, channels, units)
        return each_tile + pixels * _SETTLING_CYCLES, each_routine

    def most_residency(self, tile: Tile) -> Residency:
        """Six sums leave one register over, which can count the passes of a single inner loop."""
        inner_loops = len(tile.reduction) + sum((loop.count or 1) > 1 for loop in tile.loops)
        return Residency.COUNTERS if inner_loops == 1 else Residency.LEAST

    def writer(self, asm: Assembler, tile: Tile) -> TileWriter:
        return _ChainedWriter(self, asm, tile)


@dataclass(frozen=True)
class ChainedNibbles(Chained):
    """For 4-bit weights. A word has those of A in its low nibbles, and of C in its high ones."""

    name = "chained SMLAD with int4 weights"

    @property
    def unpack(self) -> Move:
        return _LINKING_NIBBLES

    def packing(self, channels: int) -> Hashable:
        return self

    def pack(self, weights: Array) -> Array:
        by_input = weights.mT + EXCESS
        return in_nibbles(by_input[..., :2], by_input[..., 2:])


def raising_layout(layer: WeightedLayer, layout: InputLayout) -> InputLayout:
    """Staging can shift the inputs as far as the epilogue would shift the sums. That pays where
    a layer has more outputs than the copy spends cycles on it, and the sums have the room."""
    solved, values = layer.high_word(), len(layout.order)
    bits = (solved[0].left or 0) - _RAISED_BITS if solved and not solved[0].biased else 0
    cycles = layer.node.inputs[0].size * (0.5 if values > 1 else 1)
    if bits <= 0 or cycles >= layer.node.output.size or not suits_packing(layer, bits):
        return layout
    return replace(layout, move=shifted_widening(bits, values), shift=bits)


class _ChainedWriter(DualWriter):
    """Until they are settled, the sums are those of the links. A last group of fewer channels has
    one link for each, and its last link holds one channel alone."""

    @property
    def links(self) -> range:
        return range(min(self.tile.channels, _LINKS))

    def clear(self) -> None:
        self.sums = {(p, link): self.zero() for link in self.links for p in range(self.tile.pixels)}

    def multiply(self, xs: Sequence[Register], weights_at: int) -> None:
        for link in self.links:
            self.accumulate(xs, self.asm.load(self.weights, weights_at + 4 * link), link)

    def settle(self) -> dict[int, int]:
        is_whole = self.tile.channels == _CHANNELS
        for pixel in range(self.tile.pixels):
            links = [self.sums[pixel, link] for link in self.links]
            sums = self._forwards(*links) if is_whole else self._backwards(links)
            self.sums |= {(pixel, channel): total for channel, total in enumerate(sums)}
        raised = self.kernel.layout.shift + (_RAISED_BITS if is_whole else 0)
        return dict.fromkeys(range(_CHANNELS), raised) if raised else {}

    def _forwards(self, a: Register, b: Register, c: Register) -> list[Register]:
        """256 times each of the four sums."""
        asm = self.asm
        first = asm.update("add", asm.new("sub", a, b, Shift("lsl", 8)), c, Shift("lsl", 16))
        sums = [asm.update("lsl", first, _RAISED_BITS)]
        for link in (a, b, c):
            sums.append(asm.update("sub", link, sums[-1], Shift("asr", _RAISED_BITS)))
        return sums

    def _backwards(self, links: list[Register]) -> list[Register]:
        for n in reversed(range(len(links) - 1)):
            self.asm.update("sub", links[n], links[n + 1], Shift("lsl", 8))
        return links

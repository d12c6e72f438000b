"""Depthwise convolution with the DSP extension."""

from collections.abc import Sequence

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa.armv7em.matrix import INTERLEAVED, widen
from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.armv7m.depthwise import IntegerPlaneWriter
from nnmcu.isa.direct import GROUP, DirectWriter
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.plane import Taps


class DualPlaneWriter(IntegerPlaneWriter):
    """A word of the plane holds two neighbours, and SMLAD does two taps."""

    name = "SMLAD"
    lanes = 2
    stage = DspStage

    def multiply(
        self, total: Register | None, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> Register:
        first, further = "smuad", "smlad"
        if None in taps:  # one tap, from the bottom or the top half of each word
            halves = ("t" if taps[0] is None else "b") + ("b" if held[0] in taps else "t")
            first, further = f"smul{halves}", f"smla{halves}"
        return self.asm.new(further, x, w, total) if total else self.asm.new(first, x, w)


class DualDirectWriter(DirectWriter):
    """Loads whole words. For int8 inputs, each channel's values of two taps share a word."""

    name = "direct SMLAD"

    @classmethod
    def pack(cls, weights: Array, input_bytes: int) -> Array:
        """Each word is in the order in which its inputs come out of their own."""
        if input_bytes == 2:
            return np.ascontiguousarray(weights[:, list(INTERLEAVED)])
        paired = len(weights) - len(weights) % 2
        pairs = weights[:paired].reshape(-1, 2, 2, 2).transpose(0, 2, 1, 3)
        return np.append(pairs, weights[paired:])

    def accumulate(self, taps: Sequence[int], weights_at: int) -> None:
        paired = len(taps) - len(taps) % 2 if self.shape.input_bytes == 1 else 0
        for n in range(0, paired, 2):
            self._two_taps(taps[n], taps[n + 1], weights_at + GROUP * n)
        for n in range(paired, len(taps)):
            self._one_tap(taps[n], weights_at + GROUP * n)

    def _two_taps(self, first: int, second: int, weights_at: int) -> None:
        asm = self.asm
        a, b = asm.load(self.x, first), asm.load(self.x, second)
        halves = asm.new("pkhbt", a, b, Shift("lsl", 16)), asm.new("pkhtb", b, a, Shift("asr", 16))
        for half, xs in enumerate(halves):
            weights = asm.load(self.constants, weights_at + 4 * half)
            for odd in (False, True):
                factors = widen(asm, xs, odd), widen(asm, weights, odd)
                self.add_product(2 * half + int(odd), ("smuad", "smlad"), *factors)

    def _one_tap(self, tap: int, weights_at: int) -> None:
        asm, is_narrow = self.asm, self.shape.input_bytes == 1
        weights, word = asm.load(self.constants, weights_at), asm.load(self.x, tap)
        for n in (0, 1):
            if is_narrow:
                xs, (bottom, top) = widen(asm, word, odd=n == 1), (n, n + 2)
            else:
                xs, (bottom, top) = asm.load(self.x, tap + 4) if n else word, (2 * n, 2 * n + 1)
            widened = widen(asm, weights, odd=n == 1)
            self.add_product(bottom, ("smulbb", "smlabb"), xs, widened)
            self.add_product(top, ("smultt", "smlatt"), xs, widened)

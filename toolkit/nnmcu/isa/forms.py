"""The ways to turn a channel's sums into outputs.

A form says which instructions run. Its columns hold the constants that differ between channels.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnmcu.ir.graph import Array
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register

Columns = dict[str, Array]
Column = Callable[[str], Register]  # loads one of the channel's constants


@dataclass(frozen=True)
class HighWord:
    """saturate((high_word((sum << left) + bias, multiplier) + addend) >> right), on Thumb-2.

    A shift of None is a column, and differs between channels.
    """

    bits: int
    signed: bool  # otherwise the output saturates at zero
    left: int | None
    right: int | None
    biased: bool = True
    rounds: bool = False  # the high word is rounded
    sign: str = "none"  # negative values round away from zero in "none", "all" or "some" channels
    dsp: bool = True

    load = "ldr"

    @property
    def store(self) -> tuple[str, int]:
        return ("strb", 1) if self.bits == 8 else ("strh", 2)

    def bias(
        self, asm: Assembler, column: Column, sums: Sequence[Register], low: int
    ) -> list[Register]:
        """The first step, for sums that lie `low` bits up in their words."""
        shift = (self.left or 0) - low
        direction = "lsl" if shift > 0 else "asr"
        if not self.biased:
            return [asm.new(direction, each, abs(shift)) if shift else each for each in sums]
        bias, how = column("bias"), [f"{direction} #{abs(shift)}"] * (shift != 0)
        return [asm.new("add", bias, each, *how) for each in sums]

    def finish(self, asm: Assembler, column: Column, sums: Sequence[Register]) -> list[Register]:
        if self.left is None:
            left = column("left")
            sums = [asm.new("lsl", each, left) for each in sums]
        multiplier = column("multiplier")
        if self.dsp:
            addend, name = column("addend"), "smmlar" if self.rounds else "smmla"
            values = [
                self._signed(asm, column, asm.new(name, x, multiplier, addend), x) for x in sums
            ]
        else:
            values = [self._long_high_word(asm, column, each, multiplier) for each in sums]
            addend = column("addend")
            values = [asm.new("add", each, addend) for each in values]
        if self.right is None:
            right = column("right")
            values = [asm.new("asr", each, right) for each in values]
        name, bits = ("ssat", self.bits) if self.signed else ("usat", self.bits - 1)
        how = [f"asr #{self.right}"] if self.right else []
        return [asm.new(name, bits, each, *how, bank="low") for each in values]

    def _long_high_word(
        self, asm: Assembler, column: Column, x: Register, multiplier: Register
    ) -> Register:
        low, high = Register(), Register()
        asm.emit("smull", (low, high), x, multiplier)
        rounded = asm.new("add", high, low, "lsr #31") if self.rounds else high
        return self._signed(asm, column, rounded, rounded)

    def _signed(self, asm: Assembler, column: Column, value: Register, like: Register) -> Register:
        """One less where `like` is negative."""
        if self.sign == "some":  # shifting right by 31 gives the sign, and by 32 nothing
            return asm.new("sub", value, asm.new("lsr", like, column("sign")))
        return asm.new("add", value, like, "asr #31") if self.sign == "all" else value


@dataclass(frozen=True)
class Split:
    """For 8-bit outputs on Thumb-1, which has no long multiply.

    With t = clamp(sum + bias, 0, span), it is (t * upper + (t * lower >> bits) + addend) >> SHIFT.
    """

    bits: int

    SHIFT = 23
    store = "strb", 1

    def finish(self, asm: Assembler, column: Column, t: Register) -> Register:
        """From the biased sum, in its own register."""
        asm.update("bics", t, asm.new("asrs", t, 31))
        asm.update("subs", t, column("span"))
        asm.update("ands", t, asm.new("asrs", t, 31))
        asm.update("adds", t, column("span"))
        low = asm.new("movs", t)
        asm.emit("muls", (low,), column("lower"), low)
        asm.emit("muls", (t,), column("upper"), t)
        asm.update("adds", t, asm.update("lsrs", low, self.bits))
        return asm.update("asrs", asm.update("add", t, column("addend")), self.SHIFT)

    def in_c(self, biased: str) -> str:
        return f"nn_split_rescale({biased}, span, upper, lower, addend, {self.bits}, {self.SHIFT})"


@dataclass(frozen=True)
class FloatBias:
    rectifies: bool

    load = "vldr"
    biased = True

    @property
    def store(self) -> tuple[str, int]:
        return ("str" if self.rectifies else "vstr"), 4

    def bias(
        self, asm: Assembler, column: Column, sums: Sequence[Register], low: int
    ) -> list[Register]:
        bias = column("bias")
        return [asm.new("vadd.f32", each, bias) for each in sums]

    def finish(self, asm: Assembler, column: Column, sums: Sequence[Register]) -> list[Register]:
        """A float's sign bit is the integer's, which clears it faster than the FPU compares."""
        if not self.rectifies:
            return list(sums)
        words = [Register("low") for _ in sums]
        for word, each in zip(words, sums, strict=True):
            asm.emit("vmov", (word,), each)
        return [asm.update("bic", word, word, "asr #31") for word in words]

    def in_c(self, biased: str) -> str:
        return f"nn_maxf({biased}, 0.0f)" if self.rectifies else biased


Form = HighWord | FloatBias

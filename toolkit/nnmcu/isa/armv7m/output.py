"""The integer epilogue on Thumb-2."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import Epilogue, Fetch, WeightedLayer
from nnmcu.isa.requantize import HighWord


@dataclass(frozen=True)
class HighWordStage:
    """The `HighWord` formula, with a long multiply."""

    formula: HighWord

    load = "ldr"

    @classmethod
    def epilogue(cls, layer: WeightedLayer, most_left: int = 31) -> Epilogue | None:
        solved = layer.high_word(most_left)
        return solved and Epilogue(cls(solved[0]), solved[1])

    @property
    def output_bytes(self) -> int:
        return self.formula.bits // 8

    @property
    def store(self) -> str:
        return "strb" if self.output_bytes == 1 else "strh"

    def bias(
        self, asm: Assembler, fetch: Fetch, sums: Sequence[Register], raised: int
    ) -> list[Register]:
        bits = (self.formula.left or 0) - raised
        shift = Shift("lsl" if bits > 0 else "asr", abs(bits))
        if not self.formula.biased:
            return [asm.new(shift.kind, each, shift.bits) if bits else each for each in sums]
        bias = fetch("bias")
        return [asm.new("add", bias, *((each, shift) if bits else (each,))) for each in sums]

    def finish(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        formula = self.formula
        if formula.left is None:
            left = fetch("left")
            sums = [asm.new("lsl", each, left) for each in sums]
        values = self.high_words(asm, fetch, sums)
        if formula.right is None:
            right = fetch("right")
            values = [asm.new("asr", each, right) for each in values]
        name, bits = ("ssat", formula.bits) if formula.signed else ("usat", formula.bits - 1)
        shift = [Shift("asr", formula.right)] if formula.right else []
        values = [asm.new(name, bits, each, *shift, bank="low") for each in values]
        if formula.bottom is not None:
            for value in values:
                asm.add_constant(value, -formula.lift - formula.bottom)
                asm.emit("usat", (value,), formula.bits, value)
                asm.add_constant(value, formula.bottom)
        return values

    def high_words(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        """With the addend, and ready to be shifted right."""
        multiplier, values = fetch("multiplier"), []
        for each in sums:
            low, high = Register(), Register()
            asm.emit("smull", (low, high), each, multiplier)
            if self.formula.rounds:
                high = asm.new("add", high, low, Shift("lsr", 31))
            values.append(self.less_if_negative(asm, fetch, high, high))
        addend = fetch("addend")
        return [asm.new("add", each, addend) for each in values]

    def less_if_negative(
        self, asm: Assembler, fetch: Fetch, value: Register, like: Register
    ) -> Register:
        """One less where `like` is negative, in the channels that round away from zero."""
        if self.formula.sign == "some":  # shifting right by 31 gives the sign, and by 32 nothing
            return asm.new("sub", value, asm.new("lsr", like, fetch("sign")))
        if self.formula.sign == "all":
            return asm.new("add", value, like, Shift("asr", 31))
        return value

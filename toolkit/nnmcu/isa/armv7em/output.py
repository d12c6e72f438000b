"""The integer epilogue with the DSP extension."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.isa.armv7m.output import HighWordStage
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Fetch


@dataclass(frozen=True)
class DspStage(HighWordStage):
    """SMMLA takes the high word and adds to it in one instruction."""

    def high_words(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        multiplier, addend = fetch("multiplier"), fetch("addend")
        name = "smmlar" if self.formula.rounds else "smmla"
        return [
            self.less_if_negative(asm, fetch, asm.new(name, each, multiplier, addend), each)
            for each in sums
        ]

"""What the assembler must know of the processor that a routine is for."""

from dataclasses import dataclass

from nnmcu.isa.timing import Timing


@dataclass(frozen=True)
class Cpu:
    """The encodings and registers that a routine may use, and the timing to schedule it for."""

    timing: Timing
    thumb2: bool = True
    reserves_r9: bool = False
    is_draft: bool = False  # the first good routine will do

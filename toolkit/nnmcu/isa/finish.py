"""Finishing a channel's sums on Thumb-1, whose matrix tile has no registers left for that."""

import functools

from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.encode import Routine
from nnmcu.isa.forms import Split


@functools.cache
def finish_routine(form: Split, columns: tuple[str, ...], sum_step: int, out_step: int) -> Routine:
    """`(sums, out, constants, pixels)`, with these bytes from one pixel to the next."""

    def write(asm: Assembler) -> None:
        sums, out, constants = asm.arguments(False, False, False)
        held = {}
        for number, name in enumerate(columns):
            value = asm.load(constants, 4 * number)
            held[name] = asm.new("mov", value, bank="high") if name in ("bias", "addend") else value
        with asm.loop(None, {sums: sum_step, out: out_step}):
            biased = asm.update("add", asm.load(sums, 0), held["bias"])
            asm.store(form.finish(asm, held.__getitem__, biased), out, 0, "strb")

    routine = assemble(write, thumb2=False)
    assert routine
    return routine

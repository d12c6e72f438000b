"""Staging with vector loads and stores. Helium multiplies bytes as they are, so nothing widens."""

import functools
from dataclasses import dataclass

from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.copies import WORD, CopyLoop, Location, Move, write_copy
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.routine import Routine

VECTOR_BYTES = 16
_UNROLLED_MOVES = 8


def _vector(asm: Assembler, source: Location, target: Location, predicated: bool = False) -> None:
    value = Register("vector")
    address = source[0].at(source[1], "vldrb.8")
    asm.emit("vldrb.8", (value,), address=address, predicated=predicated)
    asm.store(value, *target, "vstrb.8", predicated)


@dataclass(frozen=True)
class RunCopy(Move):
    """Copies runs of any length. If it is `exact`, it touches no byte beyond them; otherwise it
    may read and write up to a vector more, which suits runs that are written one after another."""

    exact: bool = True

    def routine(self, loops: tuple[CopyLoop, ...], value_bytes: int, cpu: Cpu) -> Routine:
        if len(loops) > 1 and loops[-1][1:] == (value_bytes, value_bytes):
            return _routine(self, loops[:-1], loops[-1][0] * value_bytes, cpu)
        return _routine(self, loops, value_bytes, cpu)


ROWS = RunCopy("rows", "Copies rows of pixels.", VECTOR_BYTES, VECTOR_BYTES, _vector)
PATCHES = RunCopy(
    "patches", "Gathers each output's inputs.", VECTOR_BYTES, VECTOR_BYTES, _vector, exact=False
)


@functools.lru_cache(maxsize=1024)
def _routine(copy: RunCopy, loops: tuple[CopyLoop, ...], run_bytes: int, cpu: Cpu) -> Routine:
    whole, rest = divmod(run_bytes, VECTOR_BYTES)
    in_words = run_bytes <= 8 and (run_bytes % 4 == 0 or not copy.exact)
    predicated = copy.exact and not whole and not in_words

    def write_run(asm: Assembler, source: Location, target: Location) -> None:
        def at(offset: int) -> tuple[tuple[Pointer, int], tuple[Pointer, int]]:
            return (source[0], source[1] + offset), (target[0], target[1] + offset)

        if in_words:
            for offset in range(0, run_bytes, 4):
                WORD.write(asm, *at(offset))
            return
        if whole:
            vectors = [(whole, VECTOR_BYTES, VECTOR_BYTES)]
            write_copy(asm, copy, vectors, source, target, _UNROLLED_MOVES)
        if rest and whole and copy.exact:  # the last vector overlaps the one before it
            _vector(asm, *at(run_bytes - VECTOR_BYTES))
        elif rest:
            _vector(asm, *at(whole * VECTOR_BYTES), predicated)

    def write(asm: Assembler) -> None:
        source, target = asm.arguments(False, False)
        if predicated:
            asm.emit("vctp.8", (), asm.constant(rest))
        run = Move(copy.name, copy.description, run_bytes, run_bytes, write_run)
        unroll = max(2 * _UNROLLED_MOVES // (whole + 1), 1)
        with asm.loop(None, {source: loops[0][1], target: loops[0][2]}):
            write_copy(asm, run, loops[1:], (source, 0), (target, 0), unroll)

    routine = assemble(copy.signature, write, cpu)
    assert routine
    return routine

"""Routines that move data into the layout that a microkernel reads."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.routine import Routine, Signature

CopyLoop = tuple[int, int, int]  # a count, and the bytes between its items in source and target
Location = tuple[Pointer, int]  # and an offset
_LEAST_UNROLLED, _MOST_UNROLLED = 8, 32  # moves


@dataclass(frozen=True)
class Move:
    """One step of a copy: it loads a few adjacent values, may convert them, and stores them."""

    name: str
    description: str
    source_bytes: int
    target_bytes: int
    write: Callable[[Assembler, Location, Location], None]
    constants: tuple[int, ...] = ()  # that it takes from `Assembler.kept`

    @property
    def signature(self) -> Signature:
        pointers = "const void *source", "void *target"
        return Signature(f"copy_{self.name}", self.description, pointers)

    def routine(self, loops: tuple[CopyLoop, ...], value_bytes: int, cpu: Cpu) -> Routine:
        """`(source, target, count)`, where `count` replaces that of the first loop. That one, if
        it is not 0, is what all the calls add up to: a longer copy is worth more code.

        The loops count values of `value_bytes`. The last is dense, and holds whole moves.
        """
        values = self.source_bytes // value_bytes
        if values > 1:
            loops = (*loops[:-1], (loops[-1][0] // values, self.source_bytes, self.target_bytes))
        return _copy_routine(self, loops, cpu)


def _plain(load: str, store: str) -> Callable[[Assembler, Location, Location], None]:
    return lambda asm, source, target: asm.store(asm.load(*source, load), *target, store)


WORD = Move("words", "Copies words.", 4, 4, _plain("ldr", "str"))
HALF = Move("halves", "Copies int16 values.", 2, 2, _plain("ldrsh", "strh"))
WIDEN = Move("widening", "Widens int8 values to int16.", 1, 2, _plain("ldrsb", "strh"))


def write_copy(
    asm: Assembler,
    move: Move,
    loops: Sequence[CopyLoop],
    source: Location,
    target: Location,
    unroll: int,
) -> None:
    """`unroll` counts moves."""
    (reader, read_at), (writer, write_at) = source, target
    if not loops:
        move.write(asm, source, target)
        return
    (count, read_step, write_step), inner = loops[0], loops[1:]
    room = unroll
    for inner_count, _, _ in inner:
        room //= inner_count
    body = min(max(room, 1), count)
    if count < 2 * body:
        body = count
    body = next((n for n in range(body, body // 2, -1) if count % n == 0), body)

    def write(indices: range) -> None:
        for n in indices:
            ends = (reader, read_at + n * read_step), (writer, write_at + n * write_step)
            write_copy(asm, move, inner, *ends, unroll)

    with asm.loop(count // body, {reader: body * read_step, writer: body * write_step}):
        write(range(body))
    write(range(count - count % body, count))


@functools.lru_cache(maxsize=1024)
def _copy_routine(move: Move, loops: tuple[CopyLoop, ...], cpu: Cpu) -> Routine:
    moves = math.prod(count for count, _, _ in loops)
    unroll = min(max(math.isqrt(moves) // 4, _LEAST_UNROLLED), _MOST_UNROLLED)

    def write(asm: Assembler) -> None:
        source, target = asm.arguments(False, False)
        asm.kept |= {value: asm.constant(value, "any") for value in move.constants}
        with asm.loop(None, {source: loops[0][1], target: loops[0][2]}):
            write_copy(asm, move, loops[1:], (source, 0), (target, 0), unroll)

    routine = assemble(move.signature, write, cpu)
    assert routine
    return routine

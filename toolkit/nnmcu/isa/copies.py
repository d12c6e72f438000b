"""Routines that move data into the layout that a tile reads."""

import functools
from collections.abc import Sequence
from typing import Literal

from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.encode import Routine

# "interleave" widens four int8 values a, b, c, d to the int16 values a, c, b, d.
Move = Literal["word", "half", "widen", "interleave"]
Level = tuple[int, int, int]  # a count, and the bytes between its items in source and target
_LOAD = {"word": "ldr", "half": "ldrsh", "widen": "ldrsb", "interleave": "ldr"}


def write_copy(
    asm: Assembler,
    move: Move,
    levels: Sequence[Level],
    source: tuple[Pointer, int],
    target: tuple[Pointer, int],
    unroll: int,
) -> None:
    """Thumb-2. Source and target are a pointer and an offset; `unroll` counts loads."""
    (reader, read_at), (writer, write_at) = source, target
    if not levels:
        value = asm.load(reader, read_at, _LOAD[move])
        if move == "interleave":
            asm.store(asm.new("sxtb16", value, bank="low"), writer, write_at)
            asm.store(asm.new("sxtb16", value, "ror #8", bank="low"), writer, write_at + 4)
        else:
            asm.store(value, writer, write_at, "str" if move == "word" else "strh")
        return
    (count, read_step, write_step), inner = levels[0], levels[1:]
    room = unroll
    for inner_count, _, _ in inner:
        room //= inner_count
    body = min(max(room, 1), count)
    if count < 2 * body:
        body = count
    body = next((n for n in range(body, body // 2, -1) if count % n == 0), body)

    def write(indices: range) -> None:
        for n in indices:
            places = (reader, read_at + n * read_step), (writer, write_at + n * write_step)
            write_copy(asm, move, inner, *places, unroll)

    with asm.loop(count // body, {reader: body * read_step, writer: body * write_step}):
        write(range(body))
    write(range(count - count % body, count))


@functools.lru_cache(maxsize=1024)
def copy_routine(move: Move, levels: tuple[Level, ...]) -> Routine:
    """`void copy(source, target, count)`, where the count replaces that of the first level."""

    def write(asm: Assembler) -> None:
        source, target = asm.arguments(False, False)
        with asm.loop(None, {source: levels[0][1], target: levels[0][2]}):
            write_copy(asm, move, levels[1:], (source, 0), (target, 0), 8)

    routine = assemble(write, thumb2=True)
    assert routine
    return routine

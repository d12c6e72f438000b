"""Routines that move data into the layout that a tile reads."""

import functools
from collections.abc import Sequence
from typing import Literal

from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.encode import Routine

# "interleave" widens four int8 values a, b, c, d to the int16 values a, c, b, d; "pair" makes the
# word a + b * 2**16 of two; and "unsign" adds 128 to one.
Move = Literal["word", "half", "widen", "interleave", "pair", "unsign"]
Level = tuple[int, int, int]  # a count, and the bytes between its items in source and target
Place = tuple[Pointer, int]  # and an offset


def _write_move(asm: Assembler, move: Move, source: Place, target: Place) -> None:
    match move:
        case "word":
            asm.store(asm.load(*source), *target)
        case "half" | "widen":
            asm.store(asm.load(*source, "ldrsh" if move == "half" else "ldrsb"), *target, "strh")
        case "interleave":
            word = asm.load(*source)
            asm.store(asm.new("sxtb16", word, bank="low"), *target)
            asm.store(asm.new("sxtb16", word, "ror #8", bank="low"), target[0], target[1] + 4)
        case "pair":
            a, b = (asm.load(source[0], source[1] + n, "ldrsb") for n in (0, 1))
            shifted = (b, "lsl #16") if asm.thumb2 else (asm.update("lsls", b, 16),)
            asm.store(asm.update("adds", a, *shifted), *target)
        case "unsign":
            asm.store(asm.update("adds", asm.load(*source, "ldrb"), 128), *target, "strb")


def write_copy(
    asm: Assembler,
    move: Move,
    levels: Sequence[Level],
    source: Place,
    target: Place,
    unroll: int,
) -> None:
    """`unroll` counts moves."""
    (reader, read_at), (writer, write_at) = source, target
    if not levels:
        _write_move(asm, move, source, target)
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
def copy_routine(move: Move, levels: tuple[Level, ...], thumb2: bool = True) -> Routine:
    """`void copy(source, target, count)`, where the count replaces that of the first level."""

    def write(asm: Assembler) -> None:
        source, target = asm.arguments(False, False)
        with asm.loop(None, {source: levels[0][1], target: levels[0][2]}):
            write_copy(asm, move, levels[1:], (source, 0), (target, 0), 8)

    routine = assemble(write, thumb2)
    assert routine
    return routine

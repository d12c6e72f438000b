"""Winograd's F(4, 3) along a row, on ARMv7E-M: four outputs of three taps from six products.

The fractions of the textbook form are all left to the last step, where a division by three is a
multiplication by its inverse modulo 2**32. So every value is an integer, and the result is exact.
"""

import functools

from nnmcu.isa.assembler import Assembler, assemble
from nnmcu.isa.encode import Routine
from nnmcu.isa.forms import Form
from nnmcu.isa.instructions import Register

OUTPUTS, POINTS = 4, 6
GROUP = 4  # output channels at a time
MOST_TAPS = 16_000  # the last step holds up to 8 times each sum, in 32 bits
_THIRD = pow(3, -1, 1 << 32)

Runs = tuple[tuple[int, int], ...]  # in a row of stored weights: a count of triples, and their taps


def _doubled(asm: Assembler, value: Register, times: int = 1) -> Register:
    for _ in range(times):
        value = asm.new("sadd16", value, value)
    return value


@functools.cache
def input_routine(pixel_bytes: int, gap: int, plane_bytes: int, tile_bytes: int) -> Routine | None:
    """`(row, transformed, tiles)`: from every `gap`th int16 pixel of a padded row, to a pixel in
    each of the six planes of each tile."""

    def write(asm: Assembler) -> None:
        row, planes = asm.arguments(False, False)
        add, sub = (functools.partial(asm.new, name) for name in ("sadd16", "ssub16"))
        tile = {row: OUTPUTS * gap * pixel_bytes, planes: tile_bytes}
        with asm.loop(None, tile), asm.loop(pixel_bytes // 4, {row: 4, planes: 4}):
            d = [asm.load(row, n * gap * pixel_bytes) for n in range(POINTS)]

            def put(point: int, value: Register) -> None:
                asm.store(value, planes, point * plane_bytes)

            even = sub(d[4], d[2])
            put(0, add(_doubled(asm, sub(d[0], d[2]), 2), even))
            put(1, sub(add(d[3], d[4]), _doubled(asm, add(d[1], d[2]), 2)))
            put(2, add(sub(d[4], d[3]), _doubled(asm, sub(d[1], d[2]), 2)))
            odd = _doubled(asm, sub(d[3], d[1]))
            put(3, add(even, odd))
            put(4, sub(even, odd))
            put(5, sub(sub(d[5], d[3]), _doubled(asm, odd)))

    return assemble(write, thumb2=True)


@functools.cache
def weight_routine(runs: Runs, plane_bytes: int) -> Routine | None:
    """`(stored, transformed, rows)`: from a word for each tap of a triple, which holds two inputs
    of two channels, to two words in each of the six planes."""

    def points(asm: Assembler, g: list[Register]) -> list[Register]:
        add, sub = (functools.partial(asm.new, name) for name in ("sadd16", "ssub16"))
        if len(g) == 1:
            return [*g * 5, asm.constant(0)]
        near, far, last = g[0], g[0], g[2] if len(g) == 3 else asm.constant(0)
        if len(g) == 3:
            near, far = add(near, last), add(far, _doubled(asm, last, 2))
        twice = _doubled(asm, g[1])
        return [g[0], add(near, g[1]), sub(near, g[1]), add(far, twice), sub(far, twice), last]

    def write(asm: Assembler) -> None:
        stored, planes = asm.arguments(False, False)
        row = {stored: 4 * sum(n * taps for n, taps in runs), planes: 8 * sum(n for n, _ in runs)}
        source, target = 0, 0
        with asm.loop(None, row):
            for count, taps in runs:
                with asm.loop(count, {stored: 4 * taps, planes: 8}):
                    words = [asm.load(stored, source + 4 * tap) for tap in range(taps)]
                    for channel, turn in enumerate(((), ("ror #8",))):
                        g = [asm.new("sxtb16", word, *turn) for word in words]
                        for point, value in enumerate(points(asm, g)):
                            asm.store(value, planes, target + point * plane_bytes + 4 * channel)
                source, target = source + 4 * taps * count, target + 8 * count

    return assemble(write, thumb2=True)


@functools.cache
def output_routine(
    width: int, pixel_bytes: int, form: Form, columns: tuple[str, ...]
) -> Routine | None:
    """`(sums, out, constants, rows)`: one channel's outputs from its [row, tile, point, GROUP]."""
    tile_bytes = 4 * POINTS * GROUP
    whole, rest = divmod(width, OUTPUTS)

    def write(asm: Assembler) -> None:
        sums, out, constants = asm.arguments(False, False, True)
        third = asm.new("movw", _THIRD & 0xFFFF)
        asm.emit("movt", (third,), _THIRD >> 16)

        def load(name: str) -> Register:
            return asm.load(constants, 4 * columns.index(name))

        kept = {name: load(name) for name in columns} if asm.comfort == 2 else {}

        def tile(index: int, count: int) -> None:
            def m(point: int) -> Register:
                return asm.load(sums, index * tile_bytes + 4 * GROUP * point)

            def thirds(a: Register, b: Register) -> list[Register]:
                return [asm.new("mul", asm.new(name, a, b), third) for name in ("add", "sub")]

            (near_sum, near_gap), (far_sum, far_gap) = thirds(m(1), m(2)), thirds(m(3), m(4))
            first = asm.new("sub", asm.new("add", far_sum, m(0), "lsl #1"), near_sum, "lsl #2")
            scaled = [(first, 3), (asm.new("sub", far_sum, near_sum), 1)]
            last = asm.new("rsb", near_gap, asm.new("add", far_gap, m(5)), "lsl #1")
            scaled.insert(1, (asm.new("sub", far_gap, near_gap, "lsl #1"), 2))
            column = kept.__getitem__ if kept else functools.cache(load)
            for n, (value, low) in enumerate([*scaled, (last, 1)][:count]):
                biased = form.bias(asm, column, [value], low)
                (value,) = form.finish(asm, column, biased)
                asm.store(value, out, (index * OUTPUTS + n) * pixel_bytes, form.store[0])

        with asm.loop(None, {sums: (whole + bool(rest)) * tile_bytes, out: width * pixel_bytes}):
            if whole:
                with asm.loop(whole, {sums: tile_bytes, out: OUTPUTS * pixel_bytes}):
                    tile(0, OUTPUTS)
            if rest:
                tile(whole, rest)

    return assemble(write, thumb2=True)

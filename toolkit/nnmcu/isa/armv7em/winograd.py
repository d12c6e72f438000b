"""Winograd's F(4, 3) with the DSP extension: four outputs of three taps from six products.

The fractions of the textbook form are all left to the last step, where a division by three is a
multiplication by its inverse modulo 2**32. So every value is an integer, and the result is exact.
"""

import functools
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa.armv7em.matrix import Dual, Wide, widen
from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.assembler import Assembler, Residency, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import Epilogue, OutputStage, WeightedLayer
from nnmcu.isa.microkernels import Winograd, WinogradRuns
from nnmcu.isa.routine import Routine

_GROUP, _OUTPUTS, _POINTS = Winograd.GROUP, Winograd.OUTPUTS, Winograd.POINTS
_THIRD = pow(3, -1, 1 << 32)


@dataclass(frozen=True)
class IntegerWinograd:
    """The `WinogradMicrokernels` for int8 layers. Every transform works on two int16 at once."""

    products: Wide

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return DspStage.epilogue(layer)

    def pack(self, weights: Array) -> Array:
        packed = Dual(self.products.layout, self.products.cpu).pack(weights)
        return np.frombuffer(packed.tobytes(), np.uint32)

    def inputs(self, pixel_bytes: int, gap: int, plane_bytes: int, step: int) -> Routine | None:
        return _inputs(pixel_bytes, gap, plane_bytes, step, self.products.cpu)

    def weights(self, runs: WinogradRuns, plane_bytes: int) -> Routine | None:
        return _weights(runs, plane_bytes, self.products.cpu)

    def outputs(self, width: int, pixel_bytes: int, epilogue: Epilogue) -> Routine | None:
        names = tuple(epilogue.constants)
        return _outputs(width, pixel_bytes, epilogue.stage, names, self.products.cpu)


def _doubled(asm: Assembler, value: Register, times: int = 1) -> Register:
    for _ in range(times):
        value = asm.new("sadd16", value, value)
    return value


@functools.cache
def _inputs(
    pixel_bytes: int, gap: int, plane_bytes: int, tile_bytes: int, cpu: Cpu
) -> Routine | None:
    def write(asm: Assembler) -> None:
        row, planes = asm.arguments(False, False)
        add, sub = (functools.partial(asm.new, name) for name in ("sadd16", "ssub16"))
        tile = {row: _OUTPUTS * gap * pixel_bytes, planes: tile_bytes}
        with asm.loop(None, tile), asm.loop(pixel_bytes // 4, {row: 4, planes: 4}):
            d = [asm.load(row, n * gap * pixel_bytes) for n in range(_POINTS)]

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

    return assemble(Winograd.INPUTS, write, cpu)


@functools.cache
def _weights(runs: WinogradRuns, plane_bytes: int, cpu: Cpu) -> Routine | None:
    """From a word for each tap of a triple, which holds two inputs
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
                    for channel in (0, 1):
                        g = [widen(asm, word, odd=channel == 1) for word in words]
                        for point, value in enumerate(points(asm, g)):
                            asm.store(value, planes, target + point * plane_bytes + 4 * channel)
                source, target = source + 4 * taps * count, target + 8 * count

    return assemble(Winograd.WEIGHTS, write, cpu)


@functools.cache
def _outputs(
    width: int, pixel_bytes: int, stage: OutputStage, names: tuple[str, ...], cpu: Cpu
) -> Routine | None:
    tile_bytes = 4 * _POINTS * _GROUP
    whole, rest = divmod(width, _OUTPUTS)

    def write(asm: Assembler) -> None:
        sums, out, constants = asm.arguments(False, False, True)
        third = asm.constant(_THIRD, "any")

        def load(name: str) -> Register:
            return asm.load(constants, 4 * names.index(name))

        kept = {name: load(name) for name in names} if asm.residency == Residency.ALL else {}

        def tile(index: int, count: int) -> None:
            def m(point: int) -> Register:
                return asm.load(sums, index * tile_bytes + 4 * _GROUP * point)

            def thirds(a: Register, b: Register) -> list[Register]:
                return [asm.new("mul", asm.new(name, a, b), third) for name in ("add", "sub")]

            (near_sum, near_gap), (far_sum, far_gap) = thirds(m(1), m(2)), thirds(m(3), m(4))
            first = asm.new(
                "sub", asm.new("add", far_sum, m(0), Shift("lsl", 1)), near_sum, Shift("lsl", 2)
            )
            scaled = [(first, 3), (asm.new("sub", far_sum, near_sum), 1)]
            last = asm.new("rsb", near_gap, asm.new("add", far_gap, m(5)), Shift("lsl", 1))
            scaled.insert(1, (asm.new("sub", far_gap, near_gap, Shift("lsl", 1)), 2))
            fetch = kept.__getitem__ if kept else functools.cache(load)
            for n, (value, raised) in enumerate([*scaled, (last, 1)][:count]):
                biased = stage.bias(asm, fetch, [value], raised)
                (value,) = stage.finish(asm, fetch, biased)
                asm.store(value, out, (index * _OUTPUTS + n) * pixel_bytes, stage.store)

        with asm.loop(None, {sums: (whole + bool(rest)) * tile_bytes, out: width * pixel_bytes}):
            if whole:
                with asm.loop(whole, {sums: tile_bytes, out: _OUTPUTS * pixel_bytes}):
                    tile(0, _OUTPUTS)
            if rest:
                tile(whole, rest)

    return assemble(Winograd.SUMS, write, cpu)

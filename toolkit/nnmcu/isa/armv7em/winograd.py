"""Winograd's transforms for int8 layers, with the DSP extension.

Inputs and weights are transformed two int16 at a time. Sums are taken modulo 2**32, where a
division by three is a multiplication by its inverse.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa import winograd
from nnmcu.isa.armv7em.matrix import Dual, Wide, widen
from nnmcu.isa.armv7em.output import DspStage
from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register, Shift
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.nibbles import spare_bits
from nnmcu.isa.routine import Routine, Signature
from nnmcu.isa.winograd import Walk, input_points, outputs_of, weight_points

_WORD = 1 << 32
_FACTORS = (-4, 1, 6, 24)  # by which `outputs_of` multiplies its unit
_RAISED_BITS = 3  # what is left of the factor 24 for each axis, once the 3 is divided out

# Given the words that one place holds, it makes lists of results that lie a word apart.
_Transform = Callable[[list[Register]], Iterable[Iterable[Register]]]


@dataclass(frozen=True)
class IntegerWinograd:
    """The `WinogradMicrokernels` for int8 layers."""

    products: Wide

    def epilogue(self, layer: WeightedLayer, axes: int) -> Epilogue | None:
        return DspStage.epilogue(layer) if spare_bits(layer) >= _RAISED_BITS * axes else None

    def pack(self, weights: Array) -> Array:
        packed = Dual(self.products.layout, self.products.cpu).pack(weights)
        return np.frombuffer(packed.tobytes(), np.uint32)

    def inputs(self, walk: Walk) -> Routine:
        return _inputs(walk, self.products.cpu)

    def weights(self, walk: Walk, is_stored: bool) -> Routine:
        return _weights(walk, is_stored, self.products.cpu)

    def sums(self, walk: Walk) -> Routine:
        return _sums(walk, self.products.cpu)

    def outputs(self, walk: Walk, rest: int, epilogue: Epilogue, axes: int) -> Routine:
        names = tuple(epilogue.constants)
        return _outputs(walk, rest, epilogue.stage, names, axes, self.products.cpu)


@dataclass(frozen=True)
class _Halves:
    """Arithmetic on both halves of a word. They have no shift, so it multiplies by adding."""

    asm: Assembler

    def add(self, a: Register, b: Register) -> Register:
        return self.asm.new("sadd16", a, b)

    def sub(self, a: Register, b: Register) -> Register:
        return self.asm.new("ssub16", a, b)

    def times(self, a: Register, factor: float) -> Register:
        if factor == 1:
            return a
        if factor % 2:
            return self.add(a, self.times(a, factor - 1))
        half = self.times(a, factor // 2)
        return self.add(half, half)

    def add_times(self, a: Register, b: Register, factor: float) -> Register:
        return self.add(a, self.times(b, factor))


class _Words:
    """Arithmetic on whole words. It first brings the `kept` factors to registers."""

    def __init__(self, asm: Assembler, kept: Iterable[int]) -> None:
        self.asm = asm
        self.kept = {factor: asm.constant(factor % _WORD, "any") for factor in kept}

    def _factor(self, factor: float) -> Register:
        return self.kept.get(int(factor)) or self.asm.constant(int(factor) % _WORD, "any")

    def add(self, a: Register, b: Register) -> Register:
        return self.asm.new("add", a, b)

    def sub(self, a: Register, b: Register) -> Register:
        return self.asm.new("sub", a, b)

    def times(self, a: Register, factor: float) -> Register:
        return a if factor == 1 else self.asm.new("mul", a, self._factor(factor))

    def add_times(self, a: Register, b: Register, factor: float) -> Register:
        if int(factor).bit_count() > 1:
            return self.asm.new("mla", b, self._factor(factor), a)
        return self.asm.new("add", a, b, Shift("lsl", int(factor).bit_length() - 1))


def _assemble(signature: Signature, write: Callable[[Assembler], None], cpu: Cpu) -> Routine:
    routine = assemble(signature, write, cpu)
    assert routine, "every transform fits the registers, once its counters are spilled"
    return routine


def _write_walk(asm: Assembler, walk: Walk, most_unrolled: int, transform: _Transform) -> None:
    source, target = asm.pointers
    *outer, (count, read_step, write_step) = walk.loops
    body = max(n for n in range(1, most_unrolled + 1) if count % n == 0)
    with ExitStack() as loops:
        for level, (n, read, write) in enumerate(outer):
            loops.enter_context(asm.loop(n if level else None, {source: read, target: write}))
        with asm.loop(count // body, {source: body * read_step, target: body * write_step}):
            for n in range(body):
                words = [asm.load(source, n * read_step + at) for at in walk.reads]
                for word, results in enumerate(transform(words)):
                    _store(asm, results, target, n * write_step + 4 * word, walk)


def _store(
    asm: Assembler, results: Iterable[Register], target: Pointer, start: int, walk: Walk
) -> None:
    for at, result in zip(walk.writes, results, strict=True):
        if at is not None:
            asm.store(result, target, start + at)


@functools.lru_cache(maxsize=1024)
def _inputs(walk: Walk, cpu: Cpu) -> Routine:
    def write(asm: Assembler) -> None:
        asm.arguments(False, False)
        _write_walk(asm, walk, 4, lambda words: [input_points(_Halves(asm), words)])

    return _assemble(winograd.INPUTS, write, cpu)


@functools.lru_cache(maxsize=1024)
def _weights(walk: Walk, is_stored: bool, cpu: Cpu) -> Routine:
    """A stored word holds two inputs' weights for each of two channels."""

    def write(asm: Assembler) -> None:
        def transform(words: list[Register]) -> Iterable[Iterable[Register]]:
            if not is_stored:
                yield weight_points(_Halves(asm), words)
                return
            for odd in (False, True):
                yield weight_points(_Halves(asm), [widen(asm, word, odd) for word in words])

        asm.arguments(False, False)
        _write_walk(asm, walk, 2 if is_stored else 4, transform)

    return _assemble(winograd.WEIGHTS, write, cpu)


@functools.lru_cache(maxsize=256)
def _sums(walk: Walk, cpu: Cpu) -> Routine:
    def write(asm: Assembler) -> None:
        asm.arguments(False, False)
        arithmetic = _Words(asm, (-4, 6, 24))
        _write_walk(asm, walk, 4, lambda m: [outputs_of(arithmetic, m.__getitem__, len(m), 1)])

    return _assemble(winograd.SUMS, write, cpu)


@functools.lru_cache(maxsize=1024)
def _outputs(
    walk: Walk, rest: int, stage: DspStage, names: tuple[str, ...], axes: int, cpu: Cpu
) -> Routine:
    (_, sums_row, out_row), (whole, sums_tile, out_tile) = walk.loops
    # The multiplications that divide by three also do the epilogue's shift.
    raised = max(_RAISED_BITS * axes, stage.formula.left or 0)
    unit = pow(3, -axes, _WORD) << raised - _RAISED_BITS * axes

    def write(factors: tuple[int, ...], keeps_constants: bool, asm: Assembler) -> None:
        sums, out, constants = asm.arguments(False, False, True)
        arithmetic = _Words(asm, (n * unit for n in factors))

        def load(name: str) -> Register:
            return asm.load(constants, 4 * names.index(name))

        fetch = {name: load(name) for name in names}.__getitem__ if keeps_constants else load

        def tile(index: int, count: int) -> None:
            def load_sum(point: int) -> Register:
                return asm.load(sums, index * sums_tile + walk.reads[point])

            values = outputs_of(arithmetic, load_sum, len(walk.reads), unit)
            for at, value in zip(walk.writes[:count], values, strict=False):
                assert at is not None
                (value,) = stage.finish(asm, fetch, stage.bias(asm, fetch, [value], raised))
                asm.store(value, out, index * out_tile + at, stage.store)

        with asm.loop(None, {sums: sums_row, out: out_row}):
            if whole:
                with asm.loop(whole, {sums: sums_tile, out: out_tile}):
                    tile(0, winograd.OUTPUTS)
            if rest:
                tile(whole, rest)

    # If registers are short, the epilogue's constants come before the factors that are used once.
    for factors in (_FACTORS, _FACTORS[:2]):
        if routine := assemble(winograd.FINISH, functools.partial(write, factors, True), cpu):
            return routine
    return _assemble(winograd.FINISH, functools.partial(write, _FACTORS[:2], False), cpu)

"""Small Fourier transforms as straight-line arithmetic.

A butterfly is described once, here. The integer reference runs that description in numpy, and the
kernels print it as C or assembly, so all of them round alike.

Butterflies are derived, not typed in: a plain recursive transform runs on symbols, while zeros
vanish, signs move into the additions, and equal expressions are shared. That alone turns the
complex transform into the cheaper one for real inputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Kind = Literal["load", "add", "sub", "neg", "half", "scale", "twiddle", "square", "root"]
Side = Literal["low", "high"]
Slot = tuple[Side, int]  # one of the butterfly's two pointers, and a count of spans from it


@dataclass(frozen=True, eq=False)
class Step:
    """One operation, which is also the value that it gives.

    "scale" multiplies by `factor`, from 0 to 1. "twiddle" multiplies by entry `index` of the
    butterfly's twiddle factors. On integers that also halves the value, which keeps it within 32
    bits, so the values that need no twiddle factor get a "half". On floats neither halves.
    """

    kind: Kind
    operands: tuple[Step, ...] = ()
    slot: Slot = ("low", 0)  # of a load
    factor: float = 0.0
    index: int = 0


@dataclass(frozen=True)
class Butterfly:
    """Steps in an order in which they can run, loads first, and the value for each slot."""

    steps: tuple[Step, ...]
    stores: dict[Slot, Step]


@dataclass(frozen=True)
class _Term:
    """A step's value with a sign. Zero has no step."""

    step: Step | None = None
    negative: bool = False

    def __neg__(self) -> _Term:
        return _Term(self.step, not self.negative)


_Complex = tuple[_Term, _Term]
_ZERO = _Term()


@functools.cache
def leaf(radix: int) -> Butterfly:
    """The transform of `radix` real samples."""
    symbols = _Symbols()
    spectrum = symbols.transform([(symbols.load("low", n), _ZERO) for n in range(radix)])
    for q, value in enumerate(spectrum[: radix // 2 + 1]):
        symbols.store(value, ("low", q), ("low", -q % radix), None)
    return symbols.butterfly()


@functools.cache
def inner(radix: int, power: int | None = None) -> Butterfly:
    """Joins bin k of `radix` spectra, for a k strictly between 0 and half their length.

    Each has its real part at "low" and its imaginary part at "high". Twiddle factors 2 * (n - 1)
    and the next are the cosine and sine for spectrum n. With `power`, each resulting bin is
    stored only as its magnitude to that power, where its real part would be.
    """
    symbols = _Symbols()
    inputs = [(symbols.load("low", n), symbols.load("high", n)) for n in range(radix)]
    turned = [(symbols.half(inputs[0][0]), symbols.half(inputs[0][1]))]
    turned += [symbols.twiddled(value, 2 * n) for n, value in enumerate(inputs[1:])]
    for q, (real, imaginary) in enumerate(symbols.transform(turned)):
        if 2 * q < radix:
            symbols.store((real, imaginary), ("low", q), ("high", radix - 1 - q), power)
        else:  # the mirror image of a bin in the lower half
            symbols.store((real, -imaginary), ("high", radix - 1 - q), ("low", q), power)
    return symbols.butterfly()


@functools.cache
def edge(radix: int, even: bool, power: int | None = None) -> Butterfly:
    """Joins the bins that are real: bin 0 at "low" and, of `even` spectra, the last at "high"."""
    symbols = _Symbols()
    first = [(symbols.half(symbols.load("low", n)), _ZERO) for n in range(radix)]
    last = [(symbols.half(symbols.load("high", n)), _ZERO) for n in range(radix if even else 0)]
    for q, value in enumerate(symbols.transform(first)[: radix // 2 + 1]):
        symbols.store(value, ("low", q), ("low", -q % radix), power)
    if even:
        turned = [symbols.turned(value, n / (2 * radix)) for n, value in enumerate(last)]
        for q, value in enumerate(symbols.transform(turned)[: (radix + 1) // 2]):
            symbols.store(value, ("high", q), ("high", radix - 1 - q), power)
    return symbols.butterfly()


def smallest_factor(number: int) -> int:
    return next((n for n in range(2, math.isqrt(number) + 1) if number % n == 0), number)


class _Symbols:
    """Arithmetic that records its steps, and makes each only once."""

    def __init__(self) -> None:
        self.steps: dict[tuple[object, ...], Step] = {}
        self.stores: dict[Slot, Step] = {}

    def butterfly(self) -> Butterfly:
        needed = set(self.stores.values())
        for step in reversed(self.steps.values()):
            if step in needed:
                needed.update(step.operands)
        return Butterfly(tuple(step for step in self.steps.values() if step in needed), self.stores)

    def step(self, kind: Kind, *operands: Step, factor: float = 0.0, index: int = 0) -> Step:
        key = (kind, *operands, round(factor, 12), index)
        return self.steps.setdefault(key, Step(kind, operands, factor=factor, index=index))

    def load(self, side: Side, number: int) -> _Term:
        return _Term(self.steps.setdefault((side, number), Step("load", slot=(side, number))))

    def store(self, value: _Complex, real: Slot, imaginary: Slot, power: int | None) -> None:
        """A bin whose two slots are one and the same has no imaginary part."""
        parts = dict(zip((real, imaginary), value, strict=True))
        if real == imaginary:
            parts = {real: value[0]}
        if power:
            squares = [_Term(self.step("square", self.signless(each))) for each in parts.values()]
            total = self.signless(functools.reduce(self.add, squares))
            self.stores[real] = total if power == 2 else self.step("root", total)
            return
        for slot, term in parts.items():
            step = self.signless(term)
            if term.negative and step.kind == "sub":
                step = self.step("sub", *step.operands[::-1])
            elif term.negative:
                step = self.step("neg", step)
            self.stores[slot] = step

    @staticmethod
    def signless(term: _Term) -> Step:
        assert term.step
        return term.step

    def add(self, a: _Term, b: _Term) -> _Term:
        if a.step is None or b.step is None:
            return b if a.step is None else a
        if a.negative == b.negative:
            known = self.steps.get(("add", b.step, a.step, 0.0, 0))
            return _Term(known or self.step("add", a.step, b.step), a.negative)
        plus, minus = (b.step, a.step) if a.negative else (a.step, b.step)
        if known := self.steps.get(("sub", minus, plus, 0.0, 0)):
            return -_Term(known)
        return _Term(self.step("sub", plus, minus))

    def half(self, a: _Term) -> _Term:
        return _Term(self.step("half", self.signless(a)), a.negative)

    def scale(self, a: _Term, factor: float) -> _Term:
        if a.step is None or abs(factor) < 1e-9:
            return _ZERO
        step = a.step if abs(factor) > 1 - 1e-9 else self.step("scale", a.step, factor=abs(factor))
        return _Term(step, a.negative != (factor < 0))

    def twiddled(self, value: _Complex, index: int) -> _Complex:
        """Times cos - i sin, which are entry `index` of the twiddle factors and the next."""

        def times(term: _Term, entry: int) -> _Term:
            return _Term(self.step("twiddle", self.signless(term), index=entry), term.negative)

        a, b = value
        real = self.add(times(a, index), times(b, index + 1))
        return real, self.add(times(b, index), -times(a, index + 1))

    def turned(self, value: _Complex, turns: float) -> _Complex:
        """Times exp(-2 pi i turns)."""
        (a, b), cos, sin = value, math.cos(math.tau * turns), math.sin(math.tau * turns)
        if math.isclose(abs(cos), abs(sin)):  # the two products share their factor
            ratio = sin / cos
            real, imaginary = self.add(a, self.scale(b, ratio)), self.add(b, self.scale(a, -ratio))
            return self.scale(real, cos), self.scale(imaginary, cos)
        real = self.add(self.scale(a, cos), self.scale(b, sin))
        return real, self.add(self.scale(b, cos), self.scale(a, -sin))

    def transform(self, values: Sequence[_Complex]) -> list[_Complex]:
        """Cooley and Tukey's decimation in time, down to prime lengths."""
        count, radix = len(values), smallest_factor(len(values))
        if radix == count:
            return self.prime_transform(values)
        parts = [self.transform(values[n::radix]) for n in range(radix)]
        columns = [
            self.prime_transform(
                [self.turned(part[k], n * k / count) for n, part in enumerate(parts)]
            )
            for k in range(count // radix)
        ]
        return [column[q] for q in range(radix) for column in columns]

    def prime_transform(self, values: Sequence[_Complex]) -> list[_Complex]:
        count, first = len(values), values[0]
        if count == 2:
            return [self.sum(first, values[1]), self.sum(first, values[1], -1)]
        pairs = [(values[n], values[count - n]) for n in range(1, (count + 1) // 2)]
        sums, differences = (
            [self.sum(a, b) for a, b in pairs],
            [self.sum(a, b, -1) for a, b in pairs],
        )
        results = [functools.reduce(self.sum, sums, first)] * count
        for k in range(1, (count + 1) // 2):
            even, odd = first, (_ZERO, _ZERO)
            for n, (total, difference) in enumerate(zip(sums, differences, strict=True), 1):
                even = self.sum(even, total, math.cos(math.tau * n * k / count))
                odd = self.sum(odd, difference, math.sin(math.tau * n * k / count))
            quarter_turned = (odd[1], -odd[0])
            results[k] = self.sum(even, quarter_turned)
            results[count - k] = self.sum(even, quarter_turned, -1)
        return results

    def sum(self, a: _Complex, b: _Complex, factor: float = 1) -> _Complex:
        """a + factor * b"""
        return self.add(a[0], self.scale(b[0], factor)), self.add(a[1], self.scale(b[1], factor))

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

Kind = Literal[
    "load",
    "factor",
    "constant",
    "add",
    "sub",
    "neg",
    "half",
    "scale",
    "window",
    "twiddle",
    "product",
    "root",
]
Side = Literal["low", "high"]
Slot = tuple[Side, int]  # one of the butterfly's two pointers, and a count of spans from it


@dataclass(frozen=True, eq=False)
class Step:
    """One operation, which is also the value that it gives.

    "factor" is entry `index` of the butterfly's table, and "constant" is `number`. "scale"
    multiplies by `number`, from 0 to 1. "window" and "twiddle" multiply a value by a factor. On
    integers a twiddle also halves the value, which keeps it within 32 bits, so the values that
    need none get a "half". On floats neither halves. "product" and "root" are for floats only.
    """

    kind: Kind
    operands: tuple[Step, ...] = ()
    slot: Slot = ("low", 0)  # of a load
    number: float = 0.0
    index: int = 0


@dataclass(frozen=True, eq=False)
class Butterfly:
    """Steps in an order in which they can run, and the value for each slot."""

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
def leaf(radix: int, pair_sum: float | None = None) -> Butterfly:
    """The transform of `radix` real samples, which it loads from "high", times their window.

    With `pair_sum`, the table has only the first half of the window. Each later weight is that
    number less the weight half a frame earlier, as it is for the Hann and Hamming windows.
    """
    symbols = _Symbols()
    stored = radix if pair_sum is None else radix // 2
    samples = [(_ZERO, _ZERO)] * radix
    for n in range(stored):
        weights = {n: symbols.factor(n)}
        if pair_sum is not None:
            total = _Term(symbols.step("constant", number=pair_sum))
            weights[n + stored] = symbols.add(total, -weights[n])
        for place, weight in weights.items():
            samples[place] = symbols.times("window", symbols.load("high", place), weight), _ZERO
    spectrum = symbols.transform(samples)
    for q, value in enumerate(spectrum[: radix // 2 + 1]):
        symbols.store(value, ("low", q), ("low", -q % radix), None)
    return symbols.butterfly()


@dataclass(frozen=True)
class Twiddles:
    """Which twiddle factors an inner butterfly uses, as multiples of its bin's angle."""

    # Spectrum n turns by n - radix // 2 multiples and not by n, so there are half as many factors.
    # That changes the results' phases, and so suits only an FFT that is wanted for its magnitudes.
    centred: bool = False
    derived: bool = False  # in float: only the first is read, and the others are computed from it

    def multiples(self, radix: int) -> range:
        return range(-(radix // 2), (radix + 1) // 2) if self.centred else range(radix)

    def tabled(self, radix: int) -> range:
        """The multiples whose cosine and sine the table holds."""
        return range(1, 2 if self.derived else max(map(abs, self.multiples(radix))) + 1)


@functools.cache
def inner(radix: int, twiddles: Twiddles, power: int | None = None) -> Butterfly:
    """Joins bin k of `radix` spectra, for a k strictly between 0 and half their length.

    Each has its real part at "low" and its imaginary part at "high". With `power`, each resulting
    bin is stored only as its magnitude to that power, where its real part would be.
    """
    symbols, multiples = _Symbols(), twiddles.multiples(radix)
    factors = [
        (symbols.factor(2 * n - 2), symbols.factor(2 * n - 1)) for n in twiddles.tabled(radix)
    ]
    while len(factors) < max(map(abs, multiples)):
        factors.append(symbols.next_twiddle(factors))
    turned = []
    for n, multiple in enumerate(multiples):
        real, imaginary = symbols.load("low", n), symbols.load("high", n)
        if multiple:
            cos, sin = factors[abs(multiple) - 1]
            turned.append(symbols.twiddled((real, imaginary), (cos, sin if multiple > 0 else -sin)))
        else:
            turned.append((symbols.half(real), symbols.half(imaginary)))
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

    def step(self, kind: Kind, *operands: Step, number: float = 0.0, index: int = 0) -> Step:
        key = (kind, *operands, round(number, 12), index)
        return self.steps.setdefault(key, Step(kind, operands, number=number, index=index))

    def load(self, side: Side, number: int) -> _Term:
        return _Term(self.steps.setdefault((side, number), Step("load", slot=(side, number))))

    def store(self, value: _Complex, real: Slot, imaginary: Slot, power: int | None) -> None:
        """A bin whose two slots are one and the same has no imaginary part."""
        parts = dict(zip((real, imaginary), value, strict=True))
        if real == imaginary:
            parts = {real: value[0]}
        if power:
            squares = [self.times("product", each, each) for each in parts.values()]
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
        step = a.step if abs(factor) > 1 - 1e-9 else self.step("scale", a.step, number=abs(factor))
        return _Term(step, a.negative != (factor < 0))

    def factor(self, index: int) -> _Term:
        return _Term(self.step("factor", index=index))

    def times(self, kind: Kind, a: _Term, b: _Term) -> _Term:
        return _Term(self.step(kind, self.signless(a), self.signless(b)), a.negative != b.negative)

    def twiddled(self, value: _Complex, twiddle: _Complex) -> _Complex:
        """Times cos - i sin."""
        (a, b), (cos, sin) = value, twiddle
        real = self.add(self.times("twiddle", a, cos), self.times("twiddle", b, sin))
        return real, self.add(self.times("twiddle", b, cos), -self.times("twiddle", a, sin))

    def next_twiddle(self, known: Sequence[_Complex]) -> _Complex:
        """Chebyshev's recurrence: twice the first cosine times the last, less the one before."""
        one = _Term(self.step("constant", number=1.0)), _ZERO
        twice, (before, last) = self.add(known[0][0], known[0][0]), [one, *known][-2:]
        cos, sin = (
            self.add(self.times("product", twice, a), -b) for a, b in zip(last, before, strict=True)
        )
        return cos, sin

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

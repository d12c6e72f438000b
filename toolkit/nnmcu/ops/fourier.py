"""The FFT of a real frame of any length: its stages, and its exact arithmetic on integers.

The transform is a mixed-radix decimation in time that works on real values throughout. Leaves
transform every so-many-th sample of the windowed frame. Each later stage joins `radix` spectra
into one, in place. A spectrum of length n is held in n values: bin k has its real part at k and
its imaginary part at n - k.

On integers, values have 32 bits and factors 16, so that a product is one instruction on a core
with the DSP extension and two 32-bit multiplications on any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.fixed import Ints, ints, round_away
from nnmcu.ir.graph import Array
from nnmcu.ops import butterflies
from nnmcu.ops.butterflies import Butterfly, Slot, Step, Twiddles, smallest_factor

_LARGEST_PRIME_RADIX = 7  # a prime's butterfly grows as its square


@dataclass(frozen=True)
class Stage:
    """Joins `radix` spectra of length `span`, and does so `groups` times."""

    radix: int
    span: int
    groups: int

    @property
    def inner_count(self) -> int:
        """The butterflies of a group besides the edge: bins 1 to this of the spectra."""
        return (self.span - 1) // 2

    def table(self, twiddles: Twiddles) -> Array:
        """The table of each inner butterfly."""
        spectra = twiddles.tabled(self.radix)
        turns = np.outer(np.arange(1, self.inner_count + 1), spectra)
        angles = math.tau * turns / (self.radix * self.span)
        return np.stack([np.cos(angles), np.sin(angles)], -1).reshape(-1, 2 * len(spectra))


@dataclass(frozen=True)
class Fft:
    """How a length is split into leaves and stages."""

    leaf: int  # the length of a leaf
    radices: tuple[int, ...]  # of the stages

    @staticmethod
    def of(length: int, widest_radix: int) -> Fft:
        """`widest_radix` is 4 or 8, as registers allow. Large prime factors go into the leaves."""
        primes, rest = [], length
        while rest > 1:
            primes.append(smallest_factor(rest))
            rest //= primes[-1]
        leaf = math.prod(p for p in primes if p > _LARGEST_PRIME_RADIX)
        radices, twos = [p for p in primes if 2 < p <= _LARGEST_PRIME_RADIX], primes.count(2)
        if leaf == 1:  # leaves need no twiddle factors, so they are as long as they can be
            bits = min(twos, 3 if twos == 5 or widest_radix == 4 else 4)  # 32 is best as 8 by 4
            leaf, twos = 1 << bits, twos - bits
            if radices and leaf * radices[0] <= 2 * widest_radix:
                leaf *= radices.pop(0)
        while twos:
            bits = 3 if widest_radix == 8 and twos >= 3 and twos != 4 else min(twos, 2)
            radices.append(1 << bits)
            twos -= bits
        return Fft(leaf, tuple(radices))

    @property
    def leaves(self) -> int:
        """Their number, which is also the distance between the samples of one."""
        return math.prod(self.radices)

    @property
    def length(self) -> int:
        return self.leaf * self.leaves

    @property
    def has_long_leaves(self) -> bool:
        """Those have no butterfly: each of their bins is a sum over all their samples."""
        return smallest_factor(self.leaf) > _LARGEST_PRIME_RADIX

    @property
    def leaf_samples(self) -> Ints:
        """The positions in the frame that each leaf reads, in the order of the leaves' results."""
        starts = np.arange(self.leaves).reshape(self.radices).T.reshape(-1, 1)
        return ints(starts + np.arange(self.leaf) * self.leaves)

    @property
    def leaf_factors(self) -> Array:
        """For long leaves: the cosine and the negated sine of each step around the circle."""
        angles = math.tau * np.arange(self.leaf) / self.leaf
        return np.stack([np.cos(angles), -np.sin(angles)], -1)

    @property
    def halvings(self) -> int:
        """How often the integer transform halves its values."""
        return len(self.radices) + self.has_long_leaves

    def stages(self) -> Iterator[Stage]:
        span = self.leaf
        for radix in self.radices:
            yield Stage(radix, span, self.length // (span * radix))
            span *= radix

    def integer(self, frames: Ints) -> tuple[Ints, Ints]:
        """The real and imaginary parts of each row's spectrum, halved `halvings` times."""
        values = self._leaves(frames[..., self.leaf_samples])
        for stage in self.stages():
            values = values.reshape(*frames.shape[:-1], stage.groups, stage.radix, stage.span)
            _join(values, stage)
        values = values.reshape(frames.shape)
        bins = np.arange(self.length // 2 + 1)
        return values[..., bins], values[..., -bins] * (2 * bins % self.length > 0)

    def _leaves(self, samples: Ints) -> Ints:
        results = np.empty_like(samples)
        if not self.has_long_leaves:
            stores = _run(butterflies.leaf(self.leaf), {"high": np.moveaxis(samples, -1, 0)})
            for (_, position), value in stores.items():
                results[..., position] = value
            return results
        cosines, sines = q15(self.leaf_factors).T
        later = np.arange(1, self.leaf // 2 + 1)  # each is paired with its mirror image
        sums, gaps = (samples[..., later] + sign * samples[..., -later] for sign in (1, -1))
        for k in range(self.leaf // 2 + 1):
            steps = k * later % self.leaf
            results[..., -k] = high_16(gaps, sines[steps]).sum(-1)
            results[..., k] = high_16(sums, cosines[steps]).sum(-1) + (samples[..., 0] >> 1)
        return results


def q15(factors: Array) -> Ints:
    return ints(np.minimum(round_away(factors * 32768), 32767))


def high_16(values: Ints, factors: Ints | int) -> Ints:
    """The product of a 32-bit value and a 16-bit factor, less its low 16 bits."""
    return ints(values * factors >> 16)


def split_factor(factor: float) -> tuple[bool, int]:
    """x * factor is high_16(x, number), plus x itself if the first result says so."""
    number = round(factor * 65536)
    return (True, number - 65536) if number > 32767 else (False, number)


def _join(values: Ints, stage: Stage) -> None:
    """One stage in place, on values whose last axes are the radix and the span."""
    bins = np.arange(1, stage.inner_count + 1)
    edge = butterflies.edge(stage.radix, stage.span % 2 == 0)
    for butterfly, positions in (
        (edge, {"low": np.array([0]), "high": np.array([stage.span // 2])}),
        (butterflies.inner(stage.radix, Twiddles()), {"low": bins, "high": stage.span - bins}),
    ):
        sides = {
            side: np.moveaxis(values[..., places], -2, 0) for side, places in positions.items()
        }
        for (side, spectrum), value in _run(butterfly, sides, q15(stage.table(Twiddles()))).items():
            values[..., spectrum, positions[side]] = value


def _run(
    butterfly: Butterfly, sides: Mapping[str, Ints], twiddles: Ints | None = None
) -> dict[Slot, Ints]:
    known: dict[Step, Ints] = {}
    for step in butterfly.steps:
        match step.kind, [known[each] for each in step.operands]:
            case "load", []:
                known[step] = sides[step.slot[0]][step.slot[1]]
            case "add", [a, b]:
                known[step] = a + b
            case "sub", [a, b]:
                known[step] = a - b
            case "neg", [a]:
                known[step] = -a
            case "half", [a]:
                known[step] = a >> 1
            case "scale", [a]:
                whole, number = split_factor(step.number)
                known[step] = high_16(a, number) + (a if whole else 0)
            case "factor", [] if twiddles is not None:
                known[step] = twiddles[:, step.index]
            case "twiddle", [a, b]:
                known[step] = high_16(a, b)
            case "factor", []:
                known[step] = ints(1)
            case "window", [a, _]:  # the frames come windowed
                known[step] = a
    return {slot: known[step] for slot, step in butterfly.stores.items()}

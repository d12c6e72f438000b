"""The integer steps of TFLite Micro's audio front end, bit for bit.

Their tensors hold plain integers. An unsigned 32-bit value is held as its bits in an int32, and a
64-bit one as two of those along a last axis, the low word first. `real` is the exact reference.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.fixed import Ints, ints, round_away
from nnmcu.ir.graph import INT16, INT32, Array, Op, Shape

_WORD = 0xFFFFFFFF
_SEGMENTS = np.arange(129) / 128
LOG_CORRECTIONS = ints(round_away(65536 * (np.log2(1 + _SEGMENTS) - _SEGMENTS)))
LOG_2 = 45426  # in Q0.16
SNR_BITS, GAIN_OUTPUT_BITS = 12, 6


def _unsigned(values: Array) -> Ints:
    return ints(values) & _WORD


def _bits(values: Array) -> Ints:
    """TFLite Micro counts 32 of them in zero."""
    return np.where(values == 0, 32, np.frexp(_unsigned(values))[1])


def _shifted_product(a: Ints, b: Ints | int, bits: int) -> Ints:
    """The low word of an unsigned 64-bit product that is shifted right."""
    product = a.astype(np.uint64) * np.asarray(b).astype(np.uint64)
    return _unsigned((product >> np.uint64(bits)).astype(np.uint32))


class MicroSignal(Op):
    """By default, the inputs and the output have one shape."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if len(set(inputs)) > 1:
            raise ValueError(f"the shapes {inputs} differ")
        return (inputs[0],)


@dataclass(frozen=True, eq=False)
class MicroWindow(MicroSignal):
    weights: Array  # int16, for the last axis
    shift: int

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if inputs[0][-1:] != self.weights.shape:
            raise ValueError(f"a window {self.weights.shape} does not suit the input {inputs[0]}")
        return (inputs[0],)

    def real(self, *values: Array) -> Array:
        return ints(values[0] * ints(self.weights) >> self.shift).clip(-32768, 32767).astype(INT16)


class MicroHeadroom(MicroSignal):
    """By how many bits all the int16 samples may be shifted left."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        return ((),)

    def real(self, *values: Array) -> Array:
        rows = ints(values[0]).reshape(len(values[0]), -1)
        largest = np.abs(rows).max(1)
        for n in np.flatnonzero(largest == 32768):  # which wraps, and restarts the search
            for value in rows[n, np.flatnonzero(rows[n] == -32768)[-1] :].tolist():
                if value == -32768 or value > largest[n]:
                    largest[n] = value
                elif -value > largest[n]:
                    largest[n] = -value
        return np.maximum(15 - _bits(largest), 0).astype(INT32)


class MicroShiftLeft(MicroSignal):
    """The first input, by as many bits as the second holds."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        return (inputs[0],)

    def real(self, *values: Array) -> Array:
        bits = values[1].reshape(-1, *[1] * (values[0].ndim - 1))
        return np.asarray(ints(values[0]) << bits).astype(INT16)


@dataclass(frozen=True)
class MicroEnergy(MicroSignal):
    """The powers of some bins of an int16 spectrum, and zero for the rest."""

    bins: range

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        count = math.prod(inputs[0]) // 2
        if len(inputs[0]) != 1 or not 0 <= self.bins.start <= self.bins.stop <= count:
            raise ValueError(f"a spectrum of the shape {inputs[0]} does not have {self.bins}")
        return ((count,),)

    def real(self, *values: Array) -> Array:
        x, (start, stop) = ints(values[0]), (self.bins.start, self.bins.stop)
        powers = np.zeros((len(x), x.shape[1] // 2), np.int64)
        powers[:, start:stop] = np.square(x[:, 2 * start : 2 * stop]).reshape(len(x), -1, 2).sum(2)
        return powers.astype(INT32)


@dataclass(frozen=True, eq=False)
class MicroFilterBank(MicroSignal):
    """64-bit sums of 32-bit powers."""

    weights: Array  # [channels, bins], of 16 bits and not negative

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if inputs[0] != self.weights.shape[1:]:
            raise ValueError(f"the weights {self.weights.shape} do not suit the input {inputs[0]}")
        return ((len(self.weights), 2),)

    def real(self, *values: Array) -> Array:
        sums = _unsigned(values[0]) @ ints(self.weights).T
        return np.stack([sums, sums >> 32], -1).astype(INT32)


class MicroRoot(MicroSignal):
    """The rounded square roots of 64-bit values, shifted right by the second input."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        if inputs[0][1:] != (2,) or math.prod(inputs[1]) != 1:
            raise ValueError(f"the shapes {inputs} are not those of 64-bit values and a shift")
        return (inputs[0][:1],)

    def real(self, *values: Array) -> Array:
        def root(low: int, high: int) -> int:
            return min((math.isqrt(4 * (high << 32 | low)) + 1) // 2, _WORD if high else 0xFFFF)

        words = _unsigned(values[0]).astype(object)
        roots = ints(np.frompyfunc(root, 2, 1)(words[..., 0], words[..., 1]))
        return np.asarray(roots >> (values[1].reshape(-1, 1) & 31)).astype(INT32)


@dataclass(frozen=True)
class MicroNoise(MicroSignal):
    """The next estimate of each channel's noise, from the signal and the last estimate."""

    of_signal: Sequence[int]  # the weight for even channels, and for odd ones
    of_estimate: Sequence[int]
    weight_bits: int
    extra_bits: int  # that the estimate has beyond the signal's
    clamps: bool  # the estimate never exceeds the signal

    def real(self, *values: Array) -> Array:
        signal = _unsigned(ints(values[0]) << self.extra_bits)
        a, b = (np.resize(each, signal.shape[-1]) for each in (self.of_signal, self.of_estimate))
        estimate = _unsigned(signal * a + _unsigned(values[1]) * b >> self.weight_bits)
        return (np.minimum(estimate, signal) if self.clamps else estimate).astype(INT32)


@dataclass(frozen=True)
class MicroSubtraction(MicroSignal):
    """The signal less the estimate of its noise, but at least a share of it."""

    least_share: int
    weight_bits: int
    extra_bits: int

    def real(self, *values: Array) -> Array:
        signal = _unsigned(ints(values[0]) << self.extra_bits)
        rest = np.maximum(signal - _unsigned(values[1]), 0) >> self.extra_bits
        least = _shifted_product(_unsigned(values[0]), self.least_share, self.weight_bits)
        return np.asarray(np.maximum(rest, least)).astype(INT32)


@dataclass(frozen=True, eq=False)
class MicroGain(MicroSignal):
    """Per-channel amplitude normalisation: the signal, times a gain that falls with the noise."""

    curve: Array  # int16: the gains of 0, 1 and 2, then a parabola for each octave
    shift: int

    def real(self, *values: Array) -> Array:
        noise, curve = _unsigned(values[1]), ints(self.curve)
        octave = _bits(np.maximum(noise, 3))
        fraction = noise << 11 >> octave & 0x3FF
        a, b, c = (curve[4 * octave - 6 + n] for n in range(3))
        rise = (((c * fraction >> 5) + (b << 5)) * fraction + (1 << 14)).astype(INT32) >> 15
        gain = np.where(noise <= 2, curve[np.minimum(noise, 2)], a + rise).astype(INT16)
        snr = _shifted_product(_unsigned(values[0]), _unsigned(gain), self.shift)
        squared = snr * snr >> 2 + 2 * SNR_BITS - GAIN_OUTPUT_BITS
        linear = (snr >> SNR_BITS - GAIN_OUTPUT_BITS) - (1 << GAIN_OUTPUT_BITS)
        return np.where(snr < 2 << SNR_BITS, squared, linear).astype(INT32)


@dataclass(frozen=True)
class MicroLog(MicroSignal):
    """scale * log(x << shift), as int16."""

    scale: int
    shift: int

    def real(self, *values: Array) -> Array:
        x = np.maximum(_unsigned(ints(values[0]) << self.shift), 1)
        whole = _bits(x) - 1
        fraction = x << 16 >> whole & 0xFFFF
        first, following = (LOG_CORRECTIONS[(fraction >> 9) + n] for n in (0, 1))
        log2 = (whole << 16) + fraction + first + ((following - first) * (fraction & 511) >> 16)
        scaled = _unsigned(self.scale * (LOG_2 * log2 + 32768 >> 16) + 32768) >> 16
        return np.asarray(np.minimum(scaled, 32767)).astype(INT16)

"""Functions of floats on Helium, which has no division and takes no branch for a lane.

Helium takes subnormal numbers for zero, and its minimum and maximum drop a NaN where C keeps it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nnmcu.isa.assembler import Assembler
from nnmcu.isa.fpu.exponential import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    LIMIT,
    LOG_2_PARTS,
    ROUNDER,
    SERIES,
)
from nnmcu.isa.fpu.output import float_bits
from nnmcu.isa.instructions import Lane, Register
from nnmcu.isa.sweep_writer import Unsupported

_RECIPROCAL_BITS = 0x7EF311C7  # less a float's bits, this is its reciprocal to within 5.1%
_MOST_STEPS = 1 << 20  # that a float counts closely enough for the limits of `quantized`
_WINDOWS = [Register("vector", number, fixed=True) for number in range(2)]
_SINGLES = [Register("float", number, fixed=True) for number in range(8)]  # their lanes


@dataclass(frozen=True)
class FloatWriter:
    """Writes functions of a vector of floats. No function changes its operand."""

    asm: Assembler
    word: Callable[[int], Register]  # a core register with these bits
    splat: Callable[[int], Register]  # a vector register with them in each lane

    def _scalar(self, value: float) -> Register:
        return self.word(float_bits(value))

    def _vector(self, value: float) -> Register:
        return self.splat(float_bits(value))

    def _by(self, name: str, x: Register, value: float) -> Register:
        return self.asm.new(f"{name}.f32", x, self._scalar(value))

    def _into(self, name: str, total: Register, a: Register, b: Register) -> Register:
        """VFMA adds a * b to the total and VFMS takes it away. VFMAS makes it total * a + b."""
        self.asm.emit(f"{name}.f32", (total,), a, b)
        return total

    def _clamped(self, x: Register, low: float, high: float) -> Register:
        raised = self.asm.new("vmaxnm.f32", x, self._vector(low))
        return self.asm.new("vminnm.f32", raised, self._vector(high))

    def _reduced(self, x: Register) -> tuple[Register, Register]:
        """Splits exp(x) into 2**n * (1 + rest), and uses up x. Gives n plus the exponent's bias, in
        the low bits, and the rest."""
        rounder = ROUNDER + EXPONENT_BIAS
        biased = self._by("vadd", self._by("vmul", x, 1 / math.log(2)), rounder)
        n = self._by("vsub", biased, rounder)
        for part in LOG_2_PARTS:
            self._into("vfma", x, n, self._scalar(-part))
        series = self.asm.new("vmov", self._vector(SERIES[0]))
        for coefficient in SERIES[1:]:
            self._into("vfmas", series, x, self._scalar(coefficient))
        return biased, self.asm.new("vmul.f32", series, x)

    def _exp_plus(self, x: Register, addend: float) -> Register:
        """exp(x) + addend, with full precision where they nearly cancel."""
        biased, rest = self._reduced(self._clamped(x, -LIMIT, LIMIT))
        power = self.asm.new("vshl.i32", biased, FRACTION_BITS)
        return self._into("vfma", self._by("vadd", power, addend) if addend else power, power, rest)

    def reciprocal(self, x: Register) -> Register:
        """Of values from 1 to 2**126: a step of the third order, then one of Newton's."""
        guess = self.asm.new("vsub.i32", self.splat(_RECIPROCAL_BITS), x)
        for is_cubic in (True, False):
            error = self._into("vfms", self.asm.new("vmov", self._vector(1)), x, guess)
            if is_cubic:
                self._into("vfma", error, error, error)
            self._into("vfma", guess, guess, error)
        return guess

    def exp(self, x: Register) -> Register:
        return self._exp_plus(x, 0)

    def expm1(self, x: Register) -> Register:
        return self._exp_plus(x, -1)

    def exp_unlimited(self, x: Register) -> Register:
        """The power of two comes as two factors, so that the result can reach 0 and infinity."""
        biased, rest = self._reduced(self._clamped(x, -2 * LIMIT, 2 * LIMIT))
        both = self.asm.new("vadd.i32", biased, self.word(EXPONENT_BIAS))
        half = self.asm.new("vshr.u32", both, 1)
        first = self.asm.new("vshl.i32", half, FRACTION_BITS)
        second = self.asm.new("vshl.i32", self.asm.new("vsub.i32", both, half), FRACTION_BITS)
        return self.asm.new("vmul.f32", self._into("vfma", first, first, rest), second)

    def sigmoid(self, x: Register) -> Register:
        return self.reciprocal(self._exp_plus(self.asm.new("vneg.f32", x), 1))

    def tanh(self, x: Register) -> Register:
        above = self.expm1(self.asm.new("vadd.f32", x, x))
        ratio = self.asm.new("vmul.f32", above, self.reciprocal(self._by("vadd", above, 2)))
        return self.asm.new("vminnm.f32", ratio, self._vector(1))

    def quantized(self, x: Register, scale: np.float32, low: int, high: int) -> Register:
        """x / scale within these limits, rounded as a float and then with halves away from zero.

        A product with the reciprocal may be off in its last bit. Its exact remainder, times the
        reciprocal again, corrects that (Markstein's division).
        """
        if max(-low, high) > _MOST_STEPS or not 2.0**-60 < scale < 2.0**60:
            raise Unsupported
        inverse = float(np.float32(1) / scale)
        rest = self._clamped(x, float(low * scale), float(high * scale))
        quotient = self._by("vmul", rest, inverse)
        if math.frexp(scale)[0] != 0.5:
            self._into("vfma", rest, quotient, self._scalar(-float(scale)))
            self._into("vfma", quotient, rest, self._scalar(inverse))
        return self.asm.new("vcvta.s32.f32", quotient)


# By the C functions that they stand for.
FUNCTIONS: dict[str, Callable[[FloatWriter, Register], Register]] = {
    "nn_exp": FloatWriter.exp,
    "nn_expm1": FloatWriter.expm1,
    "nn_exp_unlimited": FloatWriter.exp_unlimited,
    "nn_moderate_reciprocal": FloatWriter.reciprocal,
    "nn_sigmoid": FloatWriter.sigmoid,
    "nn_tanh": FloatWriter.tanh,
}


def lane_by_lane(asm: Assembler, mnemonic: str, *operands: Register) -> Register:
    """An instruction that only the FPU has, on each lane. S registers are the lanes of Q registers,
    which the scheduler does not know, so it is kept from moving anything past them."""
    asm.barrier()
    for number, operand in enumerate(operands):
        asm.emit("vmov", (_WINDOWS[number],), operand)
    asm.barrier()
    for lane in range(4):
        singles = [_SINGLES[4 * number + lane] for number in range(len(operands))]
        asm.emit(mnemonic, (singles[0],), *singles)
    asm.barrier()
    return asm.new("vmov", _WINDOWS[0])


def across_lanes(asm: Assembler, mnemonic: str, x: Register) -> Register:
    """The sum or the product of the four lanes, in a core register."""
    pairs = asm.new(mnemonic, x, asm.new("vrev64.32", x))
    both = asm.new(mnemonic, pairs, asm.new("vmov.32", Lane(pairs, 2), bank="any"))
    return asm.new("vmov.32", Lane(both, 0), bank="any")

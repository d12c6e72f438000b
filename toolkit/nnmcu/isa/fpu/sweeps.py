"""Sweeps of floats on the FPU, a few positions at a time.

A formula is mostly one chain of results, each of which the next must wait for. Compilers leave it
so, and branch at its limits. Here nothing branches, so the scheduler can interleave two chains.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from nnmcu.isa.cpu import Cpu
from nnmcu.isa.fpu.exponential import (
    EXPONENT_BIAS,
    FRACTION_BITS,
    LIMIT,
    LOG_2_PARTS,
    ROUNDER,
    SERIES,
)
from nnmcu.isa.fpu.output import float_bits
from nnmcu.isa.fpu.products import add_product
from nnmcu.isa.instructions import Address, Register
from nnmcu.isa.sweep_writer import SweepWriter, Unsupported
from nnmcu.isa.sweeps import FLOAT_IDENTITIES, Sweep, SweepMicrokernel

_LEAST_STEPS = 128  # at all positions together, to repay the call and the fetching of more code
_STEPS_IN_A_FUNCTION = 8
_MNEMONICS = {
    "float_add": "vadd.f32",
    "float_subtract": "vsub.f32",
    "float_multiply": "vmul.f32",
    "float_divide": "vdiv.f32",
    "float_negate": "vneg.f32",
    "fabsf": "vabs.f32",
    "sqrtf": "vsqrt.f32",
}
_FOLDS = {"sum": "float_add", "prod": "float_multiply", "max": "float_max", "min": "float_min"}
_EXTREMES = {"float_max": "<", "float_min": ">"}  # where this holds, the second operand is taken
# The move that takes place if each holds, and whether its operands are compared in reverse.
_RELATIONS = {">": ("gt", False), ">=": ("ge", False), "<": ("gt", True), "<=": ("ge", True)}


@functools.lru_cache(maxsize=1024)
def fpu_sweep_microkernel(sweep: Sweep, cpu: Cpu) -> SweepMicrokernel | None:
    """Only for sweeps of floats that C can compute too, as a build may leave the FPU out."""
    reads = [sweep.streams[step.number] for step in sweep.steps if step.operation == "read"]
    if any(each.dtype.kind != "f" for each in sweep.streams) or any(each.fold for each in reads):
        return None
    if len(sweep.counts) > 1 and any(each.fold for each in sweep.streams):
        return None
    steps = sum(_STEPS_IN_A_FUNCTION if n.operation.startswith("nn_") else 1 for n in sweep.steps)
    if math.prod(sweep.counts) * steps < _LEAST_STEPS:
        return None
    return FpuSweep(sweep, cpu).microkernel()


class FpuSweep(SweepWriter):
    """Picks the FPU's instructions for a sweep."""

    technique = "FPU"
    needs_fpu = True
    most_unrolled = 8
    unrolled_instructions = 160

    def __init__(self, sweep: Sweep, cpu: Cpu) -> None:
        super().__init__(sweep, cpu)
        self._functions: dict[str, Callable[..., Register]] = {
            "nn_moderate_reciprocal": self._reciprocal,
            "nn_exp": lambda x: self._exp_plus(x, 0),
            "nn_expm1": lambda x: self._exp_plus(x, -1),
            "nn_sigmoid": lambda x: self._reciprocal(
                self._exp_plus(self.asm.new("vneg.f32", x), 1)
            ),
            "nn_tanh": self._tanh,
        }

    def start_row(self) -> None:
        self._totals = {
            n: self.asm.new("vmov.f32", self._constant(FLOAT_IDENTITIES[stream.fold]))
            for n, stream in enumerate(self.sweep.streams)
            if stream.fold
        }

    def position(self) -> None:
        values = {stream: self._register(step) for stream, step in self.sweep.results}
        for stream, value in values.items():
            if fold := self.sweep.streams[stream].fold:
                self._combine(_FOLDS[fold], self._totals[stream], value)
            elif stream in self.pointers:
                self.asm.store(value, self.pointers[stream], self.offsets[stream], "vstr")
                self.pointers[stream].spill()
            else:
                raise Unsupported

    def finish_row(self) -> None:
        for stream, total in self._totals.items():
            self.asm.emit("vstr", (), total, address=Address(self.address(stream)))

    def _combine(self, operation: str, total: Register, value: Register) -> Register:
        """In place of the total."""
        if operation in _EXTREMES:
            return self._move_if(_EXTREMES[operation], total, value, total, value)
        return self.asm.update(_MNEMONICS[operation], total, value)

    def _register(self, index: int) -> Register:
        step = self.steps[index]
        if step.bounds is not None:
            raise Unsupported
        if step.operation == "constant":
            return self._bits(step.number)
        return self.computed(index, self._compute)

    def _own(self, index: int) -> Register:
        """A register with the step's value, which may be changed."""
        is_shared = self.uses[index] > 1 or self.is_invariant(index)
        register = self._register(index)
        return self.asm.new("vmov.f32", register) if is_shared else register

    def _compute(self, index: int) -> Register:
        step = self.steps[index]
        if step.operation == "read":
            return self._read(index)
        if step.operation == "select":
            return self._select(index)
        if step.operation in _EXTREMES:
            x, limit = self._own(step.operands[0]), self._register(step.operands[1])
            return self._combine(step.operation, x, limit)
        operands = list(map(self._register, step.operands))
        if step.operation in _MNEMONICS:
            return self.asm.new(_MNEMONICS[step.operation], *operands)
        if step.operation not in self._functions:
            raise Unsupported
        return self._functions[step.operation](*operands)

    def _read(self, index: int) -> Register:
        stream, offset = self.steps[index].number, self.steps[index].offset
        if self.is_invariant(index):
            return self.invariant(
                ("float", stream),
                lambda: self.asm.new("vmov", self.single_value(stream), bank="float"),
            )
        value = self.asm.load(self.pointers[stream], self.offsets[stream] + 4 * offset, "vldr")
        self.pointers[stream].spill()
        return value

    def _bits(self, bits: int) -> Register:
        words = (bits & 0xFFFFFFFF,)
        return self.invariant(words, lambda: self.from_constants(words, "vldr"))

    def _constant(self, value: float) -> Register:
        return self._bits(float_bits(value))

    def _by(self, name: str, x: Register, value: float) -> Register:
        return self.asm.new(f"{name}.f32", x, self._constant(value))

    def _select(self, index: int) -> Register:
        test, chosen, other = self.steps[index].operands
        if self.steps[test].operation not in _RELATIONS:
            raise Unsupported
        a, b, replacement = map(self._register, (*self.steps[test].operands, chosen))
        return self._move_if(self.steps[test].operation, a, b, self._own(other), replacement)

    def _move_if(
        self, relation: str, a: Register, b: Register, target: Register, value: Register
    ) -> Register:
        """As in C, no relation holds of a NaN."""
        condition, is_reversed = _RELATIONS[relation]
        self.asm.emit("vcmp.f32", (), *((b, a) if is_reversed else (a, b)))
        self.asm.emit("vmrs", (), "APSR_nzcv", "fpscr")
        self.asm.emit(f"vmov{condition}.f32", (target,), value)
        return target

    def _reciprocal(self, x: Register) -> Register:
        return self.asm.new("vdiv.f32", self._constant(1), x)

    def _exp_plus(self, x: Register, addend: float) -> Register:
        """exp(x) + addend, with full precision where they nearly cancel."""
        asm, rounder = self.asm, ROUNDER + EXPONENT_BIAS
        rest = self._combine("float_max", asm.new("vmov.f32", x), self._constant(-LIMIT))
        self._combine("float_min", rest, self._constant(LIMIT))
        biased = self._by("vadd", self._by("vmul", rest, 1 / math.log(2)), rounder)
        n = self._by("vsub", biased, rounder)
        for part in LOG_2_PARTS:
            add_product(asm, rest, n, self._constant(-part))
        series = self._by("vmul", rest, SERIES[0])
        for coefficient in SERIES[1:]:
            series = asm.new("vmul.f32", self._by("vadd", series, coefficient), rest)
        exponent = asm.new("lsl", asm.new("vmov", biased, bank="any"), FRACTION_BITS)
        power = asm.new("vmov", exponent, bank="float")
        return add_product(asm, self._by("vadd", power, addend) if addend else power, power, series)

    def _tanh(self, x: Register) -> Register:
        above = self._exp_plus(self.asm.new("vadd.f32", x, x), -1)
        return self.asm.new("vdiv.f32", above, self._by("vadd", above, 2))

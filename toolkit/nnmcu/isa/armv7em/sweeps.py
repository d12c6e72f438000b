"""Sweeps of integers in core registers, one position at a time.

Compilers miss the shifts that SSAT and ADD take for free, and they do not gather loads into runs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Address, Register, Shift
from nnmcu.isa.sweep_writer import SweepWriter, Unsupported, scalar_access
from nnmcu.isa.sweeps import Sweep, SweepMicrokernel, saturation_bits

_LARGEST_ADDEND = 4095  # of ADDW and SUBW


@functools.lru_cache(maxsize=1024)
def scalar_sweep_microkernel(sweep: Sweep, cpu: Cpu) -> SweepMicrokernel | None:
    """Folds are left to the compiler."""
    if any(step.bounds is None for step in sweep.steps) or any(s.fold for s in sweep.streams):
        return None
    return ScalarSweep(sweep, cpu).microkernel()


def _is_immediate(value: int) -> bool:
    """Whether ADD and CMP can hold it: eight bits, shifted left."""
    return 0 <= value < 256 * (value & -value or 1)


def _exponent(value: int) -> int | None:
    return value.bit_length() - 1 if value > 0 and not value & value - 1 else None


class ScalarSweep(SweepWriter):
    """Picks the instructions of the DSP extension for a sweep."""

    technique = "DSP"
    most_unrolled = 8
    unrolled_instructions = 32

    def __init__(self, sweep: Sweep, cpu: Cpu) -> None:
        super().__init__(sweep, cpu)
        self._handlers: dict[str, Callable[[int], Register]] = {
            "read": self._read,
            "lookup": self._lookup,
            "add": self._sum,
            "subtract": self._sum,
            "multiply": self._sum,
            "shift_right": self._shift_right,
            "and": self._low_bits,
            "clamp": self._clamp,
            "min": self._extreme,
            "max": self._extreme,
            "less_if_negative": self._less_if_negative,
            "high": self._high_word,
            "high_rounded": self._high_word,
            "high_product": self._high_product,
            "select": self._select,
        }

    def position(self) -> None:
        self._entries: dict[tuple[int, int], Register] = {}  # addresses, by table and index
        self._registers(*(step for _, step in self.sweep.results))
        for stream, step in self.sweep.results:
            mnemonic = scalar_access("str", self.sweep.streams[stream].dtype)
            value = self._register(step)
            self.asm.emit(mnemonic, (), value, address=self.place(stream, mnemonic))
            self.pointers[stream].spill()

    def _register(self, index: int) -> Register:
        step = self.steps[index]
        if step.operation == "constant":
            return self.word(step.number)
        if step.operation not in self._handlers:
            raise Unsupported
        return self.computed(index, self._handlers[step.operation])

    def _registers(self, *indices: int) -> list[Register]:
        found = {n: self._register(n) for n in self.longest_first(indices)}
        return [found[n] for n in indices]

    def _own(self, index: int) -> Register:
        """A register with the step's value, which may be changed."""
        is_shared = self.uses[index] > 1 or self.is_invariant(index)
        register = self._register(index)
        return self.asm.new("mov", register) if is_shared else register

    def _shifted(self, index: int) -> tuple[Register] | tuple[Register, Shift]:
        """The step as a last operand, which can be shifted right."""
        shift = self.sole(index, "shift_right")
        if shift and (bits := self.constant_of(shift.operands[1])):
            return self._register(shift.operands[0]), Shift("asr", bits)
        return (self._register(index),)

    def _load(self, stream: int, place: Callable[[str], Address]) -> Register:
        mnemonic, value = scalar_access("ldr", self.sweep.streams[stream].dtype), Register()
        self.asm.emit(mnemonic, (value,), address=place(mnemonic))
        return value

    def _read(self, index: int) -> Register:
        stream, offset = self.steps[index].number, self.steps[index].offset
        if self.is_invariant(index):
            return self.single_value(stream)
        value = self._load(stream, lambda mnemonic: self.place(stream, mnemonic, offset))
        self.pointers[stream].spill()
        return value

    def _lookup(self, index: int) -> Register:
        """Neighbouring entries are loaded from one address."""
        table, (at, offset) = self.steps[index].number, self.steps[index].operands
        size, first = self.sweep.streams[table].dtype.itemsize, self.steps[offset].number
        scale = size.bit_length() - 1
        if self.uses[at] == 1 and not first:
            position = self._register(at)
            return self._load(table, lambda _: Address(self.address(table), 0, position, scale))
        if (table, at) not in self._entries:
            position = self._register(at)
            entry = self.asm.new("add", self.address(table), position, Shift("lsl", scale))
            self._entries[table, at] = entry
        return self._load(table, lambda _: Address(self._entries[table, at], first * size))

    def _sum(self, index: int) -> Register:
        step = self.steps[index]
        if step.operation == "multiply" and self.constant_of(step.operands[1]) is None:
            return self.asm.new("mul", *self._registers(*step.operands))
        terms, constant = self.terms(index)
        plain = [term for term in terms if term[1] == 1 and not self._is_absorbed(term[0])]
        self._registers(*(operand for n, _ in terms for operand in self._inputs_of_term(n)))
        if plain:
            terms.remove(plain[0])
            total = self._register(plain[0][0])
        elif constant:
            total, constant = self.word(constant), 0
        else:
            total = self._multiple(*terms.pop(0))
        for term in terms:
            total = self._add_term(total, *term)
        if not constant:
            return total if terms or not plain else self.asm.new("mov", total)
        name, size = "add" if constant > 0 else "sub", abs(constant)
        if size <= _LARGEST_ADDEND:
            return self.asm.new(name + "w", total, size)
        return self.asm.new(name, total, size if _is_immediate(size) else self.word(size))

    def _is_absorbed(self, index: int) -> bool:
        """Whether the instruction that adds this term can compute it too."""
        step = self.sole(index, "multiply", "shift_right")
        if step is None:
            return False
        return step.operation == "multiply" or self.constant_of(step.operands[1]) is not None

    def _inputs_of_term(self, index: int) -> list[int]:
        inputs = self.steps[index].operands if self._is_absorbed(index) else (index,)
        return [n for n in inputs if self.constant_of(n) is None]

    def _multiple(self, index: int, factor: int) -> Register:
        value = self._register(index)
        if factor == 1:
            return value
        if bits := _exponent(factor):
            return self.asm.new("lsl", value, bits)
        if bits := _exponent(factor - 1):
            return self.asm.new("add", value, value, Shift("lsl", bits))
        return self.asm.new("mul", value, self.word(factor))

    def _add_term(self, total: Register, index: int, factor: int) -> Register:
        name, bits = "add" if factor > 0 else "sub", _exponent(abs(factor))
        if bits is None:
            return self.asm.new("mla", self._register(index), self.word(factor), total)
        if bits:
            return self.asm.new(name, total, self._register(index), Shift("lsl", bits))
        if self._is_absorbed(index) and self.steps[index].operation == "multiply":
            factors = self._registers(*self.steps[index].operands)
            return self.asm.new("mla" if factor > 0 else "mls", *factors, total)
        return self.asm.new(name, total, *self._shifted(index))

    def _shift_right(self, index: int) -> Register:
        source, amount = self.steps[index].operands
        value = self._register(source)
        return self.asm.new("asr", value, self.constant_of(amount) or self._register(amount))

    def _low_bits(self, index: int) -> Register:
        source, mask = self.steps[index].operands
        return self.asm.new("ubfx", self._register(source), 0, self.steps[mask].number.bit_length())

    def _keep_larger(self, value: Register, other: Register, larger: bool) -> None:
        self.asm.emit("cmp", (), *((other, value) if larger else (value, other)))
        self.asm.emit("movgt", (value,), other)

    def _clamp(self, index: int) -> Register:
        source, *limits = self.steps[index].operands
        (low, high), bounds = (self.steps[n].number for n in limits), self.steps[source].bounds
        assert bounds
        if width := saturation_bits(low, high):
            return self.asm.new("ssat", width, *self._shifted(source))
        if low == 0 and (width := _exponent(high + 1)):
            return self.asm.new("usat", width, *self._shifted(source))
        # One side is often the limit of the type, and SSAT then does that side and any shift.
        raises = -low <= high
        if width := saturation_bits(*((-high - 1, high) if raises else (low, -low - 1))):
            value = self.asm.new("ssat", width, *self._shifted(source))
            self._keep_larger(value, self.word(low if raises else high), larger=raises)
            return value
        value = self._own(source)
        if bounds[0] < low:
            self._keep_larger(value, self.word(low), larger=True)
        if bounds[1] > high:
            self._keep_larger(value, self.word(high), larger=False)
        return value

    def _extreme(self, index: int) -> Register:
        step = self.steps[index]
        first, second = sorted(step.operands, key=lambda n: -self.sizes[n])
        value = self._own(first)
        self._keep_larger(value, self._register(second), larger=step.operation == "max")
        return value

    def _less_if_negative(self, index: int) -> Register:
        value = self._register(self.steps[index].operands[0])
        return self.asm.new("add", value, value, Shift("asr", 31))

    def _high_word(self, index: int) -> Register:
        step = self.steps[index]
        mnemonic = "smmulr" if step.operation == "high_rounded" else "smmul"
        return self.asm.new(mnemonic, *self._registers(*step.operands))

    def _high_product(self, index: int) -> Register:
        """Twice a multiplier from 2**30 up wraps to itself less 2**32. Adding x makes up for it."""
        source, second = self.steps[index].operands
        multiplier = self.constant_of(second)
        if multiplier is None or multiplier < 0:
            raise Unsupported
        value = self._register(source)
        if multiplier < 1 << 30:
            return self.asm.new("smmulr", value, self.word(2 * multiplier))
        return self.asm.new("smmlar", value, self.word(2 * multiplier), value)

    def _select(self, index: int) -> Register:
        """Every order of two values is a question of whether one is the greater."""
        test, chosen, other = self.steps[index].operands
        relation, (first, second) = self.steps[test].operation, self.steps[test].operands
        if relation in ("==", "!="):
            raise Unsupported
        if relation in ("<", ">="):
            first, second = second, first
        if relation in ("<=", ">="):
            chosen, other = other, chosen
        self._registers(*(n for n in (chosen, other, first, second) if self.constant_of(n) is None))
        value, replacement = self._own(other), self._register(chosen)
        self.asm.emit("cmp", (), *self._registers(first, second))
        self.asm.emit("movgt", (value,), replacement)
        return value

"""Sweeps on Helium, with the positions of the innermost loop in the lanes of a vector.

All the steps of a sweep share one width of lane. Loads widen to it and stores narrow from it. The
last positions of a row are masked by the predicate, so nothing beyond a stream is touched.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable

import numpy as np

from nnmcu.ir.graph import FLOAT32
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.fpu.output import float_bits
from nnmcu.isa.helium import floats
from nnmcu.isa.instructions import Address, Bank, Register
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.sweep_writer import SweepWriter, Term, Unsupported, scalar_access
from nnmcu.isa.sweeps import (
    FLOAT_IDENTITIES,
    Fold,
    Stream,
    Sweep,
    SweepMicrokernel,
    saturation_bits,
)

_VECTOR_BITS = 128
_BACKLOG_TO_SHARE = 3  # instructions that the integer pipe has beyond the multiplier's
_MOST_STEPS_TO_SHARE = 32  # a longer sweep has no registers left for more multipliers
_SIZE_LETTERS = {1: "b", 2: "h", 4: "w"}
_CONDITIONS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}
_MIRRORED = {"<": ">", "<=": ">="}
_INTEGER_FOLDS = {"sum": "vadd.i{}", "max": "vmax.s{}", "min": "vmin.s{}"}
_FLOAT_FOLDS = {"sum": "vadd.f32", "prod": "vmul.f32", "max": "vmaxnm.f32", "min": "vminnm.f32"}
# Operations that are one instruction on vectors. `{}` stands for the width of a lane.
_ON_VECTORS = {
    "min": "vmin.s{}",
    "max": "vmax.s{}",
    "and": "vand",
    "shift_left": "vshl.s{}",
    "float_max": "vmaxnm.f32",
    "float_min": "vminnm.f32",
    "float_negate": "vneg.f32",
    "fabsf": "vabs.f32",
    "floorf": "vrintm.f32",
    "ceilf": "vrintp.f32",
    "rintf": "vrintn.f32",
    "to_float": "vcvt.f32.s32",
    "truncate": "vcvt.s32.f32",
}
# The same, but the second operand may be a core register.
_WITH_SCALARS = {
    "multiply": "vmul.i{}",
    "high_product": "vqrdmulh.s32",
    "nn_wrapping_add": "vadd.i32",
    "nn_wrapping_subtract": "vsub.i32",
    "nn_wrapping_multiply": "vmul.i32",
    "float_add": "vadd.f32",
    "float_subtract": "vsub.f32",
    "float_multiply": "vmul.f32",
}
_ON_THE_FPU = {"float_divide": "vdiv.f32", "sqrtf": "vsqrt.f32"}
_COMMUTATIVE = {"multiply", "high_product", "float_add", "float_multiply"}
_ONLY_ON_WORDS = {"high", "high_rounded", "high_product"}


@functools.lru_cache(maxsize=1024)
def sweep_microkernel(sweep: Sweep, cpu: Cpu, has_floats: bool) -> SweepMicrokernel | None:
    """With the narrowest lanes that hold every step, or wider ones if its rows are short."""
    if not has_floats and any(step.bounds is None for step in sweep.steps):
        return None
    widths = [bits for bits in (8, 16, 32) if _suits(sweep, bits)]
    found = []
    for bits in widths:
        if microkernel := HeliumSweep(sweep, cpu, bits).microkernel():
            found.append(microkernel)
            if sweep.counts[-1] * bits >= _VECTOR_BITS:
                break
    return min(found, key=lambda each: each.cycles, default=None)


def _suits(sweep: Sweep, bits: int) -> bool:
    if bits < 32 and any(step.operation in _ONLY_ON_WORDS for step in sweep.steps):
        return False
    tables = [sweep.streams[step.number] for step in sweep.steps if step.operation == "lookup"]
    in_lanes = [stream for stream in sweep.streams if stream.strides[-1]] + tables
    if any(8 * stream.dtype.itemsize > bits for stream in in_lanes):
        return False
    last_lane = _VECTOR_BITS // bits - 1
    if bits < 32 and not all(0 <= each.strides[-1] * last_lane < 1 << bits for each in in_lanes):
        return False  # a gather's offsets are unsigned lanes, and only words wrap as addresses do
    return all(step.fits(bits) for step in sweep.steps)


class HeliumSweep(SweepWriter):
    """Picks Helium's instructions for a sweep, with lanes of `bits` bits."""

    technique = "Helium"
    low_overhead_loops = True
    unrolled_instructions = 96
    most_held_pointers = 8  # a widening load takes its address from r0 to r7

    def __init__(self, sweep: Sweep, cpu: Cpu, bits: int) -> None:
        super().__init__(sweep, cpu)
        self.bits, self.lanes = bits, _VECTOR_BITS // bits
        self._selects = any(step.operation == "select" for step in sweep.steps)
        self._folds = [pair for pair in sweep.results if sweep.streams[pair[0]].fold]
        self._stores = [pair for pair in sweep.results if pair not in self._folds]
        self._special: dict[str, Callable[[int], Register]] = {
            "read": self._read,
            "lookup": self._lookup,
            "add": self._sum,
            "subtract": self._sum,
            "shift_right": self._shift_right,
            "clamp": self._clamp,
            "less_if_negative": self._less_if_negative,
            "high": self._high_word,
            "high_rounded": self._high_word,
            "select": self._select,
            "quantize": self._quantize,
        }

    def pointer_bank(self, stream: Stream) -> Bank:
        return "base" if 8 * stream.dtype.itemsize < self.bits else "any"

    def start(self) -> None:
        if not self._selects:  # nothing else changes the predicate
            self._set_predicate()

    def position(self) -> None:
        self._first_instruction = len(self.asm.code)
        self._vectors(*(step for _, step in self.sweep.results))
        for stream, step in self._folds:
            self._accumulate(stream, self.vector(step))
        for stream, step in self._stores:
            self._store(stream, self.vector(step))

    # ---- Operands.

    def _is_uniform(self, index: int) -> bool:
        """Whether all lanes hold the same value, which a core register can then stand for."""
        step = self.steps[index]
        if step.operation == "read":
            stream = self.sweep.streams[step.number]
            return stream.strides[-1] == 0 and not stream.fold
        return step.operation == "constant"

    def _scalar(self, index: int) -> Register:
        step = self.steps[index]
        if step.operation == "constant":
            return self.word(step.number)
        if self.is_invariant(index):
            return self.single_value(step.number)
        pointer, dtype = self.pointers[step.number], self.sweep.streams[step.number].dtype
        value = self.asm.load(pointer, self.offsets[step.number], scalar_access("ldr", dtype))
        pointer.spill()
        return value

    def splat(self, value: int) -> Register:
        return self._constant_vector((value,) * self.lanes)

    def _constant_vector(self, lanes: tuple[int, ...]) -> Register:
        words = tuple(np.array(lanes).astype(f"<u{self.bits // 8}").view("<u4").tolist())
        return self.invariant(("vector", words), lambda: self.from_constants(words, "vldrw.u32"))

    def vector(self, index: int) -> Register:
        step = self.steps[index]
        if step.operation == "constant":
            return self.splat(step.number)

        def spread() -> Register:
            return self.asm.new(f"vdup.{self.bits}", self._scalar(index), bank="vector")

        if self.is_invariant(index):
            return self.invariant(("spread", index), spread)
        return self.computed(
            index, (lambda _: spread()) if self._is_uniform(index) else self._compute
        )

    def _vectors(self, *indices: int) -> list[Register]:
        found = {n: self.vector(n) for n in self.longest_first(indices)}
        return [found[n] for n in indices]

    def _vector_and_other(self, first: int, second: int) -> list[Register]:
        if self._is_uniform(second):
            return [self.vector(first), self._scalar(second)]
        return self._vectors(first, second)

    def copy(self, register: Register) -> Register:
        return self.asm.new("vmov", register)

    def _new(self, pattern: str, *operands: Register | int) -> Register:
        return self.asm.new(pattern.format(self.bits), *operands)

    # ---- Memory.

    def _set_predicate(self) -> None:
        if rest := self.sweep.counts[-1] % self.lanes:
            self.asm.emit(f"vctp.{self.bits}", (), self.asm.constant(rest, "any"))

    def _masks(self) -> bool:
        """Whether the next instruction must leave out some lanes. If so, the predicate is ready."""
        if self.active < self.lanes and self._selects:
            self._set_predicate()
        return self.active < self.lanes

    def _load(self, stream: Stream, address: Address) -> Register:
        size, result = stream.dtype.itemsize, Register("vector")
        sign = "s" if 8 * size < self.bits and stream.dtype.kind == "i" else "u"
        mnemonic = f"vldr{_SIZE_LETTERS[size]}.{sign}{self.bits}"
        self.asm.emit(mnemonic, (result,), address=address, predicated=self._masks())
        return result

    def _place(self, index: int, offset: int = 0) -> Address:
        """Of a stream's present lanes. Adjacent values are reached directly, others by a gather."""
        stream, pointer = self.sweep.streams[index], self.pointers[index]
        size, stride = stream.dtype.itemsize, stream.strides[-1]
        if stride == 1:
            return self.place(index, f"vldr{_SIZE_LETTERS[size]}", offset, self.active)
        offsets = self._constant_vector(tuple(lane * stride for lane in range(self.lanes)))
        pointer.move_to(self.offsets[index])
        return Address(pointer.held(), index=offsets, index_shift=size.bit_length() - 1)

    def _store(self, index: int, value: Register) -> None:
        mnemonic = f"vstr{_SIZE_LETTERS[self.sweep.streams[index].dtype.itemsize]}.{self.bits}"
        address = self._place(index)
        self.asm.emit(mnemonic, (), value, address=address, predicated=self._masks())
        self.pointers[index].spill()

    def _read(self, index: int) -> Register:
        number = self.steps[index].number
        stream = self.sweep.streams[number]
        has_loops = stream.fold is not None and self.loops_over_taps(stream)
        totals = [self.copy(self.splat(self._identity(stream)))] if has_loops else []

        def visit() -> None:
            value = self._load(stream, self._place(number, self.steps[index].offset))
            if totals:
                self.asm.update(self._fold_mnemonic(stream), totals[0], value)
            else:
                totals.append(value)

        self.over_taps(number, visit)
        self.pointers[number].spill()
        return totals[0]

    def _lookup(self, index: int) -> Register:
        step = self.steps[index]
        (at, offset), table = step.operands, self.sweep.streams[step.number]
        indices, first = self.vector(at), self.steps[offset].number
        bounds = self.steps[at].bounds
        if bounds and bounds[0] < 0 and self.bits < 32:  # narrow offsets count as unsigned
            indices = self._new("vadd.i{}", indices, self.word(-bounds[0]))
            first += bounds[0]
        size = table.dtype.itemsize
        base = self.address(step.number, first * size)
        return self._load(table, Address(base, index=indices, index_shift=size.bit_length() - 1))

    # ---- Folds.

    def _fold_mnemonic(self, stream: Stream) -> str:
        table = _FLOAT_FOLDS if stream.dtype == FLOAT32 else _INTEGER_FOLDS
        if stream.fold not in table:
            raise Unsupported
        return table[stream.fold].format(self.bits)

    def _identity(self, stream: Stream) -> int:
        assert stream.fold
        if stream.dtype == FLOAT32:
            return float_bits(FLOAT_IDENTITIES[stream.fold])
        limit = 1 << self.bits - 1
        identities: dict[Fold, int] = {"max": -limit, "min": limit - 1}
        return identities.get(stream.fold, 0)

    def start_row(self) -> None:
        """Integer sums are kept in one or two core registers, and other folds lane by lane."""
        self._totals: dict[int, tuple[Register, ...]] = {}
        for index, _ in self._folds:
            stream = self.sweep.streams[index]
            if stream.fold == "sum" and stream.dtype != FLOAT32:
                banks: list[Bank] = ["even", "odd"] if stream.dtype.itemsize == 8 else ["even"]
                self._totals[index] = tuple(self.asm.constant(0, bank) for bank in banks)
            else:
                self._totals[index] = (self.copy(self.splat(self._identity(stream))),)

    def _accumulate(self, index: int, value: Register) -> None:
        totals = self._totals[index]
        if totals[0].file == "vector":
            mnemonic, operands = self._fold_mnemonic(self.sweep.streams[index]), [*totals, value]
        elif len(totals) == 1:
            mnemonic, operands = f"vaddva.s{self.bits}", [value]
        elif self.bits == 32:
            mnemonic, operands = "vaddlva.s32", [value]
        else:
            raise Unsupported
        self.asm.emit(mnemonic, totals, *operands, predicated=self._masks())

    def finish_row(self) -> None:
        for index, totals in self._totals.items():
            stream = self.sweep.streams[index]
            if totals[0].file == "vector":
                totals = (self._across_lanes(stream, totals[0]),)
            for n, word in enumerate(totals):
                if index in self.moving:
                    self.asm.store(word, self.pointers[index], self.offsets[index] + 4 * n)
                    self.pointers[index].spill()
                else:
                    self.asm.emit("str", (), word, address=Address(self.address(index), 4 * n))

    def _across_lanes(self, stream: Stream, totals: Register) -> Register:
        mnemonic = self._fold_mnemonic(stream)
        if stream.fold in ("sum", "prod"):
            return floats.across_lanes(self.asm, mnemonic, totals)
        result = self.asm.constant(self._identity(stream) & 0xFFFFFFFF, "any")
        self.asm.emit(mnemonic.replace(".", "v."), (result,), totals)
        return result

    # ---- Arithmetic.

    def _compute(self, index: int) -> Register:
        step = self.steps[index]
        name, operands = step.operation, step.operands
        if name in self._special:
            return self._special[name](index)
        if name == "multiply" and self.constant_of(operands[1]):
            return self._sum(index)
        if name in _WITH_SCALARS:
            if name in _COMMUTATIVE and self._is_uniform(operands[0]):
                operands = operands[::-1]
            return self._new(_WITH_SCALARS[name], *self._vector_and_other(*operands))
        if name in _ON_VECTORS:
            return self._new(_ON_VECTORS[name], *self._vectors(*operands))
        if name in _ON_THE_FPU:
            return floats.lane_by_lane(self.asm, _ON_THE_FPU[name], *self._vectors(*operands))
        if name in floats.FUNCTIONS:
            return floats.FUNCTIONS[name](self._floats(), self.vector(operands[0]))
        raise Unsupported

    def _floats(self) -> floats.FloatWriter:
        return floats.FloatWriter(self.asm, self.word, self.splat)

    def _sum(self, index: int) -> Register:
        return self._add_up(*self.terms(index))

    def _add_up(self, terms: list[Term], constant: int) -> Register:
        """VMLA changes its accumulator, so the sum starts from a term that is not needed again."""

        def is_disposable(term: Term) -> bool:
            return not self._is_uniform(term[0]) and (term[1] != 1 or self.uses[term[0]] == 1)

        start = next(filter(is_disposable, terms), terms[0])
        others = list(terms)
        others.remove(start)
        self._vectors(*(n for n, _ in terms if self.sizes[n] > 1))
        if start[1] == -1 and (plain := next((t for t in others if t[1] == 1), None)):
            others[others.index(plain)], start = start, plain
        total, is_own = self._multiple(*start), is_disposable(start) or start[1] != 1
        for n, factor in others:
            if abs(factor) == 1:
                value = self._scalar(n) if self._is_uniform(n) else self.vector(n)
                total = self._new("vadd.i{}" if factor > 0 else "vsub.i{}", total, value)
            elif is_own:
                self.asm.emit(f"vmla.s{self.bits}", (total,), self.vector(n), self.word(factor))
            else:
                total = self._new("vadd.i{}", total, self._multiple(n, factor))
            is_own = True
        if constant:
            return self._new(
                "vadd.i{}" if constant > 0 else "vsub.i{}", total, self.word(abs(constant))
            )
        return total if is_own else self.copy(total)

    def _multiple(self, index: int, factor: int) -> Register:
        value = self.vector(index)
        return value if factor == 1 else self._new("vmul.i{}", value, self.word(factor))

    def _shift_right(self, index: int) -> Register:
        source, amount = self.steps[index].operands
        bits = self.constant_of(amount)
        if bits is None:
            return self._new("vshl.s{}", self.vector(source), self._negated(amount))
        bits = min(bits, self.bits)
        if self.sole(source, "add", "subtract"):
            (terms, constant), bounds = self.terms(source), self.steps[source].bounds
            fits = bounds and bounds[0] - constant >= -(1 << self.bits - 1)
            if constant == 1 << bits - 1 and fits:
                is_plain = len(terms) == 1 and terms[0][1] == 1
                value = self.vector(terms[0][0]) if is_plain else self._add_up(terms, 0)
                return self._shifted(value, bits, rounding="r")
        return self._shifted(self.vector(source), bits)

    def _shifted(self, value: Register, bits: int, rounding: str = "") -> Register:
        """A right shift is a product's upper half too, if the multiplier has less to do so far."""
        kinds = Counter(each.kind for each in self.asm.code[self._first_instruction :])
        backlog = kinds[Kind.VECTOR_INTEGER] + kinds[Kind.VECTOR_ROUNDING_SHIFT]
        is_behind = backlog - kinds[Kind.VECTOR_MULTIPLY] >= _BACKLOG_TO_SHARE
        if is_behind and bits < self.bits and len(self.steps) <= _MOST_STEPS_TO_SHARE:
            return self._new(
                f"vq{rounding}dmulh.s{{}}", value, self.word(1 << self.bits - 1 - bits)
            )
        return self._new(f"v{rounding}shr.s{{}}", value, bits)

    def _negated(self, index: int) -> Register:
        def negate() -> Register:
            return self._new("vneg.s{}", self.vector(index))

        return self.invariant(("negated", index), negate) if self.is_invariant(index) else negate()

    def _clamp(self, index: int) -> Register:
        source, lowest, highest = self.steps[index].operands
        low, high, bounds = (
            self.steps[lowest].number,
            self.steps[highest].number,
            self.steps[source].bounds,
        )
        assert bounds
        width = saturation_bits(low, high)
        if width and bounds[0] < low and bounds[1] > high:
            # A saturating shift to the top of the lane, and back. It can absorb a right shift.
            spare = left = self.bits - width
            shift = self.sole(source, "shift_right")
            if shift and 0 < (bits := self.constant_of(shift.operands[1]) or 0) < spare:
                source, left = shift.operands[0], spare - bits
            return self._shifted(self._new("vqshl.s{}", self.vector(source), left), spare)
        value = self.vector(source)
        if bounds[0] < low:
            value = self._new("vmax.s{}", value, self.splat(low))
        return self._new("vmin.s{}", value, self.splat(high)) if bounds[1] > high else value

    def _less_if_negative(self, index: int) -> Register:
        value = self.vector(self.steps[index].operands[0])
        return self._new("vadd.i{}", value, self._shifted(value, self.bits - 1))

    def _high_word(self, index: int) -> Register:
        """The doubling multiplies take a core register, and so spare a vector one."""
        step = self.steps[index]
        rounding = "r" if step.operation == "high_rounded" else ""
        multiplier = self.constant_of(step.operands[1])
        if multiplier is not None and multiplier % 2 == 0:
            value = self.vector(step.operands[0])
            return self._new(f"vq{rounding}dmulh.s32", value, self.word(multiplier // 2))
        return self._new(f"v{rounding}mulh.s32", *self._vectors(*step.operands))

    def _select(self, index: int) -> Register:
        test, *choices = self.steps[index].operands
        relation, operands = self.steps[test].operation, self.steps[test].operands
        kind = f"{'i' if relation in ('==', '!=') else 's'}{self.bits}"
        if self.steps[operands[0]].bounds is None:
            kind = "f32"
            if relation in _MIRRORED:  # "lt" and "le" would hold for NaN
                relation, operands = _MIRRORED[relation], operands[::-1]
        self._vectors(*(n for n in (*choices, *operands) if not self._is_uniform(n)))
        values, compared = self._vectors(*choices), self._vector_and_other(*operands)
        self.asm.emit(f"vcmp.{kind}", (), _CONDITIONS[relation], *compared)
        return self.asm.new("vpsel", *values)

    def _quantize(self, index: int) -> Register:
        source, *constants = self.steps[index].operands
        scale, zero_point, low, high = (self.steps[n].number for n in constants)
        divisor = np.int32(scale).view(np.float32)
        steps = self._floats().quantized(
            self.vector(source), divisor, low - zero_point, high - zero_point
        )
        return self._new("vadd.i32", steps, self.word(zero_point)) if zero_point else steps

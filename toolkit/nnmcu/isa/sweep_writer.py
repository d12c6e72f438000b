"""What every instruction set's routines for sweeps share: the loops, the pointers, and the choice
of which constants to keep in registers. A subclass picks the instructions for each step.

A routine is written several times. The first shows which invariants are fetched most often. Then as
many of those stay in registers as leave enough for the rest.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import DType
from nnmcu.isa.allocate import OutOfRegisters, lifetimes, pool
from nnmcu.isa.assembler import Assembler, Pointer, Residency
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Address, Bank, Instruction, Register, RegisterFile
from nnmcu.isa.opcodes import Kind
from nnmcu.isa.routine import Signature
from nnmcu.isa.sweeps import Step, Stream, Sweep, SweepMicrokernel

Offsets = tuple[int, ...]  # in bytes, for each stream
Loop = tuple[int, Offsets]  # a count, and how far the streams move in each pass
Term = tuple[int, int]  # a step, and its whole coefficient
_Room = dict[RegisterFile, int]

_LONGEST_ADVANCE = 255  # bytes by which an access can move its pointer
_MOST_UNROLLED_TAPS = 12
_FREE_REGISTERS = 0, 1, 3  # left to the scheduler, so that it can start work early
_USES_IN_A_LOOP = 8  # what a use within a loop counts for, beside one outside


@dataclass(frozen=True)
class _Residents:
    """What stays in registers throughout a routine."""

    pointers: int  # of the first streams that move
    invariants: tuple[Hashable, ...]  # the most used first


class Unsupported(Exception):
    """The sweep needs an operation that the instruction set lacks."""


def scalar_access(kind: str, dtype: DType) -> str:
    """The mnemonic of a load ("ldr") or a store ("str") of one value."""
    size = {1: "b", 2: "h"}.get(dtype.itemsize, "")
    return kind + "s" * (kind == "ldr" and dtype.kind == "i" and size != "") + size


class SweepWriter:
    """Writes one sweep, `lanes` positions of its innermost loop at a time."""

    technique: str
    lanes = 1
    needs_fpu = False
    low_overhead_loops = False
    most_unrolled = 4  # copies of the steps in one loop
    unrolled_instructions = 64  # what those may add up to
    most_held_pointers = 14

    def __init__(self, sweep: Sweep, cpu: Cpu) -> None:
        self.sweep, self.cpu, self.steps = sweep, cpu, sweep.steps
        self.uses = Counter(operand for step in sweep.steps for operand in step.operands)
        self.uses.update(step for _, step in sweep.results)
        self.sizes: list[int] = []  # roughly, how many steps each one waits for
        for step in sweep.steps:
            self.sizes.append(1 + sum(self.sizes[operand] for operand in step.operands))
        self.moving = [n for n, each in enumerate(sweep.streams) if any(each.strides) or each.taps]
        self._shared = {step.number for step in sweep.steps if step.offset}
        self._results = {step for _, step in sweep.results}
        self._values: dict[int, Register] = {}
        self._spilled: set[int] = set()
        self._spills = False
        self.offsets: Offsets = ()
        self._makers: dict[Hashable, Callable[[], Register]] = {}
        self._files: dict[Hashable, RegisterFile] = {}

    # ---- What a subclass provides.

    def pointer_bank(self, stream: Stream) -> Bank:
        return "low"

    def start(self) -> None:
        """Before all loops."""

    def start_row(self) -> None:
        """Before each run of the innermost loop."""

    def finish_row(self) -> None:
        """After each run of the innermost loop."""

    def position(self) -> None:
        """Computes and stores the results for the `active` lanes at `offsets`."""
        raise NotImplementedError

    # ---- What a subclass may use.

    def constant_of(self, step: int) -> int | None:
        return self.steps[step].number if self.steps[step].operation == "constant" else None

    def is_invariant(self, index: int) -> bool:
        step = self.steps[index]
        is_single = step.operation == "read" and step.number not in self.moving
        return is_single or step.operation == "constant"

    def longest_first(self, indices: Iterable[int]) -> list[int]:
        """The order in which to compute steps that needs the fewest registers, more or less."""
        return sorted(set(indices), key=lambda n: (-self.sizes[n], n))

    def sole(self, index: int, *operations: str) -> Step | None:
        """The step, if it is one of these and has one reader, whose instructions may absorb it."""
        step = self.steps[index]
        return step if step.operation in operations and self.uses[index] == 1 else None

    def terms(self, index: int) -> tuple[list[Term], int]:
        """A sum, a difference or a multiple as its terms, the longest first, and a constant."""
        terms: list[Term] = []

        def expand(n: int, factor: int) -> int:
            step = self.steps[n]
            if step.operation == "constant":
                return factor * step.number
            if n == index or self.uses[n] == 1:
                if step.operation in ("add", "subtract"):
                    sign = 1 if step.operation == "add" else -1
                    first, second = step.operands
                    return expand(first, factor) + expand(second, sign * factor)
                if step.operation == "multiply" and (by := self.constant_of(step.operands[1])):
                    return expand(step.operands[0], factor * by)
            terms.append((n, factor))
            return 0

        constant = expand(index, 1)
        return sorted(terms, key=lambda term: -self.sizes[term[0]]), constant

    def computed(self, index: int, compute: Callable[[int], Register]) -> Register:
        """A step's value at this position, computed once. An input may be read again."""
        if self._spills and self.steps[index].operation == "read" and index not in self._results:
            return compute(index)  # nothing is stored before the results are all known
        if index not in self._values:
            self._values[index] = value = compute(index)
            if self._spills and (self.uses[index] > 1 or index in self._results):
                self._spill(index, value)
            return value
        if index not in self._spilled:
            return self._values[index]
        value = Register(self._values[index].bank)
        mnemonic = "vldrw.u32" if value.file == "vector" else "ldr"
        self.asm.emit(mnemonic, (value,), address=self._slots[index])
        return value

    def _spill(self, index: int, value: Register) -> None:
        mnemonic, words = ("vstrw.32", 4) if value.file == "vector" else ("str", 1)
        if index not in self._slots:
            self._slots[index], *_ = (self.asm.slot() for _ in range(words))
        if self._slots[index].offset not in self.asm.reach(mnemonic):
            raise OutOfRegisters
        self.asm.emit(mnemonic, (), value, address=self._slots[index])
        self._spilled.add(index)

    def _drop_unused_loads(self) -> None:
        """A writer may ask for a value only to have it computed early."""
        used = {register for each in self.asm.code for register in each.uses}
        self.asm.code = [
            each
            for each in self.asm.code
            if not (each.kind is Kind.LOAD and used.isdisjoint(each.writes) and _is_plain(each))
        ]

    def invariant(self, key: Hashable, make: Callable[[], Register]) -> Register:
        """A value that is the same at every position. It must not be changed."""
        if key in self._kept:
            return self._kept[key]
        self._wanted[key] += _USES_IN_A_LOOP**self._depth
        register = make()
        self._makers[key], self._files[key] = make, register.file
        return register

    def word(self, value: int) -> Register:
        value &= 0xFFFFFFFF

        def make() -> Register:
            if value < 1 << 16:
                return self.asm.constant(value, "any")
            return self.from_constants((value,), "ldr")

        return self.invariant(("word", value), make)

    def from_constants(self, words: tuple[int, ...], mnemonic: str) -> Register:
        if words not in self._places:
            self._places[words] = 4 * sum(map(len, self._places))
        return self.asm.load(self._constants, self._places[words], mnemonic)

    def place(self, stream: int, mnemonic: str, offset: int = 0, lanes: int = 1) -> Address:
        """Of a stream's present values, `offset` further on. The access moves the pointer past
        them, unless others near them are read too."""
        described, pointer = self.sweep.streams[stream], self.pointers[stream]
        size = described.dtype.itemsize
        at, step = self.offsets[stream] + offset * size, lanes * described.strides[-1] * size
        if 0 < abs(step) <= _LONGEST_ADVANCE and not described.taps and stream not in self._shared:
            return pointer.advancing(at, mnemonic, step)
        return pointer.at(at, mnemonic)

    def single_value(self, stream: int) -> Register:
        """Of a stream that does not move."""

        def make() -> Register:
            value = self._start_of(stream, "any")
            mnemonic = scalar_access("ldr", self.sweep.streams[stream].dtype)
            self.asm.emit(mnemonic, (value,), address=Address(value))
            return value

        return self.invariant(("value", stream), make)

    def address(self, stream: int, offset: int = 0) -> Register:
        """Of a stream that does not move, plus some bytes."""

        def make() -> Register:
            register = self._start_of(stream, "any")
            self.asm.add_constant(register, offset)
            return register

        return self.invariant(("address", stream, offset), make)

    def over_taps(self, index: int, visit: Callable[[], None]) -> None:
        """Calls `visit` with `offsets` at each tap of a stream's window."""
        stream, start = self.sweep.streams[index], self.offsets
        size, others = stream.dtype.itemsize, range(len(start))
        loops = [(n, tuple(step * size * (k == index) for k in others)) for n, step in stream.taps]
        self._nest(loops, _MOST_UNROLLED_TAPS, visit, body_has_loops=False)
        self.offsets = start

    @staticmethod
    def loops_over_taps(stream: Stream) -> bool:
        return _has_loops([count for count, _ in stream.taps], _MOST_UNROLLED_TAPS)

    # ---- The routine.

    def microkernel(self) -> SweepMicrokernel | None:
        """If the registers run out, every value that is needed later waits on the stack."""
        if not all(step.fits(32) for step in self.steps):
            return None
        with suppress(Unsupported, OutOfRegisters):
            for spills in (False, True):
                self._spills = spills
                if found := self._fastest():
                    return found
        return None

    def _fastest(self) -> SweepMicrokernel | None:
        """Of a few that keep more or less in registers."""
        self._write(1, _Residents(0, ()))
        wanted = tuple(key for key, count in self._wanted.most_common() if count > 1)
        most = len(self.moving)
        if most > self.most_held_pointers:  # the others must pass through registers of that bank
            most = self.most_held_pointers - 2
        residents, tried, found = _Residents(most, wanted), set(), []
        for free in _FREE_REGISTERS:
            residents = self._fitting(residents, free)
            if residents not in tried:
                tried.add(residents)
                copies = min(max(self.unrolled_instructions // self._length, 1), self.most_unrolled)
                with suppress(OutOfRegisters):
                    self._write(copies, residents)
                    found.append(self._finish())
        return min(found, key=lambda each: each.cycles, default=None)

    def _fitting(self, residents: _Residents, free: int) -> _Residents:
        """Gives up the least useful residents, until `free` registers of each file are left."""
        while True:
            self._write(1, residents)
            pointers, kept = residents.pointers, list(residents.invariants)
            for file, spare in self._spare_registers().items():
                missing = max(free - spare, 0)
                given_up = [key for key in kept if self._files[key] == file][::-1][:missing]
                kept = [key for key in kept if key not in given_up]
                if file == "core" and not given_up:
                    pointers = max(pointers - missing, 0)
            if (fewer := _Residents(pointers, tuple(kept))) == residents:
                return residents
            residents = fewer

    def _spare_registers(self) -> _Room:
        spans, spare = lifetimes(self.asm.code), {}
        banks: dict[RegisterFile, Bank] = {"core": "any", "float": "float", "vector": "vector"}
        for file, bank in banks.items():
            changes = np.zeros(len(self.asm.code) + 2, int)
            for register, (first, last) in spans.items():
                if register.file == file:
                    changes[first + 1] += 1
                    changes[last + 1] -= 1
            spare[file] = len(pool(bank, self.cpu)) - int(changes.cumsum().max())
        return spare

    def _finish(self) -> SweepMicrokernel:
        name = self.sweep.name
        signature = Signature(
            f"{self.technique.lower()}_{name}",
            f"Sweeps its streams with {self.technique} instructions: {name.replace('_', ' ')}.",
            ("const void *const *streams", "const void *constants"),
        )
        del self.asm.pointers[len(signature.pointers) :]  # the others are not arguments
        words = np.array([word for words in self._places for word in words], np.uint32)
        routine = self.asm.finish(signature)
        return SweepMicrokernel(self.technique, routine, self._count, words, self.needs_fpu)

    def _start_of(self, stream: int, bank: Bank) -> Register:
        register = Register(bank)
        self.asm.emit("ldr", (register,), address=self._starts.at(4 * stream, "ldr"))
        return register

    def _write(self, copies: int, residents: _Residents) -> None:
        sweep, self.asm = self.sweep, Assembler(self.cpu, Residency.ALL)
        self._starts, self._constants = self.asm.arguments(False, False, banks=("any", "any"))
        self._places: dict[tuple[int, ...], int] = {}  # of the constants, in bytes
        self._wanted: Counter[Hashable] = Counter()
        self._kept: dict[Hashable, Register] = {}
        self._slots: dict[int, Address] = {}  # of spilled steps
        self._depth, self._count = 0, 1
        self.pointers: dict[int, Pointer] = {}
        for rank, n in reversed(list(enumerate(self.moving))):
            start = self._start_of(n, self.pointer_bank(sweep.streams[n]))
            self.pointers[n] = Pointer(self.asm, start, rank >= residents.pointers, start.bank)
            self.pointers[n].spill()
        self.asm.pointers += self.pointers.values()
        for key in residents.invariants:
            self._kept[key] = self._makers[key]()
        self.offsets = (0,) * len(sweep.streams)
        self.start()

        strides = zip(
            *([n * s.dtype.itemsize for n in s.strides] for s in sweep.streams), strict=True
        )
        *outer, (length, steps) = zip(sweep.counts, strides, strict=True)
        whole, rest = divmod(length, self.lanes)
        inner = [(whole, tuple(step * self.lanes for step in steps))]
        tap_loops = any(map(self.loops_over_taps, sweep.streams))

        def write_position(active: int = self.lanes) -> None:
            self.active, before = active, len(self.asm.code)
            self._values, self._spilled = {}, set()
            self.position()
            self._length = len(self.asm.code) - before

        def write_row() -> None:
            start = self.offsets
            self.start_row()
            self._nest(inner, copies, write_position, tap_loops, is_outermost=not outer)
            if rest:
                write_position(rest)
            self.offsets = start
            self.finish_row()

        row_loops = tap_loops or _has_loops([whole], copies)
        self._nest(outer, copies // (whole + bool(rest)), write_row, row_loops, is_outermost=True)
        self._drop_unused_loads()

    def _nest(
        self,
        loops: Sequence[Loop],
        copies: int,
        body: Callable[[], None],
        body_has_loops: bool,
        is_outermost: bool = False,
    ) -> None:
        """Writes loops around about `copies` of the body, and leaves `offsets` past their end."""
        if not loops:
            body()
            return
        (count, steps), inner = loops[0], [count for count, _ in loops[1:]]
        start, unroll = self.offsets, _unroll(count, inner, copies)
        write = functools.partial(self._nest, loops[1:], copies, body, body_has_loops)

        def write_passes(first: int, stop: int) -> None:
            for n in range(first, stop + 1):
                self.offsets = tuple(a + n * b for a, b in zip(start, steps, strict=True))
                if n < stop:
                    write()

        passes, first = count // unroll, 0
        if passes > 1:
            is_innermost = not body_has_loops and not _has_loops(inner, copies)
            moves = [unroll * step for step in steps]
            with self._loop(None if is_outermost else passes, moves, is_innermost):
                write_passes(0, unroll)
            if is_outermost:  # after a loop that is counted at run time, offsets start from its end
                self._count = passes
            first, count = 0 if is_outermost else passes * unroll, count % unroll
        write_passes(first, first + count)

    @contextmanager
    def _loop(self, passes: int | None, steps: Sequence[int], is_innermost: bool) -> Iterator[None]:
        moves = {pointer: steps[n] for n, pointer in self.pointers.items()}
        ends = {pointer: pointer.position + step for pointer, step in moves.items()}
        low_overhead = is_innermost and self.low_overhead_loops
        self._depth += 1
        with self.asm.loop(passes, moves, low_overhead):
            yield
            for pointer, end in ends.items():  # one by one, so that spilled ones share a register
                pointer.move_to(end)
                pointer.spill()
        self._depth -= 1


def _is_plain(load: Instruction) -> bool:
    """Whether it changes nothing but its result."""
    return load.defines == load.writes


def _unroll(count: int, inner: Sequence[int], copies: int) -> int:
    """The passes to write out, if possible so that none is left over."""
    most = max(copies // math.prod(inner), 1)
    if count < 2 * most:
        return max(count, 1)
    return next((n for n in range(most, most // 2, -1) if count % n == 0), most)


def _has_loops(counts: Sequence[int], copies: int) -> bool:
    return any(count > _unroll(count, counts[n + 1 :], copies) for n, count in enumerate(counts))

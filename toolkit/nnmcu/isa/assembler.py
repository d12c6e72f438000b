"""Writing a routine: virtual registers, counted loops, and pointers that move lazily."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import IntEnum

from nnmcu.isa.allocate import OutOfRegisters, allocate
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import (
    NARROW_REACH,
    STACK,
    Address,
    Bank,
    Instruction,
    Lane,
    Operand,
    Register,
)
from nnmcu.isa.listing import listing
from nnmcu.isa.opcodes import opcode
from nnmcu.isa.routine import Routine, Signature
from nnmcu.isa.schedule import schedule

_COUNT_SLOT = Address(STACK, 0)
_REGISTER_ARGUMENTS = 4
_RESCHEDULING = threading.Lock()  # it renumbers the registers of a routine that threads may share
_VECTOR_ACCESSES = ("vldrb", "vldrh", "vldrw", "vstrb", "vstrh", "vstrw")


class Residency(IntEnum):
    """How much a routine keeps in registers, beside what it computes with. The rest is spilled."""

    LEAST = 0
    COUNTERS = 1  # those of the inner loops
    ALL = 2  # and every pointer, and constants that would otherwise be loaded again


class Pointer:
    """An argument. Offsets count from its value on entry, as in the first pass of every loop.

    A spilled pointer lives on the stack, and takes a register only from its first use in a
    stretch of code to its last.
    """

    def __init__(
        self, asm: Assembler, register: Register, spilled: bool, bank: Bank = "low"
    ) -> None:
        self.asm, self.bank = asm, bank
        self.register: Register | None = register
        self.slot = asm.slot() if spilled else None
        self.position = 0  # the offset that its value stands at
        self.changed = True

    def held(self) -> Register:
        if self.register is None:
            assert self.slot
            self.register = self.asm.reload(self.slot, self.bank)
        return self.register

    def spill(self) -> None:
        if self.slot and self.register:
            if self.changed:
                self.asm.emit("str", (), self.register, address=self.slot)
            self.register, self.changed = None, False

    def move_to(self, offset: int) -> None:
        if offset != self.position:
            self.asm.add_constant(self.held(), offset - self.position)
            self.position, self.changed = offset, True

    def at(self, offset: int, mnemonic: str) -> Address:
        """The address for an access. The pointer moves there if the offset is out of reach."""
        if offset - self.position not in self.asm.reach(mnemonic):
            self.move_to(offset)
        return Address(self.held(), offset - self.position)

    def advancing(self, offset: int, mnemonic: str, step: int) -> Address:
        """The same, but the access also moves the pointer `step` bytes on, if it can."""
        reach = self.asm.reach(mnemonic)  # afterwards, it adds no more than it could subtract
        if offset != self.position or step not in reach or step > -reach.start:
            return self.at(offset, mnemonic)
        self.position, self.changed = offset + step, True
        return Address(self.held(), step, advances=True)


class Assembler:
    """Collects a routine's instructions in their plain order. `finish` schedules them."""

    def __init__(self, cpu: Cpu, residency: Residency = Residency.LEAST) -> None:
        self.cpu, self.thumb2, self.residency = cpu, cpu.thumb2, residency
        self.code: list[Instruction] = []
        self.pointers: list[Pointer] = []
        self.kept: dict[int, Register] = {}  # constants that are made once, ahead of the loops
        self._slots = 1  # the first holds the run-time count
        self._counts: list[int | None] = []  # of the open loops
        self._labels = 0

    def arguments(self, *spillable: bool, banks: Sequence[Bank] = ()) -> list[Pointer]:
        """The pointer arguments. With `banks`, they are first moved out of r0 to r3 into those."""
        given = [Register("low", number, fixed=True) for number in range(_REGISTER_ARGUMENTS)]
        if len(spillable) < _REGISTER_ARGUMENTS:
            self.emit("str", (), given[len(spillable)], address=_COUNT_SLOT)
        for number, may_spill in enumerate(spillable):
            spilled, register = may_spill and self.residency < Residency.ALL, given[number]
            if banks and not spilled:
                register = self.new("mov", register, bank=banks[number])
            self.pointers.append(
                Pointer(self, register, spilled, banks[number] if banks else "low")
            )
        self.barrier()
        return list(self.pointers)

    def slot(self) -> Address:
        """A word of the stack."""
        self._slots += 1
        return Address(STACK, 4 * (self._slots - 1))

    def reach(self, mnemonic: str) -> range:
        """The offsets that a load or a store can have."""
        if mnemonic.startswith(_VECTOR_ACCESSES):
            size = opcode(mnemonic, vector=True).item_bytes
            return range(-127 * size, 128 * size, size)
        if mnemonic in ("vldr", "vstr", "ldrd", "strd"):
            return range(-1020, 1024, 4)
        return range(-255, 4096) if self.thumb2 else range(NARROW_REACH[mnemonic] + 1)

    def emit(
        self,
        mnemonic: str,
        results: tuple[Register | Lane, ...] = (),
        *operands: Operand,
        address: Address | None = None,
        predicated: bool = False,
    ) -> None:
        repeats, in_passes = math.prod(filter(None, self._counts)), None in self._counts
        self.code.append(
            Instruction(mnemonic, results, operands, address, predicated, repeats, in_passes)
        )

    def new(self, mnemonic: str, *operands: Operand, bank: Bank | None = None) -> Register:
        """An instruction whose result goes to a new register, by default of its operands' file."""
        for each in operands:
            if bank is None and isinstance(each, Register) and each.file != "core":
                bank = each.file
        result = Register(bank or "any")
        self.emit(mnemonic, (result,), *operands)
        return result

    def update(self, mnemonic: str, register: Register, *operands: Operand) -> Register:
        """`mnemonic register, register, operands`"""
        self.emit(mnemonic, (register,), register, *operands)
        return register

    def load(self, pointer: Pointer, offset: int, mnemonic: str = "ldr") -> Register:
        if mnemonic.startswith("ldrs") and not self.thumb2:  # a signed load there takes no offset
            size = mnemonic[-1]
            return self.new("sxt" + size, self.load(pointer, offset, "ldr" + size))
        result = Register("float" if mnemonic == "vldr" else "low")
        if mnemonic.startswith(_VECTOR_ACCESSES):
            result = Register("vector")
        self.emit(mnemonic, (result,), address=pointer.at(offset, mnemonic))
        return result

    def store(
        self,
        value: Register,
        pointer: Pointer,
        offset: int,
        mnemonic: str = "str",
        predicated: bool = False,
    ) -> None:
        self.emit(mnemonic, (), value, address=pointer.at(offset, mnemonic), predicated=predicated)

    def reload(self, slot: Address, bank: Bank = "low") -> Register:
        value = Register(bank)
        self.emit("ldr", (value,), address=slot)
        return value

    def constant(self, value: int, bank: Bank = "low") -> Register:
        """Any 32-bit number; on Thumb-1, one that is not negative."""
        if self.thumb2:
            result = self.new("movw", value & 0xFFFF, bank=bank)
            if value >> 16:
                self.emit("movt", (result,), value >> 16 & 0xFFFF)
            return result
        if value < 256:
            return self.new("movs", value, bank="low")
        result = self.update("lsls", self.constant(value >> 8), 8)
        return self.update("adds", result, value & 255) if value & 255 else result

    def add_constant(self, register: Register, value: int) -> None:
        name, size = "add" if value > 0 else "sub", abs(value)
        if self.thumb2 and size >= 4096 and size // (size & -size) < 256:  # 8 bits, shifted
            self.update(name, register, size)
        elif self.thumb2:
            for part in (size & 0xFFF, size & 0xFF000, size & 0xFF00000):
                if part:
                    self.update(name + "w" if part < 4096 else name, register, part)
        elif size > 4 * 255:
            self.update(name + "s", register, self.constant(size))
        else:
            for start in range(0, size, 255):
                self.update(name + "s", register, min(size - start, 255))

    def barrier(self) -> None:
        """Nothing is scheduled across it, so later loads see earlier stores. Pointers spill."""
        for pointer in self.pointers:
            pointer.spill()
        self.emit("barrier")

    @contextmanager
    def resident(self, pointer: Pointer) -> Iterator[None]:
        """For a stretch with registers to spare: its loops keep this pointer and their counters."""
        pointer.held()
        before = pointer.slot, self.residency
        pointer.slot, self.residency = None, max(self.residency, Residency.COUNTERS)
        yield
        pointer.slot, self.residency = before

    @contextmanager
    def loop(
        self, count: int | None, steps: Mapping[Pointer, int], low_overhead: bool = False
    ) -> Iterator[None]:
        """Runs the block `count` times, moving the pointers by their steps after each pass.

        The outermost loop has the count None, which stands for the routine's last argument. An
        innermost loop may be `low_overhead` on ARMv8.1-M: it then takes LR, and no cycles.
        """
        assert count != 0, "the test comes after the first pass"
        if count == 1:
            yield
            return
        entry = {pointer: pointer.position for pointer in self.pointers}
        passes, test = None, None
        if low_overhead:
            total = self.reload(_COUNT_SLOT) if count is None else self.constant(count)
            passes = self.new("dls", total, bank="loop")
        elif count is None or self.residency >= Residency.COUNTERS:
            test = self._counter(count)
        else:
            test = self._limit(count, steps)
        self.barrier()
        self._labels += 1
        label = str(self._labels)
        self._counts.append(count)
        self.emit("label", (), label)
        yield
        for pointer in self.pointers:
            pointer.move_to(entry[pointer] + steps.get(pointer, 0))
        if test:
            test()
        for pointer in self.pointers:
            pointer.spill()
            pointer.position = entry[pointer] + (count or 0) * steps.get(pointer, 0)
        if passes:
            self.emit("le", (passes,), label)
        else:
            self.emit("bne", (), label)
        self._counts.pop()

    @contextmanager
    def loop_while_nonzero(self, expected: int) -> Iterator[Callable[[Register], None]]:
        """Runs the block until the register that it finally tests is zero. It moves no pointer.

        Its cost is that of `expected` passes.
        """
        self.barrier()
        self._labels += 1
        label = str(self._labels)
        self._counts.append(expected)
        self.emit("label", (), label)
        yield lambda register: self.emit("cmp", (), register, 0)
        self.emit("bne", (), label)
        self._counts.pop()

    def _counter(self, count: int | None) -> Callable[[], object]:
        """Sets up a loop's count. The result counts a pass, and sets the flags."""
        slot = _COUNT_SLOT
        if count is not None and self.residency >= Residency.COUNTERS:
            counter = self.constant(count)
        elif count is None and self.residency == Residency.ALL:
            counter = self.reload(slot)
        else:
            if count is not None:
                self.emit("str", (), self.constant(count), address=(slot := self.slot()))
            return lambda: self.emit(
                "str", (), self.update("subs", self.reload(slot), 1), address=slot
            )
        return lambda: self.update("subs", counter, 1)

    def _limit(self, count: int, steps: Mapping[Pointer, int]) -> Callable[[], object]:
        """The same, by comparing a pointer with its last value: one cycle less on the stack."""
        for pointer, step in steps.items():
            if self.thumb2 and not pointer.slot and 0 < count * step < 4096:
                slot, register = self.slot(), pointer.held()
                self.emit("str", (), self.new("addw", register, count * step), address=slot)
                return lambda: self.emit("cmp", (), register, self.reload(slot))
        return self._counter(count)

    def finish(self, signature: Signature) -> Routine:
        """Raises OutOfRegisters."""
        assert len(signature.pointers) == len(self.pointers)
        build = functools.partial(self._build, signature, True)
        try:
            routine = build(thorough=False)
        except OutOfRegisters:  # there may be enough, but not in the banks that they must be in
            allocate(self.code, self.cpu)
            build = functools.partial(self._build, signature, False)
            routine = build(thorough=False)

        @functools.cache
        def rescheduled() -> Routine:
            with _RESCHEDULING, suppress(OutOfRegisters):
                return build(thorough=True)
            return routine

        if self.cpu.timing.repays_search and not self.cpu.is_draft:
            return replace(routine, rescheduled=rescheduled)
        return routine

    def _build(self, signature: Signature, hoists_core_registers: bool, thorough: bool) -> Routine:
        code = schedule(self.code, self.cpu, hoists_core_registers, thorough)
        return listing(signature, code, allocate(code, self.cpu), self._slots, self.cpu)


def assemble(
    signature: Signature,
    write: Callable[[Assembler], None],
    cpu: Cpu,
    most: Residency = Residency.ALL,
) -> Routine | None:
    """The routine at the highest residency that fits. None if the core has too few registers.

    A writer that can tell so early may raise OutOfRegisters itself.
    """
    for residency in reversed(list(Residency)[: most + 1]):
        asm = Assembler(cpu, residency)
        try:
            write(asm)
            return asm.finish(signature)
        except OutOfRegisters:
            continue
        finally:  # they refer back to it, which would leave all its code to the collector
            asm.pointers.clear()
    return None

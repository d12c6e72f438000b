"""Writing a routine: virtual registers, counted loops, and pointers that move lazily."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from nnmcu.isa.encode import Routine, encode
from nnmcu.isa.instructions import (
    BARRIER,
    NARROW_REACH,
    STACK,
    Address,
    Bank,
    Instruction,
    Operand,
    Register,
)
from nnmcu.isa.schedule import OutOfRegisters, allocate, gather_loads


class Pointer:
    """An argument. Offsets count from its value on entry, as in the first pass of every loop.

    A parked pointer lives on the stack, and takes a register only from its first use in a
    stretch of code to its last.
    """

    def __init__(self, asm: Assembler, number: int, parked: bool) -> None:
        self.asm = asm
        self.register: Register | None = Register("low", number)
        self.slot = asm.slot() if parked and asm.comfort < 2 else None
        self.position = 0  # the offset that its value stands at
        self.changed = True

    def held(self) -> Register:
        if self.register is None:
            assert self.slot
            self.register = self.asm.fetch(self.slot)
        return self.register

    def park(self) -> None:
        if self.slot and self.register:
            if self.changed:
                self.asm.emit("str", (), self.register, address=self.slot)
            self.register, self.changed = None, False

    def move_to(self, offset: int) -> None:
        if offset != self.position:
            self.asm.add_constant(self.held(), offset - self.position)
            self.position, self.changed = offset, True

    def at(self, offset: int, instruction: str) -> Address:
        if instruction.startswith("v"):
            low, high = -1020, 1020
        else:
            low, high = (-255, 4095) if self.asm.thumb2 else (0, NARROW_REACH[instruction])
        if not low <= offset - self.position <= high:
            self.move_to(offset)
        return Address(self.held(), offset - self.position)


class Assembler:
    """With more `comfort`, more stays in registers: from 1 the counters of loops, and from 2
    everything else that would be parked or loaded again."""

    def __init__(self, thumb2: bool, comfort: int = 0) -> None:
        self.thumb2 = thumb2
        self.code: list[Instruction] = []
        self.pointers: list[Pointer] = []
        self.comfort = comfort
        self._slots = 1  # the first holds the run-time count
        self._counts: list[int | None] = []  # of the open loops
        self._labels = 0

    def arguments(self, *parked: bool) -> list[Pointer]:
        """The pointer arguments, each parked or not. The run-time count follows them."""
        self.pointers = [Pointer(self, number, each) for number, each in enumerate(parked)]
        if len(parked) < 4:
            self.emit("str", (), Register("low", len(parked)), address=Address(STACK, 0))
        self.barrier()
        return self.pointers

    @property
    def _runs(self) -> int:
        return math.prod(count or 1 for count in self._counts)

    @property
    def _in_passes(self) -> bool:
        return None in self._counts

    def slot(self) -> Address:
        self._slots += 1
        return Address(STACK, 4 * (self._slots - 1))

    def emit(
        self,
        name: str,
        sets: tuple[Register, ...] = (),
        *operands: Operand,
        address: Address | None = None,
    ) -> None:
        self.code.append(Instruction(name, sets, operands, address, self._runs, self._in_passes))

    def new(self, name: str, *operands: Operand, bank: Bank = "any") -> Register:
        """An instruction whose result goes to a new register."""
        result = Register("float" if name.startswith("v") else bank)
        self.emit(name, (result,), *operands)
        return result

    def update(self, name: str, register: Register, *operands: Operand) -> Register:
        """`name register, register, operands`"""
        self.emit(name, (register,), register, *operands)
        return register

    def load(self, pointer: Pointer, offset: int, name: str = "ldr") -> Register:
        if name.startswith("ldrs") and not self.thumb2:  # a signed load there takes no offset
            return self.new("sxt" + name[-1], self.load(pointer, offset, "ldr" + name[-1]))
        result = Register("float" if name == "vldr" else "low")
        self.emit(name, (result,), address=pointer.at(offset, name))
        return result

    def store(self, value: Register, pointer: Pointer, offset: int, name: str = "str") -> None:
        self.emit(name, (), value, address=pointer.at(offset, name))

    def constant(self, value: int) -> Register:
        """A number that is not negative."""
        if self.thumb2 and value < 1 << 16:
            return self.new("movw", value, bank="low")
        if value < 256:
            return self.new("movs", value, bank="low")
        result = self.update("lsls" if not self.thumb2 else "lsl", self.constant(value >> 8), 8)
        return self.update("adds", result, value & 255) if value & 255 else result

    def add_constant(self, register: Register, value: int) -> None:
        name, size = "add" if value > 0 else "sub", abs(value)
        if self.thumb2:
            for part in (size & 0xFFF, size & 0xFF000, size & 0xFF00000):
                if part:
                    self.update(name + "w" if part < 4096 else name, register, part)
        elif size > 4 * 255:
            self.update(name + "s", register, self.constant(size))
        else:
            for start in range(0, size, 255):
                self.update(name + "s", register, min(size - start, 255))

    def barrier(self) -> None:
        """Parks what is parked, and keeps later loads after earlier stores."""
        for pointer in self.pointers:
            pointer.park()
        self.emit(BARRIER)

    @contextmanager
    def loop(self, count: int | None, steps: Mapping[Pointer, int]) -> Iterator[None]:
        """Runs the block `count` times, moving the pointers by their steps after each pass.

        The outermost loop has the count None, which stands for the routine's last argument.
        """
        assert count != 0, "the test comes after the first pass"
        if count == 1:
            yield
            return
        entry = {pointer: pointer.position for pointer in self.pointers}
        test = self._counter(count) if count is None or self.comfort else self._limit(count, steps)
        self.barrier()
        self._labels += 1
        label = self._labels
        self._counts.append(count)
        self.emit(f"{label}:")
        yield
        for pointer in self.pointers:
            pointer.move_to(entry[pointer] + steps.get(pointer, 0))
        test()
        for pointer in self.pointers:
            pointer.park()
            pointer.position = entry[pointer] + (count or 0) * steps.get(pointer, 0)
        self.emit("bne", (), f"{label}b")
        self._counts.pop()

    def _counter(self, count: int | None) -> Callable[[], object]:
        """Sets up a loop's count. The result counts a pass, and sets the flags."""
        slot = Address(STACK, 0)
        if count is not None and self.comfort:
            counter = self.constant(count)
        elif count is None and self.comfort == 2:
            counter = self.fetch(slot)
        else:
            if count is not None:
                self.emit("str", (), self.constant(count), address=(slot := self.slot()))
            return lambda: self.emit(
                "str", (), self.update("subs", self.fetch(slot), 1), address=slot
            )
        return lambda: self.update("subs", counter, 1)

    def _limit(self, count: int, steps: Mapping[Pointer, int]) -> Callable[[], object]:
        """The same, by comparing a pointer with its last value: one cycle less on the stack."""
        for pointer, step in steps.items():
            if self.thumb2 and not pointer.slot and 0 < count * step < 4096:
                slot, register = self.slot(), pointer.held()
                self.emit("str", (), self.new("addw", register, count * step), address=slot)
                return lambda: self.emit("cmp", (), register, self.fetch(slot))
        return self._counter(count)

    def fetch(self, slot: Address) -> Register:
        value = Register("low")
        self.emit("ldr", (value,), address=slot)
        return value

    def finish(self) -> Routine:
        code = gather_loads(self.code) if self.thumb2 else self.code
        registers = allocate(code, self.thumb2)
        return encode(code, registers, self._slots, len(self.pointers), self.thumb2)


def assemble(
    write: Callable[[Assembler], None], thumb2: bool, most_comfort: int = 2
) -> Routine | None:
    """The routine at its fastest level of comfort. None if the core has too few registers."""
    routines = []
    for comfort in range(most_comfort + 1):
        asm = Assembler(thumb2, comfort)
        write(asm)
        try:
            routines.append(asm.finish())
        except OutOfRegisters:
            break
    return min(routines, key=lambda routine: routine.pass_cycles, default=None)

"""The passes of an FFT as routines: loops around one of the butterflies of `ops.butterflies`.

The same loops are written in C for any core, and in assembly for an instruction set that offers
a `ButterflyArithmetic`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Literal

from nnmcu.ctext import CText, c_float, plus, times
from nnmcu.isa.assembler import Assembler, Pointer, assemble
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Address, Register
from nnmcu.isa.routine import CALL_CYCLES, Routine, Signature
from nnmcu.ops.butterflies import Butterfly, Step
from nnmcu.ops.fourier import split_factor

ValueType = Literal["float", "int16_t", "int32_t"]
_BYTES = {"float": 4, "int16_t": 2, "int32_t": 4}
_SPILLED_BYTES_PER_STEP = 4  # at most, by a compiler that has only the 8 registers of Thumb-1
_POINTERS = ("low", "high", "table")


@dataclass(frozen=True)
class Loop:
    """A count, and by how many values each pass moves the three pointers."""

    count: int
    low: int = 0
    high: int = 0
    table: int = 0


@dataclass(frozen=True)
class FourierPass:
    """A butterfly within loops. The routine's `count` is that of the first loop."""

    name: str
    description: str
    butterfly: Butterfly
    loops: tuple[Loop, ...]
    low_span: int  # the values between two of the butterfly's slots on that side
    high_span: int
    low_type: ValueType
    high_type: ValueType  # leaves read their samples there
    shift: int = 0  # of an integer sample, once it is windowed

    @property
    def is_float(self) -> bool:
        return self.low_type == "float"

    @property
    def types(self) -> dict[str, ValueType]:
        table: ValueType = "float" if self.is_float else "int16_t"
        return {"low": self.low_type, "high": self.high_type, "table": table}

    @property
    def signature(self) -> Signature:
        stores_high = any(side == "high" for side, _ in self.butterfly.stores)
        low, high, table = (f"{self.types[name]} *{name}" for name in _POINTERS)
        pointers = low, high if stores_high else f"const {high}", f"const {table}"
        return Signature(self.name, self.description, pointers)

    def position(self, side: str, number: int) -> int:
        return number * (self.low_span if side == "low" else self.high_span)


@dataclass(frozen=True)
class ButterflyArithmetic:
    """The instructions for a butterfly's steps."""

    def constants(self, asm: Assembler, each: FourierPass) -> dict[float, Register]:
        """Those that stay in registers throughout the routine, by their numbers."""
        return {}

    def hold_factors(self, body: Body) -> None:
        """May load the table's entries now, before a loop that does not change them."""

    def write(self, body: Body) -> None:
        raise NotImplementedError


@functools.lru_cache(maxsize=256)
def fourier_routine(each: FourierPass, arithmetic: ButterflyArithmetic | None, cpu: Cpu) -> Routine:
    """In assembly if there is an arithmetic, and registers enough for the butterfly."""
    in_c = _in_c(each)
    if arithmetic is None:
        return in_c

    def write(asm: Assembler) -> None:
        pointers = dict(zip(_POINTERS, asm.arguments(False, False, True), strict=True))
        body = Body(asm, each, pointers, arithmetic.constants(asm, each))
        with ExitStack() as loops:
            for number, loop in enumerate(each.loops):
                steps = {
                    pointers[name]: getattr(loop, name) * _BYTES[each.types[name]]
                    for name in _POINTERS
                }
                if number and loop.count > 1 and not loop.table:
                    arithmetic.hold_factors(body)
                loops.enter_context(asm.loop(loop.count if number else None, steps))
            arithmetic.write(body)

    routine = assemble(each.signature, write, cpu)
    if routine is None:
        return in_c
    return replace(routine, without_fpu=in_c) if each.is_float else routine


class Body:
    """One butterfly as it is written in assembly: where its slots are, and what has been made."""

    def __init__(
        self,
        asm: Assembler,
        each: FourierPass,
        pointers: Mapping[str, Pointer],
        constants: Mapping[float, Register],
    ) -> None:
        self.asm, self.each, self.pointers, self.constants = asm, each, pointers, constants
        self.values: dict[Step, Register] = {}
        self._bases: dict[str, list[tuple[int, Register]]] = {name: [] for name in pointers}

    @property
    def computed_steps(self) -> list[Step]:
        """Those with operands. Loads and constants are left until they are needed."""
        return [step for step in self.each.butterfly.steps if step.operands]

    def store(self, step: Step, mnemonic: str) -> None:
        """Stores the step's value, if it is one of the butterfly's results."""
        for (side, number), result in self.each.butterfly.stores.items():
            if result is step:
                address = self._address(side, self.each.position(side, number), mnemonic)
                self.asm.emit(mnemonic, (), self.values[step], address=address)

    def load(self, step: Step, mnemonic: str) -> Register:
        """A slot's value, or an entry of the table."""
        side, number = step.slot
        name, position = (
            ("table", step.index)
            if step.kind == "factor"
            else (side, self.each.position(side, number))
        )
        result = Register("float" if mnemonic == "vldr" else "low")
        self.asm.emit(mnemonic, (result,), address=self._address(name, position, mnemonic))
        return result

    def _address(self, name: str, position: int, mnemonic: str) -> Address:
        """An offset that is out of reach gets a base of its own, as the pointer will be needed."""
        pointer, reach = self.pointers[name], self.asm.reach(mnemonic)
        offset = position * _BYTES[self.each.types[name]] - pointer.position
        for start, base in [(0, pointer.held()), *self._bases[name]]:
            if offset - start in reach:
                return Address(base, offset - start)
        start = (offset - reach.start) // 256 * 256
        if start < 4096:
            base = self.asm.new("addw", pointer.held(), start)
        else:
            base = self.asm.new("add", pointer.held(), self.asm.constant(start))
        self._bases[name].append((start, base))
        return Address(base, offset - start)


def _in_c(each: FourierPass) -> Routine:
    c, butterfly = CText(), each.butterfly
    counts: list[int | str] = ["count", *(loop.count for loop in each.loops[1:])]
    names = {step: f"v{n}" for n, step in enumerate(butterfly.steps)}
    with c.loops("i", counts) as indices:
        for name, declared in zip(_POINTERS, each.signature.pointers, strict=True):
            moves = (
                times(i, getattr(loop, name)) for i, loop in zip(indices, each.loops, strict=True)
            )
            c(f"__attribute__((unused)) {declared}_at = {plus(name, *moves)};")
        for step, name in names.items():
            text = _formula(each, step).format(*(names[operand] for operand in step.operands))
            c(f"const {each.low_type} {name} = {text};")
        for (side, number), step in butterfly.stores.items():
            c(f"{side}_at[{each.position(side, number)}] = {names[step]};")
    frame_bytes = 0 if each.is_float else _SPILLED_BYTES_PER_STEP * len(butterfly.steps)
    lines = tuple(c.lines)
    return Routine(each.signature, lines, CALL_CYCLES, 0, language="C", stack_bytes=frame_bytes)


def _formula(each: FourierPass, step: Step) -> str:
    """A C expression, with places for the operands."""
    formulas = {
        "load": f"{step.slot[0]}_at[{each.position(*step.slot)}]",
        "factor": f"table_at[{step.index}]",
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "neg": "-{0}",
    }
    if each.is_float:
        formulas |= dict.fromkeys(("window", "twiddle", "product"), "{0} * {1}")
        formulas |= {"constant": c_float(step.number), "scale": f"{{0}} * {c_float(step.number)}"}
        return (formulas | {"half": "{0}", "root": "nn_signal_root({0})"})[step.kind]
    whole, number = split_factor(step.number)
    scale = (
        f"nn_signal_plus_times({{0}}, {{0}}, {number})"
        if whole
        else f"nn_signal_times({{0}}, {number})"
    )
    formulas |= {"half": "{0} >> 1", "scale": scale, "twiddle": "nn_signal_times({0}, {1})"}
    return (formulas | {"window": windowed(each.high_type, each.shift)})[step.kind]


def windowed(sample_type: ValueType, shift: int) -> str:
    """C for a sample times its weight, with places for the two."""
    product = "nn_signal_times({0}, {1})" if sample_type == "int32_t" else "{0} * {1}"
    return f"{product} >> {shift}" if shift else product

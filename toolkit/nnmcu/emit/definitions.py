"""The constants, routines and functions of a model. Equal ones are defined once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.isa.ctext import c_float, c_type
from nnmcu.isa.encode import Routine
from nnmcu.machine import Machine

_PER_LINE = 8
_LITERALS: dict[str, Callable[[Any], str]] = {"float32": c_float, "uint32": hex}
# For each instruction set: what the compiler must be targeting, and its name for users.
_GUARDS = {
    "v7em": ("defined(__ARM_FEATURE_DSP) && defined(__thumb2__)", "Cortex-M4, M7 or M33"),
    "v7m": ("defined(__thumb2__)", "Cortex-M3 or above"),
    "v6m": ("defined(__thumb__)", "Cortex-M"),
}
_HAS_FPU = "defined(__ARM_FP) && (__ARM_FP & 4)"


def core_guard(name: str, machine: Machine) -> list[str]:
    if machine.instruction_set not in _GUARDS:
        return []
    condition, cores = _GUARDS[machine.instruction_set]
    message = f"{name} was generated for a {cores}: generate it for this board, or with --portable"
    return [f"#if !({condition})", f'#error "{message}"', "#endif", ""]


def _in_section(section: str | None) -> str:
    return f', section("{section}")' if section else ""


class Definitions:
    def __init__(self, name: str, weights_section: str | None, code_section: str | None) -> None:
        self.name, self.weights_section, self.code_section = name, weights_section, code_section
        self.constants: dict[tuple[str, bytes], str] = {}
        self.routines: dict[tuple[str, ...], tuple[str, Routine]] = {}
        self.functions: dict[str, str] = {}
        self.constant_bytes = 0
        self._constant_lines: list[str] = []
        self._function_lines: list[str] = []

    def constant(self, values: Array) -> str:
        values = values.view(np.uint16) if values.dtype == np.float16 else values
        key = values.dtype.name, values.tobytes()
        if key not in self.constants:
            self.constants[key] = symbol = f"{self.name}_data{len(self.constants)}"
            self.constant_bytes += values.nbytes
            self._constant_lines += self._array(symbol, values.ravel())
        return self.constants[key]

    def _array(self, symbol: str, values: Array) -> list[str]:
        """Padded to whole words, since kernels may read one where only its first bytes count."""
        items = values.tolist() + [0] * (-values.nbytes % 4 // values.itemsize)
        texts = list(map(_LITERALS.get(values.dtype.name, str), items))
        attributes = f"__attribute__((aligned(8){_in_section(self.weights_section)}))"
        rows = (", ".join(texts[n : n + _PER_LINE]) for n in range(0, len(texts), _PER_LINE))
        head = f"static const {c_type(values.dtype)} {symbol}[] {attributes} = {{"
        return [head, *(f"    {row}," for row in rows), "};"]

    def routine(self, routine: Routine) -> str:
        entry = f"{self.name}_routine{len(self.routines)}", routine
        return self.routines.setdefault(routine.lines, entry)[0]

    def function(self, parameters: list[str], body: list[str], remark: str) -> str:
        text = "\n".join([f"({', '.join(parameters)}) {{", *body, "}"])
        if text not in self.functions:
            self.functions[text] = symbol = f"{self.name}_layer{len(self.functions)}"
            self._function_lines += [f"/* {remark} */", f"{self._static} {symbol}{text}", ""]
        return self.functions[text]

    @property
    def _static(self) -> str:
        return f"static __attribute__((noinline{_in_section(self.code_section)})) void"

    def c_lines(self) -> list[str]:
        lines = [*self._constant_lines, ""]
        for symbol, routine in self.routines.values():
            pointers = ", ".join(["const void *"] * routine.pointers)
            declared = [f"void {symbol}({pointers}, int);"]
            if routine.language == "C":
                declared = self._in_c(symbol, routine)
            elif routine.without_fpu:
                declared = [
                    f"#if {_HAS_FPU}",
                    *declared,
                    "#else",
                    *self._in_c(symbol, routine.without_fpu),
                    "#endif",
                ]
            lines += declared
        return [*lines, "", *self._function_lines]

    def _in_c(self, symbol: str, routine: Routine) -> list[str]:
        pointers = ", ".join(f"const void *p{n}" for n in range(routine.pointers))
        return [f"{self._static} {symbol}({pointers}, int count) {{", *routine.lines, "}"]

    def assembly(self, machine: Machine) -> str | None:
        lines = []
        for symbol, routine in self.routines.values():
            if routine.language == "assembly":
                text = self._in_assembly(symbol, routine)
                lines += (
                    [f"#if {_HAS_FPU}", *text, "#endif", ""] if routine.without_fpu else [*text, ""]
                )
        if not lines:
            return None
        head = [
            f"/* {self.name}: inner loops, generated by nnmcu. */",
            *core_guard(self.name, machine),
        ]
        return "\n".join([*head, "    .syntax unified", "    .thumb", "", *lines])

    def _in_assembly(self, symbol: str, routine: Routine) -> list[str]:
        section = self.code_section or f".text.{symbol}"
        head = [f'.section {section}, "ax", %progbits', ".balign 8", f".global {symbol}"]
        return [
            *(f"    {line}" for line in (*head, f".type {symbol}, %function")),
            f"{symbol}:",
            *(line if line[:-1].isdigit() else f"    {line}" for line in routine.lines),
            f"    .size {symbol}, . - {symbol}",
        ]

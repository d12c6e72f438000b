"""The constants, routines and functions of a model. Equal ones are defined once."""

import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nnmcu.ctext import HAS_FPU, c_float, c_type
from nnmcu.emit.quoting import comment
from nnmcu.ir.graph import Array
from nnmcu.isa.routine import Routine

_PER_LINE = 8
_LITERALS: dict[str, Callable[[Any], str]] = {"float32": c_float, "uint32": hex}


@dataclass(frozen=True)
class CFunction:
    """A function of the C file, which returns nothing."""

    symbol: str
    parameters: Sequence[str]
    lines: Sequence[str]
    remark: str


class Definitions:
    """Gives each definition a symbol: the model's name, a stem that says what it is and, where
    two have the same stem, a number."""

    def __init__(self, name: str, weights_section: str | None, code_section: str | None) -> None:
        self.name, self.weights_section, self.code_section = name, weights_section, code_section
        self.constant_bytes = 0
        self._constants: dict[tuple[str, bytes], str] = {}
        self._constant_lines: list[str] = []
        self._routines: dict[tuple[str, ...], tuple[str, Routine]] = {}
        self._functions: dict[tuple[str, ...], CFunction] = {}
        self._symbols: set[str] = set()

    @property
    def routines(self) -> dict[str, Routine]:
        """By symbol."""
        return dict(self._routines.values())

    @property
    def functions(self) -> list[CFunction]:
        return list(self._functions.values())

    def constant(self, values: Array, stem: str, remark: str) -> str:
        values = values.view(np.uint16) if values.dtype == np.float16 else values
        key = values.dtype.name, values.tobytes()
        if key not in self._constants:
            self._constants[key] = symbol = self._symbol(stem)
            self.constant_bytes += values.nbytes
            self._constant_lines += [f"/* {comment(remark)} */", *self._array(symbol, values), ""]
        return self._constants[key]

    def routine(self, routine: Routine) -> str:
        """The symbol ends in a checksum of the code, so a stale assembly file does not link."""
        if routine.lines not in self._routines:
            checksum = zlib.crc32("\n".join(routine.lines).encode())
            self._routines[routine.lines] = self._symbol(f"{routine.name}_{checksum:08x}"), routine
        return self._routines[routine.lines][0]

    def function(self, stem: str, parameters: list[str], lines: list[str], remark: str) -> str:
        key = *parameters, *lines
        if key not in self._functions:
            self._functions[key] = CFunction(self._symbol(stem), parameters, lines, remark)
        return self._functions[key].symbol

    def c_lines(self) -> Iterator[str]:
        yield from self._constant_lines
        for symbol, routine in self.routines.items():
            yield f"/* {comment(routine.description)} */"
            declaration = f"void {symbol}({', '.join(routine.parameters)});"
            if routine.language == "C":
                yield from self._define(symbol, routine.parameters, routine.lines)
            elif fallback := routine.without_fpu:
                yield from (f"#if {HAS_FPU}", declaration, "#else")
                yield from self._define(symbol, fallback.parameters, fallback.lines)
                yield "#endif"
            else:
                yield declaration
            yield ""
        for function in self.functions:
            yield f"/* {comment(function.remark)} */"
            yield from self._define(function.symbol, function.parameters, function.lines)
            yield ""

    def _symbol(self, stem: str) -> str:
        first = f"{self.name}_{stem}"
        tries = itertools.chain([first], (f"{first}_{n}" for n in itertools.count(2)))
        symbol = next(each for each in tries if each not in self._symbols)
        self._symbols.add(symbol)
        return symbol

    def _array(self, symbol: str, values: Array) -> list[str]:
        """Padded to whole words, since kernels may read one where only its first bytes count."""
        items = values.ravel().tolist() + [0] * (-values.nbytes % 4 // values.itemsize)
        texts = list(map(_LITERALS.get(values.dtype.name, str), items))
        attributes = f"__attribute__((aligned(8){_in_section(self.weights_section)}))"
        rows = (", ".join(texts[n : n + _PER_LINE]) for n in range(0, len(texts), _PER_LINE))
        head = f"static const {c_type(values.dtype)} {symbol}[] {attributes} = {{"
        return [head, *(f"    {row}," for row in rows), "};"]

    def _define(self, symbol: str, parameters: Sequence[str], lines: Sequence[str]) -> list[str]:
        attributes = f"__attribute__((noinline{_in_section(self.code_section)}))"
        return [f"static {attributes}", f"void {symbol}({', '.join(parameters)}) {{", *lines, "}"]


def _in_section(section: str | None) -> str:
    return f', section("{section}")' if section else ""

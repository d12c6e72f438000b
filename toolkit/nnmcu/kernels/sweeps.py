"""Loops that compute the same expressions at every position, in C or by a microkernel."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ctext import HAS_FPU, c_type, cast, offset, plus, times
from nnmcu.ir.graph import FLOAT32, INT32, DType
from nnmcu.isa import InstructionSet
from nnmcu.isa.fpu.output import float_bits
from nnmcu.isa.sweeps import Fold, Step, Stream, Sweep, SweepMicrokernel, Taps
from nnmcu.kernels.costs import LOAD_CYCLES, LOOP_CYCLES, STORE_CYCLES, cycles_in_c, integer_pace
from nnmcu.kernels.expressions import Expression, Int, Names, Real, Table, Value, c_operand, c_text
from nnmcu.kernels.kernel import Function

_FLOAT_STARTS = {"sum": "0.0f", "prod": "1.0f", "max": "-INFINITY", "min": "INFINITY"}
_BYTES_PER_OPERATION, _CALL_BYTES = 3, 24
_CYCLES_PER_STREAM = 2  # to list it for a microkernel


@dataclass(frozen=True)
class _Access:
    """A stream, and the C for its start. A fold into a variable has that variable's name."""

    start: str
    stream: Stream
    offset: int = 0  # in values


class SweepBuilder:
    """Collects the reads, the expressions and the writes of a sweep, and then writes its C.

    A leaf of an expression that it did not make itself is a constant, or a variable of type int32_t
    or float in the C around the sweep.
    """

    def __init__(self, name: str, counts: Sequence[int]) -> None:
        self.name, self.counts = name, tuple(counts)
        self._reads: dict[Expression, _Access] = {}
        self._writes: list[tuple[_Access, Value]] = []
        self._named: set[Expression] = set()

    def read(self, start: str, dtype: DType, strides: Sequence[int], offset: int = 0) -> Value:
        """Reads that differ only in `offset` share a pointer. Their values must be adjacent."""
        assert not offset or strides[-1] == 1
        value = folded(start, dtype, None, 1)
        self._reads[value] = _Access(start, Stream(dtype, tuple(strides)), offset)
        return value

    def read_window(
        self, start: str, dtype: DType, strides: Sequence[int], fold: Fold, taps: Taps
    ) -> Value:
        """The fold of a window at each position. Only a microkernel can compute it."""
        value = folded(start, dtype, fold, math.prod(count for count, _ in taps))
        self._reads[value] = _Access(start, Stream(dtype, tuple(strides), fold, taps))
        return value

    def write(self, start: str, dtype: DType, strides: Sequence[int], value: Value) -> None:
        self._writes.append((_Access(start, Stream(dtype, tuple(strides))), value))

    def fold(self, variable: str, dtype: DType, fold: Fold, value: Value) -> None:
        """Declares a variable with the fold of all positions, for a sweep that has one loop."""
        self._writes.append((_Access(variable, Stream(dtype, (0,), fold)), value))

    def name_value(self, value: Value) -> None:
        """Gives it a line of its own in C."""
        self._named.add(value)

    def _expressions(self) -> list[Expression]:
        """All that the results need, each after its operands."""
        found: dict[Expression, None] = {}

        def visit(value: Expression) -> None:
            if value not in found:
                for operand in value.operands:
                    visit(operand)
                found[value] = None

        for _, value in self._writes:
            visit(value)
        return list(found)

    # ---- In C.

    def cycles_in_c(self, isa: InstructionSet, unroll: int = 1) -> float:
        each = cycles_in_c(self._expressions(), isa) + LOAD_CYCLES * len(self._reads)
        each += STORE_CYCLES * len(self._writes) + LOOP_CYCLES / min(unroll, self.counts[-1])
        if not any(isinstance(value, Real) for value in self._expressions()):
            each *= integer_pace(isa, unroll > 1)
        return math.prod(self.counts[:-1]) * (each * self.counts[-1] + LOOP_CYCLES)

    def code_bytes_in_c(self, unroll: int = 1) -> int:
        operations = sum(bool(each.operands) or each in self._reads for each in self._expressions())
        return _BYTES_PER_OPERATION * (operations + len(self._writes)) * unroll

    def write_c(self, f: Function, lanes: int = 1, unroll: bool = False) -> None:
        """Each pass takes `lanes` positions, and loads all their inputs first. With `unroll`, the
        compiler is asked to unroll the innermost loop."""
        values = self._expressions()
        tables = _declare_tables(f, (each for each in values if isinstance(each, Table)))
        for access, _ in self._folds():
            assert access.stream.fold
            initial = fold_start(access.stream.fold, access.stream.dtype)
            f(f"{c_type(access.stream.dtype)} {access.start} = {initial};")
        *outer, length = self.counts
        whole = length - length % lanes
        with f.loops("i", outer) as indices:
            for start, stop, count in ((0, whole, lanes), (whole, length, 1)):
                if stop - start > count and unroll:
                    f("NN_UNROLL")
                if stop > start:
                    with f.loop("k", stop, start, count) as index:
                        self._write_pass(f, values, tables, [*indices, index], count)

    def _folds(self) -> list[tuple[_Access, Value]]:
        return [(access, value) for access, value in self._writes if access.stream.fold]

    def _write_pass(
        self,
        f: Function,
        values: list[Expression],
        tables: dict[Expression, str],
        indices: Sequence[str],
        lanes: int,
    ) -> None:
        def element(access: _Access, lane: int) -> str:
            strides = access.stream.strides
            at = plus(offset(indices[:-1], strides[:-1]), times(indices[-1], strides[-1]))
            return f"{access.start}[{plus(at, access.offset, lane * strides[-1])}]"

        def declare(value: Expression, name: str, lane: int, text: str) -> None:
            names[lane][value] = name = f"{name}_{lane}" if lanes > 1 else name
            f(f"const {_c_type_of(value)} {name} = {text};")

        names = [dict(tables) for _ in range(lanes)]
        reads = [each for each in self._reads if each in values]
        for n, value in enumerate(reads):
            for lane in range(lanes):
                declare(value, f"x{n}", lane, element(self._reads[value], lane))
        results = [value for _, value in self._writes]
        uses = Counter([*results, *(operand for value in values for operand in value.operands)])
        own_lines = [
            each
            for each in values
            if each.operands and (uses[each] > 1 or (each in self._named and each not in results))
        ]
        for lane in range(lanes):
            for n, value in enumerate(own_lines):
                declare(value, f"v{n}", lane, c_text(value, names[lane]))
            for access, value in self._writes:
                fold, dtype = access.stream.fold, access.stream.dtype
                text = c_text(value, names[lane])
                if fold:
                    f(fold_update(fold, dtype, access.start, text))
                    continue
                if dtype.itemsize < INT32.itemsize and not _is_entry(value, dtype, names[lane]):
                    text = cast(c_operand(value, names[lane]), dtype)
                f(f"{element(access, lane)} = {text};")

    # ---- By a microkernel.

    def variables(self) -> dict[str, DType]:
        """Those of the C around it that it reads."""
        return {each.name: _variable_type(each) for each in self._variables()}

    def folds(self) -> dict[str, DType]:
        """The variables that it declares."""
        return {access.start: access.stream.dtype for access, _ in self._folds()}

    def _variables(self) -> list[Value]:
        leaves = (each for each in self._expressions() if not each.operands)
        values = (each for each in leaves if isinstance(each, Int | Real))
        return [each for each in values if each.constant is None and each not in self._reads]

    def for_rows(self, rows: int, array: Callable[[str], str]) -> SweepBuilder:
        """A sweep of one loop, repeated for rows that follow one another. Only a microkernel can
        compute it. Each variable becomes an `array` of that name, with a value for each row."""
        (length,) = self.counts

        def repeated(access: _Access) -> _Access:
            stream = access.stream
            if stream.fold:
                return _Access(array(access.start), replace(stream, strides=(1, 0)))
            return replace(access, stream=replace(stream, strides=(length, *stream.strides)))

        sweep = SweepBuilder(self.name, (rows, length))
        sweep._reads = {value: repeated(access) for value, access in self._reads.items()}
        for value in self._variables():
            sweep._reads[value] = _Access(array(value.name), Stream(_variable_type(value), (1, 0)))
        sweep._writes = [(repeated(access), value) for access, value in self._writes]
        return sweep

    def tuned(self, isa: InstructionSet) -> TunedSweep | None:
        """None if the instruction set has no microkernel for it."""
        flat = _Flattening(self._reads, len(self.counts))
        for value in self._expressions():
            flat.add(value)
        results, folds = [], self.folds() if len(self.counts) == 1 else {}
        for access, value in self._writes:
            results.append((len(flat.streams), flat.numbers[value]))
            flat.starts.append(f"&{access.start}" if access.start in folds else access.start)
            flat.streams.append(access.stream)
        parts = tuple(flat.streams), tuple(flat.steps), tuple(results)
        microkernel = isa.sweep_microkernel(Sweep(self.name, self.counts, *parts))
        return TunedSweep(microkernel, flat.starts, folds, self) if microkernel else None


class _Flattening:
    """Turns expressions into the numbered steps and streams of a `Sweep`. Equal ones are shared."""

    def __init__(self, reads: Mapping[Expression, _Access], loops: int) -> None:
        self.reads, self.still = reads, (0,) * loops
        self.starts: list[str | Table] = []  # of the streams
        self.streams: list[Stream] = []
        self.steps: dict[Step, int] = {}
        self.numbers: dict[Expression, int] = {}  # of a value's step, or of a table's stream

    def add(self, value: Expression) -> None:
        """After its operands."""
        if isinstance(value, Table):
            self.numbers[value] = self._stream(value, Stream(value.values.dtype, self.still))
        elif value.operands and value.name == "assume":
            self.numbers[value] = self.numbers[value.operands[0]]
        else:
            assert isinstance(value, Int | Real)
            self.numbers[value] = self.steps.setdefault(self._step(value), len(self.steps))

    def _step(self, value: Value) -> Step:
        bounds = (value.low, value.high) if isinstance(value, Int) else None
        operands = tuple(self.numbers[each] for each in value.operands)
        if access := self.reads.get(value):
            return Step(
                "read", (), bounds, self._stream(access.start, access.stream), access.offset
            )
        if value.constant is not None:
            number = value.low if isinstance(value, Int) else float_bits(value.constant)
            return Step("constant", (), bounds, number)
        if not operands:
            variable = Stream(_variable_type(value), self.still)
            return Step("read", (), bounds, self._stream(f"&{value.name}", variable))
        if value.name == "lookup":
            return Step("lookup", operands[1:], bounds, operands[0])
        return Step(value.name, operands, bounds)

    def _stream(self, start: str | Table, stream: Stream) -> int:
        for n, known in enumerate(self.streams):
            if known == stream and _is_same_start(self.starts[n], start):
                return n
        self.starts.append(start)
        self.streams.append(stream)
        return len(self.streams) - 1


@dataclass(frozen=True, eq=False)
class TunedSweep:
    """A sweep's microkernel, with the arguments to call it with."""

    microkernel: SweepMicrokernel
    starts: Sequence[str | Table]
    folds: Mapping[str, DType]  # the variables that it sets
    source: SweepBuilder

    @property
    def cycles(self) -> float:
        return self.microkernel.cycles + _CYCLES_PER_STREAM * len(self.starts)

    @property
    def code_bytes(self) -> int:
        call = _CALL_BYTES + _BYTES_PER_OPERATION * len(self.starts)
        return call + self.microkernel.routine.code_bytes + self.microkernel.constants.nbytes

    def titled(self, title: str) -> str:
        return f"{title} ({self.microkernel.name})"

    def write(self, f: Function, **moved: str) -> None:
        """`moved` gives other C for some of the streams' starts."""

        def text(start: str | Table) -> str:
            if isinstance(start, Table):
                return plus(f.constant(start.name, start.values), start.origin)
            return moved.get(start, start)

        kernel, starts = self.microkernel, map(text, self.starts)
        if kernel.needs_fpu:
            assert not moved
            f(f"#if {HAS_FPU}")
        f(*(f"{c_type(dtype)} {name};" for name, dtype in self.folds.items()))
        streams = f"(const void *const[]){{{', '.join(starts)}}}"
        constants = f.constant("constants", kernel.constants) if len(kernel.constants) else 0
        f.call(kernel.routine, streams, constants, kernel.count)
        if kernel.needs_fpu:
            f("#else", f"(void){constants};")
            self.source.write_c(f)
            f("#endif")


def folded(text: str, dtype: DType, fold: Fold | None, count: int) -> Value:
    """A leaf for the fold of `count` values of this type, or for just one."""
    if dtype == FLOAT32:
        return Real(text)
    wraps = dtype.itemsize >= INT32.itemsize
    terms, limits = count if fold == "sum" and not wraps else 1, np.iinfo(dtype)
    return Int(text, terms * int(limits.min), terms * int(limits.max))


def fold_start(fold: Fold, dtype: DType) -> str:
    if dtype == FLOAT32:
        return _FLOAT_STARTS[fold]
    if dtype.itemsize >= INT32.itemsize:
        return {"max": "INT32_MIN", "min": "INT32_MAX"}.get(fold, "0")
    return str({"max": np.iinfo(dtype).min, "min": np.iinfo(dtype).max}.get(fold, 0))


def fold_update(fold: Fold, dtype: DType, total: str, value: str) -> str:
    if fold in ("max", "min"):
        return f"{total} = nn_{fold}{'f' if dtype == FLOAT32 else ''}({total}, {value});"
    return f"{total} {'+' if fold == 'sum' else '*'}= {value};"


def _is_entry(value: Value, dtype: DType, names: Names) -> bool:
    """Whether its text is an entry of a table of this type, which needs no cast."""
    table = value.operands[0] if value.name == "lookup" and value not in names else None
    return isinstance(table, Table) and table.values.dtype == dtype


def _variable_type(value: Value) -> DType:
    return INT32 if isinstance(value, Int) else FLOAT32


def _c_type_of(value: Expression) -> str:
    if isinstance(value, Int):
        return "int64_t" if value.is_wide else "int32_t"
    return "float"


def _is_same_start(a: str | Table, b: str | Table) -> bool:
    if isinstance(a, Table) and isinstance(b, Table):
        return a.origin == b.origin and np.array_equal(a.values, b.values)
    return a == b


def _declare_tables(f: Function, tables: Iterable[Table]) -> dict[Expression, str]:
    """A pointer to each one's origin, so that signed values index it directly."""
    names: dict[Expression, str] = {}
    for table in tables:
        name = constant = f.constant(table.name, table.values)
        if table.origin:
            name = f"{constant}_from_{table.origin}"
            if name not in names.values():
                f(f"const {c_type(table.values.dtype)} *{name} = {constant} + {table.origin};")
                f(f"NN_OPAQUE({name});")
        names[table] = name
    return names

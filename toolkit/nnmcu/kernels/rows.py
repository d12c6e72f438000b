"""Softmax and normalisation, which mirror the references in `ops.rows` step by step.

Each row takes a few sweeps, with some C between them for what the whole row shares.
"""

from __future__ import annotations

import functools
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import c_float, c_type, plus, times
from nnmcu.ir.fixed import INT32_MAX, INT32_MIN
from nnmcu.ir.graph import FLOAT32, INT32, DType, Node
from nnmcu.isa.sweeps import Fold
from nnmcu.kernels.costs import LOAD_CYCLES, LOOP_CYCLES, float_cycles, integer_cycles
from nnmcu.kernels.expressions import Int, Real, Table, Value
from nnmcu.kernels.formulas import interpolated
from nnmcu.kernels.kernel import Function, Kernel, Overlap, Setting, aligned
from nnmcu.kernels.sweeps import SweepBuilder, TunedSweep
from nnmcu.kernels.values import high_word, less_if_negative, q31_product, rescaled, shifted, stored
from nnmcu.ops import Normalize, Softmax, gemmlowp
from nnmcu.ops.rows import EXP_CURVE, RECIPROCAL_CURVE, UnitLength

_LEAST_TO_UNROLL, _UNROLL = 256, 4  # values, and what NN_UNROLL asks for
_MOST_ROWS_IN_A_BATCH = 32
_INT64 = np.dtype(np.int64)


def row_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    source, output, isa = node.inputs[0], node.output, setting.isa
    row, rows = _Row(node, setting), source.size // source.shape[-1]
    in_c = {each: each.cycles_in_c(isa, _UNROLL if row.unrolls else 1) for each in row.sweeps}
    title = type(node.op).__name__.lower()
    overlaps = [Overlap(max(output.nbytes - source.nbytes, 0))]
    cycles = rows * (row.shared_cycles + sum(in_c.values()))
    yield Kernel(title, cycles, functools.partial(row.write, {}), overlaps=overlaps)

    offers = {sweep: sweep.tuned(isa) for sweep in row.sweeps}
    tuned = {sweep: each for sweep, each in offers.items() if each and each.cycles < in_c[sweep]}
    if tuned:
        yield Kernel(
            next(iter(tuned.values())).titled(title),
            cycles - rows * sum(in_c[sweep] - each.cycles for sweep, each in tuned.items()),
            functools.partial(row.write, tuned),
            overlaps=overlaps,
            code_bytes=sum(each.code_bytes - key.code_bytes_in_c() for key, each in tuned.items()),
        )
    if batch := _Batch.of(row, rows):
        yield batch.kernel(title, overlaps)


@dataclass(frozen=True)
class _Batch:
    """Several rows for each call of a microkernel, which pays where they are short. What passes
    between the sweeps and the C is kept in the scratch, in an array for each variable."""

    row: _Row
    rows: int  # in a batch
    batches: int
    tuned: Mapping[SweepBuilder, TunedSweep]

    @staticmethod
    def of(row: _Row, rows: int) -> _Batch | None:
        size = next(n for n in range(_MOST_ROWS_IN_A_BATCH, 0, -1) if rows % n == 0)
        if size == 1 or row.length == 1:
            return None
        tuned = {}
        for sweep in row.sweeps:
            if sweep.counts == (row.length,):
                if not (found := sweep.for_rows(size, _array).tuned(row.isa)):
                    return None
                tuned[sweep] = found
        return _Batch(row, size, rows // size, tuned)

    def _arrays(self) -> dict[str, DType]:
        named = (each.folds() | each.variables() for each in self.tuned)
        return dict(ChainMap(*named))

    def _array_bytes(self) -> list[int]:
        return [aligned(self.rows * dtype.itemsize) for dtype in self._arrays().values()]

    def kernel(self, title: str, overlaps: Sequence[Overlap]) -> Kernel:
        row, sweeps = self.row, self.tuned.values()
        in_c = sum(each.cycles_in_c(row.isa) for each in row.sweeps if each not in self.tuned)
        each_row = row.shared_cycles + in_c + LOOP_CYCLES + LOAD_CYCLES * len(self._arrays())
        return Kernel(
            next(iter(sweeps)).titled(f"{title} of {self.rows} rows at once"),
            self.batches * (self.rows * each_row + sum(each.cycles for each in sweeps)),
            self._write,
            scratch_bytes=sum(self._array_bytes()),
            overlaps=overlaps,
            code_bytes=sum(v.code_bytes - k.code_bytes_in_c() for k, v in self.tuned.items()),
        )

    def _write(self, f: Function) -> None:
        arrays, filled = self._arrays(), set[str]()
        f.carve_all({_array(name): dtype for name, dtype in arrays.items()}, self._array_bytes())
        with f.loop("batch", self.batches) as batch:
            self.row.declare_ends(f, times(batch, self.rows * self.row.length))
            waiting: list[str | SweepBuilder] = []
            for part in self.row.parts:
                if isinstance(part, str) or part not in self.tuned:
                    waiting.append(part)
                    continue
                if waiting:
                    wanted = [name for name in part.variables() if name not in filled]
                    self._write_between(f, waiting, filled, wanted)
                self.tuned[part].write(f)
                waiting, filled = [], {*filled, *part.variables(), *part.folds()}

    def _write_between(
        self, f: Function, parts: list[str | SweepBuilder], filled: set[str], wanted: list[str]
    ) -> None:
        """The C between two sweeps, which reads arrays that are `filled` and fills others."""
        named = set(re.findall(r"\w+", " ".join(part for part in parts if isinstance(part, str))))
        with f.loop("row", self.rows) as row:
            for name, dtype in self._arrays().items():
                if name in filled & named:
                    f(f"const {c_type(dtype)} {name} = {_array(name)}[{row}];")
            for part in parts:
                if isinstance(part, str):
                    f(part)
                else:
                    part.write_c(f)
            f(*(f"{_array(name)}[{row}] = {name};" for name in wanted))


def _array(variable: str) -> str:
    return f"{variable}_by_row"


class _Row:
    """The work for one row, from `x` to `y`: lines of C and sweeps, in their order."""

    def __init__(self, node: Node, setting: Setting) -> None:
        op, self.isa = node.op, setting.isa
        self.source, self.output, self.length = node.inputs[0], node.output, node.output.shape[-1]
        self.unrolls = self.source.size >= _LEAST_TO_UNROLL
        self.parts: list[str | SweepBuilder] = []
        self.shared_cycles = 0.0  # of the lines
        if isinstance(op, UnitLength):
            self._unit_length(op)
        elif isinstance(op, Normalize):
            (self._integer_normalize if op.rescale else self._float_normalize)(op)
        else:
            assert isinstance(op, Softmax)
            integer = self._softmax16 if op.exponentials is None else self._softmax8
            (integer if self.source.quant else self._float_softmax)(op)

    @property
    def sweeps(self) -> list[SweepBuilder]:
        return [part for part in self.parts if isinstance(part, SweepBuilder)]

    def declare_ends(self, f: Function, start: str) -> None:
        f(f"const {c_type(self.source.dtype)} *x = {plus('in0', start)};")
        f(f"{c_type(self.output.dtype)} *y = {plus('out0', start)};")

    def write(self, tuned: Mapping[SweepBuilder, TunedSweep], f: Function) -> None:
        with f.loop("row", self.source.size // self.length) as row:
            self.declare_ends(f, times(row, self.length))
            for part in self.parts:
                if isinstance(part, str):
                    f(part)
                elif part in tuned:
                    tuned[part].write(f)
                else:
                    part.write_c(f, unroll=self.unrolls)

    def _sweep(self, name: str, row: str = "x") -> tuple[SweepBuilder, Value]:
        """A new sweep along the row, and the value that it reads."""
        sweep = SweepBuilder(name, [self.length])
        self.parts.append(sweep)
        return sweep, sweep.read(row, (self.source if row == "x" else self.output).dtype, [1])

    def _floats(self, name: str, row: str = "x") -> tuple[SweepBuilder, Real]:
        sweep, value = self._sweep(name, row)
        assert isinstance(value, Real)
        return sweep, value

    def _integers(self, name: str, row: str = "x") -> tuple[SweepBuilder, Int]:
        sweep, value = self._sweep(name, row)
        assert isinstance(value, Int)
        return sweep, value

    def _store(self, sweep: SweepBuilder, value: Value) -> None:
        sweep.write("y", self.output.dtype, [1], value)

    def _lines(self, cycles: float, *lines: str) -> None:
        self.parts += lines
        self.shared_cycles += cycles

    def _find_most(self, op: Softmax, dtype: DType) -> None:
        sweep, x = self._sweep("extreme")
        fold: Fold = "max" if op.beta >= 0 else "min"
        sweep.fold("most", dtype, fold, x)

    def _float_softmax(self, op: Softmax) -> None:
        self.unrolls = False  # the exponential is long, and takes nearly all the time
        self._find_most(op, FLOAT32)
        sweep, x = self._floats("softmax_powers")
        below = (x - Real("most")) * op.beta
        power = Real.apply("nn_exp", below)
        sweep.fold("total", FLOAT32, "sum", power)
        self._store(sweep, below if op.log else power)
        if op.log:
            self._lines(float_cycles("logf", self.isa), "const float log_total = logf(total);")
        else:
            self._lines(float_cycles("float_divide", self.isa), "const float share = 1.0f / total;")
        sweep, y = self._floats("softmax_shares", "y")
        self._store(sweep, y - Real("log_total") if op.log else y * Real("share"))

    def _softmax8(self, op: Softmax) -> None:
        assert op.exponentials is not None
        last = min(int(np.flatnonzero(op.exponentials)[-1]) + 1, 255)
        powers = Table("powers", op.exponentials[: last + 1].astype(INT32))
        most, output = Int.raw("most", self.source), self.output

        def power(x: Int) -> Int:
            return powers.at((most - x).assume(0, 255).clamp(0, last))

        self._find_most(op, INT32)
        sweep, x = self._integers("softmax_total")
        sweep.fold("total", INT32, "sum", shifted(power(x), 12))
        self._lines(2, "const int32_t bits = 32 - __builtin_clz((uint32_t)total);")
        if op.log:
            assert op.rescale
            self._log_of_total()
            sweep, x = self._integers("softmax_logarithms")
            logit = rescaled((x - most).assume(-255, 0), op.rescale).clamp(-1 << 30, 0)
            steps = shifted(less_if_negative(logit - Int("log_total", -1 << 29, 1 << 29)), 22, 127)
            counts = power(x).compare(">", Int.of(0))
            self._store(sweep, counts.choose(steps.clamp(-128, INT32_MAX), Int.of(-128)))
            return
        self._lines(
            integer_cycles("nn_reciprocal", self.isa),
            "const int32_t inverse = nn_reciprocal(total << (31 - bits));",
            f"const int32_t shift = nn_min({plus('bits', 10 + round(np.log2(output.scale)))}, 31);",
        )
        sweep, x = self._integers("softmax_shares")
        halves = q31_product(Int("inverse", 0, INT32_MAX), power(x)) >> Int("shift", 1, 31)
        self._store(sweep, shifted(halves, 1, output.zero_point).clamp(*output.limits))

    def _log_of_total(self) -> None:
        centre, root_half, log_2 = gemmlowp.LOG_CENTRE, gemmlowp.ROOT_HALF, gemmlowp.LOG_2
        cubic, constant, square, linear = gemmlowp.LOG_WEIGHTS
        self._lines(
            3 * integer_cycles("nn_reciprocal", self.isa),
            f"const int32_t upper = nn_high_product(total, {root_half}) >> (bits - 1);",
            "const int32_t normal = total << (31 - bits);",
            f"const int32_t near = upper ? normal : 2 * nn_high_product(normal, {root_half});",
            f"const int32_t t = 2 * (near - {centre}), t2 = nn_high_product(t, t);",
            f"int32_t above = nn_high_product(nn_high_product(t, t2), {cubic});",
            "above = nn_shift_half_away(above + nn_high_product(t, near), 6);",
            f"int32_t below = {constant} + t + nn_high_product(t2, {square});",
            f"below = nn_high_product({centre} + ((t + 2) >> 2), below);",
            f"below = ((below + nn_high_product(t, {linear})) >> 1) + (1 << 30);",
            f"int32_t log_total = nn_high_product((4 * bits + 2 * upper - 79) << 23, {log_2});",
            "log_total = 2 * (log_total + nn_high_product(above, nn_reciprocal(below)));",
        )

    def _softmax16(self, op: Softmax) -> None:
        assert op.rescale
        self._find_most(op, INT32)
        sweep, x = self._integers("softmax_powers")
        below = rescaled((x - Int.raw("most", self.source)).assume(-65535, 0), op.rescale, 32767)
        power = interpolated(EXP_CURVE, below.clamp(-32768, 32767))
        sweep.fold("total", INT32, "sum", power)
        self._store(sweep, power)
        self._lines(
            8,
            "const int32_t bits = 32 - __builtin_clz((uint32_t)total), shift = bits - 2;",
            "const int32_t fraction = (((total << (31 - bits) >> 13) + 1) >> 1) - (3 << 15);",
        )
        once, fraction = SweepBuilder("softmax_inverse", [1]), Int("fraction", -32768, 32768)
        once.fold(
            "inverse", INT32, "sum", interpolated(RECIPROCAL_CURVE, fraction.clamp(-32768, 32767))
        )
        self.parts.append(once)
        sweep, y = self._integers("softmax_shares", "y")
        halves = y * Int("inverse", 0, 32767) >> Int("shift", 0, 29)
        self._store(sweep, shifted(halves, 1).assume(0, INT32_MAX).clamp(0, 32767))

    def _float_normalize(self, op: Normalize) -> None:
        length, mean = c_float(self.length), Real.of(0)
        division = float_cycles("float_divide", self.isa)
        if op.centre:
            sweep, x = self._floats("sum")
            sweep.fold("total", FLOAT32, "sum", x)
            self._lines(division, f"const float mean = total / {length};")
            mean = Real("mean")
        sweep, x = self._floats("sum_of_squares")
        away = x - mean
        sweep.fold("squares", FLOAT32, "sum", away * away)
        self._lines(
            2 * division + float_cycles("sqrtf", self.isa),
            f"const float gain = 1.0f / sqrtf(squares / {length} + {c_float(op.epsilon)});",
        )
        sweep, x = self._floats("normalize")
        self._store(sweep, ((x - mean) * Real("gain")).clamp(*op.clamp))

    def _integer_normalize(self, op: Normalize) -> None:
        source, length, total = self.source, self.length, Int.of(0)
        sweep, x = self._integers("sum_of_squares")
        x -= source.zero_point
        is_wide = (x * x * length).is_wide
        sweep.fold("squares", _INT64 if is_wide else INT32, "sum", x * x)
        variance = times("squares" if is_wide else "(int64_t)squares", length)
        if op.centre:
            sweep.fold("total", INT32, "sum", x)
            total = Int("total", x.low * length, x.high * length)
            variance += " - (int64_t)total * total"
        self._lines(
            integer_cycles("nn_root", self.isa) + integer_cycles("nn_wrapping_divide", self.isa),
            f"int64_t variance = {variance} + {op.raw_epsilon(source)};",
            "const int half = (34 - __builtin_clzll((uint64_t)variance)) >> 1;",
            "variance = half < 0 ? variance << -2 * half : variance >> 2 * half;",
            "const uint32_t inverse = 0x80000000u / nn_root((uint32_t)variance);",
            "const int32_t gain = (int32_t)(inverse << 14 >> nn_max(half + 1, 0));",
            "const int32_t lift = nn_max(-1 - half, 0);",
        )
        sweep, x = self._integers("normalize")
        away = (x - source.zero_point) * length - total
        away = Int.apply("shift_left", INT32_MIN, INT32_MAX, away, Int("lift", 0, 31))
        normal = high_word(away, Int("gain", 0, INT32_MAX), rounded=True).assume(-1 << 20, 1 << 20)
        self._store(sweep, stored(normal, op, self.output, op.rescale))

    def _unit_length(self, op: UnitLength) -> None:
        sweep, x = self._integers("sum_of_squares")
        x -= self.source.zero_point
        sweep.fold("total", INT32, "sum", x * x)
        cycles = integer_cycles("nn_inverse_root_q20", self.isa)
        self._lines(cycles, "const nn_factor gain = nn_inverse_root(total);")
        sweep, x = self._integers("unit_length")
        steps = Int.apply("nn_times", -256, 256, x - self.source.zero_point, Int("gain", 0, 1), 7)
        self._store(sweep, stored(steps, op, self.output))

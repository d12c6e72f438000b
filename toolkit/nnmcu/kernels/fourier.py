"""The FFT of one frame, as calls of routines for its leaves and stages."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import CText, c_float
from nnmcu.ir.graph import FLOAT32, INT16, Array
from nnmcu.isa.encode import Routine
from nnmcu.kernels.kernel import Function
from nnmcu.ops import butterflies
from nnmcu.ops.butterflies import Butterfly, Slot, Step
from nnmcu.ops.fourier import Fft, Stage, q15, split_factor


@dataclass(frozen=True)
class Transform:
    """From a frame to its spectrum, in the layout that `ops.fourier` describes."""

    fft: Fft
    window: Array  # as long as the FFT
    shift: int | None  # of a windowed integer sample; None for floats
    power: int | None = None  # floats only: the last stage leaves magnitudes to this power

    @property
    def value_type(self) -> str:
        return "float" if self.shift is None else "int32_t"

    @property
    def factor_type(self) -> str:
        """Of samples too."""
        return "float" if self.shift is None else "int16_t"

    def write(self, f: Function, frame: str, spectrum: str) -> None:
        fft, dtype = self.fft, FLOAT32 if self.shift is None else INT16
        window = f.constant("window", self.window[fft.leaf_samples].astype(dtype))
        starts = f.constant("starts", fft.leaf_samples[:, 0].astype(np.uint32))
        if fft.has_long_leaves:
            self._write_long_leaves(f, frame, spectrum, window, starts)
        else:
            f.call(self._leaves(), frame, window, spectrum, starts, fft.leaves)
        for stage in fft.stages():
            twiddles = (
                f.constant("twiddles", self._factors(stage.twiddles)) if stage.inner_count else 0
            )
            routine = self._stage(stage, self.power if stage.groups == 1 else None)
            f.call(routine, spectrum, twiddles, 1)

    def _factors(self, values: Array) -> Array:
        return values.astype(FLOAT32) if self.shift is None else q15(values).astype(INT16)

    def _windowed(self, sample: str, weight: str) -> str:
        product = f"{sample} * {weight}"
        return f"({product} >> {self.shift})" if self.shift else product

    def _leaves(self) -> Routine:
        c, fft = CText(), self.fft
        c(f"const {self.factor_type} *window = p1;", f"{self.value_type} *low = (void *)p2;")
        with c.block(f"for (int n = 0; n < count; n++, window += {fft.leaf}, low += {fft.leaf})"):
            c("const uint32_t start = ((const uint32_t *)p3)[n];")
            c(f"const {self.factor_type} *x = (const {self.factor_type} *)p0 + start;")
            self._write_butterfly(
                c,
                butterflies.leaf(fft.leaf),
                1,
                lambda slot: self._windowed(f"x[{slot[1] * fft.leaves}]", f"window[{slot[1]}]"),
            )
        return Routine(tuple(c.lines), 4, 0, 0, language="C")

    def _stage(self, stage: Stage, power: int | None) -> Routine:
        c, span, value = CText(), stage.span, self.value_type

        def write_groups(butterfly: Butterfly, low: str, high: str) -> None:
            with c.loop("start", self.fft.length, step=span * stage.radix) as start:
                c(f"{value} *low = ({value} *)p0 + {start} + {low};")
                c(f"__attribute__((unused)) {value} *high = ({value} *)p0 + {start} + {high};")
                self._write_butterfly(c, butterfly, span, lambda s: f"{s[0]}[{s[1] * span}]")

        c("(void)p1, (void)count;")
        write_groups(butterflies.edge(stage.radix, span % 2 == 0, power), "0", str(span // 2))
        if stage.inner_count:
            with c.loop("k", stage.inner_count + 1, start=1) as k:
                first = f"({k} - 1) * {2 * stage.radix - 2}"
                c(f"const {self.factor_type} *twiddles = (const {self.factor_type} *)p1 + {first};")
                write_groups(butterflies.inner(stage.radix, power), k, f"{span} - {k}")
        return Routine(tuple(c.lines), 2, 0, 0, language="C")

    def _write_butterfly(
        self, c: CText, butterfly: Butterfly, span: int, load: Callable[[Slot], str]
    ) -> None:
        names = {step: f"v{n}" for n, step in enumerate(butterfly.steps)}
        formula = _float_formula if self.shift is None else _integer_formula
        for step, name in names.items():
            text = load(step.slot) if step.kind == "load" else formula(step, names)
            c(f"const {self.value_type} {name} = {text};")
        for (side, number), step in butterfly.stores.items():
            c(f"{side}[{number * span}] = {names[step]};")

    def _write_long_leaves(
        self, f: Function, frame: str, spectrum: str, window: str, starts: str
    ) -> None:
        """Each bin is a sum over the whole leaf."""
        fft, length = self.fft, self.fft.leaf
        factors = f.constant("circle", self._factors(fft.leaf_factors))
        term = "{} * {}" if self.shift is None else "nn_signal_times({}, {})"
        with f.loop("leaf", fft.leaves) as leaf, f.loop("k", length // 2 + 1) as k:
            f(f"{self.value_type} real = 0, imaginary = 0;")
            with f.block(f"for (int n = 0, step = 0; n < {length}; n++)"):
                sample = f"{frame}[{starts}[{leaf}] + n * {fft.leaves}]"
                windowed = self._windowed(sample, f"{window}[{leaf} * {length} + n]")
                f(f"const {self.value_type} value = {windowed};")
                f(f"real += {term.format('value', f'{factors}[2 * step]')};")
                f(f"imaginary += {term.format('value', f'{factors}[2 * step + 1]')};")
                f(f"step += step + {k} < {length} ? {k} : {k} - {length};")
            f(f"{spectrum}[{leaf} * {length} + {k}] = real;")
            f(f"if ({k}) {spectrum}[{leaf} * {length} + {length} - {k}] = imaginary;")


_SHARED_FORMULAS = {"add": "{0} + {1}", "sub": "{0} - {1}", "neg": "-{0}"}


def _float_formula(step: Step, names: Mapping[Step, str]) -> str:
    formulas = _SHARED_FORMULAS | {
        "half": "{0}",
        "scale": f"{{0}} * {c_float(step.factor)}",
        "twiddle": f"{{0}} * twiddles[{step.index}]",
        "square": "{0} * {0}",
        "root": "nn_signal_root({0})",
    }
    return formulas[step.kind].format(*(names[each] for each in step.operands))


def _integer_formula(step: Step, names: Mapping[Step, str]) -> str:
    whole, number = split_factor(step.factor)
    formulas = _SHARED_FORMULAS | {
        "half": "{0} >> 1",
        "scale": f"nn_signal_plus_times({{0}}, {{0}}, {number})"
        if whole
        else f"nn_signal_times({{0}}, {number})",
        "twiddle": f"nn_signal_times({{0}}, twiddles[{step.index}])",
    }
    return formulas[step.kind].format(*(names[each] for each in step.operands))

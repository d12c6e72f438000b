"""The FFT of one frame, as calls of routines for its leaves and stages."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT16, Array
from nnmcu.isa.fourier import FourierPass, Loop, ValueType, fourier_routine, windowed
from nnmcu.kernels.kernel import Function, Setting
from nnmcu.ops import butterflies
from nnmcu.ops.butterflies import Twiddles
from nnmcu.ops.fourier import Fft, Stage, q15


@dataclass(frozen=True)
class Transform:
    """From a frame to its spectrum, in the layout that `ops.fourier` describes."""

    setting: Setting
    fft: Fft
    window: Array  # as long as the FFT
    is_float: bool
    sample_type: ValueType
    shift: int = 0  # of a windowed integer sample
    power: int | None = None  # floats only: the last stage leaves magnitudes to this power

    @property
    def value_type(self) -> ValueType:
        return "float" if self.is_float else "int32_t"

    @property
    def _spares_flash(self) -> bool:
        """Whether to compute factors, which is faster than to wait for them."""
        return self.is_float and self.setting.machine.flash_wait_cycles_per_byte > 0.3

    @property
    def scratch_values(self) -> int:
        """Of 4 bytes, from the spectrum's start. One more than its own is always there."""
        return self.fft.length + (self.fft.leaf if self.fft.has_long_leaves else 1)

    def write(self, f: Function, frame: str, spectrum: str) -> None:
        isa = self.setting.isa
        arithmetic = isa.butterfly_arithmetic(self.is_float)

        def call(each: FourierPass, low: str, high: str, table: str) -> None:
            f.call(
                fourier_routine(each, arithmetic, isa.cpu), low, high, table, each.loops[0].count
            )

        if self.fft.has_long_leaves:
            self._write_long_leaves(f, frame, spectrum)
        else:
            leaves, window = self._leaves()
            call(leaves, spectrum, frame, f.constant("window", window))
        for stage in self.fft.stages():
            for each, low, high, twiddles in self._joins(stage):
                table = "0" if twiddles is None else f.constant("twiddles", twiddles)
                call(each, f"{spectrum} + {low}", f"{spectrum} + {high}", table)

    def _leaves(self) -> tuple[FourierPass, Array]:
        """And their table. The loops run over the digits of a leaf's number."""
        fft, weights, pair_sum = self.fft, self.window[self.fft.leaf_samples], None
        if self._spares_flash and fft.leaf % 2 == 0:
            sums = np.add(*np.split(self.window, 2))
            if np.ptp(sums) <= 4e-7 * np.abs(sums).max():
                weights, pair_sum = weights[:, : fft.leaf // 2], float(sums.mean())
        if not self.is_float:  # which are loaded in aligned pairs
            weights = np.pad(weights, ((0, 0), (0, fft.leaf % 2)))
        loops = []
        for n, radix in reversed(list(enumerate(fft.radices or (1,)))):
            within, apart = math.prod(fft.radices[:n]), math.prod(fft.radices[n + 1 :])
            loops.append(Loop(radix, within * fft.leaf, apart, within * weights.shape[1]))
        each = FourierPass(
            f"fft_leaves_{fft.leaf}",
            f"Windows and transforms sets of {fft.leaf} samples, {fft.leaves} apart.",
            butterflies.leaf(fft.leaf, pair_sum),
            tuple(loops),
            low_span=1,
            high_span=fft.leaves,
            low_type=self.value_type,
            high_type=self.sample_type,
            shift=self.shift,
        )
        return each, weights.astype(FLOAT32 if self.is_float else INT16)

    def _joins(self, stage: Stage) -> Iterator[tuple[FourierPass, int, int, Array | None]]:
        """A stage's passes, each with where its two pointers start, and with its table."""
        radix, span, is_last = stage.radix, stage.span, stage.groups == 1
        power, centred = self.power if is_last else None, bool(self.power)
        twiddles = Twiddles(centred, derived=centred and is_last and self._spares_flash)
        groups = Loop(stage.groups, radix * span, radix * span)
        edges = FourierPass(
            f"fft_edges_{radix}",
            f"Joins the real bins of {radix} spectra of length {span}.",
            butterflies.edge(radix, span % 2 == 0, power),
            (groups,),
            low_span=span,
            high_span=span,
            low_type=self.value_type,
            high_type=self.value_type,
        )
        yield edges, 0, span // 2, None
        if stage.inner_count:
            table = stage.table(twiddles)
            inner = replace(
                edges,
                name=f"fft_join_{radix}",
                description=f"Joins the complex bins of {radix} spectra of length {span}.",
                butterfly=butterflies.inner(radix, twiddles, power),
                loops=(Loop(stage.inner_count, 1, -1, table.shape[1]), groups),
            )
            yield inner, 1, span - 1, self._factors(table)

    def _factors(self, values: Array) -> Array:
        return values.astype(FLOAT32) if self.is_float else q15(values).astype(INT16)

    def _write_long_leaves(self, f: Function, frame: str, spectrum: str) -> None:
        """Each bin is a sum over the whole leaf, whose length is odd. The sums and differences of
        its mirrored samples are first put in `folded`."""
        fft, length, kind = self.fft, self.fft.leaf, self.value_type
        window = f.constant("window", self.window.astype(FLOAT32 if self.is_float else INT16))
        starts = f.constant("starts", fft.leaf_samples[:, 0].astype(np.uint32))
        circle = f.constant("circle", self._factors(fft.leaf_factors))
        add = "{0} += {1} * {2};" if self.is_float else "{0} = nn_signal_plus_times({0}, {1}, {2});"

        def sample(n: str) -> str:
            at = f"{starts}[{leaf}] + (uint32_t)({n}) * {fft.leaves}"
            return windowed(self.sample_type, self.shift).format(
                f"{frame}[{at}]", f"{window}[{at}]"
            )

        f(f"{kind} *const folded = {spectrum} + {fft.length};")
        with f.loop("leaf", fft.leaves) as leaf:
            f(f"{kind} *result = {spectrum} + {leaf} * {length};")
            f(f"const {kind} first = {sample('0')};")
            with f.loop("n", length // 2 + 1, start=1) as n:
                f(
                    f"const {kind} a = {sample(n)};",
                    f"const {kind} b = {sample(f'{length} - {n}')};",
                )
                f(f"folded[2 * {n} - 2] = a + b, folded[2 * {n} - 1] = a - b;")
            with f.loop("k", length // 2 + 1) as k:
                f(f"{kind} real = {'first' if self.is_float else 'first >> 1'}, imaginary = 0;")
                with f.block(f"for (int n = 0, step = 0; n < {length - 1}; n += 2)"):
                    f(f"step += step + {k} < {length} ? {k} : {k} - {length};")
                    f(add.format("real", "folded[n]", f"{circle}[2 * step]"))
                    f(add.format("imaginary", "folded[n + 1]", f"{circle}[2 * step + 1]"))
                f(f"result[{k}] = real;", f"if ({k}) result[{length} - {k}] = imaginary;")

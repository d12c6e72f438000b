"""The weighted sums of a spectrum's bands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT16, Array
from nnmcu.kernels.kernel import Function
from nnmcu.ops import Spectrogram
from nnmcu.ops.band_sums import LEAST_SCALE, BandSums

_LANES = 4  # bins in a pass of the general loop
_LONGEST_SLOPE = 64  # bins, each of which takes 20 bytes of code
_TOLERANCE = 1e-6  # of a band's peak


@contextmanager
def each_band(f: Function, op: Spectrogram) -> Iterator[str]:
    """A loop over the bands of `spectrum`, which yields the index. The band's value is `sum`."""
    slopes = None if op.bands is None else Slopes.of(op.bands.astype(np.float64))
    if op.bands is None:
        with f.loop("band", op.channels) as band:
            f(f"const float sum = spectrum[{band}];")
            yield band
    else:
        with slopes.loop(f) if slopes else _any_bands(f, op) as band:
            yield band


@contextmanager
def _any_bands(f: Function, op: Spectrogram) -> Iterator[str]:
    """Each band's weights are filled with zeros to whole passes of the loop."""
    starts, rows = op.band_rows()
    lanes = _LANES if max(map(len, rows)) + _LANES <= op.bins else 1
    for n, row in enumerate(rows):
        spare = -len(row) % lanes
        before = max(starts[n] + len(row) + spare - op.bins, 0)
        starts[n], rows[n] = starts[n] - before, np.pad(row, (before, spare - before))
    f(f"const float *weight = {f.constant('weights', np.concatenate(rows).astype(FLOAT32))};")
    with f.loop("band", op.channels) as band:
        f(f"const float *bin = spectrum + {look_up(f, 'firsts', starts, band)};")
        f(f"const float *end = bin + {look_up(f, 'widths', list(map(len, rows)), band)};")
        f("float sum = 0.0f;")
        terms = " + ".join(f"bin[{n}] * weight[{n}]" for n in range(lanes))
        f(f"do sum += {terms}, weight += {lanes}; while ((bin += {lanes}) < end);")
        yield band


@dataclass(frozen=True)
class Slopes:
    """Triangles that each start at the peak of the one before, as mel bands do.

    Between two peaks, one band's share of a bin is what the next band's leaves over. So a bin
    needs one weight and is read once, where any other bands would need two of each.
    """

    first: int  # the bin at which the first band starts
    widths: Sequence[int]  # of each band's rise, and of the last one's fall
    shares: Array  # for each bin, that of the band which rises there
    peaks: Array

    @staticmethod
    def of(bands: Array) -> Slopes | None:
        used = np.flatnonzero(bands.any(0))
        if not bands.any(1).all():
            return None
        weights, count = bands[:, used[0] : used[-1] + 1], len(bands)
        # Where two bands overlap, their weights divided by their peaks add up to 1.
        shared = weights[:, np.count_nonzero(weights, axis=0) == 2].T
        for inverse in (np.ones(count), np.linalg.lstsq(shared, np.ones(len(shared)))[0]):
            if inverse.min() > 0 and (found := _slopes(weights * inverse[:, None])):
                return Slopes(int(used[0]), *found, 1 / inverse)
        return None

    @contextmanager
    def loop(self, f: Function) -> Iterator[str]:
        shares = f.constant("shares", self.shares.astype(FLOAT32))
        f(f"const float *bin = spectrum + {self.first}, *share = {shares};", "float risen = 0.0f;")
        with f.block(f"for (int band = -1; band < {len(self.peaks)}; band++)"):
            f(f"const int width = {look_up(f, 'widths', self.widths, 'band + 1')};")
            f("float whole = risen, rising = 0.0f;", "bin += width, share += width;")
            with f.block("switch (width)"):
                for n in range(max(self.widths), 0, -1):
                    f(f"case {n}: whole += bin[-{n}], rising += bin[-{n}] * share[-{n}];")
                    f("    /* fall through */")
                f("case 0: break;", "default: __builtin_unreachable();")
            f("risen = rising;", "if (band < 0) continue;")
            total = "__builtin_fabsf(whole - rising)"  # rounding must not take it below zero
            if (self.peaks != 1).any():
                total += f" * {f.constant('peaks', self.peaks.astype(FLOAT32))}[band]"
            f(f"const float sum = {total};")
            yield "band"


def _slopes(triangles: Array) -> tuple[list[int], Array] | None:
    """The widths and shares of triangles with a peak of 1, if that is what these are."""
    count, bins = triangles.shape
    centres = np.arange(1, count + 1) @ triangles  # 0 before the first band's rise, 1 at its peak
    falls_last = np.arange(bins) > np.argmax(centres)
    positions = np.where(falls_last, count + 1 - triangles[-1], centres)
    slopes = np.clip(np.floor(positions).astype(int), 0, count)
    padded, columns = np.pad(triangles, ((0, 1), (0, 0))), np.arange(bins)
    shares = np.where(slopes < count, padded[slopes, columns], 1 - triangles[-1])
    rebuilt = np.zeros((count + 2, bins))
    rebuilt[slopes, columns], rebuilt[slopes + 1, columns] = 1 - shares, shares
    widths = np.bincount(slopes, minlength=count + 1)
    fits = np.abs(rebuilt[1:-1] - triangles).max() <= _TOLERANCE and (np.diff(slopes) >= 0).all()
    return (widths.tolist(), shares) if fits and widths.max() <= _LONGEST_SLOPE else None


@contextmanager
def each_integer_band(f: Function, op: Spectrogram, bands: BandSums) -> Iterator[str]:
    """Like `each_band`, as `BandSums` describes it. Here `sum` is an `nn_signal_number`."""
    widths = [len(each) for each in bands.weights]
    pairs = np.concatenate([*bands.weights, [[0, 0]]]).astype(INT16)
    f(f"const int16_t *weight = {f.constant('weights', pairs)};")
    f("nn_signal_number started = {0, 0};")
    if bands.power == 2:
        f(f"spectrum[{op.fft_length}] = 0; /* the imaginary part of bin 0 */")
    with f.block(f"for (int band = -1; band < {op.channels}; band++)"):
        f(f"const int32_t *first = spectrum + {look_up(f, 'firsts', bands.starts, 'band + 1')};")
        f(f"const int32_t *end = first + {look_up(f, 'widths', widths, 'band + 1')};")
        f("int32_t bits = 1, ending = 0, starting = 0;")
        if bands.power == 1:
            _sum_magnitudes(f)
        else:
            stop = max(map(sum, zip(bands.starts, widths, strict=True)))
            _sum_powers(f, op.fft_length, has_real_bin=2 * (stop - 1) == op.fft_length)
        f(f"const nn_signal_number ended = {{(uint32_t)ending, ending ? scale : {LEAST_SCALE}}};")
        f("const nn_signal_number total = nn_signal_add(started, ended);")
        f(f"started = (nn_signal_number){{(uint32_t)starting, starting ? scale : {LEAST_SCALE}}};")
        f("if (band < 0) continue;")
        exponent = look_up(f, "exponents", [each + 16 for each in bands.exponents], "band")
        f(f"const nn_signal_number offset = {{{bands.offset[0]}u, {bands.offset[1]}}};")
        f(f"const nn_signal_number normal = nn_signal_normal(total, {exponent});")
        f("const nn_signal_number sum = nn_signal_add(normal, offset);")
        yield "band"


def _sum_magnitudes(f: Function) -> None:
    """Sums a run into `ending` and `starting`, whose exponent is `scale`."""
    each = "for (const int32_t *bin = first; bin < end; bin++)"
    f(f"{each} bits |= *bin;", "const int scale = 1 - __builtin_clz((uint32_t)bits);")
    f(f"{each} nn_signal_weigh(&ending, &starting, *bin << -scale, &weight);")


def _sum_powers(f: Function, length: int, has_real_bin: bool) -> None:
    """Likewise. The last bin of an even length has no imaginary part, and so comes apart."""
    f(f"const int32_t *mirror = spectrum + {length} - (first - spectrum);")
    if has_real_bin:
        f(f"const int is_last = end > spectrum + {length // 2} && end > first;", "end -= is_last;")
        f("if (is_last) bits |= *end ^ *end >> 31;")
    each = "for (const int32_t *bin = first, *other = mirror; bin < end; bin++, other--)"
    f(f"{each} bits |= (*bin ^ *bin >> 31) | (*other ^ *other >> 31);")
    f("const int shift = nn_max(18 - __builtin_clz((uint32_t)bits), 0), scale = 2 * shift;")
    weigh = "nn_signal_weigh(&ending, &starting, {}, &weight);"
    with f.block(each):
        f("const int32_t real = *bin >> shift, imaginary = *other >> shift;")
        f(weigh.format("real * real + imaginary * imaginary"))
    if has_real_bin:
        f("if (is_last) " + weigh.format("(*end >> shift) * (*end >> shift)"))


def look_up(f: Function, name: str, values: Sequence[int], index: str) -> str:
    """One of the values. They need no table if they are all equal, or count from 0."""
    table = np.array(values)
    if not np.ptp(table):
        return str(values[0])
    if np.array_equal(table, np.arange(len(table))):
        return index
    dtype = np.result_type(np.min_scalar_type(table.min()), np.min_scalar_type(table.max()))
    return f"{f.constant(name, table.astype(dtype))}[{index}]"

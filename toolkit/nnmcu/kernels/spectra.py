"""The spectrogram, one frame at a time. Its scratch holds one spectrum, and at most one frame."""

import math
from collections.abc import Iterator

import numpy as np

from nnmcu.ctext import c_float, c_type, plus, times
from nnmcu.ir.graph import FLOAT32, INT16, INT32, DType, Node
from nnmcu.isa.fourier import ValueType
from nnmcu.kernels.fourier import Transform
from nnmcu.kernels.kernel import Function, Kernel, Setting, aligned
from nnmcu.kernels.mel import each_band, each_integer_band
from nnmcu.kernels.values import Int, clamped, stored
from nnmcu.ops import Spectrogram
from nnmcu.ops.band_sums import LOG_BITS, LOG_POINTS, ROOT_POINTS, ZERO_EXPONENT, BandSums
from nnmcu.ops.fourier import Fft

_SAMPLE_TYPES: dict[DType, ValueType] = {FLOAT32: "float", INT16: "int16_t", INT32: "int32_t"}
_FLOAT_CYCLES, _INTEGER_CYCLES = 4.4, 5.8  # for each point and level, on a Cortex-M4


def spectrogram_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    assert isinstance(node.op, Spectrogram)
    writer, length = _Writer(node, node.op, setting), node.op.fft_length
    points = writer.signals * writer.frames * length
    cycles = (
        points * math.log2(2 * length) * (_INTEGER_CYCLES if node.op.scaling else _FLOAT_CYCLES)
    )
    yield Kernel(f"fft {length}", cycles, writer.write, scratch_bytes=writer.scratch_bytes)


class _Writer:
    """Writes the loop over the frames, and what comes before and after each frame's FFT."""

    def __init__(self, node: Node, op: Spectrogram, setting: Setting) -> None:
        self.op, self.source, self.output = op, node.inputs[0], node.output
        self.samples = self.source.shape[-1]
        self.signals = self.source.size // self.samples
        self.frames = self.output.shape[len(self.source.shape) - 1]
        self.frame_dtype = self.source.dtype
        if op.emphasis:
            self.frame_dtype = INT32 if op.scaling else FLOAT32
        kind = _SAMPLE_TYPES[self.frame_dtype]
        if scaling := op.scaling:
            self.transform = Transform(
                setting, scaling.fft, scaling.window, False, kind, scaling.shift
            )
        else:
            fft, window = Fft.of(op.fft_length, widest_radix=8), op.full_window * self.source.scale
            power = op.power if fft.radices else None
            self.transform = Transform(setting, fft, window, True, kind, power=power)
        last_start = (self.frames - 1) * op.hop - op.padding[0]
        self.reaches_outside = op.padding[0] > 0 or last_start + op.fft_length > self.samples

    @property
    def scratch_bytes(self) -> int:
        copies = self.op.emphasis or self.reaches_outside
        frame_bytes = self.op.fft_length * self.frame_dtype.itemsize if copies else 0
        return aligned(4 * self.transform.scratch_values + frame_bytes)

    def write(self, f: Function) -> None:
        op, width = self.op, self.output.size // (self.signals * self.frames)
        f.carve("spectrum", INT32 if op.scaling else FLOAT32, 0)
        with f.loop("signal", self.signals) as signal, f.loop("frame", self.frames) as frame:
            f(f"const int start = {plus(times(frame, op.hop), -op.padding[0])};")
            self._find_frame(f, plus("in0", times(signal, self.samples)))
            self.transform.write(f, "x", "spectrum")
            first = plus(times(signal, self.frames * width), times(frame, width))
            f(f"{c_type(self.output.dtype)} *y = {plus('out0', first)};")
            if not op.power:
                self._write_complex(f)
            elif op.scaling and op.scaling.bands:
                self._write_integer_bands(f, op.scaling.bands)
            else:
                self._write_float_bands(f)

    def _find_frame(self, f: Function, signal: str) -> None:
        """Points x at the frame. The window is zero past its end, so the FFT may read the signal
        there, if it goes on."""
        op, kind = self.op, c_type(self.frame_dtype)
        f(f"const {c_type(self.source.dtype)} *samples = {signal};")
        if not (op.emphasis or self.reaches_outside):
            f(f"const {kind} *x = samples + start;")
            return
        f.carve("copy", self.frame_dtype, 4 * self.transform.scratch_values)
        f(f"const {kind} *x = copy;")
        if not self.op.emphasis:
            f(f"if (start >= 0 && start <= {self.samples - op.fft_length}) x = samples + start;")
        with f.block("" if op.emphasis else "else"):
            f(f"const int first = nn_clamp(-start, 0, {op.length});")
            f(f"const int last = nn_clamp({self.samples} - start, first, {op.length});")
            if op.emphasis:
                f("const int plain = first + (first < last && start + first == 0);")
                f(f"if (plain > first) copy[first] = {self._sample('0')};")
                later = self._sample("start + i", may_be_first=False)
                f(f"NN_UNROLL for (int i = plain; i < last; i++) copy[i] = {later};")
            else:
                size = self.frame_dtype.itemsize
                f(f"nn_copy(copy + first, samples + start + first, (last - first) * {size});")
            before = self._sample("-start - i", may_be_first=False) if op.reflect else "0"
            f(f"for (int i = 0; i < first; i++) {_stored_once(kind, before)}")
            if op.reflect:
                after = self._sample(f"{2 * self.samples - 2} - start - i")
                f(f"for (int i = last; i < {op.length}; i++) {_stored_once(kind, after)}")
            zeros = op.length if op.reflect else "last"
            f(f"for (int i = {zeros}; i < {op.fft_length}; i++) {_stored_once(kind, '0')}")

    def _sample(self, index: str, may_be_first: bool = True) -> str:
        """The signal's value there, after any pre-emphasis."""
        if not self.op.emphasis:
            return f"samples[{index}]"
        weights = self.op.emphasis.weights(integer=bool(self.op.scaling))
        this, last, first, second = map(str if self.op.scaling else c_float, weights)
        start = f"samples[0] * {first} + samples[1] * {second}"
        later = f"samples[{index}] * {this} + samples[{index} - 1] * {last}"
        if index == "0":
            return start
        return f"{index} ? {later} : {start}" if may_be_first else later

    def _declare_bin(self, f: Function, k: str) -> None:
        """As `real` and `imaginary`. The first bin, and the last of an even length, are real."""
        length, kind = self.op.fft_length, self.transform.value_type
        f(f"const {kind} real = spectrum[{k}];")
        f(f"const {kind} imaginary = {k} && 2 * {k} < {length} ? spectrum[{length} - {k}] : 0;")

    def _write_complex(self, f: Function) -> None:
        op = self.op
        with f.loop("k", op.bins) as k:
            self._declare_bin(f, k)
            for n, part in enumerate(("real", "imaginary")):
                text = clamped(part, op)
                if op.scaling:
                    text = self._raw(Int(part, -(1 << 30), 1 << 30), rescaled=True)
                f(f"y[{plus(times(k, 2), n)}] = {text};")

    def _raw(self, value: Int, rescaled: bool) -> str:
        assert self.op.scaling
        raw = stored(value, self.op, self.output, self.op.scaling.rescale if rescaled else None)
        return f"({c_type(self.output.dtype)}){raw.text}"

    def _write_float_bands(self, f: Function) -> None:
        op = self.op
        if not self.transform.power:
            with f.loop("k", op.bins) as k:
                self._declare_bin(f, k)
                root = "nn_signal_root" if op.power == 1 else ""
                f(f"spectrum[{k}] = {root}(real * real + imaginary * imaginary);")
        with each_band(f, op) as band:
            result = f"sum + {c_float(op.offset)}" if op.offset else "sum"
            result = f"nn_signal_log({result})" if op.log else result
            if (op.gain, op.bias) != (1, 0):
                result = f"{result} * {c_float(op.gain)} + {c_float(op.bias)}"
            f(f"y[{band}] = {clamped(result, op)};")

    def _write_integer_bands(self, f: Function, bands: BandSums) -> None:
        op = self.op
        if bands.power == 1:
            roots = f.constant("roots", ROOT_POINTS.astype(np.uint16))
            runs = zip(bands.starts, map(len, bands.weights), strict=True)
            with f.loop("k", max(*map(sum, runs), 1)) as k:
                self._declare_bin(f, k)
                f(f"spectrum[{k}] = nn_signal_magnitude({roots}, real, imaginary);")
        with each_integer_band(f, op, bands) as band:
            if op.log:
                logs, reach = f.constant("logs", LOG_POINTS.astype(np.uint16)), -ZERO_EXPONENT
                f(f"const int32_t value = nn_signal_log2({logs}, sum);")
                value = Int("value", -reach << LOG_BITS, reach << LOG_BITS)
            else:
                f("const int32_t value = nn_signal_rounded(sum);")
                value = Int("value", 0, 1 << 24)
            f(f"y[{band}] = {self._raw(value, rescaled=op.log)};")


def _stored_once(kind: str, value: str) -> str:
    """Through a volatile pointer, or the compiler would call the C library's memset."""
    return f"((volatile {kind} *)copy)[i] = {value};"

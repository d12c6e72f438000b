"""WAV files, each a clip that fills one sample or a longer recording."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nnmcu.data.folders import Files
from nnmcu.data.recordings import DataFile, Layout, Recording, Recordings, padded, windows
from nnmcu.data.samples import (
    Encoding,
    Samples,
    check_size,
    errors_of,
    long_axes,
    only_input,
    reading_errors,
    real_values,
)
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, INT16, Array, Graph, Port
from nnmcu.options import Reading

_PCM_FULL_SCALE = 32768
_MOST_CHANNELS = 8
_UNKNOWN_LENGTH = 0x7FFF_0000  # programs that write to a pipe put this or more in the header


@dataclass(frozen=True)
class Sounds(DataFile):
    """Sound for a model whose one input is a waveform. It is never resampled."""

    files: Files

    options = ("label", "window", "hop", "sample_rate", "channel", "full_scale")

    @reading_errors()
    def samples(self, graph: Graph) -> Samples:
        port = only_input(graph, "a sound")
        layout = _layout(port)
        found = self._read(graph, layout)
        clips, steps = found.recordings, layout.steps
        longest = max(clips, key=len)
        if len(longest) > steps and not (self.reading.hop or self.reading.window):
            raise BadInput(
                f"{longest.place(0)} has {len(longest):,} values at {found.sample_rate:,} Hz, and"
                f" the model takes {steps:,}",
                "if that is the model's rate, give --hop N to cut it into windows N values apart",
            )
        if short := sum(len(each) < steps for each in clips):
            if len(longest) < steps and self.reading.sample_rate is None:
                raise BadInput(
                    f"{self.files.root} has at most {len(longest):,} values in a clip, and the"
                    f" model takes {steps:,}, so its rate of {found.sample_rate:,} Hz may be wrong",
                    "give the model's rate with --sample-rate; short clips then end in silence",
                )
            check_size(self.files.root, FLOAT32.itemsize * port.tensor.size * len(clips))
            note = f"{short} of the clips are shorter than the model's input, and end in silence."
            clips = [padded(each, 0, max(steps - len(each), 0)) for each in clips]
            found = replace(found, recordings=clips, notes=(*found.notes, note))
        return windows(found, graph, [layout], self.reading.hop or steps, self.reading)

    def recordings(self, graph: Graph, axis: int, hop: int) -> Recordings:
        port = only_input(graph, "a sound")
        _layout(port)  # which refuses an input that is no waveform
        return self._read(graph, Layout.along(port, axis))

    def _read(self, graph: Graph, layout: Layout) -> Recordings:
        (port,) = graph.inputs
        encoding = pcm_encoding(port, self.reading)
        words, positions = self.files.labels(self.reading) or (None, None)
        recordings, rates, size_bytes = [], [], 0
        for number, path in enumerate(self.files.paths):
            with errors_of(path):
                values, rate = _load(path)
                values = _channels(values, layout.width, self.reading.channel)
                values *= np.float32(encoding.step * _PCM_FULL_SCALE)
                if port.tensor.dtype != FLOAT32 and port.tensor.quant is None:
                    values = np.clip(np.rint(values), *port.tensor.limits)
                values = real_values(graph, port, values, "step {}".format)
            size_bytes += values.nbytes
            check_size(self.files.root, size_bytes)
            place = partial(_place, self.files.name(number), rate)
            recordings.append(Recording([values], place, positions[number] if positions else None))
            rates.append(rate)
        rate = self._one_rate(rates)
        return Recordings(self.files.root, recordings, words, self.files.notes, rate, (encoding,))

    def _one_rate(self, rates: list[int]) -> int:
        stated = self.reading.sample_rate
        wanted = stated or Counter(rates).most_common(1)[0][0]
        for path, rate in zip(self.files.paths, rates, strict=True):
            if rate != wanted:
                others = "the model takes" if stated else "other files have"
                raise BadInput(
                    f"{path} has a rate of {rate:,} Hz, and {others} {wanted:,g}",
                    "resample it as the training data was resampled",
                )
        return rates[0]


def pcm_encoding(port: Port, reading: Reading) -> Encoding:
    """What 16-bit PCM stands for at this input."""
    return Encoding(INT16, (reading.full_scale or _own_full_scale(port)) / _PCM_FULL_SCALE)


def _layout(port: Port) -> Layout:
    match long_axes(port.tensor.shape):
        case (steps,):
            return Layout(1, steps, 1)
        case (steps, channels) if channels <= _MOST_CHANNELS < steps:
            return Layout(1, steps, channels)
        case (channels, steps) if channels <= _MOST_CHANNELS < steps:
            return Layout(channels, steps, 1)
    raise BadInput(
        f"the input {port.name!r} has the shape {port.tensor.shape}, which is no waveform",
        "if it takes features such as a spectrogram, give --frontend to compute them",
    )


def _own_full_scale(port: Port) -> float:
    """The real value of the loudest sound: 1, unless the input holds 16-bit counts."""
    tensor = port.tensor
    if tensor.dtype == INT16 and (tensor.scale, tensor.zero_point) == (1, 0):
        return _PCM_FULL_SCALE
    if tensor.scale > 1 / 16 and tensor.dtype != FLOAT32:
        raise BadInput(
            f"the input {port.name!r} has steps of {tensor.scale:.3g}, too coarse for sound that"
            " runs from -1 to 1",
            "give what the loudest sound was in training, such as --full-scale 32768",
        )
    return 1.0


def _load(path: Path) -> tuple[Array, int]:
    """The values from -1 to 1, as [steps, channels], and their rate."""
    import soundfile

    with path.open("rb") as file:
        try:
            with soundfile.SoundFile(file) as sound:
                check_size("it", FLOAT32.itemsize * sound.frames * sound.channels)
                values = sound.read(sound.frames, "float32", always_2d=True)
                rate, remarks = sound.samplerate, sound.extra_info
        except soundfile.LibsndfileError as error:
            cause = error.error_string.rstrip(".")
            raise BadInput(f"it is no sound WAV file: {cause}", "repair or remove it") from None
    # libsndfile reads what is left of a file that was cut short, and only remarks on it.
    promised = re.search(r"^data : (\d+) \(should be", remarks, re.MULTILINE)
    if not len(values) or (promised and int(promised[1]) < _UNKNOWN_LENGTH):
        raise BadInput("it is empty or cut short", "copy it again, or remove it")
    return values, rate


def _channels(values: Array, wanted: int, choice: str | None) -> Array:
    found = values.shape[1]
    if found == wanted:
        return values
    if wanted > 1:
        raise BadInput(f"the model takes {wanted} channels, and it has {found}")
    if choice == "mix":
        return np.asarray(values.mean(1, keepdims=True))
    if choice is None and np.ptp(values, axis=1).any():
        raise BadInput(
            f"it has {found} channels that differ, and the model takes one",
            "give --channel mix for their mean, or a number such as --channel 1",
        )
    number = int(choice or 1)
    if number > found:
        raise BadInput(f"it has {found} channels, and --channel is {number}")
    return values[:, [number - 1]]


def _place(name: str, rate: int, step: int) -> str:
    return f"{name} at {step / rate:.3f} s" if step else name

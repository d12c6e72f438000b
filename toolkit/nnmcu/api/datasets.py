"""Reads the samples that test a model and those that calibrate it, and holds them to each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from nnmcu.api.streaming import Stream
from nnmcu.choices import Precision
from nnmcu.data import DataFile, Reading, Samples, read_data
from nnmcu.data.arrays import Arrays
from nnmcu.data.columns import check_same_order
from nnmcu.data.indices import check_indices
from nnmcu.data.labels import NOT_JUDGED, NoSuchLabel, UnclearLabels, check_classes
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, Array, Graph
from nnmcu.options import NO_LABEL
from nnmcu.quantize.streams import as_stream

Data = str | PathLike[str] | Array | Sequence[Array] | Mapping[str, Array]

ALL = slice(None)
_LEAST_TO_SPLIT = 16
_MOST_FOR_CALIBRATION = 256


@dataclass(frozen=True)
class Datasets:
    """The samples that a model is loaded with."""

    test: Samples | None
    scored: Array | slice  # the test samples on which the verdict rests
    calibration: Samples | None
    reading: Reading  # with the class names that the samples have shown
    notes: tuple[str, ...]

    @property
    def given(self) -> list[Samples]:
        return [samples for samples in (self.test, self.calibration) if samples]

    @property
    def sample_rate(self) -> float | None:
        rates = [self.reading.sample_rate, *(samples.sample_rate for samples in self.given)]
        return next(filter(None, rates), None)

    @property
    def hold_pixels(self) -> bool:
        return any(each and each.stated for samples in self.given for each in samples.encodings)

    def with_calibration(
        self, source: Graph, stream: Stream | None, precision: Precision
    ) -> "Datasets":
        """With some of the test samples set aside to calibrate, if there are no others."""
        test = self.test
        if self.calibration or not test:
            return self
        if len(test) < _LEAST_TO_SPLIT:
            if precision == "auto":
                return self
            raise BadInput(
                f"{len(test)} samples are too few to both calibrate and test {precision}",
                f"give at least {_LEAST_TO_SPLIT}, or name the calibration samples with --calib",
            )
        if stream:
            calibration, scored = stream.split(test, self.scored)
        else:
            calibration, scored = _split(test, in_order=source.is_stream)
        note = (
            f"{len(calibration)} of the samples calibrated the model, and the figures come from"
            f" {len(np.arange(len(test))[scored])} others. Give --calib to score them all."
        )
        return replace(self, calibration=calibration, scored=scored, notes=(*self.notes, note))


def open_data(data: Data, reading: Reading) -> DataFile:
    if isinstance(data, str | PathLike):
        return read_data(Path(data), reading)
    named: Mapping[str, object]
    if isinstance(data, Mapping):
        named = data
    elif isinstance(data, Sequence) and all(isinstance(each, np.ndarray) for each in data):
        named = {f"x_{n}": values for n, values in enumerate(data)}
    else:
        named = {"x_0": data}
    try:
        arrays = {name: np.asarray(values) for name, values in named.items()}
    except ValueError as error:
        raise BadInput(f"the data is no array: {error}", "give all samples one shape") from None
    return Arrays("the data", arrays, reading=reading)


def read_samples(
    test_file: DataFile | None,
    calibration_file: DataFile | None,
    source: Graph,
    stream: Stream | None,
    reading: Reading,
) -> Datasets:
    if reading.classes:
        check_classes(source, reading.classes)
    test = calibration = None
    scored: Array | slice = ALL
    if calibration_file:
        file = replace(calibration_file, reading=reading)
        calibration = _calibration_samples(file, source, stream)
        # The test samples may lack some of the classes.
        reading = replace(reading, classes=calibration.class_names or None)
    if test_file:
        test, scored = samples_to_run(replace(test_file, reading=reading), source, stream)
        reading = replace(reading, classes=test.class_names or None)
    if test and calibration:
        check_alike(calibration, test)
    notes = tuple(note for samples in (test, calibration) if samples for note in samples.notes)
    return Datasets(test, scored, calibration, reading, notes)


def samples_to_run(
    file: DataFile, source: Graph, stream: Stream | None
) -> tuple[Samples, Array | slice]:
    """The samples, and those of them to score. A stream's are the latest window after each hop."""
    samples, scored = stream.windows(file, source) if stream else (_samples(file, source), ALL)
    check_indices(source, samples)
    return samples, scored


def check_alike(known: Samples, new: Samples) -> None:
    """Samples for one model must agree in all that their files say of them."""
    check_same_order(known.headings, new.headings, "the data")
    if known.sample_rate and new.sample_rate and known.sample_rate != new.sample_rate:
        raise BadInput(
            f"the data has a rate of {new.sample_rate:,g} Hz, and the model's other samples have"
            f" {known.sample_rate:,g}",
            "resample them as the training data was resampled",
        )


def newest(samples: Samples, stream: Stream | None) -> Samples:
    """What the device gets of each sample: all of it or, in a stream, its last hop."""
    if stream is None:
        return samples
    return replace(samples, inputs=[stream.newest(windows) for windows in samples.inputs])


def _samples(file: DataFile, source: Graph) -> Samples:
    """Data need not hold the states that are fed back. They then start at zero, as in firmware."""
    try:
        return file.samples(source)
    except BadInput:
        others = tuple(port for port in source.inputs if port.fed_by is None)
        has_states = isinstance(file, Arrays) and len(file.sample_shapes or ()) > len(others)
        if not (source.feedback and others) or has_states:
            raise
    samples = file.samples(replace(source, inputs=others))
    inputs, encodings = list(samples.inputs), [samples.encoding(n) for n in range(len(others))]
    for number in sorted(source.feedback):
        tensor = source.inputs[number].tensor
        inputs.insert(
            number,
            np.zeros((len(samples), *tensor.shape), FLOAT32 if tensor.quant else tensor.dtype),
        )
        encodings.insert(number, None)
    note = "The data holds no state, so it is run as one stream from a state of zero."
    return replace(
        samples,
        inputs=list(as_stream(source, inputs)),
        encodings=tuple(encodings),
        notes=(*samples.notes, note),
    )


def _calibration_samples(file: DataFile, source: Graph, stream: Stream | None) -> Samples:
    """Calibration needs no labels, so they may be missing, and nothing is said of accuracy."""

    def read(file: DataFile) -> Samples:
        return stream.calibration(file, source) if stream else _samples(file, source)

    try:
        samples = read(file)
    except NoSuchLabel:
        samples = read(replace(file, reading=replace(file.reading, label=None)))
    except UnclearLabels:
        samples = read(replace(file, reading=replace(file.reading, label=NO_LABEL)))
    check_indices(source, samples)
    notes = tuple(note for note in samples.notes if not note.startswith(NOT_JUDGED))
    return replace(samples, notes=notes)


def _split(samples: Samples, *, in_order: bool) -> tuple[Samples, Array]:
    """The samples that calibrate, and the positions of the rest."""
    share = 0.5 if in_order else min(0.5, _MOST_FOR_CALIBRATION / len(samples))
    calibrating, rest = Samples([np.arange(len(samples))]).split(share, stream=in_order)
    return samples[calibrating.inputs[0]], rest.inputs[0]

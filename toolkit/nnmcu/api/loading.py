"""From a model file and its data to the graph that will be compiled, whatever the board."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from nnmcu.api.input_types import chosen_encodings
from nnmcu.api.model import ALL, Data, FilePath, Model, Request, open_data
from nnmcu.api.reference import aligned
from nnmcu.choices import DEFAULT_GOAL_DB, LstmState, Precision, check_choice
from nnmcu.data import DataFile, Reading, Samples
from nnmcu.data.columns import check_same_order
from nnmcu.data.indices import check_indices
from nnmcu.data.labels import NOT_JUDGED, NoSuchLabel, check_classes
from nnmcu.data.samples import long_axes
from nnmcu.errors import BadInput, host_errors
from nnmcu.importers import InputShapes, load_model
from nnmcu.ir.graph import Array, Graph
from nnmcu.options import BinType, InputType, ModelOptions, Resize, spelled
from nnmcu.passes import optimize
from nnmcu.quantize import is_quantized, quantize, with_feedback

_LEAST_TO_SPLIT = 16
_MOST_FOR_CALIBRATION = 256


@host_errors()
def load(
    path: FilePath,
    *,
    data: Data | None = None,
    calib: Data | None = None,
    precision: Precision = "auto",
    goal_db: float = DEFAULT_GOAL_DB,
    power_of_two: bool = False,
    input_shapes: InputShapes = None,
    input_types: Sequence[InputType] | None = None,
    lstm_state: LstmState = "auto",
    feedback: Mapping[str, str] | None = None,
    reference: FilePath | None = None,
    features: Sequence[str] | None = None,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    window: int | None = None,
    hop: int | None = None,
    sample_rate: int | None = None,
    channel: str | None = None,
    full_scale: float | None = None,
    pixel_range: Sequence[float] | None = None,
    pixel_mean: Sequence[float] | None = None,
    pixel_std: Sequence[float] | None = None,
    resize: Resize | None = None,
    bin_types: Sequence[BinType] | None = None,
) -> Model:
    """Read a TFLite, ONNX or Keras file, and quantise it if it is float and there are samples.

    `data` is what `compare` runs. `calib` calibrates; without it, part of `data` does and the
    rest is scored. `reference` is the float model that a quantised file was converted from.
    The options from `features` on say what the samples mean, here and in any later call.
    """
    given = dict(locals())  # every option, by its keyword
    check_choice("precision", precision, Precision)
    for each in input_types or ():
        check_choice("an input type", each, InputType)
    reading = Reading.of(given)
    files = [open_data(each, reading) for each in (data, calib) if each is not None]
    _check_options_apply(reading, files, bool(input_types))
    shapes = input_shapes or next((found for file in files if (found := file.sample_shapes)), None)
    source = load_model(path, input_shapes=shapes, lstm_state=lstm_state)
    _check_shapes(source, input_shapes or ())
    if reading.classes:
        check_classes(source, reading.classes)

    calibration = None if calib is None else _calibration_samples(files[-1], source)
    if calibration and calibration.class_names:  # the test data may lack some of the classes
        reading = replace(reading, classes=calibration.class_names)
    test = None if data is None else replace(files[0], reading=reading).samples(source)
    known = [samples for samples in (test, calibration) if samples]
    for samples in known:
        check_same_order(known[0].headings, samples.headings, "the calibration data")
        check_indices(source, samples)
    pixels = [each for samples in known for each in samples.encodings if each and each.stated]
    if known and reading.scales_pixels and not (pixels or input_types):
        raise BadInput("the samples hold no pixels to scale", "only uint8 values are pixels")
    if len({samples.sample_rate for samples in known} - {None}) > 1:
        rates = " and ".join(f"{samples.sample_rate:,}" for samples in known)
        raise BadInput(f"--data and --calib have rates of {rates} Hz", "resample one of them")
    if known and known[0].class_names:
        reading = replace(reading, classes=known[0].class_names)
    notes = [note for samples in known for note in samples.notes]
    source = with_feedback(source, [samples.inputs for samples in reversed(known)], feedback)

    scored: Array | slice = ALL
    if test and not calibration and not is_quantized(source) and "float" not in precision:
        if len(test) >= _LEAST_TO_SPLIT:
            calibration, scored = _split(test, stream=source.is_stream)
            notes.append(
                f"{len(calibration)} of the samples calibrated the model, and the figures come"
                f" from the other {len(scored)}. Give --calib to score them all."
            )
        elif precision != "auto":
            raise BadInput(
                f"{len(test)} samples are too few to both calibrate and test {precision}",
                f"give at least {_LEAST_TO_SPLIT}, or name the calibration samples with --calib",
            )

    encodings = chosen_encodings(source, input_types, known, reading)
    inputs = calibration.inputs if calibration else None
    quantized = quantize(optimize(source), inputs, precision, goal_db, power_of_two)
    original = source
    if reference is not None:
        original = load_model(reference, input_shapes=shapes, lstm_state=lstm_state)
        original = aligned(original, source)
        notes.append(f"The float reference is {Path(reference).name}.")
    model = Model(
        name=Path(path).name,
        source=source,
        graph=quantized.graph,
        reference=original,
        quantized=quantized,
        data=test,
        scored=scored,
        calibration=calibration,
        notes=(),
        class_names=reading.classes or (),
        sha256=hashlib.sha256(Path(path).read_bytes()).hexdigest(),
        options=spelled(given | {"reference": None}, ModelOptions),
        request=Request(precision, goal_db, tuple(notes), reading, encodings),
    )
    return model.with_quantized(quantized)


def _calibration_samples(file: DataFile, source: Graph) -> Samples:
    """Calibration needs no labels, so they may be missing, and nothing is said of accuracy."""
    try:
        samples = file.samples(source)
    except NoSuchLabel:
        samples = replace(file, reading=replace(file.reading, label=None)).samples(source)
    notes = tuple(note for note in samples.notes if not note.startswith(NOT_JUDGED))
    return replace(samples, notes=notes)


def _check_options_apply(reading: Reading, files: Sequence[DataFile], has_types: bool) -> None:
    """An option that no file heeds would leave the user believing that it was applied."""
    heeded = {"classes", "sample_rate", *(name for file in files for name in file.options)}
    if has_types:
        heeded |= {"full_scale", "pixel_range", "pixel_mean", "pixel_std"}
    for option in fields(Reading):
        if files and getattr(reading, option.name) is not None and option.name not in heeded:
            raise BadInput(
                f"{option.metadata['flag']} does not apply to data of this kind", "leave it out"
            )


def _check_shapes(graph: Graph, shapes: Sequence[Sequence[int] | None]) -> None:
    """Shapes only fill open dimensions, so one that the model contradicts must not pass unseen."""
    if len(shapes) > len(graph.inputs):
        raise BadInput(f"there are {len(shapes)} input shapes, for {len(graph.inputs)} inputs")
    for port, shape in zip(graph.inputs, shapes, strict=False):
        if shape is not None and long_axes(shape) != long_axes(port.tensor.shape):
            raise BadInput(
                f"the input {port.name} has the shape {port.tensor.shape}, not {tuple(shape)}",
                "leave the shape out, or export the model with open dimensions",
            )


def _split(samples: Samples, *, stream: bool) -> tuple[Samples, Array]:
    """The samples that calibrate, and the positions of the rest."""
    share = 0.5 if stream else min(0.5, _MOST_FOR_CALIBRATION / len(samples))
    calibrating, rest = Samples([np.arange(len(samples))]).split(share, stream=stream)
    return samples[calibrating.inputs[0]], rest.inputs[0]

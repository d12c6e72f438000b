"""From a model file and its data to the graph that will be compiled, whatever the board."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path

from nnmcu.api.datasets import Data, newest, open_data, read_samples
from nnmcu.api.frontend import attached, frames_axis, on_its_own, with_features
from nnmcu.api.input_types import chosen_encodings
from nnmcu.api.model import FilePath, Model, Request
from nnmcu.api.reference import aligned
from nnmcu.api.streaming import Stream
from nnmcu.api.too_large import refuse_hopeless
from nnmcu.boards import Board
from nnmcu.choices import DEFAULT_GOAL_DB, LstmState, Precision, check_choice
from nnmcu.data import DataFile, Reading
from nnmcu.data.samples import long_axes
from nnmcu.errors import BadInput, host_errors
from nnmcu.frontends import read_frontend
from nnmcu.importers import FixedInputs, InputShapes, load_model
from nnmcu.ir.graph import Graph
from nnmcu.options import BinType, InputType, ModelOptions, Resize, spelled
from nnmcu.passes import optimize
from nnmcu.quantize import is_quantized, quantize, with_feedback


@host_errors()
def load(
    path: FilePath,
    *,
    data: Data | None = None,
    calib: Data | None = None,
    frontend: FilePath | None = None,
    precision: Precision = "auto",
    layer_precisions: Mapping[str, str] | None = None,
    goal_db: float = DEFAULT_GOAL_DB,
    power_of_two: bool = False,
    input_shapes: InputShapes = None,
    input_types: Sequence[InputType] | None = None,
    lstm_state: LstmState = "auto",
    fixed_inputs: FixedInputs = None,
    feedback: Mapping[str, str] | None = None,
    stream: int | None = None,
    stream_axis: int | None = None,
    carry_state: bool = False,
    reference: FilePath | None = None,
    boards: Sequence[Board] = (),
    features: Sequence[str] | None = None,
    label: str | None = None,
    classes: Sequence[str] | None = None,
    window: int | None = None,
    hop: int | None = None,
    sample_rate: float | None = None,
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
    `frontend` is a model or TOML file that computes the first input; the samples are then signals.
    A float model whose weights none of `boards` could hold is refused before it is quantised.
    The options from `features` on say what the samples mean, here and in any later call.
    """
    given = dict(locals())  # every option, by its keyword
    check_choice("precision", precision, Precision)
    for each in input_types or ():
        check_choice("an input type", each, InputType)
    reading = Reading.of(given)
    files = [open_data(each, reading) for each in (data, calib) if each is not None]
    _check_options_apply(reading, files, bool(input_types or frontend))
    sample_shapes = None
    if stream is None:  # a hop must not fill an open axis
        sample_shapes = next(filter(None, (file.sample_shapes for file in files)), None)
    shapes = input_shapes or (None if frontend else sample_shapes)
    source = own = load_model(
        path, input_shapes=shapes, lstm_state=lstm_state, fixed_inputs=fixed_inputs
    )
    _check_shapes(source, input_shapes or ())
    front = None
    if frontend is not None:
        signal_shape, taker = sample_shapes[0] if sample_shapes else None, own.inputs[0].tensor
        front = read_frontend(Path(frontend), taker, signal_shape, reading, stream is not None)
        source, reading = attached(front.source, own), front.reading
        files = [replace(file, reading=reading) for file in files]
    streaming = Stream.of(source, stream, stream_axis, carry_state)

    test_file, calibration_file = (
        None if data is None else files[0],
        None if calib is None else files[-1],
    )
    found = read_samples(test_file, calibration_file, source, streaming, reading)
    if found.given and reading.scales_pixels and not (found.hold_pixels or input_types):
        raise BadInput("the samples hold no pixels to scale", "only uint8 values are pixels")
    source = with_feedback(source, [each.inputs for each in reversed(found.given)], feedback)
    new_values = [newest(each, streaming) for each in found.given]
    encodings = chosen_encodings(source, input_types, new_values, reading)
    if streaming:
        streaming = replace(streaming, rate_hz=found.sample_rate)
    precisions = [precision, *(layer_precisions or {}).values()]
    own = on_its_own(own, source) if front else source
    if not is_quantized(own) and not all(each.startswith("float") for each in precisions):
        found = found.with_calibration(source, streaming, precision)

    optimized = optimize(own)
    if not is_quantized(own):
        refuse_hopeless(optimized, boards, Path(path).name)
    inputs = found.calibration.inputs if found.calibration else None
    time_axis = streaming.axis if streaming else None
    if front:
        front = front.quantized(found.calibration, precision, found.test)
        inputs = with_features(front, inputs) if inputs else None
        time_axis = frames_axis(front) if streaming else None
    quantized = quantize(
        optimized,
        inputs,
        precision,
        goal_db,
        power_of_two,
        layer_precisions=layer_precisions,
        time_axis=time_axis,
    )
    notes = list(found.notes)
    original = source
    if reference is not None:
        original = load_model(
            reference, input_shapes=shapes, lstm_state=lstm_state, fixed_inputs=fixed_inputs
        )
        original = aligned(original, own)
        original = attached(front.source, original) if front else original
        notes.append(f"The float reference is {Path(reference).name}.")
    model = Model(
        name=Path(path).name,
        source=source,
        graph=quantized.graph,
        reference=original,
        quantized=quantized,
        data=found.test,
        scored=found.scored,
        calibration=found.calibration,
        notes=(),
        frontend=front,
        stream=streaming,
        class_names=found.reading.classes or (),
        sha256=hashlib.sha256(Path(path).read_bytes()).hexdigest(),
        options=spelled(given | {"reference": None}, ModelOptions),
        request=Request(precision, goal_db, tuple(notes), found.reading, encodings),
    )
    return model.with_quantized(quantized)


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

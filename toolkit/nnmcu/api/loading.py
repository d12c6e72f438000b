"""From a model file and its data to the graph that will be compiled, whatever the board."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from nnmcu.api.datasets import Data, Datasets, newest, open_data, read_samples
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
from nnmcu.frontends import Frontend, read_frontend
from nnmcu.importers import FixedInputs, InputShapes, load_model
from nnmcu.ir.graph import Graph
from nnmcu.options import BinType, InputType, ModelOptions, Resize, spelled
from nnmcu.passes import optimize
from nnmcu.quantize import Quantized, is_quantized, quantize, with_feedback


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
    options = ModelOptions(**{each.name: given[each.name] for each in fields(ModelOptions)})
    reading = Reading.of(given)
    files = [None if each is None else open_data(each, reading) for each in (data, calib)]
    opened = [file for file in files if file]
    _check_options_apply(reading, opened, bool(input_types or frontend))

    imported = _import(Path(path), options, opened, reading)
    source, reading = imported.source, imported.frontend.reading if imported.frontend else reading
    streaming = Stream.of(source, stream, stream_axis, carry_state)

    expected = with_feedback(source, [], feedback)  # until the samples have had their say
    found = read_samples(files[0], files[1], expected, streaming, reading)
    if found.given and reading.scales_pixels and not (found.hold_pixels or input_types):
        raise BadInput("the samples hold no pixels to scale", "only uint8 values are pixels")
    source = with_feedback(source, [each.inputs for each in reversed(found.given)], feedback)
    new_values = [newest(each, streaming) for each in found.given]
    encodings = chosen_encodings(source, input_types, new_values, reading)
    if streaming:
        streaming = replace(streaming, rate_hz=found.sample_rate)

    network = on_its_own(imported.network, source) if imported.frontend else source
    precisions = [precision, *(layer_precisions or {}).values()]
    if not is_quantized(network) and not all(each.startswith("float") for each in precisions):
        found = found.with_calibration(source, streaming, precision)
    optimized = optimize(network)
    if not is_quantized(network):
        refuse_hopeless(optimized, boards, Path(path).name, 4 if precision == "int4" else 8)
    front, quantized = _quantize(optimized, imported.frontend, found, streaming, options)

    notes, original = found.notes, source
    if reference is not None:
        original = aligned(_read_model(reference, imported.shapes, options), network)
        original = attached(front.source, original) if front else original
        notes += (f"The float reference is {Path(reference).name}.",)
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
        request=Request(precision, goal_db, notes, found.reading, encodings),
    )
    return model.with_quantized(quantized)


@dataclass(frozen=True)
class _Imported:
    """A model file's graph, with its front end if it has one."""

    network: Graph
    shapes: InputShapes  # that filled its open dimensions
    frontend: Frontend | None = None

    @property
    def source(self) -> Graph:
        """From the samples to the outputs."""
        return attached(self.frontend.source, self.network) if self.frontend else self.network


def _import(
    path: Path, options: ModelOptions, files: Sequence[DataFile], reading: Reading
) -> _Imported:
    """The samples' shapes fill the open dimensions of whatever takes the samples."""
    is_streamed, sample_shapes = options.stream is not None, None
    if not is_streamed:  # a hop must not fill an open axis
        sample_shapes = next(filter(None, (file.sample_shapes for file in files)), None)
    shapes = options.input_shapes or (None if options.frontend else sample_shapes)
    network = _read_model(path, shapes, options)
    _check_shapes(network, options.input_shapes or ())
    if options.frontend is None:
        return _Imported(network, shapes)
    signal_shape, taker = sample_shapes[0] if sample_shapes else None, network.inputs[0].tensor
    frontend = read_frontend(Path(options.frontend), taker, signal_shape, reading, is_streamed)
    return _Imported(network, shapes, frontend)


def _read_model(path: FilePath, shapes: InputShapes, options: ModelOptions) -> Graph:
    return load_model(
        path, input_shapes=shapes, lstm_state=options.lstm_state, fixed_inputs=options.fixed_inputs
    )


def _quantize(
    network: Graph,
    frontend: Frontend | None,
    found: Datasets,
    stream: Stream | None,
    options: ModelOptions,
) -> tuple[Frontend | None, Quantized]:
    """The front end comes first, so that the network is calibrated on the device's features."""
    inputs = found.calibration.inputs if found.calibration else None
    time_axis = stream.axis if stream else None
    if frontend:
        frontend = frontend.quantized(found.calibration, options.precision, found.test)
        inputs = with_features(frontend, inputs) if inputs else None
        time_axis = frames_axis(frontend) if stream else None
    return frontend, quantize(
        network,
        inputs,
        options.precision,
        options.goal_db,
        options.power_of_two,
        layer_precisions=options.layer_precisions,
        time_axis=time_axis,
    )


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

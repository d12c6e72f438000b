"""From a model file and its data to the graph that will be compiled, whatever the board."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path

import numpy as np

from nnmcu.api.reference import aligned
from nnmcu.choices import DEFAULT_GOAL_DB, LstmState, Precision, check_choice
from nnmcu.data import DataFile, Samples, read_data
from nnmcu.data.arrays import Arrays
from nnmcu.data.samples import long_axes
from nnmcu.errors import BadInput, host_errors
from nnmcu.importers import InputShapes, load_model
from nnmcu.ir.graph import Array, Graph
from nnmcu.ops import Weighted, all_nodes
from nnmcu.options import ModelOptions, spelled
from nnmcu.passes import optimize
from nnmcu.quantize import Quantized, is_quantized, quantize

FilePath = str | PathLike[str]
Data = FilePath | Array | Sequence[Array] | Mapping[str, Array]

ALL = slice(None)
_LEAST_TO_SPLIT = 16
_MOST_FOR_CALIBRATION = 256


@dataclass(frozen=True)
class Request:
    """What the user asked of `load`, as far as it matters after quantisation."""

    precision: Precision
    goal_db: float
    notes: tuple[str, ...]  # on the data and the reference, whatever the precision


@dataclass(frozen=True, eq=False)
class Model:
    """A model in its final precision, with the data that it was loaded with."""

    name: str
    source: Graph = field(repr=False)  # as imported
    graph: Graph = field(repr=False)  # as it will be compiled
    reference: Graph = field(repr=False)  # run in float, with its ports in the source's order
    quantized: Quantized = field(repr=False)
    data: Samples | None = field(repr=False)
    scored: Array | slice = field(repr=False)  # the samples of `data` that did not calibrate
    calibration: Samples | None = field(repr=False)
    notes: tuple[str, ...]
    class_names: tuple[str, ...]  # by class number; empty if they are not known
    sha256: str  # of the model file
    options: dict[str, str]  # those of `load` that shape the code, as the command line spells them
    request: Request = field(repr=False)

    @property
    def precision(self) -> str:
        done = self.quantized.precision
        return {"file": "already quantised", "mixed": "int8 and int16"}.get(done, done)

    def with_quantized(self, quantized: Quantized) -> "Model":
        """The model with another result of the quantiser, and with all that follows from it."""
        graph = optimize(quantized.graph)
        remarks = _remarks(quantized, self.request, self.calibration is not None)
        notes = dict.fromkeys([*self.source.notes, *graph.notes, *self.request.notes, *remarks])
        return replace(self, graph=graph, quantized=quantized, notes=tuple(notes))

    def narrowed(self) -> "Model | None":
        """The model in int8 throughout, if `auto` widened some of it."""
        narrow = self.quantized.narrow
        if narrow is None:
            return None
        return self.with_quantized(Quantized(narrow, "int8", float_ops=self.quantized.float_ops))

    def samples(self, data: Data) -> Samples:
        """The data, checked against the model's inputs."""
        return _open(data).samples(self.source)

    def to_raw(self, samples: Samples) -> list[Array]:
        return [port.to_raw(x) for port, x in zip(self.graph.inputs, samples.inputs, strict=True)]

    def to_real(self, raw: Sequence[Array]) -> list[Array]:
        return [port.tensor.to_real(y) for port, y in zip(self.graph.outputs, raw, strict=True)]

    def user_outputs(self, outputs: Sequence[Array], *, raw: bool = False) -> list[Array]:
        """Raw outputs as users expect them: the samples take the place of a batch axis of 1."""
        values = outputs if raw else self.to_real(outputs)
        return [y[:, 0] if y.ndim > 2 and y.shape[1] == 1 else y for y in values]

    def random_inputs(self, count: int) -> list[Array]:
        """Seeded raw inputs: the whole range of a quantised input, or else from 0 to 1."""
        rng = np.random.default_rng(0)
        return [
            rng.integers(*tensor.limits, (count, *tensor.shape), endpoint=True).astype(tensor.dtype)
            if tensor.quant
            else rng.random((count, *tensor.shape)).astype(tensor.dtype)
            for tensor in (port.tensor for port in self.graph.inputs)
        ]

    def typical_sample(self) -> list[Array]:
        """One raw sample, the user's if there is any, with its sample axis."""
        samples = self.data or self.calibration
        return self.to_raw(samples[:1]) if samples else self.random_inputs(1)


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
    lstm_state: LstmState = "auto",
    reference: FilePath | None = None,
) -> Model:
    """Read a TFLite, ONNX or Keras file, and quantise it if it is float and there are samples.

    `data` is what `compare` runs. `calib` calibrates; without it, part of `data` does and the
    rest is scored. `reference` is the float model that a quantised file was converted from.
    """
    given = dict(locals())  # every option, by its keyword
    check_choice("precision", precision, Precision)
    files = [None if each is None else _open(each) for each in (data, calib)]
    shapes = input_shapes or next((file.sample_shapes for file in files if file), None)
    source = load_model(path, input_shapes=shapes, lstm_state=lstm_state)
    _check_shapes(source, input_shapes or ())
    test, calibration = (file.samples(source) if file else None for file in files)
    notes = [note for samples in (test, calibration) if samples for note in samples.notes]

    scored: Array | slice = ALL
    if test and not calibration and not is_quantized(source) and "float" not in precision:
        if len(test) >= _LEAST_TO_SPLIT:
            calibration, scored = _split(test, stream=bool(source.states))
            notes.append(
                f"{len(calibration)} of the samples calibrated the model, and the figures come"
                f" from the other {len(scored)}. Give --calib to score them all."
            )
        elif precision != "auto":
            raise BadInput(
                f"{len(test)} samples are too few to both calibrate and test {precision}",
                f"give at least {_LEAST_TO_SPLIT}, or name the calibration samples with --calib",
            )

    samples = calibration.inputs if calibration else None
    quantized = quantize(optimize(source), samples, precision, goal_db, power_of_two)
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
        class_names=(),
        sha256=hashlib.sha256(Path(path).read_bytes()).hexdigest(),
        options=spelled(given | {"reference": None}, ModelOptions),
        request=Request(precision, goal_db, tuple(notes)),
    )
    return model.with_quantized(quantized)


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


def _remarks(quantized: Quantized, request: Request, calibrated: bool) -> Iterator[str]:
    """Where the result is not what the user may expect."""
    asked, goal_db = request.precision, request.goal_db
    if quantized.precision == "file" and (asked != "auto" or calibrated):
        yield "A quantised file keeps its own numbers: --precision and --calib do not change them."
    if quantized.precision == "float32" and asked == "auto" and not calibrated:
        ops = [node.op for node in all_nodes(quantized.graph)]
        count = sum(op.weights.size for op in ops if isinstance(op, Weighted))
        yield (
            "The model stays float32, for want of samples to calibrate with. --calib FILE would"
            f" make it int8, with {count:,} B of weights in place of {4 * count:,}, tensors a"
            " quarter of the size, and integer kernels."
        )
    if quantized.held_out_db is not None and quantized.held_out_db < goal_db:
        yield (
            f"On calibration samples kept aside, the outputs reach {quantized.held_out_db:.1f} dB,"
            f" short of the goal of {goal_db:g}."
        )


def _open(data: Data) -> DataFile:
    if isinstance(data, str | PathLike):
        return read_data(Path(data))
    if isinstance(data, Mapping):
        return Arrays("the data", {name: np.asarray(values) for name, values in data.items()})
    several = isinstance(data, Sequence) and all(isinstance(each, np.ndarray) for each in data)
    arrays = data if several else [data]
    return Arrays("the data", {f"x_{n}": np.asarray(values) for n, values in enumerate(arrays)})


def _split(samples: Samples, *, stream: bool) -> tuple[Samples, Array]:
    """The samples that calibrate, and the positions of the rest."""
    share = 0.5 if stream else min(0.5, _MOST_FOR_CALIBRATION / len(samples))
    calibrating, rest = Samples([np.arange(len(samples))]).split(share, stream=stream)
    return samples[calibrating.inputs[0]], rest.inputs[0]

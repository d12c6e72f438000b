"""A loaded model, and the conversions between users' values and the device's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike

import numpy as np

from nnmcu.api.datasets import ALL, Data, check_alike, newest, open_data, samples_to_run
from nnmcu.api.frontend import attached
from nnmcu.api.input_types import with_encodings
from nnmcu.api.streaming import Stream
from nnmcu.choices import Precision
from nnmcu.data import Reading, Samples
from nnmcu.data.samples import Encoding
from nnmcu.errors import BadInput
from nnmcu.frontends import Frontend
from nnmcu.ir.graph import Array, Graph, Port
from nnmcu.ops import Weighted, all_nodes
from nnmcu.passes import optimize
from nnmcu.quantize import Quantized

__all__ = ["ALL", "Data", "FilePath", "Model", "Request"]

FilePath = str | PathLike[str]

_CONVERTED_AT_ONCE = 1 << 18  # values


@dataclass(frozen=True)
class Request:
    """What the user asked of `load`, as far as it matters after quantisation."""

    precision: Precision
    goal_db: float
    notes: tuple[str, ...]  # on the data and the reference, whatever the precision
    reading: Reading
    encodings: Sequence[Encoding | None]  # of the inputs whose types the user chose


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
    frontend: Frontend | None = field(repr=False)  # with one, every graph here starts with it
    stream: Stream | None = field(repr=False)  # with one, only `graph` takes hops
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
        if self.frontend:
            quantized = replace(quantized, graph=attached(self.frontend.graph, quantized.graph))
        graph = optimize(with_encodings(quantized.graph, self.request.encodings))
        stream = self.stream.applied_to(graph) if self.stream else None
        notes = [*self.source.notes, *graph.notes, *self.request.notes]
        notes += _remarks(quantized, self.request, self.calibration is not None)
        if stream:
            graph, notes = stream.graph, [*notes, *stream.notes]
        unique = tuple(dict.fromkeys(notes))
        return replace(self, graph=graph, quantized=quantized, stream=stream, notes=unique)

    def samples(self, data: Data) -> Samples:
        """The data's real values, checked against the model's inputs."""
        return self.samples_to_score(data)[0]

    def samples_to_score(self, data: Data) -> tuple[Samples, Array | slice]:
        """The data's real values, and those of the samples on which a verdict may rest.

        Integers of the type that `load` got for an input mean what they meant then. Others of the
        compiled input's own type are raw.
        """
        samples, scored = self._read(data, self.source)
        inputs = list(samples.inputs)
        for number, port in enumerate(self.graph.inputs):
            if self._looks_raw(samples, number) and not self._loaded_as_real(number):
                inputs[number] = _real_input(port, inputs[number])
        return replace(samples, inputs=inputs), scored

    def raw_inputs(self, data: Data) -> list[Array]:
        """The data as the device takes it. An array of a quantised input's own type stays as is."""
        # Here it is the caller who feeds a state back, so the data must hold it.
        ports = tuple(replace(port, fed_by=None) for port in self.source.inputs)
        samples, _ = self._read(data, replace(self.source, inputs=ports))
        if self.stream and not samples.is_whole and not isinstance(data, str | PathLike):
            raise BadInput(
                f"the data is no whole number of hops of {self.stream.hop} steps",
                "keep the rest for the next call, since the stream goes on from this one",
            )
        inputs = self.to_raw(samples)
        for number, port in enumerate(self.graph.inputs):
            if not self._looks_raw(samples, number):
                continue
            dtype = port.tensor.dtype
            raw = newest(samples, self.stream).inputs[number].astype(dtype)
            if self._loaded_as_real(number) and not np.array_equal(raw, inputs[number]):
                raise BadInput(
                    f"{dtype} values for {port.name!r} may be raw, as that is the compiled input's"
                    f" type, or real, as the {dtype} samples that the model was loaded with were",
                    f"load it with input_types={[dtype.name]}, which makes the two the same, or"
                    " give real values as floats, here or to `load`",
                )
            inputs[number] = raw
        return inputs

    def to_raw(self, samples: Samples) -> list[Array]:
        pairs = zip(self.graph.inputs, newest(samples, self.stream).inputs, strict=True)
        return [_raw_input(port, x) for port, x in pairs]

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

    def _read(self, data: Data, source: Graph) -> tuple[Samples, Array | slice]:
        file = open_data(data, self.request.reading)
        samples, scored = samples_to_run(file, source, self.stream)
        for known in filter(None, (self.data, self.calibration)):
            check_alike(known, samples)
        return samples, scored

    def _looks_raw(self, samples: Samples, number: int) -> bool:
        """Whether the samples are bare integers of a type that only compiling gave the input."""
        found, compiled = samples.encoding(number), self.graph.inputs[number].tensor
        if found is None or found.stated or compiled.quant is None:
            return False
        return bool(found.dtype == compiled.dtype != self.source.inputs[number].tensor.dtype)

    def _loaded_as_real(self, number: int) -> bool:
        loaded = filter(None, (self.data, self.calibration))
        return any(self._looks_raw(samples, number) for samples in loaded)


def _raw_input(port: Port, real: Array) -> Array:
    """A few samples at a time, since rounding takes several times their memory."""
    raw = np.empty(real.shape, port.tensor.dtype)
    count = max(_CONVERTED_AT_ONCE // port.tensor.size, 1)
    for start in range(0, len(real), count):
        raw[start : start + count] = port.to_raw(real[start : start + count])
    return raw


def _real_input(port: Port, raw: Array) -> Array:
    real = port.tensor.to_real(raw)
    if port.gain is None or port.offset is None:
        return real
    return np.asarray((real - port.offset) / port.gain, np.float32)


def _remarks(quantized: Quantized, request: Request, calibrated: bool) -> Iterator[str]:
    """Where the result is not what the user may expect."""
    asked, goal_db = request.precision, request.goal_db
    if quantized.precision == "file" and (asked != "auto" or calibrated):
        yield "A quantised file keeps its own numbers: --precision and --calib do not change them."
    if quantized.precision == "float32" and asked == "auto" and not calibrated:
        ops = [node.op for node in all_nodes(quantized.graph)]
        count = sum(op.weights.size for op in ops if isinstance(op, Weighted))
        stored = sum(op.stored_bytes for op in ops if isinstance(op, Weighted))
        weights = f"{count:,} B of weights in place of {stored:,}, " if stored > count else ""
        yield (
            "The model stays float32, for want of samples to calibrate with. --calib FILE would"
            f" make it int8, with {weights}tensors a quarter of the size, and integer kernels."
        )
    if quantized.held_out_db is not None and quantized.held_out_db < goal_db:
        yield (
            f"On calibration samples kept aside, the outputs reach {quantized.held_out_db:.1f} dB,"
            f" short of the goal of {goal_db:g}."
        )

"""Arrays, from NumPy's files or from the API. Nothing in the files is unpickled."""

import re
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnmcu.data.audio import pcm_encoding
from nnmcu.data.images import pixel_encoding
from nnmcu.data.labels import NoSuchLabel, Words, array_labels, with_labels
from nnmcu.data.recordings import DataFile, Layout, Recording, Recordings, windows
from nnmcu.data.samples import (
    Encoding,
    Samples,
    check_size,
    errors_of,
    long_axes,
    real_values,
    shaped,
)
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT16, UINT8, Array, Graph, Port, Shape
from nnmcu.options import NO_LABEL, Reading
from nnmcu.settings import suggest

_TARGETS = re.compile(r"targets(_\d+)?")  # which only training reads
_LABELS = re.compile(r"(labels?|class|target|y)(_(test|train|val|valid))?", re.IGNORECASE)


@dataclass(frozen=True)
class Arrays(DataFile):
    """Arrays named `x`, or `x_0`, `x_1`, ..., or as the inputs are, and perhaps labels."""

    source: object  # names the arrays in errors
    named: dict[str, Array]

    options = ("label", "window", "hop", "full_scale", "pixel_range", "pixel_mean", "pixel_std")

    @property
    def sample_shapes(self) -> list[Shape | None] | None:
        """Arrays that go by the inputs' names are taken to be in the inputs' order."""
        if self.reading.hop or self.reading.window:
            return None
        return [self.named[key].shape[1:] for key in self._numbered() or self._unlike_labels()]

    def samples(self, graph: Graph) -> Samples:
        if self.reading.hop or self.reading.window:
            axis = _time_axis(graph.inputs[0], self.reading.window)
            layouts = [Layout.along(port, axis) for port in graph.inputs]
            hop = self.reading.hop or layouts[0].steps
            return windows(self.recordings(graph, axis, 0), graph, layouts, hop, self.reading)
        keys = self._input_keys(graph)
        with errors_of(self.source):
            arrays = [
                shaped(port, self.named[key]) for port, key in zip(graph.inputs, keys, strict=True)
            ]
            inputs, encodings = decoded(graph, arrays, self.reading)
            words, labels, notes = self._labels(keys, len(inputs[0]))
        samples = Samples(inputs, labels, notes, encodings=encodings)
        return with_labels(samples, words, graph, self.reading.classes)

    def recordings(self, graph: Graph, axis: int, hop: int) -> Recordings:
        keys = self._input_keys(graph)
        with errors_of(self.source):
            pairs = zip(graph.inputs, keys, strict=True)
            arrays = [_with_any_length(port, self.named[key], axis, hop) for port, key in pairs]
            inputs, encodings = decoded(graph, arrays, self.reading)
            count, steps = len(inputs[0]), inputs[0].shape[1 + axis]
            if any(each.shape[1 + axis] != steps for each in inputs):
                raise BadInput("the inputs' recordings have different lengths")
            each_step = count == 1 and any(
                self.named[key].shape[:1] == (steps,) for key in self._label_keys(keys)
            )
            words, labels, notes = self._labels(keys, steps if each_step else count)
        by_step = [np.moveaxis(each, 1 + axis, 1).reshape(count, steps, -1) for each in inputs]
        if each_step or steps == hop:  # one recording, which may be cut into hops already
            if labels is not None and not each_step:
                labels = np.repeat(labels, steps)
            joined = [each.reshape(count * steps, -1) for each in by_step]
            recordings = [Recording(joined, "step {}".format, labels)]
        else:
            recordings = [
                Recording(
                    [each[number] for each in by_step],
                    f"recording {number}, step {{}}".format,
                    None if labels is None else int(labels[number]),
                )
                for number in range(count)
            ]
        return Recordings(
            self.source, recordings, words, notes, encodings=encodings, labels_each_hop=steps == hop
        )

    def _input_keys(self, graph: Graph) -> list[str]:
        names = [port.name for port in graph.inputs]
        keys = names if set(names) <= set(self.named) else self._numbered()
        if not keys and len(names) == 1:
            keys = self._unlike_labels()
        if len(keys) != len(names):
            numbered = ["x"] if len(names) == 1 else [f"x_{n}" for n in range(len(names))]
            raise BadInput(
                f"{self.source} holds the arrays {list(self.named)}, "
                f"but the model's inputs are {names}",
                hint=f"save an .npz whose arrays are named as the inputs are, or {numbered}",
            )
        return keys

    def _numbered(self) -> list[str]:
        count = sum(bool(re.fullmatch(r"x_\d+", key)) for key in self.named)
        keys = [f"x_{n}" for n in range(count)] or ["x"]
        return keys if set(keys) <= set(self.named) else []

    def _unlike_labels(self) -> list[str]:
        label = self.reading.label
        others = (key for key in self.named if key != label and not _TARGETS.fullmatch(key))
        return [key for key in others if not _LABELS.fullmatch(key)]

    def _label_keys(self, inputs: Sequence[str]) -> list[str]:
        """The arrays whose names say that they hold the labels."""
        label = self.reading.label
        if label == NO_LABEL or len(inputs) == len(self.named):
            return []
        if label is not None and label not in self.named:
            raise NoSuchLabel(f"there is no array {label!r}", suggest(label, self.named))
        others = [key for key in self.named if key not in inputs]
        if label is not None or "labels" in others:
            return [label or "labels"]
        return list(filter(_LABELS.fullmatch, others))

    def _labels(
        self, inputs: Sequence[str], count: int
    ) -> tuple[Words | None, Array | None, tuple[str, ...]]:
        """The words, each sample's position among them, and notes on what was not used."""
        keys, words, positions, notes = self._label_keys(inputs), None, None, []
        if len(keys) == 1:
            certain = keys[0] in ("labels", self.reading.label)
            try:
                source = f"the array {keys[0]} of {self.source}"
                words, positions = array_labels(source, self.named[keys[0]], count)
                notes += [] if certain else [f"The array {keys[0]} is taken as the labels."]
            except BadInput:
                if certain:  # `y` may as well hold a regression's targets
                    raise
        used = [*inputs, *keys] if words else inputs
        if unused := ", ".join(key for key in self.named if key not in used):
            notes.append(f"These arrays are neither inputs nor class labels: {unused}.")
        return words, positions, tuple(notes)


def decoded(
    graph: Graph,
    arrays: Sequence[Array],
    reading: Reading,
    place: Callable[[int], str] | None = None,
) -> tuple[list[Array], tuple[Encoding | None, ...]]:
    """Each input's real values, and what its integers stood for if it had any."""
    counts = [len(each) for each in arrays]
    if len(set(counts)) > 1:
        raise BadInput(f"the inputs have different numbers of samples: {counts}")
    inputs: list[Array] = []
    encodings: list[Encoding | None] = []
    for port, array in zip(graph.inputs, arrays, strict=True):
        encoding = None
        if array.dtype == UINT8 and reading.scales_pixels:
            encoding = pixel_encoding(port, reading)
            array = encoding.to_real(array)
        elif array.dtype == INT16 and reading.full_scale and port is graph.inputs[0]:
            encoding = pcm_encoding(port, reading)
            array = encoding.to_real(array)
        elif array.dtype.kind in "iu":
            encoding = Encoding(array.dtype.newbyteorder("="), stated=False)
        inputs.append(real_values(graph, port, array, place))
        encodings.append(encoding)
    return inputs, tuple(encodings)


def _time_axis(port: Port, window: int | None) -> int:
    """The first axis of the window's length, or else the first that is longer than 1."""
    shape = port.tensor.shape
    if not long_axes(shape):
        raise BadInput(
            f"the input {port.name!r} is one value, and no window", "leave out --hop and --window"
        )
    return shape.index(window if window in shape else long_axes(shape)[0])


def _with_any_length(port: Port, array: Array, axis: int, hop: int) -> Array:
    """The array as [recordings, *shape], where the time axis may have any length."""
    shape = port.tensor.shape
    before, after = long_axes(shape[:axis]), long_axes(shape[axis + 1 :])

    def steps_of(found: Shape) -> int | None:
        found = long_axes(found)
        if found == before + after:
            return 1
        if len(found) > len(before) and found == (*before, found[len(before)], *after):
            return found[len(before)]
        return None

    # A first axis of single steps is time, and the array is then one recording.
    steps = steps_of(array.shape[1:]) if array.ndim > 1 else None
    if steps is None or (steps == 1 and hop != 1 and not before):
        steps = steps_of(array.shape)
    if (
        steps is None
        and hop
        and array.ndim == 2
        and array.shape[1] == hop * Layout.along(port, axis).width
    ):
        steps = hop  # flat hops
    if not steps or not array.size:
        wanted = " x ".join([*map(str, before), "steps", *map(str, after)])
        raise BadInput(
            f"the data for {port.name!r} has the shape {array.shape}, but a recording has the"
            f" shape {wanted}",
            "give one recording, or several of one length along the first axis",
        )
    return array.reshape(-1, *shape[:axis], steps, *shape[axis + 1 :])


def read_npy(path: Path, reading: Reading) -> Arrays:
    check_size(path, path.stat().st_size)
    with path.open("rb") as file:
        try:
            array = np.lib.format.read_array(file)
        except Exception as error:  # numpy parses the header as Python, and fails in as many ways
            raise _refusal(path, error, path.stat().st_size) from None
    return Arrays(path, {"x": array}, reading=reading)


def read_npz(path: Path, reading: Reading) -> Arrays:
    size_bytes = 0
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
            size_bytes = sum(each.file_size for each in members)
            check_size(path, size_bytes)
            arrays = {
                each.filename.removesuffix(".npy"): np.lib.format.read_array(archive.open(each))
                for each in members
            }
        except BadInput:
            raise
        except Exception as error:  # as above, and each decompressor adds errors of its own
            raise _refusal(path, error, size_bytes) from None
    return Arrays(path, arrays, reading=reading)


def _refusal(path: Path, error: Exception, size_bytes: int) -> Exception:
    """Memory can only run out over a small file if its header is wrong."""
    if isinstance(error, MemoryError) and size_bytes > 1 << 20:
        return error
    return BadInput(
        f"{path} is not a sound {path.suffix} file of numbers: {error}",
        hint="save plain arrays with numpy.save (.npy) or numpy.savez (.npz)",
    )

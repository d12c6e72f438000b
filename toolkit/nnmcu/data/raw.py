"""Raw .bin files, one for each sample. Bytes do not say their type, so the user must.

Only float32 shows itself: no other type has both its size and its patterns of bits.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from nnmcu.data.arrays import decoded
from nnmcu.data.folders import Files
from nnmcu.data.images import pixel_encoding
from nnmcu.data.labels import with_labels
from nnmcu.data.recordings import DataFile, Layout, Recording, Recordings
from nnmcu.data.samples import Encoding, Names, Samples, check_size, reading_errors
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, UINT8, Array, DType, Graph, Port, Shape

_STATE_THE_TYPE = "give --bin-type float32, int8, uint8, int16 or int32, once or for each input"


@dataclass(frozen=True)
class RawFiles(DataFile):
    """Each holds every input in turn, little-endian."""

    files: Files

    options = ("bin_types", "label", "pixel_range", "pixel_mean", "pixel_std")

    @reading_errors()
    def samples(self, graph: Graph) -> Samples:
        shapes = [port.tensor.shape for port in graph.inputs]
        inputs, encodings = self._read(graph, shapes, range(len(self.files.paths)))
        words, positions = self.files.labels(self.reading) or (None, None)
        labels = None if positions is None else np.array(positions)
        names = Names(self.files.name, range(len(self.files.paths)))
        samples = Samples(inputs, labels, self.files.notes, names=names, encodings=encodings)
        return with_labels(samples, words, graph, self.reading.classes)

    def recordings(self, graph: Graph, axis: int, hop: int) -> Recordings:
        """Each file is a recording, whose size gives its length."""
        layouts = [Layout.along(port, axis) for port in graph.inputs]
        pairs = zip(layouts, self._types(graph), strict=True)
        step_bytes = sum(layout.width * dtype.itemsize for layout, dtype in pairs)
        words, positions = self.files.labels(self.reading) or (None, None)
        check_size(self.files.root, sum(path.stat().st_size for path in self.files.paths))
        recordings = []
        for number, path in enumerate(self.files.paths):
            steps = max(path.stat().st_size // step_bytes, 1)
            shapes = [
                (*p.tensor.shape[:axis], steps, *p.tensor.shape[axis + 1 :]) for p in graph.inputs
            ]
            inputs, encodings = self._read(graph, shapes, range(number, number + 1))
            by_step = [np.moveaxis(each[0], axis, 0).reshape(steps, -1) for each in inputs]
            place = partial(_place, self.files.name(number))
            recordings.append(Recording(by_step, place, positions[number] if positions else None))
        return Recordings(self.files.root, recordings, words, self.files.notes, None, encodings)

    def _read(
        self, graph: Graph, shapes: list[Shape], numbers: range
    ) -> tuple[list[Array], tuple[Encoding | None, ...]]:
        types = self._types(graph)
        fields = zip(types, shapes, strict=True)
        record = np.dtype([("", dtype.newbyteorder("<"), shape) for dtype, shape in fields])
        paths = [self.files.paths[number] for number in numbers]
        for path in paths:
            if path.stat().st_size != record.itemsize:
                pairs = zip(types, shapes, strict=True)
                holds = " and ".join(f"{math.prod(shape)} {dtype}" for dtype, shape in pairs)
                raise BadInput(
                    f"{path} has {path.stat().st_size} bytes, but one sample has {record.itemsize}",
                    hint=f"each file must hold {holds} values; check --bin-type",
                )
        check_size(self.files.root, len(paths) * record.itemsize)
        records = np.frombuffer(b"".join(path.read_bytes() for path in paths), record)
        arrays = [records[name] for name in record.names or ()]
        if not self.reading.bin_types and not all(map(_are_floats, arrays)):
            raise BadInput(f"{self.files.root} does not seem to hold float32", _STATE_THE_TYPE)
        for number, port in enumerate(graph.inputs):
            if _holds_pixels(port, arrays[number]):
                arrays[number] = pixel_encoding(port, self.reading).to_real(arrays[number])
        return decoded(graph, arrays, self.reading, lambda sample: str(paths[sample]))

    def _types(self, graph: Graph) -> list[DType]:
        stated = self.reading.bin_types or ()
        if len(stated) in (1, len(graph.inputs)):
            return [np.dtype(name) for name in stated] * (len(graph.inputs) // len(stated))
        size, values = self.files.paths[0].stat().st_size, sum(p.tensor.size for p in graph.inputs)
        are_real = all(port.tensor.quant or port.tensor.dtype == FLOAT32 for port in graph.inputs)
        if not stated and are_real and size == values * FLOAT32.itemsize:
            return [FLOAT32] * len(graph.inputs)  # which `_read` checks
        raise BadInput(
            f"{self.files.paths[0]} has {size} bytes for a sample's {values} values, and raw"
            " bytes do not say their type",
            _STATE_THE_TYPE,
        )


def _are_floats(array: Array) -> bool:
    """Read as float32, 32-bit integers of any usual size are NaN or vanishingly small."""
    sizes = np.abs(array[array != 0])
    return bool(np.all(sizes < 1e30) and (not sizes.size or np.median(sizes) > 1e-20))


def _holds_pixels(port: Port, array: Array) -> bool:
    """Unsigned bytes cannot be the raw values of a signed input, nor as a rule its real ones."""
    return bool(array.dtype == UINT8 and port.tensor.quant and port.tensor.dtype != UINT8)


def _place(name: str, step: int) -> str:
    return f"{name}, step {step}"

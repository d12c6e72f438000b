"""Samples that suit a model, and the checks that every kind of data file shares."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, Array, Graph, Port, Shape

LARGEST_BYTES = 1 << 31  # of a data set, unpacked
LABEL_NAMES = {"label", "labels", "class", "target", "y"}


@dataclass(frozen=True)
class Samples:
    """Real values for each input, as [samples, *shape]. Raw values convert back exactly."""

    inputs: list[Array]
    labels: Array | None = None  # a class number for each sample
    notes: tuple[str, ...] = ()  # choices made for the user, which the report shows
    class_names: tuple[str, ...] = ()  # by class number; empty if they are not known
    names: Sequence[str] | None = None  # where each sample came from, such as "yes/04.wav"
    sample_rate: float | None = None  # of a recording, in steps a second

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, kept: slice | Array) -> Samples:
        labels = None if self.labels is None else self.labels[kept]
        names = None
        if self.names is not None:
            names = [self.names[n] for n in np.arange(len(self))[kept]]
        inputs = [each[kept] for each in self.inputs]
        return replace(self, inputs=inputs, labels=labels, names=names)

    def split(self, share: float, *, stream: bool) -> tuple[Samples, Samples]:
        """That share of the samples, and the rest. A lone sample is in both.

        A stream is cut in two. Other samples are drawn at random, as files are often sorted.
        """
        if len(self) == 1:
            return self, self
        order = np.arange(len(self)) if stream else np.random.default_rng(0).permutation(len(self))
        count = min(max(round(share * len(self)), 1), len(self) - 1)
        return self[np.sort(order[:count])], self[np.sort(order[count:])]


class DataFile(Protocol):
    @property
    def sample_shapes(self) -> list[Shape | None] | None:
        """The shape of one sample of each input, if the file records shapes."""

    def samples(self, graph: Graph) -> Samples:
        """The contents, as inputs of the imported graph. Raises BadInput if they do not suit."""


def check_size(source: object, size_bytes: int) -> None:
    if size_bytes > LARGEST_BYTES:
        raise BadInput(
            f"{source} holds {size_bytes:,} bytes, and the limit is {LARGEST_BYTES:,}",
            hint="a few hundred samples calibrate a model, and a few thousand test it",
        )


def checked_samples(
    source: object, graph: Graph, arrays: Sequence[Array], labels: Array | None = None
) -> Samples:
    """One array for each input, with or without a sample axis. `source` names them in errors."""
    try:
        inputs = [_values(*pair) for pair in zip(graph.inputs, arrays, strict=True)]
        counts = [len(each) for each in inputs]
        if len(set(counts)) > 1:
            raise BadInput(f"the inputs have different numbers of samples: {counts}")
        return Samples(inputs, None if labels is None else classes(labels, counts[0]))
    except BadInput as error:
        raise BadInput(f"{source}: {error.message}", error.hint) from None


def long_axes(shape: Sequence[int]) -> Shape:
    """The shape without its axes of length 1, which do not change the order of the values."""
    return tuple(length for length in shape if length != 1)


def are_classes(values: Array) -> bool:
    return bool(np.all((values >= 0) & (values < 1 << 31) & (values == np.floor(values))))


def classes(labels: Array, count: int) -> Array:
    """A class number for each sample, from numbers or one-hot rows."""
    hint = "give each sample one class number from 0, or one one-hot row"
    if labels.dtype.kind not in "biuf":
        raise BadInput(f"the labels are {labels.dtype} values, not numbers", hint)
    if not labels.size or count not in (1, labels.size, *labels.shape[:1]):
        raise BadInput(f"there are {count} samples, but labels of the shape {labels.shape}", hint)
    rows = labels.reshape(count, -1).astype(np.float64)
    one_hot = rows.shape[1] > 1
    for sample, row in enumerate(rows):
        if not are_classes(row) or (one_hot and row.sum() != 1):
            raise BadInput(f"the label of sample {sample} is {np.squeeze(row)}", hint)
    return np.asarray(rows.argmax(1) if one_hot else rows[:, 0], np.int64)


def _values(port: Port, array: Array) -> Array:
    tensor = port.tensor
    if array.dtype.kind not in "biuf":
        raise BadInput(f"the data for {port.name!r} holds {array.dtype} values, not real numbers")
    if array.size == 0:
        raise BadInput(f"there are no samples for {port.name!r}")
    _check_shape(port, array.shape)
    array = array.reshape(-1, *tensor.shape)
    if tensor.quant and array.dtype.newbyteorder("=") == tensor.dtype:
        return tensor.to_real(array)
    with np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(FLOAT32 if tensor.quant else tensor.dtype)
    wanted, valid = "a finite float32", np.isfinite(values)
    if values.dtype != FLOAT32:
        wanted, valid = f"a whole number that fits {tensor.dtype}", values == array
    if not valid.all():
        sample, element = divmod(int(np.argmin(valid)), tensor.size)
        raise BadInput(
            f"sample {sample} (counting from 0) of {port.name!r} holds "
            f"{array[sample].flat[element]} at element {element}, which is not {wanted}",
            hint="repair or remove that sample",
        )
    return values


def _check_shape(port: Port, found: Shape) -> None:
    """Axes of length 1 do not matter, and a sample may be flat."""
    wanted, readings = long_axes(port.tensor.shape), (long_axes(found[1:]), long_axes(found))
    if wanted in readings or (port.tensor.size,) in readings:
        return
    hint = "put the samples along the first axis, each in the model's own layout"
    if sorted(wanted) in map(sorted, readings) or long_axes(found[:-1]) in (wanted, wanted[::-1]):
        hint = f"the data looks transposed: {hint} (channels first or last, as it was trained)"
    elif math.prod(found) % port.tensor.size == 0:
        hint += "; if the values are already in that order, reshape the array"
    raise BadInput(
        f"the data for {port.name!r} has the shape {found}, "
        f"but one sample has the shape {port.tensor.shape}",
        hint,
    )

"""Samples that suit a model, and the checks that every kind of data file shares."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, Array, DType, Graph, Port, Shape
from nnmcu.ops import takes_missing_values

LARGEST_BYTES = 1 << 31  # of a data set, unpacked


@dataclass(frozen=True, eq=False)
class Encoding:
    """How integers stand for an input's real values: real = integer * step + base.

    Either term may be an array that broadcasts against the input.
    """

    dtype: DType
    step: Array | float = 1.0
    base: Array | float = 0.0
    stated: bool = True  # False for an array of integers, which says nothing of their meaning

    def to_real(self, integers: Array) -> Array:
        real = integers.astype(np.float32)
        real *= np.float32(self.step)
        real += np.float32(self.base)
        return real


@dataclass(frozen=True, eq=False)
class Names(Sequence[str]):
    """Samples' names, each made when it is asked for, since a long recording has millions."""

    describe: Callable[[int], str]
    positions: Sequence[int] | Array

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Names(self.describe, self.positions[index])
        return self.describe(int(self.positions[index]))


@dataclass(frozen=True)
class Samples:
    """Real values for each input, as [samples, *shape]. Raw values convert back exactly."""

    inputs: list[Array]
    labels: Array | None = None  # a class number for each sample
    notes: tuple[str, ...] = ()  # choices made for the user, which the report shows
    class_names: tuple[str, ...] = ()  # by class number; empty if they are not known
    names: Sequence[str] | None = None  # where each sample came from, such as "yes/04.wav"
    sample_rate: float | None = None  # of a recording, in steps a second
    encodings: tuple[Encoding | None, ...] = ()  # for each input that the file holds as integers
    headings: tuple[str, ...] = ()  # of a table's feature columns, in the order they were taken
    is_whole: bool = True  # False if recordings were trimmed or padded to give the samples

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, kept: slice | Array) -> Samples:
        labels = None if self.labels is None else self.labels[kept]
        names = None
        if self.names is not None:
            names = Names(self.names.__getitem__, np.arange(len(self))[kept])
        inputs = [each[kept] for each in self.inputs]
        return replace(self, inputs=inputs, labels=labels, names=names)

    def encoding(self, input_number: int) -> Encoding | None:
        return self.encodings[input_number] if self.encodings else None

    def split(self, share: float, *, stream: bool) -> tuple[Samples, Samples]:
        """That share of the samples, and the rest. A lone sample is in both.

        A stream is cut in two. Other samples are drawn at random, as files are often sorted.
        """
        if len(self) == 1:
            return self, self
        order = np.arange(len(self)) if stream else np.random.default_rng(0).permutation(len(self))
        count = min(max(round(share * len(self)), 1), len(self) - 1)
        return self[np.sort(order[:count])], self[np.sort(order[count:])]


@contextmanager
def reading_errors() -> Iterator[None]:
    """A file that cannot be opened is the user's to mend. It also serves as a decorator."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot read {error.filename or 'the data'}: {error.strerror}") from None


@contextmanager
def errors_of(source: object) -> Iterator[None]:
    """Starts each refusal with the name of the file."""
    try:
        yield
    except BadInput as error:
        raise type(error)(f"{source}: {error.message}", error.hint) from None


def check_size(source: object, size_bytes: int) -> None:
    if size_bytes > LARGEST_BYTES:
        raise BadInput(
            f"the values of {source} take {size_bytes:,} bytes, and the limit is {LARGEST_BYTES:,}",
            hint="a few hundred samples calibrate a model, and a few thousand test it",
        )


def only_input(graph: Graph, kind: str) -> Port:
    if len(graph.inputs) != 1:
        raise BadInput(
            f"{kind} fills one input, and the model has {[port.name for port in graph.inputs]}",
            "save an .npz with an array for each input",
        )
    return graph.inputs[0]


def long_axes(shape: Sequence[int]) -> Shape:
    """The shape without its axes of length 1, which do not change the order of the values."""
    return tuple(length for length in shape if length != 1)


def shaped(port: Port, array: Array) -> Array:
    """The array as [samples, *shape]. Axes of length 1 do not matter, and a sample may be flat."""
    if array.size == 0:
        raise BadInput(f"there are no samples for {port.name!r}")
    found, wanted = array.shape, long_axes(port.tensor.shape)
    readings = (long_axes(found[1:]), long_axes(found))
    if wanted in readings or (port.tensor.size,) in readings:
        return array.reshape(-1, *port.tensor.shape)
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


def real_values(
    graph: Graph, port: Port, array: Array, place: Callable[[int], str] | None = None
) -> Array:
    """The array in the type of the input's real values. One of the input's own type is raw.

    `place` names a position along the first axis, which by default counts samples. NaN passes only
    where the graph takes it as a missing value.
    """
    tensor = port.tensor
    if array.dtype.kind not in "biuf":
        raise BadInput(f"the data for {port.name!r} holds {array.dtype} values, not real numbers")
    if tensor.quant and array.dtype.newbyteorder("=") == tensor.dtype:
        return tensor.to_real(array)
    with np.errstate(over="ignore", invalid="ignore"):
        values = array.astype(FLOAT32 if tensor.quant else tensor.dtype, copy=False)
    if values.dtype != FLOAT32:
        wanted, valid = f"a whole number that fits {tensor.dtype}", values == array
    elif np.isfinite([values.min(initial=0), values.max(initial=0)]).all():
        return values
    else:
        wanted, valid = "a finite float32", np.isfinite(values)
        if takes_missing_values(graph, tensor):
            valid |= np.isnan(values)
    if valid.all():
        return values
    row, element = divmod(int(np.argmin(valid)), array[0].size)
    where = place(row) if place else f"sample {row} (counting from 0)"
    raise BadInput(
        f"{where} holds {array[row].flat[element]} at element {element} of {port.name!r},"
        f" which is not {wanted}",
        hint="repair or remove it",
    )

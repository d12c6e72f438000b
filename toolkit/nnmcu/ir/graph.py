"""Tensors, nodes and graphs.

A tensor's shape is that of one inference, with the model's batch axis if it has one. Images are
channels last. Arrays of values carry one more axis in front, which counts samples. Tensors and
nodes compare by identity, and are never changed: a pass builds new ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnmcu.ir.fixed import round_away

Array = NDArray[Any]
Shape = tuple[int, ...]
DType = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
DTYPES = (FLOAT32, INT8, UINT8, INT16, INT32)


@dataclass(frozen=True)
class Quant:
    """real = (raw - zero_point) * scale"""

    scale: float
    zero_point: int = 0


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value of the graph. An integer tensor without `quant` holds indices or labels."""

    name: str
    shape: Shape
    dtype: DType = FLOAT32
    quant: Quant | None = None
    data: Array | None = field(default=None, repr=False)  # a constant's raw values

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def scale(self) -> float:
        return self.quant.scale if self.quant else 1.0

    @property
    def zero_point(self) -> int:
        return self.quant.zero_point if self.quant else 0

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest raw value of an integer tensor."""
        info = np.iinfo(self.dtype)
        return int(info.min), int(info.max)

    def to_real(self, raw: Array) -> Array:
        if self.quant is None:
            return raw
        return ((raw.astype(np.float64) - self.zero_point) * self.scale).astype(np.float32)

    def to_raw(self, real: Array) -> Array:
        """Divide in float32, round halves away from zero and saturate, as TFLite Micro does."""
        if self.quant is None:
            return np.asarray(real).astype(self.dtype)
        with np.errstate(over="ignore"):
            steps = np.asarray(real, np.float32) / np.float32(self.scale)
        raw = round_away(np.nan_to_num(steps, nan=-np.inf).astype(np.float64)) + self.zero_point
        return np.asarray(np.clip(raw, *self.limits)).astype(self.dtype)


class Op:
    """A primitive. It knows its arithmetic, and nothing of C, cores or file formats."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        """The shapes of the outputs. Raises ValueError for inputs that do not suit."""
        raise NotImplementedError

    def real(self, *values: Array) -> Array:
        """The float reference. A constant's sample axis has length 1."""
        raise NotImplementedError

    def integer(self, node: Node, *values: Array) -> Array:
        """The exact reference of a quantised node, from raw values to raw values."""
        raise NotImplementedError

    def run(
        self,
        node: Node,
        values: Sequence[Array],
        real: bool,
        run_graph: Callable[[Graph, Sequence[Array]], list[Array]],
    ) -> list[Array]:
        """All of the node's outputs: by `integer` if it is quantised and `real` is not set, or
        else by `real`. An op that holds a graph runs it with `run_graph`."""
        quantised = node.output.quant or any(tensor.quant for tensor in node.inputs)
        if quantised and not real:
            return [np.asarray(self.integer(node, *values), node.output.dtype)]
        with np.errstate(all="ignore"):
            result = self.real(*values)
            return [np.asarray(result, FLOAT32 if node.output.quant else node.output.dtype)]

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        """This op with the constants to run between these quantised tensors, if it can."""
        return None


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an op, with the tensors that it reads and writes."""

    name: str  # the user's own name for the layer; several nodes may share it
    op: Op
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @property
    def output(self) -> Tensor:
        return self.outputs[0]


@dataclass(frozen=True, eq=False)
class Port:
    """An input or an output, under the user's name and in the user's layout.

    An input may have a scale for each feature: its tensor then holds `real * gain + offset`,
    where both arrays broadcast against the tensor's shape.

    An input with `fed_by` is a state that the caller keeps: firmware fills it with what the
    output of that number held after the run before.
    """

    name: str
    tensor: Tensor
    gain: Array | None = None
    offset: Array | None = None
    fed_by: int | None = None
    as_given: bool = False  # firmware passes its own values, and the graph does any conversion

    @property
    def scales_features(self) -> bool:
        """Whether firmware must apply a scale for each feature before it fills this input."""
        return self.gain is not None and not self.as_given

    def to_tensor(self, real: Array) -> Array:
        """The real values that the tensor stands for, given the user's."""
        if self.gain is None or self.offset is None:
            return real
        scaled = np.asarray(real, np.float32) * self.gain.astype(np.float32)
        return np.asarray(scaled + self.offset.astype(np.float32))

    def to_raw(self, real: Array) -> Array:
        return self.tensor.to_raw(self.to_tensor(real))


@dataclass(frozen=True, eq=False)
class State:
    """A value kept between runs: each run's `after` is the next run's `before`."""

    before: Tensor
    after: Tensor
    initial: Array  # raw


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in an order in which they can run."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    nodes: tuple[Node, ...]
    states: tuple[State, ...] = ()
    notes: tuple[str, ...] = ()  # choices made for the user, which the report shows

    @property
    def feedback(self) -> dict[int, int]:
        """For each input that the caller fills with an earlier output, that output's number."""
        return {n: port.fed_by for n, port in enumerate(self.inputs) if port.fed_by is not None}

    @property
    def is_stream(self) -> bool:
        """Whether a run depends on those before it, so that samples must stay in order."""
        return bool(self.states or self.feedback)

    @property
    def sources(self) -> list[Tensor]:
        """The tensors that hold a value when a run starts."""
        return [port.tensor for port in self.inputs] + [state.before for state in self.states]

    @property
    def results(self) -> list[Tensor]:
        """The tensors that are needed after the last node."""
        return [port.tensor for port in self.outputs] + [state.after for state in self.states]

    def readers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor, once for each time that they read it."""
        found: dict[Tensor, list[Node]] = {tensor: [] for tensor in self.sources}
        for node in self.nodes:
            found.update({tensor: [] for tensor in node.outputs})
            for tensor in node.inputs:
                found.setdefault(tensor, []).append(node)
        return found

    def producers(self) -> dict[Tensor, Node]:
        return {tensor: node for node in self.nodes for tensor in node.outputs}


def dense_strides(shape: Sequence[int]) -> list[int]:
    """In elements, and 0 along axes of length 1, so that they serve for broadcasting too."""
    return [math.prod(shape[axis + 1 :]) if n > 1 else 0 for axis, n in enumerate(shape)]

"""What an operator's translation works with, and the table of translations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnmcu.choices import LstmState
from nnmcu.errors import UnsupportedModel
from nnmcu.importers.limits import MAX_LAYERS, check_limit, check_shape
from nnmcu.importers.names import LayerNames
from nnmcu.importers.operators import Operators
from nnmcu.importers.refusals import REWRITE, Refusals
from nnmcu.importers.tflite.file import File, FileTensor, Operator, Subgraph
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import FLOAT32, INT8, INT32, UINT8, Array, Op, Quant, State, Tensor
from nnmcu.ops import NO_CLAMP, RELU, Builder, Clamp, Convert, Table, Window, constant
from nnmcu.ops.compose import Storage
from nnmcu.ops.window import Pair

Values = dict[FileTensor, Tensor]
OPERATORS = Operators()  # custom operators are named "custom.Name"
FLOAT: Storage = (FLOAT32, None)
CLAMPS: dict[int, Clamp] = {0: NO_CLAMP, 1: RELU, 2: (-1.0, 1.0), 3: (0.0, 6.0)}


def unsupported(what: str, hint: str = REWRITE) -> UnsupportedModel:
    return UnsupportedModel(f"{what} is not supported", hint)


def storage(tensor: FileTensor) -> Storage:
    """How a run-time tensor is held. Inside the graph, uint8 is int8 and int64 is int32, and
    truth is 0 or 1 in float."""
    if tensor.type in ("float32", "bool", "complex64"):
        return FLOAT
    if tensor.type in ("uint32", "uint64"):  # as `ops.micro_signal` holds them
        return INT32, None
    if not tensor.scales.size:
        if tensor.type not in ("int8", "uint8", "int16", "int32", "int64"):
            raise unsupported(f"a tensor of type {tensor.type}")
        return INT32 if tensor.type == "int64" else np.dtype(tensor.type), None
    if tensor.scales.size > 1 or tensor.type not in ("int8", "uint8", "int16", "int32"):
        raise unsupported(f"a tensor of type {tensor.type} with {tensor.scales.size} scales")
    scale, zero_point = float(tensor.scales[0]), int(tensor.zero_points[0])
    limits = np.iinfo(tensor.type)
    if not (0 < scale < math.inf and limits.min <= zero_point <= limits.max):
        raise UnsupportedModel(
            f"a tensor has the scale {scale} and the zero point {zero_point}",
            "convert the model again, with calibration data that is finite and not all zero",
        )
    if tensor.type == "uint8":
        return INT8, Quant(scale, zero_point - 128)
    return np.dtype(tensor.type), Quant(scale, zero_point)


def stored_as(tensor: Tensor) -> Storage:
    return tensor.dtype, tensor.quant


def convert(builder: Builder, x: Tensor, to: Storage) -> Tensor:
    """The same real values in another type or scale, as QUANTIZE and DEQUANTIZE give them."""
    if stored_as(x) == to:
        return x
    rescale = Rescale.tflite(x.scale / to[1].scale) if x.quant and to[1] else None
    return builder.add(Convert(rescale), x, to=to)


def nearest(builder: Builder, x: Tensor, to: Storage) -> Tensor:
    """The same, for an operator that TFLite Micro does not rescale in. QUANTIZE rounds twice, and
    is often a step from the nearest value; this rounds once."""
    target = Tensor(x.name, x.shape, *to)
    if stored_as(x) == to or not (x.quant and target.quant):
        return convert(builder, x, to)
    if x.dtype == target.dtype == INT8:
        values = target.to_raw(x.to_real(np.arange(-128, 128)))
        return builder.add(Table(values), x, to=to)
    full = Rescale.tflite(x.scale / target.scale)
    rescale = Rescale.exact(full.multiplier, 31 + full.right - full.left)
    return builder.add(Convert(rescale), x, to=to)


def _constant(tensor: FileTensor) -> Tensor:
    """Values that a Tensor cannot hold as stored, such as weights with many scales, are real."""
    data, name = tensor.data, tensor.name
    if tensor.custom_quantization:
        raise unsupported(
            "quantisation in blocks or of a custom kind", "give the float model, with --calib"
        )
    if tensor.variable:  # it starts at zero
        dtype, quant = storage(tensor)
        return constant(np.full(tensor.shape, quant.zero_point if quant else 0, dtype), quant, name)
    if data is None:
        raise ValueError(f"nothing computes {name}")
    if tensor.type == "float32":
        return Tensor(name, data.shape, data=data)
    if data.dtype.kind in "iu" and not tensor.scales.size:
        limits = np.iinfo(INT32)
        plain = data.clip(limits.min, limits.max).astype(INT32) if data.itemsize > 4 else data
        return constant(np.asarray(plain), name=name)
    if tensor.scales.size != 1 or data.itemsize > 2 or not tensor.scales[0] > 0:
        return constant(tensor.real(), name=name)
    dtype, quant = storage(tensor)
    return constant(np.asarray(data ^ 128).view(INT8) if data.dtype == UINT8 else data, quant, name)


@dataclass
class Importer:
    """What the translations of one file's operators share."""

    file: File
    lstm_state: LstmState
    refusals: Refusals = field(default_factory=Refusals)
    names: LayerNames = field(default_factory=LayerNames)
    notes: list[str] = field(default_factory=list)
    states: dict[object, State] = field(default_factory=dict)
    variables: dict[object, Tensor] = field(default_factory=dict)  # their present values
    handles: dict[Tensor, object] = field(default_factory=dict)  # the variable that each names
    initial: dict[object, Array] = field(default_factory=dict)
    constants: Values = field(default_factory=dict)
    origins: dict[Tensor, FileTensor] = field(default_factory=dict)  # of the constants
    nesting: int = 0
    steps: int = 0

    def name(self, operator: Operator) -> str:
        return self.names.of(operator, operator.name, operator.kind)

    def subgraph(self, index: int) -> Subgraph:
        if not 0 < index < len(self.file.subgraphs):
            raise ValueError(f"there is no subgraph {index}")
        return self.file.subgraphs[index]

    def value(self, tensor: FileTensor, values: Values) -> Tensor:
        """What a tensor of the file has become. One that is not among `values` is a constant."""
        if tensor in values:
            return values[tensor]
        if tensor not in self.constants:
            self.constants[tensor] = _constant(tensor)
            self.origins[self.constants[tensor]] = tensor
        return self.constants[tensor]

    def spend(self, steps: int) -> None:
        """Bound the work, since a small file can ask for endless loops and huge constants."""
        self.steps += steps
        check_limit("the number of steps to translate the model", self.steps, 2 * MAX_LAYERS)


@dataclass
class Call:
    """One operator of the file, with the tensors that its inputs have become."""

    importer: Importer
    builder: Builder
    operator: Operator
    inputs: Sequence[Tensor | None]
    understood: set[str] = field(default_factory=set)  # any other chosen option is refused

    @property
    def kind(self) -> str:
        return self.operator.kind

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def given(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self.inputs))]

    @property
    def to(self) -> Storage:
        return storage(self.operator.outputs[0])

    @property
    def output(self) -> Tensor:
        """The output's type and scale, without its shape."""
        return Tensor(self.builder.layer, (), *self.to)

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise ValueError(f"input {index} is missing")
        return tensor

    def array(self, index: int) -> Array:
        """An input that must be known at compile time."""
        data = self.input(index).data
        if data is None:
            raise UnsupportedModel(
                f"input {index} depends on the data, and must be known at compile time",
                "export the model with fixed shapes and constant weights",
            )
        return data

    def ints(self, index: int) -> list[int]:
        return [int(value) for value in self.array(index).flat]

    def shape(self, index: int) -> list[int]:
        """An input that gives lengths, within the limits."""
        lengths = self.ints(index)
        check_shape("the output", lengths)
        return lengths

    def option(self, name: str, default: Any = 0) -> Any:
        self.understood.add(name)
        return self.operator.options.get(name, default)

    def clamp(self) -> Clamp:
        code = self.option("FusedActivationFunction")
        if code not in CLAMPS:
            raise unsupported(f"the fused activation {code}")
        return CLAMPS[code]

    def window(self, size: Sequence[int], image: Sequence[int]) -> Window:
        """The window of this size on an image of this shape."""

        def pair(pattern: str) -> Pair:
            return self.option(pattern.format("H"), 1), self.option(pattern.format("W"), 1)

        window = Window((size[0], size[1]), pair("Stride{}"), pair("Dilation{}Factor"))
        if not self.option("Padding"):
            window = window.same(image[1], image[2])
        check_shape("the window", [window.reach(axis, 2) for axis in (0, 1)])
        for axis in (0, 1):
            places = image[1 + axis] + sum(window.padding[axis]) - window.span(axis)
            check_shape("the window's taps", (places // window.stride[axis], size[axis]))
        return window

    def add(self, op: Op, *inputs: Tensor) -> Tensor:
        """An op that gives the operator's output."""
        return self.builder.add(op, *inputs, to=self.to)

    def real(self, x: Tensor) -> Tensor:
        return convert(self.builder, x, FLOAT)

    def compute(self, op: Op, *inputs: Tensor) -> Tensor:
        """An op for which TFLite Micro defines no integer result: on integers if the op can,
        and otherwise in float."""
        if all(x.quant for x in (*inputs, self.output)):
            quantised = op.quantize(inputs, self.output)
            if quantised:
                return self.add(quantised, *inputs)
        if all(x.data is not None and x.dtype == INT32 and not x.quant for x in inputs):
            return self.builder.add(op, *inputs)  # arithmetic on shapes
        if self.output.dtype == INT32 and not self.output.quant:
            self.note("Arithmetic on plain integers runs in float32, which is exact to 16,777,216.")
        return self.builder.add(op, *map(self.real, inputs))

    def copied(self, x: Tensor, to: Storage) -> Tensor:
        """`x` as an operator that does not rescale writes it to a tensor of another scale.

        The converter leaves small differences of scale across such operators, and TFLite Micro
        copies the raw values. So do we, unless that would give nonsense.
        """
        target = Tensor(x.name, x.shape, *to)
        if stored_as(x) == to or not (x.quant and target.quant and x.dtype == target.dtype):
            return convert(self.builder, x, to)
        ends = np.array(x.limits)
        error = np.abs(x.to_real(ends) - target.to_real(ends)).max()
        if error <= np.ptp(x.to_real(ends)) / 4:
            if x.dtype == INT8:
                return self.builder.add(Table(np.arange(-128, 128, dtype=INT8)), x, to=to)
            if x.zero_point == target.zero_point:
                return self.builder.add(Convert(Rescale.exact()), x, to=to)
        self.note(f"{self.kind} changes scale, which TFLite Micro overlooks; we rescale.")
        return nearest(self.builder, x, to)

    def note(self, text: str) -> None:
        self.importer.notes.append(text)

    def note_inexact(self) -> None:
        """For an operator whose integer kernel in TFLite Micro we do not follow bit for bit."""
        if self.output.quant:
            self.note(f"{self.kind} runs in float, so its last bit may differ from TFLite Micro's.")

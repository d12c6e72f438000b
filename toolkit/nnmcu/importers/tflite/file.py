"""A .tflite file as plain data. Only this module knows the flatbuffer."""

from __future__ import annotations

import functools
import math
import struct
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.limits import MAX_FILE_BYTES, MAX_LAYERS, MAX_RANK, check_limit, check_shape
from nnmcu.importers.refusals import MALFORMED
from nnmcu.importers.tflite import unpacking
from nnmcu.ir.graph import Array, Shape

_NUMPY_TYPES = {"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64"}
_NUMPY_TYPES |= {"uint8", "uint16", "uint32", "uint64"}
_EMPTY_TABLE = (b"\4\0\4\0\4\0\0\0", 4)  # every field of it reads as its default
_MAX_ENTRIES = 20 * MAX_LAYERS
_MAX_CUSTOM_OPTIONS = 64  # more than any operator that we know has


@dataclass(frozen=True, eq=False)
class FileTensor:
    """A tensor as the file describes it, with its values if it is a constant."""

    name: str
    type: str  # numpy's name, where it has one
    shape: Shape  # as stored, which is wrong in some files with an open batch
    open_shape: tuple[int | None, ...]
    scales: Array  # float32: none, one, or one for each index of `axis`
    zero_points: Array
    axis: int
    data: Array | None
    variable: bool
    custom_quantization: bool = False
    is_palettised: bool = False  # `data` was looked up in tables

    def real(self) -> Array:
        """A constant's values in float32."""
        assert self.data is not None
        if not self.scales.size:
            return self.data.astype(np.float32)
        along = [-1 if axis == self.axis else 1 for axis in range(len(self.shape))]
        steps = self.data.astype(np.float64) - self.zero_points.reshape(along)
        return np.asarray(steps * self.scales.reshape(along), np.float32)


@dataclass(frozen=True, eq=False)
class Operator:
    """One step of a subgraph."""

    kind: str
    inputs: tuple[FileTensor | None, ...]
    outputs: tuple[FileTensor, ...]
    options: dict[str, Any]  # under the schema's names, in CamelCase, or a custom operator's own
    chosen: frozenset[str]  # the options that differ from their defaults

    @property
    def name(self) -> str:
        """The converter names an output after all the layers fused into it."""
        return (self.outputs[0].name.split(";")[0] if self.outputs else "") or self.kind


@dataclass(frozen=True)
class Subgraph:
    """The model itself, or the body or condition of one of its loops or branches."""

    inputs: tuple[FileTensor, ...]
    outputs: tuple[FileTensor, ...]
    operators: tuple[Operator, ...]


@dataclass(frozen=True)
class File:
    """All that we read of a .tflite file."""

    subgraphs: tuple[Subgraph, ...]  # the first is the model
    port_names: dict[FileTensor, str]  # the user's own, from the signature
    signatures: int


def parse(content: bytes, name: str) -> File:
    try:
        return _Parser(content).file()
    except (*MALFORMED, struct.error) as error:
        raise BadInput(
            f"{name} is a damaged or truncated TFLite file", "save or download the model again"
        ) from error


@functools.cache
def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


def _text(raw: bytes | None) -> str:
    return (raw or b"")[:1000].decode(errors="replace")


def _custom_options(content: bytes) -> dict[str, Any]:
    """A custom operator's options, where they are the usual flexbuffer map of plain values."""
    from flatbuffers import flexbuffers

    def plain(value: Any) -> Any:
        # Containers stay closed, since they may refer to one another without end.
        return value.Value if value.IsNumeric or value.IsBool or value.IsString else "a container"

    try:
        entries = flexbuffers.GetRoot(content).AsMap
        keys, values = entries.Keys, entries.Values
        count = min(len(keys), _MAX_CUSTOM_OPTIONS + 1)
        return {keys[n].AsKey: plain(values[n]) for n in range(count)}
    except (*MALFORMED, struct.error):  # an operator may keep its options in any format
        return {"options": "in a format of its own"}


class _ValueTables(NamedTuple):
    """How a tensor is compressed: the buffer of its tables, and the bits of an index into one."""

    buffer: int
    bits: int


def _value_tables(content: bytes, subgraph: int) -> dict[int, _ValueTables]:
    """The metadata is a flatbuffer of its own: a list of subgraphs, each with a list of tensors."""
    from flatbuffers import number_types
    from flatbuffers.table import Table

    def listed(table: Any, slot: int) -> list[Any]:
        field = table.Offset(slot)
        count, first = (table.VectorLen(field), table.Vector(field)) if field else (0, 0)
        check_limit("the number of compressed tensors", count, MAX_LAYERS)
        return [Table(content, table.Indirect(first + 4 * n)) for n in range(count)]

    root = Table(content, int.from_bytes(content[:4], "little"))
    if root.GetSlot(4, 1, number_types.Uint32Flags) > 1:
        raise UnsupportedModel(
            "its weights are compressed in a newer way than we know",
            "give the file as it was before compression",
        )
    return {
        each.GetSlot(4, 0, number_types.Int32Flags): _ValueTables(
            each.GetSlot(6, 0, number_types.Uint32Flags),
            each.GetSlot(8, 0, number_types.Uint8Flags),
        )
        for own in listed(root, 6)[subgraph : subgraph + 1]
        for each in listed(own, 4)
    }


class _Parser:
    """Copies the flatbuffer's tables into the classes above, within the limits."""

    def __init__(self, content: bytes) -> None:
        import tflite

        self.schema, self.content = tflite, content
        self.model = tflite.Model.GetRootAs(content)
        self.constants: dict[tuple[int, str, Shape], Array] = {}
        # Tables may overlap, so a small file could describe a huge model.
        self.entries = self.constant_bytes = 0

    def vector(self, table: Any, field: str, limit: int = _MAX_ENTRIES) -> list[Any]:
        length = getattr(table, f"{field}Length")()
        if length > min(limit, len(self.content)):
            raise ValueError(f"{field} has {length} entries")
        self.entries += length
        check_limit("the number of entries in the file", self.entries, 10 * _MAX_ENTRIES)
        return [getattr(table, field)(index) for index in range(length)]

    def file(self) -> File:
        kinds = [self.kind(code) for code in self.vector(self.model, "OperatorCodes")]
        tables = self.vector(self.model, "Subgraphs")
        count = sum(table.OperatorsLength() for table in tables)
        check_limit("the number of layers", count, MAX_LAYERS)
        tensors = [self.tensors(number, table, kinds) for number, table in enumerate(tables)]
        names = {
            tensors[0][port.TensorIndex()]: _text(port.Name())
            for signature in self.vector(self.model, "SignatureDefs")
            if signature.SubgraphIndex() == 0
            for side in ("Outputs", "Inputs")
            for port in self.vector(signature, side)
        }
        first, *rest = (self.subgraph(*pair, kinds) for pair in zip(tables, tensors, strict=True))
        return File((first, *rest), names, self.model.SignatureDefsLength())

    def kind(self, code: Any) -> str:
        from flatbuffers import number_types

        # A file may set either of two fields, and BuiltinCode() hides the newer one below 127.
        newer = code._tab.GetSlot(10, 0, number_types.Int32Flags)
        number = max(newer, code.DeprecatedBuiltinCode())
        name = _names(self.schema.BuiltinOperator).get(number, f"operator {number}")
        return f"custom.{_text(code.CustomCode())}" if name == "CUSTOM" else name

    def subgraph(self, table: Any, tensors: dict[int, FileTensor], kinds: list[str]) -> Subgraph:
        def listed(owner: Any, field: str) -> tuple[FileTensor, ...]:
            return tuple(tensors[index] for index in self.vector(owner, field))

        operators = tuple(
            Operator(
                kinds[each.OpcodeIndex()],
                tuple(None if n == -1 else tensors[n] for n in self.vector(each, "Inputs")),
                listed(each, "Outputs"),
                *self.options(each),
            )
            for each in self.vector(table, "Operators")
        )
        return Subgraph(listed(table, "Inputs"), listed(table, "Outputs"), operators)

    def options(self, operator: Any) -> tuple[dict[str, Any], frozenset[str]]:
        if operator.CustomOptionsLength():
            custom = _custom_options(operator.CustomOptionsAsNumpy().tobytes())
            return custom, frozenset(custom)
        name = _names(self.schema.BuiltinOptions).get(operator.BuiltinOptionsType(), "NONE")
        table = operator.BuiltinOptions()
        if name == "NONE" or table is None:
            return {}, frozenset()
        found, defaults = (
            self.fields(getattr(self.schema, name), *where)
            for where in ((table.Bytes, table.Pos), _EMPTY_TABLE)
        )
        return found, frozenset(key for key in found if found[key] != defaults[key])

    def fields(self, kind: type, content: bytes, position: int) -> dict[str, Any]:
        table = kind()
        table.Init(content, position)
        return {
            name: self.vector(table, name, MAX_RANK)
            if hasattr(kind, f"{name}Length")
            else getattr(table, name)()
            for name in vars(kind)
            if name != "Init"
            and not name.startswith(("_", "GetRoot"))
            and not name.endswith(("AsNumpy", "Length", "IsNone", "Identifier"))
        }

    def tensors(self, number: int, subgraph: Any, kinds: list[str]) -> dict[int, FileTensor]:
        """What TFLM_DECODE reads is plain bytes, whatever shape and scales are left on it."""
        encoded = {
            index
            for each in self.vector(subgraph, "Operators")
            if kinds[each.OpcodeIndex()] == "custom.TFLM_DECODE"
            for index in self.vector(each, "Inputs")
        }
        tabled = self.value_tables(number)
        return {
            index: self.as_bytes(table)
            if index in encoded
            else self.tensor(table, tabled.get(index))
            for index, table in enumerate(self.vector(subgraph, "Tensors"))
        }

    def value_tables(self, subgraph: int) -> dict[int, _ValueTables]:
        """By tensor. TFLite Micro first listed its compressed weights in the file's metadata."""
        for entry in self.vector(self.model, "Metadata"):
            if entry.Name() == b"COMPRESSION_METADATA":
                return _value_tables(self.buffer(entry.Buffer()).tobytes(), subgraph)
        return {}

    def as_bytes(self, table: Any) -> FileTensor:
        raw = self.buffer(table.Buffer())
        unscaled = np.zeros(0, np.float32), np.zeros(1, np.int64), 0
        return FileTensor(_text(table.Name()), "uint8", raw.shape, raw.shape, *unscaled, raw, False)

    def tensor(self, table: Any, tabled: _ValueTables | None) -> FileTensor:
        name, shape = _text(table.Name()), tuple(self.vector(table, "Shape"))
        check_shape(name, shape)
        signature = self.vector(table, "ShapeSignature", MAX_RANK) or shape
        kind = _names(self.schema.TensorType).get(table.Type(), "unknown").lower()
        scales, zero_points, axis = np.zeros(0, np.float32), np.zeros(1, np.int64), 0
        quantization = table.Quantization()
        custom = bool(quantization and quantization.DetailsType())
        if quantization and quantization.ScaleLength() and "int" in kind:
            scales = quantization.ScaleAsNumpy()
            if quantization.ZeroPointLength():
                zero_points = quantization.ZeroPointAsNumpy()
            # Older converters wrote the weights' axis on the bias too.
            axis = quantization.QuantizedDimension() if len(shape) > 1 else 0
            if scales.size > 1 and (axis < 0 or scales.size != shape[axis]):
                raise ValueError(f"{name} has {scales.size} scales")
        if custom:
            data = None
        elif table.Sparsity() is not None:
            data = self.sparse(table, kind, shape)
        elif tabled:
            values = np.frombuffer(self.buffer(tabled.buffer), kind)
            self.count_constant(math.prod(shape) * values.itemsize)
            tables, packed = values.reshape(max(scales.size, 1), -1), self.buffer(table.Buffer())
            data = unpacking.from_tables(packed, tabled.bits, tables, shape, axis)
        else:
            data = self.data(table.Buffer(), kind, shape)
        return FileTensor(
            name,
            "int8" if kind == "int4" else kind,
            shape,
            tuple(None if length < 0 else length for length in signature),
            scales,
            zero_points,
            axis,
            data,
            table.IsVariable(),
            custom,
            tabled is not None,
        )

    def buffer(self, index: int) -> Array:
        """Its bytes, without a copy."""
        if index >= max(self.model.BuffersLength(), 1):
            raise ValueError(f"there is no buffer {index}")
        buffer = self.model.Buffers(index)
        if buffer and buffer.Offset() > 1:  # stored after the flatbuffer
            return np.frombuffer(self.content, np.uint8, buffer.Size(), buffer.Offset())
        return np.asarray(buffer.DataAsNumpy() if buffer and buffer.DataLength() else [], np.uint8)

    def count_constant(self, nbytes: int) -> None:
        self.constant_bytes += nbytes
        check_limit("the size of the constants", self.constant_bytes, MAX_FILE_BYTES)

    def data(self, index: int, kind: str, shape: Shape) -> Array | None:
        """Tensors that share a buffer share one array."""
        raw = self.buffer(index)
        if min(shape, default=0) < 0:
            raise ValueError(f"no constant has the shape {shape}")
        if kind not in _NUMPY_TYPES | {"int4"}:
            return None
        if not raw.size:
            return np.zeros(shape, kind) if 0 in shape else None
        if (index, kind, shape) not in self.constants:
            self.count_constant(raw.size)
            if kind == "int4":
                values = np.stack([raw << 4, raw], -1).view(np.int8).ravel() >> 4
            else:
                values = np.frombuffer(raw, kind, math.prod(shape))
            self.constants[index, kind, shape] = values[: math.prod(shape)].reshape(shape).copy()
        return self.constants[index, kind, shape]

    def sparse(self, table: Any, kind: str, shape: Shape) -> Array:
        sparsity, values = table.Sparsity(), np.frombuffer(self.buffer(table.Buffer()), kind)
        self.count_constant(math.prod(shape) * values.itemsize)
        order, blocked, axes = (
            self.vector(sparsity, field, 2 * MAX_RANK)
            for field in ("TraversalOrder", "BlockMap", "DimMetadata")
        )
        levels = [
            unpacking.Level(each.DenseSize())
            if each.Format() == self.schema.DimensionType.DENSE
            else unpacking.Level(0, self.indices(each, "Segments"), self.indices(each, "Indices"))
            for each in axes
        ]
        return unpacking.from_sparse(values, shape, order, blocked, levels)

    def indices(self, level: Any, field: str) -> Array:
        """A list of a sparse level, which comes in one of several integer types."""
        kind = _names(self.schema.SparseIndexVector)[getattr(level, f"Array{field}Type")()]
        stored = getattr(level, f"Array{field}")()
        if kind == "NONE" or stored is None:
            raise ValueError(f"a sparse tensor lacks its {field}")
        vector = getattr(self.schema, kind)()
        vector.Init(stored.Bytes, stored.Pos)
        return np.asarray(vector.ValuesAsNumpy() if vector.ValuesLength() else [], np.int64)

"""Operators that unpack constants. We run them at compile time, so they cost no RAM or time."""

from dataclasses import replace

import numpy as np

from nnmcu.importers.tflite import unpacking
from nnmcu.importers.tflite.call import OPERATORS, Call, unsupported
from nnmcu.importers.tflite.file import FileTensor
from nnmcu.ir.graph import Array, Tensor

_HEADER_BYTES = 16  # of what TFLM_DECODE gets beside each encoded tensor
_TABLES, _PRUNED = 0, 2  # the methods, in the header's first byte


@OPERATORS.define("DENSIFY")
def densify(call: Call) -> Tensor:
    """The parser has made the sparse tensor dense already."""
    (source,), (declared,) = call.operator.inputs, call.operator.outputs
    if not source or source.data is None:
        raise ValueError("its input is no constant")
    return _constant(call, declared, source.data)


@OPERATORS.define("custom.TFLM_DECODE")
def decode(call: Call) -> list[Tensor]:
    """TFLite Micro's compressed weights. Each output has two inputs: its bits, and their key."""
    raw = [call.array(index) for index in range(len(call.inputs))]
    return [
        _constant(call, declared, _decoded(call, packed, key, declared), key[0] == _TABLES)
        for packed, key, declared in zip(raw[::2], raw[1::2], call.operator.outputs, strict=True)
    ]


def _decoded(call: Call, packed: Array, key: Array, declared: FileTensor) -> Array:
    method, _, _, _, version, layout, table_length = key[:7].tolist()
    if method not in (_TABLES, _PRUNED) or version != 1:
        raise unsupported(
            f"the compression method {method}, version {version}",
            "give the file as it was before compression",
        )
    values, shape = np.frombuffer(key[_HEADER_BYTES:].tobytes(), declared.type), declared.shape
    if method == _PRUNED:
        along = [-1 if axis == declared.axis else 1 for axis in range(len(shape))]
        zeros = np.broadcast_to(declared.zero_points.reshape(along), shape)
        return unpacking.from_pruned(packed, values, zeros)
    tables, axis = values.reshape(-1, table_length), layout >> 4
    if axis >= len(shape) or shape[axis] != len(tables):  # early files do not state the axis
        axis = declared.axis
    if len(tables) < declared.scales.size:
        call.note(
            "Compressed weights have one table and a scale for each channel. TFLite Micro may "
            "then read past the table, and give other outputs; ours are those of the weights."
        )
    return unpacking.from_tables(packed, layout & 7, tables, shape, axis)


def _constant(call: Call, declared: FileTensor, data: Array, tabled: bool = False) -> Tensor:
    """As if the file held these values for the tensor, so that weights keep all their scales."""
    if (data.shape, data.dtype.name) != (declared.shape, declared.type):
        raise ValueError(f"it gives {data.dtype} {data.shape} for {declared.type} {declared.shape}")
    return call.importer.value(replace(declared, data=data, is_palettised=bool(tabled)), {})

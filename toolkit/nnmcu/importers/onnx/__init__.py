"""ONNX models, float or quantised, from opset 7 on."""

from pathlib import Path
from typing import Any

from onnx import TensorProto

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.inputs import InputShapes, fix_shapes
from nnmcu.importers.onnx import (  # noqa: F401 (each enters its operators in OPERATORS)
    arithmetic,
    constants,
    convolutions,
    layers,
    logic,
    loops,
    quantised,
    recurrent,
    scikit,
    shaping,
)
from nnmcu.importers.onnx.call import OPERATORS, Importer
from nnmcu.importers.onnx.files import ModelFile, as_int32
from nnmcu.importers.onnx.integers import on_integers
from nnmcu.importers.onnx.reroll import reroll
from nnmcu.importers.refusals import MALFORMED
from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, UINT8, DType, Graph, Port, Tensor
from nnmcu.ops import prune, verify

__all__ = ["OPERATORS", "read"]

_PORT_TYPES: dict[int, DType] = {
    TensorProto.FLOAT: FLOAT32,
    TensorProto.FLOAT16: FLOAT32,
    TensorProto.DOUBLE: FLOAT32,
    TensorProto.INT8: INT8,
    TensorProto.UINT8: UINT8,
    TensorProto.INT16: INT16,
    TensorProto.INT32: INT32,
    TensorProto.INT64: INT32,
}


def read(path: Path, input_shapes: InputShapes = None) -> Graph:
    try:
        return verify(prune(on_integers(reroll(_build(ModelFile(path), input_shapes)))))
    except (*MALFORMED, AttributeError) as error:
        raise BadInput(f"{path} is damaged ({error})", "export the model again") from error


def _build(file: ModelFile, input_shapes: InputShapes) -> Graph:
    source = file.model.graph
    stored = {each.name for each in source.initializer}
    inputs = _inputs([each for each in source.input if each.name not in stored], input_shapes)
    importer = Importer(file, {tensor: tensor for tensor in inputs})
    results = importer.run_graph(source, {tensor.name: tensor for tensor in inputs})
    importer.refusals.check()
    if not inputs or not results:
        raise UnsupportedModel(f"{file.path} has no inputs or no outputs", "export the model again")
    outputs = [Port(info.name, _held(y)) for info, y in zip(source.output, results, strict=True)]
    return prune(
        Graph(
            tuple(Port(x.name, importer.inputs[x]) for x in inputs),
            tuple(outputs),
            tuple(importer.builder.nodes),
            notes=tuple(dict.fromkeys(importer.notes)),
        )
    )


def _inputs(infos: list[Any], input_shapes: InputShapes) -> list[Tensor]:
    declared = []
    for info in infos:
        kind = info.type.tensor_type
        if kind.elem_type not in _PORT_TYPES or not kind.HasField("shape"):
            raise UnsupportedModel(
                f"the input {info.name} is not a tensor of numbers with a stated shape",
                hint="export the model with float32 inputs of a fixed shape",
            )
        # A recurrent layer's states have their batch on axis 1.
        batch = [axis > 0 and "batch" in dim.dim_param for axis, dim in enumerate(kind.shape.dim)]
        lengths = [dim.dim_value if dim.dim_value > 0 else None for dim in kind.shape.dim]
        declared.append((info.name, [1 if b else n for b, n in zip(batch, lengths, strict=True)]))
    return [
        Tensor(info.name, shape, _PORT_TYPES[info.type.tensor_type.elem_type])
        for info, shape in zip(infos, fix_shapes(declared, input_shapes), strict=True)
    ]


def _held(y: Tensor | None) -> Tensor:
    """An output in a type that the device holds."""
    assert y, "an output is not defined"
    if not y.size:
        raise UnsupportedModel(f"the output of {y.name} is empty")
    if y.data is None or y.dtype == FLOAT32:
        return y
    return as_int32(y.data)

"""ONNX models, float or quantised, from opset 7 on."""

from pathlib import Path
from typing import Any

from onnx import TensorProto, helper

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.inputs import Inputs
from nnmcu.importers.onnx import (  # noqa: F401 (each enters its operators in OPERATORS)
    arithmetic,
    constants,
    convolutions,
    layers,
    logic,
    loops,
    quantised,
    recurrent,
    scans,
    scikit,
    shaping,
    signals,
    svm,
    trees,
)
from nnmcu.importers.onnx.call import OPERATORS, Importer
from nnmcu.importers.onnx.files import ModelFile, as_int32, held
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
    TensorProto.BOOL: FLOAT32,
    TensorProto.INT8: INT8,
    TensorProto.UINT8: UINT8,
    TensorProto.INT16: INT16,
    TensorProto.INT32: INT32,
    TensorProto.INT64: INT32,
}


def read(path: Path, given: Inputs) -> Graph:
    try:
        return verify(prune(on_integers(reroll(_build(ModelFile(path), given)))))
    except (*MALFORMED, AttributeError) as error:
        raise BadInput(f"{path} is damaged ({error})", "export the model again") from error


def _build(file: ModelFile, given: Inputs) -> Graph:
    source = file.model.graph
    stored = {each.name for each in source.initializer}
    values = _inputs([each for each in source.input if each.name not in stored], given)
    inputs = [x for x in values if x.data is None]
    importer = Importer(file, {tensor: tensor for tensor in inputs})
    results = importer.run_graph(source, {tensor.name: tensor for tensor in values})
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


def _inputs(infos: list[Any], given: Inputs) -> list[Tensor]:
    """The tensors of the inputs, with their values if the user has fixed them."""
    declared = []
    for info in infos:
        kind = info.type.tensor_type
        if kind.elem_type not in _PORT_TYPES or not kind.HasField("shape"):
            raise UnsupportedModel(
                f"the input {info.name} is not a tensor of numbers with a stated shape",
                hint="export the model with float32 inputs of a fixed shape",
            )
        declared.append((info.name, [_length(*pair) for pair in enumerate(kind.shape.dim)]))
    tensors = []
    for info, shape in zip(infos, given.shapes(declared), strict=True):
        kind = info.type.tensor_type
        if shape and _is_batch(kind.shape.dim[0]):
            given.assumed.pop(info.name, None)  # the file says so
        if info.name in given.fixed:  # a constant keeps the file's type
            x = Tensor(info.name, shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))
            tensors.append(held(given.value(x).data, info.name))
        else:
            tensors.append(Tensor(info.name, shape, _PORT_TYPES[kind.elem_type]))
    return tensors


def _is_batch(dimension: Any) -> bool:
    return "batch" in dimension.dim_param.lower()


def _length(axis: int, dimension: Any) -> int | None:
    if axis > 0 and _is_batch(dimension):  # as in a recurrent layer's states
        return 1
    return int(dimension.dim_value) if dimension.dim_value > 0 else None


def _held(y: Tensor | None) -> Tensor:
    """An output in a type that the device holds."""
    assert y, "an output is not defined"
    if not y.size:
        raise UnsupportedModel(f"the output of {y.name} is empty")
    if y.data is None or y.dtype == FLOAT32:
        return y
    return as_int32(y.data)

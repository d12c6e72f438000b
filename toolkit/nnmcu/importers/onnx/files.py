"""Opening an ONNX file, and reading its tensors and attributes."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.limits import MAX_FILE_BYTES, check_limit, check_shape
from nnmcu.ir.graph import Array, Tensor

OLDEST_OPSET = 7  # before it, arithmetic did not broadcast as numpy's does


class ModelFile:
    """A parsed file, whose tensors are read as they are needed, from external data too."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._external_bytes = 0
        try:
            self.model = onnx.ModelProto.FromString(path.read_bytes())
        except DecodeError as error:
            raise BadInput(
                f"{path} is not an ONNX model, or is cut short", "export or download it again"
            ) from error
        versions = {each.domain: each.version for each in self.model.opset_import}
        if not self.model.HasField("graph") or not versions:
            raise BadInput(f"{path} holds no complete ONNX graph", "export or download it again")
        self.opset: int = versions.get("", versions.get("ai.onnx", OLDEST_OPSET))
        if self.opset < OLDEST_OPSET:
            raise UnsupportedModel(
                f"{path} has opset {self.opset}", "export it with opset 11 or later"
            )

    def array(self, stored: onnx.TensorProto) -> Array:
        """A constant's values, in the file's own type."""
        check_shape(stored.name, stored.dims)
        if stored.data_location == onnx.TensorProto.EXTERNAL:
            stored.raw_data = self._external(stored)
            stored.data_location = onnx.TensorProto.DEFAULT
        return onnx.numpy_helper.to_array(stored)

    def tensor(self, stored: onnx.TensorProto) -> Tensor:
        """A constant. Floats of 16 bits and more become float32."""
        data = self.array(stored)
        if data.dtype.name in ("bfloat16", "float16", "float32", "float64"):
            data = data.astype(np.float32)
        elif data.dtype.kind not in "iubO":
            raise UnsupportedModel(
                f"{stored.name} holds {data.dtype} values", "export the model in float32 or int8"
            )
        return held(data, stored.name)

    def attribute(self, stored: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(stored)
        if isinstance(value, onnx.TensorProto):
            return self.tensor(value)
        if stored.type == onnx.AttributeProto.STRINGS:
            return [each.decode() for each in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _external(self, stored: onnx.TensorProto) -> bytes:
        entries: dict[str, str] = {entry.key: entry.value for entry in stored.external_data}
        folder = self.path.parent.resolve()
        source = (folder / entries["location"]).resolve()
        if not source.is_relative_to(folder):
            raise BadInput(
                f"{self.path} keeps its weights in {entries['location']}, outside its own folder",
                hint="export it again, with the weights inside the file or beside it",
            )
        if not source.is_file():
            raise BadInput(
                f"{self.path} keeps its weights in {entries['location']}, which is missing",
                hint="copy that file to the model's folder, or export with external_data=False",
            )
        offset, size = int(entries.get("offset", 0)), source.stat().st_size
        length = int(entries.get("length", size - offset))
        if not 0 <= offset <= offset + length <= size:
            raise BadInput(f"{source} is cut short, or belongs to another model", "export it again")
        self._external_bytes += length
        check_limit("the size of the external data in bytes", self._external_bytes, MAX_FILE_BYTES)
        with source.open("rb") as file:
            file.seek(offset)
            return file.read(length)


def held(values: Any, name: str = "constant") -> Tensor:
    """A constant of the type that its values have, with float32 for any float."""
    data: Array = np.asarray(values)
    data = data.astype(np.float32) if data.dtype.kind == "f" else data
    return Tensor(name, data.shape, data.dtype, None, data)


def as_int32(values: Array) -> Tensor:
    """Whole numbers in the type in which the device holds them."""
    narrow = values.astype(np.int32)
    if not np.array_equal(narrow, values):
        raise UnsupportedModel("an integer needs more than 32 bits", "number the labels from 0")
    return held(narrow)


def on_device(x: Tensor) -> Tensor:
    """A constant in a type that the device holds: truth as float32, and integers as int32."""
    if x.data is None or x.dtype == np.float32:
        return x
    return held(x.data.astype(np.float32)) if x.dtype == bool else as_int32(x.data)

"""Reading a model file, of any format, into a graph."""

from importlib import import_module
from os import PathLike
from pathlib import Path

from nnmcu.choices import LstmState, check_choice
from nnmcu.errors import BadInput
from nnmcu.importers.inputs import InputShapes
from nnmcu.importers.limits import check_file_size, check_graph
from nnmcu.importers.tflite import read as read_tflite
from nnmcu.ir.graph import Graph

__all__ = ["InputShapes", "load_model"]

_FORMATS = "give a .tflite, .onnx, .keras or .h5 file"


def load_model(
    path: str | PathLike[str], *, input_shapes: InputShapes = None, lstm_state: LstmState = "auto"
) -> Graph:
    """The model as a verified graph, with the user's names, order and layout at its ports.

    `input_shapes` fills open dimensions. `lstm_state` says whether TFLite's fused LSTM keeps its
    state between runs; "auto" keeps it only for a layer of one time step.
    """
    path = Path(path)
    check_choice("lstm_state", lstm_state, LstmState)
    try:
        kind = _format(path)
        if kind == "tflite":
            return check_graph(read_tflite(path, input_shapes, lstm_state))
        return check_graph(import_module(f"{__name__}.{kind}").read(path, input_shapes))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}", _FORMATS) from error


def _format(path: Path) -> str:
    """The importer for a file, by its content. ONNX has no signature, so its suffix counts too."""
    if path.is_dir():
        raise BadInput(f"{path} is a folder", f"{_FORMATS}; convert a SavedModel to one of them")
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not an ordinary file", _FORMATS)
    check_file_size(path)
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise BadInput(f"{path} is empty", "save or download the model again")
    if head.startswith(b"version https://git-lfs"):
        raise BadInput(f"{path} is a Git LFS pointer, not the model", "run `git lfs pull`")
    if path.suffix.lower() in (".pt", ".pth"):
        raise BadInput(f"{path} is a PyTorch checkpoint", "export it with torch.onnx.export")
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith((b"PK\x03\x04", b"\x89HDF")):
        return "keras"
    if head.startswith(b"\x08") or path.suffix.lower() == ".onnx":
        return "onnx"
    raise BadInput(f"{path} is not a TFLite, ONNX or Keras model", _FORMATS)

"""Reading a model file, of any format, into a graph."""

import functools
from importlib import import_module
from os import PathLike
from pathlib import Path

from nnmcu.choices import LstmState, check_choice
from nnmcu.errors import BadInput
from nnmcu.importers.batches import check_batch
from nnmcu.importers.inputs import FixedInputs, Inputs, InputShapes
from nnmcu.importers.limits import check_file_size, check_graph
from nnmcu.importers.ranges import with_clamps_of_ranges
from nnmcu.ir.graph import Graph

__all__ = ["FixedInputs", "InputShapes", "load_model"]

_FORMATS = "give a .tflite, .onnx, .keras or .h5 file"


def load_model(
    path: str | PathLike[str],
    *,
    input_shapes: InputShapes = None,
    fixed_inputs: FixedInputs = None,
    lstm_state: LstmState = "auto",
) -> Graph:
    """The model as a verified graph, with the user's names, order and layout at its ports.

    `fixed_inputs` gives inputs their values at compile time, by name, so that they are no ports.
    `input_shapes` fills the open dimensions of the others. `lstm_state` says whether TFLite's
    fused LSTM keeps its state between runs; "auto" keeps it only for a layer of one time step.
    """
    path = Path(path)
    check_choice("lstm_state", lstm_state, LstmState)
    try:
        kind = _format(path)
        read = functools.partial(import_module(f"{__name__}.{kind}").read, path)
        if kind == "tflite":
            read = functools.partial(read, lstm_state=lstm_state)
        inputs = Inputs(input_shapes, fixed_inputs or {})
        graph = check_graph(read(inputs))
        if kind != "keras":  # whose first axis is always the batch
            check_batch(graph, inputs, read)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror or error}", _FORMATS) from error
    return with_clamps_of_ranges(graph)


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

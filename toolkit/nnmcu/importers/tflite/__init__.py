"""TFLite files. Quantised operators get TFLite Micro's own constants, so results are equal."""

from pathlib import Path

import numpy as np

from nnmcu.choices import LstmState
from nnmcu.errors import UnsupportedModel
from nnmcu.importers.inputs import InputShapes
from nnmcu.importers.tflite import (
    activations,
    arithmetic,
    control,
    images,
    movement,
    recurrent,
    reductions,
    shapes,
    weighted,
)
from nnmcu.importers.tflite.call import OPERATORS
from nnmcu.importers.tflite.file import parse
from nnmcu.importers.tflite.reader import Reader
from nnmcu.ir.graph import Graph

__all__ = ["OPERATORS", "read", "supported_operators"]

_FAMILIES = (
    weighted,
    arithmetic,
    activations,
    reductions,
    movement,
    images,
    shapes,
    recurrent,
    control,
)


def read(path: Path, input_shapes: InputShapes = None, lstm_state: LstmState = "auto") -> Graph:
    file = parse(path.read_bytes(), str(path))
    if "COMPRESSION_METADATA" in file.metadata:
        raise UnsupportedModel(f"{path} has compressed weights", "give the file before compression")
    with np.errstate(all="ignore"):
        return Reader(file, lstm_state).graph(input_shapes)


def supported_operators() -> dict[str, list[str]]:
    """The names of the operators that we translate, by family."""
    return {
        family.__name__.rpartition(".")[2]: sorted(
            kind for kind, function in OPERATORS.items() if function.__module__ == family.__name__
        )
        for family in _FAMILIES
    }

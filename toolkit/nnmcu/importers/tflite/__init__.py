"""TFLite files. Quantised operators get TFLite Micro's own constants, so results are equal."""

from pathlib import Path

import numpy as np

from nnmcu.choices import LstmState
from nnmcu.importers.inputs import Inputs
from nnmcu.importers.tflite import (  # noqa: F401 (each enters its operators in OPERATORS)
    activations,
    arithmetic,
    compressed,
    control,
    detection,
    fourier,
    images,
    micro_signal,
    movement,
    recurrent,
    reductions,
    shapes,
    weighted,
)
from nnmcu.importers.tflite.call import OPERATORS, Importer
from nnmcu.importers.tflite.file import parse
from nnmcu.importers.tflite.reader import read_graph
from nnmcu.ir.graph import Graph

__all__ = ["OPERATORS", "read"]


def read(path: Path, given: Inputs, lstm_state: LstmState) -> Graph:
    file = parse(path.read_bytes(), str(path))
    with np.errstate(all="ignore"):
        return read_graph(Importer(file, lstm_state), given)

"""A front end's features on the host, exactly as the device computes them."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from nnmcu.api.datasets import Data, open_data
from nnmcu.api.model import FilePath
from nnmcu.choices import Precision, check_choice
from nnmcu.data import Reading
from nnmcu.errors import host_errors
from nnmcu.files import write_file
from nnmcu.frontends import read_frontend
from nnmcu.ir.graph import Array


@dataclass(frozen=True)
class Features:
    """What the device's front end computes for each sample, as real values."""

    x: Array
    labels: Array | None
    class_names: tuple[str, ...]
    names: Sequence[str] | None  # of the samples, such as their files
    notes: tuple[str, ...]

    def save(self, path: FilePath) -> None:
        """Write an .npz of `x` and, where they are known, `labels`, `classes` and `names`."""
        known = {"labels": self.labels, "classes": self.class_names or None, "names": self.names}
        arrays = {key: np.array(each[:]) for key, each in known.items() if each is not None}
        buffer = io.BytesIO()
        np.savez(buffer, x=self.x, **arrays)  # type: ignore[arg-type]
        write_file(Path(path), buffer.getvalue())


@host_errors()
def features(
    frontend: FilePath,
    data: Data,
    *,
    calib: Data | None = None,
    precision: Precision = "auto",
    **reading: Any,
) -> Features:
    """The features that the device will compute from these signals, to train a model on.

    The keywords are those of `load`, and must be the same there for the features to be.
    """
    check_choice("precision", precision, Precision)
    stated = Reading.of(vars(Reading(**reading)))
    shapes = [(stated.window,)] if stated.window else open_data(data, stated).sample_shapes
    front = read_frontend(Path(frontend), None, shapes[0] if shapes else None, stated)
    graph = replace(front.source, outputs=())  # whose size says nothing of the classes
    test, calibration = (
        None if each is None else open_data(each, front.reading).samples(graph)
        for each in (data, calib)
    )
    assert test
    front = front.quantized(calibration, precision, test)
    x = front.features(test.inputs[0])
    x = x[:, 0] if x.ndim > 2 and x.shape[1] == 1 else x
    return Features(x, test.labels, test.class_names, test.names, test.notes + front.graph.notes)

"""Opening `.keras` and `.h5` files. Nothing is read from outside the file itself."""

import io
import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO

import h5py
import numpy as np

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.keras.specs import Spec, parse
from nnmcu.importers.keras.weights import ByClass, ByName, Weights
from nnmcu.importers.limits import MAX_FILE_BYTES, check_limit
from nnmcu.ir.graph import Array

_SAVE_WHOLE = "save the whole model with model.save('model.keras')"
_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")


def open_model(path: Path) -> tuple[Spec, Weights, int]:
    """The model, its weights, and the major version of the Keras that saved it."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
        try:
            config, weights, version = (_archive if is_archive else _hdf5)(file)
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise BadInput(f"{path} is damaged or cut short ({error})", _SAVE_WHOLE) from error
    return parse(json.loads(config)), weights, int(version.partition(".")[0])


def _archive(file: BinaryIO) -> tuple[str, Weights, str]:
    with zipfile.ZipFile(file) as archive:
        if missing := [name for name in _MEMBERS if name not in archive.namelist()]:
            raise BadInput(f"{file.name} is a zip archive without {missing[0]}", _SAVE_WHOLE)
        members = [archive.getinfo(name) for name in _MEMBERS]
        check_limit("the unpacked size", sum(each.file_size for each in members), MAX_FILE_BYTES)
        if any(each.compress_type > zipfile.ZIP_DEFLATED for each in members):
            raise BadInput(f"{file.name} is not compressed as Keras does it", _SAVE_WHOLE)
        config, metadata, stored = (archive.open(each).read(each.file_size) for each in members)
    with h5py.File(io.BytesIO(stored), "r") as root:
        # Keras on Windows has written paths with backslashes.
        arrays = {path.replace("\\", "/"): array for path, array in _contents(root)[0].items()}
    return config.decode(), ByClass(arrays), json.loads(metadata)["keras_version"]


def _hdf5(file: BinaryIO) -> tuple[str, Weights, str]:
    with h5py.File(file, "r") as root:
        if "model_config" not in root.attrs:
            raise BadInput(f"{file.name} holds no Keras model, at most its weights", _SAVE_WHOLE)
        config, version = (_text(root.attrs[key]) for key in ("model_config", "keras_version"))
        arrays, lists = _contents(root)
    layers = {
        group.removeprefix("model_weights/"): ByName([(n, arrays[f"{group}/{n}"]) for n in names])
        for group, names in lists.items()
    }
    return config, ByName([], layers), version


def _contents(root: Any) -> tuple[dict[str, Array], dict[str, list[str]]]:
    """Every array, and every group's list of weights. Soft and external links are not followed."""
    arrays, lists, total = {}, {}, 0

    def visit(path: str, item: Any) -> None:
        nonlocal total
        if path.startswith(("optimizer", "metrics")):
            return
        if "weight_names" in item.attrs:
            lists[path] = [_text(name) for name in item.attrs["weight_names"]]
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                raise UnsupportedModel(f"the weights {path} lie in another file", _SAVE_WHOLE)
            total += item.nbytes
            check_limit("the size of the weights in bytes", total, MAX_FILE_BYTES)
            arrays[path] = np.asarray(item[()])

    root.visititems(visit)
    return arrays, lists


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)

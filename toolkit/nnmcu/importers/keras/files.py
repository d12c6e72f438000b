"""Opening `.keras` and `.h5` files."""

import json
import zipfile
import zlib
from pathlib import Path

from nnmcu.errors import BadInput
from nnmcu.importers.keras import hdf5
from nnmcu.importers.keras.specs import Spec, parse
from nnmcu.importers.keras.weights import ByClass, ByName, Weights
from nnmcu.importers.limits import MAX_FILE_BYTES, check_limit

_SAVE_WHOLE = "save the whole model with model.save('model.keras')"
_MEMBERS = ("config.json", "metadata.json", "model.weights.h5")


def open_model(path: Path) -> tuple[Spec, Weights, tuple[int, int]]:
    """The model, its weights, and the major and minor version of the Keras that saved it."""
    with path.open("rb") as file:
        is_archive = file.read(2) == b"PK"
    try:
        config, weights, version = _archive(path) if is_archive else _legacy(path)
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise BadInput(f"{path} is damaged or incomplete: {error}", _SAVE_WHOLE) from error
    major, minor, *_ = version.split(".")
    return parse(json.loads(config)), weights, (int(major), int(minor))


def _archive(path: Path) -> tuple[str, Weights, str]:
    with zipfile.ZipFile(path) as archive:
        if missing := [name for name in _MEMBERS if name not in archive.namelist()]:
            raise BadInput(f"{path} is a zip archive without {missing[0]}", _SAVE_WHOLE)
        members = [archive.getinfo(name) for name in _MEMBERS]
        check_limit("the unpacked size", sum(each.file_size for each in members), MAX_FILE_BYTES)
        if any(each.compress_type > zipfile.ZIP_DEFLATED for each in members):
            raise BadInput(f"{path} is not compressed as Keras does it", _SAVE_WHOLE)
        config, metadata, stored = (archive.open(each).read(each.file_size) for each in members)
    arrays = hdf5.read(stored, MAX_FILE_BYTES).arrays
    # Keras on Windows has written paths with backslashes.
    weights = ByClass({name.replace("\\", "/"): array for name, array in arrays.items()})
    return config.decode(), weights, json.loads(metadata)["keras_version"]


def _legacy(path: Path) -> tuple[str, Weights, str]:
    attributes, arrays, weight_names = hdf5.read(path.read_bytes(), MAX_FILE_BYTES)
    if "model_config" not in attributes:
        raise BadInput(f"{path} holds no Keras model, at most its weights", _SAVE_WHOLE)
    layers = {
        group.removeprefix("model_weights/"): ByName([(n, arrays[f"{group}/{n}"]) for n in names])
        for group, names in weight_names.items()
    }
    return attributes["model_config"], ByName([], layers), attributes["keras_version"]

"""Users' samples: arrays, tables, recordings, images and raw files, alone or in folders.

Reading takes two steps, because a model's open dimensions come from the data: `read_data` needs
no model, and its result checks the contents against one. What a file does not say is never
guessed: a `Reading` holds the options with which the user says it.
"""

from pathlib import Path

from nnmcu.data.arrays import read_npy, read_npz
from nnmcu.data.audio import Sounds
from nnmcu.data.folders import find_files
from nnmcu.data.images import Images
from nnmcu.data.raw import RawFiles
from nnmcu.data.recordings import DataFile
from nnmcu.data.samples import Samples, reading_errors
from nnmcu.data.table import Tables
from nnmcu.errors import BadInput
from nnmcu.options import Reading

__all__ = ["DataFile", "Reading", "Samples", "read_data", "sample_files"]

_ARCHIVES = {".npy": read_npy, ".npz": read_npz}
_READERS: dict[tuple[str, ...], type[Sounds | Images | RawFiles | Tables]] = {
    (".wav",): Sounds,
    (".png", ".jpg", ".jpeg"): Images,
    (".bin",): RawFiles,
    (".csv", ".tsv", ".txt"): Tables,
}
_SUFFIXES = [*_ARCHIVES, *(suffix for kind in _READERS for suffix in kind)]


@reading_errors()
def read_data(path: Path, reading: Reading | None = None) -> DataFile:
    reading, suffix = reading or Reading(), path.suffix.lower()
    path.stat()
    if not path.is_dir():
        if suffix in _ARCHIVES:
            return _ARCHIVES[suffix](path, reading)
        if suffix not in _SUFFIXES:
            raise BadInput(
                f"{path} is not a kind of data file that nnmcu reads",
                hint=f"give a {', '.join(_SUFFIXES)} file, or a folder",
            )
    kind, files = find_files(path, list(_READERS))
    return _READERS[kind](files, reading=reading)


def sample_files(path: Path) -> list[Path]:
    """The files that `read_data` would read."""
    if not path.is_dir():
        return [path] if path.suffix.lower() in _SUFFIXES else []
    try:
        return find_files(path, list(_READERS))[1].paths
    except (BadInput, OSError):
        return []

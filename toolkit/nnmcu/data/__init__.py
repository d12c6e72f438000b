"""Users' samples: .npy, .npz and .csv files, and folders of raw .bin files.

Reading takes two steps, because a model's open dimensions come from the data: `read_data` needs
no model, and its result's `samples` checks the contents against one.
"""

from collections.abc import Callable
from pathlib import Path

from nnmcu.data.arrays import read_npy, read_npz
from nnmcu.data.raw import read_raw
from nnmcu.data.samples import DataFile, Samples
from nnmcu.data.table import read_table
from nnmcu.errors import BadInput

__all__ = ["DataFile", "Samples", "read_data", "sample_files"]

_READERS: dict[str, Callable[[Path], DataFile]] = {
    ".npy": read_npy,
    ".npz": read_npz,
    ".csv": read_table,
    ".tsv": read_table,
    ".txt": read_table,
    ".bin": read_raw,
}


def read_data(path: Path) -> DataFile:
    try:
        path.stat()
        reader = read_raw if path.is_dir() else _READERS.get(path.suffix.lower())
        if reader is None:
            raise BadInput(
                f"{path} is not a kind of data file that nnmcu reads",
                hint=f"give a {', '.join(_READERS)} file, or a folder of .bin files",
            )
        return reader(path)
    except OSError as error:
        raise BadInput(f"cannot read {error.filename or path}: {error.strerror}") from None


def sample_files(path: Path) -> list[Path]:
    """The files that `read_data` would read."""
    if path.is_dir():
        return list(path.rglob("[!.]*.[bB][iI][nN]"))
    return [path] if path.suffix.lower() in _READERS else []

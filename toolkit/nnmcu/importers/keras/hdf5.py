"""Reading an HDF5 file in a process of its own: a damaged one can hang the HDF5 library.

That process runs this file as a script, so the file imports nothing of ours.
"""

import io
import pickle
import subprocess
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SECONDS = 20  # far more than the largest file that we accept needs


class Contents(NamedTuple):
    """All that we read of an HDF5 file."""

    attributes: dict[str, str]  # the root's
    arrays: dict[str, NDArray[Any]]
    weight_names: dict[str, list[str]]  # by group


def read(data: bytes, most_bytes: int) -> Contents:
    """Raises OSError for a file that is damaged, too large unpacked, or not whole in itself."""
    command = [sys.executable, "-P", __file__, str(most_bytes)]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=SECONDS)
    except subprocess.TimeoutExpired as error:
        raise OSError(f"reading it did not end within {SECONDS} s") from error
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        raise OSError(lines[-1].split(": ", 1)[-1] if lines else "the HDF5 library crashed on it")
    return Contents(*pickle.loads(done.stdout))


def unpack(data: bytes, most_bytes: int) -> Contents:
    """Only hard links are followed, so nothing is read from other files."""
    import h5py

    arrays, weight_names, total = {}, {}, 0

    def visit(path: str, item: Any) -> None:
        nonlocal total
        if path.startswith(("optimizer", "metrics")):
            return
        if "weight_names" in item.attrs:
            weight_names[path] = [_text(name) for name in item.attrs["weight_names"]]
        if isinstance(item, h5py.Dataset):
            if item.external or item.is_virtual:
                raise OSError(f"the weights {path} lie in another file")
            total += item.nbytes
            if total > most_bytes:
                raise OSError(f"its weights unpack to more than the limit of {most_bytes:,} bytes")
            arrays[path] = np.asarray(item[()])

    with h5py.File(io.BytesIO(data), "r") as root:
        root.visititems(visit)
        attributes = {key: _text(value) for key, value in root.attrs.items()}
    return Contents(attributes, arrays, weight_names)


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


if __name__ == "__main__":
    pickle.dump(tuple(unpack(sys.stdin.buffer.read(), int(sys.argv[1]))), sys.stdout.buffer)

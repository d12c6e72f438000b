"""What the real libraries computed."""

import tarfile
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).parent / "recorded" / "recorded.tar.xz"
with tarfile.open(ARCHIVE) as _archive:
    CALLS = [name for name in _archive.getnames() if name.endswith(".toml")]
    MODELS = [name for name in _archive.getnames() if not name.endswith((".toml", ".npz"))]


def results(folder, name):
    """The signals, and each output."""
    data = np.load(folder / f"{name.partition('.')[0]}.npz")
    return data["x"], [data[key] for key in data if key != "x"]

"""The folders that ship beside the Python code."""

from pathlib import Path


def bundled(folder: str) -> Path:
    """A top-level folder of the repository, which a wheel holds under `nnmcu/_data`."""
    package = Path(__file__).parent
    installed = package / "_data" / folder
    return installed if installed.is_dir() else package.parents[1] / folder

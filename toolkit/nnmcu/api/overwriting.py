"""Keeps a command from writing over a file that it reads."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from nnmcu.data import sample_files
from nnmcu.errors import BadInput
from nnmcu.importers.companions import companion_files


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Refuse an output that is an input, a part of one or another output, or that is protected.

    This comes before the work, so that no long run ends with nowhere to put its results.
    """
    named = [path for path in outputs if path is not None]
    places: set[str] = set()
    for path in named:
        if os.path.isdir(path):
            raise BadInput(f"{path} is a folder", "name a file to write")
        if os.path.realpath(path) in places:
            raise BadInput(f"{path} is named twice, and would be overwritten", "name another file")
        nearest = next((each for each in (path, *path.parents) if os.path.exists(each)), path)
        if not os.access(nearest, os.W_OK) or (nearest != path and not nearest.is_dir()):
            raise BadInput(f"cannot write {path}", f"{nearest} is protected, or is no folder")
        places.add(os.path.realpath(path))

    existing = {_identity(path): path for path in named if os.path.isfile(path)}
    if not existing:
        return
    for source in set(inputs):
        for file in filter(os.path.isfile, _parts(source)):
            if output := existing.get(_identity(file)):
                role = "an input" if file == source else f"a part of {source}"
                raise BadInput(f"{output} is {role}, and would be overwritten", "name another file")


def _parts(source: Path) -> Iterator[Path]:
    yield source
    if os.path.isdir(source):
        yield from sample_files(source)
    elif os.path.isfile(source) and not sample_files(source):
        yield from companion_files(source)


def _identity(path: Path) -> tuple[int, int]:
    """The same for all names of one file: through links, and where case does not matter."""
    status = path.stat()
    return status.st_dev, status.st_ino

"""Writing the user's files, so that an interrupted run leaves none half written."""

import errno
import os
import secrets
import shutil
from pathlib import Path

from nnmcu.errors import BadInput, HostError, NnmcuError


def write_file(path: Path, content: str | bytes) -> None:
    """Replace the file in one step. It keeps its mode. Text is stored as UTF-8."""
    data = content.encode() if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a pipe or a device must stay what it is
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise cannot_write(path, error) from None


def cannot_write(place: object, error: OSError) -> NnmcuError:
    message = f"cannot write {place}: {error.strerror}"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return HostError(message, "make room and try again; what was there is unchanged")
    return BadInput(message)


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".nnmcu-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)  # before the content, which may be private
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

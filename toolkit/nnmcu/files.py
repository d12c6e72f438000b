"""Writing the user's files, so that an interrupted run leaves none half written."""

import os
import secrets
from pathlib import Path

from nnmcu.errors import BadInput


def write_file(path: Path, content: str | bytes) -> None:
    """Replace the file in one step. Text is stored as UTF-8."""
    data = content.encode() if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(data)  # a pipe or a device must stay what it is
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".nnmcu-{secrets.token_hex(8)}")
    try:
        draft.write_bytes(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

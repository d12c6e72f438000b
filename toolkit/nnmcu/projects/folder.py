"""Writes generated files among the user's own, and never over them.

A list of checksums, one list for each model, tells which files are ours and still unedited.
"""

import hashlib
import os
from pathlib import Path

from nnmcu.errors import BadInput
from nnmcu.files import write_file


def write_folder(folder: Path, name: str, files: dict[str, str]) -> list[Path]:
    """Write all of the files or none, and remove those of earlier runs that are now stale."""
    ledger = folder / f".{name}.nnmcu"
    checksums = {file: _checksum(text) for file, text in files.items()}
    try:
        ours = _unedited_files(ledger)
        foreign = [
            file
            for file in files.keys() - ours
            if (folder / file).exists() and _checksum_at(folder / file) != checksums[file]
        ]
        if foreign:
            raise BadInput(
                f"{folder} holds {', '.join(sorted(foreign))}, which nnmcu did not write"
                f" for {name}, or which changed since",
                "move what you want to keep and delete the rest, or choose another folder or name",
            )
        for file, text in files.items():
            if _checksum_at(folder / file) != checksums[file]:  # spares the user a rebuild
                write_file(folder / file, text)
        for stale in ours - files.keys():
            (folder / stale).unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write to {folder}: {error.strerror}") from None
    write_file(ledger, "".join(f"{checksums[file]}  {file}\n" for file in sorted(files)))
    return [folder / file for file in files]


def _unedited_files(ledger: Path) -> set[str]:
    folder = Path(os.path.realpath(ledger.parent))
    lines = _read(ledger).splitlines() if ledger.exists() else []
    return {
        file
        for checksum, _, file in (line.partition("  ") for line in lines)
        if _checksum_at(folder / file) == checksum
        and (folder / file).resolve().is_relative_to(folder)
    }


def _read(path: Path) -> str:
    """As text, since version control may have changed the line endings."""
    return path.read_text("utf-8", errors="replace")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _checksum_at(path: Path) -> str | None:
    return _checksum(_read(path)) if path.is_file() else None

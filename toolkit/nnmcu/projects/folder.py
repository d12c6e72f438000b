"""Writes generated files among the user's own, and never over them.

A list of checksums, one list for each model, tells which files are ours and still unedited.
"""

import hashlib
import os
from pathlib import Path

from nnmcu.errors import BadInput
from nnmcu.files import cannot_write
from nnmcu.projects.swap import Changes, swap_files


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
        listing = "".join(f"{checksums[file]}  {file}\n" for file in sorted(files))
        changes: Changes = {
            file: text
            for file, text in {ledger.name: listing, **files}.items()
            if _checksum_at(folder / file) != _checksum(text)  # spares the user a rebuild
        }
        changes |= dict.fromkeys(ours - files.keys())
        if changes:
            swap_files(folder, changes)
    except OSError as error:
        raise cannot_write(f"to {folder}", error) from None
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

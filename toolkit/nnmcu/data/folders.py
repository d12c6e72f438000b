"""The files of a folder of samples, and the classes that its subfolders name."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnmcu.data.labels import UnclearLabels, Words
from nnmcu.errors import BadInput
from nnmcu.options import NO_LABEL, Reading
from nnmcu.text import some

Kind = tuple[str, ...]  # the suffixes of files that one reader takes


@dataclass(frozen=True)
class Files:
    """One file, or a folder's files of one kind, in the order of their samples."""

    root: Path
    paths: list[Path]
    subfolders: Sequence[str] = ()  # those directly in the root, empty ones too
    notes: tuple[str, ...] = ()

    def name(self, number: int) -> str:
        path = self.paths[number]
        return path.name if path == self.root else path.relative_to(self.root).as_posix()

    def labels(self, reading: Reading) -> tuple[Words, list[int]] | None:
        """The subfolders' names, and each file's position among them, if they name classes.

        Deeper folders, as in `train/yes/`, leave it open which level does, without --classes.
        """
        places = [path.relative_to(self.root).parts for path in self.paths]
        if reading.label == NO_LABEL or not any(len(parts) > 1 for parts in places):
            return None
        names = [unicodedata.normalize("NFC", name) for name in self.subfolders]
        for number, parts in enumerate(places):
            if len(parts) == 1:
                cause = "is in no class's subfolder, as other files are"
            elif len(parts) > 2 and not set(names) <= set(reading.classes or ()):
                cause = "is in a folder within a folder, and either may name its class"
            else:
                continue
            raise UnclearLabels(
                f"{self.paths[number]} {cause}",
                "give a folder with one subfolder for each class, or --label none to take none",
            )
        positions = [self.subfolders.index(parts[0]) for parts in places]
        return Words(f"the folder {self.root.name or self.root}", names), positions


def find_files(root: Path, kinds: Sequence[Kind]) -> tuple[Kind, Files]:
    """The last kind is that of tables, which beside other samples only describe them."""
    if not root.is_dir():
        return next(kind for kind in kinds if root.suffix.lower() in kind), Files(root, [root])
    everything = sorted(_walk(root, ()), key=lambda path: path.parts)
    samples = [path for path in everything if path.suffix.lower() != ".txt"]
    found = {kind: [path for path in samples if path.suffix.lower() in kind] for kind in kinds}
    present = [kind for kind in kinds[:-1] if found[kind]] or [kinds[-1]]
    if len(present) > 1:
        examples = " and ".join(str(found[kind][0]) for kind in present)
        raise BadInput(f"{root} holds several kinds of samples: {examples}", "keep one kind in it")
    paths = found[present[0]]
    if not paths:
        raise BadInput(
            f"{root} holds no .wav, .png, .jpg, .csv or .bin files",
            "save one such file for each sample or recording",
        )
    if present[0] == (".bin",):
        paths.sort(key=_counting_order)
    others = [each.relative_to(root).as_posix() for each in sorted({*everything} - {*paths})]
    notes = (f"These files of {root.name} are not read: {some(others)}.",) if others else ()
    subfolders = sorted(each.name for each in _entries(root) if each.is_dir())
    return present[0], Files(root, paths, subfolders, notes)


def _walk(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    """Links to folders are followed, except back to a folder above."""
    place = os.path.realpath(folder)
    if place not in above:
        for entry in _entries(folder):
            yield from _walk(entry, (*above, place)) if entry.is_dir() else [entry]


def _entries(folder: Path) -> list[Path]:
    """Without what is hidden, or what operating systems leave behind."""
    litter = ("__MACOSX", "Thumbs.db", "desktop.ini")
    return [each for each in folder.iterdir() if each.name[0] != "." and each.name not in litter]


def _counting_order(file: Path) -> tuple[str, Path]:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), str(file)), file

"""The TOML file that lists models, boards, data and budgets."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nnmcu.boards import Board, load_board, resize_board
from nnmcu.choices import DEFAULT_MAX_ACCURACY_DROP, DEFAULT_MIN_SQNR_DB
from nnmcu.errors import BadInput
from nnmcu.options import BoardOptions, CompileOptions, DataOptions, ModelOptions, keywords, paths
from nnmcu.settings import read_settings

# Fixed, so that a new profile never adds a test without a baseline to a user's suite.
_DEFAULT_BOARDS = ("microbit", "pico", "mps2_an385", "nucleo_u575zi", "mps2_an386", "mps2_an500")


@dataclass(frozen=True)
class Budget:
    """The least quality and the most cost that pass. Flash and RAM are the model's own."""

    accuracy: float | None = None
    sqnr_db: float = DEFAULT_MIN_SQNR_DB
    accuracy_drop: float = DEFAULT_MAX_ACCURACY_DROP  # in points below the float model's
    cycles: int | None = None
    milliseconds: float | None = None  # at the board's clock, from the estimated cycles
    flash_bytes: int | None = None
    ram_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.accuracy is not None and not 0 <= self.accuracy <= 1:
            raise BadInput(f"budget.accuracy is {self.accuracy}", "give a share, such as 0.95")
        if not math.isfinite(self.sqnr_db):
            raise BadInput(f"budget.sqnr_db is {self.sqnr_db}", "give decibels, such as 30")
        if self.milliseconds is not None and not 0 < self.milliseconds < math.inf:
            raise BadInput(f"budget.milliseconds is {self.milliseconds}", "give more than 0")


@dataclass(frozen=True)
class Entry(DataOptions, ModelOptions, CompileOptions, BoardOptions):
    """One `[[model]]` table. Its paths start at the folder of the TOML file."""

    file: str
    name: str = ""  # by default, the file's
    boards: tuple[str, ...] = ()
    tolerance_percent: float = 0.0  # by which cycles, flash and RAM may exceed the baseline
    budget: Budget = field(default_factory=Budget)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.tolerance_percent < math.inf:
            raise BadInput(f"tolerance_percent is {self.tolerance_percent}", "give 0 or more")
        for key in ("sqnr_db", "accuracy_drop"):
            if self.data is None and getattr(self.budget, key) != getattr(Budget(), key):
                raise BadInput(f"{self.file} has a budget for {key}, but no data", "add `data`")
        if self.data is None and self.reference is not None:
            raise BadInput(f"{self.file} has a reference, but no data", "add `data`")
        if "" in (self.file, *paths(self, DataOptions, ModelOptions).values()):
            raise BadInput("a path is empty", "name a file, or leave the key out")


@dataclass(frozen=True)
class Case:
    """One model on one board."""

    entry: Entry
    board: Board = field(repr=False)
    folder: Path
    baselines: Path

    @property
    def name(self) -> str:
        """Unique in its suite, and safe as a file's name."""
        model = self.entry.name or Path(self.entry.file).stem
        return re.sub(r"[^\w.-]", "_", unicodedata.normalize("NFC", f"{model}-{self.board.name}"))

    @property
    def baseline(self) -> Path:
        return self.baselines / f"{self.name}.toml"

    @property
    def input_paths(self) -> list[Path]:
        """The files and folders that the case names for reading, but for its baseline."""
        entry = self.entry
        named = [entry.file, *entry.boards, *paths(entry, DataOptions, ModelOptions).values()]
        return [self.folder / each for each in named]


@dataclass(frozen=True)
class _Suite:
    """The whole of `nnmcu.toml`."""

    model: tuple[Entry, ...]
    baselines: str = "baselines"


def read_suite(path: Path) -> list[Case]:
    suite, folder = read_settings(path, _Suite), path.parent
    try:
        cases = [
            Case(entry, board, folder, folder / suite.baselines)
            for entry in suite.model
            for board in _boards(entry, folder)
        ]
    except BadInput as error:
        raise BadInput(f"{path}: {error.message}", error.hint) from None
    if not cases:
        raise BadInput(f"{path} lists no model", "add a [[model]] table")
    name, count = Counter(case.name.casefold() for case in cases).most_common(1)[0]
    if count > 1:
        raise BadInput(
            f"{path}: {count} tests are called {name}",
            "give each model a `name` of its own, and list each board once",
        )
    return cases


def _boards(entry: Entry, folder: Path) -> list[Board]:
    names = entry.boards or _DEFAULT_BOARDS
    named = [folder / each if each.lower().endswith(".toml") else each for each in names]
    return [resize_board(load_board(each), **keywords(entry, BoardOptions)) for each in named]

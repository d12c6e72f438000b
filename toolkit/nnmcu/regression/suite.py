"""The TOML file that lists models, boards, data and budgets."""

import math
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from nnmcu.boards import Board, all_boards, load_board
from nnmcu.choices import DEFAULT_GOAL_DB, DEFAULT_MIN_SQNR_DB, LstmState, Optimize, Precision
from nnmcu.errors import BadInput
from nnmcu.settings import read_settings


@dataclass(frozen=True)
class Budget:
    """The least quality and the most cost that pass. Flash and RAM are the model's own."""

    accuracy: float | None = None
    sqnr_db: float = DEFAULT_MIN_SQNR_DB
    cycles: int | None = None
    flash_bytes: int | None = None
    ram_bytes: int | None = None

    def __post_init__(self) -> None:
        if self.accuracy is not None and not 0 <= self.accuracy <= 1:
            raise BadInput(f"budget.accuracy is {self.accuracy}", "give a share, such as 0.95")
        if not math.isfinite(self.sqnr_db):
            raise BadInput(f"budget.sqnr_db is {self.sqnr_db}", "give decibels, such as 30")


@dataclass(frozen=True)
class Entry:
    """One `[[model]]` table. Its paths start at the folder of the TOML file."""

    file: str
    name: str = ""  # by default, the file's
    boards: tuple[str, ...] = ()  # by default, one board of each core
    data: str | None = None
    calib: str | None = None
    reference: str | None = None
    precision: Precision = "auto"
    optimize: Optimize = "speed"
    goal_db: float = DEFAULT_GOAL_DB
    power_of_two: bool = False
    input_shapes: tuple[tuple[int, ...], ...] = ()
    lstm_state: LstmState = "auto"
    tolerance_percent: float = 0.0  # by which cycles, flash and RAM may exceed the baseline
    budget: Budget = field(default_factory=Budget)

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance_percent < math.inf:
            raise BadInput(f"tolerance_percent is {self.tolerance_percent}", "give 0 or more")
        if self.data is None and self.budget.sqnr_db != DEFAULT_MIN_SQNR_DB:
            raise BadInput(f"{self.file} has a budget for sqnr_db, but no data", "add `data`")
        if self.data is None and self.reference is not None:
            raise BadInput(f"{self.file} has a reference, but no data", "add `data`")
        if "" in (self.file, self.data, self.calib, self.reference):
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


@dataclass(frozen=True)
class _Suite:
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
    if entry.boards:
        own = [folder / each if each.lower().endswith(".toml") else each for each in entry.boards]
        return [load_board(each) for each in own]
    by_size = sorted(all_boards(), key=lambda board: (board.core, board.flash.kib, board.ram.kib))
    return list({board.core: board for board in by_size}.values())

"""The text of a table: where its rows start, how its cells are parted, and their numbers.

Only the top of the file is looked at to find the layout. The rows are then read a few at a time,
so that a table needs little more memory than its values.
"""

import csv
import re
import statistics
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np

from nnmcu.data.clock import Clock, find_clock, times_of
from nnmcu.data.samples import check_size
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array

_NUMBER = re.compile(r"[-+]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf)", re.I)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_MISSING = {"na", "n/a", "#n/a", "null", "none", "?", "-"}
_SAVE_PLAINLY = "save it as CSV in UTF-8, with a plain number such as -1234.5 in every cell"
_TOP_LINES = 200
_TOP_CHARACTERS = 1 << 20  # after a few lines, enough of a wide table has been seen
_BATCH_CELLS = 1 << 12

Row = tuple[int, list[str]]  # a line's number and its cells


@dataclass(frozen=True)
class Sheet:
    """A table's layout, with its first rows as evidence of what the columns hold."""

    path: Path
    delimiter: str
    headings: list[str]  # as written; empty if the columns have none
    top: list[Row]  # the first rows of data
    notes: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.top[0][1])

    def column(self, number: int) -> list[str]:
        """Its cells in the first rows."""
        return [cells[number] for _, cells in self.top if len(cells) == self.width]

    def title(self, number: int) -> str:
        """The column as messages name it."""
        heading = self.headings[number] if self.headings else ""
        return f"column {number + 1} ({heading})" if heading else f"column {number + 1}"


@dataclass(frozen=True)
class Contents:
    """The chosen columns of a table, with an entry for each row."""

    lines: Array
    values: Array  # [rows, features]
    labels: Array | None  # positions among the words that were passed in
    pauses: Array | None  # the time since the row before; None also if the times cannot be read


def open_sheet(path: Path) -> Sheet:
    lines = _top_lines(path)
    delimiter = _delimiter(lines)
    whole = [(line, list(map(_plain, cells))) for line, cells in _rows(path, lines, delimiter)]
    numeric = [cells for _, cells in whole if _count_numbers(cells) and not _is_comment(cells)]
    if not numeric:
        raise BadInput(f"{path} holds no rows of numbers", _SAVE_PLAINLY)
    width = _width([cells for _, cells in whole], numeric)
    usual = statistics.median_high(_count_numbers(c) for c in numeric if len(c) >= width)

    def is_data(cells: list[str]) -> bool:
        """Whether numbers or gaps stand where the other rows have numbers."""
        cells, numbers = _trimmed(cells), _count_numbers(cells)
        places = numbers + cells.count("")
        return (
            numbers > 0 and (2 * places >= usual or places == len(cells)) and not _is_comment(cells)
        )

    rows = [(line, _trimmed(cells, width if is_data(cells) else 0)) for line, cells in whole]
    full = [n for n, (_, cells) in enumerate(rows) if len(cells) == width and is_data(cells)]
    if not full:
        raise BadInput(f"{path} holds no full row of numbers", _SAVE_PLAINLY)
    first = full[0]
    has_headings = any(len(cells) == width and not _is_comment(cells) for _, cells in rows[:first])
    if not has_headings and _names_columns(
        path, rows[first], [cells for _, cells in rows[first + 1 :]]
    ):
        first += 1
    above = [(line, _without_hash(cells)) for line, cells in rows[:first]]
    header_rows = [row for row in above if len(row[1]) == width]
    while len(header_rows) > 1 and header_rows[0][0] + len(header_rows) - 1 < header_rows[-1][0]:
        header_rows.pop(0)  # the headings start the last run of such rows; units may follow them
    header_line, headings = header_rows[0] if header_rows else (0, [])

    notes = []
    for line, cells in rows[:first]:
        if line <= header_line or _is_comment(cells):
            continue
        beside_data = not headings and len(cells) > 1 and line == rows[first][0] - 1
        if is_data(cells) or beside_data:
            raise _wrong_width(path, line, len(cells), width)
        if headings:
            notes.append(f"Line {line} of {path.name} holds no numbers, and is skipped.")
    top = [(line, cells) for line, cells in rows[first:] if not _is_comment(cells)]
    if top and len(top[0][1]) != width:
        raise _wrong_width(path, top[0][0], len(top[0][1]), width)
    if not top:
        raise BadInput(f"{path} holds no rows of numbers", _SAVE_PLAINLY)
    return Sheet(path, delimiter, headings, top, tuple(notes))


def read_contents(
    sheet: Sheet,
    features: Sequence[int],
    label: int | None,
    time: int | None,
    words: dict[str, int],
    *,
    precise: bool,
    gaps: bool,
) -> Contents:
    """New labels are added to `words`.

    `precise` keeps float64, which holds any int32. With `gaps`, a missing value becomes NaN.
    """
    lines, labels, pauses = array("i"), array("i"), array("f")
    values = array("d" if precise else "f")
    numbers, latest = _Numbers(sheet, features, gaps), None
    clock = None if time is None else find_clock(sheet.column(time))
    for batch in _batches(sheet):
        lines.extend([line for line, _ in batch])
        with np.errstate(over="ignore"):
            values.frombytes(numbers.of(batch).astype(values.typecode).tobytes())
        check_size(sheet.path, len(values) * values.itemsize)
        if label is not None:
            labels.extend(_labels(sheet, label, batch, words))
        if clock is not None and time is not None:
            times = _times(sheet, clock, time, batch)
            pauses.extend(np.diff(times, prepend=times[0] if latest is None else latest).tolist())
            latest = times[-1]
    numbers.check_marks()
    return Contents(
        np.asarray(lines),
        np.asarray(values).reshape(len(lines), len(features)),
        None if label is None else np.asarray(labels),
        None if clock is None else np.asarray(pauses),
    )


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _labels(sheet: Sheet, column: int, batch: list[Row], words: dict[str, int]) -> list[int]:
    cells, positions = [row[column] for _, row in batch], {}
    for cell in dict.fromkeys(cells):
        word = unicodedata.normalize("NFC", _plain(cell))
        if word.lower() in ("", "nan", "#n/a", "n/a"):
            line = batch[cells.index(cell)][0]
            raise BadInput(f"{sheet.path}, line {line} has no label", "repair or remove it")
        positions[cell] = words.setdefault(word, len(words))
    return [positions[cell] for cell in cells]


def _times(sheet: Sheet, clock: Clock, column: int, batch: list[Row]) -> list[float]:
    times = times_of(clock, [row[column] for _, row in batch])
    if len(times) < len(batch):
        line, cell = next(
            (n, row[column]) for n, row in batch if not times_of(clock, [row[column]])
        )
        place = f"{sheet.path}, line {line}, {sheet.title(column)}"
        raise BadInput(f"{place}: {cell[:40]!r} is no time", "write it as the other lines do")
    return times


class _Numbers:
    """Turns batches of rows into numbers, and watches which decimal mark the file uses."""

    def __init__(self, sheet: Sheet, columns: Sequence[int], gaps: bool) -> None:
        self._sheet, self._columns, self._gaps = sheet, columns, gaps
        self._first: dict[str, tuple[int, str]] = {}  # the first line and cell with each mark
        # The marks that are known not to group thousands. Where commas part the columns, points
        # mark decimals.
        self._decimal = {"."} if sheet.delimiter in ", " else set()

    def of(self, batch: list[Row]) -> Array:
        cells = [row[column] for _, row in batch for column in self._columns]
        text = "".join(cells)
        for mark in ".,":
            if mark in text and not (mark in self._first and mark in self._decimal):
                self._watch(mark, batch, cells)
        if text.isascii() and "_" not in text:
            try:
                return np.array(
                    [c.replace(",", ".") for c in cells] if "," in text else cells, float
                )
            except ValueError:
                pass  # the slow way finds the cell
        return np.array([self._one(line, row, n) for line, row in batch for n in self._columns])

    def check_marks(self) -> None:
        """A point or a comma in a number marks decimals, unless it might group thousands."""
        for mark, name in ((",", "comma"), (".", "point")):
            if mark in self._first and (mark not in self._decimal or len(self._first) > 1):
                line, cell = self._first[mark]
                raise BadInput(
                    f"{self._sheet.path}, line {line}: the {name} in {cell!r} may mark decimals or"
                    " thousands",
                    "save it with commas between the columns, and numbers such as -1234.5",
                )

    def _watch(self, mark: str, batch: list[Row], cells: list[str]) -> None:
        for number, cell in enumerate(cells):
            if mark in cell:
                self._first.setdefault(mark, (batch[number // len(self._columns)][0], cell.strip()))
                if mark in self._decimal or not _MAYBE_THOUSANDS.fullmatch(_plain(cell)):
                    self._decimal.add(mark)
                    return

    def _one(self, line: int, row: list[str], column: int) -> float:
        cell = _plain(row[column])
        if self._gaps and (not cell or cell.lower() in _MISSING):
            return np.nan
        if not is_number(cell):
            place = f"{self._sheet.path}, line {line}, {self._sheet.title(column)}"
            raise BadInput(f"{place}: {cell[:40]!r} is not a number", _SAVE_PLAINLY)
        return float(cell.replace(",", "."))


def _open(path: Path) -> TextIO:
    return path.open(encoding="utf-8-sig", errors="replace")


def _top_lines(path: Path) -> list[str]:
    lines, size = [], 0
    with _open(path) as file:
        for text in islice(file, _TOP_LINES):
            lines.append(text)
            size += len(text)
            if size > _TOP_CHARACTERS and len(lines) > 20:
                break
    return lines


def _width(rows: list[list[str]], numeric: list[list[str]]) -> int:
    """That of most rows of numbers, with the last columns that have a heading but few values."""
    usual = Counter(len(_trimmed(cells)) for cells in reversed(numeric)).most_common(1)[0][0]
    above = rows[: rows.index(numeric[0])][-1:]
    widest = max(len(_trimmed(cells)) for cells in above + numeric)
    return max(usual, min(widest, *map(len, numeric)))


def _trimmed(cells: list[str], least: int = 0) -> list[str]:
    """Without the empty cells at the end, except to keep that many."""
    end = len(cells)
    while end > least and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _delimiter(lines: Sequence[str]) -> str:
    """The mark that most lines of numbers hold. A comma counts last, as it may be in a number."""
    bare = [re.sub(r'"[^"]*"', "0", line).strip(" \n") for line in lines]
    with_digits = [line for line in reversed(bare) if re.match(r"[^#]*[0-9]", line)]
    marks = [next((mark for mark in "\t;|," if mark in line), " ") for line in with_digits]
    return Counter(marks).most_common(1)[0][0] if marks else ","


def _rows(path: Path, lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Without those that are empty."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise BadInput(f"{path} is not a CSV file: {error}", _SAVE_PLAINLY) from None


def _batches(sheet: Sheet) -> Iterator[list[Row]]:
    start, width = sheet.top[0][0], sheet.width
    batch: list[Row] = []
    with _open(sheet.path) as file:
        for line, cells in _rows(sheet.path, file, sheet.delimiter):
            if line < start or _is_comment(cells):
                continue
            if len(cells) != width and len(cells := _trimmed(cells, width)) != width:
                raise _wrong_width(sheet.path, line, len(cells), width)
            if len(batch) * width >= _BATCH_CELLS:
                yield batch
                batch = []
            batch.append((line, cells))
    yield batch


def _wrong_width(path: Path, line: int, found: int, width: int) -> BadInput:
    return BadInput(
        f"{path}, line {line} has {found} cells, but other lines have {width}",
        hint="give every row, and the headings, a cell for each column; write 1.5, not 1,5",
    )


def _names_columns(path: Path, row: Row, below: Sequence[list[str]]) -> bool:
    """Whether a row of numbers holds headings, as pandas numbers the columns that have no names."""
    line, cells = row
    if "label" in map(str.lower, cells):
        return True
    numbers = list(filter(is_number, cells))
    if not below or numbers != [str(number) for number in range(len(numbers))]:
        return False
    fractions = [
        bool(re.search(r"[.,]", cell)) for each in below for cell in each if is_number(cell)
    ]
    if len(numbers) > 16 or cells[0] == "" or (len(numbers) > 2 and any(fractions)):
        return True
    if len(numbers) > 2 or (fractions and all(fractions)):
        raise BadInput(
            f"{path}, line {line} ({', '.join(cells)}) may number the columns, or be a sample",
            "give the columns names or, if it is a sample, write its 0 as 0.0",
        )
    return False


def _plain(cell: str) -> str:
    return cell.strip().replace("\N{MINUS SIGN}", "-")


def _count_numbers(cells: list[str]) -> int:
    """Gaps that stand for a number count too."""
    return sum(is_number(cell) or cell.lower() in _MISSING for cell in cells)


def _is_comment(cells: list[str]) -> bool:
    """A spreadsheet's error, such as #DIV/0!, is not one."""
    first = cells[0]
    return first.startswith("#") and not re.match(r"#(N/A|[A-Z/0]+[!?]|##+$)", first)


def _without_hash(cells: list[str]) -> list[str]:
    """NumPy writes the headings as a comment."""
    if cells[0] == "#":
        return cells[1:]
    return [cells[0].removeprefix("#").strip(), *cells[1:]]

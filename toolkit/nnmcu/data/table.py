"""Text tables with one flattened sample in each row, and perhaps a header and a label column."""

import csv
import io
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnmcu.data.samples import LABEL_NAMES, Samples, are_classes, check_size, checked_samples
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph

_NUMBER = re.compile(r"[-+]?(([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[-+]?[0-9]+)?|nan|inf)", re.I)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}")
_INDEX_NAMES = {"", "id", "index", "unnamed: 0"}
_MISSING = {"na", "n/a", "#n/a", "null", "none", "?", "-"}
_SAVE_PLAINLY = "save it as CSV in UTF-8, with a plain number such as -1234.5 in every cell"

Rows = dict[int, list[str]]  # by line number


@dataclass(frozen=True)
class Table:
    path: Path
    header: list[str]  # in lower case; empty if there is none
    rows: Rows
    sample_shapes = None

    def samples(self, graph: Graph) -> Samples:
        sizes = [port.tensor.size for port in graph.inputs]
        columns = list(range(len(next(iter(self.rows.values())))))
        if self.header and self.header[0] in _INDEX_NAMES:
            columns.pop(0)
        labels, notes = None, []
        if any(map(_NUMBER.fullmatch, self.header)):
            notes.append(f"The first row of {self.path.name} is taken to name the columns.")
        if len(columns) == sum(sizes) + 1:
            label = self._label_column(columns, graph)
            columns.remove(label)
            labels = self._classes(label)
            use = "holds no class numbers, so it is not used" if labels is None else "is the label"
            notes.append(f"Column {label + 1} of {self.path.name} {use}.")
        elif named := [n for n in self._named_labels(columns) if self.header[n] != "y"]:
            columns.remove(named[0])  # a label must not stand in for a missing value
        arrays = self._inputs(columns, sizes)
        return replace(checked_samples(self.path, graph, arrays, labels), notes=tuple(notes))

    def _inputs(self, columns: list[int], sizes: list[int]) -> list[Array]:
        if len(columns) == sum(sizes):
            return np.split(self._numbers(columns), np.cumsum(sizes)[:-1], axis=1)
        if sizes == [len(columns) * len(self.rows)]:  # one sample, with a row for each step
            return [self._numbers(columns)]
        hint = "give each sample one row: every input in turn, flattened, and perhaps a label"
        raise BadInput(
            f"{self.path} has {len(columns)} columns of values, but a sample has {sum(sizes)}",
            f"the table looks transposed: {hint}" if len(self.rows) == sum(sizes) else hint,
        )

    def _named_labels(self, columns: list[int]) -> list[int]:
        return [n for n in columns if self.header and self.header[n] in LABEL_NAMES]

    def _label_column(self, columns: list[int], graph: Graph) -> int:
        """The one that the header names, or else the one end that holds words or classes."""
        count = max(2, *(port.tensor.size for port in graph.outputs))

        def suits(column: int) -> bool:
            if (classes := self._classes(column)) is not None:
                return bool(classes.max() <= count)
            return not any(_NUMBER.fullmatch(row[column]) for row in self.rows.values())

        named = self._named_labels(columns)
        found = [n for n in named if self.header[n] != "y"] or named
        found = found or list(filter(suits, (columns[0], columns[-1])))
        if len(found) != 1:
            raise BadInput(
                f"{self.path} has one column more than the model's {len(columns) - 1} input "
                "values, and it is not clear which one holds the labels",
                hint="add a header row that names that column `label`, or remove the column",
            )
        return found[0]

    def _classes(self, column: int) -> Array | None:
        if not any(_NUMBER.fullmatch(row[column]) for row in self.rows.values()):
            return None
        values = self._numbers([column])[:, 0]
        return values if are_classes(values) else None

    def _numbers(self, columns: list[int]) -> Array:
        values = np.empty((len(self.rows), len(columns)))
        for sample, (line, row) in enumerate(self.rows.items()):
            for column in columns:
                if not _NUMBER.fullmatch(row[column]):
                    raise BadInput(
                        f"{self.path}, line {line}, column {column + 1}: "
                        f"{row[column][:40]!r} is not a number",
                        _SAVE_PLAINLY,
                    )
            values[sample] = [float(row[column].replace(",", ".")) for column in columns]
        return values


def read_table(path: Path) -> Table:
    check_size(path, 16 * path.stat().st_size)  # a cell takes that much more room than its text
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\N{MINUS SIGN}", "-")
    try:
        rows = _split(text)
    except csv.Error as error:
        raise BadInput(f"{path} is not a CSV file: {error}", _SAVE_PLAINLY) from None
    first = next((line for line, row in rows.items() if _is_data(row)), None)
    if first is None:
        raise BadInput(f"{path} holds no rows of numbers", _SAVE_PLAINLY)
    above = [row for line, row in rows.items() if line < first]
    rows = {line: row for line, row in rows.items() if line >= first and not _is_comment(row)}
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    for line, row in rows.items():
        if len(row) != width:
            raise BadInput(
                f"{path}, line {line} has {len(row)} values, but other lines have {width}",
                hint="give every sample one full row",
            )
    _check_commas(path, rows)
    header = next((row for row in reversed(above) if len(row) == width), [])
    return Table(path, [name.lower().lstrip("# ") for name in header], rows)


def _split(text: str) -> Rows:
    """The cells, less empty rows and empty ends of rows. The last line shows the delimiter."""
    lines = [line for line in text.splitlines() if re.match(r"[^#]*[0-9]", line)] or [""]
    delimiter = next((mark for mark in "\t;|," if mark in lines[-1]), " ")
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[reader.line_num] = cells
    return rows


def _is_data(row: list[str]) -> bool:
    """Whether it is mostly numbers or gaps, and not the numbers that pandas names columns by."""
    numbers = [cell for cell in row if _NUMBER.fullmatch(cell) or cell.lower() in _MISSING]
    counts_columns = len(numbers) > 2 and numbers == [str(n) for n in range(len(numbers))]
    return 2 * len(numbers) >= len(row) and not counts_columns and not _is_comment(row)


def _is_comment(row: list[str]) -> bool:
    """A spreadsheet's error, such as #DIV/0!, is not one."""
    return bool(re.match(r"#($|[^A-Z])", row[0]))


def _check_commas(path: Path, rows: Rows) -> None:
    """A comma within a number is a decimal mark, unless it might be there to group thousands."""
    commas = [(n, c) for n, row in rows.items() for c in row if "," in c and _NUMBER.fullmatch(c)]
    points = (cell for row in rows.values() for cell in row if "." in cell)
    grouped = all(_MAYBE_THOUSANDS.fullmatch(cell) for _, cell in commas)
    if commas and (grouped or any(map(_NUMBER.fullmatch, points))):
        line, cell = commas[0]
        raise BadInput(
            f"{path}, line {line}: the comma in {cell!r} may mark decimals or thousands",
            _SAVE_PLAINLY,
        )

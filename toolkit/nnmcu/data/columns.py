"""Which columns of a table hold the features, the label and the time.

A column gets a role from an option, from the name of one of the model's inputs, or from a heading
that states the role. Every other column is a feature. Nothing is dropped to make the count fit.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.data.cells import Sheet, is_number
from nnmcu.data.clock import find_clock, times_of
from nnmcu.data.labels import NoSuchLabel, class_counts, class_number
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Graph
from nnmcu.options import NO_LABEL, Reading
from nnmcu.text import some

_LABEL = ("label", "labels")
_PERHAPS_LABEL = ("class", "target")  # which may also be a ticket's class or a set point
_ROW_NUMBER = ("", "id", "index", "unnamed: 0")
_TIME = re.compile(r"(time|timestamp|time stamp|date|datetime)([ _-]?(s|sec|ms|us|ns|utc))?")
_HOW = "name them with --features A,B,C (or FIRST:LAST) and --label D, by heading or by number"


@dataclass(frozen=True)
class Roles:
    """The numbers of a table's columns, counted from 0."""

    features: list[int]  # in the order of the model's inputs and of their values
    label: int | None
    time: int | None


def find_roles(sheet: Sheet, graph: Graph, reading: Reading) -> Roles:
    keys = [_key(heading) for heading in sheet.headings] or [str(n) for n in range(sheet.width)]
    features = None
    if reading.features:
        features = [n for name in reading.features for n in _named_columns(sheet, name)]
    elif sheet.headings:
        features = _by_input_names(sheet, graph)
    free = [n for n in range(sheet.width) if n not in (features or ())]

    label = _label_column(sheet, graph, reading, free)
    if label is not None and label in (features or ()):
        raise refusal(sheet, f"{sheet.title(label)} is both a feature and the label")
    free = [n for n in free if n != label]
    aside = []
    if free[:1] == [0] and keys[0] in _ROW_NUMBER and _counts_rows(sheet):
        aside.append(free.pop(0))
    times = [n for n in free if _TIME.fullmatch(keys[n])]
    time = times[-1] if times else None  # the finer, where a date comes before it
    if features is not None:
        return Roles(features, label, time)

    for column in times:
        if not _runs_forward(sheet, column):
            raise refusal(sheet, f"{sheet.title(column)} goes up and down, so it may be a feature")
    aside += times
    free = [n for n in free if n not in times]
    label_is_certain = reading.label is not None or (label is not None and keys[label] in _LABEL)
    doubtful = [n for n in (*aside, label) if n is not None and keys[n] not in ("", "unnamed: 0")]
    if doubtful and not label_is_certain and free and _holds_classes(sheet, free[-1], graph):
        raise refusal(
            sheet,
            f"{sheet.title(free[-1])} may be a feature, or the label if"
            f" {sheet.title(doubtful[0])} is one",
        )
    names_columns = any(key and not key.isdecimal() for key in (keys[n] for n in free))
    if len(graph.inputs) > 1 and names_columns:
        inputs = some([port.name for port in graph.inputs])
        raise refusal(sheet, f"the headings do not say which columns go to the inputs {inputs}")
    if late := _out_of_order([keys[n] for n in free]):
        raise refusal(sheet, f"{late!r} is out of order, and the model's order may be another")
    return Roles(free, label, time)


def refusal(sheet: Sheet, cause: str, hint: str = _HOW) -> BadInput:
    """An error that also lists the columns."""
    columns = f"{sheet.width} columns with no headings"
    if sheet.headings:
        listed = [repr(heading) for heading in sheet.headings]
        shown = listed if len(listed) <= 16 else [*listed[:8], "...", *listed[-4:]]
        columns = f"the columns {', '.join(shown)}"
    return BadInput(f"{sheet.path} has {columns}: {cause}", hint)


def check_same_order(first: Sequence[str], second: Sequence[str], source: object) -> None:
    """Two tables of one model must not feed the same heading to different places."""
    places = {_key(heading): number for number, heading in enumerate(first)}
    if len(places) == len(first) and any(
        places.get(_key(heading), number) != number for number, heading in enumerate(second)
    ):
        raise BadInput(
            f"{source} has the features {some(second)}, and another table has {some(first)}",
            "give the model's order with --features",
        )


def _key(name: str) -> str:
    """A heading or an input's name, without its case, its unit or what TensorFlow adds to it."""
    name = re.sub(r"\s*[(\[][^0-9]*[)\]]$", "", name.strip())
    name = re.sub(r"^serving_default_(.*):\d+$", r"\1", name)
    return " ".join(name.casefold().split())


def _named_columns(sheet: Sheet, name: str) -> list[int]:
    """The columns that an item of --features names: one, or a range."""
    if (column := _named_column(sheet, name)) is not None:
        return [column]
    first, last = (_named_column(sheet, each) for each in name.partition(":")[::2])
    if ":" not in name or first is None or last is None or first > last:
        raise refusal(sheet, f"{name!r} is none of them")
    return list(range(first, last + 1))


def _named_column(sheet: Sheet, name: str) -> int | None:
    """By its exact heading, by one much like it, or by its number from 1."""
    if name.isdecimal():
        if name in sheet.headings and sheet.headings.index(name) != int(name) - 1:
            return sheet.headings.index(name)
        return int(name) - 1 if 1 <= int(name) <= sheet.width else None
    found = [n for n, heading in enumerate(sheet.headings) if heading == name]
    found = found or [n for n, heading in enumerate(sheet.headings) if _key(heading) == _key(name)]
    if len(found) > 1:
        raise refusal(sheet, f"several are headed {name!r}", "name the one by its number")
    return found[0] if found and name else None


def _by_input_names(sheet: Sheet, graph: Graph) -> list[int] | None:
    """The features, if every input has columns that are headed with its name.

    An input of several values has headings such as `gyro_x` or `gyro0`.
    """
    names = [_key(port.name) for port in graph.inputs]
    keys = [_key(heading) for heading in sheet.headings]
    if len(names) == 1 and graph.inputs[0].tensor.size > 1:
        return None
    features = []
    for port, name in zip(graph.inputs, names, strict=True):
        columns = [n for n, key in enumerate(keys) if key == name]
        if not columns and port.tensor.size > 1:
            part = re.compile(re.escape(name) + r"([ _.\[-].*|[0-9]+|[xyz])")
            columns = [n for n, key in enumerate(keys) if part.fullmatch(key) and key not in names]
        if not columns:
            return None
        if len(columns) not in (port.tensor.size, *port.tensor.shape):
            raise refusal(
                sheet,
                f"{len(columns)} go by the name of the input {port.name!r},"
                f" whose shape is {port.tensor.shape}",
            )
        features += columns
    return features if len(set(features)) == len(features) else None


def _label_column(sheet: Sheet, graph: Graph, reading: Reading, free: list[int]) -> int | None:
    if reading.label not in (None, NO_LABEL):
        column = _named_column(sheet, reading.label or "")
        if column is None:
            error = refusal(sheet, f"none is the label {reading.label!r}")
            raise NoSuchLabel(error.message, error.hint)
        return column
    keys = {n: _key(sheet.headings[n]) for n in free if sheet.headings}
    found = [n for n, key in keys.items() if key in _LABEL]
    if not found:
        found = [n for n, key in keys.items() if key in _PERHAPS_LABEL]
        for column in found:
            if not (_holds_classes(sheet, column, graph) or _holds_words(sheet, column)):
                if reading.features:
                    return None
                raise refusal(
                    sheet, f"{sheet.title(column)} may be a feature, or what the model predicts"
                )
    if len(found) > 1:
        raise refusal(
            sheet, f"both {sheet.title(found[0])} and {sheet.title(found[1])} may be the label"
        )
    return found[0] if found else None


def _holds_classes(sheet: Sheet, column: int, graph: Graph) -> bool:
    """Whether its first rows hold only class numbers that the model has, from 0 or from 1."""
    most = max(class_counts(graph), default=1 << 31)
    numbers = map(class_number, sheet.column(column))
    return all(number is not None and number <= most for number in numbers)


def _holds_words(sheet: Sheet, column: int) -> bool:
    return not any(map(is_number, sheet.column(column)))


def _counts_rows(sheet: Sheet) -> bool:
    """Whether the first column has no heading, or gives each row a whole number of its own."""
    cells = sheet.column(0)
    distinct = all(map(str.isdecimal, cells)) and len(set(cells)) == len(cells)
    return _key(sheet.headings[0]) in ("", "unnamed: 0") or distinct or _holds_words(sheet, 0)


def _runs_forward(sheet: Sheet, column: int) -> bool:
    """A column of durations may be headed `time` too, but it goes up and down."""
    cells = sheet.column(column)
    clock = find_clock(cells)
    if clock is None or _holds_words(sheet, column):
        return True
    return bool(np.sum(np.diff(times_of(clock, cells)) < 0) <= len(cells) // 4)


def _out_of_order(keys: Sequence[str]) -> str | None:
    """The first heading that comes after a later one of its series, as `ay` does after `az`."""
    latest: dict[tuple[str, bool], int] = {}
    for key in keys:
        if match := re.fullmatch(r"(.*?)([0-9]{1,9}|[xyz])", key):
            stem, end = match.groups()
            series, place = (stem, end.isdecimal()), int(end) if end.isdecimal() else ord(end)
            if place < latest.get(series, 0):
                return key
            latest[series] = place
    return None

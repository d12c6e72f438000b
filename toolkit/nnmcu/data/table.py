"""Text tables, with a row for each sample or, in a sensor's log, for each step of time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np

from nnmcu.data.cells import Contents, Sheet, open_sheet, read_contents
from nnmcu.data.clock import rows_after_gaps, runs_backwards
from nnmcu.data.columns import Roles, check_same_order, find_roles, refusal
from nnmcu.data.folders import Files
from nnmcu.data.labels import Words
from nnmcu.data.recordings import DataFile, Layout, Recording, Recordings, windows
from nnmcu.data.samples import Samples, check_size, long_axes, reading_errors, real_values
from nnmcu.errors import BadInput
from nnmcu.ir.graph import INT32, Array, Graph, Port
from nnmcu.ops import takes_missing_values
from nnmcu.options import NO_LABEL
from nnmcu.text import some


@dataclass(frozen=True)
class Tables(DataFile):
    """One table, or a folder of tables with the same columns."""

    files: Files

    options = ("features", "label", "window", "hop")

    @reading_errors()
    def samples(self, graph: Graph) -> Samples:
        sheet = open_sheet(self.files.paths[0])
        roles = find_roles(sheet, graph, self.reading)
        columns = len(roles.features)
        layouts = _layouts(graph, columns)
        if layouts is None:
            raise _misfit(sheet, graph, roles)
        steps = layouts[0].steps
        if layouts[0].before > steps and not self.reading.window:  # more channels than steps
            raise _misfit(sheet, graph, roles, steps)
        found = self._read(graph, layouts, in_time=steps > 1)

        # Only the model's shape or the user can say that rows are steps, rather than samples that
        # lack some columns.
        shape = long_axes(graph.inputs[0].tensor.shape)
        is_log = steps == 1 or (len(shape) > 1 and shape[0] == steps and columns > 1)
        is_one_sample = len(shape) > 1 or columns == 1
        is_one_sample = is_one_sample and all(len(each) == steps for each in found.recordings)
        if not (is_log or is_one_sample or self.reading.hop or self.reading.window):
            raise _misfit(sheet, graph, roles, steps)
        return windows(found, graph, layouts, self.reading.hop or steps, self.reading)

    def recordings(self, graph: Graph, axis: int, hop: int) -> Recordings:
        """A row holds one step or, for an input whose steps are single values, several."""
        sheet = open_sheet(self.files.paths[0])
        columns = len(find_roles(sheet, graph, self.reading).features)
        layouts = [Layout.along(port, axis) for port in graph.inputs]
        width = sum(layout.width for layout in layouts)
        steps = columns // width
        is_flat = len(layouts) == 1 and layouts[0].width == 1 and layouts[0].steps % columns == 0
        if columns % width or not (steps in (1, hop, layouts[0].steps) or is_flat):
            cause = f"{columns} of them would be features, but a step of the stream has {width}"
            raise refusal(sheet, cause)
        rows = [Layout(1, 1, layout.width * steps) for layout in layouts]
        found = self._read(graph, rows, in_time=True)
        recordings = [_by_step(each, layouts, steps) for each in found.recordings]
        if steps == layouts[0].steps != hop:  # each row is a clip
            recordings = [
                _part(each, start, start + steps)
                for each in recordings
                for start in range(0, len(each), steps)
            ]
        return replace(found, recordings=recordings, labels_each_hop=steps == hop > 1)

    def _read(self, graph: Graph, layouts: Sequence[Layout], in_time: bool) -> Recordings:
        """`in_time` says that the order of the rows matters, so that a gap ends a recording."""
        first = open_sheet(self.files.paths[0])
        first_roles = find_roles(first, graph, self.reading)
        headings = _headings(first, first_roles)
        labelled = first_roles.label is not None and self.reading.label != NO_LABEL
        by_folder = None if labelled else self.files.labels(self.reading)
        ends = np.cumsum([layout.width for layout in layouts])
        precise = any(port.tensor.dtype == INT32 for port in graph.inputs)
        gaps = any(takes_missing_values(graph, port.tensor) for port in graph.inputs)

        recordings: list[Recording] = []
        words: dict[str, int] = {}
        size_bytes = 0
        for number, path in enumerate(self.files.paths):
            sheet = open_sheet(path) if number else first
            roles = find_roles(sheet, graph, self.reading)
            if len(roles.features) != ends[-1] or (labelled and roles.label is None):
                raise refusal(sheet, f"they differ from those of {first.path}")
            check_same_order(headings, _headings(sheet, roles), sheet.path)
            label, time = roles.label if labelled else None, roles.time if in_time else None
            contents = read_contents(
                sheet, roles.features, label, time, words, precise=precise, gaps=gaps
            )
            size_bytes += contents.values.nbytes
            check_size(self.files.root, size_bytes)
            place = partial(_place, self.files.name(number), contents.lines)
            parts = zip(graph.inputs, np.split(contents.values, ends[:-1], axis=1), strict=True)
            inputs = [real_values(graph, port, values, place) for port, values in parts]
            whole = Recording(inputs, place, by_folder[1][number] if by_folder else contents.labels)
            recordings += [_part(whole, *span) for span in pairwise(_breaks(sheet, contents))]

        notes = [*self.files.notes, *first.notes, *_remarks(first, first_roles, labelled)]
        if pauses := len(recordings) - len(self.files.paths):
            notes.append(
                f"No sample spans the {pauses} gaps in the time of {self.files.root.name}."
            )
        if time is not None and contents.pauses is None:
            notes.append(f"The times in {sheet.title(time)} cannot be read, so gaps go unnoticed.")
        labels = by_folder[0] if by_folder else None
        if labelled and (label := first_roles.label) is not None:
            labels = Words(f"{first.title(label)} of {self.files.root.name}", list(words))
        return Recordings(self.files.root, recordings, labels, tuple(notes), headings=headings)


def _layouts(graph: Graph, columns: int) -> list[Layout] | None:
    """How rows with that many features fill the inputs, if they can."""
    sizes = [port.tensor.size for port in graph.inputs]
    if not columns or sum(sizes) % columns:
        return None
    steps = sum(sizes) // columns
    layouts = [_layout(port, steps) for port in graph.inputs]
    return None if None in layouts else [each for each in layouts if each]


def _layout(port: Port, steps: int) -> Layout | None:
    """Time is the first axis of that length. A flat input holds its steps one after another."""
    shape, size = port.tensor.shape, port.tensor.size
    if steps > 1 and steps in shape:
        return Layout.along(port, shape.index(steps))
    leading = [math.prod(shape[:axis]) for axis in range(len(shape) + 1)]
    if steps in leading or (len(long_axes(shape)) == 1 and size % steps == 0):
        return Layout(1, steps, size // steps)
    return None


def _misfit(sheet: Sheet, graph: Graph, roles: Roles, steps: int | None = None) -> BadInput:
    columns = len(roles.features)
    size = sum(port.tensor.size for port in graph.inputs)
    cause = f"{columns} of them would be features, but a sample has {size} values"
    error = refusal(sheet, cause)
    if len(sheet.top) == size > columns and not sheet.headings:
        error.hint = f"the table looks transposed: give each sample one row, or {error.hint}"
    elif steps:
        error.hint = f"if each row is one step of time, give --window {steps}; if not, {error.hint}"
    elif columns == size + 1 and roles.label is None:
        last = sheet.headings[-1] if sheet.headings else sheet.width
        error.hint += f"; if the last column is the label, --label {last} is enough"
    if sheet.delimiter == "," and not sheet.headings and size < columns <= 2 * size + 1:
        error.hint += "; if the commas mark decimals, write 1.5 for 1,5"
    return error


def _breaks(sheet: Sheet, contents: Contents) -> list[int]:
    """The rows at which recordings start, and the end. Time pauses or jumps back between two."""
    if contents.pauses is None:
        return [0, len(contents.lines)]
    if runs_backwards(contents.pauses):
        raise BadInput(f"the time runs backwards in {sheet.path}", "put the oldest row first")
    return [0, *rows_after_gaps(contents.pauses), len(contents.lines)]


def _part(whole: Recording, start: int, stop: int) -> Recording:
    labels, place = whole.labels, whole.place
    if isinstance(labels, np.ndarray):
        labels = labels[start:stop]
    inputs = [values[start:stop] for values in whole.inputs]
    return Recording(inputs, lambda step: place(start + step), labels)


def _by_step(rows: Recording, layouts: Sequence[Layout], steps: int) -> Recording:
    """A recording whose rows hold several steps each, with a row for each step."""
    labels, place = rows.labels, rows.place
    if isinstance(labels, np.ndarray):
        labels = np.repeat(labels, steps)
    inputs = [
        values.reshape(-1, layout.before, steps, layout.after)
        .swapaxes(1, 2)
        .reshape(-1, layout.width)
        for values, layout in zip(rows.inputs, layouts, strict=True)
    ]
    return Recording(inputs, lambda step: place(step // steps), labels)


def _headings(sheet: Sheet, roles: Roles) -> tuple[str, ...]:
    return tuple(sheet.headings[n] for n in roles.features) if sheet.headings else ()


def _remarks(sheet: Sheet, roles: Roles, labelled: bool) -> Iterator[str]:
    """What each column was taken for, unless they have no names and all are the features."""
    if not sheet.headings and roles.features == list(range(sheet.width)):
        return
    names = [heading or "the first column" for heading in sheet.headings]
    names = names or [f"column {n + 1}" for n in range(sheet.width)]
    label = roles.label if labelled else None
    parts = [f"the features are {some([names[n] for n in roles.features])}"]
    if label is not None:
        parts.append(f"the class is in {names[label]}")
    if others := sorted(set(range(sheet.width)) - {*roles.features, label}):
        parts.append(f"the model does not get {some([names[n] for n in others])}")
    yield f"In {sheet.path.name}, {'; '.join(parts)}."


def _place(name: str, lines: Array, row: int) -> str:
    return f"{name}, line {lines[row]}"

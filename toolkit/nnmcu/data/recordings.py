"""Recordings of any length, and their cutting into the windows or the hops that a model takes.

Windows and hops are views of their recording, so overlap costs no memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from nnmcu.data.labels import Words, with_labels
from nnmcu.data.samples import Encoding, Names, Samples, check_size, reading_errors
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph, Port, Shape
from nnmcu.options import Reading


@dataclass(frozen=True)
class Layout:
    """An input seen as [before, steps, after], where the middle axis is time."""

    before: int
    steps: int
    after: int

    @classmethod
    def along(cls, port: Port, axis: int) -> "Layout":
        shape = port.tensor.shape
        return cls(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))

    @property
    def width(self) -> int:
        """The number of values in one step."""
        return self.before * self.after


@dataclass(frozen=True)
class Recording:
    """An unbroken run of steps. Each input is an array of [steps, values of one step]."""

    inputs: Sequence[Array]
    place: Callable[[int], str]  # names where a step is, such as "log.csv, line 66"
    labels: Array | int | None = None  # positions among the words: each step's, or one for all

    def __len__(self) -> int:
        return len(self.inputs[0])


@dataclass(frozen=True)
class Recordings:
    """All the recordings of a file or a folder, with what they share."""

    source: object  # names them in errors
    recordings: Sequence[Recording]
    labels: Words | None = None
    notes: tuple[str, ...] = ()
    sample_rate: float | None = None
    encodings: tuple[Encoding | None, ...] = ()
    headings: tuple[str, ...] = ()
    labels_each_hop: bool = False  # whether the labels are those of a stream's hops already


@dataclass(frozen=True)
class DataFile:
    """Data that has been opened, but not yet held against a model."""

    options: ClassVar[tuple[str, ...]]  # the fields of `Reading` that apply to it
    reading: Reading = field(kw_only=True)

    @property
    def sample_shapes(self) -> list[Shape | None] | None:
        """The shape of one sample of each input, if the file records shapes."""
        return None

    def samples(self, graph: Graph) -> Samples:
        """The contents, as inputs of the imported graph. Raises BadInput if they do not suit."""
        raise NotImplementedError

    def recordings(self, graph: Graph, axis: int, hop: int) -> Recordings:
        """The contents as recordings along that axis of each input, for a stream of such hops."""
        raise NotImplementedError

    @reading_errors()
    def hops(self, graph: Graph, axis: int, hop: int) -> tuple[Samples, Array]:
        """The recordings, one after another, as consecutive hops for a graph that takes windows.

        Also gives the positions of the hops whose window lies wholly within one recording.
        """
        found = self.recordings(graph, axis, hop)
        layouts = [Layout.along(port, axis) for port in graph.inputs]
        window = layouts[0].steps
        # A clip of one window is judged on its last hop, which must therefore end with it.
        clips = [
            padded(each, -window % hop, 0) if len(each) == window else each
            for each in found.recordings
        ]
        shapes = [(*p.tensor.shape[:axis], hop, *p.tensor.shape[axis + 1 :]) for p in graph.inputs]
        layouts = [replace(layout, steps=hop) for layout in layouts]
        label_steps = 1 if found.labels_each_hop else window
        samples = cut(replace(found, recordings=clips), layouts, shapes, hop, label_steps)
        samples = replace(samples, is_whole=all(len(each) % hop == 0 for each in found.recordings))
        counts = [len(each) // hop for each in clips]
        steps_so_far = np.concatenate([np.arange(1, count + 1) * hop for count in counts])
        samples = with_labels(samples, found.labels, graph, self.reading.classes)
        return samples, np.flatnonzero(steps_so_far >= window)


def windows(
    found: Recordings, graph: Graph, layouts: Sequence[Layout], hop: int, reading: Reading
) -> Samples:
    """The recordings as samples of the graph, which start `hop` steps apart."""
    steps = layouts[0].steps
    if reading.window not in (None, steps):
        raise BadInput(
            f"--window is {reading.window}, but the model takes {steps} steps of {found.source}",
            "leave it out; --input-shape sets a length that the model leaves open",
        )
    samples = cut(found, layouts, [port.tensor.shape for port in graph.inputs], hop, steps)
    return with_labels(samples, found.labels, graph, reading.classes)


def cut(
    found: Recordings,
    layouts: Sequence[Layout],
    shapes: Sequence[Shape],
    hop: int,
    label_steps: int,
) -> Samples:
    """Pieces of each recording, each labelled as most of the `label_steps` up to its end are."""
    steps = layouts[0].steps
    kept = [each for each in found.recordings if len(each) >= steps]
    if not kept:
        longest = max(map(len, found.recordings))
        raise BadInput(
            f"{found.source} has at most {longest} steps in a row, and a sample takes {steps}",
            "give longer recordings",
        )
    counts = [(len(each) - steps) // hop + 1 for each in kept]
    inputs = []
    for number, (layout, shape) in enumerate(zip(layouts, shapes, strict=True)):
        pieces = [_pieces(each.inputs[number], layout, hop).reshape(-1, *shape) for each in kept]
        if len(pieces) > 1:
            check_size(found.source, sum(each.nbytes for each in pieces))
        inputs.append(pieces[0] if len(pieces) == 1 else np.concatenate(pieces))

    labels = None
    if found.labels is not None:
        labels = np.concatenate([_commonest(each, steps, hop, label_steps) for each in kept])
    firsts, places = np.cumsum([0, *counts]), [each.place for each in kept]

    def describe(sample: int) -> str:
        number = int(np.searchsorted(firsts, sample, "right")) - 1
        return places[number](int(sample - firsts[number]) * hop)

    notes = found.notes
    covered = sum((count - 1) * hop + steps for count in counts)
    if left := sum(map(len, found.recordings)) - covered:
        notes += (f"{left:,} steps at the ends of recordings fill no sample, and are left out.",)
    names = Names(describe, range(sum(counts)))
    return Samples(
        inputs,
        labels,
        notes,
        names=names,
        sample_rate=found.sample_rate,
        encodings=found.encodings,
        headings=found.headings,
        is_whole=not left,
    )


def padded(recording: Recording, before: int, after: int) -> Recording:
    """The recording with steps of zero at its ends."""
    if not (before or after):
        return recording
    labels, place = recording.labels, recording.place
    if isinstance(labels, np.ndarray):
        labels = np.pad(labels, (before, after), "edge")
    inputs = [np.pad(values, [(before, after), (0, 0)]) for values in recording.inputs]
    return Recording(inputs, lambda step: place(max(step - before, 0)), labels)


def _pieces(values: Array, layout: Layout, hop: int) -> Array:
    """From [steps, width] to [pieces, before, steps, after]."""
    by_step = values.reshape(len(values), layout.before, layout.after)
    return sliding_window_view(by_step, layout.steps, axis=0)[::hop].transpose(0, 1, 3, 2)


def _commonest(recording: Recording, piece_steps: int, hop: int, steps: int) -> Array:
    """The commonest label of the `steps` that end each piece. In a tie, the last step's wins."""
    labels = recording.labels
    if not isinstance(labels, np.ndarray):
        return np.full((len(recording) - piece_steps) // hop + 1, labels)
    if steps == 1:
        return labels[piece_steps - 1 :: hop]
    ends = np.arange(piece_steps, len(labels) + 1, hop)
    result: Array = labels[ends - 1]
    starts = np.maximum(ends - steps, 0)
    changes = np.flatnonzero(labels[1:] != labels[:-1]) + 1
    mixed = np.searchsorted(changes, ends) > np.searchsorted(changes, starts, "right")
    for sample in np.flatnonzero(mixed):
        found, counts = np.unique(labels[starts[sample] : ends[sample]], return_counts=True)
        if counts[found == result[sample]][0] < counts.max():
            result[sample] = found[counts.argmax()]
    return result

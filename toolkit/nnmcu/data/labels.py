"""From the labels as a file holds them, numbers or names, to the model's class numbers."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.data.samples import Samples
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, Array, Graph
from nnmcu.settings import suggest
from nnmcu.text import some

NOT_JUDGED = "Accuracy is not judged"  # starts the notes that say so


@dataclass(frozen=True)
class Words:
    """The distinct labels of some data, as they are written there."""

    source: str  # what holds them, such as "the column 'activity' of log.csv"
    words: Sequence[str]


class UnclearLabels(BadInput):
    """Subfolders that may not be classes. That is no fault in a folder that only calibrates."""


class NoSuchLabel(BadInput):
    """`--label` names what a file lacks. That is no fault in a file that only calibrates."""


def class_counts(graph: Graph) -> set[int]:
    """For each output of scores, how many classes it would tell apart. A lone score tells two."""
    tensors = [port.tensor for port in graph.outputs]
    return {max(each.size, 2) for each in tensors if each.quant or each.dtype == FLOAT32}


def check_classes(graph: Graph, classes: Sequence[str]) -> None:
    counts = class_counts(graph)
    returns_labels = any(p.tensor.dtype != FLOAT32 and not p.tensor.quant for p in graph.outputs)
    if len(classes) not in counts and not returns_labels:
        raise BadInput(
            f"--classes has {len(classes)} names, but the model tells"
            f" {' or '.join(map(str, sorted(counts)))} classes apart",
            "name every class, in the order of the model's outputs",
        )


def class_number(word: str) -> int | None:
    value = _number(word)
    return int(value) if value is not None and value.is_integer() and 0 <= value < 1 << 31 else None


def with_labels(
    samples: Samples, labels: Words | None, graph: Graph, classes: Sequence[str] | None
) -> Samples:
    """The samples, whose `labels` are positions among those words, with class numbers instead.

    `classes` has the user's names for the model's classes. Where the numbers cannot be known, the
    samples are left without labels, and a note says why.
    """
    samples = replace(samples, class_names=tuple(classes or ()))
    if labels is None or samples.labels is None:
        return samples
    words, source = list(labels.words), labels.source
    positions = samples.labels

    def labelled(numbers: Sequence[int | None], *notes: str) -> Samples:
        found = np.array(numbers, np.int64)[positions]
        return replace(samples, labels=found, notes=(*samples.notes, *notes))

    def unlabelled(reason: str) -> Samples:
        note = f"{NOT_JUDGED}, as {source} {reason}."
        return replace(samples, labels=None, notes=(*samples.notes, note))

    if classes:
        return labelled(_among(classes, labels))
    counts = class_counts(graph)
    numbers = [number for number in map(class_number, words) if number is not None]
    if len(numbers) == len(words):
        if min(numbers) == 1 and max(numbers) == max(counts, default=0):
            raise BadInput(
                f"{source} counts classes from 1 to {max(numbers)}, and the model counts from 0",
                f"give --classes {','.join(sorted(words, key=float))}, in the model's order, or"
                " --label none",
            )
        return labelled(numbers)
    if all(_number(word) is not None for word in words):
        return unlabelled("holds numbers that are no class numbers")
    _check_names(labels)
    names = sorted(words)
    if counts and len(names) not in counts:
        return unlabelled(
            f"has {len(names)} class names ({some(names)}), which is not as many as the model has"
            " classes; give --classes with all of those, in the model's order"
        )
    note = f"The classes are numbered in the order of their names: {some(names)}."
    return replace(labelled([names.index(word) for word in words], note), class_names=tuple(names))


def array_labels(source: str, labels: Array, count: int) -> tuple[Words, Array]:
    """The words and each sample's position among them, from numbers, one-hot rows or names."""
    hint = "give each sample one class number from 0, one one-hot row or one class name"
    if labels.dtype.kind not in "biufU":
        raise BadInput(f"the labels are {labels.dtype} values, not numbers or text", hint)
    if not labels.size or count not in (1, labels.size, *labels.shape[:1]):
        raise BadInput(f"there are {count} samples, but labels of the shape {labels.shape}", hint)
    if labels.dtype.kind != "U" or labels.size != count:
        if labels.dtype.kind == "U":
            raise BadInput(f"there are {count} samples, but {labels.size} class names", hint)
        rows = labels.reshape(count, -1).astype(np.float64)
        valid = ((rows >= 0) & (rows < 1 << 31) & (rows == np.floor(rows))).all(1)
        one_hot = rows.shape[1] > 1
        if one_hot:
            valid &= rows.sum(1) == 1
        if not valid.all():
            sample = int(np.argmin(valid))
            raise BadInput(f"the label of sample {sample} is {np.squeeze(rows[sample])}", hint)
        labels = np.asarray(rows.argmax(1) if one_hot else rows[:, 0], np.int64)
    words, positions = np.unique(labels.reshape(-1), return_inverse=True)
    return Words(source, [str(word) for word in words]), positions


def _among(classes: Sequence[str], labels: Words) -> list[int | None]:
    """By name or, if the labels are all class numbers and not all are names, by number."""
    known = {name: number for number, name in enumerate(classes)}
    unknown = [word for word in labels.words if word not in known]
    if not unknown:
        return [known[word] for word in labels.words]
    numbers = [class_number(word) for word in labels.words]
    are_names = any(class_number(name) is None for name in classes)
    if are_names and all(number is not None and number < len(classes) for number in numbers):
        return numbers
    raise BadInput(
        f"{labels.source} has the class {unknown[0]!r}, which is none of {some(classes)}",
        suggest(unknown[0], classes),
    )


def _check_names(labels: Words) -> None:
    """A slip among the names would count as a class, and shift the numbers of the others."""
    seen: dict[str, str] = {}
    for word in labels.words:
        letters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", word).casefold()))
        if seen.setdefault(letters or word, word) != word:
            raise BadInput(
                f"{labels.source} has both {seen[letters]!r} and {word!r}",
                "spell each class in one way or, if they are two classes, give --classes",
            )
    names = [word for word in labels.words if _number(word) is None]
    if len(names) == 1 and len(labels.words) > 2:
        raise BadInput(
            f"{labels.source} holds numbers, and also {names[0]!r}",
            "repair that label or, if it is a class's name, give --classes",
        )


def _number(word: str) -> float | None:
    try:
        return float(word.replace(",", "."))
    except ValueError:
        return None

"""The figures of a classifier or a detector: recalls, thresholds and disagreements."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.report.decisions import Decisions
from nnmcu.report.results import ClassScore, Disagreement, Score, Tradeoff

_MOST_CLASSES_SHOWN = 64  # in a confusion matrix, and with a trade-off each
_SHARES = np.linspace(0.05, 0.95, 19).round(2)


def class_name(number: int, names: Sequence[str]) -> str:
    return names[number] if 0 <= number < len(names) else str(number)


def with_labels(score: Score, decided: Decisions, labels: Array, names: Sequence[str]) -> Score:
    device = decided.device.astype(np.int64)
    count = int(max(labels.max(), device.max())) + 1
    if device.min() >= 0 and count <= _MOST_CLASSES_SHOWN:
        confusion = np.bincount(labels * count + device, minlength=count**2).reshape(count, count)
        shown = tuple(class_name(n, names) for n in range(count))
        score = replace(score, confusion=confusion.tolist(), class_names=shown)
    return replace(
        score,
        accuracy=float(np.mean(device == labels)),
        float_accuracy=float(np.mean(decided.floats == labels)),
        threshold=decided.threshold,
        classes=class_scores(device, decided.floats, labels, names),
    )


def class_scores(
    device: Array, floats: Array, labels: Array, names: Sequence[str]
) -> tuple[ClassScore, ...]:
    """One for each class that has samples."""

    def score(number: int) -> ClassScore:
        found, wanted = (each[labels == number] == number for each in (device, floats))
        return ClassScore(
            class_name(number, names),
            len(found),
            recall=float(found.mean()),
            float_recall=float(wanted.mean()),
            lost=int(np.sum(wanted & ~found)),
            gained=int(np.sum(found & ~wanted)),
        )

    return tuple(map(score, np.unique(labels).tolist()))


def tradeoffs(decided: Decisions, labels: Array, names: Sequence[str]) -> tuple[Tradeoff, ...]:
    """Of two classes, that of class 1. Of more, that of all pooled, and then each one's own."""
    if decided.device_scores is None or decided.float_scores is None:
        return ()
    device, floats = decided.device_scores, decided.float_scores
    if not decided.are_probabilities and decided.threshold is None:
        device, floats = _margins(device), _margins(floats)  # a logit by itself means nothing
    count = floats.shape[1]
    truth = labels[:, None] == np.arange(count)
    parts = [("any class", slice(None))] if count > 2 else []
    if count <= _MOST_CLASSES_SHOWN:
        numbers = range(count) if count > 2 else [1]
        parts += [(class_name(n, names), slice(n, n + 1)) for n in numbers]
    return tuple(
        _tradeoff(name, device[:, kept], floats[:, kept], truth[:, kept], decided.are_probabilities)
        for name, kept in parts
        if truth[:, kept].any() and not truth[:, kept].all()
    )


def disagreements(
    decided: Decisions, labels: Array | None, samples: Sequence[str], names: Sequence[str]
) -> tuple[Disagreement, ...]:
    return tuple(
        Disagreement(
            samples[n],
            None if labels is None else class_name(int(labels[n]), names),
            class_name(int(decided.floats[n]), names),
            class_name(int(decided.device[n]), names),
        )
        for n in np.flatnonzero(decided.device != decided.floats).tolist()
    )


def _margins(scores: Array) -> Array:
    """Each class's score, less the best of the others'."""
    ranked = np.sort(scores)
    second, top = ranked[:, -2:-1], ranked[:, -1:]
    return np.asarray(scores - np.where(scores == top, second, top))


def _tradeoff(name: str, device: Array, floats: Array, truth: Array, likely: bool) -> Tradeoff:
    thresholds = _SHARES
    if not likely:  # from where a quarter of the other samples pass to where few of its own do
        ends = np.quantile(floats[~truth], 0.75), np.quantile(floats[truth], 0.75)
        thresholds = np.linspace(min(ends), max(ends), len(_SHARES))

    def errors(scores: Array) -> list[tuple[float, ...]]:
        return [
            tuple(float(np.mean(scores[~truth] > each)) for each in thresholds),
            tuple(float(np.mean(scores[truth] <= each)) for each in thresholds),
        ]

    return Tradeoff(name, tuple(thresholds.tolist()), *errors(device), *errors(floats))

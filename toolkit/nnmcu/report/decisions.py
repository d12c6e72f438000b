"""Reading an output as decisions between classes, as firmware would."""

from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.quantize.detectors import reconstructs
from nnmcu.quantize.quantities import are_probabilities

_SURE_MARGIN = 0.2  # between the two highest probabilities
_CHANCE_DEVIATIONS = 2.5  # luck does better once in 160 times
_FAIR_DEVIATIONS = 1.65


@dataclass(frozen=True)
class Decisions:
    """Each sample's class by the device and by float.

    The scores have a column for each class. They are None if the output holds the class itself.
    """

    device: Array
    floats: Array
    device_scores: Array | None = None
    float_scores: Array | None = None
    are_probabilities: bool = False
    threshold: float | None = None  # for a lone score

    @property
    def count(self) -> int | None:
        """How many classes there are, if the output tells."""
        return None if self.float_scores is None else int(self.float_scores.shape[1])

    @property
    def sure(self) -> Array:
        """The samples that are known to be no close call in float."""
        if self.float_scores is None or not self.are_probabilities:
            return np.full(len(self.floats), self.float_scores is None)
        second, top = np.sort(self.float_scores)[:, -2:].T
        return np.asarray(top - second >= _SURE_MARGIN)

    def must_suit(self, labels: Array) -> bool:
        """Whether the labels can only be meant for this output. Others may be no classifier's."""
        if self.count is None:
            return True
        if self.threshold is not None:
            return labels.max() <= 1 and (self.are_probabilities or labels.min() < labels.max())
        return self.are_probabilities or self.count in (labels.max() + 1, labels.max())

    def has_classes_for(self, labels: Array) -> bool:
        return self.count is None or labels.max() < self.count


def read_decisions(
    device: Array, floats: Array, marks: Array, given: Array, labels: Array | None
) -> Decisions | None:
    """None for an output that decides nothing.

    `marks` are its elements that are probabilities, and `given` is the model's first input.
    """
    is_vector = marks.size in marks.shape
    device, floats = (each.reshape(len(each), -1) for each in (device, floats))
    if floats.dtype.kind != "f":
        return _by_number(device[:, 0], floats[:, 0], labels) if marks.size == 1 else None
    if marks.size == 1:
        return _by_threshold(device[:, 0], floats[:, 0], bool(marks.all()), labels)
    likely = are_probabilities(floats, marks)
    is_binary = labels is not None and labels.max() <= 1
    if is_binary and not (likely and marks.size == 2) and reconstructs(given, floats):
        rows = given.reshape(floats.shape).astype(np.float64)
        errors = [np.mean((each - rows) ** 2, 1) for each in (device, floats)]
        return _by_threshold(errors[0], errors[1], False, labels)
    if not is_vector:
        return None
    if likely and floats.min() < 0 and floats.max() <= 0:  # their logarithms
        device, floats = np.exp(device), np.exp(floats)
    return Decisions(device.argmax(1), floats.argmax(1), device, floats, likely)


def is_chance(decided: Array, labels: Array, count: int | None) -> bool:
    """Whether the decisions are no better than guesses, on enough samples to tell.

    It goes by the mean of the classes' recalls, which always giving the common class cannot raise.
    """
    present, sizes = np.unique(labels, return_counts=True)
    recall = np.mean([np.mean(decided[labels == each] == each) for each in present])
    shares = np.array([np.mean(decided == each) for each in present])
    if len(present) == 1:
        shares = np.array([1 / (count or 2)])
    chance = shares.mean()
    luck = np.sqrt(np.sum(shares * (1 - shares) / sizes)) / len(present)
    doubt = np.sqrt(np.sum(0.25 / sizes)) / len(present)
    could_be_luck = recall <= chance + _CHANCE_DEVIATIONS * luck + 1e-9
    could_be_fair = recall + _FAIR_DEVIATIONS * doubt >= (1 + chance) / 2
    return bool(could_be_luck and not could_be_fair)


def _by_number(device: Array, floats: Array, labels: Array | None) -> Decisions:
    """Outlier detectors answer -1 or 1. Labels cannot be negative, so either may be class 1."""
    if labels is None or labels.max() > 1 or floats.min() >= 0 or np.any(np.abs(floats) != 1):
        return Decisions(device, floats)
    answer = max((-1, 1), key=lambda each: np.mean((floats == each) == labels))
    return Decisions((device == answer).astype(np.int64), (floats == answer).astype(np.int64))


def _by_threshold(
    device: Array, floats: Array, is_probability: bool, labels: Array | None
) -> Decisions | None:
    """A probability decides at 0.5 and a logit at 0. Another score has no threshold of its own,
    so it gets the one that suits the labels best in float."""
    if not is_probability and (labels is None or labels.max() > 1):
        return None
    threshold = 0.5 if floats.min() >= 0 and floats.max() <= 1 else 0.0
    if not is_probability and labels is not None and labels.min() < labels.max():
        above = floats > threshold
        if above.all() or not above.any() or is_chance(above, labels, 2):
            threshold = _best_threshold(floats, labels)
    scores = [np.stack([2 * threshold - each, each], 1) for each in (device, floats)]
    classes = [(each > threshold).astype(np.int64) for each in (device, floats)]
    return Decisions(classes[0], classes[1], scores[0], scores[1], is_probability, threshold)


def _best_threshold(scores: Array, labels: Array) -> float:
    """Halfway between the two scores that part the classes with the fewest errors of both kinds."""
    order = np.argsort(scores, kind="stable")
    ranked, positive = scores[order], labels[order] == 1
    merit = (np.cumsum(~positive) / np.sum(~positive) - np.cumsum(positive) / np.sum(positive))[:-1]
    best = int(np.argmax(np.where(np.diff(ranked) > 0, merit, -np.inf)))
    return float(ranked[best : best + 2].mean())

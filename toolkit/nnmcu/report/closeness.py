"""The second part of the verdict: the outputs must be close to the float reference."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.choices import DEFAULT_MAX_ACCURACY_DROP, DEFAULT_MIN_SQNR_DB
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array
from nnmcu.quantize import sqnr_db, variation_db
from nnmcu.quantize.quantities import Quantity, faint_db, quantities
from nnmcu.report import classes
from nnmcu.report.decisions import Decisions, is_chance, read_decisions
from nnmcu.report.results import Check, ClassScore, Score, worst_sqnr_db

_RECALL_TIMES = 5  # a class's recall may fall this many times as far as the accuracy
_LUCKY_DEVIATIONS = 1.5  # of a count of close calls, which rounding tips either way
_FEWEST_BEYOND_RANGE = 3  # samples, for them to be judged by themselves
_CLEARLY_WORSE_DB = 6.0
_CHECK_THE_DATA = (
    "the data is not what the model was trained on. Check its scaling and type (--pixel-range,"
    " --bin-type), its columns (--features, --label) and the order of its classes (--classes)"
)


@dataclass(frozen=True)
class Limits:
    """How far from float the outputs may be."""

    min_sqnr_db: float = DEFAULT_MIN_SQNR_DB
    max_accuracy_drop: float = DEFAULT_MAX_ACCURACY_DROP  # in points

    def __post_init__(self) -> None:
        if not math.isfinite(self.min_sqnr_db):
            raise BadInput(
                f"the least SQNR cannot be {self.min_sqnr_db}", "give decibels, such as 20"
            )
        if not 0 <= self.max_accuracy_drop <= 100:
            raise BadInput(
                f"accuracy cannot fall by {self.max_accuracy_drop} points", "give from 0 to 100"
            )

    @property
    def wrong_share(self) -> float:
        """Of labels, as many may differ as the SQNR allows in amplitude: 10% at 20 dB."""
        return float(10 ** (-max(self.min_sqnr_db, 0) / 20))

    @property
    def accuracy_share(self) -> float:
        return min(self.max_accuracy_drop / 100, self.wrong_share)

    @property
    def recall_share(self) -> float:
        return _RECALL_TIMES * self.max_accuracy_drop / 100


@dataclass(frozen=True)
class Output:
    """One output's real values, with the samples first."""

    name: str
    device: Array
    floats: Array
    marks: Array  # which elements of a sample are probabilities
    is_state: bool = False  # it is fed back, so it decides nothing and has no quantities


@dataclass(frozen=True)
class Evidence:
    """The outputs for some samples, and all that is known of those samples."""

    outputs: Sequence[Output]
    given: Array  # the first input
    labels: Array | None
    sample_names: Sequence[str]
    class_names: Sequence[str]
    beyond_range: Array  # for each sample, whether an input is cut short


@dataclass(frozen=True)
class Findings:
    """The outputs' figures, and the checks that follow from them."""

    scores: tuple[Score, ...]
    closeness: Check
    data: Check | None  # only if the labels show that the data does not suit the model


def examine(evidence: Evidence, limits: Limits) -> Findings:
    """Labels are held against the output that predicts them best in float."""
    labels, names = evidence.labels, evidence.class_names
    read = [_decisions(output, evidence) for output in evidence.outputs]
    labelled = _labelled(read, labels)
    scores, failures = [], []
    for output, decided in zip(evidence.outputs, read, strict=True):
        score, own_labels = _score(output), labels if decided is labelled else None
        if decided and own_labels is not None:
            score = classes.with_labels(score, decided, own_labels, names)
            if decided.threshold is None:  # the columns are classes, and so one quantity
                score = replace(score, quantities=())
            alike = [each for each in read if each and np.array_equal(each.floats, decided.floats)]
            scored = next((each for each in alike if each.count), decided)  # beside a label output
            score = replace(score, tradeoffs=classes.tradeoffs(scored, own_labels, names))
        if decided:
            score = replace(score, top1_agreement=float(np.mean(decided.device == decided.floats)))
        if decided and (own_labels is not None or decided.sure.any()):
            differing = classes.disagreements(decided, own_labels, evidence.sample_names, names)
            score = replace(score, disagreements=differing)
        broken = [*_broken_by_values(output, score, limits), *accuracy_failures(score, limits)]
        broken += _broken_beyond_range(output, evidence.beyond_range, limits)
        if decided and own_labels is None:
            broken += _broken_decisions(decided, names, limits)
        failures += [f"{output.name}: {text}" for text in broken]
        scores.append(score)
    closeness = Check(
        "close to float", not failures, "; ".join(failures) or _margin(scores, limits)
    )
    return Findings(tuple(scores), closeness, _unsuitable_data(read, labelled, labels))


def accuracy_failures(score: Score, limits: Limits) -> Iterator[str]:
    if score.accuracy is None:
        return
    lost, gained, samples = (
        sum(getattr(each, key) for each in score.classes) for key in ("lost", "gained", "samples")
    )
    if _is_real_loss(lost, gained, limits.accuracy_share * samples):
        yield f"accuracy falls from {score.float_accuracy:.1%} to {score.accuracy:.1%}"
    for each in score.classes:
        if _loses_class(each, limits):
            yield (
                f"the recall of class {each.name} falls from {each.float_recall:.1%} to"
                f" {each.recall:.1%} of its {each.samples:,} samples"
            )


def _is_real_loss(lost: int, gained: int, allowed: float) -> bool:
    """Whether more samples are lost than allowed, and than the luck of close calls explains."""
    return lost - gained > max(allowed + 1e-9, _LUCKY_DEVIATIONS * math.sqrt(lost + gained))


def _loses_class(score: ClassScore, limits: Limits) -> bool:
    allowed = limits.recall_share * score.samples
    is_gone = score.recall == 0 and score.lost > max(allowed, 1)
    return is_gone or _is_real_loss(score.lost, score.gained, allowed)


def _decisions(output: Output, evidence: Evidence) -> Decisions | None:
    if output.is_state or not (np.isfinite(output.device) & np.isfinite(output.floats)).all():
        return None
    return read_decisions(
        output.device, output.floats, output.marks, evidence.given, evidence.labels
    )


def _labelled(read: Sequence[Decisions | None], labels: Array | None) -> Decisions | None:
    if labels is None:
        return None
    suited = [
        each
        for each in read
        if each and each.has_classes_for(labels)
        if each.must_suit(labels) or not is_chance(each.floats, labels, each.count)
    ]
    return max(suited, key=lambda each: np.mean(each.floats == labels), default=None)


def _unsuitable_data(
    read: Sequence[Decisions | None], labelled: Decisions | None, labels: Array | None
) -> Check | None:
    if labels is None:
        return None
    if labelled and is_chance(labelled.floats, labels, labelled.count):
        accuracy = np.mean(labelled.floats == labels)
        detail = (
            f"in float the accuracy is {accuracy:.1%}, no better than chance: {_CHECK_THE_DATA}"
        )
        return Check("data suits the model", False, detail)
    meant = next((each for each in read if each and each.must_suit(labels)), None)
    if meant and not labelled:
        detail = (
            f"the labels go up to {labels.max()}, and the model has {meant.count} classes:"
            " number them from 0, in the order of its outputs"
        )
        return Check("data suits the model", False, detail)
    return None


def _score(output: Output) -> Score:
    device, floats = (
        each.reshape(len(each), -1).astype(np.float64) for each in (output.device, output.floats)
    )
    with np.errstate(invalid="ignore"):
        largest_error = float(np.abs(device - floats).max())
    if output.device.dtype.kind != "f":
        agreement = float(np.mean(device == floats))
        return Score(output.name, None, largest_error, top1_agreement=agreement)
    if not np.isfinite(largest_error):
        return Score(output.name, np.nan, largest_error)
    return Score(
        output.name,
        sqnr_db(floats, device),
        largest_error,
        variation_db(floats, device),
        quantities=() if output.is_state else tuple(quantities(floats, device, output.marks)),
    )


def _broken_by_values(output: Output, score: Score, limits: Limits) -> Iterator[str]:
    if score.sqnr_db is None:
        if (share := score.top1_agreement or 0) < 1 - limits.wrong_share:
            yield f"{share:.1%} agree, needs {1 - limits.wrong_share:.1%}"
        return
    faint = faint_db(output.floats, output.device, output.marks)
    if faint is not None and faint >= limits.min_sqnr_db:
        return
    least_db, least_varying_db = limits.min_sqnr_db, limits.min_sqnr_db - DEFAULT_MIN_SQNR_DB
    if not score.sqnr_db >= least_db:
        yield f"{score.sqnr_db:.1f} dB, needs {least_db:g}"
        return
    parts: list[tuple[str, Score | Quantity]] = [("", score)]
    parts += [(f"column {each.column} has ", each) for each in score.quantities]
    for name, part in parts:
        if part.sqnr_db is not None and part.sqnr_db < least_db:
            yield f"{name}{part.sqnr_db:.1f} dB, needs {least_db:g}"
        elif part.variation_db is not None and part.variation_db < least_varying_db:
            figure = f"{part.variation_db:.1f} dB without its constant offset"
            yield f"{name}{figure}, needs {least_varying_db:g}"


def _broken_beyond_range(output: Output, beyond: Array, limits: Limits) -> Iterator[str]:
    """A few ruined samples vanish in the mean of many good ones, and they may be the faults."""
    if output.device.dtype.kind != "f" or beyond.sum() < _FEWEST_BEYOND_RANGE or beyond.all():
        return
    floats = output.floats.reshape(len(beyond), -1).astype(np.float64)
    errors = np.mean((output.device.reshape(floats.shape) - floats) ** 2, 1)
    signal = max(np.mean(floats[beyond] ** 2), np.mean(floats**2))
    with np.errstate(all="ignore"):
        own_db, rest_db = (
            10 * np.log10(signal / errors[kept].mean()) for kept in (beyond, ~beyond)
        )
    if own_db < min(limits.min_sqnr_db, rest_db - _CLEARLY_WORSE_DB) and not output.marks.any():
        yield (
            f"{own_db:.1f} dB on the {beyond.sum():,} samples beyond the input's range, needs"
            f" {limits.min_sqnr_db:g}"
        )


def _broken_decisions(decided: Decisions, names: Sequence[str], limits: Limits) -> Iterator[str]:
    """Without labels, the classes that float is sure of stand in for them."""
    device, floats = decided.device[decided.sure], decided.floats[decided.sure]
    numbers = np.unique(floats).tolist()
    for number, each in zip(
        numbers, classes.class_scores(device, floats, floats, names), strict=True
    ):
        gained = int(np.sum((device == number) & (floats != number))) if not decided.count else 0
        if _loses_class(replace(each, gained=gained), limits):
            yield (
                f"float gives class {each.name} to {each.samples:,} samples, and the device to"
                f" {each.samples - each.lost:,} of those"
            )


def _margin(scores: Sequence[Score], limits: Limits) -> str:
    """How the worst output or quantity of a verdict that passes meets the limit."""
    if (worst_db := worst_sqnr_db(scores)) is None:
        share = min(score.top1_agreement or 0 for score in scores)
        return f"{share:.1%} agree, needs {1 - limits.wrong_share:.1%}"
    if worst_db < limits.min_sqnr_db:
        return "a probability stays near zero, as it does in float"
    return f"{worst_db:.1f} dB, needs {limits.min_sqnr_db:g}"

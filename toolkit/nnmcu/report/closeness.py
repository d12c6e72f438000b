"""The second part of the verdict: the outputs must be close to the float reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from nnmcu.choices import DEFAULT_MIN_SQNR_DB
from nnmcu.ir.graph import FLOAT32, Array, Port
from nnmcu.quantize import sqnr_db, variation_db
from nnmcu.report.results import Check, Score

_BORDERLINE_SAMPLES = 2  # that any small set may lose to rounding


def check_closeness(scores: Sequence[Score], min_sqnr_db: float, samples: int) -> Check:
    """Tells every rule that an output breaks, or else how the worst one meets the first."""
    failed = [
        f"{score.name}: {text}"
        for score in scores
        for passed, text in _rules(score, min_sqnr_db, samples)
        if not passed
    ]
    worst = min(scores, key=lambda score: np.inf if score.sqnr_db is None else score.sqnr_db)
    detail = "; ".join(failed) or next(_rules(worst, min_sqnr_db, samples))[1]
    return Check("close to float", not failed, detail)


def _rules(score: Score, min_sqnr_db: float, samples: int) -> Iterator[tuple[bool, str]]:
    """Classes may be wrong as often as the SQNR allows in amplitude: 10% at 20 dB."""
    allowed = 10 ** (-max(min_sqnr_db, 0) / 20)
    if score.sqnr_db is None:
        share = score.top1_agreement or 0
        yield share >= 1 - allowed, f"{share:.1%} agree, needs {1 - allowed:.1%}"
        return
    yield score.sqnr_db >= min_sqnr_db, f"{score.sqnr_db:.1f} dB, needs {min_sqnr_db:g}"
    if score.variation_db is not None and score.sqnr_db >= min_sqnr_db:
        least_db = min_sqnr_db - DEFAULT_MIN_SQNR_DB
        text = f"{score.variation_db:.1f} dB without its constant offset, needs {least_db:g}"
        yield score.variation_db >= least_db, text
    if score.accuracy is not None and score.float_accuracy is not None:
        lost = round((score.float_accuracy - score.accuracy) * samples)
        text = f"accuracy falls from {score.float_accuracy:.1%} to {score.accuracy:.1%}"
        yield lost <= max(allowed * samples, _BORDERLINE_SAMPLES), text


def score_outputs(
    ports: Sequence[Port], device: Sequence[Array], floats: Sequence[Array], labels: Array | None
) -> list[Score]:
    """Real values in. Labels are held against the output that predicts them best in float."""
    scores = [_score(*each, labels) for each in zip(ports, device, floats, strict=True)]
    best = max(scores, key=lambda s: -1 if s.float_accuracy is None else s.float_accuracy)
    return [
        each if each is best else replace(each, accuracy=None, float_accuracy=None, confusion=None)
        for each in scores
    ]


def _score(port: Port, device: Array, floats: Array, labels: Array | None) -> Score:
    device, floats = (each.reshape(len(each), -1).astype(np.float64) for each in (device, floats))
    tensor = port.tensor
    with np.errstate(invalid="ignore"):
        largest_error = float(np.abs(device - floats).max())
    if tensor.dtype != FLOAT32 and tensor.quant is None:
        score = Score(
            port.name, None, largest_error, top1_agreement=float(np.mean(device == floats))
        )
        return score if tensor.size > 1 else _with_labels(score, device[:, 0], floats[:, 0], labels)

    score = Score(port.name, np.nan, largest_error)
    if np.isfinite(largest_error):
        score = replace(
            score, sqnr_db=sqnr_db(floats, device), variation_db=variation_db(floats, device)
        )
    fit_labels = labels if labels is not None and labels.max() < max(tensor.size, 2) else None
    if tensor.size == 1 and fit_labels is not None:
        are_probabilities = floats.min() >= 0 and floats.max() <= 1
        classes = [each[:, 0] > (0.5 if are_probabilities else 0) for each in (device, floats)]
    elif tensor.size > 1 and tensor.size in tensor.shape:
        classes = [each.argmax(1) for each in (device, floats)]
    else:
        return score
    score = replace(score, top1_agreement=float(np.mean(classes[0] == classes[1])))
    return _with_labels(score, classes[0], classes[1], fit_labels)


def _with_labels(score: Score, device: Array, floats: Array, labels: Array | None) -> Score:
    if labels is None:
        return score
    confusion = None
    classes = int(max(labels.max(), device.max())) + 1
    if device.min() >= 0 and classes <= 64:
        pairs = labels * classes + device.astype(np.int64)
        confusion = np.bincount(pairs, minlength=classes**2).reshape(classes, classes).tolist()
    return replace(
        score,
        accuracy=float(np.mean(device == labels)),
        float_accuracy=float(np.mean(floats == labels)),
        confusion=confusion,
    )

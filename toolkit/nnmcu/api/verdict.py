"""Judges a model's outputs against its float reference, as firmware would get them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnmcu.api import diagnosis
from nnmcu.api.model import Model
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.choices import DEFAULT_MAX_ACCURACY_DROP, DEFAULT_MIN_SQNR_DB
from nnmcu.data import Samples
from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.ops import evaluate
from nnmcu.quantize.diagnosis import beyond_range
from nnmcu.quantize.quantities import probabilities
from nnmcu.quantize.streams import as_stream
from nnmcu.report.closeness import Evidence, Limits, Output, examine
from nnmcu.report.results import Check, Verdict

_NOT_A_STREAM = (
    "The states in the data are not those that the model reaches from sample to sample. The"
    " figures are for the states as given, and the model was also judged on its own."
)


def judge_on_host(
    model: Model,
    *,
    min_sqnr_db: float = DEFAULT_MIN_SQNR_DB,
    max_accuracy_drop: float = DEFAULT_MAX_ACCURACY_DROP,
    explain: bool = True,
    progress: Progress = silent,
) -> Verdict | None:
    """The verdict's second part without a device, or None if there is nothing to judge by.

    `explain` has a failure traced to its layer, which takes many more runs.
    """
    limits = Limits(min_sqnr_db, max_accuracy_drop)
    if model.data is None:
        checks = calibration_checks(model, limits, has_data=False)
        return Verdict(checks, 0, (), (), [], []) if checks else None
    closed = is_closed_loop(model, model.data)
    raw = on_host(model.graph, model.to_raw(model.data), progress, closed_loop=closed)
    return Judge(model, model.scored, limits, progress, explain).verdict(model.data, raw)


def calibration_checks(model: Model, limits: Limits, *, has_data: bool) -> tuple[Check, ...]:
    """A failure that the calibration samples show, unless there is data that would show it too."""
    flaw = model.quantized.flaw
    if flaw is None or flaw.decibels >= limits.min_sqnr_db or (has_data and not flaw.is_drift):
        return ()
    remedy = "use --precision auto" if math.isfinite(flaw.decibels) else "calibrate on real samples"
    return (Check("sound in calibration", False, f"{flaw.reason}; {remedy}"),)


def is_closed_loop(model: Model, samples: Samples) -> bool:
    """Whether the samples are a stream through a model whose state is fed back."""
    graph = model.reference
    return bool(graph.feedback) and as_stream(graph, samples.inputs) is samples.inputs


def on_host(
    graph: Graph,
    inputs: Sequence[Array],
    progress: Progress,
    *,
    real: bool = False,
    closed_loop: bool = False,
) -> list[Array]:
    """`evaluate`, with its progress."""
    advance = counter(progress, "float reference" if real else "host reference", len(inputs[0]))

    def observe(tensor: Tensor, values: Array) -> None:
        if tensor is graph.inputs[0].tensor:
            advance(len(values))

    return evaluate(graph, inputs, real=real, observe=observe, closed_loop=closed_loop)


@dataclass(frozen=True)
class Judge:
    """Holds outputs against the model's float reference. Only the samples `kept` count."""

    model: Model
    kept: Array | slice
    limits: Limits
    progress: Progress
    explain: bool = True

    def verdict(self, samples: Samples, raw: Sequence[Array]) -> Verdict:
        """`raw` holds the outputs for all the samples, from a closed loop if `is_closed_loop`.

        If the model has a state to feed back and they are not, that loop is run here as well.
        """
        found = self._on_data(samples, raw)
        drift = calibration_checks(self.model, self.limits, has_data=True) if found.passed else ()
        return replace(found, checks=found.checks + drift)

    def _on_data(self, samples: Samples, raw: Sequence[Array]) -> Verdict:
        model = self.model
        reached = as_stream(model.reference, samples.inputs)
        if reached is samples.inputs:
            return self._verdict(samples, raw, closed_loop=True)

        # A state that never changes only fills its place, so the labels describe the closed loop.
        stream = replace(samples, inputs=list(reached))
        states = [samples.inputs[n] for n in model.reference.feedback]
        if all((each == each[0]).all() for each in states):
            samples = replace(samples, labels=None)
        else:
            stream = replace(stream, labels=None)
        given = replace(self, explain=False)._verdict(samples, raw, closed_loop=False)
        raw = on_host(model.graph, model.to_raw(stream), self.progress, closed_loop=True)
        own = self._verdict(stream, raw, closed_loop=True)
        checks = (replace(check, name=f"{check.name}, on its own state") for check in own.checks)
        return replace(given, checks=(*given.checks, *checks), notes=(_NOT_A_STREAM, *given.notes))

    def _verdict(self, samples: Samples, raw: Sequence[Array], *, closed_loop: bool) -> Verdict:
        model, kept = self.model, self.kept
        floats = on_host(
            model.reference, samples.inputs, self.progress, real=True, closed_loop=closed_loop
        )
        values = [each[kept] for each in model.to_real(raw)]
        floats = [each[kept].reshape(y.shape) for each, y in zip(floats, values, strict=True)]
        names = samples.names or [f"sample {n}" for n in range(len(samples))]
        samples = replace(samples, names=names)[kept]
        self.progress("diagnosing", 0, 0)

        found = examine(_evidence(model, samples, values, floats), self.limits)
        close = found.closeness
        if self.explain and not close.passed:
            cause = diagnosis.blame(model, samples, values, floats)
            close = replace(close, detail=close.detail + cause)
        notes = diagnosis.remarks_on_data(model, samples)
        if samples.labels is not None and not (found.data or any(s.classes for s in found.scores)):
            notes.append(
                "The labels were not used: no output has a score for each class from 0 to"
                f" {samples.labels.max()}."
            )
        checks = (close, found.data) if found.data else (close,)
        return Verdict(checks, len(samples), found.scores, tuple(notes), values, floats)


def _evidence(
    model: Model, samples: Samples, values: Sequence[Array], floats: Sequence[Array]
) -> Evidence:
    states, marks = model.reference.feedback.values(), probabilities(model.reference)
    outputs = [
        Output(port.name, values[n], floats[n], marks[n].reshape(port.tensor.shape), n in states)
        for n, port in enumerate(model.graph.outputs)
    ]
    return Evidence(
        outputs,
        given=samples.inputs[0],
        labels=samples.labels,
        sample_names=samples.names or (),
        class_names=model.class_names or samples.class_names,
        beyond_range=beyond_range(model.quantized, samples.inputs),
    )

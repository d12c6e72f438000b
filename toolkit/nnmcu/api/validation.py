"""Runs samples on a device, and holds the outputs against the host's references."""

import html
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnmcu.api import diagnosis
from nnmcu.api.device import Device
from nnmcu.api.model import Data, FilePath, Model
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.api.verdict import Judge, calibration_checks, is_closed_loop, on_host
from nnmcu.choices import DEFAULT_MAX_ACCURACY_DROP, DEFAULT_MIN_SQNR_DB
from nnmcu.files import write_file
from nnmcu.ir.graph import Array
from nnmcu.ops.evaluate import run_closed_loop
from nnmcu.report.agreement import check_device
from nnmcu.report.closeness import Limits
from nnmcu.report.page import render_page
from nnmcu.report.results import Check, Run, Verdict, as_json
from nnmcu.targets import RunFailed, RunInterrupted
from nnmcu.targets.target import stack_outputs

_RANDOM_SAMPLES = 8
_NO_DATA = (
    "With no --data, the inputs were seeded random values. Only the device's agreement with the"
    " host was judged, and not the accuracy."
)


@dataclass(frozen=True, repr=False)
class Report(Run):
    """The verdict, and all the figures behind it. A notebook shows it as a page."""

    def to_json(self) -> str:
        return json.dumps(as_json(self), indent=2)

    def to_html(self) -> str:
        return render_page(self)

    def _repr_html_(self) -> str:
        page = html.escape(self.to_html())
        return f'<iframe srcdoc="{page}" width="100%" height="720" frameborder="0"></iframe>'


def compare(
    device: Device,
    data: Data | None = None,
    *,
    min_sqnr_db: float = DEFAULT_MIN_SQNR_DB,
    max_accuracy_drop: float = DEFAULT_MAX_ACCURACY_DROP,
    progress: Progress = silent,
) -> Report:
    """Run `data` from the initial state: by default the model's own, or else random inputs.

    The device must equal the host's run of the same compiled model. On real data it must also
    reach `min_sqnr_db` against the float reference, and lose at most `max_accuracy_drop` points.
    """
    model, limits = device.compiled.model, Limits(min_sqnr_db, max_accuracy_drop)
    samples, kept = (model.data, model.scored) if data is None else model.samples_to_score(data)
    inputs = model.to_raw(samples) if samples else model.random_inputs(_RANDOM_SAMPLES)

    device.reset()
    summary = device.profile()
    advance = counter(progress, "running", len(inputs[0]))
    if samples and is_closed_loop(model, samples):
        inputs, raw = _run_on_own_state(device, inputs, advance)
    else:
        raw = device.target.run(inputs, advance)

    try:
        same, layer = _check_agreement(device, inputs, raw, progress)
        if samples:
            verdict = Judge(model, kept, limits, progress).verdict(samples, raw)
        else:
            checks = calibration_checks(model, limits, has_data=False)
            verdict = Verdict(checks, 0, (), (_NO_DATA,), [], [])
        diagnosed = samples[kept] if samples else model.calibration
        layers = diagnosis.with_errors(summary.layers, model, diagnosed)
        widening = diagnosis.price_widening(device, summary.cost)
    except KeyboardInterrupt:
        raise RunInterrupted(raw) from None
    notes = tuple(dict.fromkeys(summary.notes + verdict.notes))
    return Report(
        **vars(replace(summary, layers=layers, notes=notes)),
        passed=same.passed and verdict.passed,
        checks=(same, *verdict.checks),
        samples=len(inputs[0]),
        scored_samples=verdict.scored_samples,
        scores=verdict.scores,
        widening=widening,
        first_differing_layer=layer,
        raw=raw,
        device_values=verdict.device_values,
        float_values=verdict.float_values,
        regions=device.compiled.library.regions,
    )


def save_outputs(model: Model, raw: Sequence[Array], path: FilePath) -> None:
    """Write an .npz of the real values `y_0`, ... and the device's own `raw_0`, ...

    If the samples have names, such as those of their files, `names` holds them.
    """
    arrays = {
        f"{key}_{n}": values
        for key in ("y", "raw")
        for n, values in enumerate(model.user_outputs(raw, raw=key == "raw"))
    }
    if model.data and model.data.names is not None:
        arrays["names"] = np.array(model.data.names[: len(raw[0])], str)
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    write_file(Path(path), buffer.getvalue())


def _run_on_own_state(
    device: Device, inputs: Sequence[Array], advance: Callable[[int], None]
) -> tuple[list[Array], list[Array]]:
    """The inputs that the device really had, and its outputs."""
    done: list[list[Array]] = []

    def step(sample: list[Array]) -> list[Array]:
        done.append(device.target.run(sample, advance))
        return done[-1]

    def so_far() -> list[Array]:
        none = stack_outputs(device.compiled.library, [])
        return [np.concatenate(each) for each in zip(none, *done, strict=True)]

    try:
        return run_closed_loop(device.compiled.model.graph, inputs, step)
    except RunFailed as error:
        raise RunFailed(error, so_far()) from None
    except KeyboardInterrupt:
        raise RunInterrupted(so_far()) from None


def _check_agreement(
    device: Device, inputs: Sequence[Array], raw: Sequence[Array], progress: Progress
) -> tuple[Check, str | None]:
    """Whether the device equals the host and, if it does not, the first layer that differs."""
    graph = device.compiled.model.graph
    same, wrong_sample = check_device(graph, raw, on_host(graph, inputs, progress))
    if wrong_sample is None:
        return same, None
    layer = diagnosis.first_differing_layer(device, inputs, wrong_sample)
    if layer is not None:
        same = replace(same, detail=f"{same.detail}; the first layer that differs is {layer}")
    return same, layer

"""Runs samples on a device, and holds the outputs against the host's references."""

import html
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nnmcu.api import diagnosis
from nnmcu.api.device import Device
from nnmcu.api.model import ALL, Data, FilePath, Model
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.choices import DEFAULT_MIN_SQNR_DB
from nnmcu.data import Samples
from nnmcu.files import write_file
from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.ops import evaluate
from nnmcu.report.agreement import check_device
from nnmcu.report.closeness import check_closeness, score_outputs
from nnmcu.report.page import render_page
from nnmcu.report.results import Check, Run, Score, as_json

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
    progress: Progress = silent,
) -> Report:
    """Run `data` from the initial state: by default the model's own, or else random inputs.

    The device must equal the host's run of the same compiled model and, on real data, reach
    `min_sqnr_db` against the float reference.
    """
    model = device.compiled.model
    samples, kept = (model.data, model.scored) if data is None else (model.samples(data), ALL)
    inputs = model.to_raw(samples) if samples else model.random_inputs(_RANDOM_SAMPLES)
    count = len(inputs[0])

    device.reset()
    summary = device.profile()
    raw = device.target.run(inputs, counter(progress, "running", count))
    host = _evaluate(model.graph, inputs, False, progress)
    same, wrong_sample = check_device(model.graph, raw, host)
    layer = None
    if wrong_sample is not None:
        layer = diagnosis.first_differing_layer(device, inputs, wrong_sample)
    if layer is not None:
        same = replace(same, detail=f"{same.detail}; the first layer that differs is {layer}")

    checks, notes = [same], [*summary.notes]
    scores: list[Score] = []
    device_values: list[Array] = []
    float_values: list[Array] = []
    if samples:
        floats = _evaluate(model.reference, samples.inputs, True, progress)
        device_values, float_values = (
            [y[kept] for y in each] for each in (model.to_real(raw), floats)
        )
        samples = samples[kept]
        progress("diagnosing", 0, 0)
        close, scores = _judge(model, samples, device_values, float_values, min_sqnr_db)
        checks.append(close)
        notes += diagnosis.remarks_on_data(model, samples, scores)
    else:
        notes.append(_NO_DATA)

    layers = diagnosis.with_errors(summary.layers, model, samples or model.calibration)
    return Report(
        **vars(replace(summary, layers=layers, notes=tuple(dict.fromkeys(notes)))),
        passed=all(check.passed for check in checks),
        checks=tuple(checks),
        samples=count,
        scored_samples=len(samples) if samples else 0,
        scores=tuple(scores),
        widening=diagnosis.price_widening(device),
        first_differing_layer=layer,
        raw=raw,
        device_values=device_values,
        float_values=float_values,
        regions=device.compiled.library.regions,
    )


def check_on_host(model: Model, min_sqnr_db: float, progress: Progress = silent) -> Check | None:
    """The verdict's second part without a device, or None if the model came with no data."""
    if model.data is None:
        return None
    raw = _evaluate(model.graph, model.to_raw(model.data), False, progress)
    floats = _evaluate(model.reference, model.data.inputs, True, progress)
    values, floats = ([y[model.scored] for y in each] for each in (model.to_real(raw), floats))
    return _judge(model, model.data[model.scored], values, floats, min_sqnr_db)[0]


def save_outputs(model: Model, raw: Sequence[Array], path: FilePath) -> None:
    """Write an .npz of the real values `y_0`, ... and the device's own `raw_0`, ..."""
    arrays = {
        f"{key}_{n}": values
        for key in ("y", "raw")
        for n, values in enumerate(model.user_outputs(raw, raw=key == "raw"))
    }
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    write_file(Path(path), buffer.getvalue())


def _judge(
    model: Model, samples: Samples, values: list[Array], floats: list[Array], min_sqnr_db: float
) -> tuple[Check, list[Score]]:
    scores = score_outputs(model.graph.outputs, values, floats, samples.labels)
    check = check_closeness(scores, min_sqnr_db, len(samples))
    if not check.passed:
        check = replace(check, detail=check.detail + diagnosis.blame(model, samples))
    return check, scores


def _evaluate(graph: Graph, inputs: Sequence[Array], real: bool, progress: Progress) -> list[Array]:
    advance = counter(progress, "float reference" if real else "host reference", len(inputs[0]))

    def observe(tensor: Tensor, values: Array) -> None:
        if tensor is graph.inputs[0].tensor:
            advance(len(values))

    return evaluate(graph, inputs, real=real, observe=observe)

"""Explains a result: where accuracy went, what widening cost, where a device went wrong."""

from collections.abc import Sequence
from dataclasses import replace

from nnmcu.api.compiled import compile
from nnmcu.api.device import Device, connect
from nnmcu.api.model import Model
from nnmcu.data import Samples
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import evaluate
from nnmcu.quantize import diagnose, find_culprit, out_of_range
from nnmcu.report.agreement import Rule
from nnmcu.report.results import LayerRow, Score, Widening
from nnmcu.targets.emulator import Emulator


def first_differing_layer(device: Device, inputs: Sequence[Array], sample: int) -> str | None:
    """Holds the device's own tensors against the host's, for a sample of these raw inputs."""
    graph = device.compiled.model.graph
    start = 0 if graph.states else sample
    host: dict[Tensor, Array] = {}

    def keep_last_run(tensor: Tensor, values: Array) -> None:
        if tensor is graph.inputs[0].tensor:
            host.clear()
        host.setdefault(tensor, values[0])  # of a loop, the first step

    evaluate(graph, [x[start : sample + 1] for x in inputs], observe=keep_last_run)
    device.reset()
    if start < sample:
        device.target.run([x[:sample] for x in inputs])
    rule = Rule.of(graph)
    for probe, values in device.probe([x[sample] for x in inputs]):
        tensor = probe.tensor
        if tensor in host and rule.differences(tensor, values, host[tensor]).any():
            return device.compiled.library.layers[probe.layer].name
    return None


def with_errors(
    layers: Sequence[LayerRow], model: Model, samples: Samples | None
) -> tuple[LayerRow, ...]:
    """The rows, with each layer's quantisation error on the last row of its name."""
    rows = list(layers)
    last_row = {row.name: n for n, row in enumerate(rows)}
    for error in diagnose(model.quantized, samples.inputs) if samples else ():
        if (n := last_row.get(error.name)) is not None:
            rows[n] = replace(
                rows[n],
                own_db=error.own_db,
                accumulated_db=error.accumulated_db,
                saturated=error.saturated,
            )
    return tuple(rows)


def blame(model: Model, samples: Samples) -> str:
    """The end of the sentence that says that the outputs are far from float."""
    culprit = find_culprit(model.quantized, samples.inputs)
    return f". Lost at {culprit.layer}: {culprit.cause}; {culprit.remedy}" if culprit else ""


def remarks_on_data(model: Model, samples: Samples, scores: Sequence[Score]) -> list[str]:
    remarks = list(samples.notes)
    for each in out_of_range(model.quantized, samples.inputs):
        raw = f" If they are raw values, save them as {each.raw_type}." if each.raw_type else ""
        remarks.append(
            f"{each.name} leaves the range that it was quantised for in {each.samples} of the"
            f" samples: they span {each.found[0]:.4g} to {each.found[1]:.4g}, and it covers"
            f" {each.covered[0]:.4g} to {each.covered[1]:.4g}.{raw}"
        )
    if samples.labels is not None and all(score.accuracy is None for score in scores):
        remarks.append(
            f"The labels were not used: no output has a score for each class from 0 to"
            f" {samples.labels.max()}."
        )
    return remarks


def price_widening(device: Device) -> Widening | None:
    """What the widened layers cost, found by building the all-int8 model too."""
    compiled, model = device.compiled, device.compiled.model
    if (narrow_model := model.narrowed()) is None:
        return None
    try:
        narrow = connect(compile(narrow_model, compiled.board, optimize=compiled.optimize))
    except DoesNotFit:
        return None
    with narrow, replace(device, target=Emulator(device.image)) as wide:
        before, after = narrow.profile().cost, wide.profile().cost
    return Widening(
        model.quantized.widened,
        after.cycles - before.cycles,
        after.model_flash_bytes - before.model_flash_bytes,
        after.model_ram_bytes - before.model_ram_bytes,
    )

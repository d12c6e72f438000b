"""Explains a result: where accuracy went, what widening cost, where a device went wrong."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nnmcu.api.compiled import compile
from nnmcu.api.device import Device, connect
from nnmcu.api.model import Model
from nnmcu.data import Samples
from nnmcu.errors import DoesNotFit
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import evaluate
from nnmcu.quantize import Quantized, diagnose, find_culprit, out_of_range
from nnmcu.quantize.measure import affordable, strict_db
from nnmcu.quantize.streams import as_stream
from nnmcu.report.agreement import Rule
from nnmcu.report.results import Cost, LayerRow, Widening

_BLAMED_ELEMENTS = 1 << 22


def first_differing_layer(device: Device, inputs: Sequence[Array], sample: int) -> str | None:
    """Holds the device's own tensors against the host's, for a sample of these raw inputs."""
    graph = device.compiled.program.graph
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
    inputs = as_stream(model.reference, samples.inputs) if samples else None
    for error in diagnose(model.quantized, inputs) if inputs else ():
        if (n := last_row.get(error.name)) is not None:
            rows[n] = replace(
                rows[n],
                own_db=error.own_db,
                accumulated_db=error.accumulated_db,
                saturated=error.saturated,
            )
    return tuple(rows)


def blame(model: Model, samples: Samples, values: Sequence[Array], floats: Sequence[Array]) -> str:
    """The end of the sentence that says that these outputs are far from float."""
    chosen = _telling_samples(model, samples, values, floats)
    found_db = strict_db(model.reference, [y[chosen] for y in floats], [y[chosen] for y in values])
    if culprit := find_culprit(model.quantized, samples[chosen].inputs, found_db):
        where = f"Lost at {culprit.layer}" if culprit.layer else "Lost over many layers"
        return f". {where}: {culprit.cause}; {culprit.remedy}"
    if model.stream and model.stream.carry_state:
        return (
            ". The carried state explains it: leave out --carry-state, or train on long sequences"
        )
    if model.reference is not model.source:
        return ". No layer's rounding explains it: is --reference the model that this came from?"
    if model.quantized.precision == "float16":
        return ". 16 bits are too coarse for its weights or its sums; use --precision float32"
    return ". No layer's rounding or range explains it"


def _telling_samples(
    model: Model, samples: Samples, values: Sequence[Array], floats: Sequence[Array]
) -> Array:
    """As many as a diagnosis can afford: the start of a stream, or else half of them the worst."""
    count = len(affordable(model.reference, samples.inputs, _BLAMED_ELEMENTS)[0])
    if model.reference.is_stream:
        return np.arange(count)
    errors = np.zeros(len(samples))
    for found, wanted in zip(values, floats, strict=True):
        own = np.nan_to_num(np.abs(found.astype(float) - wanted)).reshape(len(errors), -1).max(1)
        errors = np.maximum(errors, own / max(own.max(), 1e-30))
    worst, rest = np.split(np.argsort(-errors, kind="stable"), [count // 2])
    spread = np.linspace(0, len(rest) - 1, count - len(worst)).astype(int)
    return np.concatenate([worst, rest[spread]])


def remarks_on_data(model: Model, samples: Samples) -> list[str]:
    remarks = list(samples.notes)
    for each in out_of_range(model.quantized, samples.inputs):
        raw = f" If they are raw values, save them as {each.raw_type}." if each.raw_type else ""
        remarks.append(
            f"{each.name} leaves the range that it was quantised for in {each.samples} of the"
            f" samples: they span {each.found[0]:.4g} to {each.found[1]:.4g}, and it covers"
            f" {each.covered[0]:.4g} to {each.covered[1]:.4g}.{raw}"
        )
    return remarks


def price_widening(device: Device, cost: Cost) -> Widening | None:
    """What the widened layers add to the device's `cost`, found by building all int8 too."""
    compiled, model = device.compiled, device.compiled.model
    quantized = model.quantized
    if quantized.narrow is None or not quantized.widened:
        return None
    int8 = model.with_quantized(Quantized(quantized.narrow, "int8"))
    try:
        narrow = connect(compile(int8, compiled.board, optimize=compiled.optimize))
    except DoesNotFit:
        return None
    with narrow:
        before, after = narrow.profile().cost, cost
    if device.port:  # like must be held against like, and only an estimate is to be had of int8
        with connect(compiled) as wide:
            after = wide.profile().cost
    return Widening(
        model.quantized.widened,
        after.cycles - before.cycles,
        after.model_flash_bytes - before.model_flash_bytes,
        after.model_ram_bytes - before.model_ram_bytes,
    )

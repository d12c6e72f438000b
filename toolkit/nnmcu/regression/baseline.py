"""The record of one model on one board, and what has changed since."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tomli_w

from nnmcu.api import Model, Report
from nnmcu.errors import BadInput
from nnmcu.files import write_file
from nnmcu.ir.graph import Array, Graph, Node
from nnmcu.ops import Scan
from nnmcu.settings import read_settings
from nnmcu.text import printable

COSTS = ("cycles", "flash_bytes", "ram_bytes")
_MOST_LAYERS_SHOWN = 5


@dataclass(frozen=True)
class LayerRecord:
    name: str
    kernel: str
    cycles: int
    flash_bytes: int  # of its constants
    ram_bytes: int  # of the arena in use while it runs


@dataclass(frozen=True)
class Weights:
    layer: str
    digest: str


@dataclass(frozen=True)
class Baseline:
    format: Literal[1]
    cycles: int
    flash_bytes: int
    ram_bytes: int
    inputs: str  # digests
    outputs: str
    layers: tuple[LayerRecord, ...]
    weights: tuple[Weights, ...]
    accuracy: float | None = None
    sqnr_db: float | None = None


@dataclass(frozen=True)
class Change:
    text: str
    fails: bool


def record(model: Model, report: Report) -> Baseline:
    layers = tuple(
        LayerRecord(printable(row.name), row.kernel, row.cycles, row.constant_bytes, ram_bytes)
        for row, ram_bytes in zip(report.layers, _arena_in_use(report), strict=True)
    )
    accuracies = [round(each.accuracy, 6) for each in report.scores if each.accuracy is not None]
    ratios = [round(each.sqnr_db, 1) for each in report.scores if each.sqnr_db is not None]
    return Baseline(
        format=1,
        cycles=report.cost.cycles,
        flash_bytes=report.cost.model_flash_bytes,
        ram_bytes=report.cost.model_ram_bytes,
        inputs=_digest(model.data.inputs) if model.data else "random",
        outputs=_digest(report.raw),
        layers=layers,
        weights=_weights(model.source),
        accuracy=min(accuracies, default=None),
        sqnr_db=min(ratios, default=None),
    )


def read_baseline(path: Path) -> Baseline:
    try:
        return read_settings(path, Baseline)
    except BadInput as error:
        raise BadInput(error.message, "record it again with `nnmcu test --update`") from None


def write_baseline(path: Path, baseline: Baseline) -> None:
    table = {key: value for key, value in dataclasses.asdict(baseline).items() if value is not None}
    write_file(path, "# Recorded by `nnmcu test --update`.\n" + tomli_w.dumps(table))


def changes(old: Baseline, new: Baseline, tolerance_percent: float) -> Iterator[Change]:
    """Other weights or outputs fail, and so does a higher cost. A lower cost is only told."""
    different = {*old.weights} ^ {*new.weights}
    changed = dict.fromkeys(each.layer for each in old.weights + new.weights if each in different)
    if changed:
        yield Change(f"weights changed in {_some(changed)}", fails=True)
    if old.inputs != new.inputs:
        yield Change("the data changed", fails=True)
    if old.outputs != new.outputs:
        yield Change("the outputs changed", fails=True)
    for key in ("accuracy", "sqnr_db"):
        before, after = getattr(old, key), getattr(new, key)
        if before != after:
            lower = key == "accuracy" and before is not None and (after or 0) < before
            yield Change(f"{key}: {before} -> {after}", fails=lower)
    for key in COSTS:
        before, after = getattr(old, key), getattr(new, key)
        if before != after:
            text = f"{key}: {before:,} -> {after:,} ({after / max(before, 1) - 1:+.1%})"
            worse = after > before * (1 + tolerance_percent / 100)
            yield Change(text + _layers_behind(key, old, new), fails=worse)


def _arena_in_use(report: Report) -> list[int]:
    """For each layer, the bytes that its regions cover. They may overlap."""
    used, ends = [0] * len(report.layers), [0] * len(report.layers)
    for region in sorted(report.regions, key=lambda region: region.offset):
        end = region.offset + region.nbytes
        for n in range(len(used))[region.first_layer : region.last_layer + 1]:
            used[n] += max(end - max(ends[n], region.offset), 0)
            ends[n] = max(ends[n], end)
    return used


def _layers_behind(key: str, old: Baseline, new: Baseline) -> str:
    growth: Counter[str] = Counter()
    for sign, baseline in ((-1, old), (1, new)):
        for layer in baseline.layers:
            growth[layer.name] += sign * getattr(layer, key)
    most_first = sorted(growth.items(), key=lambda item: -abs(item[1]))
    moved = [f"{name} ({amount:+,})" for name, amount in most_first if amount]
    return f", in {_some(moved)}" if moved else ""


def _some(layers: Iterable[str]) -> str:
    names = list(layers)
    rest = len(names) - _MOST_LAYERS_SHOWN
    return ", ".join(names[:_MOST_LAYERS_SHOWN]) + (f" and {rest} more" if rest > 0 else "")


def _weights(graph: Graph) -> tuple[Weights, ...]:
    by_layer: dict[str, list[Array]] = {}
    for node in graph.nodes:
        by_layer.setdefault(printable(node.name), []).extend(_constants(node))
    return tuple(Weights(name, _digest(arrays)) for name, arrays in by_layer.items() if arrays)


def _constants(node: Node) -> Iterator[Array]:
    yield from (tensor.data for tensor in node.inputs if tensor.data is not None)
    yield from (value for value in vars(node.op).values() if isinstance(value, np.ndarray))
    for inner in node.op.body.nodes if isinstance(node.op, Scan) else ():
        yield from _constants(inner)


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]

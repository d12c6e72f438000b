"""The record of one model on one board, and what has changed since."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import tomli_w

from nnmcu.api import Compiled, Report
from nnmcu.errors import BadInput
from nnmcu.files import write_file
from nnmcu.ir.graph import Array, Graph, Node
from nnmcu.ops import Scan
from nnmcu.settings import read_settings
from nnmcu.text import printable, some

COSTS = ("cycles", "flash_bytes", "ram_bytes")
_MOST_LAYERS_SHOWN = 5


@dataclass(frozen=True)
class LayerRecord:
    """What one step of the compiled program costs. Several may have the same name."""

    name: str
    kernel: str
    cycles: int
    flash_bytes: int  # of its constants
    ram_bytes: int  # of the arena in use while it runs


@dataclass(frozen=True)
class Weights:
    """A digest of the constants that the model file holds under one layer name."""

    layer: str
    digest: str


@dataclass(frozen=True)
class Baseline:
    """The contents of a baseline file. Flash and RAM are the model's own."""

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
    """One difference from the baseline, in words, and whether it fails the test."""

    text: str
    fails: bool


def record(compiled: Compiled, report: Report) -> Baseline:
    """Where the time depends on the data, the cycles are those of the worst case."""
    model = compiled.model
    rows = zip(report.layers, compiled.library.layers, _arena_in_use(report), strict=True)
    layers = tuple(
        LayerRecord(
            printable(row.name),
            row.kernel,
            max(row.cycles, layer.worst_cycles or 0),
            row.constant_bytes,
            ram_bytes,
        )
        for row, layer, ram_bytes in rows
    )
    accuracies = [round(each.accuracy, 6) for each in report.scores if each.accuracy is not None]
    ratios = [round(each.sqnr_db, 1) for each in report.scores if each.sqnr_db is not None]
    return Baseline(
        format=1,
        cycles=report.cost.worst_cycles,
        flash_bytes=report.cost.model_flash_bytes,
        ram_bytes=report.cost.model_ram_bytes,
        inputs=_digest(model.data.inputs) if model.data else "random",
        outputs=_digest(report.raw),
        layers=layers,
        weights=tuple(
            Weights(name, _digest(arrays))
            for name, arrays in _constants_by_name(model.source).items()
        ),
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


def changes(
    old: Baseline, new: Baseline, source: Graph, tolerance_percent: float
) -> Iterator[Change]:
    """Other weights or outputs fail, and so does a higher cost. A lower cost is only told.

    `source` is the imported model of which `new` is the record.
    """
    if changed := _changed_weights(old, new, source):
        yield Change(changed, fails=True)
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
            cause = _peak(old, new) if key == "ram_bytes" else _layers_behind(key, old, new)
            worse = after > before * (1 + tolerance_percent / 100)
            yield Change(text + cause, fails=worse)


def _arena_in_use(report: Report) -> list[int]:
    """For each layer, the bytes that its regions cover. They may overlap."""
    used, ends = [0] * len(report.layers), [0] * len(report.layers)
    for region in sorted(report.regions, key=lambda region: region.offset):
        end = region.offset + region.nbytes
        for n in range(len(used))[region.first_layer : region.last_layer + 1]:
            used[n] += max(end - max(ends[n], region.offset), 0)
            ends[n] = max(ends[n], end)
    return used


def _changed_weights(old: Baseline, new: Baseline, source: Graph) -> str:
    """In words, or empty. Weights are known by their digests, so a new name changes nothing."""
    gone, came = _unmatched(old.weights, new.weights), _unmatched(new.weights, old.weights)
    constants = _constants_by_name(source)
    for shared in list(gone):
        # One entry stands for all layers of its name. They may since have been numbered, as in
        # SVDF and SVDF#2, or been given names if they had none.
        parts = [each for each in came if re.sub(r"#\d+$", "", each.layer) == shared.layer]
        if not shared.layer.strip():
            parts = came
        if shared.digest == _digest(array for each in parts for array in constants[each.layer]):
            gone.remove(shared)
            came = [each for each in came if each not in parts]
    before, after = ([each.layer for each in side] for side in (gone, came))
    groups = {
        "weights changed in": [name for name in after if name in before],
        "new layers:": [name for name in after if name not in before],
        "removed layers:": [name for name in before if name not in after],
    }
    return "; ".join(
        f"{what} {some(names, _MOST_LAYERS_SHOWN)}" for what, names in groups.items() if names
    )


def _unmatched(weights: Sequence[Weights], others: Sequence[Weights]) -> list[Weights]:
    """Those whose digest the others lack, under the same name or under one that is new."""
    names = {each.layer for each in weights}
    renamed = {each.digest for each in others if each.layer not in names}
    other_names = {each.layer for each in others}
    return [
        each
        for each in weights
        if each not in others and (each.layer in other_names or each.digest not in renamed)
    ]


def _peak(old: Baseline, new: Baseline) -> str:
    """Layers use the same arena one after another, so only the fullest moment counts."""
    if not (old.layers and new.layers):
        return ""
    before, after = (max(each.layers, key=lambda layer: layer.ram_bytes) for each in (old, new))
    if before.ram_bytes == after.ram_bytes:
        return ", in the state or in the gaps of the arena"
    return (
        f"; the arena is fullest in {after.name} ({after.ram_bytes:,} B),"
        f" and was in {before.name} ({before.ram_bytes:,} B)"
    )


def _layers_behind(key: str, old: Baseline, new: Baseline) -> str:
    """The names whose steps changed most in a cost that adds up. They sum to about the change."""
    growth: Counter[str] = Counter()
    for sign, baseline in ((-1, old), (1, new)):
        for layer in baseline.layers:
            growth[layer.name] += sign * getattr(layer, key)
    most_first = sorted(growth.items(), key=lambda item: -abs(item[1]))
    moved = [f"{name} ({amount:+,})" for name, amount in most_first if amount]
    return f", in {some(moved, _MOST_LAYERS_SHOWN)}" if moved else ""


def _constants_by_name(graph: Graph) -> dict[str, list[Array]]:
    by_name: dict[str, list[Array]] = {}
    for node in graph.nodes:
        by_name.setdefault(printable(node.name), []).extend(_constants(node))
    return {name: arrays for name, arrays in by_name.items() if arrays}


def _constants(node: Node) -> Iterator[Array]:
    yield from (tensor.data for tensor in node.inputs if tensor.data is not None)
    yield from (value for value in vars(node.op).values() if isinstance(value, np.ndarray))
    for inner in node.op.body.nodes if isinstance(node.op, Scan) else ():
        yield from _constants(inner)


def _digest(arrays: Iterable[Array]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        # Windows that overlap share their memory, and would not if they were copied all at once.
        for part in array if array.ndim > 1 and not array.flags.c_contiguous else [array]:
            digest.update(part.tobytes())
    return digest.hexdigest()[:16]

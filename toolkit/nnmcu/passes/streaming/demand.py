"""What each call must compute and what it keeps, found backwards from the outputs."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import Array, Graph, Node, Tensor
from nnmcu.passes.streaming.axes import Part
from nnmcu.passes.streaming.timelines import CYCLES_PER_KEPT_BYTE, Timeline, Timelines


@dataclass
class Schedule:
    """The work of one call. A node with no time axis is in neither table, and runs whole."""

    kept: dict[Tensor, range] = field(default_factory=dict)  # positions that come from the state
    parts: dict[Node, list[Part]] = field(default_factory=dict)


def schedule(graph: Graph, timelines: Timelines) -> Schedule:
    found = Schedule()
    wanted = {x: np.zeros(x.shape[line.axis], bool) for x, line in timelines.of.items()}

    def want(tensor: Tensor, axis: int = -1, positions: Array | None = None) -> None:
        if tensor in wanted:
            by_position = positions is not None and timelines.along(tensor, axis)
            wanted[tensor][positions if by_position else slice(None)] = True

    def keep_all_wanted(tensor: Tensor) -> None:
        if tensor in wanted and (kept := _delay_line(timelines.of[tensor], wanted[tensor])):
            found.kept[tensor] = kept

    for tensor in graph.results:
        want(tensor)
    for node in reversed(graph.nodes):
        if mapping := timelines.maps.get(node):
            kept, runs = _keep_or_compute(
                node.output, timelines.of[node.output], wanted[node.output]
            )
            if kept:
                found.kept[node.output] = kept
            found.parts[node] = mapping.parts(runs) if runs else []
            for part in found.parts[node]:
                for tensor, positions in zip(node.inputs, part.reads, strict=True):
                    want(tensor, mapping.axis, positions)
        elif steps := timelines.carried.get(node):
            assert isinstance(node.op, ops.Scan)
            for tensor in node.outputs:
                keep_all_wanted(tensor)
            for tensor in node.inputs[node.op.carries :]:
                want(tensor, 0, np.arange(steps.reusable.stop, tensor.shape[0]))
        else:
            for tensor in node.inputs:
                want(tensor)
    for port in graph.inputs:
        keep_all_wanted(port.tensor)
    return found


def _delay_line(timeline: Timeline, wanted: Array) -> range:
    """From the oldest wanted position that can be reused, up to where new values come in."""
    reusable = timeline.reusable
    oldest = next((position for position in reusable if wanted[position]), reusable.stop)
    return range(oldest, reusable.stop)


def _keep_or_compute(
    tensor: Tensor, timeline: Timeline, wanted: Array
) -> tuple[range, list[range]]:
    """The positions to keep, if that pays, and the runs to compute."""
    afresh, kept = _runs(wanted), _delay_line(timeline, wanted)
    if not kept:
        return kept, afresh
    missing = wanted.copy()
    missing[kept.start + timeline.shift : kept.stop + timeline.shift] = True  # for a later call
    missing[kept.start : kept.stop] = False
    beside = _runs(missing)
    saved_cycles = timeline.cycles * (sum(map(len, afresh)) - sum(map(len, beside)))
    kept_bytes = timeline.period * len(kept) * tensor.nbytes / len(wanted)
    if saved_cycles > CYCLES_PER_KEPT_BYTE * kept_bytes:
        return kept, beside
    return range(0), afresh


def _runs(wanted: Array) -> list[range]:
    """At most two runs that cover the wanted positions, with the widest gap left between them."""
    positions = np.flatnonzero(wanted)
    if not len(positions):
        return []
    gaps = np.diff(positions, prepend=positions[0])
    groups = np.split(positions, [gaps.argmax()]) if gaps.max() > 1 else [positions]
    return [range(int(group[0]), int(group[-1]) + 1) for group in groups]

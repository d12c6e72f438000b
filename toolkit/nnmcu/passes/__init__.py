"""Rewrites that make a graph cheaper: exactly for integers, and within rounding for floats."""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Graph, Node
from nnmcu.ops import Scan, prune, verify
from nnmcu.passes import (
    affine,
    channels,
    clamps,
    detections,
    duplicates,
    forests,
    fourier_basis,
    idioms,
    layout,
    loops,
    moves,
    spectra,
    tables,
    windows,
    zeros,
)
from nnmcu.passes.rewrite import Pass

PASSES: tuple[Pass, ...] = (
    forests.scaling_into_thresholds,
    forests.functions_into_leaves,
    forests.sum_into_forest,
    detections.detect_on_integers,
    moves.merge_reshapes,
    fourier_basis.recognise_fourier_basis,
    spectra.recognise_power,
    spectra.extend_spectrogram,
    spectra.absorb_framing,
    windows.batches_into_dilation,
    idioms.recognise_normalization,  # as the file spells it, and again in the new layout
    layout.absorb_transpositions,
    moves.drop_idle_moves,
    duplicates.share_duplicates,
    moves.sink_reshapes,
    moves.slice_earlier,
    moves.join_only_what_is_kept,
    moves.merge_concatenations,
    loops.last_step_from_carry,
    loops.drop_unread_stacks,
    windows.pad_into_window,
    windows.crop_into_window,
    zeros.zero_taps_into_dilation,
    windows.transpose_only_the_taps,
    windows.depthwise_as_convolution,
    clamps.bound_as_clip,
    idioms.recognise_activation,
    idioms.recognise_prelu,
    affine.merge_affine,
    affine.affine_into_producer,
    tables.tabulate,
    tables.pool_before_table,
    tables.skip_relabelling,
    clamps.clip_into_producer,
    idioms.recognise_normalization,
    affine.scale_into_softmax,
    affine.pool_before_affine,
    affine.affine_into_reader,
    channels.fold_constant_channels,
    channels.drop_unread_channels,
)
_MOST_ROUNDS = 8  # real models settle in fewer; the bound keeps the time linear for any


@np.errstate(all="ignore")  # weights may be infinite, and probes may overflow
def optimize(graph: Graph) -> Graph:
    """Apply the passes in order, inside loops too, until none changes anything."""
    for _ in range(_MOST_ROUNDS):
        before = graph
        for rewrite in (_optimize_loops, *PASSES):
            graph = _apply(rewrite, graph)
        if graph is before:
            break
    # Last, since the rewrites that look for a filter bank must see it whole.
    return _apply(zeros.split_into_bands, graph)


def _apply(rewrite: Pass, graph: Graph) -> Graph:
    """The very same graph, if the pass changes nothing."""
    rewritten = rewrite(graph)
    if (rewritten.nodes, rewritten.results) == (graph.nodes, graph.results):
        return graph
    return verify(prune(rewritten))


def _optimize_loops(graph: Graph) -> Graph:
    def inside(node: Node) -> Node:
        if not isinstance(node.op, Scan):
            return node
        body = optimize(node.op.body)
        return node if body is node.op.body else replace(node, op=replace(node.op, body=body))

    return replace(graph, nodes=tuple(map(inside, graph.nodes)))

"""Removing channels that are constant or that nothing reads. Training leaves many of both.

A constant channel goes into the biases of its readers, whose weights for it become zero. Then
tensors that hand their channels on to each other form a family, and a family that only layers
with weights write and read loses the channels that none of its readers needs.
"""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Op, Tensor
from nnmcu.ops import Conv, Dense, Depthwise, Elementwise, Pad, Pool, Reduce, Reshape, Weighted
from nnmcu.ops.movement import with_length
from nnmcu.passes.affine import response
from nnmcu.passes.intervals import intervals
from nnmcu.passes.rewrite import rebuilt, shared_weights
from nnmcu.passes.windows import is_padded

_GROUP = 4  # channels that the kernels handle at once


def fold_constant_channels(graph: Graph) -> Graph:
    known, shared = intervals(graph), shared_weights(graph)

    def folded(node: Node) -> Node:
        op, x = node.op, node.inputs[0]
        if not isinstance(op, Conv | Dense) or x not in known or id(op.weights) in shared:
            return node
        low, high = known[x].astype(op.bias.dtype) - x.zero_point
        constant = (low == high) & np.isfinite(low) & ((low == 0) | (not is_padded(op)))
        if not op.weights[..., constant].any():
            return node
        bias = op.bias + response(op, np.where(constant, low, 0))
        return replace(node, op=replace(op, weights=op.weights * ~constant, bias=bias))

    return replace(graph, nodes=tuple(map(folded, graph.nodes)))


def drop_unread_channels(graph: Graph) -> Graph:
    kept = _kept_channels(graph)
    new = {x: _narrowed(x, mask) for x, mask in kept.items()}
    nodes = [
        Node(
            node.name,
            _narrowed_op(node, kept),
            tuple(_narrowed_input(x, node, kept, new) for x in node.inputs),
            tuple(new.get(x, x) for x in node.outputs),
        )
        if kept.keys() & (*node.inputs, *node.outputs)
        else node
        for node in graph.nodes
    ]
    return rebuilt(graph, nodes, {})


def _hands_on(node: Node) -> bool:
    """Whether index i of the output's last axis depends only on channel i % n of the inputs."""
    op, x, y = node.op, node.inputs[0], node.output
    if not (x.shape and y.shape):
        return False
    if isinstance(op, Elementwise):
        return all(each.shape[-1] == y.shape[-1] or each.data is not None for each in node.inputs)
    if isinstance(op, Reshape):
        return y.shape[-1] % x.shape[-1] == 0
    return isinstance(op, Depthwise | Pool | Pad | Reduce) and x.shape[-1] == y.shape[-1]


def _kept_channels(graph: Graph) -> dict[Tensor, Array]:
    """For each tensor that loses channels, a mask of those that stay."""
    shared = shared_weights(graph)
    whole = {*graph.sources, *graph.results}  # tensors that must keep every channel
    needed: dict[Tensor, Array] = {}
    families: dict[Tensor, list[Tensor]] = {}
    for node in reversed(graph.nodes):
        op, y = node.op, node.output
        free = not (isinstance(op, Weighted) and id(op.weights) in shared)
        if not (free and (_hands_on(node) or isinstance(op, Conv | Dense))):
            whole.update(node.inputs, node.outputs)
            needed.update({x: np.ones(x.shape[-1:], bool) for x in node.inputs})
            continue
        wanted = needed.get(y, np.zeros(y.shape[-1], bool)) | (y in whole)
        for x in (each for each in node.inputs if each.data is None):
            if isinstance(op, Conv | Dense):
                reads = _any_row(op.weights[wanted], x.shape[-1])
            else:
                reads = _any_row(wanted, x.shape[-1])
                _join(families, x, y)
            needed[x] = needed.get(x, False) | reads
    writers = {node.output for node in graph.nodes if isinstance(node.op, Weighted)}
    kept: dict[Tensor, Array] = {}
    every = (families.get(x, [x]) for x in needed)
    for family in {family[0]: family for family in every}.values():
        if not whole.isdisjoint(family):
            continue
        count = min(x.shape[-1] for x in family)
        if any(x.shape[-1] != count for x in writers.intersection(family)):
            continue
        mask = _any_row(np.concatenate([needed[x] for x in family]), count)
        group = _GROUP if count % _GROUP == 0 else 1
        spare = -mask.sum() % group if mask.any() else group
        mask[np.flatnonzero(~mask)[:spare]] = True
        if not mask.all():
            kept |= {x: np.resize(mask, x.shape[-1]) for x in family}
    return kept


def _any_row(values: Array, length: int) -> Array:
    return np.asarray(values.reshape(-1, length).any(0))


def _join(families: dict[Tensor, list[Tensor]], a: Tensor, b: Tensor) -> None:
    small, large = sorted((families.setdefault(x, [x]) for x in (a, b)), key=len)
    if small is not large:
        large += small
        families.update(dict.fromkeys(small, large))


def _narrowed(x: Tensor, mask: Array) -> Tensor:
    shape = with_length(x.shape, len(x.shape) - 1, int(mask.sum()))
    return replace(x, shape=shape, data=None if x.data is None else x.data[..., mask])


def _narrowed_input(
    x: Tensor, node: Node, kept: dict[Tensor, Array], new: dict[Tensor, Tensor]
) -> Tensor:
    for_each_channel = x.data is not None and x.shape[-1] > 1
    return _narrowed(x, kept[node.output]) if for_each_channel else new.get(x, x)


def _narrowed_op(node: Node, kept: dict[Tensor, Array]) -> Op:
    op, x, y = node.op, node.inputs[0], node.output
    if isinstance(op, Reshape):
        return Reshape(_narrowed(y, kept[y]).shape)
    if isinstance(op, Conv | Dense) and x in kept:
        op = replace(op, weights=np.ascontiguousarray(op.weights[..., kept[x]]))
    return op.select(kept[y]) if isinstance(op, Weighted) and y in kept else op

"""Float rewrites of layers with weights, for cheaper inputs or for finer weights."""

from dataclasses import replace

import numpy as np

from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.ops import NO_CLAMP, Binary, Convert, Weighted, all_nodes
from nnmcu.passes.rewrite import Rewriter, in_loops_too, rule
from nnmcu.quantize.groups import find_groups
from nnmcu.quantize.weights import plain_scales

_WORTH_A_COPY = 4096  # weights, for which 8-bit inputs save a tenth of a step


def copy_states(graph: Graph) -> Graph:
    """A state is always wide, but a large product reads a copy with a width of its own."""
    groups = find_groups(graph)
    large = {
        node.output
        for node in all_nodes(graph)
        if isinstance(node.op, Weighted)
        and node.op.weights.size >= _WORTH_A_COPY
        and groups[node.inputs[0]].recurrent
    }

    @rule(Weighted)
    def read_a_copy(builder: Rewriter, node: Node, op: Weighted) -> Tensor | None:
        return (
            builder.add(op, builder.add(Convert(), *node.inputs)) if node.output in large else None
        )

    return in_loops_too(graph, read_a_copy)


def split_weights(graph: Graph, everywhere: bool, power_of_two: bool) -> Graph:
    """Each product in two: of weights that 8 bits hold exactly, and of what those leave over.

    Unless `everywhere`, only those of recurrences. With none to split, it is the same graph.
    """
    groups = find_groups(graph)
    names: dict[str, None] = {}

    @rule(Weighted)
    def in_two(builder: Rewriter, node: Node, op: Weighted) -> Tensor | None:
        if not (everywhere or groups[node.output].recurrent):
            return None
        names[node.name] = None
        steps = plain_scales(op.matrix, 0, power_of_two)
        coarse = (np.round(op.matrix / steps) * steps).astype(np.float32).reshape(op.weights.shape)
        parts = (
            builder.add(replace(op, weights=weights, bias=bias, clamp=NO_CLAMP), *node.inputs)
            for weights, bias in ((coarse, op.bias), (op.weights - coarse, np.zeros_like(op.bias)))
        )
        return builder.add(Binary("add", clamp=op.clamp), *parts)

    split = in_loops_too(graph, in_two)
    layers = "All layers" if everywhere else ", ".join(names)
    note = f"{layers}: the weights need 16 bits, so each product runs twice."
    return replace(split, notes=(*graph.notes, note)) if names else graph

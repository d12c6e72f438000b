"""One run of the float graph over the samples, and the scales and weights that follow from it."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT8, Array, Graph, Node, Quant, Tensor
from nnmcu.ops import SOFTMAX_QUANT, Clamp, Compare, Pool, Softmax, Unary
from nnmcu.quantize import bounds
from nnmcu.quantize.groups import Group
from nnmcu.quantize.measure import run_float
from nnmcu.quantize.ranges import Range, counts, lattice, pixel_span
from nnmcu.quantize.recipe import FLOAT_BITS
from nnmcu.quantize.walk import weighted, weighted_layers
from nnmcu.quantize.weights import Moments, Rounded, round_weights

USUAL_HEADROOM = 4.0
_SURE_LOGIT = 5.0  # a probability of 0.993


@dataclass(frozen=True)
class Calibration:
    """Everything needed to convert the graph, whichever groups are then made 16 bits wide."""

    graph: Graph
    groups: dict[Tensor, Group]
    narrow: dict[Group, Quant]
    wide: dict[Group, Quant]
    reach: dict[Group, float]  # the largest magnitude seen
    weights: dict[Node, Rounded]
    exact_in_8_bits: frozenset[Group]  # inputs with no more than 8 bits to begin with, as pixels


def calibrate(
    graph: Graph,
    groups: dict[Tensor, Group],
    inputs: Sequence[Array],
    power_of_two: bool,
    headroom: float = USUAL_HEADROOM,
    weight_bits: Callable[[Node], int] = lambda node: 8,
) -> Calibration:
    """`headroom` is that of a 16-bit range over the largest value seen, where nothing limits it."""
    ranges = {group: Range() for tensor, group in groups.items() if tensor.dtype == FLOAT32}
    layers = [(nodes, Moments(weighted(nodes[0]))) for nodes in weighted_layers(graph)]
    _observe(graph, inputs, ranges, layers)
    _add_unseen_answers(groups, ranges)

    def reach(tensor: Tensor) -> float:
        return ranges[groups[tensor]].reach if tensor.dtype == FLOAT32 else 0.0

    narrow, wide = {}, {}
    for group, seen in ranges.items():
        if not group.exact:
            limits = _overlap(bounds.written(group, seen.span), bounds.distinguished(group, reach))
            narrow[group] = seen.narrow(limits, power_of_two)
            wide[group] = seen.wide(limits, _headroom(graph, group, reach, headroom))
            if _is_inner_softmax(group) and limits == (0, 1) and seen.reach > 0.5:
                narrow[group] = SOFTMAX_QUANT[INT8]  # its own scale, which spares a conversion
    exact_in_8_bits = set()
    for port, values in zip(graph.inputs, inputs, strict=True):
        group = groups[port.tensor]
        if group in narrow and len(group.inputs) == 1 and not (group.writers or power_of_two):
            given = port.to_tensor(values)
            if grid := lattice(given) or pixel_span(given):
                narrow[group] = grid
                exact_in_8_bits.add(group)
            if not any(isinstance(node.op, Pool) for node, _ in group.readers):  # means are finer
                wide[group] = counts(given, wide[group]) or wide[group]
    weights = {}
    for nodes, moments in layers:
        if (source := groups[nodes[0].inputs[0]]) in wide:
            bits = max(map(weight_bits, nodes))
            rounded = round_weights(moments, wide[source].scale, power_of_two, bits)
            weights.update(dict.fromkeys(nodes, rounded))
    reaches = {group: seen.reach for group, seen in ranges.items()}
    return Calibration(graph, groups, narrow, wide, reaches, weights, frozenset(exact_in_8_bits))


def _add_unseen_answers(groups: dict[Tensor, Group], ranges: dict[Group, Range]) -> None:
    """A comparison or a detector must be able to say yes and no, whatever the samples were."""
    for group, seen in ranges.items():
        for node in group.writers:
            detects = group.outputs and isinstance(node.op, Unary) and node.op.function == "sigmoid"
            if (detects and group.chosen_bits != FLOAT_BITS) or isinstance(node.op, Compare):
                seen.include(1.0)
            if detects and (logits := ranges.get(groups[node.inputs[0]])):
                logits.include(-_SURE_LOGIT)
                logits.include(_SURE_LOGIT)


def _is_inner_softmax(group: Group) -> bool:
    softmaxes = [isinstance(node.op, Softmax) and not node.op.log for node in group.writers]
    return softmaxes == [True] and not group.outputs


def _headroom(graph: Graph, group: Group, reach: Callable[[Tensor], float], usual: float) -> float:
    """Of a 16-bit range over the largest value seen."""
    if group.recurrent and (graph.states or group.inputs):
        return 4.0  # a stream runs for longer than any calibration
    for node, _ in group.readers:
        low, high = bounds.takes(node, reach(node.output))
        if isinstance(node.op, Unary) and math.isinf(high - low):
            return 1.5  # an interpolated table has to span it all
    return 2.0 if group.recurrent else usual  # in a loop, rounding errors add up


def _overlap(first: Clamp, second: Clamp) -> Clamp:
    """What both have in common, stretched to hold zero."""
    return min(max(first[0], second[0]), 0), max(min(first[1], second[1]), 0)


def _observe(
    graph: Graph,
    inputs: Sequence[Array],
    ranges: dict[Group, Range],
    layers: list[tuple[list[Node], Moments]],
) -> None:
    """Ranges come from the values that are used: not those that a slice or a maximum drops."""
    uses: dict[Tensor, list[tuple[Range, Node | None]]] = defaultdict(list)
    for group, seen in ranges.items():
        for node, tensor in group.uses:
            uses[tensor].append((seen, node))
    feeds: dict[Tensor, list[Moments]] = defaultdict(list)
    for nodes, moments in layers:
        for node in nodes:
            feeds[node.inputs[0]].append(moments)

    def observe(tensor: Tensor, values: Array) -> None:
        for seen, node in uses.get(tensor, ()):
            seen.add(bounds.deciding(node, values))
        for moments in feeds.get(tensor, ()):
            moments.add(values)

    for tensor in uses:
        if tensor.data is not None:
            observe(tensor, np.nan_to_num(tensor.data[None], posinf=0, neginf=0))
    run_float(graph, inputs, observe)

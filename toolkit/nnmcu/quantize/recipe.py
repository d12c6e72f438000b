"""What the user asks of the quantiser, and the precisions of single layers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from nnmcu.choices import DEFAULT_GOAL_DB, LayerPrecision, Precision, check_choice
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Graph, Tensor
from nnmcu.ops import all_nodes
from nnmcu.quantize.groups import Group, find_groups
from nnmcu.settings import suggest

FLOAT_BITS = 32
_BITS = {"int8": 8, "int16": 16, "float32": FLOAT_BITS}


@dataclass(frozen=True)
class Recipe:
    """The options of `quantize`, which explains them."""

    precision: Precision = "auto"
    goal_db: float = DEFAULT_GOAL_DB
    power_of_two: bool = False
    layer_precisions: Mapping[str, str] = field(default_factory=dict)
    time_axis: int | None = None

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, Precision)
        for layer, precision in self.layer_precisions.items():
            check_choice(f"the precision of {layer}", precision, LayerPrecision)
        if not math.isfinite(self.goal_db):
            raise BadInput(
                f"the accuracy goal cannot be {self.goal_db}", "give decibels, such as 45"
            )

    def layer_bits(self, graph: Graph) -> dict[str, int]:
        """The width of each layer and input that is named. A later pattern wins."""
        names = [port.name for port in graph.inputs] + [node.name for node in all_nodes(graph)]
        bits: dict[str, int] = {}
        for pattern, precision in self.layer_precisions.items():
            found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
            if not found:
                raise BadInput(
                    f"the model has no layer {pattern!r} (fused layers share one name)",
                    suggest(pattern, list(dict.fromkeys(names))),
                )
            bits |= dict.fromkeys(found, _BITS[precision])
        return bits


def groups_with_widths(graph: Graph, layer_bits: Mapping[str, int]) -> dict[Tensor, Group]:
    """The graph's groups, with `chosen_bits` set on those that the named layers read and write.

    Where two layers disagree about a tensor, the wider wins. A float layer reads 16 bits from an
    integer layer before it, which would otherwise have to run in float too.
    """
    groups = find_groups(graph)

    def choose(group: Group, bits: int) -> None:
        group.chosen_bits = max(bits, group.chosen_bits or 0)

    for port in graph.inputs:
        if port.name in layer_bits:
            choose(groups[port.tensor], layer_bits[port.name])
    for node in all_nodes(graph):
        if bits := layer_bits.get(node.name):
            for group in (groups[tensor] for tensor in node.outputs):
                choose(group, bits)
            for group in (groups[tensor] for tensor in node.inputs):
                choose(group, min(bits, 16) if group.writers else bits)
    return groups

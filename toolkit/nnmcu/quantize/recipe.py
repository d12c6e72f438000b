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
from nnmcu.quantize.spectra import least_bits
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
        """The width of each layer and input that has one of its own. A later pattern wins."""
        names = [port.name for port in graph.inputs] + [node.name for node in all_nodes(graph)]
        bits: dict[str, int] = {}
        if self.precision == "float32":
            bits = {node.name: FLOAT_BITS for node in all_nodes(graph)}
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

    A tensor has the width of the layer that writes it, if that is named, and else of the widest
    that reads it. A float layer reads 16 bits from one that would otherwise have to be float too.
    """
    groups = find_groups(graph)
    inputs = {port.tensor: port.name for port in graph.inputs}
    for group in set(groups.values()):
        writers = [node.name for node in group.writers] + [inputs[x] for x in group.inputs]
        written = [layer_bits[name] for name in writers if name in layer_bits]
        read = [layer_bits[node.name] for node, _ in group.readers if node.name in layer_bits]
        if written:
            group.chosen_bits = max(written)
        elif read:
            group.chosen_bits = min(max(read), 16) if group.writers else max(read)
    for tensor, bits in least_bits(graph):
        groups[tensor].chosen_bits = groups[tensor].chosen_bits or bits
    return groups

"""The quantiser's result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from nnmcu.ir.graph import FLOAT32, Array, Graph, Node, Op
from nnmcu.ops import all_nodes
from nnmcu.quantize.calibrate import Calibration
from nnmcu.quantize.convert import Conversion, Widths
from nnmcu.quantize.groups import Group
from nnmcu.quantize.recipe import FLOAT_BITS, Recipe
from nnmcu.quantize.walk import all_tensors

Outcome = Literal[
    "int4", "int8", "int16", "mixed", "integers and float32", "float16", "float32", "file"
]
Fits = Callable[["Quantized"], bool]


@dataclass(frozen=True)
class Request:
    """What the quantiser was given, from which the model can be made in another precision."""

    graph: Graph
    calibration: Sequence[Array] | None
    recipe: Recipe


@dataclass(frozen=True)
class Flaw:
    """Why the calibration samples show that an integer graph must not be trusted."""

    reason: str
    decibels: float = -math.inf
    is_drift: bool = False  # it shows only in a long run, which the user's data may not be


@dataclass(frozen=True)
class Quantized:
    """A graph in its final precision, and how it came to have it."""

    graph: Graph
    precision: Outcome
    widened: tuple[str, ...] = ()  # the inputs and layers that `auto` gave more than 8 bits
    narrow: Graph | None = None  # the graph without that widening
    held_out_db: float | None = None  # `auto`'s result on the calibration samples kept aside
    float_ops: dict[Op, Op] = field(default_factory=dict)  # each weighted op, before rounding
    flaw: Flaw | None = None  # of a precision that the user fixed
    request: Request | None = field(default=None, repr=False)
    # From `auto`: finds the most accurate narrower model for which a function says that it fits.
    within: Callable[[Fits], Quantized | None] | None = field(default=None, repr=False)

    def unrounded(self, node: Node) -> Op:
        """The node's op with the weights that it had in float, if they are known."""
        return self.float_ops.get(node.op, node.op)

    def noted(self, *notes: str) -> Quantized:
        return replace(self, graph=replace(self.graph, notes=self.graph.notes + notes))


def is_quantized(graph: Graph) -> bool:
    return any(tensor.quant and tensor.data is None for tensor in all_tensors(graph))


def converted(calibration: Calibration, widths: Widths) -> Quantized:
    conversion = Conversion(calibration, widths)
    graph = conversion.graph()
    notes = []
    if layers := ", ".join(dict.fromkeys(conversion.float_layers)):
        notes.append(f"These layers have a step with no integer form, run in float: {layers}.")
    used = [group for group in calibration.wide if group.writers or group.inputs]
    floats = [group for group in used if widths.bits(group) == FLOAT_BITS]
    bits = {widths.bits(group) for group in used if not group.recurrent}
    outcome: Outcome = "int8" if bits <= {8} else "mixed"
    if floats:
        outcome = "integers and float32"
        notes.append(
            f"These inputs and layers are float32: {', '.join(names(calibration, floats))}."
        )
    return Quantized(graph, outcome, float_ops=conversion.float_ops).noted(*notes)


def computes_in_integers(graph: Graph) -> bool:
    """Whether any node both reads and writes quantised values."""
    return any(
        node.output.quant and all(tensor.dtype != FLOAT32 for tensor in node.inputs)
        for node in all_nodes(graph)
    )


def names(calibration: Calibration, groups: Sequence[Group]) -> tuple[str, ...]:
    """The inputs and layers that write to the groups, in the graph's order."""
    inputs = {tensor for group in groups for tensor in group.inputs}
    writers = {node for group in groups for node in group.writers}
    found = [port.name for port in calibration.graph.inputs if port.tensor in inputs]
    found += [node.name for node in all_nodes(calibration.graph) if node in writers]
    return tuple(dict.fromkeys(found))

"""From a float graph to one of the precision that the user asked for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from nnmcu.choices import DEFAULT_GOAL_DB, DEFAULT_MIN_SQNR_DB, Precision, check_choice
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, Array, Graph, Node, Op
from nnmcu.ops import all_nodes
from nnmcu.quantize.calibrate import Calibration, calibrate
from nnmcu.quantize.checks import check_activations, check_weights
from nnmcu.quantize.convert import Conversion
from nnmcu.quantize.equalize import equalize
from nnmcu.quantize.features import absorb_normalization
from nnmcu.quantize.groups import Group, find_groups
from nnmcu.quantize.halves import with_half_weights
from nnmcu.quantize.measure import fidelity_db
from nnmcu.quantize.prepare import prepare
from nnmcu.quantize.walk import all_tensors
from nnmcu.quantize.widen import choose_weights, choose_wide

_FEW_SAMPLES = 16


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    precision: Literal["int8", "int16", "mixed", "float16", "float32", "file"]
    widened: tuple[str, ...] = ()  # the inputs and layers that `auto` made 16 bits wide
    narrow: Graph | None = None  # the graph without that widening
    held_out_db: float | None = None  # `auto`'s result on the calibration samples kept aside
    float_ops: dict[Op, Op] = field(default_factory=dict)  # each weighted op, before rounding

    def unrounded(self, node: Node) -> Op:
        """The node's op with the weights that it had in float, if they are known."""
        return self.float_ops.get(node.op, node.op)


def is_quantized(graph: Graph) -> bool:
    return any(tensor.quant and tensor.data is None for tensor in all_tensors(graph))


def quantize(
    graph: Graph,
    calibration: Sequence[Array] | None,
    precision: Precision = "auto",
    goal_db: float = DEFAULT_GOAL_DB,
    power_of_two: bool = False,
) -> Quantized:
    """`calibration` has real samples for each input. A quantised graph keeps its own numbers."""
    check_choice("precision", precision, Precision)
    if not np.isfinite(goal_db):
        raise BadInput(f"the accuracy goal cannot be {goal_db}", "give decibels, such as 45")
    if is_quantized(graph):
        return Quantized(graph, "file")
    check_weights(graph)
    if precision == "float16":
        return Quantized(with_half_weights(graph), "float16")
    if precision == "float32" or (precision == "auto" and calibration is None):
        return Quantized(graph, "float32")
    if calibration is None or not len(calibration[0]):
        raise BadInput(
            f"{precision} needs samples, from which to find the range of each layer",
            hint="give --calib FILE, with a hundred or so inputs like those the device will see",
        )
    check_activations(graph, calibration)
    result = _to_integers(graph, calibration, precision, goal_db, power_of_two)
    flaw = _flaw(graph, result.graph, calibration, min(goal_db, DEFAULT_MIN_SQNR_DB))
    if flaw is None:
        return result
    if precision == "auto":
        return Quantized(_noted(graph, f"The model stays float32, as {flaw}."), "float32")
    return replace(result, graph=_noted(result.graph, f"{precision} is unsafe here, as {flaw}."))


def _flaw(graph: Graph, quantized: Graph, inputs: Sequence[Array], least_db: float) -> str | None:
    """Why the integer graph must not be trusted, if there is a reason."""
    if all(each.min() == each.max() for each in inputs):
        return "the calibration samples hold one value throughout, and show no range"
    real = any(port.tensor.dtype == FLOAT32 for port in graph.outputs)  # labels have no SQNR
    if real and (decibels := fidelity_db(graph, quantized, inputs)) < least_db:
        return f"integers leave an output only {decibels:.1f} dB on the calibration samples"
    return None


def _noted(graph: Graph, *notes: str) -> Graph:
    return replace(graph, notes=graph.notes + notes)


def _to_integers(
    graph: Graph,
    inputs: Sequence[Array],
    precision: Literal["auto", "int8", "int16"],
    goal_db: float,
    power_of_two: bool,
) -> Quantized:
    graph = equalize(absorb_normalization(prepare(graph)), inputs)
    if (count := len(inputs[0])) < _FEW_SAMPLES:
        note = f"Few samples calibrated the model ({count}), so new ones may leave its ranges."
        graph = _noted(graph, note)
    calibrated = calibrate(graph, find_groups(graph), inputs, power_of_two)
    if precision == "auto":
        return _automatic(calibrated, inputs, goal_db, power_of_two)
    return _converted(calibrated, calibrated.wide if precision == "int16" else (), precision)


def _automatic(
    plain: Calibration, inputs: Sequence[Array], goal_db: float, power_of_two: bool
) -> Quantized:
    narrow = _converted(plain, (), "int8")
    trials = choose_weights(plain, inputs, goal_db, power_of_two)
    chosen, wide = trials.whole, choose_wide(trials, goal_db)
    changed = [*wide, *(each for each in chosen.wide if each.recurrent and chosen is not plain)]
    if not changed:
        return replace(narrow, held_out_db=trials.output_db(wide))
    mixed = _converted(chosen, wide, "mixed")
    return replace(
        mixed,
        widened=_names(chosen.graph, changed),
        narrow=narrow.graph,
        held_out_db=trials.output_db(wide),
        float_ops=narrow.float_ops | mixed.float_ops,
    )


def _names(graph: Graph, groups: Sequence[Group]) -> tuple[str, ...]:
    """The inputs and layers that write to the groups, in the graph's order."""
    inputs = {tensor for group in groups for tensor in group.inputs}
    layers = {node.name for group in groups for node in group.writers}
    names = [port.name for port in graph.inputs if port.tensor in inputs]
    names += [node.name for node in all_nodes(graph) if node.name in layers]
    return tuple(dict.fromkeys(names))


def _converted(
    calibration: Calibration, wide: Collection[Group], precision: Literal["int8", "int16", "mixed"]
) -> Quantized:
    conversion = Conversion(calibration, wide)
    graph = conversion.graph()
    notes = [
        f"Input {port.name} has a scale for each feature: use the header's function to quantise it."
        for port in graph.inputs
        if port.gain is not None
    ]
    if layers := ", ".join(dict.fromkeys(conversion.float_layers)):
        notes.append(f"These layers have a step with no integer form, run in float: {layers}.")
    return Quantized(_noted(graph, *notes), precision, float_ops=conversion.float_ops)

"""Refusing values that are not finite, which no range can hold."""

from collections.abc import Sequence

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.ops import Weighted
from nnmcu.quantize.measure import run_float
from nnmcu.quantize.walk import all_nodes


def check_weights(graph: Graph) -> None:
    """Other constants may be infinite, as masks and limits are, but never NaN."""
    for node in all_nodes(graph):
        weights = [node.op.weights, node.op.bias] if isinstance(node.op, Weighted) else []
        constants = [tensor.data for tensor in node.inputs if tensor.data is not None]
        if not all(np.isfinite(w).all() for w in weights) or any(
            np.isnan(c).any() for c in constants
        ):
            raise BadInput(
                f"{node.name}: the weights hold NaN or infinity",
                hint="training probably diverged: save the model from an earlier checkpoint",
            )


def check_activations(graph: Graph, inputs: Sequence[Array]) -> None:
    if _first_fault(graph, inputs) is None:
        return
    sound, faulty = 0, len(inputs[0])  # numbers of leading samples
    while faulty - sound > 1:
        count = (sound + faulty) // 2
        if _first_fault(graph, [each[:count] for each in inputs]) is None:
            sound = count
        else:
            faulty = count
    raise BadInput(
        f"{_first_fault(graph, [each[:faulty] for each in inputs])} holds NaN or infinity "
        f"for calibration sample {sound} (counting from 0)",
        hint="check that the samples are scaled as in training, or use --precision float32",
    )


def _first_fault(graph: Graph, inputs: Sequence[Array]) -> str | None:
    faults = []

    def observe(tensor: Tensor, values: Array) -> None:
        if not np.isfinite(values).all():
            faults.append(tensor.name)

    run_float(graph, inputs, observe)
    return faults[0] if faults else None

"""Refusing values that are not finite, which no range can hold."""

import bisect
from collections.abc import Sequence

import numpy as np

from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph, Tensor
from nnmcu.ops import Weighted, all_nodes
from nnmcu.quantize.bounds import deciding
from nnmcu.quantize.groups import find_groups
from nnmcu.quantize.measure import run_float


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
    """Minus infinity is sound where it ends in a softmax or a maximum, as a mask does."""
    groups = find_groups(graph)

    def first_fault(count: int) -> str | None:
        faults = []

        def observe(tensor: Tensor, values: Array) -> None:
            for node, used in [] if np.isfinite(values).all() else groups[tensor].uses:
                if used is tensor and not np.isfinite(deciding(node, values)).all():
                    faults.append(tensor.name)

        with np.errstate(all="ignore"):
            run_float(graph, [each[:count] for each in inputs], observe)
        return faults[0] if faults else None

    counts = range(1, len(inputs[0]) + 1)
    if first_fault(len(counts)) is not None:
        sample = bisect.bisect(counts, False, key=lambda count: first_fault(count) is not None)
        raise BadInput(
            f"{first_fault(sample + 1)} holds NaN or infinity for calibration sample {sample} "
            "(counting from 0)",
            hint="check that the samples are scaled as in training, or use --precision float32",
        )

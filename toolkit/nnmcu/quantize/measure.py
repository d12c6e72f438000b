"""Running graphs on real values, and measuring how close their results are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Graph, Op, Tensor
from nnmcu.ops import MatMul, Scan, Weighted, evaluate
from nnmcu.ops.evaluate import Observer
from nnmcu.quantize.walk import map_ops

_EXACT_DB = 200.0
_CHECKED_ELEMENTS = 1 << 21
_LEAST_TO_VARY = 16  # fewer values may lie close together by chance


def sqnr_db(reference: Array, values: Array) -> float:
    """Signal over error power, held within 200 dB either way so that it is always a number."""
    exact = np.asarray(reference, np.float64)
    signal, error = np.sum(exact**2), np.sum((np.reshape(values, exact.shape) - exact) ** 2)
    if error == 0:
        return _EXACT_DB
    with np.errstate(all="ignore"):
        decibels = np.nan_to_num(10 * np.log10(signal / error), nan=-_EXACT_DB)
    return float(np.clip(decibels, -_EXACT_DB, _EXACT_DB))


def variation_db(reference: Array, values: Array) -> float:
    """The SQNR about the reference's mean, since an output of 1000 +/- 1 hides any error in 60 dB.

    A constant has nothing to lose, nor has a sigmoid or a tanh that stays at its limit.
    """
    saturated = np.allclose(np.abs(reference), 1, atol=0.05) and np.abs(reference).max() <= 1
    if reference.size < _LEAST_TO_VARY or reference.min() == reference.max() or saturated:
        return _EXACT_DB
    mean = reference.mean(dtype=np.float64)
    return sqnr_db(reference - mean, values - mean)


def worst_variation_db(references: Sequence[Array], outputs: Sequence[Array]) -> float:
    pairs = zip(references, outputs, strict=True)
    return min((variation_db(*p) for p in pairs if p[0].dtype == FLOAT32), default=_EXACT_DB)


def worst_db(references: Sequence[Array], outputs: Sequence[Array]) -> float:
    """The SQNR of the worst output. Labels and indices count only if there is nothing else."""
    pairs = list(zip(references, outputs, strict=True))
    return min(sqnr_db(*pair) for pair in [p for p in pairs if p[0].dtype == FLOAT32] or pairs)


def strict_db(references: Sequence[Array], outputs: Sequence[Array]) -> float:
    """The SQNR of the worst output, with no credit for a constant offset."""
    return min(worst_db(references, outputs), worst_variation_db(references, outputs))


@dataclass(frozen=True, eq=False)
class _InDouble(Op):
    """In float32, a product's last bit depends on the processor and on the number of threads."""

    op: Op

    def real(self, *values: Array) -> Array:
        return self.op.real(*(each.astype(np.float64) for each in values))


def run_float(
    graph: Graph, inputs: Sequence[Array], observe: Observer | None = None
) -> list[Array]:
    given = [port.to_tensor(values) for port, values in zip(graph.inputs, inputs, strict=True)]
    graph = map_ops(
        graph, lambda n: _InDouble(n.op) if isinstance(n.op, Weighted | MatMul) else n.op
    )
    return evaluate(graph, given, real=True, observe=observe)


def run_integer(
    graph: Graph, inputs: Sequence[Array], observe: Observer | None = None
) -> list[Array]:
    """Real outputs for real inputs, computed as the device computes them. `observe` sees raw."""
    given = [port.to_raw(values) for port, values in zip(graph.inputs, inputs, strict=True)]
    outputs = zip(graph.outputs, evaluate(graph, given, observe=observe), strict=True)
    return [port.tensor.to_real(raw) for port, raw in outputs]


def fidelity_db(graph: Graph, quantized: Graph, inputs: Sequence[Array]) -> float:
    """`strict_db` of the quantised graph against the float one, on some of the samples."""
    inputs = affordable(graph, inputs, _CHECKED_ELEMENTS)
    return strict_db(run_float(graph, inputs), run_integer(quantized, inputs))


def affordable(graph: Graph, inputs: Sequence[Array], elements: int) -> list[Array]:
    """Samples for which the graph computes about that many values, and at least four."""
    count = max(min(elements // computed_values(graph), 512), 4)
    stride = 1 if graph.states else max(len(inputs[0]) // count, 1)
    return [values[::stride][:count] for values in inputs]


def computed_values(graph: Graph) -> int:
    """How many values one run reads and computes."""
    total = sum(tensor.size for tensor in graph.sources)
    for node in graph.nodes:
        total += sum(tensor.size for tensor in node.outputs)
        if isinstance(node.op, Scan):
            total += node.inputs[-1].shape[0] * computed_values(node.op.body)
    return total


def covered(tensor: Tensor) -> tuple[float, float]:
    """The least and the greatest real value that a quantised tensor holds."""
    low, high = tensor.to_real(np.array(tensor.limits))
    return float(low), float(high)

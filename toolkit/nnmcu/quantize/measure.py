"""Running graphs on real values, and measuring how close their results are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ir.graph import FLOAT32, Array, Graph, Op, Tensor
from nnmcu.ops import MatMul, Scan, Weighted, evaluate
from nnmcu.ops.evaluate import Observer
from nnmcu.passes.rewrite import map_ops
from nnmcu.quantize.decibels import sqnr_db, variation_db
from nnmcu.quantize.quantities import faint_db, probabilities, quantities

_CHECKED_ELEMENTS = 1 << 21


def worst_db(references: Sequence[Array], outputs: Sequence[Array]) -> float:
    """The SQNR of the worst output. Labels and indices count only if there is nothing else."""
    pairs = list(zip(references, outputs, strict=True))
    return min(sqnr_db(*pair) for pair in [p for p in pairs if p[0].dtype == FLOAT32] or pairs)


def strict_db(
    graph: Graph, references: Sequence[Array], outputs: Sequence[Array], offset_db: float = 0.0
) -> float:
    """The SQNR of the graph's worst output, or of the worst quantity within one.

    A constant offset may account for at most `offset_db` of it.
    """
    scores = []
    for n, (wanted, found, marks) in enumerate(
        zip(references, outputs, probabilities(graph), strict=True)
    ):
        if wanted.dtype != FLOAT32:
            continue
        if (faint := faint_db(wanted, found, marks)) is not None:
            scores.append(faint)
            continue
        scores += [sqnr_db(wanted, found), variation_db(wanted, found) + offset_db]
        for each in () if n in graph.feedback.values() else quantities(wanted, found, marks):
            if each.sqnr_db is not None:
                scores.append(each.sqnr_db)
            if each.variation_db is not None:
                scores.append(each.variation_db + offset_db)
    return min(scores) if scores else worst_db(references, outputs)


@dataclass(frozen=True, eq=False)
class _InDouble(Op):
    """In float32, a product's last bit depends on the processor and on the number of threads."""

    op: Op

    def real(self, *values: Array) -> Array:
        return self.op.real(*(each.astype(np.float64) for each in values))


def run_float(
    graph: Graph, inputs: Sequence[Array], observe: Observer | None = None
) -> list[Array]:
    """States that the caller keeps are taken from `inputs`: see `streams.as_stream`."""
    given = [port.to_tensor(values) for port, values in zip(graph.inputs, inputs, strict=True)]
    graph = map_ops(
        graph, lambda n: _InDouble(n.op) if isinstance(n.op, Weighted | MatMul) else n.op
    )
    return evaluate(graph, given, real=True, observe=observe)


def run_integer(
    graph: Graph, inputs: Sequence[Array], observe: Observer | None = None
) -> list[Array]:
    """Real outputs for real inputs, computed as firmware computes them. `observe` sees raw."""
    given = [port.to_raw(values) for port, values in zip(graph.inputs, inputs, strict=True)]
    raw = evaluate(graph, given, observe=observe, closed_loop=True)
    return [port.tensor.to_real(values) for port, values in zip(graph.outputs, raw, strict=True)]


def fidelity_db(graph: Graph, quantized: Graph, inputs: Sequence[Array], offset_db: float) -> float:
    """`strict_db` of the quantised graph against the float one, on some samples or a stream."""
    if not graph.is_stream:
        inputs = affordable(graph, inputs, _CHECKED_ELEMENTS)
    return strict_db(graph, run_float(graph, inputs), run_integer(quantized, inputs), offset_db)


def affordable(graph: Graph, inputs: Sequence[Array], elements: int) -> list[Array]:
    """Samples for which the graph computes about that many values, and at least four."""
    count = max(min(elements // computed_values(graph), 512), 4)
    stride = 1 if graph.is_stream else max(len(inputs[0]) // count, 1)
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

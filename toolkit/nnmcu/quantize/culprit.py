"""The layer that costs the output most, found by quantising one layer at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from nnmcu.ir.graph import Array, Node, Op, Tensor
from nnmcu.ops import all_nodes, evaluate
from nnmcu.quantize.measure import affordable, covered, run_float, strict_db
from nnmcu.quantize.precision import Quantized
from nnmcu.quantize.walk import map_ops

Fault = Literal["clipping", "rounding", "weights"]
_FAULTS: tuple[Fault, ...] = ("clipping", "rounding", "weights")
_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Culprit:
    layer: str
    cause: str
    remedy: str


def find_culprit(quantized: Quantized, inputs: Sequence[Array]) -> Culprit | None:
    """None for a graph in float."""
    graph = quantized.graph
    layers = {port.name: port.tensor for port in graph.inputs if port.tensor.quant}
    layers |= {node.name: node.output for node in all_nodes(graph) if node.output.quant}
    if not layers:
        return None
    inputs = affordable(graph, inputs, _ELEMENTS)
    reference = run_float(map_ops(graph, quantized.unrounded), inputs)

    def result_db(names: Collection[str], faults: Collection[Fault] = _FAULTS) -> float:
        return strict_db(reference, _run_with_faults(quantized, inputs, names, faults))

    suspects = list(layers)
    while len(suspects) > 1:  # a few parts at a time, so that time grows little faster than depth
        size = -(-len(suspects) // 8)
        suspects = min(
            (suspects[n : n + size] for n in range(0, len(suspects), size)), key=result_db
        )
    fault = min(_FAULTS, key=lambda fault: result_db(suspects, [fault]))
    bits = 8 * layers[suspects[0]].dtype.itemsize
    cause, remedy = {
        "clipping": (
            "its values go beyond the calibrated range",
            "calibrate on samples like these, extremes included, or use --precision int16",
        ),
        "rounding": (
            f"{bits} bits are too coarse for its values",
            "use --precision auto or int16" if bits == 8 else "use --precision float16",
        ),
        "weights": ("8 bits are too coarse for its weights", "use --precision float16"),
    }[fault]
    if quantized.precision == "file":
        remedy = "give nnmcu the float model with --calib, and let it choose the ranges and widths"
    return Culprit(suspects[0], f"{cause}, which alone leaves {result_db(suspects):.1f} dB", remedy)


@dataclass(frozen=True, eq=False)
class _Stored(Op):
    """An op in float, whose output suffers as it does when it is stored."""

    op: Op
    output: Tensor
    faults: Collection[Fault]

    def real(self, *values: Array) -> Array:
        return _damaged(self.op.real(*values), self.output, self.faults)


def _damaged(values: Array, tensor: Tensor, faults: Collection[Fault]) -> Array:
    if tensor.quant and "rounding" in faults:
        values = (values / tensor.scale).round() * tensor.scale
    return values.clip(*covered(tensor)) if tensor.quant and "clipping" in faults else values


def _run_with_faults(
    quantized: Quantized, inputs: Sequence[Array], names: Collection[str], faults: Collection[Fault]
) -> list[Array]:
    def changed(node: Node) -> Op:
        original = quantized.unrounded(node)
        if node.name not in names:
            return original
        return _Stored(node.op if "weights" in faults else original, node.output, faults)

    given = [
        _damaged(port.to_tensor(values), port.tensor, faults if port.name in names else ())
        for port, values in zip(quantized.graph.inputs, inputs, strict=True)
    ]
    return evaluate(map_ops(quantized.graph, changed), given, real=True)

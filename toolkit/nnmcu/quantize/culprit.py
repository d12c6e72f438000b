"""The layer that costs the output most, found by quantising one layer at a time."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from nnmcu.ir.graph import Array, Node, Op, Port, Tensor
from nnmcu.ops import Weighted, all_nodes, evaluate
from nnmcu.passes.rewrite import map_ops
from nnmcu.quantize.measure import covered, run_float, strict_db
from nnmcu.quantize.quantized import Quantized

Part = Port | Node  # an input, or a step of a layer
Fault = Literal["clipping", "rounding", "weights"]
_FAULTS: tuple[Fault, ...] = ("clipping", "rounding", "weights")
_EXPLAINS_DB = 6.0  # a part is to blame only if it alone makes a quarter of the error


@dataclass(frozen=True)
class Culprit:
    """Where the accuracy went, in words. `layer` is None if no one layer is to blame."""

    layer: str | None
    cause: str
    remedy: str


def find_culprit(
    quantized: Quantized, inputs: Sequence[Array], found_db: float | None = None
) -> Culprit | None:
    """None if quantisation does not explain the error, as for a graph in float.

    `found_db` is the `strict_db` that was seen on these samples, if it is known.
    """
    graph = quantized.graph
    tensors: dict[Part, Tensor] = {port: port.tensor for port in graph.inputs if port.tensor.quant}
    tensors |= {node: node.output for node in all_nodes(graph) if node.output.quant}
    if not tensors:
        return None
    reference = run_float(map_ops(graph, quantized.unrounded), inputs)

    def result_db(parts: Collection[Part], faults: Collection[Fault] = _FAULTS) -> float:
        return strict_db(graph, reference, _run_with_faults(quantized, inputs, set(parts), faults))

    suspects = list(tensors)
    all_db = result_db(suspects)
    if found_db is not None and all_db > found_db + 2 * _EXPLAINS_DB:
        return None
    while len(suspects) > 1:  # a few parts at a time, so that time grows little faster than depth
        size = -(-len(suspects) // 8)
        suspects = min(
            (suspects[n : n + size] for n in range(0, len(suspects), size)), key=result_db
        )
    alone_db = result_db(suspects)
    is_shared = alone_db > all_db + _EXPLAINS_DB
    blamed = list(tensors) if is_shared else suspects
    fault = min(_FAULTS, key=lambda fault: result_db(blamed, [fault]))
    bits = 8 * tensors[suspects[0]].dtype.itemsize
    whose = "their" if is_shared else "its"
    cause, remedy = _explained(fault, bits, whose)
    if fault == "weights" and any(map(_has_nibbles, blamed)):
        cause = f"4 bits are too coarse for {whose} weights"
        remedy = "give layers int8 with --layer-precision, or use --precision int8"
    if quantized.precision == "file":
        remedy = "give nnmcu the float model with --calib, and let it choose the ranges and widths"
    if is_shared:
        return Culprit(None, cause, remedy)
    return Culprit(suspects[0].name, f"{cause}, which alone leaves {alone_db:.1f} dB", remedy)


def _has_nibbles(part: Part) -> bool:
    return isinstance(part, Node) and isinstance(part.op, Weighted) and part.op.has_nibbles


def _explained(fault: Fault, bits: int, whose: str) -> tuple[str, str]:
    """The cause and the remedy."""
    in_float = "give the layer float32 with --layer-precision, or use --precision float32"
    if fault == "clipping":
        return (
            f"{whose} values go beyond the calibrated range",
            "add samples like these to --calib, faults and extremes included",
        )
    if fault == "weights":
        return f"8 bits are too coarse for {whose} weights", in_float
    remedy = "use --precision auto or int16" if bits == 8 else in_float
    return f"{bits} bits are too coarse for {whose} values", remedy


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
    quantized: Quantized,
    inputs: Sequence[Array],
    parts: Collection[Part],
    faults: Collection[Fault],
) -> list[Array]:
    def changed(node: Node) -> Op:
        original = quantized.unrounded(node)
        if node not in parts:
            return original
        return _Stored(node.op if "weights" in faults else original, node.output, faults)

    given = [
        _damaged(port.to_tensor(values), port.tensor, faults if port in parts else ())
        for port, values in zip(quantized.graph.inputs, inputs, strict=True)
    ]
    return evaluate(map_ops(quantized.graph, changed), given, real=True, closed_loop=True)

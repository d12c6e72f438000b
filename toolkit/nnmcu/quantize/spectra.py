"""The widths that signals and their spectra need, whatever the calibration samples show.

A recording may be 60 dB quieter than those that calibrated the model, and a logarithm then
magnifies what was far below the smallest step.
"""

from collections.abc import Iterator

from nnmcu.ir.graph import FLOAT32, Graph, Node, Tensor
from nnmcu.ops import Binary, Spectrogram, Unary, all_nodes
from nnmcu.quantize.walk import ancestors


def least_bits(graph: Graph) -> Iterator[tuple[Tensor, int]]:
    """16 for a signal up to its spectrogram. Float for a spectrum that is compressed later on."""
    linear = {node.output for node in spectrograms(graph) if not takes_logarithm(node)}
    for node in graph.nodes:
        if not linear.isdisjoint(node.inputs) and not _compresses(node):
            linear.update(node.outputs)
    compressed = ancestors(graph, (node.inputs[0] for node in graph.nodes if _compresses(node)))
    yield from ((tensor, 32) for tensor in linear & compressed)
    yield from ((tensor, 16) for tensor in signals(graph))


def spectrograms(graph: Graph) -> list[Node]:
    return [node for node in all_nodes(graph) if isinstance(node.op, Spectrogram)]


def signals(graph: Graph) -> set[Tensor]:
    """The tensors from which a spectrogram is computed."""
    found = ancestors(graph, (node.inputs[0] for node in spectrograms(graph)))
    return {tensor for tensor in found if tensor.dtype == FLOAT32 and tensor.data is None}


def takes_logarithm(node: Node) -> bool:
    return isinstance(node.op, Spectrogram) and node.op.log


def _compresses(node: Node) -> bool:
    if isinstance(node.op, Binary):
        return node.op.kind == "pow"
    return isinstance(node.op, Unary) and node.op.function in ("log", "sqrt", "rsqrt")

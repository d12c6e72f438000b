"""The checker that every graph passes, after import and after each pass."""

from nnmcu.ir.graph import DTYPES, FLOAT32, INT32, Graph, Node, Tensor
from nnmcu.ops.detections import Detections
from nnmcu.ops.elementwise import Convert
from nnmcu.ops.forest import Forest
from nnmcu.ops.indexing import Gather, TopK
from nnmcu.ops.logic import Compare, IntegerBinary, Select
from nnmcu.ops.micro_signal import MicroSignal
from nnmcu.ops.movement import Pad, Selecting
from nnmcu.ops.reductions import ArgMax, Pool, Reduce
from nnmcu.ops.scan import Scan
from nnmcu.ops.spectra import Spectrogram
from nnmcu.ops.weighted import Weighted


def verify(graph: Graph) -> Graph:
    """The graph itself. A fault is a bug of ours, so it raises AssertionError."""
    defined = set(graph.sources)

    def check_defined(tensor: Tensor, user: str) -> None:
        assert tensor in defined or tensor.data is not None, f"{user}: {tensor.name} is undefined"
        assert tensor.dtype in DTYPES and tensor.size, f"{user}: cannot hold {tensor}"
        assert tensor.quant is None or (tensor.dtype != FLOAT32 and tensor.scale > 0), tensor
        if tensor.data is not None:
            assert (tensor.data.shape, tensor.data.dtype) == (tensor.shape, tensor.dtype), tensor

    for node in graph.nodes:
        for tensor in node.inputs:
            check_defined(tensor, node.name)
        shapes = node.op.shapes(*(tensor.shape for tensor in node.inputs))
        assert shapes == tuple(tensor.shape for tensor in node.outputs), f"{node.name}: {shapes}"
        assert defined.isdisjoint(node.outputs), f"{node.name}: an output is defined twice"
        assert _types_agree(node), f"{node.name}: types disagree in {node.inputs + node.outputs}"
        defined.update(node.outputs)
    for tensor in graph.results:
        check_defined(tensor, "result")
    for state in graph.states:
        assert _alike(state.before, state.after), f"{state.before.name}: the state changes type"
        assert state.before.shape == state.after.shape == state.initial.shape, state.before.name
    return graph


def _alike(*tensors: Tensor) -> bool:
    return len({(tensor.dtype, tensor.quant) for tensor in tensors}) == 1


def _are_indices(*tensors: Tensor) -> bool:
    return all(tensor.dtype == INT32 and not tensor.quant for tensor in tensors)


def _are_real(*tensors: Tensor) -> bool:
    return all(tensor.dtype == FLOAT32 or tensor.quant for tensor in tensors)


def _operands_agree(operands: tuple[Tensor, ...], rescaled: bool) -> bool:
    """Quantised operands need their rescales, and any others must be of one type."""
    if rescaled:
        return all(tensor.quant for tensor in operands)
    return _alike(*operands) and not operands[0].quant


def _types_agree(node: Node) -> bool:
    op, tensors = node.op, node.inputs + node.outputs
    if isinstance(op, Scan):
        inner = verify(op.body).sources + op.body.results
        pairs = [
            *zip(tensors, inner, strict=True),
            *zip(node.inputs[: op.carries], node.outputs, strict=False),
        ]
        return not op.body.states and all(_alike(*pair) for pair in pairs)
    if isinstance(op, Gather):
        return _alike(node.inputs[0], node.output) and _are_indices(node.inputs[1])
    if isinstance(op, ArgMax | TopK):
        return _are_indices(node.output)
    if isinstance(op, IntegerBinary):
        return _are_indices(*tensors)
    if isinstance(op, Compare):
        gives_truth = _are_real(node.output) and bool(op.rescales or not node.output.quant)
        return gives_truth and _operands_agree(node.inputs, bool(op.rescales))
    if isinstance(op, Select):
        return _are_real(tensors[0]) and _operands_agree(tensors[1:], bool(op.rescales))
    if isinstance(op, Forest):
        leaves = {tree.leaves.dtype for tree in op.trees}
        return node.inputs[0].dtype == FLOAT32 and leaves == {node.output.dtype}
    if isinstance(op, Detections):
        return _are_real(*node.inputs) and node.output.dtype == FLOAT32
    quantised = all(tensor.quant for tensor in tensors)
    if isinstance(op, Convert):
        return quantised == (op.rescale is not None)
    if isinstance(op, MicroSignal):
        return not any(tensor.quant or tensor.dtype == FLOAT32 for tensor in tensors)
    if isinstance(op, Spectrogram):
        return quantised if op.scaling else node.output.dtype == FLOAT32
    if isinstance(op, Weighted) and quantised != (op.scaling is not None):
        return False
    if isinstance(op, Selecting) and not (isinstance(op, Reduce) and op.rescale):
        computes = isinstance(op, Pool | Reduce | Pad)
        return _alike(*tensors) and (quantised or not computes or node.output.dtype == FLOAT32)
    return quantised or all(tensor.dtype == FLOAT32 for tensor in tensors)

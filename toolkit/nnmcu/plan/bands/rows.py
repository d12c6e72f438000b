"""Which nodes can run in bands of rows."""

from nnmcu import ops
from nnmcu.ir.graph import INT32, Node, Tensor
from nnmcu.ops.reach import Reach, Windowed, window_reach


def row_axis(tensor: Tensor) -> int:
    """The first axis longer than 1, along which any range is contiguous."""
    return next((axis for axis, length in enumerate(tensor.shape) if length > 1), 0)


def row_count(tensor: Tensor) -> int:
    return tensor.shape[row_axis(tensor)] if tensor.shape else 1


def reduces_rows(node: Node) -> bool:
    """Whether it combines all rows into one, in a way that can go band by band. It ends a chain."""
    op = node.op
    if not isinstance(op, ops.Reduce) or op.clamp != ops.NO_CLAMP:
        return False
    unscaled = op.rescale is None or (node.output.dtype == INT32 and op.rescale.real == 1)
    return bool(
        op.kind in ("sum", "max", "min") and unscaled and row_axis(node.inputs[0]) in op.axes
    )


def row_reach(node: Node) -> Reach | None:
    """The input rows that each output row needs, or None if the node cannot run in bands."""
    op, output, axis = node.op, node.output, row_axis(node.output)
    if reduces_rows(node):
        return Reach() if row_count(node.inputs[0]) > 1 else None
    if isinstance(op, ops.Reshape):
        return Reach() if row_count(node.inputs[0]) == row_count(output) > 1 else None
    if axis >= len(output.shape) - 1 or row_count(output) == 1:
        return None
    if any(tensor.data is None and tensor not in banded_inputs(node) for tensor in node.inputs):
        return None
    if isinstance(op, Windowed):
        if axis == 0 or row_axis(node.inputs[0]) != axis:
            return None
        reach = window_reach(op.window, axis)
        return reach if max(op.window.padding[axis - 1]) < reach.span else None
    if isinstance(op, ops.Elementwise | ops.Dense | ops.Softmax | ops.Normalize):
        return Reach()
    return Reach() if isinstance(op, ops.Concat) and op.axis > axis else None


def banded_inputs(node: Node) -> list[Tensor]:
    """The inputs that are read by rows. The others are constants that broadcast along them."""
    if not isinstance(node.op, ops.Elementwise):
        return list(node.inputs)
    return [tensor for tensor in node.inputs if tensor.shape[row_axis(node.output)] > 1]

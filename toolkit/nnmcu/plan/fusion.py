"""Which nodes need no code, and which share one loop."""

from collections.abc import Iterator

from nnmcu.ir.graph import Graph, Node, dense_strides
from nnmcu.kernels.elementwise import Chain
from nnmcu.kernels.kernel import collapse
from nnmcu.ops import Elementwise, Reshape, Slice, Transpose

_LONGEST_CHAIN = 24
_MOST_BYTES_TO_OVERTAKE = 1024  # of the output of a node that runs before a waiting chain


def chained(graph: Graph) -> Iterator[Node | Chain]:
    """The nodes in order, with elementwise ones of one shape gathered for as long as possible."""
    readers, results = graph.readers(), set(graph.results)
    waiting: list[Node] = []

    def release() -> Iterator[Chain]:
        if waiting:
            made = [node.output for node in waiting]
            needed = [t for t in made if t in results or any(n not in waiting for n in readers[t])]
            yield Chain(tuple(waiting), needed)
            waiting.clear()

    for node in graph.nodes:
        if isinstance(node.op, Elementwise):
            alike = waiting and waiting[0].output.shape == node.output.shape
            if not alike or len(waiting) >= _LONGEST_CHAIN:
                yield from release()
            waiting.append(node)
            continue
        # A view or a small layer may run before the chain; a large one would stretch lifetimes.
        if any(each.output in node.inputs for each in waiting) or (
            view_offset(node) is None and node.output.nbytes > _MOST_BYTES_TO_OVERTAKE
        ):
            yield from release()
        yield node
    yield from release()


def view_offset(node: Node) -> int | None:
    """If the output is a run of the input's own bytes, where in them it starts."""
    op = node.op
    if isinstance(op, Reshape):
        return 0
    if not isinstance(op, Slice | Transpose):
        return None
    strides, start = dense_strides(node.inputs[0].shape), 0
    if isinstance(op, Slice):
        start = sum(kept.start * stride for kept, stride in zip(op.ranges, strides, strict=True))
        strides = [kept.step * stride for kept, stride in zip(op.ranges, strides, strict=True)]
    else:
        strides = [strides[axis] for axis in op.order]
    contiguous = collapse(node.output.shape, strides) in ([], [(node.output.size, 1)])
    return start * node.output.dtype.itemsize if contiguous else None

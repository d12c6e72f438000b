"""Float rewrites into forms that integers compute, or compute more accurately."""

from dataclasses import replace

from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.ops import Binary, Builder, Pool, Reduce, Scan, Unary, constant
from nnmcu.ops.window import NO_PADDING


def prepare(graph: Graph) -> Graph:
    builder = Builder()
    for node in graph.nodes:
        builder.layer = node.name
        if _rewrite(builder, node):
            builder.nodes[-1] = replace(builder.nodes[-1], outputs=node.outputs)
        elif isinstance(node.op, Scan):
            builder.nodes.append(replace(node, op=replace(node.op, body=prepare(node.op.body))))
        else:
            builder.nodes.append(node)
    return replace(graph, nodes=tuple(builder.nodes))


def _rewrite(builder: Builder, node: Node) -> Tensor | None:
    """Add nodes that compute the same, if there are better ones. The last gives the result."""
    x, last = node.inputs[0], node.inputs[-1]
    match node.op:
        case Unary(function="square"):
            return builder.add(Binary("mul"), x, x)
        case Binary(kind="squared_difference", clamp=clamp):
            difference = builder.add(Binary("sub"), x, last)
            return builder.add(Binary("mul", clamp=clamp), difference, difference)
        case Binary(kind="div", clamp=clamp) if last.data is not None and last.data.all():
            return builder.add(Binary("mul", clamp=clamp), x, constant(1 / last.data))
        case Pool(kind="average", window=window, clamp=clamp) if (window.size, window.padding) == (
            x.shape[1:3],
            NO_PADDING,
        ):  # a mean has a scale of its own, which a sparse map needs
            return builder.add(Reduce("mean", (1, 2), clamp=clamp), x)
    return None

"""Float rewrites into forms that integers compute, or compute more accurately."""

from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.ops import (
    NO_CLAMP,
    Binary,
    Builder,
    Pool,
    Reduce,
    Softmax,
    Unary,
    constant,
)
from nnmcu.ops.window import NO_PADDING
from nnmcu.quantize.products import copy_states
from nnmcu.quantize.walk import rewrite


def prepare(graph: Graph) -> Graph:
    return copy_states(rewrite(graph, _better_form))


def _better_form(builder: Builder, node: Node) -> Tensor | None:
    x, last = node.inputs[0], node.inputs[-1]
    match node.op:
        case Unary(function="square"):
            return builder.add(Binary("mul"), x, x)
        case Binary(kind="squared_difference", clamp=clamp):
            difference = builder.add(Binary("sub"), x, last)
            return builder.add(Binary("mul", clamp=clamp), difference, difference)
        case Binary(kind="div", clamp=clamp) if last.data is not None and last.data.all():
            return builder.add(Binary("mul", clamp=clamp), x, constant(1 / last.data))
        case Softmax(log=True, beta=1.0):
            row = (len(x.shape) - 1,)
            below = builder.add(Binary("sub"), x, builder.add(Reduce("max", row), x))
            total = builder.add(Reduce("sum", row), builder.add(Unary("exp"), below))
            return builder.add(Binary("sub"), below, builder.add(Unary("log_from_one"), total))
        case Softmax(log=False, beta=beta) if scaled := _scaled(builder, x):
            return builder.add(Softmax(beta * scaled[1]), scaled[0])
        case Pool(kind="average", window=window, clamp=clamp) if (window.size, window.padding) == (
            x.shape[1:3],
            NO_PADDING,
        ):  # a mean has a scale of its own, which a sparse map needs
            return builder.add(Reduce("mean", (1, 2), clamp=clamp), x)
    return None


def _scaled(builder: Builder, y: Tensor) -> tuple[Tensor, float] | None:
    """x and the positive number k, if y is k * x, as attention scores are."""
    node = next((each for each in reversed(builder.nodes) if y in each.outputs), None)
    if not (
        node and isinstance(node.op, Binary) and (node.op.kind, node.op.clamp) == ("mul", NO_CLAMP)
    ):
        return None
    x, factor = sorted(node.inputs, key=lambda each: each.data is not None)
    if factor.data is None or factor.size > 1 or not factor.data.item() > 0:
        return None
    return x, float(factor.data.item())

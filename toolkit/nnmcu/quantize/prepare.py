"""Float rewrites into forms that integers compute, or compute more accurately."""

from dataclasses import replace

from nnmcu.ir.graph import Graph, Node, Op, Tensor
from nnmcu.ops import NO_CLAMP, Binary, Pool, Reduce, Softmax, Unary, constant
from nnmcu.ops.window import NO_PADDING
from nnmcu.passes.rewrite import Rewriter, in_loops_too, rule
from nnmcu.quantize.products import copy_states


def prepare(graph: Graph) -> Graph:
    return copy_states(in_loops_too(graph, _better_form, _own_constants))


@rule(Op)
def _own_constants(builder: Rewriter, node: Node, op: Op) -> tuple[Tensor, ...]:
    """A constant that two nodes share would tie their scales together."""
    inputs = tuple(x if x.data is None else replace(x) for x in node.inputs)
    return builder.keep(replace(node, inputs=inputs))


@rule(Unary, Binary, Softmax, Pool)
def _better_form(builder: Rewriter, node: Node, op: Op) -> Tensor | None:
    x, last = node.inputs[0], node.inputs[-1]
    match op:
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


def _scaled(builder: Rewriter, y: Tensor) -> tuple[Tensor, float] | None:
    """x and the positive number k, if y is k * x, as attention scores are."""
    product = builder.source(y, Binary)
    if not product or (product.op.kind, product.op.clamp) != ("mul", NO_CLAMP):
        return None
    x, factor = sorted(product.node.inputs, key=lambda each: each.data is not None)
    if factor.data is None or factor.size > 1 or not factor.data.item() > 0:
        return None
    return x, float(factor.data.item())

"""Rewrites that spare a Scan from stacking what nobody reads."""

from dataclasses import replace

from nnmcu.ir.graph import Node, Tensor
from nnmcu.ops import Reshape, Scan, Slice, prune
from nnmcu.passes.rewrite import Rewriter, rule


@rule(Slice)
def last_step_from_carry(at: Rewriter, node: Node, op: Slice) -> Tensor | None:
    stack = node.inputs[0]
    loop = at.source(stack, Scan)
    if not loop or (index := loop.node.outputs.index(stack)) < loop.op.carries:
        return None
    if list(op.ranges[0]) != [0 if loop.op.reverse else stack.shape[0] - 1]:
        return None
    body = loop.op.body
    viewed = {each.output: each.inputs[0] for each in body.nodes if isinstance(each.op, Reshape)}
    results = [viewed.get(x, x) for x in body.results]
    if (carry := results.index(results[index])) >= loop.op.carries:
        return None
    last = at.reshape(loop.node.outputs[carry], (1, *stack.shape[1:]))
    return at.add(Slice((range(1), *op.ranges[1:])), last)


@rule(Scan)
def drop_unread_stacks(at: Rewriter, node: Node, op: Scan) -> list[Tensor] | None:
    kept = [n for n, x in enumerate(node.outputs) if n < op.carries or at.uses[x]]
    if len(kept) == len(node.outputs):
        return None
    body = prune(replace(op.body, outputs=tuple(op.body.outputs[n] for n in kept)))
    at.keep(replace(node, op=replace(op, body=body), outputs=tuple(node.outputs[n] for n in kept)))
    return list(node.outputs)

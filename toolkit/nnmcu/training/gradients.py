"""Reverse-mode differentiation: a walk from the last node to the first, with a rule for each.

The gradient of a loop is another loop that runs the other way. The forward loop is replaced by one
that also stacks the values that the backward one needs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from nnmcu import ops
from nnmcu.ir.graph import FLOAT32, Graph, Node, Port, Tensor
from nnmcu.ops import Builder, Scan
from nnmcu.training.rules import apply_rule
from nnmcu.training.tape import Tape

_CHEAP = (ops.Elementwise, ops.Reshape, ops.Slice, ops.Concat, ops.Transpose, ops.Pad)


def gradients(
    builder: Builder,
    seeds: Iterable[tuple[Tensor, Tensor]],
    sources: Sequence[Tensor],
    onto: Mapping[Tensor, Tensor] | None = None,
    recompute: bool = False,
) -> list[Tensor | None]:
    """Adds the backward pass of the builder's nodes to it. Returns each source's gradient, or None
    where none reaches it.

    `seeds` pairs results with their gradients. `onto` has, for some sources, a tensor to add the
    gradient to. With `recompute`, loops keep only their carries, and run each step again.
    """
    forward = list(builder.nodes)
    tape = Tape(builder, _active(forward, sources))
    for x, gradient in (*seeds, *(onto or {}).items()):
        tape.add(x, gradient)
    for node in reversed(forward):
        builder.layer = node.name
        found = [tape.take(y) for y in node.outputs]
        if isinstance(node.op, Scan) and any(found):
            _scan(tape, node, node.op, found, recompute)
        elif found[0]:
            apply_rule(tape, node, found[0])
    totals = ((x, tape.take(x)) for x in sources)
    return [None if total is (onto or {}).get(x) else total for x, total in totals]


def _active(nodes: Sequence[Node], sources: Iterable[Tensor]) -> set[Tensor]:
    """The sources, and the float tensors that vary smoothly with them."""
    active = set(sources)
    for node in nodes:
        if isinstance(node.op, Scan):
            inner = _active_in_body(node.op, [x in active for x in node.inputs])
            pairs = zip(node.outputs, node.op.body.results, strict=True)
            active.update(y for y, result in pairs if result in inner)
        elif not (active.isdisjoint(node.inputs) or isinstance(node.op, ops.Compare)):
            active.update(y for y in node.outputs if y.dtype == FLOAT32)
    return active


def _active_in_body(op: Scan, inputs_are_active: Sequence[bool]) -> set[Tensor]:
    body = op.body
    sources = {x for x, is_active in zip(body.sources, inputs_are_active, strict=True) if is_active}
    while True:
        active = _active(body.nodes, sources)
        carries = zip(body.sources[: op.carries], body.results, strict=False)
        if not (more := {before for before, after in carries if after in active} - sources):
            return active
        sources |= more


def _scan(
    tape: Tape, node: Node, op: Scan, found: Sequence[Tensor | None], recompute: bool
) -> None:
    """The backward loop carries the gradients of the carries, and the sums of those of the captured
    tensors. It stacks those of the sequences."""
    body, builder = op.body, tape.builder
    active = _active_in_body(op, [x in tape.active for x in node.inputs])
    outer = dict(zip(body.sources, node.inputs, strict=True))
    carries, steps, captured = op.grouped(body.sources)
    feeds: dict[Tensor, Tensor] = {}  # for each source of the backward body, its outer tensor

    def source(like: Tensor, feed: Tensor) -> Tensor:
        made = Tensor(node.name, like.shape)
        feeds[made] = feed
        return made

    carried, stacked = [], []  # each as a result of the body, and its gradient
    for n, (result, gradient) in enumerate(zip(body.results, found, strict=True)):
        if n < op.carries and carries[n] in active:
            first = gradient or tape.take_or_zeros(node.outputs[n])
            carried.append((result, source(result, first)))
        elif n >= op.carries and gradient:
            stacked.append((result, source(result, gradient)))
    sums = {x: source(x, tape.take_or_zeros(outer[x])) for x in captured if x in active}

    inner = Builder(node.name)
    inner.nodes = list(body.nodes)
    wanted = [x for x in (*carries, *captured, *steps) if x in active]
    totals = gradients(inner, carried + stacked, wanted, sums, recompute)
    zeros = Tape(inner, ()).take_or_zeros
    results = [total or sums.get(x) or zeros(x) for x, total in zip(wanted, totals, strict=True)]
    again, backward = inner.nodes[: len(body.nodes)], inner.nodes[len(body.nodes) :]

    residuals = _residuals(op, again, backward, results, recompute)
    stacks = _with_stacks(builder, node, replace(body, nodes=tuple(again)), residuals)
    feeds |= {x: outer[x] for x in (*steps, *captured)} | dict(zip(residuals, stacks, strict=True))
    nodes = [each for each in again if set(each.outputs).isdisjoint(residuals)]
    reverse = ops.prune(Graph((), _ports(results), (*nodes, *backward)))
    read = {*results, *(x for each in reverse.nodes for x in each.inputs)}
    kept = [*(gradient for _, gradient in carried), *sums.values()]
    sequences = [x for x in (*residuals, *steps, *(each for _, each in stacked)) if x in read]
    constants = [x for x in captured if x in read]
    sources = [*kept, *(sequences or steps[:1]), *constants]  # a sequence gives the loop its length
    loop = Scan(replace(reverse, inputs=_ports(sources)), len(kept), not op.reverse, len(constants))
    builder.layer = node.name
    for x, gradient in zip(
        wanted, builder.scan(loop, *map(feeds.__getitem__, sources)), strict=True
    ):
        tape.add(outer[x], gradient)


def _residuals(
    op: Scan,
    forward: Sequence[Node],
    backward: Sequence[Node],
    results: Sequence[Tensor],
    recompute: bool,
) -> list[Tensor]:
    """What to keep of each step: the values that the backward body reads, but for those that
    follow cheaply from the others."""

    def read_by(nodes: Sequence[Node]) -> set[Tensor]:
        needed = ops.prune(Graph((), _ports(results), tuple(nodes))).nodes
        return {x for node in needed for x in node.inputs}

    carries = op.body.sources[: op.carries]
    if recompute:
        return [x for x in carries if x in read_by([*forward, *backward])]
    read = read_by(backward)
    kept = [x for x in carries if x in read]
    known = {*kept, *op.body.sources[op.carries :]}
    for node in forward:
        if isinstance(node.op, _CHEAP) and all(
            x in known or x.data is not None for x in node.inputs
        ):
            known.update(node.outputs)
        else:
            needed = [y for y in node.outputs if y in read]
            kept += needed
            known.update(needed)
    return kept


def _with_stacks(
    builder: Builder, node: Node, body: Graph, residuals: Sequence[Tensor]
) -> list[Tensor]:
    """Has the forward loop stack these tensors of its body too, and returns the stacks."""
    assert isinstance(node.op, Scan)
    steps = node.inputs[node.op.carries].shape[0]
    stacks = [replace(x, shape=(steps, *x.shape)) for x in residuals]
    op = replace(node.op, body=replace(body, outputs=body.outputs + _ports(residuals)))
    longer = replace(node, op=op, outputs=(*node.outputs, *stacks))
    builder.nodes[builder.nodes.index(node)] = longer
    return stacks


def _ports(tensors: Iterable[Tensor]) -> tuple[Port, ...]:
    return tuple(Port(x.name, x) for x in tensors)

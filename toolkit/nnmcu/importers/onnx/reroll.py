"""Rolling up PyTorch's nn.RNN, which its default exporter writes out one step at a time.

Each step is `activation(state @ weights + bias + products[t])`, where `products` holds the input's
share for all steps. With a zero state, the first step has only the bias and the products.
"""

from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.graph import Array, Graph, Node, Tensor
from nnmcu.ops import (
    Binary,
    Builder,
    Clip,
    Concat,
    Dense,
    Reshape,
    Scan,
    Slice,
    Unary,
    constant,
    prune,
)

_SHORTEST = 3  # fewer steps are no larger written out


@dataclass(frozen=True)
class _Step:
    """One unrolled step, which reads row `time` of the products."""

    node: Node  # the activation
    products: Tensor
    time: int
    share: Tensor  # of the state, with the bias
    state: Tensor | None = None
    dense: Dense | None = None  # from the state to its share

    def follows(self, other: "_Step") -> bool:
        return (
            self.products is other.products
            and abs(self.time - other.time) == 1
            and self.node.output.shape == other.node.output.shape
            and vars(self.node.op) == vars(other.node.op)
            and self.dense is not None
            and _same_share(self.dense, other)
        )


def _same_share(dense: Dense, step: _Step) -> bool:
    if step.dense:
        return all(
            map(np.array_equal, (dense.weights, dense.bias), (step.dense.weights, step.dense.bias))
        )
    return step.share.data is not None and bool(np.all(step.share.data == dense.bias))


def _step(node: Node, producers: dict[Tensor, Node]) -> _Step | None:
    def made(x: Tensor) -> Node | None:
        found = producers.get(x)
        return made(found.inputs[0]) if found and isinstance(found.op, Reshape) else found

    def addends(x: Tensor) -> tuple[Tensor, ...]:
        found = producers.get(x)
        return (
            found.inputs
            if found and isinstance(found.op, Binary) and found.op.kind == "add"
            else ()
        )

    if not isinstance(node.op, Unary | Clip) or not addends(node.inputs[0]):
        return None
    share, given = addends(node.inputs[0])
    source = made(given)
    if not source or not isinstance(source.op, Slice) or given.shape[-1:] != node.output.shape[-1:]:
        return None
    products, (times, *rest) = source.inputs[0], source.op.ranges
    if (
        len(times) != 1
        or rest != [*map(range, products.shape[1:])]
        or given.size != node.output.size
    ):
        return None
    step = _Step(node, products, times[0], share)
    product, bias = addends(share) or (share, constant(0.0))
    dense = producers.get(product)
    if (
        dense
        and isinstance(dense.op, Dense)
        and bias.data is not None
        and max(bias.shape[:-1], default=1) == 1
    ):
        offsets: Array = dense.op.bias + bias.data.ravel()
        if dense.inputs[0].shape == product.shape == node.output.shape:
            return replace(step, state=dense.inputs[0], dense=replace(dense.op, bias=offsets))
    return step


def _chains(graph: Graph) -> list[list[_Step]]:
    producers = graph.producers()
    chains: dict[Tensor | None, list[_Step]] = {}  # by the last step's output
    for step in filter(None, (_step(node, producers) for node in graph.nodes)):
        joins = step.state in chains and step.follows(chains[step.state][-1])
        chain = chains[step.node.output] = chains.pop(step.state) if joins else []
        chain.append(step)
    return [
        chain
        for chain in chains.values()
        if len(chain) >= _SHORTEST and abs(chain[0].time - chain[-1].time) == len(chain) - 1
    ]


def _loop(builder: Builder, chain: list[_Step]) -> Tensor:
    """All the steps' outputs, in the order of time."""
    first, last = chain[0], chain[-1]
    shape, times = first.node.output.shape, sorted((first.time, last.time))
    assert last.dense
    inner = Builder(builder.layer)
    state, given = Tensor(builder.layer, shape), Tensor(builder.layer, shape)
    following = inner.add(first.node.op, inner.binary("add", inner.add(last.dense, state), given))
    body = inner.finish([state, given], [following, following])
    steps = builder.slice(first.products, 0, range(times[0], times[1] + 1))
    start = first.state or constant(np.zeros(shape))
    scan = Scan(body, 1, reverse=first.time > last.time)
    return builder.scan(scan, start, builder.reshape(steps, (-1, *shape)))[1]


def reroll(graph: Graph) -> Graph:
    chains = {chain[0].node: chain for chain in _chains(graph)}
    builder = Builder()
    views: dict[Node, tuple[Tensor, range]] = {}  # the steps of a loop that a node's output holds
    joined: dict[tuple[Tensor, ...], tuple[Tensor, range]] = {}  # and that joining these gives
    for node in graph.nodes:
        builder.layer = node.name
        if chain := chains.get(node):
            stacked = _loop(builder, chain)
            ordered = [step.node for step in sorted(chain, key=lambda step: step.time)]
            views.update({each: (stacked, range(at, at + 1)) for at, each in enumerate(ordered)})
            for kept in (range(len(chain)), range(len(chain))[::-1]):
                joined[tuple(ordered[at].output for at in kept)] = stacked, kept
        if view := joined.get(node.inputs) if node.op == Concat(0) else views.get(node):
            steps = builder.slice(view[0], 0, view[1])
            node = replace(node, op=Reshape(node.output.shape), inputs=(steps,))
        builder.nodes.append(node)
    return prune(replace(graph, nodes=tuple(builder.nodes)))

"""Taking a recurrent layer's input products out of its loop, a few steps at a time.

They do not depend on the state, so several steps make one matrix product that reads each weight
once. Taking out all steps at once would cost RAM in proportion to the sequence's length, so the
loop becomes two: over chunks, and over the steps within a chunk.

Chunks of one length make a part, and a loop may have several parts: one for the steps that are
left over, or one for each length if the chunks grow. They can grow where the steps that are done
leave more memory free than their results take.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from nnmcu import ops
from nnmcu.ir.graph import Graph, Node, Port, Tensor

_GOOD_STEPS = range(3, 9)  # in a chunk
_MOST_GROWN_STEPS = 16
_LEAST_GROWTH_STEPS = 4  # from the start of a sequence to its end, for growing to repay its code
_GROUP_CHANNELS = 4  # whose weights a kernel brings to RAM at a time
_MOST_UNROLLED_CHUNKS = 2  # of a growing loop. In a loop over chunks, none is free until all are.

Chunked = tuple[Graph, dict[Node, Node]]  # with the origin of each node in a loop of several parts
_Part = tuple[int, int]  # the steps in each chunk, and the chunks


def in_chunks(graph: Graph, most_steps: int, small_bytes: int = 0) -> Chunked | None:
    """None if no loop gains. A loop is one chunk if all its products fit in `small_bytes`."""

    def parts(loop: _Loop) -> list[_Part]:
        is_small = 1 < loop.total <= small_bytes // loop.product_bytes
        return [(loop.total, 1)] if is_small else loop.even_parts(most_steps)

    return _with_parts(graph, parts)


def in_growing_chunks(graph: Graph, most_bytes: int, even_steps: int) -> Chunked | None:
    """Each as long as an arena of this size allows. None if no loop's chunks can grow.

    The other loops take up to `even_steps` in a chunk.
    """
    if not any(loop and loop.growing_parts(most_bytes) for loop in map(_loop, graph.nodes)):
        return None
    return _with_parts(graph, lambda n: n.growing_parts(most_bytes) or n.even_parts(even_steps))


def _with_parts(graph: Graph, parts_of: Callable[[_Loop], list[_Part]]) -> Chunked | None:
    nodes: list[Node] = []
    origins: dict[Node, Node] = {}
    for node in graph.nodes:
        if (loop := _loop(node)) and (parts := parts_of(loop)):
            nodes += loop.chunked(parts, origins)
        else:
            nodes.append(node)
    if nodes == list(graph.nodes):
        return None
    return ops.verify(replace(graph, nodes=tuple(nodes))), origins


def _loop(node: Node) -> _Loop | None:
    if not isinstance(node.op, ops.Scan) or node.op.captured:
        return None
    stepped = node.op.body.sources[node.op.carries :]
    dense = (each for each in node.op.body.nodes if isinstance(each.op, ops.Dense))
    products = [each for each in dense if each.inputs[0] in stepped]
    return _Loop(node, node.op, stepped, products) if products else None


@dataclass(frozen=True)
class _Loop:
    """A `Scan` with input products. Its parts are listed in the order in which they run."""

    node: Node
    op: ops.Scan
    stepped: Sequence[Tensor]  # a step of each sequence, as the body sees it
    products: Sequence[Node]

    @property
    def total(self) -> int:
        return self.node.inputs[-1].shape[0]

    @property
    def product_bytes(self) -> int:
        """Of each step."""
        return _nbytes([node.output for node in self.products])

    def even_parts(self, most_steps: int) -> list[_Part]:
        """Empty if another length of chunk suits it better."""
        total = self.total
        steps = next(n for n in range(most_steps, 0, -1) if total % n == 0)
        if steps > most_steps // 2:
            return [(steps, total // steps)]
        if total < most_steps or any(total % n == 0 for n in _GOOD_STEPS):
            return []
        return [(most_steps, total // most_steps), (total % most_steps, 1)]

    def growing_parts(self, most_bytes: int) -> list[_Part]:
        """Empty if they would grow little. Tiles take rows in pairs, so only the last is odd."""
        inputs = _nbytes(self.stepped)
        freed = inputs - _nbytes(self.op.body.results[self.op.carries :])  # by each step
        # Staging doubles a step's inputs, and its products can then take their place.
        taken = inputs + self.product_bytes
        spare = most_bytes - _nbytes(self.node.inputs) - _GROUP_CHANNELS * inputs
        can_grow = self.total * freed >= _LEAST_GROWTH_STEPS * taken
        if not (can_grow and 2 <= spare // taken < min(self.total, _MOST_GROWN_STEPS)):
            return []
        lengths: list[int] = []
        while left := self.total - sum(lengths):
            most = min((spare + sum(lengths) * freed) // taken, _MOST_GROWN_STEPS)
            lengths.append(left if left <= most | 1 else most - most % 2)
        parts: list[_Part] = []
        for steps, chunks in Counter(lengths).items():
            parts += [(steps, chunks)] if chunks > _MOST_UNROLLED_CHUNKS else [(steps, 1)] * chunks
        return parts

    def chunked(self, parts: Sequence[_Part], origins: dict[Node, Node]) -> list[Node]:
        """The nodes that replace the loop. If it has several parts, it adds to `origins`."""
        node, op, builder = self.node, self.op, ops.Builder(self.node.name)
        # All are cut first, so that the memory of each is free once it is done.
        carries, whole, stacks = node.inputs[: op.carries], node.inputs[op.carries :], []
        cut = [[builder.slice(x, 0, run) for x in whole] for run in self._runs(parts)]
        products: dict[Node, Node] = {}
        for (steps, _), sequences in zip(parts, cut, strict=True):
            made = self._part(builder, steps, [*carries, *sequences], products)
            carries = made[: op.carries]
            stacks.append(made[op.carries :])
        results = list(carries)
        for pieces in zip(*(stacks[::-1] if op.reverse else stacks), strict=True):
            results.append(builder.add(ops.Concat(0), *pieces) if pieces[1:] else pieces[0])
        pairs = zip(results, node.outputs, strict=True)
        nodes = [Node(node.name, ops.Reshape(y.shape), (x,), (y,)) for x, y in pairs]
        nodes = builder.nodes + nodes
        if len(parts) > 1:
            origins |= dict.fromkeys(nodes, node) | {n: n for n in op.body.nodes} | products
        return nodes

    def _runs(self, parts: Sequence[_Part]) -> Iterator[range]:
        """The place of each in the sequences."""
        done = 0
        for steps, chunks in parts:
            start = self.total - done - steps * chunks if self.op.reverse else done
            yield range(start, start + steps * chunks)
            done += steps * chunks

    def _part(
        self, builder: ops.Builder, steps: int, inputs: Sequence[Tensor], products: dict[Node, Node]
    ) -> tuple[Tensor, ...]:
        """A loop over chunks, unless there is only one."""
        carries, sequences, _ = self.op.grouped(inputs)
        if sequences[0].shape[0] == steps:
            return self._chunk(builder, inputs, products)
        body, split = ops.Builder(self.node.name), []
        sources = [replace(tensor) for tensor in self.op.body.sources[: self.op.carries]]
        for x, step in zip(sequences, self.stepped, strict=True):
            sources.append(replace(step, shape=(steps, *step.shape)))
            split.append(builder.reshape(x, (-1, steps, *step.shape)))
        outer = replace(self.op, body=body.finish(sources, self._chunk(body, sources, products)))
        carries, stacks, _ = self.op.grouped(builder.scan(outer, *carries, *split))
        return *carries, *(builder.reshape(x, (-1, *x.shape[2:])) for x in stacks)

    def _chunk(
        self, builder: ops.Builder, inputs: Sequence[Tensor], products: dict[Node, Node]
    ) -> tuple[Tensor, ...]:
        """The products of all its steps, which it adds to `products`, and a loop over the rest."""
        op, (carries, chunks, _) = self.op, self.op.grouped(inputs)
        sequences = dict(zip(self.stepped, chunks, strict=True))
        for product in self.products:
            builder.layer, output = product.name, product.output
            sequences[output] = builder.add(
                product.op, sequences[product.inputs[0]], to=(output.dtype, output.quant)
            )
            products[builder.nodes[-1]] = product
        builder.layer = self.node.name
        rest = tuple(each for each in op.body.nodes if each not in self.products)
        needed = {tensor for each in rest for tensor in each.inputs} | set(op.body.results)
        kept = [tensor for tensor in sequences if tensor in needed]
        ports = op.body.inputs[: op.carries] + tuple(Port(tensor.name, tensor) for tensor in kept)
        inner = replace(op, body=replace(op.body, inputs=ports, nodes=rest))
        return builder.scan(inner, *carries, *(sequences[tensor] for tensor in kept))


def _nbytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)

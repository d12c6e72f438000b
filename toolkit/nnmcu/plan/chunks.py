"""Taking a recurrent layer's input products out of its loop, a few steps at a time.

They do not depend on the state, so several steps make one matrix product that reads each weight
once. Taking out all steps at once would cost RAM in proportion to the sequence's length, so the
loop becomes two: over chunks, and over the steps within a chunk. If no good chunk divides the
sequence, the steps that are left over run in a loop of their own.
"""

from dataclasses import replace

from nnmcu import ops
from nnmcu.ir.graph import Graph, Node, Port, Tensor

_GOOD_STEPS = range(3, 9)  # in a chunk


def in_chunks(graph: Graph, most_steps: int) -> Graph | None:
    """None if no loop gains."""
    nodes = [each for node in graph.nodes for each in _chunked(node, most_steps)]
    return None if nodes == list(graph.nodes) else ops.verify(replace(graph, nodes=tuple(nodes)))


def _chunked(node: Node, most_steps: int) -> list[Node]:
    op = node.op
    if not isinstance(op, ops.Scan) or op.captured:
        return [node]
    total, stepped = node.inputs[-1].shape[0], op.body.sources[op.carries :]
    products = [n for n in op.body.nodes if isinstance(n.op, ops.Dense) and n.inputs[0] in stepped]
    if not products:
        return [node]
    steps = next(n for n in range(most_steps, 0, -1) if total % n == 0)
    if steps <= most_steps // 2:
        has_good_divisor = any(total % n == 0 for n in _GOOD_STEPS)
        if has_good_divisor or total < most_steps:
            return [node]
        parts = _cut_in_two(node, op, total - total % most_steps)
        return [each for part in parts for each in _chunked(part, most_steps)]

    body = ops.Builder(node.name)
    carries = [replace(tensor) for tensor in op.body.sources[: op.carries]]
    chunks = {tensor: replace(tensor, shape=(steps, *tensor.shape)) for tensor in stepped}
    sequences = dict(chunks)
    for product in products:
        body.layer, output = product.name, product.output
        sequences[output] = body.add(
            product.op, chunks[product.inputs[0]], to=(output.dtype, output.quant)
        )
    rest = tuple(each for each in op.body.nodes if each not in products)
    needed = {tensor for each in rest for tensor in each.inputs} | set(op.body.results)
    kept: list[Tensor] = [tensor for tensor in sequences if tensor in needed]
    ports = op.body.inputs[: op.carries] + tuple(Port(tensor.name, tensor) for tensor in kept)
    inner = replace(op, body=replace(op.body, inputs=ports, nodes=rest))
    body.layer = node.name
    results = body.scan(inner, *carries, *(sequences[tensor] for tensor in kept))
    outer = replace(op, body=body.finish([*carries, *chunks.values()], results))

    around = ops.Builder(node.name)
    split = [around.reshape(x, (-1, steps, *x.shape[1:])) for x in node.inputs[op.carries :]]
    made = around.scan(outer, *node.inputs[: op.carries], *split)
    pairs = zip(made, node.outputs, strict=True)
    return around.nodes + [Node(node.name, ops.Reshape(y.shape), (x,), (y,)) for x, y in pairs]


def _cut_in_two(node: Node, op: ops.Scan, steps: int) -> list[Node]:
    """A loop over the first steps of the sequences, and one over the rest."""
    builder, total = ops.Builder(node.name), node.inputs[-1].shape[0]
    runs = [range(steps), range(steps, total)]
    carries, stacks = node.inputs[: op.carries], {}
    for run in reversed(runs) if op.reverse else runs:
        sequences = [builder.slice(x, 0, run) for x in node.inputs[op.carries :]]
        made = builder.scan(op, *carries, *sequences)
        carries, stacks[run] = made[: op.carries], made[op.carries :]
    results = [(ops.Reshape(x.shape), (x,)) for x in carries]
    joins = [(ops.Concat(0), pair) for pair in zip(*(stacks[run] for run in runs), strict=True)]
    pairs = zip([*results, *joins], node.outputs, strict=True)
    return builder.nodes + [Node(node.name, each, inputs, (y,)) for (each, inputs), y in pairs]

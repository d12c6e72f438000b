"""Refuses samples with an index beyond its table, which the C would silently stop at the end."""

from dataclasses import replace

import numpy as np

from nnmcu.data.samples import Samples
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph, Node, Port, Tensor
from nnmcu.ops import Gather, Scan, all_nodes, evaluate
from nnmcu.ops.builder import prune


def check_indices(graph: Graph, samples: Samples) -> None:
    """Runs only as much of the graph as leads to an index, and nothing if it has none."""
    readers = [node for node in graph.nodes if _lookups(node)]
    if not readers:
        return
    lookups = [lookup for node in readers for lookup in _lookups(node)]
    first = count = 0  # the samples that are being run

    def observe(tensor: Tensor, values: Array) -> None:
        nonlocal first, count
        if tensor is graph.inputs[0].tensor:
            first, count = first + count, len(values)
        for node in lookups:
            if tensor is node.inputs[1]:
                _check(node, values, first, samples)

    ends = tuple(Port(node.name, node.output) for node in readers)
    inputs = tuple(replace(port, fed_by=None) for port in graph.inputs)
    evaluate(
        prune(replace(graph, inputs=inputs, outputs=ends)),
        samples.inputs,
        real=True,
        observe=observe,
    )


def _lookups(node: Node) -> list[Node]:
    nodes = all_nodes(node.op.body) if isinstance(node.op, Scan) else [node]
    return [each for each in nodes if isinstance(each.op, Gather) and each.inputs[1].data is None]


def _check(node: Node, indices: Array, first: int, samples: Samples) -> None:
    assert isinstance(node.op, Gather)
    rows = node.inputs[0].shape[node.op.batch_axes]
    beyond = np.argwhere((indices < -rows) | (indices >= rows))
    if len(beyond):
        sample = first + int(beyond[0][0])
        name = samples.names[sample] if samples.names else f"sample {sample} (counting from 0)"
        raise BadInput(
            f"{name} has the index {indices[tuple(beyond[0])]}, but the table of the layer"
            f" {node.name} has {rows} rows",
            "number the items as they were numbered in training",
        )

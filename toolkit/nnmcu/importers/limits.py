"""Limits on a model, far above what fits a microcontroller, that bound our time and memory."""

import math
from collections.abc import Sequence
from pathlib import Path

from nnmcu.errors import UnsupportedModel
from nnmcu.ir.graph import Graph, Op, Shape, Tensor
from nnmcu.ops import Builder, Scan

MAX_FILE_BYTES = 256 << 20  # also of an archive's unpacked contents, and of external data
MAX_TENSOR_ELEMENTS = 1 << 24
MAX_TOTAL_ELEMENTS = 1 << 26  # of all the tensors that the layers of one model compute
MAX_RANK = 8
MAX_LAYERS = 50_000
MAX_TREE_NODES = 1 << 20  # the decision nodes of one ensemble
MAX_NESTING = 16  # of loops, subgraphs and nested models

_HINT = "no microcontroller holds such a model; check that this is the right file"


def check_limit(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise UnsupportedModel(f"{what} is {found:,}, and the limit is {limit:,}", _HINT)


def check_file_size(path: Path) -> None:
    check_limit(f"the size of {path} in bytes", path.stat().st_size, MAX_FILE_BYTES)


def check_shape(name: str, shape: Sequence[int]) -> None:
    """Call it before making an array of a shape that a file asks for."""
    check_limit(f"the rank of {name}", len(shape), MAX_RANK)
    size = math.prod(max(int(length), 1) for length in shape)
    check_limit(f"the number of values in {name}", size, MAX_TENSOR_ELEMENTS)


def check_graph(graph: Graph) -> Graph:
    check_limit("the number of layers", len(graph.nodes), MAX_LAYERS)
    for tensor in [*graph.sources, *graph.producers()]:
        check_shape(tensor.name, tensor.shape)
    for node in graph.nodes:
        if isinstance(node.op, Scan):
            check_graph(node.op.body)
    return graph


class BoundedBuilder(Builder):
    """Checks each shape before constants of that shape are computed."""

    def _shapes(self, op: Op, inputs: Sequence[Tensor]) -> tuple[Shape, ...]:
        shapes = super()._shapes(op, inputs)
        for shape in shapes:
            check_shape("the output", shape)
        return shapes

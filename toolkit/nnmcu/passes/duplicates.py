"""Computing once what the graph computes twice."""

from dataclasses import fields, is_dataclass, replace

import numpy as np

from nnmcu.ir.graph import Graph, Node, Tensor
from nnmcu.passes.rewrite import rebuilt


def share_duplicates(graph: Graph) -> Graph:
    seen: dict[object, Node] = {}
    new: dict[Tensor, Tensor] = {}
    for node in graph.nodes:
        inputs = tuple(new.get(x, x) for x in node.inputs)
        if inputs != node.inputs:
            node = replace(node, inputs=inputs)
        key = _key((node.op, inputs)), *((x.dtype, x.quant) for x in node.outputs)
        new.update(zip(node.outputs, seen.setdefault(key, node).outputs, strict=True))
    return rebuilt(graph, list(seen.values()), new)


def _key(value: object) -> object:
    """Equal for equal ops and constants. Large arrays count as equal only to themselves."""
    if isinstance(value, Tensor):
        return value if value.data is None else (value.quant, _key(value.data))
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.tobytes() if value.size <= 1024 else id(value)
    if isinstance(value, tuple) and value and not isinstance(value[0], int):
        return tuple(map(_key, value))
    if is_dataclass(value) and not isinstance(value, Graph):
        return type(value), *(_key(getattr(value, field.name)) for field in fields(value))
    return value

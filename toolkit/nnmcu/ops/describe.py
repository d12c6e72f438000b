"""A graph as text, for `--dump graph`."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from nnmcu.ir.graph import Graph, Node, Op, Shape, Tensor
from nnmcu.ops.scan import Scan
from nnmcu.ops.window import Window
from nnmcu.text import printable

_LONGEST_TUPLE = 8


def describe_graph(graph: Graph) -> str:
    """One line for each input, node and output. Tensors are numbered %0, %1 and so on."""
    return "\n".join(_Printer().graph(graph))


def describe_type(dtype: np.dtype[np.generic], shape: Shape) -> str:
    return f"{dtype.name}[{','.join(map(str, shape))}]"


class _Printer:
    """Numbers tensors as it meets them, through the bodies of loops too."""

    def __init__(self) -> None:
        self.numbers: dict[Tensor, int] = {}

    def graph(self, graph: Graph) -> Iterator[str]:
        for port in graph.inputs:
            yield f"input {self.definition(port.tensor)}  # {printable(port.name)}"
        for state in graph.states:
            yield f"state {self.definition(state.before)}  # {printable(state.before.name)}"
        for node in graph.nodes:
            yield self.node(node)
            if isinstance(node.op, Scan):
                yield from (f"    {line}" for line in self.graph(node.op.body))
        for port in graph.outputs:
            yield f"output {self.use(port.tensor)}  # {printable(port.name)}"
        for state in graph.states:
            yield f"next {self.use(state.before)} = {self.use(state.after)}"

    def node(self, node: Node) -> str:
        arguments = ", ".join([*map(self.use, node.inputs), *_attributes(node.op)])
        made = ", ".join(map(self.definition, node.outputs))
        return f"{made} = {type(node.op).__name__}({arguments})  # {printable(node.name)}"

    def use(self, tensor: Tensor) -> str:
        if tensor.data is None:
            return f"%{self.numbers.setdefault(tensor, len(self.numbers))}"
        if tensor.size == 1:
            return f"{tensor.to_real(tensor.data).item():.4g}"
        return f"constant {describe_type(tensor.dtype, tensor.shape)}"

    def definition(self, tensor: Tensor) -> str:
        text = f"{self.use(tensor)}: {describe_type(tensor.dtype, tensor.shape)}"
        if tensor.quant:
            text += f" scale {tensor.scale:.4g} zero {tensor.zero_point}"
        return text


def _attributes(owner: Op | Window) -> Iterator[str]:
    """Those that differ from their defaults, less the integer constants derived from scales."""
    for field in dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ():
        value = getattr(owner, field.name)
        if isinstance(value, Window):
            yield from _attributes(value)
        elif isinstance(value, np.ndarray):
            if field.name != "bias":
                yield f"{field.name}={describe_type(value.dtype, value.shape)}"
        elif (text := _plain(value)) and value != field.default and field.name != "learned":
            yield f"{field.name}={text}"


def _plain(value: object) -> str | None:
    """Numbers, names, ranges and tuples of them. Anything else is None."""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int | str | np.integer):
        return str(value)
    if isinstance(value, range):
        return f"{value.start}:{value.stop}" + ("" if value.step == 1 else f":{value.step}")
    if not isinstance(value, tuple):
        return None
    items = [_plain(item) for item in value[:_LONGEST_TUPLE]]
    if None in items:
        return None
    more = f",... of {len(value)}" if len(value) > _LONGEST_TUPLE else ""
    return f"({','.join(map(str, items))}{more})"

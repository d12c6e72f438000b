"""A chain of elementwise nodes as one loop, with the values between them kept in registers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.ctext import cast, offset, plus, times
from nnmcu.ir.graph import Node, Op, Tensor
from nnmcu.kernels.formulas import Value, formula, literal, loaded
from nnmcu.kernels.kernel import Function, Kernel, Overlap, collapse, dense_strides
from nnmcu.kernels.values import Int
from nnmcu.ops import Binary, Unary

_LOADS = 8  # in a pass of a long loop over a short chain


@dataclass(frozen=True, eq=False)
class Chain:
    """Nodes whose outputs all have one shape."""

    nodes: Sequence[Node]
    outputs: Sequence[Tensor]  # those that something else reads

    @property
    def inputs(self) -> list[Tensor]:
        """A constant with a single value is part of the code instead."""
        made = {node.output for node in self.nodes}
        read = dict.fromkeys(tensor for node in self.nodes for tensor in node.inputs)
        return [t for t in read if t not in made and (t.data is None or np.ptp(t.data) != 0)]

    def kernel(self) -> Kernel:
        size, widest = self.outputs[0].size, max(tensor.nbytes for tensor in self.outputs)
        overlaps = [
            Overlap(max(widest - tensor.nbytes, 0)) if tensor.size == size else None
            for tensor in self.inputs
        ]
        title = ", ".join(dict.fromkeys(_title(node.op) for node in self.nodes))
        return Kernel(title, size * (6 + 8 * len(self.nodes)), self._write, overlaps=overlaps)

    def _write(self, f: Function) -> None:
        shape, inputs = self.outputs[0].shape, self.inputs
        strides = [dense_strides(tensor.shape) for tensor in (self.outputs[0], *inputs)]
        *outer, (length, *steps) = collapse(shape, *strides) or [(1, *[0] * len(strides))]
        formulas = [formula(node, f) for node in self.nodes]
        long_formula = any(isinstance(n.op, Unary) and n.op.curve is None for n in self.nodes)
        short = len(self.nodes) <= 2 and not long_formula
        lanes = _LOADS // min(len(inputs), 2) if short and self.outputs[0].size >= 64 else 1

        def write_pass(starts: Sequence[str], index: str, count: int) -> None:
            def at(operand: int, lane: int) -> str:
                return plus(starts[operand], times(index, steps[operand]), lane * steps[operand])

            known: list[dict[Tensor, Value]] = [{} for _ in range(count)]
            for n, tensor in enumerate(inputs):
                for lane, values in enumerate(known):
                    value = loaded(f"in{n}[{at(n + 1, lane)}]", tensor)
                    values[tensor] = _declare(f, f"x{n}_{lane}", value)
            for lane, values in enumerate(known):
                for n, (node, compute) in enumerate(zip(self.nodes, formulas, strict=True)):
                    operands = [values.get(tensor) or literal(tensor) for tensor in node.inputs]
                    values[node.output] = _declare(f, f"v{n}_{lane}", compute(*operands))
                for n, tensor in enumerate(self.outputs):
                    f(f"out{n}[{at(0, lane)}] = {cast(_text(values[tensor]), tensor.dtype)};")

        with f.loops("i", [loop[0] for loop in outer]) as indices:
            starts = [offset(indices, [loop[1 + n] for loop in outer]) for n in range(len(strides))]
            whole = length - length % lanes
            for start, stop, count in ((0, whole, lanes), (whole, length, 1)):
                if stop > start:
                    with f.loop("k", stop, start, count) as index:
                        write_pass(starts, index, count)


def _title(op: Op) -> str:
    if isinstance(op, Binary):
        return op.kind
    return op.function if isinstance(op, Unary) else type(op).__name__.lower()


def _text(value: Value) -> str:
    return value.text if isinstance(value, Int) else value


def _declare(f: Function, name: str, value: Value) -> Value:
    f(f"NN_VALUE {'int32_t' if isinstance(value, Int) else 'float'} {name} = {_text(value)};")
    return value.named(name) if isinstance(value, Int) else name

"""A chain of elementwise nodes as one loop, with the values between them kept in registers."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.ir.graph import Node, Op, Tensor, dense_strides
from nnmcu.kernels.channel_tables import channel_table_kernels
from nnmcu.kernels.expressions import Value
from nnmcu.kernels.formulas import formula, literal
from nnmcu.kernels.kernel import Kernel, Overlap, Setting, collapse
from nnmcu.kernels.sweeps import SweepBuilder
from nnmcu.ops import Binary, Unary

Place = tuple[int, int]  # the number of an input, and how many values after its start

_LOADS = 8  # in a pass of a long loop over a short chain
_LEAST_TO_UNROLL = 64  # values
_MOST_WORDS_IN_A_NAME = 3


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
        return [t for t in read if t not in made and not _is_literal(t)]

    def kernels(self, setting: Setting, places: Sequence[Place] = ()) -> list[Kernel]:
        """The loop in C, and a microkernel if the instruction set has one. With the inputs'
        `places`, those that lie in one buffer, as a recurrent cell's gates do, share a pointer."""
        size, widest = self.outputs[0].size, max(tensor.nbytes for tensor in self.outputs)
        overlaps = [
            Overlap(max(widest - tensor.nbytes, 0)) if tensor.size == size else None
            for tensor in self.inputs
        ]
        title = ", ".join(dict.fromkeys(_title(node.op) for node in self.nodes))
        sweep = self._sweep("_".join(re.findall(r"\w+", title)[:_MOST_WORDS_IN_A_NAME]), places)
        lanes = self._lanes_in_c(setting.isa.thumb2)
        write = functools.partial(sweep.write_c, lanes=lanes)
        kernels = [Kernel(title, sweep.cycles_in_c(setting.isa, lanes), write, overlaps=overlaps)]
        if tuned := sweep.tuned(setting.isa):
            title, code = tuned.titled(title), tuned.code_bytes - sweep.code_bytes_in_c(lanes)
            kernels += [
                Kernel(title, tuned.cycles, tuned.write, overlaps=overlaps, code_bytes=code)
            ]
        return [*kernels, *channel_table_kernels(self.nodes, self.inputs, self.outputs, setting)]

    def _lanes_in_c(self, has_thumb2: bool) -> int:
        long_formula = any(isinstance(n.op, Unary) and n.op.curve is None for n in self.nodes)
        if len(self.nodes) > 2 or long_formula or self.outputs[0].size < _LEAST_TO_UNROLL:
            return 1
        if not has_thumb2:  # loads do not overlap there, and there are few registers
            return 1 if len(self.inputs) > 1 else _LOADS // 2
        return _LOADS // 2 if len(self.inputs) > 1 else _LOADS

    def _sweep(self, name: str, places: Sequence[Place]) -> SweepBuilder:
        shape, inputs = self.outputs[0].shape, self.inputs
        strides = [dense_strides(tensor.shape) for tensor in (self.outputs[0], *inputs)]
        loops = collapse(shape, *strides) or [(1, *[1] * len(strides))]
        counts, output_strides, *input_strides = zip(*loops, strict=True)
        sweep = SweepBuilder(name, counts)
        values: dict[Tensor, Value] = {}
        for n, (tensor, steps) in enumerate(zip(inputs, input_strides, strict=True)):
            first, offset = places[n] if places and steps[-1] == 1 else (n, 0)
            values[tensor] = sweep.read(f"in{first}", tensor.dtype, steps, offset)
        for node in self.nodes:
            operands = [values.get(tensor) or literal(tensor) for tensor in node.inputs]
            values[node.output] = formula(node)(*operands)
            sweep.name_value(values[node.output])
        for n, tensor in enumerate(self.outputs):
            sweep.write(f"out{n}", tensor.dtype, output_strides, values[tensor])
        return sweep


def _is_literal(tensor: Tensor) -> bool:
    return tensor.data is not None and bool((tensor.data == tensor.data.flat[0]).all())


def _title(op: Op) -> str:
    if isinstance(op, Binary):
        return op.kind
    return op.function if isinstance(op, Unary) else type(op).__name__.lower()

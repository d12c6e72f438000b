"""The integer graph, from a calibration and the width of each group."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from nnmcu.ir.graph import FLOAT32, INT8, INT16, Graph, Node, Op, Quant, State, Tensor
from nnmcu.ops import (
    SOFTMAX_QUANT,
    ArgMax,
    Binary,
    Builder,
    Convert,
    Gather,
    Scan,
    Softmax,
    TopK,
    Unary,
    Weighted,
)
from nnmcu.ops.compose import Storage
from nnmcu.quantize import bounds
from nnmcu.quantize.calibrate import Calibration
from nnmcu.quantize.groups import Group, is_copy
from nnmcu.quantize.ranges import SMALLEST_RANGE, power_above
from nnmcu.quantize.recipe import FLOAT_BITS


@dataclass(frozen=True)
class Widths:
    """The groups that have more than 8 bits. A float group is also computed in float."""

    wide: frozenset[Group] = frozenset()  # 16 bits
    floats: frozenset[Group] = frozenset()

    def bits(self, group: Group) -> int:
        bits = FLOAT_BITS if group in self.floats else 16 if group in self.wide else 8
        return max(group.chosen_bits or bits, 16 if group.recurrent else 8)


@dataclass
class Conversion:
    """`graph()` is the integer graph. The other fields record how it was made."""

    calibration: Calibration
    widths: Widths
    float_ops: dict[Op, Op] = field(default_factory=dict)  # each weighted op, before rounding
    float_layers: list[str] = field(default_factory=list)  # those with no integer form

    def graph(self) -> Graph:
        return _Scope(self).convert(self.calibration.graph)

    def storage(self, tensor: Tensor) -> Storage:
        group = self.calibration.groups[tensor]
        if group not in self.calibration.wide:
            return tensor.dtype, None
        bits = self.widths.bits(group)
        if bits == FLOAT_BITS:
            return FLOAT32, None
        if bits == 16:
            return INT16, self.calibration.wide[group]
        return INT8, self.calibration.narrow[group]


class _Scope:
    """Converts one graph or loop body. A tensor changes type only when a reader needs it to."""

    def __init__(self, conversion: Conversion) -> None:
        self.conversion = conversion
        self.storage = conversion.storage
        self.builder = Builder()
        self.versions: dict[Tensor, dict[Storage, Tensor]] = {}  # the first is the one computed

    def convert(self, graph: Graph) -> Graph:
        for tensor in graph.sources:
            self.define(tensor, Tensor(tensor.name, tensor.shape, *self.storage(tensor)))
        for node in graph.nodes:
            self.builder.layer = node.name
            for tensor, made in zip(node.outputs, self.node(node), strict=True):
                self.define(tensor, made)
        inputs, outputs = (
            [replace(port, tensor=self.get(port.tensor)) for port in ports]
            for ports in (graph.inputs, graph.outputs)
        )
        states = [
            State(
                before := self.get(each.before), self.get(each.after), before.to_raw(each.initial)
            )
            for each in graph.states
        ]
        return self.builder.finish(inputs, outputs, states, graph.notes)

    def define(self, tensor: Tensor, made: Tensor) -> None:
        self.versions[tensor] = {(made.dtype, made.quant): made}

    def get(self, tensor: Tensor, storage: Storage | None = None) -> Tensor:
        """The float tensor's values in that storage: by default, its group's."""
        storage = storage or self.storage(tensor)
        wanted = Tensor(tensor.name, tensor.shape, *storage)
        if tensor.data is not None:
            return replace(wanted, data=wanted.to_raw(tensor.data))
        versions = self.versions[tensor]
        if storage not in versions:
            source = next(iter(versions.values()))
            op = Convert().quantize([source], wanted)
            assert op
            versions[storage] = self.builder.add(op, source, to=storage)
        return versions[storage]

    def node(self, node: Node) -> tuple[Tensor, ...]:
        if isinstance(node.op, Scan):
            op = replace(node.op, body=_Scope(self.conversion).convert(node.op.body))
            return self.builder.scan(op, *map(self.get, node.inputs))
        if is_copy(node):
            return (self.get(node.inputs[0]),)
        if self.storage(node.output) == (FLOAT32, None):
            return self.in_float(node)
        inputs = [self.get(tensor, self.operand_storage(node, tensor)) for tensor in node.inputs]
        output = Tensor(node.name, node.output.shape, *self.output_storage(node, inputs))
        if integer := self.integer_op(node, inputs, output):
            return (self.builder.add(integer, *inputs, to=(output.dtype, output.quant)),)
        if output.quant and all(tensor.quant for tensor in inputs):
            self.conversion.float_layers.append(node.name)
        return self.in_float(node)

    def in_float(self, node: Node) -> tuple[Tensor, ...]:
        floats = [self.get(tensor, (tensor.dtype, None)) for tensor in node.inputs]
        return (self.builder.add(node.op, *floats, to=(node.output.dtype, None)),)

    def integer_op(self, node: Node, inputs: list[Tensor], output: Tensor) -> Op | None:
        if isinstance(node.op, ArgMax | TopK | Gather):
            return node.op
        if not all(tensor.quant for tensor in (*inputs, output)):
            return None
        if not isinstance(node.op, Weighted):
            return node.op.quantize(inputs, output)
        op = self.conversion.calibration.weights[node].between(node.op, inputs[0], output)
        self.conversion.float_ops[op] = node.op
        return op

    def operand_storage(self, node: Node, tensor: Tensor) -> Storage:
        """How the node reads the tensor, if the node runs in integers."""
        dtype, quant = self.storage(tensor)
        calibration = self.conversion.calibration
        group = calibration.groups[tensor]
        written, is_integer = self.storage(node.output)
        if is_integer and not quant and group in calibration.wide:  # after a float layer
            dtype, quant = (
                written,
                (calibration.narrow if written == INT8 else calibration.wide)[group],
            )
        if isinstance(node.op, Binary) and tensor.data is not None:
            reach = float(np.abs(np.nan_to_num(tensor.data)).max())
            others = [each for each in (*node.inputs, node.output) if each.data is None]
            if node.op.kind in ("add", "sub", "max", "min"):  # a mask need only saturate the result
                reach = min(reach, sum(map(self.magnitude, others)))
            reach = max(reach, SMALLEST_RANGE)
            return INT16, Quant(power_above(reach / 32767))
        if isinstance(node.op, Unary) and dtype == INT16 and quant:
            # A table has few points, so they must lie where the function bends.
            reach = calibration.reach[calibration.groups[node.output]]
            low, high = bounds.takes(node, reach, ceiling=self.magnitude(node.output))
            if 0 < (scale := max(-low, high) / 32768) <= quant.scale / 2:
                return INT16, Quant(power_above(scale))
        return dtype, quant

    def magnitude(self, tensor: Tensor) -> float:
        """A bound on the values that the tensor can hold once it is quantised."""
        dtype, quant = self.storage(tensor)
        if wide := self.conversion.calibration.wide.get(self.conversion.calibration.groups[tensor]):
            dtype, quant = (dtype, quant) if quant else (INT16, wide)
        return quant.scale * 256**dtype.itemsize if quant else math.inf

    def output_storage(self, node: Node, inputs: list[Tensor]) -> Storage:
        dtype, quant = self.storage(node.output)
        if isinstance(node.op, Softmax) and not node.op.log and quant:
            usual = inputs[0].dtype == INT8 and (dtype, quant) == (INT8, SOFTMAX_QUANT[INT8])
            return (dtype, quant) if usual else (INT16, SOFTMAX_QUANT[INT16])
        return dtype, quant

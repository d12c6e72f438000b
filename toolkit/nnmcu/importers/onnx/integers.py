"""Moving what lies between a dequantisation and a quantisation onto the integers.

A node runs on integers when its inputs have integer forms and all its readers quantise its output
alike. Any other node stays in float, as the file has it. Unsigned values become signed.
"""

from dataclasses import replace

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.ir.fixed import INT32_MAX
from nnmcu.ir.graph import INT8, INT16, Array, Graph, Node, Op, Port, Quant, Tensor
from nnmcu.ops import (
    SOFTMAX_QUANT,
    ArgMax,
    Builder,
    Clip,
    Concat,
    Convert,
    Pad,
    Pool,
    Reduce,
    Scan,
    Selecting,
    Softmax,
    Weighted,
    constant,
)
from nnmcu.ops.compose import Storage

_ROUNDED = "Weights with a zero point were rounded again, to symmetric int8 for each channel."


def on_integers(graph: Graph) -> Graph:
    if not any(tensor.quant for tensor in [*graph.sources, *graph.producers()]):
        return graph
    mover = _Mover(graph)
    for node in graph.nodes:
        mover.move(node)
    if any(port.tensor.dtype == np.uint16 for port in graph.outputs):
        raise UnsupportedModel("an output is uint16", "end the model with DequantizeLinear")
    outputs = [
        Port(port.name, mover.stored(port.tensor, (port.tensor.dtype, port.tensor.quant)))
        for port in graph.outputs
    ]
    notes = tuple(dict.fromkeys([*graph.notes, *mover.notes]))
    return replace(graph, outputs=tuple(outputs), nodes=tuple(mover.builder.nodes), notes=notes)


def _signed(tensor: Tensor) -> Storage:
    if tensor.quant is None or tensor.dtype.kind == "i":
        return tensor.dtype, tensor.quant
    dtype = INT8 if tensor.dtype.itemsize == 1 else INT16
    return dtype, Quant(tensor.scale, tensor.zero_point + int(np.iinfo(dtype).min))


def _selects(op: Op) -> bool:
    """Whether each output is one of the inputs, so that quantising before or after is the same."""
    if isinstance(op, Pool | Reduce):
        return op.kind in ("max", "min")
    return isinstance(op, Selecting) and not (isinstance(op, Pad) and op.value)


def _wanted(graph: Graph) -> dict[Tensor, Storage | None]:
    """The integer storage that each float tensor is on its way to, if all its readers agree."""
    wanted: dict[Tensor, Storage | None] = dict.fromkeys(graph.results)
    for node in reversed(graph.nodes):
        passes_on = _selects(node.op) or isinstance(node.op, Clip)
        storage = wanted.get(node.output) if passes_on else None
        storage = _signed(node.output) if node.output.quant else storage
        for tensor in node.inputs:
            wanted[tensor] = storage if wanted.get(tensor, storage) == storage else None
    return wanted


class _Mover:
    """Builds the new graph node by node, and converts a tensor only when a reader needs it."""

    def __init__(self, graph: Graph) -> None:
        self.builder = Builder()
        self.notes: list[str] = []
        self._wanted = _wanted(graph)
        self._forms: dict[Tensor, Tensor] = {}  # what holds each old tensor's real values now
        self._converted: dict[tuple[Tensor, Storage], Tensor] = {}

    def stored(self, old: Tensor, storage: Storage) -> Tensor:
        x = self._forms.get(old, old)
        if (x.dtype, x.quant) == storage:
            return x
        if (x, storage) not in self._converted:
            self._converted[x, storage] = self._add(Convert(), [x], storage) or x
        return self._converted[x, storage]

    def move(self, node: Node) -> None:
        self.builder.layer = node.name
        if type(node.op) is Convert and node.output.quant:
            self._forms[node.output] = self.stored(node.inputs[0], _signed(node.output))
        elif type(node.op) is Convert and node.inputs[0].quant:
            self._forms[node.output] = self.stored(node.inputs[0], _signed(node.inputs[0]))
        elif y := self._integer(node):
            self._forms[node.output] = y
        else:
            inputs = tuple(self.stored(x, _signed(x)) for x in node.inputs)
            outputs = tuple(Tensor(y.name, y.shape, *_signed(y)) for y in node.outputs)
            self.builder.nodes.append(replace(node, inputs=inputs, outputs=outputs))
            self._forms.update(zip(node.outputs, outputs, strict=True))

    def _integer(self, node: Node) -> Tensor | None:
        op, to = node.op, self._wanted.get(node.output)
        inputs = [self._forms.get(x, x) for x in node.inputs]
        if not all(x.quant and x.dtype.kind == "i" for x in inputs if x.data is None):
            return None
        if isinstance(op, ArgMax):
            return self.builder.add(op, *inputs)
        if _selects(op) and not isinstance(op, Concat):
            return self.builder.add(op, *inputs)
        if to is None or isinstance(op, Scan):
            return None
        if isinstance(op, Concat):
            return self.builder.add(op, *(self.stored(x, to) for x in inputs))
        if isinstance(op, Weighted):
            return self._weighted(op, inputs[0], to)
        if isinstance(op, Softmax):
            to = inputs[0].dtype, SOFTMAX_QUANT[inputs[0].dtype]
        if isinstance(op, Pool):  # it keeps its input's scale, which must not be the coarser
            x = inputs[0]
            if x.quant != to[1] and x.dtype == INT8:
                x = self.stored(x, (INT16, Quant(x.scale / 128)))
            return self.builder.add(op, x)
        if not all(np.isfinite(x.data).all() for x in inputs if x.data is not None):
            return None
        return self._add(op, [x if x.data is None else _fine(x.data) for x in inputs], to)

    def _add(self, op: Op, inputs: list[Tensor], to: Storage) -> Tensor | None:
        shape = op.shapes(*(x.shape for x in inputs))[0]
        exact = op.quantize(inputs, Tensor(self.builder.layer, shape, *to))
        return self.builder.add(exact, *inputs, to=to) if exact else None

    def _weighted(self, op: Weighted, x: Tensor, to: Storage) -> Tensor | None:
        assert to[1]
        largest = np.abs(op.matrix).max(1).astype(np.float64)
        steps = _steps(op.matrix, largest)
        if not steps.all():
            return None
        most = 127 + (op.matrix.max(1) < largest)  # int8 reaches one step further below zero
        if (steps > most).any():
            self.notes.append(_ROUNDED)
        scale = np.where(
            largest > 0, largest / np.where(steps > most, 127, steps), to[1].scale / x.scale / 256
        )
        if not np.abs(op.bias / (scale * x.scale)).max() < INT32_MAX // 2:
            return None
        output = Tensor(self.builder.layer, (), *to)
        return self.builder.add(op.quantize([x], output, scale), x, to=to)


def _steps(matrix: Array, largest: Array) -> Array:
    """For each row, how many equal steps its largest weight has when all are whole numbers of
    steps: that recovers a file's integers, however they were stored. 0 for a row of true floats."""
    found = np.where(largest > 0, 0, 127)
    for count in (*range(127, 63, -1), *range(128, 256)):
        rows = np.flatnonzero(found == 0)
        whole = matrix[rows] * (count / largest[rows, None])
        found[rows[(np.abs(whole - np.rint(whole)) < 1e-3).all(1)]] = count
    return found


def _fine(values: Array) -> Tensor:
    """A constant operand as int16."""
    scale = float(np.abs(values).max()) / 32767 or 1.0
    return constant(np.asarray(np.rint(values / scale), np.int16), Quant(scale))

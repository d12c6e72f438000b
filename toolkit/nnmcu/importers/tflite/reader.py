"""Translating a file's subgraphs, operator by operator. Shapes are inferred, never trusted."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from nnmcu.choices import LstmState
from nnmcu.errors import UnsupportedModel
from nnmcu.importers.inputs import InputShapes, fix_shapes
from nnmcu.importers.limits import MAX_LAYERS, MAX_NESTING, BoundedBuilder, check_limit
from nnmcu.importers.refusals import Refusals
from nnmcu.importers.tflite.call import OPERATORS, Call, Values, convert, storage, unsupported
from nnmcu.importers.tflite.file import File, FileTensor, Operator, Subgraph
from nnmcu.ir.graph import INT8, INT32, UINT8, Array, Graph, Node, Port, State, Tensor
from nnmcu.ops import Builder, constant, verify
from nnmcu.ops.compose import Storage

_VALUES_PER_STEP = 8192  # of a constant that we compute


@dataclass
class Reader:
    file: File
    lstm_state: LstmState
    builder: Builder = field(default_factory=BoundedBuilder)
    refusals: Refusals = field(default_factory=Refusals)
    notes: list[str] = field(default_factory=list)
    states: dict[object, State] = field(default_factory=dict)
    variables: dict[object, Tensor] = field(default_factory=dict)  # their present values
    handles: dict[Tensor, object] = field(default_factory=dict)  # the variable that each names
    initial: dict[object, Array] = field(default_factory=dict)
    constants: Values = field(default_factory=dict)
    origins: dict[Tensor, FileTensor] = field(default_factory=dict)  # of the constants
    nesting: int = 0
    steps: int = 0

    def graph(self, input_shapes: InputShapes) -> Graph:
        main = self.file.subgraphs[0]
        if not main.inputs or not main.outputs:
            raise UnsupportedModel("the model has no input or no output", "export it again")
        names = {each: self.file.port_names.get(each, each.name) for each in main.inputs}
        shapes = fix_shapes([(names[each], each.open_shape) for each in main.inputs], input_shapes)
        inputs, outputs, values = [], [], {}
        for each, shape in zip(main.inputs, shapes, strict=True):
            self.builder.layer = names[each]
            with self.refusals.layer(names[each], "input"):
                inputs.append(Tensor(names[each], shape, *_port_storage(each)))
                values[each] = convert(self.builder, inputs[-1], storage(each))
        self.run(self.builder, main.operators, values)
        self.refusals.check()
        for each in main.outputs:
            self.builder.layer = name = self.file.port_names.get(each, each.name)
            with self.refusals.layer(name, "output"):
                result = convert(self.builder, self.value(each, values), _port_storage(each))
                if not result.size:
                    raise unsupported("an output without values")
                outputs.append(Port(name, result))
        self.refusals.check()
        if self.file.signatures > 1:
            self.notes.append(f"Of the file's {self.file.signatures} signatures, we use the first.")
        notes = list(dict.fromkeys(self.notes))
        return self.builder.finish(inputs, outputs, list(self.states.values()), notes)

    def subgraph(self, index: int) -> Subgraph:
        if not 0 < index < len(self.file.subgraphs):
            raise ValueError(f"there is no subgraph {index}")
        return self.file.subgraphs[index]

    def run(self, builder: Builder, operators: Iterable[Operator], values: Values) -> None:
        """Add the operators' results to `values`, and their faults to the refusals."""
        for operator in operators:
            results = None
            with self.refusals.layer(operator.name, operator.kind):
                results = self._translate(builder, operator, values)
            if results is None:  # go on with the stored shapes, to find the other refusals
                results = list(map(_stand_in, operator.outputs))
            values.update(zip(operator.outputs, results, strict=True))
            self._spend(1 + sum(x.size for x in results if x.data is not None) // _VALUES_PER_STEP)

    def call(self, builder: Builder, subgraph: Subgraph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """A subgraph's outputs, with its operators inlined."""
        self._spend(1)
        values = dict(zip(subgraph.inputs, inputs, strict=True))
        self.run(builder, subgraph.operators, values)
        return [self.value(each, values) for each in subgraph.outputs]

    def _spend(self, steps: int) -> None:
        """Bound the work, since a small file can ask for endless loops and huge constants."""
        self.steps += steps
        check_limit("the number of steps to translate the model", self.steps, 2 * MAX_LAYERS)

    def value(self, tensor: FileTensor, values: Values) -> Tensor:
        if tensor in values:
            return values[tensor]
        if tensor not in self.constants:
            self.constants[tensor] = _constant(tensor)
            self.origins[self.constants[tensor]] = tensor
        return self.constants[tensor]

    def _translate(self, builder: Builder, operator: Operator, values: Values) -> list[Tensor]:
        if operator.kind not in OPERATORS:
            raise _unknown(operator.kind)
        builder.layer, first = operator.name, len(builder.nodes)
        inputs = [self.value(each, values) if each else None for each in operator.inputs]
        call = Call(self, builder, operator, inputs)
        check_limit("the nesting of subgraphs", self.nesting, MAX_NESTING)
        self.nesting += 1
        try:
            made = OPERATORS[operator.kind](call)
        finally:
            self.nesting -= 1
        pairs = zip([made] if isinstance(made, Tensor) else made, operator.outputs, strict=True)
        results = [_as_declared(call, *pair) for pair in pairs]
        if unknown := sorted(operator.chosen - call.understood):
            raise unsupported(", ".join(f"{name} = {operator.options[name]}" for name in unknown))
        _check(builder.nodes[first:])
        return results


def _as_declared(call: Call, result: Tensor, declared: FileTensor) -> Tensor:
    unscaled_copy = result.quant and declared.type == result.dtype.name and not declared.scales.size
    if unscaled_copy or declared.type == "resource":
        return result
    return call.copied(result, storage(declared))


def _check(nodes: Sequence[Node]) -> None:
    """Verify new nodes at once, so that a file's contradictions are blamed on their operator."""
    made = {tensor for node in nodes for tensor in node.outputs}
    given = {tensor for node in nodes for tensor in node.inputs} - made
    verify(Graph(tuple(Port("", tensor) for tensor in given), (), tuple(nodes)))


def _unknown(kind: str) -> UnsupportedModel:
    if kind.startswith("custom Flex"):
        return UnsupportedModel(
            "it needs TensorFlow itself",
            "give the Keras file, or convert with a batch size of 1 and without SELECT_TF_OPS",
        )
    return unsupported("this operator")


def _port_storage(tensor: FileTensor) -> Storage:
    dtype, quant = storage(tensor)
    if tensor.type == "bool":
        return UINT8, None
    if quant and tensor.type == "uint8":
        return UINT8, replace(quant, zero_point=quant.zero_point + 128)
    return dtype, quant


def _stand_in(tensor: FileTensor) -> Tensor:
    try:
        return Tensor(tensor.name, tensor.shape, *storage(tensor))
    except UnsupportedModel:
        return Tensor(tensor.name, tensor.shape)


def _constant(tensor: FileTensor) -> Tensor:
    """Values that a Tensor cannot hold as stored, such as weights with many scales, are real."""
    data, name = tensor.data, tensor.name
    if tensor.packed:
        raise UnsupportedModel(
            "its weights are sparse or compressed", "convert without EXPERIMENTAL_SPARSITY"
        )
    if tensor.variable:  # it starts at zero
        dtype, quant = storage(tensor)
        return constant(np.full(tensor.shape, quant.zero_point if quant else 0, dtype), quant, name)
    if data is None:
        raise ValueError(f"nothing computes {name}")
    if tensor.type == "float32":
        return Tensor(name, data.shape, data=data)
    if data.dtype.kind in "iu" and not tensor.scales.size:
        limits = np.iinfo(INT32)
        plain = data.clip(limits.min, limits.max).astype(INT32) if data.itemsize > 4 else data
        return constant(np.asarray(plain), name=name)
    if tensor.scales.size != 1 or data.itemsize > 2 or not tensor.scales[0] > 0:
        return constant(tensor.real(), name=name)
    dtype, quant = storage(tensor)
    return constant(np.asarray(data ^ 128).view(INT8) if data.dtype == UINT8 else data, quant, name)

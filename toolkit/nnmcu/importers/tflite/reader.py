"""Translating a file's subgraphs, operator by operator. Shapes are inferred, never trusted."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.inputs import Inputs
from nnmcu.importers.limits import MAX_NESTING, BoundedBuilder, check_limit
from nnmcu.importers.refusals import REWRITE
from nnmcu.importers.tflite.call import (
    OPERATORS,
    Call,
    Importer,
    Values,
    convert,
    storage,
    unsupported,
)
from nnmcu.importers.tflite.file import FileTensor, Operator, Subgraph
from nnmcu.importers.tflite.fourier import translate
from nnmcu.ir.graph import UINT8, Graph, Node, Port, Tensor
from nnmcu.ops import Builder, verify
from nnmcu.ops.compose import Storage

# Operators that stand for a whole network, compiled for another processor by these tools.
_COMPILERS = {"custom.ethos-u": "Vela", "custom.edgetpu-custom-op": "the Edge TPU compiler"}
_VALUES_PER_STEP = 8192  # of a constant that we compute


def read_graph(importer: Importer, given: Inputs) -> Graph:
    """The file's first subgraph, which is the model."""
    file, refusals, builder = importer.file, importer.refusals, BoundedBuilder()
    main = file.subgraphs[0]
    if not main.inputs or not main.outputs:
        raise UnsupportedModel("the model has no input or no output", "export it again")
    names = {each: file.port_names.get(each, each.name) for each in main.inputs}
    shapes = given.shapes([(names[each], each.open_shape) for each in main.inputs])
    inputs, outputs, values = [], [], {}
    for each, shape in zip(main.inputs, shapes, strict=True):
        builder.layer = names[each]
        with refusals.layer(names[each], "input"):
            x = given.value(Tensor(names[each], shape, *_port_storage(each)))
            values[each] = convert(builder, x, storage(each))
            if x.data is None:
                inputs.append(x)
    run(importer, builder, main.operators, values)
    refusals.check()
    for each in main.outputs:
        builder.layer = name = file.port_names.get(each, each.name)
        with refusals.layer(name, "output"):
            result = convert(builder, importer.value(each, values), _port_storage(each))
            if not result.size:
                raise unsupported("an output without values")
            outputs.append(Port(name, result))
    refusals.check()
    if file.signatures > 1:
        importer.notes.append(f"Of the file's {file.signatures} signatures, we use the first.")
    notes = list(dict.fromkeys(importer.notes))
    return builder.finish(inputs, outputs, list(importer.states.values()), notes)


def run(
    importer: Importer, builder: Builder, operators: Iterable[Operator], values: Values
) -> None:
    """Add the operators' results to `values`, and their faults to the refusals."""
    for operator in operators:
        results = None
        with importer.refusals.layer(importer.name(operator), operator.kind):
            results = _translate(importer, builder, operator, values)
        if results is None:  # go on with the stored shapes, to find the other refusals
            results = list(map(_stand_in, operator.outputs))
        values.update(zip(operator.outputs, results, strict=True))
        importer.spend(1 + sum(x.size for x in results if x.data is not None) // _VALUES_PER_STEP)


def inline(
    importer: Importer, builder: Builder, subgraph: Subgraph, inputs: Sequence[Tensor]
) -> list[Tensor]:
    """A subgraph's outputs, with its operators added to the builder."""
    importer.spend(1)
    values = dict(zip(subgraph.inputs, inputs, strict=True))
    run(importer, builder, subgraph.operators, values)
    return [importer.value(each, values) for each in subgraph.outputs]


def _translate(
    importer: Importer, builder: Builder, operator: Operator, values: Values
) -> list[Tensor]:
    if operator.kind not in OPERATORS:
        raise _unknown(operator.kind)
    translation = OPERATORS[operator.kind]
    builder.layer, first = importer.name(operator), len(builder.nodes)
    inputs = [importer.value(each, values) if each else None for each in operator.inputs]
    call = Call(importer, builder, operator, inputs)
    check_limit("the nesting of subgraphs", importer.nesting, MAX_NESTING)
    importer.nesting += 1
    try:
        made = translate(call, translation.build)
    finally:
        importer.nesting -= 1
    pairs = zip([made] if isinstance(made, Tensor) else made, operator.outputs, strict=True)
    results = [_as_declared(call, *pair) for pair in pairs]
    unread = {name: operator.options[name] for name in sorted(operator.chosen - call.understood)}
    if objections := translation.objections(unread):
        raise UnsupportedModel(", ".join(objections), REWRITE)
    _check(builder.nodes[first:])
    return results


def _as_declared(call: Call, result: Tensor, declared: FileTensor) -> Tensor:
    unscaled_copy = result.quant and declared.type == result.dtype.name and not declared.scales.size
    origin = call.importer.origins.get(result)
    unpacked = origin is not None and origin.scales is declared.scales
    if unscaled_copy or unpacked or declared.type == "resource":
        return result
    return call.copied(result, storage(declared))


def _check(nodes: Sequence[Node]) -> None:
    """Verify new nodes at once, so that a file's contradictions are blamed on their operator."""
    made = {tensor for node in nodes for tensor in node.outputs}
    given = {tensor for node in nodes for tensor in node.inputs} - made
    verify(Graph(tuple(Port("", tensor) for tensor in given), (), tuple(nodes)))


def _unknown(kind: str) -> UnsupportedModel:
    if kind in _COMPILERS:
        return UnsupportedModel(
            f"{_COMPILERS[kind]} has replaced the layers with commands for an accelerator",
            f"give the .tflite file that went into {_COMPILERS[kind]}, not the one that came out",
        )
    if kind.startswith("custom.FlexTensorList"):
        return UnsupportedModel(
            "it is a recurrent layer that needs TensorFlow itself",
            "give the Keras file, or convert with a batch size of 1 and without SELECT_TF_OPS",
        )
    if kind.startswith("custom.Flex"):
        return UnsupportedModel("it needs TensorFlow itself (SELECT_TF_OPS)", REWRITE)
    return unsupported("this operator")


def _port_storage(tensor: FileTensor) -> Storage:
    if tensor.type in ("complex64", "uint32", "uint64"):
        raise unsupported(f"an input or output of type {tensor.type}")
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

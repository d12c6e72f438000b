"""Keras 2 and 3 models, in `.keras` and `.h5` files. Keras itself is not needed."""

from dataclasses import replace
from pathlib import Path

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.inputs import InputShapes, fix_shapes
from nnmcu.importers.keras import (  # noqa: F401 (each enters its layers in LAYERS)
    activations,
    attention,
    convolutions,
    core,
    logic,
    normalisation,
    operations,
    recurrent,
    shaping,
)
from nnmcu.importers.keras.files import open_model
from nnmcu.importers.keras.layer import LAYERS, Blocked, Importer, flatten
from nnmcu.importers.keras.models import declared_inputs, output_names
from nnmcu.importers.keras.specs import MODELS
from nnmcu.importers.keras.weights import shared_weights
from nnmcu.importers.refusals import MALFORMED
from nnmcu.ir.graph import INT32, Graph, Port, Tensor
from nnmcu.ops import Convert, Unary

__all__ = ["LAYERS", "read"]


def read(path: Path, input_shapes: InputShapes = None) -> Graph:
    try:
        return _indices_as_integers(_build(path, input_shapes))
    except (*MALFORMED, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} is damaged ({error})", "save the model again") from error


def _build(path: Path, input_shapes: InputShapes) -> Graph:
    model, weights, version = open_model(path)
    if model.kind not in MODELS:
        raise UnsupportedModel(
            f"{path} holds the subclassed model {model.kind}, whose graph is Python code",
            hint="rebuild it with keras.Input and keras.Model, or export it to ONNX or TFLite",
        )
    importer = Importer(*version, shared_weights(model, weights))
    importer.vet(model)
    try:
        declared = declared_inputs(model)
        shapes = fix_shapes(declared, input_shapes)
        inputs = [Tensor(name, shape) for (name, _), shape in zip(declared, shapes, strict=True)]
        results = flatten(importer.call(model, weights, [inputs], {}))
    except Blocked:
        results = []
    importer.refusals.check()
    names = output_names(model, len(results))
    outputs = [Port(*each) for each in zip(names, results, strict=True)]
    return importer.builder.finish(inputs, outputs, importer.states)


def _indices_as_integers(graph: Graph) -> Graph:
    """An input that serves only one embedding, and its mask, becomes int32."""
    readers, ports, nodes = graph.readers(), [], list(graph.nodes)
    for port in graph.inputs:
        signs = [
            n for n in readers[port.tensor] if isinstance(n.op, Unary) and n.op.function == "sign"
        ]
        match [node for node in readers[port.tensor] if node not in signs]:
            case [node] if isinstance(node.op, Convert) and node.output.dtype == INT32:
                if port.tensor not in graph.results:
                    nodes.remove(node)
                    port = Port(port.name, node.output)
                    clamp = Convert(clamp=(-1.0, 1.0))  # the sign of an integer
                    nodes = [
                        replace(n, op=clamp, inputs=node.outputs) if n in signs else n
                        for n in nodes
                    ]
        ports.append(port)
    return replace(graph, inputs=tuple(ports), nodes=tuple(nodes))

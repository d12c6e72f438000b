"""Keras 2 and 3 models, in `.keras` and `.h5` files. Keras itself is not needed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nnmcu.errors import BadInput, UnsupportedModel
from nnmcu.importers.inputs import Inputs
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
    signals,
)
from nnmcu.importers.keras.files import open_model
from nnmcu.importers.keras.layer import LAYERS, Blocked, Importer, flatten
from nnmcu.importers.keras.models import declared_inputs, output_names
from nnmcu.importers.keras.specs import MODELS
from nnmcu.importers.keras.weights import shared_weights
from nnmcu.importers.refusals import MALFORMED
from nnmcu.ir.graph import INT32, Graph, Node, Port, Tensor
from nnmcu.ops import Compare, Convert, constant

__all__ = ["LAYERS", "read"]


def read(path: Path, given: Inputs) -> Graph:
    try:
        return _indices_as_integers(_build(path, given))
    except (*MALFORMED, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} is damaged ({error})", "save the model again") from error


def _build(path: Path, given: Inputs) -> Graph:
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
        shapes = given.shapes(declared)
        inputs = [
            given.value(Tensor(name, shape))
            for (name, _), shape in zip(declared, shapes, strict=True)
        ]
        results = flatten(importer.call(model, weights, [inputs], {}))
    except Blocked:
        results = []
    importer.refusals.check()
    names = output_names(model, len(results))
    outputs = [Port(*each) for each in zip(names, results, strict=True)]
    ports = [x for x in inputs if x.data is None]
    return importer.builder.finish(ports, outputs, importer.states)


def _indices_as_integers(graph: Graph) -> Graph:
    """An input that serves only one embedding, and its mask, becomes int32."""
    readers, ports, nodes = graph.readers(), [], list(graph.nodes)
    for port in graph.inputs:
        masks = [node for node in readers[port.tensor] if _tests_for_zero(node)]
        match [node for node in readers[port.tensor] if node not in masks]:
            case [node] if isinstance(node.op, Convert) and node.output.dtype == INT32:
                if port.tensor not in graph.results:
                    nodes.remove(node)
                    port = Port(port.name, node.output)
                    zero = constant(np.zeros([1] * len(node.output.shape), INT32))
                    nodes = [
                        replace(n, inputs=(node.output, zero)) if n in masks else n for n in nodes
                    ]
        ports.append(port)
    return replace(graph, inputs=tuple(ports), nodes=tuple(nodes))


def _tests_for_zero(node: Node) -> bool:
    other = node.inputs[-1].data
    return (
        isinstance(node.op, Compare) and other is not None and other.size == 1 and not other.any()
    )

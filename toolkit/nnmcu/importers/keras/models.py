"""Layers made of layers: Sequential and functional models, and wrappers."""

from collections import Counter
from contextlib import suppress
from typing import Any

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.inputs import OpenShape
from nnmcu.importers.keras.layer import LAYERS, Blocked, Layer, flatten
from nnmcu.importers.keras.specs import MODELS, Source, Spec, leaves, sources
from nnmcu.importers.operators import ANY
from nnmcu.ir.graph import Tensor


def declared_inputs(model: Spec) -> list[tuple[str, OpenShape]]:
    """A model built by its first call records that call's batch size. Layers treat each sample
    alike, so the batch is left open unless an operation may have counted on its size."""
    declared = _saved_inputs(model)
    if not all(shape for _, shape in declared):
        raise UnsupportedModel(
            f"{model.name} was saved before its input shape was known",
            hint="begin the model with keras.Input(shape), and save it again",
        )
    if any(spec.kind.startswith(("ops.", "tf.")) for spec in model.walk()):
        return declared
    return [(name, [None, *shape[1:]]) for name, shape in declared]


def _saved_inputs(model: Spec) -> list[tuple[str, Any]]:
    def shape(spec: Spec) -> Any:
        return spec.options.get("batch_shape") or spec.options.get("batch_input_shape")

    layers = model.options["layers"]
    if model.kind != "Sequential":
        named = {layer.name: layer for layer in layers}
        return [(each.layer, shape(named[each.layer])) for each in _ends(model, "input_layers")]
    if layers[0].kind == "InputLayer":
        return [(layers[0].name, shape(layers[0]))]
    if layers[0].kind in MODELS and "build_input_shape" not in model.options:
        return _saved_inputs(layers[0])
    return [("input", shape(layers[0]) or model.options.get("build_input_shape"))]


def output_names(model: Spec, count: int) -> list[str]:
    """The keys of a dictionary of outputs, or the layers' names, numbered where they repeat."""
    ends = sources(model.options.get("output_layers"))
    if ends is None:
        names = [model.options["layers"][-1].name] * count
    elif isinstance(ends, dict) and len(ends) == count:
        names = sorted(ends)
    else:
        names = [each.layer for each in leaves(ends, Source)]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name}_{place}" for place, name in enumerate(names)]


def _ends(model: Spec, side: str) -> list[Source]:
    return leaves(sources(model.options[side]), Source)


@LAYERS.define("InputLayer", sparse=False, ragged=False, optional=False)
def input_layer(layer: Layer, x: Tensor) -> Tensor:
    return x


@LAYERS.define("Sequential Pipeline")
def sequential(layer: Layer, x: Any, *, layers: list[Spec]) -> Any:
    for spec, weights in zip(layers, layer.stored.of_layers(layers), strict=True):
        tensors = [layer.real(each) for each in flatten(x)]
        x = layer.importer.call(spec, weights, [tensors[0] if len(tensors) == 1 else tensors], {})
    return x


@LAYERS.define("Functional Model", input_layers=ANY, output_layers=ANY)
def functional(layer: Layer, inputs: Any, *, layers: list[Spec]) -> list[Tensor]:
    given = zip(_ends(layer.spec, "input_layers"), flatten(inputs), strict=True)
    results = {(source.layer, 0): [tensor] for source, tensor in given}
    wanted = _ends(layer.spec, "output_layers")
    pending = [
        (spec, weights, number, call)
        for spec, weights in zip(layers, layer.stored.of_layers(layers), strict=True)
        for number, call in enumerate(spec.calls)
    ]
    # A nested model's own definition may count as its call 0. Keras 3 counts it only for the
    # outer model's outputs. In Keras 2 it varies, but every saved call has a reader.
    first_call: dict[str, int] = {}
    if layer.importer.version >= 3:
        nested = {spec.name for spec in layers if spec.kind == "Functional"}
        wanted = [Source(s.layer, s.call - (s.layer in nested), s.output) for s in wanted]
    else:
        for source in wanted + leaves([vars(call) for *_, call in pending], Source):
            first_call[source.layer] = min(first_call.get(source.layer, 1), source.call)

    def key(source: Source) -> tuple[str, int]:
        return source.layer, source.call - first_call.get(source.layer, 0)

    def resolve(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve(each) for each in value]
        if isinstance(value, dict):
            return {name: resolve(each) for name, each in value.items()}
        return layer.real(results[key(value)][value.output]) if isinstance(value, Source) else value

    while pending:  # in more than one round only where layers are shared
        waiting = []
        for spec, weights, number, call in pending:
            if not all(key(source) in results for source in leaves(vars(call), Source)):
                waiting.append((spec, weights, number, call))
                continue
            arguments, keywords = resolve(call.arguments), resolve(call.keywords)
            with suppress(Blocked):
                outputs = layer.importer.call(spec, weights, arguments, keywords)
                results[spec.name, number] = flatten(outputs)
        pending = waiting if len(waiting) < len(pending) else []
    if layer.importer.refusals and not all(key(source) in results for source in wanted):
        raise Blocked
    return [results[key(source)][source.output] for source in wanted]


@LAYERS.define("TimeDistributed")
def time_distributed(outer: Layer, x: Tensor, *, layer: Spec) -> Tensor:
    steps = outer.builder.reshape(x, (-1, *x.shape[2:]))
    (y,) = flatten(outer.importer.call(layer, outer.stored.wrapped(), [steps], {}))
    return outer.builder.reshape(y, (*x.shape[:2], *y.shape[1:]))

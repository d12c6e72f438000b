"""A saved model's JSON, as layers and the calls that join them, alike for Keras 2 and 3."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nnmcu.importers.limits import MAX_NESTING, check_limit

MODELS = ("Functional", "Model", "Sequential")
_NESTED = ("layer", "backward_layer", "cell", "cells", "layers", "activation")
_OWN_PACKAGES = ("keras", "tf_keras", "tensorflow")


@dataclass(frozen=True)
class Source:
    """An output of one of a layer's calls."""

    layer: str
    call: int
    output: int


@dataclass(frozen=True)
class Call:
    """The arguments of one call of a layer, in which a tensor is a Source."""

    arguments: list[Any]
    keywords: dict[str, Any]


@dataclass(frozen=True, eq=False)
class Spec:
    """A layer, a model or an operation. Layers within it are Specs among its options."""

    kind: str  # the class, or "ops.Add" for keras.ops, or "tf.math.add" for TFOpLambda
    name: str
    options: dict[str, Any]
    calls: list[Call]

    def walk(self) -> Iterator[Spec]:
        yield self
        for each in leaves([self.options.get(key) for key in _NESTED], Spec):
            yield from each.walk()


def leaves(value: Any, kind: type) -> list[Any]:
    """All of one type in nested lists and dictionaries, in the order in which Keras flattens."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in leaves(each, kind)]
    return [value] if isinstance(value, kind) else []


def parse(saved: dict[str, Any], depth: int = 0) -> Spec:
    check_limit("the nesting of layers", depth, MAX_NESTING)
    config, kind = saved["config"], str(saved["class_name"])
    if isinstance(config, list):  # a Sequential model of Keras 2.2 and earlier
        config = {"layers": config}
    options = {
        key: _nested(value, depth + 1) if key in _NESTED else _decode(value)
        for key, value in config.items()
    }
    module = saved.get("module") or "keras"
    if module.partition(".")[0] not in _OWN_PACKAGES:
        kind = f"{module}.{kind}"
    elif ".ops." in module or _is_operation(saved):
        kind = f"ops.{kind}"
    elif kind in ("TFOpLambda", "SlicingOpLambda"):
        kind = f"tf.{options.pop('function')}"
    name = str(saved.get("name") or options.get("name") or kind)
    return Spec(kind, name, options, [_call(each) for each in saved.get("inbound_nodes", [])])


def _is_operation(saved: dict[str, Any]) -> bool:
    """An `.h5` file names no modules, and has both a layer and an operation called Add."""
    if "module" in saved or not saved.get("inbound_nodes"):
        return False
    return {"trainable", "layers", "rate"}.isdisjoint(saved["config"])  # no layer, model or dropout


def _nested(value: Any, depth: int) -> Any:
    match value:
        case list():
            return [parse(each, depth) for each in value]
        case {"class_name": "function", "config": str(name), "module": str(module)}:
            return name if module.partition(".")[0] in _OWN_PACKAGES else f"custom {name}"
        case {"class_name": _, "config": dict() | list()}:
            return parse(value, depth)
    return value


def _call(saved: Any) -> Call:
    if isinstance(saved, dict) and "args" in saved:
        return Call(_decode(saved["args"]), _decode(saved["kwargs"]))
    keywords: dict[str, Any] = {}  # Keras 2 repeats them after each tensor of the first argument

    def first(value: Any) -> Any:
        match value:
            case [str(layer), int(call), output, *rest]:
                keywords.update(*map(sources, map(_decode, rest)))
                return (
                    _decode(output) if layer == "_CONSTANT_VALUE" else Source(layer, call, output)
                )
            case dict():
                return {key: first(each) for key, each in value.items()}
        parts = [first(each) for each in value]
        return parts[0] if len(parts) == 1 else parts

    return Call([first(saved)], keywords)


def sources(value: Any) -> Any:
    """With each [layer, call, output] as a Source."""
    match value:
        case [str(layer), int(call), int(output)]:
            return Source(layer, call, output)
        case list():
            return [sources(each) for each in value]
        case dict():
            return {key: sources(each) for key, each in value.items()}
    return value


def _decode(value: Any) -> Any:
    """Plain values, from the forms in which Keras writes what JSON lacks."""
    match value:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history}}:
            return Source(*history)
        case {"class_name": "__tuple__" | "__numpy__" | "__tensor__", "config": {"value": items}}:
            return _decode(items)
        case {"class_name": "__tuple__", "config": list(items)}:
            return _decode(items)
        case {"class_name": "__tuple__" | "TensorShape", "items": items}:
            return _decode(items)
        case {"class_name": "__ellipsis__"}:
            return Ellipsis
        case {"class_name": "__slice__", "config": bounds}:
            return _decode(bounds)
        case {"start": start, "stop": stop, "step": step}:
            return slice(start, stop, step)
        case list():
            return [_decode(each) for each in value]
        case dict():
            return {key: _decode(each) for key, each in value.items()}
    return value

"""Calling a saved layer: the table of layers, and what each layer's function is handed."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.keras import masks
from nnmcu.importers.keras.specs import MODELS, Source, Spec, leaves
from nnmcu.importers.keras.weights import Weights
from nnmcu.importers.limits import (
    MAX_LAYERS,
    MAX_TOTAL_ELEMENTS,
    BoundedBuilder,
    check_limit,
    check_shape,
)
from nnmcu.importers.names import LayerNames
from nnmcu.importers.operators import Operators
from nnmcu.importers.refusals import REWRITE, Refusals
from nnmcu.ir.graph import FLOAT32, Array, State, Tensor
from nnmcu.ops import Builder, Convert, constant

LAYERS = Operators()

# Options of any layer that matter only in training, or that repeat what the graph says.
_INERT = {
    *("name", "trainable", "dtype", "autocast", "seed", "dropout", "recurrent_dropout"),
    *("batch_input_shape", "batch_shape", "input_shape", "build_input_shape"),
}
_INERT_ENDINGS = ("_initializer", "_regularizer", "_constraint")
_QKERAS = """QActivation QAdaptiveActivation QAveragePooling2D QBatchNormalization QBidirectional
    QConv1D QConv2D QConv2DBatchnorm QConv2DTranspose QDense QDepthwiseConv2D QGRU QLSTM
    QDepthwiseConv2DBatchnorm QGlobalAveragePooling2D QSeparableConv1D QSeparableConv2D
    QSimpleRNN"""


class Blocked(Exception):
    """A layer has no result, because it or a layer before it was refused."""


def flatten(value: Any) -> list[Tensor]:
    return leaves(value, Tensor)


@dataclass
class Importer:
    """Translates a model's layers call by call, and holds what the translations share."""

    version: int  # Keras's major version
    minor_version: int
    shared: dict[tuple[str, str], Weights]  # by kind and name
    builder: Builder = field(default_factory=BoundedBuilder)
    refusals: Refusals = field(default_factory=Refusals)
    names: LayerNames = field(default_factory=LayerNames)
    states: list[State] = field(default_factory=list)
    refused: set[Spec] = field(default_factory=set)
    calls: Counter[Spec] = field(default_factory=Counter)
    masks: dict[Tensor, Tensor] = field(default_factory=dict)
    elements: int = 0

    def vet(self, model: Spec) -> None:
        """Refuse all that can be refused without knowing any shapes."""
        for spec in model.walk():
            for reason in _objections(spec):
                self.refusals.add(spec.name, f"{spec.kind}{reason}", _way_out(spec, reason))
                self.refused.add(spec)

    def call(
        self, spec: Spec, weights: Weights, inputs: list[Any], keywords: dict[str, Any]
    ) -> Any:
        """The layer's outputs. Raises Blocked once the reason for having none is recorded."""
        self.calls[spec] += 1
        check_limit("the number of calls", self.calls[spec], MAX_LAYERS)
        check_limit("the number of layers", len(self.builder.nodes), MAX_LAYERS)
        check_limit("the number of values in all layers", self.elements, MAX_TOTAL_ELEMENTS)
        outer, self.builder.layer = self.builder.layer, self.names.of(spec, spec.name)
        try:
            with self.refusals.layer(self.builder.layer, spec.kind):
                arrays = (
                    weights.arrays() or self.shared.get((spec.kind, spec.name), weights).arrays()
                )
                layer = Layer(self, spec, weights, arrays, self._mask(spec, inputs, keywords))
                start = len(self.builder.nodes)
                outputs = layer.apply(spec, *inputs, **keywords)
                if spec.options.get("trainable") is False and spec.kind not in MODELS:
                    self.builder.freeze(start)
                if layer.mask:
                    carriers = masks.carriers(
                        spec, flatten(outputs), (self.version, self.minor_version)
                    )
                    self.masks.update(dict.fromkeys(carriers, layer.mask))
                if layer.unread and not {"layer", "layers"} & set(spec.options):
                    raise ValueError("the file holds more weights than the layer uses")
                for tensor in flatten(outputs):
                    self.elements += tensor.size
                    if not tensor.size:
                        raise ValueError(f"its output has the empty shape {tensor.shape}")
                return outputs
        finally:
            self.builder.layer = outer
        raise Blocked

    def _mask(self, spec: Spec, inputs: list[Any], keywords: dict[str, Any]) -> Tensor | None:
        """The mask that the call names, or else the one that an input carries."""
        tensors, named = (
            flatten([inputs, {**keywords, "mask": None}]),
            flatten(keywords.get("mask")),
        )
        found = [(x, self.masks[x]) for x in tensors if x in self.masks]
        if named and not (spec.kind in MODELS and found):  # a model's layers find theirs
            if spec.kind in MODELS:
                raise UnsupportedModel("a mask as an argument is not supported", masks.HINT)
            found = [(tensors[0], self.builder.reshape(named[0], (*named[0].shape, 1)))]
        for x, mask in found:
            masks.check(spec, x, mask)
        return found[0][1] if found else None


def _way_out(spec: Spec, reason: str) -> str:
    """Another format helps only where the layer is the user's own code, which an export turns into
    plain operators. A built-in layer that we lack would be lacking there too."""
    kind = spec.kind.rpartition(".")[2]
    if "mask" in reason.lower():
        return masks.HINT
    if kind in _QKERAS.split():
        return (
            "convert the QKeras model with tf.lite.TFLiteConverter.from_keras_model and no "
            "optimisations, which keeps its rounding, and give that file"
        )
    if kind.startswith(("QuantizeWrapper", "QuantizeLayer")):
        return "convert it with tf.lite.TFLiteConverter and Optimize.DEFAULT, and give that file"
    if kind in ("PruneLowMagnitude", "ClusterWeights"):
        return "save the model after strip_pruning or strip_clustering"
    if "quantised by Keras" in reason:
        return "give the model as it was before quantize(), with --calib"
    if kind == "Lambda" or ("." in spec.kind and not spec.kind.startswith(("ops.", "tf."))):
        return (
            "write it with built-in layers or keras.ops; an export to TFLite or ONNX serves too, "
            "if it holds only the operators that docs/models.md lists"
        )
    return REWRITE


def _objections(spec: Spec) -> list[str]:
    if spec.kind == "Lambda":
        return [" holds Python code, which is never run"]
    if spec.kind not in LAYERS:
        return [" is not supported"]
    if "_from_" in str(spec.options.get("dtype")):
        return [": weights quantised by Keras are not supported"]
    given = [*spec.options.items(), *(item for c in spec.calls for item in c.keywords.items())]
    return [
        f": {reason}"
        for name, value in given
        if name not in _INERT
        and not name.endswith(_INERT_ENDINGS)
        and (name, value) != ("training", False)
        and not (
            name == "mask"
            and all(isinstance(each, Source | None) for each in leaves(value, object))
        )
        for reason in LAYERS[spec.kind].objections({name: value})
    ]


@dataclass
class Layer:
    """One call of a layer."""

    importer: Importer
    spec: Spec
    stored: Weights
    unread: list[Array]
    mask: Tensor | None

    @property
    def builder(self) -> Builder:
        return self.importer.builder

    def apply(self, spec: Spec, /, *inputs: Any, **keywords: Any) -> Any:
        """Build this layer, or a part of it that draws on the same list of weights."""
        if spec in self.importer.refused:
            raise Blocked
        return LAYERS[spec.kind](self, list(inputs), {**spec.options, **keywords})

    def weight(self, *shape: int) -> Array:
        """The next of the layer's arrays, which must have this shape."""
        if not self.unread:
            raise ValueError(f"the file lacks its weights of shape {shape}")
        array = self.unread.pop(0)
        if array.shape != shape or array.dtype.kind != "f":
            raise ValueError(f"expected float weights {shape}, found {array.dtype} {array.shape}")
        if not np.isfinite(array).all():
            raise ValueError("its weights hold NaN or infinity")
        return array.astype(np.float32)

    def weight_or(self, default: float, present: bool, *shape: int) -> Array:
        check_shape(self.spec.name, shape)
        return self.weight(*shape) if present else np.full(shape, default, np.float32)

    def bias(self, present: bool, *shape: int) -> Array | None:
        return self.weight(*shape) if present else None

    def real(self, value: Any) -> Tensor:
        """A float tensor, from a tensor of any type or from numbers."""
        if not isinstance(value, Tensor):
            return constant(np.asarray(value, np.float32))
        if value.dtype == FLOAT32:
            return value
        return self.builder.add(Convert(), value, to=(FLOAT32, None))

"""Walking an ONNX graph: the table of operators, and what each operator's function is handed."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from nnmcu.errors import UnsupportedModel
from nnmcu.importers.arrays import known
from nnmcu.importers.limits import (
    MAX_LAYERS,
    MAX_NESTING,
    MAX_TOTAL_ELEMENTS,
    BoundedBuilder,
    check_limit,
)
from nnmcu.importers.names import LayerNames
from nnmcu.importers.onnx.files import ModelFile
from nnmcu.importers.operators import Operators
from nnmcu.importers.refusals import REWRITE, Refusals
from nnmcu.ir.graph import FLOAT32, INT32, Tensor
from nnmcu.ops import Builder

OPERATORS = Operators()  # those of other domains than ONNX's own are named "domain.Operator"

# All operators take integer constants. These also take any integers that are computed at run time,
_ON_INTEGERS = """ArgMax ArgMin ArrayFeatureExtractor Cast CastLike Concat DepthToSpace
    DequantizeLinear Expand Flatten Gather Identity Loop MaxPool Pad Reshape Scan Shape Size Slice
    SpaceToDepth Split Squeeze Tile TopK Transpose Unsqueeze Resize QGemm QLinear"""
# and these take plain int32 and int64.
_ON_INDICES = """Add Clip Div Equal Greater GreaterOrEqual LabelEncoder Less LessOrEqual Max Min Mul
    OneHotEncoder Scaler Sub Sum SVMClassifier SVMRegressor TreeEnsembleClassifier
    TreeEnsembleRegressor Where"""

Scope = MutableMapping[str, Tensor | None]  # None is the output of a node that was refused


@dataclass
class Importer:
    """Translates a file's graphs node by node, and holds what the translations share."""

    file: ModelFile
    inputs: dict[Tensor, Tensor]  # each input, and the same with the scale that its reader gives it
    builder: Builder = field(default_factory=BoundedBuilder)
    refusals: Refusals = field(default_factory=Refusals)
    names: LayerNames = field(default_factory=LayerNames)
    notes: list[str] = field(default_factory=list)
    expanded: dict[Tensor, Tensor] = field(default_factory=dict)  # from what, by Expand
    _count: int = 0
    _elements: int = 0

    def scope_of(self, graph: onnx.GraphProto, outer: Scope) -> ChainMap[str, Tensor | None]:
        stored: Scope = {each.name: self.file.tensor(each) for each in graph.initializer}
        return ChainMap(stored, outer)

    def run_graph(
        self, graph: onnx.GraphProto, outer: Scope, depth: int = 0
    ) -> list[Tensor | None]:
        scope = self.scope_of(graph, outer)
        return self.run_nodes(graph.node, scope, [each.name for each in graph.output], {}, depth)

    def run_nodes(
        self,
        nodes: Iterable[onnx.NodeProto],
        scope: Scope,
        wanted: Sequence[str],
        given: Mapping[str, Any],
        depth: int,
        caller: str = "",
    ) -> list[Tensor | None]:
        """If these are a function's nodes, `given` holds the attributes of its `caller`."""
        check_limit("the nesting of graphs", depth, MAX_NESTING)
        read = {*wanted, *(name for node in nodes for name in node.input)}
        for node in nodes:
            self._count += 1
            check_limit("the number of nodes", self._count, MAX_LAYERS)
            check_limit("the number of values in all layers", self._elements, MAX_TOTAL_ELEMENTS)
            own = node.domain in ("", "ai.onnx")
            kind = node.op_type if own else f"{node.domain}.{node.op_type}"
            key = caller, *node.input, *node.output
            name = self.builder.layer = self.names.of(
                key, *map(str, (node.name, *node.output, kind))
            )
            outputs: list[Tensor | None] = [None] * len(node.output)
            with self.refusals.layer(name, kind):
                call = Call(self, node, kind, scope, depth)
                made = self._node(call, self._attributes(node, given))
                if unmade := [n for n in node.output[len(made) :] if n and n in read]:
                    raise UnsupportedModel(
                        f"its extra output {unmade[0]} is not supported", REWRITE
                    )
                outputs = made
            scope.update(zip(node.output, outputs, strict=False))
        return [scope[name] for name in wanted]

    def _attributes(self, node: onnx.NodeProto, given: Mapping[str, Any]) -> dict[str, Any]:
        return {
            each.name: given[each.ref_attr_name]
            if each.ref_attr_name
            else self.file.attribute(each)
            for each in node.attribute
            if not each.ref_attr_name or each.ref_attr_name in given
        }

    def _node(self, call: Call, attributes: dict[str, Any]) -> list[Tensor | None]:
        node = call.node
        inputs = [call.scope[name] if name else None for name in node.input]
        for function in self.file.model.functions:
            if (function.domain, function.name) == (node.domain, node.op_type):
                defaults = {
                    each.name: self.file.attribute(each) for each in function.attribute_proto
                }
                scope: Scope = dict(zip(function.input, inputs, strict=True))
                given = defaults | attributes
                depth, caller = call.depth + 1, self.builder.layer
                return self.run_nodes(function.node, scope, function.output, given, depth, caller)
        if call.kind not in OPERATORS:
            raise UnsupportedModel("this operator is not supported", REWRITE)
        if objections := OPERATORS[call.kind].objections(attributes):
            raise UnsupportedModel(", ".join(objections), REWRITE)
        if any(name and x is None for name, x in zip(node.input, inputs, strict=True)):
            return [None] * len(node.output)
        integers = [x for x in inputs if x and x.data is None and x.dtype != FLOAT32]
        if node.op_type in _ON_INDICES.split():
            integers = [x for x in integers if x.dtype != INT32 or x.quant]
        if integers and not node.op_type.startswith(tuple(_ON_INTEGERS.split())):
            raise UnsupportedModel(
                "it computes on integers at run time", "cast them to float first"
            )
        made = OPERATORS[call.kind](call, inputs, attributes)
        outputs: list[Tensor | None] = [made] if isinstance(made, Tensor) else list(made)
        self._elements += sum(tensor.size for tensor in outputs if tensor)
        return outputs


@dataclass(frozen=True)
class Call:
    """One node of the file, with the names that it can see."""

    importer: Importer
    node: onnx.NodeProto
    kind: str
    scope: Scope
    depth: int

    @property
    def builder(self) -> Builder:
        return self.importer.builder

    @property
    def opset(self) -> int:
        return self.importer.file.opset


def numbers(value: Any, what: str) -> list[Any]:
    """A list that is an attribute in older opsets, and a constant input in newer ones."""
    return [] if value is None else list(known(value, what).ravel().tolist())

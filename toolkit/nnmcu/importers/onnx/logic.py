"""Comparisons and choices. At run time, a condition is a float tensor of zeros and ones."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from nnmcu.importers import arrays, functions
from nnmcu.importers.limits import check_shape
from nnmcu.importers.onnx.call import OPERATORS, Call
from nnmcu.importers.onnx.files import held
from nnmcu.ir.graph import Array, Tensor
from nnmcu.ops import Builder, Elementwise, Select, Selecting, Softmax

# How to compute each on constants, and at run time.
_RELATIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "And": (np.logical_and, "min"),
    "Equal": (np.equal, "=="),
    "Greater": (np.greater, ">"),
    "GreaterOrEqual": (np.greater_equal, ">="),
    "Less": (np.less, "<"),
    "LessOrEqual": (np.less_equal, "<="),
    "Or": (np.logical_or, "max"),
    "Xor": (np.logical_xor, "!="),
}


@OPERATORS.define(" ".join(_RELATIONS))
def compare(call: Call, a: Tensor, b: Tensor) -> Tensor:
    builder, (on_constants, relation) = call.builder, _RELATIONS[call.kind]
    check_shape(builder.layer, np.broadcast_shapes(a.shape, b.shape))
    if a.data is not None and b.data is not None:
        return held(on_constants(a.data, b.data))
    if relation in ("min", "max"):
        return builder.binary(relation, *functions.same_type(builder, a, b))
    return functions.compare(builder, relation, a, b)


@OPERATORS.define("Not")
def negate(call: Call, x: Tensor) -> Tensor:
    return call.builder.binary("sub", 1, x) if x.data is None else held(np.logical_not(x.data))


@OPERATORS.define("IsNaN")
def is_nan(call: Call, x: Tensor) -> Tensor:
    if x.data is not None:
        return held(np.isnan(x.data))
    if _is_sound_softmax(call.builder, x):
        return held(np.zeros(x.shape, bool))
    return functions.compare(call.builder, "!=", x, x)


def _is_sound_softmax(builder: Builder, y: Tensor) -> bool:
    """PyTorch guards attention's softmax against rows that are masked whole. The guard is idle
    unless minus infinity fills a row of a constant, or is put in at run time."""
    softmax = next((node for node in builder.nodes if y is node.output), None)
    if not (softmax and isinstance(softmax.op, Softmax)):
        return False
    sources = set(softmax.inputs)
    for node in reversed(builder.nodes):
        if node.output in sources and isinstance(node.op, Elementwise | Selecting):
            sources.update(node.inputs)
            masks = [np.isneginf(each.data) for each in node.inputs if each.data is not None]
            if any(
                mask.any() if isinstance(node.op, Select) else np.atleast_1d(mask).all(-1).any()
                for mask in masks
            ):
                return False
    return True


@OPERATORS.define("Where")
def where(call: Call, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    builder = call.builder
    check_shape(builder.layer, np.broadcast_shapes(condition.shape, a.shape, b.shape))
    if condition.data is not None:
        return _masked(builder, condition.data, a, b)
    return functions.select(builder, condition, a, b)


@OPERATORS.define("If")
def branch(
    call: Call, condition: Tensor, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto
) -> list[Tensor | None]:
    builder, name = call.builder, call.builder.layer

    def run(graph: onnx.GraphProto) -> list[Tensor | None]:
        results = call.importer.run_graph(graph, call.scope, call.depth + 1)
        builder.layer = name
        return results

    def chosen(a: Tensor, b: Tensor) -> Tensor:
        functions.check_branches(a, b)
        if a is b or (a.data is not None and b.data is not None and (a.data == b.data).all()):
            return a
        return functions.select(builder, builder.reshape(condition, ()), a, b)

    if condition.data is not None:
        return run(then_branch if condition.data.item() else else_branch)
    return [
        a and b and chosen(a, b) for a, b in zip(run(then_branch), run(else_branch), strict=True)
    ]


def _masked(builder: Builder, mask: Array, a: Tensor, b: Tensor) -> Tensor:
    if mask.all() or not mask.any():
        shape = np.broadcast_shapes(mask.shape, a.shape, b.shape)
        return arrays.broadcast(builder, a if mask.all() else b, shape)
    if a.data is not None and b.data is not None:
        return held(np.where(mask, a.data, b.data))
    for chosen, fill, x in ((mask, a, b), (~mask, b, a)):
        if fill.data is not None and (fill.data == -np.inf).all():  # attention's mask
            return builder.binary("add", x, np.where(chosen, fill.data, 0))
    return arrays.pick(
        builder,
        functions.same_type(builder, a, b),
        lambda first, second: mask * first + ~mask * second,
    )

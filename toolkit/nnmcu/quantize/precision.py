"""From a float graph to one of the precision that the user asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnmcu.choices import DEFAULT_GOAL_DB, Precision
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array, Graph
from nnmcu.ops import Select, all_nodes, is_decision
from nnmcu.quantize.checks import check_activations, check_weights
from nnmcu.quantize.halves import with_half_weights
from nnmcu.quantize.measure import run_float
from nnmcu.quantize.quantized import Quantized, Request, computes_in_integers, is_quantized
from nnmcu.quantize.recipe import Recipe
from nnmcu.quantize.search import Search


def quantize(
    graph: Graph,
    calibration: Sequence[Array] | None,
    precision: Precision = "auto",
    goal_db: float = DEFAULT_GOAL_DB,
    power_of_two: bool = False,
    *,
    layer_precisions: Mapping[str, str] | None = None,
    time_axis: int | None = None,
) -> Quantized:
    """`calibration` has real samples for each input. A quantised graph keeps its own numbers.

    `goal_db` is the SQNR that `auto` aims for. `layer_precisions` maps names of layers, or
    patterns with `*`, to precisions of their own. An input's scales never vary along `time_axis`.
    """
    recipe = Recipe(precision, goal_db, power_of_two, layer_precisions or {}, time_axis)
    return fulfil(Request(graph, calibration, recipe))


def fulfil(request: Request) -> Quantized:
    return replace(_quantized(request.graph, request.calibration, request.recipe), request=request)


def _quantized(graph: Graph, calibration: Sequence[Array] | None, recipe: Recipe) -> Quantized:
    precision, own = recipe.precision, set(recipe.layer_precisions.values())
    if is_quantized(graph):
        if own:
            raise BadInput(
                "a quantised file keeps its own numbers, so its layers take no precision",
                "give the float model with --calib",
            )
        return Quantized(graph, "file")
    check_weights(graph)
    recipe.layer_bits(graph)  # a misspelt name is refused in every precision
    if precision == "float16":
        if own:
            raise BadInput("float16 takes no precisions for single layers", "use auto or float32")
        return Quantized(with_half_weights(graph), "float16")
    stays_float = precision == "float32" or (precision == "auto" and calibration is None)
    if stays_float and own <= {"float32"}:
        return Quantized(graph, "float32")
    if precision == "auto" and (reason := _needs_floats(graph, calibration)):
        return Quantized(graph, "float32").noted(f"The model stays float32, as {reason}.")
    if calibration is None or not len(calibration[0]):
        raise BadInput(
            f"{min(own - {'float32'}) if stays_float else precision} needs samples, from which to"
            " find the range of each layer",
            hint="give --calib FILE, with a hundred or so inputs like those the device will see",
        )
    check_activations(graph, calibration)
    search = Search(graph, calibration, recipe)
    if precision != "auto":
        result = search.fixed()
        if flaw := search.flaw(result, with_margin=False):
            return replace(result, flaw=flaw).noted(
                f"{precision} is unsafe here, as {flaw.reason}."
            )
        return result
    reason = "16 bits are too few for any of its layers"
    for result in search.automatic():
        if result.precision == "integers and float32" and not computes_in_integers(result.graph):
            break
        if not (flaw := search.flaw(result, with_margin=True)):
            return replace(result, within=search.within)
        reason = flaw.reason
    fallback = Quantized(graph, "float32", within=search.within)
    return fallback.noted(f"The model stays float32, as {reason}.")


def _needs_floats(graph: Graph, calibration: Sequence[Array] | None) -> str | None:
    """Why `auto` must not try integers at all, if there is a reason."""
    nodes = list(all_nodes(graph))
    if deciding := next((node for node in nodes if is_decision(node.op)), None):
        return f"rounding could change what {deciding.name} decides"
    if calibration is not None and any(isinstance(node.op, Select) for node in nodes):
        try:
            check_activations(graph, calibration)
        except BadInput:
            if all(np.isfinite(values).all() for values in run_float(graph, calibration)):
                return "it computes NaN or infinity where it then chooses another value"
    return None

"""From a loaded model to the plans of its inference and its training, on one machine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnmcu.api.input_types import with_encodings
from nnmcu.api.model import Model
from nnmcu.choices import Optimize
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.ir.graph import Graph, Node
from nnmcu.machine import Machine
from nnmcu.ops import Scan, Weighted, all_nodes
from nnmcu.passes import optimize
from nnmcu.plan.training import TrainingPlan, plan_training
from nnmcu.quantize import Quantized, is_quantized
from nnmcu.quantize.precision import fulfil
from nnmcu.quantize.quantized import Outcome, Request
from nnmcu.text import some
from nnmcu.training.frozen import cut, in_float, joined
from nnmcu.training.losses import gives_probabilities
from nnmcu.training.parameters import chosen_layers, trainable_layers, with_parameters
from nnmcu.training.recipe import Training
from nnmcu.training.step import TrainingGraphs, scored_outputs, training_graphs

_RECOMPUTED = (
    "To fit the RAM, the backward pass computes each recurrent step again, which takes about one"
    " more inference."
)


def network_nodes(model: Model) -> list[Node]:
    """Those of the model's own file, without its front end."""
    front = {node.name for node in all_nodes(model.frontend.source)} if model.frontend else set()
    return [node for node in all_nodes(model.source) if node.name not in front]


def planned_for_training(
    model: Model, training: Training, machine: Machine, goal: Optimize
) -> tuple[Model, TrainingPlan]:
    """The model as it then infers, and its plans. Raises DoesNotFit."""
    if model.stream:
        raise BadInput("a model with --stream cannot be trained", "train it on whole windows")
    layers = chosen_layers(network_nodes(model), training.layers)
    parts = cut(model.source, layers)
    frozen = _in_its_precision(parts.frozen, model)
    rest, parameters = with_parameters(in_float(parts.rest), layers)
    graph = with_encodings(joined(frozen.graph, rest), model.request.encodings)
    pairs = zip(graph.inputs, model.source.inputs, strict=True)
    graph = replace(graph, inputs=tuple(replace(new, fed_by=old.fed_by) for new, old in pairs))
    graphs = training_graphs(graph, parameters, training, model.sha256)
    notes = [*model.source.notes, *graph.notes, *model.request.notes]
    notes += _remarks(model, graphs, graph, layers)
    try:
        try:
            plan = plan_training(graphs, machine, goal)
        except DoesNotFit:
            if not any(isinstance(node.op, Scan) for node in rest.nodes):
                raise
            again = training_graphs(graph, parameters, training, model.sha256, recompute=True)
            plan = plan_training(again, machine, goal)
            notes.append(_RECOMPUTED)
    except DoesNotFit as error:
        raise _too_large(error, layers, graphs) from None
    precision: Outcome = "integers and float32" if is_quantized(frozen.graph) else "float32"
    quantized = Quantized(plan.graphs.inference, precision)
    unique = tuple(dict.fromkeys(notes))
    return replace(model, graph=quantized.graph, quantized=quantized, notes=unique), plan


def _in_its_precision(frozen: Graph, model: Model) -> Quantized:
    """Float layers are quantised as `load` was asked to. Without any, nothing would be gained."""
    graph, request = optimize(frozen), model.quantized.request
    if request is None or not any(isinstance(node.op, Weighted) for node in all_nodes(graph)):
        return Quantized(graph, "float32")
    samples = model.calibration or model.data
    recipe = replace(request.recipe, precision=model.request.precision)
    quantized = fulfil(Request(graph, samples.inputs if samples else None, recipe))
    if quantized.flaw:
        raise BadInput(
            f"the frozen layers cannot be {quantized.precision}: {quantized.flaw.reason}",
            "use --precision auto or float32",
        )
    return quantized


def _remarks(
    model: Model, graphs: TrainingGraphs, graph: Graph, layers: Sequence[str]
) -> Iterator[str]:
    training, nodes = graphs.training, network_nodes(model)
    known = trainable_layers(nodes)
    fixed = {node.name for node in nodes if isinstance(node.op, Weighted)} - set(known)
    if "all" in training.layers and (left := [name for name in known if name not in layers]):
        yield f"The file has frozen these layers, so they train only if named: {some(left)}."
    if "all" in training.layers and fixed:
        yield f"These layers cannot be trained, and stay frozen: {some(sorted(fixed))}."
    for port in scored_outputs(graph) if training.loss == "crossentropy" else ():
        if not gives_probabilities(graph, port.tensor):
            yield f"No softmax or sigmoid ends {port.name}, so the loss takes it for logits."


def _too_large(error: DoesNotFit, layers: Sequence[str], graphs: TrainingGraphs) -> DoesNotFit:
    ways = ["train fewer or later layers"]
    if graphs.training.optimizer == "adam" or graphs.training.momentum:
        ways.append("use plain SGD, which keeps less for each weight")
    return DoesNotFit(
        f"to train the {graphs.parameter_count:,} weights of {some(layers)}, {error.message}",
        f"{', '.join(ways)}, or choose a larger board; `nnmcu analyze --trainable` lists what fits",
    )

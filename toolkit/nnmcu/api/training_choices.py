"""What it costs to train each of several choices of layers, for `analyze`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nnmcu.api.compiled import as_board, compile
from nnmcu.api.device import connect
from nnmcu.api.model import FilePath, Model
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.api.trainable import network_nodes, planned_for_training
from nnmcu.api.trainer import Examples, Trainer
from nnmcu.boards import Board
from nnmcu.errors import DoesNotFit, UnsupportedModel
from nnmcu.machine import Machine
from nnmcu.report.training import TrainingChoice
from nnmcu.training.parameters import chosen_layers
from nnmcu.training.recipe import Training

_LAST_LAYERS = (1, 2, 3, 4, 8, 16)  # how many are tried, beside all of them


def training_choices(
    model: Model,
    boards: Sequence[FilePath | Board],
    training: Training | None = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> tuple[TrainingChoice, ...]:
    """On each board: the last few of the training's layers, then more, and then all of them.

    By default those are all the model's. `options` are those of `compile`.
    """
    training = training or Training(["all"])
    layers = chosen_layers(network_nodes(model), training.layers)
    counts = [*(n for n in _LAST_LAYERS if n < len(layers)), len(layers)]
    advance, choices = counter(progress, "costing training", len(counts) * len(boards)), []
    for board in map(as_board, boards):
        for count in counts:
            choices.append(
                _choice(model, board, replace(training, layers=layers[-count:]), options)
            )
            advance(1)
    return tuple(choices)


def _choice(
    model: Model, board: Board, training: Training, options: dict[str, Any]
) -> TrainingChoice:
    layers = tuple(training.layers)
    try:
        device = connect(compile(model, board, training=training, **options))
    except DoesNotFit as error:
        unlimited = replace(
            board.machine, ram_bytes=Machine.ram_bytes, flash_bytes=Machine.flash_bytes
        )
        plan = planned_for_training(model, training, unlimited, "speed")[1]
        short = "too little flash" if "of flash" in error.message else "too little RAM"
        figures = plan.graphs.parameter_count, plan.inference.ram_bytes
        return TrainingChoice(layers, board.name, *figures, refusal=short)
    except UnsupportedModel as error:
        return TrainingChoice(layers, board.name, refusal=error.message)
    with device:
        trainer = Trainer(device)
        graphs, ram_bytes = trainer.graphs, trainer.plan.inference.ram_bytes
        targets = [np.full((1, port.tensor.size), 0.5, np.float32) for port in graphs.targets]
        step = trainer.step_cost(Examples(trainer.model.typical_sample(), targets, False))
    return TrainingChoice(layers, board.name, graphs.parameter_count, ram_bytes, step)

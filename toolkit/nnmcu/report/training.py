"""What training found and what it costs: as plain data, as text and as a page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

from rich.console import Group, RenderableType
from rich.text import Text

from nnmcu.ir.graph import Array
from nnmcu.report import charts, page, tables, terminal
from nnmcu.report.markup import tag
from nnmcu.report.results import Check, Summary
from nnmcu.report.tables import Table
from nnmcu.training.recipe import Training

_MOST_EPOCHS = 20  # in the terminal; the page and the JSON have all


@dataclass(frozen=True)
class Epoch:
    """One pass over the samples."""

    loss: float  # the mean, each sample's being taken before its batch moved the weights
    dropped_batches: int  # those in which a loss or a gradient was not finite


@dataclass(frozen=True)
class Evaluation:
    """The model on samples that it does not train on."""

    samples: int
    accuracy: float | None  # from 0 to 1; None if the targets are no classes
    mean_squared_error: float


@dataclass(frozen=True)
class StepCost:
    """A step on one sample. A batch takes `sample_cycles` for each, and `update_cycles` once."""

    inference_cycles: int
    sample_cycles: int  # forwards and backwards
    update_cycles: int
    cycles: int  # of both
    milliseconds: float
    measured: bool  # on a board; otherwise the cycles are the emulator's estimate
    arena_bytes: int
    state_bytes: int  # with the weights, and what the optimiser keeps
    stack_bytes: int


@dataclass(frozen=True)
class TrainingRun(Summary):
    """Training on a device. The layers and the cost are those of its inference."""

    passed: bool
    checks: tuple[Check, ...]
    training: Training
    trained: dict[str, int]  # the number of weights, by layer
    samples: int
    epochs: tuple[Epoch, ...]
    before: Evaluation | None
    after: Evaluation | None
    step: StepCost
    raw: list[Array] = field(repr=False, metadata={"json": False})  # the outputs after training
    weights: bytes = field(
        repr=False, metadata={"json": False}
    )  # as `NAME_load_weights` takes them

    def to_html(self) -> str:
        return page.document(
            self,
            page.verdict(self, self.passed, self.checks),
            *(tag("p", note, class_="note") for note in tables.remarks(self)),
            page.section("Loss by epoch", _loss_plot(self.epochs)),
            *map(page.table_section, _tables(self, len(self.epochs))),
        )


@dataclass(frozen=True)
class TrainingChoice:
    """What it takes to train some layers on one board."""

    layers: tuple[str, ...]
    board: str
    weights: int | None = None
    ram_bytes: int | None = None  # the arena and the state
    step: StepCost | None = None  # None if it does not fit, or cannot be trained
    refusal: str | None = None


def render_training(run: TrainingRun, width: int) -> RenderableType:
    parts: list[RenderableType] = [Text(tables.headline(run), "bold")]
    parts.append(Text(tables.provenance(run) + "\n", "dim"))
    parts += [Group(terminal.render_table(each, width), "") for each in _tables(run, _MOST_EPOCHS)]
    parts += map(terminal.render_note, tables.remarks(run))
    parts += map(terminal.render_check, run.checks)
    step = f"  {run.step.milliseconds:.3f} ms a step ({_source(run.step)})"
    return Group(*parts, Text.assemble(terminal.word(run.passed), step))


def choices_table(choices: Sequence[TrainingChoice]) -> Table:
    def name(layers: Sequence[str]) -> str:
        return layers[0] + (f" and {len(layers) - 1} more" if len(layers) > 1 else "")

    steps = [each.step for each in choices]
    columns = {
        "trained layers": [name(each.layers) for each in choices],
        "board": [each.board for each in choices],
        "weights": [f"{each.weights:,}" if each.weights else "" for each in choices],
        "RAM B": [f"{each.ram_bytes:,}" if each.ram_bytes else "" for each in choices],
        "cycles a sample": [f"{s.sample_cycles:,}" if s else "" for s in steps],
        "an update": [f"{s.update_cycles:,}" if s else "" for s in steps],
        "x inference": [f"{s.cycles / s.inference_cycles:.2f}" if s else "" for s in steps],
        "fits": [f"no: {each.refusal}" if each.refusal else "yes" for each in choices],
    }
    return Table("Training (cycles are estimated)", columns, ("board", "fits"))


def _source(step: StepCost) -> str:
    return "measured" if step.measured else "estimated"


def _tables(run: TrainingRun, most_epochs: int) -> list[Table]:
    training, step = run.training, run.step
    how = f"{training.optimizer} at {training.rate:g}, in batches of {training.batch_size}"
    counts = [f"{count:,}" for count in run.trained.values()]
    numbers = sorted(
        {*range(0, len(run.epochs), -(-len(run.epochs) // most_epochs)), len(run.epochs) - 1}
    )
    epochs = {
        "epoch": [str(n + 1) for n in numbers],
        "loss": [f"{run.epochs[n].loss:.5g}" for n in numbers],
        "dropped batches": [str(run.epochs[n].dropped_batches or "") for n in numbers],
    }
    costs = {
        "cycles to infer": step.inference_cycles,
        "cycles for each sample, forwards and backwards": step.sample_cycles,
        "cycles for each batch's update": step.update_cycles,
        "bytes of arena": step.arena_bytes,
        "bytes of state": step.state_bytes,
        "bytes of stack": step.stack_bytes,
    }
    figures = {"what": list(costs), "count": [f"{each:,}" for each in costs.values()]}
    found = [
        Table(f"Trained by {how}", {"layer": list(run.trained), "weights": counts}),
        Table(f"A step (cycles are {_source(step)})", figures),
        Table(f"Loss ({training.loss}) on {run.samples:,} samples", epochs),
    ]
    if run.before and run.after:
        both = run.before, run.after
        scores = {
            "training": ["before", "after"],
            "accuracy": ["" if each.accuracy is None else f"{each.accuracy:.1%}" for each in both],
            "mean squared error": [f"{each.mean_squared_error:.5g}" for each in both],
        }
        found.append(Table(f"On {run.after.samples:,} other samples", scores))
    return found


def _loss_plot(epochs: Sequence[Epoch]) -> Element:
    points = [(n + 1, each.loss) for n, each in enumerate(epochs) if math.isfinite(each.loss)]
    return charts.curve(points, "epoch", "loss")

"""Training on a device, in the emulator or on a board, and checking it against the host."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nnmcu.api.device import Device
from nnmcu.api.model import Data, Model
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.api.trainer import Examples, Trainer, read_examples
from nnmcu.data.samples import long_axes
from nnmcu.errors import BadInput, TargetError, host_errors
from nnmcu.ir.graph import Array
from nnmcu.projects.orders import Task
from nnmcu.report.results import Check
from nnmcu.report.training import Epoch, Evaluation, TrainingRun
from nnmcu.training.host import HostTrainer
from nnmcu.training.losses import gives_probabilities
from nnmcu.training.saved import saved_weights
from nnmcu.training.step import TrainingGraphs, scored_outputs

_MOST_ERROR = 0.01  # against the host, as a share of what is compared: 40 dB
_NUDGE = 1e-6  # about what rounding does to a sum, or to a probability
_CHECKED_SAMPLES = 32  # of the outputs after training


@host_errors()
def train(
    device: Device,
    data: Data,
    *,
    epochs: int = 1,
    shuffle: bool = True,
    test_data: Data | None = None,
    reconstruct: bool = False,
    resume: bool = False,
    progress: Progress = silent,
) -> TrainingRun:
    """Train the device's model on all of `data`. The device then infers with its new weights.

    `test_data` is scored before and after. With `reconstruct`, each sample is its own target.
    Training starts from the file's weights or, with `resume`, from those that the device has.
    """
    if epochs < 1:
        raise BadInput(f"--epochs cannot be {epochs}", "give 1 or more")
    trainer = Trainer(device)
    model, graphs = trainer.model, trainer.graphs
    examples = read_examples(model, graphs, data, reconstruct)
    tests = None if test_data is None else read_examples(model, graphs, test_data, reconstruct)
    notes = []
    if shuffle and len(graphs.inference.states) > graphs.optimizer_states.stop:
        shuffle, notes = False, ["The model keeps a state between samples, so they stay in order."]
    try:
        trainer.carry_out(Task.FINISH if resume else Task.RESTORE)
        device.reset()
        progress("timing a step", 0, 0)
        summary, cost = device.profile(), trainer.step_cost(examples[:1])
        before = _evaluation(trainer, tests, progress) if tests else None
        history, errors = _run_epochs(trainer, examples, epochs, shuffle, progress)
        after = _evaluation(trainer, tests, progress) if tests else None
        raw = trainer.infer(examples, counter(progress, "running", len(examples)))
    finally:
        with suppress(TargetError):  # so that a run infers again, even after Ctrl-C
            device.reset()
    state = trainer.state()
    checks = tuple(_checks(trainer.on_host(state), model, examples, raw, errors, history))
    if dropped := sum(each.dropped_batches for each in history):
        notes.append(f"{dropped} batches changed nothing, as a loss or a gradient was not finite.")
    inference_layers = summary.layers[: len(trainer.plan.inference.layer_numbers())]
    kept = tuple(note for note in summary.notes if not _is_about_targets(note))
    return TrainingRun(
        **vars(replace(summary, notes=(*kept, *notes), layers=inference_layers)),
        passed=all(check.passed for check in checks),
        checks=checks,
        training=graphs.training,
        trained=_weights_by_layer(graphs),
        samples=len(examples),
        epochs=tuple(history),
        before=before,
        after=after,
        step=cost,
        raw=raw,
        weights=saved_weights(graphs, state),
    )


def _is_about_targets(note: str) -> bool:
    """What `load` said of arrays that it had no use for, and of setting samples aside."""
    return note.startswith("These arrays are neither") or "of the samples calibrated" in note


def _weights_by_layer(graphs: TrainingGraphs) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for each in graphs.parameters:
        counts[each.layer] += each.tensor.size
    return dict(counts)


def _run_epochs(
    trainer: Trainer, examples: Examples, epochs: int, shuffle: bool, progress: Progress
) -> tuple[list[Epoch], list[float]]:
    """The epochs, and the errors against the host of the very first batch and the very last."""
    rng, size = np.random.default_rng(0), trainer.graphs.training.batch_size
    starts = range(0, len(examples), size)
    advance = counter(progress, "training", epochs * len(examples))
    history, errors = [], []
    for epoch in range(epochs):
        trainer.target.reset()
        order = rng.permutation(len(examples)) if shuffle else np.arange(len(examples))
        losses = []
        for start in starts:
            batch = examples[order[start : start + size]]
            is_checked = (epoch, start) in ((0, 0), (epochs - 1, starts[-1]))
            state = trainer.state() if is_checked else None
            losses.append(trainer.train_batch(batch, advance))
            if state:
                errors.append(_step_error(trainer, state, batch))
        taken = [each for each in losses if each is not None]
        mean = float(np.concatenate(taken).mean()) if taken else math.nan
        history.append(Epoch(mean, len(losses) - len(taken)))
    return history, errors


def _step_error(trainer: Trainer, state: bytes, batch: Examples) -> float:
    """How far the device's step lies from the host's from the same state, as a share of the step.

    What rounding explains does not count. That can be much: all of a step once the model is sure,
    or a whole gradient where a ReLU's input is zero, as sums of dequantised weights often are. So
    the host also steps with its weights and targets nudged each way.
    """
    start = trainer.on_host(state).weights
    largest = max(float(np.abs(each).max(initial=1)) for each in batch.targets)

    def host_step(nudge: float) -> Array:
        host, rng = trainer.on_host(state), np.random.default_rng(0)
        for number in range(len(trainer.graphs.parameters)):
            weights = host.state[number]
            host.state[number] = weights * (1 + nudge * rng.standard_normal(weights.shape, "f"))
        before, targets = host.weights, [each + nudge * largest for each in batch.targets]
        host.train_batch(batch.inputs, targets, trainer.rate)
        return np.asarray(host.weights - before)

    wanted, found = host_step(0.0), trainer.on_host(trainer.state()).weights - start
    beyond_a_bit = (np.abs(found - wanted) - np.spacing(np.abs(start + wanted))).clip(0)
    error, size = _norm(beyond_a_bit), _norm(wanted)
    if error > _MOST_ERROR * size:
        error -= sum(_norm(host_step(nudge) - wanted) for nudge in (_NUDGE, -_NUDGE))
    return _share(error, size)


def _norm(values: Array) -> float:
    return float(np.linalg.norm(values.astype(np.float64)))


def _share(error: float, whole: float) -> float:
    if error <= 0:
        return 0.0
    return error / whole if whole > 0 else math.inf


def _checks(
    host: HostTrainer,
    model: Model,
    examples: Examples,
    raw: Sequence[Array],
    step_errors: Sequence[float],
    history: Sequence[Epoch],
) -> Iterator[Check]:
    def agreement(name: str, what: str, errors: Sequence[float]) -> Check:
        worst = float(np.max(errors))
        closeness = f"by {worst:.2g} of their size" if worst else "by no more than rounding"
        return Check(name, worst <= _MOST_ERROR, f"{what} differ from the host's {closeness}")

    yield agreement("training", "the first and the last step", step_errors)
    wanted = model.to_real(host.infer(examples[:_CHECKED_SAMPLES].inputs))
    pairs = zip(model.to_real(raw), wanted, strict=True)
    errors = [_share(_norm(y[: len(own)] - own), _norm(own)) for y, own in pairs]
    yield agreement("inference", "with the new weights, the outputs", errors)
    if math.isnan(history[-1].loss):
        hint = "lower --learning-rate, or give --clip-norm"
        yield Check("finite", False, f"every batch of the last epoch was dropped; {hint}")


def _evaluation(trainer: Trainer, tests: Examples, progress: Progress) -> Evaluation:
    graph, advance = trainer.model.graph, counter(progress, "testing", len(tests))
    outputs = dict(zip(graph.outputs, trainer.infer(tests, advance), strict=True))
    found = [outputs[port] for port in scored_outputs(graph)]
    pairs = zip(found, tests.targets, strict=True)
    error = sum(
        float(np.mean(np.square(y - t.reshape(y.shape), dtype=np.float64))) for y, t in pairs
    )
    if not tests.are_classes:
        return Evaluation(len(tests), None, error)
    first = scored_outputs(graph)[0].tensor
    width = (1, *long_axes(first.shape))[-1]
    scores, targets = found[0].reshape(-1, width), tests.targets[0].reshape(-1, width)
    if width > 1:
        hits = scores.argmax(1) == targets.argmax(1)
    else:
        is_logit = trainer.graphs.training.loss == "crossentropy"
        is_logit &= not gives_probabilities(graph, first)
        hits = (scores > (0 if is_logit else 0.5)) == (targets > 0.5)
    return Evaluation(len(tests), float(hits.mean()), error)

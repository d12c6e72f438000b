"""Samples with their targets, and the orders by which a device trains on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nnmcu.api.datasets import open_data
from nnmcu.api.device import Device
from nnmcu.api.model import Data, Model
from nnmcu.data.targets import read_targets
from nnmcu.errors import BadInput
from nnmcu.ir.graph import Array
from nnmcu.plan.training import TrainingPlan
from nnmcu.projects.orders import ORDER, Task
from nnmcu.report.training import StepCost
from nnmcu.targets.target import STATE, order_buffer
from nnmcu.training.host import HostTrainer
from nnmcu.training.step import TrainingGraphs


@dataclass(frozen=True)
class Examples:
    """Raw inputs, each with the samples first, and the targets of those samples."""

    inputs: list[Array]
    targets: list[Array]
    are_classes: bool  # the first target names each sample's class

    def __len__(self) -> int:
        return len(self.inputs[0])

    def __getitem__(self, kept: Array | slice) -> "Examples":
        inputs, targets = ([x[kept] for x in side] for side in (self.inputs, self.targets))
        return Examples(inputs, targets, self.are_classes)


def read_examples(model: Model, graphs: TrainingGraphs, data: Data, reconstruct: bool) -> Examples:
    samples, are_classes = model.samples(data), graphs.training.loss == "crossentropy"
    if not reconstruct:
        file = open_data(data, model.request.reading)
        targets = read_targets(file, samples, graphs.targets, are_classes)
        rows = targets[0].reshape(len(samples), -1)
        has_classes = are_classes and (rows.shape[1] == 1 or np.allclose(targets[0].sum(-1), 1))
        return Examples(model.to_raw(samples), targets, has_classes or samples.labels is not None)
    if [port.tensor.size for port in graphs.targets] != [samples.inputs[0][0].size]:
        raise BadInput(
            "--reconstruct needs one output, as large as the first input", "give targets instead"
        )
    return Examples(model.to_raw(samples), [samples.inputs[0].astype(np.float32)], False)


class Trainer:
    """Gives orders to a device whose model was compiled for training."""

    def __init__(self, device: Device) -> None:
        if device.compiled.training is None:
            raise BadInput("the model was not compiled for training", "give `compile` a Training")
        self.device, self.target, self.model = device, device.target, device.compiled.model
        self.plan: TrainingPlan = device.compiled.training
        self.graphs, self.rate = self.plan.graphs, self.plan.graphs.training.rate
        self._buffer = order_buffer(device.compiled.library)
        self._any_sample = self.model.typical_sample()

    def order(self, task: Task, targets: Sequence[Array] = ()) -> None:
        """Says what the next runs do."""
        values = b"".join(each.astype("<f4").tobytes() for each in targets)
        self.target.write(self._buffer, ORDER.pack(0, task, self.rate) + values)

    def carry_out(self, task: Task, example: Examples | None = None) -> float:
        self.order(task, example.targets if example else ())
        self.target.run(example.inputs if example else self._any_sample)
        return float(ORDER.unpack(self.target.read(self._buffer, ORDER.size))[0])

    def train_batch(self, batch: Examples, advance: Callable[[int], None]) -> Array | None:
        """Each sample's loss, or None if the batch was dropped as not finite."""
        losses = np.zeros(len(batch))
        for n in range(len(batch)):
            losses[n] = self.carry_out(Task.TRAIN, batch[n : n + 1])
            advance(1)
        is_full = len(batch) == self.graphs.training.batch_size
        is_taken = is_full or self.carry_out(Task.FINISH) > 0
        return losses if is_taken and np.isfinite(losses).all() else None

    def infer(
        self, examples: Examples, advance: Callable[[int], None] | None = None
    ) -> list[Array]:
        """Raw outputs. A stream starts afresh."""
        self.target.reset()
        return self.target.run(examples.inputs, advance)

    def state(self) -> bytes:
        return self.target.read(STATE, self.plan.inference.state_bytes)

    def on_host(self, state: bytes) -> HostTrainer:
        """A trainer that goes on from this state of the device."""
        program = self.plan.inference
        arrays = [
            np.frombuffer(state, v.tensor.dtype, v.tensor.size, program.address(v)).reshape(
                v.tensor.shape
            )
            for v, _ in program.states
        ]
        return HostTrainer(self.graphs, arrays)

    def step_cost(self, example: Examples) -> StepCost:
        """It leaves the state as it is."""
        self.order(Task.INFER)
        inference = self.target.profile(example.inputs)
        self.order(Task.STEP, example.targets)
        step = self.target.profile(example.inputs)
        self.order(Task.INFER)
        rows = len(self.plan.check.layer_numbers()) + len(self.plan.update.layer_numbers())
        update = sum(step.layer_cycles[-rows:])
        return StepCost(
            inference_cycles=inference.cycles,
            sample_cycles=step.cycles - update,
            update_cycles=update,
            cycles=step.cycles,
            milliseconds=step.milliseconds,
            measured=step.measured,
            arena_bytes=self.plan.inference.arena_bytes,
            state_bytes=self.plan.inference.state_bytes,
            stack_bytes=max(step.stack_bytes, inference.stack_bytes),
        )

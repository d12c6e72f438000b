"""What the emulator and a board have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from nnmcu.emit.library import Library
from nnmcu.errors import BadInput, TargetError
from nnmcu.ir.graph import Array

Progress = Callable[[int], None]  # called with the number of samples that have just finished

# The numbers of the firmware's buffers. The inputs follow these two, and then the outputs.
ARENA, STATE, FIRST_INPUT = 0, 1, 2


@dataclass(frozen=True)
class Profile:
    """The cost of one inference."""

    cycles: int
    layer_cycles: tuple[int, ...]  # one for each of the library's layers
    stack_bytes: int
    clock_hz: int  # on a board, the clock that it really reached
    measured: bool  # counted by a chip; otherwise an estimate
    notes: tuple[str, ...] = ()  # where a board is not as its profile says

    @property
    def milliseconds(self) -> float:
        return 1000 * self.cycles / self.clock_hz


class RunFailed(TargetError):
    """A run that ended early. `outputs` holds the results of the samples before the failure."""

    def __init__(self, cause: TargetError, outputs: list[Array]) -> None:
        super().__init__(cause.message, cause.hint)
        self.outputs = outputs


class RunInterrupted(KeyboardInterrupt):
    """Ctrl-C during a run. `outputs` holds the results of the samples that had finished."""

    def __init__(self, outputs: list[Array]) -> None:
        super().__init__()
        self.outputs = outputs


class Target(Protocol):
    """Runs one image. All values are raw, with an array for each input or output."""

    def run(self, inputs: Sequence[Array], progress: Progress | None = None) -> list[Array]:
        """Run samples that lie along the first axis, as one stream that later calls continue.

        After a failure or Ctrl-C the stream's state is undefined, until `reset` is called.
        """

    def reset(self) -> None:
        """Start the stream again, from the model's initial state."""

    def profile(self, sample: Sequence[Array]) -> Profile:
        """Count the cycles of one sample, leaving the stream as it is."""

    def arena_at(self, sample: Sequence[Array], layer: int) -> bytes:
        """The arena when `layer` first starts, leaving the stream as it is."""

    def read(self, buffer: int, nbytes: int) -> bytes:
        """The start of one of the firmware's buffers."""

    def write(self, buffer: int, data: bytes) -> None: ...

    def close(self) -> None: ...


def order_buffer(library: Library) -> int:
    """The buffer by which a trainable model is told what a run is to do."""
    return FIRST_INPUT + len(library.inputs) + len(library.outputs)


def count_samples(library: Library, inputs: Sequence[Array]) -> int:
    counts = {len(values) for values in inputs}
    if len(inputs) != len(library.inputs) or len(counts) != 1:
        raise BadInput(f"the model takes {len(library.inputs)} arrays of equally many samples")
    return counts.pop()


def sample_bytes(library: Library, sample: Sequence[Array]) -> list[bytes]:
    """One sample as the device stores it. It may keep a sample axis of length 1."""
    for port, values in zip(library.inputs, sample, strict=True):
        tensor = port.tensor
        if values.dtype != tensor.dtype or values.size != tensor.size:
            raise BadInput(
                f"input {port.name} takes {tensor.size} raw values of {tensor.dtype},"
                f" not {values.size} of {values.dtype}"
            )
    return [values.tobytes() for values in sample]


def stack_outputs(library: Library, results: Sequence[Sequence[bytes]]) -> list[Array]:
    """Arrays with the samples first, from the bytes of each output of each sample."""
    return [
        np.frombuffer(
            bytearray().join(result[index] for result in results), port.tensor.dtype
        ).reshape(len(results), *port.tensor.shape)
        for index, port in enumerate(library.outputs)
    ]


def check_layer(library: Library, layer: int) -> None:
    if not 0 <= layer <= len(library.layers):
        raise BadInput(f"there is no layer {layer}: the model has {len(library.layers)}")


def work(library: Library) -> int:
    """A generous count of an inference's steps, from which time limits are set."""
    return sum(layer.macs + library.arena_bytes for layer in library.layers)

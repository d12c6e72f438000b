"""The emulator as a target."""

import contextlib
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

from nnmcu.errors import TargetError
from nnmcu.ir.graph import Array
from nnmcu.targets.core import EmulatedCore
from nnmcu.targets.direct import DirectCore
from nnmcu.targets.qemu import QemuCore
from nnmcu.targets.qemu_trace import BlockTrace, TracingCore
from nnmcu.targets.supervise import supervise, supervise_one
from nnmcu.targets.target import (
    STATE,
    Profile,
    Progress,
    RunFailed,
    RunInterrupted,
    check_layer,
    count_samples,
    order_buffer,
    sample_bytes,
    stack_outputs,
    work,
)
from nnmcu.toolchain import Image

_KEPT_ARENA_BYTES = 32 << 20
_MOST_QEMU_PROCESSES = 4  # since each takes longer to start than most inferences take
# The host's CPU time that an inference may take, with room for software floats on a Cortex-M0.
_GRACE_SECONDS, _SECONDS_PER_WORK = 3.0, 5e-6

Core = TypeVar("Core", bound=EmulatedCore)
T = TypeVar("T")


class Emulator:
    """Runs an image on as many threads as the host has cores, or as `threads` says.

    The cores are Unicorn's, or QEMU's where Unicorn lacks the board's.
    """

    def __init__(self, image: Image, threads: int | None = None) -> None:
        self.image = image
        self._library = image.library
        self._threads = 1 if image.library.state_bytes else threads or os.cpu_count() or 1
        self._limit_seconds = _GRACE_SECONDS + _SECONDS_PER_WORK * work(image.library)
        self._kind: Callable[[Image], EmulatedCore] = DirectCore
        if image.board.cpu.needs_qemu:
            self._kind = QemuCore
            self._threads = min(self._threads, _MOST_QEMU_PROCESSES)
        self._cores: list[EmulatedCore] = [self._kind(image)]
        self._arenas: dict[int, bytes] = {}
        self._arenas_start: list[bytes] = []  # the inputs and the state that they came from
        self.reset()

    def run(self, inputs: Sequence[Array], progress: Progress | None = None) -> list[Array]:
        count = count_samples(self._library, inputs)
        while len(self._cores) < min(count, self._threads):
            self._cores.append(self._fork(self._kind))
        results: dict[int, list[bytes]] = {}
        waiting = iter(range(count))

        def step(core: EmulatedCore) -> bool:
            index = next(waiting, None)
            if index is not None:
                sample = [values[index] for values in inputs]
                results[index] = core.infer(sample_bytes(self._library, sample))
            return index is not None

        def outputs() -> list[Array]:
            whole = next(index for index in range(count + 1) if index not in results)
            return stack_outputs(self._library, [results[index] for index in range(whole)])

        try:
            supervise(self._cores, step, self._limit_seconds, progress, _clock(self._cores))
        except TargetError as error:
            raise RunFailed(error, outputs()) from None
        except KeyboardInterrupt:
            raise RunInterrupted(outputs()) from None
        return outputs()

    def reset(self) -> None:
        self._within_limit(self._cores[0], EmulatedCore.reset)

    def profile(self, sample: Sequence[Array]) -> Profile:
        stack_bytes = self.stack_bytes(sample)  # first, as it has a time limit
        spent = self._estimate(sample)
        layers = [0] * len(self._library.layers)
        for layer, cycles in spent.items() if layers else ():
            layers[min(max(layer, 0), len(layers) - 1)] += cycles  # with the entry and the exit
        clock_hz = self.image.board.clock_hz
        return Profile(spent.total(), tuple(layers), stack_bytes, clock_hz, measured=False)

    def stack_bytes(self, sample: Sequence[Array]) -> int:
        """The stack's peak for one sample, leaving the stream as it is."""
        inputs = sample_bytes(self._library, sample)
        state = self._cores[0].read(STATE)
        peak = self._within_limit(self._cores[0], lambda core: core.measure_stack(inputs))
        self._cores[0].write(STATE, state)
        return peak

    def arena_at(self, sample: Sequence[Array], layer: int) -> bytes:
        """One run also keeps the arenas of the next layers, so reading all takes linear time."""
        check_layer(self._library, layer)
        inputs = sample_bytes(self._library, sample)
        start = [*inputs, self._cores[0].read(STATE)]
        if start != self._arenas_start or layer not in self._arenas:
            count = 1 + _KEPT_ARENA_BYTES // max(1, self._library.arena_bytes)
            layers = range(layer, len(self._library.layers) + 1)[:count]
            with contextlib.closing(self._fork(self._kind)) as fork:
                self._arenas = self._within_limit(fork, lambda core: core.arenas_at(inputs, layers))
            self._arenas_start = start
        return self._arenas[layer]

    def trace_blocks(self, sample: Sequence[Array]) -> BlockTrace:
        """The code that one sample runs in QEMU, leaving the stream as it is."""
        inputs = sample_bytes(self._library, sample)
        with contextlib.closing(self._fork(TracingCore)) as fork:
            return supervise_one(fork, lambda core: core.trace(inputs), math.inf)

    def read(self, buffer: int, nbytes: int) -> bytes:
        return self._cores[0].read(buffer)[:nbytes]

    def write(self, buffer: int, data: bytes) -> None:
        self._cores[0].write(buffer, data)

    def close(self) -> None:
        for core in self._cores:
            core.close()
        del self._cores[1:]

    def _estimate(self, sample: Sequence[Array]) -> Counter[int]:
        """The cycles by layer number, which is -1 before the first layer."""
        from nnmcu.targets.estimate.estimator import Estimator
        from nnmcu.targets.estimate.traced import estimate_traced

        if self.image.board.cpu.needs_qemu:
            return estimate_traced(self.image, self.trace_blocks(sample))
        inputs = sample_bytes(self._library, sample)
        estimator = Estimator(self._fork(DirectCore), self._fork(DirectCore))
        return supervise_one(estimator, lambda _: estimator.estimate(inputs), math.inf)

    def _fork(self, kind: Callable[[Image], Core]) -> Core:
        """A new core, with the stream's state."""
        core = kind(self.image)
        kept = [STATE, order_buffer(self._library)] if self._library.targets else [STATE]
        for buffer in kept:
            core.write(buffer, self._cores[0].read(buffer))
        return core

    def _within_limit(self, core: Core, job: Callable[[Core], T]) -> T:
        return supervise_one(core, job, self._limit_seconds, _clock([core]))


def estimate_profile(image: Image, sample: Sequence[Array]) -> Profile:
    """The emulator's figures for one sample, from the model's initial state."""
    with contextlib.closing(Emulator(image)) as emulator:
        return emulator.profile(sample)


def _clock(cores: Sequence[EmulatedCore]) -> Callable[[], float]:
    return lambda: time.process_time() + sum(core.outside_seconds() for core in cores)

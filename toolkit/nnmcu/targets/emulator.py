"""The emulator as a target.

Unicorn releases the GIL, so each thread runs a core of its own. The calling thread only watches
them: it reports progress, hears Ctrl-C, and stops an inference that takes too long.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from nnmcu.errors import TargetError
from nnmcu.ir.graph import Array
from nnmcu.targets.direct import DirectCore
from nnmcu.targets.target import (
    STATE,
    Profile,
    Progress,
    RunFailed,
    check_layer,
    count_samples,
    sample_bytes,
    stack_outputs,
    work,
)
from nnmcu.toolchain import Image

T = TypeVar("T")

_WATCH_SECONDS = 0.05
# The host's CPU time that an inference may take. The slowest honest one, in software floats on
# a Cortex-M0, takes about a quarter of this.
_GRACE_SECONDS, _SECONDS_PER_WORK = 3.0, 5e-6


class Emulator:
    """Runs an image on as many threads as the host has cores, or as `threads` says."""

    def __init__(self, image: Image, threads: int | None = None) -> None:
        self.image = image
        self._library = image.library
        self._threads = 1 if image.library.state_bytes else threads or os.cpu_count() or 1
        self._limit_seconds = _GRACE_SECONDS + _SECONDS_PER_WORK * work(image.library)
        self._cores = [DirectCore(image)]
        self.reset()

    def run(self, inputs: Sequence[Array], progress: Progress | None = None) -> list[Array]:
        count = count_samples(self._library, inputs)
        while len(self._cores) < min(count, self._threads):
            self._cores.append(self._fork())
        results: dict[int, list[bytes]] = {}
        waiting = iter(range(count))

        def step(core: DirectCore) -> bool:
            index = next(waiting, None)
            if index is not None:
                sample = [values[index] for values in inputs]
                results[index] = core.infer(sample_bytes(self._library, sample))
            return index is not None

        def outputs() -> list[Array]:
            whole = next(index for index in range(count + 1) if index not in results)
            return stack_outputs(self._library, [results[index] for index in range(whole)])

        try:
            _supervise(self._cores, step, self._limit_seconds, progress)
        except TargetError as error:
            raise RunFailed(error, outputs()) from None
        return outputs()

    def reset(self) -> None:
        _supervise_one(self._cores[0], DirectCore.reset, self._limit_seconds)

    def profile(self, sample: Sequence[Array]) -> Profile:
        inputs = sample_bytes(self._library, sample)
        limit = self._limit_seconds
        stack_bytes = _supervise_one(self._fork(), lambda core: core.measure_stack(inputs), limit)
        spent = _supervise_one(self._fork(), lambda core: core.estimate(inputs), math.inf)
        layers = [0] * len(self._library.layers)
        for layer, cycles in spent.items() if layers else ():
            layers[min(max(layer, 0), len(layers) - 1)] += cycles  # with the entry and the exit
        clock_hz = self.image.board.clock_hz
        return Profile(spent.total(), tuple(layers), stack_bytes, clock_hz, measured=False)

    def arena_at(self, sample: Sequence[Array], layer: int) -> bytes:
        check_layer(self._library, layer)
        inputs = sample_bytes(self._library, sample)
        limit = self._limit_seconds
        return _supervise_one(self._fork(), lambda core: core.arena_at(inputs, layer), limit)

    def close(self) -> None:
        del self._cores[1:]

    def _fork(self) -> DirectCore:
        core = DirectCore(self.image)
        core.write(STATE, self._cores[0].read(STATE))
        return core


def _supervise_one(core: DirectCore, job: Callable[[DirectCore], T], limit_seconds: float) -> T:
    results: list[T] = []

    def step(core: DirectCore) -> bool:
        results.append(job(core))
        return False

    _supervise([core], step, limit_seconds)
    return results[0]


def _supervise(
    cores: Sequence[DirectCore],
    step: Callable[[DirectCore], bool],
    limit_seconds: float,
    progress: Progress | None = None,
) -> None:
    """Call `step` on each core until it returns False.

    The limit is on the process's CPU time, so a busy host cannot make a step seem endless.
    """
    steps = [0] * len(cores)
    cancelled = False

    def repeat(index: int) -> None:
        while not cancelled and step(cores[index]):
            steps[index] += 1

    with ThreadPoolExecutor(len(cores)) as pool:
        running = set()
        try:
            for index in range(len(cores)):
                running.add(pool.submit(repeat, index))
            reported, allowed = 0, time.process_time() + limit_seconds * len(cores)
            while running:
                finished, running = wait(running, _WATCH_SECONDS, FIRST_EXCEPTION)
                total = sum(steps)
                if total > reported:
                    if progress:
                        progress(total - reported)
                    reported, allowed = total, time.process_time() + limit_seconds * len(cores)
                for future in finished:
                    future.result()
                for core in cores if time.process_time() > allowed else ():
                    core.stop()
        finally:
            cancelled = True
            while running:  # a stop is lost if it comes between two calls
                for core in cores:
                    core.stop()
                running = wait(running, _WATCH_SECONDS).not_done

"""The emulator as a target."""

import math
import os
from collections.abc import Sequence

from nnmcu.errors import TargetError
from nnmcu.ir.graph import Array
from nnmcu.targets.direct import DirectCore
from nnmcu.targets.supervise import supervise, supervise_one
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

_KEPT_ARENA_BYTES = 32 << 20
# The host's CPU time that an inference may take, with room for software floats on a Cortex-M0.
_GRACE_SECONDS, _SECONDS_PER_WORK = 3.0, 5e-6


class Emulator:
    """Runs an image on as many threads as the host has cores, or as `threads` says."""

    def __init__(self, image: Image, threads: int | None = None) -> None:
        self.image = image
        self._library = image.library
        self._threads = 1 if image.library.state_bytes else threads or os.cpu_count() or 1
        self._limit_seconds = _GRACE_SECONDS + _SECONDS_PER_WORK * work(image.library)
        self._cores = [DirectCore(image)]
        self._arenas: dict[int, bytes] = {}
        self._arenas_start: list[bytes] = []  # the inputs and the state that they came from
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
            supervise(self._cores, step, self._limit_seconds, progress)
        except TargetError as error:
            raise RunFailed(error, outputs()) from None
        return outputs()

    def reset(self) -> None:
        supervise_one(self._cores[0], DirectCore.reset, self._limit_seconds)

    def profile(self, sample: Sequence[Array]) -> Profile:
        from nnmcu.targets.estimate.estimator import Estimator

        inputs = sample_bytes(self._library, sample)
        limit = self._limit_seconds
        stack_bytes = supervise_one(self._fork(), lambda core: core.measure_stack(inputs), limit)
        estimator = Estimator(self._fork(), self._fork())
        spent = supervise_one(estimator, lambda _: estimator.estimate(inputs), math.inf)
        layers = [0] * len(self._library.layers)
        for layer, cycles in spent.items() if layers else ():
            layers[min(max(layer, 0), len(layers) - 1)] += cycles  # with the entry and the exit
        clock_hz = self.image.board.clock_hz
        return Profile(spent.total(), tuple(layers), stack_bytes, clock_hz, measured=False)

    def arena_at(self, sample: Sequence[Array], layer: int) -> bytes:
        """One run also keeps the arenas of the next layers, so reading all takes linear time."""
        check_layer(self._library, layer)
        inputs = sample_bytes(self._library, sample)
        start = [*inputs, self._cores[0].read(STATE)]
        if start != self._arenas_start or layer not in self._arenas:
            count = 1 + _KEPT_ARENA_BYTES // max(1, self._library.arena_bytes)
            layers = range(layer, len(self._library.layers) + 1)[:count]
            self._arenas = supervise_one(
                self._fork(), lambda core: core.arenas_at(inputs, layers), self._limit_seconds
            )
            self._arenas_start = start
        return self._arenas[layer]

    def close(self) -> None:
        del self._cores[1:]

    def _fork(self) -> DirectCore:
        core = DirectCore(self.image)
        core.write(STATE, self._cores[0].read(STATE))
        return core

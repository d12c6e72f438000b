"""Runs emulated cores in threads: Unicorn releases the GIL, and QEMU is another process.

The calling thread only watches them: it reports progress, hears Ctrl-C, and stops what takes too
long.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Protocol, TypeVar

from nnmcu.targets.target import Progress

_WATCH_SECONDS = 0.05


class Stoppable(Protocol):
    """Whatever runs a step."""

    def stop(self) -> None:
        """Make the step that is running raise an error."""


Core = TypeVar("Core", bound=Stoppable)
T = TypeVar("T")
Clock = Callable[[], float]


def supervise_one(
    core: Core, job: Callable[[Core], T], limit_seconds: float, clock: Clock = time.process_time
) -> T:
    results: list[T] = []

    def step(core: Core) -> bool:
        results.append(job(core))
        return False

    supervise([core], step, limit_seconds, clock=clock)
    return results[0]


def supervise(
    cores: Sequence[Core],
    step: Callable[[Core], bool],
    limit_seconds: float,
    progress: Progress | None = None,
    clock: Clock = time.process_time,
) -> None:
    """Call `step` on each core until it returns False.

    The clock counts CPU time, so a busy host cannot make a step seem endless.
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
            reported, reported_at = 0, clock()
            while running:
                finished, running = wait(running, _WATCH_SECONDS, FIRST_EXCEPTION)
                total = sum(steps)
                if total > reported:
                    if progress:
                        progress(total - reported)
                    reported, reported_at = total, clock()
                for future in finished:
                    future.result()
                if clock() - reported_at > limit_seconds * len(running):
                    for core in cores:
                        core.stop()
        finally:
            cancelled = True
            while running:  # a stop is lost if it comes between two calls
                for core in cores:
                    core.stop()
                running = wait(running, _WATCH_SECONDS).not_done

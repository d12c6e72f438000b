"""Runs many cases, with a process on each of the host's cores.

Only the parent hears Ctrl-C. It then terminates the workers, and each cleans up as it goes.
"""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import contextmanager

from nnmcu.api.progress import Progress, counter, silent
from nnmcu.errors import HostError
from nnmcu.regression.outcome import Outcome, check
from nnmcu.regression.suite import Case


def check_all(
    cases: Sequence[Case], *, update: bool = False, progress: Progress = silent
) -> list[Outcome]:
    advance = counter(progress, "testing", len(cases))

    def gather(results: Iterable[Outcome]) -> list[Outcome]:
        outcomes = []
        for outcome in results:
            outcomes.append(outcome)
            advance(1)
        return outcomes

    workers = min(len(cases), os.cpu_count() or 1)
    if workers <= 1:
        return gather(check(case, update=update) for case in cases)
    others = set(multiprocessing.active_children())
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        try:
            with _handling(signal.SIGINT, signal.SIG_IGN):  # which the starting workers inherit
                futures = [_submit(pool, case, update) for case in cases]
            return gather(map(_result, cases, futures))
        except BaseException:
            for worker in set(multiprocessing.active_children()) - others:
                worker.terminate()
            raise


def _submit(pool: ProcessPoolExecutor, case: Case, update: bool) -> Future[Outcome] | None:
    try:
        return pool.submit(_work, case, update)
    except BrokenExecutor:
        return None


def _result(case: Case, future: Future[Outcome] | None) -> Outcome:
    """A killed worker ends the pool, and with it every case that has not finished."""
    if future is not None and not isinstance(future.exception(), BrokenExecutor):
        return future.result()
    cause = (
        "a worker process was killed before this test finished, perhaps for want of memory;"
        " run the tests one at a time with --only, or give them fewer samples"
    )
    return Outcome(case.name, (cause,), (), 0.0, HostError.exit_status)


def _work(case: Case, update: bool) -> Outcome:
    def stop(*_: object) -> None:
        # The pool may send a second one. SIG_IGN would race with it, and print a traceback.
        signal.signal(signal.SIGTERM, lambda *_: None)
        raise KeyboardInterrupt

    # With a handler that does nothing, the compiler that we start does hear Ctrl-C.
    with _handling(signal.SIGINT, lambda *_: None), _handling(signal.SIGTERM, stop):
        try:
            return check(case, update=update)
        except KeyboardInterrupt:
            os._exit(1)  # the pool would catch it, and hand this worker another case


@contextmanager
def _handling(number: int, handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)

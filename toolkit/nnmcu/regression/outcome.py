"""Runs one case in the emulator, and judges it."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from nnmcu import api
from nnmcu.api.overwriting import check_outputs
from nnmcu.errors import DoesNotFit, host_errors
from nnmcu.options import CompileOptions, DataOptions, ModelOptions, keywords
from nnmcu.regression.baseline import (
    COSTS,
    Baseline,
    changes,
    read_baseline,
    record,
    write_baseline,
)
from nnmcu.regression.suite import Budget, Case


@dataclass(frozen=True)
class Outcome:
    """How one case ended. It passed if there are no failures."""

    name: str
    failures: tuple[str, ...]
    remarks: tuple[str, ...]  # changes that do not fail
    seconds: float
    exit_status: int  # as the command's: above 1 if the case could not run

    @property
    def passed(self) -> bool:
        return not self.failures


def check(case: Case, *, update: bool = False) -> Outcome:
    """Hold a case to its budget and its baseline.

    With `update`, a case that meets its verdict and its budget records a new baseline.
    """
    start = time.perf_counter()
    failures: list[str] = []
    remarks: list[str] = []
    status = 0
    try:
        failures, remarks = _judge(case, update)
    except DoesNotFit as error:
        failures = [error.message]
    except api.NnmcuError as error:
        failures, status = [f"{error.message}; {error.hint}".rstrip("; ")], error.exit_status
    status, seconds = status or int(bool(failures)), time.perf_counter() - start
    return Outcome(case.name, tuple(failures), tuple(remarks), seconds, status)


@host_errors()
def _judge(case: Case, update: bool) -> tuple[list[str], list[str]]:
    entry, folder = case.entry, case.folder
    if update:
        check_outputs([case.baseline], case.input_paths)
    options = keywords(entry, DataOptions, ModelOptions, folder=folder)
    model = api.load(folder / entry.file, **options)
    with api.connect(api.compile(model, case.board, **keywords(entry, CompileOptions))) as device:
        report = api.compare(
            device, min_sqnr_db=entry.budget.sqnr_db, max_accuracy_drop=entry.budget.accuracy_drop
        )
    now = record(device.compiled, report)
    failures = [f"{each.name}: {each.detail}" for each in report.checks if not each.passed]
    failures += _over_budget(now, report.cost.worst_milliseconds, entry.budget)

    if update and failures:
        return failures, ["no baseline was recorded"]
    if update:
        write_baseline(case.baseline, now)
        return [], [f"recorded {case.baseline}"]
    if not os.path.exists(case.baseline):
        how = "record it with `nnmcu test --update` or `pytest --nnmcu-update`"
        return [*failures, f"there is no baseline at {case.baseline}: {how}"], []
    found = list(changes(read_baseline(case.baseline), now, model.source, entry.tolerance_percent))
    failures += [change.text for change in found if change.fails]
    return failures, [change.text for change in found if not change.fails]


def _over_budget(now: Baseline, milliseconds: float, budget: Budget) -> Iterator[str]:
    if budget.accuracy is not None:
        if now.accuracy is None:
            yield "there is a budget for accuracy, but no data with labels to measure it"
        elif now.accuracy < budget.accuracy:
            yield f"accuracy is {now.accuracy:.2%}, under the budget of {budget.accuracy:.2%}"
    if budget.milliseconds is not None and milliseconds > budget.milliseconds:
        yield (
            f"an inference may take an estimated {milliseconds:.6g} ms,"
            f" over the budget of {budget.milliseconds:g}"
        )
    for key in COSTS:
        used, allowed = getattr(now, key), getattr(budget, key)
        if allowed is not None and used > allowed:
            yield f"{key} is {used:,}, over the budget of {allowed:,}"

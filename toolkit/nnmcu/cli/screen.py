"""Results go to standard output, and progress to standard error if that is a terminal."""

import json
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console, RenderableType

from nnmcu.api.progress import Progress, silent
from nnmcu.report.results import as_json
from nnmcu.text import printable

_WIDTH_OF_A_LOG = 160


def width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH_OF_A_LOG


def show(as_data: bool, data: object, text: RenderableType) -> None:
    if as_data:
        print(json.dumps(as_json(data), indent=2), flush=True)
    else:
        console = Console(width=width(), markup=False, emoji=False, highlight=False)
        with console.capture() as captured:  # rich would exit with 1 if the pipe is closed
            console.print(text, soft_wrap=True)
        print(captured.get(), end="", flush=True)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """One bar, which shows the latest stage and is gone afterwards."""
    if not sys.stderr.isatty():
        yield silent
        return
    columns = (
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeElapsedColumn(),
    )
    with rich.progress.Progress(*columns, console=Console(stderr=True), transient=True) as bar:

        def update(stage: str, done: int, total: int) -> None:
            if not done:
                for old in bar.task_ids:
                    bar.remove_task(old)
                bar.add_task(printable(stage), total=total or None)
            bar.update(bar.task_ids[0], description=printable(stage), completed=done)

        update("reading the model", 0, 0)
        yield update

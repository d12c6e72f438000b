"""Results as things that rich can print. Nothing here is read as markup."""

import rich.table
from rich import box
from rich.console import Group, RenderableType
from rich.text import Text

from nnmcu.report import tables
from nnmcu.report.results import Analysis, Benchmark, Check, Run, Summary, Verdict
from nnmcu.report.score_tables import score_tables
from nnmcu.report.tables import Table
from nnmcu.text import printable

_WIDE_ENOUGH = 110
_MOST_ROWS = 12  # of classes or samples; the page shows more, and the JSON all


def render(summary: Summary, width: int) -> RenderableType:
    """The details first, so that the verdict is what stays on the screen."""
    shown = [
        tables.ports_table(summary),
        tables.layers_table(summary),
        tables.memory_table(summary.cost),
    ]
    if isinstance(summary, Run):
        shown += score_tables(summary.scores, summary.scored_samples, _MOST_ROWS)
    if isinstance(summary, Analysis):
        shown.append(tables.fits_table(summary))
    if isinstance(summary, Analysis) and summary.precisions:
        shown.append(tables.precisions_table(summary))
    if isinstance(summary, Benchmark):
        shown.append(tables.latency_table(summary))
    parts: list[RenderableType] = [Text(tables.headline(summary), "bold")]
    parts.append(Text(tables.provenance(summary) + "\n", "dim"))
    parts += [Group(render_table(table, width), "") for table in shown]
    parts += map(render_note, tables.remarks(summary))
    if isinstance(summary, Run):
        parts += map(render_check, summary.checks)
        parts.append(Text.assemble(word(summary.passed), f"  {tables.timing(summary.cost)}"))
    return Group(*parts)


def render_verdict(verdict: Verdict, width: int) -> RenderableType:
    """What `render` shows of a run's accuracy, for a verdict that the host reached alone."""
    shown = score_tables(verdict.scores, verdict.scored_samples, _MOST_ROWS)
    return Group(
        *(Group(render_table(table, width), "") for table in shown),
        *(render_note(printable(note)) for note in verdict.notes),
        *map(render_check, verdict.checks),
        Text.assemble(word(verdict.passed), "  on the host"),
    )


def word(passed: bool) -> Text:
    return Text("PASSED", "bold green") if passed else Text("FAILED", "bold red")


def render_note(note: str) -> Text:
    return Text.assemble(("note: ", "yellow"), note)


def render_check(check: Check) -> Text:
    return Text.assemble(mark(check.passed), f" {check.name}: {printable(check.detail)}")


def mark(passed: bool) -> Text:
    return Text("ok  ", "green") if passed else Text("FAIL", "bold red")


def render_table(table: Table, width: int) -> RenderableType:
    """On a narrow screen, names fold and numbers stay whole."""
    table = table.without_details() if width < _WIDE_ENOUGH else table
    grid = rich.table.Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for name, cells in zip(table.header, zip(*table.rows, strict=True), strict=False):
        if table.holds_numbers(name):
            grid.add_column(name, justify="right", width=max(map(len, [*cells, *name.split()])))
        else:
            grid.add_column(name, overflow="fold", max_width=48)
    for row in table.rows:
        grid.add_row(*map(Text, row))
    return Group(Text(table.title, "bold"), grid)

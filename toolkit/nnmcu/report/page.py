"""The report as one HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from nnmcu.report import charts, tables
from nnmcu.report.markup import tag
from nnmcu.report.results import Analysis, Check, Run, Summary
from nnmcu.report.score_tables import score_tables
from nnmcu.report.tables import Table

_MOST_ROWS = 100


def render_page(summary: Run | Analysis) -> str:
    return document(
        summary,
        verdict(summary, summary.passed, summary.checks)
        if isinstance(summary, Run)
        else tag("h1", tables.headline(summary)),
        _figures(summary),
        *(tag("p", note, class_="note") for note in tables.remarks(summary)),
        *(_accuracy(summary) if isinstance(summary, Run) else _choices(summary)),
        _layers(summary),
        *([_arena(summary)] if isinstance(summary, Run) else []),
        table_section(tables.memory_table(summary.cost)),
        table_section(tables.ports_table(summary)),
    )


def document(summary: Summary, *parts: Element) -> str:
    style = tag("style")
    style.text = files("nnmcu.report").joinpath("page.css").read_text("utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{summary.model} on {summary.cost.board}"),
        style,
    )
    body = tag("body", *parts, tag("footer", tables.provenance(summary)))
    page = tag("html", head, body, lang="en")
    return "<!DOCTYPE html>\n" + tostring(page, "unicode", method="html")


def verdict(summary: Summary, passed: bool, checks: Sequence[Check]) -> Element:
    def badge(passed: bool, good: str, bad: str) -> Element:
        return tag("b", good if passed else bad, class_="passed" if passed else "failed")

    items = [
        tag("li", badge(check.passed, "✓", "✗"), f" {check.name}: {check.detail}")
        for check in checks
    ]
    title = tag("h1", badge(passed, "PASSED", "FAILED"), " ", tables.headline(summary))
    return tag("header", title, tag("ul", *items))


def _figures(summary: Summary) -> Element:
    cost = summary.cost
    figures = [
        (f"{cost.milliseconds:.3f} ms", f"{cost.cycles:,} cycles, {cost.source}"),
        (f"{cost.model_flash_bytes / 1024:,.1f} KiB", "of flash for the model"),
        (f"{cost.model_ram_bytes / 1024:,.1f} KiB", "of RAM for the model"),
    ]
    figures += [
        (f"{score.accuracy:.1%}", f"accuracy, against {score.float_accuracy:.1%} in float")
        for score in (summary.scores if isinstance(summary, Run) else ())
        if score.accuracy is not None
    ]
    cards = (tag("div", tag("strong", value), label) for value, label in figures)
    return tag("div", *cards, class_="figures")


def _layers(summary: Summary) -> Element:
    table = tables.layers_table(summary)
    bars = {
        "cycles": [float(layer.cycles) for layer in summary.layers],
        "weights B": [float(layer.constant_bytes) for layer in summary.layers],
        "own dB": [10 ** (-layer.own_db / 20) if layer.own_db else 0 for layer in summary.layers],
    }
    columns = table.columns | {
        "layer": [f"{n}  {row.name}" for n, row in enumerate(summary.layers)]
    }
    return table_section(replace(table, columns=columns), bars)


def _arena(run: Run) -> Element:
    return section("Arena: tensors (blue) and scratch (orange)", charts.arena_map(run))


def _accuracy(run: Run) -> list[Element]:
    if not run.scores:
        return []
    *by_class, outputs = map(
        table_section, score_tables(run.scores, run.scored_samples, _MOST_ROWS)
    )
    pictures, further = [], []
    for score, device, floats in zip(run.scores, run.device_values, run.float_values, strict=True):
        title = f"Device against float: {score.name}"
        pictures.append(section(title, charts.scatter(device, floats)))
        if score.confusion:
            matrix = charts.confusion_matrix(score.confusion, score.class_names)
            pictures.append(section("Labels against the device's classes", matrix))
        curves = [
            section(f"Errors by threshold: {each.name}", charts.tradeoff(each))
            for each in score.tradeoffs
        ]
        pictures += curves[:1]
        further += curves[1:]
    parts = [outputs, _grid(pictures), _grid(by_class)]
    if further:
        parts.append(tag("details", tag("summary", "Each class's thresholds"), _grid(further)))
    return parts


def _choices(analysis: Analysis) -> list[Element]:
    parts = []
    if analysis.precisions:
        plots = charts.precision_plots(analysis.precisions)
        parts.append(table_section(tables.precisions_table(analysis)))
        parts.append(_grid([section(title, plot) for title, plot in plots.items()]))
    return [*parts, table_section(tables.fits_table(analysis))]


def _grid(sections: list[Element]) -> Element:
    return tag("div", *sections, class_="grid")


def table_section(table: Table, bars: dict[str, list[float]] | None = None) -> Element:
    """`bars` gives some columns a bar behind each number."""
    peaks = {column: max(sizes, default=0) for column, sizes in (bars or {}).items()}

    def cell(kind: str, column: str, text: str, row: int | None = None) -> Element:
        element = tag(kind, text, class_="number" if table.holds_numbers(column) else "text")
        if bars and row is not None and peaks.get(column):
            element.set("style", f"--bar:{bars[column][row] / peaks[column]:.0%}")
        return element

    header = table.header
    rows = [tag("tr", *(cell("th", column, column) for column in header))]
    rows += [
        tag("tr", *(cell("td", *each, n) for each in zip(header, row, strict=True)))
        for n, row in enumerate(table.rows)
    ]
    return section(table.title, tag("table", *rows))


def section(title: str, content: Element) -> Element:
    return tag("section", tag("h2", title), content)

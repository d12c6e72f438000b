"""The outputs against float, as tables of text."""

from collections.abc import Iterator, Sequence

from nnmcu.report.results import Score, Tradeoff
from nnmcu.report.tables import Table, cells


def score_tables(scores: Sequence[Score], samples: int, most_rows: int) -> Iterator[Table]:
    """The table of all outputs comes last, next to the verdict."""
    for score in scores:
        if score.classes:
            yield _classes_table(score, most_rows)
        if score.tradeoffs:
            yield _tradeoff_table(score.tradeoffs[0])
        if score.disagreements:
            yield _disagreements_table(score, most_rows)
    if scores:
        yield _outputs_table(scores, samples, most_rows)


def _outputs_table(scores: Sequence[Score], samples: int, most_rows: int) -> Table:
    rows: list[tuple[str, object]] = []
    for score in scores:
        rows.append((score.name, score))
        apart = [each for each in score.quantities if each.sqnr_db is not None]
        worst = sorted(apart, key=lambda each: each.sqnr_db or 0)[:most_rows]
        rows += [(f"{score.name}, column {each.column}", each) for each in apart if each in worst]
    figures = [row for _, row in rows]
    columns = {
        "output": [name for name, _ in rows],
        "SQNR dB": cells(figures, "sqnr_db", ".1f"),
        "largest error": cells(figures, "largest_error", ".3g"),
        "top-1 agreement": cells(figures, "top1_agreement", ".1%"),
        "accuracy": cells(figures, "accuracy", ".1%"),
        "float accuracy": cells(figures, "float_accuracy", ".1%"),
    }
    return Table(f"Against float ({samples:,} samples)", columns)


def _classes_table(score: Score, most_rows: int) -> Table:
    rows, title = score.classes, f"Recall of each class, from {score.name}"
    if score.threshold is not None:
        title += f", at a threshold of {score.threshold:.4g}"
    if len(rows) > most_rows:
        rows = tuple(sorted(rows, key=lambda each: each.recall - each.float_recall)[:most_rows])
        title += f" (the {most_rows} of {len(score.classes):,} that lose most)"
    columns = {
        "class": [each.name for each in rows],
        "samples": cells(rows, "samples", ","),
        "recall": cells(rows, "recall", ".1%"),
        "float recall": cells(rows, "float_recall", ".1%"),
    }
    return Table(title, columns)


def _tradeoff_table(tradeoff: Tradeoff) -> Table:
    def some(values: Sequence[float], spec: str) -> list[str]:
        return [format(value, spec) for value in values[1::4]]

    columns = {
        "threshold": some(tradeoff.thresholds, ".3g"),
        "false accepts": some(tradeoff.false_accepts, ".1%"),
        "float false accepts": some(tradeoff.float_false_accepts, ".1%"),
        "false rejects": some(tradeoff.false_rejects, ".1%"),
        "float false rejects": some(tradeoff.float_false_rejects, ".1%"),
    }
    return Table(f"Errors by threshold: {tradeoff.name}", columns)


def _disagreements_table(score: Score, most_rows: int) -> Table:
    rows, count = score.disagreements[:most_rows], len(score.disagreements)
    columns = {
        "sample": [each.sample for each in rows],
        "label": cells(rows, "label", ""),
        "float": [each.float_class for each in rows],
        "device": [each.device_class for each in rows],
    }
    shown = f"the first {most_rows} of {count:,}" if count > most_rows else f"{count:,}"
    title = f"Samples on which the device and float disagree, in {score.name} ({shown})"
    return Table(title, columns, ("label", "float", "device"))

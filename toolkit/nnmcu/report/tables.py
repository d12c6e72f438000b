"""Results as tables of text, which the terminal and the HTML page both show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nnmcu.boards import Board
from nnmcu.report.results import Analysis, Benchmark, Cost, Run, Summary
from nnmcu.text import printable

Cells = list[str]


@dataclass(frozen=True)
class Table:
    """Columns of text under a title."""

    title: str
    columns: dict[str, Cells]  # a column without any text is left out
    text_columns: tuple[str, ...] = ()  # beside the first; the others hold numbers
    details: tuple[str, ...] = ()  # the columns that a narrow screen does without

    @property
    def header(self) -> Cells:
        return [name for name, cells in self.columns.items() if any(cells)]

    @property
    def rows(self) -> list[Cells]:
        columns = (map(printable, self.columns[name]) for name in self.header)
        return [list(row) for row in zip(*columns, strict=True)]

    def without_details(self) -> "Table":
        kept = {name: cells for name, cells in self.columns.items() if name not in self.details}
        return replace(self, columns=kept)

    def holds_numbers(self, column: str) -> bool:
        return column not in (self.header[0], *self.text_columns)


def headline(summary: Summary) -> str:
    cost = summary.cost
    where = f"at {summary.port}" if summary.port else "in the emulator"
    clock = f"{cost.core} at {cost.clock_hz / 1e6:g} MHz"
    return printable(f"{summary.model} ({summary.precision}) on {cost.board}, {clock}, {where}")


def provenance(summary: Summary) -> str:
    made = summary.provenance
    return printable(f"nnmcu {made.version} {made.options}; model SHA-256 {made.sha256}")


def timing(cost: Cost) -> str:
    usual = f"{cost.milliseconds:.3f} ms, {cost.cycles:,} cycles ({cost.source})"
    if cost.worst_cycles <= cost.cycles:
        return usual
    return f"{usual}; at worst {cost.worst_milliseconds:.3f} ms (estimated)"


def remarks(summary: Summary) -> Cells:
    notes = list(summary.notes)
    if (cost := summary.cost).worst_cycles > cost.cycles:
        notes.append(
            "Some layers skip zero inputs, so the time depends on the data: at worst"
            f" {cost.worst_cycles:,} cycles (estimated). --constant-time turns that off."
        )
    if summary.stream:
        notes += summary.stream.sentences(summary.cost.source)
    if isinstance(summary, Run) and (wide := summary.widening):
        notes.append(
            f"Widened to 16 bits: {', '.join(wide.layers)}. Against all int8, that takes"
            f" {_difference(wide.extra_cycles, 'cycles')} (estimated),"
            f" {_difference(wide.extra_flash_bytes, 'bytes of flash')} and"
            f" {_difference(wide.extra_ram_bytes, 'of RAM')}."
        )
    return [printable(note) for note in notes]


def ports_table(summary: Summary) -> Table:
    ports = summary.inputs + summary.outputs
    columns = {
        "name": [port.name for port in ports],
        "role": ["input"] * len(summary.inputs) + ["output"] * len(summary.outputs),
        "type": [port.dtype for port in ports],
        "shape": ["x".join(map(str, port.shape)) for port in ports],
        "scale": [
            "per feature" if port.per_feature else scale
            for port, scale in zip(ports, cells(ports, "scale", ".6g"), strict=True)
        ],
        "zero point": cells(ports, "zero_point", "d"),
    }
    return Table("Inputs and outputs", columns, ("role", "type"))


def layers_table(summary: Summary) -> Table:
    layers, total = summary.layers, max(summary.cost.cycles, 1)
    estimates = summary.estimated_layer_cycles if isinstance(summary, Benchmark) else ()
    columns = {
        "layer": [layer.name for layer in layers],
        "kernel": [layer.kernel for layer in layers],
        "cycles": cells(layers, "cycles", ","),
        "estimate": [f"{cycles:,}" for cycles in estimates],
        "share": [f"{layer.cycles / total:.0%}" for layer in layers],
        "per MAC": [f"{layer.cycles / layer.macs:.2f}" if layer.macs else "" for layer in layers],
        "weights B": cells(layers, "constant_bytes", ","),
        "own dB": cells(layers, "own_db", ".1f"),
        "total dB": cells(layers, "accumulated_db", ".1f"),
        "saturated": cells(layers, "saturated", ".1%"),
    }
    title = f"Layers ({summary.cost.source} cycles)"
    return Table(title, columns, ("kernel",), ("kernel", "share", "per MAC"))


def memory_table(cost: Cost) -> Table:
    ram = cost.ram_bytes + cost.stack_bytes
    used = [(cost.flash_bytes, cost.board_flash_bytes), (ram, cost.board_ram_bytes)]
    columns = {
        "memory": ["flash", "RAM"],
        "model": [f"{cost.model_flash_bytes:,}", f"{cost.model_ram_bytes:,}"],
        "peak stack": ["", f"{cost.stack_bytes:,}"],
        "stack bound": ["", f"{cost.stack_bound_bytes:,}"],
        "whole firmware": [f"{part:,}" for part, _ in used],
        "board": [f"{whole:,}" for _, whole in used],
        "used": [f"{part / whole:.1%}" for part, whole in used],
    }
    return Table("Memory (bytes)", columns)


def fits_table(analysis: Analysis) -> Table:
    costs = [fit.cost for fit in analysis.boards]
    columns = {
        "board": [fit.board for fit in analysis.boards],
        "core": cells(costs, "core", ""),
        "ms": cells(costs, "milliseconds", ".3f"),
        "cycles": cells(costs, "cycles", ","),
        "flash B": cells(costs, "model_flash_bytes", ","),
        "RAM B": cells(costs, "model_ram_bytes", ","),
        "scaled from": [fit.scaled_from for fit in analysis.boards],
        "fits": ["yes" if fit.fits else f"no: {fit.reason}" for fit in analysis.boards],
    }
    return Table("Boards (estimated time)", columns, ("core", "scaled from", "fits"))


def precisions_table(analysis: Analysis) -> Table:
    rows = analysis.precisions
    costs = [each.cost for each in rows]
    columns = {
        "precision": [each.precision for each in rows],
        "gives": [each.outcome if each.outcome != each.precision else "" for each in rows],
        "SQNR dB": cells(rows, "sqnr_db", ".1f"),
        "accuracy": cells(rows, "accuracy", ".1%"),
        "ms": cells(costs, "milliseconds", ".3f"),
        "flash B": cells(costs, "model_flash_bytes", ","),
        "RAM B": cells(costs, "model_ram_bytes", ","),
        "verdict": [
            ("passes" if each.passed else "fails") + ("" if each.cost else ", does not fit")
            for each in rows
        ],
    }
    title = f"Precisions on {analysis.cost.board} (estimated time)"
    return Table(title, columns, ("gives", "verdict"))


def latency_table(bench: Benchmark) -> Table:
    cycles = [bench.min_cycles, bench.median_cycles, bench.max_cycles, bench.estimated_cycles]
    columns = {
        "figure": ["minimum", "median", "maximum", "emulator's estimate"],
        "cycles": [f"{each:,}" for each in cycles],
        "ms": [f"{1000 * each / bench.cost.clock_hz:.3f}" for each in cycles],
        "inferences a second": [f"{bench.cost.clock_hz / max(each, 1):,.1f}" for each in cycles],
    }
    how = f"{bench.repeats:,} runs" if bench.cost.measured else "this board counts no cycles"
    return Table(f"Latency ({bench.cost.source}: {how})", columns)


def boards_table(boards: Sequence[Board]) -> Table:
    columns = {
        "board": [board.name for board in boards],
        "core": [board.core for board in boards],
        "MHz": cells(boards, "clock_mhz", "d"),
        "flash KiB": [f"{board.flash.kib:,}" for board in boards],
        "RAM KiB": [f"{board.ram.kib:,}" for board in boards],
        "verified against": [board.verified for board in boards],
    }
    return Table("Boards (none has yet run on silicon)", columns, ("core", "verified against"))


def cells(rows: Sequence[object], attribute: str, spec: str) -> Cells:
    values = (getattr(row, attribute, None) for row in rows)
    return ["" if value is None else format(value, spec) for value in values]


def _difference(extra: int, unit: str) -> str:
    if not extra:
        return f"no more {unit}"
    return f"{abs(extra):,} {'more' if extra > 0 else 'fewer'} {unit}"

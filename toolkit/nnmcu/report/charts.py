"""The pictures of the HTML report."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from nnmcu.ir.graph import Array
from nnmcu.report.markup import tag
from nnmcu.report.results import Alternative, Run, Tradeoff

_WIDTH, _HEIGHT = 420, 240  # of the area inside the axes
_MOST_POINTS = 2000
_TICKS = 8


def arena_map(run: Run) -> Element:
    """Each buffer as a box: as wide as its life, and as tall as its bytes."""
    layers, arena_bytes = max(len(run.layers), 1), max(run.cost.arena_bytes, 1)
    step, scale = _WIDTH / layers, _HEIGHT / arena_bytes
    boxes = []
    for region in run.regions:
        first, last = max(region.first_layer, 0), min(region.last_layer, layers - 1)
        boxes.append(
            tag(
                "rect",
                tag("title", f"{region.name}: {region.nbytes:,} bytes at {region.offset:,}"),
                x=first * step,
                width=max(last - first + 1, 0) * step,
                y=_HEIGHT - (region.offset + region.nbytes) * scale,
                height=region.nbytes * scale,
                class_="tensor" if region.tensor else "scratch",
            )
        )
    across = [((n + 0.5) / layers, str(n)) for n in range(0, layers, -(-layers // (2 * _TICKS)))]
    up = [(share, f"{share * arena_bytes:,.0f}") for share in (0, 0.5, 1)]
    return _plot(boxes, ("layer", across), ("bytes", up))


def scatter(device: Array, floats: Array) -> Element:
    """Device against float values, which lie on the diagonal if equal. The worst are kept."""
    pairs = np.stack([floats.ravel(), device.ravel()], 1).astype(np.float64)
    pairs = pairs[np.isfinite(pairs).all(1)]
    if len(pairs) > _MOST_POINTS:
        by_error = np.argsort(np.abs(pairs[:, 0] - pairs[:, 1]))
        pairs = pairs[by_error[np.linspace(0, len(pairs) - 1, _MOST_POINTS).astype(int)]]
    low, high = (pairs.min(), pairs.max()) if len(pairs) else (0.0, 1.0)
    span = high - low or 1.0
    marks = [tag("line", x1=0, y1=_HEIGHT, x2=_WIDTH, y2=0, class_="guide")]
    marks += [
        tag("circle", cx=x * _WIDTH, cy=(1 - y) * _HEIGHT, r=2) for x, y in (pairs - low) / span
    ]
    ticks = [(share, f"{low + share * span:.3g}") for share in (0, 0.5, 1)]
    return _plot(marks, ("float", ticks), ("device", ticks))


def confusion_matrix(counts: Sequence[Sequence[int]], names: Sequence[str]) -> Element:
    """A row for each label, and a column for each class that the device chose."""
    # The style turns a span on its side.
    rows = [
        tag(
            "tr",
            tag("th", "label"),
            *(tag("th", tag("span", name) if max(map(len, names)) > 3 else name) for name in names),
        )
    ]
    for label, row in enumerate(counts):
        cells = [
            tag(
                "td",
                str(count or ""),
                class_="hit" if chosen == label else "miss",
                style=f"--share:{(0.15 + 0.5 * count / sum(row)) if count else 0:.0%}",
            )
            for chosen, count in enumerate(row)
        ]
        rows.append(tag("tr", tag("th", names[label]), *cells))
    return tag("table", *rows, class_="confusion")


def tradeoff(curves: Tradeoff) -> Element:
    """False accepts and false rejects by threshold. The device's are solid, and float's dashed."""
    lines = {
        "accepts": curves.false_accepts,
        "rejects": curves.false_rejects,
        "accepts float": curves.float_false_accepts,
        "rejects float": curves.float_false_rejects,
    }
    top = max(map(max, lines.values())) or 0.01
    across = np.linspace(0, _WIDTH, len(curves.thresholds))
    marks = []
    for kind, shares in lines.items():
        heights = (1 - np.array(shares) / top) * _HEIGHT
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(across, heights, strict=True))
        marks.append(tag("polyline", points=points, class_=kind))
    legend = {"accepts": "false accepts", "rejects": "false rejects", "": "dashed: float"}
    for row, (kind, text) in enumerate(legend.items()):
        marks.append(tag("text", text, x=_WIDTH / 2, y=20 + 18 * row, class_=kind))
    low, high = curves.thresholds[0], curves.thresholds[-1]
    thresholds = [(share, f"{low + share * (high - low):.3g}") for share in (0, 0.5, 1)]
    up = [(share, f"{share * top:.1%}") for share in (0, 0.5, 1)]
    return _plot(marks, ("threshold", thresholds), ("", up))


def curve(points: Sequence[tuple[int, float]], across: str, up: str) -> Element:
    """Values that are not negative, against numbers that count from 1."""
    last, top = max((x for x, _ in points), default=1), max((y for _, y in points), default=0) or 1
    places = [((x - 1) / max(last - 1, 1) * _WIDTH, (1 - y / top) * _HEIGHT) for x, y in points]
    line = tag("polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places), class_="rejects")
    marks = [line, *(tag("circle", cx=x, cy=y, r=3) for x, y in places)]
    numbers = [(n / max(last - 1, 1), str(n + 1)) for n in range(0, last, -(-last // _TICKS))]
    heights = [(share, f"{share * top:.3g}") for share in (0, 0.5, 1)]
    return _plot(marks, (across, numbers), (up, heights))


def precision_plots(alternatives: Sequence[Alternative]) -> dict[str, Element]:
    """By title: how accurate each precision is, against its time, its flash and its RAM."""
    by_labels = len({each.accuracy for each in alternatives}) > 1
    name, spec = ("Accuracy", "{:.1%}") if by_labels else ("SQNR", "{:.0f} dB")
    points = [
        (each, each.cost, merit)
        for each in alternatives
        if each.cost and (merit := each.accuracy if by_labels else each.sqnr_db) is not None
    ]
    if len(points) < 2:
        return {}
    costs = {
        ("time", "ms"): [cost.milliseconds for _, cost, _ in points],
        ("flash", "KiB"): [cost.model_flash_bytes / 1024 for _, cost, _ in points],
        ("RAM", "KiB"): [cost.model_ram_bytes / 1024 for _, cost, _ in points],
    }
    merits = np.nan_to_num([merit for _, _, merit in points])
    low, span = merits.min(), np.ptp(merits) or 1.0
    heights = 0.1 + 0.8 * (merits - low) / span
    up = [(0.1 + 0.8 * share, spec.format(low + share * span)) for share in (0, 0.5, 1)]
    plots = {}
    for (what, unit), values in costs.items():
        most = 1.5 * max(values) or 1.0
        marks = _labelled_points([each for each, _, _ in points], np.array(values) / most, heights)
        across = [(share, f"{share * most:.3g}") for share in (0, 0.5, 1)]
        plots[f"{name} against {what}"] = _plot(marks, (unit, across), ("", up))
    return plots


def _labelled_points(
    alternatives: Sequence[Alternative], across: Array, up: Array
) -> list[Element]:
    """Points at those shares of the axes. Those that lie together share one label."""
    marks = []
    labels: dict[tuple[float, float], list[str]] = {}
    for each, x, y in zip(alternatives, across * _WIDTH, (1 - up) * _HEIGHT, strict=True):
        marks.append(tag("circle", cx=x, cy=y, r=6, class_="" if each.passed else "failed"))
        near = (at for at in labels if abs(at[0] - x) < 70 and abs(at[1] - y) < 13)
        labels.setdefault(next(near, (x, y)), []).append(each.precision)
    for (x, y), names in labels.items():
        marks.append(tag("text", ", ".join(names), x=x + 12, y=y + 5, class_="beside"))
    return marks


_Axis = tuple[str, Sequence[tuple[float, str]]]  # a name, and labels at shares of its length


def _plot(marks: Sequence[Element], across: _Axis, up: _Axis) -> Element:
    labels = [tag("text", text, x=at * _WIDTH, y=_HEIGHT + 16) for at, text in across[1]]
    labels += [tag("text", text, x=-8, y=(1 - at) * _HEIGHT + 4, class_="up") for at, text in up[1]]
    return tag(
        "svg",
        tag("rect", width=_WIDTH, height=_HEIGHT, class_="frame"),
        *marks,
        *labels,
        tag("text", across[0], x=_WIDTH / 2, y=_HEIGHT + 34),
        tag("text", up[0], x=-8, y=_HEIGHT / 4, class_="up"),
        viewBox=f"-64 -10 {_WIDTH + 84} {_HEIGHT + 52}",
        role="img",
        aria_label=f"{up[0]} against {across[0]}",
    )

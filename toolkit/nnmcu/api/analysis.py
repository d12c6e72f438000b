"""What a model costs: estimated on many boards, or timed on one."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nnmcu.api.compiled import as_board, compile
from nnmcu.api.device import Device, connect
from nnmcu.api.fitting import check_flash, most_flash_bytes
from nnmcu.api.model import FilePath, Model
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.api.survey import Survey, is_within
from nnmcu.api.verdict import judge_on_host
from nnmcu.boards import ANY_STM32, Board, all_boards, load_board
from nnmcu.choices import Optimize, Precision
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.ir.graph import Graph
from nnmcu.ops import Weighted, all_nodes
from nnmcu.quantize.precision import fulfil, quantize
from nnmcu.report.results import Alternative, Analysis, Benchmark, Cost, worst_sqnr_db

_QUICK_WEIGHT_BYTES = 1 << 14  # up to which building for every board takes little time
_SIDE_BY_SIDE: tuple[Precision, ...] = ("int4", "int8", "auto", "int16", "float16", "float32")


def analyze(
    model: Model,
    boards: Sequence[FilePath | Board] = (),
    *,
    optimize: Optimize = "speed",
    max_ram_bytes: int | None = None,
    max_flash_bytes: int | None = None,
    max_milliseconds: float | None = None,
    reserve_r9: bool = False,
    aligned_access: bool = False,
    constant_time: bool = False,
    progress: Progress = silent,
) -> Analysis:
    """Build the model for each board, by default for all, and estimate its cost there.

    If the model has data, each precision is also tried on the first board that holds it.
    Raises DoesNotFit if none does.
    """

    build_for = functools.partial(
        compile,
        optimize=optimize,
        max_ram_bytes=max_ram_bytes,
        max_flash_bytes=max_flash_bytes,
        max_milliseconds=max_milliseconds,
        reserve_r9=reserve_r9,
        aligned_access=aligned_access,
        constant_time=constant_time,
    )
    named = [as_board(each) for each in boards]
    chosen = list(dict.fromkeys(named or [load_board(ANY_STM32), *all_boards()]))
    survey = Survey(functools.partial(build_for, model), progress)
    is_large = _weight_bytes(model.graph) > _QUICK_WEIGHT_BYTES
    fits = survey.fits(chosen, may_scale=is_large and not (named or max_milliseconds))
    if named and survey.missing:
        raise next(iter(survey.missing.values()))
    board = next((each for each in chosen if each in survey.summaries), None)
    if board is None:
        raise next(survey.refusals[each] for each in chosen if each in survey.refusals)

    first = survey.summaries[board]
    notes = [
        f"{each.name} is left out: {error.message}; {error.hint}"
        for each, error in survey.missing.items()
    ]
    alternatives = []
    for precision, other in _in_each_precision(model, progress):
        try:
            compiled = build_for(other, board)
            with connect(compiled) as device:
                other, cost = compiled.model, device.profile().cost
        except DoesNotFit:
            cost = None
        alternatives.append(_alternative(precision, other, cost))
    first = replace(first, notes=(*first.notes, *notes))
    return Analysis(**vars(first), boards=tuple(fits), precisions=tuple(alternatives))


def _weight_bytes(graph: Graph) -> int:
    return sum(n.op.weights.nbytes for n in all_nodes(graph) if isinstance(n.op, Weighted))


def _in_each_precision(model: Model, progress: Progress) -> Iterator[tuple[str, Model]]:
    """Those that its samples allow. Without data there is no accuracy to set them against."""
    request = model.quantized.request
    if model.data is None:
        return
    if request is None or model.quantized.precision == "file":
        yield "file", model
        return
    for done, precision in enumerate(_SIDE_BY_SIDE):
        progress(f"trying {precision}", done, len(_SIDE_BY_SIDE))
        if precision == request.recipe.precision:
            yield precision, model
        elif precision.startswith("float"):
            yield precision, model.with_quantized(quantize(request.graph, None, precision))
        elif request.calibration is not None:
            recipe = replace(request.recipe, precision=precision)
            yield precision, model.with_quantized(fulfil(replace(request, recipe=recipe)))


def _alternative(precision: str, model: Model, cost: Cost | None) -> Alternative:
    verdict = judge_on_host(model, explain=False)
    assert verdict
    accuracy = next((each.accuracy for each in verdict.scores if each.accuracy is not None), None)
    decibels = worst_sqnr_db(verdict.scores)
    return Alternative(precision, model.precision, verdict.passed, decibels, accuracy, cost)


def boards_that_hold(model: Model) -> list[Board]:
    """The bundled boards that hold the model. Quicker than `analyze`, as it runs nothing."""
    holding: list[Board] = []
    too_small: list[Board] = []
    needs: list[tuple[int, int]] = []  # of flash and RAM, with which it fitted some board
    for board in sorted(all_boards(), key=lambda board: -board.flash_bytes * board.ram_bytes):
        free = board.machine
        if any(flash <= free.flash_bytes and ram <= free.ram_bytes for flash, ram in needs):
            holding.append(board)
        elif not any(is_within(board, other) for other in too_small):
            try:
                library = compile(model, board).library
                check_flash(library, board)
            except DoesNotFit:
                too_small.append(board)
            else:
                holding.append(board)
                needs.append((most_flash_bytes(library), library.arena_bytes + library.state_bytes))
    return holding


def bench(
    device: Device, *, repeats: int = 10, warmup: int = 1, progress: Progress = silent
) -> Benchmark:
    """Time one sample many times on a board, by the chip's own counter."""
    from nnmcu.targets.latency import measure_latency
    from nnmcu.targets.remote import SerialTarget

    if not isinstance(device.target, SerialTarget):
        raise BadInput("a benchmark needs a board", "connect to a port, or use `device.profile()`")
    sample = device.compiled.model.typical_sample()
    advance = counter(progress, "timing", warmup + repeats)
    latency = measure_latency(device.target, sample, repeats, warmup, advance)
    return Benchmark(
        **vars(device.summarize(latency.profile)),
        repeats=repeats,
        min_cycles=latency.min_cycles,
        median_cycles=latency.median_cycles,
        max_cycles=latency.max_cycles,
        inferences_per_second=latency.inferences_per_second,
        estimated_cycles=latency.estimate.cycles,
        estimated_layer_cycles=latency.estimate.layer_cycles,
    )

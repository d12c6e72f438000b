"""What a model costs: estimated on many boards, or timed on one."""

from collections.abc import Sequence
from typing import cast

from nnmcu.api.compiled import as_board, compile
from nnmcu.api.device import Device, connect
from nnmcu.api.model import FilePath, Model
from nnmcu.api.progress import Progress, counter, silent
from nnmcu.boards import ANY_STM32, Board, all_boards, load_board
from nnmcu.choices import Optimize
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.report.results import Analysis, Benchmark, Fit, Summary

_MOST_CODE_BYTES_A_LAYER = 4096


def analyze(
    model: Model,
    boards: Sequence[FilePath | Board] = (),
    *,
    optimize: Optimize = "speed",
    progress: Progress = silent,
) -> Analysis:
    """Build the model for each board, by default for all, and estimate its cost there.

    Raises DoesNotFit if none of them holds it.
    """
    chosen = [as_board(each) for each in boards] or [load_board(ANY_STM32), *all_boards()]
    results: dict[Board, Summary | DoesNotFit] = {}
    for board in dict.fromkeys(chosen):
        progress(f"building for {board.name}", len(results), len(set(chosen)))
        try:
            with connect(compile(model, board, optimize=optimize)) as device:
                results[board] = device.profile()
        except DoesNotFit as error:
            results[board] = error
    first = next((each for each in results.values() if isinstance(each, Summary)), None)
    if first is None:
        raise cast(DoesNotFit, results[chosen[0]])
    fits = tuple(
        Fit(board.name, True, result.cost)
        if isinstance(result, Summary)
        else Fit(board.name, False, reason=result.message.split(";")[0])
        for board, result in results.items()
    )
    return Analysis(**vars(first), boards=fits)


def boards_that_hold(model: Model) -> list[Board]:
    """The bundled boards that hold the model. Quicker than `analyze`, as it runs nothing."""

    def within(small: Board, large: Board) -> bool:
        return small.flash_bytes <= large.flash_bytes and small.ram_bytes <= large.ram_bytes

    holding: list[Board] = []
    too_small: list[Board] = []
    for board in sorted(all_boards(), key=lambda board: -board.flash_bytes * board.ram_bytes):
        if not any(within(board, other) for other in too_small):
            (holding if _holds(board, model) else too_small).append(board)
    return holding


def _holds(board: Board, model: Model) -> bool:
    try:
        compiled = compile(model, board)
        constant_bytes = sum(layer.constant_bytes for layer in compiled.library.layers)
        code_bytes = _MOST_CODE_BYTES_A_LAYER * (len(compiled.library.layers) + 8)
        if constant_bytes + code_bytes > board.machine.flash_bytes:
            compiled.firmware()  # a close call, which only the linker can decide
    except DoesNotFit:
        return False
    return True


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

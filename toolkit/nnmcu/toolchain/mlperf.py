"""The settings of firmware/mlperf.c, with which MLPerf Tiny's runner can drive a model."""

import math

from nnmcu.boards import Board
from nnmcu.ctext import c_float, c_type
from nnmcu.emit.library import Library
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, INT8, UINT8, Quant, Tensor
from nnmcu.settings import suggest

_LEAST_MILLISECONDS, _LEAST_INFERENCES = 10_000, 10  # of a run, by the rules
_MARGIN = 1.25  # for the error of the estimate

# The data that the runner sends for each benchmark, and the real values that it stands for.
BENCHMARKS = {
    "kws01": Tensor("features", (49, 10), INT8, Quant(0.5847029089927673, 83)),
    "ic01": Tensor("pixels", (32, 32, 3), UINT8),
    "vww01": Tensor("pixels", (96, 96, 3), UINT8, Quant(1 / 255)),
    "ad01": Tensor("spectrogram", (640,), FLOAT32),
}


def mlperf_baud(board: Board, benchmark: str) -> int:
    """That of the runner's own settings for the benchmark, unless the profile states one."""
    return board.uart.baud or (921_600 if benchmark == "ad01" else 115_200)


def mlperf_advice(board: Board, benchmark: str, milliseconds: float) -> str:
    """The runner's settings for an inference that is estimated to take so long.

    Its stock counts were chosen for slower code, and would end a run before the rules allow.
    """
    count = max(_LEAST_INFERENCES, math.ceil(_MARGIN * _LEAST_MILLISECONDS / milliseconds))
    return (
        f"set the runner to {mlperf_baud(board, benchmark)} baud, and to `infer {count} 10` for"
        f" {benchmark} in tests_performance.yaml, since a run must last 10 s"
    )


def mlperf_settings(library: Library, board: Board, benchmark: str) -> dict[str, object]:
    board.require_drivers()
    if benchmark not in BENCHMARKS:
        raise BadInput(
            f"MLPerf Tiny has no benchmark {benchmark!r}", suggest(benchmark, BENCHMARKS)
        )
    data, reconstructs = BENCHMARKS[benchmark], benchmark == "ad01"
    sizes = [[port.tensor.size for port in ports] for ports in (library.inputs, library.outputs)]
    if sizes[0] != [data.size] or len(sizes[1]) != 1 or (reconstructs and sizes[1] != sizes[0]):
        raise BadInput(
            f"{benchmark} needs a model with one input of {data.size} values and one output,"
            f" and this one's sizes are {sizes[0]} and {sizes[1]}"
        )
    (source,), (result,) = library.inputs, library.outputs
    if source.gain is not None:
        raise BadInput("the MLPerf Tiny firmware cannot scale each feature of the input apart")

    settings: dict[str, object] = {"BENCHMARK": f'"{benchmark}"'}
    settings["UART_BAUD"] = mlperf_baud(board, benchmark)
    for kind, tensor in (("DATA", data), ("INPUT", source.tensor), ("OUTPUT", result.tensor)):
        settings[f"{kind}_TYPE"] = c_type(tensor.dtype)
        settings[f"{kind}_SCALE"] = c_float(tensor.scale)
        settings[f"{kind}_ZERO_POINT"] = f"({tensor.zero_point})"
        settings[f"{kind}_COUNT"] = tensor.size
    if source.tensor.dtype != FLOAT32:
        settings["INPUT_MIN"], settings["INPUT_MAX"] = source.tensor.limits
    if reconstructs:
        settings["REPORTS_ERROR"] = 1
    return settings

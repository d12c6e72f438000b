"""The settings of firmware/mlperf.c, with which MLPerf Tiny's runner can drive a model."""

from nnmcu.emit.library import Library
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, INT8, UINT8, Quant, Tensor
from nnmcu.isa.ctext import c_float, c_type
from nnmcu.settings import suggest

# The data that the runner sends for each benchmark, and the real values that it stands for.
BENCHMARKS = {
    "kws01": Tensor("features", (49, 10), INT8, Quant(0.5847029089927673, 83)),
    "ic01": Tensor("pixels", (32, 32, 3), UINT8),
    "vww01": Tensor("pixels", (96, 96, 3), UINT8, Quant(1 / 255)),
    "ad01": Tensor("spectrogram", (640,), FLOAT32),
}


def mlperf_settings(library: Library, benchmark: str) -> dict[str, object]:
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

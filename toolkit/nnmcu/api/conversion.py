"""What it costs to fill an input that has a scale for each feature.

Firmware cannot fill such an input without the header's function, so the function's cycles and
flash belong to the model's cost. They are found by building and running that function alone.
"""

from dataclasses import dataclass, replace

import numpy as np

from nnmcu.api.model import Model
from nnmcu.boards import Board
from nnmcu.emit.library import Layer, Library
from nnmcu.ir.graph import Port, Tensor
from nnmcu.targets.emulator import estimate_profile
from nnmcu.toolchain import build


@dataclass(frozen=True)
class ConversionCost:
    """The estimated cost of the function that quantises one input."""

    input_name: str
    cycles: int
    flash_bytes: int  # with the software floats that it calls


def converted_inputs(model: Model) -> list[int]:
    """The numbers of the inputs that only the header's function can fill."""
    inputs = zip(model.graph.inputs, model.request.encodings, strict=True)
    return [n for n, (port, chosen) in enumerate(inputs) if port.scales_features and not chosen]


def conversion_costs(model: Model, library: Library, board: Board) -> list[ConversionCost]:
    costs = []
    for n in converted_inputs(model):
        port, samples = library.inputs[n], model.data or model.calibration
        assert samples, "only samples give an input a scale for each feature"
        real = np.resize(samples.inputs[n][0], port.tensor.shape).astype(np.float32)
        image = build(_converter_alone(library, n), board)
        cycles = estimate_profile(image, [real]).cycles
        costs.append(ConversionCost(port.name, cycles, image.model_flash_bytes))
    return costs


def _converter_alone(library: Library, number: int) -> Library:
    """A library whose run only calls that input's function. The linker drops the rest."""
    port, name = library.inputs[number], f"{library.name}_conversion"
    real = Tensor(port.name, port.tensor.shape)
    header = f"""\
#include "{library.name}.h"
#define {name}_input0(arena) ((void *)(arena))
#define {name}_output0(arena) ((void *)((uint8_t *)(arena) + {real.nbytes}))
#define {name}_reset(state) ((void)(state))
#define {name}_run(arena, state, real, raw) {library.name}_quantize_input{number}(real, raw)
"""
    return replace(
        library,
        name=name,
        files=library.files | {f"{name}.h": header},
        inputs=(Port(port.name, real),),
        outputs=(Port(port.name, port.tensor),),
        arena_bytes=-(-(real.nbytes + port.tensor.nbytes) // 8) * 8,
        state_bytes=0,
        layers=(Layer(port.name, "conversion", 0, 0),),
        regions=(),
        probes=(),
        targets=(),
    )

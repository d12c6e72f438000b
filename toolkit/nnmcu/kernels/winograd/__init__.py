"""Convolutions with as few as a quarter of the multiplications. Integer results stay exact.

`isa.winograd` has the arithmetic. `across` applies it along the rows of any window, and `squares`
along both axes of a 3x3 one. Weights are transformed in RAM at run time, so flash does not grow.
"""

from collections.abc import Iterator

from nnmcu.ir.graph import Node
from nnmcu.isa.layer import WeightedLayer
from nnmcu.kernels.geometry import Geometry
from nnmcu.kernels.kernel import Kernel, Setting
from nnmcu.kernels.winograd.across import kernels_across
from nnmcu.kernels.winograd.layer import Layer
from nnmcu.kernels.winograd.squares import kernels_in_squares


def winograd_kernels(node: Node, setting: Setting) -> Iterator[Kernel]:
    weighted, geometry = WeightedLayer(node), Geometry.of(node)
    microkernels = setting.isa.winograd_microkernels(weighted, geometry.depth)
    if microkernels is None or setting.is_band or weighted.op.palette or weighted.op.byte_grid:
        return
    for axes, kernels in ((1, kernels_across), (2, kernels_in_squares)):
        layer = Layer(weighted, geometry, microkernels, setting.isa, axes)
        if layer.suits:
            yield from kernels(layer)

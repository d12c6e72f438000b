"""Integer depthwise convolution on Thumb-2."""

from typing import ClassVar

from nnmcu.ir.graph import INT8, INT16, Array
from nnmcu.isa.armv7m.output import HighWordStage
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import DepthwiseMicrokernel
from nnmcu.isa.plane import RAISED_BITS, Plane, RowWriter, Taps, plane_microkernels

_MOST_LEFT = 7  # an int8 weight that is stored as int16 has room for this shift


class IntegerPlaneWriter(RowWriter):
    """One tap for each MLA. The epilogue's left shift is already in the weights and the inputs."""

    name = "MUL"
    dtype = INT16
    stage: ClassVar[type[HighWordStage]] = HighWordStage

    @classmethod
    def microkernels(
        cls, cpu: Cpu, layer: WeightedLayer, is_band: bool
    ) -> list[DepthwiseMicrokernel]:
        if not layer.is_integer:
            return []
        if layer.input_type == INT8:  # the further sums are shifted, the simpler an epilogue fits
            solved = layer.high_word(_MOST_LEFT + RAISED_BITS)
            if solved and (solved[0].left or 0) >= RAISED_BITS:
                epilogue = Epilogue(cls.stage(solved[0]), solved[1])
                return plane_microkernels(cls, cpu, layer, epilogue, is_band, raised=True)
        plain = cls.stage.epilogue(layer, _MOST_LEFT)
        return plane_microkernels(cls, cpu, layer, plain, is_band) if plain else []

    @classmethod
    def prepare(cls, plane: Plane, weights: Array, epilogue: Epilogue) -> tuple[Array, Epilogue]:
        assert isinstance(epilogue.stage, HighWordStage)
        left = (epilogue.stage.formula.left or 0) - plane.input_shift
        return weights.astype(INT16) << left, epilogue

    def multiply(
        self, total: Register | None, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> Register:
        return self.asm.new("mla", x, w, total) if total else self.asm.new("mul", x, w)

"""Integer depthwise convolution on Thumb-2."""

from typing import ClassVar

from nnmcu.ir.graph import INT16, Array
from nnmcu.isa.armv7m.output import HighWordStage
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.instructions import Register
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import DepthwiseMicrokernel
from nnmcu.isa.plane import RowWriter, Taps, plane_microkernels

_MOST_LEFT = 7  # an int8 weight that is stored as int16 has room for this shift


class IntegerPlaneWriter(RowWriter):
    """One tap for each MLA. The epilogue's left shift is already in the stored weights."""

    name = "MUL"
    dtype = INT16
    stage: ClassVar[type[HighWordStage]] = HighWordStage

    @classmethod
    def microkernels(
        cls, cpu: Cpu, layer: WeightedLayer, is_band: bool
    ) -> list[DepthwiseMicrokernel]:
        epilogue = cls.stage.epilogue(layer, _MOST_LEFT) if layer.is_integer else None
        return plane_microkernels(cls, cpu, layer, epilogue, is_band) if epilogue else []

    @classmethod
    def prepare(cls, weights: Array, epilogue: Epilogue) -> tuple[Array, Epilogue]:
        assert isinstance(epilogue.stage, HighWordStage)
        return weights.astype(INT16) << (epilogue.stage.formula.left or 0), epilogue

    def multiply(
        self, total: Register | None, x: Register, w: Register, taps: Taps, held: tuple[int, ...]
    ) -> Register:
        return self.asm.new("mla", x, w, total) if total else self.asm.new("mul", x, w)

"""ARMv7E-M and ARMv8-M Mainline with the DSP extension: Cortex-M4, M7 and M33."""

from collections.abc import Sequence
from dataclasses import replace

from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, DType
from nnmcu.isa.armv7em.chained import Chained, raising_layout
from nnmcu.isa.armv7em.crossed import Crossed
from nnmcu.isa.armv7em.depthwise import DualDirectWriter, DualPlaneWriter
from nnmcu.isa.armv7em.fourier import DspButterflies
from nnmcu.isa.armv7em.matrix import (
    INTERLEAVE,
    INTERLEAVED,
    Dot,
    Dual,
    DualLong,
    Long,
    Wide,
    suits_packing,
)
from nnmcu.isa.armv7em.nibbles import SparseNibbles, nibble_microkernels
from nnmcu.isa.armv7em.scaled import scaled_microkernels
from nnmcu.isa.armv7em.sliding import SlidingWriter
from nnmcu.isa.armv7em.sparse import SparseLong
from nnmcu.isa.armv7em.sweeps import scalar_sweep_microkernel
from nnmcu.isa.armv7em.winograd import IntegerWinograd
from nnmcu.isa.armv7m import Armv7M
from nnmcu.isa.contraction import Contraction
from nnmcu.isa.direct import direct_microkernels
from nnmcu.isa.fourier import ButterflyArithmetic
from nnmcu.isa.fpu.compact import Bytes
from nnmcu.isa.fpu.contraction import fpu_contraction
from nnmcu.isa.fpu.depthwise import FloatDirectWriter, FloatPlaneWriter
from nnmcu.isa.fpu.fourier import FloatButterflies
from nnmcu.isa.fpu.matrix import IN_PLACE, STAGED, Single, float_microkernels
from nnmcu.isa.fpu.output import float_epilogue
from nnmcu.isa.fpu.sweeps import fpu_sweep_microkernel
from nnmcu.isa.fpu.winograd import FloatWinograd
from nnmcu.isa.layer import INT64, WeightedLayer
from nnmcu.isa.microkernels import (
    DepthwiseMicrokernel,
    InputLayout,
    MatrixMicrokernel,
    PackedReduction,
)
from nnmcu.isa.plane import plane_microkernels
from nnmcu.isa.portable import Requirement
from nnmcu.isa.routine import Routine
from nnmcu.isa.sparse import SparseMicrokernel
from nnmcu.isa.sweeps import Sweep, SweepMicrokernel
from nnmcu.isa.winograd import WinogradMicrokernels

_MOST_IN_16_BITS = 256  # int8 values whose sum an int16 holds
_PACKED_MAX = PackedReduction(
    "uint32_t most = 0x80808080u;",
    ("most = nn_max4(most, nn_load4(p));",),
    ("(int8_t)most", "(int8_t)(most >> 8)", "(int8_t)(most >> 16)", "(int8_t)(most >> 24)"),
)
_PACKED_HALVES_MAX = PackedReduction(
    "uint32_t low = 0x80008000u, high = low;",
    ("low = nn_max2(low, nn_load4(p)), high = nn_max2(high, nn_load4(p + 2));",),
    ("(int16_t)low", "(int16_t)(low >> 16)", "(int16_t)high", "(int16_t)(high >> 16)"),
)
_PACKED_SUM = PackedReduction(
    "uint32_t even = 0, odd = 0;",
    (
        "const uint32_t word = nn_load4(p);",
        "even = nn_add_even(even, word), odd = nn_add_odd(odd, word);",
    ),
    ("(int16_t)even", "(int16_t)odd", "(int16_t)(even >> 16)", "(int16_t)(odd >> 16)"),
)


class Armv7EM(Armv7M):
    """Integer microkernels that work on the two halves of a word, and float ones if there is an
    FPU."""

    plane_writer = DualPlaneWriter
    direct_writer = DualDirectWriter

    @property
    def requirement(self) -> Requirement:
        fpu = (".fpu fpv4-sp-d16",) if self.machine.has_fpu else ()
        condition = "defined(__ARM_FEATURE_DSP) && defined(__thumb2__)"
        return Requirement(condition, "Cortex-M4, M7 or M33", (".arch armv7e-m", *fpu))

    def uses_fpu(self, layer: WeightedLayer) -> bool:
        return self.machine.has_fpu and layer.sum_type == FLOAT32

    def _halves(self, source: DType, depth: int) -> InputLayout:
        """Inputs staged as int16. Whole words of int8 are widened fastest out of order."""
        if source == INT8 and depth % 4 == 0:
            return InputLayout(INT16, 2, move=INTERLEAVE, order=INTERLEAVED)
        return InputLayout(INT16, 2, move=self.staging_move(source, depth))

    def matrix_microkernels(self, layer: WeightedLayer, depth: int) -> Sequence[MatrixMicrokernel]:
        if self.uses_fpu(layer) and layer.op.byte_grid:
            return [Bytes(n, self.cpu) for n in (STAGED, IN_PLACE) if float_epilogue(layer)]
        if self.uses_fpu(layer):
            return float_microkernels(layer, self.cpu)
        layouts = [self._halves(layer.input_type, depth), InputLayout(INT16, 2, in_place=True)]
        if layer.input_type == INT16 and layer.sum_type == INT64 and not layer.op.has_nibbles:
            return [DualLong(each, self.cpu) for each in layouts]
        if not layer.is_integer:
            return []
        if layer.input_type == INT8:
            layouts[1] = InputLayout(INT8, 4, in_place=True, order=INTERLEAVED)
        if layer.op.has_nibbles:
            return nibble_microkernels(layer, layouts, self.cpu)
        packed = suits_packing(layer) and not layer.op.palette  # whose tables hold plain bytes
        found: list[MatrixMicrokernel] = [Dual(each, self.cpu, packed) for each in layouts]
        if layer.input_type == INT8:
            crossing = (replace(each, unit=4, zero_tail=True) for each in layouts)
            found += [Crossed(each, self.cpu, packed) for each in crossing]
        if packed:
            found += [Chained(n, self.cpu) for n in (raising_layout(layer, layouts[0]), layouts[1])]
        if layer.op.channels in (1, 3):
            found += [Dot(replace(each, unit=4), self.cpu) for each in layouts]
        return [*found, *scaled_microkernels(layer, depth, self.cpu)]

    def sparse_microkernel(self, layer: WeightedLayer) -> SparseMicrokernel | None:
        return (SparseNibbles if layer.op.has_nibbles else SparseLong).offer(layer, self.cpu)

    def product_microkernel(self, operand: DType, total: DType) -> MatrixMicrokernel:
        if operand == INT16:
            return (Wide if total == INT32 else Long)(InputLayout(INT16, 2), self.cpu)
        if operand == FLOAT32 and self.machine.has_fpu:
            return Single(STAGED, self.cpu)
        return super().product_microkernel(operand, total)

    def contraction_routine(self, nest: Contraction) -> Routine:
        if self.machine.has_fpu:
            return fpu_contraction(nest, self.cpu)
        return super().contraction_routine(nest)

    def direct_depthwise(self, layer: WeightedLayer) -> list[DepthwiseMicrokernel]:
        if self.uses_fpu(layer):
            return direct_microkernels(FloatDirectWriter, self.cpu, layer, float_epilogue(layer))
        return super().direct_depthwise(layer)

    def plane_depthwise(self, layer: WeightedLayer, is_band: bool) -> list[DepthwiseMicrokernel]:
        if self.uses_fpu(layer) and (epilogue := float_epilogue(layer)):
            return plane_microkernels(FloatPlaneWriter, self.cpu, layer, epilogue, is_band)
        sliding = SlidingWriter.microkernels(self.cpu, layer, is_band)
        if sliding and self.cpu.is_draft:
            return sliding
        return [*super().plane_depthwise(layer, is_band), *sliding]

    def winograd_microkernels(
        self, layer: WeightedLayer, depth: int
    ) -> WinogradMicrokernels | None:
        if self.uses_fpu(layer) and layer.op.weights.dtype == FLOAT32:
            return FloatWinograd(Single(STAGED, self.cpu))
        if layer.input_type == INT8 and depth % 2 == 0:
            return IntegerWinograd(Wide(self._halves(INT8, depth), self.cpu))
        return None

    def butterfly_arithmetic(self, is_float: bool) -> ButterflyArithmetic | None:
        if is_float:
            return FloatButterflies() if self.machine.has_fpu else None
        return DspButterflies()

    def sweep_microkernel(self, sweep: Sweep) -> SweepMicrokernel | None:
        if self.machine.has_fpu and (floats := fpu_sweep_microkernel(sweep, self.cpu)):
            return floats
        return scalar_sweep_microkernel(sweep, self.cpu)

    def packed_reduction(self, kind: str, dtype: DType, most_taps: int) -> PackedReduction | None:
        if dtype == INT8 and kind == "max":
            return _PACKED_MAX
        if dtype == INT16 and kind == "max":
            return _PACKED_HALVES_MAX
        if dtype == INT8 and kind == "sum" and most_taps <= _MOST_IN_16_BITS:
            return _PACKED_SUM
        return None

"""ARMv8.1-M with the M-profile vector extension, Helium: Cortex-M55 and M85."""

from collections.abc import Sequence
from dataclasses import replace

from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, DType
from nnmcu.isa.armv7em import Armv7EM
from nnmcu.isa.contraction import Contraction
from nnmcu.isa.fpu.winograd import FloatWinograd
from nnmcu.isa.helium.compact import ByteFloats, DotNibbleHalves, DotNibbles
from nnmcu.isa.helium.contraction import vector_contraction
from nnmcu.isa.helium.depthwise import vector_depthwise
from nnmcu.isa.helium.halves import HalfStagingRoutines, Halves
from nnmcu.isa.helium.matrix import LANES, DotBytes, DotHalves, DotLong, FloatDots, Floats
from nnmcu.isa.helium.staging import PATCHES, ROWS
from nnmcu.isa.helium.sweeps import sweep_microkernel
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import (
    DepthwiseMicrokernel,
    HalfInputs,
    InputLayout,
    MatrixMicrokernel,
)
from nnmcu.isa.portable import Requirement
from nnmcu.isa.routine import Routine
from nnmcu.isa.sweeps import Sweep, SweepMicrokernel
from nnmcu.isa.winograd import WinogradMicrokernels

_FLOATS = InputLayout(FLOAT32, move=ROWS)
_SMALL_PLANE_BYTES = 1024


class Helium(Armv7EM):
    """Microkernels on 128-bit vectors. For what they do not cover, the DSP extension's remain."""

    has_vectors = True

    @property
    def requirement(self) -> Requirement:
        # Bit 0 of the macro stands for integer vectors, and bit 1 for floats.
        bits, extension = (3, "mve.fp") if self.machine.has_fpu else (1, "mve")
        for_gnu = ".arch armv8.1-m.main", ".arch_extension dsp", f".arch_extension {extension}"
        return Requirement(
            f"defined(__ARM_FEATURE_MVE) && (__ARM_FEATURE_MVE & {bits}) == {bits}",
            "Cortex-M55 or M85, with Helium on (-mfloat-abi=soft turns it off)",
            ("#ifdef __clang__", ".thumb", ".cpu cortex-m55", "#else", *for_gnu, "#endif"),
        )

    @property
    def half_inputs(self) -> HalfInputs | None:
        return HalfStagingRoutines(self.cpu) if self.machine.has_fpu else None

    def matrix_microkernels(self, layer: WeightedLayer, depth: int) -> Sequence[MatrixMicrokernel]:
        if layer.op.sums_in_halves:
            return [Halves.of(layer, self.cpu)]
        if self.uses_fpu(layer):
            halves, in_place = layer.op.weights.itemsize == 2, InputLayout(FLOAT32, in_place=True)
            if layer.op.channels < LANES and depth % LANES == 0 and not halves:
                dense = (replace(each, unit=LANES) for each in (_FLOATS, in_place))
                return [FloatDots(each, self.cpu) for each in dense]
            floats = ByteFloats if layer.op.byte_grid else Floats
            return [floats(each, self.cpu, halves) for each in (_FLOATS, in_place)]
        if layer.input_type == INT8 and layer.sum_type == INT32:
            kind = DotBytes
        elif layer.input_type == INT16 and (layer.is_integer or not layer.op.has_nibbles):
            kind = DotHalves if layer.sum_type == INT32 else DotLong
        else:
            return super().matrix_microkernels(layer, depth)
        staged = InputLayout(layer.input_type, kind.depth, move=ROWS)
        layouts = staged, replace(staged, patch_move=PATCHES), replace(staged, in_place=True)
        if layer.op.has_nibbles:
            nibbles = DotNibbles if kind is DotBytes else DotNibbleHalves
            return [nibbles.of(layer, each, self.cpu) for each in layouts]
        return [kind(each, self.cpu) for each in layouts]

    def sparse_microkernel(self, layer: WeightedLayer) -> None:
        return None

    def product_microkernel(self, operand: DType, total: DType) -> MatrixMicrokernel:
        if operand == INT16:
            kind = DotHalves if total == INT32 else DotLong
            return kind(InputLayout(INT16, kind.depth), self.cpu, wide_weights=True)
        if operand == FLOAT32 and self.machine.has_fpu:
            return Floats(_FLOATS, self.cpu)
        return super().product_microkernel(operand, total)

    def contraction_routine(self, nest: Contraction) -> Routine:
        scalar = super().contraction_routine(nest)
        vector = vector_contraction(nest, self.cpu) if self.machine.has_fpu else None
        return vector if vector and vector.cycles(1) < scalar.cycles(1) else scalar

    def depthwise_microkernels(
        self, layer: WeightedLayer, is_band: bool
    ) -> Sequence[DepthwiseMicrokernel]:
        """One channel at a time is slower, but its plane is smaller."""
        has_unit = self.uses_fpu(layer) or layer.sum_type != FLOAT32
        vector = vector_depthwise(layer, self.cpu) if has_unit else None
        if vector and (is_band or vector.plane_bytes <= _SMALL_PLANE_BYTES):
            return [vector]
        scalar = super().depthwise_microkernels(layer, is_band)
        return [vector, *scalar] if vector else scalar

    def sweep_microkernel(self, sweep: Sweep) -> SweepMicrokernel | None:
        vector = sweep_microkernel(sweep, self.cpu, self.machine.has_fpu)
        return vector or super().sweep_microkernel(sweep)

    def winograd_microkernels(
        self, layer: WeightedLayer, depth: int
    ) -> WinogradMicrokernels | None:
        """For integers, sixteen plain products at a time are faster than any that it saves."""
        if self.uses_fpu(layer) and layer.op.weights.dtype == FLOAT32:
            return FloatWinograd(Floats(_FLOATS, self.cpu))
        return None

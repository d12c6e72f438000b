"""ARMv6-M: Cortex-M0 and M0+. Thumb-1 has eight registers that compute, a 32-bit multiply, and
no unaligned accesses."""

from collections.abc import Sequence

from nnmcu.ir.graph import INT8, INT32, DType
from nnmcu.isa.armv6m.depthwise import Thumb1DirectWriter, UnsignedPlaneWriter
from nnmcu.isa.armv6m.matrix import Paired, Plain, suits_pairs
from nnmcu.isa.armv6m.nibbles import PairedNibbles, PlainNibbles
from nnmcu.isa.armv6m.output import SplitEpilogue, split_epilogue
from nnmcu.isa.armv6m.sparse import SparseHalves
from nnmcu.isa.copies import HALF, WIDEN, WORD, Move
from nnmcu.isa.direct import direct_microkernels
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import DepthwiseMicrokernel, InputLayout, MatrixMicrokernel
from nnmcu.isa.plane import plane_microkernels
from nnmcu.isa.portable import InstructionSet, Requirement
from nnmcu.isa.sparse import LIST, SparseMicrokernel


class Armv6M(InstructionSet):
    """Integer microkernels made of MULS, with the epilogue in a routine of its own."""

    thumb2 = False
    paired: type[Paired] = Paired
    plain: type[Plain] = Plain
    paired_nibbles: type[Paired] = PairedNibbles
    plain_nibbles: type[Plain] = PlainNibbles
    sparse: type[SparseHalves] = SparseHalves

    @property
    def requirement(self) -> Requirement:
        return Requirement("defined(__thumb__)", "Cortex-M", (".arch armv6-m",))

    def staging_move(self, source: DType, depth: int) -> Move | None:
        """What stages inputs in their own order, with 8-bit ones widened."""
        if source.kind == "u":
            return None
        if source.itemsize == 2 and not (depth % 2 == 0 and self.unaligned_access):
            return HALF
        return WIDEN if source.itemsize == 1 else WORD

    def fallback_layout(self, source: DType, staged: DType, depth: int) -> InputLayout:
        return InputLayout(staged, move=self.staging_move(source, depth))

    def matrix_microkernels(self, layer: WeightedLayer, depth: int) -> Sequence[MatrixMicrokernel]:
        if not layer.is_integer:
            return []
        paired = self.paired_nibbles if layer.op.has_nibbles else self.paired
        kind = self.plain_nibbles if layer.op.has_nibbles else self.plain
        plain = kind.staged(self.staging_move(layer.input_type, depth), self.cpu)
        return [paired.staged(depth, self.cpu), plain] if suits_pairs(layer) else [plain]

    def sparse_microkernel(self, layer: WeightedLayer) -> SparseMicrokernel | None:
        suits = layer.sum_type == INT32 and not layer.op.has_nibbles
        return self.sparse(LIST, self.cpu) if suits else None

    def separate_epilogue(self, layer: WeightedLayer) -> SplitEpilogue | None:
        return split_epilogue(layer, self.cpu)

    def depthwise_microkernels(
        self, layer: WeightedLayer, is_band: bool
    ) -> Sequence[DepthwiseMicrokernel]:
        """For a single output pixel, a plane is never worth its copy."""
        direct = [] if is_band else self.direct_depthwise(layer)
        if direct and layer.node.output.shape[1:3] == (1, 1):
            return direct
        return direct + self.plane_depthwise(layer, is_band)

    def direct_depthwise(self, layer: WeightedLayer) -> list[DepthwiseMicrokernel]:
        epilogue = self._fused_epilogue(layer) if layer.is_integer else None
        return direct_microkernels(Thumb1DirectWriter, self.cpu, layer, epilogue)

    def plane_depthwise(self, layer: WeightedLayer, is_band: bool) -> list[DepthwiseMicrokernel]:
        if layer.input_type != INT8 or not (epilogue := self._fused_epilogue(layer)):
            return []
        return plane_microkernels(UnsignedPlaneWriter, self.cpu, layer, epilogue, is_band)

    def _fused_epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        split = split_epilogue(layer, self.cpu)
        return Epilogue(split.stage, split.constants) if split else None

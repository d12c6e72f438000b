"""ARMv7-M: Cortex-M3. Thumb-2 adds long multiplies, saturation and unaligned accesses."""

from dataclasses import dataclass

from nnmcu.isa.armv6m import Armv6M
from nnmcu.isa.armv6m.matrix import Paired, Plain
from nnmcu.isa.armv6m.nibbles import PairedNibbles, PlainNibbles
from nnmcu.isa.armv6m.sparse import SparseHalves
from nnmcu.isa.armv7m.depthwise import IntegerPlaneWriter
from nnmcu.isa.armv7m.output import HighWordStage
from nnmcu.isa.copies import WORD
from nnmcu.isa.direct import DirectWriter, direct_microkernels
from nnmcu.isa.layer import Epilogue, WeightedLayer
from nnmcu.isa.microkernels import DepthwiseMicrokernel, MatrixMicrokernel
from nnmcu.isa.portable import Requirement


@dataclass(frozen=True)
class _Finishing(MatrixMicrokernel):
    """With 14 registers, a tile can finish its own sums."""

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        return HighWordStage.epilogue(layer)


@dataclass(frozen=True)
class _Paired(_Finishing, Paired):
    """Paired products, and then the epilogue."""


@dataclass(frozen=True)
class _Plain(_Finishing, Plain):
    """Plain products, and then the epilogue."""


@dataclass(frozen=True)
class _PairedNibbles(_Finishing, PairedNibbles):
    """Paired products of 4-bit weights, and then the epilogue."""


@dataclass(frozen=True)
class _PlainNibbles(_Finishing, PlainNibbles):
    """Plain products of 4-bit weights, and then the epilogue."""


@dataclass(frozen=True)
class _Sparse(_Finishing, SparseHalves):
    """The products of the inputs that are not zero, and then the epilogue."""


class Armv7M(Armv6M):
    """ARMv6-M's ways to multiply, in Thumb-2 and with their epilogues fused."""

    thumb2 = True
    unaligned_access = True
    word_move = WORD
    paired = _Paired
    plain = _Plain
    paired_nibbles = _PairedNibbles
    plain_nibbles = _PlainNibbles
    sparse = _Sparse
    plane_writer: type[IntegerPlaneWriter] = IntegerPlaneWriter
    direct_writer: type[DirectWriter] = DirectWriter

    @property
    def requirement(self) -> Requirement:
        return Requirement("defined(__thumb2__)", "Cortex-M3 or above", (".arch armv7-m",))

    def separate_epilogue(self, layer: WeightedLayer) -> None:
        return None

    def direct_depthwise(self, layer: WeightedLayer) -> list[DepthwiseMicrokernel]:
        epilogue = self.plane_writer.stage.epilogue(layer) if layer.is_integer else None
        return direct_microkernels(self.direct_writer, self.cpu, layer, epilogue)

    def plane_depthwise(self, layer: WeightedLayer, is_band: bool) -> list[DepthwiseMicrokernel]:
        return self.plane_writer.microkernels(self.cpu, layer, is_band)

"""Plain C: the instruction set that every core has, and the base of all the others."""

from collections.abc import Sequence
from dataclasses import dataclass

from nnmcu.ir.graph import DType
from nnmcu.isa.contraction import Contraction, contraction_in_c
from nnmcu.isa.copies import Move
from nnmcu.isa.cpu import Cpu
from nnmcu.isa.fourier import ButterflyArithmetic
from nnmcu.isa.layer import WeightedLayer
from nnmcu.isa.microkernels import (
    DepthwiseMicrokernel,
    HalfInputs,
    InputLayout,
    MatrixMicrokernel,
    PackedReduction,
    SeparateEpilogue,
)
from nnmcu.isa.portable.matrix import PortableMicrokernel
from nnmcu.isa.routine import Routine
from nnmcu.isa.sparse import SparseMicrokernel
from nnmcu.isa.sweeps import Sweep, SweepMicrokernel
from nnmcu.isa.timing import Timing
from nnmcu.isa.winograd import WinogradMicrokernels
from nnmcu.machine import Machine


@dataclass(frozen=True)
class Requirement:
    """What a build must be for, to take an instruction set's code."""

    condition: str  # for the C preprocessor
    cores: str  # for the message if that is false
    directives: tuple[str, ...]  # that let the assembler take the code without any flags


class InstructionSet:
    """Offers the microkernels for one machine. Nothing outside `isa` asks which one it is.

    A subclass overrides what it can do faster. Wherever it offers nothing, the loop nests in
    `kernels` fall back on portable C.
    """

    thumb2 = True
    unaligned_access = False  # its code may load and store words at any address
    has_vectors = False  # for its sweeps, and for `nn_copy` at any alignment
    word_move: Move | None = None  # the fastest step of a plain copy between aligned buffers

    def __init__(self, machine: Machine, timing: Timing) -> None:
        self.machine = machine
        # On Thumb-1, no check can tell that the user's build has -ffixed-r9.
        reserves_r9 = machine.reserves_r9 or not self.thumb2
        self.cpu = Cpu(timing, self.thumb2, reserves_r9, machine.is_draft)

    @property
    def requirement(self) -> Requirement | None:
        return None

    @property
    def half_inputs(self) -> HalfInputs | None:
        """None if it has no microkernel for a layer that sums in halves."""
        return None

    def matrix_microkernels(self, layer: WeightedLayer, depth: int) -> Sequence[MatrixMicrokernel]:
        """For a convolution or a dense layer whose input pixels have `depth` adjacent values."""
        return []

    def sparse_microkernel(self, layer: WeightedLayer) -> SparseMicrokernel | None:
        """For a dense layer with one row of unsigned bytes, in the list of `isa.sparse`."""
        return None

    def fallback_layout(self, source: DType, staged: DType, depth: int) -> InputLayout:
        """How inputs are staged as `staged` for the matrix microkernel in C."""
        return InputLayout(staged)

    def product_microkernel(self, operand: DType, total: DType) -> MatrixMicrokernel:
        """For two operands that the nest packs at run time, with sums of the type `total`."""
        return PortableMicrokernel(InputLayout(operand), operand, total)

    def contraction_routine(self, nest: Contraction) -> Routine:
        """For float operands that both lie in RAM as they are, as those of training do."""
        return contraction_in_c(nest)

    def depthwise_microkernels(
        self, layer: WeightedLayer, is_band: bool
    ) -> Sequence[DepthwiseMicrokernel]:
        """The bands of one layer must all get microkernels with the same constants."""
        return []

    def winograd_microkernels(
        self, layer: WeightedLayer, depth: int
    ) -> WinogradMicrokernels | None:
        return None

    def butterfly_arithmetic(self, is_float: bool) -> ButterflyArithmetic | None:
        """For the passes of an FFT."""
        return None

    def sweep_microkernel(self, sweep: Sweep) -> SweepMicrokernel | None:
        """For an elementwise chain, a pooling layer, a reduction or a pass along a row."""
        return None

    def separate_epilogue(self, layer: WeightedLayer) -> SeparateEpilogue | None:
        return None

    def packed_reduction(self, kind: str, dtype: DType, most_taps: int) -> PackedReduction | None:
        """For a "max", "min", "sum" or "prod" over up to `most_taps` values of each channel."""
        return None

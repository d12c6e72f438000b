"""What an instruction set offers the loop nests in `kernels`: microkernels, with descriptors.

A microkernel owns its whole reduction loop. Its descriptor tells the nest all that it must know:
the tiles that it can compute, how it wants inputs laid out and weights packed, and its epilogue.
"""

from __future__ import annotations

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Protocol

import numpy as np

from nnmcu.ir.graph import Array, DType
from nnmcu.isa.copies import CopyLoop, Move
from nnmcu.isa.layer import Epilogue, OutputStage, WeightedLayer
from nnmcu.isa.requantize import Constants
from nnmcu.isa.routine import Routine, Signature

TileShapes = tuple[tuple[int, int], ...]  # each as pixels and channels
ReductionLoop = tuple[int, int]  # a count, and the bytes of input from each pass to the next


@dataclass(frozen=True)
class InputLayout:
    """How a matrix microkernel wants its inputs. Unless they stay in place, they are staged: a
    band of rows is copied to scratch, with its padding."""

    dtype: DType
    unit: int = 1  # the values that the microkernel reads at once
    in_place: bool = False
    move: Move | None = None  # one step of staging; without it, staging is a loop in C
    patch_move: Move | None = None  # if each output's inputs are then gathered into one run
    order: tuple[int, ...] = (0,)  # in which the microkernel meets each few adjacent values
    shift: int = 0  # the bits by which the move shifts each value left
    word_aligned: bool = False  # every unit must start on a word
    zero_tail: bool = False  # what it reads past the last input must not change during a call
    # Whether a word holds two values as a + b * 2**16, and if so what brings them to that.
    pairs: Literal["no", "by the move", "after the move"] = "no"


@dataclass(frozen=True)
class TileLoop:
    """A loop over tiles, with the bytes by which each pointer moves."""

    count: int | None  # None: given at run time
    x: int = 0
    out: int = 0
    weights: int = 0
    constants: int = 0


@dataclass(frozen=True)
class ConstantLayout:
    """Where an epilogue's constants lie, for each `block` of channels: first those that the block
    shares, then each channel's own. A vector epilogue reads those of `lanes` channels at once."""

    shared: tuple[str, ...] = ()
    own: tuple[str, ...] = ()
    block: int = 1
    lanes: int = 1

    @staticmethod
    def of(constants: Constants, block: int, lanes: int = 1) -> ConstantLayout:
        def is_shared(values: Array) -> bool:
            return np.array_equal(values, values[np.arange(len(values)) // block * block])

        shared = tuple(name for name, values in constants.items() if is_shared(values))
        return ConstantLayout(shared, tuple(n for n in constants if n not in shared), block, lanes)

    def offset(self, name: str, channel: int) -> int:
        within = channel % self.block
        start, lane = self.nbytes(channel - within), within % self.lanes
        if name in self.shared:
            return start + 4 * self.shared.index(name)
        earlier = len(self.shared) + (within - lane) * len(self.own)
        return start + 4 * (earlier + self.own.index(name) * self.lanes + lane)

    def nbytes(self, channels: int) -> int:
        blocks, padded = -(-channels // self.block), channels + -channels % self.lanes
        return 4 * (blocks * len(self.shared) + padded * len(self.own))

    def pack(self, constants: Constants, group: range) -> list[int]:
        words = [0] * (self.nbytes(len(group)) // 4)
        for name, values in constants.items():
            for channel, value in enumerate(values[group.start : group.stop].tolist()):
                words[self.offset(name, channel) // 4] = value
        return words


@dataclass(frozen=True)
class Tile:
    """A few pixels by a few channels, whose sums stay in registers while the inputs go by, and
    the loops that repeat it. Without an output stage, the raw sums are stored."""

    pixels: int
    channels: int
    reduction: tuple[ReductionLoop, ...]  # over a pixel's units of input; the last is dense
    x_pixel_stride: int  # the bytes from one of its pixels to the next
    out_pixel_stride: int
    loops: tuple[TileLoop, ...]
    stage: OutputStage | None = None
    constants: ConstantLayout = ConstantLayout()
    streams_weights: bool = False  # each is read once, from a memory that makes the core wait

    @property
    def units(self) -> int:
        return math.prod(count for count, _ in self.reduction)

    def signature(self, technique: str) -> Signature:
        size, end = f"{self.pixels}x{self.channels}", "outputs" if self.stage else "sums"
        return Signature(
            f"{re.sub('[ -]', '_', technique.lower())}_tile_{size}",
            f"Multiplies inputs by weights ({technique}), and stores the {end} of {size} tiles.",
            ("const void *x", "const void *weights", "void *out", "const void *constants"),
        )


@dataclass(frozen=True)
class UnitCost:
    """What a tile spends on one unit of its inputs."""

    cycles: float
    code_bytes: float


@dataclass(frozen=True)
class MatrixMicrokernel:
    """One way to multiply inputs by a matrix, for convolutions, dense layers and matrix products.

    Weights are stored group by group, where a group is a tile's channels. Within one they lie in
    the order of the reduction's steps, each of which takes `depth` inputs.
    """

    layout: InputLayout

    name: ClassVar[str]
    shapes: ClassVar[TileShapes]  # the tiles to try; a last group may have fewer channels
    depth: ClassVar[int] = 1
    channel_multiple: ClassVar[int] = 1  # a group's weights are padded to this many channels
    loop_cycles: ClassVar[int] = 8  # roughly, what each pass of a loop over units wastes
    one_pixel_only: ClassVar[bool] = False  # it serves only a dense layer with one row of inputs

    @property
    def title(self) -> str:
        """What reports call it."""
        return self.name

    @property
    def unpack(self) -> Move | None:
        """If it can read its weights only once this has brought them to RAM."""
        return None

    @property
    def weight_bytes(self) -> int:
        """Of each weight, as the tile reads it."""
        return 1

    def constant_layout(self, constants: Constants, channels: int) -> ConstantLayout:
        """For tiles of this many channels."""
        return ConstantLayout.of(constants, channels)

    def pack(self, weights: Array) -> Array:
        """A group's weights as they are stored, from an array [steps, channels, depth]."""
        return weights

    def packing(self, channels: int) -> Hashable:
        """Equal for two microkernels that store a layer of this many channels in the same bytes."""
        return replace(self, layout=replace(self.layout, move=None, shift=0))

    def group_bytes(self, tile: Tile) -> int:
        """Of a group's weights, as the tile reads them."""
        return tile.units * self.unit_bytes(tile.channels)

    def unit_bytes(self, channels: int) -> int:
        """Of the weights for one unit of inputs."""
        padded = channels + -channels % self.channel_multiple
        return padded * self.layout.unit * self.weight_bytes

    def epilogue(self, layer: WeightedLayer) -> Epilogue | None:
        """One that its tiles can end with. Without it, the nest finishes their raw sums."""
        return None

    def unit_cost(self, pixels: int, channels: int) -> UnitCost | None:
        """None if the core lacks the registers for such a tile."""
        raise NotImplementedError

    def overhead_cycles(self, pixels: int, channels: int, units: int) -> tuple[float, float]:
        """Roughly, beyond the units and the epilogue: for each tile, and for each routine."""
        return 16 if pixels * channels > 4 else 7, 150

    def routine(self, tile: Tile, most_units: int, code_bytes: int) -> Routine | None:
        """Unrolled up to `most_units`, as far as its loop fits `code_bytes`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class DepthwiseMicrokernel:
    """A routine for one whole depthwise layer: `(input, plane, out, constants, count)`.

    It copies a few channels at a time to `plane`, a scratch whose border the nest has filled with
    `padding`, and writes their outputs only after that. So the output may replace the input.
    """

    name: str
    routine: Routine
    count: int
    constants: Array  # the weights too
    plane_bytes: int
    padding: np.generic
    overread_bytes: int = 0
    fills_plane: bool = False  # it needs `padding` everywhere at first, even with no border


POWERS_BYTES = 8  # before a band of halves. Its tiles multiply their sums by the first float there.


class HalfInputs(Protocol):
    """The routines that stage floats for a layer that sums in halves."""

    def peak(self, values: int) -> Routine:
        """`(source, largest, 1)`: the largest magnitude among at least four floats."""

    def narrow(self, loops: tuple[CopyLoop, ...]) -> Routine:
        """`(source, target, power, count)`: a copy that multiplies floats, and rounds them."""


class SeparateEpilogue(Protocol):
    """Finishes stored sums, for a core whose tiles have no registers left for that."""

    @property
    def constants(self) -> Constants: ...

    def routine(self, sum_stride: int, out_stride: int) -> Routine:
        """`(sums, out, constants, pixels)` for one channel, with these bytes between pixels."""

    def in_c(self, biased: str) -> str:
        """The same as an expression, of constants that are in variables of their own names."""


@dataclass(frozen=True)
class PackedReduction:
    """C that combines the values of four adjacent channels, at `p`, in the lanes of a word."""

    declaration: str
    updates: tuple[str, ...]
    totals: tuple[str, ...]  # an expression for each channel

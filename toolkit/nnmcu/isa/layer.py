"""A layer with weights, as an instruction set sees it, and the epilogue that it offers for one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from nnmcu.ir.fixed import INT32_MAX
from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, Array, DType, Node
from nnmcu.isa.assembler import Assembler
from nnmcu.isa.instructions import Register
from nnmcu.isa.requantize import Constants, HighWord, Requantization, solve_high_word
from nnmcu.ops import Weighted

INT64: DType = np.dtype(np.int64)
Fetch = Callable[[str], Register]  # gives one of a channel's constants, by its name


@dataclass(frozen=True, eq=False)
class WeightedLayer:
    """A convolution, depthwise convolution or dense layer.

    Kernels multiply raw inputs and pad with the zero point, which the bias then takes away.
    """

    node: Node

    @property
    def op(self) -> Weighted:
        assert isinstance(self.node.op, Weighted)
        return self.node.op

    @property
    def stored_weights(self) -> Array:
        """As a matrix. For float weights on a grid they are its steps, and sums need its scale."""
        grid = self.op.byte_grid
        return grid.steps.reshape(self.op.channels, -1) if grid else self.op.matrix

    @property
    def input_type(self) -> DType:
        return self.node.inputs[0].dtype

    @property
    def output_type(self) -> DType:
        return self.node.output.dtype

    @functools.cached_property
    def requantization(self) -> Requantization:
        """Of an integer layer."""
        assert self.op.scaling
        source, output = self.node.inputs[0], self.node.output
        weights = self.op.matrix.astype(np.int64)
        bias = self.op.bias - source.zero_point * weights.sum(1)
        positive, negative = weights.clip(min=0).sum(1), weights.clip(max=0).sum(1)
        least, most = source.limits
        return Requantization(
            bias,
            self.op.scaling.rescale.per_channel(self.op.channels),
            output.zero_point,
            self.op.raw_clamp(output),
            bias + positive * least + negative * most,
            bias + positive * most + negative * least,
        )

    @functools.cached_property
    def sum_type(self) -> DType:
        """The narrowest in which no input can make a sum overflow."""
        if self.op.scaling is None:
            return FLOAT32
        wanted = self.requantization
        ends = [wanted.low, wanted.high, wanted.low - wanted.bias, wanted.high - wanted.bias]
        return INT32 if np.abs([*ends, wanted.bias]).max() <= INT32_MAX else INT64

    @property
    def is_integer(self) -> bool:
        """Whether its inputs are signed integers and its sums fit a word, as tuned kernels need."""
        return self.sum_type == INT32 and self.input_type.kind == "i"

    def high_word(self, most_left: int = 31) -> tuple[HighWord, Constants] | None:
        """Its requantisation by one long multiply, for a kernel that can shift sums this far."""
        if self.sum_type != INT32 or self.output_type not in (INT8, INT16):
            return None
        return _high_word(self.node, most_left)


@functools.lru_cache(maxsize=256)  # each kind of kernel asks, and again for each board
def _high_word(node: Node, most_left: int) -> tuple[HighWord, Constants] | None:
    bits = 8 * node.output.dtype.itemsize
    return solve_high_word(WeightedLayer(node).requantization, bits, most_left)


class OutputStage(Protocol):
    """The instructions that turn a channel's sums into outputs. It is frozen, and so hashable."""

    def __hash__(self) -> int: ...

    @property
    def load(self) -> str:
        """The mnemonic that loads one of its constants."""

    @property
    def store(self) -> str:
        """The mnemonic that stores an output."""

    @property
    def output_bytes(self) -> int: ...

    def bias(
        self, asm: Assembler, fetch: Fetch, sums: Sequence[Register], raised: int
    ) -> list[Register]:
        """The first step, for sums that lie `raised` bits up in their words."""

    def finish(self, asm: Assembler, fetch: Fetch, sums: Sequence[Register]) -> list[Register]:
        """The rest, from the biased sums."""


@dataclass(frozen=True, eq=False)
class Epilogue:
    """Bias, rescaling and clamp for one layer: the code, and each channel's 32-bit constants."""

    stage: OutputStage
    constants: Constants

    def with_scale(self, layer: WeightedLayer, factor: float = 1.0) -> Epilogue:
        """With one more constant: the scale of the layer's `byte_grid`, times `factor`."""
        assert layer.op.byte_grid
        scale = (layer.op.byte_grid.scale * factor).view(INT32)
        return replace(self, constants=self.constants | {"scale": scale})

    @property
    def by_channel(self) -> Array:
        """The constants with a row for each channel, in the order of their names."""
        return np.column_stack(list(self.constants.values())).astype(INT32)

"""Layers with constant weights: convolution, depthwise convolution and dense."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import Array, Node, Shape, Tensor
from nnmcu.ops.clamp import Clamped
from nnmcu.ops.compact import ByteGrid, byte_grid, fits_nibbles
from nnmcu.ops.half_sums import HalfSums
from nnmcu.ops.palettes import Palette, smallest_palette
from nnmcu.ops.window import Window


def learned_parts(has_bias: bool) -> tuple[str, ...]:
    return ("weights", "bias") if has_bias else ("weights",)


@dataclass(frozen=True, eq=False)
class Scaling:
    """What integer weights and biases stand for. Arrays have one entry per output channel."""

    input_scale: float
    weight_scale: Array
    rescale: Rescale  # from the accumulator to the output's steps


@dataclass(frozen=True, eq=False)
class Phases:
    """How a transposed convolution's parameters lie in the plain one that stands for it."""

    is_tap: Array  # for each weight; the others are zeros that fill its window
    channels: tuple[int, ...]  # for each output channel, the one whose bias it repeats


@dataclass(frozen=True, eq=False, kw_only=True)
class Weighted(Clamped):
    """Weights are float32, float16 or, with `scaling`, int8. Output channels come first."""

    weights: Array
    bias: Array  # float32, or int64 with `scaling`
    scaling: Scaling | None = None
    is_palettised: bool = False  # its file holds indices into tables, which trade speed for flash
    sums_in_halves: bool = False  # as `ops.half_sums` describes, and not in float32
    # What training needs to know of a graph that no pass has changed. A cumulative sum has no
    # parameters, and attention's queries are scaled by a factor that is none.
    learned: tuple[str, ...] = ("weights", "bias")
    folded_gain: float = 1.0
    phases: Phases | None = None

    @property
    def channels(self) -> int:
        return len(self.weights)

    @property
    def matrix(self) -> Array:
        """The weights, with one row for each output channel."""
        return self.weights.reshape(self.channels, -1)

    def arguments(self, weights: Array) -> dict[str, Any]:
        """With which another kind of layer is made from this one, and from these weights."""
        return {each.name: getattr(self, each.name) for each in fields(self)} | {"weights": weights}

    @functools.cached_property
    def half_sums(self) -> HalfSums:
        return HalfSums.of(self.weights)

    @functools.cached_property
    def byte_grid(self) -> ByteGrid | None:
        """The int8 steps in which flash holds float weights, if they lie on any."""
        return None if isinstance(self, Depthwise) else byte_grid(self.weights)

    @functools.cached_property
    def palette(self) -> Palette | None:
        """The tables through which flash holds its weights, if that is asked for and is smaller."""
        if not self.is_palettised or isinstance(self, Depthwise):
            return None
        plain_bytes = self.weights.size // (2 if fits_nibbles(self.weights) else 1)
        return smallest_palette(self.matrix, plain_bytes)

    @property
    def has_nibbles(self) -> bool:
        """Whether flash holds its integer weights in 4 bits."""
        return fits_nibbles(self.weights) and not (self.palette or isinstance(self, Depthwise))

    @property
    def stored_bytes(self) -> int:
        """The least that its weights take in flash."""
        if self.palette:
            return self.palette.nbytes
        if self.has_nibbles:
            return self.weights.size // 2
        return self.weights.size if self.byte_grid else self.weights.nbytes

    def products(self, values: Array, matrix: Array) -> Array:
        """The sums of products with `matrix`, which stands in for the op's own."""
        patches = self.patches(values)
        flat = patches.reshape(-1, patches.shape[-1]) @ matrix.T
        return np.asarray(flat.reshape(*patches.shape[:-1], -1))

    def patches(self, values: Array) -> Array:
        """For each output position, the inputs that a row of `matrix` multiplies."""
        raise NotImplementedError

    def select(self, channels: Any) -> Self:
        """The same layer with only the output channels that this index picks."""
        scaling = self.scaling and replace(
            self.scaling,
            weight_scale=self.scaling.weight_scale[channels],
            rescale=self.scaling.rescale[channels],
        )
        return replace(
            self, weights=self.weights[channels], bias=self.bias[channels], scaling=scaling
        )

    def dequantized(self) -> Self:
        if self.scaling is None:
            return self
        scale = self.scaling.weight_scale.astype(np.float64)
        weights = (self.matrix * scale[:, None]).reshape(self.weights.shape).astype(np.float32)
        bias = (self.bias * scale * self.scaling.input_scale).astype(np.float32)
        return replace(self, weights=weights, bias=bias, scaling=None)

    def real(self, *values: Array) -> Array:
        if self.sums_in_halves:
            patches, powers = self.patches(values[0]), self.half_sums.powers(values[0])
            return self.clamped(self.half_sums.outputs(patches, powers, self.matrix, self.bias))
        op = self.dequantized()
        return self.clamped(self.products(values[0], op.matrix.astype(np.float32)) + op.bias)

    def integer(self, node: Node, *values: Array) -> Array:
        assert self.scaling
        # Floats hold these integers exactly, and numpy multiplies them far faster.
        bound = np.abs(self.matrix.astype(np.int64)).sum(1).max() << 8 * values[0].itemsize
        exact = np.float32 if bound < 1 << 24 else np.float64
        steps = values[0].astype(exact) - node.inputs[0].zero_point
        sums = self.products(steps, self.matrix.astype(exact)).astype(np.int64) + self.bias
        return self.stored(node.output, self.scaling.rescale(sums))

    def quantize(
        self, inputs: Sequence[Tensor], output: Tensor, weight_scale: Array | None = None
    ) -> Self:
        """Each weight goes to the nearest step of its channel's `weight_scale`: by default, the
        finest that holds the channel. A caller with a better rounding does that first."""
        op, input_scale = self.dequantized(), inputs[0].scale
        matrix = op.matrix.astype(np.float64)
        if weight_scale is None:  # a bias must leave room for the products in 32 bits
            least = np.abs(op.bias) / input_scale / (1 << 29)
            weight_scale = np.maximum(np.abs(matrix).max(1) / 127, least).clip(1e-30)
        weights = np.rint(matrix / weight_scale[:, None]).astype(np.int8)
        unit = input_scale * weight_scale
        return replace(
            op,
            weights=weights.reshape(op.weights.shape),
            bias=np.rint(op.bias / unit).astype(np.int64),
            scaling=Scaling(input_scale, weight_scale, Rescale.once(unit / output.scale)),
        )

    def _check(self, suits: bool, shape: Shape) -> None:
        if not suits or self.bias.shape != (self.channels,):
            raise ValueError(
                f"weights {self.weights.shape} and bias {self.bias.shape} "
                f"do not suit the input {shape}"
            )


@dataclass(frozen=True, eq=False, kw_only=True)
class Dense(Weighted):
    """Weights [outputs, inputs], applied to the last axis of a tensor of any rank."""

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        self._check(self.weights.ndim == 2 and inputs[0][-1:] == self.weights.shape[1:], inputs[0])
        return ((*inputs[0][:-1], self.channels),)

    def patches(self, values: Array) -> Array:
        return values


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv(Weighted):
    """Weights [outputs, height, width, inputs]."""

    window: Window

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        shape = self.window.output_shape(inputs[0], self.channels)
        self._check(self.weights.shape[1:] == (*self.window.size, inputs[0][3]), inputs[0])
        return (shape,)

    def patches(self, values: Array) -> Array:
        return np.concatenate(self.window.taps(values), axis=-1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Depthwise(Weighted):
    """Weights [outputs, height, width]. Output `o` reads input `o // (outputs // inputs)`."""

    window: Window

    def shapes(self, *inputs: Shape) -> tuple[Shape, ...]:
        shape = self.window.output_shape(inputs[0], self.channels)
        suits = self.weights.shape[1:] == self.window.size and self.channels % inputs[0][3] == 0
        self._check(suits, inputs[0])
        return (shape,)

    def _taps(self, values: Array) -> list[Array]:
        return self.window.taps(np.repeat(values, self.channels // values.shape[-1], axis=-1))

    def patches(self, values: Array) -> Array:
        """Each output channel has inputs of its own: [..., outputs, taps]."""
        return np.stack(self._taps(values), axis=-1)

    def products(self, values: Array, matrix: Array) -> Array:
        return np.asarray(sum(tap * w for tap, w in zip(self._taps(values), matrix.T, strict=True)))

"""Functions of one value, and the tables that compute them on integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnmcu.ir.fixed import Rescale, ints, round_away, shift_half_up
from nnmcu.ir.graph import Array, Node, Op, Tensor
from nnmcu.ops.clamp import centred
from nnmcu.ops.elementwise import Elementwise
from nnmcu.ops.gemmlowp import over_root


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _erf(x: Array) -> Array:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), np.float64)


# Each takes x, alpha and beta.
UNARY: dict[str, Callable[[Array, float, float], Array]] = {
    "abs": lambda x, a, b: np.abs(x),
    "atan": lambda x, a, b: np.arctan(x),
    "ceil": lambda x, a, b: np.ceil(x),
    "cos": lambda x, a, b: np.cos(x),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(np.minimum(x, 0))),
    "erf": lambda x, a, b: _erf(x),
    "exp": lambda x, a, b: np.exp(x),
    "floor": lambda x, a, b: np.floor(x),
    "gelu": lambda x, a, b: x / 2 * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x, a, b: x * _sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)),
    "hard_sigmoid": lambda x, a, b: np.clip(a * x + b, 0, 1),
    "hard_swish": lambda x, a, b: x * np.clip(x / 6 + 0.5, 0, 1),
    "log": lambda x, a, b: np.log(x),
    "log_from_one": lambda x, a, b: np.log(np.maximum(x, 1)),
    "mish": lambda x, a, b: x * np.tanh(np.logaddexp(0, x)),
    "neg": lambda x, a, b: -x,
    "reciprocal": lambda x, a, b: 1 / x,
    "round": lambda x, a, b: np.rint(x),
    "rsqrt": lambda x, a, b: 1 / np.sqrt(x),
    "sigmoid": lambda x, a, b: _sigmoid(x),
    "sign": lambda x, a, b: np.sign(x),
    "sin": lambda x, a, b: np.sin(x),
    "softplus": lambda x, a, b: np.logaddexp(0, x),
    "softsign": lambda x, a, b: x / (1 + np.abs(x)),
    "sqrt": lambda x, a, b: np.sqrt(x),
    "square": lambda x, a, b: x * x,
    "swish": lambda x, a, b: x * _sigmoid(x),
    "tanh": lambda x, a, b: np.tanh(x),
    # ReLU with threshold a, and slope b below it
    "threshold_relu": lambda x, a, b: np.where(x > np.float32(a), x, b * (x - a)),
}
_STEPPED = {"ceil", "floor", "round", "sign", "threshold_relu"}
_UNBOUNDED_SLOPE = {"log", "reciprocal", "rsqrt", "sqrt"}


@dataclass(frozen=True, eq=False)
class Table(Elementwise):
    """The raw output for each 8-bit input, from the lowest up."""

    values: Array
    function: Callable[[Array], Array] = np.asarray  # the float reference of a table on its own

    def real(self, *values: Array) -> Array:
        return self.function(values[0])

    def integer(self, node: Node, *values: Array) -> Array:
        return np.asarray(self.values[ints(values[0]) - node.inputs[0].limits[0]])


@dataclass(frozen=True, eq=False)
class Interpolate(Elementwise):
    """Straight lines between 2**n + 1 int16 points that span the int16 inputs evenly."""

    points: Array
    extra_bits: int = 0  # fractional bits that the points have beyond the output's

    @property
    def step_bits(self) -> int:
        return 17 - len(self.points).bit_length()

    def __call__(self, raw: Array) -> Array:
        index, fraction = np.divmod(ints(raw) + 32768, 1 << self.step_bits)
        base, following = ints(self.points)[index], ints(self.points)[index + 1]
        scaled = (base << self.step_bits) + (following - base) * fraction
        return shift_half_up(scaled, self.step_bits + self.extra_bits)

    def integer(self, node: Node, *values: Array) -> Array:
        return self(values[0])


def _tflite_sigmoid_points() -> Array:
    """65536 * sigmoid(i / 24), with the small corrections that TFLite's table holds."""
    corrections = (
        "1111211121112122221222211212222212221212221222211221112111111122"
        "2121111111111111112111211111121111112112111111112111211111111111"
        "1111111211111111111111111111111111111111111111111111111111111111"
        "1111111111111111111111111111111111111111111111111111111111111112"
    )
    smooth = np.floor(65536 * _sigmoid(np.arange(256) / 24) + 0.5)
    return ints(smooth) + [int(digit) - 1 for digit in corrections]


TFLITE_SIGMOID_POINTS = _tflite_sigmoid_points()


@dataclass(frozen=True)
class TfliteSigmoid(Elementwise):
    """TFLite's sigmoid or tanh from int16 to Q0.15. The input, times `multiplier` and shifted
    right, counts steps of 1 / (3 * 4096)."""

    multiplier: int
    shift: int
    tanh: bool

    def integer(self, node: Node, *values: Array) -> Array:
        x = shift_half_up(ints(values[0]) * self.multiplier, self.shift)
        bits = 8 if self.tanh else 9
        index, fraction = np.divmod(np.abs(x), 1 << bits)
        base, following = (TFLITE_SIGMOID_POINTS[np.minimum(index + n, 255)] for n in (0, 1))
        y = (base << bits) + fraction * (following - base)
        if self.tanh:
            y -= 1 << 23
            return shift_half_up(np.where(x >= 0, y, -y - 1), 8)
        y = np.where(index >= 255, 0x7FFF << 10, y)
        return shift_half_up(np.where(x >= 0, y, (1 << 25) - y - 1), 10)


@dataclass(frozen=True, eq=False)
class TfliteRsqrt(Elementwise):
    """TFLite's 1 / sqrt(x). What is not positive gives the largest output."""

    rescale: Rescale  # from 2**20 / sqrt(steps) to the output's steps

    def __call__(self, steps: Array) -> Array:
        return np.where(steps > 0, self.rescale(over_root(1, steps.clip(0), 20)), 1 << 16)

    def integer(self, node: Node, *values: Array) -> Array:
        steps = self(centred(node.inputs[0], values[0]))
        return np.asarray(np.minimum(steps + node.output.zero_point, node.output.limits[1]))


@dataclass(frozen=True, eq=False)
class Unary(Elementwise):
    """A function of one value. On integers it follows `curve`, which `quantize` makes."""

    function: str  # a key of UNARY
    alpha: float = 0.0
    beta: float = 0.0
    curve: Table | Interpolate | TfliteSigmoid | TfliteRsqrt | None = None  # for integers

    def real(self, *values: Array) -> Array:
        with np.errstate(all="ignore"):
            return UNARY[self.function](values[0].astype(np.float64), self.alpha, self.beta)

    def integer(self, node: Node, *values: Array) -> Array:
        assert self.curve
        return self.curve.integer(node, *values)

    def quantize(self, inputs: Sequence[Tensor], output: Tensor) -> Op | None:
        source = inputs[0]
        if source.dtype.itemsize == 1:
            every = source.to_real(np.arange(source.limits[0], source.limits[1] + 1))
            return replace(self, curve=Table(output.to_raw(self.real(every))))
        if self.function in _STEPPED | _UNBOUNDED_SLOPE:
            return None
        extra_bits = 7 if output.dtype.itemsize == 1 else 0
        with np.errstate(over="ignore"):
            steps = self.real(source.to_real(np.arange(-32768, 32769, 32))) / output.scale
        exact = np.clip(steps + output.zero_point, *output.limits) * 2**extra_bits
        # The fewest points that follow the curve to half an 8-bit step, or to 13 bits.
        for segments in (32, 64, 128, 256, 512, 1024):
            fine = exact[:: len(exact) // (2 * segments)]
            points, sag = fine[::2], (fine[:-2:2] + fine[2::2]) / 2 - fine[1::2]
            if np.abs(sag).max() <= max(np.ptp(exact) / 8192, 2**extra_bits / 2, 1):
                break
        # A chord lies to one side of the curve; moving its ends halves the largest error.
        points = points - (np.append(sag, 0) + np.append(0, sag)) / 4
        low, high = (limit << extra_bits for limit in output.limits)
        points = np.clip(round_away(points), low, high)
        return replace(self, curve=Interpolate(points.astype(np.int16), extra_bits))

"""Seeded random networks as TFLite files: branches, odd shapes, extreme scales, dead channels."""

import math
from dataclasses import replace

import numpy as np

from support.tflite_layers import LAYERS
from support.tflite_writer import Subgraph, Value, const, load, run_tflite_micro, write

_COMMON = ["CONV_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "ADD", "RELU", "PAD"]
_LARGEST = 2000  # values in a tensor that further layers read


class Network(Subgraph):
    """A network of `kinds` of layers, by default random ones, and samples that saturate it."""

    def __init__(self, seed, dtype=None, kinds=None):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype or self.pick("int8", "int8", "int8", "int16", "float32")
        shape = (1, self.pick(1, 2, 3, 5, 6, 8), self.pick(1, 3, 4, 7, 9), self.channels())
        self.values = [self.value(shape, 4.0)]
        self.inputs = [self.values[0]]
        possible = [kind for kind, (_, types) in LAYERS.items() if self.dtype in types]
        self.kinds = kinds or [
            self.pick(*(possible if self.chance(0.6) else _COMMON))
            for _ in range(self.rng.integers(2, 9))
        ]
        for kind in self.kinds:
            small = [x for x in self.values if math.prod(x.shape) <= _LARGEST]
            x = small[-1] if self.chance(0.8) else self.pick(*small)
            self.values.append(LAYERS[kind][0](self, x))
        read = {x for _, inputs, _, _ in self.operators for x in inputs}
        self.outputs = [x for x in self.values if x not in read]
        self.samples = [self._samples(x) for x in self.inputs]

    def load(self, folder):
        """Its graph. State is always kept, as TFLite Micro keeps it."""
        return load(folder, write(self), lstm_state="keep")

    def expected(self):
        return run_tflite_micro(write(self), self.samples, stream=True)

    def _samples(self, x):
        values = self.random((5, *x.shape), x.dtype)
        low, high = values.min(), values.max()
        values[1], values[2], values[3] = low, high, np.where(values[3] < 0, low, high)
        return values

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return bool(self.rng.random() < probability)

    def channels(self):
        return self.pick(1, 2, 3, 4, 4, 5, 7, 8, 8, 12, 16, 17)

    def activation(self):
        return {"FusedActivationFunction": self.pick(0, 0, 0, 1, 1, 2, 3)}

    def random(self, shape, dtype):
        if dtype == "float32":
            return self.rng.uniform(-1, 1, shape).astype(dtype)
        return self.rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape).astype(dtype)

    def reach(self, x):
        """The order of a value's magnitude."""
        return x.scale * np.iinfo(x.dtype).max if x.scale else 1.0

    def value(self, shape, reach, dtype=None, symmetric=False, mild=False):
        """A value whose range is near `reach`, or now and then far from it."""
        dtype = dtype or self.dtype
        if dtype == "float32":
            return Value(shape)
        octaves = 5 if self.chance(0.1) and not mild else 1
        reach = max(reach * 2 ** self.rng.uniform(-octaves, octaves), 1e-3)
        centred = symmetric or dtype == "int16"
        zero_point = 0 if centred else self.pick(-128, 0, 127, *self.rng.integers(-128, 128, 5))
        return Value(shape, dtype, float(np.float32(reach / np.iinfo(dtype).max)), int(zero_point))

    def constant(self, shape, reach=2.0, dtype=None, symmetric=False):
        x = self.value(shape, reach, dtype, symmetric, mild=True)
        return replace(x, data=self.random(shape, x.dtype))

    def broadcastable(self, x):
        return self.pick((), x.shape[3:], x.shape[3:], x.shape[1:], (1, x.shape[1], 1, 1))

    def operand(self, x, whole=False):
        """An earlier value, a further input or a constant, to go with `x`."""
        earlier = [each for each in self.values if each.shape == x.shape and each is not x]
        if earlier and self.chance(0.7):
            return self.pick(*earlier)
        shape = x.shape if whole else self.broadcastable(x)
        if whole or (shape and self.chance(0.2)):
            self.inputs.append(self.value(shape, self.reach(x)))
            return self.inputs[-1]
        return self.constant(shape, self.reach(x))

    def reshape(self, x, shape):
        return self.add("RESHAPE", [x, const(shape)], replace(x, shape=shape))

    def weighted(self, x, shape, per_channel=True, axis=0, reach=None):
        """Weights, a bias and an output that suit them. Some channels are dead or unread."""
        channels, raw = shape[axis], self.random(shape, "int8").clip(-127)
        depth = math.prod(shape) // channels
        if self.chance(0.3):
            np.moveaxis(raw, axis, 0)[self.rng.random(channels) < 0.5] = 0
        if self.chance(0.2):
            raw[..., self.rng.random(shape[-1]) < 0.5] = 0
        if not x.scale:
            weights = const(raw / 64 / math.sqrt(depth), "float32")
            return weights, self.constant((channels,)), Value(())
        reach = reach or self.pick(1.0, 4.0, 8.0)
        scale = reach / (self.reach(x) * 48 * math.sqrt(depth))
        if per_channel:
            scale = scale * 2 ** self.rng.uniform(-self.pick(1, 7), 1, channels)
        steps = np.iinfo(x.dtype).max * 32 * self.pick(1, 1, 8)
        wide = "int64" if x.dtype == "int16" else "int32"
        bias = const(self.rng.integers(-steps, steps, channels), wide, scale * x.scale)
        return const(raw, "int8", scale, axis=axis), bias, self.value((), reach)


def assert_same(found, expected):
    """Equal for integers, and within float32's rounding for floats."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.size) == (theirs.dtype, theirs.size)
        tolerance = 2e-5 * max(np.abs(theirs).max(), 1) if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours.ravel(), theirs.ravel(), rtol=0, atol=tolerance)

"""Seeded random layers of every kind, with the shapes and scales that kernels get wrong."""

import os
from dataclasses import replace

import numpy as np

from nnmcu import ops
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import FLOAT32, INT8, INT16, INT32, UINT8, Quant, Tensor

SEEDS = range(int(os.environ.get("NNMCU_TEST_SEEDS", "1")))  # set it to try more cases


class Layers:
    """Each method adds one layer on new inputs, and returns its output."""

    def __init__(self, rng, dtype, mixed=True):
        self.rng, self.dtype, self.mixed = rng, np.dtype(dtype), mixed and dtype != "float32"
        self.builder, self.inputs = ops.Builder(), []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def count(self, most, least=1):
        return int(self.rng.integers(least, most + 1))

    def channels(self):
        return self.pick(1, 2, 3, 4, 5, 7, 8, 10, 12, 16, 17, 32)

    def storage(self, dtype=None):
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if dtype == FLOAT32:
            return dtype, None
        span = float(np.float32(2 ** self.rng.uniform(0, 4)))
        if dtype == INT16:
            return dtype, Quant(span / 32768)
        zero_point = self.pick(-128, 0, self.count(127, -128)) + 128 * (dtype == UINT8)
        return dtype, Quant(span / 128, zero_point)

    def output_storage(self):
        return self.storage(self.pick(None, None, INT8, INT16) if self.mixed else None)

    def input(self, *shape, dtype=None):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", shape, *self.storage(dtype)))
        return self.inputs[-1]

    def clamp(self):
        return self.pick(ops.NO_CLAMP, ops.NO_CLAMP, ops.RELU, ops.RELU, (0.0, 6.0), (-1.0, 1.0))

    def add(self, op, *inputs, to=None):
        """A quantised op where it has one, and the float op between conversions otherwise."""
        to = to or (inputs[0].dtype, inputs[0].quant)
        if to[1] is None:
            return self.builder.add(op, *inputs)
        if quantized := op.quantize(inputs, Tensor("y", (), *to)):
            return self.builder.add(quantized, *inputs, to=to)
        floats = (self.builder.add(ops.Convert(), x, to=(FLOAT32, None)) for x in inputs)
        return self.builder.add(op, *floats)

    def window(self, channels):
        size = self.pick((1, 1), (3, 3), (3, 3), (1, 3), (5, 1), (self.count(5), self.count(5)))
        stride = self.pick((1, 1), (1, 1), (2, 2), (self.count(3), self.count(3)))
        window = ops.Window(size, stride, self.pick((1, 1), (1, 1), (1, 1), (2, 2), (1, 3)))
        height, width = (self.pick(1, self.count(9), self.count(9)) for _ in range(2))
        style = self.pick("same", "same", "valid", "any")
        if style == "same":
            window = window.same(height, width)
        else:
            height, width = height + window.span(0) - 1, width + window.span(1) - 1
        if style == "any":
            sides = [tuple(self.count(window.span(axis) - 1, 0) for _ in "ab") for axis in (0, 1)]
            window = replace(window, padding=tuple(sides))
        return window, self.input(self.pick(1, 1, 1, 1, 2), height, width, channels)

    def weighted(self, kind, shape, x, **fields):
        rng, taps = self.rng, int(np.prod(shape[1:]))
        if x.quant is None:
            weights = rng.normal(size=shape).astype(self.pick(np.float32, np.float32, np.float16))
            bias = (rng.normal(size=shape[0]) * self.pick(0, 1, 1)).astype(np.float32)
            return self.builder.add(
                kind(weights=weights, bias=bias, clamp=self.clamp(), **fields), x
            )
        weights = rng.integers(self.pick(-127, -127, -127, -128), 128, shape).astype(np.int8)
        if rng.random() < 0.2:
            weights[rng.integers(shape[0])] = self.pick(0, 127, -127)
        to = self.output_storage()
        typical = 2 ** (8 * x.dtype.itemsize + 4) * taps**0.5
        factor = 2 ** (8 * to[0].itemsize - 2) / typical * 2 ** rng.uniform(-2, 2)
        spread = self.pick(0, 1, 1, 1, 7, 20)  # per tensor, per channel, and scales far apart
        factors = np.minimum(factor * 2 ** rng.uniform(-spread, spread / 2, shape[0]), 100)
        factors = self.pick(*[factors] * 5, 2 ** np.floor(np.log2(factors)))
        derive = self.pick(
            Rescale.once, *[Rescale.tflite if x.dtype == INT8 else Rescale.tflite_wide] * 2
        )
        scaling = ops.Scaling(x.scale, factors * to[1].scale / x.scale, derive(factors))
        bias = rng.integers(-typical, typical, shape[0])
        op = kind(weights=weights, bias=bias, clamp=self.clamp(), scaling=scaling, **fields)
        return self.builder.add(op, x, to=to)

    def conv(self):
        window, x = self.window(self.channels())
        return self.weighted(
            ops.Conv, (self.channels(), *window.size, x.shape[3]), x, window=window
        )

    def conv3x3(self):
        height, width = self.count(8, 2), self.count(8, 2)
        x = self.input(1, height + 2, width + 2, self.pick(4, 8, 10, 12, 16, 24))
        window = self.pick(ops.Window((3, 3)), ops.Window((3, 3)).same(*x.shape[1:3]))
        return self.weighted(ops.Conv, (self.pick(4, 6, 8, 16), 3, 3, x.shape[3]), x, window=window)

    def conv_wide(self):
        """In one or two dimensions, with a window of three or more taps along its rows."""
        size = self.pick(1, 1, self.count(5)), self.pick(3, 5, self.count(11, 3))
        window = ops.Window(size, (self.count(2), self.pick(1, 1, 2, 3)))
        height = self.pick(1, 1, self.count(4)) + size[0] - 1
        width = self.count(50 if height == 1 else 14, 5) + size[1]
        window = self.pick(window, window.same(height, width))
        if height == 1 and self.rng.random() < 0.3:
            window, height, width = window.transposed(), width, height
        x = self.input(1, height, width, self.pick(4, 6, 8, 10, 16))
        shape = self.pick(3, 4, 6, 8), *window.size, x.shape[3]
        return self.weighted(ops.Conv, shape, x, window=window)

    def depthwise(self):
        window, x = self.window(self.channels())
        shape = x.shape[3] * self.pick(1, 1, 1, 2, 3), *window.size
        return self.weighted(ops.Depthwise, shape, x, window=window)

    def dense(self):
        depth = self.pick(self.channels(), self.count(150), self.count(700), self.count(1500))
        x = self.input(
            *self.pick((1,), (1,), (self.count(5),), (2, 3)) if depth < 150 else (1,), depth
        )
        return self.weighted(
            ops.Dense, (self.pick(self.channels(), self.count(70) if depth > 20 else 300), depth), x
        )

    def pool(self):
        window, x = self.window(self.channels())
        window = replace(
            window,
            dilation=(1, 1),
            padding=tuple(
                tuple(min(n, size - 1) for n in sides)
                for sides, size in zip(window.padding, window.size, strict=True)
            ),
        )
        counted = self.pick(((0, 0), (0, 0)), window.padding)
        return self.add(
            ops.Pool(self.pick("max", "average"), window, counted, clamp=self.clamp()), x
        )

    def tensor(self):
        return self.input(*(self.pick(1, 2, 3, 4, 8, 9) for _ in range(self.count(3))))

    def reduce(self):
        x, kind = (
            self.pick(self.tensor, lambda: self.input(300, 4))(),
            self.pick("mean", "sum", "max", "min"),
        )
        axes = tuple(axis for axis in range(len(x.shape)) if self.rng.random() < 0.5) or (0,)
        return self.add(
            ops.Reduce(kind, axes),
            x,
            to=None if kind[:2] in ("ma", "mi") else self.output_storage(),
        )

    def argmax(self):
        x = self.tensor()
        return self.builder.add(
            ops.ArgMax(self.count(len(x.shape) - 1, 0), *(self.rng.random(2) < 0.5).tolist()), x
        )

    def matmul(self):
        rows, depth, columns = (self.count(9) for _ in range(3))
        a, b = self.input(self.pick(1, 2), rows, depth), self.input(self.pick(1, 2), depth, columns)
        return self.add(ops.MatMul(), a, b, to=self.output_storage())

    def binary(self):
        a = self.pick(self.tensor, lambda: self.input(5, 27))()
        b = self.input(*(self.pick(n, n, 1) for n in a.shape))
        if self.rng.random() < 0.3:
            b = ops.constant(samples(self.rng, self.inputs.pop(), 1)[0], b.quant)
        return self.arithmetic(self.pick("add", "add", "sub", "mul", "max", "min", "prelu"), a, b)

    def arithmetic(self, kind, a, b):
        """With our own constants, or with those that TFLite derives."""
        op, to = ops.Binary(kind, clamp=self.clamp()), self.output_storage()
        if a.quant is None or kind not in ("add", "sub", "mul") or self.rng.random() < 0.4:
            return self.add(op, a, b, to=to)
        same, bits, common = (
            Rescale.exact(),
            20 if a.dtype == INT8 else 15,
            2 * max(a.scale, b.scale),
        )
        rescales = same, same, Rescale.tflite(a.scale * b.scale / to[1].scale)
        if kind != "mul":
            first, second = (
                Rescale.tflite(x.scale / common).after_left_shift(bits) for x in (a, b)
            )
            rescales = first, second, Rescale.tflite(common / to[1].scale / 2**bits)
        return self.builder.add(replace(op, rescales=rescales), a, b, to=to)

    def unary(self):
        undefined_somewhere = {"log", "rsqrt", "sqrt", "reciprocal"}
        op = ops.Unary(self.pick(*sorted(set(ops.UNARY) - undefined_somewhere)), 0.25, 0.5)
        x = self.tensor()
        if x.dtype == INT16 and self.rng.random() < 0.3:
            curve = ops.TfliteSigmoid(
                *self.pick((3, 0), (6, 0), (3, 1), (20000, 13)), self.pick(True, False)
            )
            return self.builder.add(replace(op, curve=curve), x, to=(INT16, Quant(2**-15)))
        return self.add(op, x, to=self.output_storage())

    def convert(self):
        x, to = self.tensor(), self.storage(self.pick(FLOAT32, INT8, UINT8, INT16))
        op = ops.Clip(clamp=self.clamp())
        if x.quant and to[1]:
            op = replace(op, rescale=self.pick(Rescale.tflite, Rescale.once)(x.scale / to[1].scale))
        return self.builder.add(op, x, to=to)

    def rows(self):
        x = self.input(self.count(3), self.pick(1, 2, 10, 100, 600))
        if self.rng.random() < 0.4:
            return self.add(
                ops.Normalize(1e-3, self.pick(True, False)), x, to=self.output_storage()
            )
        dtype = self.pick(self.dtype, INT16) if x.quant else FLOAT32
        op = ops.Softmax(self.pick(1.0, 0.3, 4.0), log=self.rng.random() < 0.2)
        return self.add(op, x, to=(dtype, ops.SOFTMAX_QUANT.get(dtype)))

    def movement(self):
        x = self.tensor()
        axis = self.count(len(x.shape) - 1, 0)
        kind = self.pick("transpose", "slice", "pad", "take", "concat", "lookup")
        if kind == "concat":
            other = self.add(ops.Take(axis, (0,) * self.count(3)), x)
            return self.add(ops.Concat(axis), x, other, *self.pick((), (x,), (other,)))
        if kind == "lookup":
            table = ops.constant(samples(self.rng, self.inputs.pop(), 1)[0], x.quant)
            self.inputs.append(Tensor("indices", (3,), INT32))
            return self.builder.add(ops.Gather(), table, self.inputs[-1])
        ranges = (range(n)[self.count(n - 1, 0) :: self.pick(1, 1, 2, -1)] for n in x.shape)
        op = {
            "transpose": ops.Transpose(tuple(self.rng.permutation(len(x.shape)).tolist())),
            "slice": ops.Slice(tuple(ranges)),
            "pad": ops.Pad(
                tuple((self.count(2, 0), self.count(2, 0)) for _ in x.shape), self.pick(0, 1.5)
            ),
            "take": ops.Take(axis, tuple(self.rng.integers(0, x.shape[axis], 5).tolist())),
        }[kind]
        return self.add(op, x)


def ordinary_layer(layers, kind, shape, x, variant=0, rectifies=False, **fields):
    """With everyday scales. Variant 1's weights rule out tricks: one is -128, or all are halves."""
    rng = layers.rng
    if x.quant is None:
        weights = rng.normal(size=shape).astype([np.float32, np.float16][variant])
        op = kind(weights=weights, bias=np.float32(rng.normal(size=shape[0])), **fields)
        return layers.builder.add(replace(op, clamp=layers.clamp()), x)
    weights = rng.integers(-127, 128, shape).astype(np.int8)
    weights.flat[0] = -127 - variant
    factors = rng.uniform(0.5, 1, shape[0]) / 128 / weights[0].size ** 0.5
    derive = Rescale.tflite if x.dtype == INT8 else Rescale.tflite_wide
    scaling = ops.Scaling(x.scale, factors, derive(factors))
    op = kind(weights=weights, bias=rng.integers(-999, 999, shape[0]), scaling=scaling, **fields)
    to = x.dtype, Quant(x.scale, 0 if x.dtype == INT16 else layers.pick(-128, 7))
    if rectifies:
        return layers.builder.add(replace(op, clamp=ops.RELU), x, to=(INT8, Quant(x.scale, -128)))
    return layers.builder.add(replace(op, clamp=layers.clamp()), x, to=to)


def samples(rng, tensor, count):
    """Random raw values. In the first sample of several, they are all at their limits."""
    shape = count, *tensor.shape
    if tensor.dtype == FLOAT32:
        return (3 * rng.normal(size=shape)).astype(np.float32)
    low, high = tensor.limits if tensor.quant else (-10, 10)
    values = rng.integers(low, high + 1, shape)
    if count > 1:
        values[0] = rng.choice([low, high], tensor.shape)
        values[1] //= 8
    return values.astype(tensor.dtype)

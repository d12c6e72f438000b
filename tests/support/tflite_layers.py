"""Random layers for TFLite files. Each adds itself to a network, after a value of rank 4.

They keep within what TFLite Micro computes rightly: no sum of its overflows 32 bits.
"""

import math
from dataclasses import replace

import numpy as np

from support.tflite_writer import Value, const

ALL, NARROW, FLOAT = ("int8", "int16", "float32"), ("int8", "float32"), ("float32",)
LAYERS = {}  # name: (function, the types for which TFLite Micro has a kernel)


def layer(types, *kinds):
    def register(function):
        for kind in kinds:
            LAYERS[kind] = (lambda net, x, kind=kind: function(net, x, kind)), types
        return function

    return register


def _window(net, x, dilated):
    """The window's size, the output's size and the options."""
    same, size, lengths, options = net.chance(0.6), [], [], {}
    for name, n in zip("HW", x.shape[1:3], strict=True):
        stride, dilation = net.pick(1, 1, 1, 2, 2, 3), net.pick(1, 1, 1, 2, 3) if dilated else 1
        taps = net.pick(1, 1, 2, 3, 3, 3, 4, 5)
        taps = taps if same else min(taps, (n - 1) // dilation + 1)
        size.append(taps)
        lengths.append(-(-(n if same else n - (taps - 1) * dilation) // stride))
        options[f"Stride{name}"] = stride
        options |= {f"Dilation{name}Factor": dilation} if dilated else {}
    return size, lengths, {**options, "Padding": int(not same), **net.activation()}


@layer(ALL, "CONV_2D")
def convolution(net, x, kind):
    size, lengths, options = _window(net, x, dilated=True)
    groups = 2 if x.shape[3] % 2 == 0 and net.chance(0.15) else 1
    channels = groups * net.channels()
    weights, bias, y = net.weighted(x, (channels, *size, x.shape[3] // groups))
    return net.add(kind, [x, weights, bias], replace(y, shape=(1, *lengths, channels)), **options)


@layer(ALL, "DEPTHWISE_CONV_2D")
def depthwise(net, x, kind):
    size, lengths, options = _window(net, x, dilated=True)
    multiplier = net.pick(1, 1, 1, 2, 3) if x.shape[3] < 12 else 1
    channels = x.shape[3] * multiplier
    weights, bias, y = net.weighted(x, (1, *size, channels), axis=3)
    y = replace(y, shape=(1, *lengths, channels))
    return net.add(kind, [x, weights, bias], y, DepthMultiplier=multiplier, **options)


@layer(ALL, "TRANSPOSE_CONV")
def transposed(net, x, kind):
    same, channels = net.chance(0.5), net.channels()
    size = [net.pick(1, 2, 3, 4) for _ in "HW"]
    strides = [net.pick(1, 2, 2, 3) if n < 8 else 1 for n in x.shape[1:3]]
    lengths = [
        n * stride + (0 if same else max(taps - stride, 0))
        for n, stride, taps in zip(x.shape[1:3], strides, size, strict=True)
    ]
    weights, bias, y = net.weighted(x, (channels, *size, x.shape[3]))
    y = replace(y, shape=(1, *lengths, channels))
    options = {"Padding": int(not same), "StrideH": strides[0], "StrideW": strides[1]}
    return net.add(kind, [const(y.shape), weights, x, bias], y, **options, **net.activation())


@layer(ALL, "FULLY_CONNECTED")
def dense(net, x, kind):
    flat, channels = net.chance(0.4) and math.prod(x.shape) < 400, net.channels()
    x = net.reshape(x, (1, 1, 1, math.prod(x.shape))) if flat else x
    weights, bias, y = net.weighted(x, (channels, x.shape[3]), per_channel=net.chance(0.5))
    inputs = [x, weights, bias if net.chance(0.8) else None]
    y = replace(y, shape=(*x.shape[:3], channels))
    return net.add(kind, inputs, y, KeepNumDims=True, **net.activation())


@layer(ALL, "BATCH_MATMUL")
def matmul(net, x, kind):
    swap = net.chance(0.5)
    if swap and net.chance(0.5):
        other, columns = x, x.shape[2]
    else:
        columns = net.channels()
        shape = (columns, x.shape[3]) if swap else (x.shape[3], columns)
        other = net.constant(shape, symmetric=net.chance(0.5))
    reach = net.reach(x) * net.reach(other) * math.sqrt(x.shape[3])
    return net.add(kind, [x, other], net.value((*x.shape[:3], columns), reach), AdjY=swap)


@layer(ALL, "AVERAGE_POOL_2D", "MAX_POOL_2D")
@layer(FLOAT, "L2_POOL_2D")
def pool(net, x, kind):
    (height, width), lengths, options = _window(net, x, dilated=False)
    y = replace(x, shape=(1, *lengths, x.shape[3]))
    return net.add(kind, [x], y, FilterHeight=height, FilterWidth=width, **options)


@layer(ALL, "MEAN", "SUM")
@layer(NARROW, "REDUCE_MAX", "REDUCE_MIN")
def reduce(net, x, kind):
    axes = net.pick([1, 2], [1, 2], [1], [2], [3], [-1, 1])
    shape = tuple(1 if axis in np.mod(axes, 4) else n for axis, n in enumerate(x.shape))
    count = math.prod(x.shape) // math.prod(shape)
    y = net.value(shape, net.reach(x) * (math.sqrt(count) if kind == "SUM" else 1))
    y = y if kind in ("MEAN", "SUM") else replace(x, shape=shape)
    return net.add(kind, [x, const(axes)], y, KeepDims=True)


@layer(ALL, "ADD", "SUB", "MUL", "SQUARED_DIFFERENCE")
def binary(net, x, kind):
    a, b = net.pick(list, reversed)([x, net.operand(x)])
    reach = max(net.reach(a), net.reach(b))
    reach = {"MUL": net.reach(a) * net.reach(b), "SQUARED_DIFFERENCE": reach**2}.get(kind, reach)
    options = {} if kind == "SQUARED_DIFFERENCE" else net.activation()
    return net.add(kind, [a, b], net.value(x.shape, reach), **options)


@layer(ALL, "MAXIMUM", "MINIMUM")
def extreme(net, x, kind):
    other = replace(net.constant(net.broadcastable(x)), scale=x.scale, zero_point=x.zero_point)
    return net.add(kind, [x, other], replace(x))


@layer(ALL, "PRELU")
def prelu(net, x, kind):
    slopes = net.constant(net.broadcastable(x), 1.0, "int8" if x.scale else "float32")
    return net.add(kind, [x, slopes], net.value(x.shape, net.reach(x)))


@layer(ALL, "RELU", "LEAKY_RELU", "ABS")
@layer(NARROW, "ELU", "HARD_SWISH")
@layer(FLOAT, "NEG", "SQUARE", "SIN", "COS")
def function(net, x, kind):
    options = {"Alpha": net.pick(0.01, 0.2, 0.5, 1.5, -0.5)} if kind == "LEAKY_RELU" else {}
    y = net.value(x.shape, net.reach(x), mild=kind == "HARD_SWISH")
    return net.add(kind, [x], y if net.chance(0.7) else replace(x), **options)


@layer(NARROW, "RSQRT")
def rsqrt(net, x, kind):
    if x.scale:
        x = net.add("RELU", [x], replace(x))
    else:
        x = net.add("MAXIMUM", [x, const(0.5, "float32")], replace(x))
    return net.add(kind, [x], net.value(x.shape, 0.3 / math.sqrt(x.scale or 1), mild=True))


@layer(ALL, "RELU6")
def relu6(net, x, kind):
    return net.add(kind, [x], replace(x))


@layer(ALL, "LOGISTIC", "TANH", "SOFTMAX")
def squash(net, x, kind):
    scale, zero_point = {
        "int8": (2**-7, 0) if kind == "TANH" else (2**-8, -128),
        "int16": (2**-15, 0),
        "float32": (None, 0),
    }[x.dtype]
    options = {"Beta": net.pick(1.0, 1.0, 0.5, 2.0)} if kind == "SOFTMAX" else {}
    return net.add(kind, [x], Value(x.shape, x.dtype, scale, zero_point), **options)


@layer(("int8", "int16"), "QUANTIZE", "DEQUANTIZE")
def requantize(net, x, kind):
    reach, between = net.reach(x), net.pick("int8", "int16")
    between = net.value(x.shape, reach, "float32" if kind == "DEQUANTIZE" else between)
    x = net.add(kind, [x], between)
    x = net.add("NEG", [x], replace(x)) if kind == "DEQUANTIZE" else x
    return net.add("QUANTIZE", [x], net.value(x.shape, reach))


@layer(ALL, "PAD", "PADV2")
@layer(NARROW, "MIRROR_PAD")
def pad(net, x, kind):
    amounts = net.rng.integers(0, 3, (4, 2)) * [[0], [1], [1], [net.chance(0.2)]]
    fill, options = [], {}
    if kind == "MIRROR_PAD":
        amounts = np.minimum(amounts, np.subtract(x.shape, 1)[:, None])
        options = {"Mode": net.pick(0, 1)}
    if kind == "PADV2":
        fill = [replace(net.constant((1,)), scale=x.scale, zero_point=x.zero_point)]
    y = replace(x, shape=tuple((x.shape + amounts.sum(1)).tolist()))
    return net.add(kind, [x, const(amounts), *fill], y, **options)


@layer(ALL, "STRIDED_SLICE", "SLICE")
def cut(net, x, kind):
    starts = [int(net.rng.integers(n)) * net.chance(0.4) for n in x.shape]
    steps = [net.pick(1, 1, 1, 2, -1) if kind == "STRIDED_SLICE" else 1 for _ in x.shape]
    starts = [s if step > 0 else -1 - s for s, step in zip(starts, steps, strict=True)]
    shape = np.empty(x.shape)[tuple(map(slice, starts, [None] * 4, steps))].shape
    if kind == "SLICE":
        shape = tuple(max(n - net.pick(0, 0, 1), 1) for n in shape)
        return net.add(kind, [x, const(starts), const(shape)], replace(x, shape=shape))
    inputs = [x, const(starts), const([0] * 4), const(steps)]
    return net.add(kind, inputs, replace(x, shape=shape), EndMask=15)


@layer(ALL, "CONCATENATION")
def concatenate(net, x, kind):
    axis = net.pick(1, 2, 3, 3, -1)
    other = net.operand(x, whole=True)
    other = net.add("QUANTIZE", [other], replace(x)) if x.scale else other
    shape = np.concatenate([np.empty(x.shape)] * 2, axis).shape
    return net.add(kind, [x, other], replace(x, shape=shape), Axis=axis)


@layer(ALL, "SPLIT_V")
def split(net, x, kind):
    axis = int(np.argmax(x.shape))
    lengths = [n for n in (x.shape[axis] // 3, x.shape[axis] - x.shape[axis] // 3) if n]
    parts = [replace(x, shape=(*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in lengths]
    net.add(kind, [x, const(lengths), const(axis)], parts, NumSplits=len(parts))
    return net.pick(*parts)


@layer(NARROW, "UNPACK", "PACK")
def unpack(net, x, kind):
    axis, back = net.pick(1, 2, 3), net.pick(1, 2, 3)
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    parts = [replace(x, shape=shape) for _ in range(x.shape[axis])]
    net.add("UNPACK", [x], parts, Num=len(parts), Axis=axis)
    y = replace(x, shape=(*shape[:back], len(parts), *shape[back:]))
    return net.add("PACK", parts[::-1], y, ValuesCount=len(parts), Axis=back)


@layer(ALL, "TRANSPOSE")
def transpose(net, x, kind):
    order = [0, *net.rng.permutation([1, 2, 3])]
    return net.add(kind, [x, const(order)], replace(x, shape=tuple(x.shape[n] for n in order)))


@layer(ALL, "RESHAPE")
def reshape(net, x, kind):
    _, height, width, channels = x.shape
    shapes = (1, height * width, channels), (height, 1, width * channels), (width, height, channels)
    return net.reshape(x, (1, *net.pick(*shapes)))


@layer(ALL, "REVERSE_V2")
def reverse(net, x, kind):
    y = replace(x, scale=x.scale and x.scale * net.pick(1, 1.02))  # as the converter leaves it
    return net.add(kind, [x, const([net.pick(1, 2, 3)])], y)


@layer(NARROW, "GATHER")
def gather(net, x, kind):
    axis = net.pick(1, 2, 3)
    indices = net.rng.integers(x.shape[axis], size=net.pick(1, 2, 5))
    y = replace(x, shape=np.empty(x.shape).take(indices, axis).shape)
    return net.add(kind, [x, const(indices)], y, Axis=axis)


@layer(ALL, "RESIZE_NEAREST_NEIGHBOR")
@layer(NARROW, "RESIZE_BILINEAR")
def resize(net, x, kind):
    size = [min(net.pick(2 * n, 2 * n, n + 3, n // 2 + 1), 16) for n in x.shape[1:3]]
    modes = [{"AlignCorners": True}, {"HalfPixelCenters": True}, {"AlignCorners": False}]
    mode = net.pick(*modes[:: 1 if kind == "RESIZE_BILINEAR" else 2])
    return net.add(kind, [x, const(size)], replace(x, shape=(1, *size, x.shape[3])), **mode)


@layer(NARROW, "DEPTH_TO_SPACE", "SPACE_TO_DEPTH")
def exchange_depth(net, x, kind):
    _, height, width, channels = x.shape
    if kind == "DEPTH_TO_SPACE":
        block = 1 if channels % 4 else 2
        shape = (1, height * block, width * block, channels // block**2)
    else:
        block = min(math.gcd(height, width), 2 + (height % 2 + width % 2 > 0) * height)
        shape = (1, height // block, width // block, channels * block**2)
    return net.add(kind, [x], replace(x, shape=shape), BlockSize=block)


@layer(NARROW, "SPACE_TO_BATCH_ND")
def dilated_by_batches(net, x, kind):
    blocks, lengths = np.array([net.pick(1, 2, 3) for _ in "HW"]), np.array(x.shape[1:3])
    extra = -lengths % blocks
    amounts, counts = np.stack([blocks, blocks + extra], 1), (lengths + extra) // blocks
    batches, channels = int(blocks.prod()), net.channels()
    dealt = replace(x, shape=(batches, *(counts + 2).tolist(), x.shape[3]))
    # TFLite Micro's own padding overlooks the zero point.
    padded = replace(x, shape=(1, *(lengths + amounts.sum(1)).tolist(), x.shape[3]))
    net.add("PAD", [x, const([(0, 0), *amounts, (0, 0)])], padded)
    net.add(kind, [padded, const(blocks), const(0 * amounts)], dealt)
    weights, bias, y = net.weighted(x, (channels, 3, 3, x.shape[3]))
    y = replace(y, shape=(batches, *counts.tolist(), channels))
    net.add("CONV_2D", [dealt, weights, bias], y, Padding=1, StrideH=1, StrideW=1)
    inputs = [y, const(blocks), const(np.stack([0 * extra, extra], 1))]
    return net.add("BATCH_TO_SPACE_ND", inputs, replace(y, shape=(*x.shape[:3], channels)))


@layer(ALL, "UNIDIRECTIONAL_SEQUENCE_LSTM")
def lstm(net, x, kind):
    units, time_major = net.pick(1, 3, 4, 8), net.chance(0.3)
    x = net.reshape(x, x.shape[1:])
    batch = x.shape[1 if time_major else 0]
    hidden = replace(net.value((batch, units), 1.0, mild=True), variable=True)
    cell = Value(hidden.shape, variable=True)
    if x.scale:
        cell = replace(cell, dtype="int16", scale=2.0 ** net.pick(-15, -12, -11, -9))
    gates = [
        [net.weighted(source, (units, source.shape[-1]), False, reach=4.0) for _ in range(4)]
        for source in (x, hidden)
    ]
    weights, biases = [w for each in gates for w, _, _ in each], [b for _, b, _ in gates[0]]
    inputs = [x, *weights, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4]
    y = replace(hidden, shape=(*x.shape[:2], units), variable=False)
    clip = net.pick(0.0, 0.5, 10.0)
    net.add(kind, inputs, y, FusedActivationFunction=4, CellClip=clip, TimeMajor=time_major)
    return net.reshape(y, (1, *y.shape))


@layer(NARROW, "SVDF")
def svdf(net, x, kind):
    units, rank, memory = net.pick(1, 4, 5), net.pick(1, 2), net.pick(1, 2, 5)
    x = net.reshape(x, (x.shape[1] * x.shape[2], x.shape[3]))
    batch, filters = x.shape[0], units * rank
    features, _, middle = net.weighted(x, (filters, x.shape[1]), per_channel=False)
    dtype = net.pick("int8", "int16") if x.scale else "float32"
    state = net.value((batch, memory * filters), net.reach(middle), dtype, symmetric=True)
    time = net.constant((filters, memory), 1.0, dtype, symmetric=True)
    time.data = time.data // 16 if dtype == "int16" else time.data
    bias = net.constant((units,))
    if x.scale:
        bias = const(bias.data, "int32", state.scale * time.scale)
    y = net.value((batch, units), net.reach(state) / (8 if dtype == "int16" else 1))
    net.add(kind, [x, features, time, bias, replace(state, variable=True)], y, Rank=rank)
    return net.reshape(y, (1, 1, *y.shape))

"""Seeded random ONNX networks, float and quantised, held to ONNX Runtime.

python -m frameworks.random_networks host|device FIRST_SEED END_SEED
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from frameworks.onnx_writer import Model, in_runtime
from frameworks.running import on_device, on_host, sqnr_db
from nnmcu.importers import load_model

BOARDS = ("microbit", "pico", "mps2_an385", "mps2_an386", "mps2_an500", "nucleo_u575zi")
ACTIVATIONS = "Relu Relu Sigmoid Tanh LeakyRelu Elu HardSwish HardSigmoid Softsign Abs Gelu Neg"
SAMPLES = 6


class Network:
    """Grows by random layers. Each reads the newest tensor or, now and then, an older one."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.quantised = seed % 3 == 0
        shape = [self.pick(1, 1, 1, 2), *rng.integers(1, 9, self.pick(1, 2, 2, 3, 3)).tolist()]
        self.model = Model(x=shape)
        self.x = rng.normal(size=(SAMPLES, *shape)).astype(np.float32)
        self.shapes, self.unread = {}, []
        self.keep("x")
        for _ in range(rng.integers(2, 10)):
            x = self.pick(*self.shapes) if rng.random() < 0.25 else list(self.shapes)[-1]
            y = self.pick(*LAYERS)(self, x, self.shapes[x])
            if y and self.keep(y) and x in self.unread:
                self.unread.remove(x)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def numbers(self, count, low, high):
        return self.rng.integers(low, high + 1, count).tolist()

    def weights(self, *shape):
        values = self.rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        if not self.quantised:
            return values
        scale = np.abs(values).max() / 127
        return self.model.add("DequantizeLinear", np.rint(values / scale).astype(np.int8), scale)

    def keep(self, y):
        """Whether the tensor is small enough, and varied enough to compare."""
        (values,) = [self.x] if y == "x" else in_runtime(self.model.proto(y), x=self.x)
        if not 0 < values[0].size <= 1024 or values.std(0).mean() < 0.02:
            return False
        if self.quantised:  # over a range that is sometimes too narrow
            low, high = np.array([min(values.min(), 0), max(values.max(), 0)]) * self.pick(
                1, 1, 0.6
            )
            scale, kind = float(high - low) / 255, self.pick(np.int8, np.uint8)
            zero = kind(round(-low / scale) + np.iinfo(kind).min)
            raw = self.model.add("QuantizeLinear", y, scale, zero)
            y = self.model.add("DequantizeLinear", raw, scale, zero)
        self.shapes[y] = values.shape[1:]
        self.unread.append(y)
        return True

    def window(self, lengths):
        rank, size = len(lengths), self.numbers(len(lengths), 1, 3)
        pads = [int(self.rng.integers(n)) for n in size * 2]
        size = [min(n, length) for n, length in zip(size, lengths, strict=True)]
        pads = [min(pad, n - 1) for pad, n in zip(pads, size * 2, strict=True)]
        return {"kernel_shape": size, "pads": pads, "strides": self.numbers(rank, 1, 2)}


def convolution(net, x, shape):
    if len(shape) not in (3, 4):
        return None
    window, channels = net.window(shape[2:]), shape[1]
    groups = net.pick(1, 1, channels, 2 if channels % 2 == 0 else 1)
    width, size = net.pick(1, 2, 3, 5), window["kernel_shape"]
    if net.rng.random() < 0.25:
        window["pads"] = [pad // 2 for pad in window["pads"]]
        kernel = net.weights(channels, width, *size)
        return net.model.add("ConvTranspose", x, kernel, group=groups, **window)
    dilations = [net.pick(1, 2) if n > 4 else 1 for n in shape[2:]]
    weights = net.weights(width * groups, channels // groups, *size), net.weights(width * groups)
    return net.model.add("Conv", x, *weights, group=groups, dilations=dilations, **window)


def pool(net, x, shape):
    if len(shape) not in (3, 4):
        return None
    kind = net.pick("MaxPool", "AveragePool")
    counted = {"count_include_pad": net.pick(0, 1)} if kind == "AveragePool" else {}
    return net.model.add(kind, x, ceil_mode=net.pick(0, 1), **counted, **net.window(shape[2:]))


def dense(net, x, shape):
    add, width = net.model.add, net.pick(1, 3, 4, 7)
    if net.pick(0, 1):
        return add("MatMul", x, net.weights(shape[-1], width))
    weights = net.weights(width, int(np.prod(shape[1:]))), net.weights(width)
    return add("Gemm", add("Flatten", x), *weights, transB=1)


def activation(net, x, shape):
    return net.model.add(net.pick(*ACTIVATIONS.split()), x)


def arithmetic(net, x, shape):
    kind = net.pick("Add", "Add", "Mul", "Sub", "Max", "PRelu")
    suited = [
        name
        for name, other in net.shapes.items()
        if len(other) == len(shape) and all(n in (1, m) for n, m in zip(other, shape, strict=True))
    ]
    other = net.pick(*suited) if net.pick(0, 1) else net.weights(*(net.pick(1, n) for n in shape))
    return net.model.add(kind, x, other)


def concatenate(net, x, shape):
    axis = int(net.rng.integers(len(shape)))
    rest = np.delete(shape, axis).tolist()
    suited = [
        name
        for name, other in net.shapes.items()
        if len(other) == len(shape) and np.delete(other, axis).tolist() == rest
    ]
    return net.model.add("Concat", x, net.pick(*suited), axis=axis)


def move(net, x, shape):
    add, rank = net.model.add, len(shape)
    axis = int(net.rng.integers(rank))
    match net.pick("transpose", "transpose", "reshape", "flatten", "slice", "gather", "pad"):
        case "transpose":
            return add("Transpose", x, perm=net.rng.permutation(rank).tolist())
        case "reshape":
            return add("Reshape", x, net.rng.permutation(shape))
        case "flatten":
            return add("Flatten", x, axis=axis)
        case "slice":
            start, step = net.rng.integers(shape[axis]), net.pick(1, 1, 2, -1)
            return add("Slice", x, [start], [99 * step], [axis], [step])
        case "gather":
            return add("Gather", x, net.rng.integers(shape[axis], size=net.pick(1, 3)), axis=axis)
    mode = net.pick("constant", "constant", "edge", "reflect")
    return add("Pad", x, [net.pick(0, 0, min(n - 1, 2)) for n in shape * 2], mode=mode)


def resize(net, x, shape):
    if len(shape) != 4:
        return None
    scales = [1.0, 1.0, net.pick(1.0, 2.0, 1.5), net.pick(2.0, 3.0)]
    return net.model.add("Resize", x, "", scales, mode=net.pick("nearest", "linear"))


def reduce(net, x, shape):
    axes = net.rng.permutation(len(shape))[: net.pick(1, 2)]
    keep = net.pick(0, 1) if len(shape) - len(axes) > 1 else 1
    return net.model.add(net.pick("ReduceMean", "ReduceMax", "ReduceSum"), x, axes, keepdims=keep)


def normalise(net, x, shape):
    add, axis, channels = net.model.add, int(net.rng.integers(len(shape))), shape[1]
    match net.pick("softmax", "batch", "layer"):
        case "softmax":
            return add(net.pick("Softmax", "LogSoftmax"), x, axis=axis)
        case "batch":
            statistics = net.rng.uniform(0.5, 2, (4, channels))
            return add("BatchNormalization", x, *statistics)
    return add(
        "LayerNormalization", x, *net.rng.normal(size=(2, *shape[axis:])), axis=axis, epsilon=0.01
    )


def product(net, x, shape):
    order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
    return net.model.add(
        "MatMul", net.model.add("Tanh", x), net.model.add("Transpose", x, perm=order)
    )


def recurrent(net, x, shape):
    if len(shape) != 3:
        return None
    add, (kind, gates) = net.model.add, net.pick(("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, units = net.pick("forward", "reverse", "bidirectional"), net.pick(1, 2, 5)
    sides = 2 if direction == "bidirectional" else 1
    weights = [net.weights(sides, gates * units, n) for n in (shape[2], units)]
    start = net.pick("", net.rng.normal(size=(sides, shape[0], units)))
    reset = {"linear_before_reset": net.pick(0, 1)} if kind == "GRU" else {}
    steps, bias = add("Transpose", x, perm=[1, 0, 2]), net.weights(sides, 2 * gates * units)
    options = {"direction": direction, "hidden_size": units, **reset}
    return net.pick(*add(kind, steps, *weights, bias, "", start, outputs=2, **options))


LAYERS = (
    *(convolution, convolution, convolution, pool, dense, dense, activation, activation),
    *(arithmetic, arithmetic, concatenate, move, move, move, resize, reduce, normalise),
    *(product, recurrent),
)


def check(seed, folder, emulated):
    net = Network(seed)
    graph = load_model(net.model.save(folder, *net.unread))
    host = on_host(graph, [net.x])
    theirs = in_runtime(net.model.proto(*net.unread), x=net.x)
    for name, got, wanted in zip(net.unread, host, theirs, strict=True):
        assert got.shape == wanted.shape, name
        # Integer kernels round a few values the other way, and later layers spread that.
        assert sqnr_db(wanted, got) > (20 if net.quantised else 90), (name, sqnr_db(wanted, got))
    if emulated:
        board, mode = BOARDS[seed // 3 % len(BOARDS)], ("speed", "ram")[seed // 18 % 2]
        device = on_device(graph, [net.x], board, mode)
        floor = 30 if net.quantised else 90  # a float between integers may round either way
        for name, got, wanted in zip(net.unread, device, host, strict=True):
            assert sqnr_db(wanted, got) > floor, (name, board, mode, sqnr_db(wanted, got))


if __name__ == "__main__":
    failures, seeds = 0, range(int(sys.argv[2]), int(sys.argv[3]))
    with tempfile.TemporaryDirectory() as scratch:
        for number in seeds:
            try:
                check(number, Path(scratch), sys.argv[1] == "device")
            except Exception as error:
                failures += 1
                print(number, repr(error)[:300], flush=True)
    print(f"{len(seeds)} networks, {failures} failed")
    sys.exit(bool(failures))

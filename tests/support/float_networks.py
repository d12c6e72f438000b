"""Seeded float networks for the quantiser to work on."""

import numpy as np

from nnmcu import ops
from nnmcu.importers import load_model
from nnmcu.importers.cells import Gru, Lstm, SimpleRnn, recur
from nnmcu.ir.graph import State, Tensor


def float_classes(model, data):
    """The classes that the float model gives the samples of an .npz file, for use as labels."""
    (scores,) = ops.evaluate(load_model(model), [np.load(data)["x"]], real=True)
    return scores.reshape(len(scores), -1).argmax(1)


class Net(ops.Builder):
    """A builder with random weights. Each layer with weights gets a name of its own."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)
        self.inputs, self.states = [], []

    def input(self, *shape, **fields):
        self.inputs.append(Tensor(f"x{len(self.inputs)}", shape, **fields))
        return self.inputs[-1]

    def graph(self, *outputs):
        return self.finish(self.inputs, outputs, self.states)

    def samples(self, count):
        return [self.rng.normal(size=(count, *x.shape)).astype(np.float32) for x in self.inputs]

    def weights(self, kind, *shape, rows=1.0, columns=1.0, **fields):
        """`rows` and `columns` scale each output's and each input's weights."""
        rows = np.reshape(rows, (-1, *[1] * (len(shape) - 1)))
        weights = self.rng.normal(size=shape) / np.prod(shape[1:]) ** 0.5 * rows * columns
        bias = self.rng.normal(size=shape[0]) * 0.2 * rows.ravel()
        return kind(weights=weights.astype(np.float32), bias=bias.astype(np.float32), **fields)

    def named(self, name, op, *inputs):
        self.layer = name or f"layer{len(self.nodes)}"
        return self.add(op, *inputs)

    def dense(self, x, channels, name=None, **fields):
        return self.named(name, self.weights(ops.Dense, channels, x.shape[-1], **fields), x)

    def conv(self, x, channels, **fields):
        window = ops.Window((3, 3)).same(*x.shape[1:3])
        op = self.weights(ops.Conv, channels, 3, 3, x.shape[-1], window=window, **fields)
        return self.named(None, op, x)

    def depthwise(self, x, multiplier=1, **fields):
        window = ops.Window((3, 3)).same(*x.shape[1:3])
        op = self.weights(ops.Depthwise, x.shape[-1] * multiplier, 3, 3, window=window, **fields)
        return self.named(None, op, x)

    def cell(self, kind, features, units):
        def products(gates):
            return (self.weights(ops.Dense, gates * units, n, rows=0.8) for n in (features, units))

        def activation(name):
            return lambda builder, x: builder.add(ops.Unary(name), x)

        sigmoid, tanh = activation("sigmoid"), activation("tanh")
        if kind == "rnn":
            return SimpleRnn(*products(1), tanh)
        if kind.startswith("gru"):
            return Gru(*products(3), sigmoid, tanh, reset_after=kind == "gru")
        if kind == "lstm":
            return Lstm(*products(4), sigmoid, tanh, tanh)
        peepholes = self.rng.normal(size=(3, units)).astype(np.float32) / 4
        extras = {"peepholes": peepholes, "coupled": True, "cell_clip": 1.5}
        return Lstm(*products(4), sigmoid, tanh, activation("softsign"), **extras)

    def recurrent(self, kind, x, units, stateful=False, reverse=False):
        """Every step's output, for `x` of shape [steps, 1, features]."""
        self.layer = kind
        cell = self.cell(kind, x.shape[-1], units)
        zeros = [np.zeros((1, width), np.float32) for width in cell.widths]
        first = [Tensor("state", z.shape) if stateful else ops.constant(z) for z in zeros]
        sequence, last = recur(self, cell, x, first, reverse)
        if stateful:
            self.states += map(State, first, last, zeros)
        return sequence


def random_network(seed):
    """Branches, and layers of every kind, on an image of odd shape."""
    net = Net(seed)

    def pick(*options):
        return options[net.rng.integers(len(options))]

    def scales(count):
        return 2 ** net.rng.uniform(-1, 1, count)

    def clamp():
        return pick(ops.NO_CLAMP, ops.RELU, (0.0, 6.0), (-1.0, 1.0))

    def join(x):
        other = pick(*(each for each in made if each.shape[:3] == x.shape[:3]))
        if other.shape != x.shape or pick(True, False):
            return net.add(ops.Concat(3), x, other)
        return net.binary(pick("add", "mul", "max"), x, net.conv(other, x.shape[3]))

    def recurrent(x):
        steps = net.reshape(x, (-1, 1, x.shape[3]))
        y = net.recurrent(pick("rnn", "gru", "lstm"), steps, 4, reverse=pick(True, False))
        return net.reshape(y, (*x.shape[:3], 4))

    functions = "sigmoid", "tanh", "gelu", "swish", "hard_swish", "softplus", "abs", "elu"
    steps = [
        lambda x: net.conv(x, (n := pick(3, 4, 8)), rows=scales(n), clamp=clamp()),
        lambda x: net.depthwise(x, pick(1, 2), clamp=clamp()),
        lambda x: net.dense(x, pick(2, 5), clamp=clamp()),
        lambda x: net.add(ops.Unary(pick(*functions), 1.0), x),
        lambda x: net.binary(pick("add", "sub", "mul", "div", "prelu"), x, scales(x.shape[3])),
        lambda x: net.add(
            ops.Pool(pick("max", "average"), ops.Window((2, 2)).same(*x.shape[1:3])), x
        ),
        lambda x: net.add(ops.Pad(((0, 0), (1, 0), (0, 1), (0, 0)), pick(0.0, -1.0)), x),
        lambda x: net.add(ops.Reduce(pick("mean", "sum", "max"), (pick(1, 2),)), x),
        lambda x: net.transpose(x, pick((0, 2, 1, 3), (0, 3, 1, 2))),
        lambda x: net.add(ops.Softmax(log=pick(True, False)), net.dense(x, 4, rows=2)),
        lambda x: net.add(ops.Normalize(1e-3), net.dense(x, 8)),
        lambda x: net.add(ops.MatMul(), x, net.transpose(x, (0, 1, 3, 2))),
        join,
        recurrent,
    ]
    made = [net.input(1, pick(1, 3, 5), pick(2, 4), pick(1, 3, 4))]
    for _ in range(pick(1, 3, 5)):
        made.append(pick(*steps)(made[-1]))
    return net, net.graph(*{made[-1]: None, pick(*made[1:]): None})

"""Seeded random networks over a window of time, and the windows that a stream passes through."""

from dataclasses import replace

import numpy as np

from nnmcu import ops
from support.layers import Layers, samples


def windows(port, hops, window, axis):
    """After each hop of raw values, the latest window. Before the stream, the signal was zero."""
    signal = np.concatenate(list(hops), axis)
    shape = (*signal.shape[:axis], window, *signal.shape[axis + 1 :])
    signal = np.concatenate([port.tensor.to_raw(np.zeros(shape)), signal], axis)
    hop = hops.shape[axis + 1]
    ends = range(window + hop, signal.shape[axis] + 1, hop)
    return np.stack([signal.take(range(end - window, end), axis) for end in ends])


class TimeNetwork:
    """Layers on [1, height, width, channels], where time is the height or the width."""

    def __init__(self, seed, dtype="int8"):
        self.rng = np.random.default_rng(seed)
        self.layers = Layers(self.rng, dtype, mixed=False)
        self.pick, self.count, self.builder = (
            self.layers.pick,
            self.layers.count,
            self.layers.builder,
        )
        self.time = self.pick(1, 1, 2)

    def build(self):
        """The graph, its time axis and a hop."""
        steps, bins, channels = self.count(40, 12), self.pick(1, 1, 3, 4), self.pick(1, 3, 8)
        hop, axis = min(self.pick(1, 1, 2, 3, 4, 6, self.count(steps)), steps), self.time
        entry = self.pick("plain", "plain", "flat", "channels first")
        if entry == "flat" and self.time == 1:
            x = self.layers.input(1, steps * bins * channels)
            x = self.builder.reshape(x, (1, steps, bins, channels))
            hop = self.pick(hop * bins * channels, hop * bins * channels, hop)
        elif entry == "channels first":
            x = self.layers.input(1, channels, *self.pair(steps, bins))
            x, axis = self.builder.transpose(x, (0, 2, 3, 1)), axis + 1
        else:
            x = self.layers.input(1, *self.pair(steps, bins), channels)
        kinds = [self.conv] * 4 + [self.depthwise, self.pool, self.residual] * 2
        kinds += [self.pad, self.mirror, self.crop, self.emphasis, self.gate, self.position]
        kinds.append(self.upsample)
        made = []
        for number in range(self.count(6, 2)):
            self.builder.layer = f"layer{number}"
            made.append(x := self.pick(*kinds)(x))
        self.builder.layer = "head"
        outputs = [self.pick(self.dense, self.mean, self.last_step, self.rows, lambda x: x)(x)]
        if self.rng.random() < 0.2:
            outputs.append(self.pick(*made))
        return self.builder.finish(self.layers.inputs, outputs), axis, hop

    def pair(self, along_time, across):
        return (along_time, across) if self.time == 1 else (across, along_time)

    def along_time(self, x, value, others):
        return tuple(value if axis == self.time else others for axis in range(len(x.shape)))

    def window(self, x, keeps_length=False, pool=False):
        steps, size = x.shape[self.time], self.pick(1, 2, 3, 3, 5)
        stride = 1 if keeps_length else self.pick(1, 1, 1, 2, 2, 3)
        dilation = 1 if pool else self.pick(1, 1, 1, 2, 4)
        gap, across = (size - 1) * dilation, self.pick(1, 3)
        sides = [(gap // 2, gap - gap // 2), (gap, 0)]
        if not keeps_length and steps > gap:
            most = gap if pool else gap + 2
            sides += [(0, 0)] * 4 + [(self.count(most, 0), self.count(most, 0))]
        padding = self.pair(self.pick(*sides), (across // 2,) * 2)
        return ops.Window(
            self.pair(size, across), self.pair(stride, 1), self.pair(dilation, 1), padding
        )

    def conv(self, x, keeps_shape=False):
        window, channels = self.window(x, keeps_shape), self.pick(2, 4, 8)
        shape = x.shape[3] if keeps_shape else channels, *window.size, x.shape[3]
        return self.layers.weighted(ops.Conv, shape, x, window=window)

    def depthwise(self, x):
        window = self.window(x)
        return self.layers.weighted(ops.Depthwise, (x.shape[3], *window.size), x, window=window)

    def pool(self, x):
        window = self.window(x, pool=True)
        counted = self.pick(((0, 0), (0, 0)), window.padding)
        return self.layers.add(ops.Pool(self.pick("max", "average"), window, counted), x)

    def residual(self, x):
        y = self.conv(x, keeps_shape=True)
        if self.rng.random() < 0.3 and y.quant is None:
            return self.layers.add(ops.Concat(3), x, y)
        return self.layers.add(ops.Binary("add"), x, y, to=self.layers.storage())

    def pad(self, x):
        amounts = self.along_time(x, (self.count(4, 0), self.count(4, 0)), (0, 0))
        return self.layers.add(ops.Pad(amounts, self.pick(0.0, 0.5)), x)

    def mirror(self, x):
        indices = np.pad(np.arange(x.shape[self.time]), self.count(3), "reflect")
        return self.layers.add(ops.Take(self.time, tuple(indices.tolist())), x)

    def upsample(self, x):
        indices = np.arange(x.shape[self.time]).repeat(self.pick(2, 3))[self.pick(0, 1) :]
        return self.layers.add(ops.Take(self.time, tuple(indices.tolist())), x)

    def crop(self, x):
        steps = x.shape[self.time]
        kept = range(steps)[self.count(steps // 4, 0) : steps - self.count(steps // 4, 0)]
        return self.builder.slice(x, self.time, kept[:: self.pick(1, 1, 2, -1)])

    def emphasis(self, x):
        """Each step less the one before it, with the first step as it is."""
        steps = range(x.shape[self.time])
        if len(steps) == 1:
            return x
        first, later, earlier = (
            self.builder.slice(x, self.time, kept) for kept in (steps[:1], steps[1:], steps[:-1])
        )
        rises = self.layers.add(ops.Binary("sub"), later, earlier)
        return self.layers.add(ops.Concat(self.time), first, rises)

    def gate(self, x):
        """Every step depends on the whole window."""
        return self.layers.add(ops.Binary("add"), x, self.mean(x), to=self.layers.storage())

    def position(self, x):
        """A constant that differs from step to step, or that repeats every second step."""
        values = samples(self.rng, replace(x, shape=self.along_time(x, x.shape[self.time], 1)), 1)[
            0
        ]
        period = self.pick(2, 100)
        values = values.take(np.arange(x.shape[self.time]) % period, self.time)
        constant = ops.constant(values, x.quant)
        return self.layers.add(ops.Binary("add"), constant, x, to=self.layers.storage())

    def dense(self, x):
        return self.layers.weighted(ops.Dense, (3, x.size), self.builder.reshape(x, (1, -1)))

    def mean(self, x):
        return self.layers.add(ops.Reduce("mean", (self.time,)), x, to=self.layers.storage())

    def last_step(self, x):
        return self.dense(self.builder.slice(x, self.time, range(x.shape[self.time])[-1:]))

    def rows(self, x):
        x = self.layers.weighted(ops.Dense, (4, x.shape[3]), x)
        return self.layers.add(ops.Softmax(), x, to=(x.dtype, ops.SOFTMAX_QUANT.get(x.dtype)))

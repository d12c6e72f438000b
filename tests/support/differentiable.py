"""Random float graphs for the gradient rules. Each layer maps a matrix to one of the same shape."""

import functools

import numpy as np

from nnmcu import ops
from nnmcu.ir.graph import INT32, Tensor
from nnmcu.training import products

POSITIVE = {"log", "log_from_one", "reciprocal", "rsqrt", "sqrt"}


class Maker:
    """Adds layers to a builder, and collects the tensors that they take from outside it."""

    def __init__(self, rng, depth=0):
        self.rng, self.depth, self.builder, self.sources = rng, depth, ops.Builder("layer"), []

    def source(self, *shape):
        self.sources.append(Tensor("source", shape))
        return self.sources[-1]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def positive(self, x):
        return self.builder.binary("add", self.builder.add(ops.Unary("softplus"), x), 0.5)

    def shaped_as(self, y, x):
        """Any tensor, mixed into the shape of another."""
        weights = np.float32(self.rng.normal(size=(x.size, y.size)) / np.sqrt(y.size))
        mix = ops.Dense(weights=weights, bias=np.zeros(x.size, np.float32))
        return self.builder.reshape(self.builder.add(mix, self.builder.reshape(y, (-1,))), x.shape)

    def image(self, x):
        return self.shaped_as(x, Tensor("image", (self.pick(1, 2), 5, 6, self.pick(1, 2, 3))))

    def window(self):
        size, stride = (tuple(self.rng.integers(1, 4, 2).tolist()) for _ in range(2))
        window = ops.Window(size, stride, self.pick((1, 1), (1, 2)))
        return self.pick(window, window.same(5, 6))


def unary(name, m, x):
    x = (
        m.positive(x)
        if name in POSITIVE
        else m.builder.binary("mul", m.builder.add(ops.Unary("sin"), x), 3.7)
    )
    return m.builder.add(ops.Unary(name, 0.3, 0.4), x)


def binary(kind, m, x):
    other = m.source(*(m.pick(1, n) for n in x.shape))
    a, b = m.pick((x, other), (other, x))
    a, b = m.positive(a) if kind == "pow" else a, m.positive(b) if kind == "div" else b
    return m.builder.add(ops.Binary(kind, clamp=m.pick(ops.NO_CLAMP, (-1.0, 1.5))), a, b)


def weighted(kind, trained, m, x):
    image, fields = m.image(x), {} if kind is ops.Dense else {"window": m.window()}
    depth, size = image.shape[-1], fields["window"].size if fields else ()
    shape = (depth * m.pick(1, 2), *size) if kind is ops.Depthwise else (m.pick(3, 9), *size, depth)
    weights, bias = (np.float32(m.rng.normal(size=each) / 2) for each in (shape, shape[0]))
    op = kind(weights=weights, bias=bias, clamp=m.pick(ops.NO_CLAMP, ops.RELU), **fields)
    if not trained:
        return m.shaped_as(m.builder.add(op, image), x)
    padded = products.padded(m.builder, image, products.window_of(op))
    product = products.layer_product(op, padded.shape, *op.shapes(image.shape))
    addend = m.pick([], [product.shape])
    y = m.builder.add(product, padded, *(m.source(*each) for each in (shape, *addend)))
    return m.shaped_as(y, x)


def pool(kind, m, x):
    window = m.window()
    window = ops.Window(window.size, window.stride)
    op = ops.Pool(kind, m.pick(window, window.same(5, 6)))
    return m.shaped_as(m.builder.add(op, m.image(x)), x)


def reduce(kind, m, x):
    op = ops.Reduce(kind, m.pick((1,), (1, 2), (0, 3), (0, 1, 2, 3)))
    return m.shaped_as(m.builder.add(op, m.image(x)), x)


def moved(make, m, x):
    return m.shaped_as(m.builder.add(make(m), m.image(x)), x)


def random_slice(m):
    rows = m.pick(range(1, 4), range(4, -1, -1), range(0, 5, 2), range(3, -1, -2))
    return ops.Slice((range(1), rows, m.pick(range(6), range(2, 3), range(1, 6, 3)), range(1)))


def gates(m, x):
    image = m.image(x)
    a, b = (m.builder.slice(image, 2, kept) for kept in (range(3, 6), range(3)))
    parts = m.builder.binary("mul", a, b), ops.constant(np.ones(a.shape)), a
    return m.shaped_as(m.builder.add(ops.Concat(m.pick(0, 2)), *parts), x)


def select(m, x):
    other = m.source(*x.shape)
    return m.builder.add(ops.Select(), m.builder.add(ops.Compare(">"), x, other), x, other)


def gather(m, x):
    indices = ops.constant(np.array([[0, -1, 9], [1, 1, 3]], INT32))
    return m.shaped_as(
        m.builder.add(ops.Gather(), m.shaped_as(x, Tensor("table", (4, 3))), indices), x
    )


def matmul(m, x):
    a = m.shaped_as(x, Tensor("a", (m.pick(1, 2), 3, 4)))
    return m.shaped_as(m.builder.add(ops.MatMul(), a, m.source(m.pick(1, 2), 4, 5)), x)


def loop(m, x):
    """Two carries, a sequence and whatever its layers capture. It may hold another loop."""
    inner, steps = Maker(m.rng, m.depth + 1), m.pick(1, 3, 4)
    first, second, step = (Tensor("inner", x.shape) for _ in range(3))
    y = inner.builder.binary("add", first, step)
    names = list(m.rng.choice([name for name in LAYERS if name != "loop"], 2))
    for name in names + (["loop"] if m.depth == 0 and m.pick(0, 0, 1) else []):
        y = inner.builder.add(ops.Unary("tanh"), LAYERS[name](inner, y))
    results = [inner.builder.binary("mul", y, second), m.pick(y, first, second), y]
    body = inner.builder.finish([first, second, step, *inner.sources], results)
    op = ops.Scan(body, 2, bool(m.pick(0, 1)), len(inner.sources))
    start = m.pick(x, ops.constant(m.rng.normal(size=x.shape)))
    sequence = m.shaped_as(x, Tensor("steps", (steps, *x.shape)))
    captured = [m.source(*each.shape) for each in inner.sources]
    made = m.builder.scan(op, start, m.source(*x.shape), sequence, *captured)
    return m.builder.binary("add", m.pick(*made[:2]), m.shaped_as(m.pick(*made), x))


partial = functools.partial
LAYERS = {
    **{name: partial(unary, name) for name in ops.UNARY},
    **{kind: partial(binary, kind) for kind in ops.BINARY},
    **{f"{kind} pool": partial(pool, kind) for kind in ("max", "average")},
    **{f"{kind} along axes": partial(reduce, kind) for kind in ("mean", "sum", "max", "min")},
    **{
        f"{'trained' if trained else 'frozen'} {kind.__name__}": partial(weighted, kind, trained)
        for kind in (ops.Dense, ops.Conv, ops.Depthwise)
        for trained in (False, True)
    },
    "transpose": partial(moved, lambda m: ops.Transpose(tuple(m.rng.permutation(4).tolist()))),
    "slice": partial(moved, random_slice),
    "pad": partial(moved, lambda m: ops.Pad(((0, 0), (1, 2), (0, 1), (1, 0)), 0.5)),
    "take": partial(moved, lambda m: ops.Take(m.pick(1, 2), (4, 0, 0, 2, 4, 4))),
    "clip": partial(moved, lambda m: ops.Clip(clamp=(-0.5, 1.0))),
    "convert": partial(moved, lambda m: ops.Convert()),
    "softmax": lambda m, x: m.builder.add(ops.Softmax(m.pick(1.0, 0.7)), x),
    "log softmax": lambda m, x: m.builder.add(ops.Softmax(m.pick(1.0, 0.7), log=True), x),
    "normalize": lambda m, x: m.builder.add(ops.Normalize(0.01, bool(m.pick(0, 1))), x),
    "gates": gates,
    "select": select,
    "gather": gather,
    "matmul": matmul,
    "loop": loop,
}


def random_graph(rng, layers):
    """The builder, its sources and its result. A sum with each layer's input keeps values apart."""
    maker = Maker(rng)
    x = maker.source(2, 5)
    for name in layers:
        x = maker.builder.binary("add", x, LAYERS[name](maker, x))
    return maker.builder, maker.sources, x

"""Each rewrite fires where it should, stays away where it must, and keeps the results."""

import math
from dataclasses import replace

import numpy as np
import pytest

from nnmcu.importers.arrays import overwritten
from nnmcu.importers.cells import SimpleRnn, recur
from nnmcu.ir.fixed import Rescale
from nnmcu.ir.graph import INT8, Quant, Tensor
from nnmcu.ops import (
    RELU,
    Binary,
    Builder,
    Clip,
    Concat,
    Conv,
    Dense,
    Depthwise,
    Pad,
    Pool,
    Reduce,
    Scaling,
    Softmax,
    Table,
    Take,
    Unary,
    Weighted,
    Window,
    constant,
    evaluate,
)
from nnmcu.passes import optimize
from support.tflite_networks import assert_same

QUANT = Quant(0.05, -20)


class Model(Builder):
    def __init__(self, shape, quant=None):
        super().__init__("layer")
        self.rng = np.random.default_rng(0)
        self.x = Tensor("x", shape, INT8, quant) if quant else Tensor("x", shape)

    def layer_of(self, kind, x, shape, edit=None, **fields):
        """`edit` changes the raw weights and the bias in place."""
        weights, bias = self.rng.integers(-60, 60, shape), self.rng.integers(-900, 900, shape[0])
        if edit:
            edit(weights, bias)
        scale = np.full(shape[0], 0.02 / math.sqrt(weights[0].size))
        scaling = Scaling(x.scale if x.quant else 0.05, scale, Rescale.tflite(scale))
        op = kind(weights=weights.astype(INT8), bias=bias, scaling=scaling, **fields)
        return self.add(op if x.quant else op.dequantized(), x)

    def dense(self, x, channels=4, **options):
        return self.layer_of(Dense, x, (channels, x.shape[-1]), **options)

    def conv(self, x, channels=4, same=False, **options):
        window = Window((3, 3)).same(*x.shape[1:3]) if same else Window((3, 3))
        return self.layer_of(Conv, x, (channels, 3, 3, x.shape[-1]), window=window, **options)

    def depthwise(self, x, multiplier=1, **options):
        window = Window((3, 3)).same(*x.shape[1:3])
        return self.layer_of(
            Depthwise, x, (x.shape[-1] * multiplier, 3, 3), window=window, **options
        )

    def unary(self, function, x, *parameters):
        op = Unary(function, *parameters)
        return self.add(op.quantize([x], x) if x.quant else op, x)

    def norm(self, x, least=0.5):
        gain, offset = self.rng.uniform(least, 2, (2, x.shape[-1]))
        return self.binary("add", self.binary("mul", x, gain), offset)

    def optimized(self, *outputs):
        graph = self.finish([self.x], outputs)
        samples = [self.x.to_raw(self.rng.normal(0, 3, (16, *self.x.shape)))]
        better = optimize(graph)
        assert_same(evaluate(better, samples), evaluate(graph, samples))
        assert optimize(better) is better
        return better

    def ops(self, *outputs):
        """The names of the ops that are left, but for reshapes, which cost nothing."""
        return names(self.optimized(*outputs))


def names(graph):
    def name(op):
        text = op.function if isinstance(op, Unary) else getattr(op, "kind", type(op).__name__)
        return f"{text}{op.channels}" if isinstance(op, Weighted) else text

    return " ".join(text for node in graph.nodes if (text := name(node.op)) != "Reshape")


@pytest.fixture(params=[None, QUANT], ids=["float", "int8"])
def m(request):
    return Model((1, 6, 6, 4), request.param)


@pytest.fixture
def f():
    return Model((1, 6, 6, 4))


@pytest.fixture
def q():
    return Model((1, 6, 6, 4), QUANT)


def test_idle_moves_go(m):
    y = m.add(Pad(((0, 0),) * 4), m.add(Concat(1), m.add(Take(1, (*range(6),)), m.x)))
    y = m.slice(m.slice(y, 2, range(5, -1, -1)), 2, range(5, -1, -1))
    assert m.optimized(m.reshape(m.reshape(y, [-1]), y.shape)).nodes == ()


def test_a_slice_of_one_part_needs_no_concatenation(m):
    joined = m.add(Concat(3), m.dense(m.x, 3), m.dense(m.x, 5))
    assert m.ops(m.slice(joined, 3, range(3, 8))) == "Dense5"
    assert "Concat" in m.ops(m.slice(joined, 3, range(2, 8)))


def test_a_norm_and_a_relu_fold_into_the_groups_of_a_layer(f):
    def after(*parts):
        return f.ops(f.add(Clip(clamp=RELU), f.norm(f.add(Concat(3), *parts))))

    assert after(f.dense(f.x, 3), f.dense(f.x, 5)) == "Dense3 Dense5 Concat"
    assert after(f.dense(f.x, 3), f.x) == "Dense3 Concat mul add"


def test_duplicates_are_computed_once(m):
    assert m.ops(m.unary("tanh", m.x), m.unary("tanh", m.x), m.unary("sin", m.x)) == "tanh sin"


def test_padding_and_cropping_go_into_the_window(m):
    padded = m.add(Pad(((2, 2), (2, 2), (0, 0))), m.reshape(m.x, (6, 6, 4)))
    y = m.conv(m.reshape(padded, (1, 10, 10, 4)))
    assert m.ops(m.slice(m.slice(y, 1, range(6)), 2, range(1, 8))) == "Conv4"


@pytest.mark.parametrize(
    "op", [Pad(((0, 0), (1, 1), (1, 1), (0, 0)), 1.0), Pad(((0, 0),) * 3 + ((1, 0),))]
)
def test_other_padding_stays(m, op):
    assert m.ops(m.conv(m.add(op, m.x))) == "Pad Conv4"


def test_depthwise_on_one_channel_is_a_convolution(m):
    assert m.ops(m.depthwise(m.dense(m.x, 1), 8)) == "Dense1 Conv8"


@pytest.mark.parametrize("clamp", [(-0.3, 0.7), (-2.0, -1.0)])
def test_a_clip_goes_into_its_producer_through_moves(m, clamp):
    y = m.transpose(m.reshape(m.dense(m.x, clamp=RELU), (6, 24)), (1, 0))
    clip = Clip(Rescale.tflite(1.0) if y.quant else None, clamp=clamp)
    assert m.ops(m.add(clip, y)) == "Dense4 Transpose"
    assert "Clip" in m.ops(m.add(clip, y), y)


def test_batch_norm_goes_into_the_layer_before(f):
    assert f.ops(f.binary("sub", 1, f.binary("div", f.norm(f.depthwise(f.x)), 3))) == "Depthwise4"


def test_batch_norm_goes_through_pooling_and_flatten_into_the_layer_after(f):
    pool, y = Pool("max", Window((2, 2), (2, 2))), f.conv(f.x, clamp=RELU)
    assert f.ops(f.dense(f.reshape(f.add(pool, f.norm(y)), (1, -1)))) == "Conv4 max Dense4"
    assert f.ops(f.add(pool, f.norm(y, least=-9))) == "Conv4 mul max add"


def test_an_offset_stays_before_zero_padding_or_if_it_is_large(f):
    assert f.ops(f.conv(f.norm(f.x), same=True)) == "mul add Conv4"
    assert f.ops(f.dense(f.binary("sub", f.x, 101325))) == "sub Dense4"


def test_an_offset_goes_through_a_sum_and_a_scale_into_softmax(f):
    y = f.binary("add", f.binary("add", f.dense(f.x), f.dense(f.x)), np.arange(4.0))
    assert f.ops(f.add(Softmax(), f.binary("mul", y, 0.3))) == "Dense4 Dense4 add Softmax"


def test_spelt_out_activations_are_recognised(f):
    x, binary = f.x, f.binary
    relu6 = f.add(Clip(clamp=(0, 6)), binary("add", x, 3))
    erf = binary("add", f.unary("erf", binary("div", x, 2**0.5)), 1)
    assert f.ops(binary("mul", f.unary("sigmoid", x), x)) == "swish"
    assert f.ops(binary("div", binary("mul", x, relu6), 6)) == "hard_swish"
    assert f.ops(binary("mul", binary("mul", x, erf), 0.5)) == "gelu"
    assert f.ops(binary("mul", x, f.unary("hard_sigmoid", x, 0.2, 0.5))) == "hard_sigmoid mul"


def test_spelt_out_layer_normalisation_is_recognised(f):
    centred = f.binary("sub", f.x, f.add(Reduce("mean", (3,)), f.x))
    variance = f.add(Reduce("mean", (3,)), f.unary("square", centred))
    inside, outside = f.unary("sqrt", f.binary("add", variance, 1e-5)), f.unary("sqrt", variance)
    assert f.ops(f.binary("div", centred, inside)) == "Normalize"
    assert "Normalize" not in f.ops(f.binary("div", centred, f.binary("add", outside, 1e-5)))


def test_a_function_of_one_byte_is_one_table(q):
    def combine(kind, a, b):
        return q.add(Binary(kind).quantize([a, b], a), a, b)

    three = constant(np.full((1, 1, 1, 1), 60, INT8), Quant(0.05))
    y = combine("mul", q.x, q.unary("sigmoid", combine("add", q.x, three)))
    assert q.ops(q.unary("tanh", y)) == "Table"
    assert q.ops(combine("max", q.dense(q.x), replace(three, quant=QUANT))) == "Dense4"


@pytest.mark.parametrize(
    ("zero_point", "same", "left"),
    [(-20, True, "Conv4"), (9, False, "Conv4"), (9, True, "Table Conv4")],
)
def test_a_layer_reads_relabelled_values_as_they_are(q, zero_point, same, left):
    y = q.add(Table(np.arange(-128, 128, dtype=INT8)), q.x, to=(INT8, Quant(1.0, zero_point)))
    assert q.ops(q.conv(y, same=same)) == left


@pytest.mark.parametrize(("reverse", "step", "stacks"), [(False, 4, 0), (True, 0, 0), (True, 4, 1)])
def test_the_last_step_of_a_loop_is_its_carry(reverse, step, stacks):
    m = Model((5, 1, 3))
    for width in 3, 4:
        m.dense(Tensor("", (width,)))
    layers = [node.op for node in m.nodes]
    cell = SimpleRnn(*layers, lambda inner, x: inner.add(Unary("tanh"), inner.binary("add", x, 1)))
    sequence, _ = recur(m, cell, m.x, [constant(np.zeros((1, 4)))], reverse)
    scan = m.optimized(m.slice(sequence, 0, range(step, step + 1))).nodes[0]
    assert len(scan.outputs) == 1 + stacks
    assert names(scan.op.body) == "Dense4 Dense4 add tanh"


def test_max_pooling_goes_before_a_table_that_never_falls(q):
    pool = Pool("max", Window((2, 2), (2, 2)))
    assert q.ops(q.add(pool, q.unary("tanh", q.x))) == "max tanh"
    assert q.ops(q.add(pool, q.unary("hard_swish", q.x))) == "hard_swish max"


def kill(count, bias_of_dead):
    def edit(weights, bias):
        weights[:count], bias[:count] = 0, bias_of_dead

    return edit


def test_dead_channels_go_through_depthwise_pooling_and_flatten(m):
    y = m.depthwise(m.conv(m.x, 16, edit=kill(9, -500), clamp=RELU))
    y = m.unary("tanh", m.add(Pool("average", Window((2, 2))), y))
    assert m.ops(m.dense(m.reshape(y, (1, -1)))) == "Conv8 Depthwise8 average tanh Dense4"


def test_a_constant_channel_stays_before_zero_padding_unless_it_is_zero(m):
    assert m.ops(m.conv(m.dense(m.x, 7, edit=kill(2, 5000)), same=True)) == "Dense7 Conv4"
    assert m.ops(m.conv(m.dense(m.x, 7, edit=kill(2, 5000)))) == "Dense5 Conv4"
    assert m.ops(m.conv(m.dense(m.x, 7, edit=kill(2, 0)), same=True)) == "Dense5 Conv4"


def test_intervals_prove_a_channel_dead_that_has_weights(q):
    def sink(weights, bias):
        bias[:4] = -200 * np.abs(weights[:4]).sum(1)

    assert q.ops(q.dense(q.dense(q.x, 8, edit=sink, clamp=RELU))) == "Dense4 Dense4"


def test_unread_channels_go_from_both_sides_of_a_sum_but_not_from_an_output(f):
    def ignore(weights, bias):
        weights[:, :4] = 0

    y = f.binary("add", f.dense(f.x, 8), f.dense(f.x, 8))
    assert f.ops(f.dense(y, 3, edit=ignore)) == "Dense4 Dense4 add Dense3"
    assert f.ops(f.dense(y, 3, edit=ignore), y) == "Dense8 Dense8 add Dense3"


@pytest.mark.parametrize("spelling", ["maximum", "two relus"])
def test_a_prelu_that_is_spelt_out(f, spelling):
    slopes = [0.1, 0.5, -0.2, 0.9]
    if spelling == "maximum":
        y = f.binary("max", f.x, f.binary("mul", slopes, f.x))
    else:
        above, below = (f.add(Clip(clamp=RELU), x) for x in (f.x, f.unary("neg", f.x)))
        y = f.binary("sub", above, f.binary("mul", below, slopes))
    assert f.ops(y) == "prelu"


def test_what_only_looks_like_a_prelu_stays(f):
    steep = f.binary("max", f.x, f.binary("mul", f.x, [0.1, 0.5, 2, 0.9]))
    raised = f.binary("max", f.x, f.binary("add", f.binary("mul", f.x, 0.1), 1e-4))
    assert "prelu" not in f.ops(steep, raised)


def test_zeros_between_taps_become_a_dilation(m):
    def thin(weights, bias):
        weights[:, 1] = 0

    (node,) = m.optimized(m.depthwise(m.x, edit=thin)).nodes
    assert (node.op.window.size, node.op.window.dilation) == ((2, 3), (2, 1))


@pytest.mark.parametrize("quant", [None, QUANT])
def test_a_banded_matrix_is_split_and_a_sparse_one_is_not(quant):
    def banded(weights, bias):
        weights *= abs(np.arange(40)[:, None] * 5 - np.arange(200)) < 6

    def sparse(weights, bias):
        weights *= model.rng.random(weights.shape) < 0.1

    model = Model((1, 3, 200), quant)
    graph = model.optimized(model.dense(model.x, 40, edit=banded))
    assert sum(n.op.weights.size for n in graph.nodes if isinstance(n.op, Dense)) < 40 * 200 / 3
    assert model.ops(model.dense(model.x, 40, edit=sparse)) == "Dense40"


def test_updates_that_cover_a_cache_are_one_concatenation(m):
    cache = m.x
    for start in (0, 2, 4):
        block = m.unary("tanh", m.slice(cache, 2, range(start, start + 2)))
        cache = overwritten(m, cache, block, (0, 0, start, 0))
    assert sorted(m.ops(cache).split()) == ["Concat", *["Slice"] * 3, *["tanh"] * 3]


def test_one_dilated_step_transposes_only_the_rows_that_it_reads():
    model = Model((1, 4, 11, 6))
    x, window = model.transpose(model.x, (0, 2, 3, 1)), Window((3, 3), dilation=(5, 1))
    graph = model.optimized(model.layer_of(Depthwise, x, (4, 3, 3), window=window))
    assert names(graph) == "Slice Transpose Depthwise4"


@pytest.mark.parametrize(("axes", "found"), [((2, 3), True), ((1, 2), False)])
def test_a_normalisation_over_several_axes(f, axes, found):
    centred = f.binary("sub", f.x, f.add(Reduce("mean", axes), f.x))
    variance = f.add(Reduce("mean", axes), f.unary("square", centred))
    y = f.binary("div", centred, f.unary("sqrt", f.binary("add", variance, 1e-5)))
    assert (f.ops(y) == "Normalize") == found

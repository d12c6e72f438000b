"""A streamed graph gives the outputs of the windowed one, with less work."""

import numpy as np
import pytest

from nnmcu import ops
from nnmcu.boards import load_board
from nnmcu.kernels.catalogue import count_macs
from nnmcu.ops.spectra import Spectrogram
from nnmcu.passes.streaming import stream
from nnmcu.plan import plan
from support.layers import SEEDS, Layers, samples
from support.running import assert_runs_exactly, plan_at_random
from support.streams import TimeNetwork, windows

BOARD = "nucleo_l4r5zi"
MACHINE = load_board(BOARD).machine


def macs(graph):
    return sum(map(count_macs, graph.nodes))


def hops_for(rng, streamed, graph, axis):
    """Enough of them for the first to have left the window, or else a hundred."""
    hop = streamed.inputs[0].tensor
    return samples(rng, hop, min(graph.inputs[0].tensor.shape[axis] // hop.shape[axis] + 6, 100))


def assert_equal_on_windows(rng, graph, streamed, axis):
    hops, port = hops_for(rng, streamed, graph, axis), graph.inputs[0]
    peaks = []  # float sums round in another order, in proportion to the values within them
    wanted = ops.evaluate(
        graph,
        [windows(port, hops, port.tensor.shape[axis], axis)],
        observe=lambda _, values: peaks.append(np.abs(values).max()),
    )
    for got, want in zip(ops.evaluate(streamed, [hops]), wanted, strict=True):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * max(peaks))
        else:
            np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("first", range(0, 200 * len(SEEDS), 25))
def test_random_networks_equal_their_windowed_originals(first):
    for seed in range(first, first + 25):
        network = TimeNetwork(seed, ("int8", "int8", "int16", "float32")[seed % 4])
        graph, axis, hop = network.build()
        streamed = stream(graph, hop, axis, longest_period=network.pick(16, 16, 16, 1, 0)).graph
        assert macs(streamed) <= macs(graph), seed
        assert_equal_on_windows(network.rng, graph, streamed, axis)


@pytest.mark.parametrize("seed", range(12 * len(SEEDS)))
def test_the_device_equals_the_host(seed):
    network = TimeNetwork(seed, ("int8", "int8", "int16")[seed % 3])
    graph, axis, hop = network.build()
    streamed, rng = stream(graph, hop, axis), network.rng
    board = network.pick(BOARD, BOARD, "pico")
    machine = load_board(board).machine
    if seed % 2:
        program = plan_at_random(rng, streamed.graph, machine, grow_states=seed % 4 == 1)
    else:
        program = plan(streamed.graph, machine, network.pick("speed", "ram"), streamed.origins)
    assert_runs_exactly(rng, program, board, inputs=[hops_for(rng, streamed.graph, graph, axis)])


@pytest.mark.parametrize("seed", range(12 * len(SEEDS)))
def test_a_front_end_streams_with_its_model(seed):
    layers = Layers(np.random.default_rng(seed), "float32")
    length, frame_hop = layers.pick(16, 24, 32), layers.pick(4, 8, 20)
    spectrogram = Spectrogram(
        window=np.hanning(length),
        fft_length=32,
        hop=frame_hop,
        padding=layers.pick((0, 0), (length // 2,) * 2, (-3, 5)),
        reflect=layers.pick(False, True),
        power=2,
        offset=0.01,
        log=True,
    )
    x = layers.builder.add(spectrogram, layers.input(1, 400))
    x = layers.builder.reshape(x, (1, -1, 1, 17))
    x = layers.weighted(ops.Conv, (4, 3, 1, 17), x, window=ops.Window((3, 1)))
    graph = layers.builder.finish(layers.inputs, [x])
    streamed = stream(graph, frame_hop * layers.pick(1, 2, 3, 5) // layers.pick(1, 1, 2), 1)
    assert streamed.recomputed == ()
    assert_equal_on_windows(layers.rng, graph, streamed.graph, 1)


def stack(steps, *windows):
    """Convolutions of 16 channels along time, and then the mean of all steps."""
    layers = Layers(np.random.default_rng(0), "int8", mixed=False)
    x = layers.input(1, steps, 1, 16)
    for number, window in enumerate(windows):
        layers.builder.layer = f"conv{number}"
        x = layers.weighted(ops.Conv, (16, *window.size, 16), x, window=window)
    layers.builder.layer = "mean"
    return layers.builder.finish(layers.inputs, [layers.add(ops.Reduce("mean", (1,)), x)])


ROW_MACS = 3 * 16 * 16


def test_without_padding_each_layer_computes_one_hop():
    streamed = stream(stack(64, *[ops.Window((3, 1))] * 3), 2, 1)
    assert macs(streamed.graph) == 3 * 2 * ROW_MACS
    assert streamed.recomputed == ("mean",)
    assert [state.before.shape[1] for state in streamed.graph.states] == [2, 2, 2, 56]


def test_only_the_rows_that_padding_reaches_are_computed_again():
    same = ops.Window((3, 1)).same(64, 1)
    assert macs(stream(stack(64, same, same), 1, 1).graph) == (3 + 5) * ROW_MACS


def test_a_stride_that_does_not_divide_the_hop_reuses_an_earlier_call():
    graph = stack(64, ops.Window((3, 1), (2, 1)), ops.Window((3, 1), (2, 1)))
    assert macs(stream(graph, 1, 1).graph) == 2 * ROW_MACS
    assert stream(graph, 1, 1, longest_period=1).recomputed == ("conv0", "conv1", "mean")


def test_layers_behind_upsampling_reuse_their_rows():
    layers = Layers(np.random.default_rng(0), "int8", mixed=False)
    x = layers.add(ops.Take(1, tuple(n // 2 for n in range(64))), layers.input(1, 32, 1, 16))
    x = layers.weighted(ops.Conv, (16, 3, 1, 16), x, window=ops.Window((3, 1)))
    assert macs(stream(layers.builder.finish(layers.inputs, [x]), 1, 1).graph) == 2 * ROW_MACS


def test_a_dilated_layer_reads_only_its_taps():
    streamed = stream(stack(200, ops.Window((3, 1), dilation=(64, 1))), 2, 1).graph
    (conv,) = (node for node in streamed.nodes if isinstance(node.op, ops.Conv))
    assert conv.inputs[0].shape[1] == 3 * 2


def test_each_state_is_copied_once_in_a_hop():
    streamed = stream(stack(64, *[ops.Window((9, 1))] * 3), 1, 1)
    program = plan(streamed.graph, MACHINE, origins=streamed.origins)
    copied = sum(call.writes[0].nbytes for call in program.calls if call.kind == "copy")
    hop_bytes = 16
    assert copied == sum(state.before.nbytes for state in streamed.graph.states) + hop_bytes
    assert [layer.name for layer in program.layer_numbers()] == ["conv0", "conv1", "conv2", "mean"]


def recurrent(steps, padding=(0, 0), reverse=False):
    """A convolution, and a cell over its steps. The weights do not depend on the arguments."""
    rng = np.random.default_rng(0)
    cell, outer = Layers(rng, "float32"), Layers(rng, "float32")
    h, x = cell.input(1, 4), cell.input(1, 4)
    total = cell.add(ops.Binary("add"), cell.weighted(ops.Dense, (4, 4), h), x)
    h = cell.add(ops.Unary("tanh"), total)
    scan = ops.Scan(cell.builder.finish(cell.inputs, [h, h]), 1, reverse)
    window = ops.Window((3, 1), padding=(padding, (0, 0)))
    x = outer.weighted(ops.Conv, (4, 3, 1, 2), outer.input(1, steps, 1, 2), window=window)
    outer.builder.layer = "cell"
    start = ops.constant(np.zeros((1, 4)))
    last, every = outer.builder.scan(scan, start, outer.builder.reshape(x, (-1, 1, 4)))
    return outer.builder.finish(outer.inputs, [last, every])


def test_a_recurrent_layer_starts_each_window_afresh():
    graph = recurrent(12)
    streamed = stream(graph, 2, 1)
    assert (streamed.recomputed, streamed.carried) == (("cell",), ())
    assert_equal_on_windows(np.random.default_rng(0), graph, streamed.graph, 1)
    assert stream(recurrent(12, reverse=True), 2, 1, carry=True).carried == ()


@pytest.mark.parametrize("after", [0, 1])
def test_a_carried_state_has_seen_the_whole_stream(after):
    rng, streamed = np.random.default_rng(0), stream(recurrent(12, (0, after)), 2, 1, carry=True)
    assert (streamed.recomputed, streamed.carried) == ((), ("cell",))
    hops = samples(rng, streamed.graph.inputs[0].tensor, 15)
    last, every = ops.evaluate(streamed.graph, [hops])
    whole = recurrent(32, (0, after))
    wanted = ops.evaluate(whole, [windows(whole.inputs[0], hops, 32, 1)[-1:]])
    np.testing.assert_allclose(last[-1], wanted[0][0], atol=1e-5)
    np.testing.assert_allclose(every[-1], wanted[1][0, -10 - after :], atol=1e-5)
    assert_runs_exactly(rng, plan(streamed.graph, MACHINE), BOARD, inputs=[hops], tolerance=2e-3)

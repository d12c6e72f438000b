"""Models that one scale or one width cannot hold come out right, as firmware would run them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import nnmcu
from nnmcu import ops
from nnmcu.api.verdict import judge_on_host
from nnmcu.errors import BadInput
from nnmcu.ir.graph import FLOAT32, INT8, INT16, Port
from nnmcu.quantize import quantize, sqnr_db, with_feedback
from nnmcu.quantize.measure import run_float, run_integer
from nnmcu.quantize.streams import as_stream
from nnmcu.targets import RunInterrupted
from support.float_networks import Net

FAULTS = Path(__file__).parent / "faults"


def load(name, **options):
    files = {key: FAULTS / each for key, each in options.items() if str(each).endswith("npy")}
    return nnmcu.load(FAULTS / name, **options | files)


def step_by_step(device, signal):
    """As firmware does it: the raw state goes straight back in."""
    state, found = np.zeros((1, 8), np.float32), []
    for x in signal:
        y, state = device.step(x, state, raw=True)
        found.append(y)
    return device.compiled.model.graph.outputs[0].tensor.to_real(np.array(found))


@pytest.fixture(scope="module")
def slow_filter():
    """A state-space model with a long memory: its calibration, and a stream to test it on."""
    calibration = dict(np.load(FAULTS / "ssm_calib.npz"))
    graph = load("ssm.onnx").reference
    x = calibration["x"][::-1, None]
    return calibration, as_stream(graph, [x, np.zeros((len(x), 1, 8), np.float32)])


def test_auto_tunes_a_model_on_its_own_state(slow_filter, monkeypatch):
    monkeypatch.setattr("nnmcu.quantize.streams._MOST_STEPS", 1000)
    calibration, stream = slow_filter
    model, stream = load("ssm.onnx", calib=calibration), [each[:300] for each in stream]
    with nnmcu.connect(nnmcu.compile(model, "pico")) as device:
        found, report = step_by_step(device, stream[0]), nnmcu.compare(device, stream)
    decibels = sqnr_db(run_float(model.reference, stream)[0], found)
    assert report.passed and decibels > 35
    assert report.scores[0].sqnr_db == pytest.approx(decibels, abs=0.1)


@pytest.mark.parametrize("states", ["reached", "zeros", "shuffled"])
def test_a_state_that_drifts_fails_whatever_states_the_file_holds(slow_filter, states, monkeypatch):
    monkeypatch.setattr("nnmcu.quantize.streams._MOST_STEPS", 0)  # the verdict alone must see it
    calibration, (x, h) = slow_filter
    h = {"reached": h, "zeros": 0 * h, "shuffled": np.random.default_rng(0).permutation(h)}[states]
    model = load("ssm.onnx", calib=calibration, data=[x, h], precision="int16")
    verdict = judge_on_host(model, explain=False)
    assert not verdict.checks[-1].passed
    assert len(verdict.checks) == (1 if states == "reached" else 2)


def leaky_sum(net, keep):
    x, before = net.input(1, 2), net.input(1, 2)
    after = net.binary("add", net.binary("mul", before, keep), x)
    return net.graph(net.dense(after, 2), after)


def test_a_state_that_outgrows_a_short_calibration_becomes_float(monkeypatch):
    monkeypatch.setattr("nnmcu.quantize.streams._MOST_STEPS", 1000)
    graph = with_feedback(leaky_sum(net := Net(), 1.0), [])
    x = np.abs(net.samples(1000)[0])
    quantized = quantize(graph, [x[:32], 0 * x[:32]])
    assert quantized.graph.inputs[1].tensor.dtype == FLOAT32
    stream = as_stream(graph, [x, 0 * x])
    assert sqnr_db(stream[1][1:], run_integer(quantized.graph, stream)[1][:-1]) > 40


def renamed(graph, inputs, outputs, order=(0, 1)):
    return replace(
        graph,
        inputs=tuple(Port(inputs[n], graph.inputs[n].tensor) for n in order),
        outputs=tuple(Port(name, p.tensor) for name, p in zip(outputs, graph.outputs, strict=True)),
    )


@pytest.mark.parametrize("names", [("h0", "hn"), ("state_in", "state_out"), ("mem", "new_mem")])
def test_a_state_in_any_place_is_known_by_its_names(names):
    graph = renamed(leaky_sum(Net(), 0.5), ("x", names[0]), ("y", names[1]), order=(1, 0))
    assert with_feedback(graph, []).feedback == {0: 1}


def test_a_state_in_any_place_is_known_by_its_samples():
    plain = with_feedback(leaky_sum(net := Net(), 0.5), [])
    x, h = as_stream(plain, net.samples(16))
    graph = renamed(plain, "ab", "cd", order=(1, 0))
    assert with_feedback(graph, [[h, x]]).feedback == {0: 1}


def test_a_second_sensor_is_no_state():
    net = Net()
    x, temperature = net.input(1, 4), net.input(1, 1)
    graph = net.graph(net.dense(x, 3), net.binary("add", net.dense(x, 1), temperature))
    assert with_feedback(graph, [net.samples(16)]).feedback == {}


def test_feedback_can_be_named_or_refused():
    graph = renamed(leaky_sum(Net(), 0.5), "ab", "cd")
    assert with_feedback(graph, [], {}).feedback == {}
    assert with_feedback(graph, [], {"a": "c"}).feedback == {0: 0}
    with pytest.raises(BadInput, match="no output 'e'"):
        with_feedback(graph, [], {"a": "e"})


@pytest.mark.parametrize("precision", ["auto", "int16"])
def test_wear_beside_a_speed_is_right_or_fails(precision):
    model = load("multi.onnx", calib="multi_calib.npy", data="multi_x.npy", precision=precision)
    verdict, wanted = judge_on_host(model), np.load(FAULTS / "multi_float.npy")
    found = verdict.device_values[0].reshape(wanted.shape)
    if precision == "auto":
        assert verdict.passed and min(map(sqnr_db, wanted.T, found.T)) > 40
    else:
        assert "column 1" in verdict.checks[0].detail and not verdict.passed


@pytest.mark.parametrize("layout", ["joined heads", "steps", "channels first", "steady"])
def test_auto_gives_each_quantity_what_it_needs(layout):
    net, scales = Net(), np.array([3000, 1, 0.01])
    hidden = net.dense(net.input(1, 1 if layout == "joined heads" else 10, 4), 8, clamp=ops.RELU)
    if layout == "joined heads":
        y = net.add(ops.Concat(2), *(net.dense(hidden, 1, rows=each) for each in scales))
    elif layout == "steady":
        y = net.binary("add", net.dense(hidden, 3, rows=[500, 500, 0.2]), [0, 0, 1000])
    else:
        y = net.dense(hidden, 3, rows=scales)
    graph = net.graph(net.transpose(y, (0, 2, 1)) if layout == "channels first" else y)
    quantized, inputs = quantize(graph, net.samples(64)), net.samples(64)
    columns = [
        np.moveaxis(each[0], 2 if layout == "channels first" else 3, 0)
        for each in (run_float(graph, inputs), run_integer(quantized.graph, inputs))
    ]
    for wanted, found in zip(*columns, strict=True):
        assert sqnr_db(wanted - wanted.mean(), found - wanted.mean()) > 20


@pytest.mark.parametrize("precision", ["auto", "int8"])
def test_rare_faults_are_all_found_or_the_verdict_fails(precision):
    model = load(
        "rare.onnx", calib="rare_calib.npy", data=FAULTS / "rare_test.npz", precision=precision
    )
    verdict = judge_on_host(model)
    faults = verdict.scores[0].classes[1]
    assert (faults.samples, faults.float_recall) == (40, 1)
    if precision == "auto":
        assert verdict.passed and faults.recall == 1
    else:
        assert (
            not verdict.passed and "add samples like these to --calib" in verdict.checks[0].detail
        )


def test_clipped_faults_fail_without_labels_too():
    x = np.load(FAULTS / "rare_test.npz")["x"]
    verdict = judge_on_host(load("rare.onnx", calib="rare_calib.npy", data=x, precision="int8"))
    assert verdict.scores[0].sqnr_db > 20
    assert "on the 40 samples beyond the input's range" in verdict.checks[0].detail


def test_an_autoencoder_has_room_for_what_it_never_saw():
    net = Net()
    x = net.input(1, 8)
    graph = net.graph(net.binary("add", x, net.dense(net.dense(x, 3), 8, rows=0.1)))
    quantized, faults = quantize(graph, net.samples(64)), [8 * net.samples(64)[0]]
    assert sqnr_db(run_float(graph, faults)[0], run_integer(quantized.graph, faults)[0]) > 40


@pytest.mark.parametrize("precision", ["int16", "auto"])
def test_the_epsilon_of_a_logarithm_survives(precision):
    verdict = judge_on_host(
        load("log_epsilon.keras", data="log_epsilon_x.npy", precision=precision)
    )
    assert verdict.passed and verdict.scores[0].sqnr_db > 40


def three_layers(net):
    y = net.dense(net.input(1, 8), 8, "first", clamp=ops.RELU)
    return net.graph(net.dense(net.dense(y, 8, "middle", clamp=ops.RELU), 4, "last"))


@pytest.mark.parametrize(
    ("precision", "own", "types"),
    [
        ("int8", {"middle": "float32"}, [INT8, FLOAT32, INT8]),
        ("int8", {"la*": "int16"}, [INT8, INT8, INT16]),
        ("int16", {"*": "int8", "last": "float32"}, [INT8, INT8, FLOAT32]),
        ("float32", {"middle": "int8"}, [FLOAT32, INT8, FLOAT32]),
        ("auto", {"first": "float32", "last": "int8"}, [FLOAT32, None, INT8]),
    ],
)
def test_single_layers_take_their_own_precision(precision, own, types):
    graph = three_layers(net := Net())
    quantized = quantize(graph, inputs := net.samples(64), precision, layer_precisions=own)
    layers = [node for node in quantized.graph.nodes if isinstance(node.op, ops.Dense)]
    for node, dtype in zip(layers, types, strict=True):
        assert dtype is None or node.inputs[0].dtype == dtype
    assert sqnr_db(run_float(graph, inputs)[0], run_integer(quantized.graph, inputs)[0]) > 25


@pytest.mark.parametrize(
    ("own", "message"), [({"midle": "int8"}, "middle"), ({"last": "int7"}, "cannot be 'int7'")]
)
def test_a_misspelt_layer_or_precision_is_refused(own, message):
    with pytest.raises(BadInput, match=message):
        quantize(three_layers(Net()), None, "float32", layer_precisions=own)


def test_auto_does_not_widen_pixels_and_holds_counts_exactly():
    graph = three_layers(net := Net())
    pixels = net.rng.integers(256, size=(128, 1, 8)).astype(np.float32)
    assert quantize(graph, [pixels / 255], goal_db=44).graph.inputs[0].tensor.dtype == INT8
    counts = net.rng.integers(-2000, 2000, (128, 1, 8)).astype(np.float32)
    assert quantize(graph, [counts], "int16").graph.inputs[0].tensor.scale == 1
    assert quantize(graph, [counts / 32768], "int16").graph.inputs[0].tensor.scale == 2**-15


@pytest.mark.parametrize(
    ("mean", "std"), [(0.5, 0.5), ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
)
def test_auto_does_not_widen_normalised_pixels(mean, std):
    net = Net()
    graph = net.graph(net.conv(net.input(1, 6, 6, 3), 4))
    pixels = (net.rng.integers(256, size=(32, 1, 6, 6, 3)) / 255 - mean) / std
    quantized = quantize(graph, inputs := [pixels.astype(np.float32)], goal_db=70)
    assert quantized.graph.inputs[0].tensor.dtype == INT8
    assert sqnr_db(run_float(graph, inputs)[0], run_integer(quantized.graph, inputs)[0]) > 40


def test_no_scale_varies_along_the_time_of_a_stream():
    net, spread = Net(), np.geomspace(0.01, 100, 6)
    graph = net.graph(net.dense(net.binary("div", net.input(1, 5, 6), spread), 4))
    inputs = [(net.samples(32)[0] * spread).astype(np.float32)]
    assert quantize(graph, inputs, "int8", time_axis=1).graph.inputs[0].gain.shape == (1, 1, 6)
    assert quantize(graph, inputs, "int8", time_axis=2).graph.inputs[0].gain is None


@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_a_detector_that_never_fired_in_calibration_still_can(precision):
    net = Net()
    votes = ops.Dense(weights=np.full((1, 8), 2, np.float32), bias=np.array([-12], np.float32))
    graph = net.graph(net.add(ops.Unary("sigmoid"), net.add(votes, net.input(1, 8))))
    healthy = np.eye(8, dtype=np.float32)[np.arange(64) % 8, None] * net.rng.random((64, 1, 1), "f")
    quantized = quantize(graph, [healthy], precision)
    assert quantized.flaw is None and quantized.graph.inputs[0].tensor.quant
    assert run_integer(quantized.graph, [np.ones((1, 1, 8), np.float32)])[0] > 0.9
    quiet = run_float(graph, [healthy])[0], run_integer(quantized.graph, [healthy])[0]
    assert precision == "int8" or sqnr_db(*quiet) > 30


def test_few_samples_get_the_headroom_of_16_bits():
    graph = three_layers(net := Net())
    quantized, inputs = quantize(graph, net.samples(2)), net.samples(64)
    assert sqnr_db(run_float(graph, inputs)[0], run_integer(quantized.graph, inputs)[0]) > 35


def test_a_drift_that_short_data_hides_still_fails(slow_filter, monkeypatch):
    monkeypatch.setattr("nnmcu.quantize.streams._MOST_STEPS", 1000)
    calibration, stream = slow_filter
    model = load("ssm.onnx", calib=calibration, data=[x[:8] for x in stream], precision="int16")
    close, drift = judge_on_host(model).checks
    assert close.passed and not drift.passed and "1,000 steps" in drift.detail


def test_ctrl_c_in_a_closed_loop_keeps_the_outputs_so_far(slow_filter):
    def interrupt(stage, done, total):
        if stage == "running" and done == 4:
            raise KeyboardInterrupt

    compiled = nnmcu.compile(load("ssm.onnx"), "stm32")
    with nnmcu.connect(compiled) as device, pytest.raises(RunInterrupted) as caught:
        nnmcu.compare(device, slow_filter[1], progress=interrupt)
    assert len(caught.value.outputs[0]) == 3

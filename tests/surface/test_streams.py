"""`--stream`, as users call it."""

import tracemalloc

import numpy as np
import pytest
from onnx import helper

import nnmcu
from nnmcu.errors import BadInput
from nnmcu.ops import evaluate
from support import command
from support.command import DIGITS, KEYWORDS, save_onnx
from support.streams import windows

MODEL, CLIPS = KEYWORDS / "model.tflite", KEYWORDS / "test.npz"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_filter(steps=256):
    """Two convolutions on PyTorch's [1, channels, time], and the mean of the result."""
    rng = np.random.default_rng(0)
    nodes = [
        helper.make_node("Conv", ["x", "w0"], ["a"], "first", pads=[2, 2]),
        helper.make_node("Relu", ["a"], ["b"], "relu"),
        helper.make_node("Conv", ["b", "w1"], ["c"], "second", strides=[2]),
        helper.make_node("GlobalAveragePool", ["c"], ["y"], "mean"),
    ]
    constants = {"w0": rng.normal(size=(8, 3, 5)) / 4, "w1": rng.normal(size=(4, 8, 3)) / 5}
    return save_onnx("filter.onnx", nodes, constants, [1, 3, steps])


def recording(steps):
    """Channels of very different sizes, which get a scale each."""
    values = np.random.default_rng(1).normal(size=(1, 3, steps)) * [[1], [0.3], [0.1]]
    return values.astype(np.float32)


def test_the_device_gives_the_outputs_of_the_latest_window():
    windowed = nnmcu.load(MODEL).graph
    hops = np.random.default_rng(0).integers(-128, 128, (20, 1, 3, 16, 1), np.int8)
    (wanted,) = evaluate(windowed, [windows(windowed.inputs[0], hops, 32, 1)])
    with nnmcu.connect(nnmcu.compile(nnmcu.load(MODEL, stream=3), "pico")) as device:
        first = [device.step(hop[0], raw=True)[0] for hop in hops[:5]]
        (rest,) = device.run(hops[5:, 0], raw=True)
        np.testing.assert_array_equal([*first, *rest], wanted[:, 0])
        device.reset()
        np.testing.assert_array_equal(device.run(hops[:5, 0], raw=True)[0], first)


def test_the_report_gives_the_cost_of_a_hop_and_scores_each_clip_once():
    options = "--board", "stm32", "--data", CLIPS, "--json"
    whole = command.nnmcu("deploy", MODEL, *options).json
    report = command.nnmcu("deploy", MODEL, *options, "--stream", 16, "--sample-rate", 100).json
    assert report["passed"] and report["scored_samples"] == whole["scored_samples"]
    for key in ("sqnr_db", "accuracy"):
        assert report["scores"][0][key] == pytest.approx(whole["scores"][0][key], abs=1e-3)
    assert report["samples"] == 2 * whole["samples"]
    figures, cost = report["stream"], report["cost"]
    assert figures["cycles_per_hop"] == cost["cycles"] < whole["cost"]["cycles"]
    assert figures["state_bytes"] == cost["state_bytes"] > 0
    assert figures["load"] == pytest.approx(cost["cycles"] * 100 / 16 / cost["clock_hz"])
    assert "sequential/dense/MatMul" in figures["recomputed"]
    assert [row["name"] for row in report["layers"]] == [row["name"] for row in whole["layers"]]


def test_a_float_model_is_calibrated_and_judged_on_one_recording():
    model = nnmcu.load(save_filter(64), data=recording(1200), stream=8, stream_axis=2)
    with nnmcu.connect(nnmcu.compile(model, "pico")) as device:
        report = nnmcu.compare(device)
    assert report.passed and report.samples == 150 and "int" in report.precision
    assert report.stream.recomputed == ("mean",)


def test_memory_does_not_grow_with_the_overlap_of_windows():
    """Each step is in 128 windows, so copies of them would take as many times its memory."""
    path, calib, peaks = save_filter(), recording(1024), []
    for steps in (1024, 1024, 2048):
        tracemalloc.start()
        model = nnmcu.load(path, data=recording(steps), calib=calib, stream=2, stream_axis=2)
        held = sum(map(len, model.to_raw(model.data)))
        peaks.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert held == steps // 2
    assert peaks[2] - peaks[1] < 16 * recording(1024).nbytes


def test_a_small_board_keeps_less_and_gives_the_same_outputs():
    model = nnmcu.load(MODEL, stream=1)
    roomy = nnmcu.compile(model, "stm32")
    tight = nnmcu.compile(model, "stm32", max_ram_bytes=roomy.library.state_bytes // 2)
    assert "more is computed again" in " ".join(tight.notes)
    hops = np.random.default_rng(0).integers(-128, 128, (40, 1, 16, 1), np.int8)
    with nnmcu.connect(roomy) as a, nnmcu.connect(tight) as b:
        np.testing.assert_array_equal(a.run(hops)[0], b.run(hops)[0])


def test_the_wrong_axis_is_pointed_out():
    assert "--stream-axis" in " ".join(nnmcu.load(save_filter(), stream=1).notes)


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (MODEL, {"stream": 33}, "give a hop from 1 to 32"),
        (MODEL, {"stream": 0}, "the hop cannot be 0"),
        (MODEL, {"stream": 1.5}, "the hop cannot be 1.5"),
        (MODEL, {"stream": 1, "stream_axis": 4}, "no axis 4"),
        (MODEL, {"stream_axis": 2}, "add --stream"),
        (MODEL, {"carry_state": True}, "add --stream"),
        (MODEL, {"stream": 2, "carry_state": True}, "no recurrent layer"),
        (DIGITS / "model.onnx", {"stream": 2}, "--stream-axis"),
    ],
)
def test_options_that_do_not_suit_the_model_are_refused(model, options, said):
    with pytest.raises(BadInput, match=said):
        nnmcu.load(model, **options)


def test_a_carried_state_is_cheaper_and_is_judged_against_the_original():
    rng = np.random.default_rng(0)
    node = helper.make_node("GRU", ["x", "w", "r"], ["", "y"], "gru", hidden_size=8)
    constants = {"w": rng.normal(size=(1, 24, 3)) / 4, "r": rng.normal(size=(1, 24, 8)) / 20}
    path, reports = save_onnx("gru.onnx", [node], constants, [12, 1, 3]), []
    hops = rng.normal(size=(40, 2, 1, 3)).astype(np.float32)
    for carry in (False, True):
        model = nnmcu.load(path, data=hops, precision="float32", stream=2, carry_state=carry)
        with nnmcu.connect(nnmcu.compile(model, "stm32")) as device:
            reports.append(nnmcu.compare(device))
    exact, carried = reports
    assert (exact.stream.recomputed, carried.stream.carried) == (("gru",), ("gru",))
    assert carried.cost.cycles < exact.cost.cycles / 4
    assert 20 < carried.scores[0].sqnr_db < 90 < exact.scores[0].sqnr_db

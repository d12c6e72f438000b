"""A high SQNR, or a command that runs no firmware, must not hide a useless model."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

from nnmcu.api.reference import aligned
from nnmcu.quantize import variation_db
from support.command import KEYWORDS, nnmcu, save_onnx
from support.float_networks import Net

DEPLOY = ("deploy", "model.onnx", "--board", "stm32", "--data", "data.npz", "--json")
GENERATE = ("generate", "model.onnx", "--portable", "--out", "c", "--json")
pytestmark = pytest.mark.usefixtures("folder")


def save_with_offset(offset):
    """Outputs that vary by about 1 around the offset. Returns the samples and their classes."""
    x, weights = np.load("data.npz")["x"], np.random.default_rng(0).normal(size=(8, 4)) / 3
    nodes = [helper.make_node("Gemm", ["x", "w", "b"], ["y"], "dense")]
    save_onnx("model.onnx", nodes, {"w": weights, "b": np.full(4, offset)}, [1, 8])
    return x, (x @ weights).argmax(1)


@pytest.mark.parametrize(("offset", "precision"), [(300, "int8 and int16"), (1e5, "float32")])
def test_auto_keeps_what_varies_beside_a_large_offset(offset, precision):
    save_with_offset(offset)
    report = nnmcu(*DEPLOY).json
    assert report["passed"] and report["precision"] == precision
    assert report["scores"][0]["variation_db"] > 20


def test_an_output_that_is_only_its_offset_fails():
    save_with_offset(1e4)
    done = nnmcu(*DEPLOY, "--precision", "int8")
    assert done.status == 1 and done.json["scores"][0]["sqnr_db"] > 20
    detail = done.json["checks"][1]["detail"]
    assert "without its constant offset" in detail and "alone leaves -" in detail


def test_lost_accuracy_fails():
    x, labels = save_with_offset(500)
    np.savez("data.npz", x=x, labels=labels)
    done = nnmcu(*DEPLOY, "--precision", "int8", "--calib", "data.npz")
    assert done.status == 1 and "accuracy falls from 100.0%" in done.json["checks"][1]["detail"]


@pytest.mark.parametrize("exact", [np.full(32, 7.0), np.linspace(0.9999, 1, 32), np.arange(9, 12)])
def test_constant_saturated_and_few_values_have_no_variation_to_lose(exact):
    assert variation_db(exact, np.full(exact.shape, 0.996 * exact.max())) > 100


@pytest.mark.parametrize("value", [0, 3])
def test_samples_of_one_value_calibrate_nothing(value):
    np.save("flat.npy", np.full((32, 8), value))
    assert nnmcu(*GENERATE, "--calib", "flat.npy").json["precision"] == "float32"
    forced = nnmcu(*GENERATE, "--calib", "flat.npy", "--precision", "int8").json
    assert "one value" in forced["notes"][0]


def test_generate_judges_the_data_that_it_is_given():
    np.save("faint.npy", np.load("data.npz")["x"] / 100)
    assert nnmcu(*GENERATE, "--data", "data.npz").json["passed"]
    done = nnmcu(*GENERATE, "--data", "data.npz", "--calib", "faint.npy")
    assert done.status == 1 and "calibrated range" in done.json["checks"][0]["detail"]


def test_raw_values_in_a_wider_type_are_pointed_out():
    shape = np.load(KEYWORDS / "test.npz")["x"][:2].shape
    np.save("raw.npy", np.random.default_rng(0).integers(-128, 128, shape))
    done = nnmcu("deploy", KEYWORDS / "model.tflite", "--board", "stm32", "--data", "raw.npy")
    assert "save them as int8" in done.out


@pytest.mark.parametrize("command", [DEPLOY[:4], GENERATE[:5]])
def test_what_calibration_shows_fails_without_data(command):
    save_with_offset(1e4)
    done = nnmcu(*command, "--calib", "data.npz", "--precision", "int8", "--json")
    assert done.status == 1 and "on the calibration samples" in done.json["checks"][-1]["detail"]


def test_generate_prints_what_deploy_does():
    x, labels = save_with_offset(0)
    np.savez("data.npz", x=x * 3, labels=labels)
    np.save("calib.npy", x)
    options = ("--data", "data.npz", "--calib", "calib.npy", "--precision", "int8")
    deployed, generated = (nnmcu(*each, *options) for each in (DEPLOY[:4], GENERATE[:5]))
    assert deployed.status == generated.status == 1
    start = deployed.out.index("Recall of each class")
    lines = [line for line in deployed.out[start:].splitlines()[:-1] if "equals host" not in line]
    assert any("leaves the range" in line for line in lines)
    assert set(lines) <= set(generated.out.splitlines())


def test_ports_of_one_shape_are_paired_with_the_reference_by_their_values():
    net = Net()
    first, second = net.input(1, 4), net.input(1, 4)
    graph = net.graph(net.dense(first, 3), net.dense(second, 3))
    shuffled = replace(
        graph,
        inputs=tuple(replace(port, name="a") for port in graph.inputs[::-1]),
        outputs=tuple(replace(port, name="b") for port in graph.outputs[::-1]),
    )
    found = aligned(shuffled, graph)
    assert (found.sources, found.results) == (graph.sources, graph.results)

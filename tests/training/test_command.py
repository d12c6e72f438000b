"""`nnmcu train`, and --trainable in the other commands."""

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.targets.virtual import VirtualBoard
from nnmcu.training.host import HostTrainer
from support.command import KEYWORDS, ROOT, STREAM, nnmcu, save_mlp, save_samples
from support.serial_line import add_noise

EXAMPLE = ROOT / "examples/fine_tuning"
TARGETS = np.random.default_rng(2).uniform(-1, 1, (6, 4))


@pytest.fixture
def small(tmp_path):
    """The arguments that train a small model."""
    data = save_samples(tmp_path / "data.npz", (6, 8), targets=TARGETS)
    return ["train", save_mlp(tmp_path / "mlp.onnx"), "--board", "nucleo_l476rg", "--data", data]


def test_the_example_learns_its_wearer(tmp_path):
    done = nnmcu(
        *("train", EXAMPLE / "model.keras", "--board", "nucleo_f401re", "--json"),
        *("--data", EXAMPLE / "wearer.npz", "--test-data", EXAMPLE / "wearer_test.npz"),
        *("--trainable", "memory", "classes", "--optimizer", "adam", "--learning-rate", 0.01),
        *("--batch-size", 4, "--epochs", 8, "--report", tmp_path / "report.html"),
    )
    run = done.json
    assert done.status == 0 and run["precision"] == "integers and float32"
    assert run["before"]["accuracy"] < 0.7 and run["after"]["accuracy"] > 0.9
    assert run["trained"] == {"memory": 936, "classes": 52}
    assert "<polyline" in (tmp_path / "report.html").read_text("utf-8")


def test_the_last_layer_of_an_int8_file_costs_little_more_than_inference(tmp_path):
    given = KEYWORDS / "model.tflite", "--board", "stm32", "--data", KEYWORDS / "test.npz", "--json"
    saved = tmp_path / "trained.npz", tmp_path / "plain.npz"
    run = nnmcu("train", *given, "--trainable", "dense", "--save-outputs", saved[0]).json
    plain = nnmcu("deploy", *given, "--save-outputs", saved[1]).json
    assert run["passed"] and run["step"]["sample_cycles"] < 1.1 * plain["cost"]["cycles"]
    np.testing.assert_allclose(*(np.load(each)["y_0"] for each in saved), atol=0.05)


def test_a_stateful_model_trains_in_order(tmp_path):
    stream = np.load(STREAM / "test.npz")
    np.savez(data := tmp_path / "data.npz", **{key: stream[key][:24] for key in stream})
    given = STREAM / "model.keras", "--board", "stm32", "--data", data, "--batch-size", 5
    run = nnmcu("train", *given, "--trainable", "all", "--epochs", 2, "--json").json
    assert run["passed"] and any("stay in order" in note for note in run["notes"])


def test_a_device_that_steps_otherwise_than_the_host_fails(small, monkeypatch):
    train_batch = HostTrainer.train_batch
    monkeypatch.setattr(
        HostTrainer, "train_batch", lambda *given: train_batch(*given[:-1], given[-1] * 1.03)
    )
    done = nnmcu(*small, "--trainable", "all")
    assert done.status == 1 and "FAIL training" in done.out


def test_a_noisy_line_trains_as_the_emulator_does(small, tmp_path):
    given = *small, "--trainable", "last", "--batch-size", 4, "--save-weights"
    assert nnmcu(*given, tmp_path / "emulator.bin").status == 0
    virtual = VirtualBoard(load_board("nucleo_l476rg"))
    with virtual:
        on_board = "--port", virtual.port, "--flash-with", "bootloader"
        assert nnmcu(*given, tmp_path / "first.bin", *on_board).status == 0
        events = add_noise(virtual.line, seed=1, one_in=1200)
        assert nnmcu(*given, tmp_path / "noisy.bin", *on_board).status == 0
    assert events
    assert len({path.read_bytes() for path in tmp_path.glob("*.bin")}) == 1


def test_training_that_diverges_says_so(small, tmp_path):
    save_samples(small[-1], (6, 8), targets=TARGETS * 1e30)
    done = nnmcu(*small, "--trainable", "all", "--batch-size", 4)
    assert done.status == 1
    assert "2 batches changed nothing" in done.out and "FAIL finite" in done.out


def test_an_autoencoder_needs_no_targets(tmp_path):
    model, data = save_mlp(tmp_path / "m.onnx", (8, 4, 8)), save_samples(tmp_path / "x.npz")
    given = "--data", data, "--test-data", data, "--trainable", "all", "--reconstruct", "--json"
    run = nnmcu("train", model, "--board", "stm32", *given, "--batch-size", 1).json
    assert run["after"]["mean_squared_error"] < run["before"]["mean_squared_error"]


@pytest.mark.parametrize(
    ("options", "arrays", "words"),
    [
        (["dense2"], None, ["no layer 'dense2'", "dense1"]),
        (["dense0_tanh"], None, ["'dense0_tanh' has no weights"]),
        (["all", "--max-ram", 900], None, ["192 weights of dense0, dense1", "fewer or later"]),
        (["all", "--batch-size", 0], None, ["--batch-size cannot be 0"]),
        (["all", "--learning-rate", "nan"], None, ["--learning-rate cannot be nan"]),
        (["all", "--epochs", 0], None, ["--epochs cannot be 0"]),
        (["all", "--loss", "crossentropy"], None, ["needs probabilities", "--loss mse"]),
        (["all"], {}, ["no labels or targets for dense1_out"]),
        (["all"], {"targets": TARGETS[:5]}, ["6 samples, but targets"]),
        (["all"], {"targets": TARGETS[:, :3]}, ["(6, 3)", "(1, 4)"]),
        (["all"], {"targets": TARGETS * np.nan}, ["target of sample 0"]),
        (["all"], {"labels": np.arange(6)}, ["class 4", "4 classes"]),
    ],
)
def test_bad_input_is_refused_by_name(small, options, arrays, words):
    if arrays is not None:
        save_samples(small[-1], (6, 8), **arrays)
    done = nnmcu(*small, "--trainable", *options)
    assert done.status == 2 and all(word in done.err for word in words), done.err


def test_analyze_shows_what_fits(tmp_path):
    model = save_mlp(tmp_path / "mlp.onnx", (64, 64, 4))
    done = nnmcu("analyze", model, "--board", "microbit", "--trainable", "all", "--json")
    last, both = done.json["training"]
    assert last["step"]["cycles"] > last["step"]["inference_cycles"] and last["weights"] == 256
    assert both["refusal"] == "too little RAM" and both["ram_bytes"] > 8 * both["weights"]


def test_generate_declares_the_functions(small, tmp_path):
    given = "generate", small[1], "--board", "pico", "--out", tmp_path / "c"
    assert nnmcu(*given, "--momentum", 0.9).status == 2
    assert nnmcu(*given, "--trainable", "last", "--project", "cmake").status == 0
    (header,) = (tmp_path / "c").rglob("model.h")
    assert "float model_train(" in header.read_text("ascii")

from functools import partial

import numpy as np
import pytest
from onnx import helper

from nnmcu.boards import all_boards, load_board
from nnmcu.bundled import bundled
from nnmcu.errors import TargetError
from nnmcu.targets import RunFailed, RunInterrupted
from nnmcu.targets.emulator import Emulator
from nnmcu.targets.virtual import VirtualBoard
from support.command import DIGITS, HOSTILE, KEYWORDS, nnmcu, save_mlp, save_onnx, save_samples

DEPLOY = ("deploy", "model.onnx", "--board", "stm32")
GENERATE = ("generate", "model.onnx", "--portable", "--out", "c")
WITH_DATA = (*DEPLOY, "--data", "data.npz")
pytestmark = pytest.mark.usefixtures("folder")


def save_tiny_board(folder):
    profile = (bundled("board_profiles") / "nucleo_f103rb.toml").read_text()
    (folder / "tiny.toml").write_text(profile.replace("kib = 128", "kib = 8"))
    return "tiny.toml"


def test_the_bundled_example_passes():
    done = nnmcu("deploy", "--board", "stm32")
    assert (done.status, done.err) == (0, "")
    for text in (
        "PASSED",
        "bit for bit",
        "(estimated)",
        "1x8000",
        "stop",
        "100.0%",
        "peak",
        "softmax",
    ):
        assert text in done.out


def test_the_bundled_example_takes_features_too():
    save_samples("data.npz", (2, 49, 10))
    report = nnmcu("deploy", "--board", "stm32", "--data", "data.npz", "--json").json
    assert report["inputs"][0]["shape"] == [1, 49, 10, 1] and report["samples"] == 2


def test_json_holds_the_figures_and_outputs_are_saved(folder):
    data = ("--data", KEYWORDS / "test.npz", "--save-outputs", "out put.npz")
    report = nnmcu("deploy", KEYWORDS / "model.tflite", "--board", "pico", "--json", *data).json
    saved, (output,) = np.load("out put.npz"), report["outputs"]
    assert report["passed"] and not report["cost"]["measured"]
    assert sum(layer["cycles"] for layer in report["layers"]) == report["cost"]["cycles"]
    assert (saved["raw_0"].shape, saved["raw_0"].dtype) == ((64, 4), np.int8)
    real = (saved["raw_0"].astype(int) - output["zero_point"]) * output["scale"]
    np.testing.assert_allclose(saved["y_0"], real)
    hits = saved["y_0"].argmax(1) == np.load(KEYWORDS / "test.npz")["labels"]
    assert report["scores"][0]["accuracy"] == hits.mean() > 0.9


def test_without_data_a_float_model_stays_float_and_only_the_device_is_judged():
    report = nnmcu(*DEPLOY, "--json").json
    assert report["precision"] == "float32"
    assert [check["name"] for check in report["checks"]] == ["device equals host"]
    assert "--calib" in report["notes"][0] and "random" in report["notes"][1]


def test_data_alone_is_split_and_every_sample_is_saved():
    report = nnmcu(*WITH_DATA, "--json", "--save-outputs", "y.npz").json
    assert "int8" in report["precision"]
    assert (report["samples"], report["scored_samples"]) == (32, 16)
    assert len(np.load("y.npz")["y_0"]) == 32
    assert nnmcu(*WITH_DATA, "--calib", "data.npz", "--json").json["scored_samples"] == 32


def test_a_few_samples_are_not_split():
    save_samples("data.npz", (3, 8))
    assert nnmcu(*WITH_DATA, "--json").json["precision"] == "float32"
    assert "too few" in nnmcu(*WITH_DATA, "--precision", "int8").err


@pytest.mark.parametrize("precision", ["int4", "int8", "int16", "float16", "float32"])
def test_each_precision(precision):
    report = nnmcu(*WITH_DATA, "--precision", precision, "--power-of-two", "--json").json
    assert report["passed"] and report["precision"] == precision
    assert precision.startswith("float") or np.log2(report["inputs"][0]["scale"]) % 1 == 0


def test_widening_is_named_and_priced():
    widening = nnmcu(*WITH_DATA, "--goal", "60", "--json").json["widening"]
    assert widening["layers"] and widening["extra_cycles"] != 0


def test_a_failed_verdict_names_the_layer_and_still_saves(folder):
    done = nnmcu(*WITH_DATA, "--precision", "int8", "--min-sqnr", "70", "--save-outputs", "y.npz")
    assert done.status == 1 and "FAILED" in done.out and "Lost at" in done.out
    assert (folder / "y.npz").exists()


def test_the_reference_may_be_another_file():
    save_mlp("other.onnx", changed=1)
    options = (*WITH_DATA, "--precision", "float32", "--min-sqnr", "60")
    assert nnmcu(*options).status == 0
    assert nnmcu(*options, "--reference", "other.onnx").status == 1
    assert "shapes" in nnmcu(*options, "--reference", DIGITS / "model.onnx").err


def test_open_dimensions_come_from_the_data_or_the_option():
    save_mlp("model.onnx", shape=["batch", "steps", 8])
    save_samples("data.npz", (4, 5, 8))
    assert nnmcu(*DEPLOY).status == 2
    assert nnmcu(*WITH_DATA, "--json").json["outputs"][0]["shape"] == [1, 5, 4]
    assert nnmcu(*DEPLOY, "--input-shape", "3x8", "--json").json["outputs"][0]["shape"] == [1, 3, 4]


def test_nan_never_passes():
    save_onnx("model.onnx", [helper.make_node("Sqrt", ["x"], ["y"])], {}, [1, 8])
    done = nnmcu(*WITH_DATA, "--precision", "float32", "--json", "--report", "page.html")
    assert done.status == 1
    assert not any(check["passed"] for check in done.json["checks"])


def test_hostile_names_stay_text():
    save_mlp("model.onnx", prefix=HOSTILE)
    done = nnmcu(*WITH_DATA)
    assert done.status == 0 and "\x1b" not in done.out and "[bold]\\x1b[31m" in done.out
    save_samples("data.npz", (2, 3))
    assert "\x1b" not in nnmcu(*WITH_DATA).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("deploy", "gone.tflite", "--board", "stm32"), "gone.tflite"),
        (("deploy", "data.npz", "--board", "stm32"), "data.npz"),
        (("deploy", "--board", "nucleo_f410re"), "did you mean nucleo_f4"),
        (("deploy", "--board", "stm32", "--data", "data.npz"), "shape"),
        ((*DEPLOY, "--precision", "int8"), "--calib"),
        ((*DEPLOY, "--min-sqnr", "nan"), "decibels"),
        ((*DEPLOY, "--input-shape", "0x3"), "not a shape"),
        ((*DEPLOY, "--input-shape", "9"), "not (9,)"),
        ((*DEPLOY, "--max-ram", "lots"), "not a number of bytes"),
        ((*DEPLOY, "--max-ram", "0.01K"), "RAM"),
        ((*DEPLOY, "--layer-precision", "dense0"), "takes LAYER=P"),
        ((*DEPLOY, "--ram-kib", "0"), "with these options"),
        ((*GENERATE, "--ram-kib", "64"), "need a board"),
        ((*DEPLOY, "--flash-with", "swd"), "--port"),
        ((*DEPLOY, "--report", "."), "is a folder"),
        ((*DEPLOY, "--report", "data.npz/a/page.html"), "is no folder"),
        ((*WITH_DATA, "--save-outputs", "./data.npz"), "would be overwritten"),
        ((*DEPLOY, "--reference", "model.onnx"), "--data"),
        (("firmware", "--board", "pico"), "--out"),
        (("firmware", "--board", "pico", "--out", "a.uf2", "--drive", "."), "--flash"),
        (("firmware", "--board", "pico", "--out", "a.uf2", "--mlperf", ""), "no benchmark"),
        (("virtual-board", "--tcp", "99999"), "not a TCP port"),
        ((*GENERATE, "--name", "math"), "math.h"),
        ((*GENERATE, "--code-section", ".a", "--weights-section", ".a"), "share a section"),
        ((*GENERATE, "--name", "2nd"), "C names"),
        ((*GENERATE, "--code-section", 'a"'), "section"),
        (("generate", "model.onnx", "--portable", "--out", "data.npz"), "cannot write"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    done = nnmcu(*arguments)
    assert (done.status, done.out) == (2, "") and message in done.err


@pytest.mark.parametrize(("options", "hint"), [(("--board", "pic0"), "pico"), ((), "--help")])
def test_a_refusal_is_json_too(options, hint):
    done = nnmcu("deploy", *options, "--json")
    assert done.status == 2 and not done.json["passed"] and hint in done.json["hint"]


def test_an_input_with_a_scale_for_each_feature_shows_no_single_scale():
    x = np.load("data.npz")["x"] * 10.0 ** np.arange(8)
    np.savez("data.npz", x=x)
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    save_onnx("model.onnx", nodes, {"w": np.diag(0.1 ** np.arange(8))}, [1, 8])
    (port,) = nnmcu(*WITH_DATA, "--precision", "int8", "--json").json["inputs"]
    assert (port["per_feature"], port["scale"], port["zero_point"]) == (True, None, None)
    assert "per feature" in nnmcu(*WITH_DATA, "--precision", "int8").out


def test_a_missing_compiler_is_status_3(monkeypatch):
    monkeypatch.setenv("PATH", "")
    done = nnmcu(*DEPLOY)
    assert done.status == 3 and "install it with" in done.err


def test_a_model_that_does_not_fit_says_where_it_would():
    save_mlp("model.onnx", (8, 256, 160))
    done = nnmcu("deploy", "model.onnx", "--board", "nucleo_f103rb")
    cause, hint = done.err.splitlines()
    assert done.status == 2 and "more than" in cause and "dense1" in cause
    assert "pico" in hint and "nucleo_g071rb" not in hint


def test_a_model_that_only_the_linker_finds_too_large_says_the_same(folder):
    save_mlp("model.onnx", (8, 12, 16, 7, 5, 3, 9, 2))
    done = nnmcu("deploy", "model.onnx", "--board", save_tiny_board(folder))
    cause, hint = done.err.splitlines()
    assert done.status == 2 and "more than the 8,192" in cause and "dense1" in cause
    assert "pico" in hint


def test_widening_gives_way_where_it_does_not_fit():
    save_mlp("model.onnx", (8, 8), shape=[1, 1200, 8])
    save_samples("data.npz", (16, 1200, 8))
    options = ("--data", "data.npz", "--goal", "70", "--board", "microbit", "--json")
    report = nnmcu("deploy", "model.onnx", *options).json
    assert report["passed"]
    assert any("does not fit" in note for note in report["notes"])


@pytest.mark.parametrize(
    ("ending", "status"), [(partial(RunFailed, TargetError("unplugged")), 3), (RunInterrupted, 130)]
)
def test_outputs_before_a_failure_or_ctrl_c_are_kept(monkeypatch, ending, status):
    run = Emulator.run

    def end_at_the_third(self, inputs, progress=None):
        raise ending(run(self, [x[:2] for x in inputs]))

    monkeypatch.setattr(Emulator, "run", end_at_the_third)
    done = nnmcu(*WITH_DATA, "--save-outputs", "y.npz")
    assert done.status == status and "the first 2 samples' outputs are saved" in done.err
    assert len(np.load("y.npz")["y_0"]) == 2


def test_a_board_is_detected_flashed_run_and_timed():
    with VirtualBoard(load_board("nucleo_l476rg")) as board:
        report = nnmcu(*WITH_DATA, "--port", board.port, "--json").json
        bench = ("bench", *WITH_DATA[1:], "--port", board.port, "--repeats", "3")
        timed = nnmcu(*bench, "--json").json
        assert "Latency (estimated" in nnmcu(*bench).out
    assert report["passed"] and report["cost"]["board"] == "nucleo_l476rg"
    assert timed["min_cycles"] <= timed["median_cycles"] <= timed["max_cycles"]


def test_analyze_compares_boards(folder):
    boards = ("--board", save_tiny_board(folder), "--board", "pico", "--board", "stm32")
    tiny, pico, stm32 = nnmcu("analyze", DIGITS / "model.onnx", *boards, "--json").json["boards"]
    assert not tiny["fits"] and "flash" in tiny["reason"]
    assert pico["cost"]["cycles"] > stm32["cost"]["cycles"]


def test_boards_and_firmware(folder):
    listed = nnmcu("boards", "--json").json["boards"]
    assert [each["name"] for each in listed] == [board.name for board in all_boards()]
    assert "silicon" in nnmcu("boards").out
    assert nnmcu("firmware", "model.onnx", "--board", "pico", "--out", "a.uf2").status == 0
    assert (folder / "a.uf2").read_bytes().startswith(b"UF2\n")


def test_a_stage_is_dumped_beside_the_result_and_never_into_its_json():
    assert "dense0" in nnmcu(*GENERATE, "--dump", "graph").out
    done = nnmcu(*GENERATE, "--dump", "plan", "--json")
    assert done.json["passed"] and "dense0" in done.err


def test_generate_judges_as_deploy_does():
    options = ("--data", "data.npz", "--precision", "int8", "--json")
    generated, deployed = nnmcu(*GENERATE, *options).json, nnmcu(*DEPLOY, *options).json
    assert generated["scores"] == deployed["scores"] and generated["scores"]


def test_a_core_takes_the_figures_of_any_chip():
    figures = ("--ram-kib", "48", "--flash-kib", "200", "--clock-mhz", "48", "--no-fpu")
    cost = nnmcu("deploy", "model.onnx", "--board", "cortex-m4", *figures, "--json").json["cost"]
    assert (cost["board_ram_bytes"], cost["board_flash_bytes"]) == (48 << 10, 200 << 10)
    assert cost["clock_hz"] == 48_000_000

import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nnmcu.regression import check, read_suite
from support.command import ENVIRONMENT, HOSTILE, KEYWORDS, nnmcu, save_mlp

MODEL = '[[model]]\nfile = "model.onnx"\ndata = "data.npz"\nboards = ["stm32"]\n'
pytestmark = pytest.mark.usefixtures("folder")


def suite(text):
    Path("nnmcu.toml").write_text(text)


def assert_fails_until_updated(*messages):
    before = {path: path.read_text() for path in Path().glob("baselines/*")}
    done = nnmcu("test", "--json")
    assert done.status == 1
    assert all(each in "\n".join(done.json["tests"][0]["failures"]) for each in messages), done.out
    assert {path: path.read_text() for path in Path().glob("baselines/*")} == before
    assert nnmcu("test", "--update").status == 0
    assert nnmcu("test").out.endswith("1 passed, 0 failed\n")


def test_a_missing_baseline_and_changed_weights_fail():
    suite(MODEL)
    assert_fails_until_updated("no baseline", "nnmcu test --update")
    save_mlp("model.onnx", changed=1)
    assert_fails_until_updated("weights changed in dense1\n", "the outputs changed")


def test_a_slower_build_and_a_larger_arena_fail():
    keywords = f'[[model]]\nfile = "{KEYWORDS / "model.tflite"}"\nboards = ["stm32"]\n'
    suite(keywords)
    nnmcu("test", "--update")
    suite(keywords + 'optimize = "ram"\ntolerance_percent = 1000')
    assert nnmcu("test").status == 0
    suite(keywords + 'optimize = "ram"')
    assert_fails_until_updated("cycles: ", "%), in sequential")
    suite(keywords)
    assert_fails_until_updated("ram_bytes: ", "%); the arena is fullest in sequential")


@pytest.mark.parametrize(
    "budget",
    [
        "cycles = 10",
        "milliseconds = 0.001",
        "flash_bytes = 10",
        "ram_bytes = 1",
        "sqnr_db = 150",
        "accuracy = 0.5",
    ],
)
def test_an_update_cannot_excuse_a_budget(budget):
    suite(f"{MODEL}budget.{budget}")
    assert nnmcu("test", "--update").status == 1 and not Path("baselines").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + 'precison = "int8"', "did you mean precision"),
        (MODEL + 'precision = "in8"', "did you mean int8"),
        (MODEL + "budget.cycle = 1", "did you mean cycles"),
        (MODEL + "budget.accuracy = 95", "such as 0.95"),
        (MODEL + "budget.sqnr_db = nan", "sqnr_db"),
        (MODEL.replace("stm32", "pic"), "did you mean pico"),
        (MODEL * 2, "2 tests are called"),
        (MODEL.replace("[[model]]", "[model]"), "write [[model]]"),
        (MODEL + 'reference = "a\\u0000"', "null character"),
        (MODEL + 'reference = ""', "path is empty"),
        ('[[model]]\nfile = "a"\nreference = "b"', "no data"),
        ("model = []", "no model"),
        ("[[model", "TOML"),
    ],
)
def test_a_wrong_suite_is_refused(text, message):
    suite(text)
    done = nnmcu("test")
    assert done.status == 2 and message in done.err


def test_a_baseline_of_another_format_is_refused():
    suite(MODEL)
    nnmcu("test", "--update")
    (path,) = Path("baselines").iterdir()
    path.write_text(path.read_text().replace("format = 1", "format = 2"))
    done = nnmcu("test")
    assert done.status == 2 and "--update" in done.out


def test_the_default_boards_never_change():
    suite('[[model]]\nfile = "model.onnx"')
    names = " ".join(case.board.name for case in read_suite(Path("nnmcu.toml")))
    assert names == "microbit pico mps2_an385 nucleo_u575zi mps2_an386 mps2_an500"


def test_junit_holds_a_pass_a_failure_and_an_error():
    save_mlp("odd.onnx", prefix=HOSTILE)
    suite(MODEL + MODEL.replace("model.onnx", "odd.onnx") + MODEL.replace("model.onnx", "gone"))
    nnmcu("test", "--update")
    save_mlp("odd.onnx", prefix=HOSTILE, changed=0)
    assert nnmcu("test", "--junit", "results.xml").status == 2
    (results,) = ElementTree.parse("results.xml").getroot()
    assert [results.get(key) for key in ("tests", "failures", "errors")] == ["3", "1", "1"]
    assert "<script>" in results[1].find("failure").text


def test_the_plugin_works_under_xdist(folder):
    def run_pytest(*options):
        command = ["pytest", "-q", "-p", "no:cacheprovider", *options]
        return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True).stdout

    suite(MODEL.replace('"stm32"', '"stm32", "pico"'))
    (folder / "test_it.py").write_text("def test(nnmcu_case, nnmcu_check): nnmcu_check(nnmcu_case)")
    assert "2 passed" in run_pytest("-n", "2", "--nnmcu-update")
    (folder / "baselines/model-pico.toml").unlink()
    assert "1 failed, 1 passed" in run_pytest()


def test_baselines_of_the_first_release_still_match():
    for case in read_suite(Path(__file__).with_name("released") / "nnmcu.toml"):
        assert check(case).failures == ()


def test_new_names_for_the_same_weights_change_nothing():
    suite(MODEL)
    nnmcu("test", "--update")
    save_mlp("model.onnx", prefix="net/")
    assert nnmcu("test").status == 0


def test_a_swapped_model_is_told_by_its_layers_and_its_fullest_arena():
    suite(MODEL + 'precision = "float32"')
    nnmcu("test", "--update")
    save_mlp("model.onnx", (8, 64, 4), prefix="wide_")
    failures = nnmcu("test", "--json").json["tests"][0]["failures"]
    assert failures[0] == "new layers: wide_dense0, wide_dense1; removed layers: dense0, dense1"
    pattern = r"ram_bytes: (\d+) -> (\d+) .* fullest in wide_.* \((\d+) B\), and was .* \((\d+) B\)"
    before, after, fullest, was = map(int, re.fullmatch(pattern, failures[-1]).groups())
    assert was <= before < fullest <= after


def test_a_budget_in_milliseconds_follows_the_clock():
    cost = nnmcu("deploy", "model.onnx", "--data", "data.npz", "--board", "stm32", "--json")
    milliseconds = 1000 * cost.json["cost"]["worst_cycles"] / cost.json["cost"]["clock_hz"]
    for share, status in ((1.01, 0), (0.99, 1)):
        suite(f"{MODEL}budget.milliseconds = {share * milliseconds}")
        assert nnmcu("test", "--update").status == status

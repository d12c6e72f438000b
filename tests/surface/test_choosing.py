"""`auto` within a board and budgets, the cost that is reported, and the precisions side by side."""

import functools
import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import nnmcu
from nnmcu.api.survey import Survey
from nnmcu.api.too_large import refuse_hopeless
from nnmcu.api.verdict import judge_on_host
from nnmcu.boards import load_board
from nnmcu.errors import BadInput, DoesNotFit
from nnmcu.report import tables
from nnmcu.report.page import render_page
from nnmcu.report.results import Widening
from support.command import save_mlp, save_onnx, save_samples

pytestmark = pytest.mark.usefixtures("folder")


def cost(compiled):
    with nnmcu.connect(compiled) as device:
        return device.profile().cost


def decibels(compiled):
    return judge_on_host(compiled.model).scores[0].sqnr_db


@pytest.fixture
def funnel(folder):
    """Its first tensors are the largest, so 16 bits fit the later ones more easily."""
    save_mlp("model.onnx", (32, 24, 8, 4), shape=[1, 40, 32])
    save_samples("data.npz", (32, 40, 32))
    return lambda precision: nnmcu.load("model.onnx", data="data.npz", precision=precision)


@pytest.mark.parametrize(
    ("keyword", "figure"),
    [("max_ram_bytes", "model_ram_bytes"), ("max_milliseconds", "milliseconds")],
)
def test_a_budget_between_int8_and_auto_gives_a_model_between_them(funnel, keyword, figure):
    int8, auto = (nnmcu.compile(funnel(each), "pico") for each in ("int8", "auto"))
    least, most = (getattr(cost(each), figure) for each in (int8, auto))
    budget = type(least)((least + most) / 2)
    fitted = nnmcu.compile(auto.model, "pico", **{keyword: budget})
    assert least < budget < most and getattr(cost(fitted), figure) <= budget
    assert decibels(fitted) > decibels(int8) + 1


@pytest.mark.parametrize("budget", [{"max_ram_bytes": 8}, {"max_flash_bytes": 64}])
def test_a_budget_that_nothing_meets_is_named(budget):
    with pytest.raises(DoesNotFit, match=r"--max-(ram|flash)"):
        nnmcu.compile(nnmcu.load("model.onnx", data="data.npz"), "pico", **budget)


@pytest.mark.parametrize(("board", "budget"), [("pico", 0), ("pico", np.nan), (None, 5)])
def test_a_budget_that_means_nothing_is_refused(board, budget):
    with pytest.raises(BadInput):
        nnmcu.compile(nnmcu.load("model.onnx"), board, max_milliseconds=budget)


def with_unlike_features(precision):
    """A small model whose input needs a scale for each feature."""
    weights = {"w": np.diag(0.1 ** np.arange(8))}
    save_onnx("model.onnx", [helper.make_node("MatMul", ["x", "w"], ["y"])], weights, [1, 8])
    x = np.load("data.npz")["x"] * 10.0 ** np.arange(8)
    return nnmcu.load("model.onnx", calib=x, precision=precision)


def test_auto_stays_float_where_that_is_faster_unless_it_must_fit():
    model = with_unlike_features("auto")
    fast = nnmcu.compile(model, "stm32")
    small = nnmcu.compile(model, "stm32", max_ram_bytes=fast.library.arena_bytes - 8)
    assert fast.model.precision == "float32" != small.model.precision
    assert cost(fast).cycles < cost(small).cycles
    assert nnmcu.compile(model, "pico").model.precision != "float32"


def test_the_conversion_that_firmware_must_call_is_counted():
    model = with_unlike_features("int8")
    with nnmcu.connect(nnmcu.compile(model, "pico")) as device:
        found, run = device.profile().cost, device.target.profile(model.typical_sample())
        assert found.cycles == run.cycles + found.conversion_cycles
        assert (
            found.model_flash_bytes == device.image.model_flash_bytes + found.conversion_flash_bytes
        )
    assert "a scale for each feature" in device.compiled.notes[0]
    assert found.conversion_cycles > 8 * 200 and found.conversion_flash_bytes > 1000  # soft floats


def test_the_report_says_what_the_code_came_from():
    with nnmcu.connect(nnmcu.compile(nnmcu.load("model.onnx", data="data.npz"), "pico")) as device:
        report = nnmcu.compare(device)
    digest = hashlib.sha256(Path("model.onnx").read_bytes()).hexdigest()
    assert report.provenance.sha256 == digest and "--board pico" in report.provenance.options
    assert digest in report.to_html() and report.provenance.version in report.to_json()
    assert report.cost.stack_bound_bytes >= report.cost.stack_bytes
    cheaper = replace(report, widening=Widening(("dense0",), -62, 0, 8))
    assert "62 fewer cycles (estimated), no more bytes of flash" in tables.remarks(cheaper)[-1]


def test_analyze_sets_the_precisions_side_by_side():
    analysis = nnmcu.analyze(nnmcu.load("model.onnx", data="data.npz"), ["pico"])
    rows = {each.precision: each for each in analysis.precisions}
    assert list(rows) == ["int4", "int8", "auto", "int16", "float16", "float32"]
    assert rows["int8"].sqnr_db < rows["int16"].sqnr_db < rows["float32"].sqnr_db
    assert (
        rows["auto"].cost == analysis.cost
        and rows["int8"].cost.cycles < rows["float32"].cost.cycles
    )
    assert render_page(analysis).count("<circle") == 3 * len(rows)


def test_a_scaled_time_is_close_to_that_of_a_build():
    save_mlp("model.onnx", (8, 128, 64))
    model = nnmcu.load("model.onnx", data="data.npz", precision="int8")
    boards = [load_board(name) for name in ("nucleo_l4r5zi", "nucleo_f401re")]
    survey = Survey(functools.partial(nnmcu.compile, model), lambda *stage: None)
    _, scaled = survey.fits(boards, may_scale=True)
    assert scaled.scaled_from == "nucleo_l4r5zi"
    built = cost(nnmcu.compile(model, boards[1]))
    assert scaled.cost.milliseconds == pytest.approx(built.milliseconds, rel=0.1)


@pytest.mark.parametrize(("precision", "error"), [("int8", 0.1), ("float32", 0.35)])
def test_a_planned_cost_is_close_to_that_of_a_build(precision, error, monkeypatch):
    monkeypatch.setattr("nnmcu.api.survey._MOST_CYCLES_TO_EMULATE", 0)
    save_mlp("model.onnx", (8, 128, 96, 64))
    model = nnmcu.load("model.onnx", data="data.npz", precision=precision)
    boards = [load_board(name) for name in ("nucleo_l4r5zi", "nucleo_u575zi", "mps2_an385")]
    survey = Survey(functools.partial(nnmcu.compile, model, constant_time=True), lambda *_: None)
    first, *others = survey.fits(boards, may_scale=True)
    assert not first.scaled_from
    for fit, board in zip(others, boards[1:], strict=True):
        built = cost(nnmcu.compile(model, board, constant_time=True))
        assert (fit.scaled_from, fit.cost.core) == ("its plan", board.core)
        assert fit.cost.milliseconds == pytest.approx(built.milliseconds, rel=error)
        assert fit.cost.model_flash_bytes == pytest.approx(built.model_flash_bytes, rel=0.05)
        assert fit.cost.model_ram_bytes == built.model_ram_bytes


def test_a_hopeless_model_is_refused_before_it_is_quantised():
    graph = nnmcu.load(save_mlp("model.onnx", (400, 400))).graph
    refuse_hopeless(graph, [load_board("nucleo_g071rb"), load_board("pico")], "big")
    with pytest.raises(DoesNotFit, match=r"even in int8.*160,000 B of flash.*\n.*pico"):
        refuse_hopeless(graph, [load_board("nucleo_g071rb")], "big")


def test_the_worst_case_is_shown_only_where_time_depends_on_the_data():
    compiled = nnmcu.compile(nnmcu.load("model.onnx"), "stm32", constant_time=True)
    steady = cost(compiled)
    assert steady.worst_cycles == steady.cycles and "worst" not in tables.timing(steady)
    first, *rest = compiled.library.layers
    library = replace(compiled.library, layers=(replace(first, worst_cycles=120_000), *rest))
    varying = cost(replace(compiled, library=library))
    assert 120_000 < varying.worst_cycles < 120_000 + steady.cycles
    assert "at worst 1.0" in tables.timing(varying)

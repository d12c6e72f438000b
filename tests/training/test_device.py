"""Training through the API: other formats' parameters, the guard on each core, and runners."""

import json
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import nnmcu
from nnmcu.api.trainer import Examples, Trainer
from nnmcu.errors import UnsupportedModel
from support.command import save_mlp, save_onnx

X = np.float32(np.random.default_rng(0).normal(size=(4, 8)))


def compiled(path, board="stm32", layers=("all",), **options):
    return nnmcu.compile(nnmcu.load(path), board, training=nnmcu.Training(layers, **options))


@pytest.mark.parametrize("board", ["pico", "nucleo_h743zi", "mps3_an547"])
def test_every_core_drops_a_batch_with_nan(tmp_path, board):
    library = compiled(save_mlp(tmp_path / "mlp.onnx"), board, batch_size=1, clip_value=1.0)
    with nnmcu.connect(library) as device:
        trainer = Trainer(device)
        before = trainer.state()
        for x, target in ((X[:1] * np.nan, X[:1, :4]), (X[:1], X[:1, :4] * np.nan)):
            assert trainer.train_batch(Examples([x], [target], False), lambda _: None) is None
        assert trainer.state() == before


def test_a_bias_that_onnx_adds_apart_trains_with_its_product(tmp_path):
    weights, bias, targets = X.T[:, :3], np.float32([1, 2, 3]), X[:, :3]
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["sums"], "product"),
        helper.make_node("Add", ["b", "sums"], ["y"], "sum"),
    ]
    path = save_onnx(tmp_path / "linear.onnx", nodes, {"w": weights, "b": bias}, [1, 8])
    data = {"x": X, "targets": targets}
    with nnmcu.connect(compiled(path, layers=["product"], learning_rate=0.1)) as device:
        for resume in (False, True):
            run = nnmcu.train(device, data, resume=resume)
            slopes = 2 * (X @ weights + bias - targets) / targets.size
            weights, bias = weights - 0.1 * X.T @ slopes, bias - 0.1 * slopes.sum(0)
            np.testing.assert_allclose(device.run(X)[0], X @ weights + bias, atol=1e-5)
    assert run.trained == {"product": 27}


def test_frozen_layers_may_scale_each_feature(tmp_path):
    spread = np.logspace(-2, 3, 8)
    nodes = [
        helper.make_node("Div", ["x", "spread"], ["even"]),
        helper.make_node("MatMul", ["even", "w"], ["sums"], "hidden"),
        helper.make_node("Relu", ["sums"], ["features"]),
        helper.make_node("MatMul", ["features", "v"], ["y"], "head"),
    ]
    path = save_onnx(tmp_path / "m.onnx", nodes, {"spread": spread, "w": X.T, "v": X}, [1, 8])
    x = np.float32(np.random.default_rng(1).normal(size=(32, 8)) * spread)
    model = nnmcu.load(path, calib=x, precision="int8")
    with nnmcu.connect(nnmcu.compile(model, "stm32", training=nnmcu.Training())) as device:
        run = nnmcu.train(device, {"x": x, "targets": np.zeros((32, 8))}, epochs=2)
    assert run.passed and run.inputs[0].per_feature
    assert run.epochs[1].loss < run.epochs[0].loss


def test_a_layer_behind_a_step_is_refused(tmp_path):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["sums"], "hidden"),
        helper.make_node("Sign", ["sums"], ["signs"]),
        helper.make_node("MatMul", ["signs", "v"], ["y"], "head"),
    ]
    path = save_onnx(tmp_path / "binary.onnx", nodes, {"w": X.T, "v": X}, [1, 8])
    with pytest.raises(UnsupportedModel, match="hidden: no gradient reaches it"):
        compiled(path)
    assert compiled(path, layers=["head"]).training.graphs.parameter_count == X.size


def test_all_leaves_out_what_keras_has_frozen(tmp_path):
    source, path = Path(__file__).parent / "keras_cases/batch_norm.keras", tmp_path / "m.keras"
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        config = json.loads(old.read("config.json"))
        _, conv, norm, _, _, dense = (each["config"] for each in config["config"]["layers"])
        norm["trainable"] = False
        for name in old.namelist():
            new.writestr(name, json.dumps(config) if name == "config.json" else old.read(name))

    def trained(library):
        return {each.layer for each in library.training.graphs.parameters}

    usual = compiled(path)
    assert trained(usual) == {conv["name"], dense["name"]}
    assert any("has frozen" in note and norm["name"] in note for note in usual.notes)
    assert norm["name"] in trained(compiled(path, layers=["all", norm["name"]]))


@pytest.mark.parametrize("board", ["pico", "nucleo_l476rg", "mps3_an547"])
def test_a_runner_project_builds_without_a_warning(tmp_path, board):
    library = compiled(save_mlp(tmp_path / "mlp.onnx"), board, optimizer="adam")
    files = nnmcu.generate(library, tmp_path / "runner", runner="plain")
    flags = *library.board.cpu.compiler_flags, "-O2", "-Wall", "-Wextra", "-Werror", "-c"
    sources = [path for path in files if path.suffix in (".c", ".S")]
    subprocess.run(["arm-none-eabi-gcc", *flags, *sources], cwd=tmp_path, check=True)

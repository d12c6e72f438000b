"""The generated functions as a user's program calls them, built for the host."""

import ctypes
import subprocess
import zlib

import numpy as np
import pytest

import nnmcu
from nnmcu.training.saved import saved_weights
from support.command import HOSTILE, save_mlp

X, TARGET = np.linspace(-1, 1, 8, dtype=np.float32), np.float32([0.5, -0.5, 0, 0.2])
LOADED, NOT_WEIGHTS, OTHER_VERSION, OTHER_MODEL, DAMAGED = range(5)


class Program:
    """One library, with an arena and a state that start as garbage."""

    def __init__(self, folder, layers=("all",), **changes):
        folder.mkdir(exist_ok=True)
        model = nnmcu.load(save_mlp(folder / "mlp.onnx", **changes))
        training = nnmcu.Training(layers, optimizer="adam", batch_size=2)
        self.compiled = nnmcu.compile(model, None, training=training)
        nnmcu.generate(self.compiled, folder / "c")
        flags = "-std=c99 -O2 -Wall -Wextra -Werror -shared -fPIC c/model.c -lm -o model.so"
        subprocess.run(["gcc", *flags.split()], cwd=folder, check=True)
        self.c = ctypes.CDLL(str(folder / "model.so"))
        self.c.model_train.restype = ctypes.c_float
        library, rng = self.compiled.library, np.random.default_rng(0)
        self.arena, self.state = (
            rng.integers(0, 256, n, np.uint8) for n in (library.arena_bytes, library.state_bytes)
        )
        self.call("reset", self.state)

    def call(self, name, *arguments):
        return getattr(self.c, f"model_{name}")(*(getattr(x, "ctypes", x) for x in arguments))

    def infer(self):
        y = np.zeros(4, np.float32)
        self.call("run", self.arena, self.state, X, y)
        return y.tolist()

    def train(self, x=X, target=TARGET):
        return self.call("train", self.arena, self.state, x, target, ctypes.c_float(0.01))

    def finish(self):
        return self.call("finish_batch", self.arena, self.state, ctypes.c_float(0.01))

    def save(self):
        saved = np.zeros(24 + 4 * self.compiled.training.graphs.parameter_count, np.uint8)
        self.call("save_weights", self.state, saved)
        return saved.tobytes()

    def load(self, saved):
        return self.call("load_weights", self.state, saved, len(saved))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return Program(tmp_path_factory.mktemp("library"))


@pytest.fixture
def program(built):
    built.call("restore_weights", built.state)
    return built


def test_a_batch_moves_the_weights_and_a_reset_keeps_them(program):
    first = program.infer()
    assert program.train() == pytest.approx(np.mean((first - TARGET) ** 2))
    assert program.infer() == first
    program.train()
    trained = program.infer()
    assert program.train() < np.mean((first - TARGET) ** 2)
    program.call("reset", program.state)
    assert program.infer() == trained
    assert program.finish() == 1
    finished = program.infer()
    assert program.finish() == 1  # with no samples
    assert program.infer() == finished != trained
    program.call("restore_weights", program.state)
    assert program.infer() == first


def test_the_first_reset_gives_the_files_weights(program):
    first = program.infer()
    program.state[:] = 0
    program.call("reset", program.state)
    assert program.infer() == first != [0] * 4


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("position", [0, 1])
def test_a_batch_that_is_not_finite_changes_nothing(program, bad, position):
    program.train(), program.train()
    before = program.state.copy()
    losses = [
        program.train(target=TARGET + np.float32(bad if n == position else 0)) for n in (0, 1)
    ]
    assert np.isnan(losses[1])
    np.testing.assert_array_equal(program.state, before)
    program.train(x=X * np.float32(np.nan))
    assert program.finish() == 0
    np.testing.assert_array_equal(program.state, before)


def test_saved_weights_come_back_and_no_others_do(program, tmp_path):
    program.train(), program.train()
    trained, saved = program.infer(), program.save()
    assert saved == saved_weights(program.compiled.training.graphs, program.state.tobytes())
    assert saved[:8] == b"NNMW\1\0\0\0"
    assert saved[-4:] == zlib.crc32(saved[:-4]).to_bytes(4, "little")
    program.call("restore_weights", program.state)
    before = program.state.copy()
    others = Program(tmp_path / "file", changed=0), Program(tmp_path / "layers", ["dense1"])
    refused = [
        (b"", NOT_WEIGHTS),
        (b"\xff" * len(saved), NOT_WEIGHTS),
        (saved[:4] + b"\2" + saved[5:], OTHER_VERSION),
        *((other.save(), OTHER_MODEL) for other in others),
        (saved[:-1], DAMAGED),
        (saved[:40] + bytes([saved[40] ^ 1]) + saved[41:], DAMAGED),
    ]
    for data, fault in refused:
        assert program.load(data) == fault
        np.testing.assert_array_equal(program.state, before)
    assert program.load(saved + b"\xff" * 100) == LOADED  # the rest of a page of flash
    assert program.infer() == trained


def test_the_layout_of_saved_weights_stays(program):
    """Users keep these bytes. A change here needs a new version, and a way from this one."""
    rng = np.random.default_rng(0)
    first, second = (np.float32(rng.normal(size=s) / np.sqrt(s[0])) for s in ((8, 16), (16, 4)))
    assert program.save()[20:-4] == first.tobytes() + second.T.tobytes()


def test_names_stay_text(tmp_path):
    assert Program(tmp_path, prefix=HOSTILE).train() > 0

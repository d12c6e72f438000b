"""What only a real process shows: imports, Ctrl-C, two runs at once, and installing."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv

import numpy as np
import pytest

from support.command import ENVIRONMENT, KEYWORDS, ROOT


def start(*command, **environment):
    return subprocess.Popen(
        command,
        env=ENVIRONMENT | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    """Nothing is left running in its process group."""
    listed = subprocess.check_output(["ps", "-eo", "pgid=,stat="], text=True).splitlines()
    return not any(
        int(group) == process.pid and "Z" not in s for group, s in map(str.split, listed)
    )


def test_help_imports_nothing_heavy():
    out, err = start(sys.executable, "-X", "importtime", "-m", "nnmcu", "--help").communicate()
    imported = {line.split()[-1] for line in err.splitlines()}
    assert "deploy" in out and not imported & {"numpy", "rich", "unicorn", "onnx", "h5py"}


@pytest.mark.parametrize(
    "command",
    ["deploy kws.tflite --board pico --data data.npz --save-outputs y.npz", "test --update"],
)
def test_ctrl_c_leaves_nothing_behind(folder, tmp_path, command):
    shutil.copy(KEYWORDS / "model.tflite", "kws.tflite")
    np.savez("data.npz", x=np.zeros((10_000, 32, 16, 1), np.int8))
    suite = '[[model]]\nfile = "kws.tflite"\ndata = "data.npz"\nboards = ["pico", "microbit"]'
    (folder / "nnmcu.toml").write_text(suite)
    before, cache, scratch = set(folder.iterdir()), tmp_path / "cache", tmp_path / "scratch"
    scratch.mkdir()
    process = start("nnmcu", *command.split(), XDG_CACHE_HOME=str(cache), TMPDIR=str(scratch))
    wait_until(lambda: sum(path.is_file() for path in cache.rglob("*")) >= 2)
    os.killpg(process.pid, signal.SIGINT)
    out, err = process.communicate(timeout=60)
    assert not out and re.fullmatch(r"interrupted(; the first .* are saved)?\n", err)
    if "saved" in err:
        os.remove("y.npz")
    wait_until(lambda: is_gone(process))
    assert process.returncode == 130
    assert set(folder.iterdir()) == before and not list(scratch.glob("nnmcu*"))


def test_two_runs_share_an_empty_cache_and_an_output(folder):
    command = "nnmcu deploy model.onnx --board stm32 --data data.npz --json --save-outputs y.npz"
    runs = [start(*command.split(), XDG_CACHE_HOME=str(folder / "cache")) for _ in range(2)]
    first, second = (json.loads(run.communicate()[0]) for run in runs)
    assert first == second and first["passed"] and len(np.load("y.npz")["y_0"]) == 32


def test_a_virtual_board_serves_until_ctrl_c(folder):
    with start("nnmcu", "virtual-board", "--tcp", "0") as board:
        try:
            port = board.stdout.readline().split("--port ")[1].split()[0]
            deploy = start("nnmcu", "deploy", "model.onnx", "--board", "stm32", "--port", port)
            assert "PASSED" in deploy.communicate()[0]
        finally:
            board.send_signal(signal.SIGINT)
            board.communicate(timeout=60)
    assert board.returncode == 130


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_when_installed_elsewhere(folder, source):
    def run(*command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)  # by way of the sdist
        (package,) = (folder / "dist").glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    home = folder.parent / "venv"
    venv.create(home)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-deps",
        package,
    )
    # It borrows the dependencies. The .pth files among them, and so the checkout, stay unseen.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert str(home) in run(home / "bin/python", "-c", "import nnmcu; print(nnmcu.__file__)")
    assert "PASSED" in run(home / "bin/nnmcu", "deploy", "--board", "stm32", "--report", "a.html")

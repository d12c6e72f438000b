"""Failed writes, kills and a full machine leave users' files whole, and end with a clear error."""

import errno
import os
import resource
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import psutil
import pytest

from nnmcu.projects import swap, write_folder
from support.command import ENVIRONMENT, KEYWORDS, nnmcu, save_mlp

DEPLOY = ("deploy", "model.onnx", "--board", "stm32", "--data", "data.npz")
GENERATE = ("generate", "model.onnx", "--board", "stm32", "--out", "c")
SUITE = '[[model]]\nfile = "model.onnx"\ndata = "data.npz"\nboards = ["stm32"]\n'
OLD = {"m.h": "old header", "m.c": "old source", "stale.S": "old"}
NEW = {"m.h": "new header", "m.c": "new source", "examples/main.c": "new"}
pytestmark = pytest.mark.usefixtures("folder")


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_bytes()
        for path in Path(folder).rglob("*")
    }


def limited(limit, amount, *arguments, **environment):
    return subprocess.run(
        ["nnmcu", *arguments],
        env=ENVIRONMENT | environment,
        preexec_fn=lambda: resource.setrlimit(limit, (amount, amount)),
        capture_output=True,
        text=True,
    )


def test_a_write_that_fails_leaves_the_generated_folder_as_it_was():
    nnmcu(*GENERATE)
    before = contents("c")
    save_mlp("model.onnx", (8, 200, 5))
    done = limited(resource.RLIMIT_FSIZE, 8192, *GENERATE, "--project", "cmake")
    assert done.returncode == 3 and "cannot write to c: File too large" in done.stderr
    assert contents("c") == before
    assert nnmcu(*GENERATE).status == 0


@pytest.mark.parametrize("failing", range(6))
def test_a_rename_that_fails_is_undone(monkeypatch, failing):
    write_folder(Path("c"), "m", OLD)
    before, calls, replace = contents("c"), iter(range(100)), Path.replace

    def unreliable(source, target):
        if next(calls) == failing:
            raise OSError(errno.EACCES, "in use")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(OSError, match="in use"):
        swap._swap(Path("c"), NEW | {"stale.S": None})
    assert contents("c") == before


def test_a_kill_in_mid_change_still_changes_the_whole_folder():
    many = {f"{n}.c": "old" for n in range(300)}
    write_folder(Path("c"), "m", many)
    new = dict.fromkeys(many, "new")
    write_folder(Path("whole"), "m", new)
    script = (
        "from pathlib import Path; from nnmcu.projects import write_folder;"
        f"write_folder(Path('c'), 'm', {new})"
    )
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True) as process:
        while process.poll() is None and len(os.listdir("c")) == len(many) + 1:
            pass
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    while any(name.startswith(".nnmcu-") for name in os.listdir("c")):
        time.sleep(0.01)
    assert contents("c") == contents("whole")


def test_replaced_files_keep_their_modes():
    nnmcu(*GENERATE)
    Path("y.npz").touch()
    files = [Path("y.npz"), Path("c/model.c")]
    for file in files:
        file.chmod(0o600)
    before = [file.read_bytes() for file in files]
    nnmcu(*GENERATE, "--data", "data.npz")
    nnmcu(*DEPLOY, "--save-outputs", "y.npz")
    for file, old in zip(files, before, strict=True):
        assert file.read_bytes() != old and stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    "arguments",
    [
        (*DEPLOY, "--save-outputs", "model.onnx.data"),
        (*DEPLOY, "--report", "link"),
        (*DEPLOY, "--calib", "raw", "--report", "raw/0/a.bin"),
        ("firmware", "model.onnx", "--board", "pico", "--data", "raw", "--out", "raw/0/a.bin"),
        ("test", "--junit", "data.npz"),
        ("test", "--junit", "model.onnx.data"),
        ("test", "--junit", "nnmcu.toml"),
        ("test", "--junit", "baselines/model-nucleo_l4r5zi.toml"),
    ],
)
def test_no_output_overwrites_what_the_command_reads(arguments):
    external = {"save_as_external_data": True, "location": "model.onnx.data", "size_threshold": 0}
    onnx.save(onnx.load("model.onnx"), "model.onnx", **external)
    Path("nnmcu.toml").write_text(SUITE)
    Path("link").symlink_to("data.npz")
    for file in map(Path, ("raw/0/a.bin", "baselines/model-nucleo_l4r5zi.toml")):
        file.parent.mkdir(parents=True)
        file.write_bytes(bytes(32))
    before = contents(".")
    done = nnmcu(*arguments)
    assert done.status == 2 and "would be overwritten" in done.err and contents(".") == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("command", ["boards", "boards --json", "deploy --json"])
def test_a_full_standard_output_is_no_failed_verdict(command):
    with open("/dev/full", "w") as full:
        pipes = {"stdout": full, "stderr": subprocess.PIPE, "text": True}
        done = subprocess.run(["nnmcu", *command.split()], env=ENVIRONMENT, **pipes)
    assert done.returncode in (2, 3) and done.stderr.startswith("error: ")
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr


def test_no_room_for_a_build_is_an_error_that_junit_holds(tmp_path):
    Path("nnmcu.toml").write_text(SUITE)
    command = ("test", "--junit", "results.xml")
    done = limited(resource.RLIMIT_FSIZE, 2000, *command, XDG_CACHE_HOME=str(tmp_path / "cache"))
    assert done.returncode == 3 and "File too large" in done.stdout and not done.stderr
    assert ElementTree.parse("results.xml").getroot()[0].get("errors") == "1"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_too_little_memory_is_no_failed_verdict():
    np.lib.format.open_memmap("huge.npy", "w+", np.uint8, (200_000_000, 8))  # a sparse file
    done = limited(resource.RLIMIT_AS, 1 << 30, *DEPLOY, "--calib", "huge.npy")
    assert done.returncode == 3 and done.stderr.startswith("error: there is not enough memory")


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="one core gets no workers")
def test_a_killed_worker_is_an_error_that_junit_holds():
    model = KEYWORDS / "model.tflite"
    Path("nnmcu.toml").write_text(f'[[model]]\nfile = "{model}"\nboards = ["pico", "microbit"]')
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with psutil.Popen(["nnmcu", "test", "--junit", "results.xml"], env=ENVIRONMENT, **pipes) as run:
        workers = []
        while len(workers) < 2:
            time.sleep(0.02)
            workers = [each for each in run.children() if "spawn_main" in str(each.cmdline())]
        workers[0].kill()
        out, err = run.communicate()
    assert run.returncode == 3 and "was killed" in out and "Traceback" not in err
    assert ElementTree.parse("results.xml").getroot()[0].get("errors") != "0"

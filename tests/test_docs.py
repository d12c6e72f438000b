"""Runs what the README, the examples and the manual show, page by page and in order."""

import contextlib
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.frontends.calls import Calls
from nnmcu.targets.virtual import VirtualBoard
from support.command import DIGITS, ENVIRONMENT, KEYWORDS, ROOT

PAGES = [ROOT / "README.md", ROOT / "examples/README.md", *sorted(ROOT.glob("docs/*.md"))]
PORT = "/dev/ttyACM0"
SERVERS = ("nnmcu virtual-board", "qemu-system-arm")
# Installing and `make` would change the checkout or start this suite again, so they only rehearse.
# A folder stands in for a board's USB drive, and only silicon can measure cycles.
STAND_INS = {
    r"--flash(?!\S)": "--flash --drive drive",
    r"\.venv/bin/pytest ": f"pytest -k 'not measured' '{ROOT}'/",
    r"^make ": f"make --dry-run -C '{ROOT}' ",
    r"^pip install \.": f"pip install --dry-run --no-deps '{ROOT}'",
}


def name(page):
    return page.relative_to(ROOT).as_posix()


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A folder with the files that the pages speak of."""
    shutil.copytree(KEYWORDS, tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(ROOT / "toolkit/nnmcu/example/keywords.tflite", tmp_path / "kws.tflite")
    shutil.copy(DIGITS / "model.onnx", tmp_path)
    np.save(tmp_path / "calib.npy", np.load(KEYWORDS / "test.npz")["x"])
    (tmp_path / "drive").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(command, folder):
    done = subprocess.run(
        command, shell=True, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


def serve(command, folder):
    """It must name its port, and is then stopped."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command.split(), cwd=folder, env=ENVIRONMENT, **pipes) as server:
        first_line = server.stdout.readline()
        server.send_signal(signal.SIGINT)
        server.communicate(timeout=60)
    assert "/dev/" in first_line, first_line


def run_shell(block, folder):
    for line in block.replace("\\\n", " ").splitlines():
        for pattern, stand_in in STAND_INS.items():
            line = re.sub(pattern, stand_in, line)
        if line.startswith("cd "):
            folder /= line.removeprefix("cd ")
        elif line.startswith(SERVERS):
            serve(line, folder)
        else:
            with contextlib.ExitStack() as stack:
                if PORT in line:
                    board = stack.enter_context(VirtualBoard(load_board("nucleo_l476rg")))
                    line = line.replace(PORT, board.port)
                run(line, folder)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_code_of_a_page_runs(page, desk):
    text = page.read_text("utf-8")
    assert text.startswith("# ")
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        if language in ("sh", "console"):
            run_shell(block, desk)
        elif language == "toml" and "[[model]]" in block:
            (desk / "nnmcu.toml").write_text(block)
        elif language == "toml" and block.startswith("call = "):
            (desk / "frontend.toml").write_text(block)
            Calls.read(desk / "frontend.toml")
        elif language == "toml":
            (desk / "board.toml").write_text(block)
            load_board(desk / "board.toml")
        elif language == "python" and block.startswith("def test"):
            (desk / "test_shown.py").write_text(block)
            (desk / "pytest.ini").write_text("[pytest]\ntestpaths = test_shown.py\n")
        elif language == "python" and "import nnmcu" in block:
            (desk / "shown.py").write_text(block)
            run("python shown.py", desk)
        elif language == "c" and '#include "model.h"' in block:
            (desk / "shown.c").write_text(block)
            run("arm-none-eabi-gcc -Wall -Wextra -Werror -Igenerated -c shown.c", desk)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_of_a_page_lead_somewhere(page):
    links = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []

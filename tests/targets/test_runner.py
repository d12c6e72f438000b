"""The runner as a library, in firmware that the user builds."""

import contextlib
import re
import subprocess

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.errors import BadInput, TargetError
from nnmcu.projects import runner_files, write_folder
from nnmcu.targets.connect import connect, flash
from nnmcu.targets.emulator import Emulator
from nnmcu.targets.flashing.usb_drive import image_file
from nnmcu.toolchain import build
from support.command import KEYWORDS, nnmcu
from support.foreign_firmware import GCC, M4, build_foreign, foreign_board
from support.libraries import affine, running_sum, running_sum_of, samples
from support.serial_line import add_noise

BOARD = load_board("cortex-m4")
CLANG = "clang --target=arm-none-eabi -fshort-enums -isystem /usr/lib/arm-none-eabi/include"


def firmware(folder, library, *options):
    write_folder(folder, library.name, runner_files(library, "plain", BOARD.machine, BOARD.baud))
    return build_foreign(folder, *options)


@pytest.mark.parametrize("compiler", [f"{GCC} -O0", f"{GCC} -O3 -flto", f"{CLANG} -O2"])
def test_it_serves_all_that_nnmcus_own_image_does(tmp_path, compiler):
    library, x = running_sum(300), samples(4, 300)
    image = build(library, BOARD)
    emulator = Emulator(image)
    with (
        foreign_board(firmware(tmp_path, library, compiler)) as port,
        contextlib.closing(connect(image, port)) as target,
    ):
        assert not target.flashed
        for layer in (1, 2):  # the rest of the arena holds garbage in the emulator
            assert target.arena_at([x[0]], layer)[1200:] == x[0].tobytes()
        assert target.arena_at([x[1]], 2) == emulator.arena_at([x[1]], 2)
        profile, estimate = target.profile([x[0]]), emulator.profile([x[0]])
        np.testing.assert_array_equal(target.run([x])[0], running_sum_of(x))
    assert (profile.cycles, profile.stack_bytes) == (estimate.cycles, estimate.stack_bytes)
    assert not profile.measured and "firmware that you built" in profile.notes[0]


def test_a_noisy_line_never_gives_a_wrong_tensor(tmp_path):
    library, x, events = running_sum(100), samples(20, 100), []
    elf = firmware(tmp_path, library)
    with (
        foreign_board(elf, lambda line: events.append(add_noise(line, 0, one_in=1200))) as port,
        contextlib.closing(connect(build(library, BOARD), port)) as target,
    ):
        np.testing.assert_array_equal(target.run([x])[0], running_sum_of(x))
    assert len(events[0]) > 3


def test_a_generated_project_is_deployed_to_whatever_its_name(tmp_path):
    model = (KEYWORDS / "model.tflite", "--board", "cortex-m4", "--ram-kib", "64")
    naming = ("--name", "words", "--weights-section", ".rodata.far")
    assert nnmcu("generate", *model, *naming, "--runner", "plain", "--out", tmp_path).status == 0
    with foreign_board(build_foreign(tmp_path, f"{GCC} -Os -Wextra")) as port:
        report = nnmcu("deploy", *model, "--port", port, "--json").json
        bench = nnmcu("bench", *model, "--port", port, "--repeats", "1", "--json").json
    assert report["passed"] and not report["cost"]["measured"]
    assert bench["median_cycles"] == report["cost"]["cycles"]


def test_another_model_is_never_scored(tmp_path):
    with (
        foreign_board(firmware(tmp_path, affine(bias=1))) as port,
        pytest.raises(TargetError, match=r"runs another model.*\nhint: .*--runner arduino"),
    ):
        connect(build(affine(bias=2), BOARD), port)


def test_a_board_without_a_runner_is_told_how_to_get_one():
    with pytest.raises(TargetError, match=r"no runner answers.*\nhint: .*--runner.*115200 baud"):
        connect(build(affine(), BOARD), "loop://")


@pytest.mark.parametrize(
    "attempt",
    [
        lambda image: image_file(image, "bin"),
        lambda image: flash(image, "loop://"),
        lambda image: connect(image, "loop://", "swd"),
        lambda image: build(image.library, image.board, "kws01"),
    ],
)
def test_an_image_without_drivers_never_leaves_the_emulator(attempt):
    with pytest.raises(BadInput, match=r"whole image for pico2.*\nhint: .*--runner"):
        attempt(build(affine(), load_board("pico2")))


@pytest.mark.parametrize(
    "flags", ["-mthumb -mcpu=cortex-m0 -O0", "-mthumb -mcpu=cortex-m0 -Os", f"{M4} -O0"]
)
def test_it_builds_with_a_frame_pointer_and_for_the_smallest_core(tmp_path, flags):
    write_folder(tmp_path, "model", runner_files(affine(), "cube", BOARD.machine, BOARD.baud))
    command = f"{GCC} {flags} -fno-omit-frame-pointer -Wall -Wextra -Werror -c nnmcu_runner.c"
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)


@pytest.mark.parametrize("runner", ["pico", "zephyr"])
def test_a_cmake_project_names_all_of_its_sources(runner):
    files = runner_files(affine(), runner, BOARD.machine, BOARD.baud)
    named = set(re.findall(r"\w+\.[cS]\b", files["CMakeLists.txt"]))
    assert named == {"model.c", "nnmcu_runner.c", "nnmcu_main.c"} <= files.keys()


def test_a_sketch_is_named_after_its_folder():
    files = runner_files(affine(), "arduino", BOARD.machine, BOARD.baud)
    assert "Serial.begin(115200)" in files["model_runner/model_runner.ino"]
    assert all(file.startswith("model_runner/") for file in files)

import dataclasses
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nnmcu.boards import load_board
from nnmcu.errors import DoesNotFit, ToolchainError
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build, compiler
from support.libraries import EACH, affine, library, samples

BOARD = load_board("microbit")


def with_table(nbytes, arena_bytes=0):
    table = f"static const uint8_t table[{nbytes}] = {{1, 2}};"
    return library({"look": "y[0] = table[x[0] & 1];"}, 8, table, arena_bytes=arena_bytes)


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setattr(compiler.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    jobs, run = [], compiler._run
    monkeypatch.setattr(compiler, "_run", lambda job: jobs.append(job) or run(job))
    return jobs


def test_the_runner_is_compiled_once_and_an_image_is_reused(compilations):
    first, other, again = (build(affine(bias=bias), BOARD) for bias in (1, 2, 1))
    assert len(compilations) == 3
    assert first.elf == again.elf
    assert first.identity != other.identity


def test_builds_at_once_share_a_bounded_cache(compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(compiler, "_CACHE_ENTRIES", 2)
    with ThreadPoolExecutor(4) as pool:
        images = list(pool.map(lambda bias: build(affine(bias=bias), BOARD), [1, 2, 1, 2]))
    assert [image.binary for image in images[:2]] == [image.binary for image in images[2:]]
    build(affine(bias=3), BOARD)
    assert len(list((tmp_path / "cache/builds").iterdir())) == 2


def test_a_cache_that_cannot_be_written_is_no_failure(compilations, tmp_path):
    (tmp_path / "cache").write_text("in the way")
    assert build(affine(), BOARD).binary


def test_a_damaged_cache_entry_is_built_again(compilations, tmp_path):
    good = build(affine(), BOARD)
    for entry in (tmp_path / "cache/builds").iterdir():
        entry.write_bytes(entry.read_bytes()[:-100])
    assert build(affine(), BOARD).elf == good.elf


def test_a_model_that_fills_the_machine_still_fits():
    for board in map(load_board, ("microbit", "nucleo_h743zi", "pico")):
        machine = board.machine
        image = build(with_table(machine.flash_bytes - 256, machine.ram_bytes), board)
        assert machine.flash_bytes - 256 < image.model_flash_bytes <= machine.flash_bytes
        assert image.model_ram_bytes == machine.ram_bytes


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (with_table(300_000), r"30\d,\d+ bytes of flash, which is \d\d,\d+ more than the 262,144"),
        (with_table(8, 16_000), r"17,\d+ bytes of RAM, which is 1,\d+ more than the 16,384"),
        (with_table(8, 1 << 30), "bytes of RAM"),
    ],
)
def test_an_overflow_gives_the_amounts(model, message):
    with pytest.raises(DoesNotFit, match=message):
        build(model, BOARD)


def test_the_c_library_is_linked_and_counts_as_the_models():
    model = library({"exp": f"{EACH} y[i] = expf(x[i] / 16.0f);"}, 8, "#include <math.h>")
    image = build(model, BOARD)
    assert image.model_flash_bytes > 1000
    assert Emulator(image).run([samples(1) * 0 + 32])[0].tolist() == [[7] * 8]


@pytest.mark.parametrize(
    ("platform", "command"), [("linux", "apt-get"), ("darwin", "brew"), ("win32", "winget")]
)
def test_a_missing_compiler_gives_the_install_command(monkeypatch, platform, command):
    monkeypatch.setattr(compiler.shutil, "which", lambda _: None)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(ToolchainError, match=f"not on the PATH\nhint: .*{command} install"):
        compiler.find_compiler()


def test_a_compiler_error_is_passed_on():
    broken = dataclasses.replace(affine(), files={"model.h": "#error no good"})
    with pytest.raises(ToolchainError, match="no good"):
        build(broken, BOARD)


def test_another_compiler_of_the_same_version_builds_anew(compilations, tmp_path, monkeypatch):
    real, wrapper = compiler.find_compiler(), tmp_path / "bin" / compiler.GCC
    images = [build(affine(), BOARD)]
    wrapper.parent.mkdir()
    monkeypatch.setenv("PATH", f"{wrapper.parent}{os.pathsep}{os.environ['PATH']}")
    for flag in ("-O0", "-Og -g"):
        wrapper.write_text(f'#!/bin/sh\nexec {real} "$@" {flag}\n')
        wrapper.chmod(0o755)
        images.append(build(affine(), BOARD))
    assert len({image.binary for image in images}) == 3

"""The generated C, built as users' projects build it. Its self-tests hold it to the host."""

import json
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest
import unicorn
from elftools.elf.elffile import ELFFile
from unicorn import arm_const as arm

import nnmcu
from support.command import DIGITS, HOSTILE, KEYWORDS, STREAM, save_mlp

PROJECT = Path(__file__).with_name("project")
NAMES = ("keywords", "stream", "digits")
WARNINGS = "-Wall -Wextra -Wpedantic -Werror"
LINK = "-nostartfiles --specs=nano.specs -Wl,--gc-sections,-z,noexecstack -T image.ld"
M4 = "-mthumb -mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16"
M4_SOFT = "-mthumb -mcpu=cortex-m4 -mfloat-abi=soft"
M3, M0 = "-mthumb -mcpu=cortex-m3", "-mthumb -mcpu=cortex-m0plus"
GCC = "arm-none-eabi-gcc"
CLANG = "clang --target=arm-none-eabi -fshort-enums -isystem /usr/lib/arm-none-eabi/include"
RAM, RAM_END, STOP = 0x2000_0000, 0x2004_0000, 0x8_0000
STACK_BYTES = 2048


@cache
def models():
    return {
        "keywords": nnmcu.load(KEYWORDS / "model.tflite", data=KEYWORDS / "test.npz"),
        "stream": nnmcu.load(STREAM / "model.keras", calib=STREAM / "calib.npy"),
        "digits": nnmcu.load(DIGITS / "model.onnx"),
    }


@cache
def compiled(name, board, **options):
    return nnmcu.compile(models()[name], board, name=name, **options)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Lays out a user's project in the current folder, with three models that share an arena."""
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def lay_out(board, ecosystem="make", **options):
        for name in NAMES:
            nnmcu.generate(compiled(name, board, **options), f"models/{name}", projects=[ecosystem])

    return lay_out


def shell(command, fails=False):
    done = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert bool(done.returncode) == fails and (fails or not done.stderr), done.stdout + done.stderr
    return done.stdout + done.stderr


def make(compiler, core, flags, more="", fails=False):
    settings = (
        f"CC='{compiler}' CFLAGS='{core} {flags} {WARNINGS}' LINK='{GCC} {core} {flags} {LINK}'"
    )
    return shell(f"make -s {settings} {more}", fails)


def run_main(path, interrupts=False):
    """What `main` returns. With `interrupts`, a handler uses the stack after each instruction."""
    core = unicorn.Uc(unicorn.UC_ARCH_ARM, unicorn.UC_MODE_THUMB | unicorn.UC_MODE_MCLASS)
    core.mem_map(0, STOP + 4096, unicorn.UC_PROT_READ | unicorn.UC_PROT_EXEC)
    core.mem_map(RAM, RAM_END - RAM)
    with open(path, "rb") as file:
        elf = ELFFile(file)
        for segment in elf.iter_segments("PT_LOAD"):
            core.mem_write(segment["p_vaddr"], segment.data())

    def interrupt(*_):
        stack = core.reg_read(arm.UC_ARM_REG_SP)
        assert RAM_END - STACK_BYTES < stack <= RAM_END
        core.mem_write(stack - 32, b"\xa5" * 32)

    if interrupts:
        core.hook_add(unicorn.UC_HOOK_CODE, interrupt)
    core.reg_write(arm.UC_ARM_REG_SP, RAM_END)
    core.reg_write(arm.UC_ARM_REG_LR, STOP | 1)
    core.emu_start(elf["e_entry"], STOP, timeout=300_000_000)
    assert core.reg_read(arm.UC_ARM_REG_PC) == STOP
    return core.reg_read(arm.UC_ARM_REG_R0)


@pytest.mark.parametrize(
    ("board", "compiler", "core", "flags"),
    [
        ("stm32", GCC, M4, "-O0"),
        ("stm32", GCC, M4, "-Os -std=c99"),
        ("stm32", GCC, M4, "-O3"),
        ("stm32", GCC, M4, "-O2 -flto"),
        ("stm32", GCC, M4_SOFT, "-O2"),
        ("stm32", GCC, M4.replace("=hard", "=softfp"), "-O2 -fno-omit-frame-pointer"),
        ("stm32", CLANG, M4, "-O2"),
        ("stm32", CLANG, M4_SOFT, "-O0"),
        ("mps2_an385", GCC, M3, "-O0"),
        ("mps2_an385", CLANG, M3, "-Os"),
        ("pico", GCC, M0, "-O0"),
        ("pico", GCC, M0, "-O3 -flto"),
        ("pico", CLANG, M0, "-O2"),
        ("pico", GCC, M4, "-Os"),
        (None, GCC, M0, "-Os"),
    ],
    ids=lambda value: re.sub(r"-mthumb -mcpu=| --target.*", "", str(value)),
)
def test_every_build_is_silent_and_right(project, board, compiler, core, flags):
    project(board)
    make(compiler, core, flags)
    assert run_main("image.elf") == 0


def test_it_is_called_from_cpp(project):
    project("stm32")
    make(GCC, M4, "-O2", "MAIN_FLAGS='-x c++ -fno-exceptions'")
    assert run_main("image.elf") == 0


@pytest.mark.parametrize(("board", "core"), [("stm32", M4), ("pico", M0)], ids=["m4", "m0"])
def test_interrupts_may_use_the_stack_at_any_time(project, board, core):
    project(board)
    make(GCC, core, "-O2", "MAIN_FLAGS=-DQUICK")
    assert run_main("image.elf", interrupts=True) == 0
    sources = "".join(path.read_text() for path in Path("models").glob("*/*.S"))
    assert not re.search(r"^\s*(mov|ldr)\S*\s+(sp|r13)\b|^\s*(msr|cps)", sources, re.MULTILINE)


def test_the_self_test_notices_wrong_weights(project):
    project("stm32")
    source = Path("models/digits/digits.c")
    source.write_text(re.sub(r"(?<=[ ,])-(?=\d\.\d+.*f,)", "", source.read_text()))
    make(GCC, M4, "-O1")
    assert run_main("image.elf") > 0


@pytest.mark.parametrize(("compiler", "core"), [(GCC, M0), (GCC, M3), ("gcc", "")])
def test_the_wrong_core_stops_the_build(project, compiler, core):
    project("stm32")
    assert "generated for a Cortex-M4" in make(compiler, core, "-O1", fails=True)


def test_sections_hold_the_weights_and_the_code(project):
    project("stm32", weights_section=".far_weights", code_section=".fast_code")
    make(GCC, M4, "-O2")
    with open("image.elf", "rb") as file:
        sizes = {each.name: each["sh_size"] for each in ELFFile(file).iter_sections()}
    layers = [layer for name in NAMES for layer in compiled(name, "stm32").library.layers]
    assert sizes[".far_weights"] >= sum(layer.constant_bytes for layer in layers)
    assert sizes[".fast_code"] > 1000 and run_main("image.elf") == 0


def test_cmake_builds_the_image_and_an_example(project):
    project("stm32", "cmake")
    toolchain = (
        f"-DCMAKE_SYSTEM_NAME=Generic -DCMAKE_C_COMPILER={GCC}"
        f" -DCMAKE_C_FLAGS='{M4} -O1 {WARNINGS}'"
        " -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"
        f" -DCMAKE_EXE_LINKER_FLAGS='{LINK} -L{Path.cwd()}'"
    )
    shell(f"cmake -B out {toolchain} && cmake --build out --target image stream_example")
    assert run_main("out/image") == run_main("out/models/stream/stream_example") == 0


def test_portable_c_runs_on_the_host_under_sanitizers(project):
    project(None)
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    shell(f"make -s CC=gcc CFLAGS='{flags} {WARNINGS}' LINK='gcc {flags}' && ./image.elf")


def test_hostile_names_stay_comments(project):
    model = nnmcu.load(save_mlp("odd.onnx", prefix=HOSTILE))
    nnmcu.generate(nnmcu.compile(model, None), "odd", projects=["make"])
    shell(f"gcc -std=c99 {WARNINGS} -Iodd odd/*.c odd/examples/main.c -lm && ./a.out")


def test_arduinos_builder_takes_the_library(project):
    project("stm32", "arduino")
    Path("out").mkdir()
    folders = "-hardware arduino -tools arduino -libraries models -build-path $PWD/out"
    sketch = "models/keywords/examples/keywords_sketch/keywords_sketch.ino"
    shell(f"arduino-builder -compile -fqbn test:arm:m4 {folders} {sketch}")
    assert run_main("out/sketch.elf") == 0


def test_the_other_manifests_name_the_sources(project):
    paths = nnmcu.generate(compiled("keywords", "stm32"), "c", projects=["platformio", "zephyr"])
    sources = {path.name for path in paths if path.parent.name == "c" and path.suffix in ".c.S"}
    listed = json.loads(Path("c/library.json").read_text())["build"]["srcFilter"]
    assert {each[2:-1] for each in listed if each[0] == "+"} == sources
    assert set(re.findall(r"\.\./([\w.]+)", Path("c/zephyr/CMakeLists.txt").read_text())) == sources

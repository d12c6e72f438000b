import contextlib

import numpy as np
import pytest

from nnmcu.boards import all_boards, load_board, resize_board
from nnmcu.boards.cores import CORES
from nnmcu.bundled import bundled
from nnmcu.errors import BadInput, DoesNotFit, TargetError
from nnmcu.targets import RunFailed
from nnmcu.targets.connect import connect, flash
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.libraries import EACH, TRIGGER, affine, failing, library, samples

PROFILE = (bundled("board_profiles") / "nucleo_f401re.toml").read_text()


def test_stm32_is_the_mlperf_reference_board():
    board = load_board("stm32")
    assert (board.name, board.clock_hz, board.ram_bytes) == (
        "nucleo_l4r5zi",
        120_000_000,
        640 << 10,
    )
    assert board.machine.core == "cortex-m4"
    assert board.ram_bytes - 2048 < board.machine.ram_bytes < board.ram_bytes


def test_an_unknown_board_suggests_the_nearest():
    with pytest.raises(BadInput, match="did you mean nucleo_l476rg"):
        load_board("nucleo_l476")


@pytest.mark.parametrize("name", ["nucleo_f767zi", "nucleo_f429zi", "esp32"])
def test_an_unknown_board_is_not_steered_to_another_chip(name):
    with pytest.raises(BadInput, match="name its core") as refusal:
        load_board(name)
    assert "did you mean" not in refusal.value.hint


def test_pages_cover_the_flash():
    for board in (board for board in all_boards() if board.bootloader):
        assert sum(map(len, board.pages)) == board.flash_bytes
    assert [len(page) >> 10 for page in load_board("nucleo_f401re").pages[3:7]] == [
        16,
        64,
        128,
        128,
    ]


def test_a_profile_saved_on_windows_is_the_same_board(tmp_path):
    path = tmp_path / "mes cartes é" / "nucleo_f401re.toml"
    path.parent.mkdir()
    path.write_bytes(PROFILE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_board(path) == load_board("NUCLEO-F401RE")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "format cannot be 2"),
        ("format = 1", "format = 2\nnew_key = 1", "format cannot be 2"),
        ("format = 1", "format = true", "format cannot be True"),
        ("format = 1", "format =", "not a TOML file"),
        ("clock_mhz", "clock_mzh", "did you mean clock_mhz"),
        ("clock_mhz = 84", "", "'clock_mhz' is missing"),
        ("clock_mhz = 84", 'clock_mhz = "84"', "must be a whole number"),
        ("clock_mhz = 84", "clock_mhz = 300", "the nearest that it can is 180"),
        ("origin = 0x2000_0000", "", "'ram.origin' is missing"),
        ('"cortex-m4"', '"cortex-m0"', "core cannot be 'cortex-m0'"),
        ('"USART2"', '"USART2; rm"', "did you mean USART2"),
        ('"PA2"', '"PA16"', "no pin of stm32f4"),
        ("kib = 96", "kib = -96", "ram.kib is -96"),
        ("0x2000_0000", "0x2000_0004", "multiple of 1024"),
        ("0x2000_0000", "0x0800_0400", "overlap"),
        ("line_bytes = 16", "line_bytes = 16.0", "line_bytes cannot be 16.0"),
        ("[16, 16, 16, 16, 64, 128]", "[]", "page_kib"),
        ("[16, 16, 16, 16, 64, 128]", "16", "must be a list"),
        ('labels = ["NODE_F401RE", "NOD_F401RE", "NUCLEO"]', 'labels = [""]', "drive.labels"),
        ('[drive]\nlabels = ["NODE_F401RE", "NOD_F401RE", "NUCLEO"]', "", "does not describe"),
    ],
)
def test_a_mistake_in_a_profile_is_named(tmp_path, old, new, message):
    assert old in PROFILE
    path = tmp_path / "mine.toml"
    path.write_text(PROFILE.replace(old, new))
    with pytest.raises(BadInput, match=message) as refusal:
        load_board(path)
    assert str(path) in refusal.value.message


def test_a_missing_profile_is_named(tmp_path):
    with pytest.raises(BadInput, match="cannot read"):
        load_board(tmp_path / "absent.toml")


@pytest.mark.parametrize("name", [*CORES, *(b.name for b in all_boards() if not b.has_drivers)])
def test_a_board_without_drivers_runs_in_the_emulator(name):
    x = samples(2)
    with contextlib.closing(Emulator(build(affine(), load_board(name)))) as target:
        np.testing.assert_array_equal(target.run([x])[0], 3 * x.astype(np.int32) + 1)
        assert target.profile([x[0]]).cycles > 16


@pytest.mark.parametrize("name", ["Cortex-M0+", "cortex_m0plus", "m0plus"])
def test_a_core_is_named_as_users_write_it(name):
    assert load_board(name).core == "cortex-m0plus"


@pytest.mark.parametrize("core", ["cortex-m33", "cortex-m55"])
def test_options_set_the_memory_the_clock_and_the_fpu(core):
    board = resize_board(load_board(core), ram_kib=8, flash_kib=64, clock_mhz=48, fpu=False)
    assert (board.ram_bytes, board.flash_bytes, board.clock_hz) == (8 << 10, 64 << 10, 48e6)
    assert not board.machine.has_fpu
    assert "8 KiB of RAM, 64 KiB of flash, 48 MHz, no FPU" in board.notes[0]
    halving = build(library({"half": f"{EACH} y[i] = x[i] * 0.3f;"}), board)
    assert b"__aeabi_fmul" in halving.elf
    with pytest.raises(DoesNotFit, match="more than the 8,192"):
        build(affine(2000), board)
    with (
        contextlib.closing(Emulator(build(failing("y[10] = 0;"), board))) as target,
        pytest.raises(RunFailed, match="no memory"),
    ):
        target.run([np.full((1, 8), TRIGGER, np.int8)])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cortex-m3", {"fpu": True}, "has no FPU"),
        ("cortex-m4", {"ram_kib": 0}, "ram.kib is 0"),
        ("cortex-m4", {"ram_kib": 262144}, "ram.kib is 262144"),
        ("cortex-m4", {"clock_mhz": 64_000_000}, "clock_mhz is 64000000"),
        ("nucleo_f401re", {"clock_mhz": 180}, "would overclock"),
        ("mps3_an547", {"ram_kib": 8192}, "RAM up to 4 MiB"),
    ],
)
def test_an_impossible_option_is_refused(name, options, message):
    with pytest.raises(BadInput, match=message):
        resize_board(load_board(name), **options)


def test_a_profile_needs_only_a_core_a_clock_and_two_sizes(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_text(
        'format = 1\ncore = "cortex-m7"\nclock_mhz = 600\nflash.kib = 64\nram.kib = 32\n'
    )
    assert build(affine(), load_board(path)).ram.kib == 32


def test_an_unknown_family_is_not_steered_to_another(tmp_path):
    path = tmp_path / "f746.toml"
    path.write_text(PROFILE.replace('"stm32f4"', '"stm32f7"').replace("cortex-m4", "cortex-m7"))
    board = load_board(path)
    assert board.machine.ram_bytes < board.ram_bytes == 96 << 10
    with pytest.raises(BadInput, match="no drivers for the family 'stm32f7'") as refusal:
        flash(build(affine(), board))
    assert "did you mean" not in str(refusal.value)
    with pytest.raises(TargetError, match="no drivers for the family 'stm32f7'"):
        connect(build(affine(), board), "loop://")


@pytest.mark.parametrize(
    ("arena_bytes", "variables", "origin"),
    [(128 << 10, 0, 0x2400_0000), (127 << 10, 0, 0x2000_0000), (127 << 10, 2048, 0x2400_0000)],
)
def test_the_arena_goes_in_the_dtcm_where_it_fits(arena_bytes, variables, origin):
    code = f"static volatile char more[{variables}]; y[0] = x[0] + more[1];" * bool(variables)
    model = library({"add": code or "y[0] = x[0];"}, stateful=True, arena_bytes=arena_bytes)
    image, x = build(model, load_board("nucleo_h743zi")), samples(1)
    assert image.ram.origin == origin <= image.symbols["nnmcu_arena"]
    assert image.symbols["nnmcu_arena"] + arena_bytes == image.ram.end
    assert Emulator(image).run([x])[0][0, 0] == x[0, 0]

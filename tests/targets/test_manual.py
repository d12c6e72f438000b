"""docs/boards.md against the code, and its commands on a generated model."""

import re

import pytest
import serial

from nnmcu.boards import all_boards, load_board
from nnmcu.targets.virtual import VirtualBoard
from support.command import KEYWORDS, ROOT, nnmcu
from support.qemu import qemu

MANUAL = ROOT / "docs" / "boards.md"
MODEL = KEYWORDS / "model.tflite"


def board_table():
    rows = [["Board", "Core", "MHz", "Flash KiB", "RAM KiB", "Data port", "Flashing", "Has run on"]]
    rows.append(["---", "---", "--:", "--:", "--:", "---", "---", "---"])
    for board in all_boards():
        uart = board.uart
        port = uart.peripheral + (f", TX {uart.tx}, RX {uart.rx}" if uart.tx else "")
        ram = f"{board.ram.kib}, DTCM {board.dtcm.kib}" if board.dtcm else board.ram.kib
        sizes = [board.clock_mhz, board.flash.kib, ram]
        core = board.core.removeprefix("cortex-").replace("plus", "+").upper()
        ways = [port, board.flash_with] if board.has_drivers else ["your runner's", "your tools"]
        rows.append([f"`{board.name}`", core, *sizes, *ways, board.verified])
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def test_the_table_of_boards_is_current():
    assert f"\n\n{board_table()}\n\n" in MANUAL.read_text(), f"it should read:\n{board_table()}"


def test_the_example_profile_is_a_working_board(tmp_path):
    path = tmp_path / "black_pill.toml"
    path.write_text(re.findall(r"```toml\n(.*?)```", MANUAL.read_text(), re.DOTALL)[-1])
    with VirtualBoard(load_board(path)) as virtual:
        report = nnmcu("deploy", MODEL, "--board", path, "--port", virtual.port, "--json").json
    assert report["passed"] and report["cost"]["clock_hz"] == 100e6


def test_the_mlperf_firmware_is_flashed_and_answers_the_runner():
    model = ROOT / "toolkit/nnmcu/example/keywords.tflite"
    options = ("--board", "nucleo_l4r5zi", "--mlperf", "kws01", "--flash", "--json")
    with VirtualBoard(load_board("nucleo_l4r5zi")) as virtual:
        assert nnmcu("firmware", model, *options, "--port", virtual.port).json["flashed"]
        with serial.Serial(virtual.port, 115200, timeout=20) as port:
            port.write(b"profile%")
            assert port.read_until(b"m-model-[kws01]").endswith(b"m-model-[kws01]")


@pytest.mark.parametrize("name", ["mps2_an386", "mps2_an385"])
def test_a_written_elf_file_runs_in_qemu(name, tmp_path):
    path = tmp_path / "model.elf"
    assert nnmcu("firmware", MODEL, "--board", name, "--out", path).status == 0
    with qemu(path, name) as port:
        report = nnmcu("deploy", MODEL, "--board", name, "--port", port, "--json").json
    assert report["passed"] and not report["cost"]["measured"]

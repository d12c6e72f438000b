import contextlib
import struct
import subprocess
import sys
import threading
from unittest import mock

import pytest

from nnmcu.boards import all_boards, load_board
from nnmcu.errors import BadInput, TargetError
from nnmcu.targets.connect import connect, detect_board, flash
from nnmcu.targets.flashing import usb_drive
from nnmcu.targets.flashing.an3155 import Client, Code
from nnmcu.targets.port import Port
from nnmcu.targets.virtual import VirtualBoard
from nnmcu.toolchain import build
from support.libraries import affine, library, samples

BOARD = load_board("nucleo_l476rg")
ONE_OF_EACH_FAMILY = {board.family: board.name for board in all_boards() if board.bootloader}


@pytest.fixture(autouse=True)
def no_wait_for_a_drives_verdict(monkeypatch):
    monkeypatch.setattr(usb_drive, "_VERDICT_SECONDS", 0)


def bulky(nbytes, last=1):
    table = f"static const uint8_t table[{nbytes}] = {{[0 ... {nbytes - 2}] = 7, {last}}};"
    return library(
        {"look": f"y[0] = *(volatile uint8_t *)&table[{nbytes - 1}] + table[(uint8_t)x[0]];"},
        8,
        table,
    )


@pytest.mark.parametrize(
    ("name", "pages"), [("stm32f405", 2), ("nucleo_f103rb", 23), ("nucleo_u575zi", 3)]
)
def test_only_the_pages_needed_are_erased(name, pages):
    board, steps = load_board(name), []
    image = build(bulky(20_000), board)
    with VirtualBoard(board) as virtual:
        virtual.flash[:] = bytes(board.flash_bytes)
        assert flash(image, virtual.port, progress=steps.append)
    assert virtual.rom.erased_pages == list(range(pages))
    assert virtual.flash.startswith(image.binary) and sum(steps) == image.flash_bytes
    assert not any(virtual.flash[board.pages[pages].start :])


def test_a_page_that_is_already_right_is_left_alone():
    old, new = (build(bulky(9000, last), BOARD) for last in (1, 2))
    with VirtualBoard(BOARD, firmware=old.binary) as virtual:
        assert not flash(old, virtual.port)
        assert flash(new, virtual.port)
    assert virtual.rom.erased_pages == [len(new.binary) // 2048]


def test_flashing_that_was_interrupted_can_be_done_again():
    image = build(affine(), BOARD)
    with VirtualBoard(BOARD) as virtual:
        with Port(virtual.port, 57600) as port:
            port.write(bytes.fromhex("7f 31ce 0800000008 ff 010203"))  # a write, cut short
            assert port.read(3, seconds=10) == b"yyy"
        assert flash(image, virtual.port)
    assert virtual.flash.startswith(image.binary)


def test_the_wrong_chip_is_not_erased():
    with VirtualBoard(load_board("nucleo_f401re")) as virtual:
        with pytest.raises(TargetError, match=r"wrong chip.*0x433.*\nhint: .*nucleo_f401re"):
            connect(build(affine(), BOARD), virtual.port)
        assert detect_board(virtual.port).name == "nucleo_f401re"
    assert not virtual.rom.erased_pages


def test_read_protection_is_left_in_place():
    with VirtualBoard(BOARD) as virtual:
        virtual.rom.read_protected = True
        with pytest.raises(TargetError, match="read-protected"):
            connect(build(affine(), BOARD), virtual.port)
    assert not virtual.rom.erased_pages


def test_flash_that_does_not_take_the_data_is_noticed():
    class Worn(bytearray):
        def __setitem__(self, where, data):
            super().__setitem__(where, bytes(byte | 1 for byte in data))

    virtual = VirtualBoard(BOARD)
    virtual.rom._flash = Worn(virtual.flash)
    with virtual, pytest.raises(TargetError, match="page 0 of the flash does not hold"):
        connect(build(affine(), BOARD), virtual.port)


def test_the_flashing_port_may_differ_from_the_data_port():
    image = build(affine(), BOARD)
    with VirtualBoard(BOARD) as boot, VirtualBoard(BOARD, firmware=image.binary) as data:
        connect(image, data.port, flash_port=boot.port).close()
    assert boot.flash.startswith(image.binary)


@pytest.mark.parametrize("name", sorted(set(ONE_OF_EACH_FAMILY.values()) - {"nucleo_u575zi"}))
def test_stm32flash_programs_verifies_and_starts_the_virtual_board(name, tmp_path):
    """stm32flash 0.7 does not know the U5."""
    board = load_board(name)
    image, path = build(bulky(20_000), board), tmp_path / "image.hex"
    path.write_bytes(usb_drive.image_file(image, "hex"))
    with VirtualBoard(board) as virtual:
        virtual.flash[:] = bytes(board.flash_bytes)
        command = ["stm32flash", "-m", "8n1", "-w", path, "-v", "-g", "0", virtual.port]
        subprocess.run(command, check=True, capture_output=True, timeout=60)
        with contextlib.closing(connect(image, virtual.port, "none")) as target:
            assert target.run([samples(1)])[0][0, 0] == 8


def test_a_method_that_the_board_lacks_is_refused():
    with pytest.raises(BadInput, match="pico cannot be flashed with 'bootloader'"):
        connect(build(affine(), load_board("pico")), "loop://", "bootloader")


def test_hex_files_cross_64_kib_as_objcopy_reads_them(tmp_path):
    image = build(bulky(70_000), load_board("microbit"))
    flash(image, drive=tmp_path)
    convert = ["arm-none-eabi-objcopy", "-I", "ihex", "-O", "binary", "firmware.hex", "back.bin"]
    subprocess.run(convert, cwd=tmp_path, check=True)
    assert (tmp_path / "back.bin").read_bytes() == image.binary


def test_uf2_blocks_hold_the_image(tmp_path):
    image = build(affine(), load_board("pico"))
    flash(image, drive=tmp_path)
    blocks = list(struct.iter_unpack("<4s7I256s220xI", (tmp_path / "firmware.uf2").read_bytes()))
    for n, block in enumerate(blocks):
        address = 0x10000000 + 256 * n
        assert block[:8] == (b"UF2\n", 0x9E5D5157, 0x2000, address, 256, n, len(blocks), 0xE48BFF56)
        assert block[9] == 0x0AB16F30
    assert b"".join(block[8] for block in blocks).startswith(image.binary)


def test_the_drive_is_found_by_its_label_and_checked(tmp_path, monkeypatch):
    image, volumes = build(affine(), load_board("nucleo_f401re")), {}
    monkeypatch.setattr(usb_drive, "_volumes", lambda: volumes)

    def mount(label):
        (tmp_path / label).mkdir()
        volumes[tmp_path / label] = label
        return tmp_path / label

    other = mount("NODE_L476RG")
    with pytest.raises(TargetError, match="no drive named NODE_F401RE"):
        flash(image)
    with pytest.raises(TargetError, match="not that of nucleo_f401re"):
        flash(image, drive=other)
    own = mount("NODE_F401RE")
    flash(image)
    assert (own / "firmware.bin").read_bytes() == image.binary
    mount("NODE_F401RE1")
    with pytest.raises(TargetError, match="several"):
        flash(image)
    assert not list(other.iterdir())


def test_a_drive_that_rejects_the_image_is_heard(tmp_path, monkeypatch):
    def remount():
        (tmp_path / "firmware.hex").rename(tmp_path / "FAIL.TXT")

    def program(_descriptor):
        (tmp_path / "firmware.hex").write_bytes(b"error: The transfer timed out.\r\n")
        threading.Timer(0.3, remount).start()

    monkeypatch.setattr(usb_drive, "_VERDICT_SECONDS", 60)
    monkeypatch.setattr(usb_drive.os, "fsync", program)
    with pytest.raises(TargetError, match="rejected the image: error: The transfer timed out"):
        flash(build(affine(), load_board("microbit")), drive=tmp_path)


@pytest.mark.parametrize("name", ["nucleo_f103rb", "nucleo_f401re", "nucleo_f411re"])
def test_an_early_nucleos_drive_is_found(name, tmp_path, monkeypatch):
    monkeypatch.setattr(usb_drive, "_volumes", lambda: {tmp_path: "NUCLEO"})
    assert usb_drive.find(load_board(name)) == [tmp_path]


def test_nothing_is_read_between_two_writes(monkeypatch):
    codes, command = [], Client._command
    monkeypatch.setattr(Client, "_command", lambda *a: codes.append(a[1]) or command(*a))
    with VirtualBoard(BOARD) as virtual:
        assert flash(build(bulky(9000), BOARD), virtual.port)
    writes = [n for n, code in enumerate(codes) if code == Code.WRITE]
    assert Code.READ not in codes[writes[0] : writes[-1]]
    assert codes[writes[-1] :].count(Code.READ) == len(writes)


def test_a_board_is_reached_after_a_copy_to_its_drive(tmp_path, monkeypatch):
    board = load_board("microbit")
    image = build(affine(bias=2), board)
    with VirtualBoard(board, firmware=build(affine(), board).binary) as virtual:

        def program(_descriptor):
            virtual.flash[: image.flash_bytes] = image.binary
            virtual.chip.stop()

        monkeypatch.setattr(usb_drive.os, "fsync", program)
        with contextlib.closing(connect(image, virtual.port, drive=tmp_path)) as target:
            assert target.flashed


@pytest.fixture
def pyocd(monkeypatch):
    """A stand-in for pyOCD, with one probe on an STM32L476."""
    package = mock.MagicMock(Error=LookupError, TargetSupportError=KeyError)
    for name in ("core.exceptions", "core.helpers", "core.session", "flash.file_programmer"):
        monkeypatch.setitem(sys.modules, f"pyocd.{name}", package)
    package.ConnectHelper.get_all_connected_probes.return_value = ["probe"]
    target = package.Session.return_value.__enter__.return_value.target
    target.read32.side_effect = {0xE000ED00: 0x410FC241, 0xE0042000: 0x10076415}.get
    return package


def test_swd_erases_by_sector_and_never_unlocks(pyocd):
    image = build(affine(), BOARD)
    flash(image, flash_with="swd")
    calls = [name.rpartition(".")[2] for name, _, _ in pyocd.mock_calls]
    assert calls.index("reset_and_halt") < calls.index("program") < calls.index("reset")
    assert pyocd.Session.call_args.kwargs["options"]["auto_unlock"] is False
    assert pyocd.FileProgrammer.call_args.kwargs["chip_erase"] == "sector"
    assert pyocd.FileProgrammer().program.call_args.args[0].getvalue() == image.binary


@pytest.mark.parametrize("name", ["nucleo_f401re", "microbit"])
def test_swd_leaves_the_wrong_chip_alone(pyocd, name):
    with pytest.raises(TargetError, match="wrong chip"):
        flash(build(affine(), load_board(name)), flash_with="swd")
    assert not pyocd.FileProgrammer.called


def test_swd_without_pyocd_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyocd.core.exceptions", None)
    with pytest.raises(TargetError, match=r"pip install 'nnmcu\[swd\]'"):
        flash(build(affine(), BOARD), flash_with="swd")

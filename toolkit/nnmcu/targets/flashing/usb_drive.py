"""Flashing by copying a file to the USB drive that a board presents."""

import contextlib
import ctypes
import getpass
import glob
import os
import string
import struct
import sys
import time
from pathlib import Path

from nnmcu.boards import Board, all_boards
from nnmcu.errors import TargetError
from nnmcu.toolchain import Image

_HEX_RECORD_BYTES = 16
_UF2_PAYLOAD_BYTES = 256
_VERDICT_SECONDS, _POLL_SECONDS = 6.0, 0.1


def find(board: Board) -> list[Path]:
    """The mounted drives with one of the board's labels."""
    return [path for path, label in _volumes().items() if _is_labelled(board, label)]


def flash(image: Image, drive: Path | None = None) -> None:
    board = image.board
    assert board.drive
    drives = [drive] if drive else find(board)
    if not drives:
        raise TargetError(
            f"no drive named {' or '.join(board.drive.labels)} is mounted to flash it through",
            f"{board.drive.entry} and mount its drive, or name the drive with --drive;"
            f" --flash-with takes {', '.join(board.flash_methods)}",
        )
    if len(drives) > 1:
        found = ", ".join(map(str, drives))
        raise TargetError(f"several such boards are mounted: {found}", "choose one with --drive")
    _check_label(board, _volumes().get(drives[0], drives[0].name))

    path = drives[0] / f"firmware.{board.drive.file_type}"
    try:
        with path.open("wb") as file:
            file.write(image_file(image, board.drive.file_type))
            file.flush()
            with contextlib.suppress(OSError):  # a drive may vanish as it takes the last block
                os.fsync(file.fileno())
    except OSError as error:
        raise TargetError(f"cannot write {path}: {error.strerror}") from None
    if board.drive.file_type != "uf2":  # a UF2 drive gives no verdict, and never comes back
        _await_verdict(path)


def _await_verdict(copied: Path) -> None:
    """A debug probe's drive goes away, and comes back without the file. After a failure it holds
    FAIL.TXT."""
    deadline = time.monotonic() + _VERDICT_SECONDS
    names = _listing(copied.parent)
    while (not names or copied.name.upper() in names) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        names = _listing(copied.parent)
    if "FAIL.TXT" in names:
        reason = "it gives no reason"
        with contextlib.suppress(OSError):
            reason = " ".join(names["FAIL.TXT"].read_text("ascii", "replace").split())[:300]
        raise TargetError(
            f"the board rejected the image: {reason}",
            "check that --board is this board, and that its chip is powered and unprotected",
        )


def _listing(drive: Path) -> dict[str, Path]:
    """Its files by their names in capitals; none while it is away."""
    try:
        return {path.name.upper(): path for path in drive.iterdir()}
    except OSError:
        return {}


def image_file(image: Image, file_type: str) -> bytes:
    """The image as a file of type elf, bin, hex or uf2."""
    image.board.require_drivers()
    origin = image.board.flash.origin
    if file_type == "hex":
        return _intel_hex(image.binary, origin)
    if file_type == "uf2":
        return _uf2(image.binary, origin, image.board.drive.uf2_family if image.board.drive else 0)
    return {"elf": image.elf, "bin": image.binary}[file_type]


def _is_labelled(board: Board, label: str) -> bool:
    """A second drive of one label is mounted with a number after it."""
    return board.drive is not None and label.startswith(board.drive.labels)


def _check_label(board: Board, label: str) -> None:
    others = [other.name for other in all_boards() if _is_labelled(other, label)]
    if others and not _is_labelled(board, label):
        raise TargetError(
            f"the drive {label} is not that of {board.name}. Nothing was erased",
            f"use --board {others[0]}",
        )


def _volumes() -> dict[Path, str]:
    if sys.platform == "win32":
        label = ctypes.create_unicode_buffer(64)
        describe = ctypes.windll.kernel32.GetVolumeInformationW
        return {
            Path(root): label.value
            for root in (f"{letter}:\\" for letter in string.ascii_uppercase)
            if describe(root, label, len(label), None, None, None, None, 0)
        }
    user = glob.escape(getpass.getuser())
    roots = ("/Volumes", "/media", f"/media/{user}", f"/run/media/{user}")
    paths = [Path(path) for root in roots for path in glob.glob(f"{root}/*")]
    return {path: path.name for path in paths if os.path.ismount(path)}


def _intel_hex(data: bytes, origin: int) -> bytes:
    def record(kind: int, address: int, payload: bytes) -> str:
        body = struct.pack(">BHB", len(payload), address, kind) + payload
        return f":{body.hex().upper()}{-sum(body) % 256:02X}\n"

    lines = []
    for offset in range(0, len(data), _HEX_RECORD_BYTES):
        upper, lower = divmod(origin + offset, 1 << 16)
        if offset == 0 or lower == 0:
            lines.append(record(4, 0, upper.to_bytes(2)))
        lines.append(record(0, lower, data[offset : offset + _HEX_RECORD_BYTES]))
    return "".join([*lines, record(1, 0, b"")]).encode()


def _uf2(data: bytes, origin: int, family: int) -> bytes:
    offsets = range(0, len(data), _UF2_PAYLOAD_BYTES)
    has_family = 0x2000 if family else 0
    return b"".join(
        struct.pack(
            "<8I476sI",
            *(0x0A32_4655, 0x9E5D_5157, has_family, origin + offset, _UF2_PAYLOAD_BYTES),
            *(number, len(offsets), family, data[offset : offset + _UF2_PAYLOAD_BYTES]),
            0x0AB1_6F30,
        )
        for number, offset in enumerate(offsets)
    )

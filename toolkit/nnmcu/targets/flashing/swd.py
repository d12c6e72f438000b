"""Flashing over SWD, through pyOCD."""

import io
from typing import Any

from nnmcu.boards import Board
from nnmcu.errors import TargetError
from nnmcu.targets.flashing.bootloader import check_chip
from nnmcu.toolchain import Image

_CPUID = 0xE000_ED00


def flash(image: Image) -> None:
    try:
        from pyocd.core.exceptions import Error, TargetSupportError
        from pyocd.core.helpers import ConnectHelper
        from pyocd.core.session import Session
        from pyocd.flash.file_programmer import FileProgrammer
    except ImportError:
        raise TargetError("SWD needs pyOCD", "install it with: pip install 'nnmcu[swd]'") from None

    board = image.board
    # By default, pyOCD lifts a chip's protection by erasing it.
    options = {"target_override": board.swd_target, "auto_unlock": False}
    try:
        probes = ConnectHelper.get_all_connected_probes(blocking=False, print_wait_message=False)
        if len(probes) != 1:
            raise TargetError(f"{len(probes)} debug probes are plugged in", "plug in exactly one")
        with Session(probes[0], options=options) as session:
            _check_target(board, session.target)
            session.target.reset_and_halt()  # or the old firmware's interrupts would go on
            programmer = FileProgrammer(session, progress=lambda _: None, chip_erase="sector")
            programmer.program(io.BytesIO(image.binary), "bin", base_address=board.flash.origin)
            session.target.reset()
    except TargetSupportError:
        hint = f"install its pack with: pyocd pack install {board.swd_target}"
        raise TargetError(f"pyOCD does not know the chip {board.swd_target}", hint) from None
    except (Error, OSError) as error:
        raise TargetError(
            f"pyOCD failed: {error}", "is the chip powered, and unprotected?"
        ) from None


def _check_target(board: Board, target: Any) -> None:
    if target.read32(_CPUID) >> 4 & 0xFFF != board.cpu.part_number:
        raise TargetError(f"this is the wrong chip: it has no {board.core}. Nothing was erased")
    if board.chip.id_register:
        check_chip(board, target.read32(board.chip.id_register) & 0xFFF)

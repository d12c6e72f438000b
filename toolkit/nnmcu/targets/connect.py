"""Gets a board to run an image, flashing it only if it must."""

import contextlib
from pathlib import Path

from nnmcu.boards import Board, all_boards
from nnmcu.boards.profile import USE_A_RUNNER
from nnmcu.errors import BadInput, TargetError
from nnmcu.settings import suggest
from nnmcu.targets.flashing import bootloader, swd, usb_drive
from nnmcu.targets.greeting import WrongFirmware, check_greeting, greet
from nnmcu.targets.port import Port
from nnmcu.targets.remote import SerialTarget
from nnmcu.targets.target import Progress
from nnmcu.targets.wire import Link, NoAnswer, Refused
from nnmcu.toolchain import Image

_LOAD_IT_YOURSELF = (
    "write the image with `nnmcu firmware --out`, and load it with the board's tools"
)
_GREETING_SECONDS = 2.5
_BOOT_SECONDS = {"drive": 15.0}  # a drive goes on programming after the copy has ended


def connect(
    image: Image,
    port: str,
    flash_with: str | None = None,
    flash_port: str | None = None,
    drive: Path | None = None,
    progress: Progress | None = None,
) -> SerialTarget:
    """A target for the board on `port`. The other arguments are those of `flash`."""
    method = _method(image.board, flash_with, flash_port, drive)
    # A waiting bootloader takes its baud rate from the first byte it sees, so it is asked first.
    if _bootloader_waits(image.board, flash_port or port, flash_with):
        method = "bootloader"
    else:
        try:
            return _attach(image, port, _GREETING_SECONDS, flashed=False)
        except NoAnswer as error:
            found = _found(error)
            if method in ("none", "bootloader"):
                answers = isinstance(error, WrongFirmware)
                raise TargetError(found, _advice(image.board, method, answers)) from None
    try:
        flashed = flash(image, port, method, flash_port, drive, progress)
    except TargetError as error:
        if method == "bootloader":
            raise
        raise TargetError(f"{found}, and {error.message}", error.hint) from None
    try:
        return _attach(image, port, _BOOT_SECONDS.get(method, 2 * _GREETING_SECONDS), flashed)
    except NoAnswer as error:
        hint = _data_wiring(image.board)
        if method == "bootloader":  # whose Go command does not start every chip
            hint = f"let BOOT0 go low, press reset and try again, which flashes nothing; {hint}"
        raise TargetError(f"after flashing, {error.message}", hint) from None


def flash(
    image: Image,
    port: str | None = None,
    flash_with: str | None = None,
    flash_port: str | None = None,
    drive: Path | None = None,
    progress: Progress | None = None,
) -> bool:
    """Program the board and start the image. Returns False if the flash held it already.

    `flash_with` overrides the profile's method; without it, a bootloader that is waiting is used.
    `flash_port` is the bootloader's port, if that is not `port`. `drive` is the board's USB
    drive, if it cannot be found by its label. `progress` counts the bytes of the image.
    """
    image.board.require_drivers()
    method = _method(image.board, flash_with, flash_port, drive)
    boot_port = flash_port or port
    if method == "bootloader" or _bootloader_waits(image.board, boot_port, flash_with):
        if boot_port is None:
            raise BadInput("flashing through the bootloader needs a port")
        return bootloader.flash(image, boot_port, progress)
    if method == "none":
        raise TargetError(f"nnmcu does not flash {image.board.name}", _LOAD_IT_YOURSELF)
    if method == "drive":
        usb_drive.flash(image, drive)
    else:
        swd.flash(image)
    if progress:
        progress(image.flash_bytes)
    return True


def detect_board(port: str, flash_port: str | None = None) -> Board:
    """The STM32 profile for a board, by its bootloader, its running firmware or its USB drive."""
    boards = [board for board in all_boards() if board.bootloader]
    chip_id = bootloader.chip_id(flash_port or port)
    if chip_id is None:
        with Port(port, boards[0].baud) as data_port, contextlib.suppress(NoAnswer):
            chip_id = greet(Link(data_port), _GREETING_SECONDS).chip_id or None
    if chip_id is not None:
        return bootloader.board_of(chip_id)
    mounted = [board for board in boards if usb_drive.find(board)]
    if len(mounted) != 1:
        raise TargetError(
            f"cannot tell which STM32 is on {port}: no bootloader answers, nor an image of nnmcu's",
            "name the board with --board, or hold BOOT0 high and press reset",
        )
    return mounted[0]


def _method(board: Board, chosen: str | None, flash_port: str | None, drive: Path | None) -> str:
    if not board.has_drivers and chosen in (None, "none") and not (flash_port or drive):
        return "none"
    board.require_drivers()
    method = chosen or ("drive" if drive else "bootloader" if flash_port else board.flash_with)
    if method not in board.flash_methods:
        hint = suggest(method, board.flash_methods)
        raise BadInput(f"{board.name} cannot be flashed with {method!r}", hint)
    return method


def _bootloader_waits(board: Board, port: str | None, chosen: str | None) -> bool:
    if (
        port is None
        or "bootloader" not in board.flash_methods
        or chosen not in (None, "bootloader")
    ):
        return False
    return bootloader.chip_id(port) is not None


def _attach(image: Image, port_name: str, patience_seconds: float, flashed: bool) -> SerialTarget:
    with contextlib.ExitStack() as on_failure:
        link = Link(on_failure.enter_context(Port(port_name, image.board.baud)))
        greeting = greet(link, patience_seconds)
        check_greeting(greeting, image, port_name)
        target = SerialTarget(image, link, greeting, flashed)
        on_failure.pop_all()
    return target


def _found(error: NoAnswer) -> str:
    if isinstance(error, WrongFirmware | Refused):
        return error.message
    return f"no runner answers: {error.message}"


def _advice(board: Board, method: str, answers: bool) -> str:
    """How to get the image onto the board. The wiring is in doubt only if nothing answers."""
    if method == "bootloader":
        advice = bootloader.instructions(board)
    elif board.has_drivers:
        advice = _LOAD_IT_YOURSELF
    elif board.family:  # which may be mistyped
        advice = f"{board.why_no_image}; {USE_A_RUNNER}"
    else:
        advice = USE_A_RUNNER
    return advice if answers else f"{advice}; {_data_wiring(board)}"


def _data_wiring(board: Board) -> str:
    if not board.has_drivers:
        return f"--port must be the runner's, over USB or at {board.baud} baud"
    uart = board.uart
    pins = f" (TX {uart.tx}, RX {uart.rx})" if uart.tx else ""
    return f"--port must reach {uart.peripheral}{pins} at {board.baud} baud, through {uart.wiring}"

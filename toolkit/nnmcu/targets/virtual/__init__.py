"""A board in software, on which to try the whole serial flow."""

import contextlib
import threading
import time
from typing import Self

from nnmcu.boards import Board
from nnmcu.errors import BadInput
from nnmcu.targets.virtual.chip import Chip
from nnmcu.targets.virtual.line import Line, PtyLine, SocketLine, Unplugged
from nnmcu.targets.virtual.peripherals import PERIPHERALS
from nnmcu.targets.virtual.rom import Rom

__all__ = ["VirtualBoard"]


class VirtualBoard:
    """Runs in a thread, within a `with` block. `port` is the name to connect to.

    It is behind a pty, or behind a loopback socket if `tcp_port` is given (0 picks a free one).
    It starts in the ROM bootloader, or runs `firmware` if that is given. It has no BOOT0 pin:
    instead, the bootloader's first byte resets it into the bootloader, unless `auto_reset` is off.
    """

    def __init__(
        self,
        board: Board,
        tcp_port: int | None = None,
        firmware: bytes = b"",
        auto_reset: bool = True,
    ) -> None:
        modelled = board.has_drivers and board.family in PERIPHERALS
        if not modelled or not (board.bootloader or firmware):
            raise BadInput(
                f"{board.name} has no serial bootloader, so a virtual one could not be flashed",
                "choose an STM32 board",
            )
        self.flash = bytearray(firmware.ljust(board.flash_bytes, b"\xff"))
        self.line: Line = PtyLine() if tcp_port is None else SocketLine(tcp_port)
        self.port = self.line.port
        self.rom = Rom(board, self.flash, self.line)
        self.chip = Chip(board, self.line, auto_reset and board.bootloader is not None)
        self._thread = threading.Thread(target=self._serve, args=[bool(firmware)], daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_error: object) -> None:
        self.unplug()

    def wait(self) -> None:
        """Serve until Ctrl-C."""
        while self._thread.is_alive():
            time.sleep(0.2)  # an interrupted `join` would mark the running thread as ended

    def unplug(self) -> None:
        self.line.unplugged = True
        while self._thread.is_alive():
            self.chip.stop()
            self._thread.join(0.02)
        self.line.close()

    def _serve(self, in_firmware: bool) -> None:
        with contextlib.suppress(Unplugged):
            while not self.line.unplugged:
                if not in_firmware:
                    self.rom.serve()
                in_firmware = not self.chip.run(bytes(self.flash))

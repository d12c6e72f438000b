"""A client for the serial protocol of the STM32 ROM bootloader, from ST's note AN3155.

Replies have no checksum, so what is read counts only once it has come twice. The commands that
change protection or erase the whole chip are never sent.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from enum import IntEnum
from typing import TypeVar

from nnmcu.errors import TargetError
from nnmcu.targets.port import Port

T = TypeVar("T")

BAUD = 57_600  # the bootloader can misjudge 115,200 by 6%
BLOCK_BYTES = 256
SYNC, ACK, NACK = b"\x7f", b"\x79", b"\x1f"

_FILLER = b"\xff"  # completes no valid command, and programs no bit
_REPLY_SECONDS, _SYNC_SECONDS, _QUIET_SECONDS = 1.0, 0.3, 0.1
_ERASE_SECONDS_PER_KIB = 0.06
_LONGEST_MESSAGE_BYTES = BLOCK_BYTES + 4
_ATTEMPTS = 10


class Code(IntEnum):
    """The bootloader's commands."""

    GET = 0x00
    GET_VERSION = 0x01
    GET_ID = 0x02
    READ = 0x11
    GO = 0x21
    WRITE = 0x31
    ERASE = 0x43
    EXTENDED_ERASE = 0x44


class _Failed(Exception):
    """One exchange went wrong, which may be the line's fault."""


class _Refused(_Failed):
    """The bootloader turned down the command itself."""


def checksum(data: bytes) -> int:
    """The XOR of the bytes; of a single byte, its complement."""
    return functools.reduce(operator.xor, data, 0xFF if len(data) == 1 else 0)


class Client:
    """The bootloader on a port. An exchange that the line spoils is tried again."""

    def __init__(self, port: Port) -> None:
        self._port = port

    def synchronise(self) -> bool:
        """Whether a bootloader answers. One that already knows the baud rate takes the byte as
        half of a command, and refuses the pair."""
        for _ in range(3):
            self._port.write(SYNC)
            reply = self._port.read(1, _SYNC_SECONDS)
            if reply in (ACK, NACK) and not self._port.read(1, _QUIET_SECONDS):
                return True
        self._port.write(_FILLER * _LONGEST_MESSAGE_BYTES)  # it may have been left in mid-command
        return NACK in self._port.read(2, _SYNC_SECONDS) and self._recover()

    def chip_id(self) -> int:
        return int.from_bytes(self._twice(lambda: self._listing(Code.GET_ID)))

    def holds(self, address: int, data: bytes) -> bool:
        return self._twice(lambda: self._read(address, len(data)), expected=data) == data

    def erase(self, page: int, page_kib: int) -> None:
        code, width = self._erase_command

        def attempt() -> None:
            self._command(code)
            pages = bytes(width) + page.to_bytes(width)  # the count less one, and the page
            self._send(pages, _REPLY_SECONDS + page_kib * _ERASE_SECONDS_PER_KIB)

        self._retry(attempt, f"erase page {page}")

    def write(self, address: int, data: bytes) -> bool:
        """Program an erased block, unverified. False if its page must be erased again."""
        for _ in range(_ATTEMPTS):
            try:
                self._command(Code.WRITE, address)
                self._send(bytes([len(data) - 1]) + data)
                return True
            except _Failed:
                self._recover()
            if self.holds(address, data):
                return True
            if not self.holds(address, b"\xff" * len(data)):
                break
        return False

    def go(self, address: int) -> None:
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(_Failed):
                return self._command(Code.GO, address)
            if not self._recover():
                return None  # only the reply was lost, and the firmware is running
        raise TargetError("the bootloader refuses to start the firmware", "press reset")

    @functools.cached_property
    def _erase_command(self) -> tuple[Code, int]:
        extended = Code.EXTENDED_ERASE in self._twice(lambda: self._listing(Code.GET))[1:]
        return (Code.EXTENDED_ERASE, 2) if extended else (Code.ERASE, 1)

    def _twice(self, query: Callable[[], bytes], expected: bytes | None = None) -> bytes:
        seen = [expected]
        for _ in range(_ATTEMPTS):
            reply = self._retry(query, "read")
            if reply in seen:
                return reply
            seen.append(reply)
        raise TargetError(f"the line on {self._port.name} is too noisy", "check the wires")

    def _retry(self, attempt: Callable[[], T], action: str) -> T:
        refusals = 0
        for _ in range(_ATTEMPTS):
            try:
                return attempt()
            except _Failed as failure:
                refusals += isinstance(failure, _Refused)
            if not self._recover():
                raise TargetError(
                    f"the bootloader on {self._port.name} stopped answering",
                    "check the wires and the power, and start the bootloader again",
                )
        if refusals == _ATTEMPTS:
            raise TargetError(
                "the chip is read-protected",
                "lifting the protection erases the whole chip, so nnmcu leaves that to you:"
                " use STM32CubeProgrammer, or stm32flash -k",
            )
        raise TargetError(
            f"the bootloader failed to {action} in {_ATTEMPTS} attempts",
            "check the wires for noise, and that the flash is not write-protected",
        )

    def _recover(self) -> bool:
        """Bring the bootloader back to the start of a command, wherever it was in one."""
        self._port.write(_FILLER * _LONGEST_MESSAGE_BYTES)
        for _ in range(_ATTEMPTS):
            if not self._port.read(4 * BLOCK_BYTES, _QUIET_SECONDS):
                break
        for _ in range(_ATTEMPTS):
            self._port.write(_FILLER)
            if self._port.read(1, _SYNC_SECONDS) == NACK:
                return True
        return False

    def _listing(self, code: Code) -> bytes:
        self._command(code)
        listing = self._receive(self._receive(1)[0] + 1)
        if self._receive(1) != ACK:
            raise _Failed
        return listing

    def _read(self, address: int, nbytes: int) -> bytes:
        self._command(Code.READ, address)
        self._send(bytes([nbytes - 1]))
        return self._receive(nbytes)

    def _command(self, code: Code, address: int | None = None) -> None:
        self._send(bytes([code]), on_nack=_Refused)
        if address is not None:
            self._send(address.to_bytes(4))

    def _send(
        self, data: bytes, seconds: float = _REPLY_SECONDS, on_nack: type[_Failed] = _Failed
    ) -> None:
        self._port.write(data + bytes([checksum(data)]))
        reply = self._port.read(1, seconds)
        if reply != ACK:
            raise on_nack if reply == NACK else _Failed

    def _receive(self, nbytes: int) -> bytes:
        data = self._port.read(nbytes, _REPLY_SECONDS)
        if len(data) < nbytes:
            raise _Failed
        return data

"""A serial port whose every failure is a `TargetError` that names its cause."""

import contextlib
import errno
import functools
import os
import sys
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Self

import serial
from serial.tools import list_ports

from nnmcu.errors import TargetError

if sys.platform == "win32":
    _SettingRefused = serial.SerialException
else:
    from termios import error as _SettingRefused

_POLL_SECONDS = 0.02  # pyserial reconfigures the port when its timeout changes, so it never does
_WRITE_SECONDS = 4.0
_SEGGER = 0x1366  # its USB vendor ID


class Port:
    """`name` is a device, or a pyserial URL such as `socket://127.0.0.1:5000`."""

    def __init__(self, name: str, baud: int, even_parity: bool = False) -> None:
        self.name, self.baud = name, baud
        try:
            self._serial = serial.serial_for_url(
                name, baud, timeout=_POLL_SECONDS, write_timeout=_WRITE_SECONDS, exclusive=True
            )
        except (OSError, ValueError, _SettingRefused) as error:
            raise _cannot_open(name, error) from None
        if even_parity:
            with contextlib.suppress(_SettingRefused):  # a pty has no parity, and needs none
                self._serial.parity = serial.PARITY_EVEN

    @functools.cached_property
    def is_narrow(self) -> bool:
        """Whether it is a J-Link's, which damages packets over 64 bytes while its drive is on."""
        device = os.path.realpath(self.name)
        return any(
            port.vid == _SEGGER and os.path.realpath(port.device) == device
            for port in list_ports.comports()
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, _error: object, _traceback: TracebackType | None) -> None:
        self.close()

    def close(self) -> None:
        self._serial.close()

    def write(self, data: bytes) -> None:
        with self._connected():
            self._serial.write(data)

    def read(self, count: int, seconds: float) -> bytes:
        """Fewer than `count` bytes if the time runs out."""
        data, deadline = b"", time.monotonic() + seconds
        with self._connected():
            while len(data) < count and time.monotonic() < deadline:
                data += self._serial.read(count - len(data))
        return data

    def read_some(self) -> bytes:
        """What has arrived, after a short wait if nothing has."""
        with self._connected():
            return bytes(self._serial.read(self._serial.in_waiting or 1))

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TargetError(
                f"lost the connection on {self.name}: {error}", "check the board's cable and power"
            ) from None


def _cannot_open(name: str, error: Exception) -> TargetError:
    cause = getattr(error, "errno", None)
    if cause == errno.ENOENT:
        present = ", ".join(sorted(port.device for port in list_ports.comports())) or "none"
        return TargetError(f"there is no port {name}", f"plug in the board; ports now: {present}")
    if cause in (errno.EACCES, errno.EPERM):
        return TargetError(
            f"no permission to open {name}",
            "join the port's group (sudo usermod -aG dialout $USER), and log in again",
        )
    if cause in (errno.EBUSY, errno.EAGAIN):
        return TargetError(f"{name} is busy", "close the terminal or program that has it open")
    return TargetError(f"cannot open {name} as a serial port: {error}")

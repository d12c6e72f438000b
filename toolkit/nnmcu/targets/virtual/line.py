"""The board's end of the serial line: a pty, or a loopback socket."""

import contextlib
import os
import select
import socket
import sys
from collections import deque

from nnmcu.errors import BadInput, TargetError

_WAIT_SECONDS = 0.05


class Unplugged(Exception):
    """The board is being shut down."""


class Line:
    """Bytes that nobody is there to take are lost, as they are on a wire."""

    port: str

    def __init__(self) -> None:
        self.received: deque[int] = deque()
        self.unsent = bytearray()
        self.unplugged = False

    def wait(self) -> None:
        """Send what is due, and wait a moment for more to arrive."""
        if self.unsent:
            with contextlib.suppress(OSError):
                self.send(bytes(self.unsent))
            self.unsent.clear()
        self.received.extend(self.receive())

    def read(self, count: int) -> bytes:
        while len(self.received) < count:
            if self.unplugged:
                raise Unplugged
            self.wait()
        return bytes(self.received.popleft() for _ in range(count))

    def send(self, data: bytes) -> None:
        raise NotImplementedError

    def receive(self) -> bytes:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class PtyLine(Line):
    """A pseudo-terminal, which programs open as they would a serial port."""

    def __init__(self) -> None:
        if sys.platform == "win32":
            raise BadInput("Windows has no ptys", "put the virtual board on a TCP port")
        import tty

        super().__init__()
        # The user's end stays open here too, so that the pty outlives each of its users.
        self._ends = list(os.openpty())
        self._own, users = self._ends
        tty.setraw(users)
        os.set_blocking(self._own, False)
        self.port = os.ttyname(users)

    def send(self, data: bytes) -> None:
        while data and select.select([], [self._own], [], 1.0)[1]:
            data = data[os.write(self._own, data) :]

    def receive(self) -> bytes:
        ready = select.select([self._own], [], [], _WAIT_SECONDS)[0]
        return os.read(self._own, 4096) if ready else b""

    def close(self) -> None:
        while self._ends:
            os.close(self._ends.pop())


class SocketLine(Line):
    """Serves one connection at a time."""

    def __init__(self, tcp_port: int) -> None:
        super().__init__()
        try:
            self._server = socket.create_server(("127.0.0.1", tcp_port))
        except (OSError, OverflowError) as error:
            raise TargetError(f"cannot listen on port {tcp_port}: {error}") from None
        self._server.settimeout(_WAIT_SECONDS)
        self._client: socket.socket | None = None
        self.port = f"socket://127.0.0.1:{self._server.getsockname()[1]}"

    def send(self, data: bytes) -> None:
        if self._client:
            self._client.sendall(data)

    def receive(self) -> bytes:
        with contextlib.suppress(TimeoutError):
            if self._client is None:
                self._client = self._server.accept()[0]
                self._client.settimeout(_WAIT_SECONDS)
                self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with contextlib.suppress(ConnectionError):
                if data := self._client.recv(4096):
                    return data
            self._hang_up()
        return b""

    def close(self) -> None:
        self._hang_up()
        self._server.close()

    def _hang_up(self) -> None:
        if self._client:
            self._client.close()
        self._client = None

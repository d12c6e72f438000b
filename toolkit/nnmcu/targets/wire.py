"""The host's end of the wire protocol. firmware/runner/nnmcu_runner.c is the other, and
docs/runner.md has the format."""

import secrets
import struct
import time
import zlib
from enum import IntEnum

from nnmcu.errors import TargetError
from nnmcu.targets.port import Port

VERSION = 1
END = b"\xc0"
PATIENCE_SECONDS = 4.0

_ESCAPE = b"\xdb"
_HEADER = struct.Struct("<BBxxI")
_ARGUMENTS = struct.Struct("<3I")
_LONGEST_FRAME_BYTES = 1024
_CHUNK_BYTES = 256
# With these, a frame stays within 64 bytes, with room for the escapes in its header and its CRC.
_NARROW_ESCAPED_REQUEST_BYTES, _NARROW_REPLY_BYTES = 32, 20
_FIRST_RETRY_SECONDS, _SLOWEST_RETRY_SECONDS = 0.1, 0.5


class Command(IntEnum):
    """What a request asks for."""

    HELLO = 0
    RESET = 1
    WRITE = 2
    READ = 3
    RUN = 4
    ABOUT = 5


class Status(IntEnum):
    """How a reply says that it went."""

    OK = 0x80
    FAULTED = 0x81
    REFUSED = 0x82
    RESTARTED = 0x83


class NoAnswer(TargetError):
    """No valid reply came in time."""


class Refused(NoAnswer):
    """A runner answers, but does not know the request."""


class Faulted(Exception):
    """The firmware's report of a fault, which only one who knows the model can explain."""

    def __init__(self, report: bytes) -> None:
        self.report = report


def encode(message: bytes) -> bytes:
    body = message + zlib.crc32(message).to_bytes(4, "little")
    return END + _escape(body) + END


def _escape(data: bytes) -> bytes:
    return data.replace(_ESCAPE, b"\xdb\xdd").replace(END, b"\xdb\xdc")


class Decoder:
    """Finds the undamaged messages in a stream of bytes."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[bytes]:
        *frames, partial = (self._partial + data).split(END)
        self._partial = partial[:_LONGEST_FRAME_BYTES]
        bodies = [f.replace(b"\xdb\xdc", END).replace(b"\xdb\xdd", _ESCAPE) for f in frames]
        return [
            body[:-4]
            for body in bodies
            if len(body) > 4 and zlib.crc32(body[:-4]) == int.from_bytes(body[-4:], "little")
        ]


class Link:
    """Requests and their replies. A request is repeated, under one number, until it is answered."""

    def __init__(self, port: Port) -> None:
        self.port = port
        self.narrow = port.is_narrow  # whether frames must stay within 64 bytes
        self._decoder = Decoder()
        self._sequence = secrets.randbits(32)  # so that no earlier session's reply can match
        self._unanswered = 0  # frames sent, less replies heard

    @property
    def most_reply_bytes(self) -> int:
        return _NARROW_REPLY_BYTES if self.narrow else _CHUNK_BYTES

    def first_chunk(self, data: memoryview) -> bytes:
        """As much of the data as one request can carry."""
        if not self.narrow:
            return bytes(data[:_CHUNK_BYTES])
        chunk = bytes(data[:_NARROW_ESCAPED_REQUEST_BYTES])
        while len(_escape(chunk)) > _NARROW_ESCAPED_REQUEST_BYTES:
            chunk = chunk[:-1]
        return chunk

    def request(
        self,
        command: Command,
        arguments: tuple[int, int, int] = (0, 0, 0),
        data: bytes = b"",
        reply_bytes: int = 0,
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> bytes:
        self._sequence = (self._sequence + 1) % (1 << 32)
        header = _HEADER.pack(VERSION, command, self._sequence)
        frame = encode(header + _ARGUMENTS.pack(*arguments) + data)
        version, status, payload = self._exchange(frame, reply_bytes, patience_seconds)
        if version == VERSION and status == Status.FAULTED:
            raise Faulted(payload)
        if version == VERSION and status == Status.RESTARTED:
            raise TargetError(
                "the board restarted in mid-run, and lost its inputs and state",
                "check its power supply",
            )
        if (version, status, len(payload)) != (VERSION, Status.OK, reply_bytes):
            raise Refused(
                f"the firmware on {self.port.name} does not speak version {VERSION} of the"
                f" protocol: it refused a request (its version is {version})"
            )
        return payload

    def _exchange(self, frame: bytes, reply_bytes: int, patience: float) -> tuple[int, int, bytes]:
        transfer_seconds = 10 * (len(frame) + reply_bytes) / self.port.baud
        deadline, pause, heard = time.monotonic() + patience, _FIRST_RETRY_SECONDS, False
        while time.monotonic() < deadline:
            self.port.write(frame)
            self._unanswered += 1
            retry_at = time.monotonic() + transfer_seconds + pause
            while time.monotonic() < retry_at:
                received = self.port.read_some()
                heard |= bool(received)
                for message in self._decoder.feed(received):
                    version, status, sequence = _HEADER.unpack_from(message.ljust(_HEADER.size))
                    if status < Status.OK:  # an echo
                        continue
                    self._unanswered -= 1
                    if sequence == self._sequence:
                        return version, status, message[_HEADER.size :]
                    if self._unanswered > 0:  # a slow board is still answering earlier repeats
                        deadline = time.monotonic() + patience
                        retry_at = time.monotonic() + transfer_seconds + _SLOWEST_RETRY_SECONDS
            pause = min(1.5 * pause, _SLOWEST_RETRY_SECONDS)
        if heard:
            raise NoAnswer(f"what arrives on {self.port.name} is not nnmcu's protocol")
        raise NoAnswer(f"the board on {self.port.name} has been silent for {patience:.0f} s")

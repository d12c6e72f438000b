import random
import types

import pytest

from nnmcu.boards import load_board
from nnmcu.targets import wire
from nnmcu.targets.greeting import greet
from nnmcu.targets.port import Port
from nnmcu.targets.virtual import VirtualBoard
from nnmcu.targets.wire import Command, Decoder, Link, NoAnswer, encode
from nnmcu.toolchain import build
from support.libraries import affine

AWKWARD = bytes([0xC0, 0xDB, 0xDC, 0xDD, 0xDB, 0xDB, 0xDC, 0xC0, 0xC0, 0xDD])


def test_messages_survive_any_split():
    generator = random.Random(0)
    messages = [AWKWARD] + [bytes(generator.choices(AWKWARD, k=n)) for n in range(1, 200)]
    stream, decoder, found = b"".join(map(encode, messages)), Decoder(), []
    while stream:
        count = generator.randrange(1, 50)
        found += decoder.feed(stream[:count])
        stream = stream[count:]
    assert found == messages


def test_no_flipped_or_lost_byte_makes_another_message():
    frame = encode(AWKWARD)
    for at, byte in enumerate(frame):
        for spoiled in [b""] + [bytes([byte ^ 1 << bit]) for bit in range(8)]:
            found = Decoder().feed(frame[:at] + spoiled + frame[at + 1 :] + encode(b"next"))
            assert found in ([b"next"], [AWKWARD, b"next"])


@pytest.fixture
def link():
    image = build(affine(), load_board("mps2_an385"))
    with (
        VirtualBoard(image.board, firmware=image.binary) as virtual,
        Port(virtual.port, 115200) as port,
    ):
        link = Link(port)
        assert greet(link).identity == image.identity
        yield link


@pytest.mark.parametrize(
    ("command", "arguments", "data"),
    [
        (Command.READ, (0, 0, 41), b""),
        (Command.READ, (0, 0xFFFF_FFFF, 2), b""),
        (Command.READ, (9, 0, 1), b""),
        (Command.WRITE, (2, 1, 8), bytes(8)),
        (Command.WRITE, (2, 0, 4), bytes(8)),
        (6, (0, 0, 0), b""),
    ],
)
def test_the_firmware_refuses_what_lies_outside_a_buffer(link, command, arguments, data):
    with pytest.raises(NoAnswer, match="refused"):
        link.request(command, arguments, data)


def test_another_version_is_refused(link, monkeypatch):
    monkeypatch.setattr(wire, "VERSION", 2)
    with pytest.raises(NoAnswer, match=r"does not speak version 2.*its version is 1"):
        greet(link)


def test_the_firmware_outlives_garbage(link):
    generator = random.Random(0)
    for length in (1, 5, 19, 20, 276, 277, 281, 600):
        link.port.write(generator.randbytes(length) + encode(generator.randbytes(length)))
    link.request(Command.WRITE, (0, 3, len(AWKWARD)), AWKWARD)
    assert link.request(Command.READ, (0, 3, len(AWKWARD)), reply_bytes=len(AWKWARD)) == AWKWARD


class SlowBoard:
    """A port, and its clock. The board behind it answers every repeat, taking 3 seconds each."""

    name, baud, is_narrow = "slow", 115200, False

    def __init__(self):
        self.now, self.replies = 0.0, []

    def write(self, frame):
        (message,) = Decoder().feed(frame)
        due = max([self.now, *(due for due, _ in self.replies)]) + 3
        self.replies.append((due, encode(message[:1] + b"\x80" + message[2:8])))

    def read_some(self):
        self.now += 0.02
        return self.replies.pop(0)[1] if self.replies and self.replies[0][0] < self.now else b""


def test_a_board_that_is_still_answering_earlier_repeats_is_waited_for(monkeypatch):
    board = SlowBoard()
    monkeypatch.setattr(wire, "time", types.SimpleNamespace(monotonic=lambda: board.now))
    link = Link(board)
    assert [link.request(Command.RESET) for _ in range(2)] == [b"", b""]
    assert board.now > 3 * wire.PATIENCE_SECONDS

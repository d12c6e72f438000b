import random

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

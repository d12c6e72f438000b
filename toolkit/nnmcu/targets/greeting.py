"""What a board's runner says of itself, and whether that is the firmware that the host expects."""

import struct
from dataclasses import dataclass

from nnmcu.boards.cores import CORES
from nnmcu.errors import TargetError
from nnmcu.projects.glue import model_digest
from nnmcu.targets.wire import PATIENCE_SECONDS, Command, Faulted, Link, NoAnswer, Refused
from nnmcu.toolchain import Image

_HELLO = _ABOUT = struct.Struct("<Q3I")
_IS_NNMCUS_IMAGE, _LACKS_RAM = 1, 2
_LOOP_STEPS = 16_000


class WrongFirmware(NoAnswer):
    """A runner answers, but not for this image. Flashing the right one is the cure."""


@dataclass(frozen=True)
class Greeting:
    """The replies to HELLO and ABOUT. A runner from before ABOUT has no `flags`."""

    identity: int  # the hash of the flash, in one of nnmcu's own images
    clock_hz: int
    chip_id: int  # of the profile that it was built for; 0 unless that is an STM32
    subtraction_cycles: int  # the timer's count for a loop of subtractions
    digest: int = 0  # of the model, in firmware that the user built
    flags: int | None = None
    cpuid: int = 0
    load_cycles: int = 0  # its count for as many instructions that load five words

    @property
    def is_nnmcus_image(self) -> bool:
        return bool((self.flags or 0) & _IS_NNMCUS_IMAGE)

    @property
    def counts_cycles(self) -> bool:
        """False in emulators: QEMU's timers follow the host's, and Renode's count instructions."""
        at_the_cores_rate = 0.5 <= self.subtraction_cycles / _LOOP_STEPS <= 16
        return at_the_cores_rate and self.load_cycles >= 1.5 * self.subtraction_cycles

    @property
    def core(self) -> str | None:
        part_number = self.cpuid >> 4 & 0xFFF
        return next((core.name for core in CORES.values() if core.part_number == part_number), None)


def greet(link: Link, patience_seconds: float = PATIENCE_SECONDS) -> Greeting:
    def ask(command: Command, reply: struct.Struct) -> tuple[int, ...]:
        return reply.unpack(
            link.request(command, reply_bytes=reply.size, patience_seconds=patience_seconds)
        )

    try:
        hello = ask(Command.HELLO, _HELLO)
        try:
            greeting = Greeting(*hello, *ask(Command.ABOUT, _ABOUT))
        except Refused:
            greeting = Greeting(*hello)
    except Faulted:
        raise NoAnswer(f"the firmware on {link.port.name} faults as it starts") from None
    if not greeting.clock_hz:
        raise NoAnswer(f"the firmware on {link.port.name} reports no clock")
    return greeting


def check_greeting(greeting: Greeting, image: Image, port_name: str) -> None:
    """Refuse any firmware but the image itself, or the user's own with the image's model."""
    where, board = f"the board on {port_name}", image.board
    if greeting.flags is None:
        raise WrongFirmware(f"{where} has the runner of an older nnmcu")
    if not greeting.is_nnmcus_image:
        if greeting.digest != model_digest(image.library):
            raise WrongFirmware(
                f"{where} runs another model, or this one as it was generated with other options,"
                " other calibration samples or another version of nnmcu"
            )
    elif greeting.identity != image.identity:
        raise WrongFirmware(f"{where} runs the firmware of another model or build")
    elif greeting.flags & _LACKS_RAM:
        raise TargetError(
            f"the chip on {port_name} has no RAM just under {image.ram.end:#010x}, so it has less"
            f" than the {image.ram.kib} KiB that {board.name} states",
            "check that this is the right board, and give its profile only the RAM that lies"
            " unbroken from the origin",
        )

"""A board behind a serial port, as a target."""

import contextlib
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

from nnmcu.errors import TargetError
from nnmcu.ir.graph import Array
from nnmcu.targets.emulator import estimate_profile
from nnmcu.targets.faults import FAULT_REPORT, explain_fault
from nnmcu.targets.target import (
    ARENA,
    FIRST_INPUT,
    STATE,
    Profile,
    Progress,
    RunFailed,
    RunInterrupted,
    check_layer,
    count_samples,
    sample_bytes,
    stack_outputs,
    work,
)
from nnmcu.targets.wire import CHUNK_BYTES, PATIENCE_SECONDS, Command, Faulted, Link, NoAnswer
from nnmcu.toolchain import Image

_TIMED_LAYERS = 64  # how many layers one run can time
_KNOWN_LOOP_STEPS = 16_000  # in the loop that the greeting times
_MOST_CYCLES_PER_WORK = 500
_GREETING = struct.Struct("<Q3I")


class _Mode(IntEnum):
    WHOLE = 0
    TIMING_LAYERS = 1
    UNTIL_LAYER = 2


@dataclass(frozen=True)
class Greeting:
    """What the firmware says of itself."""

    identity: int
    clock_hz: int
    chip_id: int  # of the profile that it was built for; 0 unless that is an STM32
    loop_cycles: int

    @property
    def counts_cycles(self) -> bool:
        """False in QEMU and on the virtual board, whose timers have no relation to cycles."""
        return 0.5 <= self.loop_cycles / _KNOWN_LOOP_STEPS <= 16


def greet(link: Link, patience_seconds: float = PATIENCE_SECONDS) -> Greeting:
    try:
        reply = link.request(
            Command.HELLO, reply_bytes=_GREETING.size, patience_seconds=patience_seconds
        )
    except Faulted:
        raise NoAnswer(f"the firmware on {link.port.name} faults as it starts") from None
    greeting = Greeting(*_GREETING.unpack(reply))
    if not greeting.clock_hz:
        raise NoAnswer(f"the firmware on {link.port.name} reports no clock")
    return greeting


class SerialTarget:
    """Made by `connect`, once the board has shown that it runs the image."""

    def __init__(self, image: Image, link: Link, greeting: Greeting, flashed: bool = False) -> None:
        self.image, self.greeting, self.flashed = image, greeting, flashed
        self._library, self._link = image.library, link
        self._run_seconds = work(image.library) * _MOST_CYCLES_PER_WORK / greeting.clock_hz
        self.reset()

    def run(self, inputs: Sequence[Array], progress: Progress | None = None) -> list[Array]:
        outputs = list(enumerate(self._library.outputs, FIRST_INPUT + len(self._library.inputs)))
        results = []
        try:
            for index in range(count_samples(self._library, inputs)):
                self._infer([values[index] for values in inputs])
                results.append([self._read(buffer, port.tensor.nbytes) for buffer, port in outputs])
                if progress:
                    progress(1)
        except TargetError as error:
            raise RunFailed(error, stack_outputs(self._library, results)) from None
        except KeyboardInterrupt:
            raise RunInterrupted(stack_outputs(self._library, results)) from None
        return stack_outputs(self._library, results)

    def reset(self) -> None:
        self._request(Command.RESET)

    def profile(self, sample: Sequence[Array]) -> Profile:
        """A board that cannot count cycles gives its stack's peak, with the emulator's estimate."""
        with self._stream_kept():
            cycles, stack_bytes = self._infer(sample)
        if not self.greeting.counts_cycles:
            estimate = estimate_profile(self.image, sample)
            return Profile(
                estimate.cycles, estimate.layer_cycles, stack_bytes, estimate.clock_hz, False
            )
        layers: list[int] = []
        while len(layers) < len(self._library.layers):
            with self._stream_kept():
                layers += self._infer(sample, _Mode.TIMING_LAYERS, len(layers))[2:]
        del layers[len(self._library.layers) :]
        total = unwrap_cycles(cycles, near=sum(layers))
        return Profile(total, tuple(layers), stack_bytes, self.greeting.clock_hz, measured=True)

    def count_cycles(self, sample: Sequence[Array]) -> int:
        """The timer's 32-bit count for one run, leaving the stream as it is."""
        with self._stream_kept():
            return self._infer(sample)[0]

    def arena_at(self, sample: Sequence[Array], layer: int) -> bytes:
        check_layer(self._library, layer)
        with self._stream_kept():
            self._infer(sample, _Mode.UNTIL_LAYER, layer)
        return self._read(ARENA, self._library.arena_bytes)

    def close(self) -> None:
        self._link.port.close()

    @contextlib.contextmanager
    def _stream_kept(self) -> Iterator[None]:
        state = self._read(STATE, self._library.state_bytes)
        yield
        self._write(STATE, state)

    def _infer(
        self, sample: Sequence[Array], mode: _Mode = _Mode.WHOLE, layer: int = 0
    ) -> tuple[int, ...]:
        """The cycles, the stack's peak and, if they were timed, the layers' cycles."""
        for buffer, data in enumerate(sample_bytes(self._library, sample), FIRST_INPUT):
            self._write(buffer, data)
        words = 2 + _TIMED_LAYERS * (mode == _Mode.TIMING_LAYERS)
        start = time.monotonic()
        reply = self._request(Command.RUN, (mode, layer, 0), b"", 4 * words, self._run_seconds)
        if mode != _Mode.UNTIL_LAYER:  # now that a run's length is known, give up sooner
            self._run_seconds = 4 * (time.monotonic() - start)
        return struct.unpack(f"<{words}I", reply)

    def _write(self, buffer: int, data: bytes) -> None:
        for offset in range(0, len(data), CHUNK_BYTES):
            chunk = data[offset : offset + CHUNK_BYTES]
            self._request(Command.WRITE, (buffer, offset, len(chunk)), chunk)

    def _read(self, buffer: int, nbytes: int) -> bytes:
        sizes = {at: min(CHUNK_BYTES, nbytes - at) for at in range(0, nbytes, CHUNK_BYTES)}
        return b"".join(
            self._request(Command.READ, (buffer, at, size), b"", size) for at, size in sizes.items()
        )

    def _request(
        self,
        command: Command,
        arguments: tuple[int, int, int] = (0, 0, 0),
        data: bytes = b"",
        reply_bytes: int = 0,
        extra_seconds: float = 0.0,
    ) -> bytes:
        try:
            patience = PATIENCE_SECONDS + extra_seconds
            return self._link.request(command, arguments, data, reply_bytes, patience)
        except Faulted as fault:
            raise explain_fault(self.image, fault.report.ljust(FAULT_REPORT.size)) from None
        except NoAnswer as error:
            doing = "in mid-inference" if command == Command.RUN else "in mid-transfer"
            raise TargetError(
                f"the board stopped answering {doing}: {error.message}",
                "check its wires and power, and press its reset button",
            ) from None


def unwrap_cycles(count: int, near: int) -> int:
    """The number that is closest to `near`, among those that a 32-bit timer shows as `count`."""
    return count + (max(0, round((near - count) / (1 << 32))) << 32)

"""A board behind a serial port, as a target."""

import contextlib
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import partial
from typing import TypeVar

from nnmcu.errors import TargetError
from nnmcu.ir.graph import Array
from nnmcu.targets.emulator import Emulator, estimate_profile
from nnmcu.targets.faults import FAULT_REPORT, explain_fault
from nnmcu.targets.greeting import Greeting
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
from nnmcu.targets.wire import PATIENCE_SECONDS, Command, Faulted, Link, NoAnswer
from nnmcu.toolchain import Image

T = TypeVar("T")

_TIMED_LAYERS = 64  # how many layers one run can time
_MOST_CYCLES_PER_WORK = 500


class _Mode(IntEnum):
    """How RUN runs the model."""

    WHOLE = 0
    TIMING_LAYERS = 1
    UNTIL_LAYER = 2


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
                results.append([self.read(buffer, port.tensor.nbytes) for buffer, port in outputs])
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
        """The emulator stands in for what the board cannot measure: its cycles, or its stack."""
        with self._stream_kept():
            cycles, stack_bytes = self._infer(sample)
        greeting, notes = self.greeting, self._notes()
        if not greeting.is_nnmcus_image:
            with contextlib.closing(Emulator(self.image)) as emulator:
                stack_bytes = emulator.stack_bytes(sample)
        if not greeting.counts_cycles:
            estimate = estimate_profile(self.image, sample)
            return replace(estimate, stack_bytes=stack_bytes, notes=notes)
        layers: list[int] = []
        while len(layers) < len(self._library.layers):
            with self._stream_kept():
                timing = partial(self._infer, sample, _Mode.TIMING_LAYERS, len(layers))
                layers += self._or_in_small_frames(timing)[2:]
        del layers[len(self._library.layers) :]
        total = unwrap_cycles(cycles, near=sum(layers))
        return Profile(total, tuple(layers), stack_bytes, greeting.clock_hz, True, notes)

    def count_cycles(self, sample: Sequence[Array]) -> int:
        """The timer's 32-bit count for one run, leaving the stream as it is."""
        with self._stream_kept():
            return self._infer(sample)[0]

    def arena_at(self, sample: Sequence[Array], layer: int) -> bytes:
        check_layer(self._library, layer)
        with self._stream_kept():
            self._infer(sample, _Mode.UNTIL_LAYER, layer)
        return self.read(ARENA, self._library.arena_bytes)

    def close(self) -> None:
        self._link.port.close()

    def _notes(self) -> tuple[str, ...]:
        greeting, board, notes = self.greeting, self.image.board, []
        if not greeting.is_nnmcus_image:
            notes.append(
                "The board runs firmware that you built. The flash, RAM and stack are those of"
                " nnmcu's own build of the same model, without your drivers."
            )
        if not greeting.counts_cycles:  # so it may be an emulator, whose core and clock are its own
            return tuple(notes)
        if greeting.core not in (None, board.core):
            notes.append(
                f"The chip has a {greeting.core}, and runs code that was tuned for the"
                f" {board.core} of {board.name}."
            )
        if greeting.is_nnmcus_image and greeting.clock_hz < board.clock_hz:
            notes.append(f"The board did not reach its full clock of {board.clock_mhz} MHz.")
        return tuple(notes)

    @contextlib.contextmanager
    def _stream_kept(self) -> Iterator[None]:
        state = self.read(STATE, self._library.state_bytes)
        yield
        self.write(STATE, state)

    def _infer(
        self, sample: Sequence[Array], mode: _Mode = _Mode.WHOLE, layer: int = 0
    ) -> tuple[int, ...]:
        """The cycles, the stack's peak and, if they were timed, the layers' cycles."""
        for buffer, data in enumerate(sample_bytes(self._library, sample), FIRST_INPUT):
            self.write(buffer, data)
        timed = 0
        if mode == _Mode.TIMING_LAYERS:
            timed = min(_TIMED_LAYERS, self._link.most_reply_bytes // 4 - 2)
        words = 2 + timed
        start = time.monotonic()
        reply = self._request(Command.RUN, (mode, layer, timed), b"", 4 * words, self._run_seconds)
        # Now that a run's length is known, give up sooner. A trainable model's runs vary in length.
        if mode != _Mode.UNTIL_LAYER and not self._library.targets:
            self._run_seconds = 4 * (time.monotonic() - start)
        return struct.unpack(f"<{words}I", reply)

    def write(self, buffer: int, data: bytes) -> None:
        def write() -> None:
            offset = 0
            while chunk := self._link.first_chunk(memoryview(data)[offset:]):
                self._request(Command.WRITE, (buffer, offset, len(chunk)), chunk)
                offset += len(chunk)

        self._or_in_small_frames(write)

    def read(self, buffer: int, nbytes: int) -> bytes:
        def read() -> bytes:
            most, chunks = self._link.most_reply_bytes, []
            for offset in range(0, nbytes, most):
                size = min(most, nbytes - offset)
                chunks.append(self._request(Command.READ, (buffer, offset, size), b"", size))
            return b"".join(chunks)

        return self._or_in_small_frames(read)

    def _or_in_small_frames(self, exchange: Callable[[], T]) -> T:
        """Many drivers and bridges hold only 64 bytes, and then no longer frame ever arrives."""
        if not self._link.narrow:
            with contextlib.suppress(NoAnswer):
                return exchange()
            self._link.narrow = True
        return exchange()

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
            raise NoAnswer(
                f"the board stopped answering {doing}: {error.message}",
                self._advice(command),
            ) from None

    def _advice(self, command: Command) -> str:
        advice = "check its wires and power, and press its reset button"
        if command == Command.RUN and not self.greeting.is_nnmcus_image:
            return f"its firmware may have faulted, as it does if its stack is too small; {advice}"
        return advice


def unwrap_cycles(count: int, near: int) -> int:
    """The number that is closest to `near`, among those that a 32-bit timer shows as `count`."""
    return count + (max(0, round((near - count) / (1 << 32))) << 32)

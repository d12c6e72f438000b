"""An emulated core in QEMU, for the Armv8.1-M that Unicorn lacks.

Each core is a QEMU process that runs firmware/qemu_monitor.c, and is driven through two pipes.
"""

import contextlib
import shutil
import struct
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import IntEnum
from pathlib import Path
from typing import IO, cast

from nnmcu.errors import TargetError
from nnmcu.targets.core import EmulatedCore
from nnmcu.targets.faults import REPORT_THE_BUG, fault_cause
from nnmcu.toolchain import Image
from nnmcu.toolchain.monitor import build_monitor

QEMU = "qemu-system-arm"
LogReader = Callable[[Iterable[bytes]], None]

_OPTIONS = (
    "-M mps3-an547 -accel tcg,tb-size=64 -nodefaults -display none"
    " -semihosting-config enable=on,target=native"
)
_INSTALL_COMMANDS = {
    "darwin": "brew install qemu",
    "win32": "winget install SoftwareFreedomConservancy.QEMU",
}
_INSTALL_ON_DEBIAN = "sudo apt-get install --no-install-recommends qemu-system-arm"
_REQUEST, _EVENT = struct.Struct("<6I"), struct.Struct("<4I")
_CALL_MONITOR = b"\x00\xdf\x70\x47"  # SVC 0, and BX LR


class _Command(IntEnum):
    """What the host asks of the monitor."""

    READ = 0
    WRITE = 1
    ALLOW = 2
    CALL = 3
    RESUME = 4


class _Event(IntEnum):
    """Why the image has stopped running."""

    RETURNED = 0
    TRACED = 1
    FAULTED = 2


class MissingEmulator(TargetError):
    """QEMU is not installed. Boards with other cores work without it."""


class _Process:
    """A running QEMU. It ends with this object, and also if this program is killed.

    `read_log` is given all that QEMU prints, in a thread of its own.
    """

    def __init__(self, options: Sequence[str], read_log: LogReader) -> None:
        program = shutil.which(QEMU)
        if program is None:
            raise MissingEmulator(
                f"{QEMU}, which emulates Cortex-M55 and M85, is not on the PATH",
                f"install it with: {_INSTALL_COMMANDS.get(sys.platform, _INSTALL_ON_DEBIAN)}",
            )
        command, pipe = [program, *_OPTIONS.split(), *options], subprocess.PIPE
        try:
            # In a session of its own, it hears no Ctrl-C that was meant for the user's program.
            self.child = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise TargetError(f"cannot run {QEMU}: {error.strerror}") from None
        self.requests = cast(IO[bytes], self.child.stdin)
        self.replies = cast(IO[bytes], self.child.stdout)
        reader = threading.Thread(target=read_log, args=[self.child.stderr], daemon=True)
        reader.start()
        self.end = weakref.finalize(self, self._end, self.child, reader)

    @staticmethod
    def _end(child: subprocess.Popen[bytes], reader: threading.Thread) -> None:
        with contextlib.suppress(OSError), child:  # requests may be left that nobody will read
            child.kill()
            if reader is not threading.current_thread():
                reader.join()


class QemuCore(EmulatedCore):
    """After a fault or a stop its process is gone, and the next use starts another.

    `options` are added to QEMU's command line, and `read_log` takes the log that they ask for.
    """

    def __init__(
        self, image: Image, options: Sequence[str] = (), read_log: LogReader | None = None
    ) -> None:
        self._messages: list[bytes] = []
        self._options, self._read_log = options, read_log or self._messages.extend
        self._process: _Process | None = None
        self._on_trace: Callable[[int], None] = lambda _layer: None
        self._calling = self._stopped = False
        self._lock = threading.Lock()  # for those two, so that only a call is ever stopped
        super().__init__(image)

    def replace_trace(self, on_trace: Callable[[int], None]) -> None:
        self._on_trace = on_trace
        self._poke(self._symbols["nnmcu_trace"], _CALL_MONITOR)

    def stop(self) -> None:
        with self._lock:
            if self._calling and (process := self._process):
                self._stopped = True
                process.child.kill()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.end()

    def outside_seconds(self) -> float:
        import psutil

        with contextlib.suppress(psutil.Error):
            if process := self._process:
                return sum(psutil.Process(process.child.pid).cpu_times()[:2])
        return 0.0

    def _peek(self, address: int, nbytes: int) -> bytes:
        self._send(_Command.READ, address, nbytes)
        return self._receive(nbytes)

    def _poke(self, address: int, data: bytes) -> None:
        self._send(_Command.WRITE, address, len(data), data=data)

    def _call(self, function: str, *arguments: int) -> int:
        r0, r1, *_ = (*arguments, 0, 0)
        self._send(_Command.CALL, self._symbols[function] | 1, r0, r1, self._stack, self._stack_end)
        self._calling = True
        try:
            result = self._await_return()
        finally:
            with self._lock:
                self._calling = False
        if self._stopped:
            raise self._ended()
        return result

    def _await_return(self) -> int:
        while True:
            event, value, status, address = _EVENT.unpack(self._receive(_EVENT.size))
            if event == _Event.RETURNED:
                return int(value)
            if event == _Event.FAULTED:
                error = self._crash(fault_cause(status, address), pc=value)
                self.close()
                raise error
            self._on_trace(value)
            self._send(_Command.RESUME)

    def _send(self, command: _Command, *arguments: int, data: bytes = b"") -> None:
        """Requests gather in the pipe's buffer until a reply is awaited."""
        padded = (*arguments, 0, 0, 0, 0, 0)[:5]
        with self._connected() as process:
            process.requests.write(_REQUEST.pack(command, *padded) + data)

    def _receive(self, nbytes: int) -> bytes:
        with self._connected() as process:
            process.requests.flush()
            reply = process.replies.read(nbytes)
            if len(reply) < nbytes:
                raise BrokenPipeError
        return reply

    @contextlib.contextmanager
    def _connected(self) -> Iterator[_Process]:
        process = self._process or self._start()
        try:
            yield process
        except OSError:
            raise self._ended() from None
        except KeyboardInterrupt:
            self.close()  # since half a message may be in a pipe
            raise

    def _start(self) -> _Process:
        self._stopped = False
        with tempfile.TemporaryDirectory(prefix="nnmcu-") as folder:
            monitor = Path(folder, "monitor.elf")
            monitor.write_bytes(build_monitor())
            options = ["-kernel", str(monitor), *self._options]
            self._process = _Process(options, self._read_log)
            self._receive(_EVENT.size)
        board = self.image.board
        for region, memory in enumerate(board.memories.values()):
            self._send(_Command.ALLOW, region, memory.origin, memory.end, memory in board.rams)
        self._poke(board.flash.origin, self.image.binary)
        self._load_data()
        return self._process

    def _ended(self) -> TargetError:
        """The error for a process that is no longer there."""
        self.close()
        if self._stopped:
            return TargetError("the model ran into an endless loop", REPORT_THE_BUG)
        lines = [line.decode(errors="replace").strip() for line in self._messages]
        words = "; ".join(line for line in lines if "warning:" not in line)[:1000]
        self._messages.clear()
        return TargetError(
            f"{QEMU} ended unexpectedly" + (f": {words}" if words else ""),
            "it must be version 7.2 or later, and needs about 3 GB of address space",
        )

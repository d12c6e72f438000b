"""What both emulators do to run an image: call its functions, without its start-up or UART."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from nnmcu.errors import TargetError
from nnmcu.targets.faults import crash
from nnmcu.targets.target import ARENA, FIRST_INPUT, STATE, order_buffer
from nnmcu.toolchain import Image


class EmulatedCore(ABC):
    """One core with an image in its flash. A subclass gives access to memory, and makes calls.

    Memory that a run must not rely on holds garbage, as it would on a board.
    """

    def __init__(self, image: Image) -> None:
        self.image, self._symbols = image, image.symbols
        self._stack = image.symbols["nnmcu_stack"]
        self._stack_end = image.symbols["nnmcu_stack_end"]
        self._garbage = random.Random(0).randbytes(
            max(image.library.arena_bytes, image.library.state_bytes, self._stack_end - self._stack)
        )
        self._load_data()
        self._ports_end = order_buffer(image.library)
        count = self._ports_end + 1 if image.library.targets else self._ports_end
        self._buffers = [self._locate(index) for index in range(count)]

    @abstractmethod
    def replace_trace(self, on_trace: Callable[[int], None]) -> None:
        """Call a function here whenever the model calls the firmware's trace hook."""

    @abstractmethod
    def stop(self) -> None:
        """End the call that is running with an error, from any thread."""

    @abstractmethod
    def close(self) -> None:
        """Give back whatever the core holds outside this process."""

    @abstractmethod
    def outside_seconds(self) -> float:
        """The CPU time that the core has spent outside this process."""

    @abstractmethod
    def _peek(self, address: int, nbytes: int) -> bytes: ...

    @abstractmethod
    def _poke(self, address: int, data: bytes) -> None: ...

    @abstractmethod
    def _call(self, function: str, *arguments: int) -> int:
        """Run one of the image's functions on an empty stack, and return its result."""

    def read(self, buffer: int) -> bytes:
        return self._peek(*self._buffers[buffer])

    def write(self, buffer: int, data: bytes) -> None:
        address, nbytes = self._buffers[buffer]
        self._poke(address, data[:nbytes])

    def reset(self) -> None:
        if not self.image.library.targets:  # trained weights outlast a reset
            self.write(STATE, self._garbage)
        self._leave_layers()
        self._call("nnmcu_clear_state")

    def infer(self, inputs: Sequence[bytes]) -> list[bytes]:
        self._call("nnmcu_infer", self._place(inputs))
        return [self.read(index) for index in range(FIRST_INPUT + len(inputs), self._ports_end)]

    def measure_stack(self, inputs: Sequence[bytes]) -> int:
        paint = self._garbage[: self._stack_end - self._stack]
        self._poke(self._stack, paint)
        self.infer(inputs)
        after = self._peek(self._stack, len(paint))
        changed = (n for n in range(0, len(paint), 4) if after[n : n + 4] != paint[n : n + 4])
        return len(paint) - next(changed, len(paint))

    def arenas_at(self, inputs: Sequence[bytes], layers: range) -> dict[int, bytes]:
        """The arena as each layer first starts, or at the end for one that never does."""
        seen: dict[int, bytes] = {}

        def on_trace(layer: int) -> None:
            if layer in layers and layer not in seen:
                seen[layer] = self.read(ARENA)

        self.replace_trace(on_trace)
        self.infer(inputs)
        return dict.fromkeys(layers, self.read(ARENA)) | seen

    def _load_data(self) -> None:
        """Give the image's variables their initial values, as its start-up code would."""
        start = self._symbols["nnmcu_data_image"] - self._symbols["nnmcu_image"]
        if self.image.binary[start:]:
            self._poke(self._symbols["nnmcu_data"], self.image.binary[start:])

    def _place(self, inputs: Sequence[bytes]) -> int:
        """Put a sample in an arena of garbage. Returns the address of the first input."""
        self.write(ARENA, self._garbage)
        for index, data in enumerate(inputs, FIRST_INPUT):
            self.write(index, data)
        self._leave_layers()
        return self._buffers[FIRST_INPUT][0]

    def _leave_layers(self) -> None:
        self._poke(self._symbols["nnmcu_layer"], b"\xff" * 4)

    def _locate(self, buffer: int) -> tuple[int, int]:
        size_at = self._stack
        return self._call("nnmcu_buffer", buffer, size_at), self._word(size_at)

    def _word(self, address: int) -> int:
        return int.from_bytes(self._peek(address, 4), "little", signed=True)

    def _crash(self, cause: str, pc: int) -> TargetError:
        return crash(self.image.library, cause, self._word(self._symbols["nnmcu_layer"]), pc)

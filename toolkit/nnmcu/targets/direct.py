"""One emulated core that calls the firmware's functions directly, without its start-up or UART."""

import random
from collections.abc import Callable, Sequence

import unicorn
from unicorn import arm_const as arm

from nnmcu.errors import TargetError
from nnmcu.targets.engine import new_engine, watch_bad_accesses
from nnmcu.targets.faults import crash
from nnmcu.targets.target import ARENA, FIRST_INPUT, STATE
from nnmcu.toolchain import Image

_RETURN = b"\x70\x47"  # BX LR
_REGISTERS = (
    *range(arm.UC_ARM_REG_R0, arm.UC_ARM_REG_R12 + 1),
    *range(arm.UC_ARM_REG_D0, arm.UC_ARM_REG_D15 + 1),
    *(arm.UC_ARM_REG_SP, arm.UC_ARM_REG_LR, arm.UC_ARM_REG_XPSR, arm.UC_ARM_REG_FPSCR),
)
_LARGEST_FRAME_BYTES = 1 << 20
_ACCESSES = {
    unicorn.UC_ERR_READ_UNMAPPED: "a read of no memory",
    unicorn.UC_ERR_WRITE_UNMAPPED: "a write to no memory",
    unicorn.UC_ERR_WRITE_PROT: "a write to flash",
}
_OTHER_FAULTS = {
    unicorn.UC_ERR_INSN_INVALID: "an undefined instruction",
    unicorn.UC_ERR_EXCEPTION: "an unaligned access, or another exception",
}


class DirectCore:
    """Memory that a run must not rely on holds garbage, as it would on a board."""

    def __init__(self, image: Image) -> None:
        self.image, self._symbols = image, image.symbols
        self.engine = new_engine(image.board, image.binary)
        self._bad_addresses = watch_bad_accesses(self.engine, image.board)
        self._stack, self._stack_end = (
            image.symbols["nnmcu_stack"],
            image.symbols["nnmcu_stack_end"],
        )
        self._return_address = image.symbols["nnmcu_start"]  # which is never run here
        self._garbage = random.Random(0).randbytes(
            max(image.library.arena_bytes, image.library.state_bytes, self._stack_end - self._stack)
        )

        data = self._symbols["nnmcu_data_image"] - image.board.flash.origin
        if image.binary[data:]:
            self.engine.mem_write(self._symbols["nnmcu_data"], image.binary[data:])
        ports = len(image.library.inputs) + len(image.library.outputs)
        self._buffers = [self._locate(index) for index in range(FIRST_INPUT + ports)]

    def read(self, buffer: int) -> bytes:
        return bytes(self.engine.mem_read(*self._buffers[buffer]))

    def write(self, buffer: int, data: bytes) -> None:
        address, nbytes = self._buffers[buffer]
        self.engine.mem_write(address, data[:nbytes])

    def reset(self) -> None:
        self.write(STATE, self._garbage)
        self._enter("nnmcu_clear_state")
        self._finish()

    def infer(self, inputs: Sequence[bytes]) -> list[bytes]:
        self.begin(inputs)
        self._finish()
        return [self.read(index) for index in range(FIRST_INPUT + len(inputs), len(self._buffers))]

    def begin(self, inputs: Sequence[bytes]) -> None:
        """Set up an inference, for `advance` to run."""
        self.write(ARENA, self._garbage)
        for index, data in enumerate(inputs, FIRST_INPUT):
            self.write(index, data)
        self._enter("nnmcu_infer", self._buffers[FIRST_INPUT][0])

    def advance(self, instructions: int = 0) -> None:
        """Run until the call returns, or for so many instructions."""
        try:
            self.engine.emu_start(self._pc | 1, self._return_address, count=instructions)
        except unicorn.UcError as error:
            raise self._crash(self._describe(error.errno)) from None

    @property
    def finished(self) -> bool:
        return self._pc == self._return_address

    def take_over(self, other: "DirectCore") -> None:
        """Go on from where another core of the same image stands."""
        data = range(self._symbols["nnmcu_data"], self.image.board.ram.end)
        for span in (range(self._stack, self._stack_end), data):
            self.engine.mem_write(span.start, bytes(other.engine.mem_read(span.start, len(span))))
        for register in _REGISTERS:  # a saved context holds pointers into its own engine
            self.engine.reg_write(register, other.engine.reg_read(register))
        self.engine.reg_write(arm.UC_ARM_REG_PC, other._pc | 1)

    def measure_stack(self, inputs: Sequence[bytes]) -> int:
        paint = self._garbage[: self._stack_end - self._stack]
        self.engine.mem_write(self._stack, paint)
        self.infer(inputs)
        after = self.engine.mem_read(self._stack, len(paint))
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

    def stop(self) -> None:
        """End the call that is running, from any thread."""
        self.engine.emu_stop()

    def replace_trace(self, on_trace: Callable[[int], None]) -> None:
        """Call a function here whenever the model calls the firmware's trace hook."""

        def on_code(*_arguments: object) -> None:
            on_trace(self.engine.reg_read(arm.UC_ARM_REG_R0))

        address = self._symbols["nnmcu_trace"]
        self.engine.mem_write(address, _RETURN)
        self.engine.hook_add(unicorn.UC_HOOK_CODE, on_code, begin=address, end=address)
        self.engine.ctl_flush_tb()

    def _locate(self, buffer: int) -> tuple[int, int]:
        size_at = self._stack
        self._enter("nnmcu_buffer", buffer, size_at)
        self._finish()
        return self.engine.reg_read(arm.UC_ARM_REG_R0), self._word(size_at)

    def _word(self, address: int) -> int:
        return int.from_bytes(self.engine.mem_read(address, 4), "little", signed=True)

    @property
    def _pc(self) -> int:
        return int(self.engine.reg_read(arm.UC_ARM_REG_PC))

    def _enter(self, function: str, *arguments: int) -> None:
        for register, value in enumerate(arguments, arm.UC_ARM_REG_R0):
            self.engine.reg_write(register, value)
        self.engine.reg_write(arm.UC_ARM_REG_SP, self._stack_end)
        self.engine.reg_write(arm.UC_ARM_REG_LR, self._return_address | 1)
        self.engine.reg_write(arm.UC_ARM_REG_PC, self._symbols[function] | 1)
        self.engine.mem_write(self._symbols["nnmcu_layer"], b"\xff" * 4)

    def _finish(self) -> None:
        self.advance()
        if not self.finished:
            raise self._crash("an endless loop")

    def _describe(self, error: int) -> str:
        if error not in _ACCESSES:
            return _OTHER_FAULTS.get(error, "a jump to where there is no code")
        address = self._bad_addresses[-1]
        if 0 < self._stack - address <= _LARGEST_FRAME_BYTES:
            return "a stack overflow"
        return f"{_ACCESSES[error]} (address {address:#010x})"

    def _crash(self, cause: str) -> TargetError:
        layer = self._word(self._symbols["nnmcu_layer"])
        return crash(self.image.library, cause, layer, self._pc)

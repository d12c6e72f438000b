"""One emulated core that calls the firmware's functions directly, without its start-up or UART."""

import random
from collections import Counter
from collections.abc import Callable, Sequence

import unicorn
from unicorn import arm_const as arm

from nnmcu.errors import TargetError
from nnmcu.targets.engine import new_engine, watch_bad_accesses
from nnmcu.targets.faults import crash
from nnmcu.targets.target import ARENA, FIRST_INPUT, STATE
from nnmcu.toolchain import Image

_RETURN = b"\x70\x47"  # BX LR
_TRACE_CYCLES = 7  # the argument, the call and the return, which a user's build does not have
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
        self._image, self._symbols = image, image.symbols
        self._engine = new_engine(image.board, image.binary)
        self._bad_addresses = watch_bad_accesses(self._engine, image.board)
        self._stack, self._stack_end = (
            image.symbols["nnmcu_stack"],
            image.symbols["nnmcu_stack_end"],
        )
        self._garbage = random.Random(0).randbytes(
            max(image.library.arena_bytes, image.library.state_bytes, self._stack_end - self._stack)
        )

        data = self._symbols["nnmcu_data_image"] - image.board.flash.origin
        if image.binary[data:]:
            self._engine.mem_write(self._symbols["nnmcu_data"], image.binary[data:])
        ports = len(image.library.inputs) + len(image.library.outputs)
        self._buffers = [self._locate(index) for index in range(FIRST_INPUT + ports)]

    def read(self, buffer: int) -> bytes:
        return bytes(self._engine.mem_read(*self._buffers[buffer]))

    def write(self, buffer: int, data: bytes) -> None:
        address, nbytes = self._buffers[buffer]
        self._engine.mem_write(address, data[:nbytes])

    def reset(self) -> None:
        self.write(STATE, self._garbage)
        self._call("nnmcu_clear_state")

    def infer(self, inputs: Sequence[bytes]) -> list[bytes]:
        self.write(ARENA, self._garbage)
        for index, data in enumerate(inputs, FIRST_INPUT):
            self.write(index, data)
        self._call("nnmcu_infer", self._buffers[FIRST_INPUT][0])
        return [self.read(index) for index in range(FIRST_INPUT + len(inputs), len(self._buffers))]

    def measure_stack(self, inputs: Sequence[bytes]) -> int:
        paint = self._garbage[: self._stack_end - self._stack]
        self._engine.mem_write(self._stack, paint)
        self.infer(inputs)
        after = self._engine.mem_read(self._stack, len(paint))
        changed = (n for n in range(0, len(paint), 4) if after[n : n + 4] != paint[n : n + 4])
        return len(paint) - next(changed, len(paint))

    def estimate(self, inputs: Sequence[bytes]) -> Counter[int]:
        """The cycles by layer number, which is -1 at the start. It leaves the core slow."""
        from nnmcu.targets.estimate.counter import CycleCounter

        spent, current, start = Counter[int](), -1, 0

        def on_trace(layer: int) -> None:
            nonlocal current, start
            now = counter.cycles
            spent[current] += max(0, now - start - _TRACE_CYCLES)
            current, start = layer, now

        self._replace_trace(on_trace)
        counter = CycleCounter(self._engine, self._image.board)
        counter.watch_constants(self._symbols["nnmcu_constants"], self._symbols["nnmcu_data_image"])
        self.infer(inputs)
        spent[current] += counter.cycles - start
        return spent

    def arena_at(self, inputs: Sequence[bytes], layer: int) -> bytes:
        seen: list[bytes] = []

        def on_trace(starting: int) -> None:
            if starting == layer and not seen:
                seen.append(self.read(ARENA))

        self._replace_trace(on_trace)
        self.infer(inputs)
        return seen[0] if seen else self.read(ARENA)

    def stop(self) -> None:
        """From another thread: end the call that is running, which then raises an error."""
        self._engine.emu_stop()

    def _replace_trace(self, on_trace: Callable[[int], None]) -> None:
        def on_code(*_arguments: object) -> None:
            on_trace(self._engine.reg_read(arm.UC_ARM_REG_R0))

        address = self._symbols["nnmcu_trace"]
        self._engine.mem_write(address, _RETURN)
        self._engine.hook_add(unicorn.UC_HOOK_CODE, on_code, begin=address, end=address)
        self._engine.ctl_flush_tb()

    def _locate(self, buffer: int) -> tuple[int, int]:
        size_at = self._stack
        self._call("nnmcu_buffer", buffer, size_at)
        return self._engine.reg_read(arm.UC_ARM_REG_R0), self._word(size_at)

    def _word(self, address: int) -> int:
        return int.from_bytes(self._engine.mem_read(address, 4), "little", signed=True)

    def _call(self, function: str, *arguments: int) -> None:
        engine, end = self._engine, self._symbols["nnmcu_start"]
        for register, value in enumerate(arguments, arm.UC_ARM_REG_R0):
            engine.reg_write(register, value)
        engine.reg_write(arm.UC_ARM_REG_SP, self._stack_end)
        engine.reg_write(arm.UC_ARM_REG_LR, end | 1)
        engine.mem_write(self._symbols["nnmcu_layer"], b"\xff" * 4)
        try:
            engine.emu_start(self._symbols[function] | 1, end)
        except unicorn.UcError as error:
            raise self._crash(self._describe(error.errno)) from None
        if engine.reg_read(arm.UC_ARM_REG_PC) != end:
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
        return crash(self._image.library, cause, layer, self._engine.reg_read(arm.UC_ARM_REG_PC))

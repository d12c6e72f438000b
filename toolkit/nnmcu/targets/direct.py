"""An emulated core in Unicorn, which runs inside this process."""

from collections.abc import Callable, Sequence

import unicorn
from unicorn import arm_const as arm

from nnmcu.targets.core import EmulatedCore
from nnmcu.targets.engine import new_engine, watch_bad_accesses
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


class DirectCore(EmulatedCore):
    """Besides whole calls, it can run an inference in slices, which the cycle estimate does."""

    def __init__(self, image: Image) -> None:
        self.engine = new_engine(image.board, image.binary)
        self._bad_addresses = watch_bad_accesses(self.engine, image.board)
        self._return_address = image.symbols["nnmcu_start"]  # which is never run here
        super().__init__(image)

    def begin(self, inputs: Sequence[bytes]) -> None:
        """Set up an inference, for `advance` to run."""
        self._enter("nnmcu_infer", self._place(inputs))

    def advance(self, instructions: int = 0) -> None:
        """Run until the call returns, or for so many instructions."""
        try:
            self.engine.emu_start(self._pc | 1, self._return_address, count=instructions)
        except unicorn.UcError as error:
            raise self._crash(self._describe(error.errno), self._pc) from None

    @property
    def finished(self) -> bool:
        return self._pc == self._return_address

    def take_over(self, other: "DirectCore") -> None:
        """Go on from where another core of the same image stands."""
        data = range(self._symbols["nnmcu_data"], self._symbols["nnmcu_ram_end"])
        for span in (range(self._stack, self._symbols["nnmcu_runner_end"]), data):
            self.engine.mem_write(span.start, bytes(other.engine.mem_read(span.start, len(span))))
        for register in _REGISTERS:  # a saved context holds pointers into its own engine
            self.engine.reg_write(register, other.engine.reg_read(register))
        self.engine.reg_write(arm.UC_ARM_REG_PC, other._pc | 1)

    def stop(self) -> None:
        self.engine.emu_stop()

    def close(self) -> None:
        pass

    def outside_seconds(self) -> float:
        return 0.0

    def replace_trace(self, on_trace: Callable[[int], None]) -> None:
        def on_code(*_arguments: object) -> None:
            on_trace(self.engine.reg_read(arm.UC_ARM_REG_R0))

        address = self._symbols["nnmcu_trace"]
        self.engine.mem_write(address, _RETURN)
        self.engine.hook_add(unicorn.UC_HOOK_CODE, on_code, begin=address, end=address)
        self.engine.ctl_flush_tb()

    def _peek(self, address: int, nbytes: int) -> bytes:
        return bytes(self.engine.mem_read(address, nbytes))

    def _poke(self, address: int, data: bytes) -> None:
        self.engine.mem_write(address, data)

    def _call(self, function: str, *arguments: int) -> int:
        self._enter(function, *arguments)
        self.advance()
        if not self.finished:
            raise self._crash("an endless loop", self._pc)
        return int(self.engine.reg_read(arm.UC_ARM_REG_R0))

    @property
    def _pc(self) -> int:
        return int(self.engine.reg_read(arm.UC_ARM_REG_PC))

    def _enter(self, function: str, *arguments: int) -> None:
        for register, value in enumerate(arguments, arm.UC_ARM_REG_R0):
            self.engine.reg_write(register, value)
        self.engine.reg_write(arm.UC_ARM_REG_SP, self._stack_end)
        self.engine.reg_write(arm.UC_ARM_REG_LR, self._return_address | 1)
        self.engine.reg_write(arm.UC_ARM_REG_PC, self._symbols[function] | 1)

    def _describe(self, error: int) -> str:
        if error not in _ACCESSES:
            return _OTHER_FAULTS.get(error, "a jump to where there is no code")
        address = self._bad_addresses[-1]
        if 0 < self._stack - address <= _LARGEST_FRAME_BYTES:
            return "a stack overflow"
        return f"{_ACCESSES[error]} (address {address:#010x})"

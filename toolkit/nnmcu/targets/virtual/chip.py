"""A whole chip in Unicorn: it boots from its vector table, takes exceptions, and has a UART."""

import struct
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import unicorn
from unicorn import arm_const as arm

from nnmcu.boards import Board
from nnmcu.targets.engine import new_engine, watch_bad_accesses
from nnmcu.targets.flashing.an3155 import SYNC
from nnmcu.targets.virtual.line import Line
from nnmcu.targets.virtual.peripherals import PERIPHERALS
from nnmcu.targets.wire import END

_DEVICES = {0x4000_0000: 0x2000_0000, 0xE000_0000: 0x10_0000}
_RP2040_FLASH_INTERFACE = {0x1800_0000: 0x400}
_NRF52_UICR = {0x1000_1000: 0x400}
_CFSR, _BFAR = 0xE000_ED28, 0xE000_ED38
_HARD_FAULT, _FRAME_BYTES, _FRAME_PC = 3, 32, 24
_BAD_ACCESS, _BAD_INSTRUCTION, _BAD_FETCH = 1 << 9 | 1 << 15, 1 << 16, 1 << 8
_FAULT_STATUS = {
    unicorn.UC_ERR_READ_UNMAPPED: _BAD_ACCESS,
    unicorn.UC_ERR_WRITE_UNMAPPED: _BAD_ACCESS,
    unicorn.UC_ERR_WRITE_PROT: _BAD_ACCESS,
    unicorn.UC_ERR_INSN_INVALID: _BAD_INSTRUCTION,
    unicorn.UC_ERR_FETCH_UNMAPPED: _BAD_FETCH,
}


class Chip:
    """`readers` maps an address to the function that gives the register's value."""

    def __init__(self, board: Board, line: Line, auto_reset: bool) -> None:
        self._board, self._line, self._auto_reset = board, line, auto_reset
        peripherals = PERIPHERALS[board.family]
        self._uart, base = peripherals.uart, peripherals.uart_addresses[board.uart.peripheral]
        self._transmit = base + self._uart.transmit
        self.signals = list(peripherals.signals)
        self.registers: dict[int, int] = defaultdict(int)
        self.readers: dict[int, Callable[[], int]] = {
            base + self._uart.status: self._uart_status,
            base + self._uart.receive: self._uart_receive,
        }
        self.engine: Any = None
        self._idle_polls = 0
        self._framed = self._in_frame = False  # a frame may hold any byte, even the bootloader's
        self._interrupt: int | None = None

    def run(self, flash: bytes) -> bool:
        """Run from a reset to the next. Returns whether that one leads into the bootloader."""
        try:
            self._execute(self.power_on(flash))
        except unicorn.UcError:  # the core has locked up, and only a reset can help
            while self._line.read(1) != SYNC or not self._auto_reset:
                pass
            self._line.received.appendleft(SYNC[0])
            return True
        return self._host_calls_bootloader()

    def stop(self) -> None:
        """Press the reset button."""
        if self.engine:
            self.engine.emu_stop()

    def interrupt(self, exception: int) -> None:
        """From a reader whose read is harmless to repeat: take an exception before that read."""
        self._interrupt = exception
        self.engine.emu_stop()

    def power_on(self, flash: bytes) -> int:
        """Returns the address at which the core starts."""
        board = self._board
        self.engine = new_engine(board, flash)
        self.registers.clear()
        self._framed = self._in_frame = False
        devices = _DEVICES | (_RP2040_FLASH_INTERFACE if board.chip.boot_block_bytes else {})
        devices |= _NRF52_UICR if board.family == "nrf52" else {}
        for start, size in devices.items():
            self.engine.mmio_map(start, size, self._on_read, start, self._on_write, start)
        self.engine.reg_write(arm.UC_ARM_REG_SP, self._vector(0))
        return board.flash.origin if board.chip.boot_block_bytes else self._vector(1)

    def _execute(self, pc: int) -> None:
        bad_addresses = watch_bad_accesses(self.engine, self._board)
        while True:
            try:
                self.engine.emu_start(pc | 1, 1)
                exception, self._interrupt = self._interrupt, None
            except unicorn.UcError as error:
                exception = _HARD_FAULT
                self.registers[_CFSR] = _FAULT_STATUS.get(error.errno, 0)
                self.registers[_BFAR] = bad_addresses[-1] if bad_addresses else 0
            if exception is None:
                return
            pc = self._take(exception)

    def _take(self, exception: int) -> int:
        """Run a handler, which Unicorn does not. Returns the address at which to go on."""
        engine, ram = self.engine, self._board.ram
        context, pc = engine.context_save(), engine.reg_read(arm.UC_ARM_REG_PC)
        frame = engine.reg_read(arm.UC_ARM_REG_SP) - _FRAME_BYTES
        if ram.origin <= frame <= ram.end - _FRAME_BYTES:
            engine.mem_write(frame + _FRAME_PC, struct.pack("<I", pc))
        back = self._board.flash.end - 2
        engine.reg_write(arm.UC_ARM_REG_XPSR, 1 << 24 | exception)
        engine.reg_write(arm.UC_ARM_REG_SP, frame)
        engine.reg_write(arm.UC_ARM_REG_LR, back | 1)
        engine.emu_start(self._vector(exception), back)
        frame = engine.reg_read(arm.UC_ARM_REG_SP)
        if exception == _HARD_FAULT:
            engine.reg_write(arm.UC_ARM_REG_XPSR, 1 << 24)
        else:
            engine.context_restore(context)
        engine.reg_write(arm.UC_ARM_REG_SP, frame + _FRAME_BYTES)
        return self._word(frame + _FRAME_PC)

    def _vector(self, number: int) -> int:
        return self._word(self._board.flash.origin + self._board.chip.boot_block_bytes + 4 * number)

    def _word(self, address: int) -> int:
        return int.from_bytes(self.engine.mem_read(address, 4), "little")

    def _on_read(self, _engine: Any, offset: int, _size: int, start: int) -> int:
        address = start + offset
        if address in self.readers:
            return self.readers[address]()
        value, raised = self.registers[address], 0
        for signal in self.signals:
            if signal.register == address:
                value &= ~signal.bits
                if self.registers[signal.control] & signal.mask == signal.value:
                    raised |= signal.bits
        return value | raised

    def _on_write(self, _engine: Any, offset: int, _size: int, value: int, start: int) -> None:
        if start + offset == self._transmit:
            self._line.unsent.append(value & 0xFF)
            self._idle_polls = 0
        else:
            self.registers[start + offset] = value

    def _uart_status(self) -> int:
        received = self._line.received
        self._idle_polls += 1
        if not received and self._idle_polls > 1:  # a single poll may be the transmitter's
            self._line.wait()
        if self._host_calls_bootloader():
            self.stop()
            return self._uart.idle
        return self._uart.byte_waiting if received else self._uart.idle

    def _host_calls_bootloader(self) -> bool:
        waiting = self._line.received[0] if self._line.received else None
        return self._auto_reset and not self._in_frame and waiting == SYNC[0]

    def _uart_receive(self) -> int:
        byte = self._line.received.popleft() if self._line.received else 0
        self._framed |= byte == END[0]
        self._idle_polls, self._in_frame = 0, self._framed and byte != END[0]
        return byte

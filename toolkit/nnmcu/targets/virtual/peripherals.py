"""What firmware needs of each family's clock and UART in order to run.

Any register that is not described here simply keeps what was written to it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Signal:
    """Status bits that are set while the control register's masked bits have a value."""

    register: int
    bits: int
    control: int = 0
    mask: int = 0
    value: int = 0


@dataclass(frozen=True)
class UartLayout:
    """Offsets of its registers, and what its status reads with and without a received byte."""

    status: int
    receive: int
    transmit: int
    byte_waiting: int
    idle: int


@dataclass(frozen=True)
class Peripherals:
    """One family's UARTs, and the ready bits that its clock set-up waits for."""

    uart_addresses: dict[str, int]
    uart: UartLayout
    signals: tuple[Signal, ...] = ()


def _follows(register: int, bit: int, control: int, control_bit: int) -> Signal:
    return Signal(register, 1 << bit, control, 1 << control_bit, 1 << control_bit)


def _stm32(
    usart1: int,
    uart: UartLayout,
    rcc: int,
    cfgr: int,
    hsi: tuple[int, int],
    bits: int,
    *more: Signal,
) -> Peripherals:
    """`hsi` is its ON and READY bits, and `bits` the width of the clock switch."""
    switch = [_follows(rcc + cfgr, bits + bit, rcc + cfgr, bit) for bit in range(bits)]
    oscillators = [_follows(rcc, ready, rcc, on) for on, ready in (hsi, (24, 25))]
    uarts = {"USART1": usart1, "USART2": 0x4000_4400, "USART3": 0x4000_4800, "LPUART1": 0x4000_8000}
    return Peripherals(uarts, uart, (*switch, *oscillators, *more))


_OLD_USART = UartLayout(0x00, 0x04, 0x04, byte_waiting=0xE0, idle=0xC0)
_NEW_USART = UartLayout(0x1C, 0x24, 0x28, byte_waiting=0xE0, idle=0xC0)
_F4_OVERDRIVE = [_follows(0x4000_7004, bit, 0x4000_7000, bit) for bit in (16, 17)]
_H7_VOLTAGE = [Signal(0x5802_4804, 1 << 13), Signal(0x5802_4818, 1 << 13)]
_H7_REVISION_V = Signal(0x5C00_1000, 0x2003_6450)
_U5_VOLTAGE = [Signal(0x4602_080C, 1 << 15), _follows(0x4602_080C, 14, 0x4602_080C, 18)]
_NRF = Peripherals(
    {"UART0": 0x4000_2000},
    UartLayout(0x108, 0x518, 0x51C, byte_waiting=1, idle=0),
    (_follows(0x4000_0100, 0, 0x4000_0000, 0), _follows(0x4000_211C, 0, 0x4000_2008, 0)),
)
_RP2040_SIGNALS = (
    Signal(0x1800_0028, 1 << 2),  # the flash interface is idle
    Signal(0x4002_4004, 1 << 31, 0x4002_4000, 0xFFF000, 0xFAB000),  # the crystal is stable
    Signal(0x4002_8000, 1 << 31, 0x4002_8004, 0x21, 0),  # the PLL has locked
    *(Signal(0x4000_8038, 1 << source, 0x4000_8030, 3, source) for source in range(3)),
    *(Signal(0x4000_8044, 1 << source, 0x4000_803C, 1, source) for source in range(2)),
    *(Signal(0x4000_C008, 1 << block, 0x4000_C000, 1 << block, 0) for block in range(25)),
)

PERIPHERALS = {
    "stm32f1": _stm32(0x4001_3800, _OLD_USART, 0x4002_1000, 0x04, (0, 1), 2),
    "stm32f4": _stm32(0x4001_1000, _OLD_USART, 0x4002_3800, 0x08, (0, 1), 2, *_F4_OVERDRIVE),
    "stm32g0": _stm32(0x4001_3800, _NEW_USART, 0x4002_1000, 0x08, (8, 10), 3),
    "stm32h7": _stm32(
        0x4001_1000, _NEW_USART, 0x5802_4400, 0x10, (0, 2), 3, *_H7_VOLTAGE, _H7_REVISION_V
    ),
    "stm32l4": _stm32(0x4001_3800, _NEW_USART, 0x4002_1000, 0x08, (8, 10), 2),
    "stm32u5": _stm32(0x4001_3800, _NEW_USART, 0x4602_0C00, 0x1C, (8, 10), 2, *_U5_VOLTAGE),
    "nrf51": _NRF,
    "nrf52": _NRF,
    "rp2040": Peripherals(
        {"UART0": 0x4003_4000, "UART1": 0x4003_8000},
        UartLayout(0x18, 0x00, 0x00, byte_waiting=0x80, idle=0x90),
        _RP2040_SIGNALS,
    ),
    "mps2": Peripherals({"UART0": 0x4000_4000}, UartLayout(4, 0, 0, byte_waiting=2, idle=0)),
}

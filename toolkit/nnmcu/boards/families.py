"""The chip families that have a HAL in firmware/hal, and the settings that each HAL accepts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """Chips whose clock and UART one file of firmware/hal can drive."""

    hal: str
    cores: tuple[str, ...]
    uarts: tuple[str, ...]
    clocks_mhz: Sequence[int]
    ports: tuple[str, ...] = ()  # what a pin's name starts with; none if the pins are fixed
    pins_per_port: int = 16
    id_register: int = 0  # where a debugger reads the chip's ID
    timer: str = "cortex"  # a file of firmware/timer
    boot_block_bytes: int = 0  # what the boot ROM expects ahead of the vector table

    def pin_number(self, name: str) -> int | None:
        """Pins are counted through the ports: PB3 is 19."""
        for index, port in enumerate(self.ports):
            match = re.fullmatch(re.escape(port) + "([0-9]{1,2})", name)
            if match and int(match[1]) < self.pins_per_port:
                return index * self.pins_per_port + int(match[1])
        return None


NO_FAMILY = Family("none", (), (), ())  # for an image that only the emulators run

_PORTS = ("PA", "PB", "PC", "PD", "PE", "PF", "PG")
_USARTS = ("USART1", "USART2", "USART3")

FAMILIES = {
    "stm32f1": Family(
        "stm32f1", ("cortex-m3",), _USARTS, range(16, 65, 4), _PORTS[:2], id_register=0xE004_2000
    ),
    "stm32f4": Family(
        "stm32f4", ("cortex-m4",), _USARTS, range(50, 181), _PORTS, id_register=0xE004_2000
    ),
    "stm32g0": Family(
        "stm32g0",
        ("cortex-m0plus",),
        _USARTS,
        range(48, 65, 4),
        _PORTS[:4],
        id_register=0x4001_5800,
    ),
    "stm32h7": Family(
        "stm32h7", ("cortex-m7",), _USARTS, range(100, 481, 2), _PORTS, id_register=0x5C00_1000
    ),
    "stm32l4": Family(
        "stm32l4",
        ("cortex-m4",),
        (*_USARTS, "LPUART1"),
        range(32, 121, 2),
        _PORTS,
        id_register=0xE004_2000,
    ),
    "stm32u5": Family(
        "stm32u5", ("cortex-m33",), _USARTS, range(64, 161, 2), _PORTS, id_register=0xE004_4000
    ),
    "nrf51": Family("nrf", ("cortex-m0",), ("UART0",), (16,), ("P0.",), 32, timer="nrf51"),
    "nrf52": Family("nrf", ("cortex-m4",), ("UART0",), (64,), ("P0.", "P1."), 32),
    "rp2040": Family(
        "rp2040",
        ("cortex-m0plus",),
        ("UART0", "UART1"),
        range(63, 134),
        ("GP",),
        30,
        boot_block_bytes=256,
    ),
    "mps2": Family(
        "mps2",
        ("cortex-m0", "cortex-m0plus", "cortex-m3", "cortex-m4", "cortex-m7"),
        ("UART0",),
        (25,),
    ),
    "mps3": Family("mps2", ("cortex-m55", "cortex-m85"), ("UART0",), (32,)),
}

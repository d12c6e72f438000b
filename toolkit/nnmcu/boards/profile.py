"""The schema of a board's TOML file. docs/boards.md explains each key."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from nnmcu.boards.cores import CORES, Core
from nnmcu.boards.families import FAMILIES, Family
from nnmcu.choices import FlashMethod
from nnmcu.errors import BadInput
from nnmcu.machine import Machine
from nnmcu.settings import suggest

KIB = 1024
RUNNER_FLASH_BYTES = 6 * KIB
RUNNER_RAM_BYTES = 768
LEAST_STACK_BYTES = KIB
_MEMORY_END = 0x4000_0000  # where Arm's memory map puts the peripherals


def _check_range(key: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise BadInput(f"{key} is {value}, and must be from {least} to {most}")


def _check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise BadInput(f"{key} cannot be {value!r}", suggest(value, choices))


@dataclass(frozen=True)
class Memory:
    origin: int
    kib: int

    @property
    def end(self) -> int:
        return self.origin + self.kib * KIB

    def check(self, key: str) -> None:
        _check_range(f"{key}.kib", self.kib, 4, 64 * KIB)
        if self.origin % KIB or not 0 <= self.origin <= self.end <= _MEMORY_END:
            raise BadInput(f"{key} must start on a multiple of 1024, and end by {_MEMORY_END:#x}")


@dataclass(frozen=True)
class Flash(Memory):
    wait_states: int = 0  # the cycles that a line costs when no cache holds it
    line_bytes: Literal[4, 8, 16, 32] = 8
    instruction_cache_bytes: int = 0
    data_cache_bytes: int = 0

    def __post_init__(self) -> None:
        _check_range("flash.wait_states", self.wait_states, 0, 1000)
        _check_range("flash.instruction_cache_bytes", self.instruction_cache_bytes, 0, KIB * KIB)
        _check_range("flash.data_cache_bytes", self.data_cache_bytes, 0, KIB * KIB)


@dataclass(frozen=True)
class Uart:
    peripheral: str
    tx: str = ""
    rx: str = ""
    function: int = 0  # the pins' alternate function
    baud: int = 115200
    wiring: str = "a 3.3 V serial adapter"  # what the user connects, for messages

    def __post_init__(self) -> None:
        _check_range("uart.function", self.function, 0, 15)
        _check_range("uart.baud", self.baud, 38_400, 1_000_000)


@dataclass(frozen=True)
class Bootloader:
    """The STM32 ROM bootloader."""

    chip_id: int
    page_kib: tuple[int, ...]  # the erase units from the first; the last one repeats
    pins: str  # where it listens
    entry: str = "hold BOOT0 high and press reset"

    def __post_init__(self) -> None:
        _check_range("bootloader.chip_id", self.chip_id, 0, 0xFFFF)
        _check_range("the least of bootloader.page_kib", min(self.page_kib, default=0), 1, KIB)


@dataclass(frozen=True)
class Drive:
    """A USB drive that programs the files copied to it."""

    labels: tuple[str, ...]
    file_type: Literal["bin", "hex", "uf2"] = "bin"
    uf2_family: int = 0
    entry: str = "plug in the board's USB cable"

    def __post_init__(self) -> None:
        _check_range("drive.uf2_family", self.uf2_family, 0, 0xFFFF_FFFF)
        if not (self.labels and all(self.labels)):
            raise BadInput("drive.labels needs at least one label, and no empty one")


@dataclass(frozen=True)
class Board:
    name: str
    format: Literal[1]
    description: str
    family: str
    core: str
    clock_mhz: int
    flash: Flash
    ram: Memory
    uart: Uart
    flash_with: FlashMethod = "none"
    bootloader: Bootloader | None = None
    drive: Drive | None = None
    swd_target: str = ""  # pyOCD's name for the chip
    verified: str = "nothing"  # what the firmware for this board has been checked against

    def __post_init__(self) -> None:
        _check_choice("family", self.family, FAMILIES)
        _check_choice("core", self.core, self.chip.cores)
        _check_choice("uart.peripheral", self.uart.peripheral, self.chip.uarts)
        self.flash.check("flash")
        self.ram.check("ram")
        if self.flash.origin < self.ram.end and self.ram.origin < self.flash.end:
            raise BadInput("flash and ram overlap")
        if self.clock_mhz not in self.chip.clocks_mhz:
            nearest = min(self.chip.clocks_mhz, key=lambda mhz: abs(mhz - self.clock_mhz))
            raise BadInput(
                f"clock_mhz is {self.clock_mhz}, which the {self.family} firmware cannot set up",
                f"the nearest that it can is {nearest}",
            )
        for key, pin in (("uart.tx", self.uart.tx), ("uart.rx", self.uart.rx)):
            if self.chip.ports and self.chip.pin_number(pin) is None:
                example = f"pins are written like {self.chip.ports[0]}1"
                raise BadInput(f"{key} is {pin!r}, which is no pin of {self.family}", example)
        if self.flash_with not in self.flash_methods:
            raise BadInput(
                f"flash_with is {self.flash_with!r}, which the profile does not describe",
                "add the [bootloader] table, the [drive] table or the swd_target key",
            )

    @property
    def chip(self) -> Family:
        return FAMILIES[self.family]

    @property
    def cpu(self) -> Core:
        return CORES[self.core]

    @property
    def clock_hz(self) -> int:
        return self.clock_mhz * 1_000_000

    @property
    def flash_bytes(self) -> int:
        return self.flash.kib * KIB

    @property
    def ram_bytes(self) -> int:
        return self.ram.kib * KIB

    @property
    def pages(self) -> list[range]:
        """The bootloader's erase units, as offsets into the flash."""
        sizes = self.bootloader.page_kib if self.bootloader else ()
        pages: list[range] = []
        start = 0
        while sizes and start < self.flash_bytes:
            size = sizes[min(len(pages), len(sizes) - 1)] * KIB
            pages.append(range(start, min(start + size, self.flash_bytes)))
            start += size
        return pages

    @property
    def flash_methods(self) -> list[str]:
        described = {"bootloader": self.bootloader, "drive": self.drive, "swd": self.swd_target}
        return [method for method, settings in described.items() if settings] + ["none"]

    @property
    def machine(self) -> Machine:
        """What is left for a model beside the runner and the stack."""
        return Machine(
            instruction_set=self.cpu.instruction_set,
            has_fpu=bool(self.cpu.fpu),
            ram_bytes=self.ram_bytes - RUNNER_RAM_BYTES - LEAST_STACK_BYTES,
            flash_bytes=self.flash_bytes - RUNNER_FLASH_BYTES,
            flash_wait_cycles_per_byte=self.flash.wait_states / self.flash.line_bytes,
            data_cache_bytes=self.flash.data_cache_bytes,
        )

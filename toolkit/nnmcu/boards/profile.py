"""The schema of a board's TOML file. docs/boards.md explains each key."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Literal

from nnmcu.boards.cores import CORES, Core
from nnmcu.boards.families import FAMILIES, NO_FAMILY, Family
from nnmcu.choices import FlashMethod
from nnmcu.errors import BadInput
from nnmcu.machine import Machine
from nnmcu.settings import suggest

KIB = 1024
RUNNER_FLASH_BYTES = 6 * KIB
RUNNER_RAM_BYTES = 768
LEAST_STACK_BYTES = KIB
USE_A_RUNNER = (
    "run `nnmcu generate` with the same model and options and --runner arduino, pico, zephyr, cube"
    " or plain, and flash that with the board's own tools"
)
_MEMORY_END = 0x4000_0000  # where Arm's memory map puts the peripherals
_NOT_GIVEN = -1
# Where the memories lie in an image that only the emulators run. QEMU has RAM at all of these.
_EMULATED_ORIGINS = {"flash": 0x6000_0000, "ram": 0x7000_0000, "dtcm": 0x7800_0000}


def _check_range(key: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise BadInput(f"{key} is {value}, and must be from {least} to {most}")


def _check_choice(key: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise BadInput(f"{key} cannot be {value!r}", suggest(value, choices))


@dataclass(frozen=True)
class Memory:
    """One unbroken region of addresses."""

    kib: int
    origin: int = _NOT_GIVEN
    wait_states: int = 0  # the cycles that a line costs when no cache holds it

    @property
    def nbytes(self) -> int:
        return self.kib * KIB

    @property
    def end(self) -> int:
        return self.origin + self.nbytes

    def check(self, key: str) -> None:
        _check_range(f"{key}.kib", self.kib, 4, 128 * KIB)
        _check_range(f"{key}.wait_states", self.wait_states, 0, 1000)

    def check_origin(self, key: str) -> None:
        if self.origin == _NOT_GIVEN:
            raise BadInput(f"the key '{key}.origin' is missing")
        if self.origin % KIB or not 0 <= self.origin <= self.end <= _MEMORY_END:
            raise BadInput(f"{key} must start on a multiple of 1024, and end by {_MEMORY_END:#x}")


@dataclass(frozen=True)
class Flash(Memory):
    """The memory of code and weights, and the caches before it.

    A core's own data cache, as on Cortex-M7, also serves a RAM that has wait states.
    """

    line_bytes: Literal[4, 8, 16, 32] = 8
    instruction_cache_bytes: int = 0
    data_cache_bytes: int = 0
    unified_cache: bool = False  # the two sizes are those of one cache, which holds both

    def __post_init__(self) -> None:
        _check_range("flash.instruction_cache_bytes", self.instruction_cache_bytes, 0, KIB * KIB)
        _check_range("flash.data_cache_bytes", self.data_cache_bytes, 0, KIB * KIB)


def _qemu_has(memory: Memory) -> bool:
    flash, sram = range(0x2800_0000, 0x2880_0000), range(0x2100_0000, 0x2140_0000)
    region = flash if isinstance(memory, Flash) else sram
    return memory.origin in region and memory.end <= region.stop


@dataclass(frozen=True)
class Uart:
    """The data port. All but the baud rate concerns only nnmcu's own image."""

    peripheral: str = ""
    tx: str = ""
    rx: str = ""
    function: int = 0  # the pins' alternate function
    baud: int | None = None
    wiring: str = "a 3.3 V serial adapter"  # what the user connects, for messages

    def __post_init__(self) -> None:
        _check_range("uart.function", self.function, 0, 15)
        if self.baud is not None:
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
    """A core and its memories, which is all that generating and emulating need.

    With a `family` that nnmcu has drivers for and a `uart`, nnmcu also builds an image that boots
    on the board. Without them the memories' origins are the emulators' own.
    """

    name: str
    format: Literal[1]
    core: str
    clock_mhz: int
    flash: Flash
    ram: Memory
    description: str = ""
    fpu: bool | None = None  # by default, it has one if its core can
    dtcm: Memory | None = None  # where the arena and the state go if they fit
    family: str = ""
    uart: Uart = Uart()
    flash_with: FlashMethod = "none"
    bootloader: Bootloader | None = None
    drive: Drive | None = None
    swd_target: str = ""  # pyOCD's name for the chip
    verified: str = "nothing"  # what the firmware for this board has been checked against

    def __post_init__(self) -> None:
        if self.core not in CORES:
            raise BadInput(f"core cannot be {self.core!r}", f"choose from {', '.join(CORES)}")
        if self.fpu and not CORES[self.core].fpu:
            raise BadInput(f"a {self.core} has no FPU")
        _check_range("clock_mhz", self.clock_mhz, 1, 2000)
        for key, memory in self.memories.items():
            memory.check(key)
        if self.has_drivers:
            self._check_image()
        else:
            for key, memory in self.memories.items():
                object.__setattr__(self, key, replace(memory, origin=_EMULATED_ORIGINS[key]))

    def _check_image(self) -> None:
        """Whether an image for these settings could boot."""
        chip = self.chip
        _check_choice("core", self.core, chip.cores)
        _check_choice("uart.peripheral", self.uart.peripheral, chip.uarts)
        for key, memory in self.memories.items():
            memory.check_origin(key)
        for (key, memory), (other_key, other) in combinations(self.memories.items(), 2):
            if memory.origin < other.end and other.origin < memory.end:
                raise BadInput(f"{key} and {other_key} overlap")
        if self.cpu.needs_qemu and not all(map(_qemu_has, self.memories.values())):
            raise BadInput(
                "QEMU's mps3-an547 has flash up to 8 MiB at 0x28000000 and RAM up to 4 MiB at"
                " 0x21000000, and the profile has other memory",
                "leave out `family`, and any sizes can be emulated",
            )
        if self.clock_mhz not in chip.clocks_mhz:
            nearest = min(chip.clocks_mhz, key=lambda mhz: abs(mhz - self.clock_mhz))
            raise BadInput(
                f"clock_mhz is {self.clock_mhz}, which the {self.family} firmware cannot set up",
                f"the nearest that it can is {nearest}",
            )
        for key, pin in (("uart.tx", self.uart.tx), ("uart.rx", self.uart.rx)):
            if chip.ports and chip.pin_number(pin) is None:
                example = f"pins are written like {chip.ports[0]}1"
                raise BadInput(f"{key} is {pin!r}, which is no pin of {self.family}", example)
        if self.flash_with not in self.flash_methods:
            raise BadInput(
                f"flash_with is {self.flash_with!r}, which the profile does not describe",
                "add the [bootloader] table, the [drive] table or the swd_target key",
            )

    def require_drivers(self) -> None:
        """Refuse a board on which nnmcu's own image could not boot."""
        if not self.has_drivers:
            raise BadInput(self.why_no_image, USE_A_RUNNER)

    @property
    def why_no_image(self) -> str:
        """For a board without drivers."""
        reason = "it names no chip family"
        if self.family in FAMILIES:
            reason = "its profile has no uart.peripheral"
        elif self.family:
            known = ", ".join(FAMILIES)
            reason = f"nnmcu has no drivers for the family {self.family!r}, only for {known}"
        return f"nnmcu cannot build or flash a whole image for {self.name}: {reason}"

    @property
    def notes(self) -> tuple[str, ...]:
        """What has been assumed of a bare core."""
        if self.name != self.core:
            return ()
        return (
            f"{self.name} stands for a chip with {self.ram.kib:,} KiB of RAM, "
            f"{self.flash.kib:,} KiB of flash, {self.clock_mhz} MHz,"
            f" {'an' if self.cpu.fpu else 'no'} FPU and no wait states. --ram-kib, --flash-kib,"
            " --clock-mhz and --no-fpu describe yours.",
        )

    @property
    def has_drivers(self) -> bool:
        """Whether nnmcu can set up the board's clock and UART, and so build its whole image."""
        return self.family in FAMILIES and bool(self.uart.peripheral)

    @property
    def chip(self) -> Family:
        return FAMILIES[self.family] if self.has_drivers else NO_FAMILY

    @property
    def cpu(self) -> Core:
        return replace(CORES[self.core], fpu="") if self.fpu is False else CORES[self.core]

    @property
    def memories(self) -> dict[str, Memory]:
        """By the names of their tables."""
        return {key: getattr(self, key) for key in _EMULATED_ORIGINS if getattr(self, key)}

    @property
    def rams(self) -> list[Memory]:
        return [self.ram, self.dtcm] if self.dtcm else [self.ram]

    @property
    def baud(self) -> int:
        return self.uart.baud or 115_200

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
        if not self.has_drivers:
            return ["none"]
        described = {"bootloader": self.bootloader, "drive": self.drive, "swd": self.swd_target}
        return [method for method, settings in described.items() if settings] + ["none"]

    @property
    def machine(self) -> Machine:
        """What is left for a model beside the runner and the stack."""
        return Machine(
            core=self.core,
            has_fpu=bool(self.cpu.fpu),
            ram_bytes=self.ram_bytes - RUNNER_RAM_BYTES - LEAST_STACK_BYTES,
            flash_bytes=self.flash_bytes - RUNNER_FLASH_BYTES,
            flash_wait_cycles_per_byte=self.flash.wait_states / self.flash.line_bytes,
            data_cache_bytes=self.flash.data_cache_bytes,
        )

"""Each profile's image boots on the virtual chip, whose registers are then read back as the
reference manuals define them."""

import contextlib
import dataclasses
import re
import subprocess

import numpy as np
import pytest

from nnmcu import api
from nnmcu.boards import all_boards, load_board
from nnmcu.targets.connect import connect
from nnmcu.targets.virtual import VirtualBoard
from nnmcu.targets.virtual.peripherals import PERIPHERALS
from nnmcu.toolchain import build
from support.command import KEYWORDS
from support.libraries import EACH, library, samples

# Division, floats and initialised data, so that the start-up code and libgcc have work to do.
MODEL = library(
    {"mix": f"{EACH} y[i] = x[i] * half / divisor;"}, 8, "float half = 0.5f; int divisor = 3;"
)
STM32_BOARDS = [board for board in all_boards() if board.bootloader]


def boards(selection):
    return pytest.mark.parametrize("board", selection, ids=lambda board: board.name)


@dataclasses.dataclass
class Booted:
    clock_hz: int
    registers: dict

    def field(self, address, low, width=1):
        return self.registers[address] >> low & (1 << width) - 1

    def divider(self, address, low, width):
        """AHB and APB prescalers: the top bit turns them on."""
        value, on = self.field(address, low, width), 1 << width - 1
        return 2 << value - on if value & on else 1


def boot(board, change_chip=lambda chip: None):
    image, x = build(MODEL, board), samples(2)
    virtual = VirtualBoard(board, firmware=image.binary)
    change_chip(virtual.chip)
    with virtual, contextlib.closing(connect(image, virtual.port, "none")) as target:
        np.testing.assert_array_equal(target.run([x])[0], np.trunc(x / 6))
        return Booted(target.greeting.clock_hz, virtual.chip.registers)


def f1_clocks(chip):
    cfgr = 0x40021004
    pll = 4 * (chip.field(cfgr, 18, 4) + 2)
    core = {0: 8, 2: pll}[chip.field(cfgr, 0, 2)] / chip.divider(cfgr, 4, 4)
    assert core / chip.divider(cfgr, 8, 3) <= 36
    return core, core / chip.divider(cfgr, 8, 3), core / chip.divider(cfgr, 11, 3)


def f4_clocks(chip):
    cfgr, pll = 0x40023808, 0x40023804
    vco = 16 / chip.field(pll, 0, 6) * chip.field(pll, 6, 9)
    assert 192 <= vco <= 432 and vco / chip.field(pll, 24, 4) <= 48
    assert 192 <= chip.field(pll, 6, 9) <= 432  # the F401's limits on PLLN
    core = {0: 16, 2: vco / (2 * chip.field(pll, 16, 2) + 2)}[chip.field(cfgr, 0, 2)]
    assert chip.field(0x40007000, 16, 2) == (3 if core > 168 else 0)
    return core, core / chip.divider(cfgr, 10, 3), core / chip.divider(cfgr, 13, 3)


def g0_clocks(chip):
    cfgr, pll = 0x40021008, 0x4002100C
    vco = 16 / (chip.field(pll, 4, 3) + 1) * chip.field(pll, 8, 7)
    assert 96 <= vco <= 344 and chip.field(pll, 0, 2) == 2 and chip.field(pll, 28)
    core = {0: 16, 2: vco / (chip.field(pll, 29, 3) + 1)}[chip.field(cfgr, 0, 3)]
    return core, *[core / chip.divider(cfgr, 12, 3)] * 2


def l4_clocks(chip):
    cfgr, pll = 0x40021008, 0x4002100C
    vco = 16 / (chip.field(pll, 4, 4) + 1) * chip.field(pll, 8, 7)
    assert 64 <= vco <= 344 and chip.field(pll, 0, 2) == 2 and chip.field(pll, 24)
    source = {1: 16, 3: vco / (2 * chip.field(pll, 25, 2) + 2)}[chip.field(cfgr, 0, 2)]
    core = source / chip.divider(cfgr, 4, 4)
    return core, core / chip.divider(cfgr, 8, 3), core / chip.divider(cfgr, 11, 3)


def h7_clocks(chip):
    dividers, d1, d2 = 0x58024430, 0x58024418, 0x5802441C
    vco = 64 / chip.field(0x58024428, 4, 6) * (chip.field(dividers, 0, 9) + 1)
    assert 192 <= vco <= 960 and chip.field(0x5802442C, 16)
    core = {0: 64, 3: vco / (chip.field(dividers, 9, 7) + 1)}[chip.field(0x58024410, 0, 3)]
    bus = core / chip.divider(d1, 0, 4)
    assert bus <= 240 and (core <= 400 or chip.field(0x5800042C, 0))
    return core, bus / chip.divider(d2, 4, 3), bus / chip.divider(d2, 8, 3)


def u5_clocks(chip):
    pll, dividers, cfgr2 = 0x46020C28, 0x46020C34, 0x46020C20
    vco = 16 / (chip.field(pll, 8, 4) + 1) * (chip.field(dividers, 0, 9) + 1)
    assert 128 <= vco <= 544 and chip.field(pll, 0, 2) == 2 and chip.field(0x4602080C, 16, 3) == 7
    core = {1: 16, 3: vco / (chip.field(dividers, 24, 7) + 1)}[chip.field(0x46020C1C, 0, 2)]
    return core, core / chip.divider(cfgr2, 4, 3), core / chip.divider(cfgr2, 8, 3)


# The clocks in MHz (core, APB1, APB2); FLASH_ACR; GPIOA; the GPIO and APB1 clock enables.
STM32 = {
    "stm32f1": (f1_clocks, 0x40022000, None, None, 0x4002101C),
    "stm32f4": (f4_clocks, 0x40023C00, 0x40020000, 0x40023830, 0x40023840),
    "stm32g0": (g0_clocks, 0x40022000, 0x50000000, 0x40021034, 0x4002103C),
    "stm32l4": (l4_clocks, 0x40022000, 0x48000000, 0x4002104C, 0x40021058),
    "stm32h7": (h7_clocks, 0x52002000, 0x58020000, 0x580244E0, 0x580244E8),
    "stm32u5": (u5_clocks, 0x40022000, 0x42020000, 0x46020C8C, 0x46020C9C),
}


def check_stm32_clock_and_baud(board, chip):
    core, apb1, apb2 = STM32[board.family][0](chip)
    assert core * 1e6 == chip.clock_hz
    name, is_old = board.uart.peripheral, board.family in ("stm32f1", "stm32f4")
    divisor = chip.registers[PERIPHERALS[board.family].uart_addresses[name] + (8 if is_old else 12)]
    hz = 1e6 * {"USART1": apb2, "LPUART1": 256 * apb1}.get(name, apb1)
    assert hz / divisor == pytest.approx(board.baud, rel=0.01)


@boards(STM32_BOARDS)
def test_an_stm32_reaches_full_speed_with_its_uart_on_its_pins(board):
    chip = boot(board)
    assert chip.clock_hz == board.clock_hz
    check_stm32_clock_and_baud(board, chip)
    _, flash_acr, gpio, gpio_clocks, apb1_clocks = STM32[board.family]
    assert chip.field(flash_acr, 0, 3) == (
        4 if board.family == "stm32h7" else board.flash.wait_states
    )
    if board.uart.peripheral in ("USART2", "USART3"):
        assert chip.field(apb1_clocks, 15 + int(board.uart.peripheral[-1]))
    for name in (board.uart.tx, board.uart.rx) if gpio else ():
        port, pin = ord(name[1]) - ord("A"), int(name[2:])
        base = gpio + 0x400 * port
        assert chip.field(gpio_clocks, port) and chip.field(base, 2 * pin, 2) == 2
        assert chip.field(base + 0x20 + pin // 8 * 4, pin % 8 * 4, 4) == board.uart.function


@boards({board.family: board for board in STM32_BOARDS}.values())
def test_an_stm32_whose_pll_never_locks_reports_its_oscillator(board):
    def break_pll(chip):
        chip.signals = [signal for signal in chip.signals if signal.bits != 1 << 25]

    chip = boot(board, break_pll)
    assert chip.clock_hz == {"stm32f1": 8e6, "stm32h7": 64e6}.get(board.family, 16e6)
    check_stm32_clock_and_baud(board, chip)


def test_an_h743_of_revision_y_stays_at_400_mhz():
    board = load_board("nucleo_h743zi")
    chip = boot(board, lambda chip: chip.readers.update({0x5C001000: lambda: 0x10036450}))
    assert chip.clock_hz == 400e6
    check_stm32_clock_and_baud(board, chip)


def test_an_h743_chooses_its_supply_before_it_writes_to_ram():
    board, written = load_board("nucleo_h743zi"), []

    def watch_the_supply(chip):
        def is_ready():
            assert chip.registers[0x5802480C] == 2
            written.append(any(any(chip.engine.mem_read(m.origin, m.nbytes)) for m in board.rams))
            return 1 << 13

        chip.readers[0x58024804] = is_ready

    boot(board, watch_the_supply)
    assert written == [False, True]


@pytest.mark.parametrize("choice", [0x5A, 0x00])
def test_an_nrf52_keeps_its_debug_port_as_the_user_chose(choice):
    chip = boot(load_board("nrf52840_dk"), lambda c: c.readers.update({0x10001208: lambda: choice}))
    assert dict(chip.registers)[0x40000558] == choice


def test_the_pico_sets_up_its_flash_clock_and_uart():
    chip = boot(load_board("pico"), lambda chip: chip.readers.update({0x18000060: lambda: 2}))
    assert chip.registers[0x180000F4] == 0xA0002022  # continuous quad reads
    vco = 12e6 / chip.field(0x40028000, 0, 6) * chip.registers[0x40028008]
    assert 750e6 <= vco <= 1600e6
    assert (
        vco / chip.field(0x4002800C, 16, 3) / chip.field(0x4002800C, 12, 3)
        == chip.clock_hz
        == 125e6
    )
    divisor = chip.registers[0x40034024] + chip.registers[0x40034028] / 64
    assert chip.clock_hz / 16 / divisor == pytest.approx(115200, rel=0.01)
    assert chip.registers[0x40014004] == chip.registers[0x4001400C] == 2


def test_the_picos_boot_block_has_the_crc_that_its_rom_checks():
    image, crc = build(MODEL, load_board("pico")), 0xFFFFFFFF
    for byte in image.binary[:252]:
        crc ^= byte << 24
        for _ in range(8):
            crc = crc << 1 ^ (0x104C11DB7 if crc >> 31 else 0)
    assert image.binary[252:256] == crc.to_bytes(4, "little")
    assert image.binary[:256] in image.elf


@pytest.mark.parametrize(("name", "pins"), [("microbit", [24, 25]), ("nrf52840_dk", [6, 8])])
def test_an_nrf_sets_up_its_uart(name, pins):
    chip = boot(load_board(name))
    assert [chip.registers[0x4000250C], chip.registers[0x40002514]] == pins
    assert chip.registers[0x40002524] == 0x01D7E000


@boards([board for board in all_boards() if board.family == "mps2"])
def test_an_mps2_sets_up_its_uart(board):
    chip = boot(board)
    assert chip.clock_hz / chip.registers[0x40004010] == pytest.approx(115200, rel=0.01)


@boards([board for board in all_boards() if not board.cpu.needs_qemu])
def test_an_image_holds_only_instructions_of_its_core(board, tmp_path):
    assert foreign_instructions(build(MODEL, board), tmp_path) == set()


@pytest.mark.parametrize("name", ["pico", "mps2_an385", "mps2_an500"])
def test_generated_kernels_hold_only_instructions_of_their_core(name, tmp_path):
    image = api.compile(api.load(KEYWORDS / "model.tflite"), name).firmware()
    assert foreign_instructions(image, tmp_path) == set()


def test_foreign_instructions_are_noticed(tmp_path):
    image = build(MODEL, load_board("mps2_an386"))
    for core in ("microbit", "mps2_an385"):
        assert foreign_instructions(dataclasses.replace(image, board=load_board(core)), tmp_path)


def foreign_instructions(image, folder):
    path = folder / "image.elf"
    path.write_bytes(image.elf)
    listing = subprocess.check_output(["arm-none-eabi-objdump", "-d", path], text=True)
    code = re.findall(r"^ *\w+:\t\w{4}( \w{4})? +\t([a-z]\S*)", listing, re.MULTILINE)
    assert len(code) > 300
    dsp = "v|sm[lu][as]d|smla[btw]|smul[btw]|smm|[su]xta|[su]xtb16|pkh|sel"
    dsp += "|[suq]h?(add|sub)(8|16)|qd?add"
    core = image.board.core.removesuffix("plus")
    lacking = {"cortex-m0": "it|cbn?z", "cortex-m3": dsp}.get(core, r"v.*\.f64")
    found = {name for _, name in code if re.match(lacking, name)}
    if core == "cortex-m0":
        found |= {name for wide, name in code if wide} - {"bl", "dmb", "dsb", "isb", "mrs", "msr"}
    return found

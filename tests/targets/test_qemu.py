"""The same images on QEMU's machines, whose cores and UARTs owe nothing to this project."""

import contextlib

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.targets import RunFailed
from nnmcu.targets.connect import connect
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.libraries import EACH, TRIGGER, failing, library, samples
from support.qemu import M0_BOARD, M4_BOARD, MACHINES, qemu, run_in_qemu

LAYERS = {
    "sum": "*(int32_t *)state += x[0];",
    "scale": f"{EACH} y[i] = x[i] * 0.37f + *(int32_t *)state;",
}


@pytest.mark.parametrize("name", MACHINES)
def test_qemu_gives_the_emulators_outputs_over_a_pty(name, tmp_path):
    image, x = build(library(LAYERS, 100, stateful=True), load_board(name)), samples(3, 100)
    emulator, path = Emulator(image), tmp_path / "image.elf"
    path.write_bytes(image.elf)
    with qemu(path, name) as port, contextlib.closing(connect(image, port)) as target:
        np.testing.assert_array_equal(target.run([x])[0], emulator.run([x])[0])
        assert target.arena_at([x[0]], 2) == emulator.arena_at([x[0]], 2)
        assert target.profile([x[0]]).stack_bytes == emulator.profile([x[0]]).stack_bytes
        assert not target.greeting.counts_cycles
        # QEMU's F405 has no clock controller, so its PLL never locks.
        assert target.greeting.clock_hz == (16e6 if name == "stm32f405" else image.board.clock_hz)


UNALIGNED = (
    '__asm__ volatile("mov r1, %0; ldm r1!, {r2, r3}" : : "r"((char *)y + 1) : "r1", "r2", "r3");'
)


@pytest.mark.parametrize(
    ("name", "statement", "cause"),
    [
        (M0_BOARD, UNALIGNED, "a hard fault"),
        (M4_BOARD, UNALIGNED, "an unaligned access"),
        (M0_BOARD, "y[0] = dive(0);", "a stack overflow"),
        (M4_BOARD, "y[0] = dive(0);", "a stack overflow"),
        (
            M4_BOARD,
            "volatile float f = x[1]; f *= f; *(volatile float *)0x30000000 = f;",
            "0x30000000",
        ),
    ],
)
def test_the_fault_handler_reports_the_layer(name, statement, cause):
    x = np.full((1, 8), TRIGGER, np.int8)
    with pytest.raises(RunFailed, match=rf"{cause}.* in layer 1 \(culprit\)"):
        run_in_qemu(failing(statement), name, [x])

"""QEMU as the emulator of the cores that Unicorn lacks."""

import _thread
import contextlib
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from nnmcu.boards import load_board
from nnmcu.targets import RunFailed, RunInterrupted, emulator
from nnmcu.targets.emulator import Emulator
from nnmcu.targets.qemu import MissingEmulator, QemuCore
from nnmcu.toolchain import build
from support.command import ROOT
from support.libraries import (
    TRIGGER,
    affine,
    failing,
    library,
    running_sum,
    running_sum_of,
    samples,
)

BOARD = load_board("mps3_an547")


def emulate(model, **options):
    return contextlib.closing(Emulator(build(model, BOARD), **options))


def qemu_processes():
    return {child for child in psutil.Process().children() if "qemu" in child.name()}


def test_processes_keep_the_samples_in_order_and_end_with_the_emulator():
    x, before = samples(200, size=20_000), qemu_processes()
    with emulate(affine(20_000), threads=2) as target:
        np.testing.assert_array_equal(target.run([x])[0], 3 * x.astype(np.int32) + 1, strict=True)
        assert len(qemu_processes() - before) == 2
    assert qemu_processes() <= before


def test_a_stream_goes_on_across_calls_and_inspection():
    x = samples(10)
    with emulate(running_sum()) as target:
        first = target.run([x[:4]])[0]
        assert target.profile([x[0]]).cycles > 0
        arena = np.frombuffer(target.arena_at([x[4]], 2), np.int32, 8)
        rest = target.run([x[4:]])[0]
    np.testing.assert_array_equal(np.vstack([first, rest]), running_sum_of(x))
    np.testing.assert_array_equal(arena, rest[0])


def test_the_stack_peak_is_measured():
    deep = library({"deep": "volatile int pad[200]; pad[0] = x[0]; y[0] = pad[0];"})
    with emulate(deep) as target:
        assert 800 < target.profile([samples(1)[0]]).stack_bytes < 860


HELIUM_SUM = r"""
    register int32_t sum __asm__("r2") = 0;
    const int8_t *at = x;
    __asm__ volatile(
        "dlstp.8 lr, %2\n 1: vldrb.8 q0, [%1], #16\n vaddva.s8 %0, q0\n letp lr, 1b"
        : "+r"(sum), "+r"(at) : "r"(SIZE) : "lr", "q0", "memory");
    y[0] = sum;
"""


def test_helium_runs_and_its_blocks_are_traced():
    x = samples(2, size=100)
    with emulate(library({"idle": "", "sum": HELIUM_SUM}, size=100)) as target:
        np.testing.assert_array_equal(target.run([x])[0][:, 0], x.sum(axis=1))
        trace = target.trace_blocks([x[0]])
    assert [layer for layer, _ in trace.visits] == [-1, 0, 1, 2]
    passes = [block for n in trace.visits[2][1] if (block := trace.blocks[n]).instructions == 3]
    assert 5 <= len(passes) <= 7  # of seven, the first and the last may be other blocks
    assert [block.registers[14] for block in passes[:3]] == [100, 84, 68]  # the values left


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("y[0] = dive(0);", "a stack overflow in layer 1"),
        ("for (;;);", "an endless loop"),
        ("__builtin_trap();", "an undefined instruction in layer 1"),
        ("((volatile int32_t *)y)[10] = 0;", r"no memory \(address 0x21400000\) in layer 1"),
        ("*(volatile int *)0x28000000 = 0;", r"\(address 0x28000000\) in layer 1"),
    ],
)
def test_a_fault_is_explained_and_keeps_earlier_results(monkeypatch, statement, cause):
    monkeypatch.setattr(emulator, "_GRACE_SECONDS", 0.5)
    x = samples(6)
    x[4, 0] = TRIGGER
    with emulate(failing(statement), threads=1) as target:
        with pytest.raises(RunFailed, match=cause) as failure:
            target.run([x])
        np.testing.assert_array_equal(failure.value.outputs[0], x[:4])
        np.testing.assert_array_equal(target.run([x[:4]])[0], x[:4])


def test_ctrl_c_ends_the_run_and_keeps_earlier_results():
    x = samples(3)
    x[2, 0] = TRIGGER
    with emulate(failing("for (;;);"), threads=1) as target:
        timer = threading.Timer(0.5, _thread.interrupt_main)
        with pytest.raises(RunInterrupted) as interruption:
            timer.start()
            target.run([x])
        np.testing.assert_array_equal(interruption.value.outputs[0], x[:2])
        np.testing.assert_array_equal(target.run([x[:2]])[0], x[:2])


def test_qemu_ends_when_its_parent_is_killed():
    program = (
        "from targets.test_qemu_core import *; core = QemuCore(build(affine(), BOARD));"
        " print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT / "tests", **pipes) as parent:
        parent.stdout.readline()
        (orphan,) = psutil.Process(parent.pid).children()
        parent.kill()
    with contextlib.suppress(psutil.NoSuchProcess):
        while orphan.status() != psutil.STATUS_ZOMBIE:
            psutil.wait_procs([orphan], 0.05)


def test_without_qemu_the_message_installs_it_and_other_boards_work(monkeypatch):
    monkeypatch.setattr("nnmcu.targets.qemu.QEMU", "no-such-qemu")
    with pytest.raises(MissingEmulator, match=r"install it with: .*(qemu|QEMU)"):
        QemuCore(build(affine(), BOARD))
    assert Emulator(build(affine(), load_board("stm32"))).run([samples(1)])[0].shape == (1, 8)

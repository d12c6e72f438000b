import _thread
import threading

import numpy as np
import pytest

from nnmcu.boards import load_board
from nnmcu.errors import BadInput, TargetError
from nnmcu.targets import RunFailed, emulator
from nnmcu.targets.emulator import Emulator
from nnmcu.toolchain import build
from support.libraries import (
    TRIGGER,
    affine,
    failing,
    library,
    running_sum,
    running_sum_of,
    samples,
)


def emulate(model, board="stm32", **options):
    return Emulator(build(model, load_board(board)), **options)


def triggering(count, index):
    x = samples(count)
    x[index, 0] = TRIGGER
    return x


@pytest.mark.parametrize("count", [0, 1, 500])
def test_threads_keep_the_samples_in_order(count):
    x, steps = samples(count), []
    (y,) = emulate(affine(), threads=3).run([x], steps.append)
    np.testing.assert_array_equal(y, 3 * x.astype(np.int32) + 1, strict=True)
    assert sum(steps) == count


def test_a_stream_goes_on_across_calls_and_inspection():
    target, x = emulate(running_sum()), samples(10)
    first = target.run([x[:4]])[0]
    target.profile([x[0]])
    target.arena_at([x[0]], 2)
    np.testing.assert_array_equal(np.vstack([first, target.run([x[4:]])[0]]), running_sum_of(x))
    target.reset()
    np.testing.assert_array_equal(target.run([x])[0], running_sum_of(x))


def test_the_arena_is_read_as_a_layer_starts():
    target, x = emulate(affine()), samples(1)[0]
    before, after = (np.frombuffer(target.arena_at([x], layer), np.int32, 8) for layer in (1, 2))
    assert before.tolist() == [3 * value for value in x.tolist()]
    assert (after - before).tolist() == [1] * 8
    assert target.arena_at([x // 2], 2) != target.arena_at([x], 2)
    with pytest.raises(BadInput, match="no layer 3"):
        target.arena_at([x], 3)


def test_every_run_starts_on_garbage():
    target = emulate(library({"peek": "y[0] = y[1]; y[1] = 0;"}), threads=1)
    assert target.run([samples(3)])[0][:, 0].all()


def test_the_stack_peak_is_measured():
    deep = library({"deep": "volatile int pad[200]; pad[0] = x[0]; y[0] = pad[0];"})
    assert 800 < emulate(deep).profile([samples(1)[0]]).stack_bytes < 860


@pytest.mark.parametrize("x", [samples(2).astype(np.float32), samples(2, size=7)])
def test_inputs_that_are_not_the_raw_tensor_are_refused(x):
    with pytest.raises(BadInput, match="takes 8 raw values of int8"):
        emulate(affine()).run([x])


@pytest.mark.parametrize(
    ("board", "statement", "cause"),
    [
        ("stm32", "y[0] = dive(0);", "a stack overflow"),
        ("stm32", "volatile char big[50000]; big[0] = 1;", "a stack overflow"),
        ("stm32", "for (;;);", "an endless loop"),
        ("stm32", '__asm__("wfi");', "an endless loop"),
        ("stm32", "__builtin_trap();", "an undefined instruction"),
        ("stm32", "((volatile int32_t *)y)[10] = 0;", r"a write to no memory \(address 0x200a0000"),
        ("stm32", "*(volatile int *)0x08000000 = 0;", "a write to flash"),
        ("stm32", "((void (*)(void))0x30000001)();", "a jump to where there is no code"),
        ("pico", '__asm__ volatile("ldr r2, [%0]" : : "l"(x + 1) : "r2");', "an unaligned access"),
    ],
)
def test_a_fault_names_its_layer_and_keeps_earlier_results(monkeypatch, board, statement, cause):
    monkeypatch.setattr(emulator, "_GRACE_SECONDS", 0.5)
    target, x = emulate(failing(statement), board, threads=1), triggering(6, 4)
    with pytest.raises(RunFailed, match=rf"{cause}.* in layer 1 \(culprit\)") as failure:
        target.run([x])
    np.testing.assert_array_equal(failure.value.outputs[0], x[:4])
    np.testing.assert_array_equal(target.run([x[:4]])[0], x[:4])


def test_profiling_an_endless_loop_ends(monkeypatch):
    monkeypatch.setattr(emulator, "_GRACE_SECONDS", 0.5)
    with pytest.raises(TargetError, match="an endless loop in layer 1"):
        emulate(failing("for (;;);")).profile([triggering(1, 0)[0]])


def test_ctrl_c_stops_every_thread(monkeypatch):
    monkeypatch.setattr(emulator, "_GRACE_SECONDS", 1000)
    target, threads = emulate(failing("for (;;);"), threads=2), threading.active_count()
    timer = threading.Timer(0.2, _thread.interrupt_main)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        target.run([np.full((4, 8), TRIGGER, np.int8)])
    timer.join()
    assert threading.active_count() == threads

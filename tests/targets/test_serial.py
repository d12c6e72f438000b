"""The whole serial flow, on the virtual board."""

import contextlib
import dataclasses
import errno
import os
import types

import numpy as np
import pytest
import serial
import unicorn

from nnmcu.boards import load_board, resize_board
from nnmcu.errors import BadInput, TargetError
from nnmcu.targets import RunFailed, RunInterrupted, greeting, remote
from nnmcu.targets.connect import connect, detect_board
from nnmcu.targets.emulator import Emulator
from nnmcu.targets.latency import measure_latency
from nnmcu.targets.port import Port
from nnmcu.targets.virtual import VirtualBoard
from nnmcu.toolchain import build
from support.libraries import (
    EACH,
    TRIGGER,
    affine,
    failing,
    library,
    running_sum,
    running_sum_of,
    samples,
)
from support.serial_line import DWT_CYCCNT, add_noise, add_timers

BOARD = load_board("nucleo_l476rg")


@contextlib.contextmanager
def running(model, board=BOARD, prepare=lambda virtual: None, **options):
    image = build(model, board)
    virtual = VirtualBoard(board, firmware=image.binary, **options)
    prepare(virtual)
    with virtual, contextlib.closing(connect(image, virtual.port, "none")) as target:
        yield virtual, target


@pytest.mark.parametrize("tcp_port", [None, 0], ids=["pty", "socket"])
def test_a_blank_board_is_flashed_and_equals_the_emulator(tcp_port):
    image, x = build(running_sum(300), BOARD), samples(6, 300)
    emulator = Emulator(image)
    with VirtualBoard(BOARD, tcp_port) as virtual:
        with contextlib.closing(connect(image, virtual.port)) as target:
            assert target.flashed
            for part in (x[:3], x[3:]):
                np.testing.assert_array_equal(target.run([part])[0], emulator.run([part])[0])
                assert target.arena_at([x[0]], 2) == emulator.arena_at([x[0]], 2)
                ours, estimate = target.profile([x[0]]), emulator.profile([x[0]])
                assert (ours.cycles, ours.measured) == (estimate.cycles, False)
                assert ours.stack_bytes == estimate.stack_bytes
        with contextlib.closing(connect(image, virtual.port)) as target:
            assert not target.flashed
            np.testing.assert_array_equal(target.run([x])[0], running_sum_of(x))


@pytest.mark.parametrize("seed", range(2))
def test_a_noisy_line_never_gives_a_wrong_tensor(seed):
    image, x = build(running_sum(100), BOARD), samples(20, 100)
    virtual = VirtualBoard(BOARD)
    events = add_noise(virtual.line, seed, one_in=1200)
    with virtual, contextlib.closing(connect(image, virtual.port)) as target:
        assert events and virtual.flash.startswith(image.binary)
        np.testing.assert_array_equal(target.run([x])[0], running_sum_of(x))
        assert measure_latency(target, [x[0]], repeats=2).min_cycles > 0
    assert set(events) == {"drop", "flip", "delay"}


def test_no_pair_of_bytes_in_a_tensor_resets_the_virtual_board():
    x = np.stack([np.arange(-128, 128), np.full(256, 0x7F)], axis=1).astype(np.int8).reshape(1, 512)
    with running(affine(512)) as (_, target):
        np.testing.assert_array_equal(target.run([x])[0], 3 * x.astype(np.int32) + 1)


def test_a_lost_reply_does_not_run_a_stateful_model_twice():
    x = samples(3)
    with running(running_sum()) as (virtual, target):
        send, replies = virtual.line.send, []
        virtual.line.send = lambda data: send(data) if data in replies else replies.append(data)
        np.testing.assert_array_equal(target.run([x])[0], running_sum_of(x))
        assert len(replies) >= 9


def spinning(turns):
    return f"for (volatile int n = 0; n < {turns}; n++) {{}}"


@pytest.mark.parametrize(
    ("name", "start"), [("mps2_an386", (1 << 32) - 700_000), ("microbit", 0), ("pico", 16_200_000)]
)
def test_measured_cycles_agree_with_the_estimate(name, start):
    """More layers than one run can time, on timers that wrap in mid-benchmark."""
    board, interrupts = load_board(name), []
    board = dataclasses.replace(board, flash=dataclasses.replace(board.flash, wait_states=0))
    model = library({f"layer {n}": spinning(100 + 5 * n) for n in range(70)})

    def prepare(virtual):
        interrupts.append(add_timers(virtual.chip, build(model, board), start))
        virtual.chip.readers[0x40008540] = virtual.chip.readers[0xE0001004]  # the nRF51's timer

    with running(model, board, prepare) as (_, target):
        latency = measure_latency(target, [samples(1)[0]], repeats=3)
    assert latency.profile.measured and len(latency.cycles) == 3
    assert latency.cycles == pytest.approx([latency.estimate.cycles] * 3, rel=0.03)
    assert latency.profile.layer_cycles == pytest.approx(latency.estimate.layer_cycles, abs=100)
    assert latency.inferences_per_second == board.clock_hz / latency.median_cycles
    assert len(interrupts[0]) == (name == "pico")


def test_a_count_beyond_32_bits_is_restored_from_the_layers():
    assert remote.unwrap_cycles(5, near=(1 << 33) - 900) == (1 << 33) + 5
    assert remote.unwrap_cycles((1 << 32) - 5, near=0) == (1 << 32) - 5


def test_a_benchmark_needs_a_repeat():
    with pytest.raises(BadInput, match="at least 1 repeat"):
        measure_latency(None, [], repeats=0)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("*(volatile int *)0x30000000 = 1;", r"an access to no memory \(address 0x30000000\)"),
        ("y[0] = dive(0);", "a stack overflow"),
        ("__builtin_trap();", "an undefined instruction"),
    ],
)
def test_a_fault_names_its_layer_and_the_board_lives_on(statement, cause):
    x = samples(4)
    x[2, 0] = TRIGGER
    with running(failing(statement)) as (_, target):
        for _ in range(2):
            with pytest.raises(RunFailed, match=rf"{cause} in layer 1 \(culprit\)") as failure:
                target.run([x])
            np.testing.assert_array_equal(failure.value.outputs[0], x[:2])


def cut_wire(virtual):
    virtual.line.send = lambda data: None


def press_reset(virtual):
    engine = virtual.chip.engine
    while virtual.chip.engine is engine:
        engine.emu_stop()


@pytest.mark.parametrize(
    ("accident", "message"),
    [
        (VirtualBoard.unplug, "lost the connection"),
        (cut_wire, "stopped answering in mid-transfer"),
        (press_reset, "restarted in mid-run"),
    ],
)
def test_an_accident_in_mid_run_keeps_the_results_so_far(monkeypatch, accident, message):
    x, done = samples(5), []

    def progress(count):
        done.append(count)
        if len(done) == 3:
            monkeypatch.setattr(remote, "PATIENCE_SECONDS", 0.5 if accident is cut_wire else 4)
            accident(virtual)

    with running(running_sum()) as (virtual, target):
        with pytest.raises(RunFailed, match=message) as failure:
            target.run([x], progress)
        np.testing.assert_array_equal(failure.value.outputs[0], running_sum_of(x)[:3])


def test_an_endless_loop_is_given_up(monkeypatch):
    with running(failing("for (;;);")) as (_, target):
        monkeypatch.setattr(remote, "PATIENCE_SECONDS", 1)
        with pytest.raises(RunFailed, match="stopped answering in mid-inference"):
            target.run([np.full((1, 8), TRIGGER, np.int8)])


def test_stale_firmware_is_never_scored():
    old, new = build(affine(bias=1), BOARD), build(affine(bias=2), BOARD)
    half_written = old.binary[:-1] + bytes([old.binary[-1] ^ 1])
    for flash, wanted in ((old.binary, new), (half_written, old)):
        with (
            VirtualBoard(BOARD, firmware=flash, auto_reset=False) as virtual,
            pytest.raises(TargetError, match=r"another model or build\nhint: .*BOOT0 high"),
        ):
            connect(wanted, virtual.port)


def test_running_firmware_is_used_without_the_bootloader():
    image = build(affine(), BOARD)
    with VirtualBoard(BOARD, firmware=image.binary, auto_reset=False) as virtual:
        assert detect_board(virtual.port) == BOARD
        with contextlib.closing(connect(image, virtual.port)) as target:
            assert not target.flashed


@pytest.fixture
def silent_port():
    ends = os.openpty()
    yield os.ttyname(ends[1])
    for end in ends:
        os.close(end)


def test_a_silent_board_gets_the_pins_and_the_boot_setting(silent_port):
    with pytest.raises(TargetError, match=r"silent.*\nhint: .*BOOT0.*PA9.*USART1"):
        connect(build(affine(), load_board("stm32f405")), silent_port)


def test_an_echo_is_not_taken_for_a_board():
    with pytest.raises(TargetError, match="is not nnmcu's protocol"):
        connect(build(affine(), load_board("mps2_an385")), "loop://")


def test_each_failure_to_open_a_port_has_its_message(silent_port, tmp_path, monkeypatch):
    with pytest.raises(TargetError, match="there is no port"):
        Port(str(tmp_path / "ttyACM0"), 115200)
    with Port(silent_port, 115200), pytest.raises(TargetError, match="is busy"):
        Port(silent_port, 115200)
    for name in (os.devnull, "nonsense://x", str(tmp_path)):
        with pytest.raises(TargetError, match="as a serial port"):
            Port(name, 115200)

    def refuse(*_arguments, **_options):  # root, who may be running this, can open anything
        raise serial.SerialException(errno.EACCES, "could not open port")

    monkeypatch.setattr(serial, "serial_for_url", refuse)
    with pytest.raises(TargetError, match=r"no permission.*\nhint: .*dialout"):
        Port(silent_port, 115200)


def test_a_timer_that_counts_instructions_is_not_taken_for_cycles():
    """As Renode's do."""

    def count_instructions(virtual):
        power_on, count = virtual.chip.power_on, [0]

        def on_code(*_):
            count[0] += 1

        def counting_power_on(flash):
            pc = power_on(flash)
            virtual.chip.engine.hook_add(unicorn.UC_HOOK_CODE, on_code)
            return pc

        virtual.chip.power_on = counting_power_on
        virtual.chip.readers[DWT_CYCCNT] = lambda: count[0]

    with running(affine(), prepare=count_instructions) as (_, target):
        assert 16_000 < target.greeting.subtraction_cycles < 20_000
        assert not target.profile([samples(1)[0]]).measured


def test_a_profile_that_overstates_the_ram_is_named_as_the_cause():
    image = build(affine(), resize_board(BOARD, ram_kib=128))
    with (
        VirtualBoard(BOARD) as virtual,
        pytest.raises(TargetError, match="less than the 128 KiB") as failure,
    ):
        connect(image, virtual.port)
    assert "--port" not in failure.value.hint


def test_an_older_runner_is_named(monkeypatch):
    """It is this one, asked under a number that it does not know."""
    image = build(affine(), BOARD)
    with VirtualBoard(BOARD, firmware=image.binary, auto_reset=False) as virtual:
        monkeypatch.setattr(greeting, "Command", types.SimpleNamespace(HELLO=0, ABOUT=99))
        assert detect_board(virtual.port) == BOARD
        with pytest.raises(TargetError, match=r"runner of an older nnmcu\nhint: .*BOOT0"):
            connect(image, virtual.port)


def test_no_frame_through_a_j_link_is_over_64_bytes(monkeypatch):
    board, sizes = load_board("nrf52840_dk"), []
    x = samples(3, 100)
    x[1] = -64  # 0xC0, each of which is escaped

    def behind_a_j_link(virtual):
        add_timers(virtual.chip, build(model, board))
        probe = types.SimpleNamespace(vid=0x1366, device=virtual.port)
        monkeypatch.setattr("serial.tools.list_ports.comports", lambda: [probe])
        send, write = virtual.line.send, Port.write
        virtual.line.send = lambda data: sizes.extend(map(len, data.split(b"\xc0"))) or send(data)
        monkeypatch.setattr(Port, "write", lambda *a: sizes.append(len(a[1]) - 2) or write(*a))

    model = library({f"layer {n}": f"{EACH} y[i] = x[i] * 0x01010101;" for n in range(8)}, 100)
    with running(model, board, behind_a_j_link) as (_, target):
        assert target.run([x])[0].tolist() == (x.astype(np.int32) * 0x01010101).tolist()
        assert all(target.profile([x[0]]).layer_cycles)
    assert 50 < max(sizes) + 2 <= 64


def test_ctrl_c_keeps_the_results_so_far():
    x, done = samples(5), []

    def progress(count):
        done.append(count)
        if len(done) == 3:
            raise KeyboardInterrupt

    with running(running_sum()) as (_, target), pytest.raises(RunInterrupted) as interruption:
        target.run([x], progress)
    np.testing.assert_array_equal(interruption.value.outputs[0], running_sum_of(x)[:3])


def test_a_driver_that_holds_only_64_bytes_gets_small_frames(monkeypatch):
    x, write = samples(2, 300), Port.write
    with running(running_sum(300)) as (_, target):
        monkeypatch.setattr(remote, "PATIENCE_SECONDS", 1)
        monkeypatch.setattr(Port, "write", lambda port, frame: write(port, frame[:64]))
        np.testing.assert_array_equal(target.run([x])[0], running_sum_of(x))
